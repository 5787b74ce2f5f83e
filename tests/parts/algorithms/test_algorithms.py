"""The losses and targets against hand-computed values, and that each algorithm learns."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.learning.updater import Updater
from everyturn.core.samplers.batcher import sequences_of
from tests.schedules import Schedules, keys_of
from tests.toys import (
    QUICK,
    Crowd,
    Toy,
    counting,
    fix_outputs,
    keeper,
    network_of,
    target_of,
    weights_of,
)


@pytest.fixture
def ppo_returns():
    """The returns that PPO computes when an observation's value is the observation itself."""
    found = []

    class Known(et.PPO):
        def network(self, spec):
            net = super().network(spec)
            net.critic.moments[1] = 1
            net.critic.adapt = found.append
            net.value = lambda batch, features=None: batch["inputs"]["flat"][:, 0]
            return net

    def run(env, steps, others=None, **settings):
        algorithm = Known(**{"gamma": 0.9, "gae_lambda": 1} | settings)
        et.Trainer(env, {"a": algorithm, **(others or {})}, num_envs=1).train(steps)
        return found[-1].tolist()

    return run


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("end", "length", "expected"),
    [
        ("truncated", 3, [6.355, 5.95, 5.5]),
        ("terminated", 3, [2.71, 1.9, 1]),
        ("terminated", 9, [6.355, 5.95, 5.5]),
    ],
)
def test_ppo_bootstraps_at_a_time_limit_and_at_a_cut(ppo_returns, end, length, expected):
    def env():
        return Toy(length=length, observe=lambda t: np.float32([5 if t == 3 else 100]), end=end)

    assert ppo_returns(env, 3) == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("end", "gae_lambda", "gains"),
    [
        ("truncated", 0, [2.7, 1.6, 4.2]),
        ("truncated", 0.5, [2.7 + 0.45 * 3.49, 1.6 + 0.45 * 4.2, 4.2]),
        ("terminated", 0.5, [2.7 + 0.45 * 0.25, 1.6 - 0.45 * 3, -3]),
    ],
)
def test_advantages_fade_by_gamma_times_lambda(ppo_returns, end, gae_lambda, gains):
    """The values are 1, 3, 4 and 8 and each step pays 1, so the TD errors are 2.7, 1.6 and 4.2."""

    def env():
        return Toy(length=3, observe=lambda t: counting([1, 3, 4, 8][t]), end=end)

    expected = np.tile(np.add(gains, [1, 3, 4]), 2)  # nothing crosses between the two episodes
    assert ppo_returns(env, 6, gae_lambda=gae_lambda) == pytest.approx(expected, abs=1e-4)


def test_an_empty_mask_on_the_final_observation_leaves_the_target_at_the_reward(ppo_returns):
    def env():
        return Toy(length=1, info=lambda t: {"action_mask": np.int8([1 - t, 0, 0])})

    assert ppo_returns(env, 2) == pytest.approx([1, 1], abs=1e-6)
    assert np.isfinite(
        et.Trainer(env, et.DQN(learning_starts=0)).train(20)["policies"]["policy"]["loss"]
    )


class Slow:
    """Agent a decides every third tick, and is paid 1 on each. Agent b keeps the clock going."""

    possible_agents = ("a", "b")

    def get_observation_space(self, agent):
        return spaces.Box(0, 9, (1 if agent == "a" else 2,))

    def get_action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": [0], "b": [0, 0]}, {}

    def step(self, actions):
        self.t += 1
        obs = {"b": [0, 0]} | ({} if self.t % 3 else {"a": [self.t]})
        return obs, {"a": 1.0}, {}, {"__all__": self.t == 6}, {}


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("discount_by", "expected"),
    [
        ("own_step", [3 + 0.9 * 8.4, 3 + 0.9 * 6]),
        ("env_step", [2.71 + 0.729 * 7.084, 2.71 + 0.729 * 6]),
    ],
)
def test_discounting_per_step_and_per_tick(ppo_returns, discount_by, expected):
    returns = ppo_returns(Slow, 6, {"b": "random"}, discount_by=discount_by)
    assert returns == pytest.approx(expected, abs=1e-4)


