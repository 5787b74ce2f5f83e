"""Gumbel search of one position with a tree of objects, written straight from the formulas."""

import math

import numpy as np


def softmax(logits):
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


class Node:
    def __init__(self, game, network, gammas, result_range):
        """Values are [2, players]: those that count, and those that break ties."""
        self.game, self.children, self.legal = game, {}, list(game.legal_actions())
        self.gammas, self.result_range, self.middle = gammas, result_range, np.mean(result_range)
        self.visits = np.zeros(game.num_actions)
        self.totals = np.zeros((game.num_actions, 2, game.num_players))
        self.values = np.zeros((2, game.num_players))
        if self.legal:
            logits, values = network({"observation": np.float32([game.observation()])})
            self.logits = np.full(game.num_actions, -np.inf)
            self.logits[self.legal] = logits[0, self.legal]
            self.values[:] = np.roll(values[0].reshape(-1, game.num_players), game.mover, axis=1)

    def completed(self, kind):
        seat, tried, prior = self.game.mover, self.visits > 0, softmax(self.logits)
        q = self.totals[:, kind, seat] / np.maximum(self.visits, 1)
        known = np.average(q[tried], weights=prior[tried]) if tried.any() else 0
        mixed = (self.values[kind, seat] + self.visits.sum() * known) / (1 + self.visits.sum())
        return np.where(tried, q, mixed)

    def improved_logits(self):
        completed, ties = self.completed(0), self.completed(1)
        if self.gammas[1] < self.gammas[0]:
            best = completed[self.legal].max()
            margin = 0.01 * abs(np.clip(best, *self.result_range) - self.middle)
            equal = [move for move in self.legal if completed[move] >= best - margin]
            completed[equal] = best + ties[equal] - ties[equal].min()
        scaled = (completed - completed.min()) / max(np.ptp(completed), 1e-8)
        return self.logits + (50 + self.visits.max()) * 0.1 * scaled

    def simulate(self, network, rng, action=None):
        """Each player's return from here."""
        if not self.legal:
            return self.values
        if action is None:
            lag = softmax(self.improved_logits()) - self.visits / (1 + self.visits.sum())
            untried = [move for move in self.legal if not self.visits[move]]
            widen = untried and 1 + self.visits.sum() > 100 + 10 * np.count_nonzero(self.visits)
            action = max(untried if widen else self.legal, key=lag.__getitem__)
        game = self.game.copy()
        rewards = np.array(game.play(action, rng) or np.zeros(game.num_players))
        view = str((game.mover, game.observation())) if game.legal_actions() else None
        outcomes = self.children.setdefault(action, {})
        child, going = outcomes.get(view), [x for x in reversed(outcomes.values()) if x.legal]
        if not child and view and going and len(outcomes) ** 3 > self.visits[action] ** 2:
            child = min(going, key=lambda each: each.visits.sum())
        if child:
            ahead = child.simulate(network, rng)
        else:
            child = outcomes[view] = Node(game, network, self.gammas, self.result_range)
            ahead = child.values
        origin = self.middle if child.legal else 0  # the further discount draws values towards it
        result = rewards + self.gammas[0] * origin + self.gammas * (ahead - origin)
        self.visits[action] += 1
        self.totals[action] += result
        return result


def search(game, network, simulations, noise, gamma, tie_gamma, result_range, rng=None):
    """The move, the improved policy and both values. It halves an explicit list of candidates."""
    gammas = np.array([[gamma], [gamma * tie_gamma]])
    root, left = Node(game, network, gammas, result_range), simulations

    def best_first(moves):
        return sorted(moves, key=(-noise - root.improved_logits()).__getitem__)

    candidates = best_first(root.legal)[: max(16, simulations // 4)]
    phases = max(1, math.ceil(math.log2(len(candidates))))
    width = len(candidates)
    # In the first round, any move that is still untried may be the next one.
    candidates = root.legal
    while left:
        for _ in range(max(1, simulations // (phases * width))):
            waiting, visited = list(candidates), []
            while left and len(visited) < width:
                visited.append(best_first(waiting)[0])
                waiting.remove(visited[-1])
                root.simulate(network, rng, visited[-1])
                left -= 1
            candidates = visited or candidates
        width = min(width, max(2, width // 2))
    weights, tried = softmax(root.improved_logits()), root.visits > 0
    values = np.average(root.totals[tried] / root.visits[tried, None, None], 0, weights[tried])
    return best_first(candidates)[0], weights, *np.roll(values, -game.mover, axis=1)
