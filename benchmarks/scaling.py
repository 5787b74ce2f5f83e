"""How costs grow: python -m benchmarks.scaling [size] [memory] [workers] [datasets]

`workers` compares with RLlib, so it needs the peers' environment.
"""

import functools
import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import everyturn as et
from benchmarks import workloads
from benchmarks.environments import Crowd, Waiting
from benchmarks.speed import ROUNDS, rate


def size():
    """The cost of one agent step, with ten times the agents, environments or episode length."""
    shapes = {
        "base": (8, 4, 100),
        "agents": (80, 4, 100),
        "environments": (8, 40, 100),
        "episode length": (8, 4, 1000),
    }
    works = {
        name: workloads.everyturn(
            "ppo-crowd", False, functools.partial(Crowd, agents=agents, length=length), envs
        )
        for name, (agents, envs, length) in shapes.items()
    }
    for work in works.values():
        next(work)
    rounds = [
        {name: rate(work, 2) * shapes[name][0] for name, work in works.items()}
        for _ in range(ROUNDS)
    ]
    for name in list(shapes)[1:]:
        print(
            f"10 x the {name}: {median(each['base'] / each[name] for each in rounds):.2f} x the "
            "cost per agent step"
        )


def resident_mb():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def memory():
    env = functools.partial(Crowd, agents=2, length=5, fresh_ids=True)
    trainer = et.Trainer(env, et.PPO(epochs=1, minibatch_size=1024), num_envs=16, compile=False)
    trainer.train(100_000)
    warm = resident_mb()
    episodes = trainer.train(1_000_000)["episodes"]
    print(
        f"1,000,000 steps, {episodes:,} episodes with new ids: {warm:.0f} MB grew by "
        f"{resident_mb() / warm - 1:.1%}"
    )


def wall_rates(works, seconds=4):
    for work in works.values():
        next(work)
    rounds = [
        {key: rate(work, seconds, time.perf_counter) for key, work in works.items()}
        for _ in range(ROUNDS)
    ]
    return {key: median(each[key] for each in rounds) for key in works}


def workers():
    import ray

    def ours(env, count, envs):
        algorithm = et.PPO(epochs=workloads.EPOCHS, minibatch_size=workloads.MINIBATCH)
        with et.Trainer(env, algorithm, workers=count, num_envs=envs, compile=False) as trainer:
            while trainer.train(steps := count * envs * workloads.ROLLOUT):
                yield steps

    def theirs(env, count, envs):
        return workloads.rllib_steps(workloads.rllib_ppo(env, count, envs))

    for env, envs, many in ((Waiting, 1, 4), ("CartPole-v1", workloads.ENVS, 2)):
        for name, system in (("everyturn", ours), ("RLlib", theirs)):
            ray.init(address="local", num_cpus=8, include_dashboard=False, log_to_driver=False)
            works = {count: system(env, count, envs) for count in (1, many)}
            found = wall_rates(works)
            label = f"{name}, {getattr(env, '__name__', env)}"
            print(
                f"{label}: {found[1]:,.0f}/s with 1 worker, {found[many]:,.0f}/s with {many} "
                f"({found[many] / found[1]:.2f} x)"
            )
            if system is ours and env is not Waiting:
                rollout = envs * workloads.ROLLOUT
                print(
                    f"  the learner's CPU time per rollout of {rollout:,}: "
                    f"{1000 * rollout / rate(works[1], 2):.0f} ms"
                )
                with et.Trainer(env, et.PPO(), workers=1, num_envs=envs) as trainer:
                    source = trainer._start_sampling()
                    moving = (
                        source.sample(workloads.ROLLOUT, rollout)[0].env_steps for _ in iter(int, 1)
                    )
                    began, next_steps = time.perf_counter(), sum(next(moving) for _ in range(40))
                    print(
                        "  a worker's time for it: "
                        f"{1000 * (time.perf_counter() - began) * rollout / next_steps:.0f} ms"
                    )
                    print(
                        "  the learner's CPU time to send weights and receive it: "
                        f"{1000 * rollout / rate(moving, 0.3):.1f} ms"
                    )
            works.clear()
            gc.collect()
            ray.shutdown()


def datasets():
    """Reading in a new process, so that the peak is that of reading alone."""
    code = (
        "import sys, time, everyturn as et; data = et.read_dataset(sys.argv[1]); began = "
        "time.process_time();"
        "sum(map(len, data)); print(time.process_time() - began, "
        "open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    with tempfile.TemporaryDirectory() as scratch:
        episodes, found = list(et.record("Pendulum-v1", Path(scratch, "seed"), 50)), []
        for copies in (10, 100):
            et.write_dataset(episodes * copies, folder := Path(scratch, str(copies)))
            found.append(
                [*map(float, subprocess.check_output([sys.executable, "-c", code, folder]).split())]
            )
    (small, small_peak), (large, large_peak) = found
    print(
        f"1,000,000 steps against 100,000: {large / small:.1f} x the time ({large:.1f} s), "
        f"{large_peak / small_peak:.2f} x the peak memory"
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (size, memory, workers, datasets)}
    for name in sys.argv[1:] or parts:
        parts[name]()
