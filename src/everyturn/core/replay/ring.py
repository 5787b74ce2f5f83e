"""The newest steps of many logs, joined across cuts in one log whose rows are reused."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optree

from everyturn.core.experience import rules
from everyturn.core.experience.log import Log, renewed_ids
from everyturn.core.experience.views import Views
from everyturn.core.spaces.layout import Array, Layout
from everyturn.errors import UsageError
from everyturn.kernels import kernel

_SPARE = 0.06  # the share of free rows after reclaiming, which sets how seldom that is done
_BOOKKEEPING = 128  # at most this many bytes per row, besides the observation and the action
_ORPHANS = 1024  # tails kept although the steps before them were replaced


class Ring:
    """The last `capacity` steps. Step number `i` lies in row `rows[i % capacity]` of `log`.

    The log also holds what those steps link to: their last observations and `history` earlier
    steps. Replacing a step frees nothing; when rows run out, it reclaims those that no stored
    step can reach. So a link never leads to a reused row.

    A *tail* is an agent's last observation before a cut. The step that answers it takes over its
    row, which joins the two runs of steps and stores the observation once.
    """

    def __init__(self, capacity: int, history: int, obs: Layout, actions: Layout) -> None:
        self.capacity, self.history = capacity, history
        self.row_bytes = row_bytes(obs, actions)
        check_room(capacity, self.row_bytes)
        self.log = Log(obs, actions, _with_spare(capacity))
        self.rows = np.zeros(capacity, np.int64)
        self.added = 0
        self._tails: dict[tuple[Any, ...], int] = {}  # oldest first
        self._free = np.arange(1, self.log.capacity)
        self.log.size = self.log.capacity
        self._most_ids = 0
        # The rows of a lent log that keeps coming, its number of extras, and their places here.
        self._followed: tuple[Array, int, Array] | None = None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def numbers(self, slots: Array) -> Array:
        """The numbers of the steps in `slots`. A number never comes to mean another step."""
        if self.added <= self.capacity:
            return slots
        return _numbers(slots, self.added, self.capacity)

    def drawn(self, fractions: Array, recency: float, ageless: int) -> tuple[Array, Array]:
        """The numbers and the rows of the steps at `fractions` [N] of the slots.

        A step's part of the range from 0 to 1 follows its place by age to the power `recency`,
        except for the first `ageless` steps that were ever added.
        """
        found = np.empty((2, len(fractions)), np.int64)
        _draw(fractions, self.rows, self.added, float(recency), ageless, found)
        return found[0], found[1]

    def slots(self, numbers: Array) -> Array | None:
        """The slots of steps, with -1 for one since replaced. None if any was never added."""
        slots = numbers.astype(np.int64)
        return slots if _to_slots(slots, self.added, self.capacity) else None

    def add(self, source: Log, steps: Array) -> None:
        """Store the closed `steps` of `source`, given oldest first."""
        if self.follows(source) and self._added_on(source, steps):
            return
        self._note_tails()
        log = self.log
        copied, firsts, tails = _runs(source.rows, source.size, steps)
        joins, unjoined = [], []
        for first in firsts.tolist():
            key = _key(source, first)
            tail = self._tails.get(key)
            if tail and _same_observation(source, first, log, tail):
                joins.append((key, first, tail, log.prev[tail]))
                copied[first] = False
            else:
                unjoined.append(first)
        if unjoined and self.history:
            copied |= source.needed_by(np.array(unjoined), self.history)

        count = int(np.count_nonzero(copied))
        if count > len(self._free):
            self._reclaim(len(steps), count, [tail for _, _, tail, _ in joins])
        places = np.zeros(source.capacity, np.int64)
        places[: source.size][copied], self._free = self._free[:count], self._free[count:]
        for _, first, tail, _ in joins:
            places[first] = tail
        log.paste(source, places.nonzero()[0], places)
        for key, _, tail, before in joins:
            log.prev[tail] = before
            self._tails.pop(key, None)
        for tail in tails.tolist():
            if source.status[tail] < rules.TERMINATED:
                self._tails[_key(source, tail)] = int(places[tail])

        _enter(self.rows, self.added, places, steps)
        self.added += len(steps)
        if source.lent_steps is not None and not self.history:
            self._followed = source.rows, len(source.extras), places

    def follows(self, source: Log) -> bool:
        """Whether `source` is the lent log that came last, with more rows and the same columns."""
        known = self._followed
        return known is not None and known[0] is source.rows and known[1] == len(source.extras)

    def _added_on(self, source: Log, steps: Array) -> bool:
        """Join `steps` to their tails by the places of those, unless one is unknown."""
        places, free, slots, added = self.followed()
        rows, taken = place_steps(source.rows, steps, places, free, slots, added)
        if taken >= 0:
            self.note_placed(len(steps), taken)
            self.log.paste(source, rows, places)
        return taken >= 0

    def followed(self) -> tuple[Array, Array, Array, int]:
        """What `place_steps` needs of a ring that `follows` a log."""
        assert self._followed
        return self._followed[2], self._free, self.rows, self.added

    def note_placed(self, steps: int, taken: int) -> None:
        self._free, self.added = self._free[taken:], self.added + steps

    def _note_tails(self) -> None:
        """Bring `_tails` up to date with the log that it has followed."""
        if self._followed:
            places, status, self._followed = self._followed[2], self.log.status, None
            self._tails = {key: x for key, x in self._tails.items() if status[x] < rules.CLOSED}
            for tail in places[(places > 0) & (status[places] < rules.CLOSED)].tolist():
                self._tails[_key(self.log, tail)] = tail

    def grow(self, capacity: int) -> None:
        """Make room for at least so many steps. Those that were replaced stay lost."""
        if capacity > self.capacity:
            rows = np.zeros(capacity := max(capacity, 2 * self.capacity), np.int64)
            numbers = np.arange(self.added - min(self.added, capacity), self.added)
            stored = np.maximum(numbers, self.added - len(self))  # the oldest stands for those
            rows[numbers % capacity] = self.rows[stored % self.capacity]
            self.rows, self.capacity = rows, capacity

    def newest(self, count: int) -> Array:
        """The slots of the last `count` steps, or of all if fewer are left. Oldest first."""
        return np.arange(self.added - min(count, len(self)), self.added) % self.capacity

    def check_history(self, parts: Sequence[tuple[Log, Array]], views: Views) -> None:
        """Raise if a run of steps about to be added neither brings its history nor joins a tail."""
        coming: dict[tuple[Any, ...], tuple[Log, int]] = {}
        for source, steps in parts:
            _, firsts, tails = _runs(source.rows, source.size, steps)
            unjoined = []
            for first in firsts.tolist():
                key = _key(source, first)
                log, tail = coming.get(key) or (self.log, self._tails.get(key, 0))
                if tail and _same_observation(source, first, log, tail):
                    coming[key] = log, 0
                else:
                    unjoined.append(first)
            if unjoined:
                views.trail(source, np.array(unjoined))
            if source is not parts[-1][0]:
                coming.update((_key(source, tail), (source, tail)) for tail in tails.tolist())

    def _reclaim(self, arriving: int, wanted: int, joining: list[int]) -> None:
        """Free what nothing reaches once `arriving` steps are in, and offer `wanted` rows."""
        staying = min(len(self), max(self.capacity - arriving, 0))
        steps = self.rows[self.newest(staying)]
        orphans = list(self._tails.values())[-_ORPHANS:] if self.history else []
        roots = np.concatenate([steps, np.array(orphans + joining, np.int64)])
        needed = self.log.needed_by(roots, self.history)
        used = int(np.count_nonzero(needed)) + wanted
        if used * (1 + _SPARE / 2) + 1 > self.log.capacity:
            # Short episodes need more rows per step. Growing for a full ring saves copying again.
            share = min(max(self.capacity / (staying + arriving + 1), 1), 2)
            rows = _with_spare(int(used * share))
            check_memory(f"A replay buffer of {self.capacity:,} steps", rows * self.row_bytes)
            self.log.resize(rows)
            needed = np.pad(needed, (0, rows - len(needed)))
            self.log.size = rows
        self._tails = {key: tail for key, tail in self._tails.items() if needed[tail]}
        self._free = (~needed).nonzero()[0][1:]
        self.log.forget(self._free)
        if len(self.log.ids) > self._most_ids:  # renewing reads every row, so it is done seldom
            self._most_ids = 2 * len(renewed_ids(self.log.ids, [self.log]))

    def get_state(self) -> dict[str, Any]:
        """Named columns, which share memory with the ring."""
        self._note_tails()
        log, taken = self.log, np.ones(self.log.capacity, bool)
        taken[self._free] = False
        taken[log.prev] = taken[log.next] = True  # even links that nothing follows stay in range
        return {
            "added": self.added,
            "rows": self.rows[: len(self)],
            "tails": np.array(list(self._tails.values()), np.int64),
            "log": log.get_state(int(taken.nonzero()[0][-1]) + 1),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Fill a new ring. A state that does not fit raises LookupError or ValueError."""
        layouts, room = (self.log.obs_layout, self.log.action_layout), self.log.capacity
        stored = state["log"]
        size = len(stored["columns"]["rows/status"])
        del self.log  # before the other one is made
        self.log = log = Log.from_state(
            stored, *layouts, _with_spare(size) if size > room else room
        )
        log.size, self.added = log.capacity, int(state["added"])
        self.rows[: len(self)] = rows = state["rows"]
        links = np.concatenate([rows, state["tails"]])
        if links.min() < 0 or links.max() >= size or np.any(log.status[rows] != rules.CLOSED):
            raise ValueError("its links lead to rows that it does not hold")
        self._tails = {_key(log, tail): tail for tail in state["tails"].tolist()}
        self._reclaim(0, 0, state["tails"].tolist())


