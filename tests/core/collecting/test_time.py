"""An environment's own clock, and discounting by it."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseWrapper

import everyturn as et
from everyturn.errors import EnvError
from tests.core.samplers.test_targets import REPLAY, rows, watched
from tests.parts.hindsight.test_hindsight import Counter
from tests.schedules import Schedules, TimedSchedule, check_timed_row, keys_of
from tests.toys import LINE, QUICK, Toy, counting, network_of

HALVING = {
    "discount_by": "time",
    "horizon": 1 / math.log(2),
}  # a weight halves in each unit of time
TIMES = [100, 101, 103, 103]  # three steps, which take 1, 2 and 0


class Timed(Toy):
    """Pays 8 at each of its steps."""

    def __init__(self, actions=None, times=TIMES, unit=1):
        super().__init__(LINE, actions, 3, counting, lambda *_: 8.0, end="truncated")
        self.times, self.unit = times, unit

    def clock_time(self):
        return self.times[self.t] * self.unit


def pushed():
    return Timed(spaces.Box(-1, 1, (1,)))


class TimedArrays(et.ArrayEnv):
    observation_space, action_space = LINE, spaces.Discrete(3)

    def start(self, num_envs, seed):
        self.t = np.zeros(num_envs, int)

    def reset(self, envs):
        self.t[envs] = 0
        return et.ArrayTick(self.t[:, None, None])

    def step(self, actions):
        self.t += 1
        return et.ArrayTick(self.t[:, None, None], np.full((len(self.t), 1), 8), None, self.t == 3)

    def clock_time(self):
        return np.array(TIMES)[self.t]


@et.compiled
class TimedCompiled:
    t: int
    observation_space, action_space = LINE, spaces.Discrete(3)

    def reset(self, rng):
        self.t = 0

    def step(self, action, rng):
        self.t += 1
        return 8.0, False, self.t == 3

    def observation(self):
        return (self.t,)

    def clock_time(self):
        return 100 + min(2**self.t - 1, 3)


class Stepped(gymnasium.vector.SyncVectorEnv):
    """A subclass is stepped as a whole."""


def with_discounts(kind):
    class WithDiscounts(kind):
        def data(self):
            return super().data().with_columns("rewards", "discounts")

    return WithDiscounts


@pytest.mark.parametrize(
    "env",
    [
        lambda: gymnasium.wrappers.TimeLimit(Timed(), 9),
        lambda: gymnasium.vector.SyncVectorEnv([Timed]),
        lambda: Stepped([Timed]),
        TimedArrays,
        TimedCompiled,
    ],
)
def test_every_kind_of_environment_reports_its_clock(env, monkeypatch):
    monkeypatch.setenv("EVERYTURN_UNCOMPILED", "1")
    rollout = et.Runner(env).sample(6)
    assert rollout.batch()["elapsed"].tolist() == [1, 2, 0] * 2
    assert rollout.batch()["durations"].tolist() == [1] * 6
    assert [each.elapsed for each in rollout._results] == [3, 3]


def test_a_game_of_turns_reports_its_clock():
    class Blitz(BaseWrapper):
        def clock_time(self):
            return np.count_nonzero(self.unwrapped.board.squares) ** 2

    batch = et.Runner(lambda: Blitz(tictactoe_v3.env())).sample(4).batch()
    assert batch["elapsed"].tolist() == [4 - 0, 16 - 4, 9 - 1]


@pytest.mark.parametrize("seed", range(4))
def test_replay_and_datasets_hold_the_times_of_the_ledger(seed, tmp_path):
    envs, late = Schedules(seed, TimedSchedule, mixed_flags=True), bool(seed % 2)
    runner, direct = et.Runner(envs, num_envs=2, seed=seed, late_rewards=late), et.ReplayBuffer(999)
    rollouts = [runner.sample(length) for length in (1, 2, 7, 1, 30)]
    direct.add(rollouts)
    (restored := et.ReplayBuffer(999)).set_state(direct.get_state())
    dataset = et.write_dataset(rollouts, tmp_path)
    stored, as_episodes = et.ReplayBuffer(999), et.ReplayBuffer(999)
    stored.add(dataset)
    as_episodes.add(list(dataset))
    ledger = envs.ledger(late)
    for buffer, n_step in ((direct, 1), (restored, 3), (stored, 1), (as_episodes, 1)):
        assert len(buffer) == len(ledger) > 40
        batch = buffer.sample(200, n_step, discount_by="time", horizon=2.0)
        for row, key in enumerate(keys_of(batch)):
            check_timed_row(batch, row, ledger[key], 2.0, n_step)


ONE_STEP = [4, 0.5, 2, 0.25, 8, 1]  # the reward and the discount of each step


@pytest.mark.parametrize("learner", [[], [lambda batch: batch]], ids=["plain", "connector"])
@pytest.mark.parametrize(
    ("env", "kind", "settings", "expected"),
    [
        (Timed, with_discounts(et.PPO), QUICK, ONE_STEP),
        (Timed, with_discounts(et.APPO), QUICK, ONE_STEP),
        (Timed, et.DQN, REPLAY | {"n_step": 1}, ONE_STEP),
        (Timed, et.DQN, REPLAY | {"sequence_length": 2}, ONE_STEP),
        (pushed, et.SAC, REPLAY | {"n_step": 2}, [4 + 1, 0.125, 2 + 2, 0.25, 8, 1]),
    ],
)
def test_a_loss_gets_rewards_weighed_when_they_were_paid(env, kind, settings, expected, learner):
    algorithm, batches = watched(kind, **HALVING, **settings)
    et.Trainer(env, algorithm, learner=learner, num_envs=1, compile=False).train(15)
    assert np.ravel(rows(batches[-1], "rewards", "discounts")) == pytest.approx(expected)


def test_a_connector_may_change_the_time_and_prepare_the_rewards():
    class Bonus(et.DQN):
        def prepare(self, net, batch):
            return {"rewards": batch["rewards"] + 1}

    algorithm, batches = watched(Bonus, **HALVING, **REPLAY, n_step=1)
    slower = lambda batch: batch | {"elapsed": 2 * batch["elapsed"]}  # noqa: E731
    et.Trainer(Timed, algorithm, learner=slower, num_envs=1, compile=False).train(16)
    found = np.ravel(rows(batches[-1], "rewards", "discounts"))
    assert found == pytest.approx([5, 0.25, 3, 0.0625, 9, 1])


def test_hindsight_weighs_a_new_reward_as_it_does_a_true_one():
    class Slow(Counter):
        def clock_time(self):
            return 2 * self.t

    algorithm, batches = watched(et.DQN, **HALVING, **REPLAY, n_step=1, hindsight=0.5)
    et.Trainer(Slow, algorithm, num_envs=1, compile=False).train(16)
    assert (4 * batches[-1]["rewards"]).unique().tolist() == pytest.approx([1, 10, 11, 12, 13])


@pytest.mark.parametrize("learner", [[], [lambda batch: batch]], ids=["plain", "connector"])
def test_a_teams_joint_steps_follow_the_clock(learner):
    def relay(sim):
        sim.act("a", [0], time=10)
        sim.reward("a", 8, time=11)
        sim.act("b", [1], time=12)
        sim.reward("a", 16, time=13)  # in the joint step that b began
        sim.reward("b", 32, time=14)
        sim.act("a", [2], time=15)
        sim.reward("b", 4)
        sim.end(time=16)

    algorithm, batches = watched(et.QMIX, **HALVING, **REPLAY)
    env = et.Simulation(relay, LINE, spaces.Discrete(2), agents=["a", "b"])
    et.Trainer(env, algorithm, learner=learner, num_envs=1, compile=False, teams="all").train(16)
    found = torch.stack([batches[-1]["rewards"], batches[-1]["discounts"]], 1)
    found = found[batches[-1]["weights"] > 0].unique(dim=0).flatten().tolist()
    assert found == pytest.approx([4, 0, 8 / 2, 1 / 4, 16 / 2 + 32 / 4, 1 / 8])


@pytest.mark.parametrize(("kind", "settings"), [(et.PPO, QUICK), (et.DQN, REPLAY)])
def test_seconds_and_hours_give_one_result(kind, settings):
    def trained(unit, horizon):
        algorithm = kind(discount_by="time", horizon=horizon, **settings)
        trainer = et.Trainer(Timed, algorithm, env_args={"unit": unit}, num_envs=1, compile=False)
        row = trainer.train(32)
        assert (row["episode_time"], row["return_per_time"]) == pytest.approx((3 * unit, 8 / unit))
        return torch.cat([x.flatten() for x in network_of(trainer).state_dict().values()])

    hours = trained(1, 1.5)
    torch.testing.assert_close(trained(3600, 1.5 * 3600), hours)
    assert not torch.allclose(trained(3600, 1.5), hours)


def test_a_run_resumes_with_the_times_in_its_buffer(tmp_path):
    algorithm, batches = watched(et.DQN, **HALVING, **REPLAY, n_step=1)
    with et.Trainer(Timed, algorithm, out=tmp_path, num_envs=1, compile=False) as trainer:
        trainer.train(15)
    again = et.Trainer.load(tmp_path, env=Timed, algorithm=type(algorithm))
    assert again.train(1)["return_per_time"] == 8
    assert np.ravel(rows(batches[-1], "rewards", "discounts")) == pytest.approx(ONE_STEP)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Timed, TimedCompiled])
def test_compiled_paths_weigh_alike(env):
    algorithm = et.DQN(**HALVING, **REPLAY, n_step=2, cut_traces=False)
    trainer = et.Trainer(env, algorithm, num_envs=1, compile=True)
    assert trainer.train(600)["return_per_time"] == 8
    columns = trainer._learners["policy"].sampler._compiled.columns
    found = torch.stack([columns["rewards"], columns["discounts"]], 1)[:128].unique(dim=0)
    allowed = [[5, 0.125], [4, 0.25], [8, 1], [4, 0.5], [2, 0.25]]  # the last two end at the newest
    assert len(found) >= 3
    assert all(any(each == pytest.approx(x) for x in allowed) for each in found.tolist())


def test_the_return_per_time_is_a_ratio_of_sums():
    def short_or_long(sim):
        sim.act("a", [0], time=0)
        sim.reward("a", 6)
        sim.end(time=1 + 4 * (sim.seed % 2))

    env = et.Simulation(short_or_long, LINE, spaces.Discrete(2))
    table = et.compare(env, {"random": "random"}, episodes=20)
    (report,) = table["random"]["reports"]
    assert set(report["episode_times"]) == {1, 5}
    rate, (low, high) = report["return_per_time"], report["return_per_time_interval"]
    assert low < rate == pytest.approx(6 * 20 / sum(report["episode_times"])) and rate < high
    assert table["random"]["return_per_time"] == pytest.approx(rate)
    assert "return_per_time" in str(table)
    assert "return_per_time" not in et.evaluate(Toy, "random", episodes=2)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([5, 6, 4, 7], "at step 2 of its episode: its clock ran backward, from 6.0 to 4.0"),
        ([5, math.nan, 6, 7], r"at step 1 of its episode: clock_time\(\) is nan, not one finite"),
        (["noon"] * 4, r"clock_time\(\) is 'noon'"),
    ],
)
def test_a_bad_clock_is_named(times, message):
    with pytest.raises(EnvError, match=message):
        et.Runner(lambda: Timed(times=times), num_envs=2).sample(3)


def test_a_missing_clock_is_named(tmp_path):
    with pytest.raises(et.UsageError, match=r"step 0 of agent 'agent' has none.*clock_time\(\)"):
        et.Trainer(Toy, et.PPO(**HALVING, **QUICK), num_envs=1).train(16)
    untimed = et.record(Toy, tmp_path, 1)
    with pytest.raises(et.UsageError, match="A dataset needs the times of its steps"):
        et.Trainer(Timed, et.DQN(**HALVING, **REPLAY), dataset=untimed).train(1)
    (buffer := et.ReplayBuffer()).add([et.Runner(Timed).sample(3), untimed])
    with pytest.raises(et.UsageError, match="needs a clock"):
        buffer.sample(99, **HALVING)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: et.PPO(**HALVING, gamma=0.99), "gamma has no effect beside horizon"),
        (lambda: et.DQN(discount_by="time"), 'discount_by="time" needs horizon='),
        (lambda: et.PPO(horizon=3), 'horizon has no effect without discount_by="time"'),
        (lambda: et.AlphaZero(**HALVING), "AlphaZero cannot take discount_by='time'"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(make, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(Timed, make())


def test_an_algorithm_may_have_a_horizon_of_its_own():
    class Planner(et.PPO):
        horizon: int | None = None

    assert et.Trainer(Toy, Planner(horizon=5, gamma=0.5, **QUICK)).train(8)["env_steps"] >= 8
