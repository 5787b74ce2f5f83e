"""Acting, ticks, rollouts, replay and runs of updates in one call, against the plain paths."""

import functools
import signal

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from torch import nn

import everyturn as et
from everyturn import toolkit as tk
from everyturn.core.experience.batch import read_batch
from everyturn.core.experience.discounts import Discount
from everyturn.core.experience.rules import ROW
from everyturn.core.models import noise
from everyturn.core.training.metrics import Metrics
from everyturn.core.training.rounds import Rounds
from everyturn.errors import EnvError
from everyturn.parts.compiling import rollouts
from tests.conformance import Cued, assert_learned_alike, small, state_of
from tests.marks import first_in_ci
from tests.toys import Toy

ACTIONS = spaces.Dict(pick=spaces.MultiDiscrete([3, 2]), push=spaces.Box(0, 4, (1,)))


@et.compiled
class Scramble:
    """Who observes, is paid and ends is drawn anew in each step."""

    seen: np.ndarray
    asked: np.ndarray
    total: float

    possible_agents, max_episode_steps = ["a", "b", "c"], 12
    observation_space = spaces.Dict(
        cell=spaces.Discrete(4, start=1), level=spaces.Box(-9, 9, (2,)), n=spaces.Box(0, 9, (), int)
    )
    action_space = ACTIONS

    def __init__(self, busy=0.5, fails_at=-1.0):
        self.busy, self.fails_at = busy, fails_at
        self.seen, self.asked = np.zeros((3, 2)), np.zeros(3, bool)

    def fail_with(self, chance):
        self.fails_at = chance

    def reset(self, rng):
        self.deal(rng)

    def deal(self, rng):
        for agent in range(3):
            self.asked[agent] = rng.random() < self.busy
            self.seen[agent, 0], self.seen[agent, 1] = rng.normal(), rng.integers(4)

    def step(self, actions, rng):
        rewards, ends, cuts = np.zeros(3), np.zeros(3, np.bool_), np.zeros(3, np.bool_)
        for agent in range(3):
            self.total += actions["pick"][agent, 0]
            if rng.random() < 0.4:
                rewards[agent] = rng.integers(1, 9) + actions["pick"][agent, 1]
            ends[agent], cuts[agent] = rng.random() < 0.06, rng.random() < 0.06
        if rng.random() < self.fails_at:
            rewards[0] = np.nan
        self.deal(rng)
        return rewards, ends, cuts

    def observes(self, agent):
        return self.asked[agent]

    def observation(self, agent):
        kind = int(self.seen[agent, 1])
        return {"cell": kind + 1, "level": self.seen[agent], "n": kind}

    def action_mask(self, agent):
        return {"pick": ((True, self.seen[agent, 0] > 0, True), (True, True))}

    def info(self, agent):
        return {"total": self.total + agent}

    def global_state(self):
        return self.seen


def collector_of(trainer):
    return trainer._source.collector


def contents(rollout):
    """All that a learner or the metrics can read of it."""
    (part,) = rollout._parts
    log = part.log
    batch = read_batch(log, log.in_order(log.closed()), part.views, Discount(0.5, True))
    batch = {name: np.asarray(x) if "state" in name else x for name, x in batch.items()}
    results = sorted(rollout._results, key=lambda each: each.number)
    exact = [x._replace(numbers={k: round(v, 6) for k, v in x.numbers.items()}) for x in results]
    return batch, (exact, sorted(rollout._uncredited), rollout._clocks_after, rollout.env_steps)


def assert_same_rollouts(first, second):
    (batch, events), (other, other_events) = contents(first), contents(second)
    assert events == other_events
    assert batch.keys() == other.keys()
    for mine, theirs in zip(*map(optree.tree_leaves, (batch, other)), strict=True):
        if mine.dtype.kind == "f":
            np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(mine, theirs)


