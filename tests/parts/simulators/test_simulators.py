"""Compiled simulators. Each class costs seconds to compile, so a few of them cover many cases."""

import ctypes
import math
import random
from contextlib import closing
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.collecting.actors import PerSpaces, RandomActor
from everyturn.core.collecting.collector import Collector
from everyturn.core.envs.ids import factory_of
from everyturn.core.envs.methods import MethodCall
from everyturn.errors import EnvError
from everyturn.parts.search.making import simulator_of
from everyturn.parts.simulators import compiling
from everyturn.parts.simulators.envs import CompiledEnvs
from everyturn.parts.simulators.program import SWITCH, Program

PRICES = [1.5, 2, 4]
STEP_FORM = r"step\(\) must return \(reward, terminated\) or"


def cost_of(units, fee=0.25):
    return PRICES[units] + fee


@et.compiled
class Market:
    """Three agents take turns. "c" joins late, "b" leaves early, and nobody acts on day 4."""

    day: int
    cash: np.ndarray
    luck: float

    possible_agents = ("a", "b", "c")
    max_episode_steps = 9
    observation_space = spaces.Dict(
        {
            "cash": spaces.Box(-np.inf, np.inf, (3,)),
            "time": spaces.Tuple([spaces.Discrete(10), spaces.MultiDiscrete([2, 3], start=[0, 1])]),
            "luck": spaces.Box(-np.inf, np.inf, (), np.float64),
        }
    )
    action_space = spaces.Dict({"buy": spaces.Discrete(3), "tip": spaces.Box(0, 1, (2,))})

    def __init__(self, bonus=0.5):
        self.cash, self.bonus = np.zeros(3, np.float32), bonus
        self.odds = {"rain": (0.25, 0.75)}

    def reset(self, rng):
        self.cash = rng.uniform(5, high=6, size=3)

    @property
    def weather(self):
        return self.day % 2

    def step(self, actions, rng):
        for agent in range(3):
            self.cash[agent] -= cost_of(actions["buy"][agent]) * actions["tip"][agent, 1]
        rng.shuffle(self.cash)
        self.cash = self.cash[::-1]
        self.luck = rng.poisson(40) + rng.normal() + rng.choice(2, p=self.odds["rain"])
        self.day += 1
        return (self.bonus, 1, 10 * (self.day == 1)), (False, self.day == 5, False)

    def observes(self, agent):
        return self.day != 4 and (agent == 2 if self.day == 2 else agent == self.day % 2)

    def observation(self, agent):
        time = self.day, (self.weather, 1 + agent)
        return {"time": time, "cash": self.cash, "luck": self.luck}

    def action_mask(self, agent):
        return {"buy": (True, self.weather, agent == 0), "tip": None}

    def info(self, agent):
        return {"day": self.day, "seat": agent}

    def global_state(self):
        return self.cash, self.day

    def pay(self, bonus):
        self.bonus = bonus


@et.compiled
class Faulty:
    """It makes the mistake number `fault` when its clock reaches 3."""

    clock: int
    seen: np.ndarray
    whole: int

    observation_space = spaces.Dict({"x": spaces.Discrete(5), "action_mask": spaces.MultiBinary(2)})
    action_space = spaces.Discrete(2)

    def __init__(self, fault=0):
        self.fault, self.seen = fault, np.zeros(2)

    def reset(self, rng):
        pass

    def fails(self, fault):
        return self.fault == fault and self.clock == 3

    def step(self, action, rng):
        self.clock += 1
        self.seen[2 * self.fails(1)] = math.nan if self.fails(2) else 1
        if self.fails(3):
            raise ValueError("the stock is negative")
        while self.fails(4):
            self.whole = 1 - self.whole
        self.whole = 1 / (1 + self.fails(5)) + 1 // (1 - self.fails(6))
        return math.inf if self.fails(7) else math.nan if self.fails(10) else 0.0, False

    def observation(self):
        return {"x": 5 * self.fails(8), "action_mask": (0, not self.fails(9))}


def collector_of(env, size=3, args=None, **options):
    mapping, seed = PerSpaces(lambda x: RandomActor("random", x)), np.random.SeedSequence(0)
    return closing(Collector(factory_of(env, args), lambda *_: mapping, size, seed, **options))


