"""Nested values as Arrow columns, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.spaces.codec import plain_key
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Leaf, leaf_name, objects
from everyturn.core.storage.codec import from_json, to_json
from everyturn.errors import UsageError, require

pa: Any = require("pyarrow", "datasets")


def to_arrow(layout: Layout, columns: Sequence[Array], rows: int) -> Any:
    """One array [rows, ...] per leaf as one column. Dicts and tuples become structs."""
    if not layout.leaves:  # Parquet has no empty struct
        return pa.nulls(rows)
    if not layout.nested:
        return _leaf_to_arrow(layout.leaves[0], columns[0])
    names = _field_names(layout)
    fields = [
        to_arrow(layout.at((key,)), [columns[i] for i in layout.under((key,))], rows)
        for key in names
    ]
    return pa.StructArray.from_arrays(fields, list(names.values()))


def _field_names(layout: Layout) -> dict[Any, str]:
    keys = dict.fromkeys(leaf.path[0] for leaf in layout.leaves)
    taken = {key for key in keys if isinstance(key, str)}
    return {key: key if isinstance(key, str) else claim_name(plain_key(key), taken) for key in keys}


def claim_name(key: Any, taken: set[str]) -> str:
    """`key` as text that is new in `taken`. Beside "1", the number is "1 (int)"."""
    name = str(key)
    while name in taken:
        name += f" ({type(key).__name__})"
    taken.add(name)
    return name


def _leaf_to_arrow(leaf: Leaf, column: Array) -> Any:
    if isinstance(leaf.space, spaces.Text):
        return pa.array(column, pa.large_string())
    if not leaf.numeric:
        return pa.array([to_json(value) for value in column], pa.large_string())
    flat = pa.array(column.ravel())
    if not leaf.shape:
        return flat
    return pa.LargeListArray.from_arrays(np.arange(len(column) + 1) * leaf.size, flat)


def from_arrow(
    layout: Layout, column: Any, name: str, decode: Callable[[str], Any] = from_json
) -> list[Array]:
    """The inverse of `to_arrow`, checked. It takes any numeric types that hold the same values."""
    if not layout.nested:
        try:
            return [_leaf_from_arrow(layout.leaves[0], column, decode)]
        except BadValueError as error:
            raise UsageError(f"the column {name} {error.problem}") from None
    found = []
    for key, field in _field_names(layout).items():
        where = leaf_name(name, (key,))
        if not pa.types.is_struct(column.type) or column.type.get_field_index(field) < 0:
            raise UsageError(f"the column {where} is missing")
        part = column.flatten()[column.type.get_field_index(field)]
        found += from_arrow(layout.at((key,)), part, where, decode)
    return found


def _leaf_from_arrow(leaf: Leaf, column: Any, decode: Callable[[str], Any]) -> Array:
    rows = len(column)
    if not (rows and leaf.size):
        return np.zeros((rows, *leaf.shape), leaf.dtype)
    if leaf.shape and hasattr(column, "value_lengths") and not column.null_count:
        lengths = column.value_lengths().to_numpy()
        for length in lengths[lengths != leaf.size]:
            raise BadValueError(0, (), f"has {length} entries, but its space has {leaf.size}")
        column = column.flatten()
    if column.null_count:
        raise BadValueError(0, (), "has empty cells")
    if not leaf.numeric:
        texts = column.cast(pa.large_string()).to_pylist()
        is_text = isinstance(leaf.space, spaces.Text)
        return objects(texts if is_text else list(map(decode, texts)))
    values = column.to_numpy(zero_copy_only=False)
    fits = len(values) == rows * math.prod(leaf.shape)
    return leaf.column(values.reshape(rows, *leaf.shape) if fits else values)
