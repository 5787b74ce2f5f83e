"""Hindsight replay on goal environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward

import everyturn as et
from tests.toys import LINE, Toy, keeper


class Bits(gymnasium.Env):
    """Flip bits until they match the goal. Random play almost never does."""

    def __init__(self, size=12):
        bits = spaces.MultiBinary(size)
        self.observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space, self.size = spaces.Discrete(size), size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        self.t = 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.t, done = self.t + 1, self.compute_terminated(self.bits, self.goal, {})
        obs = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return obs, done - 1.0, done, self.t == self.size, {"is_success": done}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())


class Counter(Toy):
    """Its achieved goal is 100 times the episode's number, plus the step."""

    def __init__(self, config):
        def observe(t):
            self.episode += not t
            return {"achieved_goal": [100 * self.episode + t], "desired_goal": [-1]}

        super().__init__(spaces.Dict(achieved_goal=LINE, desired_goal=LINE), None, 4, observe)
        self.episode, self.end = 1000 * config.vector_index, "truncated"

    def compute_reward(self, achieved, desired, info):
        return np.where(desired < 0, 1, 10 + desired - achieved)[:, 0]

    def compute_terminated(self, achieved, desired, info):
        return achieved[0] == desired[0]


def pushed(config):
    counter = Counter(config)
    counter.action_space = spaces.Box(-1, 1, (1,))
    return counter


def test_a_goal_is_drawn_evenly_from_the_rest_of_its_episode():
    kept, keep = keeper()
    algorithm = et.DQN(hindsight=0.75, gamma=0.5, buffer_size=50, learning_starts=100, hidden=4)
    trainer = et.Trainer(Counter, algorithm, num_envs=3, learner=[keep])
    kept.clear()
    trainer.train(300)
    rows = {key: np.concatenate([x[key] for x in kept]) for key in ("t", "rewards", "discounts")}
    goals, again, reached = (
        np.concatenate([x[column][part][:, 0] for x in kept])
        for column, part in [
            ("obs", "desired_goal"),
            ("new_obs", "desired_goal"),
            ("new_obs", "achieved_goal"),
        ]
    )
    new, ahead = goals >= 0, goals - reached
    assert new.mean() == pytest.approx(0.75, abs=0.03) and (goals == again).all()
    assert (ahead[new] >= 0).all() and (ahead + rows["t"])[new].max() == 3
    assert (rows["rewards"] == np.where(new, 10 + ahead, 1)).all()
    assert (rows["discounts"] == np.where(ahead == 0, 0, 0.5)).all()
    first = np.bincount(ahead[new & (rows["t"] == 0)].astype(int))
    assert first / first.sum() == pytest.approx([0.25] * 4, abs=0.08)


def test_a_step_that_ended_for_another_reason_than_its_goal_stays_terminated():
    def env(config):
        counter = Counter(config)
        counter.end, counter.compute_terminated = "terminated", lambda *_: False
        return counter

    kept, keep = keeper()
    trainer = et.Trainer(env, et.DQN(hindsight=1, learning_starts=16, hidden=4), learner=[keep])
    kept.clear()
    trainer.train(32)
    assert kept and all(((x["discounts"] == 0) == (x["t"] == 3)).all() for x in kept)


def test_dqn_learns_to_flip_bits_only_with_hindsight():
    def success(hindsight):
        algorithm = et.DQN(
            hindsight=hindsight, n_step=1, lr=2e-3, gamma=0.9, epsilon=0.2, hidden=128
        )
        trainer = et.Trainer(Bits, algorithm, num_envs=4)
        trainer.train(8000)
        return trainer.evaluate(100)["info"]["is_success"]

    assert success(0.8) > 0.7 > 0.1 > success(0)


def without_method():
    return Toy(Bits().observation_space)


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "message"),
    [
        (Toy, {}, {}, "needs a Dict observation"),
        (without_method, {}, {}, "compute_reward"),
        (Bits, {"n_step": 5}, {}, "single steps"),
        (Bits, {"lstm": 3}, {}, "single steps"),
        (Bits, {}, {"views": {"before": et.View(shift=-1)}}, "single steps"),
    ],
)
def test_what_hindsight_cannot_relabel_is_refused(env, algorithm, settings, message):
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, et.DQN(hindsight=0.8, **algorithm), **settings)


class Ledge(Toy):
    """Every step reaches the goal, pays 1 and ends the episode, as its two methods say."""

    def __init__(self, **changes):
        goals = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
        super().__init__(goals, None, 1, lambda t: {"achieved_goal": [t], "desired_goal": [1]})
        self.compute_reward = lambda achieved, desired, info: 1.0 * (achieved == desired)[:, 0]
        self.compute_terminated = lambda achieved, desired, info: achieved == desired
        vars(self).update(changes)


class Bonus(et.DQN):
    def prepare(self, net, batch):
        return {"rewards": batch["rewards"] + 1}


@pytest.mark.parametrize(
    ("env", "algorithm", "message"),
    [
        (lambda: Ledge(compute_terminated=None), et.DQN, "whether reaching a goal ends an episode"),
        (lambda: Ledge(compute_terminated=lambda *_: False), et.DQN, "false at the goal"),
        (lambda: Ledge(end="truncated"), et.DQN, "but that step did not terminate"),
        (lambda: TransformReward(Ledge(), lambda x: 10 * x), et.DQN, "gives 1 .* reward is 10"),
        (Ledge, Bonus, "gives 1 .* reward is 2"),
    ],
)
def test_relabelling_must_agree_with_the_steps_on_their_true_goal(env, algorithm, message):
    trainer = et.Trainer(env, algorithm(hindsight=0.8))
    with pytest.raises(et.UsageError, match=message):
        trainer.train(12)


def test_the_steps_of_a_dataset_must_agree_with_relabelling_too(tmp_path):
    et.record(lambda: Ledge(pay=lambda *_: 5.0), tmp_path, 1)
    with pytest.raises(et.UsageError, match=r"gives 1 .* reward is 5"):
        et.Trainer(Ledge, et.DQN(hindsight=0.8), dataset=tmp_path)


def beyond_its_digits():
    """It is just within 0.1 of its goal, but float32's 0.1 is not."""
    return Ledge(
        observe=lambda t: {"achieved_goal": [0.1 - 1e-12], "desired_goal": [0]},
        compute_reward=lambda achieved, desired, info: 1.0 * (achieved.astype(float) < 0.1)[:, 0],
        compute_terminated=lambda achieved, desired, info: float(achieved[0]) < 0.1,
    )


def moving_on():
    """It sets a new goal as soon as it has paid for the last one."""
    observe = lambda t: {"achieved_goal": [t], "desired_goal": [t + 1]}  # noqa: E731
    return Ledge(observe=observe, end="truncated", compute_terminated=None)


def staying():
    """It goes on at its goal, until a fall ends the episode there."""
    observe = lambda t: {"achieved_goal": [1], "desired_goal": [1]}  # noqa: E731
    return Ledge(observe=observe, length=2, compute_terminated=lambda *_: False)


@pytest.mark.parametrize("env", [Ledge, beyond_its_digits, moving_on, staying])
def test_an_environment_that_agrees_with_its_methods_is_not_refused(env):
    trainer = et.Trainer(env, et.DQN(hindsight=0.8), learner=et.ClipRewards(0.5))
    assert trainer.train(40)["policies"]["policy"]["buffer_steps"] == 40
