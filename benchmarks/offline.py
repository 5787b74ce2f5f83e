"""Learning from logs: python -m benchmarks.offline [learn|clone|live] [LOGS...] [--d3rlpy PYTHON]"""
import functools

import numpy as np
import everyturn as et
from benchmarks.problems import PROBLEMS, inventory


def noisy_orders(agent, obs, rng, level, spread):
    """A base-stock rule whose orders are off by `spread` cases."""
    cases = inventory.pieces(obs, (level, 60.0)) / inventory.CASE + spread * rng.standard_normal()
    return min(max(round(cases), 0), inventory.MOST // inventory.CASE)


CLERKS = {
    "inventory-poor": functools.partial(noisy_orders, level=250.0, spread=3.0),
    "inventory-good": functools.partial(noisy_orders, level=300.0, spread=1.5),
}
