"""The log: one row per observation, one array per leaf, linked per agent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import GLOBAL_STATE, INFOS, LOGP, OBSERVED, TIME
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.rules import PAYMENT, ROW
from everyturn.core.experience.ticks import SharedRows, TickTable
from everyturn.core.spaces.layout import Array, Layout, Tree, leaf_name, objects
from everyturn.core.spaces.masks import MASK
from everyturn.core.storage.codec import from_json, to_json
from everyturn.kernels import kernel

_FIELDS = ROW.names or ()
STATE_PLACE = "place of the state"  # an extra column, which only a log that is being written has
_FEW_PAYMENTS = 256
_SAME_CODES = np.zeros(0, np.int32)
_ENDS = {"terminateds": rules.TERMINATED, "truncateds": rules.TRUNCATED}


class Log:
    """The rows of agents that share their spaces. `rules.ROW` lists the bookkeeping in `rows`.

    Rows are only ever appended. `cut` reclaims them, by moving on with those still needed.
    """

    actor_states: Sequence[Array] = ()  # see `actor_states.py`
    lent_steps: Any = None  # its closed steps, while its writer lends it out
    noise_seed = 0  # see `models/noise.py`; with 0, actions are drawn from a generator
    spare_rows: Array | None = None  # blank ones, which threads have made for its successor
    _carried_payments = 0  # by the latest cut that copied them

    def __init__(
        self, obs: Layout, actions: Layout, capacity: int = 16, ids: Ids | None = None
    ) -> None:
        self.obs_layout, self.action_layout = obs, actions
        self.size = 1
        self.obs, self.actions = obs.zeros(capacity), actions.zeros(capacity)
        self.extras: dict[str, Array] = {LOGP: np.zeros(capacity, np.float32)}
        self.payments = np.zeros(8, PAYMENT)
        self.ids = Ids() if ids is None else ids
        self.ticks: TickTable | None = None  # where the global state is kept
        self._take_rows(np.zeros(capacity, ROW))

    def _take_rows(self, rows: Array) -> None:
        self.rows = rows
        self.status, self.prev, self.next = rows["status"], rows["prev"], rows["next"]
        self.t, self.tick, self.rewards = rows["t"], rows["tick"], rows["rewards"]

    @property
    def capacity(self) -> int:
        return len(self.rows)

    def reserve(self, rows: int, payments: int = 0) -> None:
        """Make room for so many more rows and payments."""
        if self.size + rows > len(self.rows):
            self.resize(2 * (self.size + rows))
        if payments and (wanted := self.payments.item(0)[0] + payments + 1) > len(self.payments):
            self.payments = _resized(self.payments, 2 * wanted)

    def append(self, count: int) -> Array:
        """Add `count` blank rows, and return them."""
        self.reserve(count)
        self.size += count
        return np.arange(self.size - count, self.size)

    def resize(self, capacity: int) -> None:
        self.obs = [_resized(column, capacity) for column in self.obs]
        self.actions = [_resized(column, capacity) for column in self.actions]
        self.extras = {name: _resized(each, capacity, name) for name, each in self.extras.items()}
        self._take_rows(_resized(self.rows, capacity))

    def write_extra(self, name: str, rows: Array | slice, values: Array) -> None:
        """Write to an extra column, which the first write creates."""
        if name not in self.extras:
            self.extras[name] = _resized(values[:0], self.capacity, name)
        self.extras[name][rows] = values

    def repeat(self, rows: Array | slice) -> None:
        """Give `rows`, which `rules.end` added, the observations of the rows before them.

        Of an info, only the mask is repeated, since its numbers would count twice.
        """
        before = self.prev[rows]
        for column in (*self.obs, *(self.extras[n] for n in OBSERVED if n in self.extras)):
            column[rows] = column[before]
        if INFOS in self.extras and (infos := self.extras[INFOS]).dtype == object:
            infos[rows] = objects([{MASK: x[MASK]} if x and MASK in x else {} for x in infos[rows]])

    def closed(self) -> Array:
        """The steps that this log delivers."""
        if self.lent_steps is not None:
            return self.lent_steps
        return (self.status[: self.size] == rules.CLOSED).nonzero()[0]

    def sort_keys(self, rows: Array) -> list[Array]:
        """Three of [N], for `np.lexsort`: by episode, agent and step."""
        return [self.rows[name][rows] for name in ("t", "rank", "order")]

    def in_order(self, rows: Array) -> Array:
        """`rows` by episode, agent and step, so that each agent's steps are neighbours."""
        return rows[np.lexsort(self.sort_keys(rows))]

    def eps_id(self, rows: Any) -> Any:
        return self.ids.values[self.rows["episode"][rows]]

    def agent_id(self, rows: Any) -> Any:
        return self.ids.values[self.rows["agent"][rows]]

    def read(self, name: str, rows: Array, leaves: Sequence[int] | None = None) -> Tree:
        """A copy of one batch column at `rows`, of any shape.

        With `leaves`, a list of just those leaves of a nested column.
        """
        if name == "obs" or name == "actions":
            stored = self.obs if name == "obs" else self.actions
            if leaves is not None:
                return [stored[leaf].take(rows, axis=0) for leaf in leaves]
            layout = self.obs_layout if name == "obs" else self.action_layout
            return layout.join([column.take(rows, axis=0) for column in stored])
        if name in self.extras:
            return self.extras[name].take(rows, axis=0)
        if name == "rewards":
            return self.rewards[rows].astype(np.float32)
        if name == "t":
            return self.t[rows]
        if name == GLOBAL_STATE and self.ticks:
            return SharedRows(self.ticks.state, self.rows["joint"][rows])
        following = self.next[rows]
        if name == "durations":
            return self.tick[following] - self.tick[rows]
        if name == "new_obs":
            return self.read("obs", following, leaves)
        return self.status[following] == _ENDS[name]

    def needed_by(self, rows: Array, history: int) -> Array:
        """Which rows [size] are `rows`, follow them, or lie up to `history` steps before them."""
        return _needed(self.rows, self.size, rows, history)

    def paste(self, source: "Log", rows: Array, places: Array) -> None:
        """Copy `rows` of `source` to `places[rows]` here. Links to rows placed at 0 are dropped.

        `places` is [source.size], and `places[0]` is 0.
        """
        if delayed := source.payments.item(0)[0]:
            self.reserve(0, delayed)
        codes = _SAME_CODES if self.ids is source.ids else self.ids.translation(source.ids)
        targets = paste_rows(
            source.rows, source.payments, rows, places, codes, self.rows, self.payments
        )
        if source.ticks and source.ticks is not self.ticks:
            self.ticks = self.ticks or TickTable(source.ticks.state.shape[1])
            joint = self.rows["joint"]
            joint[targets] = self.ticks.absorb(source.ticks, joint[targets])
        for mine, theirs in zip(self.obs + self.actions, source.obs + source.actions):  # noqa: B905
            mine[targets] = theirs.take(rows, axis=0)
        for name, column in source.extras.items():
            self.write_extra(name, targets, column.take(rows, axis=0))
        if len(self.extras) > len(source.extras):
            for name in self.extras.keys() - source.extras.keys():
                self.extras[name][targets] = _resized(self.extras[name][:0], 1, name)

    def cut(self, heads: Array, history: int) -> tuple["Log", Array]:
        """A successor with `heads` and their history, and where `heads` lie in it.

        This log stays as it is. Its closed steps are history in the successor, and its open steps
        move on whole, so each step is delivered once: by the log in which it closes.
        """
        room, spare, self.spare_rows = self.size * 9 // 8 + 8, self.spare_rows, None
        new = self.sharing()
        # Payments are only appended. Agents that are paid during long waits would have theirs
        # copied at every cut, so a long table is shared until it has doubled.
        paid = self.payments.item(0)[0]
        shared = _FEW_PAYMENTS < paid < 2 * self._carried_payments
        new.payments = np.zeros(0 if shared else paid + 8, PAYMENT)
        new._take_rows(
            np.zeros(room, ROW) if spare is None or len(spare) < self.size else spare[:room]
        )
        origins, heads = np.zeros(len(new.rows), np.int64), heads.copy()
        new.size = _carry(
            self.rows, self.size, self.payments, heads, history, new.rows, new.payments, origins
        )
        if shared:
            new.payments = self.payments
        else:
            new._carried_payments = new.payments.item(0)[0]
        kept, room = origins[: new.size], new.capacity  # row 0 is blank
        new.obs = [_resized(column.take(kept, 0), room) for column in self.obs]
        new.actions = [_resized(column.take(kept, 0), room) for column in self.actions]
        new.extras = {
            k: _resized(column.take(kept, 0), room, k) for k, column in self.extras.items()
        }
        return new, heads

    def sharing(self) -> "Log":
        """A log with the same arrays, whose columns can be replaced without changing this one."""
        other = object.__new__(Log)
        other.__dict__ = {**self.__dict__, "extras": dict(self.extras), "lent_steps": None}
        return other

    def delivering(self, steps: Array) -> "Log":
        """A log whose only closed steps are `steps`. It shares observations and actions."""
        other = self.sharing()
        other._take_rows(self.rows.copy())
        other.status[self.closed()] = rules.HISTORY
        other.status[steps] = rules.CLOSED
        return other

    def forget(self, rows: Array) -> None:
        """Blank the bookkeeping of `rows`, and drop the ticks and payments of those alone."""
        self.rows[rows] = np.zeros((), ROW)
        payments, self.payments = self.payments, np.zeros(self.payments.item(0)[0] + 1, PAYMENT)
        if len(self.payments) > 1:
            everyone = np.arange(self.size)
            paste_rows(
                self.rows, payments, everyone, everyone, _SAME_CODES, self.rows, self.payments
            )
        if self.ticks:
            renewed_ticks(self.ticks, [self])

    def _named(self) -> dict[str, Array]:
        """Every column that has one entry per row."""
        named = {f"rows/{name}": self.rows[name] for name in _FIELDS}
        for root, layout, columns in (
            ("obs", self.obs_layout, self.obs),
            ("actions", self.action_layout, self.actions),
        ):
            named |= zip((leaf_name(root, x.path) for x in layout.leaves), columns, strict=True)
        return named | {f"extras/{name}": column for name, column in self.extras.items()}

    def get_state(self, size: int) -> dict[str, Any]:
        """The first `size` rows as named columns, which share this log's memory."""
        payments, ticks = self.payments[: self.payments.item(0)[0] + 1], self.ticks
        return {
            "columns": {name: column[:size] for name, column in self._named().items()},
            "payments": {name: payments[name] for name in _payment_fields(TIME in self.extras)},
            "ids": from_json(to_json(self.ids.listed(), repr)),  # the user's own classes as text
            "ticks": ticks and (ticks.state[1 : ticks.size], ticks.observers[1 : ticks.size]),
        }

    @staticmethod
    def from_state(state: Mapping[str, Any], obs: Layout, actions: Layout, room: int) -> "Log":
        """A copy, with capacity for `room` rows. Raises LookupError or ValueError for a misfit."""
        stored, payments = state["columns"], state["payments"]
        size = len(stored["rows/status"])
        log = Log(obs, actions, max(size, room), Ids(state["ids"]))
        log.size, log.payments = size, np.zeros(len(payments["earlier"]), PAYMENT)
        for name in _payment_fields(f"extras/{TIME}" in stored):
            log.payments[name] = payments[name]
        if state["ticks"]:
            log.ticks = TickTable(state["ticks"][0].shape[1])
            log.ticks.append(*map(np.asarray, state["ticks"]))
        for name in [name.removeprefix("extras/") for name in stored if name.startswith("extras/")]:
            log.write_extra(name, slice(0), stored[f"extras/{name}"][:0])
        for name, column in log._named().items():
            if (column[:size].shape, column.dtype) != (stored[name].shape, stored[name].dtype):
                raise ValueError(f"its column {name} is not that of these spaces")
            step = 2**20 // max(column[:1].nbytes, 1) + 1  # it may be read from a file as it is cut
            for start in range(0, size, step):
                column[:size][start : start + step] = stored[name][start : start + step]
        log._require_links()
        return log

    def _require_links(self) -> None:
        """Kernels follow links without checking them."""
        rows, earlier = self.rows[: self.size], self.payments["earlier"]
        bounds = dict.fromkeys(("prev", "next"), self.size) | {"payment": len(earlier)}
        bounds |= dict.fromkeys(("episode", "agent"), len(self.ids))
        bounds["joint"] = self.ticks.size if self.ticks else 1
        paid = np.concatenate([earlier[1:], rows["payment"]])
        sound = earlier[0] == len(earlier) - 1 and (earlier >= 0).all()
        sound = sound and (earlier[1:] < np.arange(1, len(earlier))).all()
        sound = sound and all(0 <= rows[x].min() <= rows[x].max() < n for x, n in bounds.items())
        if not (sound and np.bincount(paid)[1:].max(initial=0) <= 1):
            raise ValueError("its links lead to rows that it does not hold")

    def __getstate__(self) -> dict[str, Any]:
        """Only the rows in use travel to another process."""
        size = self.size
        return {name: each for name, each in vars(self).items() if name not in _FIELDS} | {
            "rows": self.rows[:size],
            "obs": [column[:size] for column in self.obs],
            "actions": [column[:size] for column in self.actions],
            "extras": {name: column[:size] for name, column in self.extras.items()},
            "payments": self.payments[: self.payments.item(0)[0] + 1],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, payments=state["payments"].copy())
        self._take_rows(state["rows"].copy())  # kernels are compiled for writable arrays


