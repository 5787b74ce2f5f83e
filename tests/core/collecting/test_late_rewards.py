"""A reward after an agent's end reaches its last step, or else it is an error."""

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from everyturn.core.collecting.actors import PerSpaces, RandomActor
from everyturn.core.collecting.collector import Collector
from everyturn.parts.episodes.row_dicts import notes_of
from tests.core.collecting.test_ledger import Script, play
from tests.toys import QUICK

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# B ends at the second tick, and is paid three ticks later.
TEAM_REWARD = [
    ("AB", {}, ""),
    ("AB", {}, "B"),
    ("A", {}, ""),
    ("A", {}, ""),
    ("A", {"A": 10, "B": 10}, ""),
    ("A", {}, "A"),
]


@pytest.mark.parametrize("length", [1, 4, 6])
@pytest.mark.parametrize("options", [{}, {"late_rewards": True}, {"late_rewards": 3}])
def test_a_reward_after_an_agents_end_reaches_its_last_step(length, options):
    steps, _ = play(Script("AB", TEAM_REWARD), length, **options)
    assert steps["B"] == [(0, False), (10, True)]


def test_dropped_rewards_still_count_in_the_return():
    steps, rollouts = play(Script("AB", TEAM_REWARD), 3, late_rewards=False)
    assert steps["B"] == [(0, False), (0, True)]
    assert sum(chunk.get_return() for each in rollouts for chunk in each.episodes()) == 20


class Endless(et.ArrayEnv):
    """b ends at the first tick, and is paid 1 at the tick `paid_at`."""

    possible_agents = ("a", "b")
    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, paid_at=0):
        self.paid_at = paid_at

    def start(self, num_envs, seed):
        self.now = 0

    def reset(self, envs):
        return et.ArrayTick([[0, 0]])

    def step(self, actions):
        self.now += 1
        return et.ArrayTick([[0, 0]], [[0, self.now == self.paid_at]], [[False, self.now == 1]])


def test_in_an_endless_episode_a_last_step_arrives_1000_steps_after_the_end():
    runner = et.Runner(lambda: Endless(paid_at=1001))
    assert set(runner.sample(1000).batch()["agent_id"]) == {"a"}
    assert runner.sample(1).batch("b")["rewards"].tolist() == [1]


@pytest.mark.parametrize("make", [lambda: Script("AB", TEAM_REWARD), lambda: Endless(paid_at=4)])
def test_a_reward_after_the_bound_is_an_error(make):
    with pytest.raises(et.UsageError, match=r"'[Bb]' was paid 1.*late_rewards=2 steps after"):
        et.Runner(make, late_rewards=2).sample(6)


def test_a_last_step_arrives_on_time_when_its_policy_has_nobody_else():
    own = {agent: PerSpaces(lambda s, name=agent: RandomActor(name, s)) for agent in "ab"}

    def mapping(agent, spaces):
        return own[agent](agent, spaces)

    collector = Collector(Endless, lambda *_: mapping, 1, np.random.SeedSequence(0), late_rewards=2)
    assert [dict(collector.sample(1)._counts())["b"] for _ in range(4)] == [0, 0, 1, 0]


def test_last_steps_do_not_wait_once_every_agent_has_ended():
    script = Script("AB", [("AB", {}, "B"), ("A", {}, "A"), ("A", {}, "")])
    assert et.Runner(lambda: script).sample(2).batch()["terminateds"].sum() == 2


@pytest.mark.parametrize("bad", [-1, 2.5, "yes", None])
def test_another_value_is_refused(bad):
    with pytest.raises(et.UsageError, match="late_rewards, if not True or False, must be"):
        et.Runner(Endless, late_rewards=bad)


class Sacrifice(Script):
    """a can leave at a cost of 1. If it does, both get 10 one tick later."""

    def __init__(self):
        super().__init__("ab", [])

    def step(self, actions):
        self.now += 1
        if self.now == 2:
            return {}, {"a": 10, "b": 10}, {"__all__": True}, {}, {}
        leaves = bool(actions["a"])
        return {"b": 1}, {"a": -leaves}, {"a": True, "__all__": not leaves}, {}, {}


