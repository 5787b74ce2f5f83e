"""What a trainer stores and when, and how it takes that up again."""

import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from everyturn.core import seams
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.config_io import code_in
from everyturn.core.storage.checkpoints import (
    INDEX,
    checkpoint_digest,
    damage_reported,
    read_checkpoint,
)
from everyturn.core.storage.codec import UserCode
from everyturn.core.storage.ownership import BEST, CORE, EXTRAS, TENSORBOARD, RunFiles, in_the_way
from everyturn.core.training import runs, stored_weights
from everyturn.core.training.divergence import require_sound
from everyturn.core.training.env_calls import EnvCalls
from everyturn.core.training.folders import RunFolder, is_taken
from everyturn.core.training.learners import Learners
from everyturn.core.training.metrics import Metrics, read_metrics
from everyturn.core.training.rounds import Rounds
from everyturn.core.training.scores import Score, same_scale
from everyturn.core.training.settings import RunSettings, path_of
from everyturn.errors import UsageError, require


class LoadedCheckpoint:
    """A checkpoint that is being loaded. `home` is its run's folder, the parent for a best one."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self.home, self.folder = path.resolve(), RunFiles.owner_of(path).folder, None
        out = settings.get("out") and path_of(settings["out"]).resolve()
        if out in (self.path, self.home) and (path / INDEX).is_file():  # lock it before reading
            self.folder = RunFolder(out, bool(settings.get("overwrite")))
        try:
            self.digests = {each: checkpoint_digest(each) for each in (self.path, self.home)}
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
        builder: PolicyBuilder,
        learners: Learners,
        metrics: Metrics,
        calls: EnvCalls,
        rounds: Rounds,
        score: Score,
        lagrangian: "seams.Lagrangian | None",
    ) -> None:
        self._rounds, self._score, self._lagrangian = rounds, score, lagrangian
        self._env, self._settings, self._builder = env, settings, builder
        self._learners, self._metrics, self._calls = learners, metrics, calls
        self.folder: RunFolder | None = None
        self.goal = 0  # the step at which the latest call of `train` ends
        self.saved_steps: int | None = None  # of this run's checkpoint in the run folder
        # By folder, the checkpoint that this trainer read or wrote. Any other is another run's.
        self._own: dict[Path, str | None] = {}
        self._best: Mapping[str, Any] | None = None  # the best checkpoint, until it is written
        self._incomparable = False  # whether the stored best one won on another scale
        self._last_score: float | None = None
        self._rolls_back: Path | None = None  # the run whose best checkpoint was loaded
        self._replaces = self._begun = self._growing = self._trained = False
        self._first_step, self._best_due, self._checkpoint_due = 0, 0.0, 0.0

    def restore(self, loaded: LoadedCheckpoint) -> None:
        """All but the learners and the league, which may need to know the environment's agents."""
        saved = loaded.saved
        with damage_reported(loaded.path):
            training = saved["training"]
            stored_weights.adopt(self._builder, saved["policies"]["policies"])
            self._metrics.set_state(training["metrics"])
            self.goal = training["goal"]
            self._calls.set_state(training["env_calls"])
            self._rounds.earlier_states = training["behind"] if self._rounds.overlap else {}
            bounded = saved["run"]["settings"].get("constraints", {}).keys()
            if saved.get("replay") and bounded != self._settings.constraints.keys():
                raise UsageError(
                    f"The steps in this run's replay buffers were stored under the constraints "
                    f"{[*bounded]}. Change only their bounds, or begin a new run with start_from=."
                )
            if self._lagrangian and bounded:
                self._lagrangian.set_state(training["constraints"])
            if not runs.same_task(saved["run"], self._described()):
                self._metrics.note_change()
        for row in read_metrics(loaded.home, self._metrics.env_steps):
            self._metrics.keep(row)
        self._own, self._first_step = dict(loaded.digests), self._metrics.env_steps
        self._rolls_back = loaded.home if loaded.home != loaded.path else None

    def restore_learners(self, loaded: LoadedCheckpoint) -> None:
        saved = loaded.saved
        with damage_reported(loaded.path):
            states = {x: saved["training"]["learners"][x] for x in saved["policies"]["policies"]}
            self._learners.set_state(states)
            self._learners.restore_buffers(saved.get("replay", {}))
            kinds = [
                code_in(each) * isinstance(each, UserCode)
                for each in (run["settings"]["league"] for run in (saved["run"], self._described()))
            ]
            if (matches := self._builder.matches) and (state := saved["training"]["league"]):
                if kinds[0] != kinds[1]:
                    raise UsageError(
                        "The run was trained with another kind of league, whose state this one "
                        "cannot take. Pass the same class, or begin a new run with start_from=."
                    )
                matches.set_state(state)

    def open(self, out: Path, loaded: LoadedCheckpoint | None) -> None:
        """Make `out` the run folder."""
        settings, files = self._settings, RunFiles(out)
        if settings.tensorboard:
            require("tensorboard", "tensorboard")
            if (out / TENSORBOARD).is_file():
                raise in_the_way(out / TENSORBOARD)
        if loaded and loaded.folder:
            self.folder, loaded.folder = loaded.folder, None
            self._take_up_best(files)
            if self.folder.path == loaded.path:  # new settings may yet ruin the run
                self.saved_steps = self._metrics.env_steps
                self._checkpoint_due = time.monotonic() + settings.checkpoint_seconds
            return
        self._require_vacant(files)
        files.require_room(BEST, [f"{BEST}/{INDEX}"])
        self.folder = RunFolder(out, settings.overwrite)
        self._require_vacant(files)  # another process may have come and gone meanwhile
        self._replaces = files.has_run
        if not self._replaces:
            self.checkpoint()

    def _open_again(self, out: Path) -> None:
        """After `close`."""
        folder = RunFolder(out)
        if folder.files.has_run and checkpoint_digest(out) != self._own.get(folder.path):
            folder.close()
            raise UsageError(
                f"{out} has been written to since this trainer was closed, so training cannot go "
                "on there. Load that run, or save() this trainer to another folder and load that."
            )
        self.folder, self._first_step = folder, self._metrics.env_steps
        self._begun = self._growing = self._replaces = False
        self.saved_steps = None

    def _take_up_best(self, files: RunFiles) -> None:
        """The best checkpoint may be newer than the last, if the run was killed or rolled back."""
        with suppress(UsageError, KeyError):
            best = files.of(BEST) and read_checkpoint(files.folder / BEST, "run", "training")
            if best and same_scale(best["run"], self._described()):
                self._score.bar = best["training"]["best"]
            elif best:
                self._incomparable = math.isfinite(best["training"]["best"])

    def _require_vacant(self, files: RunFiles) -> None:
        if not self._settings.overwrite and is_taken(files):
            raise UsageError(
                f"{files.folder} already holds a run. Resume it, choose another folder, or replace "
                "it with overwrite=True (--overwrite)."
            )

    @contextmanager
    def training(self) -> Iterator[None]:
        """Save at both ends of a call of `train`. An error gets a note of what is saved."""
        if self._settings.out and not self.folder:
            self._open_again(self._settings.out)
        if self.folder and (self.folder.lost or self._begun):
            self._record_goal(self.folder)
        self._trained = True
        try:
            yield
        except BaseException as error:
            with suppress(UsageError):  # the first error says more
                self._write_best()
                if self._begun or self._growing:
                    self.checkpoint()
            if self.folder:
                error.add_note(self.status())
            raise
        self._write_best()
        self.checkpoint()

    def _record_goal(self, folder: RunFolder) -> None:
        """The goal alone is not worth writing the replay buffers that the last call has saved."""
        bulky = self._settings.save_buffer and self._learners.replay
        saved = self._trained and self.saved_steps == self._metrics.env_steps and not folder.lost
        if bulky and saved:
            due = time.monotonic() + self._settings.checkpoint_seconds
            self._checkpoint_due = max(self._checkpoint_due, due)
        else:
            self.checkpoint()

    def status(self) -> str:
        if not self.folder or self.folder.lost or self.saved_steps is None:
            return "Nothing of this run is saved."
        if not self._metrics.env_steps:
            return "No step was taken."
        return (
            f"{self.saved_steps:,} of the {self._metrics.env_steps:,} steps taken are saved in "
            f"{self.folder.path}."
        )

    def round_done(self) -> None:
        if not self.folder or self._growing:
            return
        if self.saved_steps is None:
            self.checkpoint()
        self.folder.set_rows(self._metrics.lines(), growing=True)
        if self._settings.tensorboard:
            self.folder.open_board(self._first_step)
        self._growing = True

    def add_row(self, row: Mapping[str, Any], score: float | None, last: bool) -> None:
        self._metrics.keep(row)
        self._last_score, bar = score, self._score.bar
        if not self.folder:
            return
        self.folder.add(row)
        if self._score.is_best(score, last):
            if self._score.bar < bar:  # the task has changed
                self._write_best()
                self._incomparable = True
            self._best = self._sections(buffers=False)
            if self._score.evaluated and "evaluation" in row:  # other scores come too often
                self._write_best()
        elif self._incomparable and self._lagrangian and not self._best:  # it kept other bounds
            self._set_best_aside(self.folder)
            self.folder.files.replace(BEST, {})

    def _write_best(self) -> None:
        best, self._best = self._best, None
        if best and self.folder:
            self._replace_best(self.folder, best)
            self._best_due = time.monotonic() + self._settings.checkpoint_seconds / 10

    def _replace_best(self, folder: RunFolder, sections: Mapping[str, Any]) -> None:
        self._set_best_aside(folder)
        folder.save_best(sections)

    def _set_best_aside(self, folder: RunFolder) -> None:
        """One that won on another scale may be the better policy still, so it is kept."""
        if self._incomparable and folder.files.of(BEST):
            folder.keep_a_copy("earlier-best", [BEST], of=BEST)
        self._incomparable = False

    def checkpoint_if_due(self) -> None:
        if self._best and time.monotonic() > self._best_due:
            self._write_best()
        if self.folder and time.monotonic() > self._checkpoint_due:
            try:
                self.checkpoint()
            except UsageError:
                if self._learners.whole:  # or else the next round replaces the lost learner
                    raise

    def checkpoint(self) -> None:
        if not self.folder:
            return
        settings, began = self._settings, time.monotonic()
        if self._begun:
            self._write(self.folder, self._sections(settings.save_buffer))
        else:
            self._store(self.folder, self._sections(settings.save_buffer), self._replaces)
        self._begun, self.saved_steps = True, self._metrics.env_steps
        cost = time.monotonic() - began  # of a large replay buffer, mostly
        self._checkpoint_due = began + cost + max(settings.checkpoint_seconds, 4 * cost)

    def save(self, path: Path, overwrite: bool) -> None:
        if self.folder and not self.folder.lost and path.resolve() == self.folder.path:
            return self.checkpoint()
        sections = self._sections(self._settings.save_buffer)
        with closing(RunFolder(path)) as folder:
            own = self._own.get(folder.path)
            replaces = folder.files.has_run and not (own and own == checkpoint_digest(folder.path))
            moved = replaces and not overwrite and folder.keep_a_copy("earlier-run", CORE + EXTRAS)
            self._store(folder, sections, replaces)
            if self._trained and not (self.folder or replaces) and folder.files.of(BEST):
                self._take_up_best(folder.files)
                if self._score.is_best(self._last_score, last=True):
                    self._replace_best(folder, self._sections(buffers=False))
        if moved:
            warnings.warn(
                f"{path} held another run, which is now in {moved}. To delete such a run instead, "
                "save with overwrite=True.",
                stacklevel=3,
            )
        return None

    def _store(self, folder: RunFolder, sections: Mapping[str, Any], replaces: bool) -> None:
        if folder.path == self._rolls_back and not replaces:
            folder.keep_a_copy("before-rollback", CORE)
            self._rolls_back = None
        self._write(folder, sections)
        folder.describe(sections["run"], replaces)
        if folder is not self.folder or not self._growing:
            folder.set_rows(self._metrics.lines(), growing=False)

    def _write(self, folder: RunFolder, sections: Mapping[str, Any]) -> None:
        if not self._learners.whole and (folder.path / INDEX).is_file():
            raise UsageError(
                f"Part of the replay buffers is lost, so the checkpoint in {folder.path} is kept. "
                "Load that one, or save to an empty folder."
            )
        folder.save(sections)
        self._own[folder.path] = checkpoint_digest(folder.path)

    def _described(self) -> dict[str, Any]:
        return runs.described(self._env, self._builder, self._settings)

    def _sections(self, buffers: bool) -> dict[str, Any]:
        builder, learners = self._builder, self._learners
        learners.catch_up()
        learners.require_finite()
        sections = {
            "run": self._described(),
            "policies": builder.policy_set.record(),
            "training": {
                "learners": learners.get_state(),
                "metrics": self._metrics.get_state(),
                "league": builder.matches.stored() if builder.matches else None,
                "goal": self.goal,
                "best": self._score.bar,
                "env_calls": self._calls.get_state(),
                "behind": self._rounds.earlier_states,
            },
        }
        if self._lagrangian:
            sections["training"]["constraints"] = self._lagrangian.get_state()
        if buffers:
            sections["replay"] = learners.buffers()
        for name in learners:
            require_sound(name, sections, learners.non_finite_by_design[name])
        return sections

    def finish(self) -> None:
        """A trainer that is closed without training still replaces or rolls back the run."""
        if self.folder and not (self.folder.lost or self._trained) and self.saved_steps is None:
            self.checkpoint()

    def close(self) -> None:
        folder, self.folder = self.folder, None
        if folder:
            folder.close()
