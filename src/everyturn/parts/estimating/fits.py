"""Fitted Q evaluation, with models of the values that are linear in F features.

Such a fit needs no gradient steps. Least squares gives the expected reward [F], and a matrix [F, F]
from the values of the next step to those of this one. So it can be repeated for any of the groups
of episodes at little cost.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.parts.estimating.features import NETWORKS, Features
from everyturn.parts.estimating.logs import GROUPS, Logs

_MOST_STATES, _STEPS_PER_STATE = 1024, 10  # for a table
_STEPS_PER_ACTION = 4  # from fewer, a table would see loops that never end
_RIDGE = 1e-5


class Model(NamedTuple):
    """The fit for one player. The last two are shares that say how far it leaves the logs."""

    # From which groups count [GROUPS], to the reward [F] and the matrix [F, F].
    solved: Callable[[Array], tuple[Array, Array]]
    # From rows [M] and the weights [T, F] for each step of a run, to the player's values [M].
    values: Callable[[Array, Array], Array]
    new_actions: float
    extrapolation: float = 0.0


Fit = Callable[[list[Array]], Model]  # from the player's actions


def fits_for(logs: Logs, memory: list[Array], seed: int) -> list[Fit]:
    """A table if the logs visit few states often, and otherwise the features of a few networks."""
    if all(leaf.counts is not None for leaf in logs.spaces.actions.leaves):
        most = min(_MOST_STATES, len(logs.t) / _STEPS_PER_STATE)
        if (states := _codes_of([*logs.obs, *memory], len(logs.t), most)).max() < most:
            return [partial(_table, logs, states)]
    features = Features(logs, memory, seed)
    return [partial(_linear, logs, partial(features, i)) for i in range(NETWORKS)]


def _codes_of(columns: list[Array], count: int, most: float = np.inf) -> Array:
    """[count]: numbers from 0, equal where the rows of all `columns` are. It gives up at `most`."""
    codes = np.zeros(count, np.int64)
    for column in (x for each in columns for x in each.reshape(count, -1).T):
        values, places = np.unique(column, return_inverse=True)
        codes = np.unique(codes * len(values) + places, return_inverse=True)[1]
        if codes.max() >= most:
            break
    return codes


def _table(logs: Logs, states: Array, actions: list[Array]) -> Model:
    """A feature for each state. Where an action has few steps, the state's others fill in."""
    both = [
        np.concatenate(x) for x in zip([states, *logs.actions], [states, *actions], strict=True)
    ]
    logged, wanted = np.split(cells := _codes_of(both, 2 * len(states)), 2)
    count, state_of = states.max() + 1, np.zeros(cells.max() + 1, np.int64)
    state_of[cells], moves = both[0], states * count + np.roll(states, -1)

    def shares(counted: Array, asked: Array) -> Array:
        """[N]: how much each step stands for the player in its state. They add up to 1 there."""
        have = np.bincount(logged, counted, len(state_of))
        each = asked / have.clip(_STEPS_PER_ACTION)
        spare = np.bincount(state_of, asked - each * have) / np.bincount(state_of, have).clip(1e-9)
        return counted * (each + spare[state_of])[logged]

    def solved(groups: Array) -> tuple[Array, Array]:
        counted = groups[logs.groups] * 1.0
        asked = np.bincount(wanted, counted, len(state_of))
        asked = asked / np.bincount(state_of, asked).clip(1)[state_of]
        onward = shares(counted * logs.kept, asked) * logs.discounts
        matrix = np.bincount(moves, onward, count**2).reshape(count, count)
        return np.bincount(states, shares(counted, asked) * logs.rewards, count), matrix

    new = float(np.mean(~np.isin(wanted, logged)))
    return Model(solved, lambda rows, weights: weights[logs.t[rows], states[rows]], new)


def _linear(logs: Logs, features: Callable[[Array, list[Array]], Array], actions: Any) -> Model:
    sums = []
    for group in range(GROUPS):
        rows = np.flatnonzero(logs.groups == group)
        logged, wanted = features(rows, logs.actions), features(rows, actions)
        kept, square = logs.kept[rows, None], logged.T @ logged
        onward = np.roll(wanted, -1, 0) * (kept * logs.discounts[rows, None])
        cut = logged[(last := kept[:, 0] < 1)]
        lost = cut.T @ (cut * (1 - kept[last]))
        sums.append((square, logs.rewards[rows] @ logged, square - lost, logged.T @ onward))
    squares, paid, kept_squares, products = map(np.stack, zip(*sums, strict=True))
    ridge = np.diag([1e-9, *[_RIDGE * len(logs.t)] * (paid.shape[1] - 1)])

    def solved(groups: Array) -> tuple[Array, Array]:
        reward = np.linalg.solve(squares[groups].sum(0) + ridge, paid[groups].sum(0))
        return reward, np.linalg.solve(kept_squares[groups].sum(0) + ridge, products[groups].sum(0))

    def values(rows: Array, weights: Array) -> Array:
        return np.einsum("ij,ij->i", features(rows, actions), weights[logs.t[rows]])

    # The leverage of a step says how far it lies from the others, as the fit sees them.
    inverse, rows = np.linalg.inv(squares.sum(0) + ridge), logs.sample(4096)
    logged, wanted = features(rows, logs.actions), features(rows, actions)
    usual, own = ((each @ inverse * each).sum(1) for each in (logged, wanted))
    new = np.mean(own > np.maximum(np.quantile(usual, 0.99), 2 * usual))
    # The value is a weighted sum of the logged rewards. To extrapolate takes negative weights.
    met = now = features(logs.starts, actions).mean(0)
    matrix = solved(np.ones(GROUPS, bool))[1]
    for share in logs.going_on:
        met = met + (now := share * now @ matrix)
    weights = logged @ (inverse @ met)
    extrapolation = np.nan_to_num(-weights.clip(max=0).sum() / weights.clip(0).sum(), nan=1)
    return Model(solved, values, float(new), min(float(extrapolation), 1.0))
