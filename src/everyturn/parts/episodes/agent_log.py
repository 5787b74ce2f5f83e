"""A log that holds one agent's rows, in order: the store behind an episode object."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, copied, objects
from everyturn.parts.episodes.packing import NO_IDS, OUTPUT, TIMING, pack, unpack, unpacked_log

OBSERVED = ("obs", INFOS)  # the other values come with an action
PENDING = (*OBSERVED, "actions", "rewards")


class AgentLog:
    """Row `first` is index 0 of the chunk, and those before it are lookback.

    With `spaces`, the log is packed for the pair `given`. Reading or writing a value unpacks it.
    """

    altered = False  # whether the environment got other actions than the ones here

    def __init__(
        self, log: Log | None = None, keys: Any = None, spaces: Any = None, given: Any = None
    ) -> None:
        self._log, self.first, self.t_started = log or unpacked_log(), 1, 0
        self.keys: tuple[str, ...] | None = keys  # of the outputs, once it has acted
        self.spaces: AgentSpaces | None = spaces
        self.given: Any = given
        self.pending: list[Any] = []  # for each step still to be written: its outputs and `PENDING`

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
    def steps(self) -> int:
        """The closed steps of this chunk."""
        return max(self.head - self.first, 0)

    @property
    def status(self) -> int:
        return rules.SEEN if self.pending else self._log.status.item(self._log.size - 1)

    @property
    def done(self) -> bool:
        return self.status >= rules.TERMINATED

    @property
    def acted(self) -> int:
        """The latest row that has an action, or 0."""
        return max(self.head - (self.status != rules.OPEN), 0)

    def output_names(self) -> list[str]:
        return [f"{OUTPUT}{key}" for key in self.keys or ()]

    def outputs(self) -> dict[str, Array]:
        """A packed log's column for each of the `keys` that has values."""
        return {key: self._log.extras[key] for key in self.keys or () if key in self._log.extras}

    def values(self, name: str) -> Array:
        """The column of one of `PENDING` or of the `output_names`."""
        log = self.log
        if name == "rewards":
            return log.rewards
        if self.spaces:
            log, self.spaces = unpack(log, self.given, self.keys or ()), None
            self._log = log
        if name == "obs" or name == "actions":
            return (log.obs if name == "obs" else log.actions)[0]
        if name not in log.extras:
            log.extras[name] = np.empty(log.capacity, object)
        return log.extras[name]

    def packed(self, given: tuple[Any, Any]) -> "AgentLog":
        """This log if it is packed for `given`, or else a copy that is."""
        for index in np.flatnonzero(~np.isfinite(self.log.rewards[1 : self.head + 1])).tolist():
            raise BadValueError(index, (), "is not finite").within("the reward")
        if self.spaces and given[0] is self.given[0] and given[1] is self.given[1]:
            return self
        source = unpack(self._log, self.given, self.keys or ()) if self.spaces else self._log
        log, spaces = pack(source, self.acted, given, self.keys or ())
        other = AgentLog(log, self.keys, spaces, given)
        other.first, other.t_started, other.altered = self.first, self.t_started, self.altered
        return other

    def timing(self, row: int) -> dict[str, Any]:
        return (TIMING in self.log.extras and self._log.extras[TIMING][row]) or {}

    def when(self, event: str, row: int) -> int:
        """The tick at which `row` was "born", "acted" or "ended"."""
        return self.timing(row).get(event, self._log.tick.item(row) + (event == "acted"))

    def note(self, row: int, **timing: Any) -> None:
        self.log.write_extra(TIMING, slice(row, row + 1), objects([self.timing(row) | timing]))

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

    def take(self, rows: Array, places: Array | None = None) -> "AgentLog":
        """A copy of `rows`, which must then `begin_at`. `places` is scratch space [log.size]."""
        log = Log(self.log.obs_layout, self._log.action_layout, len(rows) + 2, NO_IDS)
        log.extras = {}  # pasting makes them, in their own dtypes
        _append(log, self._log, rows, places)
        other = AgentLog(log, self.keys, self.spaces, self.given)
        other.altered = self.altered
        return other

    def window(self, first: int, last: int, lookback: int, stride: int = 1) -> "AgentLog":
        """A copy of the rows `first` to `last`, with up to `lookback` before them."""
        lookback = min(lookback, first - 1)
        rows = np.arange(first - lookback, last + 1)
        if stride > 1:
            rows = rows[(rows < first) | (rows == last) | ((rows - first) % stride == 0)]
        return self.take(rows).begin_at(lookback + 1, self.t_started + first - self.first)

    def copy(self) -> "AgentLog":
        return self.window(self.first, self.head, self.first)

    def extend(self, other: "AgentLog") -> None:
        """Go on with a copy of the chunk `other`, whose index 0 takes the place of the head."""
        if not other.head:
            return
        if self._kinds() != other._kinds():
            other = other.copy()
            self.values("obs"), other.values("obs")  # unpacks both
        source, self.log.size = other.log, max(self.head, 1)
        _append(self._log, source, np.arange(other.first, source.size))
        self.keys = self.keys if other.keys is None else other.keys
        self.altered |= other.altered
        self.begin_at(self.first, self.t_started)

    def redate_end(self, start: int) -> None:
        """After joining chunks from tick `start` on, undo the delay that a cut gave to the end.

        A last step that waits for late rewards closes in a later chunk than that of its end.
        """
        if self.steps and self.when("born", self.head) > (tick := self._log.tick.item(self.head)):
            self.note(self.head, born=max(tick, start + 1), ended=max(tick, start + 1))

    def _kinds(self) -> Any:
        outputs = {key: (each.dtype, each.shape[1:]) for key, each in self.outputs().items()}
        return self.spaces and (self.spaces, outputs)

    def rewind(self, tick: int) -> None:
        """Put the head back as it was after `tick`. Later rows must be gone."""
        log, head = self.log, self.head
        payment = log.rows["payment"]
        if self.status in (rules.OPEN, rules.CLOSED) and self.when("acted", head) <= tick:
            rules.act(log.status, head)
            while payment[head] and log.tick[head] + log.payments["delay"][payment[head]] >= tick:
                payment[head], _, _, log.rewards[head] = log.payments.item(payment[head])
        elif not (self.done and self.when("ended", head) <= tick):
            log.status[head], log.rewards[head], payment[head] = rules.SEEN, 0.0, 0
            earlier = list((timing := self.timing(head)).get("earlier", ()))
            while earlier and self._log.tick[head] > tick:
                seen, infos = map(self.values, OBSERVED)
                self._log.tick[head], seen[head], infos[head] = earlier.pop()
            if timing:
                kept = {"born": timing["born"], "earlier": (*earlier,)} if earlier else None
                self._log.extras[TIMING][head] = kept


def _append(log: Log, source: Log, rows: Array, places: Array | None = None) -> None:
    places = np.zeros(source.size, np.int64) if places is None else places
    new = slice(log.size, log.size + len(rows))
    places[rows], log.ids = log.append(len(rows)), source.ids  # so that no id is translated
    log.paste(source, rows, places)
    log.ids = NO_IDS
    log.rows["episode"][new] = log.rows["agent"][new] = log.rows["joint"][new] = 0
    for column in (*log.obs, *log.actions, *log.extras.values()):
        if column.dtype.hasobject:
            column[new] = np.fromiter(map(copied, column[new]), object, len(rows))
