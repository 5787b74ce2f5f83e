"""OpenSpiel games, played directly on `pyspiel` states."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.adapter import Adapter, Agent, Answer
from everyturn.core.envs.time_limits import at_horizon
from everyturn.core.spaces.layout import Array, Space, Tree
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, require, suggest


def load_game(name: str, **parameters: Any) -> Any:
    """`name` may carry parameters, as in "goofspiel(num_cards=4)"."""
    pyspiel = require("pyspiel", "openspiel")
    short_name = name.partition("(")[0]
    if "python_" in name or short_name not in pyspiel.registered_names():
        require("open_spiel.python.games", "openspiel")  # registers those written in Python
    known = pyspiel.registered_names()
    if short_name not in known:
        raise UsageError(f"OpenSpiel has no game {short_name!r}. {suggest(short_name, known)}")
    try:
        given = pyspiel.game_parameters_from_string(name)
        del given["name"]
        return pyspiel.load_game(short_name, given | parameters)
    except (pyspiel.SpielError, TypeError, ValueError) as error:
        raise UsageError(f"OpenSpiel cannot load {name!r}: {error}") from None


class OpenSpielAdapter(Adapter):
    """`env` is a game. Chance moves are resolved within a tick; `position` is the live state."""

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        super().__init__(env, keep_infos)
        kind = env.get_type()
        if kind.dynamics.name == "MEAN_FIELD":
            raise UsageError(f"{kind.short_name} is a mean-field game, which is not supported.")
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise UsageError(f"OpenSpiel's {kind.short_name} has no tensor for a policy to read.")
        self._players = [f"player_{seat}" for seat in range(env.num_players())]
        # The information state remembers the history, which the observation may not.
        self._tensor = (
            "information_state" if kind.provides_information_state_tensor else "observation"
        )
        self._adds_seat = not _shows_seat(env, self._tensor)
        self._parameters = _parameters_of(env)
        self._seedable = self._parameters is not None and _reseeded(self._parameters, 0) is not None
        self._rng = np.random.default_rng()
        self.position: Any = None

    @property
    def agents(self) -> list[Agent]:
        return list(self._players)

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        size = getattr(self.env, f"{self._tensor}_tensor_size")()
        size += len(self._players) * self._adds_seat
        moves = self.env.num_distinct_actions()
        tensor = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        obs = spaces.Dict({"observation": tensor, MASK: spaces.Box(0, 1, (moves,), np.int8)})
        return obs, spaces.Discrete(moves)

    def observe(self, position: Any, seat: int) -> dict[str, Array]:
        """What the player in `seat` sees of any state of this game."""
        tensor = getattr(position, f"{self._tensor}_tensor")(seat)
        if self._adds_seat:
            tensor += [float(seat == other) for other in range(len(self._players))]
        mask = np.zeros(self.env.num_distinct_actions(), np.int8)
        mask[position.legal_actions(seat)] = 1
        return {"observation": np.array(tensor, np.float32), MASK: mask}

    def reset(self, seed: int | None) -> Answer:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        if self._seedable:  # its generator can be seeded only by loading it again
            parameters = _reseeded(self._parameters, int(self._rng.integers(2**30)))
            self.env = require("pyspiel", "openspiel").load_game(parameters.pop("name"), parameters)
        self.position = self.env.new_initial_state()
        self._paid = [0.0] * len(self._players)
        return self._answer()

    def step(self, actions: dict[Agent, Tree]) -> Answer:
        if self.position.is_simultaneous_node():
            self.position.apply_actions([int(actions.get(player, 0)) for player in self._players])
        else:
            (action,) = actions.values()
            self.position.apply_action_with_legality_check(int(action))
        return self._answer()

    def _answer(self) -> Answer:
        position = self.position
        resolve_chance(position, self._rng)
        # `rewards()` repeats across chance nodes; the change in `returns()` does not.
        before, self._paid = self._paid, position.returns()
        changes = zip(self._players, self._paid, before, strict=True)
        rewards: dict[Agent, Any] = {player: now - then for player, now, then in changes}
        over = position.is_terminal()
        seats = range(len(self._players)) if over else _movers(position)
        obs: dict[Agent, Tree] = {
            self._players[seat]: self.observe(position, seat) for seat in seats
        }
        return Answer(obs, {}, rewards, {}, over, terminated=not (over and at_horizon(position)))

    def state(self, _: None = None) -> Any:
        return None

    def render(self) -> str:
        """The board as the player to move may see it."""
        position, kind = self.position, self.env.get_type()
        seat = position.current_player()
        if kind.information.name != "PERFECT_INFORMATION" and seat >= 0:
            if kind.provides_information_state_string:
                return position.information_state_string(seat)
            if kind.provides_observation_string:
                return position.observation_string(seat)
        return str(position)


def resolve_chance(position: Any, rng: np.random.Generator) -> None:
    while position.is_chance_node():
        results, odds = zip(*position.chance_outcomes(), strict=True)
        bounds = [*itertools.accumulate(odds)]
        position.apply_action(results[bisect.bisect(bounds, rng.random() * bounds[-1])])


def _movers(position: Any) -> list[int]:
    if not position.is_simultaneous_node():
        return [position.current_player()]
    return [seat for seat in range(position.num_players()) if position.legal_actions(seat)]


def _parameters_of(game: Any) -> Any:
    """The name and parameters that load `game` again; None if it was built from other data."""
    kind, parameters = game.get_type(), game.get_parameters()
    registered = kind.short_name in require("pyspiel", "openspiel").registered_names()
    if registered and (kind.default_loadable or "game" in parameters):
        return parameters | {"name": kind.short_name}
    return None


def _reseeded(parameters: dict[str, Any], seed: int) -> Any:
    """`parameters` with `seed` mixed into the game's `rng_seed`; None if it has none."""
    if isinstance(parameters.get("game"), dict):  # a transformation of another game
        inner = _reseeded(parameters["game"], seed)
        return inner and parameters | {"game": inner}
    if parameters["name"] not in _games_with_generators():
        return None
    return parameters | {"rng_seed": (seed + parameters.get("rng_seed", 0)) % 2**30}


