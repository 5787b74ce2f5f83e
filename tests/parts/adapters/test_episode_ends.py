"""Episodes end and start where their library's do, and a time limit is a truncation."""

import gymnasium
import numpy as np
import pytest

import everyturn as et
from everyturn.parts.adapters.envpool import EnvPool

FORAGING, WAREHOUSE = "lbforaging:Foraging-5x5-2p-1f-v3", "rware:rware-tiny-2ag-v2"


def made(name, **args):
    return gymnasium.make(name, disable_env_checker=True, **args)


def one_reward(env):
    return gymnasium.wrappers.TransformReward(env, sum)


def test_foraging_terminates_only_when_its_food_is_gone():
    batch = et.Runner(FORAGING).sample(600).batch("agent_0")
    food_left = batch["new_obs"][:, 2] > 0  # the level of the only food
    np.testing.assert_array_equal(batch["terminateds"], ~food_left)
    np.testing.assert_array_equal(batch["truncateds"], food_left & (batch["t"] == 49))
    assert batch["terminateds"].any()
    assert batch["truncateds"].any()


def test_food_that_goes_at_the_last_step_is_a_termination():
    def make():
        env = made(FORAGING)
        env.unwrapped._max_episode_steps = 1
        return env

    batch = et.Runner(make).sample(300).batch("agent_0")
    np.testing.assert_array_equal(batch["terminateds"], batch["new_obs"][:, 2] == 0)
    assert batch["terminateds"].any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: made(WAREHOUSE, max_steps=4),
        lambda: made(WAREHOUSE, max_inactivity_steps=4),
        lambda: made(WAREHOUSE, max_episode_steps=4),
        lambda: one_reward(made(WAREHOUSE, max_steps=4)),
    ],
)
def test_each_limit_of_the_warehouse_is_a_truncation(make):
    batch = et.Runner(make).sample(8).batch()
    np.testing.assert_array_equal(batch["truncateds"], batch["t"] == 3)
    assert not batch["terminateds"].any()


@pytest.mark.parametrize(
    ("task", "args"),
    [
        ("Breakout-v5", {"episodic_life": True}),
        ("Breakout-v5", {"episodic_life": True, "max_episode_steps": 40}),
        ("CartPole-v1", {"max_episode_steps": 9}),
        ("Jumanji/Maze-v0", {}),
    ],
)
def test_envpools_episodes_equal_those_of_a_pool_that_is_stepped_by_hand(task, args):
    import envpool

    class Seeded(EnvPool):
        def start(self, num_envs, seed):
            super().start(num_envs, 7)

    with et.Runner(lambda: Seeded(task, **args), num_envs=2) as runner:
        batch = runner.sample(110).batch()
    assert np.count_nonzero(batch["t"] == 0) > 2
    pool = envpool.make_gymnasium(task, num_envs=2, seed=7, **args)
    pool.reset()
    for row, action in enumerate(batch["actions"]):
        call = np.array([action]), np.array([row // 110])
        obs, *answer, _ = pool.step(*call)
        stored = [batch[name][row] for name in ("rewards", "terminateds", "truncateds")]
        assert [each.item() for each in answer] == stored
        if not isinstance(obs, dict):
            np.testing.assert_array_equal(batch["new_obs"][row], obs[0])
        if any(stored[1:]):
            pool.step(*call)  # it ignores this action, and starts the next episode


def test_minatar_truncates_at_freeways_limit_and_terminates_at_a_lost_ball():
    road = et.Runner("MinAtar/Freeway-v1").sample(2501).batch()
    assert (road["truncateds"].nonzero()[0].tolist(), road["terminateds"].any()) == ([2500], False)
    wall = et.Runner("MinAtar/Breakout-v1").sample(50).batch()
    assert (wall["truncateds"].any(), wall["terminateds"].any()) == (False, True)


@pytest.mark.parametrize(
    "game",
    [
        "markov_soccer(horizon=12)",
        "snake(horizon=12)",
        "turn_based_simultaneous_game(game=markov_soccer(horizon=12))",
    ],
)
def test_the_horizon_of_an_openspiel_grid_world_is_a_truncation(game):
    batch = et.Runner(f"openspiel:{game}").sample(1800 if "turn" in game else 900).batch("player_0")
    last = batch["t"].max()
    assert set(batch["t"][batch["truncateds"]]) == {last}
    assert batch["terminateds"][batch["t"] < last].any()


def test_the_default_horizon_of_a_transformed_grid_world_is_a_truncation():
    game = "openspiel:turn_based_simultaneous_game(game=coop_box_pushing())"
    batch = et.Runner(game, lambda *_: 3).sample(200).batch("player_0")  # both stay where they are
    assert (batch["truncateds"].nonzero()[0].tolist(), batch["terminateds"].any()) == ([99], False)


def test_the_time_limit_of_a_jumanji_task_without_a_clock_is_a_truncation():
    with et.Runner("envpool:Jumanji/JobShop-v0", lambda *_: np.full(10, 20)) as idle:
        batch = idle.sample(1000).batch()
    if batch["terminateds"][0]:
        pytest.skip("this EnvPool ends a job shop whose machines all idle")
    assert (batch["truncateds"].nonzero()[0].tolist(), batch["terminateds"].any()) == ([999], False)


def test_a_vector_environment_that_terminates_without_a_reset_is_refused():
    with pytest.raises(et.UsageError, match="use episodic_life=True"):
        et.Runner(lambda: gymnasium.make_vec("ale_py:ALE/Breakout-v5", life_loss_info=True))
