"""Connect Four, with PettingZoo's observations, actions, rewards and agent names.

A position is three integers: the stones of each player as a bitboard, and the number of moves so
far. Bit `7 * column + height` is a cell, and the seventh bit of each column stays empty, so that
no line wraps around. The kernels know nothing but positions, which can be copied as arrays.
"""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.array_env import ArrayEnv, ArrayTick
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.kernels import kernel

ROWS, COLUMNS = 6, 7
_MOVES = 2  # where a position counts them
_CELL = 60  # pixels
_COLOURS = np.array([(245, 245, 240), (215, 50, 45), (245, 195, 40), (30, 80, 180)], np.uint8)


@kernel
def mover(position: Array) -> int:
    return position[_MOVES] & 1


@kernel
def is_legal(position: Array, column: int) -> bool:
    return not (position[0] | position[1]) >> (7 * column + ROWS - 1) & 1


@kernel
def play(position: Array, column: int, rewards: Array) -> bool:
    """Make a move in place, and write both players' `rewards`. Returns whether the game is over.

    A move into a full column loses, as in PettingZoo.
    """
    seat = mover(position)
    rewards[0] = rewards[1] = 0
    if not is_legal(position, column):
        rewards[seat] = -1
        return True
    # Adding the column's lowest bit carries into its first empty cell.
    position[seat] |= ((position[0] | position[1]) + (1 << 7 * column)) & (63 << 7 * column)
    position[_MOVES] += 1
    for step in (1, 6, 7, 8):  # up, down a diagonal, across, and up a diagonal
        pairs = position[seat] & position[seat] >> step
        if pairs & pairs >> 2 * step:
            rewards[seat], rewards[1 - seat] = 1, -1
            return True
    return position[_MOVES] == ROWS * COLUMNS


@kernel
def observe(position: Array, seat: int, planes: Array, mask: Array) -> None:
    """Write `planes` [6, 7, 2], with the top row and the player's own stones first, and `mask`."""
    own, other = position[seat], position[1 - seat]
    for row in range(ROWS):
        for column in range(COLUMNS):
            bit = 7 * column + ROWS - 1 - row
            planes[row, column, 0], planes[row, column, 1] = own >> bit & 1, other >> bit & 1
    for column in range(COLUMNS):
        mask[column] = is_legal(position, column)


@kernel
def _play_all(positions: Array, actions: Array, moves: Array, rewards: Array, over: Array) -> None:
    for env, position in enumerate(positions):
        column = moves[env, position[_MOVES]] = actions[env, mover(position)]
        over[env] = play(position, column, rewards[env])


@kernel
def _observe_all(
    positions: Array, envs: Array, over: Array, observes: Array, planes: Array, masks: Array
) -> None:
    for env in envs:
        for seat in range(2):
            observes[env, seat] = over[env] or seat == mover(positions[env])
            if observes[env, seat]:
                observe(positions[env], seat, planes[env, seat], masks[env, seat])


@kernel
def play_copies(positions: Array, columns: Array) -> tuple[Array, Array]:
    """For search: the positions [N, 3] after a move in each, and the rewards [N, 2].

    Where the game is over, the number of moves becomes -1.
    """
    after, rewards = positions.copy(), np.empty((len(positions), 2))
    for i, position in enumerate(after):
        if play(position, columns[i], rewards[i]):
            position[_MOVES] = -1
    return after, rewards


@kernel
def observe_movers(positions: Array) -> tuple[Array, Array, Array]:
    """For search: the movers [N], with -1 where the game is over, and their planes and masks."""
    movers, count = np.full(len(positions), -1), 0
    planes = np.empty((len(positions), ROWS, COLUMNS, 2), np.int8)
    masks = np.empty((len(positions), COLUMNS), np.bool_)
    for i, position in enumerate(positions):
        if position[_MOVES] >= 0:
            movers[i] = mover(position)
            observe(position, movers[i], planes[count], masks[count])
            count += 1
    return movers, planes[:count], masks[:count]


class ConnectFour(ArrayEnv):
    possible_agents = ("player_0", "player_1")
    hidden_information = False
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}

    def __init__(self, render_mode: str = "ansi") -> None:
        if render_mode not in self.metadata["render_modes"]:
            raise UsageError(f'render_mode is "ansi" or "rgb_array", not {render_mode!r}.')
        self.render_mode = render_mode
        shapes = {"observation": (ROWS, COLUMNS, 2), MASK: (COLUMNS,)}
        self.observation_space = spaces.Dict(
            {key: spaces.Box(0, 1, shape, np.int8) for key, shape in shapes.items()}
        )
        self.action_space = spaces.Discrete(COLUMNS)

    def start(self, num_envs: int, seed: int) -> None:
        self.positions = np.zeros((num_envs, 3), np.int64)
        self._moves = np.zeros((num_envs, ROWS * COLUMNS + 1), np.int8)
        self._rewards, self._over = np.zeros((num_envs, 2)), np.zeros(num_envs, bool)
        self._observes = np.zeros((num_envs, 2), bool)
        self._planes = np.zeros((num_envs, 2, ROWS, COLUMNS, 2), np.int8)
        self._masks = np.zeros((num_envs, 2, COLUMNS), np.int8)

    def reset(self, envs: Array) -> ArrayTick:
        self.positions[envs] = self._over[envs] = 0
        return self._tick(envs)

    def step(self, actions: Array) -> ArrayTick:
        _play_all(self.positions, actions, self._moves, self._rewards, self._over)
        return self._tick(np.arange(len(actions)))

    def _tick(self, envs: Array) -> ArrayTick:
        _observe_all(self.positions, envs, self._over, self._observes, self._planes, self._masks)
        obs = {"observation": self._planes, MASK: self._masks}
        return ArrayTick(obs, self._rewards, self._over, observes=self._observes)

    def history(self, env: int) -> list[int]:
        """The columns that were played in one environment's game."""
        return self._moves[env, : self.positions[env, _MOVES]].tolist()

    def render(self) -> Any:
        planes = np.zeros((ROWS, COLUMNS, 2), np.int8)
        observe(self.positions[0], 0, planes, np.zeros(COLUMNS, np.int8))
        board: Array = planes @ [1, 2]
        if self.render_mode == "ansi":
            rows = [*np.array([".", "X", "O"])[board], map(str, range(COLUMNS))]
            return "\n".join([*map(" ".join, rows), "(X is player_0)"])
        offsets = np.arange(_CELL) - (_CELL - 1) / 2
        hole = np.hypot(offsets, offsets[:, None]) < 0.42 * _CELL
        return _COLOURS[np.kron(board - 3, hole) + 3]
