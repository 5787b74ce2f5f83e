"""The columns of a dataset. All its files share them, though spaces and outputs may appear late."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience.columns import TIME
from everyturn.core.experience.views import box_of
from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Array, Layout, Space, objects
from everyturn.parts.datasets.columns import from_arrow, pa, to_arrow

NESTED = ("obs", "actions", "new_obs")
NUMBERS: dict[str, Any] = {
    **dict.fromkeys(("episode", "agent", "t", "tick", "durations"), np.int64),
    "rewards": np.float64,
    **dict.fromkeys(("terminateds", "truncateds"), np.bool_),
}
TIMES = (TIME, f"new_{TIME}")  # only where the metadata has "clock"
IDS, JSON = ("eps_id", "agent_id"), ("infos", "step_notes", "episode_notes")


class StoredFile(NamedTuple):
    """An open file. `pieces(name)` gives a column as Arrow arrays."""

    metadata: dict[str, Any]
    pieces: Callable[[str], Iterator[Any]]
    steps: int
    bytes: int  # about as many as it takes in memory


class AgentNotes(NamedTuple):
    """All about one agent but its closed steps. The fields are the keys in `episode_notes`."""

    names: tuple[str, Any, Any, str | None]  # its own episode's id, its id, its module, the chunk's
    spaces: int  # which of the file's pairs
    given: list[bool]  # whether the observation space and the action space were declared
    t: int  # of its first step
    steps: int
    outputs: tuple[str, ...] | None
    rows: list[dict[str, Any]]  # its lookback, and its latest row unless it has never observed

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "AgentNotes":
        return cls._make(stored[name] for name in cls._fields)

    @property
    def lookback(self) -> int:
        return max(len(self.rows) - 1, 0)

    @property
    def length(self) -> int:
        """The number of its rows in a log."""
        return len(self.rows) + self.steps


def suffixed(name: str, group: int) -> str:
    """Agents with other spaces than the first have columns of their own, such as obs_1."""
    return f"{name}_{group}" if group else name


def fixed_columns(groups: int) -> list[str]:
    return [*NUMBERS, *IDS, *JSON, *(suffixed(name, i) for i in range(groups) for name in NESTED)]


def output_space(parts: Sequence[Array]) -> Space | None:
    """The space of a model output, from `parts` of its column. None stands for JSON."""
    if all(x.dtype.kind in "biuf" and x.shape[1:] == parts[0].shape[1:] for x in parts):
        column = np.concatenate(parts)
        return box_of(column.shape[1:], column.dtype) if np.isfinite(column).all() else None
    return None


def spread(space: Space | None, parts: Sequence[tuple[Array, Any]], length: int) -> Any:
    """A column of `length` rows from (rows, one array per leaf), and null elsewhere."""
    layout, places = Layout(space), np.full(length, -1)
    rows = np.concatenate([np.arange(0), *(rows for rows, _ in parts)])
    if space is None:
        parts = [(rows, [objects(values)]) for rows, (values,) in parts]
    leaves = zip(layout.zeros(0), *(leaves for _, leaves in parts), strict=True)
    column = to_arrow(layout, list(map(np.concatenate, leaves)), len(rows))
    places[rows] = np.arange(len(rows))
    return column if len(rows) == length else column.take(pa.array(places, mask=places < 0))


def widened(table: Any, outputs: Mapping[str, Any], schema: Any, wider: Mapping[str, Any]) -> Any:
    """`table` in a later file's `schema`. `outputs` and `wider` are their encoded output spaces."""
    columns = {new.name: pa.nulls(len(table), new.type) for new in schema}
    columns |= {name: table[name] for name in table.column_names}
    for key, space in outputs.items():
        if space != wider[key]:
            rows = np.flatnonzero(table[key].is_valid().to_numpy())
            stored = table[key].drop_null().combine_chunks()
            parts = [(rows, from_arrow(Layout(decode_space(space)), stored, key))]
            columns[key] = spread(decode_space(wider[key]), parts if len(rows) else [], len(table))
    return pa.Table.from_pydict(columns, schema)