def test_machine_code_and_python_give_the_same_steps(monkeypatch):
    def sampled():
        with collector_of(Market, state=True) as collector:
            rollout = collector.sample(25)
        batch, returns = rollout.batch(), [x.returns for x in rollout._results]
        batch |= {name: np.asarray(batch[name]) for name in ("global_state", "new_global_state")}
        return bool(collector.envs.frames), batch, returns

    compiled = sampled()
    monkeypatch.setenv(SWITCH, "1")
    uncompiled = sampled()
    assert (compiled[0], uncompiled[0]) == (True, False)
    np.testing.assert_equal(compiled[1], uncompiled[1])
    assert compiled[2] == uncompiled[2]


def test_agents_join_wait_and_leave():
    with collector_of(Market, 1) as collector:
        rollout = collector.sample(6)  # and days 4, 5 and 7, on which nobody acts
    (result,), batch = rollout._results, rollout.batch()
    assert result.returns == {"a": 4.5, "b": 9, "c": 10}
    assert [x[1:] for x in rollout._uncredited] == [("b", 1, 1), ("c", 1, 10)]
    days = {x: sorted(batch["obs"]["time"][0][batch["agent_id"] == x]) for x in "abc"}
    assert days == {"a": [0, 6, 8], "b": [1, 3], "c": [2]}
    assert set(batch["agent_id"][batch["terminateds"]]) == {"b"}
    assert set(batch["agent_id"][batch["truncateds"]]) == {"a", "c"}
    odd, first = batch["obs"]["time"][0] % 2, batch["agent_id"] == "a"
    np.testing.assert_array_equal(batch["action_mask"], np.stack([odd | 1, odd, first], 1))


def test_frames_and_ticks_take_turns():
    def through_frames(envs):
        frames = envs.frames
        step = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(frames.step)
        assert [step(frames.records[i:].ctypes.data, frames.constants) for i in (0, 1)] == [0, 0]

    both, every = [CompiledEnvs(Market(), 2, True) for _ in range(2)], np.arange(2)
    for envs in both:
        envs.reset(lambda env: env)
    for _ in range(2):
        through_frames(both[0])
        both[1].step(every, [])
    records = both[0].frames.records
    assert records.tobytes() == both[1].frames.records.tobytes()
    assert both[0].frames.number_names == ("day", "seat")
    assert records["numbers"][0].tolist() == [[2, 0], [2, 1], [2, 2]]
    assert records["observes"][0].tolist() == [False, False, True]
    assert records["global_state"][0].tolist() == [*records["obs0"][0, 2], 2]
    assert not both[0].step(every, []).joined  # "b" observes again, and joined through the frames


def test_an_episodes_seed_follows_from_its_number_or_is_given():
    def starts(size, **options):
        with collector_of("everyturn:pendulum", size, {"max_episode_steps": 1}, **options) as each:
            return sorted(each.sample(12 // size).batch()["obs"].tolist())

    assert starts(1) == starts(3) == starts(12)
    assert len(np.unique(starts(3), axis=0)) == 12
    explicit = {"episode_seed": lambda number: number % 5}
    assert starts(1, **explicit) == starts(4, **explicit)
    assert len(np.unique(starts(4, **explicit), axis=0)) == 5


def test_a_call_changes_constants_and_reads_the_copies():
    with collector_of(Market, 2) as collector:
        collector.advance(1)
        code = collector.envs.frames.step
        collector.call(MethodCall("pay", (7.0,), {}))
        assert collector.envs.frames.step == code
        collector.advance(1)
        assert collector.envs.records["rewards"][:, 0].tolist() == [7, 7]
        assert [each.day for each in collector.envs.objects[0].copies] == [2, 2]


def test_a_run_trains_evaluates_records_and_resumes(tmp_path):
    algorithm = et.PPO(rollout_steps=16, epochs=1, hidden=(8,), central_critic=True)
    with et.Trainer(Market, algorithm, num_envs=2, out=tmp_path / "run") as trainer:
        assert trainer.train(64)["info"]["seat"] == 1
        assert trainer.evaluate(3) == trainer.evaluate(3)
    with et.Trainer.load(tmp_path / "run", env=Market) as again:
        assert again.train(32)["env_steps"] == 96
    et.record("everyturn:cartpole", tmp_path / "data", episodes=2)
    assert len(list(et.read_dataset(tmp_path / "data"))) == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, r"IndexError: index 2 is out of bounds(.|\n)*self.seen\[2 \* self.fails\(1\)\]"),
        (2, r"self.seen holds NaN.\n.*\n    def step"),
        (3, r"ValueError: the stock is negative(.|\n)*raise ValueError"),
        (4, r"the while loop at line \d+ of .*test_simulators.py did not end"),
        (5, r"self.whole is 1.5, not a whole number(.|\n)*self.whole = 1 /"),
        (6, "ZeroDivisionError"),
        (7, r"the reward from step\(\) is infinity"),
        (8, r"obs\['x'\] is 5, which is outside 0 to 4.\n.*\n    def observation"),
        (9, "allows no legal action"),
        (10, r"the reward from step\(\) is NaN.\n.*test_simulators.py., line \d+\n    def step"),
    ],
)
def test_a_failure_names_the_copy_the_step_and_the_cause(fault, message):
    with collector_of(Faulty, args={"fault": fault}) as collector:
        collector.advance(1)
        collector.envs.objects[0].copies[1].clock = 2
        with pytest.raises(
            EnvError, match=f"Faulty in copy 1 at step 2 of its episode: .*{message}"
        ):
            collector.advance(1)
        assert len(collector.sample(1).batch()["rewards"]) == 6  # of before, and of new episodes


