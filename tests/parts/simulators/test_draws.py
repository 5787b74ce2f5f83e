"""The generator's distributions, against their exact moments."""

import numpy as np
import pytest

from everyturn.parts.simulators.draws import Draws, scrambled

COUNT = 4000


def generator():
    rng = Draws()
    rng._counter = scrambled(0)
    return rng


def test_the_stream_is_splitmix64():
    # Its first two outputs for the seed 0.
    assert [scrambled(1), scrambled(2)] == [0xE220A8397B1DCDAF >> 2, 0x6E789E6AA1B965F4 >> 2]


@pytest.mark.parametrize(
    ("name", "args", "mean", "variance"),
    [
        ("random", (), 1 / 2, 1 / 12),
        ("uniform", (2, 8), 5, 3),
        ("integers", (3,), 1, 2 / 3),
        ("integers", (-2, 3), 0, 2),
        ("normal", (1, 3), 1, 9),
        ("standard_normal", (), 0, 1),
        ("lognormal", (0, 0.5), np.exp(1 / 8), np.exp(1 / 2) - np.exp(1 / 4)),
        ("exponential", (2,), 2, 4),
        ("gamma", (0.5, 2), 1, 2),
        ("gamma", (3, 2), 6, 12),
        ("beta", (2, 3), 2 / 5, 1 / 25),
        ("poisson", (3,), 3, 3),
        ("poisson", (400,), 400, 400),
        ("binomial", (10, 0.3), 3, 2.1),
        ("binomial", (1000, 0.2), 200, 160),
    ],
)
def test_mean_and_variance_are_within_five_standard_errors(name, args, mean, variance):
    draws = getattr(generator(), name)(*args, size=COUNT)
    squares = (draws - mean) ** 2
    assert abs(draws.mean() - mean) < 5 * np.sqrt(variance / COUNT)
    assert abs(squares.mean() - variance) < 5 * squares.std() / np.sqrt(COUNT)


def test_choice_follows_its_probabilities():
    rng, p = generator(), np.array([0.2, 0, 0.8])
    for draws in ([rng.choice(3, p=p) for _ in range(COUNT)], rng.choice(3, COUNT, p=p)):
        assert (abs(np.bincount(draws) / COUNT - p) <= 5 * np.sqrt(p * (1 - p) / COUNT)).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(0),
        lambda rng: rng.normal(0, -1),
        lambda rng: rng.poisson(np.nan),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice(2, p=[1.5, -0.5]),
        lambda rng: rng.choice(2, 3, replace=False),
    ],
)
def test_impossible_parameters_are_refused(draw):
    with pytest.raises(ValueError, match="rng"):
        draw(generator())
