"""Connectors that change what the model sees."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.connectors.base import Connector, positive
from everyturn.core.connectors.moments import Moments
from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.spaces.flat import FlatCode
from everyturn.core.spaces.layout import (
    Array,
    Layout,
    Leaf,
    Path,
    Space,
    Tree,
    dotted,
    leaf_name,
    space_of,
)
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, suggest


def require_numeric(column: str, leaf: Leaf, reader: str) -> None:
    if not leaf.numeric:
        remedy = f'Drop it with drop_obs=["{dotted(leaf.path)}"] (on the command line: --set '
        remedy += f"drop_obs={dotted(leaf.path)}), or turn"
        raise UsageError(
            f"{reader} cannot encode {leaf_name(column, leaf.path)}, which is {leaf.space!r:.60}. "
            f"{remedy if leaf.path else 'Turn'} it into numbers with an env_to_module connector."
        )


def _parts_of(space: Space) -> list[Path]:
    """The paths of its leaves, and of all that holds them."""
    paths = [leaf.path for leaf in Layout(space).leaves]
    return list(dict.fromkeys(path[: end + 1] for path in paths for end in range(len(path))))


class DropObservations(Connector):
    """Hides parts of the observation, and of its views, from the model. Rollouts still hold them.

    Name a part by its key, or by the keys that lead to it, joined by dots.
    """

    lists = ("env_to_module",)

    def __init__(self, keys: str | Sequence[str]) -> None:
        self.keys = [keys] if isinstance(keys, str) else list(keys)

    def arguments(self) -> dict[str, Any]:
        return {"keys": self.keys}

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:
        self._columns = list(columns)
        known = set(map(dotted, _parts_of(columns["obs"])))
        for key in set(self.keys) - known:
            raise UsageError(f"The observation has no part {key!r} to drop. {suggest(key, known)}")

    def require_one_part_each(self, space: Space) -> None:
        for key in self.keys:
            if (named := [leaf_name("obs", x) for x in _parts_of(space) if dotted(x) == key])[1:]:
                raise UsageError(
                    f"Dropping {key!r} would hide both {' and '.join(named)}. Rename one of them, "
                    "or drop it with a connector of your own."
                )

    def __call__(self, batch: Arrays) -> Arrays:
        return batch | {name: self._without(batch[name], ()) for name in self._columns}

    def remaining(self, space: Space) -> Space:
        """The space of a column without the dropped parts. Those of a Tuple move up."""
        layout = Layout(space)
        return space_of(self._without(layout.join([leaf.space for leaf in layout.leaves]), ()))

    def _without(self, tree: Tree, path: Path) -> Tree:
        if not isinstance(tree, dict | tuple):
            return tree
        kept = {
            key: self._without(part, (*path, key))
            for key, part in (tree.items() if isinstance(tree, dict) else enumerate(tree))
            if dotted((*path, key)) not in self.keys
        }
        return kept if isinstance(tree, dict) else tuple(kept.values())


class FlattenObservations(Connector):
    """Flattens `obs` into one float32 array [N, width].

    Keys are sorted, and discrete leaves are one-hot encoded.
    """

    lists = ("env_to_module",)

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:
        self._layout = Layout(columns["obs"])
        for leaf in self._layout.leaves:
            require_numeric("obs", leaf, "FlattenObservations")
        self._code = FlatCode(self._layout)

    def __call__(self, batch: Arrays) -> Arrays:
        if not self._layout.leaves:
            return batch
        return batch | {"obs": self._code.encode(self._layout.split(batch["obs"]))}


class NormalizeObservations(Connector):
    """Standardises the `Box` leaves of `obs` and of its views with a running mean and variance.

    A central critic's global state is standardised too, from the first steps that have one. The
    result is float32, and is clipped to ±`limit`. The statistics change only when the trainer takes
    in new steps. They never change while acting, in evaluation or in a loaded policy.
    """

    lists = ("env_to_module",)

    def __init__(self, limit: float = 10.0) -> None:
        self.limit = positive("limit", limit)

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:
        self._layouts = {name: Layout(space) for name, space in columns.items()}
        self._moments = {
            name: {
                i: Moments(leaf.shape)
                for i, leaf in enumerate(layout.leaves)
                if isinstance(leaf.space, spaces.Box) and MASK not in leaf.path
            }
            for name, layout in self._layouts.items()
        }
        self._of_state: Moments | None = None

    def __call__(self, batch: Arrays) -> Arrays:
        batch = dict(batch)
        for name, layout in self._layouts.items():
            leaves = layout.split(batch[name])
            for i, moments in self._moments[name].items():
                leaves[i] = self._scaled(leaves[i], moments)
            batch[name] = layout.join(leaves)
        if self._of_state and self._knows_state(batch):
            state = SharedRows.of(batch[GLOBAL_STATE]).trimmed()
            batch[GLOBAL_STATE] = SharedRows(self._scaled(state.table, self._of_state), state.index)
        return batch

    def _knows_state(self, batch: Arrays) -> bool:
        """Statistics that came from another run may be those of a state of another width."""
        known = self._of_state and self._of_state.mean.shape
        return GLOBAL_STATE in batch and batch[GLOBAL_STATE].shape[1:] == known

    def _scaled(self, values: Array, moments: Moments) -> Array:
        scaled = (values.astype(np.float32) - moments.centre) * moments.scale
        return np.minimum(np.maximum(scaled, -self.limit), self.limit)

    def update(self, batch: Arrays) -> None:
        for name, layout in self._layouts.items():
            leaves: list[Array] = layout.split(batch[name])
            for i, moments in self._moments[name].items():
                moments.update(leaves[i])
        if GLOBAL_STATE in batch:
            if not (self._of_state and self._knows_state(batch)):
                self._of_state = Moments(batch[GLOBAL_STATE].shape[1:])
            state = SharedRows.of(batch[GLOBAL_STATE])
            self._of_state.update(state.table[np.unique(state.index)])  # each tick counts once

    def _named(self) -> Iterator[tuple[str, Moments]]:
        for name, layout in self._layouts.items():
            for i, moments in self._moments[name].items():
                yield leaf_name(name, layout.leaves[i].path), moments
        if self._of_state:
            yield GLOBAL_STATE, self._of_state

    def get_state(self) -> dict[str, Any]:
        return {name: moments.get_state() for name, moments in self._named()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._of_state = Moments(()) if GLOBAL_STATE in state else None
        for name, moments in self._named():
            moments.set_state(state[name])
