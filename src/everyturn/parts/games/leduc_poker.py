"""Leduc poker for two, with OpenSpiel's observations, actions and rewards.

Six cards have three ranks. Each player antes 1 and gets a card, and a third is shown between the
two rounds of betting. A pair with that card wins, and otherwise the higher rank does.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

import everyturn as et

FOLD, CALL, RAISE = 0, 1, 2
CARDS, LONGEST_ROUND = 6, 4
_BETS = 2 + 2 * CARDS  # where the observation has them, after the seat and two cards


@et.compiled
class LeducPoker(et.Game):
    hands: np.ndarray
    stakes: np.ndarray
    bets: np.ndarray  # [round, turn]: CALL or RAISE, and 0 from the present turn on
    shown: int  # the card on the table, or -1 in the first round
    turn: int
    raises: int
    over: bool

    num_players, num_actions, max_moves = 2, 3, 2 * LONGEST_ROUND
    zero_sum = hidden_information = True
    observation_space = spaces.Box(-np.inf, np.inf, (_BETS + 4 * LONGEST_ROUND,), np.float32)

    def __init__(self) -> None:
        self.hands, self.stakes = np.zeros(2, int), np.zeros(2, int)
        self.bets = np.zeros((2, LONGEST_ROUND), int)

    def reset(self, rng: Any) -> None:
        first, second = rng.integers(CARDS), rng.integers(CARDS - 1)
        self.hands[0], self.hands[1] = first, second + (second >= first)
        self.stakes.fill(1)
        self.bets.fill(0)
        self.mover, self.shown, self.turn, self.raises, self.over = 0, -1, 0, 0, False

    def legal_actions(self) -> range:
        if self.over:
            return range(0)
        behind = self.stakes[self.mover] < self.stakes[1 - self.mover]
        return range(FOLD if behind else CALL, 3 if self.raises < 2 else RAISE)

    def play(self, action: int, rng: Any) -> tuple[int, int]:
        seat, late = self.mover, int(self.shown >= 0)
        if action == FOLD:
            return self.settle(1 - seat)
        self.bets[late, self.turn] = action
        self.stakes[seat] = self.stakes[1 - seat] + (2 + 2 * late) * (action == RAISE)
        self.mover, self.turn = 1 - seat, self.turn + 1
        if action == RAISE:
            self.raises += 1
        elif self.turn > 1 and late:
            lead = self.strength(0) - self.strength(1)
            return self.settle(-1 if lead == 0 else int(lead < 0))
        elif self.turn > 1:
            card = rng.integers(CARDS - 2)
            card += card >= min(self.hands[0], self.hands[1])
            card += card >= max(self.hands[0], self.hands[1])
            self.mover, self.shown, self.turn, self.raises = 0, card, 0, 0
        return 0, 0

    def strength(self, seat: int) -> int:
        rank = self.hands[seat] // 2
        return rank + CARDS * (rank == self.shown // 2)

    def settle(self, winner: int) -> tuple[int, int]:
        """End the game, which is a draw if `winner` is -1."""
        self.over = True
        gain = 0 if winner < 0 else self.stakes[1 - winner] * (1 - 2 * winner)
        return gain, -gain

    def observe(self, out: np.ndarray) -> None:
        out[self.mover] = out[2 + self.hands[self.mover]] = 1
        if self.shown >= 0:
            out[2 + CARDS + self.shown] = 1
        for late in range(2):
            for turn in range(LONGEST_ROUND):
                bet = self.bets[late, turn]
                if bet:
                    out[_BETS + 2 * (late * LONGEST_ROUND + turn) + bet - CALL] = 1

    def information_state(self) -> str:
        return str(self)

    def __str__(self) -> str:
        """What the mover may see."""
        cards = ["JQK"[x // 2] + "sh"[x % 2] for x in (self.hands[self.mover], self.shown)]
        rounds = [" ".join(("", "call", "raise")[x] for x in each if x) for each in self.bets]
        later = f"\nThe table shows {cards[1]}. Bets: {rounds[1] or 'none'}" * int(self.shown >= 0)
        return f"player_{self.mover} holds {cards[0]}. Bets: {rounds[0] or 'none'}{later}"
