"""Numbers from infos and hooks, and what they choose and stop."""

import json
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo.classic import tictactoe_v3

import everyturn as et
from everyturn.core.envs.infos import means_of, numbers_in
from tests.toys import LINE, QUICK, Crowd, Toy

PPO = et.PPO(**QUICK)
LOCKED = {"lock": threading.Lock()}  # which cannot be pickled


def timed(length=3):
    return Toy(length=length, info=lambda t: {"t": t, "late": t == length, "name": "text"} | LOCKED)


def test_only_finite_numbers_count():
    loop = {"n": 1}
    loop["again"] = loop
    info = {
        "flag": np.True_, 7: np.int8(3), "one": np.float32([0.5]), "tensor": torch.tensor(2.0),
        "nan": np.nan, "inf": -np.inf, "huge": 10**400, "text": "4", "word": np.str_("4"),
        "many": np.ones(2), "list": [1], "none": None, "action_mask": np.ones(1), "loop": loop,
        "order": SimpleNamespace(item="apple"), "\ud800": 4,
    }  # fmt: skip
    nested = {"loop/n": 1, "loop/again/n": 1, "loop/again/again/n": 1, "\\ud800": 4}
    assert numbers_in(info) == {"flag": 1, "7": 3, "one": 0.5, "tensor": 2} | nested
    assert means_of([{"a": 1e308, "b": 1}, {"a": 1e308}, {"b": 2}]) == {"a": 1e308, "b": 1.5}


def vector(mode, kind=gymnasium.vector.SyncVectorEnv):
    def make():
        inner = kind([timed] * 2, autoreset_mode=mode)
        return gymnasium.vector.VectorWrapper(inner)

    return make


@pytest.mark.parametrize(
    ("env", "settings"),
    [(timed, {}), (timed, {"processes": 1}), *((vector(mode), {}) for mode in AutoresetMode)],
)
def test_the_last_info_of_each_episode_is_averaged(env, settings):
    with et.Trainer(env, PPO, **settings) as trainer:
        assert trainer.train(64)["info"] == {"late": 1, "t": 3}
        assert trainer.evaluate(3)["info"] == {"late": 1, "t": 3}


