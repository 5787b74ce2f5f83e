"""Episodes beside RLlib's, and under many random schedules: python -m benchmarks.episodes

The timing needs the peers' environment, and --schedules needs Hypothesis.
"""

import argparse
import time
from importlib import metadata
from statistics import median

import numpy as np

import everyturn as et

STEPS, OBS = 200, np.zeros(8, np.float32)


def timings(kind):
    """CPU-seconds for each operation on a two-player turn-based episode."""
    spent = {}

    def timed(name, operation, times):
        began = time.process_time()
        for _ in range(times):
            result = operation()
        spent[name] = time.process_time() - began
        return result

    def build():
        episode = kind()
        episode.add_env_reset(observations={"a": OBS})
        for t in range(STEPS):
            mover, other = "ab"[t % 2], "ba"[t % 2]
            episode.add_env_step(
                {other: OBS}, {mover: 1}, {mover: 1.0}, extra_model_outputs={mover: {"v": 0.5}}
            )
        return episode

    episode = timed("add 200 steps", build, 20)
    timed("latest observations", lambda: episode.get_observations(-1), 2000)
    timed("all actions", episode.get_actions, 200)
    timed("cut", lambda: episode.cut(len_lookback_buffer=4), 200)
    timed("slice half", lambda: episode[50:150], 50)
    return spent


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--schedules", type=int, help="check this many against the naive model instead"
    )
    if count := parser.parse_args().schedules:
        from tests.episode_model import run_schedule

        for seed in range(count):
            run_schedule(seed)
        print(f"{count:,} schedules agree with the naive model.")
        return
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    rounds = [(timings(et.MultiAgentEpisode), timings(MultiAgentEpisode)) for _ in range(3)]
    print(f"Speed as a multiple of RLlib {metadata.version('ray')}'s, median of 3 rounds")
    for name in rounds[0][0]:
        print(f"{name:22}{median(theirs[name] / ours[name] for ours, theirs in rounds):6.1f}")


if __name__ == "__main__":
    main()
