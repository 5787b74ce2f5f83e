"""Estimates against the truth: python -m benchmarks.estimates ranks|sepsis|thermal [--datasets 30]

`ranks` and `sepsis` need the tables of the package icu-sepsis, from which any policy's value is one
linear solve. Their logs have 20,000 episodes of the clinicians' policy with 20% random actions.
`ranks` orders 20 policies from random to optimal. `sepsis` and `thermal` count how often the 95%
interval holds the true value.
"""

import argparse
import contextlib
import functools
import io
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas
from gymnasium import spaces

import everyturn as et
from benchmarks.problems import thermal

STATES, LIVING, ACTIONS = 716, 713, 25


class Sepsis:
    def __init__(self):
        package = metadata.distribution("icu-sepsis")
        tables = np.load(package.locate_file("icu_sepsis/envs/assets/dynamics.npz"))
        self.moves, self.paid, self.first = tables["tx_mat"], tables["r_mat"], tables["d_0"]
        self.rewards, self.below = (self.moves * self.paid).sum(2), self.moves.cumsum(2)
        self.logging = 0.8 * tables["expert_policy"] + 0.2 / ACTIONS
        values = np.zeros(LIVING)
        for _ in range(10):  # policy iteration
            self.best = (self.rewards + self.moves[:, :, :LIVING] @ values).argmax(1)
            values = self._values(np.eye(ACTIONS)[self.best])

    def _values(self, odds):
        moves = np.einsum("sa,sat->st", odds, self.moves)[:LIVING, :LIVING]
        return np.linalg.solve(np.eye(LIVING) - moves, (odds * self.rewards).sum(1)[:LIVING])

    def policy(self, share, seed):
        """A function that is optimal in a `share` of the states and else random, and its value."""
        knows = np.random.default_rng(seed).random(STATES) < share
        odds = np.where(knows[:, None], np.eye(ACTIONS)[self.best], 1 / ACTIONS)
        best = np.where(knows, self.best, -1).tolist()

        def act(agent, obs, rng):
            return best[obs] if best[obs] >= 0 else int(ACTIONS * rng.random())

        return act, float(self.first[:LIVING] @ self._values(odds))

    def record(self, folder, seed, episodes=20_000):
        def draw(below):
            return (below < rng.random((len(below), 1)) * below[:, -1:]).sum(1)

        rng, ids, steps = np.random.default_rng(seed), np.arange(episodes), []
        states = rng.choice(STATES, episodes, p=self.first)
        while len(ids):
            actions = draw(self.logging[states].cumsum(1))
            later = draw(self.below[states, actions])
            columns = {"id": ids, "t": len(steps), "state": states, "action": actions}
            columns["p"] = self.logging[states, actions] / self.logging[states].sum(1)
            steps.append(pandas.DataFrame(columns | {"r": self.paid[states, actions, later]}))
            ids, states = ids[later < LIVING], later[later < LIVING]
        names = {"episode": "id", "obs": "state", "action": "action", "reward": "r"}
        kinds = {"observation_space": spaces.Discrete(STATES), "ends": "terminated"}
        kinds |= {"action_space": spaces.Discrete(ACTIONS), "probability": "p"}
        table = pandas.concat(steps).sort_values(["id", "t"])
        with contextlib.redirect_stdout(io.StringIO()):
            return et.import_table(table, folder, **names, **kinds)


def regulator(agent, obs, rng, strength, noise=0.0):
    """The suite's regulator, which makes a `strength` of each change. `noise` is in kW."""
    change = strength * thermal.gains() @ (obs[:6] - thermal.STEADY) + noise * rng.standard_normal()
    return np.float32([min(max(obs[5] + change, 0), thermal.MOST)])


def record_thermal(folder, seed):
    logger = functools.partial(regulator, strength=0.5, noise=3.0)
    return et.record(thermal.Thermal, folder, 100, policy=logger, seed=seed)


def estimates(players, record, seed):
    with tempfile.TemporaryDirectory() as folder:
        found = et.estimate(players, record(Path(folder, "logs"), seed), seed=seed)
    return list(found["candidates"].values())


def rank_correlation(first, second):
    return float(np.corrcoef([np.argsort(np.argsort(x)) for x in (first, second)])[0, 1])


def ranks(seeds):
    sepsis = Sepsis()
    players, truths = zip(*(sepsis.policy(k / 19, k) for k in range(20)), strict=True)
    for seed in seeds:
        values = [each["value"] for each in estimates(players, sepsis.record, seed)]
        pairs = [(x, y) for x, y in zip(values, truths, strict=True) if x is not None]
        errors = np.subtract(*np.transpose(pairs))
        print(
            f"dataset {seed}: rank correlation {rank_correlation(*np.transpose(pairs)):.3f} over "
            f"{len(pairs)} figures, errors {errors.min():+.3f} to {errors.max():+.3f}",
            flush=True,
        )


def coverage(players, record, seeds):
    """`players` has each one's function and true value, by name."""
    functions, truths = zip(*players.values(), strict=True)
    found = [estimates(functions, record, seed) for seed in seeds]
    for name, truth, own in zip(players, truths, zip(*found, strict=True), strict=True):
        given = [(x["value"], *x["value_interval"]) for x in own if x["value"] is not None]
        values, low, high = np.reshape(given, (-1, 3)).T
        width, spread = np.mean(high - low), values.std(ddof=1)
        print(
            f"{name}: true {truth:.4g}, mean estimate {values.mean():.4g}; {len(given)} figures "
            f"for {len(own)} datasets, {np.sum((low <= truth) & (truth <= high))} cover; "
            f"width {width:.3g}, which is {width / spread:.1f} standard deviations"
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["ranks", "sepsis", "thermal"])
    parser.add_argument("--datasets", type=int, help="by default 1 for ranks, and else 30")
    given = parser.parse_args(arguments)
    seeds = range(given.datasets or (1 if given.what == "ranks" else 30))
    if given.what == "ranks":
        ranks(seeds)
    elif given.what == "sepsis":
        sepsis = Sepsis()
        players = {"half optimal": sepsis.policy(0.5, 0), "optimal": sepsis.policy(1, 0)}
        coverage(players, sepsis.record, seeds)
    else:
        rules = {f"strength {x}": functools.partial(regulator, strength=x) for x in (0.5, 1.0)}
        table = et.compare(thermal.Thermal, rules, 2000, seed=1000)
        coverage({x: (rules[x], table[x]["return"]) for x in rules}, record_thermal, seeds)


if __name__ == "__main__":
    main()
