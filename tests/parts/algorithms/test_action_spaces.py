"""SAC and DQN on discrete, masked, multi-part and hybrid actions, by hand-computed values."""

import functools
from math import log

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from tests.conformance import ACTIONS, Cued, assert_learned_alike, small
from tests.toys import Toy, fix_outputs, network_of, target_of

PARTS, UNIT = spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (1,))
HYBRID = spaces.Tuple([PARTS, UNIT])
ZERO = torch.zeros(1, 1)
NORMAL_AT_0 = 0.5 * log(2 * np.pi)  # minus the log-density


def without_units(actions, algorithm):
    trainer = et.Trainer(lambda: Toy(actions=actions), algorithm)
    network_of(trainer).scale.active = False
    return network_of(trainer), target_of(trainer)


def one_step(**columns):
    """The options 1 and 0 were taken, and earned 1. Next, the option 2 is illegal."""
    batch = {"inputs": {"flat": ZERO}, "new_inputs": {"flat": ZERO}, "weights": torch.ones(1)}
    batch |= {"rewards": torch.ones(1), "discounts": torch.tensor([0.5])}
    batch |= {"new_action_mask": torch.tensor([[True, True, False, True, True]])}
    return tk.Batch(batch | {"discrete": torch.tensor([[1, 0]])} | columns)


def test_sacs_losses_for_a_masked_hybrid_action():
    algorithm = et.SAC(temperature=1, target_entropy=-1, weigh_errors=False)
    net, target = without_units(HYBRID, algorithm)
    fix_outputs(net.actor, [0.0] * 7)  # uniform among the options, and standard normal
    # The base, three terms for the first entry, and two and the padding for the second.
    fix_outputs(net.critics, [[[1.0, 0, 3, 6, 10, 20, 999]], [[50.0, 0, 0, 0, 0, 0, 0]]])
    fix_outputs(target.critics, [[[90.0, 0, 0, 0, 0, 0, 0]], [[4.0, 2, 6, 999, 10, 30, 999]]])
    batch = one_step(continuous=ZERO, noise=ZERO, new_noise=ZERO)

    (update := tk.Update(target)).scheduled = {"entropy_share": 0.25}
    algorithm.loss(net, batch, update).total.backward()

    wanted = 1 + 0.5 * (4 + (2 + 6) / 2 + (10 + 30) / 2 + log(2) + log(2) + NORMAL_AT_0)
    taken = np.array([1, 0, 1, 0, 1, 0, 0])
    errors = np.outer([1 + 3 + 10 - wanted, 50 - wanted], taken)
    np.testing.assert_allclose(net.critics.bias2.grad[:, 0], errors, atol=1e-4)
    # A logit moves by its probability times its term's lead, in the lower critic.
    leads = [-3 / 3, 0, 3 / 3, -5 / 2, 5 / 2]
    np.testing.assert_allclose(-net.actor.bias2.grad, [*leads, 0, 1], atol=1e-4)
    excess = [(1 - 0.25) * log(3 * 2), NORMAL_AT_0 + 1]
    np.testing.assert_allclose(net.log_temperature.grad, excess, atol=1e-4)


def test_sac_serves_the_probabilities_and_the_value_of_legal_options():
    trainer = et.Trainer(Toy, et.SAC())
    fix_outputs(network_of(trainer).actor, [log(3), 0.0, 9.0])
    fix_outputs(network_of(trainer).critics, [[[1.0, 20, 300, 4000]], [[2.0, 20, 0, 0]]])
    policy, info = trainer.policy(), {"action_mask": np.int8([1, 1, 0])}
    np.testing.assert_allclose(policy.probabilities([0.0], info=info), [0.75, 0.25, 0], atol=1e-6)
    assert policy.values([[0.0]], infos=[info]) == [21]


def test_dqn_values_an_action_by_the_mean_of_its_options():
    algorithm = et.DQN(dueling=False, double=True)
    net, target = without_units(PARTS, algorithm)
    fix_outputs(net.actor, [0.0, 2, 9, 10, 20])  # next it picks the options 1 and 1
    fix_outputs(target.actor, [50.0, 4, 60, 70, 40])
    error = (2 + 10) / 2 - (1 + 0.5 * (4 + 40) / 2)
    assert algorithm.loss(net, one_step(), tk.Update(target)).metrics["loss"] == error**2
    assert algorithm.value(net, one_step().next) == (2 + 20) / 2


@pytest.mark.parametrize("compile", [False, True])
def test_each_entry_explores_by_itself_among_its_legal_options(compile):
    masks = {"action_mask": (np.int8([0, 1, 1]), np.int8([1, 1]))}
    env = functools.partial(Toy, actions=PARTS, length=50, info=lambda _: masks)
    trainer = et.Trainer(env, et.DQN(epsilon=0.4, dueling=False), num_envs=8, compile=compile)
    fix_outputs(network_of(trainer).actor, [9.0, 2, 0, 0, 1])
    steps = trainer._source.collector.sample(100).batch()
    assert steps["actions"][:, 0].min() == 1
    chances = np.where(steps["actions"] == 1, 0.8, 0.2)
    np.testing.assert_allclose(steps["action_logp"], np.log(chances).sum(1), atol=1e-5)
    assert (steps["actions"] == 1).all(axis=1).mean() == pytest.approx(0.8 * 0.8, abs=0.09)


@pytest.mark.parametrize(
    ("kind", "actions"), [(et.SAC, ACTIONS[0]), (et.SAC, spaces.Discrete(3)), (et.DQN, ACTIONS[1])]
)
def test_acting_sampling_and_the_update_are_one_call_each(kind, actions):
    env, algorithm = functools.partial(Cued, actions), small(kind)
    plain, quick = (et.Trainer(env, algorithm, num_envs=3, compile=x) for x in (False, True))
    plain.train(60), quick.train(60)
    assert_learned_alike(plain, quick)
    learner = quick._learners["policy"]
    assert all(each.compiled for each in quick._source.collector.writers.values())
    assert learner.sampler._compiled and learner.updater.graph._feed
    assert kind is et.SAC or learner.sampler._compiled._cuts
    assert not any(x._workspace.program.in_torch for x in learner.updater.graph._graphs.values())


SET = spaces.Sequence(UNIT, stack=True)


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "message"),
    [
        ({"actions": spaces.Box(0, np.inf, (1,))}, et.SAC(), {}, "SAC needs bounded Box or discr"),
        ({"actions": HYBRID}, et.DQN(), {}, "DQN needs discrete actions"),
        ({"actions": PARTS}, et.SAC(), {"action_order": True}, "depend on each other"),
        ({"actions": PARTS}, et.DQN(), {"action_order": True}, "depend on each other"),
        ({"obs": spaces.Dict(jobs=SET)}, et.SAC(), {"pointer": "jobs"}, "items of a pointer"),
        ({"actions": PARTS}, et.SAC(target_entropy=0), {}, "target_entropy has no effect"),
        ({"actions": UNIT}, et.SAC(entropy_share=0.9), {}, "entropy_share has no effect"),
    ],
)
def test_what_they_cannot_do_is_refused(env, algorithm, settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(lambda: Toy(**env), algorithm, **settings)