@pytest.mark.parametrize("seed", first_in_ci(range(6), 2))
def test_a_rollout_in_one_call_equals_the_plain_one_under_random_schedules(seed, monkeypatch):
    monkeypatch.setattr(rollouts, "_STEPS_FOR_A_THREAD", 8)
    rng, threads = np.random.default_rng(seed), 1 + seed % 3
    settings = {
        "num_envs": 40
        if threads > 1
        else int(rng.choice([1, 3])),  # no lane is ever idle as a whole
        "env_args": {"busy": rng.uniform(0.4, 0.9)},
        "late_rewards": [True, False][seed % 2],
        "observe_id": seed < 2,
        "drop_obs": ["n"] * (seed == 2),
        "seed": seed,
    }
    algorithm = et.PPO(hidden=(8,), central_critic=seed > 2, normalize_obs=seed % 2 == 0)
    plain, quick = (
        collector_of(et.Trainer(Scramble, algorithm, compile=each, threads=threads, **settings))
        for each in (False, True)
    )
    for ticks in (2, *rng.integers(1, 30, 8).tolist()):
        assert_same_rollouts(plain.sample(ticks), quick.sample(ticks))
    assert max(quick._rollouts._workers) == threads
    assert not plain._rollouts


@pytest.mark.parametrize(
    "settings", [{"hooks": [lambda episode: {"one": 1}]}, {"assign": {"a": "x", "*": "y"}}]
)
def test_what_needs_python_takes_the_ticks_one_by_one(settings):
    plain, quick = (
        et.Trainer(Scramble, small(et.PPO), compile=x, **settings) for x in (False, True)
    )
    rows = [each.train(200) for each in (plain, quick)]
    assert rows[0]["info"] == rows[1]["info"] and rows[0]["agent_steps"] == rows[1]["agent_steps"]
    torch.testing.assert_close(state_of(plain), state_of(quick), atol=2e-4, rtol=1e-3)
    assert all(each.compiled for each in collector_of(quick).writers.values())


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failing_copy_is_named_and_the_log_stays_whole(threads, monkeypatch):
    monkeypatch.setattr(rollouts, "_STEPS_FOR_A_THREAD", 8)
    trainer = et.Trainer(Scramble, small(et.PPO), compile=True, num_envs=20, threads=threads)
    (collector := collector_of(trainer)).sample(3)
    trainer.call_envs("fail_with", 0.01)
    with pytest.raises(EnvError, match=r"copy \d+ at step \d+"):
        collector.advance(500)
    batch = collector.cut().batch()
    assert np.isfinite(batch["rewards"]).all() and None not in batch["eps_id"]


def test_ctrl_c_is_heard_in_a_long_rollout():
    trainer = et.Trainer("everyturn:cartpole", small(et.PPO), compile=True, num_envs=1)
    (collector := collector_of(trainer)).sample(3)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            collector.advance(5_000_000)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    (worker,) = collector._rollouts._workers[1]
    assert worker.at["left"] > 1_000_000


@pytest.mark.parametrize(
    ("env", "kind"),
    [
        ("CartPole-v1", et.DQN),
        (lambda: gymnasium.make_vec("CartPole-v1", 3), et.PPO),
        ("Pendulum-v1", et.SAC),
        (functools.partial(Cued, ACTIONS), et.PPO),
        (functools.partial(Cued, spaces.Discrete(3)), et.DQN),
        (functools.partial(Toy, spaces.Box(0, 9, (2,), int), spaces.Box(-3, 3, (2,), int)), et.PPO),
        ("pettingzoo:classic/tictactoe-v3", et.PPO),
    ],
)
def test_the_usual_tick_rollouts_equals_the_plain_one(env, kind):
    algorithm = small(kind, **{"epsilon": 0.5} if kind is et.DQN else {})
    plain, quick = (
        collector_of(et.Trainer(env, algorithm, num_envs=3, compile=x)) for x in (False, True)
    )
    for ticks in (2, 1, 17, 30):
        first, second = plain.sample(ticks), quick.sample(ticks)
        for each in (first, second):  # a Box action changes the reward in its last digits
            each._results = []
        assert_same_rollouts(first, second)
    assert all(each.compiled for each in quick.writers.values())


