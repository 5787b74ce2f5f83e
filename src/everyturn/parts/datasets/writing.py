"""Whole episodes as one Arrow table with a row per closed step.

What is no step, such as an agent that only observed, is JSON in the column `episode_notes`, on the
episode's first row. The manual's page on formats lists the columns.
"""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from everyturn.core.spaces.codec import encode_space
from everyturn.core.spaces.layout import Array, Layout, Space
from everyturn.core.storage.codec import decode, encode, to_json
from everyturn.errors import UsageError
from everyturn.parts.datasets import schema
from everyturn.parts.datasets.columns import claim_name, pa
from everyturn.parts.datasets.schema import NESTED, NUMBERS, TEXTS, suffixed
from everyturn.parts.episodes.agent_log import AgentLog
from everyturn.parts.episodes.packing import infos_of, is_blank
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord
from everyturn.parts.episodes.row_dicts import notes_of, to_rows


class TableWriter:
    """Gathers episodes until `flush`. Each table has the columns of all earlier ones."""

    def __init__(self) -> None:
        self._spaces: dict[str, list[Space]] = {}  # pairs, by their signature
        self._outputs: dict[str, list[Array]] = {}  # a blank row of the kind of the earlier values
        self._agent_names: dict[Any, str] = {}
        self._taken_names: set[str] = set()
        self._number = 0
        self._clear()

    def _clear(self) -> None:
        self._flat: dict[str, list[Any]] = defaultdict(list)
        self._nested: dict[str, list[tuple[Array, Any]]] = defaultdict(list)
        self._stepless: list[tuple[int, str]] = []
        self.episodes = self.rows = self.bytes = 0

    def add(self, chunk: ChunkRecord) -> None:
        """Raises before it adds any row."""
        packed = [agent.packed() for agent in chunk.agents]
        agents = list(map(self._notes_of, chunk.agents, packed))
        keys = dict.fromkeys(key for rows in packed for key in rows.keys or ())
        for key in {*keys, *self._outputs}.intersection(schema.fixed_columns(len(self._spaces))):
            raise UsageError(f"The extra model output {key!r} has the name of a dataset's column.")
        text, first = to_json(vars(chunk) | {"agents": agents}), self.rows
        notes = [_step_texts(rows) for rows in packed]
        self._outputs |= {key: [] for key in keys if key not in self._outputs}
        for rank, (agent, rows) in enumerate(zip(chunk.agents, packed, strict=True)):
            if agent.agent not in self._agent_names:
                self._agent_names[agent.agent] = claim_name(agent.agent, self._taken_names)
            same = {"episode": self._number, "agent": rank, "eps_id": str(chunk.id_)}
            same |= {"agent_id": self._agent_names[agent.agent], "episode_notes": None}
            flat = {name: [value] * rows.steps for name, value in same.items()} | notes[rank]
            self._add_steps(rows, agents[rank]["spaces"], flat)
        if self.rows > first:
            self._flat["episode_notes"][first] = text
        else:
            self._stepless.append((self._number, text))
        self._number, self.episodes = self._number + 1, self.episodes + 1

    def _notes_of(self, agent: AgentRecord, packed: AgentLog) -> dict[str, Any]:
        """All about one agent but its steps."""
        source, first, head, spaces = agent.rows, packed.first, packed.head, packed.spaces
        assert spaces is not None
        pairs: Any = zip(packed.given, (spaces.obs.space, spaces.actions.space), strict=True)
        self._spaces.setdefault(spaces.key, [x if own is None else own for own, x in pairs])
        rows = to_rows(source.window(first, first, first))[:-1] if first > 1 else []
        rows += to_rows(source.window(head, head, 0)) if head else []
        for row in rows:
            row["infos"] = decode(encode(row["infos"], other=_as_text))
        if packed.steps:
            del rows[-1]["obs"]  # it is the last `new_obs`
        return {
            "names": agent[1:5],
            "spaces": list(self._spaces).index(spaces.key),
            "given": [space is not None for space in packed.given],
            "t": packed.t_started,
            "steps": packed.steps,
            "outputs": packed.keys,
            "rows": rows,
        }

    def _add_steps(self, rows: AgentLog, group: int, flat: dict[str, list[Any]]) -> None:
        log, steps = rows.log, np.arange(rows.first, rows.head)
        places, self.rows = np.arange(self.rows, self.rows + len(steps)), self.rows + len(steps)
        flat |= {name: log.rows[name][steps].tolist() for name in ("t", "tick", "rewards")}
        flat |= {name: log.read(name, steps).tolist() for name in NUMBERS if name not in flat}
        for name, values in flat.items():
            self._flat[name] += values
        seen = [column[rows.first : rows.head + 1].copy() for column in log.obs]
        nested = [x[:-1] for x in seen], [x[steps] for x in log.actions], [x[1:] for x in seen]
        columns = {suffixed(name, group): x for name, x in zip(NESTED, nested, strict=True)}
        columns |= {key: [column[steps]] for key, column in rows.outputs().items()}
        for name, leaves in columns.items() if len(steps) else ():
            self._nested[name].append((places, leaves))
        self.bytes += sum(leaf.nbytes for leaves in nested for leaf in leaves)
        self.bytes += sum(map(len, filter(None, flat["infos"])))

    def flush(self) -> tuple[Any, dict[str, Any]]:
        """The table, and the metadata that reading it needs."""
        texts = {name: pa.array(self._flat[name], pa.large_string()) for name in TEXTS}
        columns, outputs = {name: texts[name] for name in TEXTS[:2]}, {}
        for group, (obs, actions) in enumerate(self._spaces.values()):
            for name, space in zip(NESTED, (obs, actions, obs), strict=True):
                name = suffixed(name, group)
                columns[name] = schema.spread(space, self._nested[name], self.rows)
        columns |= {name: np.array(self._flat[name], dtype) for name, dtype in NUMBERS.items()}
        for key, earlier in self._outputs.items():
            parts = [*earlier, *(values for _, (values,) in self._nested[key])]
            kind = schema.output_space(parts) if parts else None
            self._outputs[key] = Layout(kind).zeros(1) if parts else []
            columns[key] = schema.spread(kind, self._nested[key], self.rows)
            outputs[key] = encode_space(kind)
        spaces = [list(map(encode_space, pair)) for pair in self._spaces.values()]
        metadata = {"spaces": spaces, "outputs": outputs, "stepless": self._stepless}
        self._clear()
        return pa.table(columns | texts), metadata


def _step_texts(rows: AgentLog) -> dict[str, list[Any]]:
    infos = infos_of(rows.log)[rows.first - 1 : -1]
    notes = (notes_of(rows, row) for row in range(rows.first, rows.head))
    return {
        "infos": [None if is_blank(x) else to_json(x, _as_text) for x in infos],
        "step_notes": [to_json(each, _as_text) if each else None for each in notes],
    }


def _as_text(value: Any) -> str:
    """Infos may hold anything, and that should not stop a recording."""
    warnings.warn(f"A {type(value).__name__} in an info is stored as text.", stacklevel=2)
    return repr(value)
