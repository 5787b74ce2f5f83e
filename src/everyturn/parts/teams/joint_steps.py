"""The joint steps of a team, as an index into the replay buffers of its members.

A *joint step* runs from a tick at which any member acts to the next such tick. The index holds no
observations, rewards or states: it reads those from the buffers' logs and their tables of ticks.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import weight
from everyturn.core.replay.sequences import Links, Sequences
from everyturn.core.replay.sum_tree import SumTree
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import kernel

_ENTRY = np.dtype(
    [
        ("prev", "i8"),
        ("next", "i8"),
        ("tick", "i8"),
        ("until", "i8"),  # the tick of what follows
    ]
)
_MOST_LOST_REWARDS = 20  # before any other reward, which chance does not explain
_DRAWS = 16  # attempts to find joint steps whose members' steps are all still stored


class _Step(NamedTuple):
    member: int
    number: int  # in its buffer, from 1
    tick: int
    until: int  # the tick of its last reward, or of its truncation
    truncated: int  # the tick of that, or 0
    closed: int  # the tick of its next observation, or of its end
    paid_at_truncation: bool


@dataclass(slots=True)
class _Episode:
    waiting: dict[int, list[_Step]] = field(default_factory=lambda: defaultdict(list))  # by tick
    running: list[_Step] = field(default_factory=list)  # those of the latest joint step
    latest: int | None = None  # the number of that one
    turns: bool = False  # whether a member has waited while another acted


class JointSample(NamedTuple):
    """S sequences of up to T joint steps of A members."""

    entries: Array  # [T, S]: a grid of joint steps
    # [T + 1, S, A]: the rows of the members that act, each in its own buffer's log. After the last
    # joint step of a sequence come the rows that it bootstraps from.
    rows: Array
    rewards: Array  # [T, S]
    discounts: Array  # [T, S]
    durations: Array  # [T, S]
    terminateds: Array  # [T, S]
    elapsed: Array  # [T, S]: 0 after a termination, and unless it is discounted by time
    indexes: Array  # [S], for `update_priorities`
    weights: Array  # [S]


class JointSteps:
    """The last `capacity` joint steps of `members`, each of which is given with its buffer.

    With a capacity of None, it holds all joint steps since `clear`. Steps close in any order, so
    they wait here until no earlier step of the team is open.
    """

    def __init__(
        self,
        members: Mapping[Hashable, Sequences],
        capacity: int | None,
        alpha: float,
        rng: np.random.Generator,
    ) -> None:
        self.members = {agent: place for place, agent in enumerate(members)}
        self.places: dict[Sequences, list[int]] = {}  # of the members in each buffer
        for place, source in enumerate(members.values()):
            self.places.setdefault(source, []).append(place)
        self._grows, capacity = capacity is None, capacity or 1
        self._capacity, self._rng, self._added = capacity, rng, 0
        self._entries = np.zeros(capacity + 1, _ENTRY)  # entry 0 is blank
        # For each entry, the numbers of the steps that are paid in it, and of those that follow.
        # A step that follows itself was truncated, and stands for its final observation.
        # 0 is no step, and -1 one that a smaller buffer has lost.
        self._steps = np.zeros((capacity + 1, 2, len(members)), np.int64)
        self._priorities = SumTree(capacity, alpha) if alpha else None
        self._episodes: dict[str, _Episode] = defaultdict(_Episode)
        self._changed: dict[str, None] = {}
        self._lost_rewards: float = 0  # in joint steps that were dropped; -inf after any other

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def expect(self, log: Log, rows: Array, added: int) -> None:
        """Note the steps `rows`, which go into a buffer that has had `added` steps."""
        steps, ends = log.rows[rows], log.rows[log.next[rows]]
        truncated = ends["tick"] * (ends["status"] == rules.TRUNCATED)
        paid = steps["tick"] + log.payments["delay"][steps["payment"]] + 1
        until = np.maximum(paid, truncated)
        at_truncation = (steps["rewards"] != 0) & (paid == truncated)
        if ((steps["rewards"] != 0) & ~at_truncation).any():
            self._lost_rewards = -math.inf
        ticks = steps["tick"], until, truncated, ends["tick"], at_truncation
        columns = log.eps_id(rows), log.agent_id(rows), *ticks
        facts = zip(*(column.tolist() for column in columns), strict=True)
        for number, (eps_id, agent, tick, *end) in enumerate(facts, added + 1):
            if (member := self.members.get(agent)) is not None:
                self._episodes[eps_id].waiting[tick].append(_Step(member, number, tick, *end))
                self._changed[eps_id] = None

    def settle(self, logs: Iterable[Log], ended: Collection[str]) -> None:
        """Enter the joint steps that are whole. `logs` show which steps are open at their cut."""
        open_since: dict[str, float] = defaultdict(lambda: math.inf)
        for log in logs:
            rows = (log.status[1 : log.size] <= rules.OPEN).nonzero()[0] + 1
            ticks = log.tick[rows].tolist()
            for eps_id, agent, tick in zip(
                log.eps_id(rows), log.agent_id(rows), ticks, strict=True
            ):
                if agent in self.members and eps_id not in ended:
                    open_since[eps_id] = min(open_since[eps_id], tick)
        changed, self._changed, before = self._changed, {}, self._added
        for eps_id in changed | dict.fromkeys(x for x in ended if x in self._episodes):
            episode = self._episodes[eps_id]
            ticks = sorted(tick for tick in episode.waiting if tick < open_since[eps_id])
            for tick, following in pairwise(ticks):
                self._enter(episode, tick, following)
            if eps_id in ended:
                self._enter(self._episodes.pop(eps_id), ticks[-1], None)
        if self._priorities:
            slots = self._newest(self._added - before) - 1
            self._priorities.assign(slots, np.full(len(slots), self._priorities.highest))

    def abandon(self, episodes: Collection[str] | None) -> None:
        """Stop waiting for the rest of these episodes, or with None of all."""
        for eps_id in list(self._episodes) if episodes is None else episodes:
            self._episodes.pop(eps_id, None)
            self._changed.pop(eps_id, None)

    def episodes(self) -> set[str]:
        """Those that it waits for the rest of."""
        return set(self._episodes)

    def clear(self) -> None:
        """Forget the joint steps that were entered."""
        self._added = 0
        for episode in self._episodes.values():
            episode.latest = None

    def oldest(self, source: Sequences) -> int:
        """The lowest number of a step in that buffer that is needed, before any is entered."""
        places, numbers = self.places[source], [source.ring.added + 1]
        for episode in self._episodes.values():
            steps = itertools.chain(episode.running, *episode.waiting.values())
            numbers += (step.number for step in steps if step.member in places)
        return min(numbers)

    def linked(self) -> Array:
        """[len(self)]: whether each entry from 1 on is followed by the next."""
        entries = np.arange(1, self._added + 1)
        return self._entries["next"][entries] == entries + 1

    def _enter(self, episode: _Episode, tick: int, following: int | None) -> None:
        """Enter the joint step at `tick`, unless a truncation hides who would act after it."""
        acting = episode.waiting.pop(tick)
        if len({step.member for step in acting}) < len(acting):
            raise UsageError("Two episodes share one id, so their joint steps would be mixed.")
        running = [step for step in episode.running if step.until > tick] + acting
        later = [] if following is None else episode.waiting[following]
        episode.running = running
        until = following or max(step.until for step in running)
        episode.turns |= bool(later) and any(step.closed > until for step in acting)
        if cut := [step for step in running if tick < step.truncated <= until]:
            # They would all have acted at once only in a team that takes no turns.
            moments = {step.truncated for step in cut} | {step.tick for step in later}
            later = later + cut
            if len(later) > 1 and (episode.turns or len(moments) > 1):
                episode.latest = None
                self._note_dropped(cut)
                return
        if self._grows and self._added == self._capacity:
            self._capacity *= 2
            self._entries = np.resize(self._entries, self._capacity + 1)
            self._steps = np.resize(self._steps, (self._capacity + 1, *self._steps.shape[1:]))
        entry, prev, numbers = self._added % self._capacity + 1, 0, [0] * 2 * len(self.members)
        if episode.latest is not None and episode.latest > self._added - self._capacity:
            prev = episode.latest % self._capacity + 1
            self._entries["next"][prev] = entry
        for start, steps in ((0, running), (len(self.members), later)):
            for step in steps:
                numbers[start + step.member] = step.number
        self._entries[entry] = prev, 0, tick, until
        self._steps[entry].flat = numbers
        episode.latest = None if cut else self._added  # what comes next lacks those members
        self._added += 1

    def _note_dropped(self, cut: list[_Step]) -> None:
        """Leaving out a step is unbiased, unless the truncation itself is what pays."""
        self._lost_rewards += any(step.paid_at_truncation for step in cut)
        if self._lost_rewards >= _MOST_LOST_REWARDS:
            raise UsageError(
                "This team takes turns, and is paid only when its episode is truncated. Such a "
                "joint step cannot be learned from, since nobody is known to act next. Report an "
                "end that pays the result as a termination."
            )

    def _newest(self, count: int) -> Array:
        """The entries of the last `count` joint steps, or of all. Oldest first."""
        return np.arange(self._added - min(count, len(self)), self._added) % self._capacity + 1

    def _by_member(self, count: Any) -> Array:
        """[A]: `count(ring)` for each member's ring."""
        found = np.zeros(len(self.members), np.int64)
        for source, places in self.places.items():
            found[places] = count(source.ring)
        return found

    def draw(self, count: int, length: int, beta: float, discount: Discount) -> JointSample | None:
        """`count` sequences, or None where there is no joint step to draw."""
        replaced = self._by_member(lambda ring: ring.added - len(ring))

        def usable(entries: Array) -> Array:
            numbers = self._steps[entries]
            return ((numbers == 0) | (numbers > replaced)).all(axis=(-2, -1))

        drawn = np.zeros(0, np.int64)
        for _ in range(_DRAWS if len(self) else 0):
            fractions, tree = self._rng.random(count), self._priorities
            more = 1 + (tree.find(fractions) if tree else (fractions * len(self)).astype(np.int64))
            if len(drawn := np.append(drawn, more[usable(more)])) >= count:
                break
        if not len(drawn):
            return None
        drawn = np.resize(drawn, count)
        links = Links(self._entries["prev"], self._entries["next"], usable)
        grid = links.windows(drawn, length, self._rng)
        weights = self._priorities.weights(drawn - 1, beta) if self._priorities else np.ones(count)
        return self.read(grid, weights, discount)._replace(indexes=drawn - 1)

    def read(self, grid: Array, weights: Array, discount: Discount) -> JointSample:
        """The joint steps of a grid [T, S] of entries, whose sequences have `weights` [S]."""
        entries, numbers = self._entries[grid], self._steps[grid]
        rows = np.zeros((len(grid) + 1, grid.shape[1], len(self.members)), np.int64)
        clock = np.full(rows.shape[:2], np.nan if discount.horizon else 0.0)

        def gathered(discount: Discount) -> Array:
            rewards = np.zeros(grid.shape)
            for source, places in self.places.items():
                if (ring := source.ring).added:
                    stored = (
                        ring.log.rows,
                        ring.log.payments,
                        discount.times_in(ring.log),
                        ring.rows,
                    )
                    facts = entries, numbers, np.array(places), clock, *discount
                    _gather(*stored, *facts, rows, rewards)
            return rewards

        if discount.horizon:  # the rows come first, since they tell when each joint step began
            gathered(Discount())
            for source, places in self.places.items():
                for place in places if source.ring.added else ():
                    np.fmax(clock, discount.times_in(source.ring.log)[rows[..., place]], out=clock)
        steps: dict[str, Any] = {
            "durations": entries["until"] - entries["tick"],
            "terminateds": ~numbers[:, :, 1].any(axis=2),
            "elapsed": np.fmax(clock[1:] - clock[:-1], 0),
        }
        paid = gathered(discount), discount.after(steps)
        return JointSample(grid, rows, *paid, **steps, indexes=grid[0] - 1, weights=weights)

    def update_priorities(self, indexes: Array, errors: Array) -> None:
        """For the latest sample."""
        if self._priorities:
            self._priorities.update(indexes, errors.astype(float))

    def get_state(self) -> dict[str, Any]:
        """Oldest first, and with each step by its age, so that it fits buffers of any capacity."""
        order, places = self._newest(len(self)), np.zeros(self._capacity + 1, np.int64)
        places[order] = np.arange(1, len(order) + 1)
        entries, numbers = self._entries[order], self._steps[order]
        state: dict[str, Any] = {name: entries[name].copy() for name in ("tick", "until")}
        state["next"] = places[entries["next"]]
        state["ages"] = (self._by_member(lambda ring: ring.added) + 1 - numbers) * (numbers != 0)
        if self._priorities:
            state["priorities"] = self._priorities.values[order - 1]
            state["highest"] = self._priorities.highest
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Fill a new index, once the buffers are restored."""
        count = min(len(state["tick"]), self._capacity)
        dropped = len(state["tick"]) - count
        entries, ages = self._entries[1 : count + 1], np.asarray(state["ages"][dropped:])
        for name in ("tick", "until", "next"):
            entries[name] = state[name][dropped:]
        entries["next"] = np.maximum(entries["next"] - dropped, 0)
        values = np.ones(count + 1)
        if "priorities" in state:
            values = np.append(state["priorities"][dropped:], state["highest"])
        sound = ages.shape == (count, *self._steps.shape[1:]) and (ages >= 0).all()
        sound = sound and len(values) == count + 1 and (np.isfinite(values) & (values > 0)).all()
        if not (sound and (entries["next"] <= count).all()):
            raise UsageError("The stored joint steps of the replay buffer are damaged.")
        self._entries["prev"][entries["next"]] = np.arange(1, count + 1) * (entries["next"] > 0)
        numbers = self._by_member(lambda ring: ring.added) + 1 - ages
        self._steps[1 : count + 1] = np.where(numbers > 0, numbers, -1) * (ages > 0)
        self._added = count
        if self._priorities:
            self._priorities.assign(np.arange(count), values[:-1])
            self._priorities.highest = float(values[-1])


@kernel
def _gather(
    log: Array,
    payments: Array,
    times: Array,
    stored: Array,
    entries: Any,
    numbers: Array,
    members: Array,
    clock: Array,
    gamma: float,
    by_tick: bool,
    horizon: float,
    rows: Array,
    rewards: Array,
) -> None:
    """Write the `rows` of some `members` of one ring, and add what they were paid to `rewards`.

    `clock` [T + 1, S] has the time at which each joint step begins.
    """
    for t, s in np.ndindex(entries.shape):
        entry = entries[t, s]
        for member in members:
            paid, following = numbers[t, s, 0, member], numbers[t, s, 1, member]
            if following:
                row = stored[(following - 1) % len(stored)]
                rows[t + 1, s, member] = log[row].next if following == paid else row
            if not paid:
                continue
            row = stored[(paid - 1) % len(stored)]
            step = log[row]
            at_once, place = step.rewards, step.payment
            while place:
                payment, delay = payments[place], step.tick + payments[place].delay - entry.tick
                if 0 <= delay < entry.until - entry.tick:
                    share = gamma**delay if by_tick else 1.0
                    share *= weight(payment.time - clock[t, s], horizon) if horizon else 1.0
                    rewards[t, s] += payment.amount * share
                at_once, place = at_once - payment.amount, payment.earlier
            if step.tick == entry.tick:
                rows[t, s, member] = row
                share = weight(times[step.next] - clock[t, s], horizon) if horizon else 1.0
                rewards[t, s] += at_once * share
