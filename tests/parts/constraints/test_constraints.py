"""`constraints=`, from the price of a step to the best checkpoint and the reports."""

import functools
import json
import re

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.training.scores import _keeps_bounds
from everyturn.parts.evaluation.bounds import with_numbers
from tests.conformance import small, state_of
from tests.parts.compiling.test_one_call import Scramble, collector_of
from tests.toys import LINE, Crowd, Keep, Toy, counting

PPO = et.PPO(rollout_steps=64, epochs=1, hidden=(4,), minibatch_size=256)
SAC = et.SAC(hidden=(4,), batch_size=8, train_every=64, learning_starts=64, n_step=1)
PLAIN = {"compile": False, "num_envs": 4}
HERE = __name__


class Furnace(gymnasium.Env):
    """Power earns its square root, and is itself the heat. `extra` heat comes whatever is done."""

    observation_space, action_space = LINE, spaces.Box(0, 1, (1,))

    def __init__(self, euro=1.0, degree=1.0, length=4):
        self.euro, self.degree, self.length, self.extra = euro, degree, length, 0.0

    def add_heat(self, extra):
        self.extra = extra

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return counting(0), {}

    def step(self, action):
        self.t, power = self.t + 1, float(action[0])
        info = {"heat": (power + self.extra) * self.degree, "steps": 1}
        return counting(self.t), self.euro * power**0.5, False, self.t == self.length, info


class Pair(Crowd):
    """Each agent's `cost` is its action."""

    def step(self, actions):
        *rest, _ = super().step(actions)
        return *rest, {agent: {"cost": each} for agent, each in actions.items()}


def trained(algorithm, steps, bound=0.1, env=Furnace, **settings):
    trainer = et.Trainer(env, algorithm, **{"constraints": {"heat": bound}} | PLAIN | settings)
    return trainer, trainer.train(steps)


def price_of(trainer):
    return trainer._lagrangian.prices[0].amount


@pytest.mark.parametrize(("bound", "free"), [(0.1, 0.1), ({"per_episode": 0.4}, 0)])
def test_new_steps_pay_for_their_excess_and_returns_stay_the_environments_own(bound, free):
    trainer, _ = trained(PPO, 256, bound, learner=[seen := Keep()])
    price, row = price_of(trainer), trainer.train(256)
    heat = seen[-1]["info/heat"]
    assert price > 0
    np.testing.assert_allclose(seen[-1]["rewards"], heat**0.5 - price * (heat - free), atol=1e-5)
    assert row["return"] == pytest.approx(4 * np.mean(heat**0.5), rel=1e-4)


def test_replay_is_priced_again_also_after_a_resume_with_another_bound(tmp_path):
    def assert_priced(trainer, bound, steps):
        price = price_of(trainer)
        trainer.train(64)
        buffer = trainer._learners["policy"].sampler.buffer
        assert len(buffer) == steps
        heat, rewards = map(buffer.sample(2000).get, ("info/heat", "rewards"))
        np.testing.assert_allclose(rewards, heat**0.5 - price * (heat - bound), atol=1e-4)
        return price

    trainer, _ = trained(SAC, 320)
    first, _ = assert_priced(trainer, 0.1, 384), trainer.train(256)
    assert 0 < first != assert_priced(trainer, 0.1, 704)
    trainer.save(tmp_path)
    same = et.Trainer.load(tmp_path, env=Furnace)
    assert same._lagrangian.get_state() == trainer._lagrangian.get_state()
    other = et.Trainer.load(tmp_path, env=Furnace, constraints={"heat": 0.2})
    assert assert_priced(other, 0.2, 768) == price_of(trainer)
    for constraints in ({"steps": 1}, None):
        with pytest.raises(et.UsageError, match=r"stored under the constraints \['heat'\]"):
            et.Trainer.load(tmp_path, env=Furnace, constraints=constraints)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_units_do_not_matter(algorithm):
    plain, _ = trained(algorithm, 768, 0.125)
    scaled, _ = trained(algorithm, 768, 0.125 / 1024, env_args={"euro": 1024, "degree": 1 / 1024})
    assert price_of(scaled) == pytest.approx(2**20 * price_of(plain), rel=1e-3) != 0
    assert scaled.policy().act([0]) == pytest.approx(plain.policy().act([0]), abs=1e-3)


