"""Discounting along each agent's own steps."""

import numpy as np

from everyturn.experience.log import Log
from everyturn.kernels import kernel
from everyturn.spaces.layout import Array


def step_rewards(log: Log, rows: Array, tick_discount: float | None) -> Array:
    """The rewards [N] of steps, with what was paid on a step's k-th tick weighed by discount^k."""
    if tick_discount is None:
        return log.rewards[rows]
    return _discounted_within(log.rows, log.payments, rows, float(tick_discount))


@kernel
def _discounted_within(rows: Array, payments: Array, chosen: Array, discount: float) -> Array:
    rewards = np.empty(len(chosen))
    for i, row in enumerate(chosen):
        rewards[i], entry = rows[row].rewards, rows[row].payment
        while entry:
            rewards[i] += payments[entry].amount * (discount ** payments[entry].delay - 1)
            entry = payments[entry].earlier
    return rewards


def discounted_sums(values: Array, factors: Array) -> Array:
    """Solve `sums[i] = values[i] + factors[i] * sums[i + 1]`, all of shape [N].

    A factor of 0 ends a chain. Each pass doubles the reach, so a chain of T takes log2(T) passes.
    """
    sums, factors = values.astype(np.float64), factors.astype(np.float64)
    reach = 1
    while reach < len(sums) and factors[:-reach].any():
        sums[:-reach] += factors[:-reach] * sums[reach:]
        factors[:-reach] *= factors[reach:].copy()
        reach *= 2
    return sums


def advantages(
    rewards: Array, values: Array, new_values: Array, discounts: Array, continues: Array, lam: float
) -> Array:
    """Generalised advantage estimates. Every array is [N], with an agent's steps in a row.

    `new_values` values `new_obs`, and `discounts` multiplies it: 0 after termination. Where
    `continues` is false (an end or a cut), the estimate stops at that bootstrap.
    """
    errors = rewards + discounts * new_values - values
    return discounted_sums(errors, lam * discounts * continues).astype(np.float32)
