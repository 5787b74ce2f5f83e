"""Estimates from logs, against values that are known."""

import json
import re
import shlex

import numpy as np
import pandas
import pytest
from gymnasium import spaces

import everyturn as et
from tests.toys import Crowd, Toy

TWO = spaces.Discrete(2)


def logs_of(folder, obs, actions, rewards, ends="terminated", more={}, **options):  # noqa: B006
    """From arrays [episodes, steps]."""
    ids = np.arange(len(obs))[:, None] + np.zeros_like(actions, int)
    columns = {"id": ids, "obs": obs, "action": actions, "reward": rewards, **more}
    table = pandas.DataFrame({k: np.broadcast_to(x, ids.shape).ravel() for k, x in columns.items()})
    for name, column in (("observation_space", obs), ("action_space", actions)):
        options.setdefault(name, TWO if column.dtype.kind == "i" else spaces.Box(-99, 99, (1,)))
    names = {name: name for name in ("obs", "action", "reward")}
    return et.import_table(table, folder, episode="id", ends=ends, **names, **options)


def echo(folder, episodes=100, steps=3, **options):
    """An observation is the last action, or 0 at first. A step pays 10 times that, less its own."""
    actions = np.random.default_rng(0).integers(2, size=(episodes, steps))
    obs = np.pad(actions, [(0, 0), (1, 0)])[:, :-1]
    return logs_of(folder, obs, actions, 10.0 * obs - actions, **options)


def always(action):
    return lambda agent, obs: action


@pytest.mark.parametrize(("ends", "steps"), [("terminated", 3), ("truncated", 4)])
def test_both_figures_have_the_horizon_of_the_logs(ends, steps, tmp_path):
    data = echo(tmp_path, 400, steps, ends=ends)  # a truncated episode's last row is no step
    found = et.estimate(always(1), data, gamma=0.5)
    assert found["value"] == pytest.approx(-1 + 9 / 2 + 9 / 4, abs=0.25)
    returns = [np.dot(each.get_rewards(), [1, 0.5, 0.25]) for each in data]
    assert found["logged_value"] == pytest.approx(np.mean(returns))
    assert found["gain"] == pytest.approx(found["value"] - found["logged_value"])
    assert (found["episodes"], found["steps"], found["doubly_robust"]) == (400, 3, None)


def test_episodes_that_were_cut_at_any_step_count_for_as_long_as_they_lasted(tmp_path):
    lengths = np.tile([1, 2, 6], 40)
    episodes = [
        et.SingleAgentEpisode(
            observations=[0] * (n + 1),
            actions=[i % 2] * n,
            rewards=[i % 2] * n,
            truncated=True,
            len_lookback_buffer=0,
            observation_space=TWO,
            action_space=TWO,
        )
        for i, n in enumerate(lengths)
    ]
    found = et.estimate(always(1), et.write_dataset(episodes, tmp_path))
    assert (found["logged_value"], found["value"]) == pytest.approx((1.5, 3))


def test_it_discounts_by_the_clock(tmp_path):
    actions = np.arange(120).reshape(40, 3) % 2
    options = {"more": {"at": np.array([0.0, 1.0, 3.0])}, "time": "at", "ends": "truncated"}
    data = logs_of(tmp_path, np.tile([0, 1, 1], (40, 1)), actions, 1.0 * actions, **options)
    found = et.estimate(always(1), data, discount_by="time", horizon=2.0)
    assert found["value"] == pytest.approx(np.exp(-1 / 2) + np.exp(-3 / 2))  # paid as steps close


def drifting(folder, noise, gain=0.5, episodes=100, unit=1.0):
    """x grows by the action and by noise, and costs its square."""
    rng, obs, actions = np.random.default_rng(0), np.zeros((episodes, 11)), np.zeros((episodes, 11))
    for t in range(10):
        obs[:, t] = np.float32(obs[:, t])
        actions[:, t] = -gain * obs[:, t] + noise * rng.standard_normal(episodes)
        obs[:, t + 1] = obs[:, t] + actions[:, t] + rng.standard_normal(episodes)
    boxes = {"observation_space": spaces.Box(-np.inf, np.inf, (1,)), "ends": "truncated"}
    return logs_of(folder, unit * obs, actions, -unit * obs**2, **boxes)