def test_a_bound_that_is_never_at_risk_changes_nothing():
    (free, _), (bound, row) = (trained(PPO, 768, constraints=x) for x in ({}, {"heat": 5}))
    torch.testing.assert_close(state_of(free), state_of(bound), atol=0, rtol=0)
    assert row["constraints"]["heat"]["kept"] and row["constraints"]["heat"]["multiplier"] == 0


def test_watching_and_the_length_of_a_call_change_nothing(tmp_path):
    watching = {"out": tmp_path, "report_every": 1, "eval_every": 700, "eval_episodes": 2}
    (plain, _), (watched, _) = trained(PPO, 1792), trained(PPO, 768, **watching)
    watched.train(1024)
    assert plain._lagrangian._checked == watched._lagrangian._checked == 1280
    torch.testing.assert_close(state_of(plain), state_of(watched), atol=0, rtol=0)


def test_the_result_is_that_of_the_served_policy_in_the_task_of_training():
    trainer = et.Trainer(
        Furnace, PPO, constraints={"heat": 0.1, "steps": {"per_episode": 4}}, **PLAIN
    )
    trainer.call_envs("add_heat", 2.0)
    found = trainer.train(5000, lambda *_: True)["constraints"]
    served = np.mean([trainer.policy().act([t]) for t in range(4)])
    assert found["heat"]["mean"] == pytest.approx(2 + served)
    assert found["heat"]["env_steps"] == trainer._metrics.env_steps < 5000
    assert (found["heat"]["kept"], found["heat"]["ever_kept"]) == (False, False)
    assert found["steps"]["mean"] == 4 and found["steps"]["kept"]


def test_a_mean_over_steps_is_checked_where_episodes_never_end():
    trainer, row = trained(PPO, 256, 2, env_args={"length": -1})
    served = np.mean([trainer.policy().act([t]) for t in range(1000)])
    assert row["constraints"]["heat"]["mean"] == pytest.approx(served)


def test_the_command_line_says_what_was_kept_and_calls_only_that_best(cli, tmp_path):
    env, out = f"{HERE}:Furnace", tmp_path / "run"
    quick = ["--steps", 64, "--set", "compile=false", "--set", "epochs=1"]
    text = cli("train", env, "--out", out, *quick, "--set", "constraints.heat.per_episode=4")
    assert "keeps the bound of 4 on heat per episode" in text and str(out / "best") in text
    mean = json.loads((out / "metrics.jsonl").read_text())["constraints"]["heat"]["mean"]
    shown = re.findall(r"steps/s .*  heat (\S+)", text)  # by the progress bar
    assert [*map(float, shown)] == pytest.approx([mean], rel=1e-3)
    text = cli("resume", out, "--env", env, "--steps", 64, "--set", "constraints.steps=0.5")
    assert "keeps the bound of 4" in text and "breaks the bound of 0.5 on steps per step" in text
    assert "No check of this run has kept it" in text and "No checkpoint is called best" in text
    assert not (out / "best").exists() and (out / "earlier-best-1" / "checkpoint.json").exists()
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["constraints"]["steps"]["ever_kept"] is False
    assert "breaks the bound of 0.5" in cli("eval", out, "--env", env, "--episodes", 2)
    text = cli(
        "compare", "random", out, "--env", env, "--episodes", 2, "--set", "constraints.steps=1"
    )
    assert "constraints/steps" in text and "random keeps the bound of 1 on steps" in text


def test_tuning_counts_a_broken_bound_as_the_worst_score(cli):
    quick = ["--steps", 16, "--trials", 1, "--episodes", 1, "--set", "compile=false"]
    text = cli("tune", f"{HERE}:Furnace", *quick, "--set", "constraints.steps=0")
    assert "Trial 0: breaks a constraint" in text


