"""Running statistics that take the units out of a network's inputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.spaces.layout import Array

_LIMIT = np.float32(10)
_MOST_NUMBERS = 2**19  # that one fit reads of a leaf
_ROWS_FOR_TAILS = 256
_GROWTH, _LONGEST_WAIT = 32, 8192  # a fit is due when the steps have grown by 1/32, or by so many
_RECENCY = 2  # a step weighs in proportion to its number
_MOST_HASTE = 4


class Standardizer:
    """Takes [N, ...] with `size` entries to float32 [N, size], with mean 0 and deviation 1.

    An entry that has never varied gives 0, so no result depends on units, from the first step on.
    Entries with the same number in `groups` [size] share their statistics.
    """

    def __init__(self, size: int, dtype: Any = np.float32, groups: Array | None = None) -> None:
        self._groups = groups
        # The mean, the variance and the mean absolute deviation.
        self.moments = np.zeros((3, size))
        # Compiled code reads these where they lie. Single precision would blur a large offset.
        self._centre = np.zeros(size, np.promote_types(dtype, np.float32))
        self._factor = np.zeros(size, self._centre.dtype)

    def __call__(self, values: Array) -> Array:
        flat = values if values.ndim == 2 else values.reshape(len(values), len(self._centre))
        scaled = (flat - self._centre) * self._factor
        return np.minimum(np.maximum(scaled, -_LIMIT), _LIMIT).astype(np.float32, copy=False)

    def fit(self, values: Array, share: float) -> None:
        """Move the statistics the `share` of the way to those of `values` [N, ...]."""
        if not values.size:
            return
        rows = _without_tails(_some(values, _MOST_NUMBERS // values[0].size).astype(float))
        mean, variance, deviation = self.moments
        apart = rows - rows[0]  # so that a constant entry has exactly no variance
        gap = apart.mean(axis=0) + (rows[0] - mean)
        own = np.minimum(share * _haste(variance, apart.var(axis=0)), 1)
        own = own if self.moments.any() else np.ones_like(own)
        rows -= (new_mean := mean + own * gap)
        variance = (1 - own) * (variance + (own * gap) ** 2) + own * np.mean(rows**2, axis=0)
        deviation = (1 - own) * deviation + own * np.abs(rows).mean(axis=0)
        self.set_moments(np.stack([new_mean, variance, deviation]))

    def set_moments(self, moments: Array) -> None:
        self.moments = np.array(moments, float).reshape(self.moments.shape)
        mean, variance, deviation = self.moments
        if (groups := self._groups) is not None:
            pooled = lambda x: np.bincount(groups, x)[groups] / np.bincount(groups)[groups]  # noqa: E731
            gap = mean - (mean := pooled(mean))
            variance, deviation = pooled(variance + gap**2), pooled(np.maximum(deviation, abs(gap)))
        # The second is about a third of what a rare entry jumps by. Its deviation is far less.
        scale = np.maximum(np.sqrt(variance), 0.6 * variance / np.where(deviation, deviation, 1))
        rounding = np.maximum(abs(mean) * np.finfo(self._centre.dtype).eps, 1e-30)
        self._centre[:] = mean
        self._factor[:] = (scale > rounding) / np.maximum(scale, rounding)


def _haste(variance: Array, present: Array) -> Array:
    """How many times faster an entry forgets, if it now varies far less than it used to.

    An untrained policy can drive an entry to a hundred times its usual size, which would leave
    good play little resolution. Other entries keep their pace, since the weights must follow them.
    """
    shrunk = np.sqrt(variance / np.where(present > 0, present, np.inf))
    return np.clip(2 * (shrunk - 1), 1, _MOST_HASTE)


def _some(values: Array, most: int) -> Array:
    """Up to `most` rows, as [M, size]. An even stride might fall in step with the episodes."""
    if len(values) > (most := max(most, 16)):
        values = values[(np.arange(most) * 0.618033988749895 % 1 * len(values)).astype(int)]
    return values.reshape(len(values), -1)


def _without_tails(rows: Array) -> Array:
    """Clip each column at about five deviations, as measured without its tails."""
    sample = np.sort(_some(rows, _ROWS_FOR_TAILS).T, axis=1)
    median = sample[:, sample.shape[1] // 2]
    distances = np.sort(abs(sample - median[:, None]), axis=1)
    # The ninth decile of those that differ from the median, so that a rare entry keeps its size.
    decile = distances[np.arange(len(median)), -1 - np.count_nonzero(distances, axis=1) // 10]
    reach = np.where(decile > 0, 3 * decile, 1e100)
    return rows.clip(median - reach, median + reach, out=rows)


class InputStatistics:
    """The standardizers of one policy: those of its encoder, and one for any global state.

    `numbers(steps)` gives the values for each of `of_encoder`.
    """

    def __init__(
        self,
        of_encoder: Sequence[Standardizer],
        numbers: Callable[[Arrays], Sequence[Array]],
        state_width: int,
    ) -> None:
        self._of_encoder, self._numbers = list(of_encoder), numbers
        self._of_state = Standardizer(state_width) if state_width else None
        self.all = [*of_encoder, *filter(None, [self._of_state])]
        self.steps = self.waiting = 0  # that the statistics stand for, and that came since
        self.pace = 1.0  # they settle with the learning rate, since the weights must follow them

    def due(self, new_steps: int) -> bool:
        """Count the steps, and say whether `fit` is worth its time."""
        self.waiting += new_steps * bool(self.all)
        return self.waiting > min(self.steps // _GROWTH, _LONGEST_WAIT)

    def fit(self, steps: Arrays | None) -> None:
        """`steps` stand for all that are waiting."""
        share = self.pace * min(1.0, _RECENCY * self.waiting / (self.steps + self.waiting))
        self.steps, self.waiting = self.steps + self.waiting, 0
        if steps and self._of_encoder:
            for standardizer, values in zip(self._of_encoder, self._numbers(steps), strict=True):
                standardizer.fit(values, share)
        if steps and self._of_state and GLOBAL_STATE in steps:
            state = SharedRows.of(steps[GLOBAL_STATE])
            self._of_state.fit(state.table[np.unique(state.index)], share)  # each tick counts once

    def with_standard_state(self, steps: Arrays) -> Arrays:
        for name in (GLOBAL_STATE, f"new_{GLOBAL_STATE}"):
            if self._of_state and name in steps:
                state = SharedRows.of(steps[name]).trimmed()
                steps[name] = SharedRows(self._of_state(state.table), state.index)
        return steps

    def get_state(self) -> dict[str, Any]:
        moments = [each.moments.copy() for each in self.all]
        return {"moments": moments, "steps": self.steps, "waiting": self.waiting}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """A global state that is new, or has another width, starts afresh."""
        self.steps, self.waiting = state["steps"], state["waiting"]
        for standardizer, moments in zip(self.all, state["moments"], strict=False):
            if np.shape(moments) == standardizer.moments.shape:
                standardizer.set_moments(moments)
