"""The replay buffer's speed beside cpprb's and RLlib's, its memory, and its cost as it grows.

    .venv-peers/bin/python -m benchmarks.replay

Peers that are not installed are left out. Each function in `SYSTEMS` fills a buffer, and returns a
function for each workload, which does some of it and says how many rows that were.
"""

import argparse
import gc
import itertools
import os
import statistics
import time
import tracemalloc
from importlib import metadata

os.environ["OMP_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np

import everyturn as et
from benchmarks.ray_guard import guard_ray
from benchmarks.timing import ROUNDS, rate

CAPACITY, EPISODE, BATCH = 100_000, 200, 256
N_STEP, GAMMA, ALPHA, BETA = 3, 0.99, 0.6, 0.4
_rng = np.random.default_rng(0)
OBS = _rng.random((EPISODE + 1, 17), np.float32)
ACTIONS, REWARDS = _rng.random((EPISODE, 6), np.float32), _rng.random(EPISODE, np.float32)
ERRORS = _rng.random(BATCH) + 0.01


def episodes(kind, capacity=CAPACITY):
    """An endless supply, built beforehand. One comes again only after it has left the buffer."""

    def episode():
        data = {"observations": list(OBS), "actions": list(ACTIONS), "rewards": list(REWARDS)}
        return kind(**data, terminated=True, len_lookback_buffer=0).to_numpy()

    return itertools.cycle([episode() for _ in range(capacity // EPISODE + 10)])


def filled(add, sample, capacity=CAPACITY):
    """The two workloads, on a full buffer. Each new episode replaces old steps."""
    for _ in range(capacity // EPISODE):
        add()
    return {"replay": lambda: sample() or BATCH, "replay-add": lambda: add() or EPISODE}


def with_everyturn(capacity=CAPACITY):
    buffer = et.ReplayBuffer(capacity, alpha=ALPHA)
    supply = episodes(et.SingleAgentEpisode, capacity)

    def add():
        buffer.add(next(supply))

    def sample():
        batch = buffer.sample(BATCH, n_step=N_STEP, gamma=GAMMA, beta=BETA)
        buffer.update_priorities(batch["indexes"], ERRORS)

    return filled(add, sample, capacity)


def with_cpprb():
    import cpprb

    shapes = {"obs": 17, "next_obs": 17, "act": 6, "rew": 1, "done": 1}
    buffer = cpprb.PrioritizedReplayBuffer(
        CAPACITY,
        {name: {"shape": shape} for name, shape in shapes.items()},
        alpha=ALPHA,
        Nstep={"size": N_STEP, "gamma": GAMMA, "rew": "rew", "next": "next_obs"},
    )
    done = np.append(np.zeros(EPISODE - 1), 1)

    def add():
        rewards, ends = REWARDS.copy(), done.copy()  # cpprb adds its n steps up in place
        buffer.add(obs=OBS[:-1], next_obs=OBS[1:], act=ACTIONS, rew=rewards, done=ends)
        buffer.on_episode_end()

    def sample():
        batch = buffer.sample(BATCH, beta=BETA)
        buffer.update_priorities(batch["indexes"], ERRORS)

    return filled(add, sample)


def with_rllib():
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

    buffer = PrioritizedEpisodeReplayBuffer(capacity=CAPACITY, alpha=ALPHA)
    supply = episodes(SingleAgentEpisode)

    def add():
        buffer.add(next(supply))

    def sample():
        buffer.sample(num_items=BATCH, n_step=N_STEP, gamma=GAMMA, beta=BETA)
        buffer.update_priorities(ERRORS)

    return filled(add, sample)


SYSTEMS = {"everyturn": with_everyturn, "cpprb": with_cpprb, "rllib": with_rllib}
TITLES = {
    "replay": "A prioritized 3-step sample of 256, then an update of priorities",
    "replay-add": "Adding an episode of 200 steps to a full buffer",
}
PACKAGES = {"cpprb": "cpprb", "rllib": "ray"}


def warm_rate(work, seconds):
    work()
    return rate(iter(work, None), seconds)


class Screen(gym.Env):
    """Frames of 84x84 bytes, in episodes of 100 steps."""

    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((84, 84), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((84, 84), self.t, np.uint8), 1.0, self.t == 100, False, {}


def frame_memory(capacity=10_000):
    """The bytes of the raw frames, and those held and at the peak while the ring wraps twice."""
    views = {"frames": et.View("obs", shift=[-3, -2, -1, 0])}
    runner = et.Runner(Screen, views=views)
    tracemalloc.start()
    buffer = et.ReplayBuffer(capacity, alpha=ALPHA, views=views)
    for _ in range(3 * capacity // 50):
        buffer.add(runner.sample(50))
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return len(buffer) * 84 * 84, held, peak


def small_calls(count=20_000):
    """Microseconds for the calls of a DQN loop: add 4 CartPole steps, sample 64 uniformly."""
    runner, buffer = et.Runner("CartPole-v1"), et.ReplayBuffer(50_000)
    adding = sampling = 0.0
    for _ in range(count // 100):
        rollouts = [runner.sample(4) for _ in range(100)]
        start = time.process_time()
        for rollout in rollouts:
            buffer.add(rollout)
        middle = time.process_time()
        for _ in rollouts:
            buffer.sample(64)
        adding, sampling = adding + middle - start, sampling + time.process_time() - middle
    return 1e6 * adding / count, 1e6 * sampling / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=2, help="CPU time per system and round")
    seconds = parser.parse_args().seconds
    guard_ray()

    systems = {}
    for name, fill in reversed(SYSTEMS.items()):
        try:
            systems[name] = fill()
        except ImportError as error:
            print(f"{name} is left out: {error}")
    systems["everyturn, 10x the capacity"] = with_everyturn(10 * CAPACITY)
    for workload, title in TITLES.items():
        rounds = [
            {name: warm_rate(works[workload], seconds) for name, works in systems.items()}
            for _ in range(ROUNDS)
        ]
        print(f"{title}. Median of {ROUNDS} interleaved rounds.")
        print(f"{'system':30}{'rows per CPU-second':>22}{'everyturn / this':>20}")
        for name in systems:
            label = name if "everyturn" in name else f"{name} {metadata.version(PACKAGES[name])}"
            speed = statistics.median(each[name] for each in rounds)
            ratio = statistics.median(each["everyturn"] / each[name] for each in rounds)
            print(f"{label:30}{speed:22,.0f}{ratio:20.3f}")
        print()

    raw, held, peak = frame_memory()
    print(
        f"10,000 frames of 84x84, stacked four deep: {raw / 1e6:.1f} MB raw, "
        f"{held / 1e6:.1f} MB held ({held / raw:.2f}x), {peak / raw:.2f}x at the peak"
    )
    adding, sampling = small_calls()
    print(f"Add 4 CartPole steps: {adding:.0f} us. Uniform sample of 64: {sampling:.0f} us.")


if __name__ == "__main__":
    main()
