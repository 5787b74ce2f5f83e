"""An agent's rows as dicts of plain values, for what a dataset stores as JSON."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.experience.columns import INFOS, TIME
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array, objects
from everyturn.parts.episodes.spans import OUTPUT, TIMING, Span, is_blank
from everyturn.parts.episodes.values import stack

_NUMBERS = ("status", "tick", "rewards")
_EVENTS = ("born", "acted", "ended", "earlier")  # the entries of a row's timing


def to_rows(own: Span, rows: Iterable[int] | None = None) -> list[dict[str, Any]]:
    """A dict for each row of the span, or each of `rows`: its numbers, its values and its notes."""
    observed, answered = ("obs", INFOS), ("obs", INFOS, "actions", *own.output_names())
    return [
        {name: own.log.rows[name].item(row) for name in _NUMBERS}
        | {
            name: own.items(name, slice(row, row + 1))[0]
            for name in (answered if row <= own.acted else observed)
        }
        | notes_of(own, row)
        for row in (range(own.start, own.head + 1) if rows is None else rows)
    ]


def notes_of(own: Span, row: int) -> dict[str, Any]:
    """The row's timing, and its `payments` as (delay, amount, before) and any time."""
    entry, payments = own.log.rows["payment"][row], list[Any]()
    while entry:
        entry, *payment = own.log.payments.item(entry)
        payments.insert(0, payment if TIME in own.log.extras else payment[:3])
    return own.timing(row) | ({"payments": payments} if payments else {})


def write_rows(log: Log, dicts: Mapping[int, Mapping[str, Any]]) -> None:
    """Write any entries of dicts from `to_rows`, by row. The log has a column for each output."""
    columns: dict[str, dict[int, Any]] = defaultdict(dict)
    for row, entries in dicts.items():
        for name, value in entries.items():
            if name in _EVENTS:
                columns[TIMING].setdefault(row, {})[name] = value
            elif not (name == INFOS and is_blank(value)):
                columns[name][row] = value
    for name, by_row in columns.items():
        rows, values = np.array(list(by_row)), list(by_row.values())
        if name in _NUMBERS:
            log.rows[name][rows] = values
        elif name in (INFOS, TIMING):
            log.write_extra(name, rows, objects(values))
        elif name == "payments":
            _write_payments(log, by_row)
        elif name in ("obs", "actions"):
            layout = log.obs_layout if name == "obs" else log.action_layout
            leaves = log.obs if name == "obs" else log.actions
            for column, stacked in zip(leaves, layout.stack(values), strict=True):
                column[rows] = stacked
        else:
            _write_output(log, name.removeprefix(OUTPUT), rows, values)


def _write_payments(log: Log, by_row: Mapping[int, Sequence[Sequence[float]]]) -> None:
    log.reserve(0, sum(map(len, by_row.values())))
    latest, entry = log.rows["payment"], log.payments["earlier"].item(0)
    for row, payments in by_row.items():
        for payment in payments:
            entry += 1
            log.payments[entry], latest[row] = (latest[row], *payment, 0.0)[:5], entry
    log.payments["earlier"][0] = entry


def _write_output(log: Log, key: str, rows: Array, values: list[Any]) -> None:
    """The column's type is that of the closed steps. It takes objects for values of another."""
    column, stacked = log.extras[key], stack(values)
    kind = column.dtype, column.shape[1:]
    if not (isinstance(stacked, np.ndarray) and (stacked.dtype, stacked.shape[1:]) == kind):
        log.extras[key], stacked = objects(list(column)), objects(values)
    log.extras[key][rows] = stacked
