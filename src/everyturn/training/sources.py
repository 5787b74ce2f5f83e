"""Where a trainer's steps come from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from everyturn.datasets.mixing import Part, Shuffler, thinned
from everyturn.envs.methods import MethodCall
from everyturn.errors import UsageError
from everyturn.experience.log import Log
from everyturn.learning.algorithm import data_of, prepares
from everyturn.learning.data import Replay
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
    """Passes over a dataset without end. Each round is a sample of all of it."""

    def __init__(self, dataset: Any, policy_set: TrainingSet, seed: np.random.SeedSequence) -> None:
        self._dataset, self._policy_set, self.agents = dataset, policy_set, dataset._agents()
        self._rng = np.random.default_rng(seed)
        self._shuffler: Shuffler | None = None

    def once(self) -> Iterator[tuple[ActorLog, Array]]:
        """The dataset in order, or an even sample of it for a replay buffer that is smaller."""
        steps = self._dataset.agent_steps

        def room(name: str) -> int:
            data = data_of(self._policy_set.policies[name].algorithm)
            return data.buffer_size if isinstance(data, Replay) else steps

        for parts in thinned(self._files, steps, room, self._rng):
            yield from ((self._actor_log(part), part.rows) for part in parts)

    def _files(self) -> Iterator[list[Part]]:
        return (list(self._parts(logs)) for logs in self._dataset._blocks())

    def _parts(self, logs: list[Log]) -> Iterator[Part]:
        """For each policy, the logs in its units, and the steps of its agents."""
        for log in logs:
            spaces = AgentSpaces.shared(log.obs_layout.space, log.action_layout.space)  # type: ignore[arg-type]
            rows = log.closed()
            agents = log.agent_id(rows)
            owners = {x: self._policy_set.actor(x, spaces).name for x in dict.fromkeys(agents)}
            names = np.array([owners[agent] for agent in agents])
            for name, policy in self._policy_set.policies.items():
                if name in owners.values():
                    adopted, own = policy.adopt(log), rows[names == name]
                    policy.check_recorded(adopted, own)
                    policy.require_reproduced(log, adopted, own)
                    # `prepare` must see whole episodes. The learner shuffles their rows afterwards.
                    yield Part(name, adopted, own, policy.history, prepares(policy.algorithm))

    def _actor_log(self, part: Part) -> ActorLog:
        return ActorLog(part.policy, part.log, self._policy_set.policies[part.policy].reader)

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        if not self._shuffler:
            self._shuffler = Shuffler(self._files(), self._dataset._piles(), self._rng)
        if not (parts := self._shuffler.draw(ticks)):
            raise UsageError(f"{self._dataset} has no steps for the policies to learn from.")
        steps = sum(len(part.rows) for part in parts)
        return [Rollout([*map(self._actor_log, parts)], steps, [], [], {}, {}, False)]

    def close(self) -> None:
        if self._shuffler:
            self._shuffler.close()
