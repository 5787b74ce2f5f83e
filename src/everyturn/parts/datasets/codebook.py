"""Between rows of named values and the arrays of spaces that came from a table."""

import datetime
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, Layout, Leaf, Tree, objects
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, suggest
from everyturn.parts.datasets.labels import CHOICE, DATE, Column, columns_of, finder, given

FLAGS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
BETWEEN_LABELS = "|"  # in a cell that lists the legal actions
_EPOCH = datetime.datetime(1970, 1, 1)
_FLAG_AT, _FLAG_VALUES = finder(FLAGS), list(FLAGS.values())


class Entry(NamedTuple):
    """Where a column lies in a space."""

    column: Column
    leaf: Leaf
    index: int  # type: ignore[assignment]  # of the leaf
    place: int  # in the flattened leaf

    @property
    def options(self) -> Sequence[Any]:
        """What it can be, if it is discrete."""
        if self.column.labels or self.leaf.counts is None:
            return self.column.labels
        return range(self.start, self.start + int(self.leaf.counts[self.place]))

    @property
    def start(self) -> int:
        return 0 if self.leaf.starts is None else int(self.leaf.starts[self.place])


def places_in(layout: Layout) -> Iterator[tuple[Leaf, int, int]]:
    """The leaf, its index and the place in it, of each entry that is no mask."""
    for index, leaf in enumerate(layout.leaves):
        if leaf.path[:1] != (MASK,):
            yield from ((leaf, index, place) for place in range(leaf.size))


class Codebook:
    """Values by column are arrays [N] of numbers, in which a label is its position."""

    def __init__(self, spaces: AgentSpaces) -> None:
        self.spaces, self.inferred = spaces, given(spaces.obs.space) is None
        self.obs, self.actions = (
            [Entry(x, *at) for x, at in zip(columns_of(side.space), places_in(side), strict=True)]
            for side in (spaces.obs, spaces.actions)
        )
        self.choices = [each for each in self.actions if each.leaf.counts is not None]
        self.masked = any(each.column.mask for each in self.actions)
        entries = (*(each for each in self.obs if each.column.labels), *self.choices)
        self._finders = {each.column.name: finder(each.options) for each in entries}

    @staticmethod
    def of(spaces: AgentSpaces) -> "Codebook | None":
        labelled = all(hasattr(side.space, "_table") for side in (spaces.obs, spaces.actions))
        return Codebook(spaces) if labelled else None

    @staticmethod
    @functools.lru_cache(64)
    def required_by(spaces: AgentSpaces) -> "Codebook | None":
        """That of spaces that were inferred, whose own form no user knows."""
        return Codebook(spaces) if given(spaces.obs.space) is None else None

    def obs_leaves(self, values: Mapping[str, Array], masks: Array | None) -> list[Array]:
        leaves = _leaves(self.spaces.obs, self.obs, values)
        for index in self.spaces.masks.in_obs:
            leaves[index][:] = np.reshape(masks, leaves[index].shape)  # type: ignore[arg-type]
        return leaves

    def action_leaves(self, values: Mapping[str, Array]) -> list[Array]:
        return _leaves(self.spaces.actions, self.actions, values)

    def is_row(self, obs: Any) -> bool:
        """If the space was given, an observation may also be in the form of that."""
        if not hasattr(obs, "keys"):
            return False
        paths = (each.leaf.path for each in self.obs)
        return self.inferred or not all(path and path[0] in obs for path in paths)

    def observed(self, rows: Any, batched: bool) -> tuple[Tree, Array | None]:
        """One row, or a sequence for each column, as observations, and any masks beside them."""

        def cells(name: str) -> Sequence[Any]:
            if name not in rows:
                raise UsageError(f"The row has no {name!r}. {suggest(name, rows.keys(), False)}")
            if batched and (isinstance(rows[name], str) or not isinstance(rows[name], Iterable)):
                raise UsageError(f"A batch has a sequence for each column, but {name!r} is none.")
            return list(rows[name]) if batched else [rows[name]]

        values = {x.column.name: self._numbers(x, cells(x.column.name)) for x in self.obs}
        if len(counts := set(map(len, values.values()))) > 1:
            raise UsageError(f"The columns of this batch have different lengths: {sorted(counts)}.")
        masks = [np.ones((*counts, len(each.options)), bool) for each in self.choices]
        for entry, legal in zip(self.choices, masks, strict=True):
            if isinstance(mask := entry.column.mask, str):
                legal[:] = False
                for row, cell in enumerate(cells(mask)):
                    listed = cell.split(BETWEEN_LABELS) if isinstance(cell, str) else np.ravel(cell)
                    legal[row, [self._position(entry, each) for each in listed]] = True
            for label, name in mask.items() if isinstance(mask, dict) else ():
                legal[:, self._position(entry, label)] = [_flag(name, x) for x in cells(name)]
        flat = np.hstack(masks) if self.masked else None
        obs = self.spaces.obs.join(self.obs_leaves(values, flat))
        return obs, None if self.spaces.masks.in_obs else flat

    def rows(self, obs: Sequence[Array]) -> list[dict[str, Any]]:
        """The inverse of `observed` for inferred spaces, with a dict for each row."""
        masks = self.spaces.masks.read(obs, ())
        cells = {each.column.name: _values(each, obs).tolist() for each in self.obs}
        widths = np.cumsum([len(each.options) for each in self.choices[:-1]], dtype=int)
        parts = () if masks is None else np.split(masks, widths, axis=1)
        for entry, legal in zip(self.choices, parts, strict=False):
            if isinstance(mask := entry.column.mask, str):
                cells[mask] = [[entry.options[i] for i in each.nonzero()[0]] for each in legal]
            for label, name in mask.items() if isinstance(mask, dict) else ():
                cells[name] = legal[:, self._position(entry, label)].tolist()
        return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]

    def answers(self, actions: Sequence[Array], row: int | None = None) -> Any:
        """In the table's labels, for all rows or one. Several columns give a dict."""
        found = {each.column.name: _values(each, actions) for each in self.actions}
        found = found if row is None else {name: each.item(row) for name, each in found.items()}
        return found if len(found) > 1 else found[self.actions[0].column.name]

    def taken(self, answers: Sequence[Any]) -> list[Array]:
        """The inverse of `answers`, from one answer for each row."""
        names, values = [each.column.name for each in self.actions], {}
        for answer in answers if names[1:] else ():
            if not (isinstance(answer, Mapping) and answer.keys() >= set(names)):
                raise UsageError(f"An action is a dict with the keys {names}, not {answer!r:.60}.")
        for entry, name in zip(self.actions, names, strict=True):
            values[name] = self._numbers(
                entry, [x[name] for x in answers] if names[1:] else answers
            )
        return self.action_leaves(values)

    def _numbers(self, entry: Entry, cells: Sequence[Any]) -> Array:
        if entry.column.kind == CHOICE:
            return np.array([self._position(entry, cell) for cell in cells], np.int64)
        return np.array([_number(entry.column, cell) for cell in cells])

    def _position(self, entry: Entry, label: Any) -> int:
        if (place := self._finders[entry.column.name](label)) < 0:
            raise UsageError(
                f"The table had no {label!r:.60} in its column {entry.column.name!r}. "
                f"{suggest(label, entry.options)}"
            )
        return place


