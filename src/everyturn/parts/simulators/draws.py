"""The `rng` of a compiled simulator: some methods of NumPy's generator, on one word of state.

The same source runs compiled and uncompiled, so both give the same draws.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

STATE = np.dtype([("_counter", np.int64)])
STRIDE, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = 2**64


def scrambled(counter: int) -> int:
    """The upper 62 bits of SplitMix64's output number `counter`."""
    x = int(counter) * STRIDE % _WORD
    x = (x ^ x >> 30) * FIRST_FACTOR % _WORD
    x = (x ^ x >> 27) * SECOND_FACTOR % _WORD
    return (x ^ x >> 31) >> 2


def count_of(options: Any) -> int:
    """As in NumPy, a number n stands for the options 0 to n - 1."""
    return len(options) if np.ndim(options) else options


def option_at(options: Any, index: int) -> Any:
    return options[index] if np.ndim(options) else index


def _sized(draw: Callable[..., Any], dtype: type) -> Callable[..., Any]:
    """From a draw with two parameters to one that also takes a `size`."""

    def drawn(rng: Any, first: Any, second: Any, size: Any) -> Any:
        if size is None:
            return draw(rng, first, second)
        out: Any = np.empty(size, dtype)
        entries = out.ravel()
        for i in range(len(entries)):
            entries[i] = draw(rng, first, second)
        return out

    return drawn


def _uniform(rng: Any, low: float, high: float) -> float:
    return low + (high - low) * rng._fraction()


def _integer(rng: Any, low: int, high: int) -> int:
    if high <= low:
        raise ValueError("rng was asked to draw from no values")
    return low + rng._below(high - low)


def _normal(rng: Any, mean: float, deviation: float) -> float:
    if not deviation >= 0:
        raise ValueError("rng needs a scale of 0 or more")
    radius = math.sqrt(-2 * math.log(rng._fraction()))
    return mean + deviation * radius * math.cos(2 * math.pi * rng._fraction())


def _lognormal(rng: Any, mean: float, deviation: float) -> float:
    return math.exp(_normal(rng, mean, deviation))


def _exponential(rng: Any, scale: float, _: float) -> float:
    if not scale >= 0:
        raise ValueError("rng needs a scale of 0 or more")
    return -scale * math.log(rng._fraction())


def _gamma(rng: Any, shape: float, scale: float) -> float:
    """By the method of Marsaglia and Tsang."""
    if not (shape > 0 and scale >= 0):
        raise ValueError("rng needs a shape above 0, and a scale of 0 or more")
    factor = scale * math.pow(rng._fraction(), 1 / shape) if shape < 1 else scale
    d = shape + 2 / 3 if shape < 1 else shape - 1 / 3
    while True:
        x = _normal(rng, 0.0, 1.0)
        root = 1 + x / math.sqrt(9 * d)
        v = root * root * root
        if v > 0 and math.log(rng._fraction()) < x * x / 2 + d * (1 - v + math.log(v)):
            return factor * d * v


def _beta(rng: Any, a: float, b: float) -> float:
    part = _gamma(rng, a, 1.0)
    return part / (part + _gamma(rng, b, 1.0))


def _poisson(rng: Any, mean: float, _: float) -> int:
    """A small mean by inversion, and a large one by Hörmann's transformed rejection."""
    if not 0 <= mean < 1e15:
        raise ValueError("rng.poisson needs a mean from 0 to 1e15")
    if mean < 30:
        count, term, left = 0, math.exp(-mean), rng._fraction()
        while left > term > 0:
            count, left = count + 1, left - term
            term *= mean / count
        return count
    b = 0.931 + 2.53 * math.sqrt(mean)
    a = 0.02483 * b - 0.059
    while True:
        u, v = rng._fraction() - 0.5, rng._fraction()
        edge = 0.5 - abs(u)
        if edge < 0.013 and v > edge:
            continue
        k = math.floor((2 * a / edge + b) * u + mean + 0.43)
        if edge >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            return k
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b)
        if k >= 0 and math.log(height) <= k * math.log(mean) - mean - math.lgamma(k + 1.0):
            return k


def _binomial(rng: Any, trials: int, p: float) -> int:
    if not (trials >= 0 and 0 <= p <= 1):
        raise ValueError("rng.binomial needs n of 0 or more, and p from 0 to 1")
    count = 0
    while trials > 64:  # the median of the trials' uniform draws settles half of them
        rank = trials // 2 + 1
        median = _beta(rng, float(rank), float(trials + 1 - rank))
        if median <= p:
            count, trials, p = count + rank, trials - rank, (p - median) / (1 - median)
        else:
            trials, p = rank - 1, p / median
    for _ in range(trials):
        count += rng._weighted((1 - p, p), 1.0)
    return count


