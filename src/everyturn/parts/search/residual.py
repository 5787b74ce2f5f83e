"""A small residual network for the positions of a game."""

import numpy as np
import torch
from torch import Tensor, nn

from everyturn.core.models.batches import Batch
from everyturn.core.models.layers import require_modest
from everyturn.errors import UsageError
from everyturn.parts.search.lines import features_of
from everyturn.parts.search.simulator import GameSpec


class ResidualNetwork(nn.Sequential):
    """From `batch["obs"]["observation"]` to features [N, width], like any `model=`.

    Each of the `blocks` has two linear layers. With `channels`, it has two 3x3 convolutions over
    the board instead, and one linear layer follows them all. If the game has `stones_in_a_row`, the
    first layer also sees where each player is close to a line.
    """

    def __init__(self, game: GameSpec, width: int, blocks: int, channels: int = 0) -> None:
        features = features_of(game, dense=not channels)
        board, size = (
            (features[0].board, features[-1].size) if features else (game.board, game.size)
        )
        weights = 2 * blocks * (9 * channels**2 or width**2) + size * (channels or 1) * width
        require_modest(weights, "The residual network", "Choose a smaller width, or fewer blocks.")
        if channels:
            layers = _convolutional(board, size, width, blocks, channels)
        else:
            layers = _dense(size, width, blocks)
        super().__init__(*features, *layers, nn.ReLU())
        self.size, self._is_dense = game.size, type(self) is ResidualNetwork and not channels
        self._alike = _alike(game)

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(batch["obs"]["observation"].reshape(-1, self.size).float())


def _alike(game: GameSpec) -> np.ndarray:
    """[size]: one number for the entries of a plane, and for those that a symmetry swaps."""
    groups, before = game.obs_orders[0].copy(), None
    while not np.array_equal(groups, before):  # type: ignore[arg-type]
        before, groups = groups, groups[game.obs_orders].min(axis=0)
        if game.board is not None:
            groups[game.board] = groups[game.board].min(axis=(0, 1))
    return groups


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(x)


class _Planes(nn.Module):
    """[N, size] to [N, planes, rows, columns], with the planes last in memory, which is fastest.

    Each entry beside the board fills a plane, and so does a 1 that shows where the edges are.
    """

    index: Tensor

    def __init__(self, board: np.ndarray, size: int) -> None:
        super().__init__()
        rest = np.tile(np.setdiff1d(np.arange(size + 1), board), (*board.shape[:2], 1))
        self.register_buffer("index", torch.tensor(np.dstack([board, rest])), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, (0, 1), value=1.0).index_select(1, self.index.flatten())
        return x.unflatten(1, self.index.shape).permute(0, 3, 1, 2)


def _dense(size: int, width: int, blocks: int) -> list[nn.Module]:
    def block() -> nn.Module:
        first, second = (nn.Linear(width, width) for _ in range(2))
        return _Residual(nn.LayerNorm(width), first, nn.ReLU(inplace=True), second)

    stem = nn.Linear(size, width)
    return [stem, nn.ReLU(inplace=True), *(block() for _ in range(blocks))]


def _convolutional(
    board: np.ndarray | None, size: int, width: int, blocks: int, channels: int
) -> list[nn.Module]:
    if board is None:
        raise UsageError(
            "channels needs an observation of [rows, columns, planes], and this game has none."
        )
    planes = _Planes(board, size)
    rows, columns, inputs = planes.index.shape
    layers = [planes, nn.Conv2d(inputs, channels, 3, padding=1), nn.ReLU(inplace=True)]
    for _ in range(blocks):
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        layers += [_Residual(first, nn.ReLU(inplace=True), second), nn.ReLU(inplace=True)]
    return [*layers, nn.Flatten(), nn.Linear(rows * columns * channels, width)]
