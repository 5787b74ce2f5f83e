"""n-step rows in two stages, so that learner connectors can see the single steps in between."""

import numpy as np

from everyturn.experience import rules
from everyturn.experience.batch import Batch, take_rows
from everyturn.experience.log import Log
from everyturn.experience.returns import discounted_sums
from everyturn.spaces.layout import Array


def steps_of_spans(log: Log, rows: Array, n_step: int) -> tuple[Array, Array]:
    """The steps [M] that `read_batch` would add up, and their places [M] for `fold`.

    Step j of span i has the place `i * (n_step + 1) + j`, so two spans are never adjacent.
    """
    grid = np.zeros((len(rows), n_step + 1), np.int64)
    grid[:, 0] = rows
    for j in range(1, n_step):
        following = log.next[grid[:, j - 1]]
        grid[:, j] = following * ((log.status[following] == rules.CLOSED) & (grid[:, j - 1] > 0))
    return grid[grid > 0], np.flatnonzero(grid)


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
        spans[name] = sums.astype(np.int64 if name == "durations" else np.float32)
    return spans
