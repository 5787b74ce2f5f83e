"""A saved run comes back whole, or is refused with the cause."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import everyturn as et
from everyturn.core.learning.learner import Round
from tests.toys import QUICK, Toy, fix_outputs, loaded, network_of, weights_of

SAMPLES = Path(__file__).parents[2] / "samples"


def masked():
    return Toy(info=lambda t: {"action_mask": np.int8([0, 1, 1])})


def test_a_loaded_policy_obeys_masks_and_insists_on_them(tmp_path):
    trainer = et.Trainer(masked, et.PPO(**QUICK))
    trainer.train(8)
    fix_outputs(network_of(trainer).actor, [9.0, 0.0, 1.0])
    policy, info = loaded(trainer, tmp_path), {"action_mask": [0, 1, 1]}
    assert policy.act([0], info=info) == 2
    assert {policy.act([0], info=info, explore=True) for _ in range(1000)} == {1, 2}
    assert policy.probabilities([0], info=info) == pytest.approx(
        [0, 1 / (1 + np.e), np.e / (1 + np.e)]
    )
    with pytest.raises(et.UsageError, match="trained with action masks"):
        policy.act([0])
    with pytest.raises(et.UsageError, match=r"obs has shape \(2,\)"):
        policy.act([0, 0], info=info)


def update_on_a_fixed_batch(trainer, times):
    rollout = et.Runner("CartPole-v1").sample(40)
    for _ in range(times):
        trainer._learners["policy"].learn([rollout], Round(0, 0, 16, True))


def test_five_updates_saved_and_five_more_equal_ten(tmp_path, python):
    straight, halted = (et.Trainer("CartPole-v1", et.PPO(**QUICK)) for _ in range(2))
    update_on_a_fixed_batch(straight, 10)
    straight.save(tmp_path / "straight")
    update_on_a_fixed_batch(halted, 5)
    halted.save(tmp_path / "halted")
    python(f"""
