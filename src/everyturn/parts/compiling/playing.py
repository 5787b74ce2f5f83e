"""The collector's loop for a compiled simulator and a compiled actor, as a kernel.

It calls the same rules as the collector does. What needs Python, such as an episode's name, it
notes for later, and it meanwhile numbers new episodes and ticks from -1 down.
"""

from typing import NamedTuple

import numba
import numpy as np

from everyturn.core.experience import rules
from everyturn.core.spaces.layout import Array
from everyturn.kernels import call_at, inner, kernel
from everyturn.parts.compiling.memory import borrowed, copy, pointer
from everyturn.parts.compiling.rows import apply

DONE, PAUSED, FULL, FAILED, NOT_FINITE, IDLE = range(6)
OFFSETS = ("observes", "rewards", "terminated", "truncated", "all_terminated", "all_truncated")
OFFSETS += ("numbers", "global_state")  # type: ignore[assignment]
# The simulator's functions and records, the offsets of their fields, and the collector's settings.
_ADDRESSES, _SETTINGS = (
    ("reset", "step", "constants", "records"),
    ("writer", "patience", "most_idle", "keeps_numbers"),
)
SIMULATOR = np.dtype([(name, "i8") for name in (*_ADDRESSES, "size", *OFFSETS, *_SETTINGS)])
# How far a lane has come: the ticks that it has left, its part of the log, and its lists' lengths.
COUNTS = ("left", "size", "limit", "dues", "idle", "failed", "begun", "ended", "unpaid", "states")
PROGRESS = np.dtype([(name, "i8") for name in COUNTS])
_WHOSE = ("order", "code", "slot", "now", "joined", "late")
UNPAID = np.dtype([*((name, "i8") for name in _WHOSE), ("reward", "f8")])  # see `Played.unpaid`


class Books(NamedTuple):
    """What all lanes share. Each touches only the entries of its own environments."""

    simulator: Array  # [1] of SIMULATOR
    slots: Array
    episodes: Array
    counts: Array  # [E]: how many episodes each environment has begun
    agents: Array  # [A]: their codes
    rewards: Array  # [E, A], and the other arrays of a tick
    flags: Array  # [2, E, A]
    flags_for_all: Array  # [2, E]
    stores: Array  # [K, 3]: the offset in a record, bytes and column of what an agent observes


class Lane(NamedTuple):
    """The environments of one thread, and its own lists."""

    progress: Array  # [1] of PROGRESS
    envs: Array
    plan: Array  # of the actor
    sends: Array  # [K, 3]: the offset in a record, bytes and list of each leaf of the actions
    places: Array  # [3, len(envs) * A]: those that are due, and two lists for any use
    joiner: Array  # [1, 3], for `rules.seat`
    begun: Array  # the `order` of each new episode
    ended_at: Array  # the ticks that were left
    ended: Array  # of rules.EPISODE
    seated: Array  # [N, A] of rules.SLOT
    numbers: Array  # [N, K]: their means over the agents of each ended episode
    unpaid: Array  # of UNPAID
    states: Array  # [N, S]
    observers: Array  # [N, A]


@kernel
def play(books: Books, lane: Lane, rows: Array, payments: Array, ticks: int) -> int:
    """Take up to `ticks` of the steps that the lane has left. Returns why it stopped."""
    books, lane, (rows, payments) = borrowed(books), borrowed(lane), borrowed((rows, payments))
    sim, at, count = books.simulator[0], lane.progress[0], len(books.episodes)
    touched, over = np.zeros(sim.writer + 1, np.bool_), np.empty(len(lane.envs), np.int64)
    while at.left or not at.dues:
        if not ticks:
            return PAUSED
        if not _has_room(books, lane, payments):
            return FULL
        ticks -= 1
        # A step in which nobody at all acts does not count.
        at.left, at.idle = (at.left - 1, 0) if at.dues else (at.left, at.idle + 1)
        if at.idle >= sim.most_idle:
            return IDLE
        if not _act(books, lane, rows, count):
            return NOT_FINITE
        envs, function = lane.envs, sim.step
        for beginning in (False, True):
            for env in envs:
                if call_at(function, sim.records + env * sim.size, sim.constants):
                    at.failed = env
                    return FAILED
            ended = _write(books, lane, rows, payments, envs, beginning, touched, over)
            if beginning or not ended:
                break
            envs, function = over[:ended], sim.reset
            _finish(books, lane, envs)
    return DONE


