"""Episodes agree with a naive model, and with the runner's own batches."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import everyturn as et
from tests.core.collecting.test_ledger import KINDS
from tests.episode_model import Episodes, run_schedule
from tests.schedules import Schedules, plain, view_arguments

TestEpisodes = Episodes.TestCase
TestEpisodes.settings = settings(
    max_examples=150,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def test_random_schedules():
    for seed in range(300):
        run_schedule(seed)


@pytest.mark.parametrize("seed", range(16))
def test_going_through_episodes_gives_the_rows_of_the_batch(seed):
    rng, kind, late = np.random.default_rng(seed), KINDS[seed % 4], seed >= 8
    views = {name: et.View(**each) for name, each in view_arguments(**kind).items()}
    envs = Schedules(seed, **kind)
    runner, whole = et.Runner(envs, num_envs=2, views=views, late_rewards=late), {}
    for length in rng.choice([0, 1, 2, 3, 9], 25):
        rollout = runner.sample(length)
        chunks = rollout.episodes()
        if chunks:
            assert plain(et.to_batch(chunks, views)) == plain(rollout.batch())
        for chunk in chunks:
            assert chunk[:].agent_steps() == chunk.agent_steps()
            if whole.setdefault(chunk.id_, chunk) is not chunk:
                whole[chunk.id_].concat_episode(chunk)
    done = {id_.split("-", 1)[1]: each for id_, each in whole.items() if each.is_done}
    assert len(done) > 2
    for name, episode in done.items():
        env, number = map(int, name.split("-"))
        ticks = envs.envs[env].transcripts[number]
        assert len(episode) == len(ticks) - 1
        assert episode.get_return() == sum(sum(tick.rewards.values()) for tick in ticks)
        assert episode.agent_steps() == sum(len(tick.actions) for tick in ticks)


def test_a_single_agent_rollout_gives_single_agent_chunks():
    runner = et.Runner("CartPole-v1", num_envs=3, views={"last": et.View(shift=-1)})
    for _ in range(6):
        rollout = runner.sample(7)
        chunks = rollout.episodes()
        assert {type(chunk) for chunk in chunks} == {et.SingleAgentEpisode}
        assert plain(et.to_batch(chunks, {"last": et.View(shift=-1)})) == plain(rollout.batch())


def finished(length):
    data = {"actions": [0] * length, "rewards": [1.0] * length, "len_lookback_buffer": 0}
    return et.SingleAgentEpisode(observations=list(range(length + 1)), terminated=True, **data)


def test_an_episode_of_length_0_adds_no_row_to_any_column():
    batch = et.to_batch([finished(3), finished(0), finished(2)])
    assert {len(column) for column in batch.values()} == {5}
    assert batch["terminateds"].tolist() == [False, False, True, False, True]
    for nothing in ([], [finished(0)], [et.SingleAgentEpisode()], [et.MultiAgentEpisode()]):
        assert {len(column) for column in et.to_batch(nothing).values()} == {0}


def test_a_view_that_reaches_past_the_lookback_says_so():
    with pytest.raises(et.UsageError, match="len_lookback_buffer=2"):
        et.to_batch([finished(5)[3:]], {"old": et.View(shift=-2)})