def row_bytes(obs: Layout, actions: Layout) -> int:
    leaves = obs.leaves + actions.leaves
    return _BOOKKEEPING + sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)


def check_room(capacity: int, bytes_per_row: int = _BOOKKEEPING) -> None:
    check_memory(f"A replay buffer of {capacity:,} steps", _with_spare(capacity) * bytes_per_row)


def check_memory(what: str, needed: int) -> None:
    """Refuse now what the system would grant lazily, and kill the process for hours later."""
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            raise UsageError(
                f"{what} needs at least {needed // 10**8 / 10:,} GB of memory, but this machine "
                f"has {memory // 10**8 / 10:,} GB. Ask for fewer steps, or shrink the observations."
            )


def _with_spare(rows: int) -> int:
    return rows + int(rows * _SPARE) + 32


@kernel
def _enter(rows: Array, added: int, places: Array, steps: Array) -> None:
    for i, step in enumerate(steps):
        rows[(added + i) % len(rows)] = places[step]


@kernel
def place_steps(
    rows: Array, steps: Array, places: Array, free: Array, ring: Array, added: int
) -> tuple[Array, int]:
    """Give `steps` and the rows after them `places` where they have none, and enter the steps.

    Returns the rows to copy and the number of `free` rows taken, or -1 if it has done nothing.
    """
    for step in steps:
        before = rows[step].prev
        joined = (
            places[step] or not rows[step].t or (before and rows[before].status == rules.CLOSED)
        )
        if not joined or len(free) < 2 * len(steps):
            return steps[:0].copy(), -1
    copied, count, taken = np.empty(2 * len(steps), np.int64), 0, 0
    for step in steps:
        for row in (step, rows[step].next):
            if row == step or rows[row].status != rules.CLOSED:
                copied[count], count = row, count + 1
            if not places[row]:
                places[row], taken = free[taken], taken + 1
    _enter(ring, added, places, steps)
    return copied[:count], taken


