"""Connect Four, with PettingZoo's observations, actions, rewards and agent names.

Each player's stones are a bitboard. Bit `7 * column + height` is a cell, and the seventh bit of
each column stays empty, so that no line wraps around.
"""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces

import everyturn as et

ROWS, COLUMNS = 6, 7
_PER_WORD = 21  # moves of three bits
_CELL = 60  # pixels
_COLOURS = np.array([(245, 245, 240), (215, 50, 45), (245, 195, 40), (30, 80, 180)], np.uint8)


@et.compiled
class ConnectFour(et.Game):
    stones: np.ndarray
    columns: np.ndarray  # those that were played
    moves: int
    won: bool

    num_players, num_actions, max_moves = 2, COLUMNS, ROWS * COLUMNS
    zero_sum, hidden_information, stones_in_a_row = True, False, 4
    observation_space = spaces.Box(0, 1, (ROWS, COLUMNS, 2), np.int8)
    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}
    copies: Sequence[Self]

    def __init__(self, render_mode: str = "ansi") -> None:
        if render_mode not in self.metadata["render_modes"]:
            raise et.UsageError(f'render_mode is "ansi" or "rgb_array", not {render_mode!r}.')
        self.render_mode = render_mode
        self.stones, self.columns = np.zeros(2, int), np.zeros(2, int)

    def reset(self, rng: Any) -> None:
        self.mover, self.moves, self.won = 0, 0, False
        self.stones[0] = self.stones[1] = self.columns[0] = self.columns[1] = 0

    def has_room(self, column: int) -> bool:
        return not (self.stones[0] | self.stones[1]) >> (7 * column + ROWS - 1) & 1

    def legal_actions(self) -> Iterator[int]:
        for column in range(0 if self.won else COLUMNS):
            if self.has_room(column):
                yield column

    def play(self, action: int, rng: Any) -> tuple[int, int]:
        seat, taken = self.mover, self.stones[0] | self.stones[1]
        # Adding the column's lowest bit carries into its first empty cell.
        self.stones[seat] |= (taken + (1 << 7 * action)) & (63 << 7 * action)
        self.columns[self.moves // _PER_WORD] |= action << 3 * (self.moves % _PER_WORD)
        self.mover, self.moves = 1 - seat, self.moves + 1
        for step in (1, 6, 7, 8):  # up, down a diagonal, across, and up a diagonal
            pairs = self.stones[seat] & self.stones[seat] >> step
            if pairs & pairs >> 2 * step:
                self.won = True
                return 1 - 2 * seat, 2 * seat - 1
        return 0, 0

    def observe(self, out: np.ndarray) -> None:
        self.show(self.mover, out)

    def show(self, seat: int, planes: np.ndarray) -> None:
        """Write `planes` [6, 7, 2], with the top row and the player's own stones first."""
        own, other = int(self.stones[seat]), int(self.stones[1 - seat])
        for row in range(ROWS):
            for column in range(COLUMNS):
                bit = 7 * column + ROWS - 1 - row
                planes[row, column, 0], planes[row, column, 1] = own >> bit & 1, other >> bit & 1

    def final_observation(self, seat: int) -> dict[str, Any]:
        planes, mask = np.zeros((ROWS, COLUMNS, 2), np.int8), np.zeros(COLUMNS, np.int8)
        self.show(seat, planes)
        for column in range(COLUMNS):
            mask[column] = self.has_room(column)
        return {"observation": planes, "action_mask": mask}

    def symmetries(self, obs: Any, moves: Any) -> Iterator[tuple[Any, Any]]:
        yield obs[:, ::-1], moves[::-1]

    def history(self, env: int) -> list[int]:
        """The columns that were played in one copy's game."""
        game = self.copies[env]
        words = game.columns.tolist()
        return [words[i // _PER_WORD] >> 3 * (i % _PER_WORD) & 7 for i in range(game.moves)]

    def render(self) -> Any:
        board = self.final_observation(0)["observation"] @ [1, 2]
        if self.render_mode == "ansi":
            rows = [*np.array([".", "X", "O"])[board], map(str, range(COLUMNS))]
            return "\n".join([*map(" ".join, rows), "(X is player_0)"])
        offsets = np.arange(_CELL) - (_CELL - 1) / 2
        hole = np.hypot(offsets, offsets[:, None]) < 0.42 * _CELL
        return _COLOURS[np.kron(board - 3, hole) + 3]
