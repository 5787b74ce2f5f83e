"""pgx, VMAS and EnvPool give the steps that each library gives when it is called by hand."""

import sys

import numpy as np
import pytest

import everyturn as et
from tests.release.golden import columns_of

SIMPLE = {"env": "vmas:simple", "env_args": {"max_steps": 4}, "num_envs": 3}


def games_of(env):
    """For each finished game of random play: its steps in the order of play, and its returns."""
    with et.Runner(env, num_envs=4, seed=1) as runner:
        finished = [each for each in runner.sample(100).episodes() if each.is_done]
    assert len(finished) > 10
    for game in finished:
        steps = [
            (2 * t + seat, agent, member.get_observations(t), member.get_actions(t))
            for seat, (agent, member) in enumerate(game.agent_episodes.items())
            for t in range(len(member))
        ]
        returns = {agent: member.get_return() for agent, member in game.agent_episodes.items()}
        yield [step[1:] for step in sorted(steps)], returns


@pytest.mark.parametrize("env", ["pgx:connect_four", "envpool:ConnectFour-v1"])
def test_games_of_turns_replay_move_for_move_in_pettingzoo(env):
    import pettingzoo

    referee, starters = pettingzoo.make("aec", "classic/connect_four-v3"), set()
    for steps, returns in games_of(env):
        referee.reset()
        names = {steps[0][0]: "player_0", steps[1][0]: "player_1"}
        for agent, obs, action in steps:
            assert names[agent] == referee.agent_selection
            np.testing.assert_equal(obs, referee.last()[0])
            referee.step(action)
        assert all(referee.terminations.values())
        assert {names[agent]: paid for agent, paid in returns.items()} == referee.rewards
        starters.add(steps[0][0])
    assert starters == {"player_0", "player_1"}


def test_envpool_has_no_dummy_steps_and_keeps_final_observations():
    import gymnasium

    with et.Runner("envpool:CartPole-v1", num_envs=3, env_args={"max_episode_steps": 15}) as runner:
        batch = runner.sample(60).batch()
    assert batch["rewards"].tolist() == [1] * 180
    assert (abs(batch["obs"][batch["t"] == 0]) <= 0.05).all()
    assert set(batch["t"][batch["truncateds"]]) == {14}
    assert batch["terminateds"].any()
    cart = gymnasium.make("CartPole-v1").unwrapped
    for row, action in enumerate(batch["actions"]):
        cart.reset()
        cart.state = batch["obs"][row]
        after, _, fell, *_ = cart.step(action)
        np.testing.assert_allclose(batch["new_obs"][row], after, atol=1e-5)
        assert batch["terminateds"][row] == fell or batch["truncateds"][row]


def test_vmas_gives_each_agent_its_own_spaces_actions_and_rewards():
    import torch
    import vmas

    name, seeds = "simple_speaker_listener", []
    with et.Runner(f"vmas:{name}", num_envs=3, env_args={"max_steps": 4}) as runner:
        adapter = runner._collector.envs.env
        make = adapter._make
        adapter._make = lambda size, seed: seeds.append(seed) or make(size, seed)
        rollout = runner.sample(4)
    batches = [rollout.batch(agent) for agent in ("speaker_0", "listener_0")]
    assert [batch["actions"].shape for batch in batches] == [(12, 5), (12, 2)]
    theirs = vmas.make_env(name, 3, seed=seeds[0])
    theirs.reset()
    for t in range(4):
        obs, rewards, *_ = theirs.step([torch.tensor(each["actions"][t::4]) for each in batches])
        for batch, seen, paid in zip(batches, obs, rewards, strict=True):
            np.testing.assert_array_equal(batch["new_obs"][t::4], seen)
            np.testing.assert_array_equal(batch["rewards"][t::4], paid)
            assert batch["truncateds"][t::4].tolist() == [t == 3] * 3


def test_vmas_resets_only_the_environments_that_ended():
    with et.Runner(**SIMPLE) as runner:
        first = runner.sample(1).batch()
        runner._collector.envs.env._env.steps[1] = 3
        second = runner.sample(2).batch()
    assert second["t"].tolist() == [1, 2, 1, 0, 1, 2]
    np.testing.assert_array_equal(second["obs"][second["t"] == 1], first["new_obs"])
    np.testing.assert_array_equal(second["obs"][[1, 5]], second["new_obs"][[0, 4]])
    assert second["obs"][3, :2].tolist() == [0, 0]  # an agent starts at rest


@pytest.mark.parametrize(
    "options",
    [SIMPLE, *({"env": x, "num_envs": 3} for x in ("pgx:connect_four", "envpool:KuhnPoker-v1"))],
    ids=["vmas", "pgx", "envpool"],
)
def test_the_seed_alone_decides_the_steps(options):
    one, other, same = runners = [et.Runner(**options, seed=seed) for seed in (0, 1, 0)]
    for _ in range(3):
        found = [columns_of(each.sample(20).batch(), {}) for each in (one, other, same)]
        np.testing.assert_equal(found[0], found[2])
        with pytest.raises(AssertionError):
            np.testing.assert_equal(found[0], found[1])
    for runner in runners:
        runner.close()


@pytest.mark.parametrize(
    ("env", "args", "message"),
    [
        ("pgx:conect_four", {}, "Did you mean 'connect_four'"),
        ("pgx:connect_four", {"size": 3}, "cannot be made with the arguments"),
        ("vmas:balanse", {}, "Did you mean 'balance'"),
        ("vmas:balance", {"agents": 3}, "does not take these env_args.*'agents'"),
        ("vmas:balance", {"seed": 3}, "cannot be made with the arguments"),
        ("vmas:balance", {"max_steps": "none"}, "max_steps must be a whole number"),
        ("envpool:Cartpol", {}, "Did you mean 'CartPole-v1'"),
        ("envpool:CartPole-v1", {"batch_size": 3}, "cannot be made with the arguments"),
        ("envpool:CartPole-v1", {"size": 3}, "cannot be made with the arguments"),
        ("envpool:IntersectionMultiAgent-v0", {}, "do not take turns"),
    ],
)
def test_a_wrong_name_or_argument_is_refused(env, args, message):
    with pytest.raises(et.UsageError, match=message):
        et.Runner(env, env_args=args)


@pytest.mark.parametrize("library", ["pgx", "vmas", "envpool"])
def test_a_missing_library_says_what_to_install(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(et.UsageError, match=rf'pip install "everyturn\[{library}\]"'):
        et.Runner(f"{library}:anything")
