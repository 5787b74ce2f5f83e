"""The spans of whole episodes as one Arrow table with a row per closed step.

What is no step, such as an agent that only observed, is JSON in the column `episode_notes`, on the
episode's first row. The manual's page on formats lists the columns.
"""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS, TIME
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import decode_space, encode_space
from everyturn.core.spaces.layout import Array, Layout
from everyturn.core.storage.codec import decode, encode, to_json
from everyturn.errors import UsageError
from everyturn.parts.datasets import schema
from everyturn.parts.datasets.columns import claim_name, pa
from everyturn.parts.datasets.labels import merged
from everyturn.parts.datasets.schema import IDS, JSON, NESTED, TIMES, AgentNotes, suffixed
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord
from everyturn.parts.episodes.row_dicts import notes_of, to_rows
from everyturn.parts.episodes.spans import TIMING, Span, is_blank

_MOST_NAMES = 10_000


class _Agent(NamedTuple):
    """The columns that are the same in all of an agent's steps."""

    eps_id: str
    agent_id: str
    episode: int
    agent: int


class TableWriter:
    """Gathers episodes until `flush`. Each table has the columns of all earlier ones.

    To go on with a dataset, it gets the `number` of its episodes, its `pairs` of spaces, the
    encoded spaces of its `outputs`, and whether it is `timed`.
    """

    def __init__(
        self, number: int, pairs: list[list[Any]], outputs: dict[str, Any], timed: bool = False
    ) -> None:
        self._spaces = {AgentSpaces.shared(*pair).key: pair for pair in pairs}
        self._earlier = [AgentSpaces.shared(*pair) for pair in pairs]
        # For each output, a blank row of the kind of the earlier values.
        self._outputs = {key: Layout(decode_space(x)).zeros(1) for key, x in outputs.items()}
        self._agent_names: dict[Any, str] = {}
        self._taken_names: set[str] = set()
        self._number, self._timed = number, timed
        self._clear()

    def _clear(self) -> None:
        self._agents: list[_Agent] = []
        self._log_rows: list[Array] = []  # of each of those: its steps, and the row after them
        self._nested: dict[str, list[tuple[Array, Any]]] = defaultdict(list)
        self._cells: dict[str, dict[int, str]] = {name: {} for name in JSON}  # by row
        self._stepless: list[tuple[int, str]] = []
        self.episodes = self.rows = self.bytes = 0

    def add(self, chunk: ChunkRecord) -> None:
        """Raises before it adds any row."""
        spans = [agent.packed() for agent in chunk.agents]
        if self._earlier and not chunk.clock:  # only a multi-agent episode can bring new spaces
            require_among(spans[0].spaces, self._earlier)
        agents = list(map(self._notes_of, chunk.agents, spans))
        keys = dict.fromkeys(key for span in spans for key in span.keys or ())
        for key in {*keys, *self._outputs}.intersection(schema.fixed_columns(len(self._spaces))):
            raise UsageError(f"The extra model output {key!r} has the name of a dataset's column.")
        text, first, cells = _episode_notes(chunk, agents), self.rows, list(map(_cells_of, spans))
        self._outputs |= {key: [] for key in keys if key not in self._outputs}
        for rank, (agent, span) in enumerate(zip(chunk.agents, spans, strict=True)):
            if agent.agent not in self._agent_names:
                self._agent_names[agent.agent] = claim_name(agent.agent, self._taken_names)
            if span.steps:
                name = self._agent_names[agent.agent]
                self._agents.append(_Agent(str(chunk.id_), name, self._number, rank))
                self._add_steps(span, agents[rank].spaces, cells[rank])
        if self.rows > first:
            self._cells["episode_notes"][first] = text
        else:
            self._stepless.append((self._number, text))
        self._number, self.episodes = self._number + 1, self.episodes + 1

    def _notes_of(self, agent: AgentRecord, span: Span) -> AgentNotes:
        assert span.spaces is not None
        obs, actions = span.declared
        if span.spaces.key not in self._spaces:
            self._spaces[span.spaces.key] = [
                span.spaces.obs.space if obs is None else obs,
                span.spaces.actions.space if actions is None else actions,
            ]
        rows = to_rows(agent.rows, [*range(span.start, span.first), span.head] if span.head else [])
        for row in rows:
            row[INFOS] = decode(encode(row[INFOS], other=_as_text))
        if span.steps:
            del rows[-1]["obs"]  # it is the last `new_obs`
        return AgentNotes(
            names=(agent.id_, agent.agent_id, agent.module_id, agent.multi_agent_episode_id),
            spaces=list(self._spaces).index(span.spaces.key),
            given=[obs is not None, actions is not None],
            t=span.t_started,
            steps=span.steps,
            outputs=span.keys,
            rows=rows,
        )

    def _add_steps(self, span: Span, group: int, cells: dict[str, dict[int, str]]) -> None:
        log, steps, rows = span.log, slice(span.first, span.head), slice(span.first, span.head + 1)
        self._log_rows.append(log.rows[rows].copy())
        seen, actions = [x[rows].copy() for x in log.obs], [x[steps].copy() for x in log.actions]
        nested = [x[:-1] for x in seen], actions, [x[1:] for x in seen]
        columns = {suffixed(name, group): x for name, x in zip(NESTED, nested, strict=True)}
        columns |= {key: [column[steps].copy()] for key, column in span.outputs().items()}
        if TIME in log.extras:
            self._timed, times = True, log.extras[TIME][rows].copy()
            columns |= zip(TIMES, ([times[:-1]], [times[1:]]), strict=True)
        places = np.arange(self.rows, self.rows + span.steps)
        for name, leaves in columns.items():
            self._nested[name].append((places, leaves))
        for name, texts in cells.items():
            self._cells[name] |= {self.rows + step: text for step, text in texts.items()}
        self.rows += span.steps
        self.bytes += sum(leaf.nbytes for leaves in nested for leaf in leaves)
        self.bytes += sum(map(len, cells[INFOS].values()))

    def flush(self) -> tuple[Any, dict[str, Any]]:
        """The table, and the metadata that reading it needs."""
        counts = np.array([len(rows) - 1 for rows in self._log_rows], np.int64)
        owners = np.repeat(np.arange(len(counts)), counts)
        columns, outputs = {}, {}
        for name in IDS:
            texts = [getattr(agent, name) for agent in self._agents]
            columns[name] = pa.array(texts, pa.large_string()).take(owners)
        for group, (obs, actions) in enumerate(self._spaces.values()):
            for name, space in zip(NESTED, (obs, actions, obs), strict=True):
                name = suffixed(name, group)
                columns[name] = schema.spread(space, self._nested[name], self.rows)
        columns |= self._numbers(owners)
        for name in TIMES if self._timed else ():
            column = np.full(self.rows, np.nan)
            for places, (times,) in self._nested[name]:
                column[places] = times
            columns[name] = pa.array(column, from_pandas=True)  # NaN becomes an empty cell
        for key, earlier in self._outputs.items():
            parts = [*earlier, *(values for _, (values,) in self._nested[key])]
            kind = schema.output_space(parts) if parts else None
            self._outputs[key] = Layout(kind).zeros(1) if parts else []
            columns[key] = schema.spread(kind, self._nested[key], self.rows)
            outputs[key] = encode_space(kind)
        for name, by_row in self._cells.items():
            cells = np.empty(self.rows, object)
            cells[list(by_row)] = np.array(list(by_row.values()), object)
            columns[name] = pa.array(cells, pa.large_string())
        spaces = [list(map(encode_space, pair)) for pair in self._spaces.values()]
        metadata = {"spaces": spaces, "outputs": outputs, "stepless": self._stepless}
        if len(self._agent_names) > _MOST_NAMES:  # a server may meet new ids without end
            self._agent_names, self._taken_names = {}, set()
        self._clear()
        return pa.table(columns), {**metadata, "clock": True} if self._timed else metadata

    def _numbers(self, owners: Array) -> dict[str, Array]:
        """The columns `schema.NUMBERS`. `owners` [rows] says whose step each row is."""
        rows = np.concatenate([np.zeros(0, rules.ROW), *self._log_rows], dtype=rules.ROW)
        steps = np.arange(self.rows) + owners  # each earlier agent has one row more than steps
        return {
            "episode": np.array([each.episode for each in self._agents], np.int64)[owners],
            "agent": np.array([each.agent for each in self._agents], np.int64)[owners],
            "t": rows["t"][steps],
            "tick": rows["tick"][steps],
            "durations": rows["tick"][steps + 1] - rows["tick"][steps],
            "rewards": rows["rewards"][steps],
            "terminateds": rows["status"][steps + 1] == rules.TERMINATED,
            "truncateds": rows["status"][steps + 1] == rules.TRUNCATED,
        }


