"""Simulators whose positions are Python objects: OpenSpiel's states, and a user's games."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from everyturn.core.spaces.layout import Array, objects
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.adapters.game import GameAdapter, checked_turn
from everyturn.parts.adapters.openspiel import OpenSpielAdapter, resolve_chance
from everyturn.parts.search.simulator import (
    SYMMETRIES,
    GameSpec,
    Simulator,
    Turns,
    cells_of,
    hidden_information,
    orders_of,
    refusal,
)
from everyturn.parts.search.trials import (
    child_of,
    require_declaration,
    require_within_limit,
    spec_of,
)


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
        self.spec = spec_of(game, self._shape)

    def live(self, envs: Array) -> Array:
        adapters = [self._adapters[env] for env in envs.tolist()]
        for each in adapters:  # real games reach positions that no trial game did
            require_within_limit(each.env, each.moves)
            if each.env.hidden_information is None and each.has_drawn():
                require_declaration(each.env)
        return objects([each.env for each in adapters])

    def rows(self, positions: Sequence[Any]) -> Array:
        kind = type(self._adapters[0].env)
        for each in positions:
            if not isinstance(each, kind):
                raise UsageError(f"All positions must be a {kind.__name__}, unlike {each!r:.60}.")
        return objects(positions)

    def _child(self, position: Any, action: int, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        return child_of(position, action, rng)

    def _turn(self, position: Any) -> tuple[int, dict[str, Array] | None]:
        return checked_turn(position, self._shape)
