"""A table's columns in the order of episode, agent and time. They wait in a temporary file."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.tables.cells import Cells
from everyturn.parts.tables.sources import Table
from everyturn.parts.tables.steps import Block

_MISSING = "the value is missing."


class SortedColumns:
    """`cells(name)` reads a column. Rows that are empty in all named columns are left out."""

    def __init__(
        self,
        table: Table,
        cells: Callable[[str], Cells],
        keys: tuple[str, str | None, str | None],
        scratch: IO[bytes],
    ) -> None:
        self._table, self._cells, self._file = table, cells, scratch
        self._places: dict[tuple[str, str], tuple[int, np.dtype[Any]]] = {}
        self._episode_column, agent, time = keys
        self.episodes, episodes = cells(self._episode_column).ids()
        self.empty, self.agents, self.time_kind = episodes < 0, None, ""
        if not len(episodes):
            raise UsageError("The table has no rows.")
        agents, times = np.zeros(len(episodes), np.int8), np.arange(len(episodes), dtype=np.int32)
        if agent:
            self.agents, agents = self.cells(agent).ids()
            self._require(agent, agents < 0)
        if time:
            times, self.time_kind = self.cells(time).times()
            self._require(time, np.isnan(times))
        order = np.lexsort(list[Array]([times, agents, episodes]))
        self.order = order[np.count_nonzero(self.empty) :]
        repeated = np.ones(max(len(self.order) - 1, 0), bool)
        for name, values in (("time", times), ("agent", agents), ("episode", episodes)):
            ordered = self.put("", name, values)
            repeated &= ordered[1:] == ordered[:-1]
        for place in np.flatnonzero(repeated):
            raise table.error(
                self.order[place + 1],
                time or "",
                f"the episode has the same time in {table.row(self.order[place])}"
                + (", for the same agent." if agent else ". If several agents act, give agent=."),
            )
        self._ends = np.bincount(ordered).cumsum()  # of the episodes

    def cells(self, name: str) -> Cells:
        cells = self._cells(name)
        if len(cells.values) != len(self.empty):
            raise UsageError(f"The columns {name!r} and {self._episode_column!r} differ in length.")
        for row in np.flatnonzero(self.empty & cells.values.is_valid().to_numpy()):
            raise self._table.error(row, self._episode_column, _MISSING)
        if cells.values.null_count == len(self.empty):
            self._require(name, ~self.empty)
        return cells

    def _require(self, name: str, missing: Array) -> None:
        for row in np.flatnonzero(missing & ~self.empty):
            raise self._table.error(row, name, _MISSING)

    def put(self, role: str, name: str, values: Array) -> Array:
        self._places[role, name], ordered = (self._file.tell(), values.dtype), values[self.order]
        self._file.write(ordered.data)
        return ordered

    def blocks(self, rows: int) -> Iterator[Block]:
        """Each ends with the episode that passes so many `rows`."""
        start = 0
        while start < len(self.order):
            stop = self._ends[self._ends.searchsorted(min(start + rows, len(self.order)))]
            yield self._block(start, stop)
            start = stop

    def _block(self, start: int, stop: int) -> Block:
        def error(row: int, name: str, problem: str) -> UsageError:
            return self._table.error(self.order[start + row], name, problem)

        values: dict[str, dict[str, Array]] = defaultdict(dict)
        for (role, name), (offset, dtype) in self._places.items():
            self._file.seek(offset + start * dtype.itemsize)
            data = self._file.read((stop - start) * dtype.itemsize)
            values[role][name] = np.frombuffer(data, dtype)
        keys = values.pop("")
        return Block(keys["episode"], keys["agent"], keys["time"], values, error)
