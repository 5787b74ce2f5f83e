"""Trial games, which check that a user's `Game` is what it declares before search relies on it."""

import itertools
from typing import Any

import numpy as np

from everyturn.core.envs.game import Game
from everyturn.core.spaces.masks import MASK
from everyturn.errors import EnvError
from everyturn.parts.adapters.game import checked_play, checked_turn, progress_of
from everyturn.parts.search.lines import lines_on
from everyturn.parts.search.simulator import (
    GameSpec,
    cells_of,
    hidden_information,
    orders_of,
    refusal,
)
from everyturn.parts.simulators.chance import generator_in

DEFAULT_MAX_MOVES = 1000


class Trials:
    def __init__(self, game: Game, shape: tuple[int, ...]) -> None:
        self._game, self._shape, self._name = game, shape, type(game).__name__
        self._inspected: dict[int, Any] = {}

    def require_all(self, spec: GameSpec) -> None:
        self.require_fair_copies()
        self.require_true_symmetries(spec)
        self.require_true_lines(spec)
        self.require_an_end()

    def require_fair_copies(self, starts: int = 32, moves: int = 100) -> None:
        """Positions that look alike after as many moves must stay alike under the same play."""
        first_seen: dict[Any, Game] = {}
        for seed in range(starts):
            (game, rng), (twin, _) = self._dealt(seed), self._dealt(seed)
            if self._view(twin) != self._view(game):  # it drew from a generator of its own
                require_declaration(game)
                twin = game
            twins = [twin]
            for number in range(moves):
                self._require_no_generator(game)
                if not (legal := list(game.legal_actions())):
                    break
                if (earlier := first_seen.setdefault((number, self._view(game)), game)) is not game:
                    twins.append(earlier)
                move, other = rng.choice(legal, 2).tolist()
                before = game
                game, *twins = self._played_alike([game, *twins], move, rng.integers(2**31))
                # Another move or draw that leaves the same view may have left a secret.
                sibling, _, by_chance = child_of(before, other, rng)
                if (by_chance or other != move) and self._view(sibling) == self._view(game):
                    twins.append(sibling)
                    # Only one reply of many may tell them apart, so a few games try all.
                    for reply in list(game.legal_actions()) if seed < starts // 16 else ():
                        self._played_alike([game, sibling], int(reply), seed)
                del twins[2:-2]  # a secret may show only at the end, so the oldest stay

    def _played_alike(self, alike: list[Game], move: int, seed: Any) -> list[Game]:
        view = self._view(alike[0])
        results = [child_of(each, move, np.random.default_rng(seed)) for each in alike]
        if self._view(alike[0]) != view:
            raise EnvError(f"A move on the result of {self._name}.copy() changed the original.")
        shown, paid = self._view(results[0][0]), results[0][1]
        for child, repaid, _ in results[1:]:
            if self._view(child) != shown or (repaid != paid and not np.allclose(paid, repaid)):
                raise hidden_information(
                    self._name,
                    "two positions that looked alike went on differently, with the same move and "
                    "draws. Its observation must show all that decides what follows, and play() "
                    "must draw from its rng, with any cards that are left in a fixed order",
                )
        return [child for child, *_ in results]

    def require_true_symmetries(self, spec: GameSpec, starts: int = 4, moves: int = 100) -> None:
        """Play games beside their images, where the start is symmetric and until chance moves."""
        orders = list(zip(spec.obs_orders, spec.action_orders, strict=True))
        for seed, number in itertools.product(range(starts), range(1, len(orders))):
            (game, rng), order = self._dealt(seed), orders[number]
            image = game
            for _ in range(moves if self._view(game, *order) == self._view(game) else 0):
                if not (legal := list(game.legal_actions())):
                    break
                move = int(rng.choice(legal))
                game, paid, by_chance = child_of(game, move, rng)
                image, repaid, _ = child_of(image, order[1].tolist().index(move), rng)
                if by_chance:
                    break
                if self._view(game, *order) != self._view(image) or not np.allclose(paid, repaid):
                    raise EnvError(
                        f"Symmetry {number} of {self._name}.symmetries() does not hold: the "
                        "rearranged moves did not lead to the rearranged position with the same "
                        "rewards. Rearrange obs and moves in the same way."
                    )

    def require_true_lines(self, spec: GameSpec, starts: int = 8, moves: int = 100) -> None:
        """While a game goes on, its first planes show no shared cell and no complete line."""
        if not spec.stones_in_a_row:
            return
        lines = lines_on(self._shape[0], self._shape[1], spec.stones_in_a_row)
        for seed in range(starts):
            game, rng = self._dealt(seed)
            for _ in range(moves):
                if not (seen := checked_turn(game, self._shape)[1]):
                    break
                stones = seen["observation"].reshape(-1, self._shape[2])[:, : spec.num_players] > 0
                if (shared := stones.sum(1).max() > 1) or stones[lines].all(1).any():
                    shown = "two stones on one cell" if shared else "a complete line"
                    raise EnvError(
                        f"{self._name} has stones_in_a_row={spec.stones_in_a_row}, but its "
                        f"observation shows {shown} in a game that goes on. It must be [rows, "
                        "columns, planes], and begin with a plane of stones for each player."
                    )
                checked_play(game, int(rng.choice(seen[MASK].nonzero()[0])), rng)

    def require_an_end(self, starts: int = 8) -> None:
        """Unless the game states its length, it must end even if its players never vary."""
        for seed in range(0 if self._game.max_moves else starts):
            game, rng = self._dealt(seed)
            liking, moves = rng.permutation(game.num_actions), 0
            while legal := list(game.legal_actions()):
                require_within_limit(game, moves)
                checked_play(game, int(max(legal, key=liking.__getitem__)), rng)
                moves += 1

    def _dealt(self, seed: int) -> tuple[Game, np.random.Generator]:
        game, rng = copy_of(self._game), np.random.default_rng(seed)
        before = progress_of(rng)
        game.reset(rng)
        self._require_no_generator(game)
        if progress_of(rng) != before:
            require_declaration(game)
        return game, rng

    def _require_no_generator(self, game: Game) -> None:
        if key := generator_in(game, self._inspected):
            reason = f"a copy of the generator in self.{key} would know its future draws"
            raise refusal(self._name, reason, "Draw from the rng of play() instead")

    def _view(self, game: Game, cells: Any = ..., moves: Any = ...) -> tuple[Any, ...]:
        """What the mover sees, rearranged by the orders of a symmetry if they are given."""
        mover, seen = checked_turn(game, self._shape)
        if not seen:
            return (mover,)
        return mover, seen["observation"].ravel()[cells].tobytes(), seen[MASK][moves].tobytes()


