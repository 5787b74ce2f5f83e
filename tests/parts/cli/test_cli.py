"""The command line, as a user meets it."""

import io
import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

import everyturn as et
from everyturn.parts.cli.config import SHIPPED
from everyturn.parts.cli.plotting import draw
from everyturn.parts.evaluation.intervals import t_interval
from everyturn.parts.reporting.curves import curves_of
from tests.toys import Toy

QUICK = "--set", "rollout_steps=16", "--set", "epochs=1", "--set", "report_every=1"


def settings_of(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def steps_in(folder):
    return [
        json.loads(line)["env_steps"]
        for line in Path(folder, "metrics.jsonl").read_text().splitlines()
    ]


def test_train_evaluate_resume(cli):
    out = cli("train", "CartPole-v1", "--steps", 256, "--out", "my run", *QUICK)
    assert "steps 256/256" in out
    assert "everyturn.load_policy('my run')" in out
    assert "\x1b" not in out
    assert json.loads(cli("eval", "my run", "--episodes", 3, "--json"))["episodes"] == 3
    assert "--steps N" in cli("resume", "my run")
    cli("resume", "my run", "--steps", 128)
    assert "already holds a run" in cli("train", "CartPole-v1", "--out", "my run", fails=True)
    assert steps_in("my run") == [128, 256, 384]
    cli("train", "Pendulum-v1", "--algo", "sac", "--steps", 5, "--out", "my run", "--overwrite")
    assert steps_in("my run") == [5]
    assert "RescaleActions() -> ClipActions()" in cli("inspect", "my run")


CONFIG = """# Jäger und Beute
env = "pettingzoo:mpe/simple_tag-v4"
steps = 32
gamma = 0.9
entropy = 0.5
[env_args]
max_cycles = 4
[assign]
"adversary_0" = "idle"
"adversary_*" = "hunter"
"agent_*" = "prey"
[policies.idle]
frozen = "random"
[policies.hunter]
views.last = { column = "actions", shift = -1 }
[policies.prey]
algo = "dqn"
learner = [{ connector = "ClipRewards", limit = 2 }]
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_config_with_several_policies(cli, encoding, newline):
    Path("tag.toml").write_text(CONFIG, encoding, newline=newline)
    cli(
        "train",
        "--config",
        "tag.toml",
        "--set",
        "policies.prey.gamma=0.5",
        "--set",
        "hidden=8,8",
        "--out",
        "run",
    )
    hunter, prey = (settings_of("run")["algorithm"][name] for name in ("hunter", "prey"))
    assert (hunter["gamma"], hunter["entropy"], prey["gamma"], prey["hidden"]) == (
        0.9,
        0.5,
        0.5,
        [8, 8],
    )
    assert json.loads(cli("eval", "run", "--episodes", 1, "--json"))["episode_length"] == 4
    assert "ClipRewards(limit=2.0)" in str(et.Trainer.load("run").pipelines)


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_each_shipped_config_trains(cli, name):
    text = (SHIPPED / f"{name}.toml").read_text()
    env = [] if "\nenv = " in text else ["CartPole-v1"]
    if name.startswith("mujoco"):
        env = ["Pendulum-v1"]
    if name == "hindsight":
        env = ["tests.parts.hindsight.test_hindsight:pushed"]
    few = ["--set", "eval_episodes=2"] if "\neval_every = " in text else []
    few += ["--set", "eval_simulations=2"] * ("\neval_simulations = " in text)
    output = cli("train", *env, "--config", name, "--steps", 32, *few)
    assert "Saved in runs/" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "CartPol-v1"], "Did you mean 'CartPole-v1'"),
        (["train", "CartPole-v1", "--set", "entrpy=1"], "Did you mean 'entropy'"),
        (["train", "CartPole-v1", "--set", "num_env=1"], "Did you mean 'num_envs'"),
        (["train", "CartPole-v1", "--set", "lr"], "KEY=VALUE"),
        (["train", "CartPole-v1", "--set", "lr=fast"], "lr='fast'"),
        (["train", "CartPole-v1", "--set", "league=true"], "two or more agents"),
        (
            ["train", "CartPole-v1", "--set", "eval_every=1", "--set", "eval_opponent=randm"],
            "randm",
        ),
        (["train", "CartPole-v1", "--algo", "dnq"], "Unknown algorithm"),
        (["train", "CartPole-v1", "--steps", "-3"], "steps must be"),
        (["train", "CartPole-v1", "--env-arg", "speed=3"], "cannot be made with"),
        (["train", "--config", "conect_four"], "Did you mean 'connect_four'"),
        (["train", "--config", "wide.toml"], "not UTF-8"),
        (["train", "--config", "broken.toml"], "line 1"),
        (["train"], "Name an environment"),
        (["eval", "nowhere"], "not a saved run"),
        (["resume", "nowhere"], "not a saved run"),
        (["plot", "nowhere"], "not a saved run"),
        (["inspect", "."], "not a dataset"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(cli, arguments, message):
    Path("wide.toml").write_text("lr = 1", "utf-16")
    Path("broken.toml").write_text("env = CartPole-v1")
    error = cli(*arguments, fails=True)
    assert error.startswith("Error: ")
    assert message in error
    assert sorted(path.name for path in Path().iterdir()) == ["broken.toml", "wide.toml"]


def test_the_users_own_code_is_named_again(cli):
    own = "--set", "model=tests.core.models.test_spaces_and_models:Witness"
    cli("train", "tests.toys:Toy", "--env-arg", "length=2", "--steps", 8, "--out", "run", *own)
    assert "--set model=" in cli("eval", "run", fails=True)
    assert "--env tests.toys:Toy)" in cli("eval", "run", *own, fails=True)
    assert json.loads(cli("eval", "run", "--env", "tests.toys:Toy", "--json", *own))["return"] == 2
    assert "after 16 steps" in cli("resume", "run", "--steps", 8, "--env", "tests.toys:Toy", *own)


@pytest.mark.parametrize("game", ["openspiel:tic_tac_toe", "pettingzoo:classic/tictactoe-v3"])
def test_a_person_plays_and_is_asked_again_after_an_illegal_entry(cli, game, monkeypatch):
    cli("train", game, "--steps", 8, "--out", "run")
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("9\nmiddle\n4\n4\n" + "".join(f"{move}\n" for move in range(9)))
    )
    out = cli("play", "run")
    assert "Legal moves: 0" in out
    assert "'9' is not a legal move" in out
    assert "'4' is not a legal move" in out
    assert any(result in out for result in ("You win.", "You lose.", "A draw."))
    assert "You left" in cli("play", "run", "--seat", 1)
    cli("train", game, "--steps", 8, "--out", "other", "--seed", 1)
    assert "vs 2" in cli("tournament", "run", "other", "--episodes", 2)


def test_a_tournament_takes_the_users_code_and_the_environments_arguments(cli):
    env = "tests.core.training.test_resuming:pair_with"
    own = "--set", "model=tests.core.models.test_spaces_and_models:Witness"
    for run in ("one", "two"):
        cli("train", env, "--env-arg", "kind=alike", "--steps", 8, "--out", run, *own)
    command = "tournament", "one", "two", "--episodes", 2, "--env", env, "--json", *own
    assert json.loads(cli(*command))["scores"] == {"one": 0.5, "two": 0.5}
    assert "cannot be made with" in cli(*command, "--env-arg", "size=3", fails=True)


def test_curves_and_a_film(cli):
    names = ["[red]$x^$-0", "[red]$x^$-1", "_другой"]
    for seed, name in enumerate(names):
        cli(
            "train",
            "CartPole-v1",
            "--steps",
            512,
            "--seed",
            seed,
            "--out",
            name,
            *QUICK,
            "--set",
            f"lr={seed // 2}",
        )
    (axes,) = draw([Path(name) for name in names], Path("curves.svg"), None).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        "[red]$x^$ (2 runs)",
        "_другой",
    ]
    assert (len(axes.lines), len(axes.collections)) == (2, 1)
    cli("plot", *names)
    assert Image.open("curves.png").size == (840, 480)
    assert "Did you mean 'return'" in cli("plot", names[0], "--metric", "retrun", fails=True)
    cli("eval", names[0], "--episodes", 1, "--gif", "film.gif")
    assert Image.open("film.gif").n_frames > 5


def test_suggested_commands_work_and_a_papers_figure_and_table_agree(cli):
    env = "tests.parts.cli.test_cli:lottery"
    own = "--set", "model=tests.core.models.test_spaces_and_models:Witness"
    out = cli("train", env, "--steps", 16, "--seeds", 2, "--out", "runs/a b", *own, *QUICK)
    commands = [shlex.split(x.partition("  everyturn ")[2]) for x in out.splitlines()]
    _, evaluated, plotted, table = (cli(*each) for each in commands if each)
    assert "return" in evaluated and "curves.png" in plotted and "\na b  " in table
    assert "model=Witness)" in out
    line = "plot", "Mine=runs/a b", "--env", env, *own, "--episodes", 2
    assert "\nMine  " in cli(*line, "--baseline", "random", "--out", "fig.pdf")
    assert b"/Type3" not in (pdf := Path("fig.pdf").read_bytes()) and b"/FontFile2" in pdf
    assert "Without --baseline" in cli(*line, fails=True)
    assert "No baseline" in cli(*line, "--baseline", "random", "--metric", "env_steps", fails=True)
    (axes,) = draw(["runs/a b"], Path("fig.svg"), None).axes
    curves = [curves_of(Path(f"runs/a b/seed-{k}"))["return"] for k in (0, 1)]
    assert axes.lines[0].get_ydata() == pytest.approx((curves[0][1] + curves[1][1]) / 2)
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert [min(heights), max(heights)] == pytest.approx(t_interval([x[1, 0] for x in curves]))
    assert "95%" in axes.get_title()
    cli("train", "tests.toys:Toy", "--steps", 8, "--out", "other", *QUICK)
    notes = cli("compare", "other", "runs/a b", "--env", env, *own, "--episodes", 1)
    assert notes.count("another task") == notes.count("other was trained on another task") == 1


@pytest.mark.parametrize("seeds", [[], ["--seeds", 1]])
def test_a_run_that_took_no_step_does_not_block_the_next(cli, capsys, seeds):
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    rest = "--steps", 8, "--out", "run", *seeds, *QUICK
    with pytest.raises(ZeroDivisionError):
        cli("train", "tests.parts.cli.test_cli:broken", *rest)
    assert capsys.readouterr().out.endswith("Stopped. No step was taken.\n")
    assert "after 8 steps" in cli("train", "tests.toys:Toy", *rest)
    assert "already holds a run" in cli("train", "tests.toys:Toy", *rest, fails=True)
    assert Path("run/notes.txt").read_text() == "mine"


def broken():
    return Toy(pay=lambda *_: 1 / 0)


def test_inspecting_an_environment_finds_masks_and_breaches(cli):
    assert "Action masks come in the observation" in cli("inspect", "openspiel:kuhn_poker")
    assert "drop_obs" not in cli("inspect", "MiniGrid-Empty-5x5-v0")
    Path("bad_envs.py").write_text(
        "from tests.toys import *\n"
        "def wide(): return Toy(spaces.Box(0, 1, (1,)), observe=counting)\n"
        "def nan(): return Toy(pay=lambda *_: float('nan'))\n"
    )
    assert "obs left its bounds, with values from 0 to 5" in cli("inspect", "bad_envs:wide")
    assert "'agent' at step 1" in cli("inspect", "bad_envs:nan", fails=True)


def started(folder, *arguments):
    """A run in a process of its own, once it has written some rows of metrics."""
    command = [sys.executable, "-m", "everyturn", "train", "CartPole-v1", "--steps", "1e8"]
    command += ["--out", folder, "--set", "compile=false", "--set", "budget=None"]
    process = subprocess.Popen([*command, *QUICK, *arguments], stdout=subprocess.PIPE, text=True)
    metrics = Path(folder, "metrics.jsonl")
    while not (metrics.exists() and metrics.read_text().count("\n") > 20):
        assert process.poll() is None
        time.sleep(0.05)
    return process


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_exits(cli, number, code):
    process = started("run")
    try:
        assert "Another process" in cli("resume", "run", fails=True)
        assert "Another process" in cli(
            "train", "CartPole-v1", "--out", "run", "--overwrite", fails=True
        )
    finally:
        process.send_signal(number)
    assert "everyturn resume run" in process.communicate()[0]
    assert process.returncode == code
    assert et.Trainer.load("run").train(0)["env_steps"] == steps_in("run")[-1]


def test_a_killed_run_resumes_with_no_doubled_or_torn_rows(cli):
    process = started("run", "--set", "checkpoint_seconds=0.05")
    process.kill()
    process.communicate()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"env_steps": 12')
    saved = et.Trainer.load("run").train(0)["env_steps"]
    cli("resume", "run", "--steps", 256)
    assert steps_in("run") == list(range(128, saved + 257, 128))
    assert len(list(Path("run").glob("*.safetensors"))) == 2


def test_all_seeds_are_evaluated_on_the_same_episodes(cli):
    line = "train", "tests.parts.cli.test_cli:lottery", "--steps", 8, "--seeds", 2, "--seed", 3
    cli(*line, "--set", "eval_every=8", "--set", "eval_episodes=4", "--out", "many")
    env = "--env", "tests.parts.cli.test_cli:lottery"
    later = json.loads(cli("eval", "many/seed-4", *env, "--episodes", 4, "--json"))
    for seed in (3, 4):
        last = Path(f"many/seed-{seed}/metrics.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["evaluation"]["episode_returns"] == later["episode_returns"]
    assert len(set(later["episode_returns"])) == 4


def lottery():
    """The seed alone decides the return."""
    return Toy(length=1, pay=lambda obs, _: obs.item())


def test_the_current_folder_is_searched_only_for_code_that_the_user_named(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("named_here.py").write_text("from tests.toys import Toy")
    cli("inspect", "openspiel:kuhn_poker")
    assert str(Path.cwd()) not in sys.path  # where a dependency's optional import would find files
    assert "Discrete(3)" in cli("inspect", "named_here:Toy")
