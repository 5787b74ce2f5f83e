"""A log that holds one agent's rows, in order: the store behind an episode object."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array, copied, objects
from everyturn.parts.episodes.packing import pack, unpack, unpacked_log
from everyturn.parts.episodes.spans import OUTPUT, TIMING, Declared, Span, copy_of

OBSERVED = ("obs", INFOS)  # the other values come with an action
PENDING = (*OBSERVED, "actions", "rewards")
_UNDECLARED = Declared()


class AgentLog(Span):
    """A span that is alone in its log, and can be changed. Row `first` is index 0 of the chunk.

    With `spaces`, the log is packed for the `declared` ones. Reading or writing a value unpacks it.
    """

    def __init__(self, log: Log | None = None, like: Span | None = None) -> None:
        """It takes over `log`, which has the form of the span `like`. Without them it is empty."""
        super().__init__(log or unpacked_log(), range(1, 1), None, None, _UNDECLARED)
        self.pending: list[Any] = []  # for each step still to be written: its outputs and `PENDING`
        if like:
            self.keys, self.spaces, self.declared = like.keys, like.spaces, like.declared
            self.first, self.t_started = like.first - like.start + 1, like.t_started
            self.altered = like.altered

    @property
    def log(self) -> Log:
        if self.pending:
            names, head = [*self.output_names(), *PENDING], self._log.size - 1
            new = {name: self.pending[i :: len(names)] for i, name in enumerate(names)}
            new[INFOS], self.pending = [{} if x is None else x for x in new[INFOS]], []
            steps = self._log.append(len(new["rewards"])) - 1
            rules.write_steps(self._log.rows, head, np.array(new.pop("rewards")))
            for name, items in new.items():
                self.values(name)[steps + (name in OBSERVED)] = objects(items)
        return self._log

    @property
    def head(self) -> int:
        waiting = len(self.pending)
        return self._log.size - 1 + (waiting and waiting // (len(self.keys or ()) + len(PENDING)))

    @property
    def status(self) -> int:
        return rules.SEEN if self.pending else self._log.status.item(self._log.size - 1)

    def values(self, name: str) -> Array:
        """The column of one of `PENDING` or of the `output_names`."""
        log = self.log
        if name == "rewards":
            return log.rewards
        if self.spaces:
            log, self.spaces = unpack(self), None
            self._log = log
        if name == "obs" or name == "actions":
            return (log.obs if name == "obs" else log.actions)[0]
        if name not in log.extras:
            log.extras[name] = np.empty(log.capacity, object)
        return log.extras[name]

    def items(self, name: str, rows: slice) -> list[Any]:
        return super().items(name, rows) if self.spaces else self.values(name)[rows].tolist()

    def packed(self, declared: Declared) -> "AgentLog":
        """This log if it is packed for those spaces, or else a copy that is."""
        super().packed(declared)
        if self.spaces and all(map(operator.is_, declared, self.declared)):
            return self
        log, spaces = pack(self, declared)
        other = AgentLog(log, self)
        other.spaces, other.declared = spaces, declared
        return other

    def observe(self, obs: Any, info: Any, now: int) -> None:
        """An observation replaces an unanswered one."""
        seen, log, row = self.values("obs"), self._log, self._log.size - 1
        if row and log.status.item(row) == rules.SEEN:
            replaced = log.tick.item(row), seen[row], log.extras[INFOS][row]
            earlier = *self.timing(row).get("earlier", ()), replaced
            self.note(row, born=self.when("born", row), earlier=earlier)
            log.tick[row] = now
        else:
            log.reserve(1)
            rules.observe(log.rows, row, row + 1, now)
            row, log.size, log.t[1] = row + 1, row + 2, self.t_started - self.first + 1
        log.obs[0][row], log.extras[INFOS][row] = copied(obs), {} if info is None else copied(info)

    def act(self, action: Any, outputs: Mapping[str, Any], now: int) -> None:
        row, self.keys = self.log.size - 1, self.keys or tuple(outputs)
        self.values("actions")[row] = copied(action)
        for key, value in outputs.items():
            self.values(f"{OUTPUT}{key}")[row] = copied(value)
        rules.act(self._log.status, row)
        if now != self._log.tick.item(row) + 1:
            self.note(row, acted=now)

    def pay(self, reward: float, now: int) -> bool:
        """Returns whether the reward found a step: an open one, or the last one after the end."""
        log = self.log
        log.reserve(0, 1)
        if rules.pay(log.rows, log.payments, log.size - 1, reward, now):
            return True
        if not (self.done and self.steps):
            return False
        rules.act(log.status, last := log.size - 2)
        rules.pay(log.rows, log.payments, last, reward, now)
        log.status[last] = rules.CLOSED
        return True

    def end(self, status: int, now: int) -> None:
        log, head = self.log, self.head
        log.reserve(1)
        if rules.end(log.rows, head, head + 1, status, now) > head:
            log.size += 1
            for column in map(self.values, OBSERVED):
                column[head + 1] = copied(column[head])
        elif now != self.when("ended", head):
            self.note(head, ended=now)

    def between(self, first: int, last: int, name: str) -> dict[int, Any]:
        """The values at the ticks `first` to `last` of the environment's clock, by tick."""
        ticks, head = self.log.tick, self._log.size - 1
        if (most := ticks.item(head) - first) < 0:  # each row takes a tick or more
            return {}
        start = bisect_left(ticks, first, max(head - most, 1), head)
        stop = bisect_right(ticks, last, start, (head if name in OBSERVED else self.acted) + 1)
        values = self.values(name)[start:stop].tolist()
        found = dict(zip(ticks[start:stop].tolist(), values, strict=True))
        if name in OBSERVED and TIMING in self._log.extras:
            for timing in filter(None, self._log.extras[TIMING][start : stop + 1]):
                replaced = (each for each in timing.get("earlier", ()) if first <= each[0] <= last)
                found |= {tick: obs if name == "obs" else info for tick, obs, info in replaced}
        return found

    def action_by(self, row: int, tick: int) -> list[Any]:
        """The action of `row` if it was taken by `tick`, in a list that is otherwise empty."""
        taken = 0 < row <= self.acted and self.when("acted", row) <= tick
        return [self.values("actions")[row]] if taken else []

    def row_at(self, tick: int) -> int:
        """The head as it was after `tick`; 0 before the agent appeared."""
        row = bisect_right(self.log.tick, tick, 1, self.head + 1) - 1
        while row and self.when("born", row) > tick:
            row -= 1
        return row + (row < self.head and self.when("born", row + 1) <= tick)

    def begin_at(self, first: int, t: int) -> "AgentLog":
        """Make row `first` index 0, at the timestep `t`, and link the rows anew."""
        log, head, self.first, self.t_started = self.log, self.head, first, t
        if head:
            log.prev[1], log.t[1], log.next[head] = 0, t - first + 1, 0
            rules.close_stored(log.rows, np.arange(1, head))
        log.status[1:first] = rules.HISTORY
        return self

    def window(self, first: int, last: int, lookback: int, stride: int = 1) -> "AgentLog":
        """A copy of the rows `first` to `last`, with up to `lookback` before them."""
        lookback = min(lookback, first - 1)
        rows = np.arange(first - lookback, last + 1)
        if stride > 1:
            rows = rows[(rows < first) | (rows == last) | ((rows - first) % stride == 0)]
        other = AgentLog(copy_of(self.log, rows), self)
        return other.begin_at(lookback + 1, self.t_started + first - self.first)

    def copy(self) -> "AgentLog":
        return self.window(self.first, self.head, self.first)

    def extend(self, other: Span) -> None:
        if not other.head:
            return
        if _kinds(self) != _kinds(other):
            other = AgentLog(copy_of(other.log, other.rows), other)
            self.values("obs"), other.values("obs")  # unpacks both
        super().extend(other)
        self.begin_at(self.first, self.t_started)

    def rewind(self, tick: int) -> None:
        """Put the head back as it was after `tick`. Later rows must be gone."""
        log, head = self.log, self.head
        payment = log.rows["payment"]
        if self.status in (rules.OPEN, rules.CLOSED) and self.when("acted", head) <= tick:
            rules.act(log.status, head)
            while payment[head] and log.tick[head] + log.payments["delay"][payment[head]] >= tick:
                payment[head], _, _, log.rewards[head], _ = log.payments.item(payment[head])
        elif not (self.done and self.when("ended", head) <= tick):
            log.status[head], log.rewards[head], payment[head] = rules.SEEN, 0.0, 0
            earlier = list((timing := self.timing(head)).get("earlier", ()))
            while earlier and self._log.tick[head] > tick:
                seen, infos = map(self.values, OBSERVED)
                self._log.tick[head], seen[head], infos[head] = earlier.pop()
            if timing:
                kept = {"born": timing["born"], "earlier": (*earlier,)} if earlier else None
                self._log.extras[TIMING][head] = kept


def _kinds(span: Span) -> Any:
    outputs = {key: (each.dtype, each.shape[1:]) for key, each in span.outputs().items()}
    return span.spaces and (span.spaces, outputs)
