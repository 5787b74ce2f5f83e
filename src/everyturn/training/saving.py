"""What a trainer stores and when, and how it takes that up again."""

import math
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from everyturn.errors import UsageError, require
from everyturn.policies.training_set import TrainingSet
from everyturn.storage.checkpoints import INDEX, damage_reported, read_checkpoint
from everyturn.storage.ownership import BEST, TENSORBOARD, RunFiles, in_the_way
from everyturn.training import runs, stored_weights
from everyturn.training.env_calls import EnvCalls
from everyturn.training.folders import RunFolder
from everyturn.training.learners import Learners
from everyturn.training.metrics import Metrics, read_metrics
from everyturn.training.rounds import Rounds
from everyturn.training.scores import yardstick
from everyturn.training.settings import RunSettings, path_of


class Origin:
    """A checkpoint that is being loaded. `home` is its run's folder, the parent for a best one."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, owner = path.resolve(), RunFiles.owner_of(path)
        self.home, self.folder = owner.folder, None
        out = settings.get("out") and path_of(settings["out"]).resolve()
        if out in (self.path, self.home) and (path / INDEX).is_file():  # lock it before reading
            self.folder = RunFolder(out, bool(settings.get("overwrite")))
        try:
            self.run_id = owner.run_id
            self.saved = read_checkpoint(path, "run", "policies", "training", bulky=["replay"])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.folder:
            self.folder.close()


class Saver:
    """A run that is already in the run folder stays untouched until a round has succeeded."""

    def __init__(
        self,
        env: Any,
        settings: RunSettings,
        policy_set: TrainingSet,
        learners: Learners,
        metrics: Metrics,
        calls: EnvCalls,
        rounds: Rounds,
    ) -> None:
        self._rounds = rounds
        self._env, self._settings, self._policy_set = env, settings, policy_set
        self._learners, self._metrics, self._calls = learners, metrics, calls
        self.folder: RunFolder | None = None
        self.goal = 0  # the step at which the latest call of `train` ends
        self.saved_steps: int | None = None  # of this run's checkpoint in the run folder
        self._run_id, self._best = uuid.uuid4().hex, -math.inf
        self._rolls_back: Path | None = None  # the run whose best checkpoint was loaded
        self._replaces = self._begun = self._growing = self._trained = False
        self._first_step, self._best_due, self._checkpoint_due = 0, 0.0, 0.0

    def restore(self, origin: Origin) -> None:
        """All but the learners, of which some need to know the environment's agents."""
        saved, pool = origin.saved, self._policy_set.pool
        with damage_reported(origin.path):
            training = saved["training"]
            stored_weights.adopt(self._policy_set, saved["policies"]["policies"])
            self._metrics.set_state(training["metrics"])
            self.goal, self._best = training["goal"], _best_in(training, self._settings)
            self._calls.set_state(training.get("env_calls", {}))
            self._rounds.behind = training.get("behind", {}) if self._rounds.overlap else {}
            if pool and training["league"]:
                pool.set_state(training["league"])
        for row in read_metrics(origin.home, self._metrics.env_steps):
            self._metrics.keep(row)
        self._run_id, self._first_step = origin.run_id, self._metrics.env_steps
        self._rolls_back = origin.home if origin.home != origin.path else None

    def restore_learners(self, origin: Origin) -> None:
        saved = origin.saved
        with damage_reported(origin.path):
            states = {x: saved["training"]["learners"][x] for x in saved["policies"]["policies"]}
            self._learners.set_state(states)
            self._learners.restore_buffers(saved.get("replay", {}))

    def open(self, out: Path, origin: Origin | None) -> None:
        """Make `out` the run folder."""
        settings, files = self._settings, RunFiles(out)
        if settings.tensorboard:
            require("tensorboard", "tensorboard")
            if (out / TENSORBOARD).is_file():
                raise in_the_way(out / TENSORBOARD)
        if origin and origin.folder:
            self.folder, origin.folder = origin.folder, None
            self._best = _best_score(files, settings)
            if self.folder.path == origin.path:
                self.saved_steps = self._metrics.env_steps
            return
        self._require_vacant(files)
        files.require_room(BEST, [f"{BEST}/{INDEX}"])
        self.folder = RunFolder(out, settings.overwrite)
        self._require_vacant(files)  # another process may have come and gone meanwhile
        self._best, self._replaces = -math.inf, files.has_run
        if not self._replaces:
            self.checkpoint()

    def _require_vacant(self, files: RunFiles) -> None:
        if files.has_run and not self._settings.overwrite:
            raise UsageError(
                f"{files.folder} already holds a run. Resume it, choose another folder, or replace "
                "it with overwrite=True (--overwrite)."
            )

    @contextmanager
    def training(self) -> Iterator[None]:
        """Save at both ends of a call of `train`. An error gets a note of what is saved."""
        self._trained = True
        if self._begun or (self.folder and self.folder.lost):
            self.checkpoint()  # records the goal
        try:
            yield
        except BaseException as error:
            if self._begun and self._learners.whole:
                with suppress(UsageError):  # the first error says more
                    self.checkpoint()
            if self.folder:
                error.add_note(self.status())
            raise
        self.checkpoint()

    def status(self) -> str:
        if not self.folder or self.folder.lost or self.saved_steps is None:
            return "Nothing of this run is saved."
        return (
            f"{self.saved_steps:,} of the {self._metrics.env_steps:,} steps taken are saved in "
            f"{self.folder.path}."
        )

    def round_done(self) -> None:
        if not self.folder or self._growing:
            return
        if not self._begun:
            self.checkpoint()
        self.folder.set_rows(self._metrics.lines(), growing=True)
        if self._settings.tensorboard:
            self.folder.open_board(self._first_step)
        self._growing = True

    def add_row(self, row: Mapping[str, Any], score: float | None, sure: bool) -> None:
        """A `sure` score is worth a save each time. Others are noisy, and come often."""
        settings = self._settings
        self._metrics.keep(row)
        if not self.folder:
            return
        self.folder.add(row)
        if score is not None and score > self._best and (sure or time.monotonic() > self._best_due):
            self._best = score
            self._best_due = time.monotonic() + settings.checkpoint_seconds / 10
            self.folder.save_best(self._sections(buffers=False))

    def checkpoint_if_due(self) -> None:
        if self.folder and time.monotonic() > self._checkpoint_due:
            self.checkpoint()

    def checkpoint(self) -> None:
        if not self.folder:
            return
        settings, began = self._settings, time.monotonic()
        if self._begun:
            self.folder.save(self._sections(settings.save_buffer))
        else:
            self._store(self.folder, self._sections(settings.save_buffer), self._replaces)
        self._begun, self.saved_steps = True, self._metrics.env_steps
        cost = time.monotonic() - began  # of a large replay buffer, mostly
        self._checkpoint_due = began + cost + max(settings.checkpoint_seconds, 4 * cost)

    def save(self, path: Path) -> None:
        if self.folder and not self.folder.lost and path.resolve() == self.folder.path:
            return self.checkpoint()
        sections = self._sections(self._settings.save_buffer)
        with closing(RunFolder(path)) as folder:
            files = folder.files
            return self._store(folder, sections, files.has_run and files.run_id != self._run_id)

    def _store(self, folder: RunFolder, sections: Mapping[str, Any], replaces: bool) -> None:
        if folder.path == self._rolls_back:
            folder.keep_a_copy()
            self._rolls_back = None
        folder.save(sections)
        folder.describe(self._run_id, sections["run"], replaces)
        folder.set_rows(self._metrics.lines(), growing=False)

    def _sections(self, buffers: bool) -> dict[str, Any]:
        policy_set, learners = self._policy_set, self._learners
        learners.catch_up()
        learners.require_finite()
        sections = {
            "run": runs.described(self._env, policy_set, self._settings),
            "policies": policy_set.record(),
            "training": {
                "learners": learners.get_state(),
                "metrics": self._metrics.get_state(),
                "league": policy_set.pool.get_state() if policy_set.pool else None,
                "goal": self.goal,
                "best": self._best,
                "best_by": yardstick(self._settings),
                "env_calls": self._calls.get_state(),
                "behind": self._rounds.behind,
            },
        }
        return sections | {"replay": learners.buffers()} if buffers else sections

    def finish(self) -> None:
        """A trainer that is closed without training still replaces or rolls back the run."""
        if self.folder and not (self.folder.lost or self._trained) and self.saved_steps is None:
            self.checkpoint()

    def close(self) -> None:
        folder, self.folder = self.folder, None
        if folder:
            folder.close()


def _best_in(training: Mapping[str, Any], settings: RunSettings) -> float:
    """A score by another metric, or on other data, does not count."""
    usual = not (settings.best_by or settings.eval_env or settings.eval_env_args)
    same = training["best_by"] == yardstick(settings) if "best_by" in training else usual
    return training["best"] if same else -math.inf


def _best_score(files: RunFiles, settings: RunSettings) -> float:
    """The best checkpoint may be newer than the last, if the run was killed or rolled back."""
    with suppress(UsageError, KeyError):
        if files.of(BEST):
            return _best_in(read_checkpoint(files.folder / BEST, "training")["training"], settings)
    return -math.inf
