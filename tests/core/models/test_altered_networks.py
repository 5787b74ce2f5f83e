"""Whatever is done to a network, the function that acts is the function that learns."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.utils import parametrizations, prune

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.compiling import graphs
from tests.toys import QUICK, Toy, counting, network_of, target_of

BOX = spaces.Box(-1, 1, (1,))
MIXED = spaces.Tuple([spaces.Discrete(3), BOX])
SMALL = {"hidden": (8,), "learning_starts": 8, "batch_size": 8}


def shifted(*call):
    return call[-1] + torch.linspace(-0.5, 1, call[-1].shape[1])


def subclass(net, **methods):
    net.__class__ = type("Mine", (type(net),), methods)


def shift_forward(net):
    subclass(net, forward=lambda self, batch: shifted(tk.Network.forward(self, batch)))


def own_distribution(net):
    def distribution(self, batch, features=None):
        return tk.Distribution(self.actions, shifted(self(batch)), None, self.log_std - 1)

    subclass(net, distribution=distribution)


def other_head(net):
    head = type(net.actor)([1, 8, 4], "relu", 1.0)
    net.add_module("actor", head)


AT_ANY_TIME = {
    "hook on the head": lambda net: net.actor.register_forward_hook(shifted),
    "hook on the encoder": lambda net: net.encoder.register_forward_hook(shifted),
    "hook on the network": lambda net: net.register_forward_hook(shifted),
    "hook before the head": lambda net: net.actor.register_forward_pre_hook(lambda _, x: -x[0]),
    "assigned forward": lambda net: setattr(net.encoder, "forward", lambda x: 3 - x["flat"]),
    "overridden forward": shift_forward,
    "overridden distribution": own_distribution,
    "replaced head": other_head,
    "replaced weight": lambda net: setattr(net.actor, "bias1", nn.Parameter(torch.arange(4.0))),
    "replaced log_std": lambda net: setattr(net, "log_std", nn.Parameter(torch.ones(1))),
}
WHEN_BUILT = {
    "spectral_norm": lambda net: parametrizations.spectral_norm(net.actor, "weight0"),
    "spectral_norm as a hook": lambda net: nn.utils.spectral_norm(net.actor, "weight1"),
    "weight_norm on the critic": lambda net: parametrizations.weight_norm(net.critic, "weight1"),
    "pruning": lambda net: prune.l1_unstructured(net.actor, "weight0", 0.5),
}


def altered(kind, alter):
    class Altered(kind):
        def network(self, spec):
            alter(net := super().network(spec))
            return net

    return Altered


class Comparing(et.PPO):
    """Reports how far the log-probabilities of its loss lie from those of acting."""

    def prepare(self, net, batch):
        learned = net.distribution(batch, net.features(batch)).log_prob(batch)
        return super().prepare(net, batch) | {"gap": (learned - batch["action_logp"]).abs().max()}


def gap(trainer):
    return trainer.train(16)["policies"]["policy"]["gap"]


def toy(actions=None):
    return lambda: Toy(actions=actions, observe=counting, pay=lambda obs, _: float(obs[0]))


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize("name", AT_ANY_TIME | WHEN_BUILT)
def test_a_network_that_was_altered_acts_as_it_learns_and_loads(name, tmp_path):
    kind = altered(Comparing, (AT_ANY_TIME | WHEN_BUILT)[name])
    trainer = et.Trainer(toy(MIXED), kind(**QUICK, magnet=0.1))
    assert max(gap(trainer), gap(trainer)) < 1e-4
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path, env=toy(MIXED), algorithm=kind)
    np.testing.assert_equal(*(each.policy().act([1.0]) for each in (trainer, again)))


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize("name", AT_ANY_TIME)
def test_a_network_may_be_altered_between_two_rounds(name):
    trainer = et.Trainer(toy(MIXED), Comparing(**QUICK))
    trainer.train(16)
    AT_ANY_TIME[name](net := network_of(trainer))
    before = [each.detach().clone() for each in net.parameters()]
    assert max(gap(trainer), gap(trainer)) < 1e-4
    assert not any(map(torch.equal, before, net.parameters()))


def test_a_hook_on_every_module_acts_too():
    policy = et.Trainer(toy(), et.PPO(**QUICK)).policy()
    with nn.modules.module.register_module_forward_hook(lambda *call: call[2] * 0):
        assert policy.probabilities([5.0]).tolist() == pytest.approx([1 / 3] * 3, abs=1e-9)


@pytest.mark.parametrize(("kind", "actions"), [(et.DQN, None), (et.SAC, BOX)])
def test_a_hook_on_the_whole_network_is_part_of_every_loss(kind, actions):
    trainer = et.Trainer(toy(actions), kind(**SMALL, **{"weight_decay": 0} if actions else {}))
    network_of(trainer).register_forward_hook(lambda *call: call[2] * 0)
    before = network_of(trainer).actor.weight1.detach().clone()
    assert trainer.train(16)["policies"]["policy"]["updates"]
    # The hook lets no gradient through. Adam's floor of 1e-15 moves a weight by about 1e-10.
    torch.testing.assert_close(network_of(trainer).actor.weight1, before, atol=1e-7, rtol=0)


def test_the_target_network_gets_a_late_hook_and_keeps_its_weights():
    trainer = et.Trainer(toy(), et.DQN(**SMALL, dueling=False, target_every=1000))
    trainer.train(16)
    batch = tk.Batch(inputs={"flat": torch.ones(1, 1)})
    before = target_of(trainer)(batch)
    network_of(trainer).actor.register_forward_hook(lambda *call: call[2] + 7)
    trainer.train(8)
    torch.testing.assert_close(target_of(trainer)(batch), before + 7)


@pytest.mark.parametrize(
    "alter",
    [
        WHEN_BUILT["spectral_norm"],
        lambda net: setattr(net, "more", nn.Linear(1, 1)),
        lambda net: net.critic.requires_grad_(False),
    ],
)
def test_a_late_change_to_what_the_optimizer_trains_is_refused(alter):
    trainer = et.Trainer(toy(), et.PPO(**QUICK))
    alter(network_of(trainer))
    with pytest.raises(et.UsageError, match="after the optimizer was built"):
        trainer.train(16)


@pytest.mark.usefixtures("raw_units")
def test_an_export_has_the_hooks_and_parametrizations(tmp_path):
    def alter(net):
        WHEN_BUILT["spectral_norm as a hook"](net)
        net.register_forward_hook(lambda *call: call[2] / 4 + 0.25)

    trainer = et.Trainer(toy(BOX), altered(et.PPO, alter)(**QUICK))
    trainer.train(16)
    trainer.policy().export(tmp_path / "policy.onnx")
    obs = np.float32([[0], [2]])
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})
    expected = network_of(trainer)(tk.Batch(inputs={"flat": torch.tensor(obs)})).detach()
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    np.testing.assert_allclose([trainer.policy().act(x) for x in obs], expected, atol=1e-5)


@pytest.fixture
def built(monkeypatch):
    """The programs that were built, from the first update on."""
    found, program = [], graphs.Program
    monkeypatch.setattr(graphs, "Program", lambda *given: found.append(1) or program(*given))
    monkeypatch.setattr("everyturn.core.training.learners._EAGER_UPDATES", 0)
    return found


def one_round_of_a_long_run(trainer):
    trainer.train(10**9, lambda *_: True)


def test_only_a_loss_that_is_declared_pure_is_compiled_by_default(built):
    class Silent(et.PPO):
        def loss(self, net, batch, update):
            return super().loss(net, batch, update)

    class Declared(Silent):
        pure_loss = True

    for kind, count in ((Silent, 0), (Declared, 1), (et.PPO, 2)):
        one_round_of_a_long_run(et.Trainer(toy(), kind(**QUICK), report_every=1))
        assert len(built) == count


@pytest.mark.parametrize("compile", [None, True])
def test_a_late_hook_ends_the_default_graph_and_renews_a_required_one(built, compile):
    trainer = et.Trainer(toy(), et.PPO(**QUICK), report_every=1, compile=compile)
    one_round_of_a_long_run(trainer)
    network_of(trainer).critic.register_forward_hook(lambda *call: call[2] + 1)
    one_round_of_a_long_run(trainer)
    assert len(built) == (2 if compile else 1)
    assert bool(trainer._learners["policy"].updater.graph) == bool(compile)


def test_a_replaced_buffer_returns_to_the_address_that_a_cuda_graph_reads():
    layer = nn.BatchNorm1d(2).requires_grad_(False)
    slots = [(layer._buffers, "running_mean"), (layer._parameters, "bias")]
    homes = [owner[key].detach() for owner, key in slots]
    layer.running_mean, layer.bias.data = torch.tensor([1.0, 2]), torch.tensor([3.0, 4])
    graphs._bring_back(slots, homes)
    assert [each.tolist() for each in homes] == [[1, 2], [3, 4]]
    assert [owner[key].data_ptr() for owner, key in slots] == [x.data_ptr() for x in homes]
    layer.running_mean = torch.zeros(3)
    with pytest.raises(et.UsageError, match=r"'running_mean' must keep the shape \[2\]"):
        graphs._bring_back(slots, homes)


def wrapped_forward(net):
    forward = net.actor.forward
    net.actor.forward = lambda x: 2 * forward(x)


def hook_with_a_parameter(net):
    net.bias = nn.Parameter(torch.zeros(4))
    net.actor.register_forward_hook(lambda _, __, outputs: outputs + net.bias)


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize("change", [wrapped_forward, hook_with_a_parameter])
def test_a_function_in_the_target_network_reads_the_targets_own_weights(change):
    class Changed(et.DQN):
        def network(self, spec):
            change(net := super().network(spec))
            return net

    trainer, batch = (
        et.Trainer(Toy, Changed(**SMALL, target_every=10**6)),
        {"flat": torch.ones(1, 1)},
    )
    before = network_of(trainer).q({"inputs": batch}).detach()
    trainer.train(64)
    assert not network_of(trainer).q({"inputs": batch}).equal(before)
    torch.testing.assert_close(target_of(trainer).q({"inputs": batch}), before)


def test_dqn_acts_by_its_networks_own_q():
    class WithPrior(et.DQN):
        prior: int

        def network(self, spec):
            net = super().network(spec)
            q, bonus = type(net).q, 100 * torch.eye(3)[self.prior]
            subclass(net, q=lambda self, batch: q(self, batch) + bonus)
            return net

    policies = [et.Trainer(Toy, WithPrior(prior=each)).policy() for each in range(3)]
    assert [each.act(counting(1)) for each in policies] == [0, 1, 2]


def test_a_shortcut_that_acting_would_skip_cannot_be_overridden():
    with pytest.raises(et.UsageError, match="Override forward"):
        type("Mine", (tk.Network,), {"outputs_from": shifted})


def test_a_model_that_writes_to_its_input_gets_a_new_one_at_each_call():
    seen = set()

    class Halving(nn.Linear):
        def forward(self, batch):
            seen.update(batch["obs"].div_(2).flatten().tolist())
            return super().forward(batch["obs"])

    env = lambda: Toy(observe=lambda t: counting(1))  # noqa: E731
    trainer = et.Trainer(env, et.DQN(**SMALL), model=Halving(1, 4))
    seen.clear()
    trainer.train(32)
    assert seen == {0.5}