def test_a_vector_environments_info_may_hold_anything():
    class Adding(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *others, _ = self.env.step(actions)
            odd = {"short": np.zeros(0), "shared": np.array(2.0), "none": [], "_shared": []}
            return *others, odd | {"each": torch.tensor([1.0, 3.0])}

    trainer = et.Trainer(lambda: Adding(vector(AutoresetMode.NEXT_STEP)()), PPO)
    assert trainer.train(64)["info"] == {"each": 2, "shared": 2}


def test_a_key_is_averaged_over_the_episodes_that_have_it(tmp_path):
    def env(config):
        number = config.vector_index
        return Toy(length=4, info=lambda t: {"all": number, "some": [np.nan, 5][number]})

    trainer = et.Trainer(env, PPO, num_envs=2)
    assert trainer.train(32)["info"] == {"all": 0.5, "some": 5}
    trainer.save(tmp_path)
    assert et.Trainer.load(tmp_path, env=env).train(0)["info"] == {"all": 0.5, "some": 5}


def test_agents_count_with_the_info_that_they_ended_with():
    class Leaving(Crowd):
        def step(self, actions):
            obs, rewards, ends, *_ = super().step(actions)
            infos = {agent: {"t": self.t} for agent in actions} | {"__common__": {"score": 7}}
            return {x: obs[x] for x in actions}, rewards, ends | {"a": self.t == 1}, {}, infos

    assert et.Trainer(Leaving, PPO).train(64)["info"] == {"score": 7, "t": (1 + 4) / 2}


@pytest.mark.parametrize("parallel", [False, True])
def test_pettingzoo_gives_its_last_infos(parallel):
    from pettingzoo.utils import BaseWrapper
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    class Telling(BaseWrapper):
        def step(self, action):
            super().step(action)
            for agent in self.agents:
                self.infos[agent]["over"] = self.terminations[agent]

    def env():
        game = Telling(tictactoe_v3.env())
        return turn_based_aec_to_parallel(game) if parallel else game

    assert et.Trainer(env, PPO).train(128)["info"] == {"over": 1}


class Rows(et.ArrayEnv):
    possible_agents, observation_space, action_space = ("a", "b"), LINE, spaces.Discrete(2)

    def start(self, count, seed):
        self.obs, self.level = np.zeros((count, 2, 1), np.float32), 1

    def set_level(self, level):
        self.level = level

    def reset(self, envs):
        return et.ArrayTick(self.obs)

    def step(self, actions):
        ones = np.ones(self.obs.shape[:2])
        infos = {"seat": ones * [0, self.level], "wide": np.stack([ones] * 3, 2)}
        return et.ArrayTick(self.obs, ones, terminated=ones > 0, infos=infos)


def test_an_array_environment_gives_infos_and_takes_calls():
    trainer = et.Trainer(Rows, PPO, hooks=lambda episode: {"sum": episode.info["wide"].sum()})
    assert trainer.call_envs("set_level", 4) == [None]
    assert trainer.train(64)["info"] == {"seat": 2, "sum": 3}


def described(episode):
    return {"letters": len(episode.info["name"]), "paid": episode.mean_return / episode.length}


def test_hooks_see_whole_infos_and_come_back_with_a_resume(cli):
    expected = {"late": 1, "letters": 4, "paid": 1, "t": 3}
    own = "--env", f"{__name__}:timed", "--set", f"hooks={__name__}:described"
    shown = cli("train", own[1], *own[2:], "--steps", 64, "--out", "run", "--set", "processes=1")
    assert "late 1" in shown
    assert json.loads(cli("eval", "run", *own, "--json"))["info"] == expected
    assert "info/letters" in cli("eval", "run", *own)
    assert "hooks" in cli("resume", "run", "--steps", 8, *own[:2], fails=True)
    cli("resume", "run", "--steps", 8, *own, "--set", "processes=0")
    cli("plot", "run", "--metric", "info/letters")


@pytest.mark.parametrize(
    ("late", "message"), [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: 5, "must return")]
)
def test_a_hook_that_fails_is_named_and_the_run_is_saved(late, message, tmp_path):
    calls = []

    def fragile(episode):
        calls.append(episode)
        return late() if len(calls) > 20 else None

    trainer = et.Trainer(timed, PPO, hooks=[fragile], out=tmp_path, num_envs=2)
    with pytest.raises(et.UsageError, match=f"The hook fragile {message}"):
        trainer.train(1000)
    trainer.close()
    assert et.Trainer.load(tmp_path, env=timed, hooks=None).train(0)["episodes"] >= 16


@pytest.mark.parametrize(("best_by", "stop_at", "best"), [("mine", 7, 3), ("-mine", 1, 2)])
def test_any_metric_chooses_the_best_checkpoint_and_stops_the_run(best_by, stop_at, best, tmp_path):
    values, steps = iter([5, 2, 0, 9, 9]), []

    def add(trainer, row):
        row["mine"] = np.float32(next(values))
        steps.append(row["env_steps"])

    settings = {"best_by": best_by, "stop_at": stop_at, "report_every": 1, "out": tmp_path}
    with et.Trainer(timed, PPO, **settings) as trainer:
        trainer.train(10_000, add)
    assert len(steps) == best + 1
    assert et.Trainer.load(tmp_path / "best", env=timed).train(0)["env_steps"] == steps[best]


def test_a_best_score_by_another_metric_is_forgotten(tmp_path):
    with et.Trainer(timed, PPO, out=tmp_path, best_by="env_steps") as trainer:
        trainer.train(64)
    with et.Trainer.load(tmp_path, env=timed, out=tmp_path, best_by="info/late") as trainer:
        trainer.train(64)
    assert et.Trainer.load(tmp_path / "best", env=timed).train(0)["env_steps"] == 128


@pytest.mark.parametrize(
    ("change", "best"),
    [
        ({"best_by": "evaluation/return"}, 32),
        ({"eval_env_args": {"length": 2}}, 64),
        ({"env_args": {"length": 2}}, 64),
    ],
)
def test_a_best_score_lasts_only_while_it_can_be_compared(change, best, tmp_path):
    def paying(amount):
        return lambda length=3: Toy(length=length, pay=lambda *_: amount)

    with et.Trainer(paying(2), PPO, out=tmp_path, eval_every=32, eval_episodes=1) as trainer:
        trainer.train(32)
    with et.Trainer.load(tmp_path, env=paying(1), out=tmp_path, **change) as trainer:
        trainer.train(32)
    assert et.Trainer.load(tmp_path / "best", env=timed).train(0)["env_steps"] == best


