"""Where a trainer's steps come from."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from everyturn.envs.tick import Agent
from everyturn.errors import UsageError
from everyturn.experience.log import Log
from everyturn.sampling.collector import Collector
from everyturn.sampling.rollout import ActorLog, Rollout
from everyturn.sampling.runner import lineup_of
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array
from everyturn.training.generators import generators_restored
from everyturn.training.roster import Roster

_MOST_DECLARED = 10_000  # the others are met when they appear


class Source:
    size = 1  # how many steps one tick gives
    least_ticks = 1  # in a round, to be worth its overhead

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        """A round of `ticks` steps per environment. `wanted` steps remain until the goal."""
        raise NotImplementedError

    def faults(self) -> dict[str, int]:
        """What went wrong since the last call, as counts to add to the metrics."""
        return {}

    def close(self) -> None:
        pass


def collector_for(
    factory: Callable[[], Any], roster: Roster, seed: np.random.SeedSequence
) -> Collector:
    settings = roster.settings
    return Collector(
        factory,
        roster,
        settings.num_envs or 1,
        seed,
        late_rewards=settings.late_rewards,
        keep_infos=bool(settings.learner),  # only episode objects show them
        state=roster.central,
        processes=settings.processes,
    )


class LocalSource(Source):
    def __init__(
        self, factory: Callable[[], Any], roster: Roster, seed: np.random.SeedSequence
    ) -> None:
        self.collector = collector_for(factory, roster, seed)
        self.size = self.collector.size

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        return [self.collector.sample(ticks)]

    def close(self) -> None:
        self.collector.close()


def declared(collector: Collector) -> dict[Agent, AgentSpaces]:
    return {agent: collector.spaces(agent) for agent in collector.agents[:_MOST_DECLARED]}


class Probe(NamedTuple):
    """What a look at one environment shows."""

    agents: dict[Agent, AgentSpaces]  # those declared, or else those of the first steps
    declared: bool
    state_width: int
    size: int  # above 1 for a vector environment


@generators_restored()
def probe(factory: Callable[[], Any], state: bool = False) -> Probe:
    met: dict[Agent, AgentSpaces] = {}
    random = lineup_of(None)

    def lineup(agent: Agent, spaces: AgentSpaces) -> Any:
        return random(agent, met.setdefault(agent, spaces))

    collector = Collector(factory, lambda *_: lineup, 1, np.random.SeedSequence(0), state=state)
    try:
        if state or not collector.agents:
            collector.advance(0)
        for _ in range(0 if collector.agents else 32):
            if not collector.results:
                collector.advance(1)
        width = collector.ticks.state.shape[1] if collector.ticks else 0
        return Probe(declared(collector) or met, bool(collector.agents), width, collector.size)
    finally:
        collector.close()


class DatasetSource(Source):
    """Passes over a dataset without end, shuffled within and between its blocks."""

    def __init__(self, dataset: Any, roster: Roster, seed: np.random.SeedSequence) -> None:
        self._dataset, self._roster, self.agents = dataset, roster, dataset._agents()
        self._rng = np.random.default_rng(seed)
        self._pending: list[tuple[ActorLog, Array]] = []
        self._blocks: Iterator[list[Log]] = iter(())

    def once(self) -> Iterator[tuple[ActorLog, Array]]:
        """The whole dataset, in order."""
        for logs in self._dataset._blocks():
            yield from self._parts(logs)

    def _parts(self, logs: list[Log]) -> Iterator[tuple[ActorLog, Array]]:
        """For each policy, the logs in its units, and the steps of its agents."""
        for log in logs:
            spaces = AgentSpaces.shared(log.obs_layout.space, log.action_layout.space)  # type: ignore[arg-type]
            rows = log.closed()
            agents = log.agent_id(rows)
            owners = {agent: self._roster.actor(agent, spaces).name for agent in set(agents)}
            names = np.array([owners[agent] for agent in agents])
            for name, policy in self._roster.policies.items():
                if name in owners.values():
                    yield ActorLog(name, policy.adopt(log), policy.reader), rows[names == name]

    def _refill(self) -> None:
        for _ in range(2):
            for logs in self._blocks:
                self._pending = [
                    (part, self._rng.permutation(rows)) for part, rows in self._parts(logs)
                ]
                if self._pending:
                    return
            self._blocks = self._dataset._blocks(self._rng)
        raise UsageError(f"{self._dataset} has no steps for the policies to learn from.")

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        if not self._pending:
            self._refill()
        part, rows = self._pending.pop(0)
        if len(rows) > ticks:
            self._pending.append((part, rows[ticks:]))
        part = part._replace(log=part.log.delivering(rows[:ticks]))
        return [Rollout([part], len(rows[:ticks]), [], [], {}, {}, False)]
