"""Array environments give the steps that dicts give, and work wherever an environment does."""

import pickle
import re

import numpy as np
import pytest

import everyturn as et
from everyturn.core.collecting.collector import Collector
from everyturn.errors import EnvError
from tests.array_toys import Echo, Herd, NamedBySlot, ScheduleArrays
from tests.release.golden import columns_of
from tests.schedules import Schedules, check_row, keys_of, plain

KINDS = [{}, {"nested": True}, {"masks": "info"}, {"nested": True, "masks": "obs"}]


class Seated(Schedules):
    def __call__(self):
        game = NamedBySlot(self.seed, len(self.envs), **self.options)
        game.reset = lambda seed=None: NamedBySlot.reset(game)  # it keeps its own seed
        self.envs.append(game)
        return game


@pytest.mark.parametrize("late_rewards", [False, True, 2])
@pytest.mark.parametrize("seed", range(8))
def test_random_schedules_give_the_same_steps_as_arrays_and_as_dicts(seed, late_rewards):
    kind = KINDS[seed % 4] | {"grace": 2 if late_rewards == 2 else 99}
    games, twins = (Seated(seed, mixed_flags=True, **kind) for _ in range(2))
    options = {"num_envs": seed % 3 + 1, "seed": seed, "late_rewards": late_rewards}
    arrays, dicts = et.Runner(lambda: ScheduleArrays(games), **options), et.Runner(twins, **options)
    delivered = set()
    for length in np.random.default_rng(seed).choice([1, 1, 2, 3, 5, 8, 30], 10):
        mine, theirs = arrays.sample(length), dicts.sample(length)
        batch, ledger = mine.batch(), games.ledger(late_rewards)
        assert sorted(keys_of(batch)) == sorted(ledger.keys() - delivered)
        delivered.update(keys_of(batch))
        for row, key in enumerate(keys_of(batch)):
            check_row(batch, row, ledger[key])
        np.testing.assert_equal(columns_of(batch, {}), columns_of(theirs.batch(), {}))
        assert list(mine._results) == list(theirs._results)
        assert sorted(mine._uncredited) == sorted(theirs._uncredited)
        returns = [[chunk.get_return() for chunk in each.episodes()] for each in (mine, theirs)]
        assert returns[0] == returns[1]
    assert len(delivered) > 20


def test_groups_in_torch_get_their_own_actions_masks_and_infos():
    rollout = et.Runner(Herd, num_envs=3).sample(8)
    sheep, dog = rollout.batch(["l0", "l1", "r0"]), rollout.batch("dog")
    assert (len(sheep["t"]), len(dog["t"]), rollout.env_steps) == (72, 24, 24)
    slots = [{"l0": 0, "l1": 1, "r0": 3}[agent] for agent in sheep["agent_id"]]
    assert plain(sheep["obs"]) == plain(np.stack([sheep["t"], slots], axis=1))
    assert plain(sheep["rewards"]) == plain(sheep["actions"])
    assert set(sheep["actions"][sheep["agent_id"] == "r0"]) == {2}
    assert set(sheep["actions"][sheep["agent_id"] == "l1"]) == {0, 1, 2}
    assert plain(dog["rewards"]) == plain(dog["actions"]["volume"])
    assert plain(dog["new_obs"][0]) == [1, 2, 3, 4] * 6  # the last is the final observation
    assert plain(dog["truncateds"]) == [False, False, False, True] * 6
    infos = rollout.episodes()[0].agent_episodes["dog"].get_infos()
    assert infos == [{"time": time} for time in range(5)]


def test_an_environment_in_which_nobody_is_due_steps_with_the_others():
    def wait(tick):
        tick.observes = np.array([[False, False], [True, True]])

    batch = et.Runner(lambda: Echo(wait), num_envs=2).sample(3).batch("a")
    assert plain(batch["durations"]) == [1, 2, 1, 1, 1]
    assert plain(batch["terminateds"]) == [False, True, False, False, True]


def test_an_agent_that_ends_without_observing_keeps_its_last_info():
    def leave(tick):
        tick.terminated, tick.observes = np.array([[False, True]]), np.array([[True, False]])
        tick.infos = {"score": np.array([[5, 7]])}

    runner = et.Runner(lambda: Echo(leave), lambda agent, obs: obs["bit"])
    episodes = runner.sample(30).episodes()
    assert episodes[0].agent_episodes["b"].get_infos(-1) == {"score": 7}


