"""A card game for three, from its class to a trained population and its exact exploitability."""

import tempfile

import numpy as np

import everyturn as et

PLAYERS, CARDS = 3, 4
PASS, BET = 0, 1


class HighCard(et.Game):
    """Kuhn poker for three. Each antes a chip, and gets one of four cards.

    The players may bet one more chip in turn. After a bet, each of the others calls or folds. The
    highest card among those who paid the most takes the pot.
    """

    num_players, num_actions, zero_sum, hidden_information = PLAYERS, 2, True, True

    def reset(self, rng):
        self.cards, self.moves, self.mover = rng.permutation(CARDS)[:PLAYERS].tolist(), (), 0

    def legal_actions(self):
        opened = self.moves.index(BET) if BET in self.moves else 0
        return [PASS, BET] if len(self.moves) < opened + PLAYERS else []

    def play(self, action, rng):
        self.moves, self.mover = (*self.moves, action), (self.mover + 1) % PLAYERS
        if self.legal_actions():
            return None
        paid = [1 + sum(self.moves[seat::PLAYERS]) for seat in range(PLAYERS)]
        winner = max(range(PLAYERS), key=lambda seat: (paid[seat], self.cards[seat]))
        return [sum(paid) * (seat == winner) - paid[seat] for seat in range(PLAYERS)]

    def observation(self):
        seen = np.zeros(CARDS + 4 * PLAYERS, np.float32)
        seen[self.cards[self.mover]] = 1
        seen[[CARDS + 2 * turn + move for turn, move in enumerate(self.moves)]] = 1
        return seen

    def information_state(self):
        return self.cards[self.mover], self.moves


def show(row):
    print(f"With {row['iteration']} replies, the exploitability is {row['exploitability']:.4f}.")


def main(steps=480_000, seed=0):
    iterations = max(2, steps // 40_000)
    with tempfile.TemporaryDirectory() as folder:
        found = et.psro(
            HighCard,
            iterations,
            steps // iterations,
            exact=True,
            seed=seed,
            out=folder,
            callback=show,
        )
        print(*found["notes"], found["mixture"], sep="\n")
        players = {"random": "random", "population": folder}
        print(et.compare(HighCard, players, steps // 300, "random", exploitability=True))


if __name__ == "__main__":
    main()
