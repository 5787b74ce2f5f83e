"""Irrigation and fertiliser for a crop. The reference is the optimum on a grid."""

from functools import cache

import numpy as np
from gymnasium import spaces

import everyturn as et
from benchmarks.problems.unseen.grids import interpolated

WEEKS, HECTARES, POTENTIAL, CAPACITY = 18, 40, 13.0, 150.0
GRAIN, WATER, NITROGEN = 190.0, 1.8, 1.4  # euros a tonne, a millimetre on a hectare, a kilogram
MOST_WATER, MOST_NITROGEN = 50.0, 80.0
FORECASTS, CHANCES, SPREAD = np.array([2.0, 12.0, 35.0]), np.array([0.45, 0.35, 0.2]), 0.6
FIRST_WATER, FIRST_NITROGEN = (60.0, 140.0), (10.0, 70.0)

# Millimetres and kilograms a hectare, both after the week's dose, and tonnes a hectare.
GRIDS = np.linspace(0, 200, 41), np.linspace(0, 160, 33), np.linspace(0, POTENTIAL, 8)


def peak(week, middle, width):
    return np.exp(-0.5 * ((week - middle) / width) ** 2)


def grown(week, forecast, luck, water, nitrogen, prospect):
    """The water, nitrogen and prospect a week later. `luck` is a standard normal number."""
    water = water + forecast * np.exp(SPREAD * luck - SPREAD**2 / 2)
    drained = np.maximum(water - CAPACITY, 0.0)
    water, nitrogen = water - drained, (nitrogen + 3) * np.exp(-0.04 - drained / 80)
    thirst = (14 + 28 * peak(week, 9, 4.5)) * (1.15 - 0.01 * forecast)
    hunger = 3 + 22 * peak(week, 7, 3)
    watered, fed = 1 - np.exp(-((water / 55) ** 2)), np.tanh(nitrogen / (10 + 1.5 * hunger))
    harm = (0.04 + 0.16 * peak(week, 9, 2)) * (1 - watered) + 0.006 * hunger * (1 - fed)
    return water - thirst * watered, nitrogen - hunger * watered * fed, prospect * (1 - harm)


@et.compiled
class Field:
    """A farmer waters and fertilises 40 hectares of maize for 18 weeks, and then sells the harvest.

    A week's dose is up to 50 mm of water and 80 kg of nitrogen a hectare. The prospect is the yield
    that the crop can still reach. It falls in each week with too little of either in the soil, and
    drought hurts most at flowering. Water beyond 150 mm drains, and washes nitrogen out.
    The farmer sees the week, the forecast of its rain, the soil's water and nitrogen, and the
    prospect. The rain is lognormal around the forecast.
    """

    week: int
    outlook: int
    water: float
    nitrogen: float
    prospect: float

    observation_space = spaces.Box(0, np.inf, (5,))
    action_space = spaces.Box(0, np.float32([MOST_WATER, MOST_NITROGEN]))

    def reset(self, rng):
        self.week, self.prospect = 0, POTENTIAL
        self.water = rng.uniform(FIRST_WATER[0], FIRST_WATER[1])
        self.nitrogen = rng.uniform(FIRST_NITROGEN[0], FIRST_NITROGEN[1])
        self.look_ahead(rng)

    def look_ahead(self, rng):
        draw = rng.random()
        self.outlook = int(draw > CHANCES[0]) + int(draw > CHANCES[0] + CHANCES[1])

    def step(self, action, rng):
        water, nitrogen = self.water + action[0], self.nitrogen + action[1]
        self.water, self.nitrogen, self.prospect = grown(
            self.week, FORECASTS[self.outlook], rng.normal(0, 1), water, nitrogen, self.prospect
        )
        self.week += 1
        self.look_ahead(rng)
        sold = GRAIN * self.prospect if self.week == WEEKS else 0.0
        return HECTARES * (sold - WATER * action[0] - NITROGEN * action[1]), self.week == WEEKS

    def observation(self):
        return float(self.week), FORECASTS[self.outlook], self.water, self.nitrogen, self.prospect


def best_dose(worths, axis, price, most):
    """The worths before a dose along one axis of the grid, from the worths after it."""
    grid = GRIDS[axis - 1]
    doses = (
        worths.take(np.arange(len(grid)) + x, axis, mode="clip") - price * grid[x]
        for x in np.flatnonzero(grid <= most)
    )
    return np.max([*doses], 0)


@cache
def plan():
    """A hectare's worth after each dose, [week, outlook, *GRIDS], and a season's mean profit."""
    lucks, weights = np.polynomial.hermite_e.hermegauss(5)
    states = np.ix_(FORECASTS, lucks, *GRIDS)
    values, worths = np.broadcast_to(GRAIN * GRIDS[2], [*map(len, GRIDS)]), []
    for week in reversed(range(WEEKS)):
        later = interpolated(values, *zip(GRIDS, grown(week, *states), strict=True))
        worths.insert(0, np.average(later, 1, weights))
        best = best_dose(best_dose(worths[0], 1, WATER, MOST_WATER), 2, NITROGEN, MOST_NITROGEN)
        values = np.average(best, 0, CHANCES)
    starts = *np.ix_(np.linspace(*FIRST_WATER), np.linspace(*FIRST_NITROGEN)), POTENTIAL
    return np.array(worths), HECTARES * interpolated(
        values, *zip(GRIDS, starts, strict=True)
    ).mean()


def rule(agent, obs):
    week, forecast, water, nitrogen, prospect = obs
    doses = np.linspace(0, MOST_WATER, 21), np.linspace(0, MOST_NITROGEN, 33)
    watering, feeding = np.ix_(*doses)
    after = zip(GRIDS, (water + watering, nitrogen + feeding, prospect), strict=True)
    worths = interpolated(plan()[0][int(week), FORECASTS.searchsorted(forecast)], *after)
    row, column = divmod((worths - WATER * watering - NITROGEN * feeding).argmax(), feeding.size)
    return np.float32([doses[0][row], doses[1][column]])
