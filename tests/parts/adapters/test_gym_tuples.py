"""Gymnasium environments of many agents, and their like that are one agent."""

import json
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from tests.marks import first_in_ci
from tests.toys import QUICK, Toy

FORAGING, WAREHOUSE = "Foraging-5x5-3p-2f-v3", "rware-tiny-2ag-v2"


class Recorded(gymnasium.Wrapper):
    """Keeps each step since the second reset, since the first is for the trial step."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        self.steps = self.steps if self.resets > 2 else []
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, actions):
        result = self.env.step(actions)
        self.steps.append((self.obs, actions, *result[:4]))
        self.obs = result[0]
        return result


@pytest.mark.parametrize(
    ("name", "args"),
    [
        (f"lbforaging:{FORAGING}", {}),
        (f"lbforaging:{FORAGING}", {"max_episode_steps": 7}),
        (f"rware:{WAREHOUSE}", {"max_steps": 30, "msg_bits": 1}),
    ],
)
def test_each_agent_gets_its_part_of_what_the_environment_gave(name, args):
    env = Recorded(gymnasium.make(name, disable_env_checker=True, **args))
    rollout = et.Runner(lambda: env).sample(200)
    obs, actions, new_obs, rewards, terminated, truncated = map(
        np.array, zip(*env.steps, strict=True)
    )
    assert (terminated | truncated).sum() > 2
    assert rewards.any() or "rware" in name
    assert rollout.agent_steps == 200 * env.unwrapped.n_agents
    for place in range(env.unwrapped.n_agents):
        batch = rollout.batch(f"agent_{place}")
        given = {"obs": obs, "actions": actions, "new_obs": new_obs, "rewards": rewards}
        for column, values in given.items():
            np.testing.assert_allclose(batch[column], values[:, place], 1e-6)
        np.testing.assert_array_equal(
            batch["terminateds"] | batch["truncateds"], terminated | truncated
        )


@pytest.mark.parametrize("config", first_in_ci(["foraging", "warehouse"]))
def test_the_shipped_configs_train_and_evaluate(config, cli):
    cli("train", "--config", config, "--steps", 64, "--out", "run")
    report = json.loads(cli("eval", "run", "--episodes", 1, "--json"))
    assert list(report["returns"]) == ["agent_0", "agent_1"]
    assert "ObserveId()" in cli("inspect", "run")


def test_summed_rewards_make_one_agent():
    def env():
        inner = gymnasium.make(f"lbforaging:{FORAGING}", disable_env_checker=True)
        return gymnasium.wrappers.TransformReward(inner, sum)

    trainer = et.Trainer(env, et.PPO(**QUICK), num_envs=1)
    assert trainer.train(16)["agent_steps"] == 16
    assert list(trainer.evaluate(1)["returns"]) == ["agent"]


def pair(n_agents=None, **settings):
    two = spaces.Tuple([spaces.Discrete(3)] * 2)
    env = Toy(two, two, **settings)
    env.n_agents = n_agents
    return env


def test_without_n_agents_there_is_no_trial_step():
    env = pair()
    assert et.Runner(lambda: env).sample(3).agent_steps == len(env.got) == 3
    with pytest.raises(et.UsageError, match="each agent needs an environment with n_agents"):
        et.Runner(lambda: pair(pay=lambda *_: [1, 2])).sample(1)


def test_each_agent_gets_its_own_mask_and_the_whole_info():
    info = {"action_mask": np.array([[0, 0, 1], [0, 1, 0]]), "level": 7}
    env = pair(2, pay=lambda obs, actions: np.array(actions), info=lambda t: info)
    (episode,) = et.Runner(lambda: env).sample(4).episodes()
    assert set(env.got) == {(2, 1)}
    assert episode.get_rewards() == {"agent_0": [2] * 4, "agent_1": [1] * 4}
    assert episode.get_infos(-1)["agent_1"]["level"] == 7


def test_a_list_of_the_wrong_length_is_named():
    with pytest.raises(et.UsageError, match=r"step 1.*rewards are \[1, 2, 3\].*its 2 agents"):
        et.Runner(lambda: pair(2, pay=lambda *_: [1, 2, 3])).sample(1)


def test_the_extra_is_needed_only_for_ids_that_nobody_registered(monkeypatch):
    monkeypatch.setitem(sys.modules, "lbforaging", None)
    monkeypatch.setitem(
        gymnasium.registry, "Foraging-v0", gymnasium.envs.registration.EnvSpec("Foraging-v0", Toy)
    )
    assert et.Runner("Foraging-v0").sample(2).agent_steps == 2
    with pytest.raises(et.UsageError, match=r"everyturn\[lbforaging\]"):
        et.Runner("Foraging-99x99-v3")
