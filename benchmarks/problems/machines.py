"""Machines that share a repair crew. The reference is the team's best policy in the long run."""

from functools import cache

import numpy as np
from gymnasium import spaces

import everyturn as et
from benchmarks.problems.planning import along, best_actions, growth

MACHINES, BROKEN, RUN, STOP = 5, 7, 0, 1
OUTPUT, WEARING = np.array([1100.0, 900, 800, 650, 500]), np.array([1.0, 0.7, 0.9, 0.6, 0.8])
YIELD = np.array([1, 0.99, 0.97, 0.94, 0.9, 0.85, 0.78, 0])
SERVICE = np.array([150.0] * BROKEN + [1200.0])
NAMES = [f"machine_{number}" for number in range(MACHINES)]


@et.compiled
class Machines:
    """Each of five machines decides for each shift whether to run, or to stop for the one crew.

    A new machine makes 500 to 1,100 euros a shift. Running adds a random amount of wear, which
    lowers the yield, and at a wear of 7 it is broken. The crew renews the most worn machine that
    has stopped, and any other waits in vain. That costs 150 euros, or 1,200 for a broken one. Each
    agent's reward is the whole plant's profit.

    A machine sees its number, its wear and its output when new, and then the wear of all five.
    """

    wear: np.ndarray

    possible_agents, max_episode_steps = NAMES, 90
    observation_space = spaces.Box(
        0, np.float32([MACHINES - 1, BROKEN, 1100, *[BROKEN] * MACHINES])
    )
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.wear = np.zeros(MACHINES, int)

    def reset(self, rng):
        self.wear = rng.integers(5, size=MACHINES)

    def step(self, actions, rng):
        profit, served = 0.0, -1
        for machine in range(MACHINES):
            added = rng.poisson(WEARING[machine])
            if actions[machine] == RUN:
                profit += OUTPUT[machine] * YIELD[self.wear[machine]]
                self.wear[machine] = min(self.wear[machine] + added, BROKEN)
            elif served < 0 or self.wear[machine] > self.wear[served]:
                served = machine
        if served >= 0:
            profit -= SERVICE[self.wear[served]]
            self.wear[served] = 0
        return profit, False

    def observe(self, agent, out):
        out[0], out[1], out[2] = agent, self.wear[agent], OUTPUT[agent]
        for machine in range(MACHINES):
            out[3 + machine] = self.wear[machine]


@cache
def plan():
    """The machines that stop, as the bits of a number, [*wear], and the mean profit of a shift."""
    wear = np.indices((BROKEN + 1,) * MACHINES)
    growths = [growth(rate, BROKEN + 1) for rate in WEARING]

    def backup(values):
        worths = []
        for stopped in range(2**MACHINES):
            waiting = [each for each in range(MACHINES) if stopped >> each & 1]
            running = [each for each in range(MACHINES) if each not in waiting]
            worth = values
            for each in running:
                worth = along(each, growths[each], worth)
            if waiting:
                renewed = [worth.take([0], each) - SERVICE[wear[each]] for each in waiting]
                worth = np.choose(wear[waiting].argmax(0), renewed)
            worths.append(worth + sum(OUTPUT[each] * YIELD[wear[each]] for each in running))
        return np.array(worths)

    return best_actions(backup, wear.shape[1:], tolerance=0.5)


def rule(agent, obs):
    return int(plan()[0][*obs[3:].astype(int)]) >> int(obs[0]) & 1
