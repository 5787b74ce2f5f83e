"""One environment object is in one place at a time."""

import copy
import functools
import types

import gymnasium
import numpy as np
import pettingzoo
import pyspiel
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit
from pettingzoo.utils import BaseWrapper

import everyturn as et
from tests.array_toys import Herd
from tests.release.golden import columns_of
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


class Pile(et.Game):
    """Players add 1 or 2 in turn, up to 9."""

    num_actions = 2

    def reset(self, rng):
        self.total = self.mover = 0

    def legal_actions(self):
        return [0, 1] if self.total < 9 else []

    def play(self, action, rng):
        self.total, self.mover = self.total + action + 1, 1 - self.mover

    def observation(self):
        return [self.total]


class Around(Pile):
    def __init__(self, game):
        self.inner = game


class Hiding(Toy):
    def __init__(self, **fields):
        super().__init__()
        vars(self).update(fields)


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Pile, lambda game: game),
        (Pile, Around),
        (Pile, lambda game: Hiding(game=game)),
        (Toy, lambda env: Hiding(_sim=env)),
        (Toy, lambda env: Hiding(advance=env.step)),
        (Herd, lambda env: Hiding(arrays=env)),
        (Toy, lambda env: Hiding(levels=[Toy(), env])),
        (Toy, lambda env: Hiding(tasks={"easy": (1, env)})),
    ],
)
def test_one_object_is_refused_whatever_its_kind_and_whatever_holds_it(kind, wrap):
    shared = kind()
    with pytest.raises(et.UsageError, match=f"share one {kind.__name__}"):
        et.Runner(lambda: wrap(shared), num_envs=3)


def test_search_and_subprocesses_are_refused_one_game_for_several_copies():
    game = Pile()
    with pytest.raises(et.UsageError, match="share one Pile"):
        et.Trainer(lambda: game, et.AlphaZero(), num_envs=3)
    with pytest.raises(et.UsageError, match="share one Toy"):
        et.Runner(functools.partial(TimeLimit, Toy(), 9), num_envs=2, processes=1)


@pytest.mark.parametrize(
    "make", [Pile, Herd, lambda: gymnasium.make("lbforaging:Foraging-5x5-2p-1f-v3").unwrapped]
)
def test_a_refused_second_user_does_not_touch_the_object(make):
    env = make()
    first, alone = et.Runner(lambda: env), et.Runner(make)
    for _ in range(2):
        found = [
            columns_of(each.sample(3).batch(each._collector.agents[0]), {})
            for each in (first, alone)
        ]
        np.testing.assert_equal(*found)
        with pytest.raises(et.UsageError, match="in use by another"):
            et.Runner(lambda: env).sample(1)


def test_copies_may_share_what_is_no_environment():
    schedule = types.SimpleNamespace(reset=print, step=print)
    runner = et.Runner(lambda: Hiding(schedule=schedule, kind=Toy), num_envs=2)
    assert runner.sample(1).agent_steps == 2


class Simulator:
    reset = step = print


@pytest.mark.parametrize("value", [Simulator(), [Simulator()], {"levels": (Toy(),)}])
def test_one_simulator_in_env_args_is_refused(value):
    with pytest.raises(et.UsageError, match=r"share one (Simulator|Toy).*env_args"):
        et.Trainer(Hiding, et.PPO(**QUICK), num_envs=2, env_args={"sim": value})


def test_copies_may_share_data_a_template_and_a_list_of_themselves():
    def make(template, table, made):
        made.append(Hiding(sim=copy.deepcopy(template), table=table, made=made))
        return made[-1]

    table = [Simulator, np.zeros(3), *range(10**5)]
    table.insert(0, table)
    args = {"template": Simulator(), "table": table, "made": []}
    assert et.Runner(make, num_envs=3, env_args=args).sample(1).agent_steps == 3
