"""Masks that depend on other parts of the action.

`obs["action_mask"]["order"]["unit"]` is a table with the mask of the part "order" for each value of
the part "unit". Where its row allows nothing, "order" does not apply.

An action's *entries* are numbered: first its K discrete choices, and then its D Box values.
"""

import math
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.layout import Layout, dotted, leaf_name
from everyturn.errors import UsageError


class Entries:
    """Where the parts of an action lie among its entries, and among the options of a flat mask."""

    def __init__(self, actions: Layout) -> None:
        self.leaves = actions.leaves
        discrete = [leaf.counts for leaf in self.leaves if leaf.counts is not None]
        self.counts = np.concatenate([np.zeros(0, int), *discrete])
        self.starts = np.cumsum(np.append(0, self.counts))  # of each choice's options, and the end
        self.of_leaf, used = [], [0, len(self.counts)]
        for leaf in self.leaves:
            kind = leaf.counts is None
            self.of_leaf.append(range(used[kind], used[kind] + leaf.size))
            used[kind] += leaf.size
        self.size = used[1]

    def options(self, entries: range) -> slice:
        return slice(int(self.starts[entries.start]), int(self.starts[entries.stop]))

    def named(self, name: Any) -> list[int]:
        """Those of a part, whose keys are joined by dots. A last number picks one of a vector."""
        found: list[int] = []
        name = str(name)
        above, _, last = name.rpartition(".")
        for leaf, entries in zip(self.leaves, self.of_leaf, strict=True):
            if f"{dotted(leaf.path)}.".startswith(f"{name}."):
                found += entries
            elif dotted(leaf.path) == above and len(leaf.shape) == 1 and last.isdecimal():
                found += entries[int(last) :][:1]
        return found

    def choice(self, name: Any) -> int | None:
        """The entry of a part that is one discrete choice."""
        found = self.named(name)
        return found[0] if len(found) == 1 and found[0] < len(self.counts) else None

    def names(self) -> list[str]:
        if len(self.leaves) == 1 and len(self.leaves[0].shape) == 1:
            return [dotted((*self.leaves[0].path, i)) for i in range(min(self.size, 20))]
        return [dotted(leaf.path) for leaf in self.leaves if leaf.path]


class Table(NamedTuple):
    source: int  # its leaf of the observation
    part: int  # the leaf of the action that it masks
    parents: list[int]  # the entries along its first axes
    size: int


def tables_in(obs: Layout, masks: Iterable[int], entries: Entries) -> list[Table]:
    """The tables among the leaves `masks` of `obs`, each after those of its parents."""
    tables = []
    for source in masks:
        given = obs.leaves[source]
        for part, leaf in enumerate(entries.leaves):
            names = given.path[1 + len(leaf.path) :]
            parents = [x for x in map(entries.choice, names) if x is not None]
            if given.path[1:] != (*leaf.path, *names) or not 0 < len(parents) == len(names):
                continue
            if leaf.counts is not None and leaf.shape and isinstance(names[0], int):
                own = set(parents) & set(entries.of_leaf[part])
                if own or len(given.shape) == 1:
                    continue  # Gymnasium's mask for a MultiDiscrete, which is a tuple of vectors
            wanted = tuple(entries.counts[parents].tolist())
            wanted += () if leaf.counts is None else (int(leaf.counts.sum()),)
            if given.shape != wanted:
                raise UsageError(
                    f"{leaf_name('obs', given.path)} masks {dotted(leaf.path)} for each value of "
                    f"{list(names)}, so it needs the shape {wanted}, not {given.shape}."
                )
            tables.append(Table(source, part, parents, math.prod(wanted)))
    stages = stages_of(entries, tables)
    return sorted(tables, key=lambda x: (max(stages[entries.of_leaf[x.part]], default=0), x.part))


def stages_of(entries: Entries, tables: Sequence[Table], order: Sequence[list[int]] = ()) -> Any:
    """[K + D]: in which stage each entry is chosen: after its parents, and in the given `order`."""
    earlier: dict[int, set[int]] = {}
    pairs = [(x.parents, entries.of_leaf[x.part]) for x in tables]
    for before, after in [*pairs, *pairwise(order)]:
        for entry in after:
            earlier.setdefault(entry, set()).update(before)
    stages = np.zeros(entries.size, int)
    try:
        for entry in TopologicalSorter(earlier).static_order():
            stages[entry] = 1 + max((stages[x] for x in earlier.get(entry, ())), default=-1)
    except CycleError:
        raise UsageError(
            "A part of the action would have to be chosen before itself. Look for a circle in "
            "action_order= and in the masks that depend on other parts."
        ) from None
    return stages


def resolve(entries: Entries, tables: Sequence[Table], mask: Any, discrete: Any, xp: Any) -> Any:
    """What is legal [N, options] given the choices `discrete` [N, K], and what applies [N, K + D].

    `mask` has the tables after the options. An entry that does not apply allows every option, and
    counts as its first. `xp` is numpy or torch.
    """
    start = int(entries.starts[-1])
    legal, applies = mask[:, :start] & True, xp.tile(mask[:, :1] | True, (1, entries.size))
    rows: Any = True
    for number, table in enumerate(tables):
        index, height = discrete[:, 0] * 0, 1
        for parent in table.parents:
            count = int(entries.counts[parent])
            index, height = index * count + discrete[:, parent] * applies[:, parent], height * count
        chosen = index[:, None] == xp.arange(height, device=index.device)
        cells = mask[:, start : start + table.size].reshape(-1, height, table.size // height)
        rows, start = (cells & chosen[:, :, None]).any(1) & rows, start + table.size
        if tables[number + 1 :] and tables[number + 1].part == table.part:
            continue
        part, first = entries.of_leaf[table.part], 0
        if entries.leaves[table.part].counts is None:
            applies[:, part.start : part.stop] = rows
        for entry in part if part.start < len(entries.counts) else ():
            options = entries.options(range(entry, entry + 1))
            row = rows[:, first : (first := first + int(entries.counts[entry]))]
            applies[:, entry] = row.any(1)
            legal[:, options] = (legal[:, options] & row) | ~row.any(1)[:, None]
        rows = True
    return legal, applies
