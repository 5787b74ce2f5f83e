"""What search needs of a game: its positions as the rows of an array, and moves on many at once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.errors import EnvError, UsageError

Symmetries: TypeAlias = Callable[[Array, Array], Iterable[tuple[Array, Array]]]


@dataclass(frozen=True)
class GameSpec:
    """What an algorithm that searches may know of its game. A checkpoint stores it."""

    num_players: int
    zero_sum: bool
    """Whether the players' rewards always add up to 0."""
    board: Array | None
    """[rows, columns, planes]: where each cell's planes lie in the flattened observation."""
    obs_orders: Array
    """[S, size]: for each symmetry, an index that rearranges the flattened observation."""
    action_orders: Array
    """[S, actions]: the index that goes with it, for a mask or a policy. Row 0 changes nothing."""
    stones_in_a_row: int = 0
    """That many win, unless it is 0. The board's first planes are then the players' stones."""

    @property
    def size(self) -> int:
        """The number of entries in an observation."""
        return int(self.obs_orders.shape[1])

    @staticmethod
    def of(
        num_players: int, observation_size: int, actions: int, zero_sum: bool = False
    ) -> "GameSpec":
        """Return the spec of a game with no board and no symmetries."""
        orders = np.arange(observation_size)[None], np.arange(actions)[None]
        return GameSpec(num_players, zero_sum, None, *orders)


class Turns(NamedTuple):
    """Whose turn it is in N positions, and what the M movers see."""

    movers: Array  # [N], with -1 where the game is over
    observations: Array  # [M, ...]
    masks: Array  # [M, actions]

    def only(self, kept: Array) -> "Turns":
        """Those of the positions where `kept` [N] is true."""
        shown = kept[self.movers >= 0]
        return Turns(self.movers[kept], self.observations[shown], self.masks[shown])


class Simulator(ABC):
    """A game, or a learned model of one, whose positions are the rows of an array."""

    spec: GameSpec
    _work: int | None = None  # of the searches so far, if it looks ahead in running games

    @abstractmethod
    def play(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """Return new positions, rewards [N, P], and [N] whether chance had a part in each."""

    @abstractmethod
    def turns(self, positions: Array) -> Turns:
        """Return who moves in each position, and what the movers see."""

    def play_and_look(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array, Turns]:
        """Return the results of `play`, and the `turns` of the new positions."""
        after, rewards, by_chance = self.play(positions, actions, rng)
        return after, rewards, by_chance, self.turns(after)

    def live(self, envs: Array) -> Array:
        """Return the positions [N, ...] that the environments `envs` are in now."""
        raise UsageError(f"As an environment's simulator, {type(self).__name__} needs live(envs).")

    def rows(self, positions: Sequence[Any]) -> Array:
        """Return the positions [N, ...] that a user gave in the game's own form."""
        return np.asarray(positions)


class Positions(NamedTuple):
    """Some positions of one game, in each of which a player must move."""

    simulator: Simulator
    rows: Array


def refusal(game: str, reason: str, advice: str) -> UsageError:
    return UsageError(f"Search cannot play {game}, because {reason}. {advice}.")


def hidden_information(game: str, reason: str = "it has hidden information") -> UsageError:
    return refusal(game, reason, "Use et.MMD for such games")


def orders_of(
    symmetries: Symmetries | None, cells: Array, size: int, actions: int
) -> tuple[Array, Array]:
    """The orders of a `GameSpec`. `cells` indexes the start of `size` flattened entries."""
    moves = np.arange(actions)
    obs_orders, action_orders = [np.arange(size)], [moves]
    pairs = symmetries(cells.copy(), moves.copy()) if symmetries else ()
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not (isinstance(pair, Sequence) and len(pair) == 2):
            raise EnvError("The game's symmetries() must yield pairs, as in: yield obs, moves")
        new_cells, new_moves = pair
        for name, new, old in (("obs", new_cells, cells), ("moves", new_moves, moves)):
            if np.shape(new) != old.shape or not np.array_equal(_sorted(new), _sorted(old)):
                raise EnvError(
                    f"The game's symmetries() must only rearrange the entries of {name}, and keep "
                    f"its shape {old.shape}."
                )
        obs_orders.append(np.arange(size))
        obs_orders[-1][cells] = new_cells
        action_orders.append(np.asarray(new_moves, np.int64))
    return np.stack(obs_orders), np.stack(action_orders)


def _sorted(values: Any) -> Array:
    return np.sort(values, axis=None)


def cells_of(shape: Iterable[int]) -> Array:
    sides = tuple(shape)
    return np.arange(math.prod(sides)).reshape(sides)


def mirror(board: Array, moves: Array) -> Iterable[tuple[Array, Array]]:
    """For games in which a move is a column."""
    yield board[:, ::-1], moves[::-1]


def square(board: Array, moves: Array) -> Iterable[tuple[Array, Array]]:
    """For games in which a move is a cell of a square board, or else comes after all those."""
    grid = cells_of(board.shape[:2])
    for flip in (1, -1):
        for quarters in range(flip == 1, 4):
            turned, cells = (np.rot90(each[::flip], quarters) for each in (board, grid))
            yield turned, np.concatenate([cells.ravel(), moves[grid.size :]])


# By the name that OpenSpiel and pgx give a game.
SYMMETRIES: dict[str, Symmetries] = {
    "connect_four": mirror,
    **dict.fromkeys(("tic_tac_toe", "othello", "go", "go_9x9", "go_19x19"), square),
}
