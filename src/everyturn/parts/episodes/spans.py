"""One agent's rows in a log: what rollouts, datasets and episodes hand to each other."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS, TIME
from everyturn.core.experience.ids import Ids
from everyturn.core.experience.log import Log
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, Layout, Space, copied, objects
from everyturn.parts.episodes.values import stack, unstack

OUTPUT = "output "  # before the key of an extra model output, where it stands among other values
# None, or a dict of the ticks that the row's own tick does not imply. A slice needs them.
#   born: when the step before it closed       acted: the env step that carried its action
#   ended: the agent's end                     earlier: (tick, obs, info) of unanswered observations
TIMING = "step_notes"
NO_IDS = Ids()  # the ids of a span's rows are in its record
_FEW_ROWS = 4096


class Declared(NamedTuple):
    """An agent's spaces. None stands for one that is inferred from the values."""

    obs: Space | None = None
    actions: Space | None = None


class Span:
    """The rows `start` to `head` of a log, which the spans of other agents may share.

    Those before `first` are lookback, and `head` is the latest observation or the open step. The
    rows between are the closed steps. `keys` are those of the model's outputs, once it has acted.
    """

    altered = False  # whether the environment got other actions than the ones here

    def __init__(
        self,
        log: Log,
        rows: range,
        keys: tuple[str, ...] | None,
        spaces: AgentSpaces | None,
        declared: Declared,
        lookback: int = 0,
        t_started: int = 0,
    ) -> None:
        self._log, self._head = log, rows.stop - 1
        self.start, self.first, self.t_started = rows.start, rows.start + lookback, t_started
        self.keys, self.spaces, self.declared = keys, spaces, declared

    @property
    def log(self) -> Log:
        return self._log

    @property
    def head(self) -> int:
        return self._head

    @property
    def rows(self) -> Array:
        return np.arange(self.start, self.head + 1)

    @property
    def steps(self) -> int:
        return max(self.head - self.first, 0)

    @property
    def status(self) -> int:
        return self._log.status.item(self._head)

    @property
    def done(self) -> bool:
        return self.status >= rules.TERMINATED

    @property
    def acted(self) -> int:
        """The latest row that has an action. It lies before `start` if there is none."""
        return max(self.head - (self.status != rules.OPEN), 0)

    def output_names(self) -> list[str]:
        return [f"{OUTPUT}{key}" for key in self.keys or ()]

    def outputs(self) -> dict[str, Array]:
        """The log's column for each of the `keys` that has values."""
        return {key: self._log.extras[key] for key in self.keys or () if key in self._log.extras}

    def items(self, name: str, rows: slice) -> list[Any]:
        """The values of "obs", "actions", "infos" or one of the `output_names`, one by one."""
        log, count = self.log, rows.stop - rows.start
        if name == "obs":
            return _items(log.obs_layout, [x[rows] for x in log.obs], count, self.declared.obs)
        if name == "actions":
            leaves = [x[rows] for x in log.actions]
            return _items(log.action_layout, leaves, count, self.declared.actions)
        if name == INFOS:
            infos = log.extras[INFOS][rows] if INFOS in log.extras else [None] * count
            return [{} if each is None else each for each in infos]
        return list(log.extras[name.removeprefix(OUTPUT)][rows])

    def packed(self, declared: Declared) -> "Span":
        """The same rows, checked, in the numeric columns of their spaces."""
        finite = np.isfinite(self.log.rewards[self.start : self.head + 1])
        if not finite.all():
            raise BadValueError(int(finite.argmin()), (), "is not finite").within("the reward")
        return self

    def timing(self, row: int) -> dict[str, Any]:
        return (TIMING in self.log.extras and self._log.extras[TIMING][row]) or {}

    def when(self, event: str, row: int) -> int:
        """The tick at which `row` was "born", "acted" or "ended"."""
        return self.timing(row).get(event, self._log.tick.item(row) + (event == "acted"))

    def note(self, row: int, **timing: Any) -> None:
        self.log.write_extra(TIMING, slice(row, row + 1), objects([self.timing(row) | timing]))

    def copy(self) -> "Span":
        """The same rows, in a log that has no other agent's rows or outputs."""
        log, kept = copy_of(self.log, self.rows), (INFOS, TIMING, TIME, *(self.keys or ()))
        log.extras = {name: column for name, column in log.extras.items() if name in kept}
        rows, lookback = range(1, log.size), self.first - self.start
        other = Span(log, rows, self.keys, self.spaces, self.declared, lookback, self.t_started)
        other.altered = self.altered
        stack_outputs([other])
        return other

    def extend(self, other: "Span") -> None:
        """Go on with a copy of the next chunk, whose first row takes the place of the head."""
        if (self.start, self.head) != (1, self.log.size - 1):
            self._log = copy_of(self._log, self.rows)
            self.start, self.first = 1, self.first - self.start + 1
        log = self._log
        log.size = joint = max(log.size - 1, 1)
        append_rows(log, other.log, np.arange(other.first, other.head + 1))
        _copy_objects(log, slice(joint, log.size))
        log.prev[joint], self._head = joint - 1, log.size - 1
        self.keys = self.keys if other.keys is None else other.keys
        self.altered |= other.altered

    def redate_end(self, start: int) -> None:
        """After joining chunks from tick `start` on, undo the delay that a cut gave to the end.

        A last step that waits for late rewards closes in a later chunk than that of its end.
        """
        if self.steps and self.when("born", self.head) > (tick := self._log.tick.item(self.head)):
            self.note(self.head, born=max(tick, start + 1), ended=max(tick, start + 1))