def test_the_value_of_a_regulator_is_found_in_any_units(tmp_path):
    def found(unit):
        data = drifting(tmp_path / str(unit), 1.0, unit=unit)
        return et.estimate(lambda agent, obs: -obs / unit, data)

    plain = found(1.0)
    low, high = plain["value_interval"]
    assert plain["logged_value"] < -18
    assert low < -9 < high  # after the first step, x is that step's noise
    assert plain["value"] == pytest.approx(-9, abs=2.5)
    assert found(1024.0)["value"] == pytest.approx(1024 * plain["value"], rel=0.01)


def test_no_figure_exceeds_what_the_rewards_can_add_up_to(tmp_path):
    """The rule never falls within the logs' horizon, which a linear fit overshoots."""
    data = et.record("CartPole-v1", tmp_path, 60)
    found = et.estimate(lambda agent, obs: int(obs[3] > 0), data, gamma=0.9)
    assert found["logged_value"] < found["value"] <= found["value_interval"][1] < 10


def test_logs_without_variety_support_only_their_own_policy(tmp_path):
    data = drifting(tmp_path, 0.0, episodes=40)
    players = [lambda agent, obs: -obs / 2, lambda agent, obs: -obs]
    found = et.estimate(players, data)
    own, other = found["candidates"].values()
    assert (own["gain"], own["gain_interval"], own["new_actions"]) == (0, [0, 0], 0)
    assert (other["value"], other["gain_interval"]) == (None, None)
    assert "cannot support a figure" in str(other)
    assert found["best"] == "policy_0"


def test_the_intervals_include_the_noise_of_the_fit(tmp_path):
    """All episodes start alike, so only the fit is uncertain: by 1 / sqrt(100) of the noise."""
    actions, rewards = np.arange(200)[:, None] % 2, np.random.default_rng(0).normal(size=(200, 1))
    low, high = et.estimate(always(1), logs_of(tmp_path, 0 * actions, actions, rewards))[
        "value_interval"
    ]
    assert (low + high) / 2 == pytest.approx(rewards[1::2].mean())
    assert 0.6 < (high - low) / (2 * 1.96 * 0.1) < 1.6


def test_probabilities_mend_what_a_hidden_reason_does_to_the_fit(tmp_path):
    """Those who are well anyway get the action 1 more often. It does nothing."""
    rng = np.random.default_rng(0)
    well = rng.integers(2, size=(2000, 1))
    actions = (rng.random(well.shape) < 0.1 + 0.8 * well).astype(int)
    chances = {"more": {"p": np.where(actions == well, 0.9, 0.1)}, "probability": "p"}
    found = et.estimate(always(1), logs_of(tmp_path, 0 * well, actions, 1.0 * well, **chances))
    assert found["fitted_value"] == pytest.approx(0.9, abs=0.05)
    assert found["value"] == found["doubly_robust"] == pytest.approx(0.5, abs=0.15)


def test_the_best_of_equals_is_not_scored_on_the_luck_that_chose_it(tmp_path):
    actions = np.arange(2000)[:, None] % 20
    rewards, choices = np.random.default_rng(0).normal(size=actions.shape), spaces.Discrete(20)
    data = logs_of(tmp_path, 0 * actions, actions, rewards, action_space=choices)
    found = et.estimate([always(each) for each in range(20)], data)
    values = [each["value"] for each in found["candidates"].values()]
    assert values == pytest.approx(rewards.reshape(-1, 20).mean(0), abs=1e-6)
    assert found["episodes"] == 1000
    # The mean of all its rewards is that of two halves, of which the first chose it.
    assert found["value"] < found["candidates"][found["best"]]["value"]


def test_a_mixture_has_the_mean_of_its_players_values(tmp_path):
    data, players = echo(tmp_path), [always(0), always(1)]
    low, high = (each["value"] for each in et.estimate(players, data)["candidates"].values())
    mixture = et.Mixture(zip(players, (1, 3), strict=True))
    assert et.estimate(mixture, data)["value"] == pytest.approx((low + 3 * high) / 4)