def test_a_higher_return_that_breaks_the_bound_is_not_best_and_stops_nothing(tmp_path):
    settings = {"out": tmp_path, "eval_every": 256, "eval_episodes": 2, "stop_at": 3.9}
    trainer = et.Trainer(Furnace, PPO, constraints={"heat": 0.8}, **PLAIN, **settings)
    rows, actor = [], trainer._builder.policies["policy"].network.actor

    def overheat(_, row):
        rows.append(row["evaluation"])
        with torch.no_grad():
            [*actor.parameters()][-1].fill_(5)  # the last bias

    trainer.train(768, overheat)
    assert [x["constraints"]["heat"]["kept"] for x in rows] == [True, False, False]
    assert rows[0]["return"] < 3.9 < rows[1]["return"]
    assert et.Trainer.load(tmp_path / "best", env=Furnace)._metrics.env_steps == 256


@pytest.mark.parametrize(
    ("mean", "interval", "step", "last", "allowed"),
    [
        (1.0, [0.5, 1.5], 9, False, True),
        (1.9, [1.5, 2.3], 9, False, False),
        (1.9, [1.5, 2.3], 9, True, True),
        (2.1, [1.5, 2.7], 9, True, False),
        (1.0, [0.5, 1.5], 8, False, False),  # that was an earlier policy
    ],
)
def test_an_earlier_policy_needs_an_interval_under_the_bound(mean, interval, step, last, allowed):
    found = {"bound": 2, "mean": mean, "interval": interval, "kept": mean <= 2, "env_steps": step}
    assert _keeps_bounds({"env_steps": 9, "constraints": {"x": found}}, last) == allowed


def test_a_mean_over_steps_weighs_long_episodes_more():
    class Uneven(Toy):
        def reset(self, *, seed=None, options=None):
            self.length = 1 + 2 * (seed % 2)
            return super().reset(seed=seed)

    env = functools.partial(Uneven, info=lambda t: {"t": t, "again": t, "tenth": 0.1})
    bounds = {"t": 1, "again": {"per_episode": 6}, "tenth": 0.1}
    report = et.evaluate(env, "random", 30, constraints=bounds)
    long = report["episode_returns"].count(
        3
    )  # whose numbers sum to 1 + 2 + 3, and the others' to 1
    t, again, tenth = report["constraints"].values()
    assert 0 < long < 30
    assert t["mean"] == pytest.approx((30 + 5 * long) / (30 + 2 * long))
    assert again["mean"] == pytest.approx((30 + 5 * long) / 30)
    assert t["interval"][0] < t["mean"] < t["interval"][1]
    assert [x["kept"] for x in (t, again, tenth)] == [False, True, True]


def test_a_report_counts_the_judged_agents_alone_and_every_seed_must_keep_a_bound():
    idle, busy, bounds = (lambda *_: 0), (lambda *_: 1), {"cost": {"per_episode": 3}}
    table = et.compare(Pair, {"idle": idle, "both": [idle, busy]}, 4, busy, constraints=bounds)
    one, two = (row["constraints"]["cost"] for row in table.values())
    assert (one["mean"], one["kept"], two["mean"], two["kept"]) == (0, True, 2, False)
    assert "1 of its 2 seeds keep it" in str(table)
    with pytest.raises(et.UsageError, match="Unknown argument 'constraints'"):
        et.payoffs(Pair, [idle, busy], constraints=bounds)
    assert et.evaluate(Pair, busy, 2, constraints=bounds)["constraints"]["cost"]["mean"] == 4


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ({"a": PPO, "b": et.DQN(hidden=(4,), train_every=64, learning_starts=64)}, {}),
        (et.QMIX(hidden=(4,), train_every=64, learning_starts=64), {"teams": "all"}),
    ],
)
def test_several_policies_and_teams_pay_one_price(algorithm, settings):
    trainer, _ = trained(algorithm, 512, env=Pair, constraints={"cost": 0}, **settings)
    price, _ = price_of(trainer), trainer.train(4)
    steps = [*trainer._learners.values()][-1].sampler.buffer.sample(200)
    assert price > 0 and steps["actions"].any()
    np.testing.assert_allclose(steps["rewards"], (1 - price) * steps["actions"], rtol=1e-5)


