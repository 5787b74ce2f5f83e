"""Judging a policy with OpenSpiel's own tools: its MCTS bot, and exploitability."""

from collections.abc import Callable
from typing import Any

import numpy as np

from everyturn.core.collecting.actors import Actor, Choice, PerSpaces, PolicyMapping
from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.core.envs.tick import Agent, Envs
from everyturn.core.experience.log import Log
from everyturn.core.policies.players import Player, SetPlayer
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.adapters.openspiel import OpenSpielAdapter, load_game
from everyturn.parts.games.connect_four import ConnectFour
from everyturn.parts.serving.policy import SavedPolicy

MOST_POSITIONS = 1_000_000


def _adapters(envs: Envs, purpose: str, others: str = "") -> list[OpenSpielAdapter]:
    adapters: list[Any] = envs.group.adapters if isinstance(envs, SlottedEnvs) else [None]
    if not isinstance(adapters[0], OpenSpielAdapter):
        raise UsageError(
            f"{purpose} needs an OpenSpiel game, such as openspiel:tic_tac_toe{others}."
        )
    if adapters[0].env.get_type().dynamics.name != "SEQUENTIAL":
        raise UsageError(f"{purpose} needs a game in which the players take turns.")
    return adapters


def _positions(envs: Envs) -> tuple[Any, Callable[[int], Any]]:
    """OpenSpiel's game, and a function from an environment's index to its position in that."""
    own = envs.objects[0]
    if not isinstance(own, ConnectFour):
        adapters = _adapters(envs, "The MCTS opponent", ", or everyturn:connect_four")
        return adapters[0].env, lambda env: adapters[env].position
    game = load_game("connect_four")

    def replayed(env: int) -> Any:
        position = game.new_initial_state()
        for move in own.history(env):
            position.apply_action(move)
        return position

    return game, replayed


class _Searcher(Actor):
    def __init__(self, name: str, spaces: AgentSpaces, simulations: int) -> None:
        super().__init__(name, spaces)
        self._simulations = simulations
        self._game: Any
        self._position_in: Callable[[int], Any]

    def playing_in(self, envs: Envs) -> Actor:
        other = _Searcher(self.name, self.spaces, self._simulations)
        other._game, other._position_in = _positions(envs)
        kind = other._game.get_type()
        if kind.information.name != "PERFECT_INFORMATION" or kind.reward_model.name != "TERMINAL":
            raise UsageError(
                "The MCTS opponent needs a game with nothing hidden, which pays at its end."
            )
        return other

    def act(self, log: Log, rows: Array, rng: np.random.Generator) -> Choice:
        import pyspiel

        game, seed = self._game, int(rng.integers(2**31))
        evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
        bot = pyspiel.MCTSBot(game, evaluator, 2.0, self._simulations, 1000, True, seed, False)
        envs = log.rows["order"][rows] >> 32
        moves = [np.array([bot.step(self._position_in(env)) for env in envs])]
        return Choice(moves, moves, {})


def names_mcts(opponent: Any) -> bool:
    return isinstance(opponent, str) and opponent.partition(":")[0] == "mcts"


class Mcts(Player):
    """`text` is "mcts" or "mcts:SIMULATIONS". The bot values a leaf by one random playout."""

    def __init__(self, text: str) -> None:
        simulations = text.partition(":")[2] or "100"
        if not simulations.isdecimal() or not 2 <= int(simulations) <= 10**7:
            raise UsageError(
                f"Write mcts, or mcts:N with 2 to 10,000,000 simulations, not {text!r}."
            )
        self._simulations = int(simulations)

    def mapping(self, name: str) -> PolicyMapping:
        return PerSpaces(lambda spaces: _Searcher(name, spaces, self._simulations))


def exploitability(player: SetPlayer, collector: Collector) -> float:
    """What a seat gains on average by a best response to the others: 0 at an equilibrium."""
    adapter = _adapters(collector.envs, "Exploitability")[0]
    game = adapter.env
    if not game.get_type().provides_information_state_string:
        raise UsageError("Exploitability needs a game that has information states.")
    trained = [player.policy_for(agent, collector.spaces(agent)) for agent in adapter.agents]
    if any(policy.history for policy in trained):
        raise UsageError("Exploitability needs policies without views or memory.")
    if player.style.simulations:
        raise UsageError("Exploitability is that of the bare network. Leave out simulations.")
    decisions, table = _decisions(game), dict[str, list[tuple[int, float]]]()
    for seat, (agent, policy) in enumerate(zip(adapter.agents, trained, strict=True)):
        own = {key: each for key, each in decisions.items() if each.current_player() == seat}
        seen = [adapter.observe(position, seat) for position in own.values()]
        odds = _odds(SavedPolicy(policy), agent, seen, player.style.samples(policy))
        for (key, position), row in zip(own.items(), odds, strict=True):
            table[key] = [(move, float(row[move])) for move in position.legal_actions()]

    import pyspiel

    return pyspiel.nash_conv(game, table) / game.num_players()


def _odds(player: SavedPolicy, agent: Agent, seen: list[Any], samples: bool) -> list[Array]:
    """The probabilities [n] of the moves that `player` makes after each observation."""
    if not samples:
        return [np.arange(len(x[MASK])) == player.act(x, agent, explore=False) for x in seen]
    odds = [player.probabilities(each, agent) for each in seen]
    if any(x[MASK].sum() > 1 for x in seen) and all(np.count_nonzero(x) == 1 for x in odds):
        raise UsageError(
            "This policy has no probabilities for its exploring moves, so only its greedy play has "
            "an exploitability. Give explore=False (--greedy)."
        )
    return odds


def _decisions(game: Any) -> dict[str, Any]:
    """One position for each information state. A game that is too large is refused first."""
    found, waiting, count = {}, [game.new_initial_state()], 0
    while waiting:
        position = waiting.pop()
        if position.current_player() >= 0:
            found[position.information_state_string()] = position
        waiting += [position.child(move) for move in position.legal_actions()]
        if (count := count + 1) > MOST_POSITIONS:
            raise UsageError(f"Exploitability is for games of up to {MOST_POSITIONS:,} positions.")
    return found
