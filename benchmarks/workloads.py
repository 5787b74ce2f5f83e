"""Each workload for each system, with equal arithmetic. `start` gives an endless iterator of the
environment steps that each stretch of work took."""

import contextlib
import functools
import importlib
import io
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.environments import Crowd, array_crowd

ENVS, ROLLOUT, EPOCHS, MINIBATCH = 16, 128, 4, 512
TARGET_EVERY = 400  # environment steps between two copies of DQN's target network
ZOO = {
    "ppo-connect-four": ("aec", "classic/connect_four-v3"),
    "ppo-spread": ("parallel", "mpe/simple_spread-v4"),
}
# The environment and its copies, and the workload that plays the same through dicts.
ARRAYS = {
    "ppo-connect-four-array": ("everyturn:connect_four", 1024, "ppo-connect-four"),
    "ppo-crowd-array": (array_crowd, 32, "ppo-crowd"),
}
ARRAY_ROLLOUT, ARRAY_MINIBATCH = 32, 2048
# Of ppo-pendulum-compiled: the copies, the steps of each, the epochs and the minibatch.
PENDULUMS, PENDULUM_ROLLOUT, PENDULUM_EPOCHS, PENDULUM_MINIBATCH = 64, 64, 2, 256
PLAIN_SAC = {"recency": 0, "actor_every": 1, "weight_decay": 0, "critic_width": 0, "tau": 0.005}
PLAIN_SAC |= {"layer_norm": False, "weigh_errors": False, "gamma": 0.99}
# The learner's arithmetic for one environment step, in millions of floating-point operations.
MFLOP = {"ppo-cartpole": 0.23, "dqn-cartpole": 0.58, "sac-pendulum": 37}
MFLOP["ppo-connect-four-array"] = 0.51
# The peers of each workload. Ratios are to the first.
WORKLOADS = {
    "ppo-cartpole": ["bare", "limit", "sb3", "sbx", "rllib"],
    "dqn-cartpole": ["bare", "limit", "sb3", "sbx", "rllib"],
    "sac-pendulum": ["rltools", "bare", "limit", "sb3", "sbx", "rllib"],
    "ppo-pendulum-compiled": ["rltools"],
    "dqn-cartpole-compiled": ["bare"],
    "ppo-cartpole-wide": [],
    "sac-pendulum-wide": [],
    "td3-pendulum": ["sb3"],
    "ppo-connect-four": ["env", "rllib"],
    "ppo-spread": ["env", "rllib"],
    "ppo-crowd": ["rllib"],
    "ppo-crowd-turns": ["rllib"],
    "ppo-connect-four-array": ["dicts", "limit"],
    "ppo-crowd-array": ["dicts"],
    "replay": ["cpprb", "rllib"],
    "replay-add": ["cpprb", "rllib"],
}
# No peer standardises its inputs, so only the last of these does, as everyturn does by default.
OURS = ("eager", "compiled", "standardized")
# RLtools takes an environment as a header. This one names its own Pendulum.
RLTOOLS_PENDULUM = """
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
namespace tasks = rl_tools::rl::environments;
template <typename Real, typename Index>
using ENVIRONMENT_FACTORY = tasks::Pendulum<tasks::pendulum::Specification<Real, Index>>;
"""


def start(workload, system):
    if workload.startswith("replay"):
        from benchmarks import replay

        return iter(replay.SYSTEMS["everyturn" if system == "eager" else system]()[workload], None)
    if system == "bare":
        from benchmarks import bare_loops

        return getattr(bare_loops, workload[:3])()
    if system == "dicts":
        return everyturn(ARRAYS[workload][2], False)
    if system in OURS:
        return everyturn(workload, system != "eager", standardized=system == "standardized")
    if system in ("sb3", "sbx"):
        return baselines(workload, system)
    others = {"rllib": rllib, "rltools": rl_tools, "env": environment_alone, "limit": limit}
    return others[system](workload)


def gym_id(workload):
    return "Pendulum-v1" if "pendulum" in workload else "CartPole-v1"


def everyturn_ppo(rollout=ROLLOUT, minibatch=MINIBATCH, **settings):
    import everyturn as et

    settings = {"lr": 3e-4, "epochs": EPOCHS, "gae_lambda": 0.95, "normalize_obs": False} | settings
    return et.PPO(rollout_steps=rollout, minibatch_size=minibatch, **settings)


