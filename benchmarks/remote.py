"""Clients over HTTP, beside a bare server of aiohttp: python -m benchmarks.remote [PART...]

The parts are throughput, latency and memory. It needs Linux. Rivals take turns in short slices, so
that other work on the machine slows both alike.
"""

import asyncio
import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import gymnasium
import numpy as np

import everyturn as et

CLIENTS, STEP_SECONDS, LENGTH, SLICES = 64, 0.005, 200, 5
OBS, ACTIONS = gymnasium.spaces.Box(-9, 9, (4,)), gymnasium.spaces.Discrete(2)
SEEN = np.random.default_rng(0).random((LENGTH + 1, 4), np.float32)
FORK = multiprocessing.get_context("fork")


class Twin(gymnasium.Env):
    """The clients' simulator, with steps that take no time."""

    observation_space, action_space = OBS, ACTIONS

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return SEEN[0], {}

    def step(self, action):
        self.t += 1
        return SEEN[self.t], float(action), self.t == LENGTH, False, {}


def echo():
    """Reads each request, and gives a reply that suits any."""
    from aiohttp import web

    async def handle(request):
        await request.read()
        body = b'{"episode":"0","seed":0,"actions":[0]}'
        return web.Response(body=body, content_type="application/json")

    async def listen():
        await (runner := web.ServerRunner(web.Server(handle, access_log=None))).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Event().wait()

    asyncio.run(listen())


@contextmanager
def started(*words):
    """A server in another process, and its url."""
    with subprocess.Popen([sys.executable, "-m", *words], stdout=subprocess.PIPE, text=True) as own:
        try:
            yield own, own.stdout.readline().split()[-1]
        finally:
            own.kill()


def cpu_seconds(*pids):
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(x[11]) + int(x[12]) for x in fields) / os.sysconf("SC_CLK_TCK")


def simulate(urls, counts, number):
    def episode(sim):
        for obs in SEEN[:-1]:
            action = sim.act("a", obs)
            time.sleep(STEP_SECONDS)
            sim.reward("a", action)
            counts[number] += 1
        sim.end("a", SEEN[-1])

    et.Client(urls.get()).run(episode)


def crowd(cleanup):
    """Clients that wait for a url. Returns where to put that, their steps and their pids."""
    urls, counts = FORK.SimpleQueue(), FORK.RawArray("q", CLIENTS)
    clients = [FORK.Process(target=simulate, args=(urls, counts, i)) for i in range(CLIENTS)]
    for each in clients:
        each.start()
        cleanup.callback(each.kill)
    return urls, counts, [each.pid for each in clients]


def sliced(work, counts, pids):
    """Steps a second during `work`, and CPU-seconds a step."""
    steps, cpu, began = sum(counts), cpu_seconds(*pids), time.perf_counter()
    work()
    steps = sum(counts) - steps
    return steps / (time.perf_counter() - began), (cpu_seconds(*pids) - cpu) / steps


def throughput(steps=8192):
    """What the cores allow is the rate against the bare server, less the time to learn."""
    cores, rows = len(os.sched_getaffinity(0)), []
    with ExitStack() as cleanup:
        ours, theirs = crowd(cleanup), crowd(cleanup)
        bare, bare_url = cleanup.enter_context(started("benchmarks.remote", "echo"))
        remote, settings = et.Remote(OBS, ACTIONS, port=0), {"num_envs": CLIENTS, "compile": True}
        trainer = cleanup.enter_context(et.Trainer(remote, et.PPO(rollout_steps=32), **settings))
        twin = et.Trainer(Twin, et.PPO(rollout_steps=32), **settings)
        twin.train(steps)
        for _ in range(CLIENTS):
            ours[0].put(remote.url), theirs[0].put(bare_url)

        def answer_barely():
            bare.send_signal(signal.SIGCONT)
            time.sleep(1.5)
            bare.send_signal(signal.SIGSTOP)

        answer_barely()
        trainer.train(steps)
        for _ in range(SLICES):
            rate, cost = sliced(lambda: trainer.train(steps), ours[1], [*ours[2], os.getpid()])
            bare_rate, bare_cost = sliced(answer_barely, theirs[1], [*theirs[2], bare.pid])
            began = time.process_time()
            twin.train(steps)
            learning = (time.process_time() - began) / steps
            allowed = 1 / (1 / bare_rate + learning / cores)
            rows.append([rate, rate / allowed, (bare_cost + learning) / cost, cost, bare_cost])
    rate, share, by_cpu, cost, bare_cost = np.median(rows, axis=0)
    offered = CLIENTS / STEP_SECONDS
    print(
        f"{rate:,.0f} steps a second: {rate / offered:.2f} of the {offered:,.0f} that the clients"
    )
    print(f"could deliver, and {share:.2f} of what {cores} cores allow ({by_cpu:.2f} by CPU time).")
    print(f"A step costs {1e6 * cost:.0f} µs of CPU in all, and {1e6 * bare_cost:.0f} µs if bare.")
    return share >= 0.8


