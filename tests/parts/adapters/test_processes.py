"""Environments in subprocesses: the same rows, honest errors, and no process left behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import optree
import pytest

import everyturn as et
from everyturn.parts.adapters import processes
from tests.schedules import Schedule


def running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return status.stdout.strip()[:1] not in ("", "Z")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def acting(on_step):
    """Makes environments that observe their process id, and get their info from `on_step(t)`."""

    class Env(gym.Env):  # a local class, so that it travels by value
        observation_space, action_space = gym.spaces.Discrete(2**31), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return os.getpid(), {}

        def step(self, action):
            self.t += 1
            return os.getpid(), 1.0, False, False, on_step(self.t) or {}

    return Env


@pytest.mark.parametrize(
    "env",
    ["CartPole-v1", "openspiel:leduc_poker", lambda: Schedule(nested=True, masks="info")],
    ids=["single", "turns", "changing cast"],
)
def test_the_rows_equal_those_of_one_process(env):
    with et.Runner(env, num_envs=5, seed=3, processes=2) as apart:
        together = et.Runner(env, num_envs=5, seed=3)
        for steps in (1, 40, 7):
            batches = apart.sample(steps).batch(), together.sample(steps).batch()
            optree.tree_map(np.testing.assert_array_equal, *batches)
    assert len(batches[0]["t"]) > 20


def test_workers_step_at_once_may_print_and_end_on_close(tmp_path):
    def meet(t):  # returns only when the other worker is in its step, too
        print("stepping")
        (tmp_path / str(os.getpid())).touch()
        for _ in range(3000):
            if len(list(tmp_path.iterdir())) == 2:
                return
            time.sleep(0.01)
        raise TimeoutError

    with et.Runner(acting(meet), num_envs=2, processes=9) as runner:
        pids = set(runner.sample(2).batch()["obs"].tolist())
        assert len(pids - {os.getpid()}) == 2
        assert all(map(running, pids))
    assert not any(map(running, pids))
    with pytest.raises(et.UsageError, match="closed"):
        runner.sample(1)


def test_a_forgotten_runner_ends_its_workers():
    (pid,) = et.Runner(acting(lambda t: None), processes=1).sample(1).batch()["obs"]
    gc.collect()
    assert not running(pid)


def test_an_error_arrives_with_its_own_type_and_traceback():
    def divide_on_step_three(t):
        return {"share": 1 / (t - 3)}

    with et.Runner(acting(divide_on_step_three), num_envs=2, processes=2) as runner:
        with pytest.raises(ZeroDivisionError, match=r"(?s)subprocess.*in divide_on_step_three"):
            runner.sample(5)
        batch = runner.sample(1).batch()  # the two steps before the error, then new episodes
        assert batch["t"].tolist() == [0, 1, 0] * 2


def test_what_cannot_travel_is_named():
    class OddError(Exception):
        def __init__(self, part, why):
            super().__init__(f"{part} {why}")

    faults = [("engine", "stalled")]

    def misbehave(t):
        if faults:
            raise OddError(*faults.pop())
        return {"handle": threading.Lock()}

    with et.Runner(acting(misbehave), processes=1) as runner:
        with pytest.raises(RuntimeError, match="OddError: engine stalled"):
            runner.sample(1)
        with pytest.raises(et.UsageError, match=r"info cannot leave.*lock"):
            runner.sample(1)
    lock = threading.Lock()
    with pytest.raises(et.UsageError, match=r"copied to each subprocess.*lock"):
        et.Runner(acting(lambda t: lock), processes=1)


def test_a_worker_that_dies_is_named_and_replaced():
    with et.Runner(acting(lambda t: t == 3 and os._exit(7)), num_envs=2, processes=1) as runner:
        with pytest.raises(et.UsageError, match=r"environments \[0, 1\] died with exit code 7"):
            runner.sample(3)
        batch = runner.sample(1).batch()
    assert len(set(batch["obs"])) == 2
    assert not (batch["terminateds"].any() or any(map(running, set(batch["obs"]))))


def test_an_environment_that_cannot_be_made_in_a_worker_is_reported():
    parent, plain = os.getpid(), acting(lambda t: None)
    with pytest.raises(KeyError, match="licence"):
        et.Runner(lambda: plain() if os.getpid() == parent else {}["licence"], processes=1)


@pytest.mark.parametrize(
    ("env", "processes", "message"),
    [
        (lambda: gym.make_vec("CartPole-v1", 2), 2, "steps itself"),
        ("CartPole-v1", -1, "processes must be a whole number"),
        ("CartPole-v1", 10_000, "512 at most"),
    ],
)
def test_bad_numbers_of_processes_are_refused(env, processes, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(env, processes=processes)


def test_workers_may_start_behind_a_launcher(tmp_path, monkeypatch):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    # The step outlasts the time that a worker without a parent has left.
    hasty = processes._START.replace("m.serve", "m._GRACE = 0.1; m.serve")
    assert hasty != processes._START
    monkeypatch.setattr(processes, "_START", hasty)
    with et.Runner(acting(lambda t: time.sleep(0.8)), processes=1) as runner:
        (pid,) = runner.sample(1).batch()["obs"]
    eventually(lambda: not running(pid))


def test_ids_registered_in_a_script_reach_the_subprocesses(python):
    code = """
