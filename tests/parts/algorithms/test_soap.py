"""The optimizer of AlphaZero's matrices."""

import pytest
import torch

import everyturn as et
from everyturn import toolkit as tk
from tests.parts.algorithms.test_alphazero import FOUR, SAMPLE, SMALL


def adam(parts, lr, weight_decay):
    return torch.optim.AdamW(parts, lr, (0.9, 0.99), weight_decay=weight_decay)


def descended(kind, start, loss, steps, lr=0.03, weight_decay=0.0):
    weights = torch.nn.Parameter(start.clone())
    optimizer = kind([weights], lr, weight_decay)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        loss(weights).backward()
        optimizer.step()
    return weights.detach()


@pytest.mark.parametrize(("shape", "steps"), [((5, 3), 3), ((4, 2, 3, 3), 3), ((513, 513), 6)])
def test_it_is_adamw_until_it_has_a_basis_and_where_both_sides_are_too_long(shape, steps):
    start = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 1
    ours, theirs = (
        descended(kind, start, lambda x: (x**3).sum(), steps, weight_decay=0.5)
        for kind in (tk.Soap, adam)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("side", [0, 1])
def test_correlated_inputs_do_not_slow_a_regression_as_they_do_with_adam(side, seed):
    generator = torch.Generator().manual_seed(seed)
    goal, square = torch.randn(2, 12, 12, generator=generator)
    mixing = torch.linalg.qr(square).Q * torch.logspace(0, -1.5, 12)

    def loss(weights):
        inputs, noise = torch.randn(2, 12, 64, generator=generator)
        errors = weights - goal if side else (weights - goal).T
        return (errors @ mixing @ inputs + 0.03 * noise).square().mean()

    ours, theirs = (descended(x, 0 * goal, loss, 1500, lr=0.02) - goal for x in (tk.Soap, adam))
    assert ours.norm() < 0.4 * theirs.norm()


def test_weights_that_no_gradient_reaches_stay_where_they_are():
    start = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))
    found = descended(tk.Soap, start, lambda x: (x[:3, :3] - 1).square().sum(), 300, lr=0.1)
    torch.testing.assert_close(found[:3, :3], torch.ones(3, 3), atol=0.02, rtol=0)
    torch.testing.assert_close(found[3:, 3:], start[3:, 3:], atol=1e-3, rtol=0)


def stores_soap(trainer, folder):
    trainer.save(folder)
    return "torch Soap" in (folder / "checkpoint.json").read_text()


def test_a_new_run_has_it_and_a_run_of_a_release_goes_on_with_adam(tmp_path):
    assert stores_soap(et.Trainer(FOUR, et.AlphaZero(**SMALL)), tmp_path / "new")
    assert not stores_soap(et.Trainer.load(SAMPLE, out=None), tmp_path / "old")