def test_a_metric_that_never_comes_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="Did you mean 'info/late'"):
        et.Trainer(timed, PPO, out=tmp_path, best_by="info/lat").train(64)
    with pytest.raises(et.UsageError, match="needs eval_every"):
        et.Trainer(timed, stop_at=1, best_by="evaluation/return")
    with pytest.raises(et.UsageError, match="best_by has no effect"):
        et.Trainer(timed, best_by="return")


def test_a_wrong_name_in_evaluations_is_refused_at_the_first_one(tmp_path):
    settings = {"eval_every": 8, "eval_episodes": 1, "best_by": "evaluation/retrun"}
    trainer = et.Trainer(timed, PPO, out=tmp_path, num_envs=1, **settings)
    with pytest.raises(et.UsageError, match="Did you mean 'evaluation/return'"):
        trainer.train(64)
    assert trainer.train(0)["env_steps"] == 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: et.PPO("MlpPolicy", Toy), "An environment goes to the trainer"),
        (lambda: et.PPO(learning_rate=0.1), "Did you mean 'lr'"),
        (lambda: et.PPO(seed=1), "seed is a setting of the trainer"),
        (lambda: et.Trainer(Toy).train(8, [print]), "callback is one function"),
    ],
)
def test_habits_from_stable_baselines3_get_a_hint(call, message):
    with pytest.raises(et.UsageError, match=message):
        call()


def test_evaluation_takes_other_environments_and_arguments():
    def env(length=3, pay=1):
        return Toy(length=length, pay=lambda *_: pay)

    trainer = et.Trainer(env, PPO, env_args={"pay": 2})
    assert trainer.evaluate(2, env_args={"length": 5})["episode_returns"] == [10, 10]
    assert trainer.evaluate(2, env=env, env_args={"length": 5})["episode_returns"] == [5, 5]
    with pytest.raises(et.UsageError, match=r"Discrete\(9\), but was not trained for them"):
        trainer.evaluate(1, env=lambda: Toy(actions=spaces.Discrete(9)))
    assert list(trainer.train(0)["policies"]) == ["policy"]
    with pytest.raises(et.UsageError, match="was not trained for them"):
        et.Trainer(env, eval_every=8, eval_env="CartPole-v1")


def test_a_stored_evaluation_environment_is_never_imported(tmp_path):
    own = f"{__name__}:timed"
    with et.Trainer(Toy, PPO, eval_every=8, eval_episodes=1, eval_env=own, out=tmp_path) as trainer:
        assert trainer.train(8)["evaluation"]["episode_length"] == 3
    with pytest.raises(et.UsageError, match="pass eval_env= again"):
        et.Trainer.load(tmp_path, env=Toy)
    assert et.Trainer.load(tmp_path, env=Toy, eval_env=own).train(8)["evaluation"]["return"] == 3


def test_several_seeds_come_from_one_command(cli, tmp_path):
    from everyturn.parts.cli.plotting import draw

    line = "train", "CartPole-v1", "--steps", 64, "--set", "rollout_steps=8"
    cli(*line, "--seeds", 2, "--seed", 4, "--out", "many")
    cli(*line, "--seed", 5, "--out", "one")
    files = [
        {x.name for x in (tmp_path / run).glob("policies-*")}
        for run in ("many/seed-5", "one", "many/seed-4")
    ]
    assert files[0] == files[1] != files[2]
    assert "seed-4 already holds a run" in cli(*line, "--seeds", 5, "--out", "many", fails=True)
    assert "holds a single run" in cli(*line, "--seeds", 2, "--out", "one", fails=True)
    assert not (tmp_path / "many/seed-0").exists()
    axes = draw([tmp_path / "many"], tmp_path / "plot.png", "env_steps").axes[0]
    assert [each.get_text() for each in axes.get_legend().get_texts()] == ["many (2 runs)"]
