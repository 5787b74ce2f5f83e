"""Prioritized sampling: frequencies, weights, and priorities that could break them."""

import numpy as np
import pytest

import everyturn as et
from everyturn.core.replay.sum_tree import SumTree
from tests.core.replay.test_replay import by_obs, counting


def filled(steps, capacity, alpha=1.0):
    """A buffer, and its runner. The step with index i observes i + 1."""
    runner, buffer = counting(10**6), et.ReplayBuffer(capacity, alpha=alpha)
    buffer.add(runner.sample(steps))
    return buffer, runner


def weights(buffer):
    return {obs: weight for obs, (weight,) in by_obs(buffer, "weights", beta=1).items()}


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
@pytest.mark.parametrize(("steps", "capacity"), [(50, 20), (200, 5000), (2000, 200_000)])
def test_frequencies_and_weights_follow_the_priorities(steps, capacity, alpha):
    buffer, _ = filled(steps, capacity, alpha)
    size, draws = len(buffer), 100_000
    indexes = np.arange(steps - size, steps)
    errors = np.random.default_rng(0).uniform(0.2, 5, size) * np.resize([1, -1], size)
    buffer.update_priorities(indexes, errors)

    batch = buffer.sample(draws, beta=0.7)

    np.testing.assert_array_equal(batch["indexes"] + 1, batch["obs"])
    odds = np.abs(errors) ** alpha / np.sum(np.abs(errors) ** alpha)
    drawn = batch["indexes"] - indexes[0]
    chi_square = np.sum((np.bincount(drawn, minlength=size) - draws * odds) ** 2 / (draws * odds))
    assert chi_square < size + 4 * np.sqrt(2 * size)  # four deviations above its mean
    expected = (size * odds) ** -0.7
    np.testing.assert_allclose(batch["weights"], (expected / expected.max())[drawn], rtol=1e-4)


@pytest.mark.parametrize("slots", [1, 33, 4097, 140_001])
def test_the_tree_finds_what_a_plain_running_sum_finds(slots):
    rng, tree, plain = np.random.default_rng(slots), SumTree(slots, 1), np.zeros(slots)
    for count in (1, 7, 300, 5000):
        chosen = rng.permutation(slots)[:count]
        plain[chosen] = rng.integers(1, 9, len(chosen))
        tree.assign(chosen, plain[chosen])
        fractions = np.append(rng.random(500), [0, np.nextafter(1, 0)])
        expected = np.searchsorted(plain.cumsum(), fractions * plain.sum(), "right")
        np.testing.assert_array_equal(tree.find(fractions), expected)
        lowest = plain[plain > 0].min()
        np.testing.assert_allclose(tree.weights(chosen, 1), lowest / plain[chosen], rtol=1e-6)


def test_new_steps_get_the_highest_priority_so_far():
    buffer, runner = filled(2, 10)
    buffer.update_priorities([0], [8.0])
    buffer.update_priorities([0], [2.0])
    buffer.add(runner.sample(1))
    assert weights(buffer) == pytest.approx({1: 1 / 2, 2: 1, 3: 1 / 8}, rel=1e-5)


def test_an_update_for_a_replaced_step_leaves_its_replacement_alone():
    buffer, runner = filled(3, 3)
    buffer.add(runner.sample(1))  # replaces index 0
    buffer.update_priorities([0, 1], [1000.0, 4.0])
    assert weights(buffer) == pytest.approx({2: 1 / 4, 3: 1, 4: 1}, rel=1e-5)
    buffer.update_priorities([0], [1000.0])
    buffer.add(runner.sample(1))
    assert weights(buffer) == pytest.approx({3: 1, 4: 1, 5: 1 / 4}, rel=1e-5)


@pytest.mark.parametrize("alpha", [0.6, 1, 10])
@pytest.mark.parametrize("errors", [[0], [1e308], [0, 1e308], [1e-30, 1e30, 1, 0]])
def test_extreme_priorities_give_finite_weights_and_stored_steps(errors, alpha):
    buffer, _ = filled(37, 50_000, alpha)
    buffer.update_priorities(np.arange(37), np.resize(errors, 37))
    batch = buffer.sample(2000, beta=1)
    assert ((batch["weights"] > 0) & (batch["weights"] <= 1)).all()
    likeliest = np.resize(errors, 37) == max(errors)
    assert set(batch["obs"]) == set(likeliest.nonzero()[0] + 1)

    # No rounding error of the huge priorities stays behind in the sums.
    buffer.update_priorities(np.arange(37), np.zeros(37))
    assert weights(buffer) == dict.fromkeys(range(1, 38), 1)


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize(
    ("indexes", "errors", "message"),
    [
        ([0, 1], [9, np.nan], "NaN"),
        ([0, 1], [9, -np.inf], "infinity"),
        ([0, 1], [9], "2 indexes but 1"),
        ([0, 1], [9, "high"], "numbers"),
        ([0, 2], [9, 9], "sample of this buffer"),
        ([0, -1], [9, 9], "sample of this buffer"),
        ([0.5], [9], "sample of this buffer"),
    ],
)
def test_a_bad_update_changes_nothing(indexes, errors, message, alpha):
    buffer, runner = filled(2, 10, alpha)
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(indexes, errors)
    buffer.add(runner.sample(1))
    assert weights(buffer) == {1: 1, 2: 1, 3: 1}
