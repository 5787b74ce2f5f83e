"""The distributions over nested actions.

Actions are drawn in NumPy, where a call is cheap. Losses need the torch functions.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyturn.core.models.actions import CONTINUOUS, DISCRETE, ActionCode
from everyturn.core.models.batches import Batch, MethodError
from everyturn.core.spaces.layout import Array

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class Distribution:
    """A categorical distribution for each discrete entry, and a normal one for each Box entry.

    `outputs` [N, logits + D] holds the logits, followed by the means. `mask` is [N, logits], and
    `log_std` is [D] or [N, D]. `log_probs` [N, K, most options] is very negative for masked
    options.

    With dependent actions, each entry is conditioned on the earlier entries in `discrete`.
    `applies` [N, K + D], if not None, then marks the entries that are part of the action.
    `log_probs` is 0 for the other entries.
    """

    log_probs: Tensor
    mean: Tensor

    def __init__(
        self,
        actions: ActionCode,
        outputs: Tensor,
        mask: Tensor | None = None,
        log_std: Any = None,
        discrete: Any = None,
    ) -> None:
        if actions.masks.tables and discrete is None:
            raise MethodError("gave Distribution no discrete=, on which the mask depends.")
        mask, self.applies = actions.given(mask, discrete)
        self._actions, self._outputs, self.log_std = actions, outputs, log_std
        if actions.logits:
            logits = outputs[:, : actions.logits] if actions.continuous else outputs
            self.log_probs = actions.by_choice(logits, mask).log_softmax(2)
            if self.applies is not None:
                self.log_probs = self.log_probs * self.applies[:, : len(actions.counts), None]
        if actions.continuous:
            self.mean = outputs[:, actions.logits :]

    def log_prob(self, batch: Batch) -> Tensor:
        """Return the log-probability [N] of the actions in `discrete` and `continuous`."""
        parts = []
        if self._actions.logits:
            chosen = self.log_probs.gather(2, batch[DISCRETE].unsqueeze(2))
            parts.append(chosen.view(-1) if len(self._actions.counts) == 1 else chosen.sum((1, 2)))
        if self._actions.continuous:
            noise = (batch[CONTINUOUS] - self.mean) * (-self.log_std).exp()
            parts.append(self._over_boxes(_normal_terms(noise, self.log_std)))
        return self._total(parts)

    def entropy(self) -> Tensor:
        """Return the entropy [N], summed over the entries of the action."""
        parts = []
        if self._actions.logits:
            parts.append(-(self.log_probs.exp() * self.log_probs).sum((1, 2)))
        if self._actions.continuous:
            parts.append(self._over_boxes(self.log_std + (0.5 + HALF_LOG_TAU)))
        return self._total(parts)

    def kl(self, other: "Distribution") -> Tensor:
        """Return the exact KL(self || other), of shape [N]. Both must have the same mask."""
        parts = []
        if self._actions.logits:
            parts.append((self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((1, 2)))
        if self._actions.continuous:
            log_ratio = self.log_std - other.log_std
            gap = (self.mean - other.mean) * (-other.log_std).exp()
            terms = 0.5 * ((2 * log_ratio).exp() + gap * gap - 1) - log_ratio
            parts.append(self._over_boxes(terms))
        return self._total(parts)

    def _over_boxes(self, terms: Tensor) -> Tensor:
        """[N], from [N, D] or [D]."""
        if self.applies is not None:
            terms = terms * self.applies[:, len(self._actions.counts) :]
        return terms.sum(1) if terms.ndim == 2 else terms.sum().expand(len(self.mean))

    def _total(self, parts: list[Tensor]) -> Tensor:
        return sum(parts[1:], parts[0]) if parts else self._outputs.sum(1)  # no choice: zeros


def squashed_normal(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return reparameterised actions tanh(mean + std * noise) [N, D] and their log-density [N]."""
    return squashed(torch.addcmul(mean, log_std.exp(), noise), normal_log_prob(noise, log_std))


def log_sum_exp(logits: Array) -> Array:
    """[N, n] to [N]."""
    if type(logits) is np.ndarray and logits.size <= 256:  # one call, which is slow per entry
        return np.logaddexp.reduce(logits, 1)
    highest = logits.max(1)
    return highest + np.log(np.exp(logits - highest[:, None]).sum(1))


def draw_discrete(logits: Array, rng: Any) -> tuple[Array, Array]:
    """Indices [N, K] from logits [N, K, widest], and log-probabilities [N]. Greedy without rng."""
    flat, choices = logits.reshape(-1, logits.shape[2]), logits.shape[1]
    drawn = (flat if rng is None else flat + rng.gumbel(size=flat.shape)).argmax(1)
    if type(drawn) is np.ndarray:  # the same, but quicker
        log_prob = flat[np.arange(len(flat)), drawn] - log_sum_exp(flat)
    else:
        log_prob = np.take_along_axis(flat, drawn[:, None], 1)[:, 0] - log_sum_exp(flat)
    log_prob = log_prob if choices == 1 else log_prob.reshape(-1, choices).sum(1)
    return drawn.reshape(-1, choices), log_prob


def draw_normal(mean: Array, log_std: Array, rng: Any) -> tuple[Array, Array]:
    """Normal draws [N, D], and their log-density [N]. The mean without rng."""
    noise = np.zeros_like(mean) if rng is None else rng.standard_normal(mean.shape, np.float32)
    return mean + np.exp(log_std) * noise, normal_log_prob(noise, log_std)


def normal_log_prob(noise: Any, log_std: Any) -> Any:
    """The log-density [N] of draws that lie `noise` [N, D] deviations from their means."""
    return _normal_terms(noise, log_std).sum(1)


def _normal_terms(noise: Any, log_std: Any) -> Any:
    return -0.5 * noise * noise - (log_std + HALF_LOG_TAU)


def squashed(draws: Any, log_prob: Any) -> tuple[Any, Any]:
    """Arrays or tensors of draws [N, D] through tanh, and the log-density [N] of the result."""
    xp: Any = torch if isinstance(draws, Tensor) else np
    actions = xp.tanh(draws)
    return actions, log_prob - xp.log(1.000001 - actions * actions).sum(1)
