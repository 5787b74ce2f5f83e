"""Calls of the training environments' own methods."""

import functools
import tracemalloc

import gymnasium
import numpy as np
import pytest

import everyturn as et
from tests.toys import QUICK, Crowd, Levelled

PPO = et.PPO(**QUICK)


def wrapped():
    return gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(Levelled()), 99)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (wrapped, {"num_envs": 2}),
        (wrapped, {"num_envs": 2, "processes": 2}),
        (functools.partial(gymnasium.vector.SyncVectorEnv, [wrapped] * 2), {}),
        (
            lambda: gymnasium.vector.VectorWrapper(gymnasium.vector.AsyncVectorEnv([wrapped] * 2)),
            {},
        ),
    ],
)
def test_a_call_reaches_every_environment_through_its_wrappers(env, settings):
    with et.Trainer(env, PPO, **settings) as trainer:
        assert trainer.call_envs("raise_level", by=2) == [2, 2]
        with pytest.raises(et.UsageError, match="no method 'rise_level'"):
            trainer.call_envs("rise_level")
        assert trainer.call_envs("level") == [2, 2]
        assert trainer.train(32)["info"] == {"level": 2}
        assert trainer.evaluate(1)["info"] == {"level": 0}


def test_a_call_reaches_a_multi_agent_environment():
    trainer = et.Trainer(Crowd, PPO, num_envs=2)
    assert trainer.call_envs("length") == [4, 4]
    with pytest.raises(et.UsageError, match=r"length is an attribute \(4\).*set_wrapper_attr"):
        trainer.call_envs("length", 5)


def test_environments_that_replace_failed_ones_get_the_calls_too():
    trainer = et.Trainer(Levelled, PPO, num_envs=2)
    trainer.call_envs("raise_level", 1), trainer.call_envs("raise_level", 2)
    trainer.train(32), trainer.call_envs("t")  # which a new environment lacks until its reset
    Levelled.broken = True
    try:
        with pytest.raises(RuntimeError, match="broken"):
            trainer.train(32)
    finally:
        Levelled.broken = False
    assert trainer.train(32)["info"] == {"level": 3}


def test_a_call_that_a_new_environment_cannot_repeat_stops_the_run():
    trainer = et.Trainer(Levelled, PPO, num_envs=1)
    trainer.train(8), trainer.call_envs("_see")
    with pytest.raises(ZeroDivisionError):
        trainer.call_envs("__setattr__", "pay", lambda *_: 1 / 0), trainer.train(8)
    with pytest.raises(et.UsageError, match=r"could not repeat call_envs\('_see'\)"):
        trainer.train(8)


def test_a_resumed_run_stops_and_says_which_calls_it_has_lost(tmp_path):
    trainer = et.Trainer(Levelled, PPO)
    trainer.call_envs("raise_level", 1), trainer.call_envs("raise_level", 2)
    trainer.call_envs("level")
    trainer.save(tmp_path / "one")
    et.Trainer.load(tmp_path / "one", env=Levelled).save(tmp_path / "two")
    resumed = et.Trainer.load(tmp_path / "two", env=Levelled)
    for _ in range(2):
        with pytest.raises(et.UsageError, match=r"made call_envs\('raise_level', 1\), .* 2\)\. "):
            resumed.train(8)
    resumed.call_envs("raise_level", 3)
    assert resumed.train(64)["info"] == {"level": 3}
    afresh = et.Trainer.load(tmp_path / "one", env=Levelled, forget_calls=True)
    assert afresh.train(64)["info"] == {"level": 0}


def test_each_attribute_that_was_set_must_be_set_again(tmp_path):
    trainer = et.Trainer(wrapped, PPO)
    trainer.call_envs("set_wrapper_attr", "level", 4)
    trainer.call_envs("set_wrapper_attr", "length", 3)
    trainer.save(tmp_path)
    resumed = et.Trainer.load(tmp_path, env=wrapped)
    resumed.call_envs("set_wrapper_attr", "length", 3)
    with pytest.raises(et.UsageError, match=r"made call_envs\('set_wrapper_attr', 'level', 4\)\. "):
        resumed.train(8)


def test_the_arguments_of_past_calls_do_not_pile_up_in_memory():
    trainer = et.Trainer(Levelled, PPO, num_envs=1)
    tracemalloc.start()
    try:
        for number in range(300):
            trainer.call_envs("__setattr__", "table", np.full(12_500, number))  # 100 kB
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 5e6
    trainer.close()  # so that the next call meets new environments
    assert trainer.call_envs("table")[0].tolist() == [299] * 12_500


def test_an_argument_that_cannot_be_repeated_is_refused():
    with pytest.raises(et.UsageError, match=r"call of raise_level again.*generator"):
        et.Trainer(Levelled).call_envs("raise_level", (each for each in ()))
