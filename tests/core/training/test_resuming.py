"""Going on from a saved run, with the same settings or others."""

import enum
import json
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from tests.core.training.test_run_folders import bytes_in, rows_in, trained, trainer_of
from tests.toys import Toy, counting, weights_of


class Seat(enum.Enum):
    NORTH = "north"
    SOUTH = "south"


class Pair:
    """Two agents name a number at once. The first is paid 1, and the second 2."""

    def __init__(self, ids=("a", "b")):
        self.possible_agents = ids
        self.observation_spaces = dict.fromkeys(ids, spaces.Discrete(2))
        self.action_spaces = dict.fromkeys(ids, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.possible_agents, 0), {}

    def step(self, actions):
        rewards = dict(zip(self.possible_agents, (1, 2), strict=True))
        return self.reset()[0], rewards, {"__all__": True}, {}, {}


IDS = {
    "numpy": (np.int64(0), np.int64(1)),
    "alike": (1, "1"),
    "tuples": (("red", 0), ("red", np.int32(1))),
    "enum": tuple(Seat),
    "others": (frozenset([1]), b"b"),
}


def pair_with(kind):
    return Pair(IDS[kind])


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", IDS)
def test_any_hashable_id_works_in_every_file_and_report(cli, kind):
    env, assign = "tests.core.training.test_resuming:pair_with", dict.fromkeys(IDS[kind], "both")
    settings = {"eval_every": 4, "eval_episodes": 2, "eval_opponent": "random", "tensorboard": True}
    algorithm = et.DQN(hidden=(4,), learning_starts=0, batch_size=4)
    with et.Trainer(
        env, algorithm, env_args={"kind": kind}, assign=assign, out="run", **settings
    ) as trainer:
        trainer.train(8, lambda _, row: row.update(odd=[np.nan, np.float32("inf")]))
    row = strict(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert (list(row["evaluation"]["returns"].values()), row["odd"]) == ([1, 2], [None, None])
    assert len(strict(Path("run/settings.json").read_text())["settings"]["assign"]) == 2
    report = strict(cli("eval", "run", "--env", env, "--episodes", 2, "--json"))
    assert report["returns"] == row["evaluation"]["returns"]
    text = cli("eval", "run", "--env", env, "--episodes", 2)
    assert all(f"return as {label} " in text for label in report["returns"])
    assert et.Trainer.load("run", env=env).train(4)["policies"]["both"]["buffer_steps"] == 24


@pytest.mark.parametrize(
    "change",
    [
        "activation=relu",
        "central_critic=true",
        "hidden=[4]",
        "normalize_obs=true",
        "without_connectors=ClipActions",
        "assign={'*': 'other'}",
    ],
)
def test_a_setting_that_the_weights_do_not_fit_is_refused(cli, change):
    trained("run", env="Pendulum-v1")
    before = bytes_in("run")
    error = cli("resume", "run", "--set", change, fails=True)
    assert f"{change.partition('=')[0]}=" in error
    assert bytes_in("run") == before


def test_an_assign_function_with_a_new_name_is_refused(tmp_path):
    trainer_of(Pair, assign=str).save(tmp_path)
    assert list(et.Trainer.load(tmp_path, env=Pair, assign=str).train(1)["policies"]) == ["a", "b"]
    with pytest.raises(et.UsageError, match="'A', which would start untrained"):
        et.Trainer.load(tmp_path, env=Pair, assign=str.upper)


def test_new_settings_are_stored_only_after_a_round_has_succeeded(cli):
    trained("run")
    before = bytes_in("run")
    assert "stays as it is" in cli("resume", "run", "--set", "lr=0.5")
    with (
        pytest.raises(et.UsageError, match="diverged"),
        et.Trainer.load("run", out="run", lr=1e38, epochs=9) as trainer,
    ):
        trainer.train(16)
    assert bytes_in("run") == before
    cli("resume", "run", "--set", "lr=0.5", "--steps", 16)
    assert json.loads(Path("run/settings.json").read_text())["algorithm"]["lr"] == 0.5


def test_none_turns_a_stored_setting_off(tmp_path):
    trained(tmp_path, eval_every=16, eval_episodes=1, threads=1, late_rewards=True, seed=3)
    off = dict.fromkeys(["eval_every", "threads", "late_rewards", "max_grad_norm", "seed"])
    with et.Trainer.load(tmp_path, out=tmp_path, **off) as trainer:
        assert "evaluation" not in trainer.train(16)
    run = json.loads((tmp_path / "settings.json").read_text())
    stored = run["settings"] | run["algorithm"]
    assert [stored[name] for name in off] == [None, None, False, None, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_opponent": "random"}, "eval_opponent has no effect without eval_every"),
        ({"max_lag": 1}, "max_lag has no effect without workers"),
        ({"checkpoint_seconds": 1}, "checkpoint_seconds has no effect without out"),
        ({"overwrite": True}, "overwrite has no effect without out"),
        ({"best_by": "return"}, "best_by has no effect without out"),
        ({"priority_alpha": 0.1}, "priority_alpha has no effect without prioritized"),
        ({"device": "cuda:99"}, "no such GPU"),
        ({"num_envs": 3}, "num_envs is 3, but the vector environment has 2"),
        ({"start_from": "missing"}, "start_from has no effect on a resumed|not a saved run"),
        ({"dataset": "missing"}, "dataset has no effect on a resumed|missing"),
    ],
)
def test_a_resumed_run_refuses_what_a_new_one_refuses(tmp_path, monkeypatch, settings, message):
    def env():
        return gymnasium.make_vec("CartPole-v1", 2)

    of_dqn = settings if settings.keys() <= et.DQN.model_fields.keys() else {}
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, et.DQN(**of_dqn), **({} if of_dqn else settings))
    et.Trainer(env, et.DQN(hidden=(4,))).save(tmp_path)
    with pytest.raises(et.UsageError, match=message):
        et.Trainer.load(tmp_path, env=env, **settings)


