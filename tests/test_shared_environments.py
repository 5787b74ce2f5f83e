"""One environment object is in one place at a time."""

import pettingzoo
import pyspiel
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from pettingzoo.utils import BaseWrapper

import everyturn as et
from tests.toys import QUICK, Toy, counting


class Closing(Toy):
    closed = False

    def close(self):
        self.closed = True


class Plain:
    """A wrapper that inherits from nothing."""

    def __init__(self, env):
        self.env, self.reset, self.step = env, env.reset, env.step
        self.observation_space, self.action_space = env.observation_space, env.action_space


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: TimeLimit(env, 50),
        Plain,
        lambda env: SyncVectorEnv([lambda: TimeLimit(env, 50)] * 2),
        lambda env: VectorWrapper(SyncVectorEnv([lambda: env] * 2)),
    ],
)
def test_wrappers_around_one_object_are_refused(wrap):
    env = Toy()
    with pytest.raises(et.UsageError, match=r"share one Toy.*new environment each time"):
        et.Runner(lambda: wrap(env), num_envs=2)


def test_pettingzoo_wrappers_around_one_game_are_refused():
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    with pytest.raises(et.UsageError, match="new environment each time"):
        et.Runner(lambda: BaseWrapper(game), num_envs=2)


def test_a_second_runner_is_refused_and_leaves_the_first_undisturbed():
    env = Closing(observe=counting)
    first = et.Runner(lambda: env)
    first.sample(2)
    with (
        pytest.raises(et.UsageError, match="in use by another"),
        et.Runner(lambda: TimeLimit(env, 50)) as second,
    ):
        second.sample(1)
    assert not env.closed
    assert first.sample(2).batch()["new_obs"].tolist() == [[3], [4]]


@pytest.mark.parametrize("make", [Toy, lambda: VectorWrapper(SyncVectorEnv([Toy, Toy]))])
def test_evaluation_is_refused_the_object_that_training_uses(make):
    env = make()
    trainer = et.Trainer(lambda: env, et.PPO(**QUICK), num_envs=1)
    trainer.train(32)
    with pytest.raises(et.UsageError, match="in use by another"):
        trainer.evaluate(1)
    trainer.close()
    assert trainer.evaluate(1)["return"] == 5


def test_an_object_is_free_again_once_its_user_is_closed_or_dropped():
    env = Toy(observe=counting)
    with et.Runner(lambda: env) as closed:
        closed.sample(2)
    for _ in range(2):
        user = et.Trainer(lambda: env, et.PPO(**QUICK), num_envs=1)
        user.train(16)
    for _ in range(2):
        user = et.Runner(lambda: env)
        assert user.sample(2).batch()["new_obs"].tolist() == [[1], [2]]


def test_one_openspiel_game_serves_any_number_of_runners():
    game = pyspiel.load_game("kuhn_poker")
    runners = [et.Runner(lambda: game, num_envs=2) for _ in range(2)]
    one, other = (runner.sample(9).batch()["rewards"].tolist() for runner in runners)
    assert one == other
    assert any(one)