def test_ppos_loss_clips_and_ignores_rows_of_weight_0():
    algorithm, update = et.PPO(entropy=0.1), tk.Update(None)
    network = network_of(et.Trainer(lambda: Toy(actions=spaces.Discrete(2)), algorithm))
    fix_outputs(network.actor, [0.0, 0.0])
    fix_outputs(network.critic, [1.0])
    update.scheduled = algorithm.schedules(0)
    batch = {
        "inputs": {"flat": torch.zeros(3, 1)},
        "discrete": torch.zeros(3, 1, dtype=torch.long),
        "action_logp": torch.tensor([0.25, 0.25, 0.1]).log(),  # ratios of 2, 2 and 5
        "advantages": torch.tensor([1.0, -1.0, 50.0]),
        "returns": torch.tensor([3.0, 1.0, 50.0]),
        "weights": torch.tensor([0.5, 0.5, 0.0]),
    }
    loss = algorithm.loss(network, tk.Batch(batch), update).total
    assert loss.item() == pytest.approx(-(1.2 - 2) / 2 + 0.5 * 4 / 2 - 0.1 * np.log(2))


def test_sequences_follow_each_agents_rows():
    linked = np.array([1, 1, 1, 0, 0, 1, 0], bool)
    assert sequences_of(linked, 3).tolist() == [[0, 1, 2], [3, -1, -1], [4, -1, -1], [5, 6, -1]]


def second_dqn_update(online, target, mask=(1, 1, 1, 1), **settings):
    """The loss and mean Q of one update on steps that took action 0, paid 1 and did not end."""

    def env():
        return Toy(
            length=99,
            info=lambda t: {"action_mask": np.int8(mask if t else [1, 0, 0, 0])},
            actions=spaces.Discrete(4),
        )

    algorithm = et.DQN(gamma=0.5, n_step=1, learning_starts=1, train_every=1, lr=0, **settings)
    trainer = et.Trainer(
        env, algorithm, learner=[lambda b: {k: v[b["t"] == 0] for k, v in b.items()}]
    )
    fix_outputs(network_of(trainer).actor, online)
    trainer.train(1)  # this update copies to the target
    fix_outputs(target_of(trainer).actor, target)
    first = trainer.train(0)["policies"]["policy"]
    both = trainer.train(1)["policies"]["policy"]
    assert both["updates"] == 2
    return 2 * both["loss"] - first["loss"], both["q"]


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("double", "mask", "next_value"),
    [
        (True, (1, 1, 1, 1), 20),
        (False, (1, 1, 1, 1), 80),
        (True, (1, 0, 1, 1), 6),
        (False, (0, 1, 1, 0), 20),
    ],
)
def test_dqns_target_values_the_best_legal_action(double, mask, next_value):
    online, target = [1.0, 9.0, 5.0, 2.0], [40.0, 20.0, 6.0, 80.0]
    loss, _ = second_dqn_update(online, target, mask, double=double, dueling=False)
    assert loss == pytest.approx((1 - (1 + 0.5 * next_value)) ** 2, rel=1e-4)


@pytest.mark.usefixtures("raw_units")
def test_the_dueling_head_adds_centred_gains_to_the_value():
    online, target = [1.0, 9.0, 4.0, 2.0, 10.0], [0.0, 6.0, 1.0, 1.0, 20.0]
    loss, q = second_dqn_update(online, target)
    assert q == pytest.approx(10 + 1 - 4)
    assert loss == pytest.approx((7 - (1 + 0.5 * (20 + 6 - 2))) ** 2, rel=1e-4)


def flat(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach().clone()


def test_dqns_target_is_a_copy_that_is_renewed_every_few_updates():
    trainer = et.Trainer(Toy, et.DQN(learning_starts=1, train_every=1, target_every=3, hidden=4))
    online, ages = [flat(network_of(trainer))], []
    for _ in range(8):
        trainer.train(1)
        online.append(flat(network_of(trainer)))
        ages += [i for i, each in enumerate(online) if each.equal(flat(target_of(trainer)))]
    assert ages == [0, 0, 0, 3, 3, 3, 6, 6]


def test_sacs_target_moves_by_tau_in_each_update():
    algorithm = et.SAC(learning_starts=1, tau=0.25, lr=0.1, hidden=4, batch_size=4)
    trainer = et.Trainer(lambda: Toy(actions=spaces.Box(-1, 1, (1,))), algorithm)
    expected = flat(network_of(trainer))
    for _ in range(3):
        trainer.train(1)
        expected = 0.75 * expected + 0.25 * flat(network_of(trainer))
    torch.testing.assert_close(flat(target_of(trainer)), expected)


def test_each_of_sacs_losses_reaches_only_its_own_weights():
    trainer = et.Trainer(
        lambda: Toy(actions=spaces.Box(-1, 1, (1,))), et.SAC(temperature=1, weigh_errors=False)
    )
    network, zeros = network_of(trainer), torch.zeros(1, 1)
    network.scale.active = False
    fix_outputs(network.actor, [0.0, 0.0])
    fix_outputs(network.critics, [[[1.0]], [[2.0]]])
    fix_outputs(target_of(trainer).critics, [[[7.0]], [[4.0]]])
    batch = {
        "inputs": {"flat": zeros},
        "new_inputs": {"flat": zeros},
        "continuous": zeros,
        "noise": zeros,
        "new_noise": zeros,
    }
    batch |= {"rewards": torch.ones(1), "discounts": torch.tensor([0.5]), "weights": torch.ones(1)}
    et.SAC().loss(network, tk.Batch(batch), tk.Update(target_of(trainer))).total.backward()
    entropy = 0.5 * np.log(2 * np.pi)  # minus the log-density of a standard normal at 0
    target = 1 + 0.5 * (4 + entropy)
    assert network.critics.tensors()[-1].grad.ravel().tolist() == pytest.approx(
        [1 - target, 2 - target], abs=1e-5
    )
    assert network.log_temperature.grad.item() == pytest.approx(entropy + 1, abs=1e-5)
    assert network.actor.tensors()[-1].grad.tolist() == pytest.approx([0, -1], abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"betas": (0.5, 0.9), "weight_decay": 0.3}])
