"""From models of a player and of the logs to values, with intervals by the jackknife."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.parts.estimating.fits import Fit, Model, fits_for
from everyturn.parts.estimating.logs import Answers, Logs
from everyturn.parts.evaluation.intervals import t_quantile

_EFFECTIVE_STEPS = 30  # that the importance weights of a step of the runs must be worth


class Replicas(NamedTuple):
    """Figures [1 + G]: from some G groups of episodes, and then without each of those.

    `gain` and `robust` [fits, 1 + G] are the fitted and the doubly robust gain over `logged`.
    Without probabilities, `robust` is NaN.
    """

    logged: Array
    gain: Array
    robust: Array
    distances: Array  # [2]: the models' `new_actions` and `extrapolation`


class Judge:
    """Keeps what all players share: the features, and the fits of the logs' own actions."""

    def __init__(self, logs: Logs, seed: int) -> None:
        self._logs, self._seed, self._weights = logs, seed, logs.products(logs.discounts)
        self._returns = np.bincount(logs.runs, self._weights * logs.rewards)
        self._plain: list[Fit] = []
        self._own: dict[Any, Array] = {}

    def replicas(self, answers: Answers, groups: Array, intervals: bool) -> Replicas:
        """`groups` [GROUPS] marks the episodes that count. Without `intervals`, G is 0."""
        logs = self._logs
        subsets = np.vstack([groups, groups & ~np.diag(groups)[groups & intervals]])
        if answers.memory:
            fits = fits_for(logs, answers.memory, self._seed)
        else:
            fits = self._plain = self._plain or fits_for(logs, [], self._seed)
        logged = np.array([self._returns[x[logs.groups[logs.starts]]].mean() for x in subsets])
        gains, robust, distances, ratios = [], [], [], self._ratios(answers)
        for fit in fits:
            if (own := self._own.get(key := (fit, subsets.tobytes()))) is None:
                model = fit(logs.actions)
                own = np.array([self._values(model, x, None)[0] for x in subsets])
                self._own |= {} if answers.memory else {key: own}
            model = fit(answers.actions)
            fitted, correction = np.transpose([self._values(model, x, ratios) for x in subsets])
            # What the fit gets wrong about the logs, it also gets wrong about a player like them.
            gains.append(fitted - own)
            robust.append(gains[-1] + correction)
            distances.append(model[2:])
        return Replicas(logged, np.array(gains), np.array(robust), np.mean(distances, 0))

    def _ratios(self, answers: Answers) -> Array | None:
        """[N]: the discounted importance weight of each step, or 0 where too few have any.

        Whether the player's draw is the logged action stands in for its probability of that.
        """
        logs = self._logs
        if logs.logp is None or any(leaf.counts is None for leaf in logs.spaces.actions.leaves):
            return None
        ratios = np.exp(-logs.logp.astype(float).clip(-50))
        for own, logged in zip(answers.actions, logs.actions, strict=True):
            ratios *= (own == logged).reshape(len(own), -1).all(1)
        ratios *= logs.products(ratios)
        effective = np.bincount(logs.t, ratios) ** 2 / np.bincount(logs.t, ratios**2).clip(1e-300)
        enough = np.logical_and.accumulate(effective >= _EFFECTIVE_STEPS)
        return ratios * self._weights * enough[logs.t] if enough[0] else None

    def _values(self, model: Model, groups: Array, ratios: Array | None) -> tuple[float, float]:
        """The fitted value of the runs' first steps, and the doubly robust correction to it."""
        logs, (reward, matrix) = self._logs, model.solved(groups)
        weights = np.zeros((len(logs.going_on) + 1, len(reward)))
        for t in reversed(range(len(logs.going_on))):
            weights[t] = reward + logs.going_on[t] * (matrix @ weights[t + 1])
        starts = logs.starts[groups[logs.groups[logs.starts]]]
        fitted = model.values(starts, weights).mean()
        if ratios is None:
            return fitted, np.nan
        rows = np.flatnonzero((ratios > 0) & groups[logs.groups])
        later = logs.follows[rows] * model.values(rows + logs.follows[rows], weights)
        errors = logs.rewards[rows] + logs.discounts[rows] * later - model.values(rows, weights)
        return fitted, ratios[rows] @ errors / len(starts)


def mixed(parts: Sequence[tuple[float, Replicas]]) -> Replicas:
    """Of a player that is one of several, with these probabilities."""
    weighted = [[share * column for column in each] for share, each in parts]
    return Replicas(*map(sum, zip(*weighted, strict=True)))  # type: ignore[arg-type]


def with_margin(figures: Array) -> tuple[float, float]:
    """A figure [1 + G] or [fits, 1 + G], and half the width of its 95% interval."""
    figures = np.atleast_2d(figures)
    mean, groups = figures.mean(0), figures.shape[1] - 1
    # The fits' disagreement is an error that no more episodes would mend.
    variance = (groups - 1) * mean[1:].var() + figures[:, 0].var(ddof=len(figures) > 1)
    return float(mean[0]), t_quantile(groups - 1) * float(np.sqrt(variance))
