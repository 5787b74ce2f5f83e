"""When updates are compiled, and what becomes of one that cannot be."""

import random
import types

import numpy as np
import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.training import learners
from everyturn.parts.compiling import graphs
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


class Shifted(et.DQN):
    """Its loss is near the buffer `shift`, which each update raises by 1."""

    pure_loss = True

    def network(self, spec):
        net = super().network(spec)
        net.register_buffer("shift", torch.tensor(0))
        return net

    def loss(self, net, batch, update):
        net.shift.data = net.shift + 1
        return batch.mean(net.q(batch)[:, 0] + net.shift)


@pytest.mark.parametrize(
    ("change", "when"), [("dtype", 1), ("shape", 1), ("method", 1), ("method", 0)]
)
def test_an_update_follows_buffers_and_methods_that_are_replaced(change, when):
    def trained(compile):
        trainer = et.Trainer("CartPole-v1", small(Shifted, target_every=99), compile=compile)
        net, losses, bonus = trainer._learners["policy"].policy.network, [], [0]
        for call in range(3):
            if call == when and change == "method":
                net.q = lambda batch: net(batch)[:, :2] + bonus[0]
            elif call == when:
                net.shift = net.shift * 0.5 if change == "dtype" else net.shift + torch.arange(16)
            bonus[0] += 100
            losses.append(trainer.train(21)["policies"]["policy"]["loss"])
        return losses, net.shift, bool(trainer._learners["policy"].updater.graph)

    (*found, compiled), (*expected, _) = trained(None), trained(False)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    assert compiled == (change != "method")


def test_a_batch_with_text_runs_eagerly():
    class Labelled(et.DQN):
        pure_loss = True

        def learn(self, net, batches, step):
            step(self.loss, (batch | {"label": "text"} for batch in batches))

    with pytest.warns(UserWarning, match="its batch holds 'text', which is no tensor"):
        row = et.Trainer("CartPole-v1", small(Labelled)).train(18)
    assert row["policies"]["policy"]["updates"] == 3


def test_a_further_shape_is_compiled_only_if_it_keeps_coming(monkeypatch):
    class Growing(et.DQN):
        pure_loss = True

        def learn(self, net, batches, step):
            for batch in batches:
                step(self.loss, [batch.rows(range(size)) for size in (2, 3, 4, 4, 4, 5)])

    monkeypatch.setattr(graphs, "_GRAPHS_AT_ONCE", 1)
    monkeypatch.setattr(graphs, "_MISSES", 2)
    trainer = et.Trainer("CartPole-v1", small(Growing))
    assert trainer.train(12)["policies"]["policy"]["updates"] == 6
    assert len(trainer._learners["policy"].updater.graph._graphs) == 2


def test_compiled_values_read_shared_states_and_never_miss_a_column():
    class Checked(et.PPO):
        pure_loss = True

        def network(self, spec):
            net = super().network(spec)
            net.paid = types.MethodType(lambda net, x: net.value(x) + x.get("rewards", 0), net)
            return net

        def prepare(self, net, batch):
            for method in (net.expected_return, net.paid):
                torch.testing.assert_close(batch.map(method), method(batch))
            return super().prepare(net, batch)

    algorithm = small(Checked, central_critic=True)
    trainer = et.Trainer(Crowd, algorithm, num_envs=3)
    trainer.train(108)
    values, paid = trainer._learners["policy"].updater.graph._maps.values()
    assert values and not paid


@pytest.mark.parametrize(
    ("width", "length", "compiled"), [(4, 2, True), (129, 2, False), (4, 65, False)]
)
def test_a_wide_or_long_lstm_is_left_to_torch(width, length, compiled):
    trainer = et.Trainer("CartPole-v1", et.PPO(**QUICK, lstm=width, sequence_length=length))
    trainer.train(16)
    assert bool(trainer._learners["policy"].updater.graph) == compiled
