"""A run stores whether it samples, and whatever plays it follows that."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import everyturn as et
from benchmarks.judging import Kuhn
from tests.toys import QUICK, Crowd, Toy, fix_outputs, loaded, network_of

KUHN, MIXING = "openspiel:kuhn_poker", et.PPO(**QUICK, entropy=0.01)


@pytest.mark.parametrize(
    ("env", "algorithm", "samples"),
    [
        (Toy, MIXING, False),
        ("openspiel:catch", MIXING, False),
        (KUHN, et.PPO(**QUICK), True),
        (KUHN, et.DQN(), False),
        ("openspiel:matrix_rps", et.PPO(**QUICK), True),
        ("pettingzoo:classic/rps-v2", et.PPO(**QUICK), True),
        ("openspiel:tic_tac_toe", MIXING, False),
        ("pettingzoo:classic/tictactoe-v3", MIXING, False),
        ("everyturn:connect_four", MIXING, False),
        ("envpool:KuhnPoker-v1", et.PPO(**QUICK), True),
        ("envpool:LeducHoldem-v1", et.PPO(**QUICK), True),
        ("envpool:TicTacToe-v1", MIXING, False),
        (Crowd, et.PPO(**QUICK), False),
        (Crowd, et.MMD(), True),
        (type("Secretive", (Crowd,), {"hidden_information": True}), et.PPO(**QUICK), True),
        (type("Open", (Crowd,), {"hidden_information": False}), MIXING, False),
        (type("Undeclared", (Kuhn,), {"hidden_information": None}), et.PPO(**QUICK), True),
        (Crowd, MIXING, True),
        (Crowd, et.PPO(**QUICK, magnet=0.1), True),
    ],
)
def test_the_game_decides_the_default_or_else_the_algorithm(env, algorithm, samples, tmp_path):
    trainer = et.Trainer(env, algorithm, num_envs=1)
    assert trainer.policy().stochastic is loaded(trainer, tmp_path).stochastic is samples
    assert et.Trainer.load(tmp_path, env=env).policy().stochastic is samples


@pytest.mark.parametrize(("before", "after"), [(0.01, 0.0), (0.0, 0.01)])
def test_a_resumed_policy_keeps_its_choice_unless_it_is_given_one(before, after, tmp_path):
    et.Trainer(Crowd, et.PPO(**QUICK, entropy=before), num_envs=1).save(tmp_path / "run")
    resumed = et.Trainer.load(tmp_path / "run", env=Crowd, entropy=after)
    assert loaded(resumed, tmp_path / "next").stochastic is bool(before)
    told = et.Trainer.load(tmp_path / "next", env=Crowd, stochastic=not before)
    assert told.policy().stochastic is (not before)


def leaning(env=Crowd, algorithm=MIXING, **settings):
    """It takes action 1 with the probability 0.6."""
    trainer = et.Trainer(env, algorithm, num_envs=1, **settings)
    fix_outputs(network_of(trainer).actor, [0.0, np.log(1.5)])
    return trainer


def samples(actions):
    """Whether `leaning` sampled them. A hundred draws are all 1 once in 1e22 times."""
    assert len(actions) >= 100
    return np.mean(actions) < 1


@pytest.mark.parametrize("stochastic", [False, True])
def test_whatever_plays_a_run_follows_it_unless_told_otherwise(stochastic, tmp_path):
    def env():  # each agent's return is its action
        return Crowd(length=1)

    trainer = leaning(env, stochastic=stochastic)
    policy, obs = loaded(trainer, tmp_path / "run"), np.zeros((100, 1))
    host = et.Trainer(env, {"a": et.PPO(**QUICK), "b": tmp_path / "run"}, num_envs=1)
    assert (host.train(100)["policies"]["b"]["return"] < 1) == stochastic
    host.save(tmp_path / "host")
    host = et.Trainer.load(tmp_path / "host", env=env)
    for explore in (None, False, True):
        given, wanted = {"explore": explore}, stochastic if explore is None else explore
        assert samples([policy.act(obs[0], **given) for _ in obs]) == wanted
        assert samples(policy.act_batch(obs, **given)) == wanted
        assert samples(trainer.evaluate(100, **given)["episode_returns"]) == wanted
        assert (host.evaluate(100, **given)["returns"]["b"] < 1) == wanted
        # Against the opponent's 1, a 1 draws. Against a 0, it wins.
        assert (trainer.evaluate(100, policy, **given)["win_rate"] > 0) == wanted
        assert (
            et.round_robin([policy] * 2, 100, env=env, **given)["returns"]["policy_0"] < 1
        ) == wanted
    assert (
        samples(et.load_policy(tmp_path / "run", stochastic=not stochastic).act_batch(obs))
        != stochastic
    )
    assert (
        et.Trainer.load(tmp_path / "run", env=env, stochastic=not stochastic).policy().stochastic
        != stochastic
    )


def test_exploitability_is_that_of_the_policy_that_is_served():
    def exploitability(trainer, **options):
        fix_outputs(network_of(trainer).actor, [0.0, 1e-6])
        return trainer.evaluate(1, exploitability=True, **options)["exploitability"]

    # Against a player who always bets, the best reply bets a king for 2, a queen for 0 on average,
    # and folds a jack for -1. Uniform play is exploited for 11/24.
    always_bets, uniform = pytest.approx((2 + 0 - 1) / 3), pytest.approx(11 / 24, abs=1e-4)
    assert exploitability(et.Trainer(KUHN), explore=False) == always_bets
    assert exploitability(et.Trainer(KUHN)) == uniform
    assert exploitability(et.Trainer(KUHN, stochastic=False)) == always_bets
    dqn = et.Trainer(KUHN, et.DQN(dueling=False))
    assert exploitability(dqn) == always_bets
    with pytest.raises(et.UsageError, match="no probabilities for its exploring moves"):
        exploitability(dqn, explore=True)


def test_each_policy_may_have_its_own_choice(cli):
    Path("two.toml").write_text(
        "env = 'tests.toys:Crowd'\nsteps = 0\n[policies.a]\nstochastic = true\n[policies.b]\n"
    )
    cli("train", "--config", "two.toml", "--out", "run")
    assert [et.load_policy("run", name).stochastic for name in "ab"] == [True, False]
    with pytest.raises(et.UsageError, match="there is no policy 'c'"):
        et.Trainer(Crowd, stochastic={"c": True})


def single():
    return Toy(actions=spaces.Discrete(2), length=100, pay=lambda obs, action: float(action))


@pytest.mark.parametrize(("flags", "wanted"), [((), True), (("--greedy",), False)])
def test_the_commands_follow_the_run(cli, monkeypatch, flags, wanted):
    leaning(single, stochastic=True).save("one")
    env = "--env", "tests.core.policies.test_stochastic:single"
    report = json.loads(cli("eval", "one", *env, "--episodes", 1, "--json", *flags))
    assert (report["return"] < 100) == wanted
    cli("record", "one", *env, "--episodes", 1, "--out", "data", *flags)
    (episode,) = et.read_dataset("data")
    assert samples(episode.get_actions()) == wanted
    leaning().save("two")
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n" * 100))
    played = cli("play", "two", "--env", "tests.toys:Crowd", "--env-arg", "length=100", *flags)
    assert ("You win." in played) == wanted
