"""The simulator of everyturn:connect_four, on the game's own kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.games import connect_four as game
from everyturn.parts.search.simulator import GameSpec, Simulator, Turns, cells_of, mirror, orders_of


class ConnectFourSimulator(Simulator):
    def __init__(self, env: game.ConnectFour) -> None:
        self._env, board = env, cells_of((game.ROWS, game.COLUMNS, 2))
        self.spec = GameSpec(2, True, board, *orders_of(mirror, board, board.size, game.COLUMNS))

    def live(self, envs: Array) -> Array:
        return self._env.positions[envs]

    def rows(self, positions: Sequence[Any]) -> Array:
        """A user's position is the list of the columns that were played."""
        rows = np.zeros((len(positions), 3), np.int64)
        for row, columns in zip(rows[:, None], positions, strict=True):
            if isinstance(columns, Mapping) or np.ndim(columns) != 1:
                raise UsageError(
                    f"A position of Connect Four is the list of columns played: {columns!r:.60}."
                )
            for column in columns:
                if column not in np.flatnonzero(self.turns(row).masks).tolist():
                    raise UsageError(f"The move {column!r} in {columns!r:.140} is not legal.")
                row[:] = game.play_copies(row, np.array([column], np.int64))[0]
        return rows

    def play(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        after, rewards = game.play_copies(positions, actions)
        return after, rewards, np.zeros(len(positions), bool)

    def turns(self, positions: Array) -> Turns:
        return Turns(*game.observe_movers(positions))
