"""Where n-step rows end, and how to add them up after learner connectors saw their single steps."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from everyturn.experience import rules
from everyturn.experience.batch import Batch, take_rows
from everyturn.experience.log import Log
from everyturn.experience.returns import discounted_sums
from everyturn.spaces.layout import Array

Follows: TypeAlias = Callable[[Log, Array], Array]  # which of some steps a span may go on into


def span_grid(log: Log, rows: Array, n_step: int, follows: Follows | None) -> Array:
    """[N, n_step + 1]: the closed steps of the spans that begin at `rows` [N], and then 0s.

    A step's place in the flat grid is what `fold` reads. The last column keeps spans apart.
    """
    grid, spans = np.zeros((len(rows), n_step + 1), np.int64), np.arange(len(rows))
    grid[:, 0] = rows
    for j in range(1, n_step):
        rows = log.next[rows]
        going_on = log.status[rows] == rules.CLOSED
        if not going_on.any():
            break
        if follows:
            going_on[going_on] = follows(log, rows[going_on])
        rows, spans = rows[going_on], spans[going_on]
        grid[spans, j] = rows
    return grid


def fold(steps: Batch, n_step: int) -> Batch:
    """Single steps with their `places`, as spans. One ends before its first missing step."""
    places, discounts = steps["places"], steps["discounts"]
    linked = np.append(np.diff(places) == 1, False)
    firsts, ends = np.flatnonzero(places % (n_step + 1) == 0), np.flatnonzero(~linked)
    late = [name for name in steps if name.startswith("new_")] + ["terminateds", "truncateds"]
    spans = take_rows({name: steps[name] for name in steps if name not in late}, firsts)
    spans |= take_rows({name: steps[name] for name in late}, ends[ends.searchsorted(firsts)])
    for name, values, factors in (
        ("rewards", steps["rewards"], discounts),
        ("discounts", discounts * ~linked, discounts),
        ("durations", steps["durations"], 1),
    ):
        sums = discounted_sums(values, factors * linked)[firsts]
        spans[name] = sums.astype(values.dtype if name == "durations" else np.float32)
    return spans
