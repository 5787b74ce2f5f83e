"""Times everyturn beside its peers or another revision: python -m benchmarks.speed [WORKLOAD...]

Each system has a process of its own, with one thread. They take turns, so that a drift in the
machine's speed hits all alike. A rate is environment steps per CPU-second, sampling and learning.
"""

import argparse
import logging
import math
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[name] = "1"

from benchmarks.ray_guard import guard_ray  # noqa: E402
from benchmarks.timing import ROUNDS, timed  # noqa: E402
from benchmarks.workloads import OURS, WORKLOADS, start  # noqa: E402

ROOT = Path(__file__).parents[1]
TURN_SECONDS, WARM_UP_SECONDS = 0.1, 0.5
SLICES, T_FOR_95 = 12, 2.201  # Student's t has one degree of freedom fewer
PACKAGES = ("torch", "numpy", "gymnasium", "pettingzoo", "ray", "stable-baselines3", "cpprb")
PACKAGES += ("sbx-rl", "jax", "numba", "rltools")


class System(NamedTuple):
    kind: str  # one of `OURS`, or a peer
    source: Path = ROOT / "src"  # the folder that everyturn is imported from


def serve(pipe, workload, system, cache):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sys.path[:0] = str(system.source), str(system.source.parent)  # a revision has its own examples
    os.environ["EVERYTURN_CACHE"] = str(cache / "-".join(system.source.parts[-2:]))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "torch")
    os.environ["NUMBA_CACHE_DIR"] = str(cache / "numba")
    began, work = time.perf_counter(), start(workload, system.kind)
    next(work)
    startup = time.perf_counter() - began
    if system.kind != "rllib":  # whose first iteration alone takes longer
        timed(work, WARM_UP_SECONDS)
    pipe.send(startup)
    while seconds := pipe.recv():
        pipe.send(timed(work, seconds))
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def ask(pipe, request):
    pipe.send(request)
    return pipe.recv()


def one_round(pipes, seconds):
    """Each system's rate. The one that has had the least time takes the next short turn."""
    done, spent = dict.fromkeys(pipes, 0), dict.fromkeys(pipes, 0.0)
    while spent[name := min(spent, key=spent.get)] < seconds:
        amount, took = ask(pipes[name], min(seconds, TURN_SECONDS))
        done[name] += amount
        spent[name] += took
    return {name: done[name] / spent[name] for name in pipes}


def measure(workload, systems, seconds, cache, warm=True):
    """By name: the seconds until the first stretch of work ended, each round's rate, peak MB."""
    context, pipes, processes, startup = multiprocessing.get_context("spawn"), {}, [], {}
    try:
        for name, system in systems.items():
            if warm and system.kind in OURS:
                start_seconds(workload, system, cache)
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(theirs, workload, system, cache)))
            processes[-1].start()
            theirs.close()
            startup[name] = pipes[name].recv()
        rounds = [one_round(pipes, seconds) for _ in range(SLICES if seconds else 0)]
        return startup, rounds, {name: ask(pipe, None) for name, pipe in pipes.items()}
    except EOFError:
        sys.exit(f"A system failed on {workload}. Its error is above.")
    finally:
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join()


def start_seconds(workload, system, cache):
    return measure(workload, {"only": system}, 0, cache, warm=False)[0]["only"]


def ratio_of(ratios):
    """The geometric mean of one ratio for each slice, and its 95% interval."""
    logs = [*map(math.log, ratios)]
    mean, reach = fmean(logs), T_FOR_95 * stdev(logs) / math.sqrt(SLICES)
    return math.exp(mean), math.exp(mean - reach), math.exp(mean + reach)


