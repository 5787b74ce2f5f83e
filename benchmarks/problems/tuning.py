"""Searches for the numbers of the rules that have any: python -m benchmarks.problems.tuning

The search starts from the numbers in the problems' files, on other episodes than those of the
suite, and prints the best that it finds. The other references are computed, and have none.
"""

import itertools
from functools import cache

import numpy as np

import everyturn as et
from benchmarks.problems import inventory, sourcing

EPISODES, SEED = 600, 7


def following(problem, choose):
    """A simulator whose one step is a whole episode of a rule, so that all runs in machine code."""

    class Following(problem):
        day = problem.step

        def __init__(self, numbers, **env_args):
            problem.__init__(self, **env_args)
            self.numbers, self.horizon = np.array(numbers, float), problem.max_episode_steps

        def step(self, action, rng):
            total = 0.0
            for _ in range(self.horizon):
                total += self.day(choose(self.observation(), self.numbers), rng)[0]
            return total, True

    return Following


def search(name, env, numbers, strides, bound=None, **env_args):
    """A pattern search, which moves one or two numbers at a time, by ever smaller strides."""
    episodes = 5 * EPISODES if bound else EPISODES  # since stock-outs are rare

    @cache
    def measured(numbers):
        args = {"numbers": list(numbers), **env_args}
        report = et.evaluate(env, "random", episodes, seed=SEED, env_args=args)
        return report["return"], report["info"].get("stockout_rate")

    def merit(numbers):
        score, rate = measured(numbers)
        return -max(rate - bound, 0) if bound else 0, score

    axes = [*np.diag(strides), *-np.diag(strides)]
    pairs = [a + b for a, b in itertools.combinations(axes, 2) if (a + b).any()]
    for size in (4, 2, 1):
        while True:
            moved = (tuple((numbers + size * x).round(3).tolist()) for x in axes + pairs)
            if not (better := next((x for x in moved if merit(x) > merit(numbers)), None)):
                break
            numbers = better
    score, rate = measured(numbers)
    print(f"{name} = {numbers}: return {score:,.0f}", f"stock-outs {rate:.4f}" if rate else "")


def main():
    pieces = following(inventory.Inventory, inventory.pieces)
    cases = following(inventory.Inventory, inventory.cases)
    search("inventory.TUNED", pieces, inventory.TUNED, (1, 1))
    search("inventory.IN_CASES", cases, inventory.IN_CASES, (1, inventory.CASE), discrete=True)
    search("inventory.BOUNDED", pieces, inventory.BOUNDED, (1, 2), inventory.BOUND)
    orders = following(sourcing.Sourcing, sourcing.order)
    search("sourcing.TUNED", orders, sourcing.TUNED, (1, 2, 2, 2, 2, 0.05))


if __name__ == "__main__":
    main()
