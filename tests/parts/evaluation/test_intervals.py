"""Intervals against values by hand, and against their exact coverage."""

import math

import numpy as np
import pytest

from everyturn.parts.evaluation.intervals import (
    difference_interval,
    interquartile_mean,
    mean_interval,
    seeds_interval,
    skewed_interval,
    t_interval,
    wilson,
)


@pytest.mark.parametrize("count", [2, 20, 100])
def test_a_rate_keeps_its_coverage_near_0_and_1(count):
    low, high = np.array([wilson(k / count, count) for k in range(count + 1)]).T
    for rate in np.geomspace(1e-4, 0.5, 200):
        odds = [math.comb(count, k) * rate**k * (1 - rate) ** (count - k) for k in range(count + 1)]
        assert np.dot(odds, (low <= rate) & (rate <= high)) > 0.92
    assert low == pytest.approx(1 - high[::-1])


def test_skew_moves_only_the_end_on_the_side_of_the_long_tail():
    # The mean is 3, the variance (9 + 4 + 4 + 49) / 3, and the mean cube (343 - 27 - 8 - 8) / 4.
    values = np.array([0.0, 1, 1, 10])
    deviation, t = (66 / 3) ** 0.5, 3.1824
    shift = 75 / deviation**3 * (2 * t**2 + 1) / (6 * 2)
    expected = [3 - t * deviation / 2, 3 + (t + shift) * deviation / 2]
    assert skewed_interval(values) == pytest.approx(expected, abs=1e-3)
    assert skewed_interval(-values) == pytest.approx([-x for x in expected[::-1]], abs=1e-3)


def test_rounding_makes_no_difference():
    seeds, rule = np.full((3, 10), 0.1), np.full((1, 10), 0.1)
    assert seeds.mean(0)[0] != 0.1 and difference_interval(seeds, rule) == [0, 0]


def test_equal_outcomes_allow_for_others_that_are_known():
    assert mean_interval([500.0] * 30) == [500, 500]
    # Wilson's bound for 4 wins of 4 is 4 / (4 + 1.96 ** 2) = 0.510, and a loss is -1.
    assert mean_interval([1] * 4, (-1, 1)) == pytest.approx([2 * 0.5101 - 1, 1], abs=1e-3)
    assert mean_interval([0] * 50, (-1, 1)) == t_interval([0] * 50 + [-1, 1])


def test_a_steady_lead_is_shown_from_four_episodes_on():
    def lowest(count):
        return difference_interval(np.full((1, count), 5.0), np.full((1, count), 3.0))[0]

    assert lowest(3) < 0 < lowest(4)


def test_seeds_add_the_luck_of_their_common_episodes():
    seeds, luck = np.array([[1.0], [2], [6]]), np.array([-3.0, 0, 0, 3])
    assert seeds_interval(seeds + 0 * luck) == pytest.approx(t_interval([1, 2, 6]))
    # The variances are 7/3 and 6/4, so t has (23/6)² / ((7/3)² / 2 + 1.5² / 3) = 4.23 degrees.
    margin = 2.718 * math.sqrt(7 / 3 + 6 / 4)
    assert seeds_interval(seeds + luck) == pytest.approx([3 - margin, 3 + margin], abs=0.01)
    # In a difference, that luck cancels.
    assert difference_interval(seeds + luck, luck[None]) == pytest.approx(t_interval([1, 2, 6]))


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    mean, (low, high) = interquartile_mean(np.array([[-90.0], [1], [2], [3], [7]]))
    # Winsorised, they are 1, 1, 2, 3, 3, whose deviation is 1. Three are kept, so t is 4.303.
    assert (mean, high - 2, 2 - low) == pytest.approx((2, *[4.303 * 5**0.5 / 3] * 2), abs=1e-3)