class Normed(et.PPO):
    pure_actor = True

    def network(self, spec):
        net = super().network(spec)
        layers = nn.Linear(net.width, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2)
        net.actor = nn.Sequential(*layers)
        return net


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("everyturn:cartpole", small(Normed, normalize_obs=True, normalize_rewards=True)),
        ("everyturn:cartpole", small(et.PPO, target_kl=1e-4, epochs=4)),
        ("everyturn:connect_four", small(et.DQN, updates=3, n_step=2, cut_traces=False)),
        ("everyturn:leduc_poker", small(et.DQN, buffer_size=20, discount_by="env_step", n_step=1)),
        ("everyturn:pendulum", small(et.SAC, updates=2, normalize_obs=True, learning_starts=24)),
    ],
)
def test_training_in_single_calls_learns_what_eager_training_does(env, algorithm):
    plain, quick = (et.Trainer(env, algorithm, num_envs=3, compile=each) for each in (False, True))
    plain.train(108), quick.train(108)
    assert_learned_alike(plain, quick)
    learner = quick._learners["policy"]
    assert collector_of(quick)._rollouts and learner.updater.graph._feed
    assert not isinstance(algorithm, tk.OffPolicy) or learner.sampler._compiled


@pytest.mark.parametrize("change", ["hook", "data", "method", "attribute", "weights"])
def test_a_compiled_actor_follows_each_change_to_its_network(change):
    trainer = et.Trainer("everyturn:cartpole", small(et.DQN, epsilon=0.0), num_envs=2, compile=True)
    collector, net = collector_of(trainer), trainer._learners["policy"].policy.network
    net.actor.bias1.data[:] = torch.tensor([50.0, 0, 0])
    assert collector.sample(4).batch()["actions"].max() == 0
    right = torch.tensor([0, 500.0, 0])
    if change == "hook":
        net.actor.register_forward_hook(lambda *call: call[2] + right)
    elif change == "data":
        net.actor.bias1.data = right
    elif change == "method":
        net.q = lambda batch: right[:2].expand(len(batch["inputs"]["flat"]), 2)
    elif change == "attribute":
        net.actor._names = [*net.actor._names[:3], "other"]
        net.actor.register_parameter("other", nn.Parameter(right))
    else:
        net.actor.bias1.data[:] = right
    assert collector.sample(8).batch()["actions"].min() == 1


def test_a_compiled_actor_follows_a_buffer_that_is_replaced():
    class Told(et.DQN):
        pure_actor = True

        def actor(self, net):
            net.register_buffer("ranks", torch.tensor([1.0, 0]))
            return lambda x: x.epsilon_greedy(net.ranks.expand(len(x), 2), 0.0)

    trainer = et.Trainer("CartPole-v1", small(Told), compile=True)
    collector, net = collector_of(trainer), trainer._learners["policy"].policy.network
    assert collector.sample(4).batch()["actions"].max() == 0
    assert collector.writers[1].compiled
    net.ranks = torch.tensor([0, 1.0])
    assert collector.sample(4).batch()["actions"].min() == 1


def test_the_actor_and_the_batches_of_replay_follow_a_connector_that_is_changed():
    algorithm = small(et.DQN, normalize_obs=True, epsilon=0.0, n_step=1)
    plain, quick = (et.Trainer("CartPole-v1", algorithm, compile=each) for each in (False, True))
    for trainer in (plain, quick):
        trainer.train(40)
        learner = trainer._learners["policy"]
        learner.policy.pipelines.env_to_module[-1].limit = 1e-9  # it then sees next to nothing
        trainer.train(40)
    assert_learned_alike(plain, quick)
    assert learner.sampler._compiled and collector_of(quick).writers[1].compiled
    assert len({*collector_of(quick).sample(60).batch()["actions"][1:]}) == 1