def test_our_adam_equals_torchs_with_clipping(options):
    class Squares(et.Algorithm):
        def optimizer(self, net):
            return tk.Adam(eps=1e-5, **options)

        def loss(self, net, batch, update):
            return net(batch["x"]).square().sum()

    torch.manual_seed(0)
    mine, theirs, x = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), torch.randn(8, 3)
    theirs.load_state_dict(mine.state_dict())
    updater = Updater(Squares(lr=0.01, max_grad_norm=0.5), mine)
    adam = torch.optim.AdamW(theirs.parameters(), 0.01, eps=1e-5, **{"weight_decay": 0} | options)
    for _ in range(20):
        updater.step({"x": x}, {"lr": 0.01}, reporting=False)
        adam.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore:.*late_rewards")
@pytest.mark.parametrize("seed", range(3))
def test_ppo_learns_from_each_closed_step_once(seed):
    envs, (kept, keep) = Schedules(seed, nested=True, masks="info"), keeper()
    trainer = et.Trainer(
        envs, et.PPO(**QUICK | {"rollout_steps": 1 + 3 * seed}), num_envs=2, learner=[keep]
    )
    for steps in (2, 50, 64):
        metrics = trainer.train(steps)
    assert sorted(key for batch in kept for key in keys_of(batch)) == sorted(envs.ledger())
    assert (metrics["env_steps"], metrics["agent_steps"]) == (116, len(envs.ledger()))


def test_ppo_joins_an_agents_steps_across_the_short_rounds_of_another_algorithm():
    kept, keep = keeper()
    algorithms = {"a": et.DQN(train_every=1), "b": et.PPO(rollout_steps=12)}
    et.Trainer(Slow, algorithms, num_envs=2, learner={"b": [keep]}).train(24)
    assert [batch["t"].tolist() for batch in kept] == [list(range(6)) * 4]


@pytest.mark.parametrize(
    ("env", "algorithm", "steps", "least"),
    [
        ("CartPole-v1", et.PPO(), 16_000, 150),
        ("CartPole-v1", et.DQN(prioritized=True, epsilon=[(0, 1), (3000, 0.05)]), 8000, 100),
    ],
)
def test_learning_cartpole(env, algorithm, steps, least):
    trainer = et.Trainer(env, algorithm)
    trainer.train(steps)
    assert trainer.evaluate(10)["return"] >= least


def test_sac_learns_nested_bounded_actions():
    actions = spaces.Dict(a=spaces.Box(10, 20, (1,)), b=spaces.Tuple([spaces.Box(-1, 1, ())]))

    def env():
        return Toy(
            actions=actions,
            length=1,
            observe=counting,
            pay=lambda _, x: -abs(x["a"][0] - 18) - 5 * abs(x["b"][0] + 0.5),
        )

    trainer = et.Trainer(env, et.SAC(batch_size=64, lr=3e-3, learning_starts=100, hidden=(32, 32)))
    assert trainer.evaluate(1)["return"] < -5
    trainer.train(1000)
    assert trainer.evaluate(1)["return"] > -1


