"""The stored sample of checkpoint format 2 opens and resumes. It never changes.

It is 48 steps of `Crowd`, in which PPO and a user's DQN share a trunk. That DQN has a torch
optimizer beside our Adam, a column from `prepare`, and a prioritized buffer.
"""

import json
from pathlib import Path

import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import Crowd, network_of

SAMPLE = Path(__file__).parents[2] / "samples" / "checkpoint-v2"


class Trunk(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 3)

    def forward(self, batch):
        return super().forward(batch["obs"])


class Doubling(et.DQN):
    factor: float = 1.0

    def optimizer(self, net):
        return [torch.optim.SGD(net.actor.parameters(), self.lr, momentum=0.9), tk.Adam()]

    def prepare(self, net, batch):
        return {"doubled": self.factor * batch["rewards"]}


def test_its_policies_answer_the_same():
    assert json.loads((SAMPLE / "checkpoint.json").read_text())["format_version"] == 2
    ppo = et.load_policy(SAMPLE, "a", model=Trunk)
    assert [ppo.probabilities([x])[1] for x in (-2, 2)] == pytest.approx(
        [0.73114, 0.542343], abs=1e-5
    )
    dqn = et.load_policy(SAMPLE, "b", model=Trunk, algorithm=Doubling)
    assert [dqn.act([x]) for x in (-9, 0, 9)] == [1, 1, 1]


def test_it_resumes_with_its_trunk_optimizers_and_buffer(draws_of_the_releases):
    trainer = et.Trainer.load(SAMPLE, env=Crowd, model=(trunk := Trunk()), algorithm=Doubling)
    assert network_of(trainer, "a").encoder.model is network_of(trainer, "b").encoder.model is trunk
    metrics = trainer.train(16)["policies"]
    assert (metrics["a"]["updates"], metrics["b"]["buffer_steps"]) == (4, 64)
    assert trunk.weight.ravel().tolist() == pytest.approx([0.0955, 0.3805, -0.7239], abs=2e-3)
    stored = trainer._learners["b"].sampler.buffer.sample(200)
    assert stored["doubled"].tolist() == (2 * stored["actions"]).tolist()
