"""A trial batch, from which a new policy learns what its connectors and its model give."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.views import View, box_of
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import Opaque
from everyturn.core.spaces.layout import (
    Array,
    Layout,
    Leaf,
    Space,
    Tree,
    children,
    objects,
    tree_map,
)
from everyturn.core.spaces.masks import MASK

# A stored policy keeps reading its observations as it was trained to. Version 1 ignored that a
# Tuple lost a part to `drop_obs`, and read a small grid of bytes only as numbers. Up to version 2,
# `observe_id` was one-hot for any number of agents. Up to version 3, no critic had a `ReturnScale`,
# and no network knew of a game's `stones_in_a_row`.
MODEL_VERSION = 4


class TrialInput(NamedTuple):
    """What is known of a policy's inputs besides their spaces."""

    agent: Any  # one that it plays; None where a stored run could not keep the id
    stages: Sequence[Mapping[str, Space]] = ()  # a stored run's columns after each connector
    new_run: bool = False
    agents: Sequence[Any] = ()  # all that were declared when the policy was new
    model_version: int = MODEL_VERSION

    def batch(
        self, columns: Mapping[str, Space], agent_spaces: AgentSpaces, views: Mapping[str, View]
    ) -> Arrays | None:
        """Two rows that could occur. None if none can be made, and `stages` must do."""
        leaves = Layout(columns["obs"]).leaves
        if self.stages and (self.agent is None or any(isinstance(x.space, Opaque) for x in leaves)):
            return None
        batch = example_of(columns) | {"agent_id": objects([self.agent] * 2)}
        for name, view in views.items():
            if isinstance(view.shift, tuple):  # the space of Python objects has no axis for shifts
                shape = 2, len(view.shift)
                batch[name] = tree_map(
                    lambda x, to=shape: np.resize(x, to) if x.ndim == 1 else x, batch[name]
                )
        if agent_spaces.masks.in_obs:
            batch[MASK] = np.ones((2, agent_spaces.masks.width), bool)
        return batch


def example_of(columns: Mapping[str, Space]) -> Arrays:
    """Two rows that lie in the spaces, and differ where they can. Masks allow every action."""
    layouts = {name: Layout(space) for name, space in columns.items()}
    return {name: each.join(list(map(_example, each.leaves))) for name, each in layouts.items()}


def _example(leaf: Leaf) -> Array:
    if not leaf.numeric:
        space = copy.deepcopy(leaf.space)
        space.seed(0)  # so that loading tries the value that a new run passed
        try:
            return objects(["" if isinstance(space, Opaque) else space.sample()] * 2)
        except NotImplementedError:  # a space of the user's, or a set of them
            return objects([()] * 2)
    if leaf.starts is None or leaf.counts is None:
        low, high = leaf.space.low, leaf.space.high
        step = 0.5 if leaf.dtype.kind == "f" and MASK not in leaf.path else 1
        rows = [np.clip(0, low, high), np.clip(np.where(high > 0, step, -step), low, high)]
    else:
        rows = [leaf.starts, leaf.starts + (leaf.counts > 1)]
    rows = rows[1:] * 2 if MASK in leaf.path else rows
    return np.stack([np.reshape(row, leaf.shape).astype(leaf.dtype) for row in rows])


def spaces_of_objects(columns: Mapping[str, Space], batch: Arrays) -> dict[int, Any]:
    """By the id of each Python object in the first row, its space."""
    found = {}
    for name, space in columns.items():
        layout = Layout(space)
        for leaf, column in zip(layout.leaves, layout.split(batch[name]), strict=True):
            if not leaf.numeric and np.size(column):
                found[id(np.ravel(column)[0])] = leaf.space
    return found


def space_of_column(column: Tree, before: Any, moved: Mapping[int, Any]) -> Space:
    """A leaf that kept its shape and dtype keeps its space. Any other is a Box.

    Python objects keep their space wherever they were `moved`.
    """
    if isinstance(column, dict):
        parts = before.spaces if isinstance(before, spaces.Dict) else {}
        return spaces.Dict(
            {key: space_of_column(part, parts.get(key), moved) for key, part in column.items()}
        )
    if isinstance(column, tuple):
        known = dict(enumerate(before.spaces if isinstance(before, spaces.Tuple) else ()))
        return spaces.Tuple([space_of_column(x, known.get(i), moved) for i, x in enumerate(column)])
    column, leaf = np.asarray(column), Leaf.of((), before)
    if column.dtype.hasobject and column.size and id(column.flat[0]) in moved:
        return moved[id(column.flat[0])]
    is_leaf = before is not None and children(before) is None
    if (
        is_leaf
        and leaf.dtype == column.dtype
        and (leaf.shape == column.shape[1:] or not leaf.numeric)
    ):
        return before
    numeric = column.dtype.kind in "biuf"
    return box_of(column.shape[1:], column.dtype) if numeric else Opaque("Python objects")
