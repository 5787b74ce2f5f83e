"""CPU time until a score, beside Stable-Baselines3: python -m benchmarks.time_to_score [ENV...]

Both play 10 greedy episodes after every 25,000 steps, which is not timed, and stop when the mean
reaches the score. Stable-Baselines3 has the settings of its zoo. It is given up after `--patience`
times our median, since the ratio is then known to be at least that.
"""

import argparse
import math
import os
import time
from statistics import median

import torch

import everyturn as et
from benchmarks.learning import EPISODES_SEED
from everyturn.parts.cli.config import read_config, trainer_arguments

EVERY, EPISODES, STEPS = 25_000, 10, 1_000_000
LANDER = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999}
LANDER |= {"gae_lambda": 0.98, "ent_coef": 0.01}
HOPPER = {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99}
HOPPER |= {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519}
HOPPER |= {"max_grad_norm": 0.7, "vf_coef": 0.835671}
HOPPER["policy_kwargs"] = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": {"pi": [256, 256], "vf": [256, 256]},
}
# The score, our config, and the zoo's number of environments, normalisation and settings.
TASKS = {
    "LunarLander-v3": (240, "box2d", 16, False, LANDER),
    "Hopper-v5": (2500, "mujoco", 1, True, HOPPER),
}


def cpu_seconds():
    """With those of a compiler that this process has run."""
    return time.process_time() + sum(os.times()[2:4])


class Race:
    """A stopwatch that pauses for evaluations. `seconds` is infinite until the score is reached."""

    def __init__(self, score, limit=math.inf):
        self.score, self.limit, self.began = score, limit, cpu_seconds()
        self.seconds, self.best, self.steps = math.inf, -math.inf, 0

    def over(self, steps, evaluate):
        if steps // EVERY == self.steps // EVERY:
            return False
        paused, self.steps = cpu_seconds(), steps
        spent, self.best = paused - self.began, max(self.best, evaluate())
        self.began += cpu_seconds() - paused
        if self.best >= self.score:
            self.seconds = spent
        return self.best >= self.score or spent > self.limit


def ours(env, seed, race):
    config = read_config(TASKS[env][1])
    steps = config.pop("steps")
    algorithm, settings = trainer_arguments(config)
    settings |= {"budget": steps, "seed": seed, "threads": 1}
    with et.Trainer(env, algorithm, **settings) as trainer:

        def evaluate():
            return trainer.evaluate(EPISODES, seed=EPISODES_SEED)["return"]

        trainer.train(steps, lambda _, metrics: race.over(metrics["env_steps"], evaluate))


def theirs(env, seed, race):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    _, _, copies, normalized, settings = TASKS[env]
    envs, test = make_vec_env(env, copies, seed), make_vec_env(env, 1)
    if normalized:
        envs = VecNormalize(envs, gamma=settings["gamma"])
        test = VecNormalize(test, training=False, norm_reward=False)
        test.obs_rms = envs.obs_rms
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings)

    def evaluate():
        test.seed(EPISODES_SEED)
        return evaluate_policy(model, test, EPISODES)[0]

    model.learn(STEPS, lambda *_: not race.over(model.num_timesteps, evaluate))


def median_seconds(name, system, env, limit=math.inf):
    found = []
    for seed in range(3):
        system(env, seed, race := Race(TASKS[env][0], limit))
        took = f"{race.seconds:.0f} s" if race.seconds < math.inf else "not reached"
        print(f"  {name}, seed {seed}: {took}; {race.best:.0f} by {race.steps:,} steps", flush=True)
        found.append(race.seconds)
    return median(found)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("envs", nargs="*", metavar="ENV", help=", ".join(TASKS))
    parser.add_argument("--patience", type=float, default=4)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    for env in options.envs or TASKS:
        print(f"{env}, until {TASKS[env][0]}", flush=True)
        mine = median_seconds("everyturn", ours, env)
        other = median_seconds("Stable-Baselines3", theirs, env, options.patience * mine)
        ratio = f"{other / mine:.1f}" if other < math.inf else f"over {options.patience:g}"
        print(f"  Stable-Baselines3 takes {ratio} times our {mine:.0f} s", flush=True)


if __name__ == "__main__":
    main()
