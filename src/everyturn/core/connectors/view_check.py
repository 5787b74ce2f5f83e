"""Noticing a connector that changes the observation while a view still shows it unchanged."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree

from everyturn.core.connectors.base import name_of
from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.views import View
from everyturn.core.spaces.layout import Path, Tree, leaf_name, tree_map
from everyturn.errors import UsageError

_SAME, _COPIED, _CHANGED = range(3)


class ViewCheck:
    """Watches one batch pass through connectors.

    The default model reads a view that holds shift 0 in place of that part of `obs`, so a change
    to the part alone is lost. With `strict` that is refused. The other cases get a warning.
    """

    def __init__(self, views: Mapping[str, View], strict: bool) -> None:
        self._views = {name: each for name, each in views.items() if each.column.endswith("obs")}
        self._strict = strict
        self._found: dict[str, tuple[str, bool]] = {}  # the connector, and whether it is lost
        self._treated: set[str] = set()  # views that have a connector of their own

    def watch(self, connector: Any, call: Callable[[Any, Arrays], Arrays], batch: Arrays) -> Arrays:
        views = {name: view for name, view in self._views.items() if {name, "obs"} <= batch.keys()}
        marks = {
            name: (_Mark(batch["obs"], view.path), _Mark(batch[name], ()))
            for name, view in views.items()
        }
        result = call(connector, batch)
        for name, (part, shown) in marks.items():
            obs, view = result.get("obs"), views[name]
            fate, view_fate = part.fate(obs), shown.fate(result.get(name))
            if name not in result or (view_fate == _CHANGED and fate == _SAME):
                self._treated.add(name)
            elif fate > view_fate and (view_fate == _SAME or 0 in view.shifts):
                lost = fate == _CHANGED and 0 in view.shifts and _at(obs, view.path)[1]
                if lost or name not in self._found:
                    self._found[name] = name_of(connector), lost
        return result

    def report(self) -> None:
        for name, (connector, lost) in self._found.items():
            if name in self._treated:
                continue
            part = leaf_name("obs", self._views[name].path)
            if connector == "DropObservations":
                problem = (
                    f"drop_obs hides all or some of {part}, but view {name!r} still shows it. "
                    "Leave out one of the two, or narrow the view's path."
                )
            else:
                problem = (
                    f"Connector {connector} changes {part}, but the model also gets it unchanged "
                    f"in view {name!r}. Make the connector change batch[{name!r}] too, or remove "
                    "the view."
                )
            if lost and self._strict:
                raise UsageError(problem)
            warnings.warn(problem, stacklevel=2)


class _Mark:
    """A part of a tree as it was before a connector, which may write into it."""

    def __init__(self, tree: Tree, path: Path) -> None:
        self._path, part = path, _at(tree, path)[0]
        self._leaves, self._structure = optree.tree_flatten(part)
        self._values = tree_map(np.array, self._leaves)

    def fate(self, tree: Tree) -> int:
        part = _at(tree, self._path)[0]
        leaves, structure = optree.tree_flatten(part)
        if part is None and set(map(id, self._leaves)) <= set(map(id, optree.tree_leaves(tree))):
            return _SAME  # it has only moved, as in a tuple that lost an earlier entry
        if structure != self._structure or not all(map(_equal, leaves, self._values)):
            return _CHANGED
        return _SAME if list(map(id, leaves)) == list(map(id, self._leaves)) else _COPIED


def _equal(new: Any, old: Any) -> bool:
    if old.dtype.hasobject:
        return list(map(id, np.ravel(new))) == list(map(id, old.ravel()))
    return np.array_equal(new, old)


def _at(tree: Tree, path: Path) -> tuple[Tree, bool]:
    """The part at `path`, or None. Where the nesting ends early, the rest and False."""
    for key in path:
        if not isinstance(tree, dict | tuple):
            return tree, tree is None
        tree = (tree if isinstance(tree, dict) else dict(enumerate(tree))).get(key)
    return tree, True