def is_blank(info: Any) -> bool:
    return info is None or (type(info) is dict and not info)


def stack_outputs(spans: Iterable[Span]) -> None:
    """Give outputs that are objects a numeric column, if their values in `spans` fit in one.

    The spans are all those of one log.
    """
    having: dict[str, list[Span]] = {}
    for span in spans:
        for key, column in span.outputs().items():
            if column.dtype.hasobject and span.acted >= span.start:
                having.setdefault(key, []).append(span)
    for key, owners in having.items():
        log = owners[0].log
        rows = np.concatenate([np.arange(each.start, each.acted + 1) for each in owners])
        if isinstance(values := stack(log.extras[key][rows].tolist()), np.ndarray):
            del log.extras[key]
            log.write_extra(key, rows, values)


def append_rows(log: Log, source: Log, rows: Array) -> None:
    """Add `rows` of `source`, without their ids or their links to other rows."""
    if source.size <= _FEW_ROWS + len(rows):
        places = np.zeros(source.size, np.int64)
    else:  # clearing it all for each of its spans would take quadratic time
        places = np.empty(source.size, np.int64)
        places[0] = places[source.prev[rows]] = places[source.next[rows]] = 0
    new, ids = slice(log.size, log.size + len(rows)), log.ids
    places[rows], log.ids = log.append(len(rows)), source.ids  # so that no id is translated
    log.paste(source, rows, places)
    log.ids = ids
    if source.ids is not NO_IDS:
        log.rows["episode"][new] = log.rows["agent"][new] = log.rows["joint"][new] = 0


def excerpt(source: Log, rows: Array) -> Log:
    """A log with `rows` of `source`, from row 1 on."""
    log = Log(source.obs_layout, source.action_layout, len(rows) + 2, NO_IDS)
    log.extras = {}  # pasting makes them, in their own dtypes
    append_rows(log, source, rows)
    return log


def copy_of(source: Log, rows: Array) -> Log:
    """An `excerpt` that shares no object with `source`."""
    log = excerpt(source, rows)
    _copy_objects(log, slice(1, log.size))
    return log


def _copy_objects(log: Log, rows: slice) -> None:
    for column in (*log.obs, *log.actions, *log.extras.values()):
        if column.dtype.hasobject:
            column[rows] = np.fromiter(map(copied, column[rows]), object, rows.stop - rows.start)


def _items(layout: Layout, leaves: list[Array], count: int, declared: Space | None) -> list[Any]:
    if declared is None:  # only a space can ask for arrays without dimensions
        return unstack(layout.join(leaves), count)
    return layout.unstack(leaves, count)
