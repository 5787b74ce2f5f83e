"""How a step opens, collects rewards and closes. The only place that knows.

A row begins as an observation, and becomes a step when the agent answers it. An agent's `head` is
its latest row. Row 0 stands for "no row": it is the head of an agent that has not observed yet,
and absorbs what is written for it, which keeps these functions free of branches.

They take one row at a time, on columns that are lists, or arrays of rows of distinct agents, on
columns that are arrays. `now` is the episode's tick: 0 at the reset, 1 after the first step.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np

Rows: TypeAlias = Any  # an int, or an array of them

# The values of `status`.
SEEN = 0  # an observation that awaits its action
OPEN = 1  # a step that collects rewards
CLOSED = 2  # a step to be learned from; `next` is the observation it led to
HISTORY = 3  # a closed step that an earlier rollout or chunk delivered
TERMINATED = 4  # an agent's final observation, with no future
TRUNCATED = 5  # an agent's final observation, to bootstrap from


class Steps(Protocol):
    """The columns that the rules keep. A new row holds zeros; row 0 has `t` -1."""

    status: Any
    prev: Any
    next: Any
    t: Any  # the agent's own step number
    tick: Any  # when the row was observed
    rewards: Any
    delayed: Any  # falsy, or the [(k, reward), ...] paid on the step's k-th tick, for k > 0


def observe(steps: Steps, heads: Rows, rows: Rows, now: Any) -> None:
    """Make the new `rows` follow `heads`, whose steps close."""
    steps.prev[rows] = heads
    steps.next[heads] = rows
    steps.t[rows] = steps.t[heads] + 1
    steps.tick[rows] = now
    steps.status[heads] = CLOSED


def act(steps: Steps, heads: Rows) -> None:
    steps.status[heads] = OPEN


def pay(steps: Steps, heads: Rows, rewards: Any, now: Any) -> Any:
    """Credit rewards to open steps. Returns which rewards found one."""
    credited = steps.status[heads] == OPEN
    amounts = rewards * credited
    steps.rewards[heads] += amounts
    ages = now - steps.tick[heads]
    for row, age, amount in _where(ages > 1, heads, ages, amounts):
        if amount and steps.delayed[row]:
            steps.delayed[row].append((age - 1, amount))
        elif amount:
            steps.delayed[row] = [(age - 1, amount)]
    return credited


def end(
    steps: Steps, heads: Rows, terminated: Any, now: Any, repeat: Callable[[Rows], Rows]
) -> Rows:
    """End agents, after any final observation was given to `observe`. Returns their last rows.

    A step that is still open closes on its own observation: `repeat(rows)` copies it to new rows.
    """
    waiting = steps.status[heads] == OPEN
    if isinstance(heads, np.ndarray):
        if np.count_nonzero(waiting):
            heads, repeats = heads.copy(), repeat(heads[waiting])
            observe(steps, heads[waiting], repeats, now[waiting])
            heads[waiting] = repeats
    elif waiting:
        last, heads = heads, repeat(heads)
        observe(steps, last, heads, now)
    steps.status[heads] = TRUNCATED - terminated
    return heads


def hold(steps: Steps, finals: Rows) -> Rows:
    """Reopen the last steps of agents that just ended, for late rewards. Returns those steps."""
    held = steps.prev[finals]
    steps.status[held] = OPEN
    steps.status[0] = HISTORY
    return held


def release(steps: Steps, held: Rows) -> None:
    steps.status[held] = CLOSED


def _where(condition: Any, *columns: Any) -> Iterable[Any]:
    if not isinstance(condition, np.ndarray):
        return (columns,) if condition else ()
    if not np.count_nonzero(condition):
        return ()
    return zip(*(column[condition].tolist() for column in columns), strict=True)
