"""Equilibria of a table of payoffs, with SciPy's solvers.

A table has the shape [K] * S + [S]: an axis for the player of each seat, and then the seat whose
return it is. Weights have the shape [S, K].
"""

from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.errors import require

LINEAR_PROGRAM, LOCAL_SEARCH = "linear program", "local search"
_STARTS, _NEGLIGIBLE = 8, 1e-6


class Solution(NamedTuple):
    weights: Array
    solver: str
    gap: float  # the mean over the seats of what the best of the K players would gain there


def solved(table: Array) -> Solution:
    """Two seats whose returns have one sum get an exact equilibrium. Others get the best found."""
    optimize = require("scipy.optimize", "populations")
    seats, count = table.shape[-1], len(table)
    scale = float(np.ptp(table.reshape(-1, seats), axis=0).max()) or 1.0
    units = (table - table.reshape(-1, seats).mean(0)) / scale
    if seats == 2 and np.ptp(units.sum(-1)) < _NEGLIGIBLE:
        weights = _tidy([_maximin(optimize, units[..., 0]), _maximin(optimize, units[..., 1].T)])
        return Solution(weights, LINEAR_PROGRAM, gap_of(table, weights))
    rng, best = np.random.default_rng(0), np.full((seats, count), 1 / count)
    for start in [best, *rng.dirichlet(np.ones(count), (_STARTS - 1, seats))]:
        best = min(best, _descent(optimize, units, start), key=lambda x: gap_of(units, x))
        if gap_of(units, best) < _NEGLIGIBLE:
            break
    return Solution(best, LOCAL_SEARCH, gap_of(table, best))


def returns_of(table: Array, weights: Array, seat: int, *free: int) -> Array:
    """A seat's return, with an axis for each seat in `free`. The others play by `weights`."""
    found = table[..., seat]
    for other in reversed(range(len(weights))):
        if other not in free:
            found = np.tensordot(found, weights[other], (other, 0))
    return found.transpose(np.argsort(np.argsort(free))) if free else found


def gap_of(table: Array, weights: Array) -> float:
    each = [returns_of(table, weights, seat, seat) for seat in range(len(weights))]
    return float(np.mean([x.max() - x @ own for x, own in zip(each, weights, strict=True)]))


def _tidy(weights: Any) -> Array:
    found: Array = np.where(np.asarray(weights) > _NEGLIGIBLE, weights, 0)
    found[~found.any(1)] = 1  # a search that failed
    return found / found.sum(1, keepdims=True)


def _maximin(optimize: Any, own: Array) -> Array:
    """The weights of the rows of `own` [K, K] that earn the most against the worst column."""
    count = len(own)
    result = optimize.linprog(
        [*np.zeros(count), -1],
        A_ub=np.c_[-own.T, np.ones(count)],
        b_ub=np.zeros(count),
        A_eq=[[*np.ones(count), 0]],
        b_eq=[1],
        bounds=[*[(0, 1)] * count, (None, None)],
    )
    weights: Array = result.x[:count]
    return weights


def _descent(optimize: Any, table: Array, start: Array) -> Array:
    """Lower the sum of the seats' gains, which is 0 exactly at a Nash equilibrium.

    The unknowns are the weights, and for each seat a ceiling on what any player earns there.
    """
    seats, count = start.shape
    everyone, by_seat = range(seats), np.kron(np.eye(seats), np.ones(count))

    def weights_in(x: Array) -> Array:
        return x[:-seats].reshape(seats, count)

    def gains(x: Array) -> tuple[float, Array]:
        weights = weights_in(x)
        slopes = np.sum([[returns_of(table, weights, i, j) for j in everyone] for i in everyone], 0)
        return x[-seats:].sum() - slopes[0] @ weights[0], np.r_[-np.ravel(slopes), np.ones(seats)]

    def room(x: Array) -> Array:
        weights = weights_in(x)
        return np.ravel([x[i - seats] - returns_of(table, weights, i, i) for i in everyone])

    def room_slopes(x: Array) -> Array:
        weights, none = weights_in(x), np.zeros((count, count))
        blocks = [
            [none if i == j else -returns_of(table, weights, i, i, j) for j in everyone]
            for i in everyone
        ]
        return np.hstack([np.block(blocks), by_seat.T])

    result = optimize.minimize(
        gains,
        np.r_[start.ravel(), [returns_of(table, start, i, i).max() for i in everyone]],
        jac=True,
        method="SLSQP",
        bounds=[*[(0, 1)] * start.size, *[(None, None)] * seats],
        constraints=[
            {"type": "ineq", "fun": room, "jac": room_slopes},
            optimize.LinearConstraint(np.c_[by_seat, np.zeros((seats, seats))], 1, 1),
        ],
        options={"maxiter": 200, "ftol": 1e-10},
    )
    return _tidy(weights_in(result.x))