@inner
def _has_room(books: Books, lane: Lane, payments: Array) -> bool:
    """For the most that one step and the resets after it can add."""
    at, envs, places = lane.progress[0], len(lane.envs), lane.places.shape[1]
    rows = at.size + 2 * places <= at.limit and at.unpaid + 2 * places <= len(lane.unpaid)
    paid = len(books.agents) == 1 or payments[0].earlier + 2 * places < len(payments)
    states = not lane.states.shape[1] or at.states + 2 * envs <= len(lane.states)
    return rows and paid and states and at.ended + envs <= len(lane.ended)


@inner
def _act(books: Books, lane: Lane, rows: Array, count: int) -> bool:
    sim, at, due = books.simulator[0], lane.progress[0], lane.places[0]
    heads, agents = lane.places[1, : at.dues], lane.places[2, : at.dues]
    for i in range(at.dues):
        heads[i], agents[i] = books.slots[due[i]].head, due[i] // count
    if not apply(lane.plan, rows, heads, agents):
        return False
    for i in range(at.dues):
        rows[heads[i]].status = rules.OPEN
        record = sim.records + (due[i] - agents[i] * count) * sim.size
        for k in range(len(lane.sends)):
            size = lane.sends[k, 1]
            copy(record + lane.sends[k, 0] + agents[i] * size, lane.sends[k, 2] + i * size, size)
    at.dues = 0
    return True


@inner
def _flag(address: int) -> bool:
    return numba.carray(pointer(address), 1, np.bool_)[0]


@inner
def _number(address: int) -> float:
    return numba.carray(pointer(address), 1, np.float64)[0]


@inner
def _read(books: Books, lane: Lane, envs: Array, beginning: bool) -> int:
    """Fill the tick's arrays from the records, and seat who joins. Returns how many observe."""
    sim, at, count = books.simulator[0], lane.progress[0], len(books.episodes)
    observers, joiners, seen = lane.places[1], lane.joiner, 0
    rewards, flags, for_all, slots = books.rewards, books.flags, books.flags_for_all, books.slots
    for env in envs:
        record, episode = sim.records + env * sim.size, books.episodes[env]
        if beginning:
            episode.order = lane.begun[at.begun] = env << 32 | books.counts[env]
            books.counts[env], at.begun = books.counts[env] + 1, at.begun + 1
            episode.episode = -at.begun
        if lane.states.shape[1]:
            width, agents = lane.states.shape[1], len(books.agents)
            copy(np.int64(lane.states[at.states].ctypes.data), record + sim.global_state, 4 * width)
            copy(np.int64(lane.observers[at.states].ctypes.data), record + sim.observes, agents)
            at.states += 1
            episode.joint = -at.states
        for_all[0, env] = _flag(record + sim.all_terminated)
        for_all[1, env] = _flag(record + sim.all_truncated)
        for a in range(rewards.shape[1]):
            place, reward = a * count + env, _number(record + sim.rewards + 8 * a)
            flags[0, env, a] = _flag(record + sim.terminated + a)
            flags[1, env, a] = _flag(record + sim.truncated + a)
            rewards[env, a] = reward if slots[place].writer else 0
            if reward and not slots[place].writer:
                _note_unpaid(books, lane, place, reward, episode.now + 1)
            if _flag(record + sim.observes + a):
                observers[seen], seen = place, seen + 1
                if not slots[place].writer:
                    joiners[0, 0], joiners[0, 1], joiners[0, 2] = place, books.agents[a], sim.writer
                    rules.seat(slots, books.episodes, joiners)
    return seen


@inner
def _note_unpaid(books: Books, lane: Lane, place: int, reward: float, now: int) -> None:
    at, slot = lane.progress[0], books.slots[place]
    entry, episode = lane.unpaid[at.unpaid], books.episodes[place % len(books.episodes)]
    entry.order, entry.code, entry.now, entry.reward = episode.order, episode.episode, now, reward
    entry.slot, entry.joined = place // len(books.episodes), slot.writer != 0
    entry.late = slot.writer != 0 and now > slot.closes
    at.unpaid += 1


