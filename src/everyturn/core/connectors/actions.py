"""Connectors that change actions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from everyturn.core.connectors.base import Connector
from everyturn.core.experience.batch import Arrays
from everyturn.core.spaces.flat import FlatCode
from everyturn.core.spaces.layout import Array, Layout, Space

_HUGE = 1e30  # many environments write the largest float for "no bound"


def bounded(box: spaces.Box) -> Array:
    """Which entries have two real bounds."""
    modest = (box.low.astype(float) > -_HUGE) & (box.high.astype(float) < _HUGE)
    return box.bounded_below & box.bounded_above & modest


class _OnBoxes(Connector):
    """Changes each Box leaf of the actions, with two arrays that depend on its space."""

    lists = ("module_to_env",)

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:
        self._layout = Layout(action_space)
        self._boxes = {
            i: (leaf.dtype, *self._constants(leaf.space))
            for i, leaf in enumerate(self._layout.leaves)
            if isinstance(leaf.space, spaces.Box)
        }

    @abstractmethod
    def _constants(self, box: spaces.Box) -> tuple[Array, Array]: ...

    def _map(self, batch: Arrays, change: Callable[..., Array]) -> Arrays:
        leaves = self._layout.split(batch["actions"])
        for i, constants in self._boxes.items():
            leaves[i] = change(leaves[i], *constants)
        return batch | {"actions": self._layout.join(leaves)}


class RescaleActions(_OnBoxes):
    """Maps the model's range of -1 to 1 onto the bounds of each `Box` entry that has both
    bounds.
    """

    def _constants(self, box: spaces.Box) -> tuple[Array, Array]:
        low, high = np.where(bounded(box), box.low, -1.0), np.where(bounded(box), box.high, 1.0)
        return (low + high) / 2, (high - low) / 2

    def __call__(self, batch: Arrays) -> Arrays:
        return self._map(batch, lambda actions, _, middle, reach: middle + reach * actions)

    def inverse(self, batch: Arrays) -> Arrays:
        """From the environment's units to the model's, for learning from a dataset."""
        return self._map(
            batch, lambda actions, _, middle, reach: (actions - middle) / np.where(reach, reach, 1)
        )


class ClipActions(_OnBoxes):
    """Clips each `Box` leaf of the action to its bounds, and rounds it if its dtype is an
    integer.
    """

    def _constants(self, box: spaces.Box) -> tuple[Array, Array]:
        return box.low, box.high

    def __call__(self, batch: Arrays) -> Arrays:
        return self._map(batch, _nearest)


def _nearest(actions: Array, dtype: np.dtype[np.generic], low: Array, high: Array) -> Array:
    actions = actions if dtype.kind == "f" else np.rint(actions)
    return np.minimum(np.maximum(actions, low), high).astype(dtype)


class FlattenActions(Connector):
    """Flattens the training batch's `actions` into one float32 array [N, width].

    Discrete leaves are one-hot encoded. The environment and the rollouts keep the nested actions.
    """

    lists = ("learner",)

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:
        self._layout = Layout(action_space)
        self._code = FlatCode(self._layout)

    def __call__(self, batch: Arrays) -> Arrays:
        if not self._layout.leaves:
            return batch
        return batch | {"actions": self._code.encode(self._layout.split(batch["actions"]))}
