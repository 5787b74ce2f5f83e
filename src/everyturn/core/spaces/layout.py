"""A nested space as an ordered list of leaves, and values of it as one array per leaf."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import optree
from gymnasium import spaces
from numpy.typing import NDArray

from everyturn.errors import UsageError

Array: TypeAlias = NDArray[Any]
Tree: TypeAlias = Any  # an array, or a dict or tuple of trees
Path: TypeAlias = tuple[Any, ...]
Space: TypeAlias = spaces.Space[Any]

NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
DEEPEST = 64  # levels of Dict and Tuple
MOST_VALUES = 10_000_000  # of discrete spaces, wherever each takes an entry of an array
PLAIN = {int, float, bool, str, type(None)}  # quicker to test for than the next
_INT64 = np.dtype(np.int64)
_IMMUTABLE = (int, float, str, bytes, np.generic, type(None))


class BadValueError(UsageError):
    """The value at `index` of a batch does not fit a leaf. The caller knows whose it is."""

    def __init__(self, index: int, path: Path, problem: str) -> None:
        super().__init__(index, path, problem)
        self.index, self.path, self.problem = index, path, problem
        self.root = "value"

    def within(self, root: str) -> "BadValueError":
        """Name the column that the leaf belongs to."""
        self.root = root
        return self

    def about(self, root: str) -> str:
        return f"{leaf_name(root, self.path)} {self.problem}"

    def __str__(self) -> str:
        return self.about(self.root)


def leaf_name(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def snapshot(value: Any, copy_other: Callable[[Any], Any] = copy.deepcopy) -> Any:
    """A deep copy, quick for the types that environments usually return."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {key: snapshot(item, copy_other) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([snapshot(item, copy_other) for item in value])
    if kind is spaces.GraphInstance:
        return kind(*snapshot(tuple(value), copy_other))
    return value if isinstance(value, _IMMUTABLE) else copy_other(value)


def copied(value: Any) -> Any:
    """Arrays and containers are copied. Constant arrays are shared, as is a simulator's handle."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value if value.base is None and not value.flags.writeable else value.copy()
    if kind is not dict:
        return snapshot(value, _shared)
    value = value.copy()
    for key, each in value.items():
        if type(each) not in PLAIN:
            value[key] = copied(each)
    return value


def _shared(value: Any) -> Any:
    return value


def objects(values: Sequence[Any]) -> Array:
    """An array [N] of Python objects, even where these are sequences."""
    return np.fromiter(values, object, len(values))


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    return optree.tree_map(function, tree, *others)


def children(space: Space | None) -> list[tuple[Any, Space]] | None:
    """The (key, subspace) pairs of a Dict or Tuple in canonical order; None for a leaf.

    Keys are sorted, so equal Dict spaces have one order however they were built.
    """
    if isinstance(space, spaces.Dict):
        return sorted(space.spaces.items(), key=lambda item: (type(item[0]).__name__, item[0]))
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def require_shallow(depth: int) -> None:
    if depth > DEEPEST:
        raise UsageError(f"A space can be nested {DEEPEST} levels deep at most. Flatten it.")


def require_few(values: int, owner: str) -> None:
    """Refuse before an array with an entry for each of so many discrete values is made."""
    if values > MOST_VALUES:
        raise UsageError(
            f"{owner} has {values:,} discrete values, and the limit is {MOST_VALUES:,}. Describe "
            "it with a Box, or with a MultiDiscrete of a few smaller choices."
        )


@dataclass(frozen=True)
class Leaf:
    """One column of a space. A leaf that is not numeric holds Python objects."""

    path: Path
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    counts: Array | None = None  # [K]: how many values each entry of a discrete leaf can take
    starts: Array | None = None  # [K]: the lowest of them

    @staticmethod
    def of(path: Path, space: Space | None) -> "Leaf":
        if not isinstance(space, NUMERIC):
            return Leaf(path, space, (), np.dtype(object))
        shape, dtype = tuple(int(side) for side in space.shape or ()), np.dtype(space.dtype)
        if isinstance(space, spaces.Box):
            return Leaf(path, space, shape, dtype)
        if isinstance(space, spaces.MultiBinary):
            require_few(math.prod(shape), leaf_name("The space", path))
            counts, starts = np.full(shape, 2), np.zeros(shape)
        else:
            counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            starts = np.asarray(space.start)
        return Leaf(
            path, space, shape, dtype, counts.astype(int).ravel(), starts.astype(int).ravel()
        )

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def numeric(self) -> bool:
        return not self.dtype.hasobject

    def column(self, values: Any) -> Array:
        """N values as a checked array [N, *shape] in the leaf's dtype."""
        if self.dtype.hasobject:
            return objects(values)
        if not len(values):
            return np.zeros((0, *self.shape), self.dtype)
        column, problem = self._convert(values)
        if problem:
            problems = (self._convert([value])[1] for value in values)
            index, problem = next(((i, p) for i, p in enumerate(problems) if p), (0, problem))
            raise BadValueError(index, self.path, problem)
        return column

    def values(self, column: Array) -> list[Any]:
        """The inverse of `column`."""
        if column.ndim == 1 and self.counts is None and self.numeric:
            return [column[i, ...] for i in range(len(column))]  # a Box holds 0-d arrays
        return column.tolist() if column.ndim == 1 and self.dtype == _INT64 else list(column)

    def _convert(self, values: Any) -> tuple[Any, str]:
        try:
            given = np.asarray(values)
        except ValueError:
            return None, "is ragged"
        if given.dtype.kind not in "biuf":
            return None, f"is not numeric: {values[0]!r:.60}"
        if given.shape[1:] != self.shape:
            return None, f"has shape {given.shape[1:]}, but its space has shape {self.shape}"
        column = given
        if given.dtype != self.dtype:
            with np.errstate(all="ignore"):
                column = given.astype(self.dtype)
        floats = column if self.dtype.kind == "f" else given
        if floats.dtype.kind == "f" and not _finite(floats):
            return None, "holds NaN or infinity"
        if column is not given and self.dtype.kind != "f" and (column != given).any():
            return None, f"holds a value that {self.dtype} cannot represent"
        if self.counts is not None:
            offsets = column.reshape(len(column), len(self.counts)) - self.starts
            if np.count_nonzero((offsets < 0) | (offsets >= self.counts)):
                return None, f"is outside {self.space}: {values[0]!r:.60}"
        return column, ""


