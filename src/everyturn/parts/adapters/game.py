"""A user's `Game` as an environment. Search reads and moves its copies with the same checks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.adapter import Adapter, Agent, Answer
from everyturn.core.envs.game import Game
from everyturn.core.spaces.layout import Array, Space, Tree
from everyturn.core.spaces.masks import MASK
from everyturn.errors import EnvError


class GameAdapter(Adapter):
    def __init__(self, env: Game, keep_infos: bool = True) -> None:
        super().__init__(env, keep_infos)
        require_settings(env)
        self._players = [f"player_{seat}" for seat in range(env.num_players)]
        self._rng = np.random.default_rng()
        self.moves, self._undrawn = 0, progress_of(self._rng)  # of the game that is being played
        env.reset(np.random.default_rng(0))
        self.shape = _observation(env).shape

    @property
    def agents(self) -> list[Agent]:
        return list(self._players)

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        seen = spaces.Box(-np.inf, np.inf, self.shape, np.float32)
        return game_spaces(seen, self.env.num_actions)

    def reset(self, seed: int | None) -> Answer:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.moves, self._undrawn = 0, progress_of(self._rng)
        self.env.reset(self._rng)
        if (answer := self._answer([])).over:
            raise _broken(self.env, "legal_actions() is empty after reset()")
        return answer

    def step(self, actions: dict[Agent, Tree]) -> Answer:
        (action,) = actions.values()
        self.moves += 1
        return self._answer(checked_play(self.env, int(action), self._rng))

    def has_drawn(self) -> bool:
        """Whether chance has had a part in the game that is being played."""
        return progress_of(self._rng) != self._undrawn

    def _answer(self, rewards: list[float]) -> Answer:
        seat, seen = checked_turn(self.env, self.shape)
        obs: dict[Agent, Tree] = {self._players[seat]: seen} if seen else {}
        paid: dict[Agent, Any] = dict(zip(self._players, rewards, strict=False))
        return Answer(obs, {}, paid, {}, not seen, terminated=True)

    def render(self) -> str | None:
        return None if type(self.env).__str__ is object.__str__ else str(self.env)


def require_settings(game: Game) -> None:
    for name in ("num_players", "num_actions"):
        if not _within(count := getattr(game, name, None), 1, np.inf):
            raise _broken(game, f"{name} is {count!r}, not a whole number above 0")
    if not (game.max_moves is None or _within(game.max_moves, 1, np.inf)):
        raise _broken(game, f"max_moves is {game.max_moves!r}, not a whole number above 0")
    if not isinstance(game.hidden_information, bool | np.bool_ | None):
        raise _broken(game, f"hidden_information is {game.hidden_information!r}, not a bool")


def game_spaces(seen: Space, moves: int) -> tuple[Space, Space]:
    """A player's observation space and action space, for a game whose `observation()` is `seen`."""
    obs = spaces.Dict({"observation": seen, MASK: spaces.Box(0, 1, (moves,), np.int8)})
    return obs, spaces.Discrete(moves)


def checked_turn(game: Game, shape: tuple[int, ...]) -> tuple[int, dict[str, Array] | None]:
    """The mover and what it observes, or -1 and None where the game is over."""
    if not isinstance(given := game.legal_actions(), Iterable):
        raise _broken(game, f"legal_actions() gave {given!r:.60}, not a list. At the end, give []")
    if not (legal := list(given)):
        return -1, None
    if not all(_within(each, 0, game.num_actions) for each in legal):
        raise _broken(game, f"legal_actions() gave {legal!r:.60}, not actions below num_actions")
    if len(set(legal)) < len(legal):
        raise _broken(game, f"legal_actions() gave {legal!r:.60}. List each once, and give no mask")
    if not _within(game.mover, 0, game.num_players):
        raise _broken(game, f"mover is {game.mover!r}, not a seat below num_players")
    if (seen := _observation(game)).shape != shape:
        raise _broken(game, f"observation() changed its shape from {shape} to {seen.shape}")
    mask = np.zeros(game.num_actions, np.int8)
    mask[legal] = 1
    return int(game.mover), {"observation": seen, MASK: mask}


def checked_play(game: Game, action: int, rng: np.random.Generator) -> list[float]:
    if (given := game.play(action, rng)) is None:
        return [0.0] * game.num_players
    if (rewards := _numbers(game, "play()", given, np.float64)).shape != (game.num_players,):
        raise _broken(game, f"play() gave {given!r:.60}, not None or one reward for each player")
    if game.zero_sum and abs(rewards.sum()) > 1e-6 * abs(rewards).max():
        raise _broken(game, f"zero_sum is set, but the rewards {given!r:.60} do not add up to 0")
    return rewards.tolist()


def progress_of(rng: np.random.Generator) -> Any:
    """A value that changes whenever `rng` draws, or spawns another generator."""
    bits: Any = rng.bit_generator
    return bits.state, bits.seed_seq.n_children_spawned


def _observation(game: Game) -> Array:
    return _numbers(game, "observation()", game.observation(), np.float32)


def _numbers(game: Game, call: str, given: Any, dtype: type) -> Array:
    try:
        array: Array = np.array(given, dtype)
        if np.isfinite(array).all():
            return array
    except (TypeError, ValueError):
        pass
    raise _broken(game, f"{call} gave {given!r:.60}, not an array of finite numbers")


def _within(number: Any, low: float, high: float) -> bool:
    whole = type(number) is int or isinstance(number, np.integer)
    return whole and low <= number < high


def _broken(game: Game, problem: str) -> EnvError:
    return EnvError(f"{type(game).__name__}.{problem}.")
