"""The source of a trainer whose environments run in its own process."""

from collections.abc import Callable
from typing import Any

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.source import Source
from everyturn.core.envs.methods import MethodCall
from everyturn.core.envs.tick import Terms
from everyturn.core.policies.builder import SHARED, PolicyBuilder
from everyturn.core.samplers.columns import info_columns


class LocalSource(Source):
    def __init__(
        self,
        factory: Callable[[], Any],
        builder: PolicyBuilder,
        seed: np.random.SeedSequence,
        read_at_once: bool,
    ) -> None:
        """`read_at_once` says that this process learns from each round before the next begins."""
        copied = all(each._keeps_no_log for each in builder.data.values())
        self.collector = builder.collector(factory, seed)
        self.size, envs = self.collector.per_tick, self.collector.envs
        self.lends = read_at_once and copied and not (builder.reads_episodes or builder.matches)
        self.lends &= not envs.arriving
        timed = any(each.discount_by == "time" for each in builder.algorithms.values())
        columns = {name: info_columns(data.columns) for name, data in builder.data.items()}

        def columns_of(actor: Any) -> list[str] | None:
            return columns.get(actor.name if builder.named else SHARED)

        envs.listen(Terms(builder.actor, timed, builder.settings.late_rewards is False, columns_of))

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        self.collector.advance(ticks)
        return [self.collector.lend() if self.lends else self.collector.cut()]

    def call(self, method: MethodCall) -> list[Any]:
        return self.collector.call(method)

    def faults(self) -> dict[str, int]:
        found = dict(self.collector.envs.faults)
        self.collector.envs.faults.clear()
        return found

    def abandoned(self) -> list[str]:
        found, self.collector.lost = self.collector.lost, []
        return found

    def close(self) -> None:
        self.collector.close()
