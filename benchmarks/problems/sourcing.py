"""Dual sourcing: a choice and an amount. The reference is a dual-index (s, S) rule."""

import numpy as np
from gymnasium import spaces

import everyturn as et

NOBODY, REGULAR, EXPRESS = range(3)
LEAD_TIME, MOST = 6, 150
HOLDING, BACKLOG, DELIVERY, PREMIUM = 0.8, 15.0, 40.0, 3.0
DEMAND, DISPERSION = 20.0, 3.0

# In pieces: the express index's reorder point and level, then the regular one's, and its cap.
# The last number is the weight in the express index of what arrives the day after tomorrow.
TUNED = (54.0, 71.0, 158.0, 206.0, 72.0, 0.3)


@et.compiled
class Sourcing:
    """A workshop may place one order a day, for up to 150 pieces, with one of two suppliers.

    The regular one takes six days. The express one takes one day, and asks 3 euros more a piece.
    Each order costs 40 euros. A day's demand is negative binomial, with a mean of 20 and a
    deviation of 12. A piece costs 0.80 euros a night in stock, and 15 a night while it is owed.
    The workshop sees its stock, which is negative when it owes, and the next five days' arrivals.
    """

    stock: int
    coming: np.ndarray

    max_episode_steps = 250
    observation_space = spaces.Dict(
        {
            "stock": spaces.Box(-np.inf, np.inf, (1,)),
            "coming": spaces.Box(0, MOST, (LEAD_TIME - 1,)),
        }
    )
    action_space = spaces.Dict(
        {"supplier": spaces.Discrete(3), "amount": spaces.Box(0, MOST, (1,))}
    )

    def __init__(self):
        self.coming = np.zeros(LEAD_TIME - 1, int)

    def reset(self, rng):
        self.stock = rng.integers(50, 90)
        self.coming[rng.integers(LEAD_TIME - 1)] = 50

    def step(self, action, rng):
        supplier = action["supplier"]
        amount = 0 if supplier == NOBODY else round(action["amount"][0])
        express = amount if supplier == EXPRESS else 0
        self.stock -= rng.poisson(rng.gamma(DISPERSION, DEMAND / DISPERSION))
        cost = HOLDING * max(self.stock, 0) + BACKLOG * max(-self.stock, 0)
        self.stock += self.coming[0] + express
        for day in range(LEAD_TIME - 2):
            self.coming[day] = self.coming[day + 1]
        self.coming[-1] = amount - express
        return -cost - DELIVERY * (amount > 0) - PREMIUM * express, False

    def observation(self):
        return {"stock": np.array([self.stock]), "coming": self.coming}


def order(obs, numbers):
    hurry, hurry_level, reorder, level, cap, weight = numbers
    stock, coming = obs["stock"][0], obs["coming"]
    near, position = stock + coming[0] + weight * coming[1], stock + coming.sum()
    supplier, amount = NOBODY, 0.0
    if near < hurry:
        supplier, amount = EXPRESS, hurry_level - near
    elif position < reorder:
        supplier, amount = REGULAR, min(level - position, cap)
    return {"supplier": supplier, "amount": np.full(1, min(max(amount, 0.0), MOST), np.float32)}


def rule(agent, obs):
    return order(obs, TUNED)
