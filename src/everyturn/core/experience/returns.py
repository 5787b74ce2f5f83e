"""Discounting along each agent's own steps."""

import numpy as np

from everyturn.core.experience.discounts import MOST_HORIZONS
from everyturn.core.experience.log import Log
from everyturn.core.experience.rules import CLOSED, TERMINATED, TRUNCATED
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import inner, kernel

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
    times: Array,
    firsts: Array,
    most: Array,
    gamma: float,
    by_tick: bool,
    horizon: float,
) -> tuple[Array, Array, Array, Array]:
    """Add up runs of up to `most` [N] closed steps, which begin at `firsts` [N].

    Returns integers [5, N]: the row that a run leads to, its ticks, and its first step's number,
    episode and agent. Then floats [2, N]: its discounted reward, and the discount of what follows.
    Then flags [2, N]: terminated and truncated. Then its duration [N], which includes the log's
    column `time_added` unless that is empty. The last arguments are a `Discount`, and `times` is
    the column that it reads.
    """
    count = len(firsts)
    integers, flags = np.empty((5, count), np.int64), np.empty((2, count), np.bool_)
    floats, sums, following = np.empty((2, count), np.float32), _no_steps(count), integers[0]
    for i in range(count):  # Numba takes seconds to compile an assignment to a slice
        following[i] = firsts[i]
    for done in range(len(rows)):  # outermost, so that the processor fetches many rows at once
        going_on = False
        for i in range(count):
            step = rows[following[i]]
            if done >= most[i] or (done and step.status != CLOSED):
                continue
            reward, entry, after = step.rewards, step.payment, rows[step.next]
            duration = after.tick - step.tick + (time_added[following[i]] if len(time_added) else 0)
            discount = gamma**duration if by_tick else gamma
            while by_tick and entry:
                reward += payments[entry].amount * (gamma ** payments[entry].delay - 1)
                entry = payments[entry].earlier
            if horizon:
                start = times[following[i]]
                discount = weight(times[step.next] - start, horizon)
                reward *= discount
                while entry:
                    paid = payments[entry]
                    reward += paid.amount * (weight(paid.time - start, horizon) - discount)
                    entry = paid.earlier
            _extend(sums, i, reward, 0.0 if after.status == TERMINATED else discount, duration)
            following[i], going_on = step.next, done + 1 < most[i] or going_on
        if not going_on:
            break
    for i in range(count):
        first, last = rows[firsts[i]], rows[following[i]]
        integers[1, i], integers[2, i] = last.tick - first.tick, first.t
        integers[3, i], integers[4, i] = first.episode, first.agent
        flags[0, i], flags[1, i] = last.status == TERMINATED, last.status == TRUNCATED
        floats[0, i], floats[1, i] = sums[0, i], sums[1, i]
    return integers, floats, flags, sums[2]


@kernel
def added_up(steps: Array, firsts: Array, lasts: Array) -> Array:
    """The reward, discount and duration [3, N] of each run of the `steps` [3, M] that have them."""
    sums = _no_steps(len(firsts))
    for i in range(len(firsts)):
        for j in range(firsts[i], lasts[i] + 1):
            _extend(sums, i, steps[0, j], steps[1, j], steps[2, j])
    return sums


@inner
def weight(ahead: float, horizon: float) -> float:
    """Of what lies so far `ahead` on the clock."""
    return np.exp(-MOST_HORIZONS if ahead > MOST_HORIZONS * horizon else -ahead / horizon)


@inner
def _no_steps(count: int) -> Array:
    sums = np.zeros((3, count))
    for i in range(count):
        sums[1, i] = 1
    return sums


@inner
def _extend(sums: Array, i: int, reward: float, discount: float, duration: float) -> None:
    """Make the i-th n-step row one step longer."""
    sums[0, i] += sums[1, i] * reward
    sums[1, i] *= discount
    sums[2, i] += duration
