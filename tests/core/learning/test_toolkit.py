"""The estimators and distributions, against hand-computed values and naive models."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as reference

import everyturn as et
from everyturn import toolkit as tk
from tests.toys import Toy, network_of

# Two runs of two steps. The first is truncated; the second goes on, and is cut. Gamma is 0.5.
REWARDS, VALUES = torch.tensor([1.0, 2, 4, 8]), torch.tensor([2.0, 4, 6, 8])
NEW_VALUES, HALF = torch.tensor([4.0, 20, 8, 40]), torch.full((4,), 0.5)
CONTINUES = torch.tensor([True, False, True, True])


def test_returns_bootstrap_at_an_end_and_in_the_last_row():
    steps = REWARDS, NEW_VALUES, HALF, CONTINUES
    assert tk.n_step(*steps, 1).tolist() == [3, 12, 8, 28]  # reward + new value / 2
    assert tk.n_step(*steps, 5).tolist() == [1 + 12 / 2, 12, 4 + 28 / 2, 28]
    assert tk.td_lambda(*steps, 0.5).tolist() == [1 + (4 + 12) / 4, 12, 4 + (8 + 28) / 4, 28]


def test_gae_adds_up_td_errors_until_termination():
    discounts = torch.tensor([0.5, 0, 0.5, 0.5])  # the errors are 1, -2, 2 and 20
    found = tk.gae(REWARDS, VALUES, NEW_VALUES, discounts, CONTINUES, 0.5)
    assert found.tolist() == [1 - 2 / 4, -2, 2 + 20 / 4, 20]


def test_vtrace_cuts_ratios_off():
    ratios = torch.tensor([0.5, 4, 4, 0.25])  # the errors are 1, 8, 2 and 20
    targets, advantages = tk.vtrace(
        REWARDS, VALUES, NEW_VALUES, HALF, CONTINUES, ratios.log(), max_ratio=2
    )
    assert targets.tolist() == pytest.approx([2 + 0.5 + 16 / 4, 4 + 16, 6 + 4 + 5 / 2, 8 + 5])
    assert advantages.tolist() == pytest.approx([(1 + 10 - 2) / 2, 16, 2 * (4 + 6.5 - 6), 5])


@pytest.mark.parametrize("rows", [0, 1, 2, 37, 64])
def test_the_estimators_agree_with_a_loop_and_with_each_other(rows):
    rng = np.random.default_rng(rows)
    rewards, values, final = torch.from_numpy(rng.normal(size=(3, rows, 5)))
    continues = torch.from_numpy(rng.random((rows, 5)) < 0.9)
    discounts = 0.9 * (continues | torch.from_numpy(rng.random((rows, 5)) < 0.5)).double()
    new_values = values.roll(-1, 0).where(continues, final)
    expected, later = torch.zeros_like(values), 0
    for t in reversed(range(rows)):
        error = rewards[t] + discounts[t] * new_values[t] - values[t]
        expected[t] = later = error + 0.8 * discounts[t] * continues[t] * later
    steps = new_values, discounts, continues
    close = torch.testing.assert_close
    close(tk.gae(rewards, values, *steps, 0.8), expected)
    close(tk.td_lambda(rewards, *steps, 0.8), values + expected)
    close(tk.vtrace(rewards, values, *steps, 0 * values, 0.8)[0], values + expected)
    close(tk.n_step(rewards, *steps, rows), tk.td_lambda(rewards, *steps, 1))


def test_an_estimator_refuses_shapes_that_would_broadcast():
    with pytest.raises(et.UsageError, match=r"one shape.*4, 1"):
        tk.gae(REWARDS, VALUES[:, None], NEW_VALUES, HALF, CONTINUES, 1)


def test_a_masked_nested_distribution_equals_torchs_own():
    space = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(-1, 1, (2,)))
    actions = network_of(et.Trainer(lambda: Toy(actions=space))).actions
    torch.manual_seed(0)
    mask = torch.tensor([[1, 1, 1, 0, 1], [0, 1, 1, 1, 1]]).bool()
    batch = tk.Batch(discrete=torch.tensor([[0, 2], [1, 1]]), continuous=torch.randn(2, 2))

    def both(outputs, log_std):
        logits = outputs[:, :5].where(mask, -torch.inf).split([2, 3], dim=1)
        normal = reference.Independent(reference.Normal(outputs[:, 5:], log_std.exp()), 1)
        theirs = [*(reference.Categorical(logits=each) for each in logits), normal]
        return tk.Distribution(actions, outputs, mask, log_std), theirs

    (p, ps), (q, qs) = (
        both(torch.randn(2, 7), torch.randn(2)),
        both(torch.randn(2, 7), torch.randn(2, 2)),
    )
    taken = [*batch["discrete"].T, batch["continuous"]]
    close = torch.testing.assert_close
    close(q.log_prob(batch), sum(x.log_prob(each) for x, each in zip(qs, taken, strict=True)))
    close(p.entropy(), sum(each.entropy() for each in ps))
    close(q.entropy(), sum(each.entropy() for each in qs))
    close(p.kl(q), sum(map(reference.kl_divergence, ps, qs)))


def test_the_toolkit_exports_what_it_lists():
    listed = {name: getattr(tk, name) for name in tk.__all__}
    held = {name for name in vars(tk) if name[0] != "_"}
    assert held - {"TYPE_CHECKING", "lazy"} == listed.keys()
