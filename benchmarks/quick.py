"""Checks some scores of every algorithm against the manual: python -m benchmarks.quick [TASK...]

The exit status is 1 if a median over three seeds is worse than the manual's by more than the
manual's spread, which is its best seed less its worst. Finished runs are reused as in
`benchmarks.learning`, so tasks and seeds can be run one at a time, and then judged together.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from benchmarks import games, learning, manual
from everyturn.core.training.metrics import scalars

# Tasks of `benchmarks.learning`, each with the factor from its report to the manual's figure.
LEARNING = dict.fromkeys(
    [
        *("ppo-cartpole", "ppo-pendulum", "set-largest", "mappo-speaker"),
        *("appo-acrobot", "bc-cartpole", "iql-cartpole", "sac-pendulum"),
        *("dqn-cartpole", "dqn-acrobot", "dqn-lstm-cartpole", "dqn-tic-tac-toe"),
    ],
    1,
) | {"qmix-two-step": 2}


class Game(NamedTuple):
    """A task of `benchmarks.games` that has a config, so that any CPU learns as much."""

    title: str
    rows: dict  # by the label of a score, the cells "measure" and "simulations" of its row


GAMES = {
    "connect-four-demo": Game(
        "Connect Four, config `connect_four_search`",
        {
            "wins against MCTS-1000, 200 simulations": ("wins against MCTS-1000", "200"),
            "mistakes, bare": ("mistakes", "none"),
            "mistakes, 200 simulations": ("mistakes", "200"),
        },
    ),
    "kuhn": Game(
        "Kuhn poker, config `kuhn_poker`",
        {"exploitability": ("exploitability", "none")},
    ),
}
LOWER_IS_BETTER = ("loss_rate", "mistakes", "exploitability")


def published(name):
    """By measure, the manual's score for each seed."""
    if name in LEARNING:
        measures = [each.lstrip("-") for each in learning.TASKS[name].goals]
        rows = manual.rows_of("learning.md", {"task": f"`{name}`"})
    else:
        measures, rows = list(GAMES[name].rows), []
        for measure, simulations in GAMES[name].rows.values():
            cells = {"game": GAMES[name].title, "measure": measure, "simulations": simulations}
            rows += manual.rows_of("games.md", cells)
    return {x: manual.numbers(row["by seed"]) for x, row in zip(measures, rows, strict=True)}


def game_report(out, name, seed):
    task, game, result = games.TASKS[name], GAMES[name], out / f"{name}-{seed}.json"
    if not result.exists():
        start = time.process_time()
        trainer, _ = games.trained(task.source, task.minutes, seed)
        with trainer:
            minutes = (time.process_time() - start) / 60
            report = {x: task.scores[x].measure(trainer, learning.EPISODES_SEED) for x in game.rows}
        result.write_text(json.dumps(report | {"cpu_minutes": minutes}))
    return json.loads(result.read_text())


def fell(measure, scores, before):
    gain = (median(scores) - median(before)) * (-1 if measure.startswith(LOWER_IS_BETTER) else 1)
    return round(gain + max(before) - min(before), 9) < 0


def listed(scores):
    return f"{median(scores):.4g} ({', '.join(f'{each:.4g}' for each in scores)})"


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="fewer only train")
    options = learning.parse(parser, __doc__, LEARNING | GAMES, arguments)
    out, fallen = learning.folder_in(options.out), []
    torch.set_num_threads(1)
    for name in options.tasks:
        report_of, manuals = (
            learning.report_of if name in LEARNING else game_report,
            published(name),
        )
        reports = [scalars(report_of(out, name, seed)) for seed in options.seeds]
        print(f"{name}: {sum(x['cpu_minutes'] for x in reports):.1f} CPU-minutes of training")
        for measure, before in manuals.items():
            scores = [LEARNING.get(name, 1) * each[measure] for each in reports]
            worse = len(scores) >= 3 and fell(measure, scores, before)
            verdict = ", FELL" if worse else ""
            print(
                f"  {measure} {listed(scores)}; the manual has {listed(before)}{verdict}",
                flush=True,
            )
            fallen += [f"{name}'s {measure}"] if worse else []
    if fallen:
        sys.exit(f"These fell by more than their spread: {'; '.join(fallen)}.")


if __name__ == "__main__":
    main()
