"""The outcomes of chance in a game, found by playing one move once for each."""

import gc
import logging
import math
import random
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.envs.game import Game
from everyturn.errors import UsageError
from everyturn.parts.adapters.game import checked_play, checked_turn
from everyturn.parts.simulators.draws import Draws

MOST_OUTCOMES = 100_000
_MOST_DRAWS = 1000  # in one move
_LISTABLE = "Only integers, choice, binomial, shuffle and permutation have outcomes to list"
_GENERATORS = np.random.RandomState, np.random.BitGenerator, random.Random
_SHARED = type, ModuleType, FunctionType, logging.Logger  # a copy of a game leaves these alone


class Outcome(NamedTuple):
    probability: float
    game: Game
    rewards: list[float]


def chance_outcomes(game: Game, action: int | None = None) -> list[Outcome]:
    """List every way in which `action` can turn out, or without one, every start of a game.

    Each outcome has its `probability`, the `game` that results, and the `rewards` of all seats.
    `game` itself stays as it is. A move that draws nothing has one outcome. The game's calls of
    `rng` [declare the outcomes](games.md#list-a-games-tree), and a continuous draw is refused.
    """
    if not isinstance(game, Game):
        raise UsageError(f"chance_outcomes needs an instance of an et.Game, not {game!r:.60}.")
    if action is not None and action not in (legal := list(game.legal_actions())):
        raise UsageError(f"The action {action!r} is not one of the legal ones, {legal!r:.100}.")
    found: list[Outcome] = []
    script: list[int] | None = []
    while script is not None:
        child, rewards = game.copy(), [0.0] * game.num_players
        rng: Any = _Scripted(type(game).__name__, script)
        if action is None:
            child.reset(rng)
        else:
            rewards = checked_play(child, action, rng)
        if len(found) == MOST_OUTCOMES:
            raise rng.too_many()
        found.append(Outcome(math.prod(rng.odds), child, rewards))
        script = rng.next_script()
    return found


def require_declared_chance(game: Game, shape: tuple[int, ...], starts: int = 32) -> None:
    """Outcomes can be listed only if `rng` decides them all, so one seed must give one game."""
    name, advice = type(game).__name__, "Draw only from the rng of reset() and play()."
    inspected: dict[int, Any] = {}

    def played(seed: int, moves: int = 100) -> list[Any]:
        copy, rng, shown = game.copy(), np.random.default_rng(seed), list[Any]()
        copy.reset(rng)
        for _ in range(moves):
            if key := generator_in(copy, inspected):
                raise UsageError(f"{name} keeps a generator in self.{key}. {advice}")
            mover, seen = checked_turn(copy, shape)
            if not seen:
                break
            rewards = checked_play(copy, int(rng.choice([*copy.legal_actions()])), rng)
            shown.append((mover, [each.tobytes() for each in seen.values()], rewards))
        return shown

    if any(played(seed) != played(seed) for seed in range(starts)):
        raise UsageError(
            f"Two games of {name} with the same rng and moves went differently, as with "
            f"random.shuffle or np.random.shuffle. {advice}"
        )


def generator_in(game: Game, inspected: dict[int, Any]) -> str | None:
    """The attribute that holds a random generator, at any depth.

    `inspected` gathers objects by id, so that a table that copies share is read once.
    """
    for key, value in vars(game).items():
        waiting = [value]
        while waiting:
            each = waiting.pop()
            if id(each) in inspected or isinstance(each, _SHARED):
                continue
            # NumPy and torch each have a class of that name.
            if isinstance(each, _GENERATORS) or type(each).__name__ == "Generator":
                return str(key)
            inspected[id(each)] = each
            boxed = isinstance(each, np.ndarray) and each.dtype == object  # gc cannot see in
            waiting += each.ravel().tolist() if boxed else gc.get_referents(each)
    return None


class _Scripted(Draws):
    """Each draw takes the option that the `script` gives, and the first one after its end."""

    def __init__(self, owner: str, script: list[int]) -> None:
        self._owner, self._script = owner, script
        self._counts: list[int] = []  # of each draw's options
        self.odds: list[float] = []

    def next_script(self) -> list[int] | None:
        """That of the next outcome, in depth-first order."""
        for draw in reversed(range(len(self._counts))):
            if self._script[draw] + 1 < self._counts[draw]:
                return [*self._script[:draw], self._script[draw] + 1]
        return None

    def _option(self, count: int) -> int:
        if count > MOST_OUTCOMES or len(self._counts) == _MOST_DRAWS:
            raise self.too_many()
        self._counts.append(count)
        self._script += [0] * (len(self._counts) - len(self._script))
        return self._script[len(self._counts) - 1]

    def _below(self, count: int) -> int:
        self.odds.append(1 / count)
        return self._option(count)

    def _weighted(self, weights: Sequence[float], total: float) -> int:
        possible = [i for i, weight in enumerate(weights) if weight > 0]
        index = possible[self._option(len(possible))]
        self.odds.append(float(weights[index] / total))
        return index

    def shuffle(self, x: Any) -> None:
        if math.factorial(min(len(x), 20)) > MOST_OUTCOMES:
            raise self.too_many()
        super().shuffle(x)

    def _fraction(self) -> float:
        raise UsageError(
            f"{self._owner} makes a continuous draw. {_LISTABLE}. In place of rng.random() < p, "
            "write rng.binomial(1, p)."
        )

    def __getattr__(self, name: str) -> Any:
        raise UsageError(f"{self._owner} calls rng.{name}. {_LISTABLE}.")

    def too_many(self) -> UsageError:
        return UsageError(
            f"One move or start of {self._owner} has more than {MOST_OUTCOMES:,} outcomes, or "
            f"{_MOST_DRAWS:,} draws. Draw each card when it is dealt, in place of shuffling a "
            "deck, and do not draw again until a draw fits."
        )
