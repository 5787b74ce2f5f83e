"""One file of a dataset as logs: the inverse of `writing`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.experience.views import box_of
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Array, Layout, objects
from everyturn.core.storage import format1
from everyturn.core.storage.codec import from_json
from everyturn.errors import UsageError
from everyturn.parts.datasets.columns import from_arrow
from everyturn.parts.datasets.schema import NUMBERS, TEXTS, suffixed
from everyturn.parts.episodes.agent_log import AgentLog
from everyturn.parts.episodes.packing import TIMING
from everyturn.parts.episodes.records import (
    AgentRecord,
    ChunkRecord,
    for_learning,
    identify,
    to_logs,
)
from everyturn.parts.episodes.row_dicts import from_rows, to_rows, write_row


class TableReader:
    """Reads the steps, and the observation after each agent's last, to a log per pair of spaces.

    `pieces(name)` gives a column as Arrow arrays. The rows and columns may be in any order.
    """

    def __init__(self, pieces: Callable[[str], Iterator[Any]], metadata: Mapping[str, Any]) -> None:
        self._pieces, self._old = pieces, metadata["format_version"] == 1
        self._decode = format1.from_json if self._old else from_json
        self._spaces = [tuple(map(decode_space, pair)) for pair in metadata["spaces"]]
        self._outputs = {key: Layout(decode_space(x)) for key, x in metadata["outputs"].items()}
        self._flat = {}
        for name in TEXTS:
            self._flat[name] = objects([x for part in pieces(name) for x in part.to_pylist()])
        for name, dtype in NUMBERS.items():
            layout = Layout(box_of((), np.dtype(dtype)))
            parts = (from_arrow(layout, part, name, from_json)[0] for part in pieces(name))
            self._flat[name] = np.concatenate([np.zeros(0, dtype), *parts])
        self._chunks = list(self._episode_notes(metadata["stepless"]))
        groups: dict[int, list[Any]] = {}
        for agent in (x for chunk in self._chunks for x in chunk["agents"] if x["steps"]):
            groups.setdefault(agent["spaces"], []).append(agent)
        self._logs = {group: self._log_of(group, agents) for group, agents in groups.items()}

    def _episode_notes(self, stepless: Any) -> Iterator[dict[str, Any]]:
        """Each episode's notes, checked. Each agent's get the rows of its steps in the `table`."""
        flat = self._flat
        order = np.lexsort([flat["t"], flat["agent"], flat["episode"]])
        numbers, starts = np.unique(flat["episode"][order], return_index=True)
        found = dict(zip(numbers.tolist(), np.split(order, starts)[1:], strict=True))
        texts = dict(stepless) | {n: flat["episode_notes"][rows[0]] for n, rows in found.items()}
        for number, text in sorted(texts.items()):
            rows = found.get(number, order[:0])
            if not text:
                lost = f"the first step of episode {flat['eps_id'][rows[0]]!r}"
                raise UsageError(f"{lost}, or its episode_notes, is missing")
            notes = format1.episode_notes(text) if self._old else from_json(text)
            agents = list(enumerate(notes["agents"]))
            steps = [[rank, x["t"] + i] for rank, x in agents for i in range(x["steps"])]
            if steps != np.stack([flat["agent"][rows], flat["t"][rows]], 1).tolist():
                raise UsageError(
                    f"episode {notes['id_']!r} has {len(rows)} rows for its {len(steps)} steps: "
                    "rows are missing or doubled"
                )
            for _, agent in agents:
                agent["table"], rows = rows[: agent["steps"]], rows[agent["steps"] :]
            yield notes

    def _log_of(self, group: int, agents: list[Any]) -> AgentLog:
        """The rows of `agents`, one after another. Each one's notes get its rows in the `log`."""
        table = np.concatenate([agent["table"] for agent in agents])
        flat = {name: column[table] for name, column in self._flat.items()}
        counts = np.array([agent["steps"] for agent in agents])
        steps = np.arange(len(table)) + np.repeat(np.arange(len(agents)), counts) + 1
        lasts, spaces = counts.cumsum() - 1, AgentSpaces.shared(*self._spaces[group])
        log = Log(spaces.obs, spaces.actions, len(steps) + len(agents) + 1)
        log.size, whole, heads = log.capacity, AgentLog(log, None, spaces), steps[lasts] + 1
        log.tick[steps + 1] = flat["tick"] + flat["durations"]
        log.t[steps], log.tick[steps], log.rewards[steps] = flat["t"], flat["tick"], flat["rewards"]
        rules.close_stored(log.rows, steps)
        self._fill(suffixed("obs", group), spaces.obs, log.obs, table, steps)
        self._fill(suffixed("actions", group), spaces.actions, log.actions, table, steps)
        self._fill(suffixed("new_obs", group), spaces.obs, log.obs, table[lasts], heads)
        for key in dict.fromkeys(key for agent in agents for key in agent["outputs"]):
            having = np.repeat([key in agent["outputs"] for agent in agents], counts)
            (log.extras[key],) = column = self._outputs[key].zeros(log.size)
            self._fill(key, self._outputs[key], column, table[having], steps[having])
        if len(rows := flat[INFOS].nonzero()[0]):
            log.write_extra(INFOS, steps[rows], objects([*map(self._decode, flat[INFOS][rows])]))
        for i in flat["step_notes"].nonzero()[0].tolist():
            notes = self._decode(flat["step_notes"][i])
            numbers = {name: flat[name].item(i) for name in ("tick", "rewards")}
            write_row(whole, steps[i], format1.row(numbers | notes) if self._old else notes)
        for agent, head, last in zip(agents, heads.tolist(), lasts.tolist(), strict=True):
            agent["log"], entries = slice(head - agent["steps"], head + 1), agent["rows"][-1]
            end = rules.ending(flat["terminateds"][last], flat["truncateds"][last], False, False)
            entries["status"] = end or entries["status"]
            if self._is_whole(agent):
                write_row(whole, head, entries)
        return whole

    def _fill(self, name: str, layout: Layout, columns: Any, table: Array, rows: Array) -> None:
        """Copy the rows `table` of a column to `rows` of `columns`, a piece at a time."""
        places = np.zeros(len(self._flat["t"]), np.int64)
        places[table] = rows
        for piece in self._pieces(name):
            targets, places = places[: len(piece)], places[len(piece) :]
            wanted = piece if targets.all() else piece.filter(targets > 0)
            leaves = from_arrow(layout, wanted, name, self._decode)
            for column, values in zip(columns, leaves, strict=True):
                column[targets[targets > 0]] = values

    def _is_whole(self, agent: Mapping[str, Any]) -> bool:
        """Whether the log has all of an agent: no lookback, open step or output is left in JSON."""
        numeric = all(self._outputs[key].space is not None for key in agent["outputs"])
        return numeric and len(agent["rows"]) == 1 and agent["rows"][0]["status"] != rules.OPEN

    def records(self) -> Iterator[ChunkRecord]:
        places = np.zeros(max((x.head for x in self._logs.values()), default=0) + 1, np.int64)
        for notes in self._chunks:
            agents = [self._agent(each, places) for each in notes["agents"]]
            yield replace(ChunkRecord(**notes), agents=agents)

    def _agent(self, notes: Mapping[str, Any], places: Array) -> AgentRecord:
        pairs = zip(self._spaces[notes["spaces"]], notes["given"], strict=True)
        given = tuple(space if known else None for space, known in pairs)
        rows, keys, t = notes["rows"], notes["outputs"], notes["t"]
        if notes["steps"]:
            own = self._logs[notes["spaces"]].take(np.r_[notes["log"]], places).begin_at(1, t)
            own.keys, own.given, names = keys, given, (INFOS, TIMING, *keys)
            own.log.extras = {name: x for name, x in own.log.extras.items() if name in names}
            if self._is_whole(notes):
                return AgentRecord(own, *notes["names"], *given)
            *steps, head = to_rows(own)
            rows = [*rows[:-1], *steps, head | rows[-1]]
        own = from_rows(rows, max(len(notes["rows"]), 1), t, keys)
        return AgentRecord(own, *notes["names"], *given)

    def logs(self, keep_infos: bool = False) -> list[Log]:
        """What `to_logs` makes of the records. Usually, that is what was read."""
        chunks = enumerate(chunk["agents"] for chunk in self._chunks)
        acting = [(i, j, x) for i, agents in chunks for j, x in enumerate(agents) if x["steps"]]
        if not all(self._is_whole(agent) for *_, agent in acting):
            return to_logs(self.records(), keep_infos=keep_infos)
        for order, rank, agent in acting:
            whole = self._logs[agent["spaces"]]
            identify(whole.log, agent["log"], order, rank, AgentRecord(whole, *agent["names"]))
        return [for_learning(x.log, x.spaces, keep_infos) for x in self._logs.values() if x.spaces]