def test_a_script_may_resume_with_the_settings_that_it_began_with(tmp_path):
    trainer_of().save(tmp_path / "first")
    settings = {"start_from": tmp_path / "first", "eval_every": 16, "eval_episodes": 1}
    trainer_of(**settings).save(tmp_path / "second")
    assert "evaluation" in et.Trainer.load(tmp_path / "second", **settings).train(16)


def test_a_smaller_league_drops_its_oldest_snapshots_at_once(tmp_path):
    trained(tmp_path, env=Pair, league={"snapshot_every": 16})
    with et.Trainer.load(tmp_path, env=Pair, out=tmp_path, league={"size": 2}) as trainer:
        trainer.train(1)
    stored = json.loads((tmp_path / "checkpoint.json").read_text())["sections"]
    snapshots = stored["training"]["data"]["league"]["snapshots"]
    assert [step for step, _ in snapshots["$dict"]] == [48, 64]
    assert stored["run"]["data"]["settings"]["league"]["snapshot_every"] == 16


@pytest.mark.parametrize("name", ["user_code", "algo", "connector", "$code", "frozen", "shards"])
def test_a_name_that_the_format_uses_too_stays_text(tmp_path, name):
    env, env_args = f"{__name__}:pair_of", {name: "b"}
    trainer = et.Trainer(
        env,
        {name: et.DQN(hidden=(4,), learning_starts=0), "b": "random"},
        env_args=env_args,
        assign={name: name, "b": "b"},
        teams={name: [name], "others": ["b"]},
        drop_obs={name: []},
        learner={name: et.ClipRewards()},
    )
    trainer.train(8)
    trainer.save(tmp_path)
    assert et.load_policy(tmp_path, name).act(0) in (0, 1)
    again = et.Trainer.load(tmp_path, env=env)
    assert again.train(4)["policies"][name]["buffer_steps"] == 12
    assert list(again.evaluate(1, "random")["seats"]) == [name]


def pair_of(**ids):
    return Pair(*ids.items())


@pytest.mark.parametrize("every", [8, 32])
def test_evaluations_come_at_the_ends_of_rollouts_and_change_no_update(tmp_path, every):
    trainer = trained(tmp_path, eval_every=every, eval_episodes=1, report_every=2048)
    evaluated = [row["env_steps"] for row in rows_in(tmp_path) if "evaluation" in row]
    assert evaluated == list(range(0, 65, max(every, 16)))[1:]
    assert weights_of(trainer) == weights_of(trained(None))


