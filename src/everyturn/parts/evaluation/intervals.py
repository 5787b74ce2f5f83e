"""95% confidence intervals: of rates, of means over episodes, and of means over seeds."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from everyturn.core.spaces.layout import Array

Interval: TypeAlias = list[float] | None  # None for a single value
RATE = (0.0, 1.0)
_Z = 1.96
_RARE = {1: 0.0513, 2: 0.3554, 3: 0.8177}  # Poisson means that reach each count 5% of the time


@functools.lru_cache(maxsize=256)
def t_quantile(dof: float) -> float:
    """Student's t lies within this of 0 with probability 95%."""
    # With t = sqrt(dof) * tan(angle), the angle's density is proportional to cos ** (dof - 1).
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(dof)), 10_000)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (dof - 1))
    return math.sqrt(dof) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def mean_of(values: Any) -> float:
    """Equal values have exactly that mean, so it lies in their interval of no width."""
    return float(np.clip(fmean(values), np.min(values), np.max(values)))


def t_interval(values: Any) -> list[float]:
    """Student's interval for the mean of two or more values."""
    scale, count = float(np.abs(values).max()) or 1.0, len(values)  # squares must stay finite
    scaled = np.divide(values, scale)
    mean, margin = scaled.mean(), t_quantile(count - 1) * scaled.std(ddof=1) / math.sqrt(count)
    return [float(mean - margin) * scale, float(mean + margin) * scale]


def skewed_interval(values: Array) -> list[float]:
    """Student's interval, with Johnson's correction for skew on the side of the longer tail.

    Moving the other end too would cover too little where both tails are heavy. The `values` differ.
    """
    (low, high), count = t_interval(values), len(values)
    scaled, t = (values - values.min()) / np.ptp(values), t_quantile(count - 1)
    skew = float(np.mean(((scaled - scaled.mean()) / scaled.std(ddof=1)) ** 3))
    shift = (high - low) / (2 * t) * skew * (2 * t**2 + 1) / (6 * math.sqrt(count))
    return [low + min(shift, 0), high + max(shift, 0)]


def wilson(rate: float, count: int) -> list[float]:
    """Wilson's interval. For up to three events, where that covers too little, Poisson's bound."""

    def lower(rate: float) -> float:
        pull = _Z**2 / count
        margin = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
        rare = _RARE.get(round(rate * count), math.inf) / count
        return max(0.0, min(rate, rare, (rate + pull / 2 - margin) / (1 + pull)))

    return [lower(rate), 1 - lower(1 - rate)]


def mean_interval(values: Any, possible: Sequence[float] = ()) -> Interval:
    """For the mean of N episodes. `possible` has outcomes that can occur, seen or not.

    Student's t is too narrow where a few outcomes repeat and one of them is rare. Wins and losses
    then get Wilson's interval, and other outcomes one more episode at each end of their range.
    """
    values = np.asarray(values, float)
    if (count := len(values)) < 2:
        return None
    seen, levels = np.unique(values), np.union1d(values, possible)
    low, high, mean = float(levels[0]), float(levels[-1]), float(values.mean())
    if low == high:
        return [low, high]
    bounded = low == -high or (low, high) == RATE  # as wins and losses are
    if len(levels) == 2 and bounded:
        return [low + (high - low) * x for x in wilson(float(np.mean(values == high)), count)]
    if len(seen) > 3 or len(seen) == count:
        return skewed_interval(values)
    lower, upper = t_interval([*values, low, high])
    if bounded and count > 3:
        lower, upper = max(lower, low), min(upper, high)
    return [min(lower, mean), max(upper, mean)]


def differences_of(values: Array, baseline: Array) -> Array:
    """[episodes], from two arrays [seeds, episodes]. What only rounding has made is none."""
    differences = values.mean(0) - baseline.mean(0)
    return np.where(np.abs(differences) > 1e-12 * np.abs(values).max(0), differences, 0.0)


def difference_interval(values: Array, baseline: Array) -> Interval:
    """For the mean of `values - baseline`. Both are [seeds, episodes], of the same episodes."""
    differences = differences_of(values, baseline)
    reach = float(np.abs(differences).max() or np.ptp(np.concatenate([values, baseline])))
    return _over_seeds([values, baseline], differences) or mean_interval(
        differences, (-reach, reach)
    )


def seeds_interval(values: Array, possible: Sequence[float] = ()) -> Interval:
    """For the mean of `values` [seeds, episodes], over new seeds and new episodes."""
    means = values[0] if (values == values[0]).all() else values.mean(0)  # which would round
    return _over_seeds([values], means) or mean_interval(means, possible)


def _over_seeds(groups: Sequence[Array], by_episode: Array) -> Interval:
    """None unless some seeds differ. `by_episode` [episodes] has the figure whose mean it is."""
    varied = [each for each in groups if np.ptp(each.mean(1)) > 0]
    parts = [(each.mean(1).var(ddof=1) / len(each), len(each) - 1) for each in varied]
    return _around(float(by_episode.mean()), [*parts, _luck(varied, by_episode)]) if parts else None


def _luck(groups: Sequence[Array], by_episode: Array) -> tuple[float, int]:
    """The variance that the seeds' spread lacks, since all seeds play the same episodes."""
    if (count := len(by_episode)) < 2:
        return 0.0, 1
    variance = by_episode.var(ddof=1) / count
    for values in groups:
        residuals = values - values.mean(1, keepdims=True) - values.mean(0) + values.mean()
        variance -= (residuals**2).mean() / ((len(values) - 1) * (count - 1))
    return max(0.0, variance), count - 1


def _around(mean: float, parts: Sequence[tuple[float, int]]) -> Interval:
    """Student's interval for a sum of variances, with Satterthwaite's degrees of freedom."""
    if not (total := sum(variance for variance, _ in parts)):
        return [mean, mean]
    dof = 1 / sum((variance / total) ** 2 / dof for variance, dof in parts)
    margin = t_quantile(max(1, round(dof, 2))) * math.sqrt(total)
    return [mean - margin, mean + margin]


def interquartile_mean(values: Array) -> tuple[float, Interval]:
    """The mean of the seeds in `values` [seeds, episodes], without the best and worst quarter.

    Its interval is Tukey and McLaughlin's, widened by the luck of the episodes.
    """
    means, cut = np.sort(values.mean(1)), len(values) // 4
    kept = means[cut : len(means) - cut]
    spread = np.clip(means, kept[0], kept[-1]).var(ddof=1) * len(means) / len(kept) ** 2
    luck = _luck([values], values.mean(0))
    return float(kept.mean()), _around(float(kept.mean()), [(spread, len(kept) - 1), luck])


def possible_for(values: Any) -> Sequence[float]:
    """A number of `info` that is only ever 0 or 1 is a rate."""
    return RATE if np.isin(values, RATE).all() else ()