@functools.cache
def _games_with_generators() -> set[str]:
    kinds = require("pyspiel", "openspiel").registered_games()
    return {kind.short_name for kind in kinds if "rng_seed" in kind.parameter_specification}


_SEAT_SHOWN: dict[str, bool] = {}  # by the name and parameters of a game


def _shows_seat(game: Any, tensor: str) -> bool:
    if _parameters_of(game) is None:
        return _seats_differ(game, tensor)
    if (name := str(game)) not in _SEAT_SHOWN:
        _SEAT_SHOWN[name] = _seats_differ(game, tensor)
    return _SEAT_SHOWN[name]


def _seats_differ(game: Any, tensor: str) -> bool:
    """Whether the entries that never change for a player tell the players apart."""
    seats = range(game.num_players())
    seen = np.array(
        [[getattr(at, f"{tensor}_tensor")(seat) for seat in seats] for at in _positions(game)]
    )
    steady = (seen == seen[0]).all(axis=(0, 1))
    return (
        len(np.unique(seen[0][:, steady], axis=0)) == len(seats)
        if steady.any()
        else len(seats) == 1
    )


def _positions(game: Any, plays: int = 12, moves: int = 30) -> Iterator[Any]:
    """The positions of a few random games, the same ones each time."""
    rng = np.random.default_rng(0)
    for _ in range(plays):
        position = game.new_initial_state()
        for _ in range(moves):
            resolve_chance(position, rng)
            yield position
            if position.is_terminal():
                break
            if position.is_simultaneous_node():
                legal = (position.legal_actions(seat) or [0] for seat in range(game.num_players()))
                position.apply_actions([int(rng.choice(each)) for each in legal])
            else:
                position.apply_action(int(rng.choice(position.legal_actions())))
