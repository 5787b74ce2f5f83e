"""A run that diverges leaves a checkpoint that can be trained on."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import everyturn as et
from tests.core.training.test_run_folders import bytes_in
from tests.toys import QUICK, Crowd, Toy

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REPLAY = {"hidden": (8,), "learning_starts": 16, "batch_size": 16}


def checkpoint_in(folder):
    files = bytes_in(folder).items()
    return {
        path: each for path, each in files if path.parent == folder and "metrics" not in path.name
    }


@pytest.mark.parametrize("lr", [30, 1e6, 1e12])
def test_a_resumed_run_that_diverges_leaves_its_checkpoint(tmp_path, lr):
    with et.Trainer("Pendulum-v1", et.SAC(**REPLAY), out=tmp_path) as trainer:
        trainer.train(32)
    before = checkpoint_in(tmp_path)
    with et.Trainer.load(tmp_path, out=tmp_path, lr=lr, checkpoint_seconds=1e9) as trainer:
        with pytest.raises(et.UsageError, match="diverged"):
            trainer.train(2000)
        with pytest.raises(et.UsageError, match="diverged"):
            trainer.save(tmp_path)
    assert checkpoint_in(tmp_path) == before
    assert et.Trainer.load(tmp_path).train(8)["env_steps"] == 40


class Jackpot(Crowd):
    prize = 1.0

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, dict.fromkeys(actions, self.prize), *rest


@pytest.mark.parametrize("kind", [et.DQN, et.QMIX, et.SAC])
def test_a_reward_that_would_overflow_the_loss_never_enters_a_checkpoint(tmp_path, kind):
    def env():
        return Jackpot(actions=spaces.Box(-1, 1, (1,)) if kind is et.SAC else None)

    with et.Trainer(env, kind(**REPLAY), num_envs=1, out=tmp_path) as trainer:
        trainer.train(32)
        trainer.call_envs("__setattr__", "prize", 1e30)
        with pytest.raises(et.UsageError, match=r"reward of size 1e\+30.*normalize_rewards"):
            trainer.train(32)
    assert et.Trainer.load(tmp_path, env=env, forget_calls=True).train(64)["env_steps"] == 96


def test_a_huge_reward_is_fine_once_it_is_scaled():
    algorithm = et.DQN(**REPLAY, normalize_rewards=True)
    assert et.Trainer(lambda: Toy(pay=lambda *_: 1e30), algorithm).train(40)[
        "return"
    ] == pytest.approx(5e30)


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)
        self.register_buffer("blocked", torch.tensor([0, -np.inf]))

    def forward(self, batch):
        return (self.norm(batch["obs"]) + self.blocked).softmax(-1)


@pytest.mark.parametrize("part", ["optimizer", "target", "buffer", "statistics", "replay"])
def test_every_part_of_a_checkpoint_must_be_finite(tmp_path, part):
    model = Attending()
    trainer = et.Trainer(Toy, et.DQN(**REPLAY, normalize_obs=True), model=model)
    trainer.train(32)
    trainer.save(tmp_path)  # an infinity that the model was born with is no fault
    before, learner = bytes_in(tmp_path), trainer._learners["policy"]
    if part == "statistics":
        state = learner.policy.get_state()
        state["connectors"] = torch.utils._pytree.tree_map_only(
            np.ndarray, lambda x: x + np.inf, state["connectors"]
        )
        learner.policy.set_state(state)
    else:
        {
            "optimizer": learner.updater.tensors[-1],
            "target": learner.updater.target.blocks[0],
            "buffer": model.norm.running_var,
            "replay": learner.sampler.buffer._ring.log.rewards,
        }[part][:] = np.nan if part == "replay" else np.inf
    with pytest.raises(et.UsageError, match="diverged, so it is not saved"):
        trainer.save(tmp_path)
    assert bytes_in(tmp_path) == before


def test_ctrl_c_soon_after_a_resume_still_saves(tmp_path):
    def stop(trainer, row):
        raise KeyboardInterrupt

    et.Trainer(Toy, et.PPO(**QUICK), num_envs=1, report_every=1).save(tmp_path)
    with pytest.raises(KeyboardInterrupt), et.Trainer.load(tmp_path, env=Toy, out=tmp_path) as run:
        run.train(99, stop)
    assert et.Trainer.load(tmp_path, env=Toy).train(0)["env_steps"] == 16


@pytest.mark.usefixtures("raw_units")
@pytest.mark.parametrize(
    ("toy", "message"),
    [
        ({"pay": lambda *_: 1e30}, r"a reward of size 1e\+30 at its step 0"),
        ({"observe": lambda t: np.float32([1e22 * (t == 2)])}, r"observation of size 1e\+22"),
    ],
)
def test_no_huge_number_enters_a_buffer_past_a_connector_or_from_a_dataset(toy, message, tmp_path):
    def env():
        return Toy(spaces.Box(-np.inf, np.inf, (1,)), **toy)

    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, et.DQN(), learner=lambda batch: batch).train(8)
    with pytest.raises(et.UsageError, match=message):
        et.Trainer(env, et.DQN(), dataset=et.record(env, tmp_path, 1))
