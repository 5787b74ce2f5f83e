"""Whole episodes as one Arrow table with a row per closed step, and back.

What is no step, such as an agent that only observed, is JSON in the column `episode_notes`, on the
episode's first row. The manual's page on formats lists the columns.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.datasets.columns import (
    claim_name,
    encode,
    from_arrow,
    from_json,
    pa,
    to_arrow,
    to_json,
)
from everyturn.datasets.schema import common_space, output_column, output_space, spread
from everyturn.episodes.chain import BLANK, Chain
from everyturn.episodes.logs import (
    Episode,
    agent_of,
    members_of,
    payments,
    spaces_of,
    values_of,
)
from everyturn.episodes.multi import MultiAgentEpisode
from everyturn.episodes.single import SingleAgentEpisode
from everyturn.errors import UsageError
from everyturn.experience import rules
from everyturn.experience.views import box_of
from everyturn.spaces.codec import decode_space, encode_space, signature
from everyturn.spaces.layout import BadValueError, Layout

_NUMBERS = {
    "episode": np.int64,
    "agent": np.int64,
    "t": np.int64,
    "tick": np.int64,
    "durations": np.int64,
    "rewards": np.float64,
    "terminateds": np.bool_,
    "truncateds": np.bool_,
}
_TEXTS = ("eps_id", "agent_id", "infos", "step_notes", "episode_notes")
_NESTED = ("obs", "actions", "new_obs")
_RARE = ("born", "acted", "delayed", "paid", "earlier")


def _suffixed(name: str, group: int) -> str:
    """Agents with other spaces than the first have columns of their own, such as obs_1."""
    return f"{name}_{group}" if group else name


def _usual(tick: int, reward: float, delayed: Any = None) -> dict[str, Any]:
    """The rare columns of a step that was answered at once. `step_notes` holds what differs."""
    paid = payments(tick + 1, reward, delayed)
    return {"born": tick, "acted": tick + 1, "delayed": None, "paid": paid, "earlier": ()}


def _storable(info: Any) -> Any:
    """Infos may hold anything, and that should not stop a recording."""
    try:
        encode(info)
    except UsageError:
        if isinstance(info, dict):
            return {key: _storable(value) for key, value in info.items()}
        warnings.warn(f"A {type(info).__name__} in an info is stored as text.", stacklevel=2)
        return repr(info)
    return info


class TableWriter:
    """Gathers episodes until `flush`. Each table has the columns of all earlier ones."""

    def __init__(self) -> None:
        self._groups: dict[str, int] = {}
        self._spaces: list[tuple[Layout, Layout]] = []
        self._output_spaces: dict[str, Any] = {}  # a Box, or None for JSON
        self._outputs: dict[str, dict[int, Any]] = {}
        self._agent_names: dict[Any, str] = {}
        self._taken_names: set[str] = set()
        self._number = 0
        self._clear()

    def _clear(self) -> None:
        self._flat: dict[str, list[Any]] = {name: [] for name in (*_NUMBERS, *_TEXTS)}
        self._nested: dict[int, list[tuple[range, list[Any]]]] = defaultdict(list)
        self._outputs = defaultdict(dict, {key: {} for key in self._outputs})
        self._stepless: list[tuple[int, str]] = []
        self.episodes = self.rows = self.bytes = 0

    def add(self, episode: Episode) -> None:
        """Raises before it changes anything."""
        parts = [self._checked(member) for member in members_of(episode)]
        keys = {key for member in members_of(episode) for key in member._chain.keys or ()}
        for key in keys.union(self._outputs).intersection(_fixed_columns(len(self._spaces))):
            raise UsageError(f"The extra model output {key!r} has the name of a dataset's column.")
        notes: dict[str, Any] = {"custom_data": episode.custom_data, "id": episode.id_}
        if isinstance(episode, MultiAgentEpisode):
            notes["clock"] = episode.env_t_started, episode.env_t, episode._reach, episode.is_reset
            notes["strays"] = episode._strays
        notes["end"] = episode.is_terminated, episode.is_truncated
        text = to_json(notes | {"agents": {str(i): part[0] for i, part in enumerate(parts)}})
        first = self.rows
        for rank, (member, (note, flat, nested)) in enumerate(
            zip(members_of(episode), parts, strict=True)
        ):
            chain, rows = member._chain, range(self.rows, self.rows + len(member))
            same = {"episode": self._number, "agent": rank, "eps_id": str(episode.id_)}
            same |= {"agent_id": self._name_of(agent_of(member)), "episode_notes": None}
            for name, column in self._flat.items():
                column += [same[name]] * len(rows) if name in same else flat[name]
            self._nested[note["spaces"]].append((rows, nested))
            for key in chain.keys or ():
                values = (outputs[key] for outputs in chain.outputs[chain.first : -1])
                self._outputs[key].update(zip(rows, values, strict=True))
            self.rows += len(rows)
            self.bytes += sum(leaf.nbytes for column in nested for leaf in column) + sum(
                map(len, filter(None, flat["infos"]))
            )
        if self.rows > first:
            self._flat["episode_notes"][first] = text
        else:
            self._stepless.append((self._number, text))
        self._number, self.episodes = self._number + 1, self.episodes + 1

    def _name_of(self, agent: Any) -> str:
        if agent not in self._agent_names:
            self._agent_names[agent] = claim_name(agent, self._taken_names)
        return self._agent_names[agent]

    def _checked(
        self, member: SingleAgentEpisode
    ) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        """One agent's notes, flat columns and nested columns."""
        chain, pair = member._chain, spaces_of(member)
        group = self._groups.setdefault(signature(*pair), len(self._spaces))
        if group == len(self._spaces):
            self._spaces.append((Layout(pair[0]), Layout(pair[1])))
        (obs, actions), steps = self._spaces[group], range(chain.first, chain.head)
        try:
            seen = obs.stack(chain.obs[chain.first :])
            nested = [
                [leaf[:-1] for leaf in seen],
                actions.stack(chain.actions[chain.first : -1]),
                [leaf[1:] for leaf in seen],
            ]
        except BadValueError as error:
            raise UsageError(f"{member._where()} does not fit its spaces: {error}.") from None
        flat: dict[str, Any] = {
            name: getattr(chain, name)[chain.first : -1] for name in ("t", "tick", "rewards")
        }
        flat["durations"] = np.diff(chain.tick[chain.first :]).tolist()
        for name, status in (("terminateds", rules.TERMINATED), ("truncateds", rules.TRUNCATED)):
            flat[name] = [each == status for each in chain.status[chain.first + 1 :]]
        flat["infos"] = [
            None if _empty(chain.infos[row]) else to_json(_storable(chain.infos[row]))
            for row in steps
        ]
        flat["step_notes"] = [
            to_json(odd) if (odd := _oddities(chain, row)) else None for row in steps
        ]
        others = {
            str(row): _row(chain, row) for row in range(1, chain.head + 1) if row not in steps
        }
        if steps:
            del others[str(chain.head)]["obs"]  # it is the last `new_obs`
        note = {
            "names": (member.id_, member.agent_id, member.module_id, member.multi_agent_episode_id),
            "spaces": group,
            "given": (member.observation_space is not None, member.action_space is not None),
            "chain": (member.t_started, chain.first, chain.steps, chain.ended, chain.keys),
            "rows": others,
        }
        return note, flat, nested

    def flush(self) -> tuple[Any, dict[str, Any]]:
        """The table, and the metadata that reading it needs."""
        columns = {name: pa.array(self._flat[name], pa.large_string()) for name in _TEXTS[:2]}
        for group, (obs, actions) in enumerate(self._spaces):
            pieces = self._nested[group]
            rows = [row for each, _ in pieces for row in each]
            for i, (name, layout) in enumerate(zip(_NESTED, (obs, actions, obs), strict=True)):
                leaves = [
                    np.concatenate(parts)
                    for parts in zip(layout.zeros(0), *(each[i] for _, each in pieces), strict=True)
                ]
                columns[_suffixed(name, group)] = spread(
                    to_arrow(layout, leaves, len(rows)), rows, self.rows
                )
        columns |= {
            name: pa.array(np.array(self._flat[name], dtype)) for name, dtype in _NUMBERS.items()
        }
        known = self._output_spaces
        for key, values in self._outputs.items():
            if values:
                space = output_space(list(values.values()))
                known[key] = common_space(space, known.get(key, space))
            columns[key] = output_column(known.get(key), values, self.rows)
        columns |= {name: pa.array(self._flat[name], pa.large_string()) for name in _TEXTS[2:]}
        spaces = [[encode_space(layout.space) for layout in pair] for pair in self._spaces]
        outputs = {key: encode_space(known.get(key)) for key in self._outputs}
        metadata = {"spaces": spaces, "outputs": outputs, "stepless": self._stepless}
        self._clear()
        return pa.table(columns), metadata


