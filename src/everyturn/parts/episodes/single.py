"""The episode of one agent."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import time
from typing import Any, Self

import numpy as np
from numpy import ndarray

from everyturn.core.experience import rules
from everyturn.core.spaces.layout import PLAIN, Space, copied, tree_map
from everyturn.errors import UsageError
from everyturn.parts.episodes.agent_log import OBSERVED, PENDING, AgentLog
from everyturn.parts.episodes.chunk import Bounds, Chunk
from everyturn.parts.episodes.column import Column
from everyturn.parts.episodes.records import AgentRecord, ChunkRecord
from everyturn.parts.episodes.spans import OUTPUT, TIMING, Declared
from everyturn.parts.episodes.values import stack, unstack


class SingleAgentEpisode(Chunk):
    """One agent's episode, or a chunk (a consecutive part) of it.

    For n steps, it holds n + 1 observations and infos, and n actions and rewards. The first
    `len_lookback_buffer` steps that you pass are lookback: history that getters can read, but that
    does not count in the length or the return. With the default "auto", all the steps that you pass
    are lookback, so pass 0 to build an episode from lists. See [episodes](episodes.md).
    """

    def __init__(
        self,
        id_: str | None = None,
        *,
        observations: Sequence[Any] | None = None,
        observation_space: Space | None = None,
        infos: Sequence[Any] | None = None,
        actions: Sequence[Any] | None = None,
        action_space: Space | None = None,
        rewards: Sequence[Any] | None = None,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[str, Sequence[Any]] | None = None,
        t_started: int | None = None,
        len_lookback_buffer: int | str = "auto",
        agent_id: Any = None,
        module_id: Any = None,
        multi_agent_episode_id: str | None = None,
    ) -> None:
        super().__init__(id_)
        self.observation_space, self.action_space = observation_space, action_space
        self.agent_id, self.module_id = agent_id, module_id
        self.multi_agent_episode_id = multi_agent_episode_id
        self._rows = rows = AgentLog()
        rows.t_started = t_started or 0
        self._flags = False, False  # of an episode with no observation to carry them
        seen, moves, paid = map(_items, (observations, actions, rewards))
        notes = [None] * len(seen) if infos is None else list(infos)
        outputs = {key: _items(each) for key, each in (extra_model_outputs or {}).items()}
        lists = {"infos": notes, "actions": moves, "rewards": paid, **outputs}
        lookback = self._given_lookback(len_lookback_buffer, len(seen), lists)
        rows.keys = tuple(outputs) or None
        if seen:
            self.add_env_reset(seen[0], notes[0])
        for i, (action, reward) in enumerate(zip(moves, paid, strict=True)):
            own = {key: each[i] for key, each in outputs.items()}
            self.add_env_step(seen[i + 1], action, reward, notes[i + 1], extra_model_outputs=own)
        if lookback:
            rows.begin_at(lookback + 1, t_started or 0)
        self._set_end(terminated, truncated)
        self._latest = self._began

    def __len__(self) -> int:
        return self._rows.steps

    def __repr__(self) -> str:
        facts = f"len={len(self)}, return={self.get_return():g}, done={self.is_done}"
        return f"SingleAgentEpisode(id_={self.id_!r}, {facts})"

    def _where(self) -> str:
        who = "The agent" if self.agent_id is None else f"Agent {self.agent_id!r}"
        return f"{who} at timestep {self.t} of episode {self.id_!r}"

    @property
    def t(self) -> int:
        """The timestep of the latest observation."""
        return self.t_started + len(self)

    @t.setter
    def t(self, t: int) -> None:
        self.t_started = t - len(self)

    @property
    def t_started(self) -> int:
        """The timestep of index 0. Setting it or `t` moves both."""
        return self._rows.t_started

    @t_started.setter
    def t_started(self, t: int) -> None:
        self._rows.begin_at(self._rows.first, t)

    @property
    def is_reset(self) -> bool:
        return self._rows.head > 0

    @property
    def is_terminated(self) -> bool:
        return self._rows.status == rules.TERMINATED or self._flags[0]

    @is_terminated.setter
    def is_terminated(self, flag: bool) -> None:
        self._set_end(flag, self.is_truncated)

    @property
    def is_truncated(self) -> bool:
        return self._rows.status == rules.TRUNCATED or self._flags[1]

    @is_truncated.setter
    def is_truncated(self, flag: bool) -> None:
        self._set_end(self.is_terminated, flag)

    def _set_end(self, terminated: bool, truncated: bool) -> None:
        rows, head = self._rows, self._rows.head
        if not head:
            self._flags = bool(terminated), bool(truncated and not terminated)
        elif terminated or truncated:
            status = rules.ending(bool(terminated), bool(truncated), False, False)
            rows.end(status, rows.when("acted" if rows.status == rules.OPEN else "ended", head))
        elif rows.done:
            rows.log.status[head] = rules.SEEN

    observations = property(lambda self: Column(self, "obs"))
    infos = property(lambda self: Column(self, "infos"))
    actions = property(lambda self: Column(self, "actions"))
    rewards = property(lambda self: Column(self, "rewards"))

    @property
    def extra_model_outputs(self) -> dict[str, Column]:
        return {key: Column(self, f"{OUTPUT}{key}") for key in self._rows.keys or ()}

    def _output(self, key: str) -> Column:
        if key not in (self._rows.keys or ()):
            raise KeyError(f"{self._where()}: there is no extra model output {key!r}.")
        return Column(self, f"{OUTPUT}{key}")

    def _require_keys(self, keys: Any) -> None:
        known = self._rows.keys
        if not (known is None or keys is None or tuple(keys) == known or set(keys) == set(known)):
            wanted = f"{list(known)} at every step"
            raise self._error(f"the extra model outputs must be {wanted}, not {list(keys)}")

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        self._require(not (self.is_reset or self.is_done), "it was reset already")
        self._rows.observe(observation, infos, self.t)
        self._began = self._latest = time()

    def add_env_step(
        self,
        observation: Any,
        action: Any,
        reward: float,
        infos: Any = None,
        *,
        terminated: bool = False,
        truncated: bool = False,
        extra_model_outputs: Mapping[str, Any] | None = None,
    ) -> None:
        """Store an action, with the reward and the observation that follow it."""
        # The step waits in a list until it is read. Each call saved here is a tenth of its time.
        rows: Any = self._rows
        outputs: Any = extra_model_outputs or ()
        pending = rows.pending
        if not (pending and type(reward) is float and len(outputs) == len(rows.keys)):
            reward = self._check_step(reward, outputs)
        try:
            for key in rows.keys:
                value = outputs[key]
                pending.append(value if type(value) in PLAIN else copied(value))
        except KeyError:
            del pending[len(pending) - rows.keys.index(key) :]
            self._require_keys(outputs)
        pending.append(observation.copy() if type(observation) is ndarray else copied(observation))
        pending.append(None if infos is None else copied(infos))
        pending.append(action if type(action) in PLAIN else copied(action))
        pending.append(reward)
        if terminated or truncated:
            self._set_end(terminated, truncated)
        self._latest = time()

    def _check_step(self, reward: Any, outputs: Mapping[str, Any]) -> float:
        rows = self._rows
        if not rows.pending:
            self._require(rows.head, "add_env_reset must come before the first step")
            self._require(not rows.done, "it is done, and takes no more steps")
            self._require(rows.status == rules.SEEN, "its multi-agent episode has its open step")
        self._require_keys(outputs)
        reward = self._reward(reward)
        rows.keys = rows.keys or (*outputs,)
        return reward

    def get_observations(self, indices: Any = None, **options: Any) -> Any:
        """Return one observation for an int, or a batch for a list, a slice or None (all).

        Negative indices count from the end, or back from index 0 with `neg_index_as_lookback=True`.
        `fill` is returned for each position outside the data. `one_hot_discrete=True` one-hot
        encodes discrete leaves. The other getters take the same arguments.
        """
        return self._get("obs", indices, options)

    def get_actions(self, indices: Any = None, **options: Any) -> Any:
        return self._get("actions", indices, options)

    def get_rewards(self, indices: Any = None, **options: Any) -> Any:
        return self._get("rewards", indices, options)

    def get_infos(self, indices: Any = None, **options: Any) -> Any:
        return self._get("infos", indices, options)

    def _get(self, name: str, indices: Any, options: dict[str, Any]) -> Any:
        rows = self._rows
        if type(indices) is int and indices == -1 and not (options or self.is_numpy):
            if rows.pending and name != "infos":  # a loop may ask for the latest item at each step
                return rows.pending[PENDING.index(name) - len(PENDING)]
            if rows.head > 1:
                return rows.values(name).item(rows.head - (name not in OBSERVED))
        return Column(self, name).get(indices, **options)

    def get_extra_model_outputs(self, key: str, indices: Any = None, **options: Any) -> Any:
        return self._output(key).get(indices, **options)

    def set_observations(
        self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite stored items, indexed as in the getters. The other setters work alike."""
        column = self.observations
        column.commit(column.plan(new_data, at_indices, neg_index_as_lookback))

    def set_actions(self, *, new_data: Any, **options: Any) -> None:
        self.actions.set(new_data, **options)

    def set_rewards(self, *, new_data: Any, **options: Any) -> None:
        self.rewards.set(new_data, **options)

    def set_extra_model_outputs(self, *, key: str, new_data: Any, **options: Any) -> None:
        self._output(key).set(new_data, **options)

    def get_return(self) -> float:
        return sum(self.rewards, 0.0)

    def agent_steps(self) -> int:
        return len(self)

    def get_data_dict(self) -> dict[str, Any]:
        """Columns with one row per step."""
        rows, last = Bounds(0, len(self)), np.arange(len(self)) == len(self) - 1
        own = {
            "terminateds": last & self.is_terminated,
            "truncateds": last & self.is_truncated,
            "t": np.arange(self.t_started, self.t),
            "eps_id": np.full(len(self), self.id_),
        }
        columns = {"obs": self.observations, "infos": self.infos, "actions": self.actions}
        columns |= {"rewards": self.rewards, **self.extra_model_outputs}
        data = {name: column[rows] for name, column in columns.items()}
        return data | {name: each if self.is_numpy else each.tolist() for name, each in own.items()}

    def validate(self) -> None:
        """Raise if the lengths of the data disagree."""
        log = self._rows.log
        lengths = {len(x) for x in (log.rows, *log.obs, *log.actions, *log.extras.values())}
        self._require(len(lengths) == 1, "its columns differ in length")

    def to_numpy(self) -> Self:
        """Make the getters return batches as arrays, with time on axis 0."""
        self.is_numpy, rows = True, self._rows
        if rows.acted and not rows.spaces:
            with suppress(UsageError):  # values that packing would refuse or change stay unpacked
                packed = rows.packed(self._agent_record().declared)
                ends = {"obs": rows.head + 1, "actions": rows.acted + 1}
                mine = [stack(rows.values(name)[1:end].tolist()) for name, end in ends.items()]
                theirs = [packed.log.read(name, np.arange(0)) for name in ends]
                self._rows = packed if _dtypes(mine) == _dtypes(theirs) else rows
        return self

    def cut(self, len_lookback_buffer: int = 0) -> Self:
        """Return an empty chunk that continues the episode from the latest observation."""
        self._require(not self.is_done, "it is done, and cannot be cut")
        return self._successor(len_lookback_buffer)

    def slice(self, slice_: Bounds, *, len_lookback_buffer: int | None = None) -> Self:
        """Return steps i to j - 1 as a new chunk, by default with as much lookback as this one."""
        rows, (start, stop, stride) = self._rows, slice_.indices(len(self))
        self._require(stride > 0, "a slice cannot run backward")
        lookback = rows.first - 1 if len_lookback_buffer is None else len_lookback_buffer
        last = min(rows.first + max(start, stop), rows.head)
        window = rows.window(rows.first + start, last, self._lookback(lookback), stride)
        if window.head and not window.done:
            window.rewind(window.log.tick[window.head])
        return self._with(window)

    def _with(self, rows: AgentLog) -> Self:
        other = self._shell()
        other._rows = rows
        return other

    def _clone(self) -> Self:
        return self._with(self._rows.copy())

    def concat_episode(self, other: "SingleAgentEpisode") -> None:
        """Append the chunk that starts where this one stops."""
        self._require(isinstance(other, SingleAgentEpisode), f"cannot append {other!r:.60}")
        self._require_successor(other, self.t, other.t_started)
        self._require_keys(other._rows.keys)
        rows, later = self._rows, other._rows.copy()
        delay = rows.log.tick[rows.head] - later.log.tick[min(later.first, later.head)]
        if delay and later.head and rows.head:  # one that was built from lists has its own clock
            later.log.tick[1 : later.head + 1] += delay
            later.log.extras.pop(TIMING, None)
        rows.extend(later)
        self._set_end(other.is_terminated, other.is_truncated)
        self._absorb(other)

    def _agent_record(self) -> AgentRecord:
        declared = Declared(self.observation_space, self.action_space)
        return AgentRecord(
            self._rows,
            declared,
            self.id_,
            self.agent_id,
            self.module_id,
            self.multi_agent_episode_id,
        )

    def _records(self) -> list[ChunkRecord]:
        self._require_steps()
        end = self.is_terminated, self.is_truncated
        return [ChunkRecord(self.id_, [self._agent_record()], end, None, [], self.custom_data)]


def member_of(record: AgentRecord) -> SingleAgentEpisode:
    """The episode object that takes over the log of `record`, which no other span may share."""
    episode = SingleAgentEpisode(
        record.id_,
        observation_space=record.declared.obs,
        action_space=record.declared.actions,
        agent_id=record.agent_id,
        module_id=record.module_id,
        multi_agent_episode_id=record.multi_agent_episode_id,
    )
    episode._rows = AgentLog(record.rows.log, record.rows)
    return episode


def _dtypes(batch: Any) -> Any:
    return tree_map(lambda leaf: leaf.dtype, batch)


def _items(given: Any) -> list[Any]:
    return [] if given is None else unstack(given) if isinstance(given, Mapping) else list(given)
