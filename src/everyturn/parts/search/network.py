"""Search with a policy's network."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from everyturn.core.models.acting import Inference
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError
from everyturn.parts.search.compiler import compiler_of
from everyturn.parts.search.gumbel import SearchResult, checked_simulations, gumbel_search
from everyturn.parts.search.simulator import GameSpec, Positions

_TIES = "tie_gamma", "result_range"
CANNOT_SEARCH = (
    "Only a policy that was trained with search, as by et.AlphaZero, takes simulations or "
    "eval_simulations."
)


def require_searching(games: Iterable[GameSpec | None], simulations: object) -> int:
    """`simulations`, checked for policies that were built for these `games`."""
    if not any(games):
        raise UsageError(CANNOT_SEARCH)
    return checked_simulations(simulations)


def network_search(
    inference: Inference,
    game: GameSpec | None,
    positions: Positions,
    simulations: int,
    rng: np.random.Generator,
    explore: bool,
) -> SearchResult:
    """`game` is the one that the network was built for."""
    if game is None:
        raise UsageError(CANNOT_SEARCH)
    if (given := _described(positions.simulator.spec)) != _described(game):
        raise UsageError(f"This game has {given}, but the policy's has {_described(game)}.")
    actions = inference.actions.logits

    def evaluate(obs: dict[str, Any]) -> tuple[Array, Array]:
        outputs = inference.outputs({"obs": obs, MASK: obs[MASK].view(bool)})[0]
        return outputs[:, :actions], outputs[:, actions:]

    net, gamma = inference.network, inference.algorithm.gamma
    rules = {"gamma": gamma} | {x: getattr(net, x) for x in _TIES if hasattr(net, x)}
    simulations = checked_simulations(simulations)
    compiler = compiler_of(inference, positions.simulator)
    with compiler.compiled_for(inference, positions, simulations) as compiled:
        if compiled:
            return compiled.search(positions, evaluate, simulations, rng, explore, rules)
    return gumbel_search(positions, evaluate, simulations, rng, explore=explore, **rules)


def _described(game: GameSpec) -> str:
    board = "" if game.board is None else f" with a board {game.board.shape}"
    return (
        f"{game.num_players} players, {game.action_orders.shape[1]} actions and an observation of "
        f"{game.size} numbers{board}"
    )
