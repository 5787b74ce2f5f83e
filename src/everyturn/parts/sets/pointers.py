"""The connector behind the setting `pointer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.connectors.base import Connector
from everyturn.core.experience.batch import Arrays
from everyturn.core.spaces import changing
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Path, Space, dotted, pick
from everyturn.core.spaces.masks import MASK, Masks
from everyturn.errors import UsageError, suggest


class TooManyItemsError(BadValueError):
    """A set is larger than the action that points into it."""


class MaskMissingItems(Connector):
    """Forbids the options of a pointer that lie past the end of its set.

    `pointer` names the set for each part of the action. A name alone is for the only discrete
    part, and True is for the only set too. `sets` then has the path of each entry's set.
    """

    lists = ("env_to_module",)

    def __init__(self, pointer: Any, masks: Masks) -> None:
        self.pointer, self._masks, self._entries = pointer, masks, masks.entries

    def arguments(self) -> dict[str, Any]:
        return {"pointer": self.pointer}

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:
        leaves = changing.changing_leaves(Layout(columns.get("obs"))).values()
        self._kinds = {p: x for p, x in leaves if isinstance(x, changing.Set | changing.Graph)}
        paths, entries = {dotted(path): path for path in self._kinds}, self._entries
        self.sets: dict[int, Path] = {}
        named = isinstance(self.pointer, Mapping)
        for part, name in self.pointer.items() if named else [(None, self.pointer)]:
            entry = entries.choice(part) if named else 0 if len(entries.counts) == 1 else None
            if entry is None:
                raise UsageError(
                    f"A pointer is one Discrete part of the action, and pointer={self.pointer!r} "
                    f"names none in {action_space}. Give the part and its set, as in "
                    f'pointer={{"unit": "units"}}. {suggest(part or "", entries.names())}'
                )
            name = next(iter(paths)) if name is True and len(paths) == 1 else str(name)
            if name not in paths:
                raise UsageError(
                    f"pointer={self.pointer!r} must name a Sequence or a Graph that the model "
                    f"reads. The observation has {list(paths) or 'none'}."
                )
            self.sets[entry] = paths[name]

    def sizes(self, batch: Arrays) -> dict[int, Array]:
        """For each pointer, the number of items [N] in its set."""
        found = {}
        for entry, path in self.sets.items():
            column = pick([batch["obs"]], path)[0]
            exported = not isinstance(column, np.ndarray)
            found[entry] = column.counts if exported else self._kinds[path].sizes(column)
        return found

    def __call__(self, batch: Arrays) -> Arrays:
        sizes, mask = self.sizes(batch), batch.get(MASK)
        if mask is None:
            always = next(iter(sizes.values()))[:, None] >= 0
            mask = always & np.ones(self._masks.width, bool)
        mask = mask.copy()
        for entry, size in sizes.items():
            options = self._entries.options(range(entry, entry + 1))
            present = np.arange(self._entries.counts[entry]) < size[:, None]
            mask[:, options] = mask[:, options] & present
        return batch | {MASK: mask}

    def check(self, batch: Arrays, legal: Array) -> None:
        """Raise where a pointer cannot reach all items, or `legal` [N, options] leaves it none."""
        for entry, size in self.sizes(batch).items():
            path, reach = self.sets[entry], self._entries.counts[entry]
            for row in np.flatnonzero(size > reach).tolist():
                problem = f"has {size[row]} items, but the action that points at one has {reach} "
                problem += "options. Give it as many as the largest set has items"
                raise TooManyItemsError(row, path, problem)
            possible = legal[:, self._entries.options(range(entry, entry + 1))].any(axis=1)
            for row in np.flatnonzero(~possible).tolist():
                problem = "has no item that the mask allows" if size[row] else "is empty"
                problem += ", so the action has nothing to point at"
                raise BadValueError(row, path, problem)
