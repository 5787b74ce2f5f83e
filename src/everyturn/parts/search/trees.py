"""A batch of search trees as arrays, and the rules of Gumbel search (Danihelka et al. 2022).

All trees share one array of nodes and one of edges, and node b is the root of tree b. A node has
an edge for each legal move. An edge has one child, or several where chance decides what follows.

Values come in two sets, [2, P], each with its own discount. The first set is what the players play
for. The second only breaks ties in the first. It is discounted more, towards the middle of the
game's results, so that a result above that is better soon, and one below it is better late.
"""

import functools
import math
from typing import Any, TypeAlias

import numba
import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.kernels import kernel
from everyturn.parts.compiling import memory

C_VISIT, C_SCALE = 50.0, 0.1
TIE = 0.01  # estimates are never exact, so a tie has this share of the best's lead over the middle
WIDEN_AFTER, WIDEN_EVERY = 100, 10  # visits. Small searches do best to follow the network.
borrowed: Any = tuple if numba.config.DISABLE_JIT else memory.borrowed  # type: ignore[attr-defined]

# The two discounts, then the middle of the game's results and their largest distance from it.
Rules: TypeAlias = tuple[float, float, float, float]

NODE = np.dtype(
    [
        ("value", np.float64),  # the network's, for the mover
        ("tie_value", np.float64),
        ("view", np.int64),  # a hash of what its mover sees, where chance led here
        ("first", np.int32),  # of its edges
        ("count", np.int32),  # 0 where the game is over
        ("mover", np.int32),
        ("visits", np.int32),
        ("edge", np.int32),  # that leads here, or -1
        ("sibling", np.int32),  # another outcome of that edge, or -1
    ],
    align=True,
)
EDGE = np.dtype(
    [
        ("total", np.float64),  # of the mover's returns, over the visits
        ("tie_total", np.float64),
        ("logit", np.float32),
        ("prior", np.float32),
        ("node", np.int32),
        ("action", np.int32),
        ("visits", np.int32),
        ("child", np.int32),  # the newest outcome, or -1
        ("outcomes", np.int32),  # the distinct ones, or 0 unless chance decides
    ],
    align=True,
)


