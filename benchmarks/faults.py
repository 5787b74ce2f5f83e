"""Kills at random moments: python -m benchmarks.faults [runs] [workers] [learners]"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import everyturn as et
from benchmarks import workloads
from benchmarks.ray_guard import guard_ray


def runs(kills=50):
    """One DQN run that saves all the time, killed and resumed over and over."""
    rng, mid_save = random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        command = ["train", "CartPole-v1", "--algo", "dqn", "--steps", "1e9", "--out", folder]
        for pair in ("checkpoint_seconds=0.001", "report_every=16", "compile=false"):
            command += ["--set", pair]
        for kill in range(kills):
            process = subprocess.Popen(
                [sys.executable, "-m", "everyturn", *command], stdout=subprocess.PIPE
            )
            assert process.stdout.readline().startswith(b"steps"), "the run did not resume"
            time.sleep(rng.uniform(0, 0.5))
            while kill % 3 == 0 and not any("partial" in name for name in os.listdir(folder)):
                pass  # every third kill waits for a save
            process.kill()
            process.wait()
            names = os.listdir(folder)
            mid_save += (
                any("partial" in name for name in names)
                or sum("safetensors" in name for name in names) > 3
            )
            command = ["resume", folder]
        subprocess.run(
            [sys.executable, "-m", "everyturn", *command, "--steps", "64"],
            check=True,
            capture_output=True,
        )
        steps = [
            json.loads(line)["env_steps"]
            for line in (folder / "metrics.jsonl").read_text().splitlines()
        ]
    assert steps == sorted(set(steps)), "the metrics have doubled rows"
    print(
        f"{kills} kills, {mid_save} of them during a save: all resumed, and {len(steps)} rows of "
        "metrics are whole."
    )


def die_within(_, seconds):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def workers(kills=20):
    """CartPole's state shows whether an episode really ended."""
    import ray

    seen, false_ends, rng = Counter(), 0, random.Random(0)

    def audit(batch):
        nonlocal false_ends
        seen.update(zip(batch["eps_id"], batch["t"].tolist(), strict=True))
        fallen = (abs(batch["new_obs"][:, 0]) > 2.4) | (abs(batch["new_obs"][:, 2]) > 0.2094395)
        false_ends += int((batch["terminateds"] & ~fallen).sum())
        return batch

    warnings.filterwarnings("ignore", "Worker . is being replaced")
    with et.Trainer(
        "CartPole-v1", et.PPO(epochs=1), workers=2, num_envs=2, learner=[audit], max_restarts=9
    ) as trainer:
        metrics = trainer.train(512)
        for kill in range(kills):
            while trainer._source._posts[kill % 2].call:  # still starting
                trainer.train(512)
            actor = trainer._source._pool.places[kill % 2].actor
            ray.get(actor.__ray_call__.remote(die_within, rng.uniform(0.02, 0.3)))
            while metrics["restarts"] <= kill:
                metrics = trainer.train(512)
    doubled = sum(count > 1 for count in seen.values())
    print(
        f"{metrics['restarts']} workers killed over {len(seen):,} steps: {doubled} doubled, "
        f"{false_ends} falsely terminated."
    )
    assert (doubled, false_ends, len(seen)) == (0, 0, metrics["agent_steps"])


class Ledger:
    """A connector that notes each step that it is updated with. Its state goes with the weights."""

    def __init__(self):
        self.steps = []

    def __call__(self, batch):
        return batch

    def update(self, batch):
        self.steps += [f"{x} {t}" for x, t in zip(batch["eps_id"], batch["t"], strict=True)]

    def get_state(self):
        return " / ".join(self.steps)

    def set_state(self, state):
        self.steps = state.split(" / ") if state else []


def learners(runs=20):
    """Runs of APPO with a worker and two learners, of which one is killed in each."""
    import ray

    rng, killed = random.Random(0), Counter()
    warnings.filterwarnings("ignore", "(Worker|Learner) . is being replaced")
    workloads.start_ray(cpus=3)
    for seed in range(runs):
        settings = {"workers": 1, "learners": 2, "num_envs": 2, "learner": [ledger := Ledger()]}
        with et.Trainer("CartPole-v1", et.APPO(), seed=seed, **settings) as trainer:
            metrics = trainer.train(256)
            places = trainer._learners._group.places
            actors = {"worker": trainer._source._pool.places[0].actor}
            actors |= {f"learner {n}": x.actor for n, x in places.items()}
            killed[name := rng.choice(list(actors))] += 1
            ray.get(actors[name].__ray_call__.remote(die_within, rng.uniform(0.02, 0.4)))
            while not metrics["restarts"] + metrics["learner_restarts"]:
                metrics = trainer.train(2048)
        assert len(ledger.steps) == len(set(ledger.steps)) == metrics["agent_steps"], seed
    print(f"{runs} runs finished, and each learned from every step once. Killed: {dict(killed)}")


if __name__ == "__main__":
    guard_ray()
    for name in sys.argv[1:] or ["runs", "workers", "learners"]:
        {"runs": runs, "workers": workers, "learners": learners}[name]()
