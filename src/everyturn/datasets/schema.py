"""One schema for all files of a dataset, whose spaces and model outputs may first appear late."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.datasets.columns import from_arrow, pa, to_arrow
from everyturn.episodes.getters import stack
from everyturn.experience.views import box_of
from everyturn.spaces.codec import decode_space
from everyturn.spaces.layout import Layout, Space, objects


def output_space(values: Sequence[Any]) -> Space | None:
    """The space of a model output's `values`. None stands for JSON, which holds any."""
    column = stack(values)
    numeric = isinstance(column, np.ndarray) and column.dtype.kind in "biuf"
    return box_of(column.shape[1:], column.dtype) if numeric and np.isfinite(column).all() else None


def common_space(one: Space | None, other: Space | None) -> Space | None:
    if one is None or other is None or one.shape != other.shape:
        return None
    return box_of(one.shape or (), np.promote_types(np.dtype(one.dtype), np.dtype(other.dtype)))


def output_column(space: Space | None, by_row: Mapping[int, Any], length: int) -> Any:
    values = list(by_row.values())
    column = objects(values) if space is None else np.array(values, space.dtype)
    return spread(to_arrow(Layout(space), [column], len(values)), list(by_row), length)


def spread(column: Any, rows: Sequence[int], length: int) -> Any:
    """`column` at `rows` of a table with `length` of them, and null elsewhere."""
    if len(rows) == length:
        return column
    places = np.full(length, -1)
    places[list(rows)] = np.arange(len(rows))
    return column.take(pa.array(places, mask=places < 0))


def widened(table: Any, outputs: Mapping[str, Any], schema: Any, wider: Mapping[str, Any]) -> Any:
    """`table` in a later file's `schema`. `outputs` and `wider` are their encoded output spaces."""
    columns = {name: table[name] for name in table.column_names}
    columns |= {
        new.name: pa.nulls(len(table), new.type) for new in schema if new.name not in columns
    }
    for key, space in outputs.items():
        if space != wider[key]:
            rows = np.flatnonzero(table[key].is_valid().to_numpy()).tolist()
            stored = table[key].drop_null().combine_chunks()
            (values,) = from_arrow(Layout(decode_space(space)), stored, key)
            by_row = dict(zip(rows, values, strict=True))
            columns[key] = output_column(decode_space(wider[key]), by_row, len(table))
    return pa.Table.from_pydict(columns, schema)
