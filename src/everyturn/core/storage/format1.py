"""Reading what format 1 of checkpoints and datasets stored in other ways than today's."""

import json
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from everyturn.core.spaces.layout import Array, Layout, leaf_name, objects

_BUILDERS: dict[str, Any] = {"dict": dict, "graph": GraphInstance._make, "tuple": tuple}
_ENDED = 4  # the least status of an agent's final row
_NUMBERS = ("status", "prev", "next", "t", "tick", "order", "rank", "rewards")


def decode_value(data: Any) -> Any:
    """A value of a dataset, or of a replay buffer's column of objects. A list begins with a tag."""
    if isinstance(data, dict):
        return {key: decode_value(item) for key, item in data.items()}
    if not isinstance(data, list):
        return data
    kind, *parts = data
    if kind in ("array", "scalar"):
        array = np.array(parts[0], parts[1]).reshape(parts[2])
        return array if kind == "array" else array[()]
    return _BUILDERS.get(kind, list)(map(decode_value, parts))


def from_json(text: str | bytes) -> Any:
    return decode_value(json.loads(text))


def log_state(ring: Mapping[str, Any], obs: Layout, actions: Layout) -> dict[str, Any]:
    """The state of a replay buffer's log, from columns that were stored by position.

    They are eight numbers and three objects for each row, the leaves, and the extra columns.
    """
    stored = [ring["columns"][str(i)] for i in range(len(ring["columns"]))]
    numbers, texts, *values = (_objects(x) if isinstance(x, dict) else x for x in stored)
    names = [leaf_name("obs", leaf.path) for leaf in obs.leaves]
    names += [leaf_name("actions", leaf.path) for leaf in actions.leaves]
    columns = dict(zip([*names, *(f"extras/{x}" for x in ring["extras"])], values, strict=True))
    rows = dict(zip(_NUMBERS, np.asarray(numbers).T, strict=True))
    rows["rewards"] = rows["rewards"].view(np.float64)
    codes: dict[Any, int] = {None: 0}
    for name, ids in (("episode", texts[:, 0]), ("agent", texts[:, 1])):
        rows[name] = np.array([codes.setdefault(each, len(codes)) for each in ids])
    rows["payment"], payments = _payments(texts[:, 2], rows["rewards"])
    state = columns.pop("extras/global_state", None)  # each row had a copy
    rows["joint"] = np.arange(len(texts)) * (state is not None)
    for name in ("status", "rank", "episode", "agent", "payment", "joint"):
        rows[name] = rows[name].astype(np.int32)
    return {
        "columns": columns | {f"rows/{name}": column for name, column in rows.items()},
        "payments": payments,
        "ids": list(codes),
        "ticks": None if state is None else (state[1:], np.zeros((len(texts) - 1, 0), bool)),
    }


def _objects(packed: Mapping[str, Any]) -> Array:
    table = objects([decode_value(value) for value in json.loads(packed["table"].tobytes())])
    return table[np.asarray(packed["codes"])]


def _payments(delayed: Array, rewards: Array) -> tuple[Array, dict[str, Array]]:
    """`delayed` has each row's list of (delay, amount), or None."""
    latest, entries = np.zeros(len(delayed), np.int64), [(0, 0, 0.0, 0.0)]
    for row in delayed.nonzero()[0]:
        before = rewards[row] - sum(amount for _, amount in delayed[row])
        for delay, amount in delayed[row]:
            entries.append((latest[row], delay, amount, before))
            latest[row], before = len(entries) - 1, before + amount
    entries[0] = len(entries) - 1, 0, 0.0, 0.0
    columns = map(np.array, zip(*entries, strict=True))
    return latest, dict(zip(("earlier", "delay", "amount", "before"), columns, strict=True))


def episode_notes(text: str) -> dict[str, Any]:
    """A dataset's `episode_notes` in today's form."""
    notes, agents = from_json(text), []
    for agent in notes["agents"].values():
        t, _, steps, ended, keys = agent["chain"]
        others = rows(agent["rows"].values(), ended)
        agents.append(agent | {"t": t, "steps": steps, "outputs": keys, "rows": others})
    same = {name: notes.get(name) for name in ("end", "clock", "custom_data")}
    return same | {"id_": notes["id"], "agents": agents, "uncredited": notes.get("strays", [])}


def rows(stored: Iterable[Mapping[str, Any]], ended: int) -> list[dict[str, Any]]:
    """Rows of one agent, which end with its latest. `ended` is the tick of its end, if any."""
    converted = list(map(row, stored))
    if converted and converted[-1]["status"] >= _ENDED and ended != converted[-1]["tick"]:
        converted[-1]["ended"] = ended
    return converted


def row(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Any entries of an episode's row, with its tick and reward, in today's form."""
    tick, acted = stored["tick"], stored.get("outputs", {}) is not None
    names = ["status", "tick", "rewards", "obs", "infos"] + ["actions"] * acted
    usual = {"born": tick, "earlier": ()} | ({"acted": tick + 1} if acted else {})
    found = {name: stored[name] for name in names if name in stored}
    found |= {name: stored[name] for name, x in usual.items() if stored.get(name, x) != x}
    if acted and "outputs" in stored:
        found |= {f"output {key}": value for key, value in stored["outputs"].items()}
    if delayed := stored.get("delayed"):
        before = stored["rewards"] - sum(amount for _, amount in delayed)
        if "paid" in stored:  # free of rounding
            before = sum((amount for when, amount in stored["paid"] if when == tick + 1), 0.0)
        totals = accumulate((amount for _, amount in delayed), initial=before)
        found["payments"] = [(*each, total) for each, total in zip(delayed, totals, strict=False)]
    return found
