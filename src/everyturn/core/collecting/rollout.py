"""What one call of `Runner.sample` gathered."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from everyturn.core import seams
from everyturn.core.envs.tick import Agent
from everyturn.core.experience.batch import Arrays, gather
from everyturn.core.experience.log import Log
from everyturn.core.experience.views import Views


class ActorLog(NamedTuple):
    """The log of one actor, as it stood at the cut.

    Besides the steps that closed (CLOSED), it has their history (HISTORY), the steps that move on
    to the next rollout (OPEN), and each agent's latest observation (SEEN, TERMINATED, TRUNCATED).
    """

    actor: str
    log: Log
    views: Views
    altered: bool = False  # whether the environment got other actions than the log holds


class EpisodeResult(NamedTuple):
    """An episode that ended."""

    eps_id: str
    number: int  # the k-th episode of environment i of n has number k * n + i
    ticks: int
    terminated: bool
    returns: dict[Agent, float]  # all that was paid, to a step or not
    actors: dict[Agent, str]  # who played each agent that observed
    numbers: Mapping[str, float] = {}  # from its last infos and the hooks
    elapsed: float | None = None  # on the environment's own clock


class UncreditedReward(NamedTuple):
    """A reward that found no open step. `tick` is the episode's clock after it was paid."""

    eps_id: str
    agent: Agent
    tick: int
    reward: float


@dataclass
class Rollout:
    """The steps that closed during one call of `Runner.sample`. Later sampling never changes it."""

    _parts: list[ActorLog]
    env_steps: int
    """The number of environment steps, summed over environments."""
    _results: Sequence[EpisodeResult]
    _uncredited: list[UncreditedReward]
    _clocks_before: dict[str, int]  # by eps_id, for the episodes running at the earlier cut
    _clocks_after: dict[str, int]  # and at the later one
    _single_agent: bool
    _as_sent: "Rollout | None" = None  # with the actions that the environment got; from a Runner

    def __repr__(self) -> str:
        return f"Rollout(env_steps={self.env_steps}, agent_steps={self.agent_steps})"

    @property
    def logs(self) -> list[Log]:
        """For `ReplayBuffer.add`; not part of the public interface."""
        return [part.log for part in self._parts]

    @property
    def agent_steps(self) -> int:
        """The number of agent steps that closed."""
        return sum(steps for _, steps in self._counts())

    def _counts(self) -> list[tuple[str, int]]:
        """Each actor, and how many of its steps closed."""
        return [(part.actor, len(part.log.closed())) for part in self._parts]

    def batch(self, agent_ids: Collection[Agent] | Agent | None = None) -> Arrays:
        """Return a batch with one row for each closed step, ordered by episode, agent and step.

        `agent_ids` selects some of the agents. It is required if the agents' spaces differ.
        """
        return gather([(part.log, part.views) for part in self._parts], agent_ids)

    def episodes(self) -> list[Any]:
        """Return the same steps as chunks of `SingleAgentEpisode` or `MultiAgentEpisode`."""
        return seams.episodes_in(self)

    def _records(self) -> Iterator[Any]:
        return seams.records_of(self)
