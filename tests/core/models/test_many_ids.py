"""`observe_id` with more agents than one-hot vectors suit."""

import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.core.policies import builder
from tests.toys import Crowd

BOX = spaces.Box(-1, 1, (1,))
BRIEF = {"rollout_steps": 2, "epochs": 1, "hidden": (8,)}


def crowd(count):
    return lambda: Crowd([f"a{i}" for i in range(count)], BOX, BOX)


def trainer_of(count, **settings):
    return et.Trainer(crowd(count), et.PPO(**BRIEF), num_envs=1, observe_id=True, **settings)


def test_memory_grows_linearly_with_the_agents():
    def peak(count):
        trainer = trainer_of(count)
        tracemalloc.start()
        try:
            trainer.train(2)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(129)  # loads the kernels
    assert peak(800) < 5 * peak(200)  # 4 times if linear, and 16 times if quadratic


@pytest.mark.parametrize("version", [2, builder.MODEL_VERSION])
def test_each_agent_has_its_own_action_live_loaded_and_started_from(version, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(builder, "MODEL_VERSION", version)
        trainer = trainer_of(130)
    trainer.train(2)
    trainer.save(tmp_path)
    policies = trainer.policy(), et.load_policy(tmp_path)
    policies += (trainer_of(130, start_from=tmp_path).policy(),)
    actions = [[each.act([0.5], f"a{i}").item() for i in (0, 64, 129)] for each in policies]
    assert actions[0] == actions[1] == actions[2]
    assert len(set(actions[0])) == 3
    first_layer = policies[1]._policy.network.actor.weight0
    assert len(first_layer) == 1 + (130 if version == 2 else 32)


def test_a_model_and_an_export_still_take_one_hot_vectors(tmp_path):
    class Counting(torch.nn.Module):
        def forward(self, batch):
            assert batch.keys() == {"obs", "agent_one_hot"}
            return batch["agent_one_hot"] @ torch.arange(130.0)[:, None] / 200

    policy = trainer_of(130, model=Counting).policy()
    policy._policy.network.actor = torch.nn.Identity()
    assert [policy.act([0], f"a{i}").item() for i in (0, 100)] == [0, 0.5]
    policy.export(tmp_path / "policy.onnx")
    inputs = {"agent_one_hot": np.eye(130, dtype=np.float32)[[0, 100, 50]]}
    inputs["obs"] = np.zeros((3, 1), np.float32)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)
    assert actions.ravel().tolist() == [0, 0.5, 0.25]
