"""The folder of a dataset that is being written: one writer, which touches only its own files."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from everyturn.core.storage.files import sync
from everyturn.errors import UsageError

_LOCK, _DRAFT = ".everyturn-dataset.lock", ".everyturn-dataset.{}.partial"


def parts_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*.parquet") if each.name[0] != ".")


class DatasetFolder:
    """Held within a `with` block. The system frees the lock of a killed process.

    A part is written as a hidden draft, so readers see only whole files, and only after `publish`.
    """

    def __init__(self, path: Path, append: bool) -> None:
        self.path, self._append = path, append
        self.parts: list[Path] = []  # those that readers see
        self._drafts: dict[Path, Path] = {}  # by the part that each will become
        self._number = 0  # of the next part

    def __enter__(self) -> "DatasetFolder":
        with ExitStack() as cleanup, self._reported():
            for folder in reversed((self.path, *self.path.parents)):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    cleanup.callback(_remove_if_empty, folder)
            try:
                cleanup.enter_context(_locked(self.path / _LOCK))
            except Timeout:
                raise UsageError(
                    f"Another dataset is being written to {self.path}. Choose another folder."
                ) from None
            if (parts := parts_in(self.path)) and not self._append:
                raise UsageError(
                    f"{self.path} already holds a dataset ({parts[0].name}). Choose another "
                    "folder, or add to this one with append=True (or --append)."
                )
            numbers = (re.fullmatch(r"part-(\d+)", each.stem) for each in parts)
            self.parts, self._number = parts, max((int(x[1]) + 1 for x in numbers if x), default=0)
            self._remove_drafts()  # of a writer that was killed
            cleanup.callback(self._remove_drafts)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _remove_drafts(self) -> None:
        for draft in self.path.glob(_DRAFT.format("*")):
            draft.unlink()

    def next_part(self) -> Path:
        self._number += 1
        return self.path / f"part-{self._number - 1:06}.parquet"

    def latest(self, part: Path) -> Path:
        """The file that has the newest content of a part."""
        return self._drafts.get(part, part)

    @contextmanager
    def drafting(self, part: Path) -> Iterator[Path]:
        """The file in which to write a new part, or an earlier one again."""
        draft = self.path / _DRAFT.format(part.stem)
        self._drafts.pop(part, None)
        with self._reported():
            yield draft
            sync(draft)
        self._drafts[part] = draft

    def publish(self) -> None:
        drafts, self._drafts = self._drafts, {}
        new = sorted(drafts.keys() - self.parts)
        with self._reported():
            for part in filter(os.path.lexists, new):
                raise FileExistsError(f"another program has written {part.name}")
            for part in (*new, *drafts.keys() - new):  # the last file must have every column
                drafts[part].replace(part)
            sync(self.path)
        self.parts += new

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            result = f"The episodes up to {self.parts[-1].name} are" if self.parts else "Nothing is"
            raise UsageError(
                f"Cannot write the dataset {self.path}: {error}. {result} kept. Choose a folder "
                "that can be written to and has enough space."
            ) from error


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path, timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # on Windows, the next writer may have it open
            path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
