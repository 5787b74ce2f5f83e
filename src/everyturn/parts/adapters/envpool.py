"""A task of EnvPool as an array environment."""

import math
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.array_env import ArrayEnv, ArrayTick, for_all_slots
from everyturn.core.envs.time_limits import ENVPOOL_LIMITS
from everyturn.core.spaces.layout import Array, Tree, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, require, suggest

_MOVER, _LEGAL = "current_player", "legal_action_mask"

_HIDING = {"KuhnPoker", "LeducHoldem", "SparrowMahjong"}  # the players of Hanabi cooperate


class EnvPool(ArrayEnv):
    """A task for one player, or a game of turns, in which `player_i` is the one with the id i.

    A pool of games only answers whole batches. So it has a spare for each game, and spares fill up
    the batch when only some games are reset.

    Where a mask stands beside a vector of integers, the actions become a space that takes a mask.
    """

    _pool: Any = None
    _grid: tuple[int, ...] = ()  # the ranges of a vector whose values are numbered as one action

    def __init__(self, name: str, /, **args: Any) -> None:
        self.hidden_information = name.partition("-")[0] in _HIDING
        envpool = require("envpool", "envpool")
        if name not in (known := envpool.list_all_envs()):
            raise UsageError(f"EnvPool has no task {name!r}. {suggest(name, known, listed=False)}")
        self.name = name
        self._make = lambda **sizes: envpool.make_gymnasium(name, **sizes, **args)
        spec = envpool.make_spec(name, num_envs=1, batch_size=1, seed=0, **args)
        with warnings.catch_warnings(action="ignore"):  # that bounds are rounded to float32
            self.observation_space = spec.gymnasium_observation_space
            self.action_space = spec.gymnasium_action_space
        self._limit = ENVPOOL_LIMITS.get(name.removeprefix("Jumanji/"))
        self._native: Any = self.action_space
        if isinstance(self._native, spaces.Box) and isinstance(self.observation_space, spaces.Dict):
            self._make_discrete(self.observation_space.get(MASK))
        self._players = spec.config.max_num_players
        if self._players > 1:
            if f"info:{_MOVER}" not in spec.state_array_spec:
                raise UsageError(f"envpool:{name} has several players who do not take turns.")
            self.possible_agents = [f"player_{player}" for player in range(self._players)]
        if f"info:{_LEGAL}" in spec.state_array_spec:
            legal = spaces.MultiBinary(int(self.action_space.n))
            self.observation_space = spaces.Dict(
                {"observation": self.observation_space, MASK: legal}
            )

    def _make_discrete(self, mask: Any) -> None:
        """The mask has an entry for each combination of values, or a row for each value."""
        box = self._native
        if mask is None or box.dtype.kind not in "iu" or box.low.any():
            return
        counts = tuple(box.high.astype(int) + 1)
        if mask.shape == counts:
            self._grid, self.action_space = counts, spaces.Discrete(math.prod(counts))
        elif mask.shape == (len(counts), *set(counts)):
            self.action_space = spaces.MultiDiscrete(list(counts), box.dtype)

    def start(self, num_envs: int, seed: int) -> None:
        self.close()
        self._all, spares = np.arange(num_envs), num_envs * (self._players > 1)
        self._movers = np.zeros(num_envs, np.int64)
        self._sent: Tree = None
        self._pool = self._make(num_envs=num_envs + spares, batch_size=num_envs, seed=seed)
        with warnings.catch_warnings(action="ignore"):
            self._pool.observation_space  # noqa: B018 (it is built once, with the same warning)

    def reset(self, envs: Array) -> ArrayTick:
        if self._players == 1 and self._sent is not None:
            # A step after the end starts the next episode. With `episodic_life`, that goes on with
            # the next life, while reset() would start the whole game again.
            obs, *_, info = self._pool.step(tree_map(lambda leaf: leaf[envs], self._sent), envs)
            return self._tick(info, obs)
        if self._players > 1:
            envs = np.where(np.isin(self._all, envs), self._all, self._all + len(self._all))
        obs, info = self._pool.reset(envs)
        return self._tick(info, obs)

    def step(self, actions: Tree) -> ArrayTick:
        sent = tree_map(lambda leaf: leaf[self._all, self._movers], actions)
        if self._grid:
            sent = np.stack(np.unravel_index(sent, self._grid), axis=1).astype(self._native.dtype)
        self._sent = sent
        obs, rewards, terminated, truncated, info = self._pool.step(sent, self._all)
        if self._limit:
            cut = terminated & (info["elapsed_step"] == self._limit)
            terminated, truncated = terminated & ~cut, truncated | cut
        return self._tick(info, obs, rewards, terminated, truncated)

    def _tick(self, info: Any, obs: Tree, rewards: Any = None, *ends: Array) -> ArrayTick:
        size, players, ids = len(self._all), self._players, info.pop("env_id")
        del info["players"]
        # Answers come in any order, with neighbouring rows for the players of one environment.
        rows = np.zeros(size, np.int64)
        rows[ids % size] = np.arange(len(ids))
        infos = tree_map(lambda leaf: for_all_slots(leaf[rows], players), info)
        obs, rewards = tree_map(
            lambda leaf: leaf.reshape(len(ids), players, *leaf.shape[1:])[rows], (obs, rewards)
        )
        if _LEGAL in infos:
            obs = {"observation": obs, MASK: infos.pop(_LEGAL)}
        tick = ArrayTick(obs, rewards, *(flags[rows] for flags in ends), infos=infos)
        if players > 1:
            self._movers[ids[ids < size]] = info[_MOVER][ids < size]
            over = np.any([flags[rows] for flags in ends], axis=0)
            tick.observes = (self._movers[:, None] == np.arange(players)) | over[..., None]
        return tick

    def render(self) -> Any:
        return self._pool.render()[0] if self._pool.render_mode == "rgb_array" else None

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