@inner
def _write(
    books: Books,
    lane: Lane,
    rows: Array,
    payments: Array,
    envs: Array,
    beginning: bool,
    touched: Array,
    over: Array,
) -> int:
    """Write the tick of `envs`. Returns how many episodes it ends, which it lists in `over`."""
    sim, at, count = books.simulator[0], lane.progress[0], len(books.episodes)
    slots, episodes, rewards, stores = books.slots, books.episodes, books.rewards, books.stores
    observers, unpaid = lane.places[1, : _read(books, lane, envs, beginning)], lane.places[2]
    own, for_all, start = books.flags, books.flags_for_all, at.size
    flags = own[0], own[1], for_all[0], for_all[1]
    ended = rules.resolve_ends(slots, episodes, envs, rewards, *flags, sim.patience, touched, over)
    at.size, _, misses, _ = rules.write_tick(
        rows, start, payments, sim.writer, slots, episodes, envs, rewards, observers, unpaid
    )
    for i, place in enumerate(observers):
        agent = place // count
        record = sim.records + (place - agent * count) * sim.size
        for k in range(len(stores)):
            size = stores[k, 1]
            copy(stores[k, 2] + (start + i) * size, record + stores[k, 0] + agent * size, size)
        if slots[place].live:
            lane.places[0, at.dues], at.dues = place, at.dues + 1
    for row in range(start + len(observers), at.size):  # as in `Log.repeat`
        for k in range(len(stores)):
            size = stores[k, 1]
            copy(stores[k, 2] + row * size, stores[k, 2] + rows[row].prev * size, size)
        for agent in range(len(books.agents) * sim.keeps_numbers):  # its last info is new
            if books.agents[agent] == rows[row].agent:
                record, size = sim.records + (rows[row].order >> 32) * sim.size, stores[-1, 1]
                copy(stores[-1, 2] + row * size, record + sim.numbers + agent * size, size)
    for place in unpaid[:misses]:
        reward, now = rewards[place % count, place // count], episodes[place % count].now
        _note_unpaid(books, lane, place, reward, now)
    return ended[1]


@inner
def _finish(books: Books, lane: Lane, envs: Array) -> None:
    sim, at, width = books.simulator[0], lane.progress[0], lane.numbers.shape[1]
    rules.finish(books.slots, books.episodes, envs, lane.ended[at.ended :], lane.seated[at.ended :])
    for env in envs:
        means, agents = lane.numbers[at.ended], 0
        means[:] = 0
        for a in range(len(books.agents)):
            if width and lane.seated[at.ended, a].writer:
                agents, first = agents + 1, sim.records + env * sim.size + sim.numbers
                for k in range(width):
                    means[k] += (_number(first + 8 * (a * width + k)) - means[k]) / agents
        lane.ended_at[at.ended], at.ended = at.left, at.ended + 1


@kernel
def rename(books: Books, lane: Lane, rows: Array, codes: Array, first_joint: int) -> None:
    """Give the lane's episodes their `codes`, and its ticks the entries from `first_joint` on."""
    at, count = lane.progress[0], len(books.episodes)
    for row in rows:
        row.episode = codes[-1 - row.episode] if row.episode < 0 else row.episode
        row.joint = first_joint - 1 - row.joint if row.joint < 0 else row.joint
    for env in lane.envs:
        episode = books.episodes[env]
        episode.episode = codes[-1 - episode.episode] if episode.episode < 0 else episode.episode
        episode.joint = first_joint - 1 - episode.joint if episode.joint < 0 else episode.joint
        for slot in books.slots[env::count]:
            slot.episode = codes[-1 - slot.episode] if slot.episode < 0 else slot.episode
    for episode in lane.ended[: at.ended]:
        episode.episode = codes[-1 - episode.episode] if episode.episode < 0 else episode.episode
    for entry in lane.unpaid[: at.unpaid]:
        entry.code = codes[-1 - entry.code] if entry.code < 0 else entry.code
