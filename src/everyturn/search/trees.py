"""A batch of search trees as arrays, and the rules of Gumbel search (Danihelka et al. 2022).

All trees share one array of nodes and one of edges, and node b is the root of tree b. A node has
an edge for each legal move. An edge has one child, or several where chance decides what follows.
"""

import functools
import math

import numpy as np

from everyturn.kernels import kernel
from everyturn.spaces.layout import Array

MOST_CONSIDERED = 16  # moves at a root
C_VISIT, C_SCALE = 50.0, 0.1

NODE = np.dtype(
    [
        ("value", np.float64),  # the network's, for the mover
        ("first", np.int32),  # of its edges
        ("count", np.int32),  # 0 where the game is over
        ("mover", np.int32),
        ("visits", np.int32),
        ("edge", np.int32),  # that leads here, or -1
        ("sibling", np.int32),  # another outcome of that edge, or -1
    ]
)
EDGE = np.dtype(
    [
        ("total", np.float64),  # of the mover's returns, over the visits
        ("logit", np.float32),
        ("prior", np.float32),
        ("node", np.int32),
        ("action", np.int32),
        ("visits", np.int32),
        ("child", np.int32),  # the newest outcome, or -1
        ("outcomes", np.int32),  # 0 unless chance decides
    ],
    align=True,
)


def halving_schedule(considered: int, simulations: int) -> list[int]:
    """Sequential halving: for each simulation, the visits that its move must have had so far."""
    if considered <= 1:
        return list(range(simulations))
    phases, level = math.ceil(math.log2(considered)), 0
    schedule: list[int] = []
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * considered))):
            schedule += [level] * considered
            level += 1
        considered = max(2, considered // 2)
    return schedule[:simulations]


@functools.lru_cache(maxsize=8)
def halving_schedules(simulations: int) -> Array:
    """[simulations, MOST_CONSIDERED + 1]: a column for each number of moves considered."""
    columns = [halving_schedule(count, simulations) for count in range(MOST_CONSIDERED + 1)]
    return np.array(columns, np.int32).T.copy()


@kernel
def improved_logits(nodes: Array, edges: Array, node: int, scores: Array) -> None:
    """Write logit + sigma(completed Q) for each edge of `node` to `scores` [actions]."""
    first, count = nodes[node]["first"], nodes[node]["count"]
    visits, most, known, known_value = 0, 0, 0.0, 0.0
    for i in range(count):
        edge = edges[first + i]
        if edge["visits"]:
            scores[i] = edge["total"] / edge["visits"]
            visits, most = visits + edge["visits"], max(most, edge["visits"])
            known, known_value = known + edge["prior"], known_value + edge["prior"] * scores[i]
    mixed = (nodes[node]["value"] + (visits * known_value / known if visits else 0)) / (1 + visits)
    # Illegal moves count as unvisited, and so have the mixed value.
    low, high = (mixed, mixed) if count < len(scores) else (np.inf, -np.inf)
    for i in range(count):
        if not edges[first + i]["visits"]:
            scores[i] = mixed
        low, high = min(low, scores[i]), max(high, scores[i])
    scale = (C_VISIT + most) * C_SCALE / max(high - low, 1e-8)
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
    nodes: Array, edges: Array, root: int, visits: int, noise: Array, scores: Array
) -> int:
    """The best edge among those with so many `visits`."""
    improved_logits(nodes, edges, root, scores)
    first, best, top = nodes[root]["first"], -1, -np.inf
    for i in range(nodes[root]["count"]):
        if edges[first + i]["visits"] == visits and scores[i] + noise[first + i] > top:
            best, top = first + i, scores[i] + noise[first + i]
    return best


@kernel
def _interior_choice(nodes: Array, edges: Array, node: int, scores: Array) -> int:
    """The edge whose share of the visits lags furthest behind the improved policy."""
    first, count = nodes[node]["first"], nodes[node]["count"]
    improved_logits(nodes, edges, node, scores)
    _softmax(scores, count)
    best, top = first, -np.inf
    for i in range(count):
        lag = scores[i] - edges[first + i]["visits"] / nodes[node]["visits"]
        if lag > top:
            best, top = first + i, lag
    return best


