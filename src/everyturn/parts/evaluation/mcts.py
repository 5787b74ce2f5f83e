"""The player "mcts:N": Monte Carlo tree search that values a leaf by one random playout."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice, PerSpaces, PolicyMapping
from everyturn.core.envs.game import Game
from everyturn.core.envs.tick import Envs
from everyturn.core.experience.log import Log
from everyturn.core.policies.players import Player
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.adapters.openspiel import load_game
from everyturn.parts.evaluation.positions import game_in, openspiel_in
from everyturn.parts.games.connect_four import ConnectFour
from everyturn.parts.search.making import simulator_of

_EXPLORATION = 2.0  # UCT's constant, for returns within ±1
_MOST_MOVES = 1000  # of a playout, unless the game declares its own limit
_NEEDS = "The MCTS opponent needs a game with nothing hidden"


class Mcts(Player):
    """`text` is "mcts" or "mcts:SIMULATIONS"."""

    def __init__(self, text: str) -> None:
        simulations = text.partition(":")[2] or "100"
        if not simulations.isdecimal() or not 2 <= int(simulations) <= 10**7:
            raise UsageError(
                f"Write mcts, or mcts:N with 2 to 10,000,000 simulations, not {text!r}."
            )
        self._simulations = int(simulations)

    @staticmethod
    def is_named_by(source: Any) -> bool:
        return isinstance(source, str) and source.partition(":")[0] == "mcts"

    def mapping(self, name: str) -> PolicyMapping:
        return PerSpaces(lambda spaces: _Searcher(name, spaces, self._simulations))


class _Searcher(Actor):
    def __init__(self, name: str, spaces: AgentSpaces, simulations: int) -> None:
        super().__init__(name, spaces)
        self._simulations = simulations
        self._move: Callable[[int, np.random.Generator], int]

    def playing_in(self, envs: Envs) -> Actor:
        other, own = _Searcher(self.name, self.spaces, self._simulations), envs.objects[0]
        if isinstance(own, Game) and not isinstance(own, ConnectFour):
            if own.hidden_information:
                raise UsageError(f"{_NEEDS}, and {type(own).__name__} has hidden_information.")
            simulator = simulator_of(envs)  # which tries whether the game can be copied fairly

            def move(env: int, rng: np.random.Generator) -> int:
                simulator.live(np.array([env]))  # which refuses chance that was not declared
                return uct(game_in(envs, env), self._simulations, rng)

            other._move = move
        else:
            other._move = functools.partial(_bot_move, *_openspiel(envs), self._simulations)
        return other

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        envs = (log.rows["order"][rows] >> 32).tolist()
        moves = [np.array([self._move(env, rng) for env in envs])]
        return Choice(moves, moves, {})


def _openspiel(envs: Envs) -> tuple[Any, Callable[[int], Any]]:
    """OpenSpiel's game, and a function from an environment's index to its position in that."""
    if isinstance(own := envs.objects[0], ConnectFour):
        game = load_game("connect_four")
        return game, lambda env: functools.reduce(
            lambda position, move: position.child(move), own.history(env), game.new_initial_state()
        )
    if not (adapter := openspiel_in(envs)):
        raise UsageError(f"{_NEEDS}: an et.Game, or an OpenSpiel game such as openspiel:hex.")
    kind = adapter.env.get_type()
    traits = kind.information.name, kind.dynamics.name, kind.reward_model.name
    if traits != ("PERFECT_INFORMATION", "SEQUENTIAL", "TERMINAL"):
        raise UsageError(f"{_NEEDS}, in which the players take turns, and which pays at its end.")
    adapters: Any = [openspiel_in(envs, env) for env in range(envs.size)]
    return adapter.env, lambda env: adapters[env].position


def _bot_move(game: Any, position_in: Any, simulations: int, env: int, rng: Any) -> int:
    import pyspiel

    seed = int(rng.integers(2**31))
    evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
    bot = pyspiel.MCTSBot(game, evaluator, _EXPLORATION, simulations, 1000, True, seed, False)
    return int(bot.step(position_in(env)))


class _Edge:
    """A move's visits, its mover's total return, and the moves after each of its outcomes."""

    def __init__(self) -> None:
        self.visits, self.total = 0, 0.0
        self.after: dict[Any, dict[int, _Edge]] = {}


def uct(root: Game, simulations: int, rng: np.random.Generator) -> int:
    """The most visited move. Each seat plays for its own return, in units of the largest seen."""
    first: dict[int, _Edge] = defaultdict(_Edge)
    scale = 0.0
    for _ in range(simulations):
        game, path, paid = root.copy(), [], np.zeros(root.num_players)
        node: dict[int, _Edge] | None = first
        for _ in range(root.max_moves or _MOST_MOVES):
            if not (legal := [int(each) for each in game.legal_actions()]):
                break
            if node is None:
                move = legal[int(rng.random() * len(legal))]
            else:
                move = _chosen(node, legal, scale, rng)
                path.append((edge := node[move], game.mover, paid[game.mover]))
            if (rewards := game.play(move, rng)) is not None:
                paid += rewards
            if node is not None and edge.visits and list(game.legal_actions()):
                outcome = int(game.mover), np.asarray(game.observation()).tobytes()
                node = edge.after.setdefault(outcome, defaultdict(_Edge))
            else:
                node = None
        scale = max(scale, float(np.abs(paid).max()))
        for edge, seat, before in path:
            edge.visits, edge.total = edge.visits + 1, edge.total + paid[seat] - before
    return max(first, key=lambda move: (first[move].visits, first[move].total))


def _chosen(node: dict[int, _Edge], legal: list[int], scale: float, rng: Any) -> int:
    if untried := [move for move in legal if not node[move].visits]:
        return untried[int(rng.random() * len(untried))]
    bonus = _EXPLORATION * (scale or 1) * math.sqrt(math.log(sum(node[x].visits for x in legal)))
    return max(legal, key=lambda x: node[x].total / node[x].visits + bonus / node[x].visits ** 0.5)
