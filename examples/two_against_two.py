"""Two teams of two paint a board. A league trains a team against its own past."""

import tempfile

import numpy as np
from gymnasium import spaces

import everyturn as et

TEAMS = {"red": ["red_0", "red_1"], "blue": ["blue_0", "blue_1"]}
SIDE, LENGTH = 5, 12
SQUARES = np.arange(SIDE * SIDE)
ROWS, COLUMNS = np.divmod(SQUARES, SIDE)
# AROUND[a, b] is the square that lies from a as b lies from 0. The board's edges wrap around.
AROUND = (ROWS[:, None] + ROWS) % SIDE * SIDE + (COLUMNS[:, None] + COLUMNS) % SIDE
MOVES = np.array([1, SIDE, SIDE - 1, SIDE * (SIDE - 1)])  # right, down, left and up, from 0
DISTANCES = np.minimum(ROWS, SIDE - ROWS) + np.minimum(COLUMNS, SIDE - COLUMNS)  # from 0
COLOURS = np.array([1, 1, -1, -1])


class Paint:
    """All four move at once. A square takes the colour of the team that has more players on it.

    Each player is paid the change in its team's lead, so the team with more squares wins.
    """

    possible_agents = (*TEAMS["red"], *TEAMS["blue"])

    def get_observation_space(self, agent):
        return spaces.Box(-2, 2, (2, SIDE * SIDE))

    def get_action_space(self, agent):
        return spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.paint, self.time = np.zeros(SIDE * SIDE), 0
        self.places = self.rng.choice(SQUARES, 4, replace=False)
        return self.paint_and_observe(), {}

    def paint_and_observe(self):
        """Each sees the paint and the players from its own square, with its own team as +1."""
        players = np.bincount(self.places, COLOURS, SIDE * SIDE)
        self.paint = np.where(players, np.sign(players), self.paint)
        planes = np.float32([self.paint, players])
        seats = zip(self.possible_agents, self.places, COLOURS.tolist(), strict=True)
        return {agent: colour * planes[:, AROUND[place]] for agent, place, colour in seats}

    def step(self, actions):
        lead, self.time = self.paint.sum(), self.time + 1
        self.places = AROUND[self.places, MOVES[[actions[x] for x in self.possible_agents]]]
        obs = self.paint_and_observe()
        gains = COLOURS * (self.paint.sum() - lead)
        rewards = dict(zip(self.possible_agents, gains.tolist(), strict=True))
        return obs, rewards, {"__all__": self.time == LENGTH}, {}, {}


def scripted(agent, obs):
    """Walks toward the nearest square that does not have its team's colour."""
    foreign = obs[0][AROUND[MOVES]] < 1  # as seen after each move
    return np.where(foreign, DISTANCES, SIDE).min(axis=1).argmin()


def reports(steps, seed=0, episodes=500):
    """Train a league. Returns how its last team does against each of four opponents."""
    league = et.League(size=10, snapshot_every=steps // 10)
    ppo = et.PPO(gamma=0.7, entropy=0.01, epochs=4, rollout_steps=50, lr=[[0, 2e-3], [steps, 2e-4]])
    with (
        tempfile.TemporaryDirectory() as folder,
        et.Trainer(Paint, ppo, teams=TEAMS, league=league, num_envs=20, seed=seed) as trainer,
    ):
        opponents = {"the scripted team": scripted}
        for tenths in range(3):
            opponents[f"itself after {tenths}/10 of training"] = path = f"{folder}/{tenths}"
            trainer.save(path)
            trainer.train(steps // 10)
        trainer.train(steps - 3 * (steps // 10))
        return {
            name: et.compare(Paint, {"last": trainer}, episodes, opponent, seed=100)["last"]
            for name, opponent in opponents.items()
        }


def main(steps=200_000):
    for name, report in reports(steps, episodes=min(500, steps // 100)).items():
        print(
            f"It wins {report['win_rate']:.0%} and loses {report['loss_rate']:.0%} against {name}."
        )


if __name__ == "__main__":
    main()