def test_a_missing_key_is_an_error_at_the_first_step():
    made = []
    env = lambda: made.append(Toy(info=lambda t: {"heat": 1})) or made[-1]  # noqa: E731
    trainer = et.Trainer(env, PPO, constraints={"haet": 1})
    with pytest.raises(et.UsageError, match=r"constraint on 'info/haet'.*step 0.*mean 'heat'"):
        trainer.train(10_000)
    assert sum(len(each.got) for each in made) == 1


def test_an_end_without_an_observation_does_not_count_the_last_number_twice():
    def shift(sim, last):
        sim.act("clerk", counting(0))
        sim.act("clerk", counting(1), info={"cost": 5})
        sim.end("clerk", info=last)

    def cost(last):
        env = et.Simulation(lambda sim: shift(sim, last), LINE, spaces.Discrete(2))
        report = et.evaluate(env, "random", 2, constraints={"cost": {"per_episode": 9}})
        return report["constraints"]["cost"]["mean"]

    assert cost({"cost": 1}) == 6
    with pytest.raises(et.UsageError, match="step 1 of agent 'clerk' has none"):
        cost(None)


class Keeper(et.PPO):
    def data(self):
        return tk.Sampler()


@pytest.mark.parametrize(
    ("algorithm", "settings", "text"),
    [
        (PPO, {"constraints": 0.1}, "is a dict from keys of info"),
        (PPO, {"constraints": {"heat": "low"}}, "cannot be"),
        (PPO, {"constraints": {"heat": float("nan")}}, "cannot be"),
        (PPO, {"constraints": {"heat": {"episode": 1}}}, "per_episode"),
        (PPO, {"views": {"paid": et.View("rewards", shift=-1)}}, "a view of"),
        (PPO, {"learner": et.OnEpisodes(list)}, "OnEpisodes"),
        (et.BC(), {"dataset": "data", "num_envs": None}, "go with dataset="),
        (et.SAC(hindsight=0.5), {}, "hindsight"),
        (et.AlphaZero(), {}, "search"),
        (Keeper(), {}, "a sampler other than"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, settings, text):
    with pytest.raises(et.UsageError, match=text):
        trained(algorithm, 1, **settings)


def test_a_compiled_simulator_gives_the_same_numbers_in_one_call():
    """With OnEpisodes, the infos are dicts. Its agents often end without observing."""

    def numbers(collector, ticks):
        (log,) = collector.sample(ticks).logs
        return with_numbers(log, ["total"]).extras["info/total"][log.in_order(log.closed())]

    settings = {"env": Scramble, "algorithm": small(et.PPO), "num_envs": 3}
    bounded = [et.Trainer(**settings, compile=x, constraints={"total": 1}) for x in (False, True)]
    trainers = et.Trainer(**settings, compile=False, learner=et.OnEpisodes(list)), *bounded
    for ticks in (2, 40, 17):
        dicts, records, quick = (numbers(collector_of(each), ticks) for each in trainers)
        assert dicts.tolist() == records.tolist() == quick.tolist()
    assert dicts.any() and collector_of(trainers[2])._rollouts
    with pytest.raises(et.UsageError, match=r"'info/totl'.*mean 'total'"):
        et.Trainer(**settings, constraints={"totl": 1}).train(500)


def test_compiled_ticks_and_replay_learn_as_the_plain_ones():
    (plain, _), (quick, _) = (trained(SAC, 704, compile=each) for each in (False, True))
    assert quick._learners["policy"].sampler._compiled and price_of(quick) > 0
    torch.testing.assert_close(state_of(plain), state_of(quick), atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [et.PPO, et.SAC])
def test_the_served_policy_ends_near_the_bound(kind):
    """Without it, the heat goes to 1. So short a run may aim a quarter under it, or still swing."""
    steps, most = (60_000, 0.31) if kind is et.PPO else (12_000, 0.36)
    with et.Trainer(Furnace, kind(gamma=0.5), budget=steps, constraints={"heat": 0.3}) as trainer:
        assert 0.2 < trainer.train(steps)["constraints"]["heat"]["mean"] < most
