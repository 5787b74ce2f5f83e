"""Where a trainer's steps come from."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from everyturn.envs.adapter import Agent
from everyturn.errors import UsageError
from everyturn.experience import rules
from everyturn.experience.log import GLOBAL_STATE, Log
from everyturn.sampling.driver import Driver, Options
from everyturn.sampling.rollout import Part, Rollout
from everyturn.sampling.runner import Sampler, lineup_of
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


def sampler_for(
    factory: Callable[[], Any], roster: Roster, seed: np.random.SeedSequence
) -> Sampler:
    settings = roster.settings
    # Only episode objects show infos.
    options = Options(None, settings.late_rewards, keep_infos=bool(settings.learner))
    return Sampler(
        factory, roster, settings.num_envs or 1, seed, options, roster.central, settings.processes
    )


class LocalSource(Source):
    def __init__(
        self, factory: Callable[[], Any], roster: Roster, seed: np.random.SeedSequence
    ) -> None:
        self.sampler = sampler_for(factory, roster, seed)
        self.size = self.sampler.driver.size

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        return [self.sampler.sample(ticks)]

    def close(self) -> None:
        self.sampler.close()


def declared(driver: Driver) -> dict[Agent, AgentSpaces]:
    return {agent: driver.spaces(agent) for agent in driver.agents[:_MOST_DECLARED]}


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

    sampler = Sampler(factory, lambda *_: lineup, 1, np.random.SeedSequence(0), Options(), state)
    try:
        driver = sampler.driver
        if state or not driver.agents:
            sampler.advance(0)
        for _ in range(0 if driver.agents else 32):
            if not driver.outcomes:
                sampler.advance(1)
        states = [track.log.extras.get(GLOBAL_STATE) for track in driver.tracks.values()]
        width = max((each.shape[1] for each in states if each is not None), default=0)
        return Probe(declared(driver) or met, bool(driver.agents), width, driver.size)
    finally:
        sampler.close()


class DatasetSource(Source):
    """Passes over a dataset without end, shuffled within and between its blocks."""

    def __init__(self, dataset: Any, roster: Roster, seed: np.random.SeedSequence) -> None:
        self._dataset, self._roster, self.agents = dataset, roster, dataset._agents()
        self._rng = np.random.default_rng(seed)
        self._pending: list[tuple[Part, Array]] = []
        self._blocks: Iterator[list[Log]] = iter(())

    def once(self) -> Iterator[tuple[Part, Array]]:
        """The whole dataset, in order."""
        for logs in self._dataset._blocks():
            yield from self._parts(logs)

    def _parts(self, logs: list[Log]) -> Iterator[tuple[Part, Array]]:
        """For each policy, the logs in its units, and the steps of its agents."""
        for log in logs:
            spaces = AgentSpaces.shared(log.obs_layout.space, log.action_layout.space)  # type: ignore[arg-type]
            rows = log.closed()
            agents = log.agent_id[rows]
            owners = {agent: self._roster.actor(agent, spaces).name for agent in set(agents)}
            names = np.array([owners[agent] for agent in agents])
            for name, policy in self._roster.policies.items():
                if name in owners.values():
                    yield Part(name, policy.adopt(log), policy.reader), rows[names == name]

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
        part = part._replace(log=delivering(part.log, rows[:ticks]))
        return [Rollout([part], len(rows[:ticks]), [], [], {}, {}, False)]


def delivering(log: Log, rows: Array) -> Log:
    """`log` with `rows` as its only closed steps."""
    other = copy.copy(log)
    other.numbers = other.numbers.copy()
    other._name_columns()
    other.status[log.closed()] = rules.HISTORY
    other.status[rows] = rules.CLOSED
    return other
