"""What users stored with the first release still opens, and their programs still work.

A golden value changes only where it was wrong.
"""

import copy
import json
import pickle
import shutil

import pytest

import everyturn as et
from tests.release import checkpoints, datasets, interface, rollouts
from tests.release.golden import SAMPLES, contents_of, differences, plain, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*late_rewards")

ROLLOUTS, DATASETS, RUNS = map(stored, ("rollouts", "datasets", "checkpoints"))
AFTER_TRAINING = 2e-3  # updates magnify the rounding of another processor


def check(found, pinned, tolerance=1e-5):
    problems = list(differences(plain(found), pinned, tolerance))
    assert not problems, "\n".join(problems[:20])


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """Works in a copy of the samples."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ROLLOUTS)
def test_seeded_rollouts_stay_the_same(name):
    check(rollouts.gathered(name), ROLLOUTS[name])


@pytest.mark.parametrize("name", DATASETS)
def test_a_stored_dataset_holds_the_same(name, tmp_path):
    check(datasets.held(SAMPLES / name), DATASETS[name])
    et.write_dataset(et.read_dataset(SAMPLES / name), tmp_path / "again")
    check(datasets.held(tmp_path / "again")["chunks"], DATASETS[name]["chunks"])


def test_pickled_states_of_episodes_open_and_go_on():
    *states, own = pickle.loads((SAMPLES / "episode-states.pickle").read_bytes())
    game, rest = map(et.MultiAgentEpisode.from_state, states)
    pinned = [chunk["getters"] for chunk in DATASETS["dataset-multi-agent"]["chunks"][:2]]
    check([contents_of(chunk, {}) for chunk in (game, rest)], pinned)
    check(contents_of(et.SingleAgentEpisode.from_state(own), {}), pinned[1]["agents"]["ann"])
    game.concat_episode(rest)
    game.add_env_step({"ann": 4}, {}, {"ann": 1.0})
    assert game.get_rewards(agent_ids="ann") == {"ann": [0.5, 7, 0, 1.25]}
    assert game[:3].get_rewards(agent_ids="ann") == {"ann": [0.5, 3]}


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_policy_answers_the_same(folder, samples):
    check(checkpoints.answers(folder), RUNS[folder]["answers"])


@pytest.mark.parametrize("folder", RUNS)
def test_a_stored_run_resumes_and_learns_the_same(folder, samples):
    found, pinned = checkpoints.resumed(folder, "again"), copy.deepcopy(RUNS[folder]["resumed"])
    if folder == "dqn-prioritized":  # the release's mean was shrunk by the importance weights
        now, then = (each["after"]["policies"]["policy"].pop("q") for each in (found, pinned))
        assert now > then
    check(found, pinned, AFTER_TRAINING)


@pytest.mark.parametrize("folder", checkpoints.BUFFERED)
def test_a_stored_run_resumes_with_its_whole_buffer(folder, samples):
    found, pinned = checkpoints.replayed(folder, seed=3), RUNS[folder]["buffer"]
    assert len(found.keys() - pinned.keys()) <= 1  # the step that was played after resuming
    check({step: found[step] for step in found.keys() & pinned.keys()}, pinned)


def test_a_stored_run_goes_on_in_its_folder(samples, cli):
    metrics = samples / "run-folder" / "metrics.jsonl"
    before = [json.loads(line) for line in metrics.read_text().splitlines()]
    cli("resume", "run-folder", "--steps", 32)
    after = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert (after[:-1], after[-1]["env_steps"]) == (before, 128)
    for folder in ("run-folder", "run-folder/best"):
        assert json.loads(cli("eval", folder, "--episodes", 2, "--json"))["episodes"] == 2


def test_a_stored_config_trains_with_its_settings(samples, cli):
    cli("train", "--config", "config.toml", "--out", "tag")
    run = json.loads((samples / "tag" / "settings.json").read_text())
    hunter, prey = run["algorithm"]["hunter"], run["algorithm"]["prey"]
    assert (hunter["entropy"], hunter["gamma"], prey["gamma"]) == (0.01, 0.95, 0.95)
    assert run["settings"]["env_args"]["num_adversaries"] == 2
    with et.Trainer.load("tag") as trainer:
        assert "ClipRewards" in repr(trainer.pipelines)
        metrics = trainer.train(0)
    steps = {name: each["agent_steps"] for name, each in metrics["policies"].items()}
    assert steps == {"hunter": 64, "prey": 64, "idle": 64}


def test_every_public_name_argument_and_flag_remains(tmp_path):
    pinned, found = (SAMPLES / "interface.txt").read_text(), set(interface.lines(tmp_path))
    assert [line for line in pinned.splitlines() if line not in found] == []
    assert issubclass(et.UsageError, ValueError)
