"""Where a trainer's steps come from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from everyturn.envs.methods import MethodCall
from everyturn.errors import UsageError
from everyturn.experience.log import Log
from everyturn.learning.algorithm import prepares
from everyturn.policies.training_set import TrainingSet
from everyturn.sampling.rollout import ActorLog, Rollout
from everyturn.sampling.source import Source
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array


class LocalSource(Source):
    def __init__(
        self, factory: Callable[[], Any], policy_set: TrainingSet, seed: np.random.SeedSequence
    ) -> None:
        self.collector = policy_set.collector(factory, seed)
        self.size = self.collector.size

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        return [self.collector.sample(ticks)]

    def call(self, method: MethodCall) -> list[Any]:
        return self.collector.call(method)

    def close(self) -> None:
        self.collector.close()


class DatasetSource(Source):
    """Passes over a dataset without end, shuffled within and between its blocks."""

    def __init__(self, dataset: Any, policy_set: TrainingSet, seed: np.random.SeedSequence) -> None:
        self._dataset, self._policy_set, self.agents = dataset, policy_set, dataset._agents()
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
            owners = {agent: self._policy_set.actor(agent, spaces).name for agent in set(agents)}
            names = np.array([owners[agent] for agent in agents])
            for name, policy in self._policy_set.policies.items():
                if name in owners.values():
                    adopted, own = policy.adopt(log), rows[names == name]
                    policy.check_recorded(adopted, own)
                    yield ActorLog(name, adopted, policy.reader), own

    def _by_episode(self, part: ActorLog) -> bool:
        """`prepare` must see whole episodes. The learner shuffles their rows afterwards."""
        return prepares(self._policy_set.policies[part.actor].algorithm)

    def _shuffled(self, part: ActorLog, rows: Array) -> Array:
        if not self._by_episode(part):
            return self._rng.permutation(rows)
        episodes, numbers = np.unique(part.log.rows["episode"][rows], return_inverse=True)
        return rows[self._rng.permutation(len(episodes))[numbers].argsort(kind="stable")]

    def _refill(self) -> None:
        for _ in range(2):
            for logs in self._blocks:
                self._pending = [
                    (part, self._shuffled(part, rows)) for part, rows in self._parts(logs)
                ]
                if self._pending:
                    return
            self._blocks = self._dataset._blocks(self._rng)
        raise UsageError(f"{self._dataset} has no steps for the policies to learn from.")

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        if not self._pending:
            self._refill()
        part, rows = self._pending.pop(0)
        if len(rows) > ticks and self._by_episode(part):
            episodes = part.log.rows["episode"][rows[ticks - 1 :]]
            ticks += int(np.count_nonzero(episodes == episodes[0])) - 1
        if len(rows) > ticks:
            self._pending.append((part, rows[ticks:]))
        part = part._replace(log=part.log.delivering(rows[:ticks]))
        return [Rollout([part], len(rows[:ticks]), [], [], {}, {}, False)]
