"""A run replaces and removes its own files alone, and loses none of its work."""

import contextlib
import errno
import json
import os
import random
import re
import shutil
import signal
import stat
import time
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import everyturn as et
from everyturn.core.learning.updater import Updater
from everyturn.core.training.folders import RunFolder
from tests.marks import first_in_ci
from tests.toys import QUICK, Toy, weights_of

FIRST_RELEASE = Path(__file__).parents[2] / "samples" / "release-0.1.0" / "run-folder"


def trainer_of(env="CartPole-v1", **settings):
    return et.Trainer(env, et.PPO(**QUICK), **{"num_envs": 1, "report_every": 1} | settings)


def trained(out, steps=64, **settings):
    with trainer_of(out=out, **settings) as trainer:
        trainer.train(steps)
    return trainer


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def bytes_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows_in(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def steps_in(folder, name="metrics.jsonl"):
    return [row["env_steps"] for row in rows_in(folder, name)]


def saved_steps(folder, **code):
    return et.Trainer.load(folder, **code).train(0)["env_steps"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_in_the_parent_of_a_run_called_best_is_refused(tmp_path, overwrite):
    trained(tmp_path / "best")
    put(tmp_path / "best/notes.txt")
    before = bytes_in(tmp_path)
    with pytest.raises(et.UsageError, match=r"best.*in the way"):
        trainer_of(out=tmp_path, overwrite=overwrite)
    assert bytes_in(tmp_path) == before


def test_saving_into_the_parent_of_a_run_called_best_leaves_that_run(tmp_path):
    trained(tmp_path / "best")
    before = bytes_in(tmp_path)
    trainer_of().save(tmp_path)
    trainer_of(seed=1).save(tmp_path, overwrite=True)
    with (
        et.Trainer.load(tmp_path, out=tmp_path) as trainer,
        pytest.warns(UserWarning, match="No best checkpoint"),
    ):
        trainer.train(64)
    assert bytes_in(tmp_path / "best") == before


@pytest.mark.parametrize("name", ["settings.json", "metrics.jsonl", "checkpoint.json", ".lock"])
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_users_file_with_the_name_of_a_runs_is_never_replaced(tmp_path, name, after_a_run):
    if after_a_run:
        trained(tmp_path)
    put(tmp_path / name, '{"mine": 1}')
    before = bytes_in(tmp_path)
    with pytest.raises(et.UsageError, match=f"{name} is in the way"):
        trainer_of().save(tmp_path)
    with pytest.raises(et.UsageError, match=f"{name} is in the way"):
        trainer_of(out=tmp_path, overwrite=True)
    assert bytes_in(tmp_path) == before


LOOKALIKES = [
    "best/notes.txt",
    "best/policies-0123456789abcdef.safetensors",
    "model-0123456789abcdef.safetensors",
    "tensorboard/events.out.tfevents.1.other",
    "tensors.partial",
    ".tmpabc123",
    ".settings.json.partial",
]


@pytest.mark.parametrize("recorded", [True, False])
def test_overwriting_removes_all_of_the_old_run_and_nothing_else(cli, recorded):
    trained("run", tensorboard=True)
    cli("export", "run")
    if not recorded:
        shutil.rmtree("run/.everyturn", ignore_errors=True)
    for name in LOOKALIKES:
        put(Path("run", name))
    trainer_of("Acrobot-v1", out="run", overwrite=True).close()
    assert [Path("run", name).read_text() for name in LOOKALIKES] == ["mine"] * len(LOOKALIKES)
    left = {path.relative_to("run").as_posix() for path in bytes_in("run")} - set(LOOKALIKES)
    assert {name.split("-")[0] for name in left if name[0] != "."} == {
        *("checkpoint.json", "settings.json", "metrics.jsonl", "policies", "training")
    }
    assert (len(list(Path("run").glob("policies-*"))), steps_in("run")) == (1, [])


def test_a_run_that_fails_at_once_does_not_replace_the_old_one(tmp_path):
    trained(tmp_path)
    before = bytes_in(tmp_path)
    with (
        pytest.raises(ZeroDivisionError, match="Nothing of this run is saved"),
        trainer_of(lambda: Toy(pay=lambda *_: 1 / 0), out=tmp_path, overwrite=True) as trainer,
    ):
        trainer.train(16)
    assert bytes_in(tmp_path) == before


def test_saving_keeps_every_row_of_a_long_run(tmp_path):
    trainer = et.Trainer("CartPole-v1", et.DQN(train_every=1, learning_starts=9999), report_every=1)
    trainer.train(3000)
    trainer.save(tmp_path / "one")
    et.Trainer.load(tmp_path / "one").save(tmp_path / "one")
    et.Trainer.load(tmp_path / "one").save(tmp_path / "two")
    assert steps_in(tmp_path / "one") == steps_in(tmp_path / "two") == list(range(1, 3001))


def test_a_closed_trainer_that_saves_to_its_folder_keeps_its_best(tmp_path):
    trainer = trained(tmp_path)
    best = bytes_in(tmp_path / "best")
    trainer.save(tmp_path)
    assert bytes_in(tmp_path / "best") == best != {}


def run_in(folder):
    """The bytes of a run's files, by their names."""
    names = {path.relative_to(folder): each for path, each in bytes_in(folder).items()}
    return {x: each for x, each in names.items() if not str(x).startswith((".", "earlier-run"))}


def test_saving_over_another_run_moves_all_of_it_aside(tmp_path):
    trained(tmp_path, tensorboard=True)
    first, second = run_in(tmp_path), trainer_of("Acrobot-v1")
    put(tmp_path / "notes.txt")
    with pytest.warns(UserWarning, match="now in .*earlier-run-1"):
        second.save(tmp_path)
    second.train(16)
    second.save(tmp_path)  # its own checkpoint
    with pytest.warns(UserWarning, match="now in .*earlier-run-2"):
        trainer_of().save(tmp_path)
    trainer_of().save(tmp_path, overwrite=True)
    assert run_in(tmp_path / "earlier-run-1") == first
    assert [saved_steps(each) for each in sorted(tmp_path.glob("earlier-run-*"))] == [64, 16]
    assert (tmp_path / "notes.txt").exists()
    assert not (tmp_path / "best").exists()


def test_a_run_that_went_on_meanwhile_is_another_run(tmp_path):
    trained(tmp_path, 32)
    stale = et.Trainer.load(tmp_path)
    with et.Trainer.load(tmp_path, out=tmp_path) as trainer:
        trainer.train(32)
    with pytest.warns(UserWarning, match="held another run"):
        stale.save(tmp_path)
    assert (saved_steps(tmp_path), saved_steps(tmp_path / "earlier-run-1")) == (32, 64)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("way", ["out", "overwrite", "save"])
def test_going_back_to_the_best_checkpoint_loses_nothing(tmp_path, way, recorded):
    def pay(obs, action):
        return float(trainer._metrics.env_steps == 32)

    settings = {"eval_every": 16, "eval_episodes": 1}
    with trainer_of(lambda: Toy(pay=pay), out=tmp_path, **settings) as trainer:
        trainer.train(80)
    if not recorded:
        shutil.rmtree(tmp_path / ".everyturn", ignore_errors=True)
    best, idle = bytes_in(tmp_path / "best"), lambda: Toy(pay=lambda *_: 0.0)
    if way == "save":
        et.Trainer.load(tmp_path / "best", env=idle).save(tmp_path)
    else:
        overwrite = way == "overwrite"
        et.Trainer.load(tmp_path / "best", env=idle, out=tmp_path, overwrite=overwrite).close()
    assert (saved_steps(tmp_path, env=Toy), steps_in(tmp_path)) == (32, [16, 32, 48, 64, 80])
    with et.Trainer.load(tmp_path, env=idle, out=tmp_path) as again:
        again.train(8)
    assert steps_in(tmp_path) == [16, 32, 40]
    assert steps_in(tmp_path, "metrics-undone.jsonl") == [48, 64, 80]
    assert bytes_in(tmp_path / "best") == best
    copy = et.Trainer.load(tmp_path / "before-rollback-1", env=Toy)
    assert weights_of(copy) == weights_of(trainer)


def test_a_folder_of_the_first_release_is_resumed_and_replaced(tmp_path):
    run = shutil.copytree(FIRST_RELEASE, tmp_path / "run")
    put(run / "best/notes.txt")
    rows = rows_in(run)
    with et.Trainer.load(run, out=run) as trainer:
        trainer.train(8)
    assert (rows_in(run)[:-1], len(list(run.glob("*.safetensors")))) == (rows, 2)
    trainer_of().save(run, overwrite=True)
    assert [path.name for path in (run / "best").iterdir()] == ["notes.txt"]


def test_a_second_trainer_on_one_folder_is_refused_or_takes_it_over(tmp_path):
    first = trainer_of(out=tmp_path / "run")
    first.train(32)
    for second in (lambda out: et.Trainer.load(out, out=out), trainer_of().save):
        with pytest.raises(et.UsageError, match="Another trainer in this process"):
            second(tmp_path / "run")
    with trainer_of(out=tmp_path / "run", overwrite=True) as second:
        second.train(16)
        with pytest.raises(et.UsageError, match="lost its run folder"):
            first.train(16)
        first.save(tmp_path / "other")
        first.close()
        second.train(32)
    assert (steps_in(tmp_path / "run"), steps_in(tmp_path / "other")) == ([16, 32, 48], [16, 32])


def test_a_second_ctrl_c_in_an_update_saves_the_last_whole_round(tmp_path, monkeypatch):
    whole, update = trainer_of(), Updater.update
    whole.train(48)

    def impatient(*arguments, **keywords):
        if trainer._learners["policy"].env_steps == 64:
            with torch.no_grad():
                trainer._learners["policy"].updater.weights.blocks[0].add_(1)  # half an update
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return update(*arguments, **keywords)

    monkeypatch.setattr(Updater, "update", impatient)
    with pytest.raises(KeyboardInterrupt) as stop, trainer_of(out=tmp_path) as trainer:
        trainer.train(999)
    assert saved_steps(tmp_path) == 48
    assert weights_of(et.Trainer.load(tmp_path)) == weights_of(whole)
    assert "48 of the 48 steps taken are saved" in stop.value.__notes__[0]


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGHUP), SystemExit),
    ],
)
def test_an_error_or_a_hangup_in_a_callback_saves_the_run_and_its_row(tmp_path, mishap, error):
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(error), trainer_of(out=tmp_path) as trainer:
            trainer.train(160, lambda _, row: row["env_steps"] == 48 and mishap())
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (saved_steps(tmp_path), steps_in(tmp_path)) == (48, [16, 32, 48])


