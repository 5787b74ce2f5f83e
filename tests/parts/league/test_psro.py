"""PSRO, its solvers and its tables."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from benchmarks.judging import Kuhn
from everyturn.parts.league.solvers import solved
from examples.three_player_cards import HighCard
from tests.toys import QUICK, Crowd

# Scissors that beat paper win 2. Each hand is played in proportion to the stake between the others.
STAKES = np.array([[0, -1, 1], [1, 0, -2], [-1, 2, 0]])
HANDS = {name: (lambda *_, i=i: i) for i, name in enumerate(["rock", "paper", "scissors"])}
for name, hand in HANDS.items():
    hand.__name__ = name
TINY = {"steps": 32, "reply": et.PPO(**QUICK), "settings": {"num_envs": 2}}


class Roshambo(Crowd):
    def __init__(self):
        super().__init__(obs=spaces.Discrete(1), actions=spaces.Discrete(3))

    def step(self, actions):
        won = float(STAKES[actions["a"], actions["b"]])
        return self._see(), {"a": won, "b": -won}, {"__all__": True}, {}, {}


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_game_of_constant_sum_for_two_gets_a_linear_program(unit):
    own = np.array([[3, -1], [-2, 1]])  # 3p - 2(1 - p) = -p + (1 - p), and 3q - (1 - q) = 1 - 3q
    weights, solver, gap = solved(unit * np.stack([own, 10 - own], -1))
    assert solver == "linear program" and gap == pytest.approx(0, abs=1e-9 * unit)
    np.testing.assert_allclose(weights, [[3 / 7, 4 / 7], [2 / 7, 5 / 7]])


def test_a_local_search_finds_the_only_equilibrium_of_three_who_chase_each_other():
    table = np.zeros((2, 2, 2, 3))
    for a, b, c in np.ndindex(2, 2, 2):  # each is indifferent at one mix of the next
        table[a, b, c] = (a == b) * (1 + a), (b == c) * (1 + 2 * b), (c != a) * (1 + 3 * c)
    weights, solver, gap = solved(table)
    assert solver == "local search" and gap < 1e-5
    np.testing.assert_allclose(weights[:, 0], [1 / 5, 2 / 3, 3 / 4], atol=1e-4)


def test_played_payoffs_give_the_equilibrium_of_the_first_players():
    found = et.psro(Roshambo, 0, players=HANDS, episodes=1)
    np.testing.assert_equal(found["returns"], np.stack([STAKES, -STAKES], -1))
    np.testing.assert_allclose(found["weights"], [[0.5, 0.25, 0.25]] * 2)
    assert (found["solver"], found["notes"]) == ("linear program", [])


def test_rules_may_share_a_name_if_nothing_is_saved():
    hands = {name: (lambda *_, i=i: i) for i, name in enumerate(HANDS)}
    weights = et.psro(Roshambo, 0, players=hands, episodes=1)["weights"]
    np.testing.assert_allclose(weights, [[0.5, 0.25, 0.25]] * 2)


def test_a_reply_beats_the_mixture_that_it_met():
    reply = et.PPO(**QUICK | {"epochs": 4, "lr": 0.05})
    found = et.psro(Roshambo, 1, 1024, players={"paper": HANDS["paper"]}, episodes=1, reply=reply)
    assert found["history"][1]["gain"] == 2  # scissors
    assert found["weights"].tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("teams", [None, [["player_0", "player_2"], ["player_1"]]])
def test_exact_figures_are_those_of_the_saved_mixture(teams, tmp_path):
    def by_card(least):
        def rule(agent, obs):
            return int(obs["observation"][:4].argmax() >= least)

        rule.__name__ = f"from_{least}"
        return rule

    rules = [by_card(0), by_card(2), by_card(3)]
    found = et.psro(HighCard, 0, exact=True, players=["random", *rules], teams=teams, out=tmp_path)
    assert (found["weights"] > 0).sum(1).max() > 1 and found["gap"] < 1e-5
    assert ("SLSQP" in " ".join(found["notes"])) == (found["solver"] == "local search")
    mixture = et.load_policy(tmp_path, rules=rules)
    report = et.evaluate(HighCard, mixture, 1, exploitability=True, teams=teams)
    assert found["exploitability"] == pytest.approx(report["exploitability"])
    if not teams:
        # Two always bet. The third wins 4 with the best card, and otherwise folds for 1.
        assert found["returns"][1, 1, 3].tolist() == pytest.approx([-1 / 8, -1 / 8, 4 / 4 - 3 / 4])
        assert found["solver"] == "local search"


def test_a_note_says_when_replies_are_too_weak():
    def second_best(agent, obs):
        return int(obs["observation"][3:5].any())  # it bets with all but the lowest card

    class Folding(et.PPO):
        def network(self, spec):
            net = super().network(spec)
            [*net.actor.parameters()][-1].data[0] = 100
            return net

    weak = TINY | {"reply": Folding(**QUICK), "players": [second_best]}
    assert et.psro(Kuhn, 1, exact=True, **weak)["notes"] == []
    (note,) = et.psro(Kuhn, 2, exact=True, **weak)["notes"]
    assert "more steps" in note


def test_a_population_that_is_stopped_ends_as_one_that_was_not(tmp_path):
    def fail(row):
        if row["iteration"] == 1:
            raise KeyboardInterrupt

    whole = et.psro(Kuhn, 2, exact=True, **TINY)
    with pytest.raises(KeyboardInterrupt):
        et.psro(Kuhn, 2, exact=True, out=tmp_path, callback=fail, **TINY)
    rows = []
    again = et.psro(Kuhn, 2, exact=True, out=tmp_path, callback=rows.append, **TINY)
    assert rows[0]["iteration"] == 2 and again["history"] == whole["history"]
    np.testing.assert_equal(again["returns"], whole["returns"])
    report = et.evaluate(Kuhn, tmp_path, 1, exploitability=True)
    assert report["exploitability"] == pytest.approx(
        min(x["exploitability"] for x in whole["history"])
    )
    with pytest.raises(et.UsageError, match="other values of steps, seed"):
        et.psro(Kuhn, 3, exact=True, out=tmp_path, seed=1, **TINY | {"steps": 64})


@pytest.mark.slow
def test_a_population_resumes_after_a_kill(tmp_path):
    call = f"et.psro(Roshambo, 3, episodes=2, out={str(tmp_path)!r}, **TINY"
    kill = "callback=lambda row: row['iteration'] == 2 and os.kill(os.getpid(), 9)"
    program = f"import os; from tests.parts.league.test_psro import *; {call}, {kill})"
    ended = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3])
    assert ended.returncode == -9
    again = et.psro(Roshambo, 3, episodes=2, out=tmp_path, **TINY)
    assert again["history"] == et.psro(Roshambo, 3, episodes=2, **TINY)["history"]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (lambda: Crowd("a"), {}, "two or more agents"),
        (Crowd, {"exact": True}, r"needs an et\.Game"),
        (Kuhn, {"exact": True, "episodes": 5}, "episodes has no effect"),
        (lambda: Crowd("abcd"), {}, "21 players in 4 seats"),
        (Crowd, {"players": []}, "at least one player"),
        (Crowd, {"players": HANDS}, "'scissors' does not fit"),
    ],
)
def test_bad_input_is_refused_before_training(env, settings, message, tmp_path):
    with pytest.raises(et.UsageError, match=message):
        et.psro(env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_it_leaves_another_run_alone(tmp_path):
    et.Trainer(Crowd, et.PPO(**QUICK)).save(tmp_path)
    with pytest.raises(et.UsageError, match="not of PSRO"):
        et.psro(Crowd, out=tmp_path)
    assert et.load_policy(tmp_path).action_space.n == 2
