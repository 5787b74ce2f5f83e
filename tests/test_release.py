"""What users stored with each release still opens, and their programs still work.

A golden value changes only where it was wrong.
"""

import copy
import json
import shutil
import tomllib
from pathlib import Path

import pytest

import everyturn as et
from tests.release import checkpoints, datasets, defaults, interface, rollouts
from tests.release.golden import (
    FIRST,
    RELEASES,
    SAMPLES,
    SECOND,
    AtLeast,
    differences,
    plain,
    stored,
)

ROLLOUTS = stored(FIRST, "rollouts")
DATASETS, RUNS = (
    {name: each for release in RELEASES for name, each in stored(release, kind).items()}
    for kind in ("datasets", "checkpoints")
)
SHIPPED = sorted((SAMPLES / SECOND / "configs").iterdir())
AFTER_TRAINING = 2e-3  # updates magnify the rounding of another processor


def check(found, pinned, tolerance=1e-5):
    problems = list(differences(plain(found), pinned, tolerance))
    assert not problems, "\n".join(problems[:20])


def sample(name):
    (found,) = (path for each in RELEASES if (path := SAMPLES / each / name).exists())
    return found


def settings_in(folder):
    """What a run says of itself. A later version may add settings."""
    return json.loads(Path(folder, "settings.json").read_text(), object_hook=AtLeast)


