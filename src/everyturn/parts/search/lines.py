"""Features of a board on which stones in a row win. A dense network is slow to learn them."""

from typing import Any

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


class BySeat(nn.Module):
    """After `threats`: the players' planes in the order of their seats, and then the mover's seat.

    Who began decides what a threat is worth. With the mover's planes first, a network would learn
    that anew for each seat. The seat is taken to be the number of stones modulo the players. Where
    it is not, the planes are only rearranged, and nothing is lost.
    """

    stones: Tensor
    seats: Tensor
    orders: Tensor

    def __init__(self, threats: WithThreats) -> None:
        super().__init__()
        (players, cells), board = threats.shape, threats.board
        orders = np.tile(np.arange(threats.size), (players, 1))
        for planes in (board[..., :players], *np.split(board[..., -2 * players :], 2, axis=2)):
            for seat in range(players):
                orders[seat, planes] = np.roll(planes, seat, axis=2)
        seats = torch.eye(players).repeat(cells + 1, 1)
        tables = {"stones": threats.stones, "seats": seats, "orders": torch.tensor(orders)}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)
        self.size = threats.size + players

    def forward(self, x: Tensor) -> Tensor:
        seat = self.seats[(x.index_select(1, self.stones) > 0).sum(1)]
        turned = x
        for place in range(1, len(self.orders)):
            moved = x.index_select(1, self.orders[place])
            turned = moved.where(seat[:, place, None] > 0, turned)
        return torch.cat([turned, 2 * seat - 1], dim=1)


class WithColumns(nn.Module):
    """For stones that fall to the last row: after `threats`, six numbers a player for each column.

    Four are its planes on the two lowest empty cells. Two say whether it has a threat in an even
    or an odd row. A threat or a chance just above another player's threat is seldom reached, so
    it does not count.
    """

    stones: Tensor

    def __init__(self, threats: WithThreats, size: int) -> None:
        super().__init__()
        players, (rows, columns, _) = threats.shape[0], threats.board.shape
        self.shape, self.size = (players, rows, columns), size + 6 * players * columns
        self.span = threats.size - 2 * players * rows * columns, threats.size
        self.register_buffer("stones", threats.stones, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        before, planes, after = x.tensor_split(self.span, dim=1)
        chances, threats = (each.reshape(-1, *self.shape) for each in planes.chunk(2, dim=1))
        stones = (x.index_select(1, self.stones) > 0).float().view(-1, *self.shape)
        empty = (1 - stones.sum(1, keepdim=True)).relu()
        lowest = (empty - _below(empty)).relu()
        reached = (_below(threats.sum(1, keepdim=True) - threats) == 0).float()
        found = [(y * at).sum(2) for at in (lowest, _below(lowest)) for y in (chances, threats)]
        found += [(threats * reached)[:, :, row::2].amax(2) for row in (0, 1)]
        parts = before, chances * reached, threats, after, *found
        return torch.cat([each.flatten(1) for each in parts], dim=1)


def _below(planes: Tensor) -> Tensor:
    """[N, planes, rows, columns]: what lies under each cell, and 0 under the last row."""
    return torch.cat([planes[:, :, 1:], torch.zeros_like(planes[:, :, :1])], dim=2)


def features_of(game: GameSpec, dense: bool) -> list[Any]:
    """The layers that a network begins with. Convolutions take only planes."""
    if not game.stones_in_a_row:
        return []
    threats = WithThreats(game)
    if not dense:
        return [threats]
    seats, (rows, columns, _) = BySeat(threats), threats.board.shape
    falls = rows > 1 and game.action_orders.shape[1] == columns
    return [threats, seats, *([WithColumns(threats, seats.size)] if falls else [])]
