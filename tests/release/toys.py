"""A user's own code, written as the manual of the release showed it."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import everyturn as et


class Features(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6))

    def forward(self, batch):
        return self.layers(batch["obs"])


class Bonus(et.PPO):
    """PPO that is paid a little more for each step."""

    bonus: float = 0.0

    def prepare(self, net, batch):
        batch["rewards"] = batch["rewards"] + self.bonus
        return super().prepare(net, batch)


def stay(agent, obs):
    return 0


class Race(et.Game):
    """Each player in turn takes a step, or rolls for 0 to 2 steps. The first to reach 4 wins."""

    num_actions, zero_sum, hidden_information = 2, True, False

    def reset(self, rng):
        self.places, self.mover, self.moves = [0, 0], 0, 0

    def legal_actions(self):
        return [] if max(self.places) >= 4 or self.moves == 20 else [0, 1]

    def play(self, action, rng):
        self.places[self.mover] += int(rng.integers(3)) if action else 1
        won, self.mover, self.moves = self.places[self.mover] >= 4, 1 - self.mover, self.moves + 1
        return ([-1, 1], [1, -1])[self.mover] if won else None

    def observation(self):
        return np.float32([self.places[self.mover], self.places[1 - self.mover], self.moves / 20])


class Reach(gymnasium.Env):
    """Push a point to a goal on a line, which lies within `spread` of its start."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(-9, 9, (1,)), desired_goal=spaces.Box(-9, 9, (1,))
    )
    spread = 1.0

    def set_spread(self, spread):
        self.spread = spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = np.float32(self.np_random.uniform(-self.spread, self.spread, 1))
        self.place, self.t = np.float32([0]), 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.t = np.float32(self.place + action), self.t + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, reward, False, self.t == 6, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)
