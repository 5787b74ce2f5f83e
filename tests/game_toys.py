"""Small games for the tests of search."""

import copy

import numpy as np

import everyturn as et


class Tangle(et.Game):
    """Movers, legal moves, rewards and ends all follow from a hash of the moves so far."""

    def __init__(self, players=2, actions=5, key=0):
        self.num_players, self.num_actions, self.start = players, actions, key

    def reset(self, rng):
        self.depth = 0
        self._enter(self.start)

    def _enter(self, key):
        draws = np.random.default_rng(key)
        self.key, self.mover = key, int(draws.integers(self.num_players))
        legal = draws.permutation(self.num_actions)[: draws.integers(self.num_actions) + 1]
        self.legal = [] if draws.random() < 0.12 * self.depth else sorted(legal.tolist())
        return draws.normal(size=self.num_players).tolist()

    def legal_actions(self):
        return self.legal

    def play(self, action, rng):
        self.depth += 1
        return self._enter((self.key * 37 + action + 1) % 1_000_003)

    def observation(self):
        return [self.key]


class Gamble(et.Game):
    """One move: take `sure`, or roll a die that pays 6 for a six."""

    num_players, num_actions, hidden_information = 1, 2, False

    def __init__(self, sure=0.5):
        self.sure = sure

    def reset(self, rng):
        self.over = False

    def legal_actions(self):
        return [] if self.over else [0, 1]

    def play(self, action, rng):
        self.over = True
        return [6.0 * (rng.integers(6) == 5) if action else self.sure]

    def observation(self):
        return [1]


class Roads(et.Game):
    """The first move picks a road, which is (moves, chance). It wins by that chance, or loses."""

    num_players, hidden_information, win, loss = 1, False, 1, -1

    def __init__(self, *roads):
        self.roads, self.num_actions = roads, len(roads)

    def reset(self, rng):
        self.road, self.walked = None, 0

    def legal_actions(self):
        if self.road is None:
            return range(self.num_actions)
        return [0] if self.walked < self.roads[self.road][0] else []

    def play(self, action, rng):
        self.road, self.walked = action if self.road is None else self.road, self.walked + 1
        moves, chance = self.roads[self.road]
        if self.walked < moves:
            return None
        return [self.win if chance == 1 or (chance and rng.random() < chance) else self.loss]

    def observation(self):
        return [self.road == road for road in range(self.num_actions)] + [self.walked / 10]

    def copy(self):
        return copy.copy(self)


class Nim(et.Game):
    """Take 1 to 3 stones. Whoever takes the last one wins, so a multiple of 4 is lost."""

    num_actions, zero_sum = 3, True

    def __init__(self, stones=10):
        self.start = stones

    def reset(self, rng):
        self.stones, self.mover = self.start, 0

    def legal_actions(self):
        return range(min(self.stones, 3))

    def play(self, action, rng):
        self.stones -= action + 1
        self.mover = 1 - self.mover
        return None if self.stones else ([-1, 1], [1, -1])[self.mover]

    def observation(self):
        return np.eye(self.start + 1)[self.stones]


def started(game):
    game.reset(np.random.default_rng(0))
    return game