@pytest.fixture
def folder(request, tmp_path, monkeypatch):
    """Works beside a copy of this stored run and of its dataset."""
    run = request.param.partition("/")[0]
    for name in filter(None, [run, checkpoints.RUNS[run].settings.get("dataset")]):
        shutil.copytree(sample(name), tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.mark.parametrize("name", ROLLOUTS)
def test_seeded_rollouts_stay_the_same(name):
    check(rollouts.gathered(name), ROLLOUTS[name])


@pytest.mark.parametrize("name", DATASETS)
def test_a_stored_dataset_holds_the_same(name, tmp_path):
    check(datasets.held(sample(name)), DATASETS[name])
    et.write_dataset(et.read_dataset(sample(name)), tmp_path / "again")
    check(datasets.held(tmp_path / "again")["chunks"], DATASETS[name]["chunks"])


@pytest.mark.parametrize("folder", RUNS, indirect=True)
def test_a_stored_policy_answers_the_same(folder):
    check(checkpoints.answers(folder), RUNS[folder]["answers"])


@pytest.mark.parametrize("folder", RUNS, indirect=True)
def test_a_stored_run_resumes_with_its_settings_and_learns_the_same(folder, draws_of_the_releases):
    found, pinned = checkpoints.resumed(folder, "again"), copy.deepcopy(RUNS[folder]["resumed"])
    now, then = settings_in("again"), settings_in(folder.partition("/")[0])
    if dataset := then["settings"]["dataset"]:
        then["settings"]["dataset"] = str(Path(dataset).resolve())
    check(now, then)
    if not checkpoints.run_of(folder).exact:
        pinned = checkpoints.inexact(pinned)
    if folder == "dqn-prioritized":  # the release's mean was shrunk by the importance weights
        now, then = (each["after"]["policies"]["policy"].pop("q") for each in (found, pinned))
        assert now > then
    for after in (found["after"], pinned["after"]):  # these means now cover fewer episodes
        for metrics in (after, *after.get("policies", {}).values()):
            metrics.pop("return", None), metrics.pop("episode_length", None)
    check(found, pinned, AFTER_TRAINING)


@pytest.mark.parametrize("folder", checkpoints.BUFFERED, indirect=True)
def test_a_stored_run_resumes_with_its_whole_buffer(folder):
    found, pinned = checkpoints.replayed(folder, seed=3), RUNS[folder]["buffer"]
    assert len(found.keys() - pinned.keys()) <= 1  # the step that was played after resuming
    check({step: found[step] for step in found.keys() & pinned.keys()}, pinned)


@pytest.mark.parametrize(
    ("folder", "code"),
    [("run-folder", []), ("curriculum", ["--env", "tests.release.toys:Reach"])],
    indirect=["folder"],
)
def test_a_stored_run_goes_on_in_its_folder(folder, code, cli):
    metrics = Path(folder, "metrics.jsonl")
    before = [json.loads(line) for line in metrics.read_text().splitlines()]
    with checkpoints.load(folder, out=folder) as trainer:
        checkpoints.repeat_calls(folder, trainer)
        trainer.train(32)
    after = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert (after[:-1], after[-1]["env_steps"]) == (before, 128)
    for each in (folder, f"{folder}/best"):
        assert json.loads(cli("eval", each, "--episodes", 2, "--json", *code))["episodes"] == 2


@pytest.mark.parametrize("folder", ["run-folder"], indirect=True)
def test_the_command_line_resumes_a_stored_run(folder, cli):
    cli("resume", folder, "--steps", 32)
    assert (
        json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["env_steps"] == 128
    )


def test_the_first_releases_config_trains_with_its_settings(cli):
    cli("train", "--config", SAMPLES / FIRST / "config.toml", "--out", "tag")
    run = settings_in("tag")
    hunter, prey = run["algorithm"]["hunter"], run["algorithm"]["prey"]
    assert (hunter["entropy"], hunter["gamma"], prey["gamma"]) == (0.01, 0.95, 0.95)
    assert run["settings"]["env_args"]["num_adversaries"] == 2
    with et.Trainer.load("tag") as trainer:
        assert "ClipRewards" in repr(trainer.pipelines)
        metrics = trainer.train(0)
    steps = {name: each["agent_steps"] for name, each in metrics["policies"].items()}
    assert steps == {"hunter": 64, "prey": 64, "idle": 64}


def test_the_second_releases_config_trains_with_its_settings(cli):
    cli("train", "--config", SAMPLES / SECOND / "config.toml", "--out", "tag")
    run = settings_in("tag")
    hunter, prey = run["algorithm"]["hunter"], run["algorithm"]["prey"]
    assert (hunter["algo"], hunter["mixer"], hunter["gamma"]) == ("qmix", "vdn", 0.95)
    assert (prey["algo"], prey["lr_decay"], prey["entropy"][1]) == ("appo", True, [1000, 0.01])
    metrics = json.loads(Path("tag", "metrics.jsonl").read_text().splitlines()[-1])
    steps = {name: each["agent_steps"] for name, each in metrics["policies"].items()}
    assert (steps, metrics["evaluation"]["episode_length"]) == ({"hunter": 128, "prey": 64}, 5)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_a_copy_of_a_config_that_shipped_starts_a_run_with_its_settings(path, cli):
    config = tomllib.loads(path.read_text())
    env = "CartPole-v1" if config.get("algo") == "dqn" else "tests.release.toys:Reach"
    cheap = {"num_envs": 1} | ({"eval_episodes": 1} if "eval_every" in config else {})
    pairs = [f"--set={name}={each}" for name, each in cheap.items()]
    cli("train", config.get("env", env), "--config", path, "--out", "run", "--steps", 0, *pairs)
    run = settings_in("run")
    wanted = {name: each for name, each in config.items() if name not in ("env", "steps")}
    check(AtLeast(run["settings"] | run["algorithm"]), wanted | cheap)


def test_every_public_name_argument_and_flag_remains(tmp_path):
    texts = ((SAMPLES / release / "interface.txt").read_text() for release in RELEASES)
    pinned, found = set("".join(texts).splitlines()), set(interface.lines(tmp_path))
    assert pinned - found == {change.then for change in defaults.CHANGES}
    assert {change.now for change in defaults.CHANGES if change.now} <= found
    assert issubclass(et.UsageError, ValueError)


def test_the_changelog_says_how_to_undo_each_changed_default():
    changelog = (SAMPLES.parents[1] / "CHANGELOG.md").read_text()
    assert [change for change in defaults.CHANGES if change.undone_by not in changelog] == []
