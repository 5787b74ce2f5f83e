"""Runs the manual's examples, page by page, with fewer steps and episodes.

A block whose first line is a comment with a file's name is saved under that name.
"""

import json
import math
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

import everyturn as et
from everyturn import toolkit
from everyturn.core.storage.checkpoints import FORMAT_VERSION
from everyturn.parts.cli.config import SHIPPED
from everyturn.parts.cli.main import app
from tests.toys import Toy
from tools import reference

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
BLOCK = re.compile(r"^```(python|toml|sh|text)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    if BLOCK.search(page.read_text())
]
RAY = {"clusters.md": (pytest.mark.xdist_group("ray"), pytest.mark.slow)}


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=RAY.get(page.name, ())) for page in PAGES]
)
def test_the_examples_run(page, cli, monkeypatch, capsys):
    train = et.Trainer.train
    monkeypatch.setattr(
        et.Trainer,
        "train",
        lambda self, steps, *rest, **more: train(self, min(steps, 2048), *rest, **more),
    )
    psro = et.psro
    monkeypatch.setattr(et, "psro", lambda env, **more: psro(env, **more | {"iterations": 1}))
    sys.path.append(str(Path.cwd()))
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\w+\.(?:py|toml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "sh":
            for program, command, *arguments in (shlex.split(x, True) for x in code.splitlines()):
                assert program == "everyturn"
                few = (
                    ["--episodes", 2]
                    if command in ("eval", "compare", "tournament", "report")
                    else []
                )
                few += ["--no-frames"] * (command == "report")
                cli(command, *arguments, *few)
        elif language == "text":
            assert code in capsys.readouterr().out
        else:
            exec(compile(code, page.name, "exec"), names)


def test_the_recipe_for_optuna_prunes_only_what_is_worse(monkeypatch):
    """An episode costs less with a higher learning rate, and outlasts the first rows of metrics."""
    import optuna

    def trainer_of(env, algorithm, **settings):
        def costly():
            return Toy(length=100, pay=lambda *_: math.log10(algorithm.lr))

        quick = et.PPO(rollout_steps=32, epochs=1, hidden=(2,))
        trainer = Trainer(costly, quick, num_envs=1, report_every=32)
        trainer.train = lambda steps, callback: Trainer.train(
            trainer, 320, lambda _, row: callback(_, row | {"env_steps": row["env_steps"] * 32})
        )
        return trainer

    (code,) = (x for _, x in BLOCK.findall((DOCS / "reports.md").read_text()) if "optuna" in x)
    Trainer, create = et.Trainer, optuna.create_study
    rates = [1e-3, 1e-3, 1e-3, 1e-4, 1e-2, 2e-4]

    def study_of(**settings):
        study = create(**settings)
        for rate in rates:
            study.enqueue_trial({"lr": rate})
        return study

    monkeypatch.setattr(et, "Trainer", trainer_of)
    monkeypatch.setattr(optuna, "create_study", study_of)
    exec(code, names := {})
    trials = names["study"].trials
    assert [each.state.name == "PRUNED" for each in trials] == [rate < 1e-3 for rate in rates]
    assert all(value < 0 for each in trials for value in each.intermediate_values.values())
    assert all(each.last_step >= 5000 for each in trials)


def test_the_changelog_begins_with_this_version_which_no_older_format_has():
    changes = (ROOT / "CHANGELOG.md").read_text()
    assert re.search(r"^## (\S+)", changes, re.MULTILINE)[1] == et.__version__
    indexes = [json.loads(x.read_text()) for x in ROOT.glob("tests/samples/**/checkpoint.json")]
    older = {x["everyturn"] for x in indexes if x["format_version"] < FORMAT_VERSION}
    assert older
    assert et.__version__ not in older


def test_the_reference_is_complete_and_is_what_the_generator_writes():
    settings, api = pages = [path.read_text("utf-8") for path in reference.PAGES]
    for page in pages:
        assert page == reference.generated(page), "Run `make reference`."
    assert [name for name in et.__all__ if f"### `{name}`" not in api] == []
    tabled = [x for x in et.__all__ if hasattr(getattr(et, x), "model_fields") and x != "Algorithm"]
    assert [x for x in ["Trainer", *tabled] if f"<!-- settings: {x} -->" not in settings] == []


def test_each_name_of_the_toolkit_is_listed():
    pages = (DOCS / "toolkit.md").read_text() + (DOCS / "games.md").read_text()
    assert [name for name in toolkit.__all__ if not re.search(rf"[` .]{name}[`(]", pages)] == []


def test_each_command_and_config_is_listed():
    commands = (DOCS / "command-line.md").read_text()
    names = [each.name or each.callback.__name__ for each in app.registered_commands]
    names += [path.stem for path in SHIPPED.glob("*.toml")]
    assert [name for name in names if f"`{name}" not in commands] == []


def test_the_architecture_page_names_real_files_and_the_checked_layers():
    page, source = (DOCS / "architecture.md").read_text(), ROOT / "src" / "everyturn"
    assert [x for x in re.findall(r"`([\w/]+\.py)`", page) if not (source / x).is_file()] == []
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    parts = sorted(each.name for each in (source / "parts").iterdir() if each.name[0] != "_")
    assert re.findall(r"^\| `core/(\w+)/` \|", page, re.MULTILINE) == layers[::-1]
    assert sorted(re.findall(r"^\| `parts/(\w+)/` \|", page, re.MULTILINE)) == parts
