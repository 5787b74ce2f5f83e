"""Battery arbitrage with price spikes. The reference is the best policy in the long run."""

from functools import cache
from statistics import NormalDist

import numpy as np
from gymnasium import spaces

import everyturn as et

CAPACITY, POWER, EFFICIENCY, WEAR = 2000.0, 500.0, 0.88, 12.0
PERSISTENCE, NOISE = 0.9, 8.0
SPIKE_CHANCE, SPIKE_MEDIAN, SPIKE_SPREAD = 0.02, 150.0, 0.9
USUAL = np.array(
    [
        [72, 66, 62, 60, 62, 72, 95, 118, 122, 100, 80, 64],
        [52, 48, 54, 68, 92, 124, 148, 152, 130, 106, 92, 80],
    ],
    float,
).ravel()


@et.compiled
class Battery:
    """A battery of 2,000 kWh trades each hour for two weeks. The reward is its profit in euros.

    The action is the kWh to store, from -500 to 500. Storing 0.88 kWh takes 1 from the grid, and
    each MWh that is sold costs 12 euros in wear. The price, in euros a MWh, is a daily curve plus a
    slow deviation. In 2% of the hours a log-normal spike is added, which can pass 1,000.

    The battery sees the hour, its charge, the price, and the price without the spike.
    """

    hour: int
    charge: float
    deviation: float
    spike: float

    max_episode_steps = 336
    observation_space = spaces.Box(
        np.float32([0, 0, -np.inf, -np.inf]), np.float32([23, CAPACITY, np.inf, np.inf])
    )
    action_space = spaces.Box(-POWER, POWER, (1,))

    def reset(self, rng):
        self.deviation = rng.normal(0, NOISE / (1 - PERSISTENCE**2) ** 0.5)

    def step(self, action, rng):
        charge = min(max(self.charge + action[0], 0.0), CAPACITY)
        earned = profit(charge - self.charge, USUAL[self.hour] + self.deviation + self.spike)
        self.charge, self.hour = charge, (self.hour + 1) % 24
        self.deviation = PERSISTENCE * self.deviation + rng.normal(0, NOISE)
        size = SPIKE_MEDIAN * rng.lognormal(0, SPIKE_SPREAD)
        self.spike = size if rng.random() < SPIKE_CHANCE else 0.0
        return earned, False

    def observation(self):
        calm = USUAL[self.hour] + self.deviation
        return float(self.hour), self.charge, calm + self.spike, calm


def profit(stored, price):
    return -stored / 1000 * (price / EFFICIENCY if stored > 0 else price - WEAR)


# Profit is linear in what is stored, so a best policy that starts empty keeps to these charges.
CHARGES, DEVIATIONS = np.arange(0, CAPACITY + 1, POWER), np.linspace(-80, 80, 81)
MOVES = (0.0, -POWER, POWER)


@cache
def values():
    """What each charge is worth after an hour's trade, [hour, deviation, charge].

    The last hour looks ten days ahead, which is as good as for ever.
    """
    moving = np.exp(-0.5 * ((DEVIATIONS - PERSISTENCE * DEVIATIONS[:, None]) / NOISE) ** 2)
    moving /= moving.sum(1, keepdims=True)
    normal = np.array([NormalDist().inv_cdf((each + 0.5) / 50) for each in range(50)])
    spikes = np.append(0, SPIKE_MEDIAN * np.exp(SPIKE_SPREAD * normal))
    chances = np.append(1 - SPIKE_CHANCE, np.full(50, SPIKE_CHANCE / 50))
    after = np.zeros((24, len(DEVIATIONS), len(CHARGES)))
    for hour in [*range(23, -1, -1)] * 10:
        price = (USUAL[hour] + DEVIATIONS + spikes[:, None])[..., None]
        later = np.pad(after[hour], ((0, 0), (1, 1)), constant_values=-np.inf)
        sell, buy = profit(-POWER, price) + later[:, :-2], profit(POWER, price) + later[:, 2:]
        best = np.maximum(np.maximum(sell, buy), after[hour])
        after[hour - 1] = moving @ np.tensordot(chances, best, 1)
    return after


def rule(agent, obs):
    hour, charge, price, calm = obs.tolist()
    later = values()[int(hour), np.abs(DEVIATIONS - calm + USUAL[int(hour)]).argmin()]
    moves = [move for move in MOVES if 0 <= charge + move <= CAPACITY]
    return np.float32(
        [max(moves, key=lambda x: profit(x, price) + later[int((charge + x) / POWER)])]
    )