@pytest.mark.parametrize("stored_as_given", [False, True])
def test_a_relative_opponent_is_found_from_another_folder(tmp_path, monkeypatch, stored_as_given):
    monkeypatch.chdir(tmp_path)
    trainer_of(Pair).save("rival")
    trainer_of(Pair, eval_every=16, eval_episodes=2, eval_opponent="rival").save("runs/mine")
    if stored_as_given:
        index = Path("runs/mine/checkpoint.json")
        index.write_text(index.read_text().replace(json.dumps(str(tmp_path / "rival")), '"rival"'))
    monkeypatch.chdir("runs")
    assert et.Trainer.load("mine", env=Pair).train(16)["evaluation"]["win_rate"] == 0.5
    (tmp_path / "rival").rename(tmp_path / "gone")
    with pytest.raises(et.UsageError, match=r"eval_opponent.*eval_every=None"):
        et.Trainer.load("mine", env=Pair)


def counter():
    return Toy(length=999, observe=counting)


def buffered(folder, **settings):
    """A run whose buffer has wrapped around, and holds the observations 18 to 49."""
    algorithm = et.DQN(hidden=(4,), buffer_size=32, learning_starts=20, batch_size=8, **settings)
    trainer = et.Trainer(counter, algorithm)
    trainer.train(50)
    trainer.save(folder)
    return trainer


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(("before", "after"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize(("size", "oldest"), [(8, 42), (32, 18), (100, 18)])
def test_the_newest_steps_carry_over_to_another_buffer(tmp_path, size, oldest, before, after):
    buffered(tmp_path, prioritized=before)
    trainer = et.Trainer.load(tmp_path, env=counter, buffer_size=size, prioritized=after)
    buffer = trainer._learners["policy"].sampler.buffer
    batch = buffer.sample(9999)
    assert set(batch["obs"][:, 0]) == set(range(oldest, 50))
    assert (batch["new_obs"] == batch["obs"] + 1).all()
    trainer.train(4)
    kept = [*range(oldest, 50), 0, 1, 2, 3][-size:]
    assert set(buffer.sample(9999)["obs"][:, 0]) == set(kept)


def test_a_run_without_its_replay_file_warms_up_again(tmp_path):
    updates = buffered(tmp_path).train(0)["policies"]["policy"]["updates"]
    next(tmp_path.glob("replay-*")).unlink()
    with pytest.warns(UserWarning, match="lacks replay-"):
        trainer = et.Trainer.load(tmp_path, env=counter)
    trainer.train(10)
    trainer.save(tmp_path)
    trainer = et.Trainer.load(tmp_path, env=counter)
    # 20 steps after step 50 it is warm, and updates come at multiples of 4.
    assert trainer.train(11)["policies"]["policy"]["updates"] == updates
    assert trainer.train(1)["policies"]["policy"]["updates"] == updates + 1


def test_loading_a_replay_buffer_holds_one_copy(tmp_path):
    def wide():
        return Toy(spaces.Box(0, 1, (5000,)), length=99, observe=lambda t: np.ones(5000, "f"))

    trainer = et.Trainer(wide, et.DQN(hidden=(1,), buffer_size=1000, learning_starts=9999))
    trainer.train(1000)
    trainer.save(tmp_path)
    tracemalloc.start()
    try:
        again = et.Trainer.load(tmp_path, env=wide)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * 1000 * 5000 * 4
    assert again._learners["policy"].sampler.buffer.sample(999)["obs"].all()


@pytest.mark.parametrize(("kind", "env"), [(et.SAC, "Pendulum-v1"), (et.DQN, "CartPole-v1")])
def test_a_target_network_starts_from_the_given_run_too(tmp_path, kind, env):
    algorithm = kind(hidden=(4,), normalize_rewards=True)
    first = et.Trainer(env, algorithm, seed=1)
    first.train(32)
    first.save(tmp_path)
    second = et.Trainer(env, algorithm, start_from=tmp_path)
    theirs, mine = (each._learners["policy"] for each in (first, second))
    assert torch.equal(mine.updater.target.blocks[0], theirs.updater.weights.blocks[0])
    states = [each.policy.get_state()["connectors"]["learner"] for each in (mine, theirs)]
    np.testing.assert_equal(*states)


def test_start_from_does_not_guess_between_policies(tmp_path):
    two, one = trainer_of(Pair, assign=str, seed=1), trainer_of(Pair, seed=2)
    two.save(tmp_path / "two")
    one.save(tmp_path / "one")
    with pytest.raises(et.UsageError, match=r"no policy 'policy'.*\['a', 'b'\]"):
        trainer_of(Pair, start_from=tmp_path / "two")
    named = trainer_of(Pair, assign={"*": "b"}, start_from=tmp_path / "two")
    assert weights_of(named, "b") == weights_of(two, "b")
    both = trainer_of(Pair, assign=str, start_from=tmp_path / "one")
    assert weights_of(both, "a") == weights_of(both, "b") == weights_of(one)


def test_each_policy_starts_from_its_own_run(cli):
    def three():
        return Pair(("a", "b", "c"))

    one, two = trainer_of(three, seed=1), trainer_of(three, assign=str, seed=2)
    one.save("1.10")
    two.save("two")
    expected = [
        weights_of(one),
        weights_of(two, "b"),
        weights_of(trainer_of(three, assign=str), "c"),
    ]
    trainer = trainer_of(three, assign=str, start_from={"a": "1.10", "b": Path("two")})
    assert [weights_of(trainer, name) for name in "abc"] == expected
    trainer.save("both")
    assert weights_of(et.Trainer.load("both", env=three, assign=str), "b") == expected[1]
    with pytest.raises(et.UsageError, match=r"names 'bb', but no policy.*Did you mean 'b'"):
        trainer_of(three, assign=str, start_from={"bb": "two"})
    with pytest.raises(et.UsageError, match="names 'b', but no policy that learns"):
        et.Trainer(Pair, {"a": et.PPO(), "b": "random"}, start_from={"b": "two"})

    hidden = list(one._builder.algorithms["policy"].hidden)
    config = f'env = "{__name__}:Pair"\nlr = 0\nsteps = 8\nhidden = {hidden}\n'
    Path("a.toml").write_text(config + '[policies.a]\n[policies.b]\nstart_from = "two"\n')
    for number, pair in enumerate(
        ["start_from=1.10", "start_from.a=1.10", 'start_from={a="1.10"}']
    ):
        cli("train", "--config", "a.toml", "--set", pair, "--out", number)
        odds = [et.load_policy(str(number), name).probabilities(0) for name in "ab"]
        np.testing.assert_array_equal(
            odds, [one.policy().probabilities(0), two.policy("b").probabilities(0)]
        )


def test_bc_needs_no_registered_environment(tmp_path):
    gymnasium.register("Gone-v0", Toy)
    try:
        et.record("Gone-v0", tmp_path / "data", 2)
    finally:
        del gymnasium.registry["Gone-v0"]
    with et.Trainer(None, et.BC(), dataset=tmp_path / "data", out=tmp_path / "run") as trainer:
        trainer.train(10)
    assert et.Trainer.load(tmp_path / "run").train(10)["env_steps"] == 20
    with pytest.raises(et.UsageError, match="Unknown environment 'Gone-v0'"):
        et.Trainer(None, et.BC(), dataset=tmp_path / "data", eval_every=8)


def test_a_closed_trainer_goes_on_in_its_folder_unless_another_has(tmp_path):
    with et.Trainer(Toy, et.PPO(rollout_steps=2), out=tmp_path) as trainer:
        trainer.train(16)
    with trainer:
        trainer.train(16)
    assert [row["env_steps"] for row in rows_in(tmp_path)] == [16, 32]
    with et.Trainer.load(tmp_path, env=Toy, out=tmp_path) as other:
        assert other.train(16)["env_steps"] == 48
    with pytest.raises(et.UsageError, match="written to since this trainer was closed"):
        trainer.train(16)


def test_an_environment_gets_its_arguments_back_as_they_were_or_asks_for_them(tmp_path):
    got, mode = [], enum.IntEnum("Mode", ["HARD"]).HARD

    def env(argument):
        got.append(argument)
        return Toy()

    et.Trainer(env, env_args={"argument": [Path("prices.csv")]}).save(tmp_path / "path")
    et.Trainer.load(tmp_path / "path", env=env)
    assert got[-1] == [Path("prices.csv")]
    et.Trainer(env, env_args={"argument": mode}).save(tmp_path / "enum")
    with pytest.raises(et.UsageError, match="pass env_args= again"):
        et.Trainer.load(tmp_path / "enum", env=env)
