"""Nested actions as two matrices.

`discrete` [N, K] has the index chosen for each discrete entry, and `continuous` [N, D] has the Box
entries. Bounded ones run from -1 to 1 here, and a connector rescales them for the environment.
"""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.flat import FlatCode
from everyturn.core.spaces.layout import Array, Layout, Path, Tree, leaf_name, require_few
from everyturn.core.spaces.tables import Entries, stages_of
from everyturn.errors import UsageError, suggest

ILLEGAL = -1e30  # finite, so that a probability of 0 times its logarithm is 0
DISCRETE, CONTINUOUS = "discrete", "continuous"


class ActionCode:
    """`counts` has each discrete entry's options, `logits` is their sum, and `continuous` is D.

    `layout` is what a model samples: the action space, with every Box float32 and unbounded.
    `stages` [K + D] says when each entry is chosen, and `pointers` has the path of the set that an
    entry points into.
    """

    def __init__(self, agent: AgentSpaces, order: Sequence[Any] | bool = False) -> None:
        actions, self.masks = agent.actions, agent.masks
        for leaf in actions.leaves:
            if not leaf.numeric:
                raise UsageError(
                    f"{leaf_name('actions', leaf.path)} is {leaf.space}, which a policy cannot "
                    "choose. Actions nest Box, Discrete, MultiDiscrete and MultiBinary spaces."
                )
        sizes = [
            n for leaf in actions.leaves if leaf.counts is not None for n in leaf.counts.tolist()
        ]
        require_few(len(sizes) * max(sizes, default=0), "The action space")
        self.env_layout = actions
        leaves = [
            spaces.Box(-np.inf, np.inf, leaf.shape) if leaf.counts is None else leaf.space
            for leaf in actions.leaves
        ]
        self.layout = Layout(actions.with_leaves(leaves))
        self._flat = FlatCode(self.layout)
        self.counts: list[int] = []
        self.continuous = 0
        self._places = []
        for leaf in self.layout.leaves:
            start = self.continuous if leaf.counts is None else len(self.counts)
            self._places.append((leaf, slice(start, start + leaf.size)))
            if leaf.counts is None:
                self.continuous += leaf.size
            else:
                self.counts += leaf.counts.tolist()
        self.logits, self._widest = sum(self.counts), max(self.counts, default=0)
        self._one_discrete = actions.space == spaces.Discrete(self.logits or 1)
        self._ragged = len(set(self.counts)) > 1
        # The place of each choice's values among the logits. Padding points one past them.
        counts, values = np.array(self.counts, int)[:, None], np.arange(self._widest)
        self._grid = np.where(values < counts, np.cumsum(counts, 0) - counts + values, self.logits)
        self._grids = {torch.device("cpu"): torch.tensor(self._grid)}
        entries = self.masks.entries
        self.stages = stages_of(entries, self.masks.tables, _parts_in(order, actions, entries))
        self.staged, self.pointers = bool(self.stages.any()), dict[int, Path]()

    def given(self, mask: Tensor | None, discrete: Tensor) -> tuple[Any, Tensor | None]:
        """`Masks.given`, for tensors."""
        return self.masks.given(mask, discrete, torch)

    def columns(self, discrete: Any, continuous: Any, rows: int) -> list[Array]:
        """One array [N, ...] per leaf. A matrix without columns may be None."""
        if self._one_discrete:
            return [discrete[:, 0]]
        if discrete is None or continuous is None:
            other = discrete if continuous is None else continuous
            empty = np.zeros((rows, 0)) if other is None else other[:, :0]
            discrete, continuous = (empty if x is None else x for x in (discrete, continuous))
        return [
            (continuous[:, place] if leaf.starts is None else discrete[:, place] + leaf.starts)
            .reshape(rows, *leaf.shape)
            .astype(leaf.dtype, copy=False)
            for leaf, place in self._places
        ]

    def matrices(self, actions: Tree) -> dict[str, Array]:
        """The inverse of `columns`, from a batch's actions: nested, or from FlattenActions."""
        if not (self.counts or self.continuous):
            return {}
        if self._one_discrete and actions.ndim == 1:
            return {DISCRETE: actions.astype(np.int64, copy=False)[:, None]}
        flat = isinstance(actions, np.ndarray) and actions.dtype == np.float32
        flat = flat and actions.shape[1:] == (self._flat.width,)
        columns = self._flat.decode(actions) if flat and self.counts else None
        if flat and columns is None:
            return {CONTINUOUS: actions}
        parts: dict[str, list[Array]] = {}
        for leaf, column in zip(
            self.layout.leaves, columns or self.layout.split(actions), strict=True
        ):
            column = column.reshape(len(column), leaf.size)
            if leaf.starts is None:
                parts.setdefault(CONTINUOUS, []).append(column.astype(np.float32, copy=False))
            else:
                parts.setdefault(DISCRETE, []).append(column.astype(np.int64) - leaf.starts)
        return {
            name: each[0] if len(each) == 1 else np.concatenate(each, axis=1)
            for name, each in parts.items()
        }

    def by_choice(self, logits: Any, mask: Any = None) -> Any:
        """Return [N, logits] as [N, K, most options], very negative where masked or padded."""
        xp: Any = torch if isinstance(logits, Tensor) else np
        if mask is not None:
            logits = xp.where(mask, logits, ILLEGAL)
        if not self._ragged:
            return logits.reshape(-1, len(self.counts), self._widest)
        padded = xp.concatenate([logits, xp.full_like(logits[:, :1], ILLEGAL)], axis=1)
        if xp is np:
            return padded[:, self._grid]
        if logits.device not in self._grids:  # a CUDA graph cannot copy an index from the host
            self._grids[logits.device] = torch.tensor(self._grid, device=logits.device)
        return padded[:, self._grids[logits.device]]

    def __getstate__(self) -> dict[str, Any]:
        """A worker may have no GPU."""
        return vars(self) | {"_grids": dict([next(iter(self._grids.items()))])}


def _parts_in(order: Sequence[Any] | bool, actions: Layout, entries: Entries) -> list[list[int]]:
    """The entries of each part in the setting `action_order`."""
    if order is True:
        if isinstance(actions.space, spaces.Dict):
            raise UsageError(
                "A Dict has no reliable order, so action_order must list its parts, as in "
                f"action_order={list(actions.space)}."
            )
        order = range(len(actions.space) if isinstance(actions.space, Sized) else entries.size)
    parts = [entries.named(name) for name in order or ()]
    for name in (name for name, part in zip(order or (), parts, strict=True) if not part):
        hint = suggest(name, entries.names())
        raise UsageError(f"action_order names {name!r}, but the action has no such part. {hint}")
    if len(parts) == 1:
        raise UsageError("action_order needs at least two parts of the action.")
    return parts


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return `values` [..., N, n], with a very negative number where `mask` [N, n] is false."""
    try:
        return values if mask is None else values.where(mask, ILLEGAL)
    except RuntimeError as error:
        raise UsageError(
            f"masked cannot apply the mask to values of the shape {list(values.shape)}. For values "
            f"[N, n, more], give it mask[:, :, None]. {error}"
        ) from None
