"""Episodes beside RLlib's, and under many random schedules: python -m benchmarks.episodes

The comparison needs the peers' environment, and --schedules needs Hypothesis.
"""

import argparse
import random
import time
from collections import Counter
from importlib import metadata
from statistics import median

import numpy as np

import everyturn as et
from benchmarks.ray_guard import guard_ray

OBS = np.zeros(8, np.float32)
SCHEDULES, ROUNDS = 1000, 25
LOOKBACK = 1  # RLlib's runner cuts with `episode_lookback_horizon`, which is 1 by default


def schedule(seed):
    """Agents wait, join late, leave early and are paid out of turn. Every value is distinct.

    It avoids what the two libraries treat differently on purpose: rewards outside a step, and ends
    without an observation. Returns the first observations, and the arguments of each step.
    """
    rng, number = random.Random(seed), iter(range(1, 10**6))
    first = {agent: next(number) for agent in "ab"[: rng.randint(1, 2)]}
    to_act, waiting, absent, steps = list(first), [], ["c", "d"], []
    for left in reversed(range(rng.randint(4, 16))):
        actions = {agent: next(number) for agent in to_act}
        waiting += to_act
        rewards = {agent: float(next(number)) for agent in waiting}
        to_act = rng.sample(waiting, rng.randint(1, len(waiting)) if left else len(waiting))
        waiting = [agent for agent in waiting if agent not in to_act]
        observations = {agent: next(number) for agent in to_act}
        ends = {"__all__": not left}
        if left and len(to_act) > 1 and rng.random() < 0.2:
            ends[to_act.pop()] = True
        if left and absent and rng.random() < 0.2:
            to_act.append(absent.pop())
            observations[to_act[-1]] = next(number)
        steps.append((observations, actions, rewards, ends))
    return first, steps


def chunks_of(kind, seed, cut_share):
    (first, steps), rng, chunks = schedule(seed), random.Random(-seed), [kind()]
    chunks[0].add_env_reset(observations=first)
    for *values, ends in steps:
        chunks[-1].add_env_step(*values, terminateds=ends)
        if not ends["__all__"] and rng.random() < cut_share:
            chunks.append(chunks[-1].cut(len_lookback_buffer=LOOKBACK))
    return chunks


def steps_in(chunks):
    return Counter(
        (agent, *step)
        for chunk in chunks
        for agent, own in chunk.agent_episodes.items()
        for step in zip(
            own.observations, own.actions, own.rewards, list(own.observations)[1:], strict=False
        )
    )


def joined(chunks):
    for chunk in chunks[1:]:
        chunks[0].concat_episode(chunk)
    return chunks[:1]


def exactness(kinds):
    def read(episode):
        getters = (episode.get_observations, episode.get_actions, episode.get_rewards)
        return steps_in([episode]), episode.get_return(), [each() for each in getters]

    agree = sum(
        read(*chunks_of(kinds["everyturn"], seed, 0)) == read(*chunks_of(kinds["RLlib"], seed, 0))
        for seed in range(SCHEDULES)
    )
    print(f"Uncut, the libraries agree on {agree:,} of {SCHEDULES:,} schedules.")
    for library, kind in kinds.items():
        for operation, finish in (("cut", list), ("cut and concat", joined)):
            wrong = total = raised = 0
            for seed in range(SCHEDULES):
                uncut = steps_in(chunks_of(kind, seed, 0))
                try:
                    found = steps_in(finish(chunks_of(kind, seed, 0.25)))
                except Exception:
                    raised += 1
                else:
                    total += uncut.total()
                    wrong += max((uncut - found).total(), (found - uncut).total())
            print(
                f"{library:10}{operation:15} raised in {raised} schedules; in the others "
                f"{wrong:,} of {total:,} steps were lost or changed"
            )


def timings(kind, length):
    """CPU-seconds for one call of each operation, on one agent's or two players' episode."""
    spent = {}

    def timed(name, operation, times, calls=1):
        began = time.process_time()
        for _ in range(times):
            result = operation()
        spent[name] = (time.process_time() - began) / times / calls
        return result

    def alone():
        episode = kind()
        episode.add_env_reset(OBS)
        for _ in range(length):
            episode.add_env_step(OBS, 1, 1.0, extra_model_outputs={"v": 0.5})
        return episode

    def in_turns():
        episode = kind()
        episode.add_env_reset(observations={"a": OBS})
        for t in range(length):
            mover, other = "ab"[t % 2], "ba"[t % 2]
            episode.add_env_step(
                {other: OBS}, {mover: 1}, {mover: 1.0}, extra_model_outputs={mover: {"v": 0.5}}
            )
        return episode

    build = alone if kind.__name__ == "SingleAgentEpisode" else in_turns
    episode = timed("add_env_step", build, 4000 // length, length)
    timed("add_env_step, then get_return", lambda: build().get_return(), 4000 // length, length)
    timed("get_observations(-1)", lambda: episode.get_observations(-1), 2000)
    timed("get_rewards(-1)", lambda: episode.get_rewards(-1), 2000)
    timed("get_actions(slice(-4, None))", lambda: episode.get_actions(slice(-4, None)), 1000)
    timed("get_actions()", episode.get_actions, 40)
    timed("cut(4)", lambda: episode.cut(len_lookback_buffer=4), 200)
    return spent


def speed(ours, theirs):
    rounds = [
        (timings(ours, 200), timings(theirs, 200), timings(ours, 2000)) for _ in range(ROUNDS)
    ]
    print(f"{ours.__name__:30}speed x RLlib's   cost at 2,000 steps x that at 200")
    for name in rounds[0][0]:
        short, peer, long = np.array([[each[name] for each in one] for one in rounds]).T
        print(f"{name:30}{median(peer / short):15.1f}{median(long / short):10.2f}")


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
    guard_ray()
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    print(f"RLlib {metadata.version('ray')}")
    exactness({"everyturn": et.MultiAgentEpisode, "RLlib": MultiAgentEpisode})
    speed(et.SingleAgentEpisode, SingleAgentEpisode)
    speed(et.MultiAgentEpisode, MultiAgentEpisode)


if __name__ == "__main__":
    main()
