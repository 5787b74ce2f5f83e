"""Spaces that know the columns and labels of the table that they came from.

A space keeps them in its attribute `_table`, which is stored with it. So they reach every run.
"""

import copy
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import plain_key, signature
from everyturn.core.spaces.layout import Array, Layout
from everyturn.core.spaces.masks import MASK

NUMBER, DATE, CHOICE = "number", "date", "choice"


class Column(NamedTuple):
    """One entry of a space. A date is stored as seconds since 1970, and a label as its position."""

    name: str
    kind: str = NUMBER
    labels: Sequence[Any] = ()
    bounds: Sequence[float] = ()  # of an action that is a number
    mask: Any = None  # of an action: the column that lists the legal labels, or a column by label


def text_of(label: Any) -> str:
    label = plain_key(label)
    text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
    return unicodedata.normalize("NFC", text.strip())


def finder(labels: Iterable[Any], others: Iterable[Any] = ()) -> Callable[[Any], int]:
    """Gives a label's position, or -1. Case counts only if it tells `labels` or `others` apart."""
    groups = [list(map(text_of, each)) for each in (labels, others)]
    exact = any(len(set(map(str.casefold, each))) < len(set(each)) for each in groups)
    fold: Callable[[str], str] = str if exact else str.casefold
    places = {fold(text): place for place, text in enumerate(groups[0])}
    return lambda label: places.get(fold(text_of(label)), -1)


def columns_of(space: Any) -> list[Column]:
    """One for each entry, in the order of the leaves. Empty unless it came from a table."""
    return [Column(**each) for each in getattr(space, "_table", {}).get("columns", ())]


def given(space: Any) -> Any:
    """The space, or None if it was inferred from a table."""
    return None if getattr(space, "_table", {}).get("inferred") else space


def table_spaces(
    obs: list[Column], actions: list[Column], obs_space: Any, action_space: Any
) -> AgentSpaces:
    """A space that is None is inferred. It is a Dict by column, except for a single action."""
    parts = {each.name: _space_of(each) for each in sorted(actions) if action_space is None}
    inferred = spaces.Dict(parts) if len(parts) != 1 else parts[actions[0].name]
    action_space = _labelled(action_space, inferred, actions)
    parts = {each.name: _space_of(each) for each in sorted(obs)}
    if any(each.mask for each in actions):
        counts = (leaf.counts for leaf in Layout(action_space).leaves)
        parts[MASK] = spaces.MultiBinary(sum(int(x.sum()) for x in counts if x is not None))
    return AgentSpaces.shared(_labelled(obs_space, spaces.Dict(parts), obs), action_space)


def _space_of(column: Column) -> Any:
    if column.kind == CHOICE:
        return spaces.Discrete(len(column.labels))
    low, high = column.bounds or (-np.inf, np.inf)
    return spaces.Box(low, high, (), np.float64)


def _labelled(space: Any, inferred: Any, columns: list[Column]) -> Any:
    result = inferred if space is None else copy.copy(space)
    listed = [each._asdict() for each in (sorted(columns) if space is None else columns)]
    result._table = {"inferred": space is None, "columns": listed}
    return result


def merged(first: AgentSpaces, second: AgentSpaces) -> AgentSpaces | None:
    """Spaces for the rows of two tables, or None if their columns do not go together.

    The labels of the `first` keep their positions.
    """
    sides = []
    for mine, theirs in ((first.obs, second.obs), (first.actions, second.actions)):
        one, two = columns_of(mine.space), columns_of(theirs.space)
        outlines = [[(x.name, x.kind, type(x.mask)) for x in each] for each in (one, two)]
        same_space = signature(given(mine.space)) == signature(given(theirs.space))
        if not (one and same_space and outlines[0] == outlines[1]):
            return None
        sides.append(list(map(_joined, one, two)))
        # Nor can labels move under a mask whose shape was given.
        fixed = given(first.obs.space) is not None and any(each.mask for each in one)
        if (fixed or given(mine.space) is not None) and any(
            list(a.labels) != list(b.labels) for a, b in zip(one, two, strict=True)
        ):
            return None
    return table_spaces(sides[0], sides[1], given(first.obs.space), given(first.actions.space))


def _joined(first: Column, second: Column) -> Column:
    place, ends = finder(first.labels, second.labels), [*first.bounds, *second.bounds]
    return first._replace(
        labels=[*first.labels, *(each for each in second.labels if place(each) < 0)],
        bounds=ends and [min(ends), max(ends)],
        mask=second.mask | first.mask if isinstance(first.mask, dict) else first.mask,
    )


def widest(pairs: Sequence[AgentSpaces]) -> dict[str, AgentSpaces]:
    """By the key of each of `pairs`, the spaces that hold all of those that go with it."""
    found = {}
    for pair in pairs:
        wide, *others = [each for each in pairs if each is pair or merged(each, pair)]
        for other in others:
            wide = merged(wide, other) or wide
        found[pair.key] = wide
    return found


def recoded(
    obs: list[Array], actions: list[Array], own: AgentSpaces, wide: AgentSpaces
) -> tuple[list[Array], list[Array]]:
    """One array [N, ...] for each leaf of `own`, in the spaces `wide` that were `merged` from them.

    An action that its table did not know is illegal in that table's masks.
    """
    obs, actions = list(obs), list(actions)
    options, start = list[int](), 0
    for leaves, mine, theirs in ((obs, own.obs, wide.obs), (actions, own.actions, wide.actions)):
        if given(mine.space) is not None:
            continue
        paths = [leaf.path for leaf in mine.leaves]
        for old, new in zip(columns_of(mine.space), columns_of(theirs.space), strict=True):
            if old.kind == CHOICE:
                places = np.array(list(map(finder(new.labels, old.labels), old.labels)))
                leaf = paths.index((old.name,)) if mine.nested else 0
                leaves[leaf] = places[leaves[leaf]]
                if leaves is actions:
                    options, start = [*options, *(start + places)], start + len(new.labels)
    for leaf in own.masks.in_obs if options and given(own.obs.space) is None else ():
        old_masks, obs[leaf] = obs[leaf], np.zeros((len(obs[leaf]), start), obs[leaf].dtype)
        obs[leaf][:, options] = old_masks
    return obs, actions
