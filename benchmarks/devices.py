"""Times training on a GPU beside one thread of the CPU: python -m benchmarks.devices

A rate is environment steps per second of the clock, sampling and learning together. The systems
take turns, and each figure is the median of three rounds.
"""

import time
from statistics import median

import torch

import everyturn as et
from benchmarks.timing import ROUNDS, rate
from benchmarks.workloads import PLAIN_SAC

SECONDS = 1.5
SYSTEMS = {"cpu": ("cpu", False), "cuda": ("cuda", False), "cuda graph": ("cuda", True)}


def workloads(width):
    """By name: the environment, the algorithm, its copies, and the steps of one stretch."""
    ppo = et.PPO(hidden=(width, width), rollout_steps=32, epochs=4, minibatch_size=2048)
    sac = et.SAC(hidden=(width, width), batch_size=256, learning_starts=10, **PLAIN_SAC)
    return {
        "ppo-connect-four-array": ("everyturn:connect_four", ppo, 1024, 32 * 1024),
        "sac-pendulum": ("Pendulum-v1", sac, 1, 20),
    }


def training(env, algorithm, num_envs, steps, device, graph):
    trainer = et.Trainer(env, algorithm, num_envs=num_envs, device=device, compile=graph)
    while trainer.train(steps):  # its metrics wait for the GPU
        yield steps


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for width in (64, 512):
        for name, workload in workloads(width).items():
            runs = {system: training(*workload, *how) for system, how in SYSTEMS.items()}
            for run in runs.values():
                next(run)
            rounds = [
                {system: rate(run, SECONDS, time.perf_counter) for system, run in runs.items()}
                for _ in range(ROUNDS)
            ]
            for system in runs:
                steps = median(each[system] for each in rounds)
                ratio = median(each[system] / each["cpu"] for each in rounds)
                print(f"{name:24}{width}x{width:<6}{system:12}{steps:12,.0f}/s{ratio:8.2f} x cpu")


if __name__ == "__main__":
    main()
