"""Rounds of replay in which nothing happens but steps and updates, without the trainer's own work.

DQN and SAC learn every few steps, and a round's Python then costs several times its arithmetic.
The first round with anything else in it, such as the end of an episode, is left to the trainer.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numba
import numpy as np

from everyturn.core.collecting.shortcuts import QuickCollector
from everyturn.core.experience import rules
from everyturn.core.experience.log import Log, paste_rows
from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.learning.learner import Learner, Round
from everyturn.core.replay.ring import Ring, place_steps
from everyturn.core.samplers.base import Batches
from everyturn.core.samplers.replay import Replay, is_huge
from everyturn.core.spaces.layout import Array
from everyturn.kernels import kernel
from everyturn.parts.compiling.memory import address_of, borrowed, copy, pointer

_LONGEST = 0.1  # seconds, after which the trainer has its chance to save


class QuietRounds:
    """For a lone learner that `only_stores_steps`, and the collector that lends it its log.

    `steps` and `agent_steps` count what it has taken, also before an error, until they are reset.
    """

    def __init__(self, collector: QuickCollector, learner: Learner) -> None:
        self.collector, self._learner = collector, learner
        self.steps = self.agent_steps = 0
        self._columns = np.zeros((0, 4), np.int64)  # source, target, bytes, floats to check
        self._aimed_at: tuple[Any, Any, int] = None, None, 0  # rows, the ring's rows, and extras
        # An algorithm's own loop may do more to the network than to update it.
        self._checking = type(learner.algorithm).learn is not Algorithm.learn

    def run(
        self, now: Round, until: int, interruptible: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Take rounds like the one that led to `now`, as long as they end by the step `until`."""
        collector, learner, deadline = self.collector, self._learner, time.perf_counter() + _LONGEST
        sampler, updater = learner.sampler, learner.updater
        assert isinstance(sampler, Replay)
        collector.advance(0)
        (writer,), ring = collector.writers.values(), sampler._stored.sequences.ring
        done, new, ticks, _, end, budget, _ = now
        same_columns = len((log := writer.log).extras) == len(ring.log.extras)
        if not (ring.follows(log) and same_columns and self._aim(log, ring.log)):
            return
        codes, batches = ring.log.ids.translation(log.ids), Batches(sampler)
        try:
            while done + new <= until and time.perf_counter() < deadline:
                with interruptible():
                    quiet = collector.run_ahead(ticks, self._checking)
                if not (quiet and ring.follows(log) and (stored := self._store(log, ring, codes))):
                    return
                collector.keep_up()
                done += new
                self.steps, self.agent_steps = self.steps + new, self.agent_steps + stored
                learner.set_clock(Round(done, new, ticks, False, end, budget))
                sampler._plan_updates(done, new, True, True, 0)
                if sampler._due:
                    learner.run_loop(updater, batches)
                    updater.checking = self._checking
        finally:
            updater.checking = True

    def _aim(self, log: Log, ring: Log) -> bool:
        """Note where the columns lie. Returns False if one cannot be copied as bytes."""
        rows, ring_rows, extras = self._aimed_at
        if rows is log.rows and ring_rows is ring.rows and extras == len(log.extras):
            return True
        mine, theirs = (
            [*x.obs, *x.actions, *(x.extras[name] for name in log.extras)] for x in (log, ring)
        )
        moves = []
        for place, (source, target) in enumerate(zip(mine, theirs, strict=True)):
            alike = (source.dtype, source.shape[1:]) == (target.dtype, target.shape[1:])
            if not (alike and source.dtype.kind in "biuf"):
                return False
            floats = source[0].size * (place < len(log.obs) and source.dtype.char in "fd")
            moves.append((address_of(source), address_of(target), source[0].nbytes, floats))
        self._aimed_at = log.rows, ring.rows, len(log.extras)
        self._columns = np.array(moves, np.int64)
        return True

    def _store(self, log: Log, ring: Ring, codes: Array) -> int:
        """Returns the number of steps that it has moved to the ring, where they are all or none."""
        target = ring.log
        if delayed := log.payments.item(0)[0]:
            target.reserve(0, delayed)
        source = log.rows, log.payments, self._columns, codes
        steps, taken = _store(*source, log.size, *ring.followed(), target.rows, target.payments)
        ring.note_placed(steps, taken)
        return steps


@kernel
def _store(
    rows: Array,
    payments: Array,
    columns: Array,
    codes: Array,
    size: int,
    places: Array,
    free: Array,
    slots: Array,
    added: int,
    ring_rows: Array,
    ring_payments: Array,
) -> tuple[int, int]:
    """`Ring.add` for a log that it follows. Returns the numbers of steps and of free rows taken."""
    rows, columns, places = borrowed((rows, columns, places))
    steps, count = np.empty(size, np.int64), 0
    for row in range(size):
        if rows[row].status == rules.CLOSED:
            steps[count], count = row, count + 1
    for k in range(len(columns)):
        start, floats = pointer(columns[k, 0]), columns[k, 3]
        if floats and columns[k, 2] == 8 * floats:
            huge = is_huge(numba.carray(start, (size, floats), np.float64), rows, steps[:count])
        else:
            huge = is_huge(numba.carray(start, (size, floats), np.float32), rows, steps[:count])
        if huge:
            return 0, 0
    chosen, taken = place_steps(rows, steps[:count], places, free, slots, added)
    if taken < 0:
        return 0, 0
    paste_rows(rows, payments, chosen, places, codes, ring_rows, ring_payments)
    for k in range(len(columns)):
        width = columns[k, 2]
        for row in chosen:
            copy(columns[k, 1] + places[row] * width, columns[k, 0] + row * width, width)
    for step in steps[:count]:
        rows[step].status = rules.HISTORY
    return count, taken
