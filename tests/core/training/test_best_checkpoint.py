"""The curve follows the recent policy, and an earlier policy is best only if a score shows it."""

import itertools

import numpy as np
import pytest

import everyturn as et
from tests.toys import QUICK, Crowd, Levelled, Toy, fix_outputs, network_of

PPO = et.PPO(**QUICK)


def paying(pay, length=1):
    """An environment whose k-th step in training pays `pay(k)`."""
    steps = itertools.count()
    return lambda: Toy(length=length, pay=lambda *_: pay(next(steps)))


def best_step(folder, **code):
    return et.Trainer.load(folder / "best", **code).train(0)["env_steps"]


def run(env, out, steps, **settings):
    with et.Trainer(env, PPO, num_envs=1, report_every=16, out=out, **settings) as trainer:
        return trainer.train(steps)


def test_the_return_is_that_of_the_latest_tenth_of_the_run():
    # Episode k of 100 pays k at each of its 16 steps, and the last ten are 90 to 99.
    metrics = run(paying(lambda step: step // 16, length=16), None, 1600)
    assert metrics["return"] == metrics["policies"]["policy"]["return"] == 16 * 94.5


@pytest.mark.parametrize(("length", "steps", "mean"), [(16, 160, 16 * 7), (1, 1600, 1549.5)])
def test_it_covers_at_least_five_episodes_and_at_most_a_hundred(length, steps, mean):
    assert run(paying(lambda step: step // length, length), None, steps)["return"] == mean


def test_the_best_is_from_before_a_collapse_that_a_long_mean_would_hide(tmp_path):
    # Episodes pay 0, then 1 from number 80 on, and 0.5 from number 92 on.
    run(paying(lambda k: (k >= 1280) - (k >= 1472) / 2, length=16), tmp_path, 1600)
    assert 16 * 88 <= best_step(tmp_path, env=Toy) <= 16 * 92


def test_a_lucky_early_episode_does_not_stay_the_best(tmp_path):
    run(paying(lambda k: 9.0 * (k < 16) + (k >= 320), length=16), tmp_path, 640)
    assert best_step(tmp_path, env=Toy) == 640


def test_the_last_policy_wins_a_tie(tmp_path):
    run(Toy, tmp_path, 160)
    assert best_step(tmp_path, env=Toy) == 160


class Duel(Crowd):
    """One wins what the other loses, until they have learned to draw."""

    pays, games = (1.0, -1.0), 0

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        Duel.games += 1
        return obs, dict(zip("ab", self.pays if Duel.games < 64 else (0, 0), strict=True)), *rest


@pytest.mark.parametrize("pays", [(1.0, -1.0), (1.0, 0.0), (3.0, -1.0)])
@pytest.mark.parametrize("settings", [{}, {"league": True}, {"eval_every": 32, "eval_episodes": 2}])
def test_the_return_of_self_play_chooses_nothing(tmp_path, monkeypatch, pays, settings):
    monkeypatch.setattr(Duel, "pays", pays)
    monkeypatch.setattr(Duel, "games", 0)
    run(Duel, tmp_path, 160, **settings)
    assert best_step(tmp_path, env=Duel) == 160


@pytest.mark.parametrize("settings", [{"teams": [["a", "b"]]}, {"best_by": "return"}])
def test_a_team_or_a_named_metric_lets_the_return_choose(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(Duel, "pays", (1.0, 1.0))
    monkeypatch.setattr(Duel, "games", 0)
    run(Duel, tmp_path, 160, **settings)
    assert best_step(tmp_path, env=Duel) < 64


class Harder(Levelled):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -float(self.level), *rest


@pytest.mark.parametrize("best_by", [None, "-info/level"])
def test_a_score_on_an_easier_level_is_forgotten(tmp_path, best_by):
    with et.Trainer(Harder, PPO, num_envs=1, report_every=16, out=tmp_path, best_by=best_by) as run:
        run.train(160)
        run.call_envs("raise_level", 1)
        run.train(160)
    assert best_step(tmp_path, env=Harder) == 320


def test_a_score_against_another_opponent_is_forgotten(tmp_path):
    class Rivals(Crowd):
        def step(self, actions):
            obs, _, *rest = super().step(actions)
            return obs, {"a": -float(actions["b"]), "b": -float(actions["a"])}, *rest

    for name, logits in (("weak", [99.0, 0.0]), ("strong", [0.0, 99.0])):
        opponent = et.Trainer(Rivals, PPO)
        fix_outputs(network_of(opponent).actor, logits)
        opponent.save(tmp_path / name)
    out = tmp_path / "run"
    run(Rivals, out, 32, eval_every=32, eval_episodes=2, eval_opponent=tmp_path / "weak")
    with et.Trainer.load(out, env=Rivals, out=out, eval_opponent=tmp_path / "strong") as again:
        assert again.train(32)["evaluation"]["return"] == -4
    assert best_step(out, env=Rivals) == 64


def test_which_policy_is_best_does_not_depend_on_the_clock(tmp_path):
    noise = np.random.default_rng(0).normal(size=640) / 9
    for seconds in (1e-9, 1e9):
        env = paying(lambda k: noise[k] - abs(k - 320) / 99)
        run(env, tmp_path / str(seconds), 640, checkpoint_seconds=seconds)
    one, other = (best_step(tmp_path / str(seconds), env=Toy) for seconds in (1e-9, 1e9))
    assert 320 <= one == other <= 352


def step_of(folder):
    return et.Trainer.load(folder, env=Toy, forget_calls=True).train(0)["env_steps"]


def test_the_best_of_another_scale_is_kept_aside(tmp_path):
    run(paying(lambda step: -step), tmp_path, 64)
    with et.Trainer.load(tmp_path, env=Toy, out=tmp_path, eval_every=16, eval_episodes=1) as again:
        again.train(16)
    assert (step_of(tmp_path / "earlier-best-1"), step_of(tmp_path / "best")) == (16, 80)


def test_the_best_before_a_call_is_kept_aside_and_reading_changes_nothing(tmp_path):
    with et.Trainer(paying(lambda step: -step), PPO, num_envs=1, out=tmp_path) as trainer:
        for call in [(), ("get_wrapper_attr", "length"), ("close",)]:
            if call:
                trainer.call_envs(*call)
            trainer.train(16)
    assert (step_of(tmp_path / "earlier-best-1"), step_of(tmp_path / "best")) == (16, 48)


def test_the_short_episodes_that_end_first_set_no_bar(tmp_path):
    lengths = iter([1] * 7 + [40])
    paid = itertools.count()

    def env():  # seven copies pay 0 at first and -1 later, while the eighth has not ended
        length = next(lengths)
        return Toy(length=length, pay=lambda *_: -float(next(paid) >= 128) / length)

    with et.Trainer(env, PPO, num_envs=8, report_every=16, out=tmp_path) as trainer:
        trainer.train(512)
    assert step_of(tmp_path / "best") == 512


def test_agents_that_are_paid_alike_keep_their_best_policy(tmp_path):
    class Fading(Crowd):
        steps = 0

        def step(self, actions):
            obs, _, *rest = super().step(actions)
            self.steps += 1
            return obs, dict.fromkeys(actions, -(self.steps // 17)), *rest

    run(lambda: Fading(length=1), tmp_path, 64)
    assert best_step(tmp_path, env=Crowd) == 16


def test_a_save_to_the_loaded_run_renews_its_best(tmp_path):
    run(paying(lambda step: 0), tmp_path, 16)
    for pay, best in ((-1, 16), (1, 48)):
        trainer = et.Trainer.load(tmp_path, env=paying(lambda step, pay=pay: pay))
        trainer.train(16)
        trainer.save(tmp_path)
        assert step_of(tmp_path / "best") == best


def test_resuming_the_best_rolls_its_run_back(cli, tmp_path):
    run("CartPole-v1", tmp_path / "run", 16, env_args={"max_episode_steps": 4})
    with pytest.raises(et.UsageError, match="is the best checkpoint of the run"):
        et.Trainer.load(tmp_path / "run/best", out=tmp_path / "run/best")
    cli("resume", "run/best", "--steps", 16)
    assert et.Trainer.load(tmp_path / "run").train(0)["env_steps"] == 32
    assert (tmp_path / "run/before-rollback-1").is_dir()
    assert not (tmp_path / "run/best/best").exists()