def test_an_actor_that_is_not_declared_pure_is_never_frozen():
    class Counting(et.DQN):
        def actor(self, net):
            return lambda decision: calls.append(1) or decision.uniform()

    calls = []
    collector_of(et.Trainer("everyturn:cartpole", Counting(), compile=True)).sample(20)
    assert len(calls) == 20


@pytest.mark.parametrize("env", ["everyturn:leduc_poker", "CartPole-v1"])
@pytest.mark.parametrize("capacity", [7, 300])
def test_a_lent_log_fills_the_buffer_as_cut_logs_do(env, capacity, monkeypatch, tmp_path):
    monkeypatch.setattr("everyturn.core.collecting.shortcuts._MOST_ROWS_LENT", 40)

    def stored(lends):
        algorithm = et.DQN(buffer_size=capacity, train_every=2, learning_starts=10**6, hidden=(4,))
        trainer = et.Trainer(env, algorithm, num_envs=2, compile=False)
        assert trainer._source.lends
        trainer._source.lends = lends
        for _ in range(4):
            trainer.train(122)
            trainer.save(tmp_path / str(lends))
        buffer = trainer._learners["policy"].sampler.buffer
        ring = buffer._ring
        return read_batch(ring.log, ring.rows[: len(ring)], buffer._views, Discount(0.5, True), 4)

    np.testing.assert_equal(stored(True), stored(False))


def test_noise_has_its_distribution_and_differs_for_each_decision_and_number():
    rows = np.zeros(4000, ROW)
    rows["order"], rows["tick"], rows["rank"] = np.indices((20, 20, 10)).reshape(3, -1)
    source = noise.Noise(1, rows, np.arange(4000))
    uniform, normal = source.random((4000, 5)), source.standard_normal((4000, 5))
    levels = (np.arange(20_000) + 0.5) / 20_000
    shares = torch.special.ndtr(torch.from_numpy(normal)).numpy()
    for values in (uniform, shares):  # Kolmogorov's bound for a chance of one in a million
        assert np.abs(np.sort(values.ravel()) - levels).max() < 2.7 / 20_000**0.5
    both = np.hstack([uniform, normal, np.roll(uniform, 1, 0), np.roll(uniform, 10, 0)])
    assert np.abs(np.corrcoef(both.T) - np.eye(20)).max() < 6 / 4000**0.5
    np.testing.assert_array_equal(noise.Noise(1, rows, np.array([7])).random((1, 5)), uniform[7:8])


class Meddling(et.DQN):
    def learn(self, net, batches, step):
        super().learn(net, batches, step)
        net.actor.bias1.data = torch.tensor([-9.0, 0, 0]) * (1 if net.actor.bias1[0] > 0 else -1)


@pytest.mark.parametrize(
    ("env", "algorithm", "num_envs"),
    [
        ("CartPole-v1", small(Meddling, epsilon=0.0, train_every=1), 1),
        ("everyturn:cartpole", small(et.DQN, lr_decay=True, train_every=4), 1),
        ("everyturn:connect_four", small(et.DQN, train_every=3, discount_by="env_step"), 2),
        ("CartPole-v1", small(et.DQN, buffer_size=30, n_step=1), 1),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), small(et.DQN, train_every=1), 2),
        ("Pendulum-v1", small(et.SAC, train_every=1, learning_starts=40), 1),
    ],
)
def test_quiet_rounds_change_nothing(env, algorithm, num_envs, monkeypatch):
    def trained():
        settings = {"report_every": 70, "eval_every": 190, "eval_episodes": 1, "compile": True}
        trainer, rows = et.Trainer(env, algorithm, num_envs=num_envs, **settings), []
        for steps in (250, 150):
            trainer.train(steps, lambda _, row: rows.append(row))
        rows = [{key: x for key, x in row.items() if "second" not in key} for row in rows]
        return rows, trainer._metrics.is_biased("return"), state_of(trainer)

    quiet, count = [], Metrics.count_quiet
    monkeypatch.setattr(Metrics, "count_quiet", lambda *x: quiet.append(x[2]) or count(*x))
    *found, weights = trained()
    assert sum(quiet) > 20
    monkeypatch.setattr(Rounds, "take_quiet", lambda *_: None)
    *expected, expected_weights = trained()
    assert found == expected
    torch.testing.assert_close(weights, expected_weights, atol=0, rtol=0)


