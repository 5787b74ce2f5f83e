"""A run folder while one trainer writes to it: its lock, checkpoints, settings and metrics."""

import gc
import itertools
import json
import secrets
import shutil
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from everyturn.core.storage.checkpoints import INDEX, read_checkpoint, write_checkpoint
from everyturn.core.storage.files import sync
from everyturn.core.storage.json_text import json_text
from everyturn.core.storage.ownership import (
    BEST,
    CORE,
    EXPORT,
    EXTRAS,
    LOCK,
    SETTINGS,
    TENSORBOARD,
    UNDONE,
    RunFiles,
    in_the_way,
)
from everyturn.core.training.metrics import METRICS, line_of, read_metrics, scalars
from everyturn.errors import UsageError, require

_IN_USE: "weakref.WeakValueDictionary[Path, RunFolder]" = weakref.WeakValueDictionary()


def is_taken(files: RunFiles) -> bool:
    """Whether it holds a run, other than one that began to train and never took a step."""
    if files.has_run and not (any(map(files.of, EXTRAS)) or any(read_metrics(files.folder))):
        with suppress(UsageError, LookupError, TypeError):  # a damaged run may yet be mended
            training = read_checkpoint(files.folder, "training")["training"]
            return bool(training["metrics"]["totals"][0] or not training["goal"])
    return files.has_run


class RunFolder:
    """Holds the folder's lock until it is closed. The system frees the lock of a killed process.

    With `take_over`, another trainer of this process that has the folder loses it.
    """

    def __init__(self, path: Path, take_over: bool = False) -> None:
        self.path = path = path.resolve()
        self.files, self.lost = RunFiles(path), False
        self._board: Any = None
        with self._writing():
            if (home := RunFiles.owner_of(path).folder) != path:
                raise UsageError(
                    f"{path} is the best checkpoint of the run in {home}, so no other can be "
                    "written there. To go back to it, load it with that run's folder as out=."
                )
            for part in CORE:
                self.files.require_room(part, [part])
            if (path / LOCK).exists() and (path / LOCK).stat().st_size:  # locking would empty it
                raise in_the_way(path / LOCK)
            if path in _IN_USE:
                gc.collect()  # closes a trainer that nothing refers to
            if other := _IN_USE.get(path):
                if not take_over:
                    raise UsageError(
                        f"Another trainer in this process is using the run folder {path}. Call "
                        "its close() first, or take the folder from it with overwrite=True."
                    )
                other.close()
                other.lost = True
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(path / LOCK, timeout=0, thread_local=False)
            try:
                self._lock.acquire()
            except Timeout:
                raise UsageError(f"Another process is using the run folder {path}.") from None
            _IN_USE[path] = self
            self.files.remove_scratch()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self.lost:
            raise UsageError(
                f"This trainer has lost its run folder {self.path} to a newer one with "
                "overwrite=True. Use the newer trainer, or save() this one to another folder."
            )
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"Cannot save to {self.path}: {error}. Any earlier checkpoint there is intact."
            ) from error

    def save(self, sections: Mapping[str, Any]) -> None:
        with self._writing():
            if (self.path / METRICS).exists():
                sync(self.path / METRICS)
            self._replace_checkpoint(INDEX, "", sections)

    def save_best(self, sections: Mapping[str, Any]) -> None:
        with self._writing():
            if path := self.files.obstacle(BEST, [f"{BEST}/{INDEX}"]):
                warnings.warn(f"No best checkpoint is kept: {in_the_way(path)}", stacklevel=2)
            else:
                self._replace_checkpoint(BEST, f"{BEST}/", sections)

    def _replace_checkpoint(self, part: str, prefix: str, sections: Mapping[str, Any]) -> None:
        with self.files.scratch() as scratch:
            names = write_checkpoint(scratch, sections)
            self.files.replace(part, {prefix + name: scratch / name for name in names})

    def describe(self, run: Mapping[str, Any], replaces: bool) -> None:
        """Write the settings. If this run `replaces` another, remove what is left of that one."""
        with self._writing():
            self._replace_file(SETTINGS, [json_text(run, indent=1).encode()])
            if replaces:
                self._replace_file(METRICS, [])
                for part in EXTRAS:
                    self.files.replace(part, {})
                if (self.path / EXPORT).exists():
                    warnings.warn(
                        f"{self.path / EXPORT} stays, since no run here wrote it. It does not hold "
                        "this run's policy.",
                        stacklevel=2,
                    )

    def set_rows(self, lines: Iterable[bytes], growing: bool) -> None:
        """Make `lines` the metrics. Rows that were there and are not among them go to UNDONE.

        Later rows than those of `lines` stay where they are, unless the file is `growing` on.
        """
        with self._writing(), self.files.scratch() as scratch:
            old, parted = map(line_of, read_metrics(self.path)), list[bytes]()
            with (scratch / METRICS).open("wb") as file:
                for line in lines:
                    file.write(line)
                    if not parted and (there := next(old, line)) != line:
                        parted.append(there)
                if not (parted or growing):
                    file.writelines(old)
            if undone := [*parted, *old]:
                earlier = [(self.path / name).read_bytes() for name in self.files.of(UNDONE)]
                self._replace_file(UNDONE, earlier + undone)
            self.files.replace(METRICS, {METRICS: scratch / METRICS})

    def _replace_file(self, name: str, chunks: Iterable[bytes]) -> None:
        with self.files.scratch() as scratch:
            (scratch / name).write_bytes(b"".join(chunks))
            self.files.replace(name, {name: scratch / name})

    def keep_a_copy(self, stem: str, parts: Iterable[str], of: str = ".") -> Path:
        """Copy these parts of the run, or `of` one of its folders, to a new folder in this one."""
        folders = (self.path / f"{stem}-{count}" for count in itertools.count(1))
        with self._writing(), self.files.scratch() as scratch:
            for name in (name for part in parts for name in self.files.of(part)):
                (scratch / name).parent.mkdir(exist_ok=True)
                sync(shutil.copyfile(self.path / name, scratch / name))
            copy = (scratch / of).rename(next(folder for folder in folders if not folder.exists()))
            sync(self.path)
            return copy

    def open_board(self, env_steps: int) -> None:
        require("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        with self._writing():
            folder, suffix = self.path / TENSORBOARD, f".{secrets.token_hex(4)}"
            self._board = SummaryWriter(
                str(folder), purge_step=env_steps + 1, filename_suffix=suffix
            )
            self._board.flush()
            names = [f"{TENSORBOARD}/{each.name}" for each in folder.glob(f"*{suffix}")]
            self.files.claim(TENSORBOARD, names)

    def add(self, row: Mapping[str, Any]) -> None:
        with self._writing():
            with (self.path / METRICS).open("ab") as file:
                file.write(line := line_of(row))
            if self._board:
                for name, value in scalars(json.loads(line)).items():
                    self._board.add_scalar(name, value, row["env_steps"])
                self._board.flush()

    def close(self) -> None:
        if _IN_USE.get(self.path) is self:
            del _IN_USE[self.path]
            try:
                if self._board:
                    self._board.close()
            finally:
                self._lock.release()
