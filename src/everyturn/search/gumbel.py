"""Gumbel search of many positions at once, with one call of the network for each simulation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.errors import UsageError, whole_number
from everyturn.search import trees
from everyturn.search.simulator import Positions
from everyturn.spaces.layout import Array
from everyturn.spaces.masks import MASK

MOST_SIMULATIONS = 100_000
_MOST_NODES = 1 << 18  # more positions than fit are searched in parts

Evaluate: TypeAlias = Callable[[dict[str, Array]], tuple[Array, Array]]


class SearchResult(NamedTuple):
    action: Array
    """[N]: the move to play."""
    weights: Array
    """[N, actions]: the improved policy, which is 0 for illegal moves."""
    values: Array
    """[N, players]: the return of each player under it, from the mover on in the order of seats."""


def checked_simulations(simulations: object) -> int:
    if (count := whole_number("simulations", simulations, 1)) > MOST_SIMULATIONS:
        raise UsageError(f"simulations can be {MOST_SIMULATIONS:,} at most, not {count:,}.")
    return count


def gumbel_search(
    positions: Positions,
    evaluate: Evaluate,
    simulations: int,
    rng: np.random.Generator,
    *,
    explore: bool = False,
    gamma: float = 1.0,
) -> SearchResult:
    """Search N `positions`. With `explore`, the moves are drawn with Gumbel noise.

    `evaluate(obs)` takes M observations, and returns logits [M, actions] and values [M, players]
    that begin with the mover's. Each move discounts what follows it by `gamma`.
    """
    simulations = checked_simulations(simulations)
    simulator, rows = positions
    size = max(1, _MOST_NODES // simulations)
    results = []
    for start in range(0, max(len(rows), 1), size):
        part = Positions(simulator, rows[start : start + size])
        results.append(Search(part, evaluate, simulations, gamma).run(rng, explore))
    return SearchResult(*map(np.concatenate, zip(*results, strict=True)))


class Search:
    def __init__(
        self, positions: Positions, evaluate: Evaluate, simulations: int, gamma: float
    ) -> None:
        self._simulator, roots = positions
        self._evaluate, self._simulations, self._gamma = evaluate, simulations, float(gamma)
        spec, most = self._simulator.spec, len(roots) * (simulations + 1)
        self._roots, self._players = len(roots), spec.num_players
        self._actions = spec.action_orders.shape[1]
        self.nodes, self.edges = np.empty(most, trees.NODE), np.empty(8 * most, trees.EDGE)
        self._positions = np.empty((most, *roots.shape[1:]), roots.dtype)
        self._rewards, self._totals = (
            np.empty((most, spec.num_players)),
            np.zeros((0, spec.num_players)),
        )
        self._node_count = self._edge_count = 0
        self._add(roots, 0.0, np.zeros(len(roots), bool), np.full(len(roots), -1))
        if not self.nodes["count"][: len(roots)].all():
            raise UsageError("The game is over, so there is no move to search for.")
        self._totals = np.zeros((self._edge_count, spec.num_players))  # for the roots' edges

    def _tree(self) -> tuple[Array, Array, Array, Array, float]:
        return self.nodes, self.edges, self._rewards, self._totals, self._gamma

    def _add(self, positions: Array, rewards: Any, by_chance: Array, parents: Array) -> None:
        start, self._node_count = self._node_count, self._node_count + len(positions)
        new = slice(start, self._node_count)
        self._positions[new], self._rewards[new] = positions, rewards
        movers, observations, masks = self._simulator.turns(positions)
        needed = self._edge_count + np.count_nonzero(masks)
        if needed > len(self.edges):
            old, self.edges = self.edges, np.empty(2 * needed, trees.EDGE)
            self.edges[: self._edge_count] = old[: self._edge_count]
        leaves = parents, by_chance, movers, masks, *self._judged(observations, masks)
        self._edge_count = trees.expand(*self._tree(), start, self._edge_count, *leaves)

    def _judged(self, observations: Array, masks: Array) -> tuple[Array, Array]:
        shapes = masks.shape, (len(masks), self._players)
        if not len(masks):
            return np.zeros(shapes[0], np.float32), np.zeros(shapes[1], np.float32)
        answer = self._evaluate({"observation": observations, MASK: masks.view(np.int8)})
        logits, values = (np.ascontiguousarray(each, np.float32) for each in answer)
        if (logits.shape, values.shape) != shapes:
            raise UsageError(
                f"Search needs logits {shapes[0]} and values {shapes[1]}, but the network gave "
                f"{logits.shape} and {values.shape}."
            )
        if not np.isfinite(logits.sum(where=masks) + values.sum()):
            raise UsageError("The network gave NaN or infinity during search. Try a lower lr.")
        return logits, values

    def run(self, rng: np.random.Generator, explore: bool) -> SearchResult:
        noise = rng.gumbel(size=len(self._totals)) if explore else np.zeros(len(self._totals))
        for schedule in trees.halving_schedules(self._simulations):
            chosen = trees.select(*self._tree(), schedule, noise, self._roots, self._actions)
            if len(chosen):
                before = self._positions.take(self.edges["node"][chosen], axis=0)
                self._add(*self._simulator.play(before, self.edges["action"][chosen], rng), chosen)
        actions, values = np.zeros(self._roots, np.int64), np.zeros((self._roots, self._players))
        weights = np.zeros((self._roots, self._actions), np.float32)
        trees.conclude(self.nodes, self.edges, self._totals, noise, actions, weights, values)
        return SearchResult(actions, weights, values.astype(np.float32))
