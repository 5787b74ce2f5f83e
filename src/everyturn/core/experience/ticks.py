"""What belongs to a tick rather than to an agent, stored once however many agents took part."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from everyturn.core.spaces.layout import Array


class TickTable:
    """Entry i has the global `state` [S] of one tick of one episode, and `observers` [A].

    That says which agent slots observed. A row of a log names its entry in the column `joint`,
    and all logs of one collector share a table. Entry 0 is blank.
    """

    def __init__(self, width: int) -> None:
        self.size = 1
        self.state = np.zeros((1, width), np.float32)
        self.observers = np.zeros((1, 0), bool)

    def append(self, state: Array, observers: Array) -> Array:
        """Add the ticks `state` [N, S] and `observers` [N, A]. Returns their entries [N]."""
        start, self.size = self.size, self.size + len(state)
        if self.size > len(self.state) or observers.shape[1] > self.observers.shape[1]:
            rows = max(len(self.state), 2 * self.size - len(state))
            self.state = _enlarged(self.state[:start], rows, 0)
            self.observers = _enlarged(self.observers[:start], rows, observers.shape[1])
        self.state[start : self.size] = state
        self.observers[start : self.size, : observers.shape[1]] = observers
        return np.arange(start, self.size)

    def absorb(self, other: "TickTable", entries: Array) -> Array:
        """The entries here for `entries` there, each of which is copied once."""
        used, places = np.unique(np.append(0, entries), return_inverse=True)
        added = self.append(other.state[used[1:]], other.observers[used[1:]])
        return np.append(0, added)[places[1:]]


def _enlarged(column: Array, rows: int, width: int) -> Array:
    larger = np.zeros((rows, max(width, column.shape[1])), column.dtype)
    larger[: len(column), : column.shape[1]] = column
    return larger


class SharedRows(NDArrayOperatorsMixin):
    """A column [N, ...] of a batch whose row i is `table[index[i]]`.

    Taking rows copies no values. Any other use makes the whole array, as NumPy would have it.
    """

    def __init__(self, table: Array, index: Array) -> None:
        self.table, self.index = table, index
        self.shape, self.dtype, self.ndim = (len(index), *table.shape[1:]), table.dtype, table.ndim

    @staticmethod
    def of(column: Any) -> "SharedRows":
        if isinstance(column, SharedRows):
            return column
        return SharedRows(np.asarray(column), np.arange(len(column)))

    @staticmethod
    def joined(parts: Sequence["SharedRows"]) -> "SharedRows":
        parts = [part.trimmed() for part in parts]
        starts = np.cumsum([0, *(len(part.table) for part in parts)])
        index = [part.index + start for part, start in zip(parts, starts, strict=False)]
        return SharedRows(np.concatenate([part.table for part in parts]), np.concatenate(index))

    def trimmed(self) -> "SharedRows":
        """The same values, from a table of which at least half is in use."""
        used, index = np.unique(self.index, return_inverse=True)
        return self if 2 * len(used) > len(self.table) else SharedRows(self.table[used], index)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice) or (isinstance(rows, np.ndarray) and rows.ndim == 1):
            return SharedRows(self.table, self.index[rows])
        return np.asarray(self)[rows]

    def __setitem__(self, rows: Any, values: Any) -> None:
        self.table, self.index = np.asarray(self), np.arange(len(self))
        self.table[rows] = values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.table[self.index], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, SharedRows) for each in options.get("out", ())):
            del options["out"]  # `+=` gives a new array, since other rows share these values
        arrays = (np.asarray(each) if isinstance(each, SharedRows) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"SharedRows(shape={self.shape}, dtype={self.dtype})"
