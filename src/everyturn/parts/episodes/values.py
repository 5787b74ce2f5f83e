"""Values without a space: comparing them, stacking them, and the space that they suggest."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.experience.views import box_of
from everyturn.core.spaces.codec import Opaque
from everyturn.core.spaces.layout import Space, Tree, objects, space_of, tree_map


def same(one: Any, other: Any) -> bool:
    """Whether two items hold the same values, however they are nested. NaN is the same as NaN."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(same, one, other))
    one, other = np.asarray(one), np.asarray(other)
    return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")


def stack(items: Sequence[Any]) -> Tree:
    """Items as arrays with time on axis 0, in their own structure. What does not fit is objects."""
    first = items[0]
    if all(isinstance(each, Mapping) and each.keys() == first.keys() for each in items):
        return {key: stack([item[key] for item in items]) for key in first}
    if all(isinstance(each, tuple) and len(each) == len(first) for each in items):
        return tuple(stack(part) for part in zip(*items, strict=True))
    try:
        array = np.array(items)
    except ValueError:
        return objects(items)
    return objects(items) if array.dtype.kind in "US" else array


def unstack(batch: Any, rows: int = 0) -> list[Any]:
    """The items of a list, an array, or a structure of arrays. An empty structure needs `rows`."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in unstack((*batch.values(),), rows)]
    if isinstance(batch, tuple) and all(isinstance(x, np.ndarray | Mapping | tuple) for x in batch):
        parts = [unstack(part, rows) for part in batch]
        return list(zip(*parts, strict=True)) if parts else [()] * rows
    return list(batch)


def inferred_space(items: Sequence[Any]) -> Space:
    """Boxes with the shapes and dtypes of `items`, in their structure."""
    batch = stack(items or [np.float32(0)])
    return space_of(tree_map(lambda leaf: _leaf_space(leaf.shape[1:], leaf.dtype), batch))


@functools.lru_cache(256)
def _leaf_space(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space:
    return box_of(shape, dtype) if dtype.kind in "biuf" else Opaque("objects")
