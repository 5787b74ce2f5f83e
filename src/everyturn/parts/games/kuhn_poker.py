"""Kuhn poker for two or more, with OpenSpiel's observations, actions and rewards.

The deck has one card more than there are players. Each antes 1 and gets a card. Once somebody bets
1, each of the others calls or folds. The highest card of those who stay wins.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

import everyturn as et

PASS, BET = 0, 1


@et.compiled
class KuhnPoker(et.Game):
    cards: np.ndarray
    moves: np.ndarray
    stakes: np.ndarray
    turn: int
    last_turn: int

    num_actions = 2
    zero_sum = hidden_information = True

    def __init__(self, players: int = 2) -> None:
        if players not in range(2, 11):
            raise et.UsageError(f"Kuhn poker has 2 to 10 players, not {players!r:.60}.")
        self.num_players, self.max_moves = players, 2 * players - 1
        self.observation_space = spaces.Box(-np.inf, np.inf, (6 * players - 1,), np.float32)
        self.cards, self.stakes = np.zeros(players, int), np.zeros(players, int)
        self.moves = np.zeros(self.max_moves, int)

    def reset(self, rng: Any) -> None:
        self.cards[:] = rng.permutation(self.num_players + 1)[:-1]
        self.stakes.fill(1)
        self.mover, self.turn, self.last_turn = 0, 0, self.num_players - 1

    def legal_actions(self) -> range:
        return range(0 if self.turn > self.last_turn else 2)

    def play(self, action: int, rng: Any) -> Any:
        if action == BET and self.stakes.max() == 1:
            self.last_turn += self.turn
        self.moves[self.turn] = action
        self.stakes[self.mover] += action
        self.turn += 1
        self.mover = self.turn % self.num_players
        rewards = np.zeros(self.num_players)
        if self.turn > self.last_turn:
            rewards -= self.stakes
            rewards[(self.stakes * 100 + self.cards).argmax()] += self.stakes.sum()
        return rewards

    def observe(self, out: np.ndarray) -> None:
        out[self.mover] = out[self.num_players + self.cards[self.mover]] = 1
        for turn in range(self.turn):
            out[2 * self.num_players + 1 + 2 * turn + self.moves[turn]] = 1

    def information_state(self) -> str:
        return str(self)

    def __str__(self) -> str:
        """What the mover may see."""
        moves = " ".join(("pass", "bet")[each] for each in self.moves[: self.turn])
        return f"player_{self.mover} holds {self.cards[self.mover]}. Moves: {moves or 'none'}"
