"""The public protocol for a turn-based game that can be copied, and so searched."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from everyturn.core.spaces.layout import Array


class Game(ABC):
    """The base class of [your own turn-based game](games.md#your-own-game), which search can copy.

    An instance is one position. For search, the game must hide nothing, and must draw each chance
    event from `rng` at the moment when it is revealed. A copy of a deck that was shuffled in
    advance would show the search the future.
    """

    num_players: int = 2
    num_actions: int
    zero_sum: bool = False
    """Set it if the rewards of each move add up to 0. Two players then learn faster."""
    hidden_information: bool | None = None
    """Whether the position holds anything that `observation()` does not show the mover, such as
    another player's cards. Search refuses such a game, and one that draws at random unless this is
    `False`.
    """
    max_moves: int | None = None
    """With search, a game that is not over after this many moves is an error. By default the limit
    is 1,000, and a game whose players can stall is refused before training.
    """
    stones_in_a_row: int | None = None
    """Set it if so many stones across, down or along a diagonal win. The board must begin with one
    plane for each player, which has 1 on that player's stones and 0 elsewhere. AlphaZero then
    learns faster.
    """
    mover: int = 0
    """The seat of the player to move, from 0. A player may move several times in a row."""

    @abstractmethod
    def reset(self, rng: np.random.Generator) -> None:
        """Set up a new game."""

    @abstractmethod
    def legal_actions(self) -> Iterable[int]:
        """The actions that the mover may take, each once. The game is over if there are none."""

    @abstractmethod
    def play(self, action: int, rng: np.random.Generator) -> Sequence[float] | None:
        """Make a move. Returns a reward for each seat, or None if nobody is paid."""

    @abstractmethod
    def observation(self) -> Any:
        """The position as the mover sees it: an array, and [rows, columns, planes] for a board."""

    def information_state(self) -> Hashable | None:
        """All that the mover has seen and done in this game, such as a string, or else None.

        Two positions give equal values exactly if their mover cannot tell them apart.
        """
        return None

    def symmetries(self, obs: Array, moves: Array) -> Iterable[tuple[Array, Array]]:
        """Rearrangements of an observation and of an array by action that leave the rules alone."""
        return ()

    def copy(self) -> Self:
        """Search makes one copy per simulation, so a faster method than this one pays off."""
        return copy.deepcopy(self)
