"""MAPPO on VMAS, beside BenchMARL: python -m benchmarks.vmas_peer PYTHON [--task NAME]

PYTHON is that of an environment with `pip install torch==2.13.0 benchmarl vmas`. BenchMARL has its
own task settings and those that it tuned for VMAS, and trains for as many of its iterations as fit
in `--minutes`. Both final policies are greedy, and play the same episodes in the same loop. The
exit status is 1 unless our median reaches BenchMARL's, in at most a quarter of its CPU time.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from statistics import median

import torch
import vmas

EPISODES, EPISODES_SEED = 1000, 100
# Where BenchMARL's fine_tuned/vmas/conf/config.yaml differs from its defaults, but for the GPU.
TUNED = {
    "gamma": 0.9,
    "max_n_frames": 10_000_000,
    "on_policy_collected_frames_per_batch": 60_000,
    "on_policy_n_envs_per_worker": 600,
    "on_policy_minibatch_size": 4096,
}
UNWATCHED = {"evaluation": False, "render": False, "loggers": [], "create_json": False}
OURS = {"gamma": 0.9, "rollout_steps": 16, "epochs": 8, "minibatch_size": 2048, "lr": 1e-3}
OURS |= {"central_critic": True, "recompute_advantages": False}
COPIES = 2048


@torch.no_grad()
def score(task, env_args, act):
    """The mean return per agent. `act` takes observations [episodes, agents, size] to actions."""
    env = vmas.make_env(task, EPISODES, seed=EPISODES_SEED, clamp_actions=True, **env_args)
    obs, returns, running = env.reset(), torch.zeros(EPISODES), torch.ones(EPISODES, dtype=bool)
    while running.any():
        obs, rewards, over, _ = env.step(list(act(torch.stack(obs, 1)).unbind(1)))
        returns += torch.stack(rewards).mean(0) * running
        running &= ~over
    return returns.mean().item()


def theirs(task, seed, minutes):
    from benchmarl.algorithms import MappoConfig
    from benchmarl.environments import VmasTask
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import MlpConfig
    from tensordict import TensorDict
    from torchrl.envs import ExplorationType, set_exploration_type

    class Deadline(Callback):
        def on_train_end(self, *_):
            done = experiment.n_iters_performed + 1
            if (time.process_time() - began) * (done + 1) / done > 60 * minutes:
                raise TimeoutError

    def act(obs):
        inputs = TensorDict({group: TensorDict({"observation": obs}, obs.shape[:2])}, len(obs))
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return experiment.policy(inputs)[group, "action"]

    problem, config = VmasTask[task.upper()].get_from_yaml(), ExperimentConfig.get_from_yaml()
    with tempfile.TemporaryDirectory() as folder:
        vars(config).update(TUNED | UNWATCHED, save_folder=folder)
        mappo, mlp = MappoConfig.get_from_yaml(), MlpConfig.get_from_yaml()
        began = time.process_time()
        experiment = Experiment(problem, mappo, mlp, seed, config)
        experiment.callbacks.append(Deadline())  # those that it is given, it must pickle
        with contextlib.suppress(TimeoutError):
            experiment.run()
    found = {"seconds": time.process_time() - began, "steps": experiment.total_frames}
    found |= {"env_args": problem.config, "name": f"BenchMARL {metadata.version('benchmarl')}"}
    (group,) = experiment.group_map
    return found | {"return": score(task, problem.config, act)}


def ours(task, seed, steps, env_args):
    import everyturn as et

    def act(obs):
        actions = policy.act_batch(obs.flatten(0, 1).numpy(), explore=False)
        return torch.as_tensor(actions).unflatten(0, obs.shape[:2])

    settings = {"env_args": env_args, "num_envs": COPIES, "budget": steps, "threads": 1}
    began = time.process_time()
    with et.Trainer(f"vmas:{task}", et.PPO(**OURS), seed=seed, **settings) as trainer:
        found = {"steps": trainer.train(steps)["env_steps"], "name": "everyturn"}
        found["seconds"] = time.process_time() - began
        with tempfile.TemporaryDirectory() as folder:
            trainer.save(folder)
            policy = et.load_policy(folder)
    return found | {"return": score(task, env_args, act)}


def in_its_environment(python, *arguments):
    code = f"import json, benchmarks.vmas_peer as x; print(json.dumps(x.theirs{arguments!r}))"
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    return json.loads(
        subprocess.check_output([python, "-c", code], env=one_thread).splitlines()[-1]
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python")
    parser.add_argument("--task", default="navigation", choices=["navigation", "balance"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=20, help="of CPU time, for BenchMARL")
    parser.add_argument("--steps", type=int, default=1_600_000, help="for everyturn")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    task, mine, other = options.task, [], []
    for seed in options.seeds:
        other.append(in_its_environment(options.python, task, seed, options.minutes))
        mine.append(ours(task, seed, options.steps, env_args := other[-1]["env_args"]))
        for run in (other[-1], mine[-1]):
            line = "{name}, seed {seed}: {return:.3f} after {steps:,} steps and {seconds:.0f} s"
            print(line.format(seed=seed, **run), flush=True)
    chance = score(task, env_args, lambda obs: 2 * torch.rand(*obs.shape[:2], 2) - 1)
    own, goal = (median(run["return"] for run in runs) for runs in (mine, other))
    share = median(run["seconds"] for run in mine) / median(run["seconds"] for run in other)
    print(
        f"We have {own:.3f} against {goal:.3f}, in {share:.2f} of the time. Random: {chance:.3f}."
    )
    if own < goal or share > 0.25:
        sys.exit("The goal is missed.")


if __name__ == "__main__":
    main()
