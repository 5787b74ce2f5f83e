"""Units do not matter: other units for observations and rewards give the same run."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from optree import tree_leaves
from pettingzoo import ParallelEnv

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.models.modules import weights_of
from everyturn.core.models.standardizers import InputStatistics, Standardizer

ANY = -np.inf, np.inf
CHOICE, BOX = spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (1,))
SMALL = {"hidden": (8,)}
REPLAY = SMALL | {"learning_starts": 40, "batch_size": 16, "train_every": 8}


class Tank(gym.Env):
    """A level, a constant, a rare alarm and a heavy tail, each in `unit` from `origin`."""

    def __init__(self, unit=1.0, origin=0.0, actions=CHOICE, shape="vector"):
        self.unit, self.origin, self.action_space, self.shape = unit, origin, actions, shape
        vector = spaces.Box(*ANY, (4,), np.float64 if origin else np.float32)
        self.dtype = vector.dtype
        self.observation_space = {
            "vector": vector,
            "set": spaces.Sequence(vector, stack=True),
            "graph": spaces.Graph(vector, spaces.Box(*ANY, (1,))),
            "image": spaces.Box(*ANY, (16, 16, 4)),
        }[shape]

    def _obs(self):
        rng = self.np_random
        values = np.float32([self.level, 7, rng.random() < 0.02, rng.pareto(1.2)])
        values = (values.astype(self.dtype) * self.unit + self.origin).astype(self.dtype)
        items = np.tile(values, (rng.integers(1, 4), 1))
        if self.shape == "graph":
            return spaces.GraphInstance(items, items[:1, :1], np.zeros((1, 2), np.int32))
        return {"vector": values, "set": items, "image": np.tile(values, (16, 16, 1))}[self.shape]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t = self.np_random.normal(), 0
        return self._obs(), {}

    def step(self, action):
        self.level += 0.5 * sum(np.sum(x) for x in tree_leaves(action))
        self.t += 1
        reward = float(np.float32(3 - self.level**2)) * self.unit
        return self._obs(), reward, bool(abs(self.level) > 2.5), self.t == 20, {}


class Tanks(ParallelEnv):
    """Two agents with one reward and a global state."""

    possible_agents = ("a", "b")

    def __init__(self, unit):
        self.tanks = {name: Tank(unit) for name in self.possible_agents}

    def observation_space(self, agent):
        return self.tanks[agent].observation_space

    def action_space(self, agent):
        return self.tanks[agent].action_space

    def state(self):
        return np.concatenate([*self.seen.values()])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None] * 2 if seed is None else [seed, seed + 1]
        self.seen = {a: self.tanks[a].reset(x)[0] for a, x in zip(self.agents, seeds, strict=True)}
        return self.seen, {agent: {} for agent in self.agents}

    def step(self, actions):
        steps = {agent: self.tanks[agent].step(action) for agent, action in actions.items()}
        self.seen, over = {a: x[0] for a, x in steps.items()}, steps["a"][3]
        self.agents = [] if over else self.agents
        columns = sum(x[1] for x in steps.values()), False, over, {}
        return self.seen, *(dict.fromkeys(steps, each) for each in columns)


class Race(et.Game):
    """Each adds 1 or 2, and whoever reaches 7 wins one `unit`."""

    num_players, num_actions, zero_sum = 2, 2, True

    def __init__(self, unit):
        self.unit = unit

    def reset(self, rng):
        self.total, self.mover = 0, 0

    def legal_actions(self):
        return range(min(7 - self.total, 2))

    def play(self, action, rng):
        self.total, self.mover = self.total + action + 1, 1 - self.mover
        return [self.unit * (1 - 2 * (x == self.mover)) for x in (0, 1)] * (self.total == 7) or None

    def observation(self):
        return np.float32([self.total, self.total % 3]) * self.unit


def learned(env, algorithm, steps=200, **settings):
    """The parameters after some updates, and how far they have moved."""
    with et.Trainer(env, algorithm, compile=False, **settings) as trainer:
        (policy,) = trainer._policy_set.policies.values()
        flat = lambda: np.concatenate(  # noqa: E731
            [weights_of(policy.network)[x].ravel() for x, _ in policy.network.named_parameters()]
        )
        before = flat()
        trainer.train(steps)
        return flat(), np.abs(flat() - before).max()


def assert_same_runs(run):
    wanted, moved = run(1.0)
    assert moved > 1e-3
    for unit in (1024.0, 1 / 1024):
        np.testing.assert_allclose(run(unit)[0], wanted, atol=moved / 100)


PPO = et.PPO(rollout_steps=8, epochs=2, **SMALL)


@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [
        (PPO, {}),
        (PPO, {"actions": BOX}),
        (PPO, {"shape": "set"}),
        (PPO, {"shape": "graph"}),
        (PPO, {"shape": "image"}),
        (et.PPO(rollout_steps=8, epochs=2, lstm=4, **SMALL), {}),
        (et.APPO(rollout_steps=8, epochs=2, **SMALL), {}),
        (et.DQN(**REPLAY), {}),
        (et.DQN(prioritized=True, lstm=4, **REPLAY), {}),
        (et.DQN(**REPLAY), {"actions": spaces.Tuple([CHOICE, spaces.Discrete(2)])}),
        (et.SAC(**REPLAY), {}),
        (et.SAC(**REPLAY), {"actions": BOX}),
        (et.SAC(**REPLAY), {"actions": spaces.Tuple([CHOICE, BOX])}),
    ],
)
def test_one_agent_learns_the_same_in_any_units(algorithm, arguments):
    assert_same_runs(lambda unit: learned(lambda: Tank(unit, **arguments), algorithm, num_envs=4))


@pytest.mark.parametrize(
    "algorithm",
    [et.PPO(central_critic=True, rollout_steps=8, epochs=2, **SMALL), et.QMIX(**REPLAY)],
)
def test_a_team_learns_the_same_in_any_units(algorithm):
    assert_same_runs(lambda unit: learned(lambda: Tanks(unit), algorithm, num_envs=4, teams="all"))


def test_search_learns_the_same_in_any_units():
    algorithm = et.AlphaZero(simulations=4, width=8, batch_size=16, train_every=32, updates=2)
    assert_same_runs(lambda unit: learned(lambda: Race(unit), algorithm, num_envs=8))


@pytest.mark.parametrize(("kind", "actions"), [(et.BC, CHOICE), (et.IQL, CHOICE), (et.IQL, BOX)])
def test_a_dataset_teaches_the_same_in_any_units(kind, actions, tmp_path):
    def run(unit):
        folder = tmp_path / str(unit)
        et.record(lambda: Tank(unit, actions=actions), folder, episodes=10, seed=0)
        return learned(None, kind(batch_size=64, **SMALL), 400, dataset=folder)

    assert_same_runs(run)


def test_a_far_origin_costs_no_precision():
    wanted, moved = learned(lambda: Tank(origin=1.0), PPO, num_envs=4)
    found = learned(lambda: Tank(origin=1.7e9), PPO, num_envs=4)[0]
    np.testing.assert_allclose(found, wanted, atol=moved / 100)


def fitted(*blocks):
    standardizer = Standardizer(1)
    for number, block in enumerate(blocks):
        standardizer.fit(np.float32(block)[:, None], 1 / (number + 1))
    return lambda *values: standardizer(np.float32(values)[:, None])[:, 0].tolist()


def test_blocks_add_up_to_the_mean_and_deviation_of_all():
    assert fitted([1, 3], [5, 7])(4, 4 + 5**0.5, 1e30) == pytest.approx([0, 1, 10])


def test_an_entry_that_never_varied_gives_0_whatever_comes():
    assert fitted([0.1] * 7, [0.1] * 3)(0.1, -5, 1e30) == [0, 0, 0]


def test_a_rare_entry_keeps_a_modest_size():
    low, high = fitted([0] * 999 + [50])(0, 50)
    assert high - low == pytest.approx(1 / 0.3)


def test_an_outlier_does_not_flatten_the_rest():
    low, high = fitted([-1, 1] * 100 + [1e9])(-1, 1)
    assert 1.5 < high - low < 2


def test_the_blunders_of_the_first_fifth_of_a_run_leave_good_play_its_resolution():
    standardizer = Standardizer(1)
    statistics = InputStatistics([standardizer], lambda steps: [steps["obs"]], 0)
    for number in range(500):
        if statistics.due(2):
            statistics.fit({"obs": np.float32([[-1], [1]]) * (100 if number < 100 else 1)})
    assert 0.5 < standardizer(np.float32([[1]])).item() < 1  # at an even pace, it would be 0.05


def observed(rewards, discounts):
    scale, columns = tk.ReturnScale(), map(torch.tensor, (rewards, discounts))
    batch = tk.Batch(zip(("rewards", "discounts"), columns, strict=True))
    scale.observe(batch | {"weights": torch.ones(len(rewards))})
    return scale(torch.tensor([0.0, 1.0])).tolist()


def test_the_centre_of_values_is_the_one_that_fits_all_steps():
    # For ever 1,000 a step is worth 2,000. The errors are 3, and add up over 1 / (1 - 0.5**2).
    assert observed([997.0, 1003.0], [0.5, 0.5]) == pytest.approx([2000, 2000 + 12**0.5])
    # Half the steps end, so a step that pays 1 is worth 2, with the errors 1 and -1.
    assert observed([1.0, 1.0], [1.0, 0.0]) == pytest.approx([2, 2 + (4 / 3) ** 0.5])


def test_a_term_that_a_subclass_adds_keeps_its_weight_beside_the_squared_error():
    class Cautious(et.DQN):
        def loss(self, net, batch, update):
            return super().loss(net, batch, update) + batch.mean(net.q(batch).square().mean(1))

    assert_same_runs(lambda unit: learned(lambda: Tank(unit), Cautious(**REPLAY), num_envs=4))


def test_a_views_fill_stays_out_of_the_statistics():
    views = {"last": et.View(shift=-1)}
    trainer = et.Trainer(lambda: Tank(origin=1000.0), PPO, views=views, compile=False)
    trainer.train(64)
    for each in trainer._policy_set.policies["policy"].statistics.all:
        assert each.moments[:2, 1].tolist() == [1007, 0]


def rates(trainer, steps):
    found = []
    trainer.train(steps, lambda _, row: found.append(row["policies"]["policy"]["lr"]))
    return found


def test_the_rate_falls_over_the_budget_and_anew_after_it(tmp_path):
    algorithm = et.PPO(lr=0.8, rollout_steps=8, epochs=1, **SMALL)
    trainer = et.Trainer(Tank, algorithm, num_envs=1, budget=32, report_every=1, compile=False)
    assert rates(trainer, 16) == pytest.approx([0.7, 0.5])  # at the middle of each round
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path, env=Tank)
    assert rates(again, 16) + rates(again, 16) == pytest.approx([0.3, 0.1, 0.6, 0.2])
    for settings in ({"budget": None}, {"lr": [[0, 0.8], [9, 0.8]]}):
        assert rates(et.Trainer.load(tmp_path, env=Tank, **settings), 8) == [0.8]


def test_a_budget_changes_no_setting_that_the_user_or_a_subclass_chose():
    class Own(et.PPO):
        lr: tk.Schedule = 1e-5

        def defaults_for(self, budget):
            return super().defaults_for(budget) | {"clip": 0.1}

        def data(self):
            return super().data().replace(num_envs=2)

    trainer = et.Trainer(Tank, Own(minibatch_size=7), budget=1_000_000)
    (chosen,) = trainer._builder.algorithms.values()
    assert (chosen.lr, chosen.minibatch_size, trainer._settings.num_envs) == (1e-5, 7, 2)
    assert (chosen.clip, chosen.hidden) == (0.1, (128, 128))


@pytest.mark.parametrize(("shape", "tanh"), [("vector", True), ("set", False)])
def test_the_automatic_activation_follows_the_number_of_inputs(shape, tanh):
    trainer = et.Trainer(lambda: Tank(shape=shape), et.PPO(activation="auto", **SMALL))
    net = trainer._policy_set.policies["policy"].network
    assert (net.actor.tanh, net.critic.tanh) == (tanh, tanh)


def test_the_pull_toward_an_offline_policy_is_the_same_in_any_units(tmp_path):
    def run(unit):
        data, clone = tmp_path / f"data-{unit}", tmp_path / f"clone-{unit}"
        et.record(lambda: Tank(unit), data, episodes=10, seed=0)
        with et.Trainer(None, et.BC(**SMALL), dataset=data, compile=False) as trainer:
            trainer.train(400)
            trainer.save(clone)
        algorithm = et.DQN(lr=0.01, **REPLAY)
        return learned(lambda: Tank(unit), algorithm, num_envs=4, start_from=clone, dataset=data)

    assert_same_runs(run)