def everyturn(workload, compiled, env=None, num_envs=ENVS, standardized=False):
    import everyturn as et

    inputs = {"normalize_obs": None if standardized else False}
    if workload.startswith("td3"):
        from examples.td3 import TD3

        trainer = et.Trainer(gym_id(workload), TD3(learning_starts=100, **inputs), compile=compiled)
        while trainer.train(200):
            yield 200
    hidden, rounds = (256, 256) if workload.endswith("wide") else (64, 64), 1
    ppo = everyturn_ppo(hidden=hidden, **inputs)
    if workload.endswith("compiled"):
        env, rounds = f"everyturn:{workload.split('-')[1]}", 8
    if workload == "ppo-pendulum-compiled":
        settings = {"epochs": PENDULUM_EPOCHS, "activation": "relu", "log_std": -0.5, **inputs}
        ppo, num_envs = everyturn_ppo(PENDULUM_ROLLOUT, PENDULUM_MINIBATCH, **settings), PENDULUMS
    elif workload in ARRAYS:
        env, num_envs, _ = ARRAYS[workload]
        ppo = everyturn_ppo(ARRAY_ROLLOUT, ARRAY_MINIBATCH, **inputs)
    elif workload in ZOO:
        env = f"pettingzoo:{ZOO[workload][1]}"
    elif "crowd" in workload:
        env = env or functools.partial(Crowd, turns="turns" in workload)
    replay = {"learning_starts": 100, "hidden": hidden, **inputs}
    plain_dqn = {"double": False, "dueling": False, "n_step": 1, "epsilon": 0.05}
    plain_dqn["target_every"] = TARGET_EVERY // 4
    # Only one is built, since `--against` may time a revision that lacks the settings of another.
    if workload.startswith("ppo"):
        algorithm, steps = ppo, rounds * num_envs * ppo.rollout_steps
    elif workload.startswith("dqn"):
        algorithm = et.DQN(batch_size=64, train_every=4, **replay, **plain_dqn)
        num_envs, steps = 1, 1000
    else:
        algorithm = et.SAC(batch_size=256, **replay, **PLAIN_SAC)
        num_envs, steps = 1, 200 * 64 // hidden[0]
    trainer = et.Trainer(env or gym_id(workload), algorithm, num_envs=num_envs, compile=compiled)
    while trainer.train(steps):
        yield steps


def rl_tools(workload):
    """It builds a C++ program for each workload. Its MKL cannot share a process with torch's."""
    import gymnasium
    import rltools

    options = {"enable_evaluation": False, "interface_name": workload[:3]}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if workload == "sac-pendulum":
            options |= dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), 256)
            rescaled = gymnasium.wrappers.RescaleAction
            make = lambda: rescaled(gymnasium.make(gym_id(workload)), -1, 1)  # noqa: E731
            steps, loop = 1, rltools.SAC(make, STEP_LIMIT=100_000, **options)
        else:
            Path(folder, "environment.h").write_text(RLTOOLS_PENDULUM)
            options |= {"N_ENVIRONMENTS": PENDULUMS, "N_EPOCHS": PENDULUM_EPOCHS}
            options |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": PENDULUM_ROLLOUT}
            options |= {"BATCH_SIZE": PENDULUM_MINIBATCH, "EPISODE_STEP_LIMIT": 200}
            env = {"path": folder, "observation_dim": 3, "action_dim": 1}
            steps = PENDULUMS * PENDULUM_ROLLOUT
            loop = rltools.PPO(env, TOTAL_STEP_LIMIT=10**9, **options)
    state = loop.State(0)
    while True:
        state.step()
        yield steps


def baselines(workload, system):
    """Stable-Baselines3, or SBX, which is its version in JAX."""
    from stable_baselines3.common.env_util import make_vec_env

    if system == "sbx":  # JAX starts a thread for each core that it may use
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    library = importlib.import_module("sbx" if system == "sbx" else "stable_baselines3")
    kind, env = getattr(library, workload[:3].upper()), gym_id(workload)
    if workload.startswith("ppo"):
        model = kind(
            "MlpPolicy",
            make_vec_env(env, ENVS),
            n_steps=ROLLOUT,
            n_epochs=EPOCHS,
            batch_size=MINIBATCH,
        )
    else:
        size, every = (64, 4) if workload.startswith("dqn") else (256, 1)
        options = {
            "learning_starts": 100,
            "policy_kwargs": {"net_arch": [64, 64]},
            "buffer_size": 100_000,
        }
        if workload.startswith("dqn"):
            options |= {"exploration_initial_eps": 0.05, "target_update_interval": TARGET_EVERY}
        model = kind("MlpPolicy", env, batch_size=size, train_freq=every, **options)
    steps = {"ppo": ENVS * ROLLOUT, "dqn": 1000, "sac": 200, "td3": 200}[workload[:3]]
    while model.learn(steps, reset_num_timesteps=False):
        yield steps


def start_ray(cpus=1):
    """A Ray of its own. The benchmark has called `guard_ray`."""
    import ray

    ray.init(address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)


def rllib_ppo(env, workers=0, envs=ENVS):
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment(env, disable_env_checking=True)
    config.env_runners(num_env_runners=workers, num_envs_per_env_runner=envs)
    rows = max(workers, 1) * envs * ROLLOUT
    size = min(rows, MINIBATCH)
    config.training(train_batch_size_per_learner=rows, minibatch_size=size, num_epochs=EPOCHS)
    config.training(lr=3e-4, lambda_=0.95, clip_param=0.2, grad_clip=0.5, use_kl_loss=False)
    return config.rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})


