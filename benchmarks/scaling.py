"""How costs grow: python -m benchmarks.scaling [size] [memory] [critic] [workers] [datasets]

`workers` compares with RLlib, so it needs the peers' environment.
"""

import functools
import gc
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import everyturn as et
from benchmarks import workloads
from benchmarks.environments import Crowd, Waiting
from benchmarks.ray_guard import guard_ray
from benchmarks.timing import ROUNDS, rate

MEMORY_CAP_GB = 4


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


def resident_mb(field="VmRSS"):
    """The memory in use, or with "VmHWM" its peak."""
    gc.collect()
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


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


def critic_peak_mb(agents, central):
    """The peak over one round of PPO, 8 environments of 128 steps. None if it passes the cap."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_GB * 2**30,) * 2)
    env = functools.partial(Crowd, agents=agents, floats=20)
    algorithm = et.PPO(rollout_steps=128, epochs=1, central_critic=central)
    try:
        et.Trainer(env, algorithm, num_envs=8, compile=False, threads=1).train(8 * 128)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch's
            return None
        raise
    return resident_mb("VmHWM")


def critic():
    """What a central critic adds to the peak memory. Each run has a new process."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for agents in (100, 1000):
            peaks = plain, central = list(pool.map(critic_peak_mb, [agents] * 2, [False, True]))
            shown = [f"{peak:,.0f} MB" if peak else f"over {MEMORY_CAP_GB} GB" for peak in peaks]
            print(
                f"{agents:,} agents of 20 floats: {shown[0]} without a central critic, "
                f"{shown[1]} with one" + (f" ({central / plain:.2f} x)" if all(peaks) else ""),
                flush=True,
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
        algorithm = workloads.everyturn_ppo()
        with et.Trainer(env, algorithm, workers=count, num_envs=envs, compile=False) as trainer:
            while trainer.train(steps := count * envs * workloads.ROLLOUT):
                yield steps

    def theirs(env, count, envs):
        return workloads.rllib_steps(workloads.rllib_ppo(env, count, envs))

    for env, envs, many in ((Waiting, 1, 4), ("CartPole-v1", workloads.ENVS, 2)):
        for name, system in (("everyturn", ours), ("RLlib", theirs)):
            workloads.start_ray(cpus=8)
            works = {count: system(env, count, envs) for count in (1, many)}
            found = wall_rates(works)
            label = f"{name}, {getattr(env, '__name__', env)}"
            print(
                f"{label}: {found[1]:,.0f}/s with 1 worker, {found[many]:,.0f}/s with {many} "
                f"({found[many] / found[1]:.2f} x)"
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
    guard_ray()
    parts = {each.__name__: each for each in (size, memory, critic, workers, datasets)}
    for name in sys.argv[1:] or parts:
        parts[name]()
