"""The random numbers with which actions are drawn.

A decision's numbers follow from its episode, agent and tick alone. They are thus the same however
the decisions are batched, and whether or not the actor is compiled.
"""

import math
from typing import Any

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.kernels import kernel


class Noise:
    """Those methods of NumPy's generator that a decision uses. A shape begins with its N rows."""

    def __init__(self, seed: int, rows: Array, chosen: Array) -> None:
        self._seed, self._rows, self._chosen, self._used = seed, rows, chosen, 0

    def _draw(self, normal: bool, width: int) -> Any:
        """[N, width]."""
        values = np.empty((len(self._chosen), width), np.float32)
        fill(values, normal, self._used, self._seed, self._rows, self._chosen)
        self._used += width
        return values

    def _shaped(self, normal: bool, shape: Any) -> Any:
        count = shape if type(shape) is int else math.prod(shape)
        return self._draw(normal, count // (len(self._chosen) or 1)).reshape(shape)

    def random(self, size: Any) -> Any:
        return self._shaped(False, size)

    def standard_normal(self, size: Any, dtype: Any = None) -> Any:
        return self._shaped(True, size)

    def uniform(self, low: float, high: float, size: Any) -> Any:
        return low + (high - low) * self.random(size)

    def gumbel(self, size: Any) -> Any:
        return -np.log(-np.log(self.random(size)))


@kernel
def _mixed(state: Any, number: int) -> Any:
    """The `number`-th output of SplitMix64."""
    x = np.uint64(state) + np.uint64(number + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def fill(values: Array, normal: bool, used: int, seed: int, rows: Array, chosen: Array) -> None:
    """Give each of the `chosen` [N] rows its next numbers in `values` [N, width].

    They are standard normal, or else uniform and strictly between 0 and 1.
    """
    for i in range(len(chosen)):
        row = rows[chosen[i]]
        key = _mixed(_mixed(_mixed(seed, row.order), row.tick), row.rank)
        for j in range(values.shape[1]):
            bits = _mixed(key, used + j)
            if normal:
                share = np.float32((np.int64(bits >> np.uint64(24)) + 1) * 2.0**-40)
                angle = np.float32(np.int64(bits & np.uint64(2**24 - 1)) * 2.0**-23 * math.pi)
                values[i, j] = math.sqrt(-2 * math.log(share)) * math.cos(angle)
            else:
                values[i, j] = (np.int64(bits >> np.uint64(41)) + 0.5) * 2.0**-23