def test_a_huge_reward_in_a_quiet_round_is_refused_as_in_any_other():
    def pay(obs, action):
        paid.append(1e30 if len(paid) == 50 else 0.0)
        return paid[-1]

    paid = []
    env = functools.partial(Toy, spaces.Box(-1, 1, (2,)), spaces.Discrete(2), 99, pay=pay)
    trainer = et.Trainer(env, small(et.DQN, train_every=1), compile=True)
    with pytest.raises(et.UsageError, match=r"a reward of size 1e\+30 at its step 50"):
        trainer.train(90)
    assert trainer._rounds._quiet and trainer.train(0)["env_steps"] == 50


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_huge_observation_in_a_quiet_round_is_refused_too(dtype):
    seen = lambda t: np.array([0, 1e30 * (t == 50)], dtype)  # noqa: E731
    env = functools.partial(Toy, spaces.Box(0, np.inf, (2,), dtype), spaces.Discrete(2), 99, seen)
    trainer = et.Trainer(env, small(et.DQN, train_every=1, normalize_obs=False), compile=True)
    with pytest.raises(et.UsageError, match=r"a next observation of size 1e\+30 at its step 49"):
        trainer.train(90)
    assert trainer._rounds._quiet


def test_compiled_cuts_of_traces_are_the_plain_ones():
    trainer = et.Trainer("everyturn:connect_four", small(et.DQN, epsilon=0.3), compile=True)
    trainer.train(300)
    sampler = trainer._learners["policy"].sampler
    ring = sampler.buffer._ring
    log, rows = ring.log, ring.rows[: len(ring)]
    expected = sampler._span.most(log, rows)
    assert {*expected} == {1, 2, 3, 4, 5}
    assert (sampler._compiled._cuts.most(log, rows, 5) == expected).mean() > 0.98  # but for ties


def test_a_column_of_objects_is_never_copied_as_bytes():
    space = spaces.Dict(level=spaces.Box(-1, 1, (2,)), note=spaces.Text(3, charset="0123456789"))
    seen = lambda t: {"level": np.zeros(2, np.float32), "note": str(t)}  # noqa: E731
    env = functools.partial(Toy, space, spaces.Discrete(2), 99, seen)
    trainer = et.Trainer(env, small(et.DQN), drop_obs=["note"], compile=True)
    trainer.train(60)
    ring = trainer._learners["policy"].sampler.buffer._ring
    assert ring.log.read("obs", ring.rows[:60])["note"].tolist() == [*map(str, range(60))]
    assert trainer._rounds._quiet


def test_a_run_of_wide_batches_is_cut_short_and_learns_alike():
    env = functools.partial(Toy, spaces.Box(-1, 1, (10_000,)), spaces.Discrete(2))
    algorithm = small(et.DQN, cut_traces=False, buffer_size=20, updates=5, lr=1e-5)
    plain, quick = (et.Trainer(env, algorithm, compile=each) for each in (False, True))
    plain.train(15), quick.train(15)
    assert quick._learners["policy"].sampler._compiled.most == 3  # 1.28 MB each, in 4 MiB
    assert_learned_alike(plain, quick)


def test_masks_that_first_come_after_quiet_rounds_reach_the_buffer():
    def info(t):
        return {"action_mask": np.array([1, 0, 1], np.int8)} if t >= 50 else {}

    env = functools.partial(Toy, spaces.Box(-1, 1, (2,)), spaces.Discrete(3), 999, info=info)
    trainer = et.Trainer(env, small(et.DQN), compile=True)
    trainer.train(90)
    ring = trainer._learners["policy"].sampler.buffer._ring
    allowed = ring.log.read("action_mask", ring.rows[:90])[:, 1]
    assert trainer._rounds._quiet and allowed.tolist() == [True] * 50 + [False] * 40
