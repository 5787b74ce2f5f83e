"""Learning from logs: python -m benchmarks.offline learn|live|clone [LOGS...] [--d3rlpy PYTHON]

`learn` trains IQL, and d3rlpy too if it is given the Python of an environment that has it. Both
make the same `--updates` on batches of one size. `live` goes on from IQL with each live algorithm.
`clone` copies the suite's rules for inventory. All players are scored on the same episodes.
"""

import argparse
import functools
import subprocess
import time
from pathlib import Path

import numpy as np
import torch

import everyturn as et
from benchmarks.learning import EPISODES_SEED
from benchmarks.problems import PROBLEMS, Problem, inventory
from benchmarks.suite import played

HOPPER = Problem("Hopper-v5", {}, None, 20)
EPISODES = 200


def clerk(agent, obs, rng, level, spread):
    """A base-stock rule whose orders are off by about `spread` cases."""
    cases = inventory.pieces(obs, (level, 60.0)) / inventory.CASE + spread * rng.standard_normal()
    return min(max(round(cases), 0), inventory.MOST // inventory.CASE)


def hopper(steps, folder):
    """A policy that samples, from a run of PPO."""
    if not (folder / "logger").exists():
        with et.Trainer(HOPPER.env, budget=steps) as trainer:
            trainer.train(steps)
            trainer.save(folder / "logger")
    return et.load_policy(folder / "logger", stochastic=True)


SHOP = PROBLEMS["inventory-discrete"]
# The problem, and what makes the logging policy from the folder of the results.
LOGS = {
    "inventory-poor": (SHOP, lambda _: functools.partial(clerk, level=250.0, spread=3.0)),
    "inventory-good": (SHOP, lambda _: functools.partial(clerk, level=300.0, spread=1.5)),
    "hopper-poor": (HOPPER, functools.partial(hopper, 100_000)),
    "hopper-good": (HOPPER, functools.partial(hopper, 500_000)),
}


def recorded(problem, player, folder, episodes=EPISODES):
    if not folder.exists():
        et.record(problem.env, folder, episodes, policy=player, env_args=problem.env_args)
    return folder


def trained(algorithm, dataset, steps, seed):
    """The trainer, and its CPU time."""
    began = time.process_time()
    with et.Trainer(None, algorithm, dataset=dataset, budget=steps, seed=seed) as trainer:
        trainer.train(steps)
    return trainer, time.process_time() - began


def with_iql(dataset, updates, batch, seed):
    algorithm = et.IQL(batch_size=batch)
    return trained(algorithm, dataset, updates * batch // algorithm.epochs, seed)


def with_d3rlpy(python, dataset, updates, batch, seed):
    """Its greedy policy as a function, and its CPU time."""
    steps, arrays = et.to_batch(list(et.read_dataset(dataset))), dataset.parent / "steps.npz"
    names = "obs", "actions", "rewards", "terminateds", "truncateds"
    np.savez(arrays, **{name: steps[name] for name in names})
    script, file = Path(__file__).with_name("d3rlpy_fit.py"), dataset.parent / "d3rlpy.pt"
    command = [python, script, arrays, file, *map(str, (updates, batch, seed))]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    network = torch.jit.load(file)

    @torch.no_grad()
    def act(agent, obs):
        return network(torch.tensor(obs[None], dtype=torch.float32))[0].numpy()

    return act, float(said.split()[-1])


def score(problem, player):
    return played(problem, {"player": player})["player"]["return"]


def learn(problem, logger, dataset, given):
    ways = {"IQL": with_iql}
    ways |= {"d3rlpy": functools.partial(with_d3rlpy, given.d3rlpy)} if given.d3rlpy else {}
    for name, train in ways.items():
        for seed in given.seeds:
            player, seconds = train(dataset, given.updates, given.batch, seed)
            settings = {"seed": EPISODES_SEED, "env_args": problem.env_args}
            players = {"logs": logger, name: player}
            row = et.compare(problem.env, players, problem.episodes, **settings)[name]
            gain = "{:,.0f} to {:,.0f}".format(*row["difference_interval"])
            line = f"{row['return']:,.0f}, a gain of {gain}, in {seconds:.0f} CPU-seconds"
            yield f"{name}, seed {seed}: {line}"


def live(problem, logger, dataset, given):
    """The share of IQL's gain over the logs that the served policy has after some steps."""
    start, logged = dataset.parent / "iql", score(problem, logger)
    for seed in given.seeds:
        with_iql(dataset, given.updates, given.batch, seed)[0].save(start, overwrite=True)
        gain = score(problem, start) - logged
        yield f"IQL, seed {seed}: {logged + gain:,.0f}"
        for kind in (et.PPO, et.SAC) if problem is HOPPER else (et.PPO, et.DQN, et.SAC):
            settings = {"env_args": problem.env_args, "start_from": start, "seed": seed}
            with et.Trainer(problem.env, kind(), **settings) as trainer:
                shares = []
                for before, steps in zip([0, *given.at], given.at, strict=False):
                    row = trainer.train(steps - before)
                    shares.append(f"{(score(problem, trainer) - logged) / gain:.0%} at {steps:,}")
                    if row["return"] is not None:
                        shares[-1] += f" ({(row['return'] - logged) / gain:.0%} while exploring)"
            yield f"{kind.__name__}: {', '.join(shares)}"


def clone(given):
    for name in ("inventory", "inventory-discrete"):
        problem = PROBLEMS[name]
        dataset = recorded(problem, problem.rule, given.out / f"{name}-rule", 50)
        clones = [trained(et.BC(), dataset, 100_000, seed)[0] for seed in given.seeds]
        scores = " ".join(f"{score(problem, each):,.0f}" for each in clones)
        print(f"{name}: the rule {score(problem, problem.rule):,.0f}, its clones {scores}")


def main(arguments=None):
    def numbers(text):
        return [*map(int, text.split(","))]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["learn", "live", "clone"])
    parser.add_argument("logs", nargs="*", metavar="LOGS", help=", ".join(LOGS))
    parser.add_argument("--d3rlpy", metavar="PYTHON")
    parser.add_argument("--updates", type=int, default=50_000)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--at", type=numbers, default="0,1000,2000", help="live steps to score at")
    parser.add_argument("--seeds", type=numbers, default="0,1,2")
    parser.add_argument("--out", type=Path, default=Path("runs/offline"), help="keeps the logs")
    given = parser.parse_args(arguments)
    for name in set(given.logs) - set(LOGS):
        parser.error(f"{name} is none of {', '.join(LOGS)}.")
    if given.what == "clone":
        return clone(given)
    for name in given.logs or LOGS:
        (problem, make), folder = LOGS[name], given.out / name
        dataset = recorded(problem, logger := make(folder), folder / "logs")
        print(f"{name}: the logging policy has {score(problem, logger):,.0f}", flush=True)
        for line in (learn if given.what == "learn" else live)(problem, logger, dataset, given):
            print(f"  {line}", flush=True)
    return None


if __name__ == "__main__":
    main()