import threading, gymnasium as gym, everyturn as et

class Short(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, 0.0, self.t == 2, False, {}

gym.register("Short-v0", "__main__:Short")
gym.register("Acrobot-v1", Short)
gym.register("Locked-v0", lambda lock=threading.Lock(): Short())

def make():
    gym.make("Short-v0").close()
    return gym.make("Acrobot-v1")

with et.Runner(make, processes=1) as runner:
    print(runner.sample(4).batch()["t"])
try:
    et.Runner("Locked-v0", processes=1)
except et.UsageError as error:
    print(error)
"""
    steps, refusal = python(code).splitlines()
    assert steps == "[0 1 0 1]"
    assert "Locked-v0 cannot be sent to another process" in refusal


SCRIPT = """
import os, pathlib, sys, time
import gymnasium as gym
import everyturn as et

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        time.sleep(SECONDS)
        return 0, 1.0, False, False, {}

    def close(self):
        pathlib.Path(f"{os.getpid()}.closed").touch()

SECONDS = float(sys.argv[1])
gym.register("Own-v0", Env)
print("started")
runner = et.Runner("Own-v0", num_envs=2, processes=2)
try:
    runner.sample(10**9)
except KeyboardInterrupt:
    print("went on", runner.sample(1).env_steps > 1)
"""


@pytest.fixture
def script(tmp_path):
    """Starts a script with no `__main__` guard. Returns once its workers are stepping."""
    started = []

    def start(seconds_per_step):
        (tmp_path / "script.py").write_text(SCRIPT)
        command = [sys.executable, "script.py", str(seconds_per_step)]
        started.append(
            subprocess.Popen(
                command,
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
            )
        )
        eventually(lambda: len(workers(tmp_path)) == 2)
        return started[0]

    yield start
    started[0].kill()
    started[0].communicate()


def workers(folder, mark="pid"):
    return {int(path.stem) for path in folder.glob(f"*.{mark}")}


def test_ctrl_c_reaches_only_the_parent_which_can_go_on(script, tmp_path):
    parent = script(0.01)
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.communicate(timeout=60)[0].decode().splitlines() == ["started", "went on True"]
    assert workers(tmp_path) <= workers(tmp_path, "closed")
    assert not any(map(running, workers(tmp_path)))


@pytest.mark.parametrize("seconds_per_step", [0.01, 600])
def test_workers_end_when_the_parent_is_killed(script, tmp_path, seconds_per_step):
    script(seconds_per_step).kill()
    eventually(lambda: not any(map(running, workers(tmp_path))))
