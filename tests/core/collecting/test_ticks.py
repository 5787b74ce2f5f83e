"""What belongs to a tick is stored once, and agents' slots are reused."""

import numpy as np
import pytest

import everyturn as et
from everyturn.core.collecting.collector import Collector
from everyturn.core.collecting.runner import mapping_of
from everyturn.core.experience.ticks import SharedRows
from tests.core.collecting.test_ledger import Script
from tests.schedules import Schedule, Schedules, keys_of


class Stated(Schedule):
    def state(self):
        return [self.number, len(self.transcripts) - 1, len(self.transcripts[-1]) - 1]


class StatedSchedules(Schedules):
    def __call__(self):
        self.envs.append(Stated(self.seed, len(self.envs)))
        return self.envs[-1]


def collector_of(factory, count, **options):
    mapping = mapping_of(None)
    return Collector(factory, lambda *_: mapping, count, np.random.SeedSequence(0), **options)


def check_states(batch, ledger):
    for row, key in enumerate(keys_of(batch)):
        step = ledger[key]
        assert batch["global_state"][row].tolist() == [*step.episode, step.tick]
        later = step.duration * (not np.array_equal(step.obs, step.new_obs))
        assert batch["new_global_state"][row].tolist() == [*step.episode, step.tick + later]


@pytest.mark.parametrize("late_rewards", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_each_step_reads_the_state_of_its_tick_across_cuts_and_in_replay(seed, late_rewards):
    envs, buffer = StatedSchedules(seed), et.ReplayBuffer(40)
    collector = collector_of(envs, 3, state=True, late_rewards=late_rewards)
    for length in np.random.default_rng(seed).choice([1, 2, 9], 30):
        rollout = collector.sample(length)
        ledger = envs.ledger(late_rewards)
        check_states(rollout.batch(), ledger)
        buffer.add(rollout)
        if len(buffer):
            check_states(buffer.sample(32), ledger)
    assert len(ledger) > 4 * 40  # the ring has wrapped


def test_the_table_has_one_entry_per_tick_which_says_how_many_observed():
    envs = StatedSchedules(5)
    table = collector_of(envs, 1, state=True).sample(60).logs[0].ticks
    ticks = [tick for transcript in envs.envs[0].transcripts for tick in transcript]
    assert table.observers[1 : table.size].sum(1).tolist() == [len(tick.obs) for tick in ticks]


@pytest.mark.parametrize(("late_rewards", "slots"), [(False, 2), (3, 5), (True, 31)])
def test_a_slot_is_reused_once_nothing_can_reach_its_agent(late_rewards, slots):
    relay = [([agent + 1], {agent: float(agent)}, [agent]) for agent in range(30)]
    collector = collector_of(lambda: Script([0], relay), 1, late_rewards=late_rewards)
    batch = collector.sample(30).batch()
    assert batch["agent_id"].tolist() == batch["rewards"].tolist() == list(range(30))
    assert len(collector._slots) == slots


def test_shared_rows_act_as_the_array_that_they_stand_for():
    table, index = np.arange(8.0).reshape(4, 2), np.array([3, 3, 0, 1, 3])
    shared, plain = SharedRows(table, index), table[index]
    assert shared[1:3].table is shared[np.array([4, 0])].table is table
    for use in (lambda x: x[1:3], lambda x: x[:, 1], lambda x: 2 * x + x, lambda x: x.mean(0)):
        np.testing.assert_array_equal(use(shared), use(plain))
    joined = SharedRows.joined([shared[:2], shared[2:]])
    np.testing.assert_array_equal(joined, plain)
    shared[0] = plain[0] = -1  # the other rows of that tick keep their values
    np.testing.assert_array_equal(shared, plain)
    assert table.min() == 0
