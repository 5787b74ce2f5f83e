"""Trains each environment class of RLlib's examples for a few steps, with default settings.

    python -m benchmarks.rllib_examples [NAME ...]

It needs `ray[rllib]`, and `chess` for one class. A class that fails is then played at random
without everyturn. If it runs that way, the fault is ours and the benchmark fails.
The class with correlated actions also trains to the end, for three seeds.
"""

import contextlib
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections import Counter
from statistics import median

import gymnasium
import numpy as np

import everyturn as et
from benchmarks.ray_guard import guard_ray

PACKAGE = "ray.rllib.examples.envs.classes"
STEPS = 256
# Only what a class cannot run without.
REQUIRED = {
    "ActionMaskEnv": {"action_space": gymnasium.spaces.Discrete(100)},  # 2 leave no legal action
    "MockEnv": {"episode_length": 10},
    "MockEnv2": {"episode_length": 10},
    "MockEnv3": {"episode_length": 10},
    "MultiAgentDebugCounterEnv": {"num_agents": 2},
    "ParametricActionsCartPole": {"max_avail_actions": 10},
    "ParametricActionsCartPoleNoEmbeddings": {"max_avail_actions": 10},
}
SKIPPED = {
    "FootsiesEnv": "it downloads a game and runs that as a server",
    "CartPoleWithRemoteParamServer": "it needs a parameter server on a Ray cluster",
    "EnvWithSubprocess": "it tests Ray's cleanup: each copy deletes the same files",
}
CORRELATED = "CorrelatedActionsEnv"
NEED_RAY = {"GPURequiringEnv"}


def classes():
    """Each Gymnasium class by its name. Wrappers are no environments by themselves."""
    found = {}
    for info in pkgutil.walk_packages(importlib.import_module(PACKAGE).__path__, PACKAGE + "."):
        try:
            module = importlib.import_module(info.name)
        except Exception as error:
            print(f"Cannot import {info.name.removeprefix(PACKAGE + '.')}: {brief(error)}")
            continue
        for name, each in vars(module).items():
            if isinstance(each, type) and issubclass(each, gymnasium.Env):
                own = each.__module__ == info.name or "make_multi_agent" in each.__qualname__
                if own and not issubclass(each, gymnasium.Wrapper):
                    found[name] = each
    return found


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def train(kind, args):
    with et.Trainer(kind, env_args=args) as trainer:
        assert trainer.train(STEPS)["env_steps"] >= STEPS


def play_alone(kind, args):
    """Random legal actions, in a class that is made as RLlib makes it."""
    from ray.rllib.env import EnvContext, MultiAgentEnv

    def draw(space, obs):
        mask = obs.get("action_mask") if isinstance(obs, dict) else None
        return space.sample() if mask is None else space.sample(mask.astype("int8"))

    by_config = any("config" in name for name in kind.__init__.__code__.co_varnames[1:2])
    env, over = kind(EnvContext(args, 0, num_workers=0)) if by_config else kind(**args), True
    for _ in range(8 * STEPS):
        if over:
            obs, done = env.reset(seed=0)[0], {}
        if isinstance(env, MultiAgentEnv):
            acting = [agent for agent in obs if not done.get(agent)]
            actions = {agent: draw(env.get_action_space(agent), obs[agent]) for agent in acting}
            obs, _, terminated, truncated, _ = env.step(actions)
            done = {key: True for key, flag in [*terminated.items(), *truncated.items()] if flag}
            over = "__all__" in done
        else:
            obs, _, terminated, truncated, _ = env.step(draw(env.action_space, obs))
            over = terminated or truncated


def failure(attempt, kind, args):
    import ray

    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as stack:
            if kind.__name__ in NEED_RAY:
                stack.enter_context(ray.init(address="local", include_dashboard=False, num_cpus=0))
            attempt(kind, args)
    except Exception as error:
        return brief(error)
    return None


def correlated_return(kind, seed):
    """The best is -0.25: the first part misses its mark by that on average, and the second by 0."""
    np.random.seed(seed)
    with et.Trainer(kind, action_order=True, seed=seed) as trainer:
        trainer.train(100_000)
        np.random.seed(100)  # every seed is scored on the same episodes
        return trainer.evaluate(5000, seed=100)["return"]


def main(names):
    guard_ray()
    os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
    warnings.simplefilter("ignore")
    found, counts = classes(), Counter()
    for name in names or sorted(found):
        kind, args = found[name], REQUIRED.get(name, {})
        if name in SKIPPED:
            outcome, cause = "skipped", SKIPPED[name]
        elif not (cause := failure(train, kind, args)):
            outcome = "trains"
        elif alone := failure(play_alone, kind, args):
            outcome, cause = "fails by itself", f"{alone} With everyturn: {cause}"
        else:
            outcome = "fails with everyturn"
        counts[outcome] += 1
        print(f"{name}: {outcome}{f' ({cause})' if cause else ''}", flush=True)
    print(f"{counts.total()} classes. " + "; ".join(f"{key}: {n}" for key, n in counts.items()))
    if not names or CORRELATED in names:
        returns = [correlated_return(found[CORRELATED], seed) for seed in range(3)]
        print(f"{CORRELATED}: median return {median(returns):.3f}, of {np.round(returns, 3)}")
        if median(returns) < 1.1 * -0.25:
            raise SystemExit("That is not within 10% of the best return, -0.25.")
    if counts["fails with everyturn"]:
        raise SystemExit("Some classes run by themselves and do not train.")


if __name__ == "__main__":
    main(sys.argv[1:])
