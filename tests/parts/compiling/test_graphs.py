"""When updates are compiled, and what becomes of one that cannot be."""

import random

import numpy as np
import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.training import learners
from tests.conformance import small, state_of
from tests.toys import QUICK, Crowd


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(learners, "_EAGER_UPDATES", 0)


def test_compiled_policies_share_a_trunk_and_step_a_torch_optimizer_as_eager_ones_do():
    class Momentum(et.DQN):
        def optimizer(self, net):
            return [torch.optim.SGD(net.actor.parameters(), self.lr, momentum=0.5), tk.Adam()]

        def target(self):
            return tk.Polyak(0.1)

    class Trunk(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch["obs"])

    def trained(compile):
        torch.manual_seed(0)
        algorithms = dict.fromkeys("ab", small(Momentum))
        trainer = et.Trainer(Crowd, algorithms, model=Trunk(1, 3), compile=compile)
        trainer.train(60)
        return state_of(trainer)

    torch.testing.assert_close(trained(True), trained(False), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "leave", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, lambda _: random.random()]
)
def test_a_loss_that_is_not_pure_is_named_and_runs_eagerly(leave):
    class Peeking(et.PPO):
        pure_loss = True

        def loss(self, net, batch, update):
            return super().loss(net, batch, update).total * float(leave(batch["returns"].std()))

    trainer = et.Trainer("CartPole-v1", Peeking(**QUICK), report_every=1)
    with pytest.warns(UserWarning, match="Peeking.loss could not be compiled, so it runs eagerly"):
        assert trainer.train(10**9, lambda *_: True)["policies"]["policy"]["updates"] == 1
    with pytest.raises(et.UsageError, match=r"compile=True failed.*Peeking\.loss"):
        et.Trainer("CartPole-v1", Peeking(**QUICK), compile=True).train(128)


@pytest.mark.parametrize("first", [float, np.array, torch.tensor, lambda x: [x]])
def test_a_plain_attribute_that_changes_is_never_frozen(first):
    class Doubling(et.PPO):
        pure_loss = True

        def network(self, spec):
            net = super().network(spec)
            net.beta = first(1.0)
            return net

        def prepare(self, net, batch):
            net.beta *= 2
            return super().prepare(net, batch)

    trainer = et.Trainer("CartPole-v1", Doubling(**QUICK), report_every=1)
    with pytest.warns(UserWarning, match=r"runs eagerly.*\.beta has changed.*register_buffer"):
        trainer.train(10**9, lambda _, row: row["policies"]["policy"]["updates"] > 1)
    assert not trainer._learners["policy"].updater.graph
    with pytest.raises(et.UsageError, match=r"compile=True failed.*\.beta has changed"):
        et.Trainer("CartPole-v1", Doubling(**QUICK), compile=True).train(256)


def test_a_model_may_keep_what_it_last_computed():
    class Keeping(torch.nn.Linear):
        def forward(self, batch):
            self.last = super().forward(batch["obs"])
            return self.last

    algorithm = et.PPO(**QUICK, lstm=2)
    trainer = et.Trainer("CartPole-v1", algorithm, model=Keeping(4, 2), compile=True)
    assert trainer.train(256)["policies"]["policy"]["updates"] > 1


def test_by_default_it_switches_at_a_fixed_update_whatever_the_calls_of_train(monkeypatch):
    monkeypatch.setattr(learners, "_EAGER_UPDATES", 5)

    def trained(calls):
        trainer = et.Trainer("CartPole-v1", small(et.PPO), num_envs=1, report_every=1)
        updater, modes = trainer._learners["policy"].updater, []
        for steps in calls:
            trainer.train(steps, lambda *_: modes.append(bool(updater.graph)))
        assert modes == [False, False, False, True, True]  # each round makes two updates
        return state_of(trainer)

    torch.testing.assert_close(trained([60]), trained([12, 36, 12]), atol=0, rtol=0)