def renewed_ids(old: Ids, logs: Sequence[Log], *others: Array) -> Ids:
    """Move `logs`, and `others` with codes, from the `old` ids to a table of just theirs."""
    ids = Ids()
    for records in (*(log.rows[: log.size] for log in logs), *others):
        for name in ("episode", "agent"):
            records[name] = ids.absorb(old, records[name])
    for log in logs:
        log.ids = ids
    return ids


def renewed_ticks(old: TickTable, logs: Sequence[Log]) -> TickTable:
    """Move `logs` from the `old` table of ticks to one with just their entries."""
    ticks, joints = TickTable(old.state.shape[1]), [log.rows["joint"][: log.size] for log in logs]
    entries = ticks.absorb(old, np.concatenate([np.zeros(0, np.int32), *joints]))
    for log, joint in zip(logs, joints, strict=True):
        joint[:], entries, log.ticks = entries[: len(joint)], entries[len(joint) :], ticks
    return ticks


def _payment_fields(timed: bool) -> list[str]:
    return [name for name in PAYMENT.names or () if timed or name != "time"]


def _resized(column: Array, rows: int, name: str = "") -> Array:
    """A copy with blank rows added. A row without a mask allows every action."""
    shape = (rows, *column.shape[1:])
    blank = np.empty if column.dtype.hasobject else np.ones if name == MASK else np.zeros
    resized: Array = blank(shape, column.dtype)
    if name == TIME:
        resized[:] = np.nan
    resized[: len(column)] = column[:rows]
    return resized


