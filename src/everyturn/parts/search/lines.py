"""Features of a board on which stones in a row win. A dense network is slow to learn them."""

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.models.layers import require_modest
from everyturn.core.spaces.layout import Array
from everyturn.parts.search.simulator import GameSpec, cells_of

_VECTOR = 16  # numbers. A product is quickest with whole vectors of lines.


def lines_on(rows: int, columns: int, length: int) -> Array:
    """[lines, length]: the cells of each run across, down or along a diagonal."""
    row, column = np.divmod(cells_of((rows * columns, 1)), columns)
    steps, found = np.arange(length), []
    for down, across in ((0, 1), (1, 0), (1, 1), (1, -1)):
        ys, xs = row + down * steps, column + across * steps
        inside = ((ys < rows) & (xs >= 0) & (xs < columns)).all(axis=1)
        found.append((ys * columns + xs)[inside])
    return np.concatenate(found)


class WithThreats(nn.Module):
    """[N, size] to [N, self.size]: the observation, and then two planes for each player.

    On each empty cell, the first counts the player's lines through it that lack at most two stones
    and that nobody has blocked. The second marks the cells that would complete a line.
    `board` [rows, columns, planes] is where all planes lie in the result.
    """

    stones: Tensor
    members: Tensor
    crossing: Tensor

    def __init__(self, game: GameSpec) -> None:
        super().__init__()
        assert game.board is not None
        (rows, columns, _), players, size = game.board.shape, game.num_players, game.size
        self.length, self.shape = game.stones_in_a_row, (players, rows * columns)
        lines = lines_on(rows, columns, self.length)
        remedy = "Leave out the game's stones_in_a_row."
        require_modest(2 * len(lines) * rows * columns, "The table of the board's lines", remedy)
        members = torch.zeros(len(lines) + -len(lines) % _VECTOR, rows * columns)
        members.scatter_(1, torch.tensor(lines), 1.0)
        stones = torch.tensor(game.board[..., :players].transpose(2, 0, 1).ravel())
        tables = {"stones": stones, "members": members, "crossing": members.T.contiguous()}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        added = size + cells_of((2 * players, rows, columns)).transpose(1, 2, 0)
        self.board, self.size = np.dstack([game.board, added]), size + added.size

    def forward(self, x: Tensor) -> Tensor:
        players, cells = self.shape
        # A stone is above 0 and an empty cell is not, also once a plane is standardised.
        stones = (x.index_select(1, self.stones) > 0).float().view(-1, cells)
        counts = (stones @ self.crossing).view(-1, players, len(self.members))
        unblocked = counts - self.length * (counts.sum(1, keepdim=True) - counts)
        near = torch.cat([(unblocked + (k - self.length)).clamp(0, 1) for k in (3, 2)], dim=1)
        through = (near.flatten(0, 1) @ self.members).view(-1, 2 * players, cells)
        through = through * (1 - stones.view(-1, players, cells).sum(1, keepdim=True)).relu()
        chances, threats = through.flatten(1).chunk(2, dim=1)
        return torch.cat([x, 0.5 * chances, 2 * threats.clamp(max=1)], dim=1)
