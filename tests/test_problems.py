"""The suite of users' problems, their references and its runner. Nothing here is compiled."""

import dataclasses
import itertools

import numpy as np
import pytest

import everyturn as et
from benchmarks import suite
from benchmarks.problems import PROBLEMS, battery, dispatching, gap, machines, pricing
from benchmarks.problems.unseen import UNSEEN, first, second


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setenv("EVERYTURN_UNCOMPILED", "1")


def rewards(env, act, rng):
    """Those of one episode that has been reset, with no time limit."""
    ended = False
    while not ended:
        reward, ended = env.step(act(env), rng)
        yield reward


def started(kind, rng, **state):
    env = kind()
    vars(env).update(state)
    env.reset(rng)
    return env


def assert_mean(samples, expected):
    error = np.std(samples, ddof=1) / len(samples) ** 0.5
    assert abs(np.mean(samples) - expected) < 4 * error < 0.15 * abs(expected)


@pytest.mark.parametrize("problem", (PROBLEMS | UNSEEN).values(), ids=PROBLEMS | UNSEEN)
def test_a_reference_plays_legally_and_beats_random_play(problem):
    space = problem.env(**problem.env_args).action_space

    def checked(agent, obs):
        action = problem.rule(agent, obs)
        assert space.contains(action)
        return action

    table = et.compare(problem.env, [checked, "random"], 1, env_args=problem.env_args)
    reference, random = (row["return"] for row in table.values())
    assert reference > random


def test_the_best_prices_earn_what_their_plan_predicts():
    rng, (_, values), shares = np.random.default_rng(0), pricing.plan(), []
    for _ in range(200):
        env = started(pricing.Pricing, rng, day=0)
        predicted = values[env.stock]
        earned = rewards(env, lambda env: pricing.rule(0, env.observation()).tolist(), rng)
        shares.append(sum(earned) / predicted)
    assert_mean(shares, 1)


def test_the_battery_earns_what_its_plan_predicts_for_ten_days():
    rng, totals = np.random.default_rng(0), []
    for _ in range(100):
        env = started(battery.Battery, rng, hour=0, charge=0.0, spike=0.0)
        env.deviation = rng.normal(0, battery.NOISE)  # it was 0 in the hour before
        earned = rewards(
            env, lambda env: battery.rule(0, np.array(env.observation())).tolist(), rng
        )
        totals.append(sum(itertools.islice(earned, 240)))
    assert_mean(totals, battery.values()[23, len(battery.DEVIATIONS) // 2, 0])


def by(rule):
    return lambda env: np.asarray(rule(0, env.observation())).tolist()


def test_the_first_unseen_reference_earns_what_its_plan_predicts():
    rng, kind = np.random.default_rng(0), UNSEEN["unseen-1"].env
    totals = [sum(rewards(started(kind, rng), by(first.rule), rng)) for _ in range(100)]
    assert_mean(totals, first.plan()[1])


def colour(env):
    return dispatching.rule(0, env.observation() | {"broken": [env.broken]})


def stops(env):
    return [machines.rule(x, np.array([x, 0, 0, *env.wear])) for x in range(machines.MACHINES)]


@pytest.mark.parametrize(
    ("kind", "act", "plan", "steps"),
    [
        (dispatching.Dispatching, colour, dispatching.plan, 2000),
        (machines.Machines, stops, machines.plan, 200),
        (UNSEEN["unseen-2"].env, by(second.rule), second.plan, 800),
    ],
)
def test_a_long_run_earns_what_its_plan_predicts(kind, act, plan, steps):
    rng = np.random.default_rng(0)
    earned = np.fromiter(rewards(started(kind, rng, broken=0), act, rng), float, 20 * steps)
    assert_mean(earned.reshape(20, steps).mean(1), plan()[1])


def test_a_gap_is_a_share_of_the_cost_or_else_of_the_lead_over_random_play():
    assert gap(PROBLEMS["inventory"], -103, -100, -900) == 0.03
    assert gap(PROBLEMS["battery"], 90, 100, -100) == 0.05
    assert gap(PROBLEMS["battery"], 110, 100, -100) == -0.05


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], PROBLEMS), (["--unseen"], UNSEEN), (["unseen-2", "battery"], ["unseen-2", "battery"])],
)
def test_unseen_problems_run_only_when_asked_for(arguments, expected, monkeypatch, capsys):
    monkeypatch.setattr(suite, "baselines", lambda *_: {})
    suite.main([*arguments, "--steps", "0"])
    assert capsys.readouterr().out.split() == [*expected]


def test_baselines_are_kept_apart_for_each_rule_and_pair_with_a_later_score(tmp_path):
    for name in ("inventory", "inventory-bounded"):
        problem = dataclasses.replace(PROBLEMS[name], episodes=2)
        suite.baselines(problem, tmp_path)
        found = suite.scored(problem, problem.rule, tmp_path)
        assert found["gap"] == found["within"] == 0
    assert len(list(tmp_path.iterdir())) == 2