def require_among(spaces: Any, earlier: list[AgentSpaces]) -> None:
    if not any(spaces.fits(each) or merged(each, spaces) for each in earlier):
        raise UsageError(
            f"The dataset has {earlier[0]}, so episodes with {spaces} cannot be added to it."
        )


def _episode_notes(chunk: ChunkRecord, agents: list[AgentNotes]) -> str:
    notes = {
        "id_": chunk.id_,
        "agents": [agent._asdict() for agent in agents],
        "end": chunk.end,
        "clock": chunk.clock,
        "uncredited": chunk.uncredited,
        "custom_data": chunk.custom_data,
    }
    return to_json(notes)


def _cells_of(span: Span) -> dict[str, dict[int, str]]:
    """The JSON of those steps that have an info or notes, by their index in the chunk."""
    log, steps = span.log, slice(span.first, span.head)
    infos = enumerate(log.extras[INFOS][steps] if INFOS in log.extras else ())
    noted = log.rows["payment"][steps] != 0
    if TIMING in log.extras:
        noted |= log.extras[TIMING][steps].astype(bool)
    notes = {i: notes_of(span, span.first + i) for i in noted.nonzero()[0].tolist()}
    return {
        INFOS: {i: to_json(info, _as_text) for i, info in infos if not is_blank(info)},
        "step_notes": {i: to_json(each, _as_text) for i, each in notes.items()},
    }


def _as_text(value: Any) -> str:
    """Infos may hold anything, and that should not stop a recording."""
    warnings.warn(f"A {type(value).__name__} in an info is stored as text.", stacklevel=2)
    return repr(value)