def _empty(info: Any) -> bool:
    return isinstance(info, dict) and not info


def _oddities(chain: Chain, row: int) -> dict[str, Any]:
    usual = _usual(chain.tick[row], chain.rewards[row], chain.delayed[row])
    return {name: value for name in _RARE if (value := getattr(chain, name)[row]) != usual[name]}


def _row(chain: Chain, row: int) -> dict[str, Any]:
    values = {name: getattr(chain, name)[row] for name in BLANK if name not in ("prev", "next")}
    return values | {"infos": _storable(values["infos"])}


def _fixed_columns(groups: int) -> list[str]:
    nested = [_suffixed(name, group) for group in range(groups) for name in _NESTED]
    return [*nested, *_NUMBERS, *_TEXTS]


def require_columns(names: Sequence[str], metadata: Mapping[str, Any]) -> None:
    needed = (*_fixed_columns(len(metadata["spaces"])), *metadata["outputs"])
    if missing := [each for each in needed if each not in names]:
        raise UsageError(f"it lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}")


def episodes_of(table: Any, metadata: Mapping[str, Any]) -> Iterator[Episode]:
    """The inverse of a `TableWriter`. The rows and columns may be in any order."""
    keys = [(name, "ascending") for name in ("episode", "agent", "t")]
    places = table.select([name for name, _ in keys])
    if not places.equals(places.sort_by(keys)):  # sorting copies the observations
        table = table.sort_by(keys)
    reader = _Reader(table, metadata)
    numbers = np.array(reader.flat["episode"], np.int64)
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1)).tolist()
    spans = [
        (numbers[start], start, stop, None)
        for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=False)
    ]
    spans += [(number, 0, 0, text) for number, text in metadata["stepless"]]
    for _, start, stop, text in sorted(spans, key=lambda span: span[0]):
        text = text or reader.flat["episode_notes"][start]
        if not text:
            raise UsageError(
                f"the first step of episode {reader.flat['eps_id'][start]!r}, or its "
                "episode_notes, is missing"
            )
        yield reader.episode(from_json(text), start, stop)