def test_among_several_agents_one_is_replaced(tmp_path):
    data = et.record(
        lambda: Crowd(obs=spaces.Discrete(1)), tmp_path, 40
    )  # each is paid its action, in 4 steps
    with pytest.raises(et.UsageError, match="several agents"):
        et.estimate(always(1), data)
    seats = {"a": always(1), "b": always(0)}
    gains = [et.estimate(seats, data, agent=each)["gain"] for each in ("a", "b", "*")]
    assert gains == pytest.approx([2, -2, 0], abs=0.7)
    with pytest.raises(et.UsageError, match="no agent 'c'"):
        et.estimate(seats, data, agent="c")


def test_a_policy_is_valued_with_its_memory(tmp_path):
    """It alternates, which it can only do by the view of its last action. A change pays 1."""

    class Changes(Toy):
        def __init__(self):
            pay = lambda obs, action: float(self.t > 0 and action != self.got[-2])  # noqa: E731
            super().__init__(spaces.Discrete(1), TWO, 4, pay=pay)

    et.record(
        Changes,
        tmp_path / "rule",
        2,
        policy=lambda a, o, state: state.update(n=state.get("n", 0) + 1) or state["n"] % 2,
    )
    views = {"last": et.View("actions", shift=-1)}
    clone = et.Trainer(None, et.BC(lr=0.1, hidden=4), dataset=tmp_path / "rule", views=views)
    clone.train(200)
    found = et.estimate(clone, et.record(Changes, tmp_path / "random", 200))
    assert found["value"] == pytest.approx(3, abs=0.4)


def test_from_a_spreadsheet_to_a_better_policy_and_its_gain_in_three_commands(cli):
    rng = np.random.default_rng(0)
    table = pandas.DataFrame({"id": range(600), "sky": rng.choice(["sun", "rain"], 600)})
    table["coat"] = rng.choice(["on", "off"], 600)
    table["joy"] = 1.0 * ((table.sky == "rain") == (table.coat == "on"))
    table.to_csv("days.csv", index=False)
    columns = "--episode", "id", "--obs", "sky", "--action", "coat", "--reward", "joy"
    cli("import", "days.csv", "--out", "data", *columns, "--ends", "terminated")
    said = cli("train", "--algo", "iql", "--set", "dataset=data", "--steps", 20_000, "--out", "run")
    assert re.search(r"loss [\d.]+  held out [\d.]+", said)
    hint = re.search(r"Estimate it:  everyturn (.*)", said)[1]
    assert "The player would earn  1.0" in cli(*shlex.split(hint))
    held, new = (
        json.loads(cli("estimate", "run", "--dataset", "data", "--json", *flags))
        for flags in ([], ["--new-logs"])
    )
    assert held["gain_interval"][0] > 0.2
    assert 90 < held["episodes"] < 150 < new["episodes"] == 600


@pytest.mark.parametrize("obs", [spaces.Box(0, 1, (513,)), spaces.Sequence(TWO)])
def test_observations_that_are_large_or_change_their_size_are_refused(obs, tmp_path):
    with pytest.raises(et.UsageError, match="fixed size, with up to 512"):
        et.estimate("random", et.record(lambda: Toy(obs), tmp_path, 1))


@pytest.mark.parametrize(
    ("player", "episodes", "options", "message"),
    [
        ("random", 19, {}, "needs 20 episodes, and has 19"),
        ("random", 20, {"gamma": 1.5}, "gamma is a number"),
        ("random", 20, {"gama": 0.5}, "Did you mean 'gamma'"),
        ("random", 20, {"horizon": 5.0}, "horizon needs"),
        ("random", 20, {"horizon": 5.0, "discount_by": "time"}, "needs a clock"),
        ("mcts", 20, {}, "needs the environment"),
        (always(7), 20, {}, "bad action"),
    ],
)
def test_what_cannot_be_estimated_is_refused(player, episodes, options, message, tmp_path):
    with pytest.raises(et.UsageError, match=message):
        et.estimate(player, echo(tmp_path, episodes), **options)
