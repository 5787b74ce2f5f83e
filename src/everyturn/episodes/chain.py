"""One agent's rows of the log, as lists. `rules` opens, pays and closes them, as it does there."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any

from everyturn.episodes import list_rules as rules
from everyturn.spaces.layout import copied

MISSING: Any = object()
OBSERVED = ("obs", "infos")  # the other columns of values come with an action


# A new row, with None in the mutable columns.
# Beyond the log's columns, a slice needs to know when each thing happened.
BLANK = {
    **dict.fromkeys(("status", "prev", "next", "t", "tick"), 0),
    **dict.fromkeys(("obs", "infos", "actions", "delayed"), None),
    "rewards": 0.0,
    "outputs": None,  # {key: value}
    "born": 0,  # the tick at which the step before it closed
    "acted": 0,  # the tick of the environment step that carried its action
    "paid": (),  # (tick, reward) for each payment
    "earlier": (),  # (tick, obs, info) for each observation that `obs` replaced, unanswered
}


class Chain:
    """Row 0 is "no row". Row `first` is index 0 of the chunk, and those before it are lookback."""

    status: list[int]
    prev: list[int]
    next: list[int]
    t: list[int]
    tick: list[int]
    obs: list[Any]
    infos: list[Any]
    actions: list[Any]
    delayed: list[Any]
    rewards: list[float]
    outputs: list[Any]
    born: list[int]
    acted: list[int]
    paid: list[Any]
    earlier: list[Any]

    def __init__(self, t: int = 0) -> None:
        self.__dict__.update({name: [blank] for name, blank in BLANK.items()})
        self.t[0] = t - 1
        self.first = 1
        self.ended = 0  # the tick of the agent's end, once it has one
        self.keys: tuple[str, ...] | None = None  # of the outputs, once it has acted

    @property
    def head(self) -> int:
        return len(self.status) - 1

    @property
    def steps(self) -> int:
        """The closed steps of this chunk."""
        return max(self.head - self.first, 0)

    @property
    def state(self) -> int:
        return self.status[-1] if len(self.status) > 1 else rules.SEEN

    @property
    def done(self) -> bool:
        return self.status[-1] >= rules.TERMINATED  # which row 0 never is

    def observe(self, obs: Any, info: Any, now: int) -> None:
        head = len(self.status) - 1
        if head and self.status[head] == rules.SEEN:
            self.earlier[-1] += ((self.tick[-1], self.obs[-1], self.infos[-1]),)
            self.tick[-1] = now
        else:
            rules.observe(self, head, self._append(now), now)
        self.obs[-1], self.infos[-1] = copied(obs), {} if info is None else copied(info)

    def _append(self, now: int) -> int:
        columns = self.__dict__
        for name, blank in BLANK.items():
            columns[name].append(blank)
        self.born[-1] = now
        return len(self.born) - 1

    def act(self, action: Any, outputs: Mapping[str, Any], now: int) -> None:
        self.actions[-1] = copied(action)
        self.outputs[-1] = {key: copied(each) for key, each in outputs.items()}
        self.acted[-1], self.keys = now, self.keys or tuple(outputs)
        rules.act(self, len(self.acted) - 1)

    def pay(self, reward: float, now: int) -> bool:
        """Returns whether the reward found an open step."""
        if credited := rules.pay(self, len(self.paid) - 1, reward, now):
            self.paid[-1] += ((now, reward),)
        return credited

    def end(self, terminated: bool, now: int) -> None:
        def repeat(row: int) -> int:
            new = self._append(now)
            self.obs[new], self.infos[new] = copied(self.obs[row]), copied(self.infos[row])
            return new

        rules.end(self, self.head, bool(terminated), now, repeat)
        self.ended = now

    def value(self, column: str, row: int, key: str | None = None) -> Any:
        value = getattr(self, column)[row]
        return value if key is None else value[key]

    def between(self, first: int, last: int, column: str, key: str | None = None) -> dict[int, Any]:
        """What lies at the ticks `first` to `last` of the environment's clock, by tick."""
        start = bisect_left(self.tick, first, 1)
        stop = bisect_right(self.tick, last, start)
        observed = column in OBSERVED
        if not observed and stop == len(self.tick) and self.status[-1] != rules.OPEN:
            stop -= 1
        values = getattr(self, column)[start:stop]
        if key is not None:
            values = [each[key] for each in values]
        found = dict(zip(self.tick[start:stop], values))  # noqa: B905 (equal, and it costs time)
        if observed:
            for replaced in self.earlier[start : stop + 1]:
                for tick, obs, info in replaced:
                    if first <= tick <= last:
                        found[tick] = obs if column == "obs" else info
        return found

    def action_by(self, row: int, tick: int) -> tuple[Any, ...]:
        """The action of `row` if it was taken by `tick`, in a tuple that is otherwise empty."""
        acted = row <= self.head and self.outputs[row] is not None and self.acted[row] <= tick
        return (self.actions[row],) if acted else ()

    def row_at(self, tick: int) -> int:
        """The head as it was after `tick`; 0 before the agent appeared."""
        return bisect_right(self.born, tick, 1) - 1

    def window(self, first: int, last: int, lookback: int) -> "Chain":
        """A copy with the rows `first` to `last`, and up to `lookback` before them."""
        start, chain = max(first - lookback, 1), Chain.__new__(Chain)
        mine, theirs = self.__dict__, chain.__dict__
        for name, blank in BLANK.items():
            rows = mine[name][start : last + 1]
            theirs[name] = [blank, *(map(copied, rows) if blank is None else rows)]
        chain.t[0], chain.ended, chain.keys = self.t[start - 1], self.ended, self.keys
        chain.begin_at(first - start + 1)
        return chain

    def begin_at(self, first: int) -> None:
        """Make row `first` index 0, and link the rows anew."""
        self.first, rows = first, len(self.status)
        self.status[1:first] = [rules.HISTORY] * (first - 1)
        self.status[first : rows - 1] = [rules.CLOSED] * (rows - 1 - first)
        self.prev, self.next = [0, *range(rows - 1)], [*range(1, rows), 0]

    def renumber(self, t: int) -> None:
        """Give index 0 the timestep `t`."""
        self.t = list(range(t - self.first, t - self.first + len(self.t)))

    def rewind(self, tick: int) -> None:
        """Put the head back as it was after `tick`. Later rows must be gone."""
        if self.done and self.ended <= tick:
            return
        paid, acted = self.paid[-1], self.outputs[-1] is not None and self.acted[-1] <= tick
        if acted and self.state == rules.OPEN and all(when <= tick for when, _ in paid):
            return
        self.status[-1] = rules.SEEN
        self.rewards[-1] = 0.0
        self.delayed[-1] = None
        self.paid[-1] = ()
        while self.tick[-1] > tick and self.earlier[-1]:
            self.tick[-1], self.obs[-1], self.infos[-1] = self.earlier[-1][-1]
            self.earlier[-1] = self.earlier[-1][:-1]
        if not acted:
            self.actions[-1] = self.outputs[-1] = None
            return
        rules.act(self, self.head)
        for when, reward in paid:
            if when <= tick:
                self.pay(reward, when)

    def extend(self, other: "Chain") -> None:
        """Go on with the chunk `other`, whose index 0 takes the place of the head."""
        if other.head:
            kept = max(self.head, 1)
            for name in BLANK:
                getattr(self, name)[kept:] = copied(getattr(other, name)[other.first :])
            self.ended, self.keys = other.ended, self.keys if other.keys is None else other.keys
            self.begin_at(self.first)

    def delay(self, ticks: int) -> None:
        """Shift the clock: a chunk that was built from lists does not know the ticks before it."""
        for name in ("tick", "born", "acted"):
            setattr(self, name, [tick + ticks for tick in getattr(self, name)])
        for name in ("paid", "earlier"):
            rows = getattr(self, name)
            setattr(self, name, [tuple((at + ticks, *rest) for at, *rest in row) for row in rows])
        self.ended += ticks

    def thin(self, stride: int) -> None:
        """Keep the lookback, every `stride`-th step, and the head."""
        t = self.t[0] + self.first
        for name in BLANK if self.steps else ():
            column = getattr(self, name)
            column[self.first : -1] = column[self.first : -1 : stride]
        self.begin_at(self.first)
        self.renumber(t)
