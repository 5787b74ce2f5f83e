"""What all getters and setters share: the index arithmetic, fills, one-hot codes and stacking."""

import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from everyturn.episodes.chain import MISSING
from everyturn.spaces.flat import LeafCode
from everyturn.spaces.layout import Layout, Space, Tree, objects


def select(
    indices: Any, length: int, lookback: int, from_start: bool, pad: bool, where: Callable[[], str]
) -> tuple[Sequence[int], bool]:
    """The positions that `indices` mean, from index 0, and whether an int was asked for.

    Negative indices count back from `length`, or from 0. With `pad`, positions outside the data
    stay. Otherwise slices are clipped, and ints raise.
    """
    end = 0 if from_start else length
    if indices is None or isinstance(indices, slice):
        bounds = indices or slice(None)
        start = 0 if bounds.start is None else _position(bounds.start, end)
        stop = length if bounds.stop is None else _position(bounds.stop, end)
        step = 1 if bounds.step is None else bounds.step
        if not pad and step > 0:
            start, stop = max(start, -lookback), min(stop, length)
        elif not pad:
            start, stop = min(start, length - 1), max(stop, -lookback - 1)
        return range(start, stop, step), False
    single, positions = isinstance(indices, int) or not np.ndim(indices), []
    for index in (indices,) if single else indices:
        positions.append(place := _position(index, end))
        if not (pad or -lookback <= place < length):
            raise IndexError(
                f"{where()}: index {index} is outside its {length} items and {lookback} of "
                "lookback."
            )
    return positions, single


def _position(index: Any, end: int) -> int:
    index = operator.index(index)
    return index if index >= 0 else end + index


class Style(NamedTuple):
    """How a getter's items are returned."""

    space: Space | None
    fill: Any
    one_hot: bool
    numpy: bool

    def apply(self, items: list[Any], single: bool, example: Callable[[], Any]) -> Any:
        """`items` may hold MISSING. `example()` is any stored item, or MISSING, for its shapes."""
        layout = None if self.space is None else Layout(self.space)
        code = _one_hot_code(layout) if self.one_hot else lambda item: item
        items = [item if item is MISSING else code(item) for item in items]
        if (self.numpy and not items) or any(item is MISSING for item in items):
            like = (
                example()
                if layout is None
                else layout.join([each[0, ...] for each in layout.zeros(1)])
            )
            like = like if like is MISSING else code(like)
            if not items:
                return (
                    np.zeros(0)
                    if like is MISSING
                    else _mapped(lambda leaf: leaf[:0], stack([like]))
                )
            items = [self._filler(like, single) if item is MISSING else item for item in items]
        if not self.numpy:
            return items[0] if single else items
        return _mapped(lambda leaf: leaf[0], stack(items)) if single else stack(items)

    def _filler(self, like: Any, single: bool) -> Any:
        number = isinstance(self.fill, Number | np.bool_)
        shaped = (self.space is not None and number) or (self.numpy and (number or not single))
        return _spread(self.fill, like) if shaped and like is not MISSING else self.fill


def _spread(fill: Any, like: Any) -> Any:
    """`fill` in the structure and shapes of `like`, and in its dtypes where they can hold it."""
    if isinstance(like, Mapping):
        return {
            key: _spread(fill.get(key) if isinstance(fill, Mapping) else fill, part)
            for key, part in like.items()
        }
    if isinstance(like, tuple):
        return tuple(
            _spread(fill[i] if isinstance(fill, tuple) else fill, part)
            for i, part in enumerate(like)
        )
    like, value = np.asarray(like), np.asarray(fill)
    if value.dtype.kind not in "biuf" or like.dtype.kind not in "biuf":
        return np.full(like.shape, fill, object) if like.shape and not value.ndim else fill
    with np.errstate(all="ignore"):
        fits = like.dtype.kind == "f" or (value.astype(like.dtype) == value).all()
    return np.full(like.shape, value, like.dtype if fits else value.dtype)


def _one_hot_code(layout: Layout | None) -> Callable[[Any], Any]:
    assert layout is not None
    codes = [LeafCode(leaf) for leaf in layout.leaves]

    def encode(item: Any) -> Any:
        pairs = zip(codes, layout.split(item), strict=True)
        return layout.join(
            [code.encode(np.array([part]))[0] if code.one_hot else part for code, part in pairs]
        )

    return encode


def _mapped(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, Mapping):
        return {key: _mapped(function, part) for key, part in tree.items()}
    return (
        tuple(_mapped(function, part) for part in tree)
        if isinstance(tree, tuple)
        else function(tree)
    )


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
    if isinstance(first, Mapping) and all(
        isinstance(each, Mapping) and each.keys() == first.keys() for each in items
    ):
        return {key: stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple) and all(
        isinstance(each, tuple) and len(each) == len(first) for each in items
    ):
        return tuple(stack(part) for part in zip(*items, strict=True))
    try:
        array = np.array(items)
    except ValueError:
        return objects(items)
    return objects(items) if array.dtype.kind in "US" else array


def unstack(batch: Any) -> list[Any]:
    """The items of a list, an array, or a structure of arrays."""
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in unstack(tuple(batch.values()))]
    nested = isinstance(batch, tuple) and all(
        isinstance(part, np.ndarray | Mapping | tuple) for part in batch
    )
    return list(zip(*map(unstack, batch), strict=True)) if nested else list(batch)