@kernel
def _outcome(nodes: Array, edges: Array, edge: int) -> int:
    """The child to go on with, or -1 to play the move anew.

    Chance is drawn about n^(2/3) times in n visits, so that the tree grows both wide and deep.
    """
    outcomes, child = float(edges[edge]["outcomes"]), edges[edge]["child"]
    if outcomes and outcomes**3 <= float(edges[edge]["visits"]) ** 2:
        return -1
    least = child
    while child >= 0:
        if nodes[child]["visits"] < nodes[least]["visits"]:
            least = child
        child = nodes[child]["sibling"]
    return least


@kernel
def _back_up(
    nodes: Array, edges: Array, rewards: Array, totals: Array, node: int, ahead: Array, gamma: float
) -> None:
    """Carry the values `ahead` [P] of `node` to its root, whose edges keep all in `totals`."""
    edge = nodes[node]["edge"]
    nodes[node]["visits"] += 1
    while edge >= 0:
        for player in range(len(ahead)):
            ahead[player] = rewards[node, player] + gamma * ahead[player]
            if edge < len(totals):
                totals[edge, player] += ahead[player]
        node = edges[edge]["node"]
        nodes[node]["visits"] += 1
        edges[edge]["visits"] += 1
        edges[edge]["total"] += ahead[nodes[node]["mover"]]
        edge = nodes[node]["edge"]


@kernel
def select(
    nodes: Array,
    edges: Array,
    rewards: Array,
    totals: Array,
    gamma: float,
    schedule: Array,
    noise: Array,
    roots: int,
    actions: int,
) -> Array:
    """Descend each tree once. Returns the edges whose moves must be played.

    A descent that meets a known end of the game is backed up at once.
    """
    chosen, count = np.empty(roots, np.int64), 0
    scores, ahead = np.empty(actions), np.empty(rewards.shape[1])
    for root in range(roots):
        visits = schedule[min(nodes[root]["count"], MOST_CONSIDERED)]
        edge = _root_choice(nodes, edges, root, visits, noise, scores)
        node = _outcome(nodes, edges, edge)
        while node >= 0 and nodes[node]["count"]:
            edge = _interior_choice(nodes, edges, node, scores)
            node = _outcome(nodes, edges, edge)
        if node >= 0:
            ahead[:] = 0
            _back_up(nodes, edges, rewards, totals, node, ahead, gamma)
        else:
            chosen[count] = edge
            count += 1
    return chosen[:count]


@kernel
def expand(
    nodes: Array,
    edges: Array,
    rewards: Array,
    totals: Array,
    gamma: float,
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
    and `values` [M, P] that begin with the mover's. Takes and returns the number of edges.
    """
    players, row = rewards.shape[1], 0
    scores, ahead = np.empty(masks.shape[1]), np.empty(players)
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
                    edge["total"], edge["visits"], edge["outcomes"] = 0, 0, 0
                    scores[node["count"]] = edge["logit"] = logits[row, action]
                    node["count"] += 1
                    size += 1
            _softmax(scores, node["count"])
            for k in range(node["count"]):
                edges[node["first"] + k]["prior"] = max(scores[k], 1e-37)
            for k in range(players):
                ahead[(movers[i] + k) % players] = values[row, k]
            node["value"] = values[row, 0]
            row += 1
        _back_up(nodes, edges, rewards, totals, start + i, ahead, gamma)
    return size


@kernel
def conclude(
    nodes: Array,
    edges: Array,
    totals: Array,
    noise: Array,
    actions: Array,
    weights: Array,
    values: Array,
) -> None:
    """Write each root's move [B], improved policy [B, actions] and values [B, P] under it."""
    scores, players = np.empty(weights.shape[1]), values.shape[1]
    for root in range(len(actions)):
        first, count, most = nodes[root]["first"], nodes[root]["count"], 0
        for i in range(count):
            most = max(most, edges[first + i]["visits"])
        actions[root] = edges[_root_choice(nodes, edges, root, most, noise, scores)]["action"]
        _softmax(scores, count)
        known = 0.0
        for i in range(count):
            weights[root, edges[first + i]["action"]] = scores[i]
            if edges[first + i]["visits"]:
                known += scores[i] + 1e-30
                share = (scores[i] + 1e-30) / edges[first + i]["visits"]
                for k in range(players):
                    player = (nodes[root]["mover"] + k) % players
                    values[root, k] += share * totals[first + i, player]
        for k in range(players):
            values[root, k] /= known
