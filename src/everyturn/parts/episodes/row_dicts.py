"""An agent's rows as dicts of plain values, for what a dataset stores as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from everyturn.core.experience.columns import INFOS
from everyturn.core.spaces.layout import objects
from everyturn.parts.episodes.agent_log import OBSERVED, AgentLog
from everyturn.parts.episodes.packing import is_blank

_NUMBERS = ("status", "tick", "rewards")


def to_rows(own: AgentLog) -> list[dict[str, Any]]:
    """A dict for each row from 1: its numbers, its values and its notes."""
    columns = {name: own.values(name) for name in (*OBSERVED, "actions", *own.output_names())}
    return [
        {name: own.log.rows[name].item(row) for name in _NUMBERS}
        | {name: columns[name][row] for name in (columns if row <= own.acted else OBSERVED)}
        | notes_of(own, row)
        for row in range(1, own.head + 1)
    ]


def notes_of(own: AgentLog, row: int) -> dict[str, Any]:
    """The row's timing, and its `payments` as (delay, amount, before) if it has any."""
    entry, payments = own.log.rows["payment"][row], list[Any]()
    while entry:
        entry, *payment = own.log.payments.item(entry)
        payments.insert(0, payment)
    return own.timing(row) | ({"payments": payments} if payments else {})


def write_row(own: AgentLog, row: int, entries: Mapping[str, Any]) -> None:
    """Write any entries of a dict from `to_rows`. Only an observation or an action unpacks."""
    log = own.log
    for name, value in entries.items():
        if name in _NUMBERS:
            log.rows[name][row] = value
        elif name in ("born", "acted", "ended", "earlier"):
            own.note(row, **{name: value})
        elif name == "payments":
            log.reserve(0, len(value))
            for payment in value:
                log.payments["earlier"][0] = entry = log.payments.item(0)[0] + 1
                log.payments[entry] = log.rows["payment"][row], *payment
                log.rows["payment"][row] = entry
        elif name != INFOS or not own.spaces:
            own.values(name)[row] = value
        elif not is_blank(value):
            log.write_extra(INFOS, slice(row, row + 1), objects([value]))


def from_rows(rows: Sequence[Mapping[str, Any]], first: int, t: int, keys: Any) -> AgentLog:
    own = AgentLog(keys=keys)
    for row, entries in zip(own.log.append(len(rows)).tolist(), rows, strict=True):
        write_row(own, row, entries)
    return own.begin_at(first, t)
