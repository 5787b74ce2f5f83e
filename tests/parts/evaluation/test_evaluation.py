"""Evaluation: each episode has its own seed, training is left alone, and who may play."""

import random
from functools import partial

import numpy as np
import pyspiel
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import everyturn as et
from everyturn.core.models.policy import Policy
from everyturn.parts.evaluation.intervals import skewed_interval, t_interval
from tests.toys import QUICK, Toy, loaded


class Starts(Toy):
    """An episode's return is its first observation. Action 0 ends it early."""

    def reset(self, *, seed=None, options=None):
        obs, info = super().reset(seed=seed)
        self.start = float(obs[0])
        return obs, info

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, self.start * (self.t == 1), terminated or action == 0, truncated, info


def test_episode_i_has_one_seed_whatever_the_policy_and_the_number_of_environments():
    def vector():
        return VectorWrapper(SyncVectorEnv([Starts] * 3))

    def returns(env, seed):
        """The return of each episode, which is its start, from the means of ever more."""
        trainer = et.Trainer(env, et.PPO(**QUICK), seed=seed, num_envs=1)
        sums = [n * trainer.evaluate(n, seed=7, explore=True)["return"] for n in range(1, 11)]
        return np.diff(sums, prepend=0)

    first = returns(Starts, 0)
    assert len(set(first.round(6))) == 10
    assert returns(Starts, 1) == pytest.approx(first)
    assert returns(vector, 2) == pytest.approx(first)


class Guessing:
    """Agent "a" ends the game by action 0, and is then paid the number that "b" picked first."""

    possible_agents = ("a", "b")

    def __init__(self, moves):
        self.moves = moves

    def get_observation_space(self, agent):
        return spaces.Discrete(1)

    def get_action_space(self, agent):
        return spaces.Discrete(1000 if agent == "b" else self.moves)

    def reset(self, *, seed=None, options=None):
        self.pick = None
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        self.pick = actions["b"] if self.pick is None else self.pick
        over = actions["a"] == 0
        return {"a": 0, "b": 0}, {"a": over * self.pick}, {"__all__": over}, {}, {}


def test_a_random_opponent_draws_alike_against_any_policy():
    def report(moves):
        players = {"a": et.PPO(**QUICK), "b": "random"}
        trainer = et.Trainer(partial(Guessing, moves), players, num_envs=1)
        return trainer.evaluate(20, "random", seed=7, explore=True)

    one, other = report(2), report(5)
    assert one["return"] == other["return"]
    assert one["return_interval"][1] - one["return"] > 50  # the episodes differ


MIXED = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(-1, 1, (2,)))


@pytest.mark.parametrize(
    ("actions", "algorithm", "settings"),
    [
        (MIXED, et.PPO(**QUICK), {}),
        (MIXED, et.PPO(**QUICK), {"action_order": ["a", "b"]}),
        (MIXED["b"], et.SAC(), {}),
        (spaces.Discrete(3), et.DQN(epsilon=0.5), {}),
    ],
)
def test_one_pass_for_all_episodes_draws_as_a_pass_for_each(
    actions, algorithm, settings, monkeypatch
):
    def env():
        return Toy(
            actions=actions, length=4, pay=lambda _, x: spaces.flatten(actions, x)[1::2].sum()
        )

    def counted(self, log, rows, rng):
        sizes.append(len(rows))
        return act(self, log, rows, rng)

    trainer, sizes, act = et.Trainer(env, algorithm, num_envs=1, **settings), [], Policy.act
    monkeypatch.setattr(Policy, "act", counted)
    together = trainer.evaluate(9, explore=True)["episode_returns"]
    assert set(sizes) == {3}  # nine episodes are played in three environments
    monkeypatch.setattr("everyturn.parts.evaluation.seeding._draws_by_row", lambda actor: False)
    apart = trainer.evaluate(9, explore=True)["episode_returns"]
    assert sizes[-1] == 1 and together == pytest.approx(apart, abs=1e-5)


@pytest.mark.parametrize(
    ("count", "t"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (101, 1.9840), (50_000, 1.9600)]
)
def test_the_interval_has_the_tabulated_values_of_students_t(count, t):
    # One value of `count` among zeros gives a mean of 1, with a standard error of 1.
    assert t_interval([count] + [0] * (count - 1)) == pytest.approx([1 - t, 1 + t], abs=1e-4)


def test_a_report_has_that_interval_widened_for_skew():
    report = et.Trainer(Starts, et.PPO(**QUICK)).evaluate(3)
    assert report["return_interval"] == skewed_interval(np.array(report["episode_returns"]))


class Global(Toy):
    """Seeds the global generators and draws from them."""

    def __init__(self, render_mode=None):
        super().__init__(observe=lambda t: np.float32([sum(draws())]))

    def reset(self, *, seed=None, options=None):
        for seeding in (random.seed, np.random.seed, torch.manual_seed) * (seed is not None):
            seeding(seed)
        return super().reset(seed=seed)

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


def draws():
    return [random.random(), np.random.random(), torch.rand(()).item()]


def test_evaluations_gifs_and_probes_leave_the_global_generators_as_they_were(cli):
    trainer = et.Trainer(Global, et.PPO(**QUICK), num_envs=1)
    trainer.save("run")

    def draws_after(work):
        Global().reset(seed=5)
        work()
        return draws()

    expected = draws_after(lambda: None)
    assert draws_after(lambda: trainer.evaluate(3)) == expected
    central = et.PPO(central_critic=True, **QUICK)  # whose state a probe measures
    assert draws_after(lambda: et.Trainer(Global, central))[:2] == expected[:2]
    film = "eval", "run", "--env", f"{__name__}:Global", "--episodes", 1, "--gif", "one.gif"
    assert draws_after(lambda: cli(*film))[:2] == expected[:2]


class Flat(torch.nn.Module):
    def forward(self, batch):
        return batch["obs"]["observation"]


GAME = "openspiel:tic_tac_toe"


def test_loaded_policies_and_runs_with_a_model_play_round_robins(tmp_path):
    folders = [tmp_path / "own", tmp_path / "default"]
    trainer = partial(et.Trainer, GAME, et.PPO(**QUICK), num_envs=1)
    policies = [loaded(trainer(model=Flat), folders[0], model=Flat), loaded(trainer(), folders[1])]
    by_policy = et.round_robin(policies, 10, env=GAME)
    by_folder = et.round_robin(folders, 10, model=Flat)
    own, default = map(str, folders)
    assert by_policy["table"]["policy_0"]["policy_1"] == by_folder["table"][own][default]
    assert len(et.round_robin([policies[0], folders[1]], 2)["scores"]) == 2
    with pytest.raises(et.UsageError, match="model="):
        et.round_robin(folders, 2)
    assert next(iter(et.round_robin([folders[1], "random", "mcts:500"], 8)["scores"])) == "mcts:500"


def test_a_round_robin_passes_env_args(tmp_path):
    def game(name):
        return pyspiel.load_game(name)

    policy = loaded(et.Trainer(GAME, et.PPO(**QUICK), num_envs=1), tmp_path)
    result = et.round_robin([policy, policy], 2, env=game, env_args={"name": "tic_tac_toe"})
    assert sum(result["scores"].values()) == 1
