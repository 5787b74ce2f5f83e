"""The observations, actions and masks of a table: their spaces, and their arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import plain_key
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Leaf, leaf_name, pick
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, suggest
from everyturn.parts.datasets.codebook import Codebook, places_in
from everyturn.parts.datasets.labels import (
    CHOICE,
    DATE,
    NUMBER,
    Column,
    columns_of,
    finder,
    table_spaces,
    text_of,
)
from everyturn.parts.tables.cells import Cells
from everyturn.parts.tables.sorting import SortedColumns
from everyturn.parts.tables.steps import Block, Steps

MOST_ACTIONS = 100  # whole numbers with more values than this are amounts


def names_in(given: Any) -> list[str]:
    """The names in a name, or in nested lists and dicts of them."""
    if isinstance(given, Mapping | list | tuple):
        parts = given.values() if isinstance(given, Mapping) else given
        return [name for part in parts for name in names_in(part)]
    if given is not None and not isinstance(given, str):
        raise UsageError(f"The name of a column is text, not {given!r:.60}.")
    return [given] if given else []


class Decisions:
    """Puts their columns into `table`. `earlier` has the spaces of a dataset that is to grow.

    `named` and `given` are pairs for observations and actions: the columns, and a space or None.
    """

    def __init__(
        self,
        table: SortedColumns,
        named: tuple[Any, Any],
        given: Sequence[Any],
        mask: Any,
        categories: Mapping[str, Sequence[Any]],
        earlier: Sequence[Any],
    ) -> None:
        self._table, self._categories = table, categories
        self._kinds = {each.name: each.kind for space in earlier for each in columns_of(space)}
        self._lists: dict[str, tuple[list[str], Array]] = {}  # of each column of legal labels
        obs = [
            self._column("obs", name, leaf, place, None)
            for name, leaf, place in _placed("obs", named[0], given[0])
        ]
        places = _placed("action", named[1], given[1])
        masks = _masks_by_action(mask, [name for name, _, _ in places])
        actions = [self._column("action", *each, masks.get(each[0])) for each in places]
        self.book = Codebook(pair := table_spaces(obs, actions, *given))
        in_obs = [leaf.size for leaf in pair.obs.at((MASK,)).leaves] if pair.masks.in_obs else []
        if MASK in names_in(named[0]) or (in_obs and (not masks or in_obs != [pair.masks.options])):
            raise UsageError(
                f"The observation's {MASK} is filled from the columns of mask=, and from no others."
                " It must be one vector with an entry for each action."
            )

    @property
    def spaces(self) -> AgentSpaces:
        return self.book.spaces

    def _column(self, role: str, name: str, leaf: Leaf | None, place: int, mask: Any) -> Column:
        others, cells = self._read_mask(mask), self._table.cells(name)
        listed = [plain_key(each) for each in self._categories.get(name) or ()]
        kind = CHOICE if name in self._categories else self._kinds.get(name) or cells.kind()
        if leaf and kind == CHOICE and not listed:
            if cells.kind() == CHOICE and not cells.has_flags():
                raise cells.error(
                    cells.first,
                    "is no number. To say which value of the given space each label stands for, "
                    f"list them in order, as in categories={{{name!r}: [...]}}.",
                )
            kind, values = NUMBER, cells.flags() if cells.has_flags() else cells.numbers()
        elif kind != CHOICE:
            values = cells.dates() if kind == DATE else cells.numbers()
            open_kind = role == "action" and kind == NUMBER and name not in self._kinds
            if open_kind and not leaf and (mask or _are_options(values)):
                kind = CHOICE
        labels: list[Any] = []
        if kind == CHOICE:
            labels, values = cells.choices(listed, others)
        if leaf:
            _require_fit(cells, values, labels, leaf, place, role == "action")
        if mask and not (labels or (leaf and leaf.counts is not None)):
            raise UsageError(f"The action {name!r} is no choice, so it cannot have a mask.")
        self._table.put(role, name, values)
        bounded = role == "action" and not (leaf or labels)
        bounds = [float(np.nanmin(values)), float(np.nanmax(values))] if bounded else []
        return Column(name, kind, labels, bounds, mask)

    def _read_mask(self, mask: Any) -> list[str]:
        """Returns the labels that it names."""
        if isinstance(mask, str):
            labels, has, codes = self._table.cells(mask).listed_labels()
            self._lists[mask] = labels, has
            self._table.put("mask", mask, np.where(codes < 0, np.nan, codes))
            return labels
        for name in (mask or {}).values():
            self._table.put("mask", name, self._table.cells(name).flags())
        return list(mask or ())

    def arrays(self, block: Block, steps: Steps) -> tuple[list[Array], list[Array], Array | None]:
        """The leaves of the observations [N, ...] and of the actions [S, ...], and the masks."""
        book, rows = self.book, steps.rows
        masks = (
            np.hstack([self._legal(block, steps, x) for x in book.choices]) if book.masked else None
        )
        # A row that only pays has no observation, and no step reads it.
        seen = np.where(steps.sees, np.arange(len(block.time)), rows[0])
        obs = book.obs_leaves({name: x[seen] for name, x in block.values["obs"].items()}, masks)
        actions = book.action_leaves({name: x[rows] for name, x in block.values["action"].items()})
        return obs, actions, masks

    def _legal(self, block: Block, steps: Steps, entry: Any) -> Array:
        """[N, options]. A final observation with no mask allows every action."""
        name, mask, place = entry.column.name, entry.column.mask, finder(entry.options)
        legal = np.ones((len(block.time), len(entry.options)), bool)
        if isinstance(mask, str):
            (labels, has), codes = self._lists[mask], block.values["mask"][mask]
            listed, given = has[np.nan_to_num(codes).astype(int)], ~np.isnan(codes)
            legal[given] = False
            for label, allowed in zip(labels, listed.T & given, strict=True):
                if place(label) < 0:
                    problem = f"{label!r:.60} is no action. {suggest(label, entry.options)}"
                    block.refuse(allowed, mask, problem)
                legal[allowed, place(label)] = True
        for label, column in mask.items() if isinstance(mask, dict) else ():
            if place(label) < 0:
                raise UsageError(
                    f"mask= names no action {label!r}. {suggest(label, entry.options)}"
                )
            legal[:, place(label)] = block.values["mask"][column] != 0
        start = 0 if entry.column.labels else entry.start
        taken = np.nan_to_num(block.values["action"][name] - start).astype(int)
        for row in np.flatnonzero(steps.acts & ~legal[np.arange(len(legal)), taken]):
            problem = f"the mask of this row forbids {entry.options[taken[row]]!r:.60}."
            raise block.error(int(row), name, problem)
        return legal


def _placed(role: str, given: Any, space: Any) -> list[tuple[str, Leaf | None, int]]:
    """Each column, with the leaf and the place in it that it fills if there is a `space`."""
    names = names_in(given)
    if not names or len(set(names)) < len(names):
        raise UsageError(f"{role}= names one column or more, each once, not {given!r:.100}.")
    if space is None:
        return [(name, None, 0) for name in names]
    if not isinstance(space, spaces.Space):
        raise UsageError(f"Expected a space of Gymnasium for {role}=, not {space!r:.60}.")
    layout, placed = Layout(space), list[tuple[str, Leaf | None, int]]()
    if isinstance(space, spaces.Dict) and not isinstance(given, Mapping):
        given = {name: name for name in names}
    for leaf, _, place in places_in(layout):
        if not place:
            try:
                own = names_in(pick([given], leaf.path)[0])
            except BadValueError:
                own = []
        if len(own) != leaf.size or not leaf.numeric:
            raise UsageError(
                f"{leaf_name(role, leaf.path)} is a {leaf.space}, which the columns {own} do not "
                "fill. Give a column for each entry, and for a Dict a dict of such lists."
            )
        placed.append((own[place], leaf, place))
    for name in set(names).difference(name for name, _, _ in placed):
        raise UsageError(f"The column {name!r} of {role}= has no place in {space}.")
    return placed


def _masks_by_action(mask: Any, actions: list[str]) -> dict[str, Any]:
    masks = {} if not mask else {actions[0]: mask} if len(actions) == 1 else mask
    forms = masks.values() if isinstance(masks, Mapping) and masks.keys() <= {*actions} else [0]
    if not all(isinstance(each, str | Mapping) for each in forms):
        raise UsageError(
            "mask= is a column that lists the legal actions, or a dict with a column of flags for "
            "each action. With several columns of actions, give a dict of those by column."
        )
    return {
        name: each if isinstance(each, str) else {text_of(key): x for key, x in each.items()}
        for name, each in masks.items()
    }


def _are_options(values: Array) -> bool:
    known = values[~np.isnan(values)]
    return bool((known == known.round()).all()) and len(np.unique(known)) <= MOST_ACTIONS


def _require_fit(
    cells: Cells, values: Array, labels: list[Any], leaf: Leaf, place: int, is_action: bool
) -> None:
    """As in an environment, an observation may pass the bounds of its Box."""
    if labels:
        if leaf.counts is None or leaf.counts[place] != len(labels):
            raise UsageError(f"The {len(labels)} labels of {cells.name!r} do not fit {leaf.space}.")
        return
    with np.errstate(all="ignore"):
        stored = values.astype(leaf.dtype)
    fits = np.isfinite(stored) if leaf.dtype.kind == "f" else stored == values
    if leaf.counts is not None and leaf.starts is not None:
        fits &= (stored >= leaf.starts[place]) & (stored < leaf.starts[place] + leaf.counts[place])
    elif is_action:
        fits &= (stored >= leaf.space.low.flat[place]) & (stored <= leaf.space.high.flat[place])
    cells.refuse(~fits & ~np.isnan(values), f"is outside {leaf.space}.")
