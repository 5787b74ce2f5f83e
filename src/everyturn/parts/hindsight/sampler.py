"""The sampler that `Replay(hindsight=...)` stands for."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from everyturn.core.envs.methods import attribute_of
from everyturn.core.experience.batch import Arrays, read_batch
from everyturn.core.experience.columns import ELAPSED
from everyturn.core.experience.log import Log
from everyturn.core.samplers.replay import Replay
from everyturn.errors import UsageError
from everyturn.parts.hindsight.relabelling import Hindsight


class HindsightReplay(Replay):
    """Gives the share `hindsight` of each sample a goal that was reached later."""

    def start(self) -> None:
        policy = self._batcher.policy
        if self.n_step > 1 or self.sequence_length or self.joint or policy.history:
            raise UsageError(
                "hindsight replays single steps with a new goal, so it takes no n_step, no "
                "sequences or memory, and no views."
            )
        names = "compute_reward", "compute_terminated"
        reward, terminated = (attribute_of(self._batcher.env(), name) for name in names)
        self._goals = Hindsight(policy.spaces.obs, reward, terminated)
        super().start()

    def _check_new(self, logs: Sequence[Log]) -> None:
        super()._check_new(logs)
        if self._batcher.discount.horizon:  # compute_reward knows nothing of that
            for log in logs:
                if len(rows := log.closed()):
                    self._goals.check(read_batch(log, rows, self._batcher.policy.batch_views))
        elif new := self._batcher.read(logs):
            self._goals.check(new)

    def _drawn(self, steps: Arrays) -> Arrays:
        log, rows = self.buffer._place_of(steps["indexes"])
        discount = self._batcher.discount
        weights = discount.weights(steps[ELAPSED]) if discount.horizon else np.ones(len(rows))
        steps = self._goals.relabel(log, rows, steps, self.hindsight, self.rng, weights)
        return steps | {"discounts": np.float32(discount.after(steps))}


@functools.cache
def with_hindsight(kind: type[Replay]) -> Any:
    """For a user's subclass of `Replay`, one whose `super()` leads here."""
    if kind is Replay:
        return HindsightReplay
    return type(kind.__name__, (kind, HindsightReplay), {"__module__": kind.__module__})
