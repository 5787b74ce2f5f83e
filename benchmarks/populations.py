"""Populations on games with cycles, over three seeds: python -m benchmarks.populations [TASK...]

The exit status is 1 if PSRO misses its goal on Kuhn poker.
"""

import argparse
import sys
import tempfile
import time
from statistics import median

import everyturn as et
from benchmarks.learning import parse

KUHN, GOAL = "openspiel:kuhn_poker", 0.02


def exploitability(player):
    return et.evaluate(KUHN, player, 1, exploitability=True)["exploitability"]


def grown(seed):
    found = et.psro(KUHN, 20, 30_000, exact=True, seed=seed)
    return {"exploitability": found["exploitability"], "replies": len(found["history"]) - 1}


def in_a_league(league, seed):
    """The rate does not fall, so the policies never stop chasing each other."""
    ppo = et.PPO(epochs=4, entropy=0.05, gamma=1, lr=3e-3, rollout_steps=8, hidden=(32, 32))
    with tempfile.TemporaryDirectory() as run:
        with et.Trainer(KUHN, ppo, num_envs=128, seed=seed, league=league, out=run) as trainer:
            kept = trainer.train(120_000)["league"]["snapshots"]
        snapshots = [f"{run}#{each['step']}" for each in kept if each["step"]]
        return {
            "a snapshot": median(map(exploitability, snapshots)),
            "their mixture": exploitability(et.Mixture(dict.fromkeys(snapshots, 1))),
        }


TASKS = {
    "psro-kuhn": grown,
    "kuhn-self-play": lambda seed: in_a_league(et.League(self_play=1), seed),
    "kuhn-league": lambda seed: in_a_league(et.League(), seed),
}


def main(arguments=None):
    missed = False
    for name in parse(argparse.ArgumentParser(), __doc__, TASKS, arguments).tasks:
        rows = []
        for seed in range(3):
            began = time.process_time()
            rows.append(TASKS[name](seed) | {"CPU-seconds": time.process_time() - began})
        for key in rows[0]:
            found = [row[key] for row in rows]
            by_seed = ", ".join(f"{each:.3g}" for each in found)
            print(f"{name:16}{key:16}{median(found):.3g} ({by_seed})", flush=True)
        missed |= name == "psro-kuhn" and median(x["exploitability"] for x in rows) >= GOAL
    if missed:
        sys.exit(f"PSRO did not bring Kuhn poker under {GOAL}.")


if __name__ == "__main__":
    main()