def most_considered(simulations: int) -> int:
    """How many moves a root tries. Halving them down to one takes about twice as many visits."""
    return max(16, simulations // 4)


@functools.lru_cache(maxsize=256)
def halving_schedule(considered: int, simulations: int) -> Array:
    """Sequential halving: for each simulation, the visits that its move must have had so far."""
    if considered <= 1:
        return np.arange(simulations, dtype=np.int32)
    phases, level = math.ceil(math.log2(considered)), 0
    schedule: list[int] = []
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * considered))):
            schedule += [level] * considered
            level += 1
        considered = max(2, considered // 2)
    return np.array(schedule[:simulations], np.int32)


@kernel
def _break_ties(
    edges: Array, rules: Rules, first: int, count: int, mixed: float, scores: Array
) -> None:
    """Spread the `scores` that equal the best by their tie values, keeping them above the rest.

    `mixed` is the tie value of a move that has no visits.
    """
    best, least = -np.inf, np.inf
    for i in range(count):
        best = max(best, scores[i])
    cut = best - TIE * min(abs(best - rules[2]), rules[3])
    for i in range(count):
        if scores[i] >= cut:
            edge = edges[first + i]
            least = min(least, edge["tie_total"] / edge["visits"] if edge["visits"] else mixed)
    for i in range(count):
        if scores[i] >= cut:
            edge = edges[first + i]
            tie_value = edge["tie_total"] / edge["visits"] if edge["visits"] else mixed
            scores[i] = best + (tie_value - least)


@kernel
def improved_logits(nodes: Array, edges: Array, rules: Rules, node: int, scores: Array) -> None:
    """Write logit + sigma(completed Q) for each edge of `node` to `scores` [actions]."""
    first, count = nodes[node]["first"], nodes[node]["count"]
    visits, most, known, known_value, known_tie = 0, 0, 0.0, 0.0, 0.0
    for i in range(count):
        edge = edges[first + i]
        if edge["visits"]:
            scores[i] = edge["total"] / edge["visits"]
            visits, most = visits + edge["visits"], max(most, edge["visits"])
            known, known_value = known + edge["prior"], known_value + edge["prior"] * scores[i]
            known_tie += edge["prior"] * edge["tie_total"] / edge["visits"]
    weight = visits / known if visits else 0.0
    mixed = (nodes[node]["value"] + weight * known_value) / (1 + visits)
    for i in range(count):
        if not edges[first + i]["visits"]:
            scores[i] = mixed
    if visits and rules[1] < rules[0]:
        mixed_tie = (nodes[node]["tie_value"] + weight * known_tie) / (1 + visits)
        _break_ties(edges, rules, first, count, mixed_tie, scores)
    # Illegal moves count as unvisited, and so have the mixed value.
    low, high = (mixed, mixed) if count < len(scores) else (np.inf, -np.inf)
    for i in range(count):
        low, high = min(low, scores[i]), max(high, scores[i])
    scale = (C_VISIT + most) * C_SCALE / max(high - low, 1e-8 * rules[3], 1e-100)
    for i in range(count):
        scores[i] = edges[first + i]["logit"] + scale * (scores[i] - low)


@kernel
def _softmax(scores: Array, count: int) -> None:
    top, total = -np.inf, 0.0
    for i in range(count):
        top = max(top, scores[i])
    for i in range(count):
        scores[i] = math.exp(scores[i] - top)
        total += scores[i]
    for i in range(count):
        scores[i] /= total


@kernel
def _root_choice(
    nodes: Array, edges: Array, rules: Rules, root: int, visits: int, noise: Array, scores: Array
) -> int:
    """The best edge among those with so many `visits`."""
    improved_logits(nodes, edges, rules, root, scores)
    first, best, top = nodes[root]["first"], -1, -np.inf
    for i in range(nodes[root]["count"]):
        if edges[first + i]["visits"] == visits and scores[i] + noise[first + i] > top:
            best, top = first + i, scores[i] + noise[first + i]
    return best


@kernel
def _interior_choice(nodes: Array, edges: Array, rules: Rules, node: int, scores: Array) -> int:
    """The edge whose share of the visits lags furthest behind the improved policy.

    That policy can shun a move for ever, so a node with many visits must try more of its moves.
    """
    first, count, tried = nodes[node]["first"], nodes[node]["count"], 0
    for i in range(count):
        tried += edges[first + i]["visits"] > 0
    widen = tried < count and nodes[node]["visits"] > WIDEN_AFTER + WIDEN_EVERY * tried
    improved_logits(nodes, edges, rules, node, scores)
    _softmax(scores, count)
    best, top = first, -np.inf
    for i in range(count):
        lag = scores[i] - edges[first + i]["visits"] / nodes[node]["visits"]
        if lag > top and not (widen and edges[first + i]["visits"]):
            best, top = first + i, lag
    return best


@kernel
def _hashed(view: np.uint64, entries: Array, row: int) -> np.uint64:
    for i in range(entries.shape[1]):
        view = (view ^ np.uint64(entries[row, i])) * np.uint64(0x9E3779B97F4A7C15)
        view ^= view >> np.uint64(32)
    return view


@kernel
def _outcome_like(nodes: Array, edges: Array, edge: int, mover: int, view: int) -> int:
    """The child of `edge` that looks the same, or one that takes its place, or -1 for a new one.

    n visits get about n^(2/3) children, so that the tree grows deep where outcomes never repeat.
    An outcome that is new is a rare one, and so is the child with the fewest visits. Nothing
    stands in for the end of the game, which needs no subtree.
    """
    crowded = float(edges[edge]["outcomes"]) ** 3 > float(edges[edge]["visits"]) ** 2
    child, found, least = edges[edge]["child"], -1, np.inf
    while child >= 0:
        if nodes[child]["mover"] == mover and nodes[child]["view"] == view:
            return child
        if crowded and mover >= 0 and nodes[child]["count"] and nodes[child]["visits"] < least:
            found, least = child, nodes[child]["visits"]
        child = nodes[child]["sibling"]
    return found


@kernel
def repeats(
    nodes: Array,
    edges: Array,
    rewards: Array,
    start: int,
    chosen: Array,
    paid: Array,
    movers: Array,
    seen: Array,
    masks: Array,
) -> Array:
    """[N]: the node that an earlier draw below each `chosen` edge made, or -1 if it is a new one.

    The game hides nothing, so outcomes are alike if the bytes `seen` [M, size] and `masks` are.
    Each visit counts the rewards `paid` [N, P] of its own draw. New nodes will begin at `start`.
    """
    found, row = np.empty(len(chosen), np.int64), 0
    for i, edge in enumerate(chosen):
        view = np.uint64(1)
        if movers[i] >= 0:
            view, row = _hashed(_hashed(view, seen, row), masks, row), row + 1
        found[i] = _outcome_like(nodes, edges, edge, movers[i], np.int64(view))
        if found[i] < 0:
            nodes[start]["view"], start = np.int64(view), start + 1
        else:
            for player in range(paid.shape[1]):
                rewards[found[i], player] = paid[i, player]
    return found


@kernel
def _back_up(
    nodes: Array,
    edges: Array,
    rules: Rules,
    rewards: Array,
    totals: Array,
    node: int,
    ahead: Array,
) -> None:
    """Carry the values `ahead` [2, P] of `node` to its root, whose edges keep all in `totals`."""
    edge = nodes[node]["edge"]
    nodes[node]["visits"] += 1
    while edge >= 0:
        for kind in range(2):
            gamma = rules[1] if kind else rules[0]
            pull = (rules[0] - gamma) * rules[2] if nodes[node]["count"] else 0.0
            for player in range(ahead.shape[1]):
                ahead[kind, player] = rewards[node, player] + gamma * ahead[kind, player] + pull
                if edge < len(totals):
                    totals[edge, kind, player] += ahead[kind, player]
        node = edges[edge]["node"]
        nodes[node]["visits"] += 1
        edges[edge]["visits"] += 1
        edges[edge]["total"] += ahead[0, nodes[node]["mover"]]
        edges[edge]["tie_total"] += ahead[1, nodes[node]["mover"]]
        edge = nodes[node]["edge"]


@kernel
def select(
    nodes: Array,
    edges: Array,
    rules: Rules,
    rewards: Array,
    totals: Array,
    schedules: Array,
    noise: Array,
    paused: Array,
    actions: int,
) -> tuple[Array, Array]:
    """Descend each tree to a move that must be played. Returns those trees, and the moves' edges.

    A descent goes on from the node `paused` [B], or from the root where that is -1. One that meets
    a known end of the game is backed up at once, and the next begins. A tree is left out once it
    has had all the simulations of `schedules` [B, simulations].
    """
    roots, chosen, count = np.empty(len(paused), np.int64), np.empty(len(paused), np.int64), 0
    nodes, edges, rewards, totals, noise = borrowed((nodes, edges, rewards, totals, noise))
    scores, ahead = np.empty(actions), np.empty((2, rewards.shape[1]))
    for root in range(len(paused)):
        node, paused[root] = paused[root], -1
        while nodes[root]["visits"] <= schedules.shape[1]:  # its own evaluation was one visit
            if node < 0:
                visits = schedules[root, nodes[root]["visits"] - 1]
                edge = _root_choice(nodes, edges, rules, root, visits, noise, scores)
            elif nodes[node]["count"]:
                edge = _interior_choice(nodes, edges, rules, node, scores)
            else:
                ahead[:] = 0
                _back_up(nodes, edges, rules, rewards, totals, node, ahead)
                node = -1
                continue
            node = -1 if edges[edge]["outcomes"] else edges[edge]["child"]  # chance is drawn anew
            if node < 0:
                roots[count], chosen[count] = root, edge
                count += 1
                break
    return roots[:count], chosen[:count]


@kernel
def are_finite(masks: Array, logits: Array, values: Array) -> bool:
    """Whether the network's answer is finite, but for the logits of illegal moves."""
    total = values.sum()
    for row in range(masks.shape[0]):
        for action in range(masks.shape[1]):
            if masks[row, action]:
                total += logits[row, action]
    return math.isfinite(total)


@kernel
def expand(
    nodes: Array,
    edges: Array,
    rules: Rules,
    rewards: Array,
    totals: Array,
    start: int,
    size: int,
    parents: Array,
    by_chance: Array,
    movers: Array,
    masks: Array,
    logits: Array,
    values: Array,
) -> int:
    """Add N nodes from `start` on, below the edges `parents`, and back their values up.

    `movers` [N] is -1 where the game is over. The M others have `masks` and `logits` [M, actions],
    and `values` [M, P] that begin with the mover's, or [M, 2 P] if tie values follow them. Takes
    and returns the number of edges.
    """
    nodes, edges, rewards, totals = borrowed((nodes, edges, rewards, totals))
    players, row = rewards.shape[1], 0
    scores, ahead, ties = (
        np.empty(masks.shape[1]),
        np.empty((2, players)),
        values.shape[1] - players,
    )
    for i, parent in enumerate(parents):
        node = nodes[start + i]
        node["first"], node["count"], node["mover"], node["visits"] = size, 0, movers[i], 0
        node["edge"], node["sibling"] = parent, -1
        if parent >= 0:
            node["sibling"], edges[parent]["child"] = edges[parent]["child"], start + i
            edges[parent]["outcomes"] += by_chance[i] or node["sibling"] >= 0
        ahead[:] = 0
        if movers[i] >= 0:
            for action in range(masks.shape[1]):
                if masks[row, action]:
                    edge = edges[size]
                    edge["node"], edge["action"], edge["child"] = start + i, action, -1
                    edge["total"], edge["tie_total"], edge["visits"], edge["outcomes"] = 0, 0, 0, 0
                    scores[node["count"]] = edge["logit"] = logits[row, action]
                    node["count"] += 1
                    size += 1
            _softmax(scores, node["count"])
            for k in range(node["count"]):
                edges[node["first"] + k]["prior"] = max(scores[k], 1e-37)
            for k in range(players):
                seat = (movers[i] + k) % players
                ahead[0, seat], ahead[1, seat] = values[row, k], values[row, ties + k]
            node["value"], node["tie_value"] = values[row, 0], values[row, ties]
            row += 1
        _back_up(nodes, edges, rules, rewards, totals, start + i, ahead)
    return size


@kernel
def conclude(
    nodes: Array,
    edges: Array,
    rules: Rules,
    totals: Array,
    noise: Array,
    actions: Array,
    weights: Array,
    values: Array,
) -> None:
    """Write each root's move [B], improved policy [B, actions] and values [B, 2, P] under it."""
    scores, players = np.empty(weights.shape[1]), values.shape[2]
    for root in range(len(actions)):
        first, count, most = nodes[root]["first"], nodes[root]["count"], 0
        for i in range(count):
            most = max(most, edges[first + i]["visits"])
        best = _root_choice(nodes, edges, rules, root, most, noise, scores)
        actions[root] = edges[best]["action"]
        _softmax(scores, count)
        known = 0.0
        for i in range(count):
            weights[root, edges[first + i]["action"]] = scores[i]
            if edges[first + i]["visits"]:
                known += scores[i] + 1e-30
                share = (scores[i] + 1e-30) / edges[first + i]["visits"]
                for k in range(players):
                    player = (nodes[root]["mover"] + k) % players
                    for kind in range(2):
                        values[root, kind, k] += share * totals[first + i, kind, player]
        for kind in range(2):
            for k in range(players):
                values[root, kind, k] /= known
