"""Action masks in all their forms, as one flat row of booleans per observation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.spaces.layout import Array, BadValueError, Layout, Leaf, Tree

MASK = "action_mask"


class Masks:
    """Where each discrete choice of an action space lies in a flat mask.

    A Discrete leaf is one choice; each entry of a MultiDiscrete or MultiBinary leaf is another.
    """

    def __init__(self, obs: Layout, actions: Layout) -> None:
        self._leaves = [leaf for leaf in actions.leaves if leaf.counts is not None]
        self._widths = [int(np.sum(leaf.counts)) for leaf in self._leaves]  # type: ignore[arg-type]
        counts = [count for leaf in self._leaves for count in leaf.counts]  # type: ignore[union-attr]
        self.width = sum(self._widths)
        self._choice_starts = np.cumsum([0, *counts[:-1]])
        self._choice_paths = [leaf.path for leaf in self._leaves for _ in range(leaf.size)]
        self._obs = obs
        self.in_obs = obs.under((MASK,)) if self.width else []

    def read(self, obs: Sequence[Array], infos: Sequence[Mapping[str, Any]]) -> Array | None:
        """Masks [N, width] from N stacked observations or else their infos; None if there are none.

        Where only some infos have a mask, the others allow every action.
        """
        if self.in_obs:
            leaves = [obs[i] for i in self.in_obs]
            return self._flat(self._obs.at((MASK,)).join(leaves), len(leaves[0]))
        if not (self.width and any(infos)):
            return None
        given = [i for i, info in enumerate(infos) if info and info.get(MASK) is not None]
        if not given:
            return None
        masks = np.ones((len(infos), self.width), bool)
        for i in given:
            try:
                masks[i] = self._flat(infos[i][MASK], 1)
            except BadValueError as error:
                raise BadValueError(i, error.path, error.problem) from None
        return masks

    def check(self, masks: Array, must_act: Array | bool = True) -> None:
        """Raise if a row that must act has no legal value for some choice."""
        possible = np.logical_or.reduceat(masks, self._choice_starts, axis=1)
        if np.count_nonzero(possible) < possible.size:
            for row, choice in np.argwhere(~possible & np.reshape(must_act, (-1, 1))):
                problem = "is empty: it allows no legal action"
                raise BadValueError(int(row), self._choice_paths[choice], problem)

    def _flat(self, mask: Tree, rows: int) -> Array:
        """`mask` is one vector for all choices, or mirrors the action space."""
        if not self._leaves[0].path or not _is_nested(mask):
            return _booleans(mask, rows, self.width, ())
        pairs = zip(self._leaves, self._widths, strict=True)
        return np.hstack([_leaf_mask(mask, leaf, rows, width) for leaf, width in pairs])


def _is_nested(mask: Tree) -> bool:
    if isinstance(mask, tuple | list):
        return not all(np.isscalar(part) for part in mask)
    return isinstance(mask, Mapping)


def _leaf_mask(mask: Tree, leaf: Leaf, rows: int, width: int) -> Array:
    for key in leaf.path:
        mask = mask.get(key) if isinstance(mask, Mapping) else dict(enumerate(mask)).get(key)
        if mask is None:
            return np.ones((rows, width), bool)
    return _booleans(mask, rows, width, leaf.path)


def _booleans(mask: Tree, rows: int, width: int, path: tuple[Any, ...]) -> Array:
    if isinstance(mask, Mapping):
        raise BadValueError(0, path, "is a dict, but the action there is not")
    parts = mask if _is_nested(mask) else [mask]  # Gymnasium has a tuple for MultiDiscrete
    flat = np.concatenate([np.reshape(part, (rows, -1)) for part in parts], axis=1)
    if flat.shape[1] != width:
        raise BadValueError(0, path, f"has {flat.shape[1]} entries, but the action needs {width}")
    if flat.dtype.kind not in "biu" and not (flat.dtype.kind == "f" and np.isfinite(flat).all()):
        raise BadValueError(0, path, "holds NaN, infinity or something that is not a number")
    return flat != 0
