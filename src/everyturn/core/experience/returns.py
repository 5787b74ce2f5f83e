"""Discounting along each agent's own steps."""

import numpy as np

from everyturn.core.experience.log import Log
from everyturn.core.experience.rules import CLOSED, TERMINATED, TRUNCATED
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import kernel

# An extra column: by how much a step's stated duration exceeds its ticks. A blank entry is thus
# right for a step that states none.
TIME_ADDED = "duration_minus_ticks"


def state_durations(log: Log) -> Log:
    """`log`, or a copy that has `TIME_ADDED` in place of the extra model output "durations"."""
    if "durations" not in log.extras:
        return log
    log, steps = log.sharing(), np.flatnonzero(log.next)
    given = log.extras.pop("durations")[steps]
    require_durations(given, "The extra model output 'durations'")
    log.write_extra(TIME_ADDED, steps, given.astype(np.float64) - log.read("durations", steps))
    return log


def require_durations(given: Array, source: str) -> None:
    if (
        given.ndim != 1
        or given.dtype.kind not in "iuf"
        or not np.isfinite(given).all()
        or (given < 0).any()
    ):
        raise UsageError(
            f"{source} must hold one finite number from 0 up for each step, not "
            f"{given.tolist()!s:.80}."
        )


@kernel
def spans(
    rows: Array,
    payments: Array,
    time_added: Array,
    firsts: Array,
    most: Array,
    gamma: float,
    by_tick: bool,
) -> tuple[Array, Array, Array, Array]:
    """Add up runs of up to `most` [N] closed steps, which begin at `firsts` [N].

    Returns integers [5, N]: the row that a run leads to, its ticks, and its first step's number,
    episode and agent. Then floats [2, N]: its discounted reward, and the discount of what follows.
    Then flags [2, N]: terminated and truncated. Then its duration [N], which includes the log's
    column `time_added` unless that is empty. `by_tick` discounts by duration, not per step.
    """
    count = len(firsts)
    integers, flags = np.empty((5, count), np.int64), np.empty((2, count), np.bool_)
    floats, later, durations = np.empty((2, count), np.float32), np.zeros(count), np.zeros(count)
    lengths, following = np.zeros(count, np.int64), integers[0]
    following[:] = firsts
    for done in range(len(rows)):  # outermost, so that the processor fetches many rows at once
        going_on = False
        for i in range(count):
            if done >= most[i]:
                continue
            step = rows[following[i]]
            if done and step.status != CLOSED:
                continue
            reward, entry = step.rewards, step.payment
            while by_tick and entry:
                reward += payments[entry].amount * (gamma ** payments[entry].delay - 1)
                entry = payments[entry].earlier
            if not done:
                floats[0, i] = reward
            elif by_tick:
                later[i] += reward * gamma ** (durations[i] + step.tick - rows[firsts[i]].tick)
            else:
                later[i] += reward * gamma**done
            if len(time_added):
                durations[i] += time_added[following[i]]
            following[i], lengths[i], going_on = step.next, done + 1, True
        if not going_on:
            break
    for i in range(count):
        first, last = rows[firsts[i]], rows[following[i]]
        integers[1, i], integers[2, i] = last.tick - first.tick, first.t
        integers[3, i], integers[4, i] = first.episode, first.agent
        flags[0, i], flags[1, i] = last.status == TERMINATED, last.status == TRUNCATED
        floats[0, i] += later[i]
        durations[i] += integers[1, i]
        floats[1, i] = (
            0 if flags[0, i] else gamma ** durations[i] if by_tick else gamma ** lengths[i]
        )
    return integers, floats, flags, durations


def discounted_sums(values: Array, factors: Array) -> Array:
    """Solve `sums[i] = values[i] + factors[i] * sums[i + 1]`, all of shape [N].

    A factor of 0 ends a chain.
    """
    if values.shape != factors.shape:
        raise ValueError(f"Values of shape {values.shape} got factors of shape {factors.shape}.")
    return _summed_backwards(values.astype(np.float64), factors.astype(np.float64))


@kernel
def _summed_backwards(sums: Array, factors: Array) -> Array:
    for i in range(len(sums) - 2, -1, -1):
        if factors[i]:
            sums[i] += factors[i] * sums[i + 1]
    return sums
