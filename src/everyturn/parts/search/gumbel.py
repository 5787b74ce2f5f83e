"""Gumbel search of many positions at once, with one call of the network for each simulation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, whole_number
from everyturn.parts.search import trees
from everyturn.parts.search.simulator import Positions, Simulator, Turns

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
    tie_values: Array
    """[N, players]: the same returns with the further discount `tie_gamma`."""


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
    tie_gamma: float = 1.0,
    result_range: tuple[float, float] = (-1.0, 1.0),
) -> SearchResult:
    """Search N `positions`. With `explore`, the moves are drawn with Gumbel noise.

    `evaluate(obs)` takes M observations, and returns logits [M, actions] and values [M, players]
    that begin with the mover's. Each move discounts what follows it by `gamma`.

    With `tie_gamma` below 1, the values are [M, 2 * players]. Their second half is discounted by
    `gamma * tie_gamma`, and decides between moves that are equally good by the first. Both that
    further discount and what counts as equal are measured from the middle of `result_range`.
    """
    simulations = checked_simulations(simulations)
    simulator, rows = positions
    size = max(1, _MOST_NODES // simulations)
    results = []
    for start in range(0, max(len(rows), 1), size):
        part = Positions(simulator, rows[start : start + size])
        trees = Search(part, evaluate, simulations, gamma, tie_gamma, result_range)
        results.append(trees.run(rng, explore))
    return SearchResult(*map(np.concatenate, zip(*results, strict=True)))


def search(
    simulator: Simulator,
    positions: Sequence[Any],
    evaluate: Evaluate,
    simulations: int,
    rng: np.random.Generator,
    *,
    explore: bool = False,
    gamma: float = 1.0,
) -> SearchResult:
    """Search N `positions` of any simulator, as `policy.search_batch` does in a game.

    `evaluate(obs)` takes a dict of M `observation`s and `action_mask`s. It returns logits
    [M, actions], and values [M, players] that begin with the mover's.
    """
    rows = Positions(simulator, simulator.rows(positions))
    return gumbel_search(rows, evaluate, simulations, rng, explore=explore, gamma=gamma)


class Search:
    def __init__(
        self,
        positions: Positions,
        evaluate: Evaluate,
        simulations: int,
        gamma: float = 1.0,
        tie_gamma: float = 1.0,
        result_range: tuple[float, float] = (-1.0, 1.0),
    ) -> None:
        self._simulator, roots = positions
        self._evaluate, self._simulations = evaluate, simulations
        low, high = result_range
        self._rules = float(gamma), float(gamma * tie_gamma), (high + low) / 2, (high - low) / 2
        spec, most = self._simulator.spec, len(roots) * (simulations + 1)
        self._roots, self._players = len(roots), spec.num_players
        self._actions = spec.action_orders.shape[1]
        self._value_width = spec.num_players * (2 if tie_gamma < 1 else 1)
        self.nodes, self.edges = np.empty(most, trees.NODE), np.empty(8 * most, trees.EDGE)
        self._positions = np.empty((most, *roots.shape[1:]), roots.dtype)
        self._rewards = np.empty((most, spec.num_players))
        self._totals = np.zeros((0, 2, spec.num_players))
        self._outcomes: dict[tuple[int, int, bytes], int] = {}  # nodes, by edge, mover and view
        self._node_count = self._edge_count = 0
        parents, by_chance = np.full(len(roots), -1), np.zeros(len(roots), bool)
        self._add(roots, 0.0, by_chance, parents, self._simulator.turns(roots))
        if not self.nodes["count"][: len(roots)].all():
            raise UsageError("The game is over, so there is no move to search for.")
        self._totals = np.zeros((self._edge_count, 2, spec.num_players))  # for the roots' edges

    def _tree(self) -> tuple[Array, Array, trees.Rules, Array, Array]:
        return self.nodes, self.edges, self._rules, self._rewards, self._totals

    def _play(self, chosen: Array, rng: np.random.Generator) -> Array | int:
        """Play the moves of the edges `chosen`. Returns `_repeats`, or -1 if all are new."""
        before = self._positions.take(self.edges["node"][chosen], axis=0)
        actions = self.edges["action"][chosen]
        after, rewards, by_chance, turns = self._simulator.play_and_look(before, actions, rng)
        if not by_chance.any():
            self._add(after, rewards, by_chance, chosen, turns)
            return -1
        repeats = self._repeats(chosen, by_chance, turns)
        new, again = repeats < 0, repeats[repeats >= 0]
        self._rewards[again] = rewards[~new]  # each visit counts the rewards of its own draw
        self._add(after[new], rewards[new], by_chance[new], chosen[new], turns.only(new))
        return repeats

    def _repeats(self, chosen: Array, by_chance: Array, turns: Turns) -> Array:
        """[N]: the node that an earlier draw of the same outcome made, or its stand-in, or -1.

        The game hides nothing, so outcomes that look alike are alike.
        """
        seen = zip(turns.observations, turns.masks, strict=True)
        views = (observation.tobytes() + mask.tobytes() for observation, mask in seen)
        repeats, upcoming = np.full(len(chosen), -1), self._node_count
        columns = chosen, turns.movers, by_chance, trees.stand_ins(self.nodes, self.edges, chosen)
        rows = zip(*(each.tolist() for each in columns), strict=True)
        for i, (edge, mover, drawn, stand_in) in enumerate(rows):
            key = edge, mover, next(views) if mover >= 0 else b""
            # Nothing stands in for the end of the game, which needs no subtree.
            repeats[i] = node = self._outcomes.get(key, stand_in if mover >= 0 else -1)
            if node < 0:
                if drawn:
                    self._outcomes[key] = upcoming
                upcoming += 1
        return repeats

    def _add(
        self, positions: Array, rewards: Any, by_chance: Array, parents: Array, turns: Turns
    ) -> None:
        start, self._node_count = self._node_count, self._node_count + len(positions)
        new = slice(start, self._node_count)
        self._positions[new], self._rewards[new] = positions, rewards
        movers, observations, masks = turns
        needed = self._edge_count + np.count_nonzero(masks)
        if needed > len(self.edges):
            old, self.edges = self.edges, np.empty(2 * needed, trees.EDGE)
            self.edges[: self._edge_count] = old[: self._edge_count]
        leaves = parents, by_chance, movers, masks, *self._judged(observations, masks)
        self._edge_count = trees.expand(*self._tree(), start, self._edge_count, *leaves)

    def _judged(self, observations: Array, masks: Array) -> tuple[Array, Array]:
        shapes = masks.shape, (len(masks), self._value_width)
        if not len(masks):
            return np.zeros(shapes[0], np.float32), np.zeros(shapes[1], np.float32)
        answer = self._evaluate({"observation": observations, MASK: masks.view(np.int8)})
        logits, values = (np.ascontiguousarray(each, np.float32) for each in answer)
        if (logits.shape, values.shape) != shapes:
            raise UsageError(
                f"Search needs logits {shapes[0]} and values {shapes[1]}, but the network gave "
                f"{logits.shape} and {values.shape}."
            )
        if not trees.are_finite(masks, logits, values):
            raise UsageError("The network gave NaN or infinity during search. Try a lower lr.")
        return logits, values

    def run(self, rng: np.random.Generator, explore: bool) -> SearchResult:
        simulations = self._simulations
        noise = rng.gumbel(size=len(self._totals)) if explore else np.zeros(len(self._totals))
        considered = self.nodes["count"][: self._roots].clip(max=trees.most_considered(simulations))
        counts, rows = np.unique(considered, return_inverse=True)
        schedules = np.array([trees.halving_schedule(x, simulations) for x in counts.tolist()])
        schedules, paused = schedules.reshape(-1, simulations)[rows], np.full(self._roots, -1)
        while True:
            roots, chosen = trees.select(*self._tree(), schedules, noise, paused, self._actions)
            if not len(chosen):
                return self._result(noise)
            paused[roots] = self._play(chosen, rng)

    def _result(self, noise: Array) -> SearchResult:
        actions, values = np.zeros(self._roots, np.int64), np.zeros((self._roots, 2, self._players))
        weights = np.zeros((self._roots, self._actions), np.float32)
        trees.conclude(
            self.nodes, self.edges, self._rules, self._totals, noise, actions, weights, values
        )
        own, ties = np.ascontiguousarray(values.swapaxes(0, 1), np.float32)
        return SearchResult(actions, weights, own, ties)
