"""Your own game as a compiled simulator, which search copies and plays in machine code."""

import numpy as np
from gymnasium import spaces

import everyturn as et


@et.compiled
class DotsAndBoxes(et.Game):
    """The players take turns to draw a line. Whoever closes a box owns it, and moves again."""

    drawn: np.ndarray  # for each line, whether it is there
    scores: np.ndarray

    num_players, zero_sum = 2, True

    def __init__(self, side=3):
        across = np.arange(side * (side + 1)).reshape(side + 1, side)
        down = across.size + across.reshape(side, side + 1)
        self.across, self.down = across, down  # the number of each line
        self.sides = np.stack([across[:-1], across[1:], down[:, :-1], down[:, 1:]], 2).reshape(
            -1, 4
        )
        self.num_actions = self.max_moves = 2 * across.size
        self.observation_space = spaces.Box(-1, 1, (self.num_actions + 1,))
        self.drawn, self.scores = np.zeros(self.num_actions, bool), np.zeros(2, int)

    def reset(self, rng):
        self.mover = 0
        self.drawn.fill(False)
        self.scores.fill(0)

    def legal_actions(self):
        for line in range(self.num_actions):
            if not self.drawn[line]:
                yield line

    def play(self, action, rng):
        self.drawn[action] = True
        closed = self.closed_boxes() - self.scores[0] - self.scores[1]
        self.scores[self.mover] += closed
        if not closed:
            self.mover = 1 - self.mover
        if self.scores[0] + self.scores[1] == len(self.sides):
            result = np.sign(self.scores[0] - self.scores[1])
            return result, -result
        return None

    def closed_boxes(self):
        count = 0
        for box in range(len(self.sides)):
            whole = True
            for side in range(4):
                whole &= self.drawn[self.sides[box, side]]
            count += whole
        return count

    def observe(self, out):
        """The lines, and the mover's lead as a share of all boxes."""
        for line in range(self.num_actions):
            out[line] = self.drawn[line]
        out[-1] = (self.scores[self.mover] - self.scores[1 - self.mover]) / len(self.sides)

    def symmetries(self, obs, moves):
        for across, down in ((self.across, self.down), (self.down.T, self.across.T)):
            for rows, columns in ((1, 1), (1, -1), (-1, 1), (-1, -1))[across is self.across :]:
                lines = np.append(across[::rows, ::columns], down[::rows, ::columns])
                yield np.append(obs[lines], obs[-1]), moves[lines]

    def __str__(self):
        rows = ["+".join(["", *np.where(self.drawn[x], "--", "  "), ""]) for x in self.across]
        for i, lines in enumerate(self.down):
            rows.insert(2 * i + 1, "  ".join(np.where(self.drawn[lines], "|", " ")))
        return "\n".join([*rows, f"Boxes: {self.scores[0]} to {self.scores[1]}"])


def main(steps=200_000):
    with et.Trainer(DotsAndBoxes, et.AlphaZero()) as trainer:
        trainer.train(steps)
        report = trainer.evaluate(30, "random", simulations=32)
        print(f"It wins {report['win_rate']:.0%} of its games against a random player.")
        policy = trainer.policy()
    game, rng = DotsAndBoxes(), np.random.default_rng(0)
    game.reset(rng)
    for _ in range(16):
        game.play(policy.search(game, simulations=32).action, rng)
    print(f"After 16 moves against itself:\n{game}")


if __name__ == "__main__":
    main()
