"""Our CartPole and Pendulum are Gymnasium's, step for step."""

import gymnasium
import numpy as np
import pytest

import everyturn as et
from everyturn.core.envs.ids import factory_of
from everyturn.parts.simulators.envs import CompiledEnvs


@pytest.mark.parametrize(
    ("ours", "theirs", "fields", "args"),
    [
        ("cartpole", "CartPole-v1", ["position", "speed", "angle", "spin"], {}),
        ("pendulum", "Pendulum-v1", ["angle", "spin"], {"g": 7.0}),
    ],
)
def test_each_step_is_that_of_gymnasium(ours, theirs, fields, args):
    envs = CompiledEnvs(factory_of(f"everyturn:{ours}", args)(), 1, False)
    env, first, ends = gymnasium.make(theirs, **args), np.arange(1), 0
    spaces, sim = envs.spaces(None), envs.objects[0].copies[0]
    assert (spaces.obs.space, spaces.actions.space) == (env.observation_space, env.action_space)
    assert sim.max_episode_steps == env.spec.max_episode_steps
    env.action_space.seed(0)
    env.reset(seed=0)
    envs.reset(lambda _: ends)
    for _ in range(450):
        env.unwrapped.state = np.array([getattr(sim, name) for name in fields])
        action = env.action_space.sample()
        action = action * 2 if ours == "pendulum" else action  # beyond the bounds too
        obs, reward, terminated, truncated, _ = env.step(action)
        tick = envs.step(first, [(spaces, first, [np.array([action])])])
        # Gymnasium computes the torque's terms in float32.
        np.testing.assert_allclose(tick.observations[0].obs[0][0], obs, rtol=1e-6, atol=1e-6)
        assert tick.rewards.item() == pytest.approx(reward, abs=1e-6)
        assert (tick.all_terminated.item(), tick.all_truncated.item()) == (terminated, truncated)
        if terminated or truncated:
            ends += 1
            env.reset()
            envs.restart(first, lambda _, seed=ends: seed)
    assert ends >= 2


@pytest.mark.parametrize(("name", "highs"), [("cartpole", [0.05] * 4), ("pendulum", [1, 1, 1])])
def test_the_first_observations_fill_gymnasiums_range(name, highs):
    with et.Runner(f"everyturn:{name}", num_envs=500) as runner:
        first = runner.sample(1).batch()["obs"]
        assert runner._collector.envs.render().shape == (300, 300, 3)
    np.testing.assert_allclose(first.max(axis=0), highs, rtol=0.05)
    np.testing.assert_allclose(-first.min(axis=0), highs, rtol=0.05)
