"""A log that holds one agent's rows, in order: the store behind an episode object."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.episodes.values import inferred_space, stack, unstack
from everyturn.errors import UsageError
from everyturn.experience import rules
from everyturn.experience.columns import INFOS
from everyturn.experience.ids import Ids
from everyturn.experience.log import Log
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, BadValueError, Layout, copied, objects

OBSERVED = ("obs", INFOS)  # the other values come with an action
OUTPUTS = "extra_model_outputs"
VALUES = (*OBSERVED, "actions", OUTPUTS)
# None, or a dict of the ticks that the row's own tick does not imply. A slice needs them.
#   born: when the step before it closed       acted: the env step that carried its action
#   ended: the agent's end                     earlier: (tick, obs, info) of unanswered observations
TIMING = "step_notes"
_OBJECTS, _NO_IDS = Layout(None), Ids()


class AgentLog:
    """Row `first` is index 0 of the chunk, and those before it are lookback.

    A **packed** log has the numeric columns of its `spaces`, as a rollout's log does. Otherwise
    each of `VALUES` is one column of the user's own objects, since an episode takes any value.
    Reading or writing single values unpacks it.
    """

    def __init__(self, t: int = 0, log: Log | None = None) -> None:
        self._log = _unpacked_log(16) if log is None else log
        self.first, self.t_started = 1, t
        self.keys: tuple[str, ...] | None = None  # of the outputs, once it has acted
        self.spaces: AgentSpaces | None = None
        self.given: tuple[Any, Any] = None, None  # what it was packed for; None was inferred
        self.pending: list[tuple[Any, ...]] = []  # steps to be written: `VALUES` and the reward

    @property
    def log(self) -> Log:
        if self.pending:
            (*columns, rewards), self.pending = zip(*self.pending, strict=True), []
            log, head = self._log, self._log.size - 1
            log.append(len(rewards))
            rules.write_steps(log.rows, head, np.array(rewards))
            for name, items in zip(VALUES, columns, strict=True):
                self.values(name)[head + (name in OBSERVED) :][: len(items)] = objects(items)
        return self._log

    @property
    def head(self) -> int:
        return self._log.size - 1 + len(self.pending)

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
    def last_step(self) -> int:
        """The latest row that has an action, or 0."""
        return max(self.head - (self.status != rules.OPEN), 0)

    def values(self, name: str) -> Array:
        """The column of "rewards", or of one of `VALUES`."""
        log = self.log
        if name == "rewards":
            return log.rewards
        if self.spaces:
            log = self._unpack()
        return (
            log.obs[0]
            if name == "obs"
            else log.actions[0]
            if name == "actions"
            else log.extras[name]
        )

    def timing(self, row: int) -> dict[str, Any]:
        return (TIMING in self.log.extras and self._log.extras[TIMING][row]) or {}

    def when(self, event: str, row: int) -> int:
        """The tick at which `row` was "born", "acted" or "ended"."""
        return self.timing(row).get(event, self._log.tick.item(row) + (event == "acted"))

    def note(self, row: int, **timing: Any) -> None:
        self.log.write_extra(TIMING, slice(row, row + 1), objects([self.timing(row) | timing]))

    def observe(self, obs: Any, info: Any, now: int) -> None:
        """An observation replaces an unanswered one."""
        seen, infos, row = self.values("obs"), self.values(INFOS), self.head
        log = self._log
        if row and self.status == rules.SEEN:
            earlier = (
                *self.timing(row).get("earlier", ()),
                (log.tick.item(row), seen[row], infos[row]),
            )
            self.note(row, born=self.when("born", row), earlier=earlier)
            log.tick[row] = now
        else:
            log.reserve(1)
            rules.observe(log.rows, row, row + 1, now)
            row, log.size = row + 1, row + 2
            if row == 1:
                log.t[1] = self.t_started
        log.obs[0][row], log.extras[INFOS][row] = copied(obs), {} if info is None else copied(info)

    def act(self, action: Any, outputs: Mapping[str, Any], now: int) -> None:
        row, self.keys = self.head, self.keys or tuple(outputs)
        self.values("actions")[row], self.values(OUTPUTS)[row] = copied(action), copied({**outputs})
        rules.act(self._log.status, row)
        if now != self._log.tick.item(row) + 1:
            self.note(row, acted=now)

    def pay(self, reward: float, now: int) -> bool:
        """Returns whether the reward found an open step."""
        log = self.log
        log.reserve(0, 1)
        return rules.pay(log.rows, log.payments, log.size - 1, reward, now)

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
        values, ticks, size = self.values(name), self._log.tick, self._log.size
        start = bisect_left(ticks, first, 1, size)
        stop = bisect_right(ticks, last, start, size if name in OBSERVED else self.last_step + 1)
        found = dict(zip(ticks[start:stop].tolist(), values[start:stop].tolist(), strict=True))
        for timing in (
            filter(None, self.values(TIMING)[start : stop + 1]) if name in OBSERVED else ()
        ):
            for tick, obs, info in timing.get("earlier", ()):
                if first <= tick <= last:
                    found[tick] = obs if name == "obs" else info
        return found

    def action_by(self, row: int, tick: int) -> list[Any]:
        """The action of `row` if it was taken by `tick`, in a list that is otherwise empty."""
        acted = 0 < row <= self.last_step and self.when("acted", row) <= tick
        return [self.values("actions")[row]] if acted else []

    def row_at(self, tick: int) -> int:
        """The head as it was after `tick`; 0 before the agent appeared."""
        return bisect_right(range(1, self.head + 1), tick, key=lambda row: self.when("born", row))

    def begin_at(self, first: int, t: int) -> None:
        """Make row `first` index 0, at the timestep `t`, and link the rows anew."""
        log, head, self.first, self.t_started = self.log, self.head, first, t
        rows = np.arange(head + 1)
        log.status[1:first], log.status[first:head] = rules.HISTORY, rules.CLOSED
        log.prev[1 : head + 1], log.t[1 : head + 1] = rows[:-1], rows[1:] + (t - first)
        log.next[1:head], log.next[head] = rows[2:], 0

    def take(self, rows: Any, first: int, t: int, places: Array | None = None) -> "AgentLog":
        """A copy of `rows`, which then `begin_at`. `places` is scratch space for `Log.paste`."""
        source = self.log
        other = AgentLog(t, Log(source.obs_layout, source.action_layout, len(rows) + 2, _NO_IDS))
        other.keys, other.spaces, other.given = self.keys, self.spaces, self.given
        other._log.extras = {}  # pasting makes them, in their own dtypes
        other._append(source, np.asarray(rows, np.int64), places)
        other.begin_at(first, t)
        return other

    def window(self, first: int, last: int, lookback: int, stride: int = 1) -> "AgentLog":
        """A copy of the rows `first` to `last`, with up to `lookback` before them."""
        before = np.arange(max(first - lookback, 1), first)
        rows = np.concatenate(
            [before, np.arange(first, last, stride), np.arange(last, last + bool(last))]
        )
        return self.take(rows, len(before) + 1, self.t_started + first - self.first)

    def copy(self) -> "AgentLog":
        return self.window(self.first, self.head, self.first)

    def _append(self, source: Log, rows: Array, places: Array | None = None) -> None:
        log, places = self._log, np.zeros(source.size, np.int64) if places is None else places
        places[rows] = new = log.append(len(rows))
        log.ids = source.ids  # the episode object has the ids, so none is translated
        log.paste(source, rows, places)
        log.ids = _NO_IDS
        log.rows["episode"][new] = log.rows["agent"][new] = log.rows["joint"][new] = 0
        for column in (*log.obs, *log.actions, *log.extras.values()):
            if column.dtype.hasobject:
                column[new] = np.fromiter(map(copied, column[new]), object, len(new))

    def extend(self, other: "AgentLog") -> None:
        """Go on with a copy of the chunk `other`, whose index 0 takes the place of the head."""
        if not other.head:
            return
        if self._kinds() != other._kinds():
            other = other.copy()
            self.values("obs"), other.values("obs")  # unpacks both
        source = other.log
        rows, self.log.size = np.arange(other.first, source.size), max(self.head, 1)
        self._append(source, rows)
        self.keys = self.keys if other.keys is None else other.keys
        self.begin_at(self.first, self.t_started)

    def _kinds(self) -> Any:
        outputs = [(key, x.dtype, x.shape[1:]) for key, x in self.outputs().items()]
        return self.spaces and (self.spaces, outputs)

    def outputs(self) -> dict[str, Array]:
        """A packed log's column for each of the `keys` that has values."""
        return {key: self._log.extras[key] for key in self.keys or () if key in self._log.extras}

    def rewind(self, tick: int) -> None:
        """Put the head back as it was after `tick`. Later rows must be gone."""
        log, head = self.log, self.head
        if self.done and self.when("ended", head) <= tick:
            return
        if self.status in (rules.OPEN, rules.CLOSED) and self.when("acted", head) <= tick:
            rules.act(log.status, head)
            while (entry := log.rows["payment"][head]) and (
                log.tick[head] + log.payments["delay"][entry] >= tick
            ):
                log.rows["payment"][head], _, _, log.rewards[head] = log.payments.item(entry)
            return
        log.status[head], log.rewards[head], log.rows["payment"][head] = rules.SEEN, 0.0, 0
        if timing := self.timing(head):
            earlier = list(timing.get("earlier", ()))
            while self._log.tick[head] > tick and earlier:
                seen, infos = map(self.values, OBSERVED)
                self._log.tick[head], seen[head], infos[head] = earlier.pop()
            kept = {"born": timing["born"], "earlier": (*earlier,)} if earlier else None
            self._log.extras[TIMING][head] = kept

    def packed(self, given: tuple[Any, Any]) -> "AgentLog":
        """This log, or a copy of it, in the columns of two spaces. None asks to infer one.

        A value that does not fit raises BadValueError, whose index counts from row 1.
        """
        head, last = self.head, self.last_step
        for index in np.flatnonzero(~np.isfinite(self.log.rewards[1 : head + 1])).tolist():
            raise BadValueError(index, (), "is not finite").within("the reward")
        if self.spaces and given[0] is self.given[0] and given[1] is self.given[1]:
            return self
        source = self.copy() if self.spaces else self
        seen, infos, actions, outputs = (
            source.values(name)[1 : 1 + (head if name in OBSERVED else last)].tolist()
            for name in VALUES
        )
        pairs = zip(given, (seen, actions), strict=True)
        spaces = AgentSpaces.shared(
            *(inferred_space(x) if one is None else one for one, x in pairs)
        )
        other = source._with_columns(Log(spaces.obs, spaces.actions, head + 2, _NO_IDS))
        log, other.spaces, other.given = other._log, spaces, given
        for column, values in zip(log.obs, spaces.stack(seen), strict=True):
            column[1 : head + 1] = values
        try:
            for column, values in zip(log.actions, spaces.actions.stack(actions), strict=True):
                column[1 : last + 1] = values
        except BadValueError as error:
            raise error.within("actions") from None
        infos = [None if type(each) is dict and not each else each for each in infos]
        if any(each is not None for each in infos):
            log.write_extra(INFOS, slice(1, head + 1), objects(infos))
        for key in self.keys or () if outputs else ():
            if key in (INFOS, TIMING):
                raise UsageError(f"The extra model output {key!r} has the name of a column.")
            column = stack(items := [each[key] for each in outputs])
            log.extras.pop(key, None)  # so that `action_logp` too keeps its dtype
            log.write_extra(
                key,
                slice(1, last + 1),
                column if isinstance(column, np.ndarray) else objects(items),
            )
        return other

    def _unpack(self) -> Log:
        packed, size, outputs = self._log, self._log.size, self.outputs()
        log = self._with_columns(_unpacked_log(packed.capacity))._log
        for name, layout, space, column in (
            ("obs", packed.obs_layout, self.given[0], log.obs[0]),
            ("actions", packed.action_layout, self.given[1], log.actions[0]),
        ):
            batch = packed.read(name, np.arange(1, size))
            items = (
                unstack(batch, size - 1)
                if space is None
                else layout.unstack(layout.split(batch), size - 1)
            )
            column[1:size] = objects(items)
        log.extras[INFOS][1:size] = objects(self.infos())
        log.extras[OUTPUTS][:size] = objects(
            unstack({k: x[:size] for k, x in outputs.items()}, size)
        )
        self._log, self.spaces = log, None
        return log

    def infos(self) -> list[Any]:
        """Those of all rows from 1, without unpacking."""
        column = self.log.extras.get(INFOS)
        items = [None] * self.head if column is None else column[1 : self.head + 1]
        return [{} if each is None else each for each in items]

    def _with_columns(self, log: Log) -> "AgentLog":
        """The same rows in the new `log`, whose values are still to be written."""
        other, old, size = AgentLog(self.t_started, log), self.log, self.head + 1
        other.first, other.keys = self.first, self.keys
        log.size, log.rows[:size], log.payments = size, old.rows[:size], old.payments.copy()
        if TIMING in old.extras and any(old.extras[TIMING][:size]):
            log.write_extra(TIMING, slice(size), old.extras[TIMING][:size])
        return other

    def to_rows(self) -> list[dict[str, Any]]:
        """A dict for each row from 1, with what `notes_of` gives."""
        columns, rows = {name: self.values(name) for name in VALUES}, []
        for row in range(1, self.head + 1):
            numbers = {
                name: self._log.rows[name].item(row) for name in ("status", "tick", "rewards")
            }
            names = VALUES if row <= self.last_step else OBSERVED
            rows.append(numbers | {x: columns[x][row] for x in names} | self.notes_of(row))
        return rows

    def notes_of(self, row: int) -> dict[str, Any]:
        """The row's timing, and its `payments` as (delay, amount, before) if it has any."""
        entry, payments = self.log.rows["payment"][row], list[Any]()
        while entry:
            entry, *payment = self._log.payments.item(entry)
            payments.insert(0, payment)
        return self.timing(row) | ({"payments": payments} if payments else {})

    def write_row(self, row: int, entries: Mapping[str, Any]) -> None:
        """The inverse of `to_rows`, for any of one row's entries."""
        log = self.log
        for name, value in entries.items():
            if name in ("status", "tick", "rewards"):
                log.rows[name][row] = value
            elif name == INFOS and not (type(value) is dict and not value and self.spaces):
                log.write_extra(INFOS, slice(row, row + 1), objects([value]))
            elif name in ("obs", "actions", OUTPUTS):
                self.values(name)[row] = value
            elif name == "payments":
                log.reserve(0, len(value))
                for payment in value:
                    log.payments["earlier"][0] = entry = log.payments.item(0)[0] + 1
                    log.payments[entry], log.rows["payment"][row] = (
                        (log.rows["payment"][row], *payment),
                        entry,
                    )
            elif name != INFOS:
                self.note(row, **{name: value})

    @staticmethod
    def from_rows(rows: Sequence[Mapping[str, Any]], first: int, t: int, keys: Any) -> "AgentLog":
        other = AgentLog(t)
        for row, entries in zip(other.log.append(len(rows)).tolist(), rows, strict=True):
            other.write_row(row, entries)
        other.keys = keys
        other.begin_at(first, t)
        return other


def _unpacked_log(capacity: int) -> Log:
    log = Log(_OBJECTS, _OBJECTS, capacity, _NO_IDS)
    log.extras = {name: np.empty(capacity, object) for name in (INFOS, OUTPUTS, TIMING)}
    return log
