"""Pricing over a finite season. The reference is the optimum, to the nearest euro of price."""

from functools import cache

import numpy as np
from gymnasium import spaces

import everyturn as et
from benchmarks.problems.planning import poisson

DAYS, FEWEST, MOST = 84, 120, 280
LOWEST, HIGHEST, SALVAGE = 30.0, 200.0, 15.0
VISITORS = np.tile([6.0, 6.0, 7.0, 8.0, 11.0, 16.0, 2.0], DAYS // 7)
WILLING, SHAPE = np.linspace(135, 65, DAYS), 3.0


@et.compiled
class Pricing:
    """A shop has 120 to 280 coats for a season of 84 days, and sets a price in euros each day.

    About 8 visitors come a day, most on Saturdays. Each buys if the price is below what they are
    willing to pay, which is Weibull with a scale that falls from 135 to 65 euros. The reward is the
    revenue. The episode terminates when all are sold, or when the season ends and each coat that is
    left brings 15 euros. The shop sees the days and the coats that are left, and the weekday.
    """

    day: int
    stock: int

    observation_space = spaces.Box(0, np.float32([DAYS, MOST, 6]))
    action_space = spaces.Box(LOWEST, HIGHEST, (1,))

    def reset(self, rng):
        self.stock = rng.integers(FEWEST, MOST + 1)

    def step(self, action, rng):
        price, sold = action[0], 0
        for _ in range(rng.poisson(VISITORS[self.day])):
            sold += int(WILLING[self.day] * rng.exponential(1.0) ** (1 / SHAPE) > price)
        sold = min(sold, self.stock)
        self.stock -= sold
        self.day += 1
        over = self.day == DAYS
        return price * sold + SALVAGE * self.stock * over, over or self.stock == 0

    def observation(self):
        return DAYS - self.day, self.stock, self.day % 7


@cache
def plan():
    """The best prices, [day, stock], and the season's expected revenue, [stock]."""
    prices, stocks, wanted = np.arange(LOWEST, HIGHEST + 1), np.arange(MOST + 1), np.arange(60)
    sold = np.minimum(wanted[:, None], stocks)
    best, values = np.zeros((DAYS, MOST + 1), np.float32), SALVAGE * stocks
    for day in reversed(range(DAYS)):
        chances = poisson(VISITORS[day] * np.exp(-((prices / WILLING[day]) ** SHAPE)), len(wanted))
        worths = prices[:, None] * (chances @ sold) + chances @ values[stocks - sold]
        best[day], values = prices[worths.argmax(0)], worths.max(0)
    return best, values


def rule(agent, obs):
    return plan()[0][DAYS - int(obs[0]), int(obs[1]), None]
