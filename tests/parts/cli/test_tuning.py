"""The command tune."""

import tomllib
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import everyturn as et
from everyturn.parts.cli.tuning import SPACES, Tuning

SHOP = "tests.parts.evaluation.test_judging:Shop"
HELD = "gamma=0.9 hidden=[4] rollout_steps=16 epochs=4 minibatch_size=64 gae_lambda=0.9 entropy=0"
LINE = [
    *("tune", SHOP, "--env-arg", "luck=0", "--steps", 256, "--seeds", 2, "--episodes", 20),
    *(f"--set={each}" for each in [*HELD.split(), "lr=0", "stochastic=true"]),
    *("--try", "lr=[0.05]"),
]


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_study_resumes_and_its_winner_is_confirmed_and_trains(cli, jobs):
    assert "nothing to confirm" in cli(*LINE, "--trials", 1)
    out = cli(*LINE, "--trials", 2, "--jobs", jobs)
    assert "Trial 0" not in out and "Confirming it on 2 fresh seeds" in out
    best = tomllib.loads(Path("tuning/best.toml").read_text())
    assert (best["lr"], best["hidden"], best["env"]) == (0.05, [4], SHOP)
    assert "| defaults | 2 |" in Path("tuning/confirmation.md").read_text()
    cli("train", "--config", "tuning/best.toml", "--steps", 8)
    assert "other settings" in cli(*LINE, "--steps", 99, fails=True)


def test_a_winner_that_fails_on_fresh_seeds_leaves_the_defaults(cli, monkeypatch):
    def lucky(self, trial, plain, deadline):
        return trial_of(self, trial, plain, deadline) + 100 * (not plain)

    trial_of = Tuning._trial
    monkeypatch.setattr(Tuning, "_trial", lucky)
    assert "keeps those" in cli(*LINE, "--set", "lr=0.05", "--try", "lr=[0]", "--trials", 2)
    assert tomllib.loads(Path("tuning/best.toml").read_text())["lr"] == 0.05


def test_a_study_file_cannot_name_code_to_import(cli):
    cli(*LINE, "--trials", 1)
    storage = JournalStorage(JournalFileBackend("tuning/study.log"))
    planted = {"changes": {"model": "planted:Net"}, "self_play": False, "opponent": "planted:rule"}
    study = optuna.load_study(study_name="tune", storage=storage)
    study.add_trial(optuna.trial.create_trial(value=99, user_attrs=planted))
    assert "number 1" in cli(*LINE, "--trials", 1)
    assert "planted" not in Path("tuning/best.toml").read_text()


def test_the_budget_ends_a_search_after_its_first_trial(cli):
    assert "The best of 1 trials" in cli(*LINE, "--minutes", 1e-6)


def test_mistakes_leave_no_study_behind(cli):
    assert "Did you mean 'lr'" in cli(*LINE, "--try", "lrr=[1]", fails=True)
    assert "takes a list" in cli(*LINE, "--try", "clip=0.1", fails=True)
    assert "cannot vary steps" in cli(*LINE, "--try", "steps=[1, 2]", fails=True)
    assert "not a saved run" in cli(*LINE, "--opponent", "nowhere", fails=True)
    assert not Path("tuning").exists()
    Path("notes.txt").touch()
    assert "other files" in cli(*LINE, "--out", ".", fails=True)
    Path("study.log").write_text("my notes\n")
    assert "other files" in cli(*LINE, "--out", ".", fails=True)


def test_every_default_space_holds_settings_that_its_algorithm_takes():
    for name in SPACES.keys() - {"Algorithm"}:
        for key, values in SPACES[name].items():
            for each in values:
                assert getattr(getattr(et, name)(**{key: each}), key) is not None
