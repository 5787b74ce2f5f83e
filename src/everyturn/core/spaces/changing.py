"""Spaces of changing size. A column holds their values as objects, and a model reads their items.

Each value is some *groups* of items: a graph has nodes and edges, a text has its code points, and a
OneOf has one group for each case, of which one holds an item.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from everyturn.core.spaces.codec import standard
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Path, Space, dotted, pick

MOST_ITEMS = 1_000_000  # in one group of one value
_CODE_POINT = spaces.Box(0, 0x10FFFF, (), np.int64)
_LINK = spaces.Box(0, MOST_ITEMS, (2,), np.int64)


class Items(NamedTuple):
    """One group of N values: how many items each has, and all M of them as [M, ...] per leaf."""

    counts: Array
    columns: list[Array]


class Changing(ABC):
    """`groups` has the layout of one item of each group."""

    def __init__(self, space: Any, groups: dict[Any, Space]) -> None:
        self.space, self.groups = space, {name: Layout(each) for name, each in groups.items()}
        self._inner = [changing_leaves(layout) for layout in self.groups.values()]

    @abstractmethod
    def _split(self, values: Sequence[Any]) -> list[Items]:
        """An error's index is that of the item, which tells its place if there is one value."""

    def _place(self, group: Any, item: int) -> Path:
        return (item,)

    def has_text(self) -> bool:
        inner = (kind for leaves in self._inner for _, kind in leaves.values())
        return isinstance(self, Text) or any(kind.has_text() for kind in inner)

    def sizes(self, values: Sequence[Any]) -> Array:
        """[N]: the number of items in the first group."""
        return self.split(values)[0].counts

    def split(self, values: Sequence[Any], deep: bool = False, text: bool = False) -> list[Items]:
        """The checked groups of N values.

        With `deep`, sets within their items are checked too, and with `text` the characters.
        """
        try:
            return self._checked(values, deep, text)
        except (BadValueError, TypeError, ValueError, LookupError):
            for index, value in enumerate(values):
                try:
                    self._checked([value], deep, text)
                except BadValueError as error:
                    raise BadValueError(index, error.path, error.problem) from None
                except (TypeError, ValueError, LookupError):
                    problem = f"is no value of {self.space!r:.100}: {value!r:.60}"
                    raise BadValueError(index, (), problem) from None
            raise

    def _checked(self, values: Sequence[Any], deep: bool, text: bool) -> list[Items]:
        found = self._split(values)
        for name, items, inner in zip(self.groups, found, self._inner, strict=True) if deep else ():
            try:
                check_changing(inner, items.columns, text)
            except BadValueError as error:
                raise self._within(name, error) from None
        return found

    def _within(self, group: Any, error: BadValueError) -> BadValueError:
        return BadValueError(0, (*self._place(group, error.index), *error.path), error.problem)

    def _listed(self, group: Any, lists: Sequence[Sequence[Any]]) -> Items:
        """From a list of items for each value."""
        counts = _counts(lists)
        try:
            return Items(counts, self.groups[group].stack(list(chain.from_iterable(lists))))
        except BadValueError as error:
            raise self._within(group, error) from None

    def _stacked(self, group: Any, batches: Sequence[Any]) -> Items:
        """From a batch of items for each value. An empty one may have any shape."""
        filled = [i for i, each in enumerate(batches) if each is not None and len(each)]
        counts = np.zeros(len(batches), np.int64)
        columns: list[Array] = []
        for leaf in self.groups[group].leaves:
            parts = pick([batches[i] for i in filled], leaf.path)
            lengths, parts = _counts(parts), [each for each in parts if len(each)]
            if columns and (lengths != counts[filled]).any():
                sizes = f"{lengths[0]} for {dotted(leaf.path)}, but {counts[filled[0]]} before it"
                raise BadValueError(0, (), f"has parts with unequal numbers of items: {sizes}")
            counts[filled] = lengths
            joined: Any = np.concatenate(parts) if leaf.numeric and parts else [*chain(*parts)]
            try:
                columns.append(leaf.column(joined))
            except BadValueError as error:
                raise self._within(group, error) from None
        return Items(counts, columns)


class Set(Changing):
    def __init__(self, space: spaces.Sequence) -> None:
        super().__init__(space, {"items": space.feature_space})

    def _split(self, values: Sequence[Any]) -> list[Items]:
        if any(each is None or isinstance(each, str) for each in values):
            raise TypeError
        if isinstance(self.space.feature_space, spaces.Dict):
            for each in values:
                if len(each) and isinstance(each, Mapping) != self.space.stack:
                    form = "one dict of arrays" if self.space.stack else "a list of dicts"
                    problem = f"must be {form}, since its Sequence has stack={self.space.stack}"
                    raise BadValueError(0, (), problem)
        return [(self._stacked if self.space.stack else self._listed)("items", values)]


