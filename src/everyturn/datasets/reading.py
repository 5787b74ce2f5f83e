"""One file of a dataset as logs: the inverse of `writing`."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from everyturn.datasets.columns import from_arrow
from everyturn.datasets.schema import NUMBERS, TEXTS, suffixed
from everyturn.episodes.agent_log import AgentLog
from everyturn.episodes.records import AgentRecord, ChunkRecord, for_learning, identify, to_logs
from everyturn.errors import UsageError
from everyturn.experience import rules
from everyturn.experience.columns import INFOS
from everyturn.experience.log import Log
from everyturn.experience.views import box_of
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.codec import decode_space
from everyturn.spaces.layout import Array, Layout, objects
from everyturn.storage import format1
from everyturn.storage.codec import from_json


class TableReader:
    """Reads the steps, and the observation after each agent's last, to a log per pair of spaces.

    `pieces(name)` gives a column as Arrow arrays. The rows and columns may be in any order.
    """

    def __init__(self, pieces: Callable[[str], Iterator[Any]], metadata: Mapping[str, Any]) -> None:
        self._pieces, self._old = pieces, metadata["format_version"] == 1
        self._decode: Any = (
            (lambda x: format1.decode_value(json.loads(x))) if self._old else from_json
        )
        self._spaces = [tuple(map(decode_space, pair)) for pair in metadata["spaces"]]
        self._outputs = {key: Layout(decode_space(x)) for key, x in metadata["outputs"].items()}
        flat = {
            name: objects([x for part in pieces(name) for x in part.to_pylist()]) for name in TEXTS
        }
        for name, dtype in NUMBERS.items():
            layout = Layout(box_of((), np.dtype(dtype)))
            parts = (from_arrow(layout, part, name, from_json)[0] for part in pieces(name))
            flat[name] = np.concatenate([np.zeros(0, dtype), *parts])
        self._flat, self._chunks = flat, list(self._notes(flat, metadata["stepless"]))
        groups: dict[int, list[Any]] = {}
        for agent in (x for chunk in self._chunks for x in chunk["agents"] if x["steps"]):
            groups.setdefault(agent["spaces"], []).append(agent)
        self._logs = {group: self._log_of(group, agents) for group, agents in groups.items()}

    def _notes(self, flat: Mapping[str, Array], stepless: Any) -> Iterator[dict[str, Any]]:
        """Each episode's notes, checked. Each agent's get the rows of its steps in the `table`."""
        order = np.lexsort([flat["t"], flat["agent"], flat["episode"]])
        numbers, starts = np.unique(flat["episode"][order], return_index=True)
        found = dict(zip(numbers.tolist(), np.split(order, starts)[1:], strict=True))
        texts = dict(stepless) | {n: flat["episode_notes"][rows[0]] for n, rows in found.items()}
        for number, text in sorted(texts.items()):
            rows = found.get(number, order[:0])
            if not text:
                name = flat["eps_id"][rows[0]]
                raise UsageError(
                    f"the first step of episode {name!r}, or its episode_notes, is missing"
                )
            notes = format1.episode_notes(self._decode(text)) if self._old else from_json(text)
            agents = list(enumerate(notes["agents"]))
            steps = [(rank, x["t"] + i) for rank, x in agents for i in range(x["steps"])]
            if steps != list(
                zip(flat["agent"][rows].tolist(), flat["t"][rows].tolist(), strict=True)
            ):
                raise UsageError(
                    f"episode {notes['id_']!r} has {len(rows)} rows for its {len(steps)} steps: "
                    "rows are missing or doubled"
                )
            for _, agent in agents:
                agent["table"], rows = rows[: agent["steps"]], rows[agent["steps"] :]
            yield notes

    def _log_of(self, group: int, agents: list[Any]) -> AgentLog:
        """The rows of `agents`, one after another. Each one's notes get its `first` row."""
        flat, spaces = self._flat, AgentSpaces.shared(*self._spaces[group])
        table = np.concatenate([agent["table"] for agent in agents])
        counts = np.array([agent["steps"] for agent in agents])
        steps = np.arange(len(table)) + np.repeat(np.arange(len(agents)), counts) + 1
        lasts = counts.cumsum() - 1
        log = Log(spaces.obs, spaces.actions, len(steps) + len(agents) + 1)
        log.size, whole, heads = log.capacity, AgentLog(0, log), steps[lasts] + 1
        whole.spaces = spaces
        log.t[steps + 1], log.tick[steps + 1] = (
            flat["t"][table] + 1,
            (flat["tick"] + flat["durations"])[table],
        )
        for name in ("t", "tick", "rewards"):
            log.rows[name][steps] = flat[name][table]
        log.status[steps], log.next[steps], log.prev[steps + 1] = rules.CLOSED, steps + 1, steps
        self._fill(suffixed("obs", group), spaces.obs, log.obs, table, steps)
        self._fill(suffixed("actions", group), spaces.actions, log.actions, table, steps)
        self._fill(suffixed("new_obs", group), spaces.obs, log.obs, table[lasts], heads)
        for key in dict.fromkeys(key for agent in agents for key in agent["outputs"]):
            having = np.repeat([key in agent["outputs"] for agent in agents], counts)
            (log.extras[key],) = column = self._outputs[key].zeros(log.size)
            self._fill(key, self._outputs[key], column, table[having], steps[having])
        if len(noted := flat[INFOS][table].nonzero()[0]):
            infos = objects(list(map(self._decode, flat[INFOS][table[noted]])))
            log.write_extra(INFOS, steps[noted], infos)
        for i in flat["step_notes"][table].nonzero()[0].tolist():
            notes, row = self._decode(flat["step_notes"][table[i]]), steps.item(i)
            if self._old:
                notes = format1.row(
                    {"tick": log.tick.item(row), "rewards": log.rewards.item(row), **notes}
                )
            whole.write_row(row, notes)
        for agent, head, last in zip(agents, heads.tolist(), table[lasts].tolist(), strict=True):
            agent["first"], entries = head - agent["steps"], agent["rows"][-1]
            if end := rules.ending(
                flat["terminateds"][last], flat["truncateds"][last], False, False
            ):
                entries["status"] = end
            if entries["status"] != rules.OPEN:
                whole.write_row(head, entries)
        return whole

    def _fill(
        self, name: str, layout: Layout, columns: list[Array], table: Array, rows: Array
    ) -> None:
        """Copy the rows `table` of a column to `rows` of `columns`, a piece at a time."""
        places = np.zeros(len(self._flat["t"]), np.int64)
        places[table] = rows
        for piece in self._pieces(name):
            targets, places = places[: len(piece)], places[len(piece) :]
            piece = piece if targets.all() else piece.filter(targets > 0)
            for column, values in zip(
                columns, from_arrow(layout, piece, name, self._decode), strict=True
            ):
                column[targets[targets > 0]] = values

    def records(self) -> Iterator[ChunkRecord]:
        places = np.zeros(max((x.head for x in self._logs.values()), default=0) + 1, np.int64)
        for notes in self._chunks:
            yield ChunkRecord(
                **notes | {"agents": [self._agent(x, places) for x in notes["agents"]]}
            )

    def _agent(self, notes: Mapping[str, Any], places: Array) -> AgentRecord:
        pairs = zip(self._spaces[notes["spaces"]], notes["given"], strict=True)
        given: Any = tuple(space if known else None for space, known in pairs)
        rows, keys, t = notes["rows"], notes["outputs"], notes["t"]
        if notes["steps"]:
            whole = self._logs[notes["spaces"]]
            whole.keys, whole.given = keys, given
            own = whole.take(notes["first"] + np.arange(notes["steps"] + 1), 1, t, places)
            if len(rows) == 1 and rows[0]["status"] != rules.OPEN:
                return AgentRecord(own, *notes["names"], *given)
            *steps, head = own.to_rows()
            rows = [*rows[:-1], *steps, head | rows[-1]]
        own = AgentLog.from_rows(rows, max(len(notes["rows"]), 1), t, keys)
        return AgentRecord(own, *notes["names"], *given)

    def logs(self) -> list[Log]:
        """What `to_logs` makes of the records. Without lookback, that is what was read."""
        if any(len(x["rows"]) > 1 for chunk in self._chunks for x in chunk["agents"]):
            return to_logs(self.records())
        for order, chunk in enumerate(self._chunks):
            for rank, x in enumerate(chunk["agents"]):
                if x["steps"]:
                    whole, rows = (
                        self._logs[x["spaces"]],
                        slice(x["first"], x["first"] + x["steps"] + 1),
                    )
                    identify(whole.log, rows, order, rank, AgentRecord(whole, *x["names"]))
        return [for_learning(x.log, x.spaces) for x in self._logs.values() if x.spaces]
