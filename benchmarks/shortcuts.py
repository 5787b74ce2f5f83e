"""What each shortcut gains, and what a second thread does: python -m benchmarks.shortcuts

Each workload runs with and without one shortcut, in alternating slices of one process. For the
figures with AVX2, set ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

import argparse
import contextlib
import multiprocessing
import time
from unittest import mock

from benchmarks.speed import SLICES, ratio_of
from benchmarks.timing import rate
from benchmarks.workloads import everyturn

CORE, PARTS = "everyturn.core", "everyturn.parts.compiling"
# A workload, and the method that then gives this answer in place of taking the shortcut.
SHORTCUTS = {
    "our own matrix products": ("sac-pendulum", f"{PARTS}.lowering._is_left_to_torch", True),
    "a run of updates": ("ppo-pendulum-compiled", f"{CORE}.learning.updater.Updater.steps", []),
    "the values of prepare": ("ppo-pendulum-compiled", f"{PARTS}.graphs.Graphs.mapped", None),
    "a whole rollout": (
        "ppo-pendulum-compiled",
        f"{CORE}.collecting.shortcuts.QuickCollector._took_rollout",
        False,
    ),
    "the actor": ("dqn-cartpole", f"{CORE}.models.policy.Policy.compiled", None),
    "the usual tick": ("dqn-cartpole", f"{CORE}.collecting.shortcuts.QuickCollector._taken", None),
    "the batches of replay": (
        "dqn-cartpole",
        f"{CORE}.samplers.replay.Replay._compile_if_due",
        None,
    ),
    "quiet rounds": ("dqn-cartpole", f"{CORE}.training.rounds.Rounds.take_quiet", None),
}


def gain(workload, target, answer, seconds):
    without = mock.patch(target, lambda *_: answer)
    runs = [(everyturn(workload, True), each) for each in (contextlib.nullcontext(), without)]

    def rates(seconds):
        found = []
        for work, patch in runs:
            with patch:
                found.append(rate(work, seconds))
        return found

    rates(0.5)
    return ratio_of([fast / slow for fast, slow in (rates(seconds) for _ in range(SLICES))])


def rollouts(threads):
    """Of 1,024 compiled pendulums and a 64x64 actor, with no learning."""
    import everyturn as et

    settings = {"num_envs": 1024, "threads": threads, "compile": True}
    collector = et.Trainer("everyturn:pendulum", et.PPO(), **settings)._source.collector
    while True:
        yield collector.sample(64).env_steps


def serve_rollouts(pipe):
    next(work := rollouts(1)), next(work)
    pipe.send(None)
    while seconds := pipe.recv():
        pipe.send(rate(work, seconds, time.perf_counter))


def two_threads(seconds):
    """Their rate by the clock, over that of two processes together. It needs two idle cores."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for _ in range(2):
        mine, theirs = context.Pipe()
        context.Process(target=serve_rollouts, args=(theirs,), daemon=True).start()
        mine.recv()
        pipes.append(mine)
    next(work := rollouts(2)), next(work)
    ratios = []
    for _ in range(SLICES):
        for pipe in pipes:
            pipe.send(seconds)
        apart = sum(pipe.recv() for pipe in pipes)
        ratios.append(rate(work, seconds, time.perf_counter) / apart)
    for pipe in pipes:
        pipe.send(0)
    return ratio_of(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["gains", "threads"], help="only this one")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each slice")
    options, line = parser.parse_args(), "{:26}{:24}{:5.2f} x ({:.2f} to {:.2f})"
    for name, (workload, *patch) in SHORTCUTS.items() if options.part != "threads" else ():
        print(line.format(name, workload, *gain(workload, *patch, options.seconds)), flush=True)
    if options.part != "gains":
        print(line.format("two threads", "two processes", *two_threads(options.seconds)))


if __name__ == "__main__":
    main()