@kernel
def _needed(rows: Array, size: int, roots: Array, history: int) -> Array:
    needed = np.zeros(size, np.bool_)
    for root in roots:
        needed[root] = needed[rows[root].next] = True
        row, left = rows[root].prev, history
        while row and left:
            needed[row] = True
            row, left = rows[row].prev, left - 1
    needed[0] = False
    return needed


@kernel
def _carry(
    rows: Array,
    size: int,
    payments: Array,
    heads: Array,
    history: int,
    new_rows: Array,
    new_payments: Array,
    origins: Array,
) -> int:
    """Copy what `heads` need to new rows from 1 on, and renumber `heads`. Returns the new size."""
    kept, places = _needed(rows, size, heads, history).nonzero()[0], np.zeros(size, np.int64)
    for i, row in enumerate(kept):
        places[row], origins[i + 1] = i + 1, row
    paste_rows(rows, payments, kept, places, np.zeros(0, np.int32), new_rows, new_payments)
    for row in range(1, len(kept) + 1):
        if new_rows[row].status == rules.CLOSED:
            new_rows[row].status = rules.HISTORY
    for i, head in enumerate(heads):
        heads[i] = places[head]
    return len(kept) + 1


@kernel
def paste_rows(
    rows: Array,
    payments: Array,
    chosen: Array,
    places: Array,
    codes: Array,
    new_rows: Array,
    new_payments: Array,
) -> Array:
    """Returns the places of the `chosen` rows."""
    for row in chosen:
        new_rows[places[row]] = rows[row]
        new = new_rows[places[row]]
        new.prev, new.next = places[new.prev], places[new.next]
        if len(codes):
            new.episode, new.agent = codes[new.episode], codes[new.agent]
        count, entry = 0, new.payment if len(new_payments) else 0  # or else they are shared
        while entry:
            count, entry = count + 1, payments[entry].earlier
        if count:
            new_payments[0].earlier += count
            entry, new.payment = new.payment, new_payments[0].earlier
            for back in range(count):
                place = new.payment - back
                new_payments[place] = payments[entry]
                new_payments[place].earlier = place - 1 if back < count - 1 else 0
                entry = payments[entry].earlier
    return places[chosen]