def put(field, key, index, value):
    def spoil(tick):
        holder = getattr(tick, field)
        if key:
            holder[key] = holder = holder[key].astype(type(value))
        holder[index] = value

    return spoil


def swap(**fields):
    return lambda tick: [setattr(tick, *each) for each in fields.items()]


WHO = "Agent 'b' (environment 2, slot 1) at step 2 of its episode: "
BREACHES = [
    (put("obs", "clock", (2, 1), np.nan), WHO + "obs['clock'] holds NaN"),
    (put("obs", "bit", (2, 1), 0.5), WHO + "obs['bit'] holds a value that int64 cannot"),
    (put("obs", "bit", (2, 1), 2), WHO + "obs['bit'] is outside Discrete(2)"),
    (put("obs", "action_mask", (2, 1), 0), WHO + "action_mask is empty"),
    (put("rewards", None, (2, 1), np.inf), WHO + "the reward is not one finite number"),
    (swap(observes=np.array([[1, 1], [1, 1], [1, 2]])), WHO + "observes is not True or False"),
    (put("obs", "bit", (0, 0), "x"), "slot 0) at step 2 of its episode: obs['bit'] is not numeric"),
    (lambda tick: tick.obs.pop("bit"), "obs['bit'] is missing"),
    (lambda tick: tick.obs.update(clock=np.ones((3, 2))), "obs['clock'] has shape (), but its"),
    (lambda tick: tick.obs.update(bit=np.ones((2, 3))), "obs['bit'] has shape (2, 3), but needs"),
    (swap(rewards=np.ones(3)), "rewards has shape (3,), but needs (3, 2)"),
    (swap(rewards=[[1, 2], [3]]), "rewards is not an array"),
    (swap(rewards=np.full((3, 2), "1")), "rewards has the dtype <U1"),
    (swap(truncated=False), "truncated has shape (), but needs (3,) or (3, 2)"),
    (swap(infos={"score": np.ones(3)}), "infos['score'] has shape (3,), but needs (3, 2, ...)"),
    (swap(infos=[{}] * 3), "not a dict of arrays"),
]


@pytest.mark.parametrize(("spoil", "message"), BREACHES, ids=range(len(BREACHES)))
def test_a_breach_is_named_and_sampling_can_go_on(spoil, message):
    env = Echo(spoil)
    runner = et.Runner(lambda: env, num_envs=3)
    with pytest.raises(et.UsageError, match=re.escape(message)):
        runner.sample(3)
    env.spoil = None
    assert runner.sample(3).agent_steps == 6 + 18  # the first tick's steps had closed


