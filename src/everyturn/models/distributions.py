"""Nested actions as two matrices, and the distributions over them.

`picks` [N, K] has the index chosen for each discrete entry, and `reals` [N, D] the Box entries.
Actions are drawn in NumPy, where a call is cheap. Losses need the torch functions.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from everyturn.errors import UsageError
from everyturn.spaces.flat import FlatCode
from everyturn.spaces.layout import Array, Layout, Tree, leaf_name, require_few

ILLEGAL = -1e30  # finite, so that a probability of 0 times its logarithm is 0
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class ActionCode:
    """`layout` is what a model samples: the action space, with every Box float32 and unbounded."""

    def __init__(self, actions: Layout) -> None:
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
        self.reals = 0
        self._places = []
        for leaf in self.layout.leaves:
            start = self.reals if leaf.counts is None else len(self.counts)
            self._places.append((leaf, slice(start, start + leaf.size)))
            if leaf.counts is None:
                self.reals += leaf.size
            else:
                self.counts += leaf.counts.tolist()
        self.logits, self._widest = sum(self.counts), max(self.counts, default=0)
        self._picks_are_actions = actions.space == spaces.Discrete(self.logits or 1)
        self._ragged = len(set(self.counts)) > 1
        # The place of each choice's values among the logits. Padding points one past them.
        counts, values = np.array(self.counts, int)[:, None], np.arange(self._widest)
        self._grid = np.where(values < counts, np.cumsum(counts, 0) - counts + values, self.logits)

    def columns(self, picks: Any, reals: Any, outputs: Any) -> list[Array]:
        """One array [N, ...] per leaf. `outputs` [N, ...] gives empty leaves their rows."""
        if self._picks_are_actions:
            return [picks[:, 0]]
        if picks is None or reals is None:
            picks, reals = (outputs[:, :0] if each is None else each for each in (picks, reals))
        return [
            (reals[:, place] if leaf.starts is None else picks[:, place] + leaf.starts)
            .reshape(len(outputs), *leaf.shape)
            .astype(leaf.dtype, copy=False)
            for leaf, place in self._places
        ]

    def matrices(self, actions: Tree) -> dict[str, Array]:
        """The inverse of `columns`, from a batch's actions: nested, or from FlattenActions."""
        if not (self.counts or self.reals):
            return {}
        if self._picks_are_actions and actions.ndim == 1:
            return {"picks": actions.astype(np.int64, copy=False)[:, None]}
        flat = isinstance(actions, np.ndarray) and actions.dtype == np.float32
        flat = flat and actions.shape[1:] == (self._flat.width,)
        columns = self._flat.decode(actions) if flat and self.counts else None
        if flat and columns is None:
            return {"reals": actions}
        parts: dict[str, list[Array]] = {}
        for leaf, column in zip(
            self.layout.leaves, columns or self.layout.split(actions), strict=True
        ):
            column = column.reshape(len(column), leaf.size)
            if leaf.starts is None:
                parts.setdefault("reals", []).append(column.astype(np.float32, copy=False))
            else:
                parts.setdefault("picks", []).append(column.astype(np.int64) - leaf.starts)
        return {
            name: each[0] if len(each) == 1 else np.concatenate(each, axis=1)
            for name, each in parts.items()
        }

    def by_choice(self, logits: Any, legal: Any = None) -> Any:
        """Arrays or tensors [N, logits] as [N, K, widest], ILLEGAL where masked or padded."""
        xp: Any = torch if isinstance(logits, Tensor) else np
        if legal is not None:
            logits = xp.where(legal, logits, ILLEGAL)
        if not self._ragged:
            return logits.reshape(-1, len(self.counts), self._widest)
        padded = xp.concatenate([logits, xp.full_like(logits[:, :1], ILLEGAL)], axis=1)
        return padded[:, self._grid]


def log_sum_exp(logits: Array) -> Array:
    """[N, n] to [N]."""
    if logits.size <= 256:  # one call, which is slow per entry
        return np.logaddexp.reduce(logits, 1)
    highest = logits.max(1)
    return highest + np.log(np.exp(logits - highest[:, None]).sum(1))


def draw_picks(logits: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
    """Picks [N, K] from logits [N, K, widest], and log-probabilities [N]. Greedy without rng."""
    flat = logits.reshape(-1, logits.shape[2])
    picks = (flat if rng is None else flat + rng.gumbel(size=flat.shape)).argmax(1)
    logp = flat[np.arange(len(flat)), picks] - log_sum_exp(flat)
    choices = logits.shape[1]
    return picks.reshape(-1, choices), logp if choices == 1 else logp.reshape(-1, choices).sum(1)


def draw_reals(mean: Array, log_std: Array, rng: np.random.Generator | None) -> tuple[Array, Array]:
    """Normal draws [N, D], and their log-density [N]. The mean without rng."""
    noise = np.zeros_like(mean) if rng is None else rng.standard_normal(mean.shape, np.float32)
    return mean + np.exp(log_std) * noise, normal_logp(noise, log_std)


def normal_logp(noise: Any, log_std: Any) -> Any:
    """The log-density [N] of draws that lie `noise` [N, D] deviations from their means."""
    return (-0.5 * noise * noise - (log_std + HALF_LOG_TAU)).sum(1)


def squash(draws: Any, logp: Any) -> tuple[Any, Any]:
    """Arrays or tensors of draws [N, D] through tanh, and the log-density [N] of the result."""
    xp: Any = torch if isinstance(draws, Tensor) else np
    actions = xp.tanh(draws)
    return actions, logp - xp.log(1.000001 - actions * actions).sum(1)