def test_a_run_under_nohup_ignores_a_hangup(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with trainer_of(out=tmp_path) as trainer:
            trainer.train(32, lambda *_: signal.raise_signal(signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert saved_steps(tmp_path) == 32


def test_sigterm_ends_an_evaluation_that_hangs(tmp_path):
    def pay(obs, action):
        if trainer._metrics.env_steps:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(5)
            pytest.fail("The signal was ignored.")
        return 0.0

    trainer = trainer_of(lambda: Toy(pay=pay), out=tmp_path, eval_every=16)
    with pytest.raises(SystemExit, match="143"), trainer:
        trainer.train(32)
    assert (saved_steps(tmp_path, env=Toy), steps_in(tmp_path)) == (16, [16])


def test_a_file_system_that_cannot_sync_folders_takes_a_run(tmp_path, monkeypatch):
    def fsync(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    trained(tmp_path)
    assert saved_steps(tmp_path) == 64


@pytest.mark.parametrize("setting", ["out", "start_from", "dataset", "eval_opponent", "save"])
def test_a_path_with_an_escape_in_it_is_refused(tmp_path, setting):
    path = f"{tmp_path}/runs\test\new"
    with pytest.raises(et.UsageError, match=r"control character.*backslash"):
        trainer_of().save(path) if setting == "save" else trainer_of(**{setting: path})
    assert not list(tmp_path.iterdir())


def test_runs_that_start_together_get_a_folder_each(cli, monkeypatch):
    begin, others = et.Trainer.__init__, [("train", "CartPole-v1", "--steps", 16)]

    def overtaken(self, *arguments, **settings):
        while others:
            cli(*others.pop())
        begin(self, *arguments, **settings)

    monkeypatch.setattr(et.Trainer, "__init__", overtaken)
    cli("train", "CartPole-v1", "--steps", 8)
    assert [steps_in(run) for run in sorted(Path("runs").iterdir())] == [[8], [16]]


def test_resuming_into_another_folder_names_that_folder(cli):
    trained("A")
    assert "Saved in B after 80" in cli("resume", "A", "--steps", 16, "--set", "out=B")
    assert (saved_steps("A"), saved_steps("B")) == (64, 80)
    assert Path("B/best/checkpoint.json").exists()


@pytest.mark.parametrize(
    "command", [["plot", "run", "--out"], ["export", "run", "--out"], ["eval", "run", "--gif"]]
)
def test_an_output_never_replaces_a_file_of_a_run(cli, command):
    trained("run")
    Path("link.png").symlink_to("run/metrics.jsonl")
    before = bytes_in("run")
    for path in ("run/checkpoint.json", "link.png", next(Path("run/best").glob("policies-*"))):
        assert "belongs to the run" in cli(*command, path, fails=True)
    assert bytes_in("run") == before


def test_a_users_own_graph_is_neither_replaced_nor_removed(cli):
    trained("run")
    put("run/policy.onnx")
    assert "policy.onnx is in the way" in cli("export", "run", fails=True)
    with pytest.warns(UserWarning, match="policy.onnx stays"):
        trainer_of().save("run", overwrite=True)
    assert Path("run/policy.onnx").read_text() == "mine"


class Workspace:
    """Does random things to nested folders, and remembers what must survive them."""

    FOLDERS = ("a", "a", "a/best", "a/b", "a/b/best", "a/tensorboard", ".")
    NAMES = (*LOOKALIKES, "notes.txt", "policy.onnx", "settings.json", "best/checkpoint.json")

    def __init__(self, root, seed):
        self.root, self.rng = root, random.Random(seed)
        self.foreign, self.rows = {}, defaultdict(set)  # bytes by file, and rows' tags by folder
        self.run_in, self.loadable, self.trainers = {}, set(), []

    def folder(self):
        return self.root / self.rng.choice(self.FOLDERS)

    def put_a_file(self):
        if not (path := self.folder() / self.rng.choice(self.NAMES)).exists():
            put(path, f"[{self.rng.random()}]")
            self.foreign[path] = path.read_bytes()

    def start(self):
        out, overwrite = self.rng.choice([None, self.folder(), self.folder()]), self.flip()
        self.use(trainer_of(out=out, overwrite=overwrite), out, run=object(), tags=[])

    def load(self):
        if self.loadable:
            source = self.rng.choice(sorted(self.loadable))
            home = source if source in self.run_in else source.parent
            out = self.rng.choice([None, source, home, home, self.folder()])
            steps = saved_steps(source)
            tags = [row["tag"] for row in rows_in(home) if row["env_steps"] <= steps]
            trainer = et.Trainer.load(source, out=out, overwrite=self.flip())
            self.use(trainer, out, self.run_in[home], tags, goes_on=out in (source, home))

    def use(self, trainer, out, run, tags, goes_on=False):
        for other in self.trainers:
            other.lost |= out is not None and other.out == out
        trainer.out, trainer.run, trainer.tags, trainer.lost = out, run, tags, False
        self.trainers.append(trainer)
        trainer.closed = False
        if out:
            self.written(trainer, out, replaced=not goes_on)
        self.train(trainer)
        if self.flip():
            self.close(trainer)

    def train(self, trainer=None):
        def callback(_, row):
            trainer.tags.append(row.setdefault("tag", self.rng.random()))
            if (luck := self.rng.random()) < 0.1:
                signal.raise_signal(signal.SIGINT)
            elif luck < 0.2:
                raise ZeroDivisionError

        if trainer := trainer or self.some_trainer():
            with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError):
                trainer.train(48, callback)
            if trainer.out:
                assert trainer.closed or not trainer.lost
                trainer.closed = trainer.lost = False
                self.written(trainer, trainer.out, replaced=False)
                assert saved_steps(trainer.out) == trainer.train(0)["env_steps"]

    def save(self):
        if trainer := self.some_trainer():
            folder = self.folder()
            with warnings.catch_warnings(record=True, action="always") as caught:
                trainer.save(folder)
            moved = [re.search(r"now in (.*)\. To", str(each.message)) for each in caught]
            aside = [Path(each[1]) for each in moved if each]
            assert aside or self.run_in.get(folder, trainer.run) is trainer.run
            self.rows |= dict.fromkeys(aside, self.rows[folder])
            self.written(trainer, folder, replaced=bool(aside))
            assert weights_of(et.Trainer.load(folder)) == weights_of(trainer)

    def close(self, trainer=None):
        if trainer := trainer or self.some_trainer():
            trainer.close()
            trainer.closed = True

    def lose_the_record(self):
        """The first release kept none."""
        if (folder := self.folder()) in self.run_in and all(
            each.out != folder or each.closed for each in self.trainers
        ):
            shutil.rmtree(folder / ".everyturn", ignore_errors=True)

    def written(self, trainer, folder, replaced):
        if replaced:
            self.rows[folder] = set()
            if folder / "best" not in self.run_in:
                self.loadable.discard(folder / "best")
        self.run_in[folder] = trainer.run
        self.rows[folder] |= set(trainer.tags)
        self.loadable.add(folder)

    def some_trainer(self):
        return self.trainers and self.rng.choice(self.trainers[-3:])

    def flip(self):
        return self.rng.random() < 0.5

    def step(self):
        actions = [self.start, self.load, self.train, self.save] * 2
        action = self.rng.choice([*actions, self.put_a_file, self.close, self.lose_the_record])
        before = bytes_in(self.root)
        try:
            action()
        except et.UsageError as error:
            causes = (
                "in the way|already holds|Another trainer|has lost|written to since|is the best"
            )
            assert re.search(causes, str(error))
            assert bytes_in(self.root) == before
        assert {path: path.read_bytes() for path in self.foreign} == self.foreign
        for folder, tags in self.rows.items():
            names = [path.name for path in folder.glob("metrics*.jsonl")]
            assert tags <= {row["tag"] for name in names for row in rows_in(folder, name)}
            assert steps_in(folder) == sorted(set(steps_in(folder)))
            index = folder / "best/checkpoint.json"
            if index.exists() and index not in self.foreign:
                self.loadable.add(index.parent)
        if bytes_in(self.root) != before:
            for folder in self.loadable:
                assert et.load_policy(folder).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.filterwarnings("ignore:No best checkpoint", "ignore:.*policy.onnx stays")
@pytest.mark.parametrize("seed", first_in_ci(range(4)))
def test_no_sequence_of_commands_loses_a_file_a_row_or_a_run(tmp_path, seed):
    workspace = Workspace(tmp_path, seed)
    for _ in range(4):
        workspace.put_a_file()
    for _ in range(40):
        workspace.step()
    for trainer in workspace.trainers:
        trainer.close()
    assert any(workspace.rows.values())
    assert all(saved_steps(folder) > 0 for folder in workspace.loadable)


def test_each_later_call_of_train_writes_the_replay_buffer_once(tmp_path, monkeypatch):
    written, save = [], RunFolder.save

    def noting(folder, sections):
        written.append((sections["training"]["goal"], "replay" in sections))
        save(folder, sections)

    with et.Trainer(Toy, et.DQN(hidden=(8,)), out=tmp_path) as trainer:
        monkeypatch.setattr(RunFolder, "save", noting)
        for _ in range(3):
            trainer.train(8)
    assert written == [(8, True), (8, True), (16, True), (24, True)]  # the first buffer is empty
    assert et.Trainer.load(tmp_path, env=Toy).train(0)["policies"]["policy"]["buffer_steps"] == 24
