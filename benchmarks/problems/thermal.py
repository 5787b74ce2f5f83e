"""A thermal plant with dead time and lag. The reference is a linear-quadratic regulator."""

from functools import cache

import numpy as np
from gymnasium import spaces

import everyturn as et

TARGET, INLET, MOST = 65.0, 12.0, 150.0
WATER, COIL, TRANSFER, LITRE = 42.0, 20.0, 5.0, 0.07  # kW min/K, twice; kW/K; kW min/K
FLOW, PERSISTENCE, NOISE = 20.0, 0.95, 1.25
OFF_TARGET, CYCLING = 2.0, 0.004
STEADY_POWER = LITRE * FLOW * (TARGET - INLET)
STEADY_COIL = TARGET + STEADY_POWER / TRANSFER


@et.compiled
class Thermal:
    """A burner of up to 150 kW keeps a tank of 600 litres at 65 degrees, minute by minute.

    Its heat reaches a coil after three minutes, and the coil warms the water with a lag of four.
    The plant draws about 20 litres a minute, which drifts, and water of 12 degrees replaces that. A
    minute costs 2 euros times the squared error, and 0.004 times the squared change of power.

    The burner sees the water's and the coil's temperature, the flow, its last three powers from
    the oldest on, and the target, which never changes.
    """

    water: float
    coil: float
    flow: float
    powers: np.ndarray

    max_episode_steps = 240
    observation_space = spaces.Box(0, np.inf, (7,))
    action_space = spaces.Box(0, MOST, (1,))

    def __init__(self):
        self.powers = np.full(3, STEADY_POWER)

    def reset(self, rng):
        self.water, self.coil = rng.normal(TARGET, 0.7), rng.normal(STEADY_COIL, 1.0)
        self.flow = rng.uniform(FLOW - 3, FLOW + 3)

    def step(self, action, rng):
        passed = TRANSFER * (self.coil - self.water)
        self.coil += (self.powers[0] - passed) / COIL
        self.water += (passed - LITRE * self.flow * (self.water - INLET)) / WATER
        self.flow = max(FLOW + PERSISTENCE * (self.flow - FLOW) + rng.normal(0, NOISE), 0.0)
        change = action[0] - self.powers[2]
        self.powers[0], self.powers[1], self.powers[2] = self.powers[1], self.powers[2], action[0]
        return -OFF_TARGET * (self.water - TARGET) ** 2 - CYCLING * change**2, False

    def observation(self):
        powers = self.powers
        return self.water, self.coil, self.flow, powers[0], powers[1], powers[2], TARGET


STEADY = np.array([TARGET, STEADY_COIL, FLOW, *[STEADY_POWER] * 3])


@cache
def gains():
    """The change of power for each deviation from `STEADY`, by the Riccati equation there."""
    moves, push = np.zeros((6, 6)), np.eye(6)[5]
    moves[0, :3] = (
        np.array([WATER - TRANSFER - LITRE * FLOW, TRANSFER, -STEADY_POWER / FLOW]) / WATER
    )
    moves[1, :4] = np.array([TRANSFER, COIL - TRANSFER, 0, 1]) / COIL
    moves[2, 2], moves[3, 4], moves[4, 5], moves[5, 5] = PERSISTENCE, 1, 1, 1
    cost = ahead = np.diag([OFF_TARGET, 0, 0, 0, 0, 0])
    for _ in range(500):
        found = -(push @ ahead @ moves) / (CYCLING + push @ ahead @ push)
        ahead = cost + moves.T @ ahead @ (moves + np.outer(push, found))
    return found


def rule(agent, obs):
    return np.float32([min(max(obs[5] + gains() @ (obs[:6] - STEADY), 0), MOST)])
