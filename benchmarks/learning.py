"""Learning scores over three seeds: python -m benchmarks.learning [TASK...]

Each run is one `everyturn train` command. Its score is that of the final policy, in new episodes,
which are the same for every seed.
Runs stay under --out, in a folder named after the code that made them, so a finished one is
repeated only when that code has changed. The exit status is 1 if a median misses its goal.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, util
from pathlib import Path
from statistics import median
from typing import NamedTuple

from everyturn.core.training.metrics import scalars

SOURCES = [Path(util.find_spec("everyturn").origin).parent, Path(__file__).parent]
SOURCES.append(Path(__file__).parents[1] / "examples")
EPISODES_SEED = 100
BLIND = "benchmarks.environments:blind_cartpole"
VERSUS = "--episodes 1000 --opponent random"
FOUR = (
    "everyturn:connect_four --config connect_four --set eval_every=None "
    "--set num_envs=128 --set rollout_steps=16"
)
TD3, BONUS = "examples.td3:TD3", "examples.novelty_bonus:CuriousPPO"
SEA = "examples.novelty_bonus:DeepSea"
TWO_STEP = "benchmarks.environments:TwoStep"
EXPLORING = f"{TWO_STEP} --steps 10000 --set epsilon=1"
ONCE = f"--episodes 1 --env {TWO_STEP}"
SETS = "benchmarks.space_tasks"
FETCH = "MiniGrid-Fetch-5x5-N2-v0 --env-arg agent_view_size=3 --steps 250000"
FEWER = "--episodes 30"
MORE = "--episodes 1000"  # where the start of an episode decides much of its return
MANY = "--set num_envs=256 --set rollout_steps=16"


class Task(NamedTuple):
    train: str
    goals: dict  # a key of the report: the least value, or with a "-" before the key the most
    evaluate: str = "--episodes 100"


TASKS = {
    "ppo-cartpole": Task("CartPole-v1 --steps 100000", {"return": 475}),
    "appo-cartpole": Task("CartPole-v1 --algo appo --steps 100000", {"return": 475}),
    "appo-acrobot": Task("Acrobot-v1 --algo appo --steps 100000", {"return": -100}),
    "ppo-pendulum": Task("Pendulum-v1 --steps 300000", {"return": -170}, MORE),
    "connect-four": Task("--config connect_four", {"win_rate": 0.9}, VERSUS),
    "lstm-cartpole": Task(
        f"{BLIND} --steps 200000 --config lstm", {"return": 450}, f"--env {BLIND}"
    ),
    "stack-cartpole": Task(
        f"{BLIND} --steps 200000 --config frame_stack --set gae_lambda=0.98",
        {"return": 450},
        f"--env {BLIND}",
    ),
    "repeat-previous": Task("--config repeat_previous", {"return": 0.9}),
    "door-key": Task(
        "MiniGrid-DoorKey-5x5-v0 --steps 100000 --set drop_obs=mission", {"return": 0.9}
    ),
    "dqn-cartpole": Task("CartPole-v1 --config dqn_control", {"return": 475}),
    "dqn-acrobot": Task("Acrobot-v1 --config dqn_control", {"return": -100}),
    "sac-pendulum": Task("Pendulum-v1 --algo sac --steps 20000", {"return": -180}, MORE),
    "tic-tac-toe": Task("--config tic_tac_toe", {"win_rate": 0.9, "-loss_rate": 0.01}, VERSUS),
    "spread": Task("--config simple_spread", {"return": -20}, MORE),
    "bc-cartpole": Task(
        "CartPole-v1 --algo bc --set dataset={data} --steps 100000", {"return": 450}
    ),
    "iql-cartpole": Task(
        "CartPole-v1 --algo iql --set dataset={data} --steps 200000", {"return": 300}
    ),
    "envpool-cartpole": Task(
        "envpool:CartPole-v1 --steps 100000 --set num_envs=16", {"return": 475}
    ),
    "pgx-tic-tac-toe": Task(
        f"pgx:tic_tac_toe --steps 300000 {MANY}", {"win_rate": 0.8, "loss_rate": None}, VERSUS
    ),
    "vmas-navigation": Task(f"vmas:navigation --steps 200000 {MANY}", {"return": 2}),
    "td3-pendulum": Task(
        f"Pendulum-v1 --algo {TD3} --steps 20000", {"return": -180}, f"{MORE} --set algorithm={TD3}"
    ),
    "bonus-deep-sea": Task(
        f"{SEA} --algo {BONUS} --steps 50000 --set entropy=0.01",
        {"return": 0.9},
        f"--env {SEA} --set algorithm={BONUS}",
    ),
    "dqn-lstm-cartpole": Task(f"{BLIND} --config dqn_lstm", {"return": 400}, f"--env {BLIND}"),
    "dqn-blind-cartpole": Task(
        f"{BLIND} --config dqn_lstm --set lstm=0", {"-return": 100}, f"--env {BLIND}"
    ),
    # A return is the mean of two agents, so it is half of the team's.
    "qmix-two-step": Task(f"{EXPLORING} --algo qmix", {"return": 4}, ONCE),
    "vdn-two-step": Task(
        f"{EXPLORING} --algo qmix --set mixer=vdn", {"return": 3.5, "-return": 3.5}, ONCE
    ),
    "dqn-two-step": Task(
        f"{EXPLORING} --algo dqn --set n_step=1", {"return": 3.5, "-return": 3.5}, ONCE
    ),
    "qmix-foraging": Task("--config foraging_qmix", {"return": 0.45}, "--episodes 500"),
    "mappo-speaker": Task("--config speaker_listener", {"return": -9}, MORE),
    "qmix-speaker": Task("--config speaker_listener_qmix", {"return": -9}, MORE),
    "set-any-passes": Task(
        f"{SETS}:AnyPasses --steps 40000",
        {"return": 0.95},
        f"--episodes 1000 --env {SETS}:AnyPasses",
    ),
    "set-largest": Task(
        f"{SETS}:Largest --steps 20000 --set pointer=true",
        {"return": 0.9},
        f"--episodes 1000 --env {SETS}:Largest --env-arg least=30 --env-arg most=30",
    ),
    "graph-two-hops": Task(
        f"{SETS}:TwoHops --steps 20000", {"return": 0.9}, f"--episodes 1000 --env {SETS}:TwoHops"
    ),
    "graph-no-edges": Task(
        f"{SETS}:TwoHops --steps 20000 --env-arg edges=false",
        {"-return": 0.55},
        f"--episodes 1000 --env {SETS}:TwoHops --env-arg edges=false",
    ),
    "minatar-breakout": Task("MinAtar/Breakout-v1 --config minatar", {"return": 15}),
    "lunar-lander": Task("LunarLander-v3 --config box2d", {"return": 240}),
    "half-cheetah": Task("HalfCheetah-v5 --config mujoco", {"return": 5000}, FEWER),
    "hopper": Task("Hopper-v5 --config mujoco", {"return": 2500}, FEWER),
    "walker": Task("Walker2d-v5 --config mujoco", {"return": 3400}, FEWER),
    "sac-half-cheetah": Task("HalfCheetah-v5 --config mujoco_sac", {"return": 5500}, FEWER),
    # XQC's published scores at 100,000 steps are for version 4. Together the goals are 70% of them:
    # half on HalfCheetah, and 80% on the others.
    "sac-half-cheetah-v4": Task("HalfCheetah-v4 --algo sac", {"return": 4299}, FEWER),
    "sac-hopper-v4": Task("Hopper-v4 --algo sac", {"return": 2262}, FEWER),
    "sac-walker-v4": Task("Walker2d-v4 --algo sac", {"return": 2890}, FEWER),
    "fetch-reach": Task("FetchReach-v4 --config hindsight", {"info/is_success": 0.95}),
    # Comparisons, with no goal.
    "fetch-mission": Task(FETCH, {"return": None}, "--episodes 500"),
    "fetch-no-mission": Task(f"{FETCH} --set drop_obs=mission", {"return": None}, "--episodes 500"),
    "ppo-deep-sea": Task(
        f"{SEA} --steps 50000 --set entropy=0.01", {"return": None}, f"--env {SEA}"
    ),
    "ppo-acrobot": Task("Acrobot-v1 --steps 100000", {"return": None}),
    "dqn-tic-tac-toe": Task(
        "openspiel:tic_tac_toe --config dqn_control --set epsilon=0.3 --set n_step=1",
        {"win_rate": None, "loss_rate": None},
        VERSUS,
    ),
    "spread-central": Task(
        "--config simple_spread --set central_critic=true", {"return": None}, MORE
    ),
    "four-self-play": Task(FOUR, {"win_rate": None}, "--episodes 200 --opponent mcts:25"),
    "four-league": Task(
        f"{FOUR} --set league=true", {"win_rate": None}, "--episodes 200 --opponent mcts:25"
    ),
    "league-against-self-play": Task(
        "", {"win_rate": None, "loss_rate": None}, "--episodes 1000 --explore"
    ),
}


def fingerprint():
    """A digest of what decides a score: everyturn, its configs, the tasks and the packages."""
    packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    digest = hashlib.sha256(repr([sys.version, packages]).encode())
    for folder in SOURCES:
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.toml")]):
            digest.update(bytes(path.relative_to(folder)) + path.read_bytes())
    return digest.hexdigest()[:12]


def everyturn(line):
    """What the command printed, and the CPU-minutes that it and its compiler took."""
    command = [sys.executable, "-m", "everyturn", *shlex.split(line)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, stdout=out, stderr=errors, env=one_thread) as process:
            _, status, used = os.wait4(process.pid, 0)
        out.seek(0), errors.seek(0)
        if status:
            raise RuntimeError(f"everyturn {line}\n{errors.read()}")
        return out.read(), (used.ru_utime + used.ru_stime) / 60


def report_of(out, name, seed):
    def folder(stem):
        return shlex.quote(str(out / f"{stem}-{seed}"))

    task, run, result = TASKS[name], folder(name), out / f"{name}-{seed}.json"
    if not result.exists():
        evaluate, minutes = task.evaluate, 0
        if name == "bc-cartpole":
            report_of(out, "ppo-cartpole", seed)
            shutil.rmtree(out / f"expert-{seed}", ignore_errors=True)  # it may be half written
            everyturn(f"record {folder('ppo-cartpole')} --episodes 50 --out {folder('expert')}")
        data = folder("random" if name == "iql-cartpole" else "expert")
        if name == "iql-cartpole":
            shutil.rmtree(out / f"random-{seed}", ignore_errors=True)
            everyturn(f"record CartPole-v1 --episodes 500 --out {data}")
        if task.train:
            train = task.train.format(data=data)
            _, minutes = everyturn(f"train {train} --seed {seed} --out {run} --overwrite")
        else:
            for side in ("four-league", "four-self-play"):
                report_of(out, side, seed)
            run = folder("four-league")
            evaluate = f"{evaluate} --opponent {folder('four-self-play')}"
        table, _ = everyturn(f"compare run={run} {evaluate} --seed {EPISODES_SEED} --json")
        (report,) = json.loads(table)["players"]["run"]["reports"]
        result.write_text(json.dumps(report | {"cpu_minutes": minutes}))
    return json.loads(result.read_text())


def judge(out, name):
    """A task's line of scores, and whether it met all its goals."""
    reports, parts, all_met = [report_of(out, name, seed) for seed in range(3)], [], True
    for key, goal in TASKS[name].goals.items():
        scores, most = [scalars(report)[key.lstrip("-")] for report in reports], key.startswith("-")
        parts.append(
            f"{key.lstrip('-')} {median(scores):.4g} "
            f"({', '.join(f'{each:.4g}' for each in scores)})"
        )
        if goal is not None:
            met = median(scores) <= goal if most else median(scores) >= goal
            parts[-1] += f", goal {goal} {'met' if met else 'MISSED'}"
            all_met &= met
    parts.append(f"{median(each['cpu_minutes'] for each in reports):.1f} CPU-minutes")
    return f"{name:26}{'; '.join(parts)}", all_met


def parse(parser, doc, tasks, arguments):
    """The options of a command that takes the names of tasks, and by default runs them all."""
    parser.description = doc.splitlines()[0]
    parser.add_argument("tasks", nargs="*", metavar="TASK", default=[*tasks], help=", ".join(tasks))
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.tasks if name not in tasks]:
        parser.error(f"there is no task {unknown[0]!r}; choose from {', '.join(tasks)}")
    return options


def folder_in(out):
    """Makes the folder for the runs of the present code."""
    (folder := out / fingerprint()).mkdir(parents=True, exist_ok=True)
    print(f"The runs are in {folder}.", flush=True)
    return folder


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2, help="tasks at once")
    options = parse(parser, __doc__, TASKS, arguments)
    names, out, missed = options.tasks, folder_in(options.out), []
    dependent = [name for name in names if name in ("bc-cartpole", "league-against-self-play")]
    with ThreadPoolExecutor(options.jobs) as pool:
        for group in ([name for name in names if name not in dependent], dependent):
            verdicts = pool.map(lambda name: judge(out, name), group)
            for name, (line, met) in zip(group, verdicts, strict=True):
                print(line, flush=True)
                if not met:
                    missed.append(name)
    if missed:
        sys.exit(f"These tasks missed a goal: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