def _finite(floats: Array) -> bool:
    """Python adds up a few values more quickly than NumPy starts."""
    if floats.size <= 128 and math.isfinite(sum(floats.ravel().tolist())):
        return True
    return 0 not in np.isfinite(floats).tobytes()  # quicker than all()


class Layout:
    """The leaves of a space in canonical order. Without a space, there is one leaf of objects."""

    def __init__(self, space: Space | None, depth: int = 0) -> None:
        require_shallow(depth)
        self.space = space
        self._children = children(space)
        self.nested = self._children is not None
        self._parts = [(key, Layout(part, depth + 1)) for key, part in self._children or ()]
        self.leaves: list[Leaf] = list(_leaves(space, ()))

    def split(self, tree: Tree) -> list[Any]:
        """The leaves of a value or of a batch. They are found by key, never by position."""
        if not self.nested:
            return [tree]
        return [pick([tree], leaf.path)[0] for leaf in self.leaves]

    def join(self, leaves: Sequence[Any]) -> Tree:
        """The inverse of `split`."""
        return self._join(iter(leaves)) if self.nested else leaves[0]

    def _join(self, leaves: Iterator[Any]) -> Tree:
        if not self.nested:
            return next(leaves)
        parts = {key: part._join(leaves) for key, part in self._parts}
        return parts if isinstance(self.space, spaces.Dict) else tuple(parts.values())

    def stack(self, values: Sequence[Tree]) -> list[Array]:
        """N values as one checked array [N, ...] per leaf."""
        if not self.nested:
            return [self.leaves[0].column(values)]
        return [leaf.column(pick(values, leaf.path)) for leaf in self.leaves]

    def unstack(self, columns: Sequence[Array], rows: int = 0) -> list[Tree]:
        """The inverse of `stack`. The values are views of `columns`.

        A space without leaves, such as `Dict({})`, has no column to count, so it needs `rows`.
        """
        if not self.nested:
            return self.leaves[0].values(columns[0])
        if not self.leaves:
            return [self.join([]) for _ in range(rows)]
        items = [leaf.values(column) for leaf, column in zip(self.leaves, columns, strict=True)]
        return [self.join(row) for row in zip(*items, strict=True)]

    def zeros(self, rows: int) -> list[Array]:
        return [np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves]

    def under(self, path: Path) -> list[int]:
        """The positions of the leaves at or below `path`."""
        return [i for i, leaf in enumerate(self.leaves) if leaf.path[: len(path)] == path]

    def at(self, path: Path) -> "Layout":
        """The layout of the subspace at `path`."""
        return dict(self._parts)[path[0]].at(path[1:]) if path else self

    def with_leaves(self, replacements: Sequence[Space]) -> Space:
        """A space of the same nesting with other leaves."""
        return space_of(self.join(replacements))


def space_of(tree: Tree) -> Space:
    """The space for a dict or tuple of spaces."""
    if isinstance(tree, dict):
        return spaces.Dict({key: space_of(part) for key, part in tree.items()})
    return spaces.Tuple([space_of(part) for part in tree]) if isinstance(tree, tuple) else tree


def _leaves(space: Space | None, path: Path) -> Iterator[Leaf]:
    parts = children(space)
    if parts is None:
        yield Leaf.of(path, space)
    for key, part in parts or ():
        yield from _leaves(part, (*path, key))


def pick(values: Sequence[Tree], path: Path) -> Sequence[Any]:
    """The part at `path` of each value."""
    for key in path:
        picked = []
        try:
            for value in values:
                picked.append(value[key])
        except (KeyError, IndexError, TypeError):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.60}"
            raise BadValueError(len(picked), path, f"is missing; found {found}") from None
        values = picked
    return values
