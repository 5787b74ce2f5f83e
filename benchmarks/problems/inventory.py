"""Lost-sales inventory with a lead time. The reference is a capped base-stock rule."""

import numpy as np
from gymnasium import spaces

import everyturn as et

LEAD_TIME, MOST, CASE = 4, 120, 5
HOLDING, LOST_SALE = 0.5, 12.0
DEMAND, DISPERSION = 50.0, 8.0

# The base-stock level and the cap, in pieces. BOUNDED keeps stock-outs to BOUND of the days.
TUNED, IN_CASES, BOUNDED = (312.0, 58.0), (310.0, 60.0), (338.0, 70.0)
BOUND = 0.02


@et.compiled
class Inventory:
    """A shop orders up to 120 pieces each morning, and they arrive four mornings later.

    A day's demand is negative binomial, with a mean of 50 and a deviation of 19. A piece costs 0.50
    euros for each night in stock, and a sale that is lost costs 12. The shop sees its stock and the
    three orders on their way. With `discrete=True`, the action is a number of cases of 5 pieces.

    `stockout` is 1 on a day with a lost sale, and `stockout_rate` is its mean so far.
    """

    stock: int
    coming: np.ndarray
    stockout: int
    stockouts: int
    days: int

    max_episode_steps = 300
    observation_space = spaces.Box(0, np.inf, (LEAD_TIME,))

    def __init__(self, discrete=False):
        self.coming = np.zeros(LEAD_TIME - 1, int)
        self.unit = CASE if discrete else 1
        cases, pieces = spaces.Discrete(MOST // CASE + 1), spaces.Box(0, MOST, (1,))
        self.action_space = cases if discrete else pieces

    def reset(self, rng):
        self.stock = rng.integers(90, 130)
        self.coming = rng.integers(40, 61, size=LEAD_TIME - 1)

    def step(self, action, rng):
        wanted = rng.poisson(rng.gamma(DISPERSION, DEMAND / DISPERSION))
        lost, left = max(wanted - self.stock, 0), max(self.stock - wanted, 0)
        self.stock = left + self.coming[0]
        for day in range(LEAD_TIME - 2):
            self.coming[day] = self.coming[day + 1]
        self.coming[-1] = round(np.asarray(action).item() * self.unit)
        self.stockout = int(lost > 0)
        self.stockouts += self.stockout
        self.days += 1
        return -HOLDING * left - LOST_SALE * lost, False

    def observation(self):
        return self.stock, self.coming[0], self.coming[1], self.coming[2]

    def info(self):
        return {"stockout": self.stockout, "stockout_rate": self.stockouts / max(self.days, 1)}


def pieces(obs, numbers):
    level, cap = numbers
    return min(max(level - obs[0] - obs[1] - obs[2] - obs[3], 0.0), cap)


def cases(obs, numbers):
    return round(pieces(obs, numbers) / CASE)


def rule(agent, obs):
    return np.float32([pieces(obs, TUNED)])


def discrete_rule(agent, obs):
    return cases(obs, IN_CASES)


def bounded_rule(agent, obs):
    return np.float32([pieces(obs, BOUNDED)])
