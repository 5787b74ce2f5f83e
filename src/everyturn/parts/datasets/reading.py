"""One file of a dataset as logs: the inverse of `writing`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience import rules
from everyturn.core.experience.columns import INFOS, TIME
from everyturn.core.experience.log import Log
from everyturn.core.experience.views import box_of
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import decode_space
from everyturn.core.spaces.layout import Array, Layout, objects
from everyturn.core.storage.codec import from_json
from everyturn.errors import UsageError
from everyturn.parts.datasets.columns import from_arrow
from everyturn.parts.datasets.labels import recoded
from everyturn.parts.datasets.schema import NUMBERS, TIMES, AgentNotes, StoredFile, suffixed
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord, Member, for_learning
from everyturn.parts.episodes.row_dicts import write_rows
from everyturn.parts.episodes.spans import NO_IDS, Declared, Span, stack_outputs


class _Agent(NamedTuple):
    order: int  # of its episode in the file
    rank: int
    notes: AgentNotes
    offset: int  # of its first step, among the sorted rows of the table


class TableReader:
    """Reads a file to one log for each pair of spaces. Its rows and columns may be in any order.

    `chunks` are the file's episodes, whose spans share those logs. Their ids get the `suffix`.
    `wider` has, by key, the spaces with more labels in which those of a table are to be read.
    """

    def __init__(self, file: StoredFile, wider: Mapping[str, AgentSpaces], suffix: str) -> None:
        self._pieces, metadata = file.pieces, file.metadata
        self._wider, self._suffix = wider, suffix
        self._spaces = [list(map(decode_space, pair)) for pair in metadata["spaces"]]
        self._outputs = {key: Layout(decode_space(x)) for key, x in metadata["outputs"].items()}
        self._numbers = numbers = {name: self._number(name) for name in NUMBERS}
        self._sorted = np.lexsort([numbers["t"], numbers["agent"], numbers["episode"]])
        self._cells = {name: self._texts(name) for name in (INFOS, "step_notes")}
        self._times = [*map(self._floats, TIMES)] if metadata.get("clock") else []
        self.chunks: list[ChunkRecord] = []
        # Agents without steps get logs of their own, which training leaves out.
        groups: dict[tuple[int, bool], list[_Agent]] = defaultdict(list)
        for agent in self._read_episodes(metadata["stepless"]):
            groups[agent.notes.spaces, agent.notes.steps > 0].append(agent)
        self._groups = [self._read_agents(agents) for agents in groups.values()]
        for member in sorted(each for members in self._groups for each in members):
            self.chunks[member.order].agents.append(member.agent)

    def logs(self, keep_infos: bool = False) -> list[Log]:
        """What `to_logs` makes of the `chunks`, without a copy. It spoils the chunks."""
        acting = [members for members in self._groups if members[0].agent.rows.steps]
        for members in acting:
            stack_outputs(member.agent.rows for member in members)
        return [for_learning(members[0].agent.rows.log, members, keep_infos) for members in acting]

    def _number(self, name: str) -> Array:
        layout = Layout(box_of((), np.dtype(NUMBERS[name])))
        parts = (from_arrow(layout, piece, name)[0] for piece in self._pieces(name))
        return np.concatenate([*layout.zeros(0), *parts])

    def _floats(self, name: str) -> Array:
        """A column of numbers, with NaN in its empty cells."""
        parts = (x.cast("float64").to_numpy(zero_copy_only=False) for x in self._pieces(name))
        return np.concatenate([np.zeros(0), *parts])

    def _texts(self, name: str) -> Array:
        """A column of text, with None in its empty cells."""
        parts = (piece.to_numpy(zero_copy_only=False) for piece in self._pieces(name))
        return np.concatenate([objects([]), *parts])

    def _read_episodes(self, stepless: Sequence[Any]) -> Iterator[_Agent]:
        """Fill `chunks` from the notes, and give their agents, whose rows must all be there."""
        episodes, ranks, t = (self._numbers[x][self._sorted] for x in ("episode", "agent", "t"))
        numbers, starts, counts = np.unique(episodes, return_index=True, return_counts=True)
        texts = self._texts("episode_notes")[self._sorted[starts]]
        places = np.stack([ranks, t - np.arange(len(t))], 1)  # equal in all of an agent's steps
        found = {number: (text, 0, 0) for number, text in stepless}
        found |= zip(numbers.tolist(), zip(texts, starts, counts, strict=True), strict=True)
        for order, (_, (text, start, count)) in enumerate(sorted(found.items())):
            if not text:
                lost = f"the first step of episode {self._texts('eps_id')[self._sorted[start]]!r}"
                raise UsageError(f"{lost}, or its episode_notes, is missing")
            notes, offset = from_json(text), int(start)
            agents = [AgentNotes.of(each) for each in notes["agents"]]
            steps = sum(agent.steps for agent in agents)
            whole = steps == count
            for rank, agent in enumerate(agents):
                yield _Agent(order, rank, agent, offset)
                own, offset = slice(offset, offset + agent.steps), offset + agent.steps
                whole = whole and (places[own] == (rank, agent.t - own.start)).all()
            if not whole:
                raise UsageError(
                    f"episode {notes['id_']!r} has {count} rows for its {steps} steps: rows are "
                    "missing or doubled"
                )
            chunk = ChunkRecord(notes["id_"], [], notes["end"], notes["clock"])
            chunk.uncredited, chunk.custom_data = notes["uncredited"], notes["custom_data"]
            self.chunks.append(chunk)

    def _read_agents(self, agents: list[_Agent]) -> list[Member]:
        """One log with the rows of `agents`, which share their spaces, one after another."""
        obs, actions = self._spaces[agents[0].notes.spaces]
        spaces, size = AgentSpaces.shared(obs, actions), 1
        log = Log(spaces.obs, spaces.actions, 1 + sum(x.notes.length for x in agents), NO_IDS)
        if (own := spaces).key != self._wider.get(own.key, own).key:
            spaces = self._wider[own.key]
            obs, actions = spaces.obs.space, spaces.actions.space
        members, dicts = [], dict[int, Mapping[str, Any]]()
        for order, rank, notes, _ in agents:
            rows, size = range(size, size + notes.length), size + notes.length
            declared = Declared(
                obs if notes.given[0] else None, actions if notes.given[1] else None
            )
            span = Span(log, rows, notes.outputs, spaces, declared, notes.lookback, notes.t)
            dicts |= zip([*rows[: notes.lookback], *rows[-1:]], notes.rows, strict=True)
            own_id, agent_id, module_id, eps_id = notes.names
            if self._suffix:
                own_id, eps_id = f"{own_id}{self._suffix}", eps_id and f"{eps_id}{self._suffix}"
            record = AgentRecord(span, declared, own_id, agent_id, module_id, eps_id)
            members.append(Member(order, rank, record))
        log.size, spans = size, [member.agent.rows for member in members]

        counts = np.array([agent.notes.steps for agent in agents])
        table = self._sorted[_ranges([agent.offset for agent in agents], counts)]
        steps = _ranges([span.first for span in spans], counts)
        for key in dict.fromkeys(key for span in spans for key in span.keys or ()):
            having = np.repeat([key in (span.keys or ()) for span in spans], counts)
            (log.extras[key],) = column = self._outputs[key].zeros(size)
            self._fill(key, self._outputs[key], column, table[having], steps[having])
        lasts = counts.cumsum()[counts > 0] - 1
        self._read_steps(log, agents[0].notes.spaces, table, steps, lasts)
        write_rows(log, dicts)
        _link(log, [span for span in spans if span.head >= span.start])
        for name, status in (("truncateds", rules.TRUNCATED), ("terminateds", rules.TERMINATED)):
            log.status[steps[lasts][self._numbers[name][table[lasts]]] + 1] = status
        if spaces is not own:
            log.obs, log.actions = recoded(log.obs, log.actions, own, spaces)
            log.obs_layout, log.action_layout = spaces.obs, spaces.actions
            for leaf in (*log.obs, *log.actions):
                leaf[0] = 0  # views read this row before an episode's start
        return members

    def _read_steps(self, log: Log, group: int, table: Array, steps: Array, lasts: Array) -> None:
        """Copy the rows `table` to the log's rows `steps`. `lasts` picks each agent's last one."""
        for name in ("tick", "rewards"):
            log.rows[name][steps] = self._numbers[name][table]
        self._fill(suffixed("obs", group), log.obs_layout, log.obs, table, steps)
        self._fill(suffixed("actions", group), log.action_layout, log.actions, table, steps)
        heads = steps[lasts] + 1
        self._fill(suffixed("new_obs", group), log.obs_layout, log.obs, table[lasts], heads)
        if self._times:
            log.write_extra(TIME, steps, self._times[0][table])
            log.write_extra(TIME, heads, self._times[1][table[lasts]])
        infos, notes = self._cells[INFOS][table], self._cells["step_notes"][table]
        if len(filled := infos.nonzero()[0]):
            log.write_extra(INFOS, steps[filled], objects([*map(from_json, infos[filled])]))
        write_rows(log, {steps.item(i): from_json(notes[i]) for i in notes.nonzero()[0]})

    def _fill(self, name: str, layout: Layout, leaves: Any, table: Array, rows: Array) -> None:
        """Copy the rows `table` of a column to `rows` of `leaves`, a piece at a time."""
        places = np.zeros(len(self._sorted), np.int64)
        places[table] = rows
        for piece in self._pieces(name) if len(rows) else ():
            targets, places = places[: len(piece)], places[len(piece) :]
            wanted = piece if targets.all() else piece.filter(targets > 0)
            for leaf, values in zip(leaves, from_arrow(layout, wanted, name), strict=True):
                leaf[targets[targets > 0]] = values


def _link(log: Log, spans: Sequence[Span]) -> None:
    """Number each span's rows, and close each on the next."""
    starts, firsts, heads, t = (
        np.array([getattr(span, name) for span in spans], np.int64)
        for name in ("start", "first", "head", "t_started")
    )
    log.t[starts] = t - (firsts - starts)
    rules.close_stored(log.rows, _ranges(starts, heads - starts))
    log.status[_ranges(starts, firsts - starts)] = rules.HISTORY


def _ranges(starts: Array | Sequence[int], counts: Array) -> Array:
    """`counts[i]` numbers from `starts[i]` on, for each i."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
