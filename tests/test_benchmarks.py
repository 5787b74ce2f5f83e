"""The benchmarks' own logic. Nothing here is timed."""

import functools
import json
import os
import subprocess
import sys

import numpy as np
import pettingzoo
import pyspiel
import pytest

from benchmarks import games, learning, teams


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
            return json.dumps({"return": next(scores)}) if line.startswith("eval") else "", 1.0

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


def test_a_team_must_win_clearly_more_games_than_it_loses(monkeypatch):
    def reports(steps, seed):
        def rates(wins, losses):
            found = {"win_rate": wins, "loss_rate": losses}
            return found | {f"{key}_interval": [x - 0.05, x + 0.05] for key, x in found.items()}

        return {"weak": rates(0.4, 0.2 if seed else 0.6), "equal": rates(0.52, 0.48)}

    monkeypatch.setattr(teams, "reports", reports)
    with pytest.raises(SystemExit, match=r"does not beat equal\.$"):
        teams.main()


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


def test_a_list_of_columns_looks_as_it_does_in_pettingzoo():
    env, rng = pettingzoo.make("aec", "classic/connect_four-v3"), np.random.default_rng(0)
    for _ in range(5):
        env.reset()
        columns = []
        while not env.last()[2]:
            np.testing.assert_equal(games.four_observation(columns), seen := env.last()[0])
            columns.append(int(rng.choice(np.flatnonzero(seen["action_mask"]))))
            env.step(columns[-1])


def test_wins_and_lost_lines_are_counted_for_the_player():
    @functools.cache
    def value(history):
        state = pyspiel.load_game("tic_tac_toe").new_initial_state()
        for move in history:
            state.apply_action(move)
        after = (-value(ordered(*history, move)) for move in state.legal_actions())
        return max(after, default=-abs(state.returns()[0]))

    def ordered(*moves):  # so that the cache knows a position by any of its histories
        result = list(moves)
        result[:-1:2], result[1:-1:2] = sorted(moves[:-1:2]), sorted(moves[1:-1:2])
        return tuple(result)

    def player(pick):
        return lambda states: [
            pick(x.legal_actions(), key=lambda move, x=x: -value(ordered(*x.history(), move)))
            for x in states
        ]

    assert [games.lost_lines(player(max), seat) for seat in (0, 1)] == [0, 0]
    assert min(games.lost_lines(player(min), seat) for seat in (0, 1)) > 0
    best, worst = (games.wins("tic_tac_toe", player(pick), 2, 40, 0) for pick in (max, min))
    assert best > 0.6 > 0.4 > worst
