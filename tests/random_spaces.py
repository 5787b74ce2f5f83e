"""Random nested spaces, for property tests."""

import numpy as np
from gymnasium import spaces

SHAPES = [(), (1,), (3,), (2, 3), (2, 1, 2)]
IMAGES = [(8, 8), (9, 7, 3), (3, 8, 8)]
KEYS = ["z", "a", "Camera", "left arm", "x.y", "é", "0"]


def random_space(rng, for_actions=False, depth=2):
    """A seeded space of Dict, Tuple, Box, Discrete, MultiDiscrete and MultiBinary.

    Dict keys come unsorted. With `for_actions`, there are no images, and every Box holds floats.
    """
    space = _tree(rng, for_actions, depth)
    space.seed(int(rng.integers(2**31)))
    return space


def _tree(rng, for_actions, depth):
    if not depth or rng.random() < 0.3:
        return _leaf(rng, for_actions)
    parts = [_tree(rng, for_actions, depth - 1) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.4:
        return spaces.Tuple(parts)
    return spaces.Dict(list(zip(rng.permutation(KEYS).tolist(), parts, strict=False)))


def _leaf(rng, for_actions):
    shape = _one_of(rng, SHAPES)
    match rng.integers(5 if for_actions else 8):
        case 0:
            return spaces.Discrete(int(rng.integers(1, 6)), start=_one_of(rng, [0, 0, -2, 3]))
        case 1:
            counts = rng.integers(1, 5, shape or (2,))
            start = rng.integers(-2, 3, counts.shape) * rng.integers(2)
            return spaces.MultiDiscrete(counts, _one_of(rng, [np.int64, np.int16]), start=start)
        case 2:
            return spaces.MultiBinary(_one_of(rng, [1, 3, (2, 2)]))
        case 3 | 4:
            dtype = _one_of(rng, [np.float32, np.float32, np.float64])
            low = rng.uniform(-5, 5, shape)
            high = low + rng.uniform(0.1, 10, shape)
            share = _one_of(rng, [0, 0, 0.4, 1])  # of the sides that are open
            low = np.where(rng.random(shape) < share, -np.inf, low)
            high = np.where(rng.random(shape) < share, np.inf, high)
            return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype)
        case 5:
            return spaces.Box(0, 255, _one_of(rng, IMAGES), np.uint8)
        case 6:
            return spaces.Box(-3, 9, shape, _one_of(rng, [np.int8, np.int32, np.int64]))
    return spaces.Box(0, 1, shape, _one_of(rng, [np.bool_, np.uint8, np.float16]))


def _one_of(rng, options):
    return options[rng.integers(len(options))]
