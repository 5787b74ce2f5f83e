"""A game of pgx as an array environment."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.array_env import ArrayEnv, ArrayTick, for_all_slots
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, require, suggest

_HIDING = {"bridge_bidding", "kuhn_poker", "leduc_holdem", "sparrow_mahjong"}


class Pgx(ArrayEnv):
    """`player_i` is pgx's player with the id i, who need not be the i-th to move."""

    def __init__(self, name: str, /) -> None:
        shapes, self._reset, self._step = _compiled(name)
        self.name, self.shapes, self.hidden_information = name, shapes, name in _HIDING
        self._players = np.arange(shapes.rewards.size)
        if len(self._players) > 1:
            self.possible_agents = [f"player_{player}" for player in self._players]
        shape, dtype = shapes.observation.shape, shapes.observation.dtype
        low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
        board = spaces.Box(low, high, shape, dtype)
        self.action_space = spaces.Discrete(actions := shapes.legal_action_mask.size)
        self.observation_space = spaces.Dict(
            {"observation": board, MASK: spaces.MultiBinary(actions)}
        )

    def start(self, num_envs: int, seed: int) -> None:
        import jax

        self._all = np.arange(num_envs)
        self._keys, self.states = jax.random.split(jax.random.PRNGKey(seed), num_envs), None

    def reset(self, envs: Array) -> ArrayTick:
        return self._tick(*self._reset(self._keys, self.states, np.isin(self._all, envs)))

    def step(self, actions: Array) -> ArrayTick:
        return self._tick(*self._step(self._keys, self.states, actions))

    def _tick(self, keys: Any, states: Any) -> ArrayTick:
        self._keys, self.states = keys, states
        seen = {"observation": states.observation, MASK: states.legal_action_mask}
        obs = {key: for_all_slots(each, len(self._players)) for key, each in seen.items()}
        moves = np.asarray(states.current_player)[:, None] == self._players
        return ArrayTick(obs, states.rewards, states.terminated, states.truncated, observes=moves)


@functools.cache
def _compiled(name: str) -> tuple[Any, Any, Any]:
    """The shapes of a state, and `reset` and `step` for a batch of keys and states."""
    pgx = require("pgx", "pgx")
    import jax

    if name not in pgx.available_envs():
        raise UsageError(f"pgx has no game {name!r}. {suggest(name, pgx.available_envs())}")
    game = pgx.make(name)

    def reset(key: Any, state: Any, chosen: Any) -> Any:
        later, now = jax.random.split(key)
        first = game.init(now)
        if state is None:
            return later, first
        return jax.tree.map(
            functools.partial(jax.numpy.where, chosen), (later, first), (key, state)
        )

    def step(key: Any, state: Any, actions: Any) -> Any:
        later, now = jax.random.split(key)
        return later, game.step(state, actions[state.current_player], now)

    shapes = jax.eval_shape(game.init, jax.random.PRNGKey(0))
    return shapes, jax.jit(jax.vmap(reset)), jax.jit(jax.vmap(step))
