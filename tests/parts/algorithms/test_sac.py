"""What SAC adds to the published method: weighted errors, decay, a slower actor, and recency."""

import functools
from math import log

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import Toy, fix_outputs, network_of, target_of

TINY = {"hidden": 4, "batch_size": 8, "learning_starts": 1}


def pushing():
    return Toy(actions=spaces.Box(-1, 1, (1,)))


@pytest.mark.parametrize(("spread", "usual", "counted"), [(4, 2, 4), (400, 20, 200)])
def test_a_step_weighs_less_where_errors_are_large(spread, usual, counted):
    algorithm = et.SAC(actor_every=2)
    trainer = et.Trainer(pushing, algorithm)
    net, update, zeros = network_of(trainer), tk.Update(target_of(trainer)), torch.zeros(2, 1)
    net.scale.active, update._number = False, 1
    fix_outputs(net.critics, [[[0.0]], [[0.0]]])
    log_spreads = torch.tensor([[0.0], [log(spread)]], requires_grad=True)
    net.spread.register_forward_hook(lambda *_: log_spreads)
    batch = {"inputs": {"flat": zeros}, "new_inputs": {"flat": zeros}, "continuous": zeros}
    batch |= {"new_noise": zeros, "rewards": torch.tensor([3.0, 2.0]), "discounts": zeros[:, 0]}

    loss = algorithm.loss(net, tk.Batch(batch, weights=torch.full((2,), 0.5)), update)
    loss.total.backward()

    pull = 3 / (usual + 1) + 2 / (usual + counted)
    assert net.critics.bias2.grad.ravel().tolist() == pytest.approx([-pull, -pull])
    assert (2 * log_spreads.grad).ravel().tolist() == pytest.approx([1 - 3 / 1, 1 - 2 / spread])
    assert loss.metrics == {"critic_loss": (3**2 + 2**2) / 2}  # and no loss of the actor's
    assert net.actor.bias2.grad is None


def test_layer_norm_makes_a_critic_blind_to_the_scale_of_a_hidden_layer():
    net, x = network_of(et.Trainer(pushing, et.SAC(layer_norm=True))), 10 * torch.rand(5, 2) + 10
    with torch.no_grad():
        before = net.critics(x)
        net.critics.weight0 *= 3
        net.critics.weight1 *= 2
        torch.testing.assert_close(net.critics(x), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("obs", "given", "width"), [(9, None, 4), (10, None, 128), (10, 0, 4)])
def test_critics_with_many_inputs_are_wider(obs, given, width):
    env = functools.partial(Toy, spaces.Box(0, 1, (obs,)), spaces.Box(-1, 1, (1,)))
    net = network_of(et.Trainer(env, et.SAC(hidden=4, critic_width=given)))
    assert (net.actor.bias0.shape[-1], net.critics.bias0.shape[-1]) == (4, width)


def test_only_the_actor_and_the_critics_decay():
    found = []
    for decay in (0, 1):
        trainer = et.Trainer(pushing, et.SAC(**TINY, weight_decay=decay, lr=0.1, actor_every=1))
        trainer.train(1)
        found.append(network_of(trainer).state_dict())
    changed = {name for name, each in found[0].items() if not each.equal(found[1][name])}
    assert {name.split(".")[0] for name in changed} == {"actor", "critics"}


def drawn_shares(trainer, bins):
    """The share of the draws that falls on each of equal parts of the buffer, oldest first."""
    buffer = trainer._learners["policy"].sampler.buffer
    numbers = buffer.sample(8000, gamma=1)["indexes"]
    places = numbers - (buffer._ring.added - len(buffer))
    return np.bincount(places * bins // len(buffer), minlength=bins) / len(places)


@pytest.mark.parametrize("steps", [20, 53])
def test_replay_prefers_recent_steps_also_after_it_has_wrapped(steps):
    trainer = et.Trainer(pushing, et.SAC(recency=1, buffer_size=20, learning_starts=99))
    trainer.train(steps)
    np.testing.assert_allclose(drawn_shares(trainer, 4), np.array([1, 3, 5, 7]) / 16, atol=0.03)


def test_a_datasets_steps_keep_their_share_also_after_a_resume(tmp_path):
    et.record(pushing, tmp_path / "data", 4)
    trainer = et.Trainer(pushing, et.SAC(recency=1, learning_starts=99), dataset=tmp_path / "data")
    np.testing.assert_allclose(drawn_shares(trainer, 2), [1 / 2, 1 / 2], atol=0.03)
    trainer.train(20)
    trainer.save(tmp_path / "run")
    for each in (trainer, et.Trainer.load(tmp_path / "run", env=pushing)):
        np.testing.assert_allclose(drawn_shares(each, 4), np.array([2, 2, 1, 3]) / 8, atol=0.03)


def test_the_defaults_of_a_budget_are_stored_and_load(tmp_path):
    trainer = et.Trainer(pushing, et.SAC(), budget=100_000)
    trainer.save(tmp_path)
    algorithm = et.load_policy(tmp_path)._policy.algorithm
    assert algorithm.lr_decay and algorithm.entropy_share[-1][0] == 80_000


def test_settings_that_cannot_be_obeyed_are_refused():
    with pytest.raises(et.UsageError, match="recency has no effect with priorities"):
        et.Trainer(pushing, et.SAC(recency=0.5, prioritized=True))
    with pytest.raises(et.UsageError, match=r"entropy_share.*below 1"):
        et.SAC(entropy_share=[(0, 1), (10, 0.5)])
