"""Every setting changes something that a user can see, or is refused."""

import itertools
import json
import os
import warnings
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.core.training.settings import RunSettings
from tests.toys import Toy

BOX = spaces.Box(-2, 2, (1,))
PAIR = spaces.Dict(near=spaces.Box(-5, 5, (2,)), far=spaces.Box(-5, 5, (1,)))
SMALL = {
    et.PPO: {"rollout_steps": 8, "epochs": 2, "minibatch_size": 8, "hidden": 4, "lr": 0.05},
    et.DQN: {"learning_starts": 8, "batch_size": 8, "hidden": 4, "target_every": 3, "lr": 0.05},
    et.SAC: {"learning_starts": 16, "batch_size": 8, "hidden": 4, "train_every": 2, "lr": 0.05},
    et.BC: {"batch_size": 8, "hidden": 4, "lr": 0.05},
}
SMALL[et.IQL] = SMALL[et.BC]
SMALL[et.MMD] = {"rollout_steps": 8, "hidden": 4, "lr": 0.05}
SMALL[et.APPO] = SMALL[et.PPO]
SMALL[et.QMIX] = SMALL[et.DQN] | {"train_every": 4, "sequence_length": 4}
WORKERS = ["max_lag", "worker_timeout", "worker_resources", "placement_timeout", "max_restarts"]
LEARNERS = ["learner_timeout", "learner_resources"]


class Turns:
    """Two agents take turns. One ends early, and is paid after that."""

    possible_agents = ("a", "b")

    def __init__(self, actions=None, length=7):
        self.actions, self.length = actions or spaces.Discrete(3), length

    def get_observation_space(self, agent):
        return PAIR

    def get_action_space(self, agent):
        return self.actions

    def see(self):
        return {"near": self.rng.uniform(-5, 5, 2), "far": self.rng.uniform(-5, 5, 1)}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t = 0
        return {"a": self.see()}, {}

    def step(self, actions):
        self.t += 1
        move = float(np.sum(*actions.values()))
        ends = {"b": self.t == 4, "__all__": self.t == self.length}
        mover = "b" if self.t in (1, 3) else "a"
        obs, rewards = {mover: self.see()}, {"a": move + self.rng.random(), "b": 1 - move}
        told = ("a", "b") if ends["b"] else (mover,)
        return obs, rewards, ends, {}, {agent: {"move": move} for agent in told}


class Encoder(torch.nn.Module):
    def forward(self, batch):
        return batch["obs"]["near"]


class Try(NamedTuple):
    """`value` is tried beside the settings `context`, and against them alone."""

    value: object
    context: dict = {}  # noqa: RUF012


def doubled(column):
    return lambda batch: batch | {column: batch[column] * 2}


