"""The folder of a dataset that is being written: one writer, which touches only its own files."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from everyturn.core.storage.files import replacing
from everyturn.errors import UsageError

_LOCK = ".everyturn-dataset.lock"


class DatasetFolder:
    """Held within a `with` block. The system frees the lock of a killed process.

    If the block fails, the finished `parts` stay only if it is to `keep_partial` data.
    """

    def __init__(self, path: Path, keep_partial: bool) -> None:
        self.path, self._keep_partial = path, keep_partial
        self.parts: list[Path] = []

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
            if found := next(self.path.glob("*.parquet"), None):
                raise UsageError(
                    f"{self.path} already holds a dataset ({found.name}). Choose another folder."
                )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if failure and not self._keep_partial:
                for part in self.parts:
                    part.unlink(missing_ok=True)

    @contextmanager
    def writing(self, number: int) -> Iterator[Path]:
        """A scratch file that becomes the part `number`: the next one, or an earlier one again."""
        path, new = self.path / f"part-{number:06}.parquet", number == len(self.parts)
        with self._reported(), replacing(path) as scratch:
            yield scratch
            if new and os.path.lexists(path):
                raise FileExistsError(f"another program has written {path.name}")
        self.parts += [path] * new

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kept = self.parts and self._keep_partial
            result = f"The episodes up to {self.parts[-1].name} are" if kept else "Nothing is"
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
