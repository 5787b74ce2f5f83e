"""Your own game, for three players, learned by AlphaZero and played with search."""

import numpy as np

import everyturn as et

SIDE = 4
CELLS = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
SQUARES = np.lib.stride_tricks.sliding_window_view(CELLS, (3, 3)).reshape(-1, 3, 3)
LINES = np.concatenate(
    [[*each, *each.T, each.diagonal(), each[::-1].diagonal()] for each in SQUARES]
)


class ThreeInARow(et.Game):
    """The players take turns to claim a cell. The first with three in a line wins."""

    num_players, num_actions, stones_in_a_row = 3, CELLS.size, 3

    def reset(self, rng):
        self.owners, self.mover, self.won = np.full(CELLS.size, -1), 0, False

    def legal_actions(self):
        return [] if self.won else np.flatnonzero(self.owners < 0)

    def play(self, action, rng):
        seat, self.mover = self.mover, (self.mover + 1) % 3
        self.owners[action] = seat
        self.won = (self.owners[LINES] == seat).all(axis=1).any()
        return np.where(np.arange(3) == seat, 1, -0.5) if self.won else None

    def observation(self):
        """A plane for each player, beginning with the mover's."""
        return self.owners.reshape(SIDE, SIDE, 1) == (self.mover + np.arange(3)) % 3

    def symmetries(self, obs, moves):
        moves = moves.reshape(SIDE, SIDE)
        for quarters in (1, 2, 3):
            yield np.rot90(obs, quarters), np.rot90(moves, quarters).ravel()

    def __str__(self):
        marks = np.array([".", "X", "O", "#"])[self.owners + 1]
        return "\n".join(map(" ".join, marks.reshape(SIDE, SIDE)))


def main(steps=50_000):
    with et.Trainer(ThreeInARow, et.AlphaZero()) as trainer:
        trainer.train(steps)
        report = trainer.evaluate(30, "random", simulations=32)
        print(f"It wins {report['win_rate']:.0%} of its games against two random players.")
        policy = trainer.policy()
    game, rng = ThreeInARow(), np.random.default_rng(0)
    game.reset(rng)
    while len(game.legal_actions()):
        game.play(policy.search(game, simulations=32).action, rng)
    print(f"A game against itself:\n{game}")


if __name__ == "__main__":
    main()
