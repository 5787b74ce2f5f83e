"""The benchmarks' own logic. Nothing here is timed."""

import json
import os
import subprocess
import sys

import numpy as np
import pettingzoo
import pytest

from benchmarks import learning, strength


@pytest.fixture
def pole(tmp_path, monkeypatch):
    """Runs the CartPole task, whose goal is 475, with given scores. Counts the trainings."""
    source = tmp_path / "source"
    source.mkdir()
    monkeypatch.setattr(learning, "SOURCES", [source])

    def run(*returns):
        scores, commands = iter(returns), []

        def everyturn(line):
            commands.append(line.split()[0])
            return json.dumps({"return": next(scores)}) if line.startswith("eval") else ""

        monkeypatch.setattr(learning, "everyturn", everyturn)
        learning.main(["ppo-cartpole", "--out", str(tmp_path / "runs")])
        return commands.count("train")

    return run


def test_a_median_below_its_goal_fails_the_learning_benchmark(pole):
    with pytest.raises(SystemExit, match="missed a goal: ppo-cartpole"):
        pole(500, 474, 0)


@pytest.mark.parametrize("file", ["ppo.py", "config.toml"])
def test_learning_scores_are_reused_only_for_the_same_code(pole, tmp_path, file):
    (tmp_path / "source" / file).write_text("lr = 1")
    assert pole(500, 475, 0) == 3
    assert pole() == 0
    (tmp_path / "source" / file).write_text("lr = 2")
    assert pole(500, 500, 500) == 3


STAND_IN_FOR_RAY = """
import json, os, pathlib
file = pathlib.Path.home() / "ray_bootstrap_config.yaml"
seen = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
print("\\n" + json.dumps(seen | {"bootstrap": file.exists() and file.read_text()}), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    "command", ["speed ppo-crowd", "scaling workers", "faults workers", "episodes", "replay"]
)
def test_a_benchmark_guards_ray_before_it_imports_it(command, tmp_path):
    (tmp_path / "ray.py").write_text(STAND_IN_FOR_RAY)
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    path = os.pathsep.join([str(tmp_path), env["PYTHONPATH"]])
    env |= dict.fromkeys(["HOME", "TMPDIR"], str(tmp_path))
    env |= {"PYTHONPATH": path, "RAY_ADDRESS": "local"}
    module, *arguments = command.split()
    done = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments],
        env=env,
        capture_output=True,
        text=True,
    )
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "bootstrap": "provider: {type: local}\n",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_AUTO_CONNECT": "0",
        "RAY_worker_niceness": "0",
    }


def test_a_revision_is_timed_on_its_own_source(tmp_path, python):
    (tmp_path / "everyturn.py").write_text("raise SystemExit(print('the other source'))")
    code = (
        "from pathlib import Path; from benchmarks.speed import System, serve;"
        f"folder = Path({str(tmp_path)!r}); serve(None, 'replay', System('eager', folder), folder)"
    )
    assert python(code) == "the other source\n"


def test_openspiel_positions_look_as_they_do_in_pettingzoo():
    env, rng = pettingzoo.make("aec", "classic/connect_four-v3"), np.random.default_rng(0)
    for _ in range(20):
        env.reset()
        position = strength.GAME.new_initial_state()
        while not position.is_terminal():
            np.testing.assert_equal(strength.pettingzoo_observation(position), env.last()[0])
            move = int(rng.choice(position.legal_actions()))
            env.step(move)
            position.apply_action(move)
        assert list(env.rewards.values()) == position.returns()


def test_missed_wins_are_counted_for_the_player_alone():
    def scripted(*columns):
        return lambda position: columns[len(position.history()) // 2]

    # The player has three in column 0, and passes the win over once. Moving first, it still wins
    # with its fifth stone. Moving second, it loses to the other's fifth, which fills column 1.
    counts = strength.play(scripted(0, 0, 0, 6, 0), scripted(5, 1, 1, 1, 1), games=2)
    assert counts == {"wins": 1, "losses": 1, "chances": 3, "missed": 2}
