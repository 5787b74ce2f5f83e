"""A simulator that keeps its own loop gives the steps that it would give through `step()`."""

import copy
import gc
import math
import traceback

import numpy as np
import pytest
import simpy
from greenlet import greenlet
from gymnasium import spaces

import everyturn as et
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.errors import EnvError
from everyturn.parts.adapters.calls import Calls
from tests.schedules import ACTIONS, Schedule, Schedules, TimedSchedule, check_timed_row, keys_of
from tests.toys import LINE, QUICK

CHOICE = spaces.Discrete(3)


def own_loop(sim, env):
    """One episode of a `Schedule`, told by calls."""
    obs, infos = env.reset(seed=sim.seed)
    terminateds, truncateds, playing = {}, {}, set()
    while True:
        now, over = env.clock_time(), terminateds.get("__all__") or truncateds.get("__all__")
        for agent in sorted(playing | obs.keys()):
            own = terminateds.get(agent) or truncateds.get(agent)
            if own or over:
                truncated = not terminateds.get(agent if own else "__all__")
                sim.end(
                    agent,
                    obs.pop(agent, None),
                    truncated=truncated,
                    info=infos.get(agent),
                    time=now,
                )
                playing.discard(agent)
        if not obs:
            return
        playing |= obs.keys()
        masks = {agent: infos[agent]["action_mask"] for agent in obs if infos[agent]}
        actions = sim.act_all(obs, masks=masks, time=now)
        obs, rewards, terminateds, truncateds, infos = env.step(actions)
        for agent, reward in rewards.items():
            sim.reward(agent, reward, time=env.clock_time())


@pytest.mark.parametrize("seed", range(8))
def test_the_random_schedules_give_the_steps_of_their_ledger(seed):
    kind = [{}, {"nested": True}, {"masks": "info"}, {"nested": True, "masks": "obs"}][seed % 4]
    envs, late = Schedules(seed, TimedSchedule, mixed_flags=True, **kind), seed < 4
    both = Schedule(**kind).get_observation_space(None), spaces.Discrete(ACTIONS)
    simulation = et.Simulation(own_loop, *both)
    runner = et.Runner(lambda: simulation(env=envs()), None, 3, seed, late_rewards=late)
    buffer, delivered = et.ReplayBuffer(9999), set()
    for length in (1, 1, 2, 5, 30, 3):
        buffer.add(rollout := runner.sample(length))
        keys, ledger = keys_of(rollout.batch()), envs.ledger(late)
        assert sorted(keys) == sorted(ledger.keys() - delivered)
        delivered.update(keys)
    batch = buffer.sample(400, 2, discount_by="time", horizon=3.0)
    assert len(delivered) > 60
    for row, key in enumerate(keys_of(batch)):
        check_timed_row(batch, row, ledger[key], 3.0, 2)


def test_rewards_and_ends_count_at_their_own_times():
    def episode(sim):
        sim.reward("a", 100)  # before its first decision
        sim.act_all({"a": [0], "b": [1]}, time=10)
        sim.reward("a", 1)
        sim.reward("a", 8, time=11)
        sim.reward("a", -9, time=12)  # the sum is 0
        sim.end("a", [5], truncated=True, time=13)
        sim.reward("a", 32, time=15)  # after its end
        sim.reward("b", 32)
        sim.act("b", [2], time=16)
        sim.end(info={"made": 7})

    rollout = et.Runner(et.Simulation(episode, LINE, CHOICE)).sample(2)
    (buffer := et.ReplayBuffer()).add(rollout)
    batch = buffer.sample(99, discount_by="time", horizon=1 / math.log(2))
    found = np.unique([batch["obs"][:, 0], batch["rewards"], batch["discounts"]], axis=1)
    np.testing.assert_allclose(found.T, [[0, 1 + 4 - 9 / 4 + 1, 1 / 8], [1, 1, 1 / 64], [2, 0, 0]])
    (result,) = rollout._results
    assert (result.returns, result.elapsed, result.numbers) == ({"a": 132, "b": 32}, 6, {"made": 7})


