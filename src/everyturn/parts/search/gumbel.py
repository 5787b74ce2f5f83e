"""Gumbel search of many positions at once, with one call of the network for each simulation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, whole_number
from everyturn.parts.search import records, trees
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
    searches = (
        Search(part, evaluate, simulations, gamma, tie_gamma, result_range)
        for part in parts_of(positions, simulations)
    )
    return joined([each.run(rng, explore) for each in searches])


def parts_of(positions: Positions, simulations: int) -> list[Positions]:
    (simulator, rows), size = positions, max(1, _MOST_NODES // simulations)
    return [Positions(simulator, rows[i : i + size]) for i in range(0, max(len(rows), 1), size)]


def joined(results: Sequence[SearchResult]) -> SearchResult:
    return SearchResult(*map(np.concatenate, zip(*results, strict=True)))


def draws_for(
    simulator: Simulator, roots: int, moves: int, rng: np.random.Generator, explore: bool
) -> tuple[Array, Array]:
    """The noise [moves] for the roots' legal moves, and for a compiled game the seeds [roots].

    Each of its trees then draws by itself, whichever others are searched with it.
    """
    noise = rng.gumbel(size=moves) if explore else np.zeros(moves)
    return noise, records.seeds(rng, roots * isinstance(simulator, records.RecordSimulator))


def bytes_of(rows: Array) -> Array:
    """[N, size]"""
    rows = np.require(rows, requirements=["C", "W"])
    return np.frombuffer(rows, np.uint8).reshape(
        len(rows), math.prod(rows.shape[1:]) * rows.itemsize
    )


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
        self.nodes = np.empty(most, trees.NODE)
        self.edges = np.empty(min(self._actions, 32) * (most + len(roots)), trees.EDGE)
        self._positions = np.empty((most, *roots.shape[1:]), roots.dtype)
        self._rewards = np.empty((most, spec.num_players))
        self._totals = np.zeros((0, 2, spec.num_players))
        self._node_count = self._edge_count = self._rounds = 0
        parents, by_chance = np.full(len(roots), -1), np.zeros(len(roots), bool)
        self._add(roots, 0.0, by_chance, parents, self._simulator.turns(roots))
        if not self.nodes["count"][: len(roots)].all():
            raise UsageError("The game is over, so there is no move to search for.")
        self._totals = np.zeros((self._edge_count, 2, spec.num_players))  # for the roots' edges

    def _tree(self) -> tuple[Array, Array, trees.Rules, Array, Array]:
        return self.nodes, self.edges, self._rules, self._rewards, self._totals

    def _round(self, rng: np.random.Generator) -> bool:
        """Play one move in each tree that is not finished. Returns whether there was any."""
        roots, chosen = trees.select(*self._tree(), *self._descents, self._actions)
        if not len(chosen):
            return False
        simulator, actions = self._simulator, self.edges["action"][chosen].astype(np.int64)
        before = self._positions.take(self.edges["node"][chosen], axis=0)
        if isinstance(simulator, records.RecordSimulator):
            counters = self._seeds[roots] + self._rounds * records.APART
            after, paid, by_chance, turns = simulator.run("play", before, actions, counters)
        else:
            after, paid, by_chance, turns = simulator.play_and_look(before, actions, rng)
        if by_chance.any():
            paid = np.full(self._rewards[: len(chosen)].shape, paid, np.float64)
            outcomes = chosen, paid, turns.movers, bytes_of(turns.observations), turns.masks
            found = trees.repeats(
                self.nodes, self.edges, self._rewards, self._node_count, *outcomes
            )
            self._paused[roots], new = found, found < 0
            after, paid, by_chance, chosen = after[new], paid[new], by_chance[new], chosen[new]
            turns = turns.only(new)
        self._add(after, paid, by_chance, chosen, turns)
        self._rounds += 1
        return True

    def _make_room(self, edges: int) -> None:
        if (needed := self._edge_count + edges) > len(self.edges):
            old, self.edges = self.edges, np.empty(2 * needed, trees.EDGE)
            self.edges[: self._edge_count] = old[: self._edge_count]

    def _add(
        self, positions: Array, rewards: Any, by_chance: Array, parents: Array, turns: Turns
    ) -> None:
        start, self._node_count = self._node_count, self._node_count + len(positions)
        new = slice(start, self._node_count)
        self._positions[new], self._rewards[new] = positions, rewards
        movers, observations, masks = turns
        self._make_room(int(np.count_nonzero(masks)))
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
        self.begin(*draws_for(self._simulator, self._roots, len(self._totals), rng, explore))
        return self.finish(rng)

    def finish(self, rng: np.random.Generator) -> SearchResult:
        while self._round(rng):
            pass
        return self.result()

    def begin(self, noise: Array, seeds: Array) -> None:
        simulations = self._simulations
        considered = np.minimum(
            self.nodes["count"][: self._roots], trees.most_considered(simulations)
        )
        counts = sorted({*considered.tolist()})
        schedules = np.array([trees.halving_schedule(x, simulations) for x in counts])
        schedules = schedules.reshape(-1, simulations)[np.searchsorted(counts, considered)]
        self._noise, self._seeds, self._paused = noise, seeds, np.full(self._roots, -1)
        self._descents = schedules, noise, self._paused

    def result(self) -> SearchResult:
        actions, values = np.zeros(self._roots, np.int64), np.zeros((self._roots, 2, self._players))
        weights = np.zeros((self._roots, self._actions), np.float32)
        trees.conclude(
            self.nodes, self.edges, self._rules, self._totals, self._noise, actions, weights, values
        )
        own, ties = np.ascontiguousarray(values.swapaxes(0, 1), np.float32)
        return SearchResult(actions, weights, own, ties)
