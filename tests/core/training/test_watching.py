"""Evaluations, reports and saves never change what a run learns."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.core.policies.config_io import ALGORITHMS
from tests.toys import Crowd, Toy, weights_of

ON_POLICY = {"rollout_steps": 12, "epochs": 2, "hidden": (8,), "normalize_obs": True}
REPLAY = {"learning_starts": 8, "batch_size": 8, "hidden": (8,), "train_every": 24}


class Noisy(Toy):
    """Draws from the global generators, as many environments do."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.random() + torch.rand(1).item() + np.sum(action), *rest


class Probing(et.PPO):
    def metrics(self, net, scheduled):
        return {"probe": torch.rand(1) + np.random.random()}


def boxes():
    return Noisy(actions=spaces.Box(-1, 1, (1,)))


RUNS = {
    "ppo": (Noisy, Probing(**ON_POLICY), {}),
    "ppo-lstm-league": (Crowd, et.PPO(**ON_POLICY, lstm=4), {"league": {"snapshot_every": 20}}),
    "ppo-decay": (Noisy, et.PPO(**ON_POLICY, lr_decay=True), {"overlap": True}),
    "appo": (Noisy, et.APPO(**ON_POLICY), {}),
    "mmd": (Crowd, et.MMD(hidden=(8,), rollout_steps=ON_POLICY["rollout_steps"]), {}),
    "dqn": (Noisy, et.DQN(**REPLAY, prioritized=True, epsilon=[(0, 1), (90, 0)]), {}),
    "sac": (boxes, et.SAC(**REPLAY, normalize_rewards=True), {}),
    "qmix": (Crowd, et.QMIX(**REPLAY, sequence_length=2), {"teams": "all"}),
    "alphazero": (
        "openspiel:tic_tac_toe",
        et.AlphaZero(hidden=(8,), batch_size=8, train_every=24, simulations=4),
        {},
    ),
    "iql": (Noisy, et.IQL(hidden=(8,), batch_size=4), None),
    "bc": (Noisy, et.BC(hidden=(8,), batch_size=4), None),
}


def test_every_algorithm_is_watched():
    assert set(ALGORITHMS) <= set(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_watching_changes_no_weight(name, tmp_path):
    env, algorithm, settings = RUNS[name]
    if settings is None:
        et.record(env, tmp_path / "data", 8)
    settings = {"dataset": tmp_path / "data"} if settings is None else {"num_envs": 2, **settings}

    def weights(callback=None, **watching):
        np.random.seed(0)
        with et.Trainer(env, algorithm, **settings, **watching) as trainer:
            before = weights_of(trainer)
            trainer.train(96, callback)
            assert weights_of(trainer) != before
            return weights_of(trainer)

    def look(trainer, row):
        trainer.save(tmp_path / "copy")
        trainer.evaluate(1, explore=True)

    watching = {"eval_every": 7, "eval_episodes": 1, "report_every": 1, "checkpoint_seconds": 1e-9}
    assert weights(look, out=tmp_path / "run", **watching) == weights()