def desks(sim, closing=4.0, notes=None):
    """Two SimPy processes decide at their own pace, and are paid their actions."""
    env = simpy.Environment()

    def desk(name, pace):
        while True:
            action = sim.act(name, [env.now], mask=[name == "slow", 1, 1], time=env.now)
            yield env.timeout(pace)
            sim.reward(name, action, time=env.now)
            if notes is not None:
                notes.append((name, action))

    env.process(desk("quick", 1.0)), env.process(desk("slow", 1.5))
    env.run(until=closing)
    sim.end(truncated=True, time=env.now)
    return env.now


DESKS = et.Simulation(desks, LINE, CHOICE)


def test_simpy_processes_ask_for_decisions():
    batch = et.Runner(DESKS, num_envs=2).sample(7).batch()
    assert batch["agent_id"].tolist() == (["quick"] * 4 + ["slow"] * 3) * 2
    assert batch["elapsed"].tolist() == [1, 1, 1, 1, 1.5, 1.5, 1] * 2
    assert (batch["rewards"] == batch["actions"] * ~batch["truncateds"]).all()
    assert (batch["actions"][batch["agent_id"] == "quick"] > 0).all()


@pytest.mark.parametrize("kind", [Schedules(masks="info"), Schedules(1, TimedSchedule), DESKS])
def test_the_quick_paths_give_the_steps_of_the_plain_ones(kind, monkeypatch):
    def steps():
        runner = et.Runner(copy.deepcopy(kind), None, 2, late_rewards=False)
        (buffer := et.ReplayBuffer(999)).add(runner.sample(100))
        timed = {"discount_by": "time", "horizon": 3.0} if kind is DESKS else {}
        return dict(buffer.sample(200, 2, **timed))

    ticks, usual = [], SlottedEnvs._usual
    monkeypatch.setattr(SlottedEnvs, "_usual", lambda *x: ticks.append(usual(*x)) or ticks[-1])
    quick = steps()
    monkeypatch.setattr(SlottedEnvs, "_usual", lambda *_: None)
    monkeypatch.setattr(
        Calls, "ask_one", lambda self, who, *x: self.ask(*({who: y} for y in x[:3]), x[3])
    )
    assert any(ticks) and not all(ticks)
    np.testing.assert_equal(quick, steps())


def test_a_simulator_may_ask_from_greenlets_of_its_own():
    def nested(sim):
        for step in range(2):
            sim.reward("a", greenlet(sim.act).switch("a", [step]))
        sim.end()

    batch = et.Runner(et.Simulation(nested, LINE, CHOICE)).sample(6).batch()
    assert batch["t"].tolist() == [0, 1] * 3
    assert batch["rewards"].tolist() == batch["actions"].tolist()
    assert "elapsed" not in batch


def test_each_episode_has_a_seed_that_follows_from_the_runs():
    def seeds(seed):
        found = []
        env = et.Simulation(lambda sim: (found.append(sim.seed), desks(sim)), LINE, CHOICE)
        et.Runner(env, num_envs=2, seed=seed).sample(21)
        return found

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 16


def test_spaces_by_agent_teams_and_subprocesses():
    def pair(sim):
        actions = sim.act_all({"saw": [0], "drill": 1}, time=0)
        sim.reward("saw", actions["saw"] + actions["drill"].shape[0], time=2)
        sim.end()

    env = et.Simulation(
        pair, {"saw": LINE, "drill": CHOICE}, {"saw": CHOICE, "drill": spaces.Box(0, 1, (2,))}
    )
    algorithm = et.PPO(**QUICK, central_critic=True, discount_by="time", horizon=1)
    with et.Trainer(env, algorithm, teams="all", num_envs=2, processes=1, compile=False) as trainer:
        row = trainer.train(32)
    assert len(row["policies"]) == 2
    assert 1 <= row["return"] == 2 * row["return_per_time"] <= 2


