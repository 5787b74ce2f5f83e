"""Learning scores over three seeds: python -m benchmarks.learning [TASK...]

Each run is one `everyturn train` command. Its score is that of the final policy, in new episodes.
Runs stay in --out, and a finished one is not repeated.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

BLIND = "benchmarks.environments:blind_cartpole"
VERSUS, POKER = "--episodes 1000 --opponent random", "--episodes 1 --exploitability"
FOUR = "openspiel:connect_four --config connect_four --set eval_every=None"


class Task(NamedTuple):
    train: str
    goals: dict  # a key of the report: the least value, or with a "-" before the key the most
    evaluate: str = "--episodes 100"


TASKS = {
    "ppo-cartpole": Task("CartPole-v1 --steps 100000", {"return": 475}),
    "ppo-pendulum": Task("Pendulum-v1 --steps 300000", {"return": -250}),
    "connect-four": Task("--config connect_four", {"win_rate": 0.9}, VERSUS),
    "lstm-cartpole": Task(
        f"{BLIND} --steps 200000 --config lstm", {"return": 450}, f"--env {BLIND}"
    ),
    "stack-cartpole": Task(
        f"{BLIND} --steps 200000 --config frame_stack", {"return": 450}, f"--env {BLIND}"
    ),
    "repeat-previous": Task("--config repeat_previous", {"return": 0.9}),
    "door-key": Task(
        "MiniGrid-DoorKey-5x5-v0 --steps 100000 --set drop_obs=mission", {"return": 0.9}
    ),
    "dqn-cartpole": Task("CartPole-v1 --config dqn_control", {"return": 475}),
    "dqn-acrobot": Task("Acrobot-v1 --config dqn_control", {"return": -100}),
    "sac-pendulum": Task("Pendulum-v1 --algo sac --steps 20000", {"return": -180}),
    "tic-tac-toe": Task("--config tic_tac_toe", {"win_rate": 0.9, "-loss_rate": 0.01}, VERSUS),
    "kuhn-poker": Task("--config kuhn_poker", {"-exploitability": 0.06}, POKER),
    "leduc-poker": Task("--config leduc_poker", {"-exploitability": 0.5}, POKER),
    "spread": Task("--config simple_spread", {"return": -20}),
    "bc-cartpole": Task("--algo bc --set dataset={data} --steps 100000", {"return": 450}),
    # Comparisons, with no goal.
    "ppo-acrobot": Task("Acrobot-v1 --steps 100000", {"return": None}),
    "dqn-tic-tac-toe": Task(
        "openspiel:tic_tac_toe --config dqn_control --set epsilon=0.3 --set n_step=1 --set "
        "normalize_obs=false",
        {"win_rate": None, "loss_rate": None},
        VERSUS,
    ),
    "spread-central": Task("--config simple_spread --set central_critic=true", {"return": None}),
    "four-self-play": Task(FOUR, {"win_rate": None}, "--episodes 200 --opponent mcts:25"),
    "four-league": Task(
        f"{FOUR} --set league=true", {"win_rate": None}, "--episodes 200 --opponent mcts:25"
    ),
    "league-against-self-play": Task("", {"win_rate": None, "loss_rate": None}, "--episodes 1000"),
}


def everyturn(line):
    command = [sys.executable, "-m", "everyturn", *shlex.split(line)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    if done.returncode:
        raise RuntimeError(f"everyturn {line}\n{done.stderr}")
    return done.stdout


def report_of(out, name, seed):
    task, folder, result = TASKS[name], out / f"{name}-{seed}", out / f"{name}-{seed}.json"
    if not result.exists():
        evaluate, data = task.evaluate, out / f"expert-{seed}"
        if name == "bc-cartpole" and not data.exists():
            report_of(out, "ppo-cartpole", seed)
            everyturn(f"record {out}/ppo-cartpole-{seed} --episodes 50 --out {data}")
        if task.train:
            everyturn(
                f"train {task.train.format(data=data)} --seed {seed} --out {folder} --overwrite"
            )
        else:
            for side in ("four-league", "four-self-play"):
                report_of(out, side, seed)
            folder = out / f"four-league-{seed}"
            evaluate = f"{evaluate} --opponent {out}/four-self-play-{seed}"
        result.write_text(everyturn(f"eval {folder} {evaluate} --seed {100 + seed} --json"))
    return json.loads(result.read_text())


def line_of(out, name):
    reports, parts = [report_of(out, name, seed) for seed in range(3)], []
    for key, goal in TASKS[name].goals.items():
        scores, most = [report[key.lstrip("-")] for report in reports], key.startswith("-")
        parts.append(
            f"{key.lstrip('-')} {median(scores):.4g} "
            f"({', '.join(f'{each:.4g}' for each in scores)})"
        )
        if goal is not None:
            met = median(scores) <= goal if most else median(scores) >= goal
            parts[-1] += f", goal {goal} {'met' if met else 'MISSED'}"
    return f"{name:26}{'; '.join(parts)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2, help="tasks at once")
    options = parser.parse_args()
    names = options.tasks or list(TASKS)
    dependent = [name for name in names if name in ("bc-cartpole", "league-against-self-play")]
    with ThreadPoolExecutor(options.jobs) as pool:
        for group in ([name for name in names if name not in dependent], dependent):
            for line in pool.map(lambda name: line_of(options.out, name), group):
                print(line, flush=True)


if __name__ == "__main__":
    main()
