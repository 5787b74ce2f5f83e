"""What one call of `Runner.sample` gathered."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from everyturn.envs.adapter import Agent
from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, concat_batches, read_batch, take_rows
from everyturn.experience.log import Log
from everyturn.experience.views import Views
from everyturn.spaces.codec import signature
from everyturn.spaces.layout import Array


class Part(NamedTuple):
    """The log of one actor, as it stood at the cut.

    Besides the steps that closed (CLOSED), it has their history (HISTORY), the steps that move on
    to the next rollout (OPEN), and each agent's latest observation (SEEN, TERMINATED, TRUNCATED).
    """

    actor: str
    log: Log
    views: Views

    def batch(self, rows: Array | None = None, tick_discount: float | None = None) -> Batch:
        rows = self.log.in_order(self.log.closed()) if rows is None else rows
        return read_batch(self.log, rows, self.views, tick_discount=tick_discount)


class Outcome(NamedTuple):
    """An episode that ended."""

    eps_id: str
    number: int  # the k-th episode of environment i of n has number k * n + i
    ticks: int
    terminated: bool
    returns: dict[Agent, float]  # all that was paid, to a step or not
    actors: dict[Agent, str]  # who played each agent that observed


class Stray(NamedTuple):
    """A reward that found no open step. `tick` is the episode's clock after it was paid."""

    eps_id: str
    agent: Agent
    tick: int
    reward: float


@dataclass
class Rollout:
    """The steps that closed between two cuts. Later sampling never changes it."""

    _parts: list[Part]
    env_steps: int
    _outcomes: list[Outcome]
    _strays: list[Stray]
    _clocks_before: dict[str, int]  # by eps_id, for the episodes running at the earlier cut
    _clocks_after: dict[str, int]  # and at the later one
    _single_agent: bool

    def __repr__(self) -> str:
        return f"Rollout(env_steps={self.env_steps}, agent_steps={self.agent_steps})"

    @property
    def logs(self) -> list[Log]:
        """For `ReplayBuffer.add`; not part of the public interface."""
        return [part.log for part in self._parts]

    @property
    def agent_steps(self) -> int:
        """How many steps closed."""
        return sum(len(log.closed()) for log in self.logs)

    def batch(self, agent_ids: Collection[Agent] | Agent | None = None) -> Batch:
        """One row per closed step, by episode, then agent, then step.

        `agent_ids` narrows it to some agents, which it must where their spaces differ.
        """
        chosen = [(part, part.log.closed()) for part in self._parts]
        if agent_ids is not None:
            many = isinstance(agent_ids, Collection) and not isinstance(agent_ids, str)
            wanted: set[Any] = set(agent_ids) if many else {agent_ids}  # type: ignore[arg-type]
            known = [pair for pair in chosen if _among(pair[0].log.agent_id[1:], wanted).any()]
            chosen = [
                (p, rows[_among(p.log.agent_id[rows], wanted)]) for p, rows in known or chosen
            ]
        chosen = [(part, rows) for part, rows in chosen if len(rows)] or chosen[:1]
        if len(chosen) == 1:
            part, rows = chosen[0]
            return part.batch(part.log.in_order(rows))
        _require_equal_spaces([(part.log, rows) for part, rows in chosen])
        keys = np.hstack(
            [(p.log.t[rows], p.log.rank[rows], p.log.episode[rows]) for p, rows in chosen]
        )
        return take_rows(
            concat_batches([part.batch(rows) for part, rows in chosen]), np.lexsort(keys)
        )

    def episodes(self) -> list[Any]:
        """The same steps as SingleAgentEpisode or MultiAgentEpisode chunks."""
        from everyturn.sampling.chunks import chunks_of

        return chunks_of(self)


def _among(agents: Array, wanted: set[Agent]) -> Array:
    return np.fromiter((agent in wanted for agent in agents), bool, len(agents))


def _require_equal_spaces(chosen: Sequence[tuple[Log, Array]]) -> None:
    groups = {
        signature(log.obs_layout.space, log.action_layout.space): log.agent_id[rows[0]]
        for log, rows in chosen
    }
    if len(groups) > 1:
        first, second, *_ = groups.values()
        raise UsageError(
            f"Agents {first!r} and {second!r} have different spaces, so their steps do not fit one "
            f"batch. Take them apart, as in batch(agent_ids=[{first!r}])."
        )
