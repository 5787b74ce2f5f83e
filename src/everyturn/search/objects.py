"""Simulators whose positions are Python objects: OpenSpiel's states, and a user's games."""

import itertools
import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from everyturn.envs.adapters.game import GameAdapter, checked_play, checked_turn
from everyturn.envs.adapters.openspiel import OpenSpielAdapter, resolve_chance
from everyturn.envs.game import Game
from everyturn.errors import EnvError, UsageError
from everyturn.search.simulator import (
    SYMMETRIES,
    GameSpec,
    Simulator,
    Turns,
    cells_of,
    hidden_information,
    orders_of,
    refusal,
)
from everyturn.spaces.layout import Array, objects
from everyturn.spaces.masks import MASK


class _ObjectSimulator(Simulator):
    @abstractmethod
    def _child(self, position: Any, action: int, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        """One row of `play`."""

    @abstractmethod
    def _turn(self, position: Any) -> tuple[int, dict[str, Array] | None]:
        """The mover and what it observes, or -1 and None where the game is over."""

    def play(
        self, positions: Array, actions: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        rows = [self._child(*pair, rng) for pair in zip(positions, actions.tolist(), strict=True)]
        children, rewards, by_chance = zip(*rows, strict=True)
        return objects(children), np.array(rewards), np.array(by_chance)

    def turns(self, positions: Array) -> Turns:
        turns = [self._turn(each) for each in positions]
        observations = np.array([seen["observation"] for _, seen in turns if seen])
        masks = np.array([seen[MASK] for _, seen in turns if seen], bool)
        movers = np.array([mover for mover, _ in turns], np.int64)
        return Turns(movers, observations, masks.reshape(-1, self.spec.action_orders.shape[1]))


class OpenSpielSimulator(_ObjectSimulator):
    def __init__(self, adapters: Sequence[OpenSpielAdapter]) -> None:
        self._adapters, game = adapters, adapters[0].env
        kind = game.get_type()
        name = kind.short_name
        if kind.dynamics.name != "SEQUENTIAL":
            raise hidden_information(name, "its players move simultaneously")
        if kind.information.name != "PERFECT_INFORMATION":
            raise hidden_information(name)
        if kind.chance_mode.name == "SAMPLED_STOCHASTIC":
            raise refusal(name, "a copy would know its future random draws", "Use et.PPO")
        size = adapters[0].spaces("player_0")[0]["observation"].shape[0]  # type: ignore[index]
        shape = () if kind.provides_information_state_tensor else game.observation_tensor_shape()
        board = cells_of(shape).transpose(1, 2, 0) if len(shape) == 3 else None
        symmetries = None if board is None else SYMMETRIES.get(name)
        cells = np.arange(size) if board is None else board
        orders = orders_of(symmetries, cells, size, game.num_distinct_actions())
        self.spec = GameSpec(game.num_players(), kind.utility.name == "ZERO_SUM", board, *orders)

    def live(self, envs: Array) -> Array:
        return objects([self._adapters[env].position for env in envs.tolist()])

    def rows(self, positions: Sequence[Any]) -> Array:
        game = str(self._adapters[0].env)
        for each in positions:
            if not hasattr(each, "get_game") or str(each.get_game()) != game:
                raise UsageError(f"All positions must be states of {game}, unlike {each!r:.60}.")
            if each.is_chance_node():
                raise UsageError("Chance moves next in this position. Apply an outcome first.")
        return objects(positions)

    def _child(self, position: Any, action: int, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        child = position.child(action)
        if by_chance := child.is_chance_node():
            resolve_chance(child, rng)
        rewards = [
            now - then for now, then in zip(child.returns(), position.returns(), strict=True)
        ]
        return child, rewards, by_chance

    def _turn(self, position: Any) -> tuple[int, dict[str, Array] | None]:
        seat = position.current_player()
        return (seat, self._adapters[0].observe(position, seat)) if seat >= 0 else (-1, None)


class GameSimulator(_ObjectSimulator):
    def __init__(self, adapters: Sequence[GameAdapter]) -> None:
        self._adapters, self._shape, game = adapters, adapters[0].shape, adapters[0].env
        cells = cells_of(self._shape)
        orders = orders_of(game.symmetries, cells, cells.size, game.num_actions)
        board = cells if cells.ndim == 3 else None
        self.spec = GameSpec(game.num_players, bool(game.zero_sum), board, *orders)

    def live(self, envs: Array) -> Array:
        return objects([self._adapters[env].env for env in envs.tolist()])

    def rows(self, positions: Sequence[Any]) -> Array:
        kind = type(self._adapters[0].env)
        for each in positions:
            if not isinstance(each, kind):
                raise UsageError(f"All positions must be a {kind.__name__}, unlike {each!r:.60}.")
        return objects(positions)

    def _child(self, position: Any, action: int, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        child, before = position.copy(), rng.bit_generator.state
        return child, checked_play(child, action, rng), rng.bit_generator.state != before

    def _turn(self, position: Any) -> tuple[int, dict[str, Array] | None]:
        return checked_turn(position, self._shape)

    def require_fair_copies(self, starts: int = 32, moves: int = 100) -> None:
        """Deal some games. Those that look alike must stay alike under the same moves and draws."""
        dealt: dict[Any, Game] = {}
        for seed in range(starts):
            game, rng = self._dealt(seed)
            alike, name = [game, dealt.setdefault(self._view(game), game)], type(game).__name__
            for _ in range(moves):
                _require_no_generator(game := alike[0])
                if not (legal := list(game.legal_actions())):
                    break
                move, other = rng.choice(legal, 2).tolist()
                draws, view = rng.integers(2**31), self._view(game)
                results = [self._child(each, move, np.random.default_rng(draws)) for each in alike]
                if self._view(game) != view:
                    raise EnvError(f"A move on the result of {name}.copy() changed the original.")
                if len({(self._view(child), *paid) for child, paid, _ in results}) > 1:
                    raise hidden_information(
                        name,
                        "two games that looked alike went on differently. It hides something from "
                        "its observation, or draws from another generator than the rng of play()",
                    )
                alike = [child for child, *_ in results]
                # Another move or draw that leaves the same view may have left a secret.
                sibling, _, by_chance = self._child(game, other, rng)
                if (by_chance or other != move) and self._view(sibling) == self._view(alike[0]):
                    alike[2:] = [sibling]

    def require_true_symmetries(self, starts: int = 4, moves: int = 100) -> None:
        """Play games beside their images, where the start is symmetric and until chance moves."""
        orders = list(zip(self.spec.obs_orders, self.spec.action_orders, strict=True))
        for seed, number in itertools.product(range(starts), range(1, len(orders))):
            (game, rng), order = self._dealt(seed), orders[number]
            image = game
            for _ in range(moves if self._view(game, *order) == self._view(game) else 0):
                if not (legal := list(game.legal_actions())):
                    break
                move = int(rng.choice(legal))
                game, paid, by_chance = self._child(game, move, rng)
                image, repaid, _ = self._child(image, order[1].tolist().index(move), rng)
                if by_chance:
                    break
                if self._view(game, *order) != self._view(image) or not np.allclose(paid, repaid):
                    raise EnvError(
                        f"Symmetry {number} of {type(game).__name__}.symmetries() does not hold: "
                        "the rearranged moves did not lead to the rearranged position with the "
                        "same rewards. Rearrange obs and moves in the same way."
                    )

    def _dealt(self, seed: int) -> tuple[Game, np.random.Generator]:
        game, rng = copy_of(self._adapters[0].env), np.random.default_rng(seed)
        game.reset(rng)
        return game, rng

    def _view(self, game: Game, cells: Any = ..., moves: Any = ...) -> tuple[Any, ...]:
        """What the mover sees, rearranged by the orders of a symmetry if they are given."""
        mover, seen = self._turn(game)
        if not seen:
            return (mover,)
        return mover, seen["observation"].ravel()[cells].tobytes(), seen[MASK][moves].tobytes()


def copy_of(game: Game) -> Game:
    name, advice = type(game).__name__, "Give it a copy() method that returns one, or use et.PPO"
    try:
        other = game.copy()
    except Exception as error:
        raise refusal(name, f"it cannot be copied ({error})", advice) from error
    if other is game or not isinstance(other, Game):
        raise refusal(name, "its copy() gave no new game", advice)
    return other


def _require_no_generator(game: Game) -> None:
    for key, value in vars(game).items():
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            reason = f"a copy of its generator self.{key} would know its future draws"
            raise refusal(type(game).__name__, reason, "Draw from the rng of play() instead")
