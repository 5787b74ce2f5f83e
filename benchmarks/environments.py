"""Environments that the benchmarks need and no package has."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


def blind_cartpole():
    """CartPole that shows the position and the angle, but neither velocity."""
    env = gymnasium.make("CartPole-v1")
    space = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


class TwoStep:
    """The first agent picks a game that always pays 7, or one that pays 0, 1, 1 or 8.

    Both agents must pick 1 for the 8. Each gets half of the reward, and sees the stage and its id.
    """

    possible_agents = ("first", "second")
    observation_spaces = dict.fromkeys(possible_agents, spaces.MultiDiscrete([3, 2]))
    action_spaces = dict.fromkeys(possible_agents, spaces.Discrete(2))

    def state(self):
        return np.eye(3)[self.stage]

    def observe(self):
        return {agent: np.array([self.stage, i]) for i, agent in enumerate(self.possible_agents)}

    def reset(self, *, seed=None, options=None):
        self.stage = 0
        return self.observe(), {}

    def step(self, actions):
        paid, over = [0, 7, [0, 1, 8][sum(actions.values())]][self.stage], self.stage > 0
        self.stage = self.stage or 1 + int(actions["first"])
        return self.observe(), dict.fromkeys(actions, paid / 2), {"__all__": over}, {}, {}


class Crowd:
    """Agents whose steps cost next to nothing, so that what is timed is the library."""

    def __init__(
        self, config=None, *, agents=32, length=128, floats=8, turns=False, fresh_ids=False
    ):
        super().__init__()
        self.count, self.length, self.turns, self.fresh_ids = agents, length, turns, fresh_ids
        self.names, self.episodes = [f"a{i}" for i in range(agents)], 0
        self.agents = self.possible_agents = [] if fresh_ids else self.names
        self.spaces = spaces.Box(-1, 1, (floats,)), spaces.Discrete(4)
        self.observation_spaces, self.action_spaces = (
            dict.fromkeys(self.agents, each) for each in self.spaces
        )
        self.view = np.zeros(floats, np.float32)

    def get_observation_space(self, agent):
        return self.spaces[0]

    def get_action_space(self, agent):
        return self.spaces[1]

    def observe(self):
        one = self.turns and self.clock < self.length
        return dict.fromkeys(
            [self.names[self.clock % self.count]] if one else self.names, self.view
        )

    def reset(self, *, seed=None, options=None):
        self.clock, self.episodes = 0, self.episodes + 1
        if self.fresh_ids:
            self.names = [f"{id(self)}-{self.episodes}-{i}" for i in range(self.count)]
        return self.observe(), {}

    def step(self, actions):
        self.clock += 1
        ends = {"__all__": self.clock == self.length}
        return self.observe(), dict.fromkeys(actions, 1.0), ends, {"__all__": False}, {}


def array_crowd(agents=32, length=128, floats=8):
    """`Crowd` as arrays. The class is made here, since revisions to compare with lack its base."""
    import everyturn as et

    class ArrayCrowd(et.ArrayEnv):
        possible_agents = tuple(f"a{i}" for i in range(agents))
        observation_space, action_space = spaces.Box(-1, 1, (floats,)), spaces.Discrete(4)

        def start(self, num_envs, seed):
            self.clocks = np.zeros(num_envs, int)
            self.views = np.zeros((num_envs, agents, floats), np.float32)

        def reset(self, envs):
            self.clocks[envs] = 0
            return et.ArrayTick(self.views)

        def step(self, actions):
            self.clocks += 1
            return et.ArrayTick(self.views, np.ones(actions.shape), self.clocks == length)

    return ArrayCrowd()


class Waiting(gymnasium.Wrapper):
    """CartPole behind a simulator that takes 5 ms to answer."""

    def __init__(self, config=None):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)