def _leaves(layout: Layout, entries: list[Entry], values: Mapping[str, Array]) -> list[Array]:
    count = len(values[entries[0].column.name])
    flat = [np.zeros((count, leaf.size)) for leaf in layout.leaves]
    for each in entries:
        start = each.start * (each.column.kind == CHOICE)
        flat[each.index][:, each.place] = values[each.column.name] + start
    pairs = zip(layout.leaves, flat, strict=True)
    return [leaf.column(numbers.reshape(count, *leaf.shape)) for leaf, numbers in pairs]


def _values(entry: Entry, leaves: Sequence[Array]) -> Array:
    numbers = leaves[entry.index].reshape(-1, entry.leaf.size)[:, entry.place]
    if entry.column.kind == CHOICE:
        return objects(entry.column.labels)[numbers - entry.start]
    if entry.column.kind == DATE:
        return objects([_EPOCH + datetime.timedelta(seconds=x) for x in numbers.tolist()])
    return numbers


def _number(column: Column, cell: Any) -> float:
    with suppress(TypeError, ValueError):
        if column.kind == DATE:
            moment = datetime.datetime.fromisoformat(str(cell))
            return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
        if math.isfinite(number := float(cell)):
            return number
    wanted = "a datetime, or text such as 2024-01-31 08:00" if column.kind == DATE else "a number"
    raise UsageError(f"{column.name!r} must be {wanted}, not {cell!r:.60}.")


def _flag(name: str, cell: Any) -> bool:
    if (place := _FLAG_AT(cell)) < 0:
        raise UsageError(f"{name!r} must be true or false, not {cell!r:.60}.")
    return _FLAG_VALUES[place]
