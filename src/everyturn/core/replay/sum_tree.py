"""Sampling slots in proportion to their priorities."""

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.kernels import kernel

_FANOUT = 8  # the children of a node fill one cache line
_SMALLEST_WEIGHT = float(np.finfo(np.float32).tiny)
_SMALLEST_ERROR = 1e-6  # keeps every stored step within reach


class SumTree:
    """A tree of sums and minima over `(|error| + 1e-6) ** alpha`. An empty slot holds 0.

    Nodes are recomputed from their children, never adjusted, so rounding errors do not build up.
    The levels lie one after another, from the leaves to the root, and begin at `_starts`.
    """

    def __init__(self, slots: int, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        self._largest_error = 10 ** (250 / max(alpha, 1))  # no sum overflows
        sizes = [slots + -slots % _FANOUT]
        while sizes[-1] > _FANOUT:
            parents = sizes[-1] // _FANOUT
            sizes.append(parents + -parents % _FANOUT)
        self._starts = np.cumsum([0, *sizes])
        self._sums = np.zeros(self._starts[-1] + 1)
        self._minima = np.full(len(self._sums), np.inf)
        self.values = self._sums[:slots]

    def update(self, slots: Array, errors: Array) -> None:
        """Set priorities from finite errors of either sign. A slot of -1 is skipped."""
        values = (np.minimum(np.abs(errors), self._largest_error) + _SMALLEST_ERROR) ** self.alpha
        self.highest = max(self.highest, self.assign(slots, values))

    def assign(self, slots: Array, values: Array) -> float:
        """Returns the highest of the values that it set."""
        return _assign(self._sums, self._minima, self._starts, slots, values)

    def find(self, fractions: Array) -> Array:
        """The slots that lie at `fractions` [N] of the total, each in [0, 1). None is empty."""
        return _descend(self._sums, self._starts, fractions)

    def weights(self, slots: Array, beta: float) -> Array:
        """Importance weights in (0, 1]. The least likely stored step weighs 1."""
        weights = (self._minima[-1] / self.values[slots]) ** beta
        return np.maximum(weights, _SMALLEST_WEIGHT).astype(np.float32)


@kernel
def _assign(sums: Array, minima: Array, starts: Array, slots: Array, values: Array) -> float:
    highest = 0.0
    for i, slot in enumerate(slots):
        if slot >= 0:
            sums[slot] = minima[slot] = values[i]
            highest = max(highest, values[i])
    nodes = slots[slots >= 0]
    for level in range(len(starts) - 1):
        size = starts[level + 1] - starts[level]
        if size <= len(nodes) * _FANOUT // 2:  # near the root, most are there twice
            nodes = np.arange(0, size, _FANOUT)
        for i in range(len(nodes)):
            nodes[i] //= _FANOUT
            if i and nodes[i] == nodes[i - 1]:
                continue
            first, total, least = starts[level] + nodes[i] * _FANOUT, 0.0, np.inf
            for child in range(first, first + _FANOUT):
                total, least = total + sums[child], min(least, minima[child])
            sums[starts[level + 1] + nodes[i]], minima[starts[level + 1] + nodes[i]] = total, least
    return highest


@kernel
def _descend(sums: Array, starts: Array, fractions: Array) -> Array:
    nodes, targets = np.zeros(len(fractions), np.int64), fractions * sums[-1]
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            first, chosen, passed, end = starts[level] + nodes[i] * _FANOUT, 0, 0.0, 0.0
            # The last child that is not empty and begins by the target, whatever the rounding.
            for child in range(_FANOUT):
                reached = (end <= targets[i]) & (sums[first + child] > 0)
                chosen, passed = (child, end) if reached else (chosen, passed)
                end += sums[first + child]
            nodes[i], targets[i] = nodes[i] * _FANOUT + chosen, targets[i] - passed
    return nodes
