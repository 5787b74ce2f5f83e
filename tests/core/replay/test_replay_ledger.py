"""Replay samples equal a naive ledger, over random schedules, cuts and rings that wrap."""

import json

import numpy as np
import optree
import pytest

import everyturn as et
from everyturn.core.storage.codec import decode, encode
from tests.marks import first_in_ci
from tests.schedules import Schedules, check_row, check_views, key_of, keys_of, view_arguments

pytestmark = pytest.mark.filterwarnings("ignore:.*late_rewards")
KINDS = [{}, {"nested": True}, {"masks": "info"}, {"nested": True, "masks": "obs"}]


def views_for(kind):
    return {name: et.View(**each) for name, each in view_arguments(**kind).items()}


def check_sample(batch, ledger, n_step, gamma, discount_by):
    """Recompute each row with a plain loop over the ledger's steps."""
    keys = keys_of(batch)
    for row in {key: row for row, key in enumerate(keys)}.values():
        span = [ledger[keys[row]]]
        while len(span) < n_step and span[-1].successor and span[-1].successor.closed:
            span.append(span[-1].successor)
        reward, discount = 0.0, 1.0
        for step in span:
            reward += discount * step.reward(gamma if discount_by == "env_step" else 1)
            discount *= gamma**step.duration if discount_by == "env_step" else gamma
        check_row(batch, row, span[0], span[-1], reward)
        assert abs(batch["discounts"][row] - discount * (not span[-1].terminated)) < 1e-6
        if "stack" in batch:
            check_views(batch, row, span[0], span[-1])


@pytest.mark.parametrize("given", ["rollouts", "chunks", "either"])
@pytest.mark.parametrize("seed", first_in_ci(range(15), 6))
def test_samples_equal_the_ledger(seed, given):
    rng, kind, late_rewards = np.random.default_rng(seed), KINDS[seed % 4], seed % 7 > 4
    envs, views = Schedules(seed, **kind), views_for(kind) if seed % 3 else None
    runner = et.Runner(
        envs,
        num_envs=int(rng.integers(1, 4)),
        seed=seed,
        views=views if seed % 3 == 1 else None,  # else history comes from joining the cuts
        late_rewards=late_rewards,
    )
    capacity = [1, 3, 10, 25, 60][seed % 5]
    buffer = et.ReplayBuffer(capacity, alpha=0.5 * (seed % 2), seed=seed, views=views)

    arrival = {}  # the rollout that brought each step
    for turn in range(30):
        rollout = runner.sample(rng.choice([1, 1, 2, 3, 5, 12]))
        as_chunks = given == "chunks" or (given == "either" and rng.random() < 0.5)
        buffer.add(rollout.episodes() if as_chunks else rollout)
        ledger = envs.ledger(late_rewards)
        arrival = dict.fromkeys(ledger, turn) | arrival
        assert len(buffer) == min(len(ledger), capacity)
        if not ledger:
            continue
        n_step, gamma = int(rng.integers(1, 6)), rng.choice([0.0, 0.5, 0.9, 1.0])
        discount_by = ["own_step", "env_step"][rng.integers(2)]
        batch = buffer.sample(25 * capacity, n_step, gamma, discount_by=discount_by)
        check_sample(batch, ledger, n_step, gamma, discount_by)
        # It holds the newest steps, each once, and no agent's step outlives the next one.
        stored = set(keys_of(batch))
        assert len(stored) == len(buffer) == len(set(batch["indexes"]))
        gone = max((arrival[key] for key in ledger.keys() - stored), default=0)
        assert gone <= min(arrival[key] for key in stored)
        successors = (ledger[key].successor for key in stored)
        assert all(key_of(step.obs) in stored for step in successors if step and step.closed)
    assert len(ledger) > 2 * capacity


def through_a_file(state):
    """The state as a checkpoint would return it: copied numeric arrays, and JSON."""
    arrays = {}
    text = json.dumps(encode(state, arrays), allow_nan=False)
    assert all(each.dtype.kind in "biuf" for each in arrays.values())
    return decode(json.loads(text), {name: each.copy() for name, each in arrays.items()})


@pytest.mark.parametrize("seed", range(8))
def test_a_restored_buffer_goes_on_like_the_original(seed):
    kind, rng = KINDS[seed % 4], np.random.default_rng(seed)
    settings = {"capacity": 40, "alpha": 0.7 * (seed // 4), "views": views_for(kind)}
    runner = et.Runner(Schedules(seed, **kind), num_envs=2)
    original, restored = et.ReplayBuffer(**settings), et.ReplayBuffer(**settings)
    for turn in range(30):
        rollout = runner.sample(4)
        if turn % 4 == 0:
            log, state = rollout.logs[0], through_a_file(restored._get_state())
            restored = et.ReplayBuffer(seed=99, **settings)
            restored._set_state(state, log.obs_layout, log.action_layout)
        errors, batches = 3 * rng.normal(size=16), []
        for buffer in (original, restored):
            buffer.add(rollout)
            batches.append(buffer.sample(16, 3, 0.9, discount_by="env_step"))
            buffer.update_priorities(batches[-1]["indexes"], errors)
        optree.tree_map(np.testing.assert_array_equal, *batches)