def report(workload, systems, seconds, cache):
    """Prints the rows of one workload, and returns each system's ratio to the first."""
    startup, rounds, memory = measure(workload, systems, seconds, cache)
    base, found = next(iter(systems)), {}
    for name in systems:
        found[name], low, high = ratio_of([each[name] / each[base] for each in rounds])
        shares = [each[name] / each["limit"] for each in rounds if "limit" in each]
        print(
            f"{workload:24}{name:13}{median(each[name] for each in rounds):12,.1f}/s"
            f"{found[name]:8.2f} x {base} ({low:.2f} to {high:.2f})"
            f"{memory[name]:7.0f} MB  start {startup[name]:4.1f} s"
            + (f"{median(shares):6.2f} of the limit" if shares else ""),
            flush=True,
        )
    return found


def modes(workload, compiled=True):
    return ["eager", "compiled"] if compiled and not workload.startswith("replay") else ["eager"]


def against_peers(options, cache):
    results = {}
    for workload in options.workloads:
        kinds = WORKLOADS[workload][: 1 if options.quick else None] + modes(workload)
        kinds += ["standardized"] * ("compiled" in kinds)
        systems = {kind: System(kind) for kind in kinds}
        results[workload] = report(workload, systems, options.seconds, cache)
    for mode in modes(first := options.workloads[0]):
        cold = start_seconds(first, System(mode), cache / f"empty-{mode}")
        print(f"{first:24}{mode:10} start {cold:.1f} s with empty caches")
    mine, theirs = import_seconds("everyturn"), import_seconds("stable_baselines3")
    print(f"import everyturn: {mine * 1000:.0f} ms, {mine / theirs:.3f} x stable_baselines3's")
    if options.chart:
        chart(results, options.chart)


def against_revision(options, cache):
    source = extract(options.against, cache / "revision")
    for workload in options.workloads:
        if workload.endswith("compiled") and not (source / "everyturn/parts/simulators").exists():
            continue
        if workload.startswith("td3") and not (source / "everyturn" / "toolkit.py").exists():
            continue  # the example needs the toolkit
        for mode in modes(workload, options.compiled):
            systems = {options.against: System(mode, source), mode: System(mode)}
            report(workload, systems, options.seconds, cache)
            if workload == options.workloads[0]:
                starts = [
                    [start_seconds(workload, system, cache) for system in systems.values()]
                    for _ in range(ROUNDS)
                ]
                ratio = median(new / old for old, new in starts)
                print(f"{workload:24}{mode:10} starts in {ratio:.2f} x the time, with warm caches")


def extract(revision, folder):
    """Writes a git revision's `src` and `examples` into `folder`, and returns the former."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", "--end-of-options", revision, "src", "examples"],
        stdout=subprocess.PIPE,
    )
    if archive.returncode:
        sys.exit(f"git cannot read the revision {revision!r}.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"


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
        "sbx": "SBX",
        "rllib": "RLlib",
        "env": "environment alone",
    }
    results = {
        name: each for name, each in results.items() if "rllib" in each and "replay" not in name
    }
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    for colour, (system, label) in enumerate(names.items()):
        rows = [
            (
                i + 0.15 * [kind for kind in names if kind in each].index(system),
                each[system] / each["rllib"],
            )
            for i, each in enumerate(results.values())
            if system in each
        ]
        if rows:
            bars = axes.barh(*zip(*rows, strict=True), height=0.14, label=label, color=f"C{colour}")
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
    parser.add_argument("--seconds", type=float, default=0.5, help="CPU time per system and slice")
    parser.add_argument("--compiled", action="store_true", help="with --against: also compiled")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--against", metavar="REVISION", help="time this git revision, and no peer")
    mode.add_argument("--quick", action="store_true", help="only the first peer of each workload")
    mode.add_argument("--chart", metavar="FILE", help="also draw the ratios to RLlib")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    options.workloads = options.workloads or list(WORKLOADS)
    found = (each for name in PACKAGES for each in metadata.distributions(name=name))
    print(", ".join(f"{each.name} {each.version}" for each in found), flush=True)
    with tempfile.TemporaryDirectory() as cache:
        if options.against:
            against_revision(options, Path(cache))
        else:
            guard_ray()
            against_peers(options, Path(cache))


if __name__ == "__main__":
    main()
