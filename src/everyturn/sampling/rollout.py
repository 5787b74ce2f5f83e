"""What one call of `Runner.sample` gathered."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from everyturn.envs.tick import Agent
from everyturn.episodes.agent_log import AgentLog
from everyturn.episodes.multi import episode_of
from everyturn.episodes.records import AgentRecord, ChunkRecord
from everyturn.experience import rules
from everyturn.experience.batch import Batch, gather
from everyturn.experience.columns import GLOBAL_STATE, INFOS, OBSERVED
from everyturn.experience.log import Log
from everyturn.experience.views import Views
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import objects
from everyturn.spaces.masks import MASK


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

    def batch(self, agent_ids: Collection[Agent] | Agent | None = None) -> Batch:
        """Return a batch with one row for each closed step, ordered by episode, agent and step.

        `agent_ids` selects some of the agents. It is required if the agents' spaces differ.
        """
        return gather([(part.log, part.views) for part in self._parts], agent_ids)

    def episodes(self) -> list[Any]:
        """Return the same steps as chunks of `SingleAgentEpisode` or `MultiAgentEpisode`."""
        return list(map(episode_of, self._records()))

    def _records(self) -> Iterator[ChunkRecord]:
        """One for each episode that moved on, in the order of `batch()`."""
        found, uncredited = defaultdict(list), defaultdict(list)
        for actor, log, _, altered in self._parts:
            for row, rows in _agent_logs(log):
                rows.altered = altered
                eps_id, rank = log.eps_id(row), log.rows["rank"].item(row)
                names: Any = f"{eps_id}-{rank}", log.agent_id(row), actor, eps_id
                names = (eps_id, None, None, None) if self._single_agent else names
                record = AgentRecord(rows, *names, *rows.given)
                found[log.rows["order"][row], eps_id].append((rank, record))
        for eps_id, agent, tick, reward in self._uncredited:
            uncredited[eps_id].append((max(tick, 1), agent, reward))
        results = {each.eps_id: each for each in self._results}
        for (_, eps_id), ranked in sorted(found.items()):
            agents, result = [record for _, record in sorted(ranked)], results.get(eps_id)
            logs, start = [each.rows for each in agents], self._clocks_before.get(eps_id, 0)
            end = (result.terminated, not result.terminated) if result else (False, False)
            if self._single_agent:
                yield from [ChunkRecord(eps_id, agents, end)] * bool(logs[0].steps)
                continue
            for rows in logs:
                if rows.steps and rows.when("born", rows.head) <= start:  # held for late rewards
                    rows.note(rows.head, born=start + 1, ended=start + 1)
            latest = max(start, *(rows.log.tick.item(rows.head) for rows in logs))  # after an error
            now = result.ticks if result else self._clocks_after.get(eps_id, latest)
            if now > start or result or uncredited[eps_id]:
                yield ChunkRecord(eps_id, agents, end, (start, now, 0, True), uncredited[eps_id])


def _agent_logs(source: Log) -> Iterator[tuple[int, AgentLog]]:
    """A copy of each agent's rows, and where the first lies. Infos take the global state."""
    log = source.sharing()
    log.extras.pop(MASK, None)
    if source.ticks:
        infos = log.extras.get(INFOS, [None] * log.size)[: log.size]
        pairs = zip(infos, log.rows["joint"][: log.size], strict=True)
        states, log.ticks = [each.copy() for each in source.ticks.state[: source.ticks.size]], None
        for state in states:  # so that the agents of a tick can share it
            state.flags.writeable = False
        log.extras[INFOS] = objects([{**(x or {}), GLOBAL_STATE: states[i]} for x, i in pairs])
    given: Any = log.obs_layout.space, log.action_layout.space
    keys = tuple(name for name in log.extras if name not in OBSERVED)
    whole = AgentLog(log, keys, AgentSpaces.shared(*given), given)
    places = np.zeros(log.size, np.int64)
    rows = log.in_order(np.arange(1, log.size))
    # With late rewards, an agent whose last step is still open has not ended yet.
    rows = rows[(log.status[log.prev[rows]] != rules.OPEN) | (log.prev[rows] == 0)]
    for own in np.split(rows, np.flatnonzero(log.prev[rows] == 0))[1:]:
        lookback = int(np.count_nonzero(log.status[own] == rules.HISTORY))
        yield own[0], whole.take(own, places).begin_at(lookback + 1, log.t.item(own[lookback]))
