"""Search with a compiled network. In a compiled game, it is one call for each lane of positions.

That call is the loop of `Search`, with the same kernels. Whatever goes wrong in it, `Search` then
meets for itself, and explains.
"""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from everyturn.core.models.acting import Inference
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.kernels import kernel
from everyturn.parts.compiling.judges import CompiledJudge, judge
from everyturn.parts.compiling.memory import copy, gather
from everyturn.parts.search import gumbel, records, trees
from everyturn.parts.search.gumbel import Evaluate, Search, SearchResult
from everyturn.parts.search.simulator import Positions

_DONE, _PAUSED, _FULL, _FAILED = range(4)
_LONGEST_CALL = 0.1  # seconds, after which Python has its chance to hear Ctrl-C
_MOST_MOVES = 1 << 14  # in one call, in case they become slower
_WIDEST_LANE = 256  # positions, so that one round is short
_SIMULATIONS_FOR_A_THREAD = 1024  # fewer cost more to hand over than to make


@kernel
def _kept(rows: Array, flags: Array) -> Array:
    """The `rows` whose `flags` are true, which it moves to the front."""
    count, start, size = 0, np.int64(rows.ctypes.data), rows.strides[0]
    for i in range(len(rows)):
        if flags[i]:
            copy(start + count * size, start + i * size, size)
            count += 1
    return rows[:count]


@kernel
def _grow(
    tree: tuple[Array, Array, trees.Rules, Array, Array],
    descents: tuple[Array, Array, Array],
    positions: Array,
    seeds: Array,
    game: Any,
    may_draw: bool,
    plans: Array,
    width: int,
    counts: Array,
    rounds: int,
) -> int:
    """Take up to so many `rounds`, and return why it stopped.

    `counts` are those of the nodes, the edges and the rounds so far.
    """
    nodes, edges, rules, rewards, totals = tree
    schedules, noise, paused = descents
    actions, size = game[8].shape[1], positions.strides[0]
    for _ in range(rounds):
        if counts[1] + len(paused) * actions > len(edges):
            return _FULL
        roots, chosen = trees.select(*tree, schedules, noise, paused, actions)
        if not len(chosen):
            return _DONE
        parents, moves, counters = np.empty_like(roots), np.empty_like(roots), np.empty_like(roots)
        for i, edge in enumerate(chosen):
            parents[i], moves[i] = edges[edge]["node"], edges[edge]["action"]
            counters[i] = seeds[roots[i]] + counts[2] * records.APART
        before = np.empty((len(chosen), positions.shape[1]), np.int64)
        gather(np.int64(before.ctypes.data), np.int64(positions.ctypes.data), size, parents)
        failed, after, paid, drew, movers, seen, masks = records.advance(
            *game, before, moves, counters
        )
        by_chance, start = False, counts[0]
        for i in range(len(drew) if failed < 0 else 0):
            by_chance |= drew[i]
        if failed >= 0 or (by_chance and not may_draw):
            return _FAILED
        if by_chance:
            found = trees.repeats(nodes, edges, rewards, start, chosen, paid, movers, seen, masks)
            new, shown, row = np.empty_like(drew), np.empty_like(drew), 0
            for i in range(len(found)):
                paused[roots[i]], new[i], shown[row] = found[i], found[i] < 0, found[i] < 0
                row += movers[i] >= 0
            after, paid, drew = _kept(after, new), _kept(paid, new), _kept(drew, new)
            chosen, movers = _kept(chosen, new), _kept(movers, new)
            seen, masks = _kept(seen, shown), _kept(masks, shown)
        ran, logits, values = judge(plans, seen, masks, width)
        if not (ran and trees.are_finite(masks, logits, values)):
            return _FAILED
        copy(np.int64(positions[start:].ctypes.data), np.int64(after.ctypes.data), after.nbytes)
        copy(np.int64(rewards[start:].ctypes.data), np.int64(paid.ctypes.data), paid.nbytes)
        leaves = chosen, drew, movers, masks, logits, values
        counts[1] = trees.expand(nodes, edges, rules, rewards, totals, start, counts[1], *leaves)
        counts[0], counts[2] = start + len(chosen), counts[2] + 1
    return _PAUSED


class _Lane(Search):
    def __init__(self, positions: Positions, *given: Any, **rules: Any) -> None:
        super().__init__(positions, *given, **rules)
        simulator: Any = positions.simulator
        *code, seen, legal = simulator.machine_code()
        self.game: Any = *code, gumbel.bytes_of(seen), legal
        self.size, self._may_draw = self._roots, simulator.may_draw

    def grow(self, plans: Array, rounds: int) -> int:
        self._make_room(self._roots * self._actions)
        game = self.game, self._may_draw
        counts = np.array([self._node_count, self._edge_count, self._rounds])
        state = self._tree(), self._descents, self._positions, self._seeds
        status: int = _grow(*state, *game, plans, self._value_width, counts, rounds)
        self._node_count, self._edge_count, self._rounds = counts.tolist()
        return status


