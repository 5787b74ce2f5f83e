"""Seeded environments of each protocol, and what a runner gathers in them."""

from functools import partial

import gymnasium
import numpy as np
import optree
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import everyturn as et
from tests.release.golden import columns_of, contents_of
from tests.schedules import Schedule, Schedules, view_arguments


class OwnVector(SyncVectorEnv):
    """A runner steps the parts of a plain `SyncVectorEnv` itself, but this one as a vector."""


def vector(kind, mode):
    limits = (4, 6, 30)  # the first two are truncated, and the pole of the last one falls
    parts = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=each) for each in limits]
    return kind(parts, autoreset_mode=mode)


def native_vector():
    return gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point", max_episode_steps=12)


def choose(agent, obs):
    """A legal action that follows from the observation."""
    mask = obs.get("action_mask") if isinstance(obs, dict) else None
    legal = [0, 1] if mask is None else np.flatnonzero(mask)
    positives = sum(int((np.asarray(leaf) > 0).sum()) for leaf in optree.tree_leaves(obs))
    return int(legal[positives % len(legal)])


def swing(agent, obs):
    return np.float32([-obs[1]])


def views(**options):
    return {name: et.View(**each) for name, each in view_arguments(**options).items()}


def cases():
    """By name: the environment, a function policy if one can play it, and the runner's options."""
    short, nested = {"max_episode_steps": 7}, {"nested": True, "masks": "obs"}
    return {
        "gymnasium": ("CartPole-v1", choose, {}),
        "gymnasium-several": ("CartPole-v1", choose, {"num_envs": 3, "env_args": short}),
        "gymnasium-views": ("CartPole-v1", choose, {"num_envs": 2, "views": views()}),
        "gymnasium-processes": ("CartPole-v1", None, {"num_envs": 3, "processes": 2}),
        "gymnasium-box-actions": ("Pendulum-v1", swing, {"num_envs": 2, "env_args": short}),
        "gymnasium-tuples": ("Blackjack-v1", choose, {"num_envs": 2}),
        **{
            f"vector-{mode.name.lower()}": (partial(vector, OwnVector, mode), choose, {})
            for mode in AutoresetMode
        },
        "vector-sync": (partial(vector, SyncVectorEnv, AutoresetMode.NEXT_STEP), choose, {}),
        "vector-native": (native_vector, choose, {}),
        "pettingzoo-aec": ("pettingzoo:classic/tictactoe-v3", choose, {"num_envs": 2}),
        "pettingzoo-parallel": (
            "pettingzoo:mpe/simple_spread-v4",
            choose,
            {"env_args": {"N": 2, "max_cycles": 7}},
        ),
        "openspiel-chance": ("openspiel:leduc_poker", choose, {"num_envs": 2}),
        "openspiel-simultaneous": ("openspiel:goofspiel(num_cards=4)", choose, {"num_envs": 2}),
        "dicts": (Schedules(1), choose, {"num_envs": 2}),
        "dicts-masks-in-infos": (Schedules(2, masks="info"), None, {"num_envs": 2}),
        "dicts-views": (Schedules(3, **nested), choose, {"num_envs": 2, "views": views(**nested)}),
        "dicts-late-rewards": (Schedules(4), choose, {"num_envs": 2, "late_rewards": True}),
        "dicts-processes": (Schedule, None, {"num_envs": 2, "processes": 2}),
    }


NAMES = [
    f"{name}/{policy}"
    for name, (_, function, _) in cases().items()
    for policy in ("random", "function")
    if function or policy == "random"
]


def gathered(name):
    """Three rollouts in a row, so that episodes and steps run across cuts."""
    case, _, policy = name.partition("/")
    env, function, options = cases()[case]
    numbers, options = {}, {"late_rewards": False} | options  # the release's default
    with et.Runner(env, function if policy == "function" else None, seed=5, **options) as runner:
        rollouts = [runner.sample(steps) for steps in (9, 1, 14)]
    return [
        {
            "steps": [each.env_steps, each.agent_steps],
            "batch": columns_of(each.batch(), numbers),
            "chunks": [contents_of(chunk, numbers) for chunk in each.episodes()],
        }
        for each in rollouts
    ]