def saved_run(folder):
    with et.Trainer(Twin, compile=False, out=folder) as trainer:
        trainer.train(64)
    return folder


def latency():
    """Of one client whose steps take 5 ms, from a server that explores and logs."""

    def seconds(url):
        found = []
        with et.Client(url) as client, client.episode() as sim:
            for obs in SEEN[:50]:
                time.sleep(STEP_SECONDS)
                began = time.perf_counter()
                action = sim.act("a", obs)
                found.append(time.perf_counter() - began)
                sim.reward("a", action)
            sim.end()
        return found

    with tempfile.TemporaryDirectory() as folder:
        options = "--port", "0", "--epsilon", "0.1", "--log", f"{folder}/log"
        with (
            started("benchmarks.remote", "echo") as (theirs, bare),
            started("everyturn", "serve", saved_run(f"{folder}/run"), *options) as (ours, served),
        ):
            seconds(served), seconds(bare)
            cpu = cpu_seconds(ours.pid) - cpu_seconds(theirs.pid)
            times = 1000 * np.array([[seconds(served), seconds(bare)] for _ in range(20)])
            cpu = (cpu_seconds(ours.pid) - cpu_seconds(theirs.pid) - cpu) / times[:, 0].size
    (ours, theirs), tails = np.median(times, (0, 2)), np.quantile(times, 0.99, (0, 2))
    print(f"A decision takes {ours:.2f} ms at the median, and {theirs:.2f} ms if bare.")
    print(f"It costs the server {1000 * cpu:.2f} ms more of CPU, with the writing of the log.")
    print("The 99th percentiles are {:.2f} and {:.2f} ms.".format(*tails))
    return ours - theirs < 1


def memory(episodes=100_000):
    """A server that logs, where each episode has an agent with a new id, and one in ten is lost."""
    from everyturn.parts.remote.server import Address
    from everyturn.parts.remote.service import Service

    with tempfile.TemporaryDirectory() as folder:
        run, address = Path(saved_run(f"{folder}/run")), Address(port=0)
        service = Service(run, address, log=Path(folder, "log"), epsilon=0.1)
        (serving := threading.Thread(target=service.run)).start()
        sizes = []
        for part in range(10):
            asyncio.run(_short_episodes(address.url, part, episodes // 10))
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)
        service.stopping.set()
        serving.join()
        assert et.read_dataset(Path(folder, "log")).agent_steps == episodes * 9 // 10
    print(f"MB after each tenth of {episodes:,} episodes:", *(f"{each:.0f}" for each in sizes))
    return median(sizes[-3:]) < 1.02 * median(sizes[2:5])


async def _short_episodes(url, part, count):
    import aiohttp

    async def post(path, **message):
        async with session.post(f"{url}/v1/{path}", json=message) as response:
            return await response.json()

    async def client():
        while (number := next(numbers)) < count:
            own, agent = (await post("begin"))["episode"], f"agent {part} {number}"
            act = {"call": "act", "agent": agent, "obs": [0, 0, 0, 0]}
            await post("step", episode=own, step=0, calls=[act])
            ends = [{"call": "end"}] if number % 10 else []
            await post("step", episode=own, step=1, calls=ends, done=True)

    numbers = itertools.count()
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def main(names):
    if names == ["echo"]:
        echo()
    parts = {each.__name__: each for each in (throughput, latency, memory)}
    missed = [name for name in names or parts if not parts[name]()]
    print(f"The machine's load was {os.getloadavg()[0]:.1f}.")
    if missed:
        raise SystemExit(f"These missed their goals: {', '.join(missed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