class _Reader:
    def __init__(self, table: Any, metadata: Mapping[str, Any]) -> None:
        self._table = table
        self._spaces = [
            [Layout(decode_space(each)) for each in pair] for pair in metadata["spaces"]
        ]
        self._outputs = {
            key: Layout(decode_space(each)) for key, each in metadata["outputs"].items()
        }
        self.flat = {name: table[name].to_pylist() for name in _TEXTS}
        for name, dtype in _NUMBERS.items():
            self.flat[name] = self._leaves(
                Layout(box_of((), np.dtype(dtype))), name, 0, len(table)
            )[0].tolist()

    def _leaves(self, layout: Layout, name: str, start: int, stop: int) -> list[Any]:
        """New, writable arrays."""
        pieces = [from_arrow(layout, each, name) for each in self._table[name][start:stop].chunks]
        return [np.concatenate(parts) for parts in zip(layout.zeros(0), *pieces, strict=True)]

    def _values(self, layout: Layout, name: str, start: int, stop: int) -> list[Any]:
        return values_of(layout, self._leaves(layout, name, start, stop), stop - start)

    def episode(self, notes: Mapping[str, Any], start: int, stop: int) -> Episode:
        agents = notes["agents"].values()
        expected = [
            (rank, t)
            for rank, note in enumerate(agents)
            for t in range(note["chain"][0], note["chain"][0] + note["chain"][2])
        ]
        found = list(zip(self.flat["agent"][start:stop], self.flat["t"][start:stop], strict=True))
        if found != expected:
            raise UsageError(
                f"episode {notes['id']!r} has {len(found)} rows for its {len(expected)} steps: "
                "rows are missing or doubled"
            )
        members = []
        for note in agents:
            members.append(self._member(note, start))
            start += len(members[-1])
        if "clock" not in notes:
            episode: Episode = members[0]
            if not members[0].is_reset:
                members[0]._set_end(*notes["end"])
        else:
            episode = multi = MultiAgentEpisode(notes["id"])
            multi.env_t_started, multi.env_t, multi._reach, multi.is_reset = notes["clock"]
            multi._strays, (multi.is_terminated, multi.is_truncated) = notes["strays"], notes["end"]
            for member in members:
                multi._adopt(member.agent_id, member)
        episode.custom_data = notes["custom_data"]
        return episode

    def _member(self, note: Mapping[str, Any], start: int) -> SingleAgentEpisode:
        t, first, steps, ended, keys = note["chain"]
        group, stop, flat = note["spaces"], start + steps, self.flat
        obs, actions = self._spaces[group]
        columns = {name: flat[name][start:stop] for name in ("t", "tick", "rewards")}
        columns["infos"] = [from_json(text) if text else {} for text in flat["infos"][start:stop]]
        rows = list(note["rows"].values())
        if steps:
            columns["obs"] = self._values(obs, _suffixed("obs", group), start, stop)
            columns["actions"] = self._values(actions, _suffixed("actions", group), start, stop)
            values = [self._leaves(self._outputs[key], key, start, stop)[0] for key in keys]
            columns["outputs"] = [
                dict(zip(keys, (each[i] for each in values), strict=True)) for i in range(steps)
            ]
            rows[-1]["obs"] = self._values(obs, _suffixed("new_obs", group), stop - 1, stop)[0]
            if flat["terminateds"][stop - 1] or flat["truncateds"][stop - 1]:
                rows[-1]["status"] = rules.TRUNCATED - flat["terminateds"][stop - 1]
        odd: list[Any] = [
            from_json(text) if text else {} for text in flat["step_notes"][start:stop]
        ]
        rare = [
            _usual(tick, reward, each.get("delayed")) | each
            for tick, reward, each in zip(columns["tick"], columns["rewards"], odd, strict=True)
        ]
        columns |= {name: [each[name] for each in rare] for name in _RARE}
        chain = Chain(t - first + 1)
        for name, blank in BLANK.items():
            others = [row.get(name, blank) for row in rows]
            getattr(chain, name).extend(
                others[: first - 1] + columns.get(name, [blank] * steps) + others[first - 1 :]
            )
        chain.ended, chain.keys = ended, keys
        chain.begin_at(first)
        id_, agent, module, whole = note["names"]
        member = SingleAgentEpisode(
            id_,
            observation_space=obs.space if note["given"][0] else None,
            action_space=actions.space if note["given"][1] else None,
            agent_id=agent,
            module_id=module,
            multi_agent_episode_id=whole,
        )
        member._chain = chain
        return member