_uniforms, _normals = _sized(_uniform, np.float64), _sized(_normal, np.float64)
_lognormals, _exponentials = _sized(_lognormal, np.float64), _sized(_exponential, np.float64)
_gammas, _betas = _sized(_gamma, np.float64), _sized(_beta, np.float64)
_integers, _poissons = _sized(_integer, np.int64), _sized(_poisson, np.int64)
_binomials = _sized(_binomial, np.int64)


class Draws:
    """Every draw comes from `_fraction`, `_below` or `_weighted`. Parameters are single numbers."""

    _counter: int

    def _bits(self) -> int:
        self._counter += 1
        return scrambled(self._counter)

    def _fraction(self) -> float:
        """Uniform between 0 and 1, and never either."""
        return ((self._bits() >> 10) + 0.5) * 2.0**-52

    def _below(self, count: int) -> int:
        return self._bits() % count

    def _weighted(self, weights: Any, total: float) -> int:
        left, last = self._fraction() * total, 0
        for i in range(len(weights)):
            if weights[i] > 0:
                left, last = left - weights[i], i
                if left < 0:
                    break
        return last

    def random(self, size: Any = None) -> Any:
        return _uniforms(self, 0.0, 1.0, size)

    def uniform(self, low: float = 0.0, high: float = 1.0, size: Any = None) -> Any:
        return _uniforms(self, float(low), float(high), size)

    def integers(self, low: int, high: int | None = None, size: Any = None) -> Any:
        if high is None:
            return _integers(self, 0, int(low), size)
        return _integers(self, int(low), int(high), size)

    def normal(self, loc: float = 0.0, scale: float = 1.0, size: Any = None) -> Any:
        return _normals(self, float(loc), float(scale), size)

    def standard_normal(self, size: Any = None) -> Any:
        return _normals(self, 0.0, 1.0, size)

    def lognormal(self, mean: float = 0.0, sigma: float = 1.0, size: Any = None) -> Any:
        return _lognormals(self, float(mean), float(sigma), size)

    def exponential(self, scale: float = 1.0, size: Any = None) -> Any:
        return _exponentials(self, float(scale), 0.0, size)

    def gamma(self, shape: float, scale: float = 1.0, size: Any = None) -> Any:
        return _gammas(self, float(shape), float(scale), size)

    def beta(self, a: float, b: float, size: Any = None) -> Any:
        return _betas(self, float(a), float(b), size)

    def poisson(self, lam: float = 1.0, size: Any = None) -> Any:
        return _poissons(self, float(lam), 0.0, size)

    def binomial(self, n: int, p: float, size: Any = None) -> Any:
        return _binomials(self, int(n), float(p), size)

    def choice(self, a: Any, size: int | None = None, replace: bool = True, p: Any = None) -> Any:
        count = count_of(a)
        if size is None:
            if p is None:
                return option_at(a, _integer(self, 0, count))
            return option_at(a, self._weighted(p, _total(p, count)))
        weights, chosen = np.ones(count), []
        if p is not None:
            _total(p, count)
            for i in range(count):
                weights[i] = p[i]
        for _ in range(size):
            total = 0.0
            for weight in weights:
                total += weight
            if not total > 0:
                raise ValueError("rng was asked to draw from no values")
            index = self._weighted(weights, total)
            chosen.append(option_at(a, index))
            if not replace:
                weights[index] = 0
        return np.array(chosen)

    def shuffle(self, x: Any) -> None:
        for i in range(len(x) - 1, 0, -1):
            swap(x, i, self._below(i + 1))

    def permutation(self, x: Any) -> Any:
        out = np.array([option_at(x, i) for i in range(count_of(x))])
        self.shuffle(out)
        return out


def swap(items: Any, i: int, j: int) -> None:
    if isinstance(items, np.ndarray):
        items[[i, j]] = items[[j, i]]
    else:
        items[i], items[j] = items[j], items[i]


def _total(p: Any, count: int) -> float:
    total = 0.0
    for each in p:
        total += each if each >= 0 else math.inf
    if len(p) != count or not abs(total - 1) < 1e-6:
        raise ValueError("rng.choice needs a probability for each option, and their sum must be 1")
    return total
