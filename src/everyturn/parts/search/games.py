"""What an actor that searches is shown of the games in which it must move."""

from collections.abc import Callable
from dataclasses import dataclass

from everyturn.core.spaces.layout import Array
from everyturn.parts.search.gumbel import SearchResult


@dataclass(frozen=True)
class Games:
    numbers: Array
    """[N]: tells the games of a run apart."""
    lengths: Array
    """[N]: the moves so far."""
    search: Callable[[int], SearchResult]
    """Gumbel search with so many simulations, for which the network gives [N, actions + players].

    Those are logits, and then each player's value, from the mover on in the order of seats.
    A network whose `tie_gamma` is below 1 gives each player's tie value after those.
    """
