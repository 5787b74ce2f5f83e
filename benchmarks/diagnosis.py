"""The false alarms of the diagnosis: python -m benchmarks.diagnosis [TASK...] [--seeds 0,1,2]

A run is sound if it has come at least nine tenths of the way from random play to the task's good
score, and, where that is a cost, to within a tenth of it. Every finding on a sound run counts as a
false alarm. Runs that are in --out already are not trained again.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import everyturn as et
from benchmarks.problems import PROBLEMS, gap
from benchmarks.suite import baselines
from everyturn.parts.diagnosis.diagnosing import diagnose
from everyturn.parts.evaluation.arena import Arena


class Task(NamedTuple):
    """A problem of the suite has its own scores. A game's are against random play."""

    env: str
    algo: str
    steps: int
    good: float | None = None
    random: float = 0
    opponent: Any = None


TASKS = {
    "cartpole": Task("everyturn:cartpole", "ppo", 100_000, 500, 21),
    "dqn-cartpole": Task("everyturn:cartpole", "dqn", 60_000, 500, 21),
    "pendulum": Task("everyturn:pendulum", "ppo", 400_000, -150, -1228),
    "sac-pendulum": Task("everyturn:pendulum", "sac", 15_000, -150, -1228),
    "connect-four": Task("everyturn:connect_four", "ppo", 400_000, 0.95, 0, "random"),
    **{
        name: Task(name, "ppo", 500_000)
        for name in ("inventory", "battery", "thermal", "pricing", "sourcing", "machines")
    },
}


def diagnosed(task, seed, run):
    """The run's gap to a good score, and its diagnosis."""
    problem = PROBLEMS.get(task.env)
    env = problem.env if problem else task.env
    if not run.exists():
        partial = run.with_suffix(".partial")  # so that an interrupted run is never counted
        settings = {"seed": seed, "budget": task.steps, "out": partial, "overwrite": True}
        with et.Trainer(env, task.algo, **settings) as trainer:
            trainer.train(task.steps)
        partial.rename(run)
    ends = task.good, task.random
    if problem:
        ends = [each["return"] for each in baselines(problem, run.parent).values()]
    score = et.evaluate(env, run, 50, task.opponent, seed=1)["return"]
    entries = {"run": [run]}
    return gap(problem, score, *ends), diagnose(entries, Arena(env, entries, {}), 60)["run"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=lambda x: [*map(int, x.split(","))], default="0,1,2")
    parser.add_argument("--out", type=Path, default=Path("runs/diagnosis"))
    given, counts = parser.parse_args(arguments), Counter()
    for name in given.tasks or TASKS:
        for seed in given.seeds:
            began = time.process_time()
            short, found = diagnosed(TASKS[name], seed, given.out / f"{name}-{seed}")
            counts[short <= 0.1, bool(found.findings)] += 1
            seconds = time.process_time() - began
            print(f"{name}, seed {seed}: a gap of {short:.1%}, in {seconds:.0f} s", flush=True)
            for each in found.findings:
                print(f"  {each.title}. {each.evidence}")
    for sound, kind in ((True, "sound runs"), (False, "other runs")):
        total = counts[sound, True] + counts[sound, False]
        print(f"{counts[sound, True]} of {total} {kind} have a finding.")


if __name__ == "__main__":
    main()
