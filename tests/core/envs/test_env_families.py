"""Atari, MinAtar and the other families of ids, images, and Gymnasium's normalising wrappers."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from PIL import Image
from torch import nn

import everyturn as et
from tests.toys import QUICK, Toy, network_of

ATARI = {"atari_preprocessing": True}


def first_convolution(trainer):
    return next(each for each in network_of(trainer).modules() if isinstance(each, nn.Conv2d))


@pytest.mark.parametrize(
    ("env", "package", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("MinAtar/Breakout-v1", "minatar", "minatar"),
        ("FetchReach-v4", "gymnasium_robotics", "robotics"),
        ("PointMaze_UMaze-v3", "gymnasium_robotics", "robotics"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("HalfCheetah-v5", "mujoco", "mujoco"),
    ],
)
def test_an_id_says_which_extra_it_needs(env, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    if not str(getattr(gymnasium.registry.get(env), "entry_point", "")).startswith("gymnasium."):
        monkeypatch.delitem(gymnasium.registry, env, raising=False)
    with pytest.raises(ImportError, match=rf'pip install "everyturn\[{extra}\]"'):
        et.Runner(env)


def test_atari_is_preprocessed_in_training_in_a_saved_run_and_for_a_loaded_policy(cli):
    args = ATARI | {"max_episode_steps": 6}
    settings = {"learning_starts": 4, "batch_size": 2, "buffer_size": 64, "hidden": (8,)}
    trainer = et.Trainer("ALE/Pong-v5", et.DQN(**settings), env_args=args)
    assert trainer.train(12)["episode_length"] == 6
    trainer.save("run")
    assert first_convolution(trainer).in_channels == 4
    cli("eval", "run", "--episodes", 1, "--gif", "pong.gif")
    assert Image.open("pong.gif").size == (160, 210)

    env = wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    obs, _ = env.reset(seed=0)
    assert et.load_policy("run").act(obs) == trainer.policy().act(obs)


def test_atari_frames_are_stacked_for_a_dataset_too_unless_views_are_given(tmp_path):
    et.record("ALE/Pong-v5", tmp_path / "data", 1, env_args=ATARI | {"max_episode_steps": 2})
    for views, channels in [(None, 4), ({}, 1)]:
        trainer = et.Trainer(None, et.BC(), dataset=tmp_path / "data", views=views)
        assert first_convolution(trainer).in_channels == channels


def test_an_atari_step_is_four_frames_and_one_picture_of_bytes():
    rollout = et.Runner("ale_py:ALE/Pong-v5", env_args=ATARI).sample(3)
    obs, (episode,) = rollout.batch()["obs"], rollout.episodes()
    assert (obs.shape, obs.dtype) == ((3, 84, 84), np.uint8)
    frames = [info["episode_frame_number"] for info in episode.get_infos()]
    assert np.diff(frames).tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("env", "args", "message"),
    [
        ("CartPole-v1", ATARI, "atari_preprocessing"),
        ("ALE/Pong-v5", {"atari_preprocessing": "no"}, "True or False"),
        ("ALE/Pong-v5", ATARI | {"obs_type": "ram"}, "no obs_type"),
        ("Pong-v5", {}, "Did you mean .*ALE/Pong-v5"),
    ],
)
def test_a_wrong_atari_request_is_refused(env, args, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(env, env_args=args)


def test_minatar_trains_on_its_booleans_and_is_filmed_in_colour(cli):
    trainer = et.Trainer("MinAtar/Breakout-v1", et.PPO(**QUICK), num_envs=2)
    assert trainer.train(64)["episodes"] > 0
    trainer.save("run")
    cli("eval", "run", "--episodes", 1, "--gif", "breakout.gif")
    assert np.asarray(Image.open("breakout.gif").convert("RGB")).max() > 100


@pytest.mark.parametrize("shape", [(3, 20, 24), (20, 24, 3)])
def test_an_image_has_its_channels_first_or_last(shape):
    pixels = spaces.Box(0, 255, shape, np.uint8)
    trainer = et.Trainer(lambda: Toy(pixels), et.PPO(**QUICK), num_envs=1)
    shapes = set()
    first_convolution(trainer).register_forward_pre_hook(
        lambda _, given: shapes.add(given[0].shape[1:])
    )
    trainer.train(16)
    assert shapes == {(3, 20, 24)}


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(Toy()), 9)


def frozen(env=None):
    env = wrappers.NormalizeObservation(env or Toy())
    env.update_running_mean = False
    return env


def carts():
    return gymnasium.make_vec("CartPole-v1")


class OwnScaling(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Toy())
        self.return_rms = wrappers.utils.RunningMeanStd()


def only_the_second(config):
    return normalized() if config.vector_index else Toy()


@pytest.mark.parametrize(
    ("make", "settings", "remedy"),
    [
        (normalized, {}, "obs"),
        (only_the_second, {"num_envs": 2}, "obs"),
        (lambda: wrappers.NormalizeReward(Toy()), {"processes": 1}, "rewards"),
        (lambda: frozen(wrappers.NormalizeReward(Toy())), {}, "rewards"),
        (OwnScaling, {}, "rewards"),
        (lambda: gymnasium.vector.SyncVectorEnv([Toy, normalized]), {}, "obs"),
        (lambda: gymnasium.vector.AsyncVectorEnv([Toy, lambda: frozen(OwnScaling())]), {}, "rew"),
        (lambda: wrappers.vector.NormalizeObservation(carts()), {}, "obs"),
        (lambda: wrappers.vector.NormalizeReward(carts()), {}, "rewards"),
        (
            lambda: wrappers.vector.VectorizeTransformObservation(
                carts(), wrappers.NormalizeObservation
            ),
            {},
            "obs",
        ),
    ],
)
def test_a_wrapper_with_running_statistics_is_refused(make, settings, remedy):
    with pytest.raises(et.UsageError, match=f"running statistics.* normalize_{remedy}"):
        et.Trainer(make, et.PPO(**QUICK), **settings)


@pytest.mark.parametrize("make", [frozen, lambda: gymnasium.vector.AsyncVectorEnv([frozen])])
def test_a_wrapper_with_frozen_statistics_may_stay(make):
    with et.Runner(make) as runner:
        assert runner.sample(3).agent_steps == 3