class Plain:
    x: float
    observation_space, action_space = spaces.Box(0, 1), spaces.Discrete(2)
    table, settings, dice = np.zeros(2), Path(), random.Random()

    def reset(self, rng):
        pass

    def step(self, action, rng):
        return 0, False

    def observation(self):
        return self.x


def unannotated(self, rng):
    self.y = 1


def into_a_table(self, rng):
    self.table[0] = 1


def misspelt(self, rng):
    self.x = rng.unifrom()


def unseeded(self, rng):
    self.x = np.random.rand()


def gymnasiums_generator(self, rng):
    self.x = self.np_random.gamma(2.0)


def own_generator(self, rng):
    self.x = self.dice.random()


def an_object(self, rng):
    self.x = self.settings.x


def recursive(self, rng):
    self.reset(rng)


def in_a_helper(self, rng):
    self.x = clipped(2.0)


def clipped(x):
    return np.clip(x, 0, 1) + np.fromstring("1")


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        (unannotated, r"annotate it in the class, as y: float(.|\n)*self.y = 1"),
        (into_a_table, r"That array is a constant(.|\n)*self.table\[0\] = 1"),
        (misspelt, r"Did you mean 'uniform'(.|\n)*rng.unifrom"),
        (unseeded, r"Draw from rng(.|\n)*np.random.rand"),
        (gymnasiums_generator, r"no self.np_random. Draw from rng(.|\n)*self.np_random.gamma"),
        (own_generator, r"Draw from rng(.|\n)*self.dice.random"),
        (an_object, r"cannot read self.settings, which is a .*Path(.|\n)*self.settings.x"),
        (recursive, r"cannot call itself(.|\n)*self.reset\(rng\)"),
        (in_a_helper, r"line \d+\n    return np.clip"),
    ],
)
def test_code_that_cannot_be_compiled_is_shown_with_advice(reset, message):
    with pytest.raises(EnvError, match=f"Mine cannot be compiled(.|\n)*{message}"):
        et.Runner(et.compiled(type("Mine", (Plain,), {"reset": reset})))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, action: 0}, r"needs the method step\(self, action, rng\)"),
        (
            {
                "action_space": spaces.Tuple([spaces.Discrete(2)] * 2),
                "action_mask": lambda self: ((1, 1), None),
            },
            "None for a discrete part",
        ),
        ({"action_masks": lambda self: 0}, "Call it action_mask"),
        ({"action_mask": lambda self: (1, 1, 1)}, "has 3 entries, but the action needs 2"),
        ({"info": lambda self: 0}, "not a dict of numbers"),
        ({"observation_space": spaces.Text(3)}, "cannot have the space Text"),
        ({"possible_agents": {"red": ["a"]}}, "write an et.ArrayEnv"),
        ({"__annotations__": {"table": np.ndarray}}, "__init__ must give its shape"),
        ({"observation": lambda self: (1, 2)}, r"obs has shape \(2,\), but needs \(1,\)"),
        ({"step": lambda self, action, rng: 1.0}, STEP_FORM),
        ({"step": lambda self, action, rng: (0, 2)}, r"terminated from step\(\) is 2, not True"),
        ({"step": lambda self, action: 0}, STEP_FORM),
        ({"reset": lambda self, seed=None, options=None: 0}, r"reset\(self, rng\).*return nothing"),
        ({"reset": lambda self, *, seed=None: 0}, r"reset\(self, rng\).*return nothing"),
        ({"reset": gymnasiums_generator}, r"Draw from rng(.|\n)*self.np_random.gamma"),
    ],
)
def test_a_class_of_the_wrong_form_is_refused(members, message, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    with pytest.raises(EnvError, match=message):
        et.Runner(et.compiled(type("Mine", (Plain,), members))).sample(1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda self, action, rng: (self.x, 1.0, False, False, {})}, STEP_FORM),
        # This compiles, and its first three values would pass for a reward and two flags.
        ({"step": lambda self, action, rng: (self.x, 1.0, False, False, {"a": 1})}, STEP_FORM),
        ({"reset": lambda self, rng: (self.x, {})}, "must return nothing"),
        ({"reset": lambda self, rng: (self.x, {"a": 1})}, "must return nothing"),
    ],
)
def test_gymnasiums_results_are_refused_with_the_method_and_what_it_must_return(members, message):
    with pytest.raises(EnvError, match=rf"{message}.*\n.*test_simulators.py.*\n.*lambda self"):
        et.Runner(et.compiled(type("Mine", (Plain,), members))).sample(1)