import everyturn as et, tests.core.storage.test_checkpoints as here
trainer = et.Trainer.load({str(tmp_path / "halted")!r})
here.update_on_a_fixed_batch(trainer, 5)
trainer.save({str(tmp_path / "halted")!r})
""")
    one, other = (
        (tmp_path / name / "checkpoint.json").read_text() for name in ("straight", "halted")
    )
    assert one == other  # with the checksums of the weights and moments
    assert '"updates": 10' in one


@pytest.mark.parametrize("save_buffer", [True, False])
def test_dqn_goes_on_with_its_schedules_target_and_buffer(save_buffer, tmp_path):
    algorithm = et.DQN(
        epsilon=[(0, 1), (1000, 0.05)],
        lr=[(0, 1e-3), (1000, 0)],
        learning_starts=500,
        prioritized=True,
    )
    trainer = et.Trainer("CartPole-v1", algorithm, save_buffer=save_buffer)
    trainer.train(600)
    trainer.save(tmp_path)
    again = et.Trainer.load(tmp_path)
    targets = [each._learners["policy"].updater.target.blocks[0] for each in (trainer, again)]
    assert torch.equal(*targets)
    assert again._policy_set.policies["policy"].scheduled["epsilon"] == pytest.approx(0.43)
    found = again.train(0)["policies"]["policy"]
    assert (found["lr"], found["buffer_steps"]) == (pytest.approx(4e-4), 600 * save_buffer)
    metrics = again.train(400)
    assert (metrics["env_steps"], metrics["policies"]["policy"]["epsilon"]) == (
        1000,
        pytest.approx(0.05),
    )


def test_a_resumed_run_plays_new_episodes(tmp_path):
    trainer = et.Trainer("CartPole-v1", et.DQN())
    trainer.train(8)
    trainer.save(tmp_path)
    (again := et.Trainer.load(tmp_path)).train(8)
    batch = again._learners["policy"].sampler.buffer.sample(500, n_step=99)
    assert len({tuple(obs) for obs in batch["obs"][batch["t"] == 0]}) == 2
    assert batch["durations"].max() == 8
    assert not batch["terminateds"].any()


@pytest.fixture
def run(tmp_path):
    trainer = et.Trainer("CartPole-v1", et.PPO(**QUICK))
    trainer.train(16)
    trainer.save(tmp_path / "run")
    return tmp_path / "run"


def edit(folder, change):
    index = json.loads((folder / "checkpoint.json").read_text())
    change(index)
    (folder / "checkpoint.json").write_text(json.dumps(index))


@pytest.mark.parametrize("load", [et.Trainer.load, et.load_policy])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: edit(run, lambda index: index.update(format_version=99)), "newer.*Upgrade"),
        (
            lambda run: edit(run, lambda index: index["sections"].pop("policies")),
            "damaged.*lacks 'policies'",
        ),
        (lambda run: (run / "checkpoint.json").write_text('{"format_v'), "damaged.*not JSON"),
        (lambda run: next(run.glob("policies-*")).write_bytes(b"12"), "policies-.*checksum"),
        (lambda run: next(run.glob("policies-*")).unlink(), "damaged.*No such file"),
        (lambda run: shutil.rmtree(run), "not a saved run"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_refused(run, damage, message, load):
    damage(run)
    with pytest.raises(et.UsageError, match=message):
        load(run)


def test_loading_never_imports_what_a_file_names(run, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    edit(run, lambda index: index["sections"]["run"]["data"].update(env="trap:Env"))
    with pytest.raises(et.UsageError, match=r"never imports.*env="):
        et.Trainer.load(run)
    edit(run, lambda index: index["sections"]["run"]["data"]["settings"].update(model="trap:Model"))
    with pytest.raises(et.UsageError, match="model="):
        et.Trainer.load(run, env="CartPole-v1")


def test_a_run_refuses_an_environment_with_other_spaces(run):
    with pytest.raises(et.UsageError, match=r"Agent 'agent'.*policy 'policy'"):
        et.Trainer.load(run, env="Acrobot-v1")


@pytest.mark.parametrize("failing", ["checkpoints.save_file", "files.os.fsync"])
def test_a_full_disk_leaves_the_last_checkpoint(run, failing, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer, files = et.Trainer.load(run), sorted(run.iterdir())
    before = weights_of(trainer)
    trainer.train(16)
    monkeypatch.setattr(f"everyturn.core.storage.{failing}", full)
    with pytest.raises(et.UsageError, match="No space left"):
        trainer.save(run)
    assert (weights_of(et.Trainer.load(run)), sorted(run.iterdir())) == (before, files)


def test_a_run_folder_keeps_metrics_and_the_best_checkpoint(tmp_path):
    def pay(obs, action):
        return 1.0 if trainer._metrics.env_steps in range(32, 64) else 0.0

    def callback(_, metrics):
        metrics["mine"] = np.float32(3)
        return metrics["env_steps"] == 96

    settings = {
        "num_envs": 1,
        "report_every": 16,
        "eval_every": 32,
        "eval_episodes": 1,
        "tensorboard": True,
    }
    with et.Trainer(lambda: Toy(pay=pay), et.PPO(**QUICK), out=tmp_path, **settings) as trainer:
        assert trainer.train(1000, callback)["env_steps"] == 96
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["env_steps"], row["mine"]) for row in rows] == [(16 * k, 3) for k in range(1, 7)]
    assert et.Trainer.load(tmp_path / "best", env=Toy).train(0)["env_steps"] == 32
    assert json.loads((tmp_path / "settings.json").read_text())["algorithm"]["rollout_steps"] == 16

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in board.Scalars("evaluation/return")] == [
        (32, 5),
        (64, 0),
        (96, 0),
    ]
    assert len(board.Scalars("mine")) == 6


def test_an_environments_error_arrives_after_a_checkpoint_and_training_can_go_on(tmp_path):
    failures = [ZeroDivisionError()]

    def pay(obs, action):
        if trainer._metrics.env_steps == 32 and failures:
            raise failures.pop()
        return 0.0

    trainer = et.Trainer(lambda: Toy(pay=pay), et.PPO(**QUICK), num_envs=1, out=tmp_path)
    with pytest.raises(ZeroDivisionError):
        trainer.train(99)
    assert et.Trainer.load(tmp_path, env=Toy).train(0)["env_steps"] == 32
    assert trainer.train(16)["env_steps"] == 48


def test_the_stored_sample_of_format_1_opens_whole():
    """It is 40 steps of DQN on CartPole, with normalisation, a view and a prioritized buffer."""
    policy = et.load_policy(SAMPLES / "checkpoint-v1")
    assert [policy.act([0, x, 0, y]) for x in (-3, 3) for y in (-3, 3)] == [0, 1, 0, 0]
    metrics = et.Trainer.load(SAMPLES / "checkpoint-v1").train(8)
    assert (metrics["env_steps"], metrics["policies"]["policy"]["buffer_steps"]) == (48, 48)


def test_the_stored_sample_of_a_league_opens_whole():
    metrics = et.Trainer.load(SAMPLES / "checkpoint-v1-league").train(8)
    assert [each["step"] for each in metrics["league"]["snapshots"]] == [0, 32, 64]


def test_saving_over_another_run_leaves_no_best_of_that_one(tmp_path):
    with et.Trainer("CartPole-v1", et.PPO(**QUICK), out=tmp_path) as trainer:
        trainer.train(512)
    et.Trainer.load(tmp_path).save(tmp_path)
    assert (tmp_path / "best").exists()
    et.Trainer("Acrobot-v1").save(tmp_path, overwrite=True)
    assert not (tmp_path / "best").exists()


@pytest.mark.parametrize("algorithm", [et.PPO(**QUICK), {"policy": et.PPO(**QUICK)}])
def test_loading_changes_only_the_settings_that_are_given(algorithm, tmp_path):
    et.Trainer("Pendulum-v1", algorithm, env_args={"max_episode_steps": 7}).save(tmp_path)
    metrics = et.Trainer.load(tmp_path, lr=0.25, env_args={"g": 5}).train(128)
    assert (metrics["policies"]["policy"]["lr"], metrics["episode_length"]) == (0.25, 7)
    with pytest.raises(et.UsageError, match=r"as in et\.PPO\(lr="):
        et.Trainer("Pendulum-v1", lr=0.25)