COMMON = {
    "lr": 0.01,
    "lr_decay": True,
    "hidden": 5,
    "max_grad_norm": 1e-9,
    "normalize_obs": True,
    "gamma": 0.5,
    "normalize_rewards": True,
    "discount_by": "env_step",
    "horizon": Try(0.5, {"discount_by": "time", "horizon": 9.0}),
}
REPLAY = COMMON | {
    "activation": "tanh",
    "batch_size": 4,
    "train_every": 3,
    "updates": 2,
    "n_step": 2,
    "buffer_size": 8,
    "learning_starts": 24,
    "prioritized": True,
    "hindsight": 0.5,
    "priority_alpha": Try(0.1, {"prioritized": True}),
    "priority_beta": Try(1.0, {"prioritized": True}),
}
Q_LEARNING = REPLAY | {
    "epsilon": 0.0,
    "double": Try(False, {"target_every": 99, "train_every": 1}),
    "dueling": False,
    "target_every": 1,
    "lstm": 2,
    "sequence_length": 2,
    "burn_in": Try(0, {"lstm": 2}),
}
TRIES = {
    et.PPO: COMMON
    | {
        "activation": "relu",
        "rollout_steps": 4,
        "epochs": 3,
        "minibatch_size": 4,
        "entropy": 0.5,
        "clip": 0.001,
        "value_clip": 0.001,
        "target_kl": 1e-9,
        "recompute_advantages": True,
        "gae_lambda": 0.1,
        "value_weight": 9.0,
        "log_std": 0.3,
        "lstm": 2,
        "sequence_length": Try(1, {"lstm": 2}),
        "central_critic": True,
        "magnet": 5.0,
        "magnet_every": Try(1, {"magnet": 5.0}),
    },
    et.DQN: Q_LEARNING | {"cut_traces": False},
    et.QMIX: Q_LEARNING | {"mixer": "vdn", "td_lambda": 0.1, "cut_traces": False},
    et.SAC: REPLAY
    | {"tau": 0.9, "temperature": 1.0, "target_entropy": 5.0, "entropy_share": 0.9}
    | {"recency": 0.0, "actor_every": 3, "weight_decay": 0.9}
    | {"critic_width": 5, "layer_norm": False, "weigh_errors": False},
    et.BC: COMMON | {"activation": "relu", "batch_size": 4, "lstm": 2, "held_out": 0.5},
    et.IQL: COMMON
    | {"activation": "tanh", "batch_size": 4, "lstm": 2, "held_out": 0.5, "epochs": 1}
    | {"expectile": 0.9, "beta": 0.5, "tau": 0.9, "weight_decay": 5.0},
    et.MMD: COMMON
    | {"activation": "relu", "rollout_steps": 4, "temperature": 5.0, "barrier": 0.5}
    | {"magnet": 5.0, "tau": 0.9, "td_lambda": 0.1}
    | {"discount_by": Try("env_step", {"gamma": 0.5})},
    et.League: {
        "size": 1,
        "snapshot_every": 16,
        "opponents": Try("hardest", {"snapshot_every": 300}),
        "self_play": 1.0,
        "players": {"dice": "random"},
        "exploiters": "hunter",
        "weights": Try({"dice": 0}, {"players": {"dice": "random"}}),
    },
    RunSettings: {
        "num_envs": 3,
        "seed": 1,
        "env_args": {"length": 6},
        "late_rewards": False,
        "assign": {"a": "one", "b": "two"},
        "teams": Try([["b"], ["a"]], {"league": {"self_play": 0}}),
        "league": True,
        "constraints": {"move": 0},
        "model": Encoder,
        "views": {"last": et.View(shift=-1)},
        "env_to_module": [et.NormalizeObservations()],
        "module_to_env": [doubled("actions")],
        "learner": [doubled("rewards")],
        "drop_obs": "far",
        "observe_id": True,
        **dict.fromkeys(["ordered_obs", "pointer"], "far"),
        "action_order": [0],
        "without_connectors": "RescaleActions",
        "stochastic": Try(False, {"eval_every": 16, "stochastic": True}),
        "budget": 10_000,
        "dataset": "boxes",
        "start_from": "earlier",
        "anchor_steps": Try(0, {"start_from": "clone"}),
        "device": "cuda:99",
        "compile": True,
        "threads": 2,
        "processes": 1,
        "workers": Try(1, {"env_args": {"actions": (each for each in "a generator")}}),
        **dict.fromkeys(WORKERS, 7) | {"worker_resources": {"CPU": 2}},
        "ray_address": "127.0.0.1:1",
        "overlap": True,
        "learners": Try(1, {"learner": [lambda batch, unsent=(each for each in "ab"): batch]}),
        **dict(zip(LEARNERS, [7, {"CPU": 2}], strict=True)),
        "out": "run",
        "overwrite": Try(True, {"out": "taken"}),
        "checkpoint_seconds": Try(1e-9, {"out": "run", "report_every": 8}),
        "save_buffer": False,
        "report_every": 8,
        "eval_every": 16,
        "eval_episodes": Try(3, {"eval_every": 16}),
        "eval_opponent": Try("random", {"eval_every": 16}),
        "eval_simulations": Try(4, {"eval_every": 16}),
        "eval_env": Try(lambda: Turns(BOX, 5), {"eval_every": 16}),
        "eval_env_args": Try({"length": 5}, {"eval_every": 16}),
        "eval_seed": Try(5, {"eval_every": 16}),
        "best_by": Try("-env_steps", {"stop_at": 1e9, "report_every": 8}),
        "stop_at": Try(-1e9, {"report_every": 8}),
        "hooks": lambda episode: {"length": episode.length},
        "tensorboard": Try(True, {"out": "run"}),
    },
}
TRIES[et.APPO] = TRIES[et.PPO] | {"max_ratio": 0.5, "max_trace": 0.5}
REFUSED = {
    et.APPO: {"recompute_advantages"},
    et.DQN: {"hindsight"},
    et.SAC: {"hindsight", "entropy_share"},
    et.QMIX: {"n_step", "hindsight"},
    et.League: {"exploiters"},
    et.BC: {"gamma", "normalize_rewards", "discount_by", "horizon"},
    RunSettings: {"device", "dataset", "workers", "ray_address", *WORKERS}
    | {"eval_simulations", "ordered_obs", "pointer", "action_order", "learners", *LEARNERS},
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    timed = type("Timed", (Turns,), {"clock_time": lambda game: game.t**2})
    et.record(timed, folder / "moves", 20)
    et.record(lambda: Turns(BOX), folder / "boxes", 2)
    et.Trainer(lambda: Turns(BOX), et.PPO(**SMALL[et.PPO]), seed=9).save(folder / "earlier")
    et.Trainer(None, et.BC(hidden=4), dataset=folder / "boxes").save(folder / "clone")
    return folder


def visible(kind, settings, inputs, folder):
    """What a short run shows: its rows, its files, its weights and where it ran."""
    own = {} if kind in SMALL else dict(settings)
    if kind is et.League:
        own = {"league": et.League(**{"snapshot_every": 32, "self_play": 0} | settings)}
    learner = kind if kind in SMALL else et.DQN if "save_buffer" in settings else et.PPO
    algorithm = learner(**SMALL[learner] | (settings if kind in SMALL else {}))
    own |= {"dataset": inputs / "moves"} if learner in (et.BC, et.IQL) else {"num_envs": 2} | own
    own |= {key: inputs / settings[key] for key in ("dataset", "start_from") if key in settings}
    own |= {"teams": [["a"], ["b"]]} if kind is et.QMIX else {}  # so that a team has to wait
    own |= {"out": folder / settings["out"]} if "out" in settings else {}
    seen, steps = [], []

    def env(actions=None, length=7):
        game = Turns(BOX if learner in (et.PPO, et.APPO, et.SAC) else None, length)
        game.clock_time = (lambda: game.t**2) if "horizon" in settings else None
        step = game.step
        game.step = lambda actions: steps.append(os.getpid()) or step(actions)
        return game

    def watch(trainer, row):
        index = folder / "run" / "checkpoint.json"
        saved = index.exists() and json.loads(index.read_text())["sections"]["training"]["data"]
        untimed = {key: each for key, each in row.items() if "second" not in key}
        seen.append((untimed, torch.get_num_threads(), saved and saved["metrics"]["totals"][0]))

    if settings.get("out") == "taken":
        et.Trainer(env, algorithm).save(folder / "taken")
    with et.Trainer(env, algorithm, **own) as trainer:
        steps_to_take = 900 if "snapshot_every" in settings else 128 if kind not in SMALL else 48
        trainer.train(steps_to_take, watch)
        trainer.save(folder / "saved")
    # The names of a checkpoint's files hold the checksums of their arrays.
    files = sorted(str(path.relative_to(folder)) for path in folder.glob("*/[!.]*"))
    return seen, files, bool(steps)


def test_every_setting_is_tried():
    assert {kind: set(tries) for kind, tries in TRIES.items()} == {
        kind: set(kind.model_fields) for kind in TRIES
    }
    public = (getattr(et, name) for name in et.__all__)
    with_settings = {each for each in public if hasattr(each, "model_fields")}
    # AlphaZero needs a game, so test_alphazero.py tries its settings.
    assert with_settings - {et.Algorithm, et.AlphaZero} < set(TRIES)


@pytest.mark.parametrize("kind", TRIES, ids=lambda kind: kind.__name__)
def test_equal_settings_show_the_same(kind, inputs, tmp_path):
    assert visible(kind, {}, inputs, tmp_path / "1") == visible(kind, {}, inputs, tmp_path / "2")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, id=f"{kind.__name__}-{name}")
        for kind in TRIES
        for name in TRIES[kind]
        if kind is not et.APPO or name in kind.__annotations__  # the rest are PPO's
    ],
)
def test_a_setting_changes_something_or_is_refused(kind, name, inputs, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # each look takes a second
    monkeypatch.setattr("everyturn.core.training.saving.time", clock)
    tried = TRIES[kind][name]
    value, context = tried if isinstance(tried, Try) else Try(tried)
    context = context | {"save_buffer": True} if name == "save_buffer" else context
    if name == "overwrite":
        with pytest.raises(et.UsageError, match="already holds a run"):
            visible(kind, context, inputs, tmp_path / "without")
        assert visible(kind, context | {name: value}, inputs, tmp_path / "with")[0]
        return
    context = {} if (kind, name) == (et.BC, "horizon") else context
    without = visible(kind, context, inputs, tmp_path / "without")
    if name in REFUSED.get(kind, ()):
        with pytest.raises(et.UsageError, match=name.removesuffix("s")):
            visible(kind, context | {name: value}, inputs, tmp_path / "with")
    else:
        assert visible(kind, context | {name: value}, inputs, tmp_path / "with") != without


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (et.DQN(priority_alpha=0.2), {}, "priority_alpha has no effect without prioritized"),
        (et.SAC(priority_beta=1), {}, "priority_beta has no effect without prioritized"),
        (et.PPO(sequence_length=4), {}, "sequence_length has no effect without lstm"),
        (et.PPO(), {"eval_opponent": "random"}, "eval_opponent has no effect without eval_every"),
        (et.PPO(), {"checkpoint_seconds": 5}, "checkpoint_seconds has no effect without out"),
        (et.BC(), {"dataset": "data", "processes": 2}, "processes has no effect on BC"),
    ],
)
def test_a_setting_without_its_switch_is_refused(algorithm, settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(Toy, algorithm, **settings)


def test_a_switch_may_be_turned_off_by_itself():
    algorithm = et.DQN(prioritized=False, priority_alpha=0.2)
    trainer = et.Trainer(Toy, algorithm, workers=0, max_lag=2, eval_every=None, eval_episodes=3)
    assert "evaluation" not in trainer.train(4)


def test_a_deviation_for_discrete_actions_is_reported():
    with pytest.warns(UserWarning, match="log_std has no effect without Box actions"):
        et.Trainer(Toy, et.PPO(log_std=0))


def test_a_stored_deviation_is_not_reported_when_only_code_is_given_again(tmp_path):
    class Own(et.PPO):
        pass

    with pytest.warns(UserWarning, match="log_std"):
        et.Trainer(Toy, Own(log_std=-0.5)).save(tmp_path)  # which was the default
    with warnings.catch_warnings(action="error"):
        for algorithm in (Own, Own()):
            et.Trainer.load(tmp_path, env=Toy, algorithm=algorithm)
        et.Trainer(Toy, Own(), start_from=tmp_path)


@pytest.mark.parametrize("start", [et.Runner, et.Trainer])
def test_a_vector_environment_refuses_another_number_of_environments(start):
    with pytest.raises(et.UsageError, match="num_envs is 3, but the vector environment has 2"):
        start(lambda: gymnasium.make_vec("CartPole-v1", 2), num_envs=3)
