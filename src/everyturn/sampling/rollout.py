"""What one call of `Runner.sample` gathered."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from everyturn.envs.tick import Agent
from everyturn.experience.batch import Batch, gather
from everyturn.experience.log import Log
from everyturn.experience.views import Views


class ActorLog(NamedTuple):
    """The log of one actor, as it stood at the cut.

    Besides the steps that closed (CLOSED), it has their history (HISTORY), the steps that move on
    to the next rollout (OPEN), and each agent's latest observation (SEEN, TERMINATED, TRUNCATED).
    """

    actor: str
    log: Log
    views: Views


class EpisodeResult(NamedTuple):
    """An episode that ended."""

    eps_id: str
    number: int  # the k-th episode of environment i of n has number k * n + i
    ticks: int
    terminated: bool
    returns: dict[Agent, float]  # all that was paid, to a step or not
    actors: dict[Agent, str]  # who played each agent that observed


class UncreditedReward(NamedTuple):
    """A reward that found no open step. `tick` is the episode's clock after it was paid."""

    eps_id: str
    agent: Agent
    tick: int
    reward: float


@dataclass
class Rollout:
    """The steps that closed between two cuts. Later sampling never changes it."""

    _parts: list[ActorLog]
    env_steps: int
    _results: list[EpisodeResult]
    _uncredited: list[UncreditedReward]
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
        return gather([(part.log, part.views) for part in self._parts], agent_ids)

    def episodes(self) -> list[Any]:
        """The same steps as SingleAgentEpisode or MultiAgentEpisode chunks."""
        from everyturn.sampling.chunks import chunks_of

        return chunks_of(self)