def test_an_agent_cannot_come_back_in_its_slot():
    class Returning(Echo):
        def step(self, actions):
            tick = super().step(actions)
            tick.terminated = (self.clock == 1) & [False, True]
            tick.observes = np.ones((1, 2), bool)
            return tick

    with pytest.raises(et.UsageError, match=r"'b' \(environment 0, slot 1\) at step 2.*its end"):
        et.Runner(Returning).sample(2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"possible_agents": "ab"}, "list of different ids"),
        ({"possible_agents": ["a", "a"]}, "list of different ids"),
        ({"possible_agents": 2}, "list of different ids"),
        ({"possible_agents": {0: ["a", "b"]}}, r"observation_space\[0\] is None"),
        ({"action_space": None}, "action_space is None"),
        ({"possible_agents": {"x": ["a", "b"]}}, r"observation_space\['x'\] is None"),
        ({"reset": lambda self, envs: ({}, {})}, "must return an et.ArrayTick"),
    ],
)
def test_a_wrong_declaration_is_refused(fields, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(type("Wrong", (Echo,), fields)).sample(1)


def test_subprocesses_are_refused():
    with pytest.raises(et.UsageError, match="takes no processes="):
        et.Runner(Echo, processes=2)


def test_a_run_learns_saves_evaluates_and_records(tmp_path):
    ppo = et.PPO(rollout_steps=6, lr=3e-3, central_critic=True)
    with et.Trainer(Echo, ppo, num_envs=50) as trainer:
        assert trainer.train(6000)["episodes"] == 2000
        assert trainer._source.collector.size == 50
        trainer.save(tmp_path / "run")
    with et.Trainer.load(tmp_path / "run", env=Echo) as trainer:
        assert trainer.train(300)["env_steps"] == 6300
        report = trainer.evaluate(30, "random")
        assert (report["return"], report["loss_rate"], len(report["seats"])) == (3, 0, 2)
        assert report == trainer.evaluate(30, "random")
    dataset = et.record(Echo, tmp_path / "data", 4, policy=et.load_policy(tmp_path / "run"))
    assert [episode.get_return() for episode in dataset] == [6] * 4


def test_each_group_gets_a_policy():
    with et.Trainer(Herd, et.PPO(rollout_steps=4), num_envs=2) as trainer:
        policies = trainer.train(16)["policies"]
    assert {name: each["agent_steps"] for name, each in policies.items()} == {"l": 48, "dog": 16}


def test_the_seed_decides_the_steps():
    def bits(seed):
        return et.Runner(Echo, num_envs=4, seed=seed).sample(5).batch()["obs"]["bit"].tolist()

    assert bits(1) == bits(1) != bits(2)


class Transposed(Echo):
    def state(self):
        return self.bits.reshape(1, -1)


class Unseeded(Echo):
    def start(self, num_envs, seed):
        super().start(num_envs, None)


def test_a_reset_that_gives_only_its_own_rows_is_named():
    class Narrow(Echo):
        resets = 0

        def reset(self, envs):
            tick = super().reset(envs)
            rows, self.resets = 1 if self.resets else len(envs), self.resets + 1
            return et.ArrayTick(tick.obs, observes=np.ones((rows, len(self.possible_agents))))

    with pytest.raises(EnvError, match=r"observes has shape.*came from reset\(\)"):
        et.Runner(Narrow, num_envs=8).sample(50)


class ResetsAll(Echo):
    def reset(self, envs):
        return super().reset(np.arange(len(self.clock)))


def test_inspect_checks_several_copies(cli):
    assert "ignore envs" in cli("inspect", f"{__name__}:ResetsAll")
    assert "ignore" not in cli("inspect", "everyturn:connect_four")
    assert "an et.Game" in cli("inspect", "tests.game_toys:Nim")
    report = cli("inspect", "tests.array_toys:Echo")
    assert "an array environment" in report
    assert "ignore" not in report
    assert "No 'action_mask' was found" in cli("inspect", "CartPole-v1")
    assert "No 'action_mask'" not in cli("inspect", "everyturn:connect_four")
    assert "start(seed)" in cli("inspect", f"{__name__}:Unseeded")
    assert "state() has shape (1, 6)" in cli("inspect", f"{__name__}:Transposed", fails=True)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (et.PPO(rollout_steps=8, epochs=1), {"league": et.League(snapshot_every=64, size=2)}),
        (et.PPO(rollout_steps=8, epochs=1, lstm=8, central_critic=True), {}),
        (et.DQN(learning_starts=100, hidden=(16,)), {}),
    ],
    ids=["league", "critic", "dqn"],
)
def test_training_on_arrays_is_training_through_dicts(algorithm, options, monkeypatch):
    # Actors draw in the order in which a tick mentions them, and final observations have no order.
    act, rows = Collector._act, []

    def in_one_order(self):
        self._due = dict(sorted(self._due.items()))
        return act(self)

    monkeypatch.setattr(Collector, "_act", in_one_order)
    for env in ("everyturn:connect_four", "pettingzoo:classic/connect_four-v3"):
        with et.Trainer(env, algorithm, num_envs=8, **options) as trainer:
            rows.append(trainer.train(512) | {"seconds": 0, "steps_per_second": 0})
    assert rows[0]["episodes"] > 10
    assert rows[0] == rows[1]


def test_results_outlast_later_sampling_and_travel_between_processes():
    runner = et.Runner(Echo, lambda agent, obs: obs["bit"] ^ (agent == "b"), num_envs=2)
    rollout = runner.sample(7)
    for _ in range(30):  # the table of ids is renewed
        runner.sample(3)
    for results in (rollout._results, pickle.loads(pickle.dumps(rollout))._results):
        assert [each[1:5] for each in results] == [(n, 3, True, {"a": 3, "b": 0}) for n in range(4)]
        assert {each.eps_id for each in results} < set(rollout.batch()["eps_id"])
        assert results[-2:] == [results[2], results[3]]
