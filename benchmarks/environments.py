"""Environments that the benchmarks need and no package has."""

import gymnasium
import numpy as np
from gymnasium import spaces


def blind_cartpole():
    """CartPole that shows the position and the angle, but neither velocity."""
    env = gymnasium.make("CartPole-v1")
    space = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[::2], space)
