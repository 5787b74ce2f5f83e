"""Which files of a folder its run wrote. Only those are ever replaced or removed.

A run's files fall into parts, such as its checkpoint or its settings. A record lists each part's
files with their fingerprints, so a file that the user has put in the place of one is theirs.
"""

import filecmp
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from everyturn.core.storage.checkpoints import INDEX, checkpoint_files
from everyturn.core.storage.files import replacing, sync
from everyturn.errors import UsageError

SETTINGS, BEST, TENSORBOARD, EXPORT = "settings.json", "best", "tensorboard", "policy.onnx"
METRICS, UNDONE, LOCK = "metrics.jsonl", "metrics-undone.jsonl", ".lock"
CORE = (INDEX, SETTINGS, METRICS)  # the parts that every run has, each named by its main file
EXTRAS = (BEST, TENSORBOARD, UNDONE, EXPORT, f"{BEST}/{EXPORT}")
_PRIVATE = ".everyturn"  # holds the record, and files while they are written
_EVENTS = "events.out.tfevents."
# What a run's metrics, event files and exported graphs contain.
_FIRST_KEY = b'{"env_steps": '
_ROW_KEYS = (b"env_steps", b"agent_steps", b"steps_per_second")
_GRAPH_NAMES = (b"pkg.torch.export", b"network.actor.weight0")

_Entry = tuple[str, str | None]  # a file's name and its fingerprint


class RunFiles:
    """Names are relative to the folder, with slashes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._record = folder / _PRIVATE / "files.json"

    @classmethod
    def owner_of(cls, checkpoint: Path) -> "RunFiles":
        """The run that holds a checkpoint: the one in that folder, or the one whose best it is."""
        checkpoint = checkpoint.resolve()
        parent = cls(checkpoint.parent)
        return parent if checkpoint.name == BEST and parent.of(BEST) else cls(checkpoint)

    @property
    def has_run(self) -> bool:
        return any(map(self.of, CORE))

    def of(self, part: str) -> list[str]:
        """The files of one part that are there, and are the run's own."""
        if part.startswith(BEST) and self._best_is_taken():
            return []
        recorded = [
            name
            for name, fingerprint in self._read().get(part, ())
            if ".." not in Path(name).parts
            and not Path(name).is_absolute()
            and _fingerprint(self.folder / name) == fingerprint
        ]
        known = self._recognized(part) if part in CORE else []  # even if edited or converted
        return list(dict.fromkeys(recorded + known))

    def obstacle(self, part: str, names: Iterable[str]) -> Path | None:
        """A file that is not the run's, and stands in the way of writing `names`."""
        own = self.of(part)
        for name in names:
            path = self.folder / name
            if os.path.lexists(path) and name not in own:
                return path
            if path.parent != self.folder and path.parent.is_file():
                return path.parent
        return self.folder / BEST if part == BEST and self._best_is_taken() else None

    def require_room(self, part: str, names: Iterable[str]) -> None:
        if path := self.obstacle(part, names):
            raise in_the_way(path)

    @contextmanager
    def scratch(self, purpose: str = "run") -> Iterator[Path]:
        """An empty folder in which to write files for `replace`."""
        folder = self.folder / _PRIVATE / f"{purpose}-{secrets.token_hex(8)}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def remove_scratch(self) -> None:
        """Remove what a killed trainer left half written. The caller holds the folder's lock."""
        for folder in (self.folder / _PRIVATE).glob(f"run-{'[0-9a-f]' * 16}"):
            shutil.rmtree(folder, ignore_errors=True)

    def replace(self, part: str, new: Mapping[str, Path]) -> None:
        """Move the files `new` to their names, in order, and remove the rest of the part.

        The record names old and new files meanwhile, so a crash leaves none without an owner.
        """
        old = self.of(part)
        if not (old or new):
            return
        # Writing the bytes that a file already has takes nothing from anyone.
        others = [name for name in new if name not in old]
        self.require_room(part, [n for n in others if not _same_bytes(self.folder / n, new[n])])
        entries = [(name, _fingerprint(path)) for name, path in new.items()]
        self._update(part, self._entries(old) + entries)
        for name, path in new.items():
            sync(path)
            (self.folder / name).parent.mkdir(exist_ok=True)
            sync(path.replace(self.folder / name).parent)
        for name in set(old) - set(new):
            (self.folder / name).unlink(missing_ok=True)
            if "/" in name:
                with suppress(OSError):  # it holds other files
                    (self.folder / name).parent.rmdir()
        self._update(part, entries)

    def claim(self, part: str, names: Iterable[str]) -> None:
        """Add files that a library has just made for the run."""
        self._update(part, self._entries([*self.of(part), *names]))

    def _best_is_taken(self) -> bool:
        """Whether `best` is a link, or a run of its own."""
        best = self.folder / BEST
        return best.is_symlink() or (best / _PRIVATE).exists() or _is_settings(best / SETTINGS)

    def _entries(self, names: Iterable[str]) -> list[_Entry]:
        return [(name, _fingerprint(self.folder / name)) for name in names]

    def _read(self) -> dict[str, list[_Entry]]:
        record = _json_in(self._record)
        if isinstance(record, dict) and "parts" in record:
            return record["parts"]
        return {part: self._entries(self._recognized(part)) for part in EXTRAS}

    def _update(self, part: str, entries: list[_Entry]) -> None:
        self._record.parent.mkdir(exist_ok=True)
        with FileLock(self._record.with_suffix(".lock")):  # an export may come during training
            record = {"parts": self._read() | {part: entries}}
            with replacing(self._record) as path:
                path.write_text(json.dumps(record, indent=1), "utf-8")

    def _recognized(self, part: str) -> list[str]:
        """The files of a part, known by their content, since a folder may have no record."""
        path, checkpoint = self.folder / part, checkpoint_files(self.folder)
        if not checkpoint:
            torn = (self.folder / INDEX).is_file() and _json_in(self.folder / INDEX) is None
            if not (torn and _is_settings(self.folder / SETTINGS)):
                return []
        if part == INDEX:
            return [name for name in checkpoint or [INDEX] if (self.folder / name).is_file()]
        if part == BEST:
            return [f"{BEST}/{name}" for name in checkpoint_files(path)]
        if part == TENSORBOARD:
            events = [each for each in path.glob(f"{_EVENTS}*") if _has(each, _ROW_KEYS)]
            return [f"{TENSORBOARD}/{each.name}" for each in events]
        if part == SETTINGS:
            found = _is_settings(path)
        elif part in (METRICS, UNDONE):
            found = path.is_file() and _FIRST_KEY.startswith(_head(path, len(_FIRST_KEY)))
        else:
            found = _has(path, _GRAPH_NAMES, -1)
        return [part] if found else []


