"""Sequences of an agent's own steps, drawn from a replay buffer.

A *grid* [T, S] holds S sequences of rows, one in each column, and 0 where one has no step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.batch import Arrays, read_batch
from everyturn.core.experience.columns import LATER_T
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.replay.buffer import ReplayBuffer
from everyturn.core.replay.ring import Ring
from everyturn.core.spaces.layout import Array, tree_map
from everyturn.core.spaces.masks import MASK


class Links(NamedTuple):
    """Rows that are linked both ways. `usable` says which of some rows a sequence may hold."""

    prev: Array
    next: Array
    usable: Callable[[Array], Array]

    def before(self, rows: Array, count: int) -> Array:
        """The grid [count, S] of what leads up to `rows`. A shorter sequence begins with 0s."""
        return self._followed(self.prev, self.next, rows, count)[::-1]

    def windows(self, rows: Array, length: int, rng: np.random.Generator) -> Array:
        """A grid [length, S] of windows with `rows` at random places. A shorter one ends in 0s.

        That is like cutting each chain into pieces at a random phase. A piece is hit in proportion
        to its length, so where its steps share one weight, all steps count alike.
        """
        earlier, places = self.before(rows, length - 1), rng.integers(length, size=len(rows))
        later = self._followed(self.next, self.prev, rows, length - 1)
        first = length - 1 - np.minimum(places, np.count_nonzero(earlier, axis=0))
        wanted = first + np.arange(length)[:, None]
        grid = np.concatenate([earlier, rows[None], later])[wanted, np.arange(len(rows))]
        return grid * (wanted < 2 * length - 1 - places)

    def _followed(self, links: Array, back: Array, rows: Array, count: int) -> Array:
        """An old link may lead to a row that has been reused. That one does not link back."""
        trail = np.empty((count + 1, len(rows)), np.int64)
        trail[0] = rows
        for i in range(count):
            trail[i + 1] = links[trail[i]]
        found = trail[1:]
        sound = (found > 0) & (back[found] == trail[:-1]) & self.usable(found)
        return found * np.logical_and.accumulate(sound)


class Sequences:
    """Reads a buffer in sequences, which hold only steps that it has not replaced."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._slots = np.zeros(0, np.int64)  # where each row of the ring's log last was stored
        self._indexed: tuple[Ring | None, int] = None, 0  # a ring, and how many of its steps

    @property
    def ring(self) -> Ring:
        assert self.buffer._ring is not None
        return self.buffer._ring

    def links(self) -> Links:
        """Valid until the buffer changes."""
        ring, (known, count) = self.ring, self._indexed
        if known is not ring or len(self._slots) != ring.log.capacity:
            self._slots, count = np.zeros(ring.log.capacity, np.int64), 0
        slots, self._indexed = ring.newest(ring.added - count), (ring, ring.added)
        self._slots[ring.rows[slots]] = slots
        return Links(ring.log.prev, ring.log.next, lambda x: ring.rows[self._slots[x]] == x)

    def draw(self, count: int, length: int, beta: float) -> tuple[Array, Arrays]:
        """A grid around `count` drawn steps, and the `indexes` and `weights` of those."""
        _, _, rows, drawn = self.buffer._draw(count, beta)
        return self.links().windows(rows, length, self.buffer._rng), drawn

    def read(self, grid: Array, discount: Discount) -> Arrays:
        """The steps of a grid, by step and then by sequence. A gap repeats the first one there is.

        The row of a final observation has that as its `obs`, and otherwise the step before it.
        """
        log, views = self.ring.log, self.buffer._views
        assert views is not None
        firsts = grid[(grid > 0).argmax(0), np.arange(grid.shape[1])]
        rows = np.where(grid, grid, np.where(firsts, firsts, self.ring.rows[0])).ravel()
        final = np.flatnonzero(log.status[rows] != rules.CLOSED)
        rows[final] = log.prev[rows[final]]
        steps = read_batch(log, rows, views, discount, 1)

        def move_on(now: Any, later: Any) -> None:
            now, later = (x.index if isinstance(x, SharedRows) else x for x in (now, later))
            now[final] = later[final]

        if len(final):
            for name in (name for name in steps if f"new_{name}" in steps):
                tree_map(move_on, steps[name], steps[f"new_{name}"])
            if LATER_T in steps:
                steps["t"][final] += 1
                if "tick" in steps:
                    steps["tick"][final] = log.tick[log.next[rows[final]]]
            if MASK in steps:  # a final observation may allow nothing
                steps[MASK] |= ~steps[MASK].any(axis=1, keepdims=True)
        return steps
