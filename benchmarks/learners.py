"""Overlap and learners, by the wall clock: python -m benchmarks.learners [PART...]

The parts are overlap, learners, costs and rllib. The last needs the peers' environment.
"""

import itertools
import os
import pickle
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import everyturn as et
from benchmarks import workloads
from benchmarks.ray_guard import guard_ray
from benchmarks.scaling import wall_rates
from benchmarks.timing import ROUNDS

ENV, ENVS = "CartPole-v1", 16
PLAIN = {"num_envs": ENVS, "compile": False, "threads": 1}


def steps_of(trainer, steps):
    while trainer.train(steps):
        yield steps


def side_by_side(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        while True:
            yield sum(pool.map(next, works))


def alternating_rates(works, turns=3):
    """The systems take `turns` in each round, because a machine's speed drifts within seconds."""
    for work in works.values():
        next(work)
    rounds = []
    for _ in range(ROUNDS):
        steps, seconds = Counter(), Counter()
        for name, work in turns * list(works.items()):
            began = time.perf_counter()
            steps[name] += next(work)
            seconds[name] += time.perf_counter() - began
        rounds.append({name: steps[name] / seconds[name] for name in works})
    return {name: median(each[name] for each in rounds) for name in works}


def seconds_of_a_round(algorithm, rounds=5, **settings):
    """The median times of sampling and of learning, when one follows the other."""
    sampling, learning = [], []

    def timed(method, times):
        def call(*arguments):
            began, result = time.perf_counter(), method(*arguments)
            times.append(time.perf_counter() - began)
            return result

        return call

    with et.Trainer(ENV, algorithm, overlap=False, **PLAIN | settings) as trainer:
        trainer._rounds.sample = timed(trainer._rounds.sample, sampling)
        trainer._learners.learn = timed(trainer._learners.learn, learning)
        trainer.train((rounds + 1) * ENVS * algorithm.rollout_steps)
    return median(sampling[1:]), median(learning[1:])


def overlap():
    """The number of epochs is the one at which learning costs as much as sampling."""
    sizes = {"rollout_steps": 512, "minibatch_size": 512}
    sampling, learning = seconds_of_a_round(et.APPO(epochs=8, **sizes))
    algorithm = et.APPO(epochs=round(8 * sampling / learning), **sizes)
    sampling, learning = seconds_of_a_round(algorithm)
    print(
        f"With {algorithm.epochs} epochs, sampling takes {sampling:.3f} s, learning {learning:.3f}"
    )
    systems = {
        "in order, in one process": {},
        "in order, with a worker": {"workers": 1, "overlap": False},
        "overlapped": {"workers": 1},
    }
    with ExitStack() as stack:
        works = {
            name: steps_of(
                stack.enter_context(et.Trainer(ENV, algorithm, **PLAIN | each)), 30 * 512 * ENVS
            )
            for name, each in systems.items()
        }
        rates = alternating_rates(works)
    for name, each in rates.items():
        print(f"{name}: {each:,.0f}/s; overlap gives {rates['overlapped'] / each:.2f} x")


def learners():
    """Two runs that share nothing show the most that the machine's two cores give."""
    algorithm = et.PPO(hidden=(512, 512), rollout_steps=512, epochs=8, minibatch_size=4096)
    with ExitStack() as stack:
        one, another, two = (
            steps_of(
                stack.enter_context(et.Trainer(ENV, algorithm, learners=count, **PLAIN)), 512 * ENVS
            )
            for count in (1, 1, 2)
        )
        works = {"one learner": one, "two learners": two, "two runs": side_by_side(one, another)}
        rates = alternating_rates(works)
    for name, each in rates.items():
        print(f"{name}: {each:,.0f}/s, {each / rates['one learner']:.2f} x one learner")


def costs():
    """The terms of the manual's model, each from runs in which the others are small."""
    rollout = et.Runner(ENV, num_envs=ENVS).sample(512)
    print(
        f"A step of CartPole in a rollout: {len(pickle.dumps(rollout)) / rollout.env_steps:.0f} B"
    )
    wide = et.PPO(hidden=(), rollout_steps=2048, epochs=1, minibatch_size=2048 * ENVS)
    each = seconds_of_a_round(wide)[1] / (2048 * ENVS)
    print(f"Reading and preparing one step: {each * 1e6:.2f} microseconds")
    for width in (64, 512):
        weights, extra = 2 * width * width, {}
        for epochs in (1, 41):
            tiny = et.PPO(hidden=(width, width), rollout_steps=1, epochs=epochs)
            alone, shared = (seconds_of_a_round(tiny, 15, learners=x)[1] for x in (0, 2))
            extra[epochs] = shared - alone
        update = (extra[41] - extra[1]) / 40
        print(
            f"Two learners of about {weights:,} weights add {update * 1e3:.1f} ms to an update, "
            f"and {(extra[1] - update) * 1e3:.0f} ms to a round"
        )


def rllib():
    """One worker and one learning process. Each batch of 2,048 steps makes two updates."""
    from ray.rllib.algorithms.appo import APPOConfig

    rows = ENVS * workloads.ROLLOUT
    ours = et.APPO(rollout_steps=workloads.ROLLOUT, epochs=2, minibatch_size=rows)
    with et.Trainer(ENV, ours, workers=1, **PLAIN) as trainer:
        (mine,) = wall_rates({"": steps_of(trainer, 50 * rows)}).values()
    config = APPOConfig().environment(ENV, disable_env_checking=True)
    config.env_runners(num_env_runners=1, num_envs_per_env_runner=ENVS)
    config.env_runners(rollout_fragment_length=workloads.ROLLOUT)
    config.training(train_batch_size_per_learner=rows, circular_buffer_iterations_per_batch=2)
    config.rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    config.reporting(min_time_s_per_iteration=2)
    work = workloads.rllib_steps(config)
    list(itertools.islice(filter(None, work), 3))  # its first iterations are slow
    (theirs,) = wall_rates({"": work}, 8).values()
    print(f"APPO: {mine:,.0f}/s, RLlib's {theirs:,.0f}/s ({mine / theirs:.1f} x)")


if __name__ == "__main__":
    guard_ray()
    workloads.start_ray(cpus=4)
    print(f"{os.cpu_count()} cores; medians of {ROUNDS} rounds")
    parts = {each.__name__: each for each in (overlap, learners, costs, rllib)}
    for name in sys.argv[1:] or parts:
        parts[name]()
