"""Seeds that depend on a purpose, and not on the order in which they are asked for."""

import zlib

import numpy as np


def seed_for(seed: int, purpose: str) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), 0))
