"""What all getters and setters share: the index arithmetic, fills and one-hot codes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from everyturn.episodes.values import stack
from everyturn.spaces.flat import LeafCode
from everyturn.spaces.layout import Layout, Space, tree_map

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
            raise IndexError(
                f"{where()}: index {index} is outside its {length} items and {lookback} of "
                "lookback."
            )
    return positions, single


def _position(index: Any, end: int) -> int:
    index = operator.index(index)
    return index if index >= 0 else end + index


def styled(
    items: list[Any],
    single: bool,
    space: Space | None,
    like: Any,
    fill: Any,
    one_hot: bool,
    numpy: bool,
) -> Any:
    """What a getter returns. `items` may hold MISSING, and `like` is a stored item or MISSING."""
    blank = not items or any(item is MISSING for item in items)
    if space is not None and (blank or one_hot):
        layout = Layout(space)
        like = layout.join([each[0, ...] for each in layout.zeros(1)])
        if one_hot:
            like, *items = _one_hot([like, *items], layout)
    if numpy and not items:
        return np.zeros(0) if like is MISSING else tree_map(lambda leaf: leaf[:0], stack([like]))
    number = isinstance(fill, Number | np.bool_)
    shaped = like is not MISSING and (
        (space is not None and number) or (numpy and (number or not single))
    )
    items = [x if x is not MISSING else _spread(fill, like) if shaped else fill for x in items]
    if not numpy:
        return items[0] if single else items
    return tree_map(lambda leaf: leaf[0], stack(items)) if single else stack(items)


def _spread(fill: Any, like: Any) -> Any:
    """`fill` in the structure and shapes of `like`, and in its dtypes where they can hold it."""
    if isinstance(like, Mapping):
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(like, fill)
        return {key: _spread(fills.get(key), part) for key, part in like.items()}
    if isinstance(like, tuple):
        return tuple(map(_spread, fill if isinstance(fill, tuple) else [fill] * len(like), like))
    like, value = np.asarray(like), np.asarray(fill)
    if value.dtype.kind not in "biuf" or like.dtype.kind not in "biuf":
        return np.full(like.shape, fill, object) if like.shape and not value.ndim else fill
    with np.errstate(all="ignore"):
        fits = like.dtype.kind == "f" or (value.astype(like.dtype) == value).all()
    return np.full(like.shape, value, like.dtype if fits else value.dtype)


def _one_hot(items: list[Any], layout: Layout) -> list[Any]:
    codes = [LeafCode(leaf) for leaf in layout.leaves]

    def encode(item: Any) -> Any:
        pairs = zip(codes, layout.split(item), strict=True)
        return layout.join(
            [x.encode(np.array([part]))[0] if x.one_hot else part for x, part in pairs]
        )

    return [item if item is MISSING else encode(item) for item in items]
