"""How fast a Simulation trains beside its step() twin: python -m benchmarks.own_loop

Default PPO routes jobs to four queues. The model costs only a few microseconds for each step, so
the adapter's share is as large as it gets. The twins run in alternating slices of one process.
"""

import argparse
import random
from statistics import fmean

import gymnasium
import numpy as np
from gymnasium import spaces

import everyturn as et
from benchmarks.speed import SLICES, ratio_of
from benchmarks.timing import rate

SPACES, JOBS = (spaces.Box(0, np.inf, (4,)), spaces.Discrete(4)), 200


class Queues:
    def __init__(self, seed):
        self.rng, self.work, self.now, self.jobs = random.Random(seed), [0.0] * 4, 0.0, 0

    def route(self, queue):
        """Returns the reward, once the next job has come."""
        self.work[queue] += self.rng.expovariate(1 / (1 + queue))
        wait, gap = self.work[queue], self.rng.expovariate(1.0)
        self.work = [max(each - gap, 0.0) for each in self.work]
        self.now, self.jobs = self.now + gap, self.jobs + 1
        return -wait

    def observe(self):
        return np.array(self.work, np.float32)


def own_loop(sim, clock):
    queues = Queues(sim.seed)
    for _ in range(JOBS):
        queue = sim.act("router", queues.observe(), time=queues.now if clock else None)
        sim.reward("router", queues.route(queue), time=queues.now if clock else None)
    sim.end("router", queues.observe(), truncated=True)


class GymTwin(gymnasium.Env):
    observation_space, action_space = SPACES

    def __init__(self, clock):
        self.clock_time = (lambda: self.queues.now) if clock else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.queues = Queues(int(self.np_random.integers(2**31)))
        return self.queues.observe(), {}

    def step(self, action):
        reward = self.queues.route(action)
        return self.queues.observe(), reward, False, self.queues.jobs == JOBS, {}


class DictTwin(GymTwin):
    """Like a Simulation, it names its agent."""

    possible_agents = ("router",)

    def reset(self, *, seed=None, options=None):
        return {"router": super().reset(seed=seed)[0]}, {}

    def step(self, actions):
        obs, reward, _, over, _ = super().step(actions["router"])
        return {"router": obs}, {"router": reward}, {}, {"__all__": over}, {}


def training(env, clock):
    algorithm = et.PPO(discount_by="time", horizon=20.0) if clock else et.PPO()
    trainer = et.Trainer(env, algorithm, env_args={"clock": clock}, threads=1)
    done = trainer.train(40_000)["env_steps"]  # until it is compiled
    while True:
        before, done = done, trainer.train(4096)["env_steps"]
        yield done - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.2, help="for each slice")
    seconds, line = (
        parser.parse_args().seconds,
        "{:16}{:10}{:8,.0f} steps/s{:6.2f} x ({:.2f} to {:.2f})",
    )
    for clock in (True, False):
        runs = [training(x, clock) for x in (et.Simulation(own_loop, *SPACES), DictTwin, GymTwin)]
        [next(each) for each in runs]
        own, *twins = np.transpose([[rate(x, seconds) for x in runs] for _ in range(SLICES)])
        for name, twin in zip(("DictTwin", "GymTwin"), twins, strict=True):
            label = "with a clock" if clock else "without"
            print(line.format(label, name, fmean(twin), *ratio_of(own / twin)), flush=True)


if __name__ == "__main__":
    main()
