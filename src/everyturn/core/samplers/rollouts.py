"""Samplers that pass over each round's new steps: those of rollouts, or of a dataset."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from everyturn.core.experience.batch import continues
from everyturn.core.models.batches import Batch
from everyturn.core.samplers.base import NewSteps, Sampler
from everyturn.core.samplers.batcher import sequences_of
from everyturn.core.samplers.stored import StoredSteps
from everyturn.core.settings import Count, Needs
from everyturn.errors import UsageError


class _Passes(Sampler):
    """Each pass has every new step once."""

    _needs_start: ClassVar[bool] = True

    sequence_length: Count = 16
    """The largest number of steps in one sequence, and so how far gradients flow back in time."""
    sequences: bool = False
    """If true, batches hold sequences. With a recurrent network they always do."""

    def _rows_per_batch(self) -> int:
        raise NotImplementedError

    def start(self) -> None:
        self._in_sequences = self.sequences or bool(self._batcher.policy.state_size)
        self._length = self.sequence_length if self._in_sequences else 1
        self._new: NewSteps | None = None
        self._steps: Batch | None = None
        if self.joint:
            self._stored = StoredSteps(self._batcher, None)

    def add(self, new: NewSteps) -> None:
        if self.joint:
            return self._stored.add(new.logs)
        self._new, self._steps = new, new._tensors()
        if steps := new._arrays():
            linked = continues(steps) if self._in_sequences else np.zeros(len(steps["t"]), bool)
            self._grid = sequences_of(linked, self._length)
        return None

    def due(self) -> bool:
        if not (self.joint or self._new):
            raise UsageError(f"{type(self).__name__}.add must call super().add(new).")
        return self.joint or self._steps is not None

    def batches(self) -> Iterable[Batch]:
        if self._steps is None:
            return ()
        return self._batcher.minibatches(self._steps, self._grid, self._rows_per_batch())

    def prepare_again(self) -> None:
        if self.joint or not (self._new and self.prepare_each_epoch):
            return super().prepare_again()
        self._steps = self._batcher.prepared(self._new._arrays())
        return None

    def _hold(self, held: Any) -> None:
        if self.joint:  # a new learner lacks the steps that waited, and all must have the same
            self._stored.abandon()


class Rollouts(_Passes):
    """On-policy data: the algorithm trains for `epochs` passes over each new rollout."""

    minibatch_size: Count = 256
    """The largest number of rows in one minibatch."""

    def _rows_per_batch(self) -> int:
        return self.minibatch_size


class Offline(_Passes):
    """Shuffled rows of the trainer's `dataset`. Each row that is drawn counts as a step."""

    _offline: ClassVar[bool] = True

    batch_size: Count = 64
    """The largest number of rows in one update."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the episodes that is never drawn. The metrics of `loss` on those are logged too,
    with the prefix `held_out_`.
    """
    num_envs: Annotated[Count, Needs(None)] = 1
    steps: Annotated[Count, Needs(None)] = 1
    whole_episodes: Annotated[bool, Needs(None)] = False
    search: Annotated[bool, Needs(None)] = False
    overlap: Annotated[bool, Needs(None)] = False

    def _rows_per_batch(self) -> int:
        return self.batch_size

    def _ticks(self, num_envs: int) -> int:
        return 64 * self.batch_size
