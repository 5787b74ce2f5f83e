"""Turns a dataset's file of format 1 into today's. Its columns are the same, but not its JSON."""

import json
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from everyturn.core.experience.columns import INFOS
from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Layout
from everyturn.core.storage.codec import encode, to_json
from everyturn.core.storage.upgrade import untagged
from everyturn.parts.datasets.columns import from_arrow, pa
from everyturn.parts.datasets.schema import NESTED, StoredFile, spread, suffixed

_ENDED = 4  # the least status of an agent's final row


def upgraded(old: StoredFile) -> StoredFile:
    """A column is converted when it is read."""
    spaces = dict(old.metadata["outputs"])
    for group, (obs, actions) in enumerate(old.metadata["spaces"]):
        spaces |= zip((suffixed(x, group) for x in NESTED), (obs, actions, obs), strict=True)

    def cells(name: str) -> list[Any]:
        return [cell for piece in old.pieces(name) for cell in piece.to_pylist()]

    def pieces(name: str) -> Iterator[Any]:
        if name in spaces:
            layout = Layout(decode_space(spaces[name]))
            return (_values(layout, piece, name) for piece in old.pieces(name))
        if name == INFOS:
            texts = [text and to_json(_parsed(text)) for text in cells(name)]
        elif name == "episode_notes":
            texts = [text and _episode_notes(text) for text in cells(name)]
        elif name == "step_notes":
            texts = [
                text and to_json(_row({"tick": tick, "rewards": reward} | _parsed(text)))
                for text, tick, reward in zip(*map(cells, (name, "tick", "rewards")), strict=True)
            ]
        else:
            return old.pieces(name)
        return iter([pa.array(texts, pa.large_string())])

    renewed = {
        "env_args": encode(untagged(old.metadata["env_args"])),
        "stepless": [(number, _episode_notes(text)) for number, text in old.metadata["stepless"]],
    }
    return old._replace(metadata=old.metadata | renewed, pieces=pieces)


def _parsed(text: str) -> Any:
    return untagged(json.loads(text))


def _values(layout: Layout, piece: Any, name: str) -> Any:
    if all(leaf.numeric for leaf in layout.leaves):
        return piece
    rows = np.flatnonzero(piece.is_valid())
    leaves = from_arrow(layout, piece.drop_null(), name, _parsed)
    return spread(layout.space, [(rows, leaves)], len(piece))


def _episode_notes(text: str) -> str:
    notes, agents = _parsed(text), []
    for agent in notes["agents"].values():
        t, _, steps, ended, keys = agent["chain"]
        rows = list(map(_row, agent["rows"].values()))
        if rows and rows[-1]["status"] >= _ENDED and ended != rows[-1]["tick"]:
            rows[-1]["ended"] = ended
        agents.append(agent | {"t": t, "steps": steps, "outputs": keys, "rows": rows})
    same = {name: notes.get(name) for name in ("end", "clock", "custom_data")}
    renamed = {"id_": notes["id"], "uncredited": notes.get("strays", [])}
    return to_json(same | renamed | {"agents": agents})


def _row(stored: Mapping[str, Any]) -> dict[str, Any]:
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
