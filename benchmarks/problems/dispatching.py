"""Dispatching with changeovers, under a mask. The reference is the best policy in the long run."""

from functools import cache

import numpy as np
from gymnasium import spaces

import everyturn as et
from benchmarks.problems.planning import along, best_actions, growth

COLOURS, ROOM = 4, 9
ARRIVALS, WAITING = np.array([0.24, 0.18, 0.12, 0.08]), np.array([2.0, 5.0, 3.0, 9.0])
CLEANING = np.array([[0, 15, 20, 25], [40, 0, 15, 20], [60, 40, 0, 15], [90, 60, 40, 0]], float)
SENT_AWAY, FAILURE, REPAIR = 120.0, 0.01, 0.3


@et.compiled
class Dispatching:
    """A paint line does one job each half hour. The action is the colour to work on, of four.

    Jobs arrive at random, and each costs 2 to 9 euros for each half hour in its queue. A queue
    holds 9, and a job that finds it full costs 120. A change of colour takes the half hour and
    costs 15 to 90 euros, most from dark to light. The line may keep its colour, or change to one
    with a job waiting. It is broken 3% of the time, and can then neither work nor change.

    The line sees the length of each queue, its colour, and whether it is broken.
    """

    queues: np.ndarray
    colour: int
    broken: int

    max_episode_steps = 240
    observation_space = spaces.Dict(
        {
            "queues": spaces.Box(0, ROOM, (COLOURS,), np.int64),
            "colour": spaces.Discrete(COLOURS),
            "broken": spaces.Box(0, 1, (1,), np.int64),
        }
    )
    action_space = spaces.Discrete(COLOURS)

    def __init__(self):
        self.queues = np.zeros(COLOURS, int)

    def reset(self, rng):
        self.queues = rng.integers(3, size=COLOURS)
        self.colour = rng.integers(COLOURS)

    def step(self, action, rng):
        cost = CLEANING[self.colour, action]
        if action == self.colour and self.queues[action] > 0 and not self.broken:
            self.queues[action] -= 1
        self.colour = action
        for colour in range(COLOURS):
            jobs = self.queues[colour] + rng.poisson(ARRIVALS[colour])
            cost += WAITING[colour] * self.queues[colour] + SENT_AWAY * max(jobs - ROOM, 0)
            self.queues[colour] = min(jobs, ROOM)
        self.broken = int(rng.random() < (1 - REPAIR if self.broken else FAILURE))
        return -cost, False

    def observation(self):
        return {"queues": self.queues, "colour": self.colour, "broken": self.broken}

    def action_mask(self):
        legal = (self.queues > 0) & (self.broken == 0)
        legal[self.colour] = True
        return legal


@cache
def plan():
    """The best colour, [broken, colour, *queues], and the mean reward of a step."""
    jobs, queues = np.arange(ROOM + 1), np.indices((ROOM + 1,) * COLOURS)
    growths = [growth(rate, ROOM + 1) for rate in ARRIVALS]
    cost = sum(
        (waiting * jobs + SENT_AWAY * (jobs + rate - grown @ jobs))[queue]
        for waiting, rate, grown, queue in zip(WAITING, ARRIVALS, growths, queues, strict=True)
    )
    failing = np.array([[1 - FAILURE, FAILURE], [REPAIR, 1 - REPAIR]])

    def backup(values):
        for colour, grown in enumerate(growths):
            values = along(2 + colour, grown, values)
        working, broken = along(0, failing, values) - cost
        worths = np.full((COLOURS, *values.shape), -np.inf)
        for new in range(COLOURS):
            changed = np.where(queues[new] > 0, working[new], -np.inf)
            worths[new, 0] = np.add.outer(-CLEANING[:, new], changed)
            worths[new, 0, new] = working[new].take(np.maximum(jobs - 1, 0), new)
            worths[new, 1, new] = broken[new]
        return worths

    return best_actions(backup, (2, COLOURS, *cost.shape), tolerance=0.02)


def rule(agent, obs):
    return int(plan()[0][obs["broken"][0], obs["colour"], *obs["queues"]])
