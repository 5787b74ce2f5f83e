"""The bitrate of a video stream. The reference is the long-run optimum on a grid."""

import math
from functools import cache

import numpy as np
from gymnasium import spaces

import everyturn as et
from benchmarks.problems.unseen.grids import interpolated

BITRATES = np.array([400e3, 800e3, 1400e3, 2400e3, 4000e3, 6500e3])
BLURS = np.array([52.0, 34.0, 21.0, 11.0, 4.0, 0.0])  # points of quality below the best bitrate's
SCENES, CUT = np.array([0.6, 1.0, 1.5]), 0.3  # a factor on the size, and the chance of a new scene
CHUNK, FULL, STALL, SWITCH = 4.0, 24.0, 25.0, 0.7
MEDIAN, MEMORY, NOISE = 3.2e6, 0.85, 0.32
OUTAGE, OUTAGE_CHANCE = 5.0, 0.02

# The logarithm of the throughput over its median, and seconds of video.
SIGNALS, BUFFERS = np.linspace(-2.4, 2.4, 33), np.linspace(CHUNK, FULL, 41)


def downloaded(rung, scene, signal, delay, buffer):
    """A chunk's cost without that of a switch, and the buffer after it."""
    seconds = delay + CHUNK * BITRATES[rung] * SCENES[scene] / (MEDIAN * np.exp(signal))
    cost = BLURS[rung] + STALL * np.maximum(seconds - buffer, 0.0)
    return cost, np.minimum(np.maximum(buffer - seconds, 0.0) + CHUNK, FULL)


@et.compiled
class Stream:
    """A player on a mobile network fetches each four seconds of a video at one of six bitrates.

    A chunk costs the points of quality that it lacks, 0.7 for each point of change from the last
    chunk, and 25 for each second of a stall. The throughput wanders around 3.2 Mbit/s, and 2% of
    the requests hang for five seconds. The buffer holds up to 24 seconds, and busy scenes are
    larger. The player sees its buffer, the last throughput and bitrate in bits a second, and the
    bytes of the next chunk at the best bitrate.
    """

    buffer: float
    signal: float
    rung: int
    scene: int

    max_episode_steps = 150
    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Discrete(len(BITRATES))

    def reset(self, rng):
        self.buffer, self.rung, self.scene = 2 * CHUNK, 2, rng.integers(len(SCENES))
        self.signal = rng.normal(0, NOISE / math.sqrt(1 - MEMORY**2))

    def step(self, action, rng):
        self.signal = MEMORY * self.signal + rng.normal(0, NOISE)
        delay = OUTAGE * (rng.random() < OUTAGE_CHANCE)
        cost, self.buffer = downloaded(action, self.scene, self.signal, delay, self.buffer)
        cost += SWITCH * abs(BLURS[action] - BLURS[self.rung])
        self.rung = action
        if rng.random() < CUT:
            self.scene = rng.integers(len(SCENES))
        return -cost, False

    def observation(self):
        size = CHUNK * BITRATES[-1] * SCENES[self.scene] / 8
        return self.buffer, MEDIAN * math.exp(self.signal), BITRATES[self.rung], size


@cache
def plan():
    """Each choice's worth without its switch, [rung, scene, signal, buffer], and a step's mean.

    This is relative value iteration, until the mean reward is within 0.001 of the grid's optimum.
    """
    rung, scene, signal, delayed, buffer = np.ix_(
        *map(range, (len(BITRATES), len(SCENES), len(SIGNALS), 2, len(BUFFERS)))
    )
    cost, after = downloaded(rung, scene, SIGNALS[signal], OUTAGE * delayed, BUFFERS[buffer])
    moves = np.exp(-0.5 * ((SIGNALS - MEMORY * SIGNALS[:, None]) / NOISE) ** 2)
    moves /= moves.sum(1, keepdims=True)
    switches = SWITCH * abs(BLURS - BLURS[:, None])[..., None, None, None]
    values = np.zeros((rung.size, scene.size, signal.size, buffer.size))
    while True:
        later = (1 - CUT) * values + CUT * values.mean(1, keepdims=True)
        outcomes = interpolated(later, rung, scene, signal, (BUFFERS, after)) - cost
        worths = moves @ np.average(outcomes, 3, (1 - OUTAGE_CHANCE, OUTAGE_CHANCE))
        change = (worths - switches).max(1) - values
        if np.ptp(change) < 1e-3:
            return worths, change.mean()
        values += change - change.mean()


def rule(agent, obs):
    buffer, throughput, bitrate, size = obs
    scene = abs(SCENES - 8 * size / (CHUNK * BITRATES[-1])).argmin()
    places = (SIGNALS, math.log(throughput / MEDIAN)), (BUFFERS, buffer)
    worths = interpolated(plan()[0], np.arange(len(BITRATES)), scene, *places)
    return int((worths - SWITCH * abs(BLURS - BLURS[BITRATES.searchsorted(bitrate)])).argmax())
