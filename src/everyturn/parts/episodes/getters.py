"""What all getters and setters share: the index arithmetic, fills and one-hot codes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.spaces.flat import LeafCode
from everyturn.core.spaces.layout import Layout, Space

MISSING: Any = object()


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
            held = f"{length} items and {lookback} of lookback"
            raise IndexError(f"{where()}: index {index} is outside its {held}.")
    return positions, single


def _position(index: Any, end: int) -> int:
    index = operator.index(index)
    return index if index >= 0 else end + index


def filler(fill: Any, like: Any) -> Any:
    """`fill` in the structure and shapes of `like`, and in its dtypes where they can hold it."""
    if like is MISSING:
        return fill
    if isinstance(like, Mapping):
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(like, fill)
        return {key: filler(fills.get(key), part) for key, part in like.items()}
    if isinstance(like, tuple):
        return tuple(map(filler, fill if isinstance(fill, tuple) else [fill] * len(like), like))
    like, value = np.asarray(like), np.asarray(fill)
    if value.dtype.kind not in "biuf" or like.dtype.kind not in "biuf":
        return np.full(like.shape, fill, object) if like.shape and not value.ndim else fill
    with np.errstate(all="ignore"):
        fits = like.dtype.kind == "f" or (value.astype(like.dtype) == value).all()
    return np.full(like.shape, value, like.dtype if fits else value.dtype)


def as_in_space(space: Space, items: list[Any], one_hot: bool) -> list[Any]:
    """A blank item of `space` and then `items`, with their discrete leaves `one_hot` if asked."""
    layout = Layout(space)
    codes = [LeafCode(leaf) for leaf in layout.leaves] if one_hot else []

    def encoded(item: Any) -> Any:
        pairs = zip(codes, layout.split(item), strict=True)
        return layout.join([c.encode(np.array([x]))[0] if c.one_hot else x for c, x in pairs])

    blank = layout.join([each[0, ...] for each in layout.zeros(1)])
    return [encoded(x) if one_hot and x is not MISSING else x for x in (blank, *items)]