@pytest.mark.parametrize(("discount_by", "value"), [("own_step", 9), ("env_step", 4)])
def test_a_trainer_learns_from_late_rewards_by_default(discount_by, value):
    seen = set()

    def note(batch):
        mine = batch["agent_id"] == "a"
        seen.update(zip(batch["actions"][mine], batch["rewards"][mine], strict=True))
        return batch

    ppo = et.PPO(**QUICK, gamma=0.5, discount_by=discount_by)
    et.Trainer(Sacrifice, ppo, learner=[note]).train(128)
    assert seen == {(0, 0), (1, value)}  # -1 + 10, or -1 + 0.5 * 10


def test_a_team_goes_on_learning_in_an_endless_episode_with_its_late_reward():
    rewards = set()

    class Noting(et.QMIX):
        def loss(self, net, batch, update):
            rewards.update(batch["rewards"].flatten().tolist())
            return super().loss(net, batch, update)

    qmix = Noting(learning_starts=8, train_every=8, batch_size=64, hidden=(8,))
    settings = {"num_envs": 1, "late_rewards": 3, "teams": "all"}
    with et.Trainer(lambda: Endless(paid_at=4), qmix, **settings) as trainer:
        assert trainer.train(24)["agent_steps"] == 25
    assert max(rewards) > 0


def test_a_hand_built_episode_discounts_a_late_reward_as_a_runner_does():
    episode = et.MultiAgentEpisode()
    episode.add_env_reset(observations={"A": 0, "B": 0})
    for now, (seen, rewards, ending) in enumerate(TEAM_REWARD, 1):
        actions, ends = dict.fromkeys(episode.get_agents_to_act(), 0), dict.fromkeys(ending, True)
        episode.add_env_step(dict.fromkeys(seen, now), actions, rewards, terminateds=ends)
    (played,) = et.Runner(lambda: Script("AB", TEAM_REWARD)).sample(6).episodes()
    for each in (episode, played):
        assert et.to_batch([each], agent_ids=["B"])["rewards"].tolist() == [0, 10]
        assert notes_of(each.agent_episodes["B"]._rows, 2)["payments"] == [[3, 10, 0]]


def declared(ticks):
    env = Script("A", ticks)
    env.possible_agents = ["A", "B"]
    return env


def test_a_reward_for_an_id_that_is_no_agent_is_an_error_at_the_end_of_the_episode():
    runner = et.Runner(lambda: declared([("A", {"a": 1}, ""), ("A", {"a": -1}, "")]))
    runner.sample(1)
    with pytest.raises(et.UsageError, match=r"paid 'a', which never observed.*\['A', 'B'\]"):
        runner.sample(1)


def test_such_a_reward_is_an_error_in_an_episode_that_goes_on_too():
    env = declared([("A", {"B": 1, "a": 1}, "")] * 2000)
    env.get_observation_space = lambda agent: spaces.Discrete(2000)
    runner = et.Runner(lambda: env)
    runner.sample(1001)
    with pytest.raises(et.UsageError, match="paid 'a', which never observed in the 1,001 steps"):
        runner.sample(1)


@pytest.mark.parametrize("late_rewards", [0, True])
def test_a_declared_agent_or_a_newcomer_may_be_paid_before_it_observes(late_rewards):
    ticks = [("A", {"B": 1, "C": 2, "typo": 0}, ""), ("AC", {}, ""), ("A", {}, "C"), ("AD", {}, "")]
    rollout = et.Runner(lambda: declared(ticks), late_rewards=late_rewards).sample(4)
    assert rollout.episodes()[0].get_return() == 3


@pytest.mark.parametrize("key", ["__all__", "__common__"])
def test_a_reward_for_no_agent_in_particular_is_refused(key):
    runner = et.Runner(lambda: Script("A", [("A", {key: 0}, ""), ("A", {key: 1}, "")]))
    runner.sample(1)
    with pytest.raises(et.UsageError, match=f"step 2 .* '{key}' reaches no step"):
        runner.sample(1)