def spec_of(game: Game, shape: tuple[int, ...]) -> GameSpec:
    """What `game` declares, given the `shape` of its observation. It must hide nothing."""
    if game.hidden_information:
        raise hidden_information(type(game).__name__)
    cells = cells_of(shape)
    orders = orders_of(game.symmetries, cells, cells.size, game.num_actions)
    board = cells if cells.ndim == 3 else None
    length = _line_length(game, shape)
    return GameSpec(game.num_players, bool(game.zero_sum), board, *orders, length)


def _line_length(game: Game, shape: tuple[int, ...]) -> int:
    if (length := game.stones_in_a_row) is None:
        return 0
    if len(shape) != 3 or shape[2] < game.num_players:
        raise EnvError(
            f"{type(game).__name__} has stones_in_a_row, so observation() must be [rows, columns, "
            f"planes] and begin with a plane for each player. Its shape is {shape}."
        )
    if not (isinstance(length, int | np.integer) and 2 <= length <= max(shape[:2])):
        raise EnvError(
            f"{type(game).__name__}'s stones_in_a_row is {length!r}, not a whole number from 2 to "
            f"the board's longest side, {max(shape[:2])}."
        )
    return int(length)


def child_of(game: Game, action: int, rng: np.random.Generator) -> tuple[Game, list[float], bool]:
    """A copy after the move, the rewards, and whether chance had a part."""
    child, before = game.copy(), progress_of(rng)
    rewards = checked_play(child, action, rng)
    if by_chance := progress_of(rng) != before:
        require_declaration(game)
    return child, rewards, by_chance


def require_declaration(game: Game) -> None:
    """For a game that drew at random. No trial can tell whether it shows all that it drew."""
    if game.hidden_information is None:
        raise refusal(
            type(game).__name__,
            "it draws at random, and does not say whether it hides anything",
            "If every player sees each draw at once, set hidden_information = False in the class. "
            "If not, set it to True, and use et.MMD",
        )


def require_within_limit(game: Game, moves: int) -> None:
    """For a game that goes on after so many `moves`."""
    if moves >= (game.max_moves or DEFAULT_MAX_MOVES):
        raise refusal(
            type(game).__name__,
            f"a game did not end within max_moves={moves:,}",
            "End it by a rule of its own, such as a draw after a number of moves that the "
            "observation shows. Or set max_moves in the class to a length that no game will pass",
        )


def copy_of(game: Game) -> Game:
    name, advice = type(game).__name__, "Give it a copy() method that returns one, or use et.PPO"
    try:
        other = game.copy()
    except Exception as error:
        raise refusal(name, f"it cannot be copied ({error})", advice) from error
    if other is game or not isinstance(other, Game):
        raise refusal(name, "its copy() gave no new game", advice)
    return other
