"""The simulator of pgx's games. A position is a record, with a field for each leaf of a state."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pgx

from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.adapters.pgx import Pgx
from everyturn.parts.search.simulator import (
    SYMMETRIES,
    GameSpec,
    Simulator,
    Turns,
    cells_of,
    hidden_information,
    orders_of,
)

# pgx does not say which of its games hide something, or draw on chance.
_WITH_CHANCE = {"2048", "backgammon"}
_WITHOUT_CHANCE = {
    *("animal_shogi", "chess", "connect_four", "gardner_chess", "go_9x9", "go_19x19", "hex"),
    *("othello", "shogi", "tic_tac_toe"),
}
_LEAST_BATCH = 16


class PgxSimulator(Simulator):
    def __init__(self, env: Pgx) -> None:
        if env.name not in _WITH_CHANCE | _WITHOUT_CHANCE:
            raise hidden_information(f"pgx:{env.name}")
        self._env, self._id, one = env, env.name, env.shapes
        leaves, tree = jax.tree_util.tree_flatten_with_path(one)
        fields = [(jax.tree_util.keystr(path), x.dtype, x.shape) for path, x in leaves]
        self._dtype = np.dtype(fields, align=True)
        self._fields = jax.tree.unflatten(tree, [name for name, *_ in fields])  # a state of names
        cells = cells_of(one.observation.shape)
        orders = orders_of(SYMMETRIES.get(env.name), cells, cells.size, one.legal_action_mask.size)
        board = cells if cells.ndim == 3 else None
        self.spec = GameSpec(one.rewards.size, one.rewards.size > 1, board, *orders)

    def _records(self, state: Any) -> Array:
        return self._packed(np.shape(state.current_player), jax.tree.leaves(state))

    def _packed(self, shape: tuple[int, ...], leaves: Sequence[Any]) -> Array:
        records = np.empty(shape, self._dtype)
        for name, leaf in zip(self._dtype.names or (), leaves, strict=True):
            records[name] = leaf
        return records

    def live(self, envs: Array) -> Array:
        return self._records(self._env.states)[envs]

    def rows(self, positions: Sequence[Any]) -> Array:
        for each in positions:
            if getattr(each, "env_id", None) != self._id or np.ndim(each.current_player):
                raise UsageError(f"Each position must be one state of pgx:{self._id}, not a batch.")
        return np.array([self._records(each) for each in positions], self._dtype)

    def play(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        # JAX compiles for each size, so batches are padded to a power of two.
        count = len(positions)
        index = np.arange(max(_LEAST_BATCH, 1 << (count - 1).bit_length())) % count
        leaves = [positions[name][index] for name in self._dtype.names or ()]
        keys = rng.integers(2**32, size=(len(index), 2), dtype=np.uint32)
        leaves = _batched_step(self._id)(leaves, actions[index], keys)
        after = self._packed(index.shape, leaves)[:count]
        return after, after[self._fields.rewards], np.full(count, self._id in _WITH_CHANCE)

    def turns(self, positions: Array) -> Turns:
        fields = self._fields
        going = ~(positions[fields.terminated] | positions[fields.truncated])
        movers = np.where(going, positions[fields.current_player], -1).astype(np.int64)
        seen = (positions[name][going] for name in (fields.observation, fields.legal_action_mask))
        return Turns(movers, *seen)


@functools.cache
def _batched_step(name: str) -> Any:
    """From a state's leaves to the next one's, since pgx's states are slow to take apart."""
    game = pgx.make(name)
    tree = jax.tree.structure(jax.eval_shape(game.init, jax.random.PRNGKey(0)))

    def step(leaves: list[Any], action: Any, key: Any) -> list[Any]:
        return jax.tree.leaves(game.step(jax.tree.unflatten(tree, leaves), action, key))

    return jax.jit(jax.vmap(step))