class Graph(Changing):
    def __init__(self, space: spaces.Graph) -> None:
        edge: dict[str, Any] = {"links": _LINK}
        if space.edge_space is not None:
            edge["values"] = space.edge_space
        super().__init__(space, {"nodes": space.node_space, "edges": spaces.Dict(edge)})

    def _place(self, group: Any, item: int) -> Path:
        return group, item

    def _split(self, values: Sequence[Any]) -> list[Items]:
        nodes = self._stacked("nodes", [each for each, _, _ in values])
        for shape in {np.shape(links) for _, _, links in values if np.size(_or_empty(links))}:
            if shape[1:] != (2,):
                raise BadValueError(0, (), f"has edge_links of shape {shape}, not (edges, 2)")
        given = [{"values": _or_empty(x), "links": _or_empty(links)} for _, x, links in values]
        edges = self._stacked("edges", given)
        links, sizes = edges.columns[0], np.repeat(nodes.counts, edges.counts)
        for edge in np.flatnonzero(((links < 0) | (links >= sizes[:, None])).any(axis=1)):
            problem = f"joins the nodes {links[edge].tolist()}, but the graph has {sizes[edge]}"
            raise BadValueError(0, ("edges", int(edge)), problem)
        return [nodes, edges]


class Cases(Changing):
    def __init__(self, space: spaces.OneOf) -> None:
        super().__init__(space, dict(enumerate(space.spaces)))

    def _place(self, group: Any, item: int) -> Path:
        return (1,)

    def _split(self, values: Sequence[Any]) -> list[Items]:
        for each in values:
            if not (isinstance(each, tuple | list) and len(each) == 2):
                raise BadValueError(0, (), f"must be a pair (case, value), not {each!r:.60}")
            if each[0] not in self.groups:
                cases = f"the cases of its OneOf are 0 to {len(self.groups) - 1}"
                raise BadValueError(0, (), f"is of case {each[0]!r:.60}, but {cases}")
        return [
            self._listed(group, [[each] if case == group else [] for case, each in values])
            for group in self.groups
        ]


class Text(Changing):
    """Its lengths are not enforced, as the bounds of a Box are not."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, {"codes": _CODE_POINT})
        self._characters = getattr(space, "character_set", None)

    def _split(self, values: Sequence[Any]) -> list[Items]:
        codes = np.frombuffer("".join(values).encode("utf-32-le", "surrogatepass"), "<u4")
        return [Items(_counts(values), [codes.astype(np.int64)])]

    def _checked(self, values: Sequence[Any], deep: bool, text: bool) -> list[Items]:
        known = self._characters
        for each in sorted(set("".join(values)) - known) if text and known else ():
            problem = f"has the character {each!r}, which is not in the charset of its Text space"
            raise BadValueError(0, (), problem)
        return self._split(values)


def changing(space: Any) -> Changing | None:
    """None for any other space. MiniGrid's mission is text, also as a stored space."""
    space = standard(space)
    for gymnasiums, ours in ((spaces.Sequence, Set), (spaces.Graph, Graph), (spaces.OneOf, Cases)):
        if isinstance(space, gymnasiums):
            return ours(space)  # type: ignore[arg-type]
    mission = getattr(space, "name", type(space).__name__) == "MissionSpace"
    return Text(space) if mission or isinstance(space, spaces.Text) else None


def changing_leaves(layout: Layout) -> dict[int, tuple[Path, Changing]]:
    """By their positions among the leaves."""
    return {i: (x.path, kind) for i, x in enumerate(layout.leaves) if (kind := changing(x.space))}


def check_changing(
    leaves: dict[int, tuple[Path, Changing]], columns: Sequence[Any], text: bool = False
) -> None:
    for i, (path, kind) in leaves.items():
        try:
            kind.split(columns[i], True, text)
        except BadValueError as error:
            raise BadValueError(error.index, (*path, *error.path), error.problem) from None


def split_present(kind: Changing, column: Array) -> list[Items]:
    """`split` of a column of any shape. A number or None, such as a view's fill, has no items."""
    values = column.ravel()
    present = np.array([not (x is None or isinstance(x, int | float)) for x in values], bool)
    found = []
    for counts, columns in kind.split(values[present]):
        found.append(Items(np.zeros(column.shape, np.int64), columns))
        found[-1].counts.flat[present] = counts
    return found


def _counts(lists: Sequence[Any]) -> Array:
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    if (most := counts.max(initial=0)) > MOST_ITEMS:
        raise BadValueError(0, (), f"has {most:,} items, and the limit is {MOST_ITEMS:,}")
    return counts


def _or_empty(items: Any) -> Any:
    return () if items is None else items
