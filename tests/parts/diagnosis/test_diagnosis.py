"""Each finding on a real run that has its trouble, and none on sound runs."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn.parts.diagnosis.checks import Checks, _discounted, _wait
from everyturn.parts.diagnosis.diagnosing import diagnose
from everyturn.parts.diagnosis.history import History, rise
from everyturn.parts.diagnosis.trials import Steps
from everyturn.parts.evaluation.arena import Arena
from tests.parts.evaluation.test_rankings import Numbers
from tests.release.golden import SAMPLES
from tests.toys import LINE

LIKE_RANDOM, NO_REWARD = "No better than random", "No reward to learn from"
SMALL = {"hidden": (8,), "gamma": 0.9, "lr": 0.02}
DIAL = spaces.Box(0, 10, (1,))
Duel = partial(Numbers, lambda own, others, seat: own - others[0])


class Task(gymnasium.Env):
    """Pays `unit * pay(task)`, which can read the `actions` so far, and the `cue` that was seen."""

    observation_space = LINE

    def __init__(self, pay, length=4, actions=None, cues=(0,), unit=1):
        self.pay, self.length, self.cues, self.unit = pay, length, cues, unit
        self.action_space = actions or spaces.Discrete(3)

    def _see(self):
        self.cue = self.cues[self.np_random.integers(len(self.cues))]
        return np.float32([self.unit * self.cue])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []
        return self._see(), {}

    def step(self, action):
        self.actions.append(np.asarray(action).item())
        reward = self.unit * float(self.pay(self))
        return self._see(), reward, len(self.actions) == self.length, False, {}


def last_action(task):
    return task.actions[-1]


def lottery(task):
    return task.np_random.normal()


Cued = partial(Task, lambda task: task.actions[-1] == task.cue, cues=(0, 1))


def ppo(**settings):
    return et.PPO(**SMALL | {"rollout_steps": 16, "epochs": 4, "entropy": 0.0} | settings)


def dqn(**settings):
    given = {"learning_starts": 32, "train_every": 8, "batch_size": 32, "n_step": 1, "gamma": 0.5}
    return et.DQN(**SMALL | given | {"epsilon": 0.2, "target_every": 10} | settings)


def train(env, algorithm, steps=768, out="run", **settings):
    settings = {"num_envs": 4, "report_every": 64, "compile": False} | settings
    with et.Trainer(env, algorithm, out=out, **settings) as trainer:
        trainer.train(steps)


def diagnosed(env, seconds=600, **code):
    entries = {"run": [Path("run")]}
    return diagnose(entries, Arena(env, entries, code), seconds)["run"]


def findings(env, algorithm, steps=768, **settings):
    train(env, algorithm, steps, **settings)
    return {each.title: each for each in diagnosed(env).findings}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_rise_has_the_interval_of_a_fitted_line():
    # The slope is 4 / 5 over a span of 3. The line misses by 0.3, 0.9, 0.9 and 0.3, whose squares
    # add up to 1.8. So the slope's error is sqrt(1.8 / 2 / 5), and t is 4.303 for 2 degrees.
    climb, interval = rise(np.arange(4.0), np.array([0.0, 2, 1, 3]))
    margin = 3 * 4.303 * 0.18**0.5
    assert [climb, *interval] == pytest.approx([2.4, 2.4 - margin, 2.4 + margin], abs=1e-3)


@pytest.mark.parametrize("points", [4, 8, 20])
def test_a_curve_of_pure_noise_seldom_rises_or_falls(points):
    rng, alarms = np.random.default_rng(0), np.zeros(2)
    for _ in range(1000):
        curve = "return", np.arange(1.0, points + 1), rng.normal(size=points)
        run = SimpleNamespace(score=lambda x=curve: x, steps=points, settings={}, records={})
        run.folder, run.rivals = Path("run"), False
        alarms += [bool(check(Checks(run, None))) for check in (Checks._improving, Checks._fallen)]
    assert (alarms < 40).all(), alarms


def test_waits_and_returns_follow_the_clock():
    clock, marked = np.array([0, 1, 5, 6, 9]), np.array([0, 0, 1, 1, 0], bool)
    assert _wait(clock, marked) == 2  # of 5, 4, 0 and 0; nothing follows the last decision
    cut = Steps(clock[:3], np.array([1.0, 2, 4]), np.zeros(3, bool), np.array([0, 0, 16.0]), None)
    halves = np.array([0.5, 0.25])
    assert _discounted(cut, halves).tolist() == [4, 6, 16]  # 1 + 6/2, 2 + 16/4, the last value
    assert _discounted(cut._replace(terminated=[0, 0, 1]), halves).tolist() == [2.5, 3, 4]


def test_a_curve_has_no_two_rows_of_the_same_episodes_and_none_of_an_earlier_task():
    with et.Trainer(Cued, ppo(), num_envs=4, report_every=64, compile=False, out="run") as trainer:
        trainer.train(256)
        trainer.call_envs("close")
        trainer.train(576)
    # A row's return covers the latest tenth of the run, which at the end is over 64 steps.
    assert History(Path("run")).curve("return")[0].tolist() == [320, 384, 448, 512, 576, 704, 832]


@pytest.mark.parametrize("algorithm", [ppo(lr=0.03), dqn(lr=0.01)], ids=["ppo", "dqn"])
def test_a_run_that_solved_its_task_has_no_finding(algorithm):
    train(Cued, algorithm, 1536)
    found = diagnosed(Cued)
    assert not found.findings
    assert found.notes[0].startswith("No trouble showed in") and "a rule" in found.notes[1]


def test_a_run_without_an_update_is_told_so_and_nothing_else():
    (only,) = findings(Cued, dqn(learning_starts=5000), 64).values()
    assert (only.title, only.advice) == ("No update yet", "Train for at least 50,000 steps.")


@pytest.mark.parametrize("reward", [0, -1])
def test_no_reward(reward):
    found = findings(partial(Task, lambda task: reward), ppo(), 128)
    assert list(found) == [NO_REWARD] and f"was {4 * reward}." in found[NO_REWARD].evidence


@pytest.mark.parametrize(
    ("algorithm", "unit"),
    [(ppo(), 1024), (ppo(), 1 / 1024), (dqn(), 1)],
    ids=["big", "small", "dqn"],
)
def test_rewards_of_pure_chance_leave_it_like_random_with_an_idle_critic(algorithm, unit):
    found = findings(partial(Task, lottery, unit=unit), algorithm, 512)
    assert "The difference is 0 (0 to 0)" in found[LIKE_RANDOM].evidence
    assert "ten times as long" in found[LIKE_RANDOM].advice
    assert "Add to the observation" in found["A critic that explains nothing"].advice


def test_a_model_of_ones_own_is_told_to_standardise():
    class Raw(torch.nn.Module):
        def forward(self, batch):
            return batch["obs"]

    train(env := partial(Task, lottery), ppo(), 64, model=Raw)
    assert "normalize_obs=true" in diagnosed(env, model=Raw).findings[0].advice


@pytest.mark.parametrize("unit", [1024, 1 / 1024])
def test_still_improving(unit):
    env = partial(Task, last_action, actions=DIAL, unit=unit)
    found = findings(env, ppo(lr=2e-3, log_std=-3, gamma=0), 640)
    assert list(found) == ["Still improving"] and "1,920 steps" in found["Still improving"].advice


def test_worse_than_it_was():
    batches = []

    def sabotage(batch):
        batches.append(1)
        return batch | {"rewards": batch["rewards"] * (1 if len(batches) <= 8 else -1)}

    env = partial(Task, last_action, actions=DIAL)
    found = findings(env, ppo(lr=5e-3, log_std=-3, gamma=0), 1152, learner=[sabotage])
    assert re.search(r"lr=0.0005\. .* run/best", found["Worse than it was"].advice)


@pytest.mark.parametrize(
    ("space", "sign", "place"),
    [(DIAL, 1, "bound 10 "), (spaces.Box(0, np.inf, (1,)), -1, "bound 0 ")],
)
def test_actions_stuck_at_a_bound(space, sign, place):
    env = partial(Task, lambda task: sign * task.actions[-1], actions=space)
    found = findings(env, ppo(lr=0.05, gamma=0), 1024)
    assert f"{place}in 100% of its decisions" in found["Actions stuck at a bound"].evidence


def test_entropy_collapsed_before_the_prize_was_found():
    def pay(task):
        return 1000 if task.actions == [2] * 16 else task.actions[-1] == 0

    found = findings(
        partial(Task, pay, 16), ppo(lr=0.1, gamma=0.5, epochs=1, minibatch_size=8), 768
    )
    assert "one action whatever it observes" in found["Entropy collapsed"].evidence
    assert found["Entropy collapsed"].advice == "Train anew with entropy=0.01 and lr=0.01."


@pytest.mark.parametrize("gamma", [0.5, 0.99])
def test_a_horizon_that_gamma_cuts_short(gamma):
    env = partial(Task, lambda task: len(task.actions) == 21 and task.np_random.normal(), 21)
    short = findings(env, ppo(gamma=gamma), 256).get("A horizon that is too short")
    assert bool(short) == (gamma == 0.5)
    if short:  # the decisions wait for 20 steps down to 0, and 0.5 ** 10 is 0.001
        assert re.search(r"comes 10 .* weight of 0.001", short.evidence)
        assert short.advice == "Train anew with gamma=0.99."


def test_a_horizon_on_the_environments_clock():
    def shift(sim):
        for hour in range(3):
            sim.act("agent", np.float32([hour]), time=60.0 * hour)
        sim.reward("agent", sim.seed % 1000 + 1)
        sim.end("agent", np.float32([3]))

    algorithm = et.PPO(discount_by="time", horizon=10.0, rollout_steps=16, epochs=1, hidden=(8,))
    found = findings(et.Simulation(shift, LINE, spaces.Discrete(2)), algorithm, 64)
    short = found[
        "A horizon that is too short"
    ]  # the waits are 120, 60 and 0, and e ** -6 is 0.002
    assert re.search(r"comes 60 .* horizon=10 gives that a weight of 0.002", short.evidence)
    assert short.advice == "Train anew with horizon=120."


def test_a_short_horizon_among_dense_rewards_counts_only_beside_harm():
    title = "A horizon that is too short"
    assert title in findings(partial(Task, lottery, 21), ppo(gamma=0.5), 256)
    sound = partial(Task, lambda task: lottery(task) + task.actions[-1], 21)
    assert title not in findings(sound, ppo(gamma=0.5), 512, overwrite=True)


def test_greedy_play_far_below_sampling():
    env = partial(Task, lambda task: {*task.actions[-2:]} == {0, 1}, 16, spaces.Discrete(5))
    found = findings(env, ppo(gamma=0.5, lr=0.01), 1024)
    assert "is 0 when it is greedy" in found["Greedy play far below sampling"].evidence


def test_a_constraint_that_cannot_be_kept_is_found_and_excuses_a_low_return():
    class Dirty(Task):
        def step(self, action):
            return *super().step(action)[:4], {"smoke": 1}

    found = findings(partial(Dirty, lottery), ppo(), 64, constraints={"smoke": 0.5})
    assert list(found) == ["A constraint is not kept"]
    assert re.match("Its smoke was 1.* bound is 0.5", found["A constraint is not kept"].evidence)


def test_self_play_is_judged_against_random_and_its_steady_return_is_no_finding():
    train(Duel, ppo(lr=0.005), 128)
    found = diagnosed(Duel)
    assert not found.findings and "play against random" in found.notes[-2]
    assert "late progress, lost progress. In self-play, only" in found.notes[0]
    negated = [lambda batch: batch | {"rewards": -batch["rewards"]}]
    loser = findings(Duel, ppo(), 128, learner=negated, overwrite=True)
    assert "against a random opponent" in loser[LIKE_RANDOM].evidence


def test_random_play_takes_only_the_seats_that_learn():
    env = partial(Numbers, lambda own, others, seat: own + 100 * seat)
    seats = {"assign": {"a": "learner", "b": "fixed"}}
    assert LIKE_RANDOM not in findings(env, {"learner": ppo(), "fixed": "random"}, 128, **seats)


def test_an_offline_run_is_played_if_it_has_an_environment(cli):
    et.record(Cued, "data", 40, policy=lambda agent, obs: 2)
    train(None, et.BC(hidden=(8,), lr=0.02), 1024, dataset="data", num_envs=None)
    assert re.search("Not checked: play against random.*no environment", cli("inspect", "run"))
    assert LIKE_RANDOM in cli("inspect", "run", "--env", f"{__name__}:Cued")


def test_inspect_says_what_it_could_not_check_and_counts_seeds(cli):
    for seed, steps in enumerate([64, 128, 64]):
        train(Cued, dqn(learning_starts=100), steps, f"seeds/seed-{seed}", seed=seed)
    out = cli("inspect", "seeds")
    assert "No update yet, in 2 of 3 seeds (seed-0, seed-2). For seed-0:" in out
    out = cli("inspect", "seeds/seed-1")
    assert re.search(r"Not checked: play against random.*greedy play\. .*--env", out)
    assert "No trouble showed in: updates, rewards, the bounds of actions, entropy.\n" in out
    out = cli("inspect", "seeds/seed-1", "--env", f"{__name__}:Cued", "--seconds", 0)
    assert re.search("Not checked: play against random.*The time to play ran out", out)
    assert "are for a run" in cli("inspect", "CartPole-v1", "--seconds", 1, fails=True)


def test_an_environment_that_fails_or_never_ends_leaves_checks_unmade():
    train(Cued, ppo(), 64)
    assert "ZeroDivisionError" in diagnosed(partial(Task, lambda task: 1 / 0)).notes[0]
    assert "ran out" in diagnosed(partial(Task, lottery, None), 0.05).notes[0]


@pytest.mark.parametrize("seconds", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_the_runs_of_every_release_are_diagnosed(cli, seconds):
    runs = {each.parent for each in SAMPLES.rglob("checkpoint.json")} - {SAMPLES / "mixture-v3"}
    assert len(runs) > 25
    for run in sorted(runs):
        out = cli("inspect", run, "--seconds", seconds)
        assert "No trouble showed in: updates" in out and "raised" not in out, out
