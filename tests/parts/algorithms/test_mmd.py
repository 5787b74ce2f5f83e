"""MMD finds mixed strategies, and merging equal observations changes nothing but the cost."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.algorithms.mmd import merged
from tests.toys import Toy, fix_outputs, network_of


class Pennies(et.Game):
    """Three players show a coin in secret. Each gains 2 by matching the next one's heads, and 1 by
    matching its tails, but the last gains by not matching the first.
    """

    num_players, num_actions, hidden_information = 3, 2, True

    def reset(self, rng):
        self.coins, self.mover = [], 0

    def legal_actions(self):
        return [0, 1] * (len(self.coins) < 3)

    def play(self, action, rng):
        self.coins = [*self.coins, action]
        self.mover = len(self.coins) % 3
        if not self.mover:
            a, b, c = self.coins
            return [(a == b) * (2 - b), (b == c) * (2 - c), (c != a) * (2 - a)]
        return None

    def observation(self):
        return np.eye(3)[self.mover]

    def information_state(self):
        return self.mover


def test_three_players_find_the_only_equilibrium_which_is_mixed():
    """A player is indifferent only if the next shows heads (0) a third of the time."""
    trainer = et.Trainer(Pennies, et.MMD(hidden=16, rollout_steps=3), budget=30_000)
    trainer.train(30_000)
    assert trainer.policy().stochastic
    # Uniform play gives each seat 3/4, and its best reply 1.
    assert et.evaluate(Pennies, "random", 1, exploitability=True)["exploitability"] == 0.25
    assert trainer.evaluate(1, exploitability=True)["exploitability"] < 0.08


def test_returns_correct_for_the_chance_in_later_actions():
    """Rows 0 and 1 are one episode. Row 2 is cut off, and looks like row 0."""
    algorithm = et.MMD(hidden=(), td_lambda=0.5, normalize_obs=False)
    net = network_of(et.Trainer(lambda: Toy(spaces.Box(0, 9, (1,)), spaces.Discrete(2)), algorithm))
    fix_outputs(net.actor, [0.0, np.log(3)])
    fix_outputs(net.critic, [4.0, 8.0])  # so every observation is worth 4/4 + 8 * 3/4 = 7
    net.scale.active = False
    inputs = {"flat": torch.tensor([[1.0], [2.0], [1.0]])}
    steps = tk.Steps(inputs=inputs, new_inputs=inputs, discrete=torch.tensor([[1], [0], [0]]))
    steps |= {"rewards": torch.tensor([1.0, 10, 2]), "discounts": torch.tensor([1.0, 0, 1])}
    steps |= {"continues": torch.tensor([True, False, False])}
    with torch.no_grad():
        found = algorithm.prepare(net, steps)
    assert found["returns"].tolist() == pytest.approx([1 + 7 + (10 - 4) / 2, 10, 2 + 7])
    assert (found["situation"].tolist(), found["repeats"].tolist()) == ([0, 1, 0], [2, 1, 2])


def test_a_merged_batch_has_the_gradient_of_its_steps():
    algorithm, rng = et.MMD(hidden=4, normalize_obs=False), np.random.default_rng(0)
    net = network_of(et.Trainer(lambda: Toy(spaces.Box(0, 9, (1,)), spaces.Discrete(3)), algorithm))
    update = tk.Update(copy.deepcopy(net))
    update.scheduled = algorithm.schedules(0)
    situation = torch.tensor(rng.integers(5, size=40))
    batch = tk.Batch(
        inputs={"flat": situation[:, None].float()},
        action_mask=torch.arange(3) < 2 + situation[:, None] % 2,
        discrete=torch.tensor(rng.integers(2, size=(40, 1))),
        returns=torch.tensor(rng.normal(size=40)).float(),
        weights=torch.tensor(rng.dirichlet(np.ones(40))).float(),
        repeats=situation.bincount()[situation].float(),
    )

    def gradient(keys, rows):
        together = merged(batch | {"situation": keys}, 3)
        assert len(together["weights"]) == rows
        total = algorithm.loss(net, together, update).total
        return torch.autograd.grad(total, [*net.parameters()])

    torch.testing.assert_close(gradient(situation, 8), gradient(torch.arange(40), 40))


def test_what_it_cannot_learn_is_refused():
    class Recurrent(torch.nn.Module):
        state_size = 1

        def forward(self, batch):
            return batch["obs"], batch["state_in"]

    with pytest.raises(et.UsageError, match="MMD needs one Discrete action"):
        et.Trainer("Pendulum-v1", et.MMD())
    with pytest.raises(et.UsageError, match=r"no recurrent model.*views"):
        et.Trainer("CartPole-v1", et.MMD(), model=Recurrent)
