"""A mixture is saved, loaded, played and judged like a policy."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import everyturn as et
from tests.toys import QUICK, Crowd, network_of

KUHN = "openspiel:kuhn_poker"


def bold(agent, obs):
    return 1


@pytest.fixture
def run(tmp_path):
    trainer = et.Trainer(KUHN, et.PPO(**QUICK), num_envs=1)
    with torch.no_grad():
        for weights in network_of(trainer).parameters():
            weights.normal_(generator=torch.Generator().manual_seed(0))
    trainer.save(tmp_path / "run")
    return tmp_path / "run"


def test_a_saved_mixture_needs_none_of_its_runs_and_is_judged_as_before(run, cli):
    inner = et.Mixture({run: 1, "random": 2})
    mixture = et.Mixture([({"player_0": run, "*": inner}, 3), (et.load_policy(run), 1)])
    before = et.evaluate(KUHN, mixture, 9, exploitability=True)
    mixture.save("mixed")
    shutil.rmtree(run)
    assert et.evaluate(None, "mixed", 9, exploitability=True) == before
    loaded = et.load_policy("mixed")
    shutil.rmtree("mixed")
    loaded.save("mixed")
    assert et.evaluate(KUHN, loaded, 9, exploitability=True) == before
    assert "mixed" in cli("tournament", "mixed", "random", "--episodes", 2)
    for command in (["export"], ["inspect"], ["record", "--out", "data"]):
        assert "mixture" in cli(command[0], "mixed", *command[1:], fails=True)


def test_a_loaded_mixture_keeps_its_player_until_it_is_reset(tmp_path):
    def count(agent, obs, state):
        state["steps"] = state.get("steps", 0) + 1
        return state["steps"] % 2

    trainer, obs = et.Trainer(Crowd, et.PPO(**QUICK), stochastic=False), np.float32([0.5])
    et.Mixture({trainer: 1, count: 3}).save(tmp_path)
    with pytest.raises(et.UsageError, match=r"your own rule count.*rules="):
        et.load_policy(tmp_path)
    mixture, played = et.load_policy(tmp_path, rules=[count], seed=0), Counter()
    for _ in range(200):
        mixture.reset()
        played[tuple(int(mixture.act(obs, "a")) for _ in range(3))] += 1
    assert played.keys() == {(1, 0, 1), (trainer.policy().act(obs),) * 3}
    assert played[1, 0, 1] == pytest.approx(150, abs=25)
    with pytest.raises(et.UsageError, match="cannot act"):
        mixture.act(np.zeros(2), "a")


def test_a_person_plays_against_a_mixture(run, cli, monkeypatch):
    et.Mixture({run: 1, "random": 1}).save("mixed")
    monkeypatch.setattr("builtins.input", lambda prompt: "1")
    assert "Returns: " in cli("play", "mixed")


def test_it_replaces_a_mixture_only_when_told_to_and_never_a_run(run, tmp_path):
    mixture, folder = et.Mixture({"random": 1, "mcts:5": 1, run: 1}), tmp_path / "mixed"
    et.Mixture({bold: 1}).save(folder)
    for target, overwrite in ((folder, False), (run, True)):
        with pytest.raises(et.UsageError, match="holds a run or a mixture"):
            mixture.save(target, overwrite=overwrite)
    mixture.save(folder, overwrite=True)
    with pytest.raises(et.UsageError, match="mcts:5 searches"):
        et.load_policy(folder).act(np.zeros(11), "player_0")
    with pytest.raises(et.UsageError, match="stochastic= has no effect"):
        et.load_policy(folder, stochastic=True)
    with pytest.raises(et.UsageError, match="two of these are '<lambda>'"):
        et.Mixture({lambda *_: 0: 1, lambda *_: 1: 1}).save(tmp_path / "other")
