"""The scores of players that learn nothing: python -m benchmarks.baselines [TASK...]

Random play, and any script for the environment, play the episodes on which `benchmarks.learning`
scores the task.
"""

import argparse
import json
import pkgutil
import shlex

import pyspiel
import torch

import everyturn as et
from benchmarks import learning, scripts
from everyturn.parts.cli.config import read_config, with_pairs

SCRIPTS = {
    "Pendulum-v1": [scripts.planned_swing],
    "pettingzoo:mpe/simple_spread-v4": [scripts.covering],
    "pettingzoo:mpe/simple_speaker_listener-v4": [scripts.deaf, scripts.talking],
}


def setting_of(task):
    """The environment, its arguments, the episodes and the opponent of a task's evaluation."""
    parser = argparse.ArgumentParser()
    for flag in ("env", "--env", "--config", "--opponent", "--algo", "--steps", "--set"):
        parser.add_argument(flag, nargs="?", default=argparse.SUPPRESS)
    parser.add_argument("--env-arg", action="append", default=[])
    parser.add_argument("--episodes", type=int, default=100)
    given = vars(parser.parse_args(shlex.split(f"{task.train} {task.evaluate}")))
    config = read_config(given["config"]) if "config" in given else {}
    config = with_pairs(config, [f"env_args.{each}" for each in given["env_arg"]])
    env = given.get("env") or config["env"]
    episodes = 1000 if given["episodes"] == 1 else given["episodes"]  # one shows only greedy play
    return env, config.get("env_args", {}), episodes, given.get("opponent")


def scores_of(task, known):
    """By player, the task's measures. `known` keeps the comparisons that other tasks share."""
    env, env_args, episodes, opponent = setting = setting_of(task)
    if (key := json.dumps(setting)) not in known:
        source = pkgutil.resolve_name(env) if env.startswith(("benchmarks.", "examples.")) else env
        players = {"random": "random"} | {each.__name__: each for each in SCRIPTS.get(env, ())}
        given = {"seed": learning.EPISODES_SEED, "env_args": env_args}
        known[key] = et.compare(source, players, episodes, opponent, **given)
    measures = dict.fromkeys(each.lstrip("-") for each in task.goals)
    return {
        name: {x: row["measures"][x]["mean"] for x in measures} for name, row in known[key].items()
    }


def main(arguments=None):
    tasks = {name: task for name, task in learning.TASKS.items() if task.train}
    names = learning.parse(argparse.ArgumentParser(), __doc__, tasks, arguments).tasks
    torch.set_num_threads(1)
    known = {}
    for name in names:
        parts = [
            f"{player} {measure} {score:.4g}"
            for player, scores in scores_of(tasks[name], known).items()
            for measure, score in scores.items()
        ]
        if "tic-tac-toe" in name:
            parts.append(f"best win_rate {scripts.most_wins(pyspiel.load_game('tic_tac_toe')):.4g}")
        print(f"{name:26}{'; '.join(parts)}", flush=True)


if __name__ == "__main__":
    main()