def test_a_class_that_derives_from_gymnasiums_is_refused():
    with pytest.raises(EnvError, match=f"must not derive from gymnasium.Env.*{STEP_FORM}"):
        et.Runner(et.compiled(type("Mine", (Plain, gymnasium.Env), {})))


def test_the_key_covers_helpers_and_globals_and_no_constant(monkeypatch):
    def key(cls=Market, **args):
        return Program(cls(**args)).machine._code.key

    keys = [key()]
    assert key(bonus=3.0) == keys[0]
    for name, value in (("PRICES", [1.5, 2, 5]), ("cost_of", lambda units: 1.0)):
        monkeypatch.setitem(globals(), name, value)
        keys.append(key())
    monkeypatch.setattr(cost_of, "__defaults__", (0.5,))
    keys += [key(), key(bonus=3)]
    monkeypatch.setattr(Market, "weather", property(lambda self: 0))
    assert len({*keys, key()}) == 6


def test_stored_code_is_loaded_unless_it_is_damaged(monkeypatch, tmp_path):
    def started():
        monkeypatch.setattr(compiling, "_CODE", {})
        mine = cloudpickle.loads(cloudpickle.dumps(et.compiled(type("Mine", (Plain,), {}))))
        machine = Program(mine()).machine
        machine.address("reset")
        return machine._code._functions["reset"].cache_hits

    monkeypatch.setenv("EVERYTURN_CACHE", str(tmp_path))
    assert [started(), started()] == [0, 1]
    (file,) = (tmp_path / "simulators").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert started() == 0


@et.compiled
class Dice(et.Game):
    """Stop, or roll a die with four sides and be paid what it shows."""

    total: int
    num_players, num_actions, hidden_information = 1, 2, False
    limit = 100

    def reset(self, rng):
        self.total = 0

    def legal_actions(self):
        return range(0 if self.total else 2)

    def play(self, action, rng):
        self.total = rng.integers(1, 5) if action else 5
        if self.total > self.limit:
            raise AssertionError
        return [self.total]

    def observation(self):
        return [self.total]

    def lower(self):
        self.limit = 4


@pytest.mark.parametrize("uncompiled", ["0", "1"])
def test_search_draws_anew_for_each_copy_of_a_record(uncompiled, monkeypatch):
    monkeypatch.setenv(SWITCH, uncompiled)
    with collector_of(Dice, 1) as collector:
        simulator, rng = simulator_of(collector.envs), np.random.default_rng(0)
        collector.advance(0)
        copies, actions = simulator.live(np.zeros(200, int)), np.arange(200) % 2
        after, rewards, by_chance = simulator.play(copies, actions, rng)
        assert (set(rewards[1::2, 0]), set(rewards[::2, 0])) == ({1, 2, 3, 4}, {5})
        np.testing.assert_array_equal(by_chance, actions)
        assert (simulator.turns(after).movers == -1).all()
        collector.call(MethodCall("lower", (), {}))
        with pytest.raises(EnvError, match="Dice during search: AssertionError"):
            simulator.play(copies, actions, rng)
