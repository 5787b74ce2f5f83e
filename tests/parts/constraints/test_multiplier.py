"""The controller alone, against plants whose right multiplier is known."""

import math

import numpy as np
import pytest

from everyturn.parts.constraints.multiplier import Multiplier

REWARDS = np.array([1.0, 7.0])  # a deviation of 3, and a root mean square of 5


def steered(best_response, bound, gap=0.0, windows=150, spread=0.1, pace=0.2):
    """The served policy's number in each window. It follows the multiplier with a lag."""
    multiplier, felt, served = Multiplier(), 0.0, []
    for window in range(windows):
        felt += pace * (multiplier.value - felt)
        served.append(best_response(felt))
        multiplier.learn(served[-1] + gap + np.tile([-spread, spread], 500), REWARDS, bound)
        if window % 5 == 4:
            multiplier.calibrate(np.full(2, served[-1]), 10_000, bound)
    return np.array(served)


def test_the_first_price_follows_from_the_sizes_of_rewards_and_excesses():
    multiplier = Multiplier()
    multiplier.learn(np.array([1.0, 3.0]), REWARDS, 4.0)
    assert multiplier.value == 0
    multiplier = Multiplier()
    multiplier.learn(np.full(400, 6.0), REWARDS, 4.0)
    # A tenth of 3 / 2, times exp(2.5) for the largest error, less for a chance of 1 / sqrt(400).
    assert multiplier.value == pytest.approx(0.15 * math.exp(2.5 / (1 + 5 / 20)))


@pytest.mark.parametrize("price", [0.1, 3, 100])
@pytest.mark.parametrize("gap", [0, 0.2, -0.2])
def test_it_settles_with_the_served_policy_just_under_the_bound(price, gap):
    last = steered(lambda x: 1 / (1 + x / price), 0.5, gap, 200)[-20:]
    assert last.min() > 0.48 and last.max() < 0.5


def test_it_settles_soon_with_a_policy_that_answers_at_once():
    last = steered(lambda x: min(0.25 / max(x, 0.1) ** 2, 1), 0.3, windows=60, pace=1)[-30:]
    assert np.abs(last - 0.3).mean() < 0.03


def test_a_short_check_without_the_rare_event_does_not_loosen_the_aim():
    multiplier = Multiplier()
    multiplier.learn(np.arange(10_000) % 100 == 0, REWARDS, 0.01)
    multiplier.calibrate(np.zeros(8), 80, 0.01)
    assert multiplier.gap == 0
    multiplier.calibrate(np.zeros(8), 80_000, 0.01)
    assert multiplier.gap < -0.005


def test_a_shift_and_a_scale_of_the_number_change_nothing():
    plain = steered(lambda x: 1 / (1 + x), 0.5)
    moved = steered(lambda x: 300 + 8 / (1 + 8 * x), 304, spread=0.8)
    np.testing.assert_allclose((moved - 300) / 8, plain, rtol=1e-6)


def test_under_a_bound_of_zero_the_price_stays_once_nothing_happens():
    multiplier, values = Multiplier(), []
    for window in range(300):
        multiplier.learn(np.array([0.0, float(window < 5)]), REWARDS, 0.0)
        values.append(multiplier.integral)
    assert values == sorted(values) and values[-1] == pytest.approx(values[100]) != 0


def test_a_bound_that_cannot_be_kept_has_a_finite_price_which_goes_when_it_can():
    multiplier = Multiplier()
    for _ in range(5000):
        multiplier.learn(np.array([6.0, 6.0]), REWARDS, 4.0)
    assert multiplier.integral == pytest.approx(100 * 5 / 2)
    for _ in range(100):
        multiplier.learn(np.array([2.0, 2.0]), REWARDS, 4.0)
    assert multiplier.value == 0
