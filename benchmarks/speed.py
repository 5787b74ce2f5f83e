"""Times everyturn beside its peers: python -m benchmarks.speed [WORKLOAD...]

Each system has a process of its own, with one thread. They take turns, so that a drift in the
machine's speed hits all alike. A rate is environment steps per CPU-second, sampling and learning.
"""

import argparse
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import metadata
from statistics import median

for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[name] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

from benchmarks.workloads import WORKLOADS, start  # noqa: E402

ROUNDS = 3


def rate(work, seconds, clock=time.process_time):
    done, began = 0, clock()
    while (spent := clock() - began) < seconds:
        done += next(work)
    return done / spent


def serve(pipe, workload, system):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    began, work = time.perf_counter(), start(workload, system)
    next(work)
    pipe.send(time.perf_counter() - began)
    rate(work, 0.01 if system == "rllib" else 0.5)
    while seconds := pipe.recv():
        pipe.send(rate(work, seconds))
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def measure(workload, systems, seconds):
    """For each system: the seconds until its first stretch of work ended, rates and peak MB."""
    context, pipes, processes, startup = multiprocessing.get_context("spawn"), {}, [], {}
    for system in systems:
        pipes[system], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, workload, system)))
        processes[-1].start()
        theirs.close()
        startup[system] = pipes[system].recv()

    def ask(request):
        return {system: pipe.send(request) or pipe.recv() for system, pipe in pipes.items()}

    rounds, memory = [ask(seconds) for _ in range(ROUNDS)], ask(None)
    for process in processes:
        process.join()
    return startup, rounds, memory


def report(workload, peers, seconds):
    """Prints the rows of one workload, and returns each system's ratio to the first peer."""
    own = ["eager"] if workload == "replay" else ["eager", "compiled"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EVERYTURN_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        startup, rounds, memory = measure(workload, own + peers, seconds)
        cached = measure(workload, own[1:], 0.01)[0]
    found = {}
    for system in own + peers:
        ratios = [each[system] / each[peers[0]] for each in rounds]
        found[system] = median(ratios)
        again = f", {cached[system]:.0f} s cached" if system in cached else ""
        print(
            f"{workload:18}{system:10}{median(each[system] for each in rounds):10,.1f}/s"
            f"{found[system]:8.2f} x {peers[0]} ({min(ratios):.2f} to {max(ratios):.2f})"
            f"{memory[system]:7.0f} MB  start {startup[system]:.0f} s{again}",
            flush=True,
        )
    return found


def import_seconds(module):
    code = (
        f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - "
        "began)"
    )
    return median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(ROUNDS)
    )


def chart(results, path):
    from matplotlib.figure import Figure

    names = {
        "eager": "everyturn",
        "compiled": "everyturn, compiled",
        "bare": "bare loop",
        "sb3": "Stable-Baselines3",
        "rllib": "RLlib",
        "env": "environment alone",
    }
    results = {name: each for name, each in results.items() if name != "replay"}
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    for colour, (system, label) in enumerate(names.items()):
        rows = [
            (i + 0.17 * list(each).index(system), each[system] / each["rllib"])
            for i, each in enumerate(results.values())
            if system in each
        ]
        if rows:
            bars = axes.barh(*zip(*rows, strict=True), height=0.16, label=label, color=f"C{colour}")
            axes.bar_label(bars, fmt="{:,.1f}", fontsize=7, padding=2)
    axes.set_yticks([i + 0.25 for i in range(len(results))], list(results))
    axes.set(
        xscale="log", xlabel="steps per CPU-second, as a multiple of RLlib's", xlim=(0.7, None)
    )
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=4, help="CPU time per system and round")
    parser.add_argument("--quick", action="store_true", help="only the first peer of each workload")
    parser.add_argument("--chart", metavar="FILE", help="also draw the ratios to RLlib")
    options = parser.parse_args()
    packages = (
        "everyturn",
        "torch",
        "numpy",
        "gymnasium",
        "pettingzoo",
        "ray",
        "stable-baselines3",
        "cpprb",
    )
    print(", ".join(f"{each} {metadata.version(each)}" for each in packages))
    results = {
        name: report(name, WORKLOADS[name][: 1 if options.quick else None], options.seconds)
        for name in options.workloads or WORKLOADS
    }
    mine, theirs = import_seconds("everyturn"), import_seconds("stable_baselines3")
    print(f"import everyturn: {mine * 1000:.0f} ms, {mine / theirs:.3f} x stable_baselines3's")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
