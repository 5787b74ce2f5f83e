"""A rollout of a compiled simulator as one call of `playing.play` in each thread.

Each thread has a *lane* of the environments, and writes to rows of the log that are set aside for
it. Those that it does not need stay blank.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from everyturn.core.collecting.shortcuts import Played, Seats
from everyturn.core.envs.frames import Frames
from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import EnvError, UsageError
from everyturn.kernels import direct
from everyturn.parts.compiling import playing
from everyturn.parts.compiling.actors import CompiledActor
from everyturn.parts.compiling.memory import address_of
from everyturn.parts.compiling.playing import Books, Lane

_LONGEST_CALL = 0.1  # seconds, after which Python has its chance to hear Ctrl-C
_DUES = playing.COUNTS.index("dues")
_STEPS_FOR_A_THREAD = 1024  # fewer cost more to hand over than to take


class _Worker:
    """A lane, and the Python side of it."""

    def __init__(self, envs: Array, lane: Lane, kept: Any) -> None:
        self.envs, self.lane, self._kept = envs, lane, kept
        self.at, self.counts = lane.progress[0], lane.progress.view(np.int64)  # that is quicker
        self.rows_per_tick = float(len(envs))
        self.status, self.rows = playing.DONE, np.zeros(0, rules.ROW)
        # When rows were last set aside: the first of them, the ticks left, and the log's payments.
        self.start = self.left = self.paid = 0
        self.payments, self.heads = np.zeros(0, rules.PAYMENT), envs[:0]
        self.to_clear: Array | None = None  # its share of the bytes of the next log's rows

    def begin(self, log: Log, due: Array, ticks: int) -> None:
        self.lane.places[0, : len(due)], self.start, self.left = due, log.size, ticks
        self.counts[:] = ticks, log.size, len(log.rows), len(due), 0, 0, 0, 0, 0, 0

    def part_of(self, places: Array, size: int) -> Array:
        """Those in its own of the `size` environments."""
        envs = places % size
        return places[(self.envs[0] <= envs) & (envs <= self.envs[-1])]

    def writes_to(self, log: Log) -> bool:
        return self.rows is log.rows and self.payments is log.payments

    def due(self) -> Array:
        return self.lane.places[0, : self.counts.item(_DUES)].copy()

    def make_room(self) -> None:
        """Double the lists that the next tick could overfill."""
        lane, at, envs = self.lane, self.at, len(self.envs)
        names = ["unpaid"] * int(at["unpaid"] + 2 * lane.places.shape[1] > len(lane.unpaid))
        if at["ended"] + envs > len(lane.ended):
            names += "begun", "ended_at", "ended", "seated", "numbers"
        if at["states"] + 2 * envs > len(lane.states):
            names += "states", "observers"
        doubled = {name: np.concatenate([getattr(lane, name)] * 2) for name in names}
        self.lane = lane._replace(**doubled)


class CompiledRollouts:
    def __init__(self, frames: Frames, actor: CompiledActor, seats: Seats, threads: int) -> None:
        self.actor, self._frames, self._seats, self._threads = actor, frames, seats, threads
        self._pool = ThreadPoolExecutor(threads)  # which starts none until it is used
        self._fields = dict(frames.records.dtype.fields or {})
        self._shape = len(frames.records), len(seats.agents)
        simulator = np.zeros(1, playing.SIMULATOR)
        for name in self._fields.keys() & playing.OFFSETS:
            simulator[name] = self._fields[name][1]
        simulator["records"], simulator["size"] = (
            address_of(frames.records),
            frames.records.itemsize,
        )
        simulator["writer"], simulator["patience"] = seats.writer, seats.patience
        simulator["most_idle"], simulator["keeps_numbers"] = seats.most_idle, seats.keeps_numbers
        self._functions = simulator.view(np.int64)[:3]
        observed = [f"obs{i}" for i in range(len(actor.spaces.obs.leaves))]
        observed += ["mask"] * ("mask" in self._fields) + ["numbers"] * seats.keeps_numbers
        self._books = Books(
            simulator,
            seats.slots,
            seats.clocks,
            seats.begun,
            np.zeros(self._shape[1], np.int64),
            np.zeros(self._shape),
            np.zeros((2, *self._shape), bool),
            np.zeros((2, self._shape[0]), bool),
            self._moves(observed),
        )
        self._workers: dict[int, list[_Worker]] = {}  # by their number
        self._ids: Any = None
        self._ticks_in_a_call = 1
        self._play: Any = None

    def _moves(self, names: list[str]) -> Array:
        moves = [
            (self._fields[x][1], self._fields[x][0].itemsize // self._shape[1], 0) for x in names
        ]
        return np.array(moves, np.int64).reshape(-1, 3)

    def _worker(self, number: int, envs: Array) -> _Worker:
        actor, agents, count = self.actor, self._shape[1], len(envs)
        plan = actor.plans[number] if number < len(actor.plans) else actor.add_plan()
        positions = actor.identity.places_of(self._seats.agents) if actor.identity else None
        sent = actor.aim_lists(plan, positions, count * agents)
        sends = self._moves([f"action{i}" for i in range(len(sent))])
        sends[:, 2] = [*map(address_of, sent)]
        width = self._frames.records["global_state"].shape[1] if self._seats.keeps_state else 0
        lane = Lane(
            np.zeros(3, playing.PROGRESS)[1:2],  # in cache lines that no other thread writes to
            envs,
            plan.table,
            sends,
            np.zeros((3, count * agents), np.int64),
            np.zeros((1, 3), np.int64),
            np.zeros(2 * count, np.int64),
            np.zeros(2 * count, np.int64),
            np.zeros(2 * count, rules.EPISODE),
            np.zeros((2 * count, agents), rules.SLOT),
            np.zeros((2 * count, len(self._frames.number_names))),
            np.zeros(4 * count * agents, playing.UNPAID),
            np.zeros((4 * count, width), np.float32),
            np.zeros((4 * count, agents), bool),
        )
        return _Worker(envs, lane, (sent, positions))

    def _workers_for(self, ticks: int) -> list[_Worker]:
        size, count = self._shape[0], self._threads
        if count > 1:
            count = max(1, min(count, size, ticks * size // _STEPS_FOR_A_THREAD))
        if count not in self._workers:
            taken = 1 + sum(map(len, self._workers.values()))  # the first plan is the actor's own
            lanes = np.array_split(np.arange(size), count)
            self._workers[count] = [self._worker(*each) for each in enumerate(lanes, taken)]
        return self._workers[count]

    def play(self, log: Log, due: Array, ticks: int, settle: Callable[[Played], None]) -> Array:
        """Step each environment `ticks` times. Returns the places that are then due.

        `settle` learns of the episodes that ended.
        """
        frames, workers = self._frames, self._workers_for(ticks)
        self._functions[:] = frames.reset, frames.step, frames.constants
        if log.ids is not self._ids:
            self._ids, self._books.agents[:] = log.ids, [*map(log.ids.code, self._seats.agents)]
        for each in workers:
            each.begin(log, each.part_of(due, self._shape[0]) if workers[1:] else due, ticks)
        # A lone worker goes on in a log that was only lent.
        going, placed = workers, not workers[1:] and workers[0].writes_to(log)
        while going:
            if not placed:
                self._set_aside(log, going)
            self._run_together(log, going) if going[1:] else self._run(log, going)
            self._take_in(log, going, settle)
            going, placed = [*filter(self._is_unfinished, going)], False
        return np.concatenate([x.due() for x in workers]) if workers[1:] else workers[0].due()

    def _set_aside(self, log: Log, workers: list[_Worker]) -> None:
        """Rows and payments for the ticks that are left, by what the latest ones took."""
        start, agents, paid = log.size, self._shape[1], log.payments.item(0)[0]
        for each in workers:
            most = 2 * len(each.envs) * agents
            rows = math.ceil(each.at["left"] * each.rows_per_tick * 1.03) + most
            each.start = each.at["size"] = start
            each.at["limit"] = start = start + rows
            each.left = int(each.at["left"])
        payments = (start - log.size + 1) * (agents > 1)
        log.reserve(start - log.size, payments)
        workers[-1].at["limit"] = log.capacity
        for each in workers:
            each.rows, each.payments = log.rows, log.payments
            if agents > 1 and each is not workers[0]:  # its entries move to the log's later
                each.payments = np.zeros(paid + payments, rules.PAYMENT)
                each.payments["earlier"][0] = each.paid = paid
                each.heads = self._seats.slots["head"].reshape(agents, -1)[:, each.envs].ravel()
        self.actor.aim_at(log)
        extras = [MASK] * ("mask" in self._fields) + [INFOS] * self._seats.keeps_numbers
        self._books.stores[:, 2] = [*map(address_of, log.obs + [log.extras[x] for x in extras])]

    def _run_together(self, log: Log, workers: list[_Worker]) -> None:
        """They also clear the rows of the log's successor, which would take one thread long."""
        spare = np.empty(log.capacity * rules.ROW.itemsize, np.uint8)
        for each, share in zip(workers, np.array_split(spare, len(workers)), strict=True):
            each.to_clear = share
        self._run(log, workers)
        log.spare_rows = spare.view(rules.ROW)

    def _run(self, log: Log, workers: list[_Worker]) -> None:
        if not workers[1:] and 2 * workers[0].left <= self._ticks_in_a_call:  # short, as is known
            self._call(log, workers[0], self._ticks_in_a_call)
            workers = workers * (workers[0].status == playing.PAUSED)
        asked = workers[0].left if workers else 0
        while workers:
            began, ticks = time.perf_counter(), self._ticks_in_a_call
            others = [self._pool.submit(self._call, log, each, ticks) for each in workers[1:]]
            try:
                self._call(log, workers[0], ticks)
            finally:
                for each in others:
                    each.result()
            workers = [each for each in workers if each.status == playing.PAUSED]
            if (took := time.perf_counter() - began) > _LONGEST_CALL:
                self._ticks_in_a_call = max(1, ticks // 2)
            elif took < _LONGEST_CALL / 4 and ticks < 2 * asked:
                self._ticks_in_a_call = 2 * ticks

    def _call(self, log: Log, worker: _Worker, ticks: int) -> None:
        if self._play is None:
            self._play = direct(playing.play, self._books, worker.lane, log.rows, log.payments, 0)
        worker.status = self._play(self._books, worker.lane, log.rows, worker.payments, ticks)
        if worker.to_clear is not None:
            worker.to_clear[:], worker.to_clear = 0, None

    def _take_in(self, log: Log, workers: list[_Worker], settle: Callable[[Played], None]) -> None:
        ended = []
        for each in workers:
            left, size, _, _, _, _, begun, count, unpaid, states = each.counts.tolist()
            lane, log.size = each.lane, size
            if each.left > left:
                each.rows_per_tick = (size - each.start) / (each.left - left)
            if each.status == playing.FULL:
                each.make_room()
            if self._shape[1] > 1 and each is not workers[0]:
                _move_payments(log, each, size)
            if begun or states:
                codes = np.array([*map(self._seats.code_of, lane.begun[:begun].tolist())], np.int64)
                first = log.ticks.size if log.ticks else 0
                if log.ticks:
                    log.ticks.append(lane.states[:states], lane.observers[:states])
                playing.rename(self._books, lane, log.rows[each.start : size], codes, first)
            if count or unpaid:
                lists = lane.ended_at, lane.ended, lane.seated, lane.numbers
                ended.append([*(x[:count].copy() for x in lists), lane.unpaid[:unpaid]])
            if each.status == playing.FULL:
                each.counts[-4:] = 0
        if ended:
            _, episodes, slots, numbers, unpaid = _in_time(ended) if ended[1:] else ended[0]
            names = self._frames.number_names
            means = [dict(zip(names, x, strict=True)) for x in numbers.tolist()] if names else []
            settle(Played(episodes, slots, means, unpaid.tolist()))

    def _is_unfinished(self, worker: _Worker) -> bool:
        """Raises if it has failed."""
        if worker.status in (playing.DONE, playing.FULL):
            return worker.status == playing.FULL
        if worker.status == playing.FAILED:
            self._frames.explain(int(worker.at["failed"]))
        if worker.status == playing.IDLE:
            raise EnvError(f"The environment asked no agent to act in {worker.at['idle']:,} steps.")
        raise UsageError(
            f"Policy {self.actor.name!r} chose an action that holds NaN or infinity. Lower lr, "
            "or set normalize_obs."
        )


def _in_time(lanes: list[list[Array]]) -> list[Array]:
    """The lists of several lanes as one, with the episodes in the order in which they ended."""
    *of_episodes, unpaid = map(np.concatenate, zip(*lanes, strict=True))
    order = np.argsort(-of_episodes[0], kind="stable")
    return [*(each[order] for each in of_episodes), unpaid]


def _move_payments(log: Log, worker: _Worker, size: int) -> None:
    """Append the new entries of the worker's own table to the log's."""
    new = worker.payments[worker.paid + 1 : worker.payments.item(0)[0] + 1]
    log.reserve(0, len(new))
    last, entries = log.payments.item(0)[0], log.rows["payment"]
    shift, rows = last - worker.paid, np.append(worker.heads, np.arange(worker.start, size))
    new["earlier"] += shift * (new["earlier"] > worker.paid)
    entries[rows] += shift * (entries[rows] > worker.paid)
    log.payments[last + 1 : last + 1 + len(new)] = new
    log.payments["earlier"][0] += len(new)
