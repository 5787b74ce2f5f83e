"""A run folder: its lock, settings, metrics and checkpoints."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from everyturn.errors import UsageError, require
from everyturn.files import replacing, sync
from everyturn.training.checkpoints import INDEX, write_checkpoint
from everyturn.training.metrics import METRICS, line_of, scalars, write_metrics

SETTINGS, BEST, TENSORBOARD = "settings.json", "best", "tensorboard"


class RunFolder:
    """Holds the folder's lock until it is closed. The system frees the lock of a killed process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._board: Any = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = FileLock(
                path.resolve() / ".lock", timeout=0, is_singleton=True, thread_local=False
            )
            self._lock.acquire()
        except Timeout:
            raise UsageError(f"Another process is using the run folder {path}.") from None
        except OSError as error:
            raise UsageError(f"Cannot write to the run folder {path}: {error}") from error

    @property
    def has_run(self) -> bool:
        return any((self.path / name).exists() for name in (INDEX, METRICS, SETTINGS))

    def clear(self) -> None:
        """Remove what an earlier run wrote beside its checkpoint, and nothing else."""
        if (self.path / BEST / INDEX).exists():
            shutil.rmtree(self.path / BEST)
        for events in (self.path / TENSORBOARD).glob("events.out.tfevents.*"):
            events.unlink()

    def begin(self, run: Mapping[str, Any], rows: Iterable[Mapping[str, Any]]) -> None:
        """Write the settings, and replace the metrics."""
        try:
            with replacing(self.path / SETTINGS) as path:
                path.write_text(json.dumps(run, indent=1, skipkeys=True), "utf-8")
            write_metrics(self.path, rows)
        except OSError as error:
            raise UsageError(f"Cannot write to the run folder {self.path}: {error}") from error

    def open_board(self, env_steps: int) -> None:
        require("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._board = SummaryWriter(str(self.path / TENSORBOARD), purge_step=env_steps + 1)

    def add(self, row: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(line := line_of(row))
        if self._board:
            for name, value in scalars(json.loads(line)).items():
                self._board.add_scalar(name, value, row["env_steps"])
            self._board.flush()

    def save(self, sections: Mapping[str, Any]) -> None:
        if (self.path / METRICS).exists():
            sync(self.path / METRICS)
        write_checkpoint(self.path, sections)

    def close(self) -> None:
        if self._board:
            self._board.close()
        self._lock.release()