def test_the_function_runs_on_a_loaded_policy_as_in_evaluation(tmp_path):
    def both(sim, notes):
        for step in range(3):
            notes.append(actions := sim.act_all({"a": [step], "b": [-step]}))
            sim.reward("a", 5.0 * actions["b"] - 5)
            notes.append(sim.act("a", [9], mask=[step != 0, step != 1, step != 2]))
        sim.end()
        return "done"

    def masked(sim, notes):
        act_all = sim.act_all
        sim.act_all = lambda obs: act_all(obs, masks=dict.fromkeys(obs, (1, 1, 1)))
        return both(sim, notes)

    env, views = et.Simulation(masked, LINE, CHOICE), {"paid": et.View("rewards", shift=-1)}
    trainer = et.Trainer(env, et.PPO(**QUICK), env_args={"notes": []}, views=views, compile=False)
    trainer.train(128)
    trainer.save(tmp_path)
    policy, played, served = et.load_policy(tmp_path, stochastic=False), [], []
    et.evaluate(env(notes=played), policy, episodes=1, explore=False)
    assert (
        env.run(policy, notes=served) == env.run({"a": policy, "b": policy}, notes=served) == "done"
    )
    assert served == played[:6] * 2


def test_the_command_line_trains_evaluates_and_records(cli):
    env, time = f"{__name__}:DESKS", ("--set", "discount_by=time", "--set", "horizon=2")
    cli("train", env, "--steps", 64, "--out", "run", "--env-arg", "closing=2.0", *time)
    assert "return per time" in cli("eval", "run", "--env", env, "--episodes", 2)
    dataset = et.record(DESKS, "data", 2, policy=et.load_policy("run"))
    assert et.to_batch(dataset)["elapsed"].sum() == 2 * 2 * 4


def test_an_exception_shows_the_users_own_traceback():
    def faulty(sim):
        sim.act("a", [0])
        return {}["no such machine"]

    with pytest.raises(KeyError) as caught:
        et.Runner(et.Simulation(faulty, LINE, CHOICE)).sample(1)
    assert traceback.extract_tb(caught.tb)[-1].line == 'return {}["no such machine"]'


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (lambda sim: None, r"the steps of \['a'\] are still open. Call sim.end"),
        (lambda sim: sim.act("a", [0], time=4), "The clock ran backward, from 5.0 to 4.0"),
        (lambda sim: sim.reward("a", 1, time=math.nan), "time is nan"),
        (lambda sim: sim.reward("a", math.inf), "For agent 'a', the reward is inf"),
        (lambda sim: (sim.end("a"), sim.act("a", [0])), "Agent 'a' has ended"),
        (lambda sim: (sim.end("a"), sim.end("a")), "Agent 'a' has ended already"),
        (lambda sim: sim.end("b"), "Agent 'b' has not acted"),
        (lambda sim: sim.act("a", [0, 1]), "Agent 'a' at step 1 of its episode: obs has shape"),
        (lambda sim: sim.act_all({"a": [0]}, masks={"b": [1]}), "Agent 'b' has a mask"),
    ],
)
def test_a_wrong_call_is_named(then, message):
    env = et.Simulation(lambda sim: (sim.act("a", [0], time=5), then(sim)), LINE, CHOICE)
    with pytest.raises(EnvError, match=message):
        et.Runner(env).sample(1)


def test_a_simpy_process_is_not_taken_for_the_function():
    with pytest.raises(et.UsageError, match=r"the one that calls env.run\(\)"):
        et.Simulation(lambda sim: (yield), LINE, CHOICE)


@pytest.mark.parametrize("dropped", [False, True])
def test_closing_unwinds_the_suspended_functions(dropped):
    unwound = []

    def guarded(sim):
        try:
            desks(sim)
        finally:
            unwound.append(sim.seed)

    runner = et.Runner(et.Simulation(guarded, LINE, CHOICE), num_envs=3)
    runner.sample(0)
    assert not unwound
    if dropped:
        del runner
        gc.collect()
    else:
        runner.close()
    assert len(unwound) == 3
