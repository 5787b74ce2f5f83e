"""The episode of one agent."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from everyturn.episodes.chain import OBSERVED, Chain
from everyturn.episodes.chunk import Bounds, Chunk
from everyturn.episodes.column import Column
from everyturn.episodes.getters import unstack
from everyturn.experience import rules
from everyturn.spaces.layout import Space


class SingleAgentEpisode(Chunk):
    """A run of n steps, or a chunk of one: n + 1 observations and infos, n actions and rewards.

    The first `len_lookback_buffer` given steps are lookback, which getters reach but lengths and
    returns ignore. "auto" makes all of them lookback.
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
        self._chain = chain = Chain(t_started or 0)
        self._flags = False, False  # of an episode with no observation to carry them
        seen, moves, paid = (_items(each) for each in (observations, actions, rewards))
        notes = [None] * len(seen) if infos is None else list(infos)
        outputs = {key: _items(each) for key, each in (extra_model_outputs or {}).items()}
        steps = max(len(seen) - 1, 0)
        lengths = {"infos": len(notes) - bool(seen), "actions": len(moves), "rewards": len(paid)}
        for name, length in [
            *lengths.items(),
            *((key, len(each)) for key, each in outputs.items()),
        ]:
            self._require(
                length == steps, f"{len(seen)} observations do not fit the number of {name}"
            )
        lookback = steps if len_lookback_buffer == "auto" else self._lookback(len_lookback_buffer)
        if seen:
            self.add_env_reset(seen[0], notes[0])
        for i in range(steps):
            extras = {key: each[i] for key, each in outputs.items()}
            self.add_env_step(
                seen[i + 1], moves[i], paid[i], notes[i + 1], extra_model_outputs=extras
            )
        chain.keys = chain.keys or tuple(outputs) or chain.keys
        chain.begin_at(min(lookback, steps) + 1)
        chain.renumber(t_started or 0)
        self._set_end(terminated, truncated)
        self._latest = self._began

    def __len__(self) -> int:
        return self._chain.steps

    def __repr__(self) -> str:
        return (
            f"SingleAgentEpisode(id_={self.id_!r}, len={len(self)}, return={self.get_return():g}, "
            f"done={self.is_done})"
        )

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
        return self._chain.t[0] + self._chain.first

    @t_started.setter
    def t_started(self, t: int) -> None:
        self._chain.renumber(t)

    @property
    def is_reset(self) -> bool:
        return self._chain.head > 0

    @property
    def is_terminated(self) -> bool:
        return self._chain.state == rules.TERMINATED or self._flags[0]

    @is_terminated.setter
    def is_terminated(self, flag: bool) -> None:
        self._set_end(flag, self.is_truncated)

    @property
    def is_truncated(self) -> bool:
        return self._chain.state == rules.TRUNCATED or self._flags[1]

    @is_truncated.setter
    def is_truncated(self, flag: bool) -> None:
        self._set_end(self.is_terminated, flag)

    def _set_end(self, terminated: bool, truncated: bool) -> None:
        chain = self._chain
        if not chain.head:
            self._flags = bool(terminated), bool(truncated and not terminated)
        elif terminated or truncated:
            chain.end(terminated, max(chain.tick[-1], chain.ended) + (chain.state == rules.OPEN))
        elif chain.done:
            chain.status[-1] = rules.SEEN

    observations = property(lambda self: Column(self, "obs"))
    infos = property(lambda self: Column(self, "infos"))
    actions = property(lambda self: Column(self, "actions"))
    rewards = property(lambda self: Column(self, "rewards"))

    @property
    def extra_model_outputs(self) -> dict[str, Column]:
        return {key: Column(self, "outputs", key) for key in self._chain.keys or ()}

    def _output(self, key: str) -> Column:
        if key not in (self._chain.keys or ()):
            raise KeyError(f"{self._where()}: there is no extra model output {key!r}.")
        return Column(self, "outputs", key)

    def _require_keys(self, keys: Any) -> None:
        known = self._chain.keys
        if not (known is None or keys is None or tuple(keys) == known or set(keys) == set(known)):
            raise self._error(
                f"the extra model outputs must be {list(known)} at every step, not {list(keys)}"
            )

    def add_env_reset(self, observation: Any, infos: Any = None) -> None:
        self._require(not (self.is_reset or self.is_done), "it was reset already")
        self._chain.observe(observation, infos, self.t)
        self._began = self._latest = time.time()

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
        chain, outputs = self._chain, extra_model_outputs or {}
        if chain.status[-1] != rules.SEEN or not chain.head:
            self._require(chain.head, "add_env_reset must come before the first step")
            self._require(not chain.done, "it is done, and takes no more steps")
            raise self._error("it has an open step in its multi-agent episode")
        self._require_keys(outputs)
        reward, now = self._reward(reward), chain.tick[-1] + 1
        chain.act(action, outputs, now)
        chain.pay(reward, now)
        chain.observe(observation, infos, now)
        if terminated or truncated:
            chain.end(terminated, now)
        self._latest = time.time()

    def get_observations(self, indices: Any = None, **options: Any) -> Any:
        """One item for an int, and a batch for a list, a slice or None (the whole chunk).

        Negative indices count from the end, or with `neg_index_as_lookback=True` back from index 0.
        `fill=` stands in for each position outside the data, and `one_hot_discrete=True` encodes
        by the space. The other getters work alike.
        """
        return self._get("obs", indices, options)

    def get_actions(self, indices: Any = None, **options: Any) -> Any:
        return self._get("actions", indices, options)

    def get_rewards(self, indices: Any = None, **options: Any) -> Any:
        return self._get("rewards", indices, options)

    def get_infos(self, indices: Any = None, **options: Any) -> Any:
        return self._get("infos", indices, options)

    def _get(self, name: str, indices: Any, options: dict[str, Any]) -> Any:
        if type(indices) is int and indices == -1 and not (options or self.is_numpy):
            values = getattr(self._chain, name)  # the latest item, which each step asks for
            if len(values) > 2:
                return values[-1 if name in OBSERVED else -2]
        return Column(self, name).get(indices, **options)

    def get_extra_model_outputs(self, key: str, indices: Any = None, **options: Any) -> Any:
        return self._output(key).get(indices, **options)

    def set_observations(
        self, *, new_data: Any, at_indices: Any = None, neg_index_as_lookback: bool = False
    ) -> None:
        """Overwrite stored items, indexed as in the getters. The other setters work alike."""
        self.observations.set(
            new_data, at_indices=at_indices, neg_index_as_lookback=neg_index_as_lookback
        )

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
        chain = self._chain
        lengths = {len(column) for column in vars(chain).values() if isinstance(column, list)}
        self._require(len(lengths) == 1, "its columns differ in length")

    def to_numpy(self) -> Self:
        """From now on, batches are arrays with time on axis 0."""
        self.is_numpy = True
        return self

    def cut(self, len_lookback_buffer: int = 0) -> Self:
        """A successor of length 0 that starts at the latest observation."""
        self._require(not self.is_done, "it is done, and cannot be cut")
        successor = self.slice(
            Bounds(len(self), None), len_lookback_buffer=self._lookback(len_lookback_buffer)
        )
        successor._began = successor._latest = time.time()
        return successor

    def slice(self, slice_: Bounds, *, len_lookback_buffer: int | None = None) -> Self:
        """A new chunk with the steps i to j - 1, and by default as much lookback as this one."""
        chain, (start, stop, stride) = self._chain, slice_.indices(len(self))
        self._require(stride > 0, "a slice cannot run backward")
        lookback = (
            chain.first - 1 if len_lookback_buffer is None else self._lookback(len_lookback_buffer)
        )
        last = min(chain.first + max(start, stop), chain.head)
        window = chain.window(chain.first + start, last, lookback)
        if window.head and not (last == chain.head and chain.done):
            window.rewind(window.tick[-1])
        if stride > 1:
            window.thin(stride)
        return self._with(window)

    def _with(self, chain: Chain) -> Self:
        other = self._shell()
        other._chain = chain
        return other

    def _clone(self) -> Self:
        chain = self._chain
        return self._with(chain.window(chain.first, chain.head, chain.first))

    def concat_episode(self, other: "SingleAgentEpisode") -> None:
        """Append the chunk that starts where this one stops."""
        self._require(isinstance(other, SingleAgentEpisode), f"cannot append {other!r:.60}")
        self._require_successor(other, self.t, other.t_started)
        self._require_keys(other._chain.keys)
        later = other._clone()._chain
        if later.head and self.is_reset:
            later.delay(self._chain.tick[-1] - later.tick[later.first])
        self._chain.extend(later)
        self._set_end(other.is_terminated, other.is_truncated)
        self._absorb(other)


def _items(given: Any) -> list[Any]:
    if given is None:
        return []
    return unstack(given) if isinstance(given, Mapping) else list(given)
