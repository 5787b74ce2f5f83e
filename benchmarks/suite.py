"""Default settings on users' problems: python -m benchmarks.suite [PROBLEM...] [--algo sac]

Each seed trains on one thread, and then plays the same episodes as the reference and random play.
The gap is the median seed's shortfall from the reference, with its paired 95% interval over the
episodes. With `--steps 0`, only the references are shown. The unseen problems, on which nothing is
tuned, run only when they are named, or with `--unseen`.
"""

import argparse
import hashlib
import inspect
import json
import time
from pathlib import Path
from statistics import median

import numpy as np

import everyturn as et
from benchmarks.learning import EPISODES_SEED
from benchmarks.problems import PROBLEMS, gap, planning
from benchmarks.problems.unseen import UNSEEN
from everyturn.errors import UsageError
from everyturn.parts.cli.config import trainer_arguments, with_pairs

OUT = Path("runs/suite")
STEPS = {"ppo": 3_000_000, "sac": 30_000, "dqn": 100_000}


def played(problem, players):
    """For each player by name, its mean `return`, its `episode_returns` and its mean `info`."""
    table = et.compare(
        problem.env, players, problem.episodes, seed=EPISODES_SEED, env_args=problem.env_args
    )
    keys = "return", "episode_returns", "info"
    return {name: {key: row["reports"][0][key] for key in keys} for name, row in table.items()}


def baselines(problem, out=OUT):
    """What `played` gives for "reference" and "random". It is kept until their source changes."""
    sources = [
        inspect.getsource(inspect.getmodule(x)) for x in (problem.env, problem.rule, planning)
    ]
    key = [*sources, problem.rule.__name__, problem.env_args, problem.episodes, EPISODES_SEED]
    file = Path(out, f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json")
    if not file.exists():
        found = played(problem, {"reference": problem.rule, "random": "random"})
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def scored(problem, player, out=OUT):
    """What `played` gives for a player, with its `gap` and the half-width `within` of that."""
    found, known = played(problem, {"player": player})["player"], baselines(problem, out)
    ends = known["reference"]["return"], known["random"]["return"]
    paired = np.subtract(found["episode_returns"], known["reference"]["episode_returns"])
    reach = 1.96 * paired.std(ddof=1) / len(paired) ** 0.5
    shares = {"gap": found["return"], "within": ends[0] - reach}
    return found | {key: float(gap(problem, score, *ends)) for key, score in shares.items()}


def trial(problem, algo, steps, seed=0, settings=None, out=OUT):
    """Train with flat `settings` as in a config. Returns `scored`, and the training's `seconds`."""
    config = {"algo": algo, "seed": seed, "threads": 1, "env_args": problem.env_args}
    config["budget"] = steps
    if problem.constraints:
        config["constraints"] = problem.constraints
    algorithm, chosen = trainer_arguments(config | (settings or {}))
    began = time.process_time()
    with et.Trainer(problem.env, algorithm, **chosen) as trainer:
        trainer.train(steps)
        seconds = time.process_time() - began
        return scored(problem, trainer, out) | {"seconds": seconds}


def summary(problem, trials):
    scores, middle = [x["return"] for x in trials], sorted(trials, key=lambda x: x["gap"])
    parts = [
        f"seeds {' '.join(f'{score:,.0f}' for score in scores)}",
        f"median {median(scores):,.0f}",
        f"gap {median(x['gap'] for x in trials):.1%} ± {middle[len(trials) // 2]['within']:.1%}",
        f"{median(x['seconds'] for x in trials):.0f} CPU-seconds a run",
    ]
    for key, bound in problem.constraints.items():
        rates = " ".join(f"{x['info'][key + '_rate']:.4f}" for x in trials)
        parts.append(f"{key} {rates} (at most {bound})")
    return "; ".join(parts)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    known = PROBLEMS | UNSEEN
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help=", ".join(known))
    parser.add_argument("--unseen", action="store_true", help=f"names {' and '.join(UNSEEN)}")
    parser.add_argument("--algo", choices=STEPS, default="ppo")
    parser.add_argument("--steps", type=float, help=f"by default {STEPS}")
    parser.add_argument("--seeds", type=lambda x: [*map(int, x.split(","))], default="0,1,2")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=OUT, help="where the baselines are kept")
    given = parser.parse_args(arguments)
    for name in set(given.problems) - set(known):
        parser.error(f"{name} is none of {', '.join(known)}.")
    steps = STEPS[given.algo] if given.steps is None else int(given.steps)
    settings, refused = with_pairs({}, given.set), []
    for name in dict.fromkeys([*given.problems, *(UNSEEN if given.unseen else ())]) or PROBLEMS:
        problem = known[name]
        parts = [f"{key} {x['return']:,.0f}" for key, x in baselines(problem, given.out).items()]
        try:
            if steps:
                found = [
                    trial(problem, given.algo, steps, x, settings, given.out) for x in given.seeds
                ]
                parts.append(summary(problem, found))
        except UsageError as error:
            refused.append(name)
            parts.append(f"refused: {error}")
        print(f"{name:20}{'; '.join(parts)}", flush=True)
    if refused:
        raise SystemExit(f"{given.algo} was refused on {', '.join(refused)}.")


if __name__ == "__main__":
    main()