@kernel
def _draw(
    fractions: Array, rows: Array, added: int, recency: float, ageless: int, found: Array
) -> None:
    size = min(added, len(rows))
    slots, even = (fractions * size).astype(np.int64), max(ageless - (added - size), 0)
    for i in range(len(slots) if recency else 0):
        if slots[i] >= even:
            share = ((fractions[i] * size - even) / (size - even)) ** (1 / (1 + recency))
            slots[i] = min(even + int(share * (size - even)), size - 1)
        slots[i] = (slots[i] + added - size) % len(rows)
    numbers = _numbers(slots, added, len(rows)) if added > len(rows) else slots
    for i, slot in enumerate(slots):
        found[0, i], found[1, i] = numbers[i], rows[slot]


@kernel
def _numbers(slots: Array, added: int, capacity: int) -> Array:
    newest = added % capacity
    return slots + (added - newest) - capacity * (slots >= newest)


@kernel
def _to_slots(numbers: Array, added: int, capacity: int) -> bool:
    for i, number in enumerate(numbers):
        if not 0 <= number < added:
            return False
        numbers[i] = number % capacity if number >= added - capacity else -1
    return True


@kernel
def _runs(rows: Array, size: int, steps: Array) -> tuple[Array, Array, Array]:
    """Which rows [size] are `steps` or follow one, each run's first step, and the row after it."""
    inside, ends = np.zeros(size, np.bool_), np.empty((2, len(steps)), np.int64)
    for step in steps:
        inside[step] = True
    firsts = tails = 0
    for step in steps:
        if not inside[rows[step].prev]:
            ends[0, firsts], firsts = step, firsts + 1
        if not inside[rows[step].next]:
            ends[1, tails], tails = rows[step].next, tails + 1
    for i in range(tails):
        inside[ends[1, i]] = True
    return inside, ends[0, :firsts], ends[1, :tails]


def _key(log: Log, row: int) -> tuple[Any, ...]:
    _, _, t, tick, _, _, _, episode, agent, *_ = log.rows.item(row)
    return log.ids.values[episode], log.ids.values[agent], t, tick


def _same_observation(log: Log, row: int, other: Log, other_row: int) -> bool:
    """Ids alone prove little: two runners with one seed, or a user, can give out the same."""
    for mine, theirs in zip(log.obs, other.obs, strict=True):
        if mine.dtype.hasobject:
            if not _equal(mine[row], theirs[other_row]):
                return False
        elif mine[row].tobytes() != theirs[other_row].tobytes():
            return False
    return True


def _equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    (leaves, shape), (other_leaves, other_shape) = map(optree.tree_flatten, (one, other))
    return shape == other_shape and all(map(np.array_equal, leaves, other_leaves))