@pytest.mark.parametrize(
    "algorithm", [et.PPO(**QUICK, lstm=4), et.DQN(learning_starts=20), et.SAC(learning_starts=90)]
)
def test_one_seed_gives_one_result(algorithm):
    def result(seed):
        trainer = et.Trainer(
            "Pendulum-v1" if isinstance(algorithm, et.SAC) else "CartPole-v1", algorithm, seed=seed
        )
        trainer.train(128)
        return weights_of(trainer)

    assert result(7) == result(7) != result(8)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (et.PPO, "lr"),
        (et.PPO, "clip"),
        (et.PPO, "entropy"),
        (et.DQN, "epsilon"),
        (et.SAC, "priority_beta"),
    ],
)
def test_a_schedule_over_fractions_of_the_run_is_named_as_such(kind, name):
    for steps in ([0, 1.0], [0, 0.5, 1], [0.1, 10_000]):
        with pytest.raises(et.UsageError, match=f"{name}=.*not at fractions of the run"):
            kind(**{name: [[step, 0.1] for step in steps]})
    with pytest.raises(et.UsageError, match="not at fractions of the run"):
        kind(**{name: [[0, 0.1], [1, 0]]})
    assert getattr(kind(**{name: [[0.0, 1], [1e5, 0]]}), name) == ((0, 1), (100_000, 0))


def test_schedules_run_on_environment_steps():
    trainer = et.Trainer(Toy, et.PPO(**QUICK, lr=[(0, 1e-3), (256, 0)]))
    assert trainer.train(128)["policies"]["policy"]["lr"] == pytest.approx(5e-4)
    before = network_of(trainer).actor.tensors()[0].clone()
    trainer.train(128)
    assert torch.equal(network_of(trainer).actor.tensors()[0], before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: et.PPO(entrpy=0.1), "Did you mean 'entropy'"),
        (lambda: et.PPO(gamma=2), "gamma=2"),
        (lambda: et.PPO(epochs=True), "epochs=True"),
        (lambda: et.DQN(lr=[(5, 1), (2, 0)]), "rising order"),
        (lambda: et.SAC(lr=float("nan")), "lr=nan"),
        (lambda: et.Trainer(Toy, et.PPO(), num_env=2), "Did you mean 'num_envs'"),
        (lambda: et.Trainer(Toy, et.PPO), "such as et.PPO()"),
        (lambda: et.Trainer(Toy, et.PPO(), device="gpu"), "device is"),
        (lambda: et.Trainer("Pendulum-v1", et.DQN()), "DQN needs discrete actions"),
        (lambda: et.Trainer("CartPole-v1", et.DQN(buffer_size=10**13)), "GB|TB"),
        (lambda: et.Trainer(Toy, et.PPO(**QUICK, lr=1e38)).train(999), "diverged"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(et.UsageError, match=message):
        make()


def test_settings_are_frozen():
    with pytest.raises(ValueError, match="frozen"):
        et.PPO().lr = 1


def test_the_magnet_adds_the_exact_divergence_over_the_legal_actions():
    algorithm = et.PPO(magnet=0.5, hidden=())
    trainer = et.Trainer("openspiel:leduc_poker", algorithm)
    net, magnet = (copy.deepcopy(trainer.policy()._policy.network) for _ in range(2))
    with torch.no_grad():
        net.actor.bias0[:] = torch.tensor([9.0, 1, 1]).log()  # 1/2 and 1/2, without the first
        magnet.actor.bias0[:] = torch.tensor([1.0, 1, 3]).log()  # 1/4 and 3/4
    batch = tk.Batch(
        inputs={"flat": torch.zeros(1, net.width)},
        action_mask=torch.tensor([[False, True, True]]),
        discrete=torch.tensor([[1]]),
        weights=torch.ones(1),
        **dict.fromkeys(("action_logp", "advantages", "returns"), torch.zeros(1)),
    )
    update = tk.Update(magnet)
    update.scheduled = algorithm.schedules(0)

    extra = algorithm.loss(net, batch, update).total - et.PPO().loss(net, batch, update).total

    assert extra.item() == pytest.approx(0.5 * (np.log(2) + np.log(2 / 3)) / 2)


@pytest.mark.parametrize(("num_envs", "calls"), [(1, [60]), (1, [1] * 60), (3, [9, 51]), (6, [60])])
@pytest.mark.parametrize("kind", [et.DQN, et.SAC, et.QMIX])
def test_the_number_of_updates_does_not_depend_on_the_size_of_a_round(kind, num_envs, calls):
    """Two updates follow each of the steps 14, 21, ... 56."""
    actions = spaces.Box(-1, 1, (1,)) if kind is et.SAC else None
    algorithm = kind(train_every=7, updates=2, learning_starts=10, batch_size=4, hidden=4)
    settings = {"num_envs": num_envs, "teams": "all"}
    trainer = et.Trainer(lambda: Crowd(actions=actions, length=2), algorithm, **settings)
    for steps in calls:
        metrics = trainer.train(steps)
    assert metrics["policies"]["policy"]["updates"] == 14
