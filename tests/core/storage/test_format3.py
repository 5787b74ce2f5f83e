"""The stored sample of checkpoint format 3 opens and resumes. It never changes.

It is 320 steps of `Boilers`, of a budget of 640, with `constraints={"heat": 0.1}`. Agent "a" has
PPO with a central critic, and "b" has DQN with a replay buffer. Both standardise their inputs.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et

SAMPLE = Path(__file__).parents[2] / "samples" / "checkpoint-v3"
PRICE = 37.27899


class Boilers:
    possible_agents = ("a", "b")
    observation_space, action_space = spaces.Box(0, 2000, (1,)), spaces.MultiDiscrete([2, 2])

    def _obs(self):
        return dict.fromkeys("ab", np.float32([1000 + 10 * self.t]))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._obs(), {}

    def step(self, actions):
        self.t += 1
        rewards = {name: 100.0 * x[0] + 50.0 * x[1] * (self.t - 2.5) for name, x in actions.items()}
        infos = {name: {"heat": int(x[0])} for name, x in actions.items()}
        return self._obs(), rewards, {"__all__": self.t == 4}, {}, infos


def test_its_policies_answer_the_same():
    assert json.loads((SAMPLE / "checkpoint.json").read_text())["format_version"] == 3
    ppo, dqn = (et.load_policy(SAMPLE, name) for name in "ab")
    assert [ppo.act([x]).tolist() for x in (1000, 1030)] == [[1, 0], [1, 1]]
    assert [dqn.act([x]).tolist() for x in (1000, 1030)] == [[1, 0], [1, 0]]


def test_a_mixture_of_it_and_random_play_opens_with_its_weights():
    mixture = et.load_policy(SAMPLE.with_name("mixture-v3"))
    assert "0.75, random: 0.25" in repr(mixture)
    returns = et.evaluate(Boilers, mixture, 100)["episode_returns"]
    assert 55 < returns.count(et.evaluate(Boilers, SAMPLE, 1)["return"]) < 95


def test_it_resumes_with_its_statistics_price_buffer_and_budget():
    trainer = et.Trainer.load(SAMPLE, env=Boilers, compile=False)
    for policy in trainer._policy_set.policies.values():
        assert policy.statistics.all[0].moments[0] == pytest.approx(1015, abs=2)
    row = trainer.train(16)
    assert row["constraints"]["heat"]["multiplier"] == pytest.approx(PRICE, rel=1e-5)
    assert row["policies"]["b"]["buffer_steps"] == 64
    assert row["policies"]["a"]["lr"] == pytest.approx(0.02 / 2, rel=0.05)
    stored = trainer._learners["b"].sampler.buffer.sample(200)
    (heat, fan), t = stored["actions"].T, stored["t"]
    earned = 100 * heat + 50 * fan * (t - 1.5)
    assert stored["rewards"] == pytest.approx(earned - PRICE * (heat - 0.1), abs=1e-3)
