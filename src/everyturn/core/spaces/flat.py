"""Nested batches as one float matrix, with discrete leaves one-hot, and back."""

from collections.abc import Sequence

import numpy as np

from everyturn.core.spaces.layout import Array, Layout, Leaf, leaf_name, require_few


class LeafCode:
    """How one numeric leaf becomes `width` floats.

    A discrete leaf is one-hot: float j says whether entry `entries[j]` equals `values[j]`.
    A value outside the space, such as a view's fill, gives zeros.
    """

    def __init__(self, leaf: Leaf) -> None:
        self.leaf, self.size = leaf, leaf.size
        self.one_hot = leaf.counts is not None and type(leaf.space).__name__ != "MultiBinary"
        self.width = self.size
        if self.one_hot:
            assert leaf.counts is not None and leaf.starts is not None
            require_few(sum(leaf.counts.tolist()), leaf_name("The space", leaf.path))
            self.entries = np.repeat(np.arange(self.size), leaf.counts)
            self.firsts = np.cumsum(leaf.counts) - leaf.counts
            self.width = len(self.entries)
            self.values = np.arange(self.width) + (leaf.starts - self.firsts)[self.entries]

    def encode(self, column: Array) -> Array:
        """[N, *shape] to float32 [N, width]."""
        flat = column if column.ndim == 2 else column.reshape(len(column), self.size)
        if self.one_hot:
            flat = flat[:, self.entries] == self.values
        return flat.astype(np.float32, copy=False)

    def decode(self, flat: Array) -> Array:
        if self.one_hot and self.size:
            flat = np.add.reduceat((flat > 0.5) * self.values, self.firsts, axis=1)
        return flat.reshape(len(flat), *self.leaf.shape).astype(self.leaf.dtype)


class FlatCode:
    """The codes of some leaves, side by side."""

    def __init__(self, leaves: Layout | Sequence[Leaf]) -> None:
        self.codes = [
            LeafCode(leaf) for leaf in (leaves.leaves if isinstance(leaves, Layout) else leaves)
        ]
        self.width = sum(code.width for code in self.codes)

    def encode(self, columns: Sequence[Array]) -> Array:
        """One array [N, ...] per leaf to float32 [N, width]."""
        if len(columns) == 1:
            return self.codes[0].encode(columns[0])
        pairs = zip(self.codes, columns, strict=True)
        return np.concatenate([code.encode(column) for code, column in pairs], axis=1)

    def decode(self, flat: Array) -> list[Array]:
        parts = np.split(
            flat, np.cumsum([code.width for code in self.codes[:-1]], dtype=int), axis=1
        )
        return [code.decode(part) for code, part in zip(self.codes, parts, strict=True)]
