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
    """Both choose a side in secret. The first wins 3 if both chose 0, and 1 if both chose 1."""

    num_actions, zero_sum, hidden_information = 2, True, True

    def reset(self, rng):
        self.sides, self.mover = (), 0

    def legal_actions(self):
        return [0, 1] * (len(self.sides) < 2)

    def play(self, action, rng):
        self.sides, self.mover = (*self.sides, action), 1 - self.mover
        gain = {(0, 0): 3, (1, 1): 1}.get(self.sides, 0)
        return [gain, -gain]

    def observation(self):
        return np.eye(2)[self.mover]

    def information_state(self):
        return self.mover


def test_it_finds_the_only_equilibrium_which_is_mixed():
    """Each chooses 0 a quarter of the time. Against uniform play, the first seat's best reply
    gains 1/2, and so does the second's. No greedy policy is exploited for less.
    """
    trainer = et.Trainer(Pennies, et.MMD(hidden=8, magnet=1), budget=20_000, compile=False)
    trainer.train(20_000)
    assert trainer.evaluate(1, exploitability=True)["exploitability"] < 0.2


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