def in_the_way(path: Path) -> UsageError:
    return UsageError(
        f"{path} is in the way, and the run did not write it, so it is left as it is. Move it, or "
        "choose another folder."
    )


def require_free(path: Path) -> None:
    """Refuse a path for a plot, a video or a graph that would replace a file of some run."""
    path = path.expanduser().resolve()
    for folder in path.parents[:2]:
        files, name = RunFiles(folder), path.relative_to(folder).as_posix()
        kept = (*CORE, UNDONE, LOCK, BEST, f"{BEST}/{INDEX}", TENSORBOARD)
        own = (each for part in CORE + EXTRAS for each in files.of(part))
        if files.has_run and (name in kept or name in own or name.startswith(f"{_PRIVATE}/")):
            raise UsageError(f"{path} belongs to the run in {folder}. Choose another name.")


@contextmanager
def exporting(checkpoint: Path | None, out: Path) -> Iterator[Path]:
    """Where to write the graph of `checkpoint` that is to be `out`. A run owns its policy.onnx."""
    if not checkpoint or out.parent.resolve() != checkpoint.resolve() or out.name != EXPORT:
        require_free(out)
        yield out
        return
    files = RunFiles.owner_of(checkpoint)
    name = (checkpoint.resolve() / EXPORT).relative_to(files.folder).as_posix()
    files.require_room(name, [name])
    with files.scratch("export") as scratch:
        yield scratch / EXPORT
        files.replace(name, {name: scratch / EXPORT})


def _fingerprint(path: Path) -> str | None:
    """Of the start alone for a file that grows, and of the size and first megabyte for others."""
    if not path.is_file():
        return None
    if path.name.startswith(_EVENTS):
        mark = _head(path, 24)  # the time at which it began
    elif path.suffix == ".jsonl":
        mark = _head(path, 2**16).partition(b"\n")[0]
    else:
        mark = b"%d " % path.stat().st_size + _head(path, 2**20)
    return hashlib.sha256(mark).hexdigest()[:32]


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _has(path: Path, words: Iterable[bytes], within: int = 2**16) -> bool:
    head = _head(path, within) if path.is_file() else b""
    return all(word in head for word in words)


def _same_bytes(path: Path, new: Path) -> bool:
    return path.is_file() and filecmp.cmp(path, new, shallow=False)


def _json_in(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _is_settings(path: Path) -> bool:
    found = _json_in(path)
    return isinstance(found, dict) and found.keys() == {"env", "algorithm", "settings"}
