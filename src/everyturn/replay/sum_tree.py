"""Sampling slots in proportion to their priorities."""

import numpy as np

from everyturn.spaces.layout import Array

# A NumPy call costs as much as a few hundred additions, so the tree is wide and shallow.
_FANOUT = 32
_WIDEST_TOP = 4096
_ONES = np.ones(_FANOUT)
_RUNNING_SUMS = np.triu(np.ones((_FANOUT, _FANOUT)))  # a product with it beats cumsum
_SMALLEST_WEIGHT = float(np.finfo(np.float32).tiny)
_SMALLEST_ERROR = 1e-6  # keeps every stored step within reach


class SumTree:
    """A tree of sums and minima over `(|error| + 1e-6) ** alpha`. An empty slot holds 0.

    Nodes are recomputed from their children, never adjusted, so rounding errors do not build up.
    """

    def __init__(self, slots: int, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        self._largest_error = 10 ** (250 / max(alpha, 1))  # no sum overflows
        depth = 0
        while slots > _WIDEST_TOP:
            slots, depth = -(-slots // _FANOUT), depth + 1
        sizes = [slots * _FANOUT**height for height in range(depth, -1, -1)]
        self._sums = [np.zeros(size) for size in sizes]  # from the leaves to the top
        self._minima = [np.full(size, np.inf) for size in sizes]
        self.values = self._sums[0]

    def update(self, slots: Array, errors: Array) -> None:
        """Set priorities from finite errors of either sign."""
        values = (np.minimum(np.abs(errors), self._largest_error) + _SMALLEST_ERROR) ** self.alpha
        self.highest = float(values.max(initial=self.highest))
        self.assign(slots, values)

    def assign(self, nodes: Array, values: Array | float) -> None:
        self._sums[0][nodes] = self._minima[0][nodes] = values
        for level in range(1, len(self._sums)):
            nodes = nodes // _FANOUT
            if len(nodes) > len(self._sums[level]):
                nodes = np.unique(nodes)
            self._sums[level][nodes] = _children(self._sums[level - 1], nodes).dot(_ONES)
            minima = _children(self._minima[level - 1], nodes).ravel()
            starts = np.arange(0, len(minima), _FANOUT)
            self._minima[level][nodes] = np.minimum.reduceat(minima, starts)

    def find(self, fractions: Array) -> Array:
        """The slots that lie at `fractions` [N] of the total, each in [0, 1). None is empty."""
        edges = np.concatenate([[0], self._sums[-1].cumsum()])
        targets = _below(fractions * edges[-1], edges[-1])
        nodes = edges.searchsorted(targets, "right") - 1
        targets -= edges[nodes]
        firsts = np.arange(0, len(nodes) * _FANOUT, _FANOUT)
        for sums in self._sums[-2::-1]:
            children = _children(sums, nodes)
            ends = children.dot(_RUNNING_SUMS)
            targets = _below(targets, ends[:, -1])
            child = ((ends > targets[:, None]) & (children > 0)).argmax(axis=1)
            nodes = nodes * _FANOUT + child
            if sums is not self.values:
                targets += children.take(firsts + child) - ends.take(firsts + child)
        return nodes

    def weights(self, slots: Array, beta: float) -> Array:
        """Importance weights in (0, 1]. The least likely stored step weighs 1."""
        weights = (self._minima[-1].min() / self.values[slots]) ** beta
        return np.maximum(weights, _SMALLEST_WEIGHT).astype(np.float32)


def _children(level: Array, parents: Array) -> Array:
    return level.reshape(-1, _FANOUT).take(parents, axis=0)


def _below(targets: Array, totals: Array) -> Array:
    """Rounding can lift a target to its total, where only empty slots remain."""
    return np.minimum(targets, totals * (1 - 1e-13))
