"""Where n-step rows end, and how to add them up after learner connectors saw their single steps."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.batch import Arrays, take_rows
from everyturn.core.experience.columns import ELAPSED, LATER_T
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import added_up
from everyturn.core.spaces.layout import Array

Follows: TypeAlias = Callable[[Log, Array], Array]  # which of some steps a span may go on into


def span_grid(log: Log, rows: Array, n_step: int, follows: Follows | None) -> Array:
    """[N, n_step + 1]: the closed steps of the spans that begin at `rows` [N], and then 0s.

    A step's place in the flat grid is what `fold` reads. The last column keeps spans apart.
    """
    grid = np.zeros((len(rows), n_step + 1), np.int64)
    grid[:, 0] = rows
    for j in range(1, n_step):
        rows = log.next[rows]
        rows = grid[:, j] = rows * (log.status[rows] == rules.CLOSED)
        if not rows.any():
            break
    if follows and (going_on := grid[:, 1:] > 0).any():
        going_on[going_on] = follows(log, grid[:, 1:][going_on])
        grid[:, 1:] *= np.logical_and.accumulate(going_on, axis=1)
    return grid


def fold(steps: Arrays, n_step: int) -> Arrays:
    """Single steps with their `places`, as spans. One ends before its first missing step."""
    places, summed = steps["places"], ("rewards", "discounts", "durations")
    ends = np.flatnonzero(np.append(np.diff(places) != 1, True))
    firsts = np.flatnonzero(places % (n_step + 1) == 0)
    lasts = ends[ends.searchsorted(firsts)]
    late = [name for name in steps if name.startswith("new_")] + ["terminateds", "truncateds"]
    late += [LATER_T] * (LATER_T in steps)
    spans = take_rows({name: steps[name] for name in steps if name not in late}, firsts)
    spans |= take_rows({name: steps[name] for name in late}, lasts)
    sums = added_up(np.array([steps[name] for name in summed], float), firsts, lasts)
    if ELAPSED in steps:
        totals = np.append(0, steps[ELAPSED].cumsum())
        spans[ELAPSED] = totals[lasts + 1] - totals[firsts]
    dtypes = np.float32, np.float32, steps["durations"].dtype
    return spans | {x: each.astype(y) for x, each, y in zip(summed, sums, dtypes, strict=True)}


class Span(NamedTuple):
    """How many steps a replayed row adds up, and how it discounts them."""

    n_step: int
    discount: Discount
    follows: Follows | None = None

    def most(self, log: Log, rows: Array) -> Array:
        """[N]: a limit on the steps of the row that begins at each of `rows`."""
        if self.follows:
            return (span_grid(log, rows, self.n_step, self.follows) > 0).sum(axis=1)
        return np.full(len(rows), self.n_step)