def rllib(workload):
    from ray.rllib.algorithms import dqn, sac
    from ray.rllib.connectors.env_to_module import FlattenObservations
    from ray.rllib.core.rl_module import RLModuleSpec
    from ray.rllib.env import MultiAgentEnv, ParallelPettingZooEnv, PettingZooEnv
    from ray.tune import register_env

    from benchmarks.rllib_critic import PlainCriticCatalog

    start_ray()
    if workload == "ppo-cartpole":
        config = rllib_ppo("CartPole-v1")
    elif workload.startswith("ppo"):

        def make(_):
            if workload not in ZOO:
                return type("Crowd", (Crowd, MultiAgentEnv), {})(turns="turns" in workload)
            return (PettingZooEnv if ZOO[workload][0] == "aec" else ParallelPettingZooEnv)(
                zoo(workload)
            )

        register_env(workload, make)
        config = rllib_ppo(workload).multi_agent(
            policies={"all"}, policy_mapping_fn=lambda *_, **__: "all"
        )
        if workload == "ppo-connect-four":
            config.env_runners(
                env_to_module_connector=lambda *_, **__: FlattenObservations(multi_agent=True)
            )
    else:
        is_dqn = workload.startswith("dqn")
        config = (dqn.DQNConfig() if is_dqn else sac.SACConfig()).environment(gym_id(workload))
        config.env_runners(num_env_runners=0, rollout_fragment_length=4 if is_dqn else 1)
        config.training(
            train_batch_size_per_learner=64 if is_dqn else 256,
            num_steps_sampled_before_learning_starts=100,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 100_000},  # uniform
        )
        if is_dqn:
            config.training(double_q=False, dueling=False, epsilon=0.05)
            config.training(target_network_update_freq=TARGET_EVERY)
        else:
            config.rl_module(rl_module_spec=RLModuleSpec(catalog_class=PlainCriticCatalog))
        config.rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
        config.reporting(
            min_sample_timesteps_per_iteration=200 if is_dqn else 110, min_time_s_per_iteration=0
        )
    return rllib_steps(config)


def rllib_steps(config):
    algorithm = config.build_algo()
    reported = (  # an asynchronous algorithm reports nothing until its first rollout arrives
        algorithm.train().get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0)
        for _ in itertools.count()
    )
    totals = itertools.accumulate(reported, max)
    return (after - before for before, after in itertools.pairwise(itertools.chain([0], totals)))


def zoo(workload):
    import mpe2  # noqa: F401 (it registers its environments)
    import pettingzoo

    return pettingzoo.make(*ZOO[workload])


def environment_alone(workload):
    """Random legal moves, with no learner."""
    env, rng = zoo(workload), np.random.default_rng(0)
    while True:
        env.reset()
        if ZOO[workload][0] == "parallel":
            while env.agents:
                env.step(dict(zip(env.agents, rng.integers(5, size=3).tolist(), strict=True)))
                yield 1
            continue
        for _ in env.agent_iter():
            obs, _, *ends, _ = env.last()
            legal = obs["action_mask"].nonzero()[0]
            env.step(None if any(ends) else int(legal[rng.integers(len(legal))]))
            yield int(not any(ends))


def limit(workload):
    """The environment's own steps, and the learner's arithmetic done as large matrix products."""
    import torch

    rows, weights, out = torch.randn(2048, 64), torch.randn(64, 64), torch.empty(2048, 64)
    products, owed = MFLOP[workload] * 1e6 / (2 * rows.numel() * 64), 0.0
    for steps in random_games() if workload in ARRAYS else random_steps(workload):
        whole, owed = divmod(owed + steps * products, 1)
        for _ in range(int(whole)):
            torch.mm(rows, weights, out=out)
        yield steps


def random_games():
    """The compiled game replays moves that were drawn beforehand, so that little else is timed."""
    from everyturn.parts.games.connect_four import ConnectFour
    from everyturn.parts.simulators.envs import CompiledEnvs

    count = ARRAYS["ppo-connect-four-array"][1]
    envs, everyone = CompiledEnvs(ConnectFour(), count, False), np.arange(count)
    records, rng, moves = envs.records, np.random.default_rng(0), []
    while True:
        envs._run("reset", everyone)
        for step in range(64):
            if step == len(moves):
                moves.append(((1 + rng.random(records["mask"].shape)) * records["mask"]).argmax(2))
            records["action0"] = moves[step]
            envs._run("step", everyone)
            over = records["all_terminated"] | records["terminated"].any(axis=1)
            envs._run("reset", over.nonzero()[0])
            yield count


def random_steps(workload, stretch=256):
    import gymnasium

    env = gymnasium.make(gym_id(workload))
    actions = [env.action_space.sample() for _ in range(stretch)]
    env.reset()
    while True:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        yield stretch