class CompiledSearch:
    """Raises an error of any kind if the network cannot be compiled."""

    def __init__(self, inference: Inference, like: Positions) -> None:
        self.network = CompiledJudge(inference, like.simulator.turns(like.rows[:1]).observations)
        self._moves_in_a_call: dict[int, int] = {}  # by the address of the game's code

    def search(
        self,
        positions: Positions,
        plain: Evaluate,
        simulations: int,
        rng: np.random.Generator,
        explore: bool,
        rules: Mapping[str, Any],
    ) -> SearchResult:
        """As `gumbel_search`. The `plain` network judges what the compiled one cannot."""
        self.network.refresh()
        simulator, results = positions.simulator, []
        in_one_call = isinstance(simulator, records.RecordSimulator) and simulator.machine_code()
        for part in gumbel.parts_of(positions, simulations):
            if in_one_call and self._takes_all(turns := simulator.turns(part.rows)):
                results += self._in_lanes(
                    part, turns.masks, plain, simulations, rng, explore, rules
                )
            else:
                search = Search(part, self._evaluate(0, plain), simulations, **rules)
                results.append(search.run(rng, explore))
        return gumbel.joined(results)

    def _takes_all(self, turns: Any) -> bool:
        going = len(turns.masks) == len(turns.movers)
        return going and self.network.takes(turns.observations, turns.masks)

    def _evaluate(self, thread: int, plain: Evaluate) -> Evaluate:
        network, plans = self.network, self.network.plans(thread)

        def evaluate(obs: dict[str, Array]) -> tuple[Array, Array]:
            if network.takes(seen := obs["observation"], obs[MASK]):
                masks = gumbel.bytes_of(obs[MASK]).view(bool)
                ran, logits, values = judge(plans, gumbel.bytes_of(seen), masks, network.width)
                if ran:
                    return logits, values
            return plain(obs)

        return evaluate

    def _in_lanes(
        self,
        positions: Positions,
        masks: Array,
        plain: Evaluate,
        simulations: int,
        rng: np.random.Generator,
        explore: bool,
        rules: Mapping[str, Any],
    ) -> list[SearchResult]:
        simulator: Any = positions.simulator
        size, stop = len(masks), threading.Event()
        noise, seeds = gumbel.draws_for(simulator, size, int(masks.sum()), rng, explore)
        worth = size * simulations // _SIMULATIONS_FOR_A_THREAD
        threads = max(1, min(torch.get_num_threads(), size, worth))
        lanes = min(size, threads * -(-size // (threads * _WIDEST_LANE)))
        cuts = [size * lane // lanes for lane in range(lanes + 1)]
        firsts = [np.count_nonzero(masks[:cut]) for cut in cuts]
        results: list[Any] = [None] * lanes

        def begun(lane: int, own: Any, evaluate: Evaluate) -> _Lane:
            rows = slice(*cuts[lane : lane + 2])
            search = _Lane(Positions(own, positions.rows[rows]), evaluate, simulations, **rules)
            search.begin(noise[firsts[lane] : firsts[lane + 1]], seeds[rows])
            return search

        def work(thread: int, own: Any, evaluate: Evaluate) -> None:
            for lane in range(thread, lanes, threads):
                if not stop.is_set():
                    results[lane] = self._finished(begun(lane, own, evaluate), thread, stop)

        jobs = [
            (thread, simulator.twin() if thread else simulator, self._evaluate(thread, plain))
            for thread in range(threads)
        ]
        with ThreadPoolExecutor(threads) as pool:  # which starts none until it is used
            try:
                others = [pool.submit(work, *each) for each in jobs[1:]]
                work(*jobs[0])
                for each in others:
                    each.result()
            finally:
                stop.set()
        for lane in (lane for lane, result in enumerate(results) if result is None):
            results[lane] = begun(lane, simulator, plain).finish(rng)
        return results

    def _finished(self, lane: _Lane, thread: int, stop: threading.Event) -> SearchResult | None:
        """None if it failed or was stopped."""
        status, moves, game = _PAUSED, self._moves_in_a_call, lane.game[0]
        while status in (_PAUSED, _FULL) and not stop.is_set():
            began, rounds = time.perf_counter(), max(1, moves.get(game, 0) // lane.size)
            status = lane.grow(self.network.plans(thread), rounds)
            if (took := time.perf_counter() - began) > _LONGEST_CALL:
                moves[game] = rounds * lane.size // 2
            elif status == _PAUSED and took < _LONGEST_CALL / 2:
                moves[game] = min(2 * rounds * lane.size, _MOST_MOVES)
        return lane.result() if status == _DONE else None
