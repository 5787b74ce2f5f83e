"""A run that starts from an offline one begins at its score, and stays there at first."""

import functools
import shutil

import pytest

import everyturn as et
from tests.conformance import ACTIONS, Cued, small, state_of

DISCRETE, HYBRID = ACTIONS[1], ACTIONS[0]


def contrary(agent, obs):
    """It never earns anything, so all that a live run learns leads away from it."""
    return {"pick": [1 - obs["cue"], 1], "push": [3.0]}


@pytest.fixture(scope="module")
def clone_for(tmp_path_factory):
    @functools.cache
    def clone(hybrid):
        folder, actions = tmp_path_factory.mktemp("clone"), HYBRID if hybrid else DISCRETE
        rule = lambda *seen: {key: contrary(*seen)[key] for key in actions}  # noqa: E731
        et.record(lambda: Cued(actions), folder / "data", 15, policy=rule)
        trainer = et.Trainer(None, small(et.BC), dataset=folder / "data", compile=False)
        trainer.train(2000)
        trainer.save(folder / "run")
        return functools.partial(Cued, actions), folder

    return clone


@pytest.mark.parametrize("kind", [et.PPO, et.DQN, et.SAC])
def test_it_plays_as_the_offline_policy_from_the_first_step(kind, clone_for):
    env, folder = clone_for(kind is not et.DQN)
    algorithm = small(kind, **{} if kind is et.PPO else {"learning_starts": 100})
    trainer = et.Trainer(env, algorithm, start_from=folder / "run", num_envs=2, compile=False)
    assert trainer.evaluate(10)["return"] == 0
    assert trainer.train(96)["return"] < 0.8  # random play earns 1.7
    assert trainer.train(96)["policies"]["policy"]["anchor_kl"] >= 0
    if kind is et.SAC:
        obs, info = env().reset(seed=0)
        assert trainer.policy().act(obs, info=info)["push"] == pytest.approx([3], abs=0.2)


def test_the_anchor_holds_across_a_resume_and_then_lets_go(clone_for, tmp_path):
    env, folder = clone_for(False)
    shutil.copytree(folder / "run", tmp_path / "start")
    algorithm = small(et.DQN, gamma=0.0, epsilon=0.5)
    settings = {"start_from": tmp_path / "start", "compile": False}
    with et.Trainer(env, algorithm, **settings, out=tmp_path / "run") as trainer:
        trainer.train(20)
    with et.Trainer.load(tmp_path / "run", env=env, out=tmp_path / "run") as trainer:
        trainer.train(300)
        assert trainer.evaluate(10)["return"] < 1.5
    with et.Trainer.load(
        tmp_path / "run", env=env, out=tmp_path / "run", anchor_steps=350
    ) as trainer:
        trainer.train(600)
        assert trainer.evaluate(10)["return"] > 2.5
    shutil.rmtree(tmp_path / "start")
    et.Trainer.load(tmp_path / "run", env=env).train(4)
    with pytest.raises(et.UsageError) as refusal:
        et.Trainer.load(tmp_path / "run", env=env, anchor_steps=9999)
    assert "anchor_steps" in refusal.value.__notes__[0]


def test_a_compiled_update_follows_the_anchor_as_the_eager_one_does(clone_for):
    env, folder = clone_for(False)

    def trained(compile, steps=100):
        settings = {"start_from": folder / "run", "anchor_steps": steps, "compile": compile}
        trainer = et.Trainer(env, small(et.PPO, entropy=1.0), num_envs=4, **settings)
        trainer.train(192)
        return state_of(trainer)["policy"]["actor.weight0"]

    eager = trained(False)
    assert (trained(True) - eager).norm() < 0.2 * (trained(False, 0) - eager).norm()


def test_what_would_do_nothing_or_cannot_be_taught_is_refused(clone_for, tmp_path):
    env, folder = clone_for(False)
    with pytest.raises(et.UsageError, match="anchor_steps is for a live run"):
        et.Trainer(env, et.BC(), dataset=folder / "data", start_from=folder / "run", anchor_steps=9)
    with pytest.raises(et.UsageError, match="is not a dataset"):
        et.Trainer(env, et.DQN(), start_from=folder / "run", dataset=tmp_path)
