"""Search with a simulator of the user's own: a model, or that of an array environment."""

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk


class Doubling(tk.Simulator):
    """One player adds 1 to a number or doubles it. Landing on 6 pays 1, and anything above 0."""

    spec = tk.GameSpec.of(num_players=1, observation_size=1, actions=2)

    def play(self, positions, actions, rng):
        later = np.where(actions[:, None], 2 * positions, positions + 1)
        return later, 1.0 * (later == 6), np.zeros(len(later), bool)

    def turns(self, positions):
        going_on = positions[:, 0] < 6
        shown = np.float32(positions[going_on])
        return tk.Turns(going_on - 1, shown, np.ones((len(shown), 2), bool))


def knows_nothing(obs):
    return np.zeros((len(obs["observation"]), 2)), np.zeros((len(obs["observation"]), 1))


def test_search_finds_the_quickest_way_in_a_model():
    rng = np.random.default_rng(0)
    found = tk.search(Doubling(), [[3], [4], [5]], knows_nothing, 200, rng, gamma=0.5)
    assert found.action.tolist() == [1, 0, 0]
    assert found.values[:, 0] == pytest.approx([1, 0.5, 1], abs=0.1)


class Live(Doubling):
    def __init__(self, env):
        self.env = env

    def live(self, envs):
        return self.env.numbers[envs]


class Numbers(et.ArrayEnv):
    observation_space = spaces.Dict(
        observation=spaces.Box(0, 10, (1,)), action_mask=spaces.Box(0, 1, (2,), np.int8)
    )
    action_space = spaces.Discrete(2)

    def _see(self):
        mask = np.ones((len(self.numbers), 1, 2), np.int8)
        return {"observation": np.float32(self.numbers[:, None]), "action_mask": mask}

    def start(self, num_envs, seed):
        self.numbers = np.full((num_envs, 1), 4)

    def reset(self, envs):
        self.numbers[envs] = 4
        return et.ArrayTick(self._see())

    def step(self, actions):
        self.numbers, rewards, _ = Doubling().play(self.numbers, actions[:, 0], None)
        return et.ArrayTick(self._see(), rewards=rewards, terminated=self.numbers[:, 0] >= 6)

    def simulator(self):
        return Live(self)


def test_alphazero_searches_an_array_environment_through_its_simulator():
    trainer = et.Trainer(Numbers, et.AlphaZero(width=4, blocks=1, train_every=16), num_envs=4)
    assert trainer.train(32)["policies"]["policy"]["updates"] > 0
    assert trainer.evaluate(4, simulations=32)["return"] == 1
