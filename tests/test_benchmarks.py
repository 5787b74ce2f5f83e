"""The benchmarks' own logic. Nothing here is timed."""

import functools
import importlib
import itertools
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import numpy as np
import pettingzoo
import pyspiel
import pytest

import everyturn as et
from benchmarks import baselines, games, learning, manual, quick, scripts, teams
from everyturn.core.policies.config_io import ALGORITHMS
from everyturn.parts.cli.config import read_config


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
            reports = [{"return": next(scores)}] if line.startswith("compare") else []
            return json.dumps({"players": {"run": {"reports": reports}}}), 1.0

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
    monkeypatch.setattr(teams, "GAMES", 2)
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


def test_each_test_that_is_listed_as_scored_exists():
    tests = Path(__file__).parent
    for file, name in (each.split("::") for each in (tests / "scored.txt").read_text().split()):
        assert f"def {name}(" in next(tests.rglob(file)).read_text()


def test_every_seed_is_scored_on_the_same_episodes(tmp_path, monkeypatch):
    lines = []
    table = json.dumps({"players": {"run": {"reports": [{}]}}})
    monkeypatch.setattr(learning, "everyturn", lambda line: (lines.append(line) or table, 1.0))
    for seed in range(3):
        learning.report_of(tmp_path, "ppo-cartpole", seed)
    seeds = [re.search(r"--seed (\d+)", line)[1] for line in lines]
    assert seeds[::2] == ["0", "1", "2"] and len(set(seeds[1::2])) == 1


@pytest.mark.parametrize("page", ["learning.md", "games.md"])
def test_each_published_median_stands_beside_random_play_and_the_best_known(page):
    rows = manual.score_rows(page)
    assert len(rows) > 10
    for row in rows:
        (found,), seeds = manual.numbers(row["median"]), manual.numbers(row["by seed"])
        assert found == pytest.approx(median(seeds), abs=1e-3), row
        assert manual.numbers(row["random"]), row
        best = row.get("best known") or row["best"]
        assert manual.numbers(best) or best == "none known", row


@pytest.mark.parametrize("name", [name for name, task in learning.TASKS.items() if task.train])
def test_a_task_is_published_and_random_play_would_miss_its_goal(name):
    rows, goals = manual.rows_of("learning.md", {"task": f"`{name}`"}), learning.TASKS[name].goals
    least = next(iter(goals.values())) if not next(iter(goals)).startswith("-") else None
    agents = 2 if "team" in rows[0].get("measure", "") else 1  # a report has the agents' mean
    assert least is None or agents * least > manual.numbers(rows[0]["random"])[0]


def test_the_published_score_of_random_play_is_what_the_benchmark_measures():
    for name in ("ppo-cartpole", "set-largest"):
        (row,) = manual.rows_of("learning.md", {"task": f"`{name}`"})
        found = baselines.scores_of(learning.TASKS[name], {})["random"]["return"]
        assert [found] == pytest.approx(manual.numbers(row["random"]), rel=0.01)


def test_the_scripts_reach_their_landmarks():
    def last_reward(name, script):
        env = importlib.import_module(f"mpe2.{name}.{name}").parallel_env()
        obs, _ = env.reset(seed=0)
        while env.agents:
            obs, rewards, *_ = env.step({x: script(x, obs[x]) for x in env.agents})
        return min(rewards.values())

    assert last_reward("simple_speaker_listener", scripts.talking) > -0.01
    assert last_reward("simple_speaker_listener", scripts.deaf) < -0.1
    assert last_reward("simple_spread", scripts.covering) > -0.15


def test_the_quick_set_covers_every_algorithm_and_finds_its_figures():
    def algorithm_of(line):
        named = dict(itertools.pairwise(line.split()))
        config = read_config(named["--config"]) if "--config" in named else {}
        return named.get("--algo", config.get("algo", "ppo"))

    covered = {algorithm_of(learning.TASKS[name].train) for name in quick.LEARNING}
    for name, game in quick.GAMES.items():
        task = games.TASKS[name]
        assert game.rows.keys() <= task.scores.keys()
        covered.add(algorithm_of(f"--config {task.source}"))
    assert covered == set(ALGORITHMS)
    for name in quick.LEARNING | quick.GAMES:
        assert {len(seeds) for seeds in quick.published(name).values()} == {3}


@pytest.mark.parametrize(
    ("wins", "losses", "fallen"),
    [(0.5, 0.4, None), (0.49, 0.4, "win_rate"), (0.5, 0.41, "loss_rate"), (1, 0, None)],
)
def test_a_quick_score_may_fall_by_its_spread_and_no_more(
    wins, losses, fallen, tmp_path, monkeypatch
):
    def report_of(out, name, seed):  # the first seed is an outlier
        return {"win_rate": wins * bool(seed), "loss_rate": losses if seed else 1, "cpu_minutes": 1}

    before = {"win_rate": [0.7, 0.8, 0.6], "loss_rate": [0.1, 0.3, 0.2]}
    monkeypatch.setattr(quick, "published", lambda name: before)
    monkeypatch.setattr(learning, "report_of", report_of)
    monkeypatch.setattr(learning, "fingerprint", str)
    with pytest.raises(SystemExit, match=f"toe's {fallen}.$") if fallen else nullcontext():
        quick.main(["dqn-tic-tac-toe", "--out", str(tmp_path)])


def test_the_option_seeds_really_moves_the_seed(other_seed, request):
    """It is listed among the scored tests, so that a run of those would show if it did not."""
    shift = 1000 * int(request.node.callspec.id[4:]) if request.config.getoption("seeds") else 0
    assert et.Trainer("CartPole-v1", seed=3)._settings.seed == 3 + shift
