"""The checkpoint format: `checkpoint.json`, and one safetensors file per section.

Files of tensors are named by their content, so those of two checkpoints can share a folder.
Replacing `checkpoint.json` then switches from one to the other in one step.
"""

import hashlib
import json
import math
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from everyturn import __version__
from everyturn.core.spaces.layout import Array
from everyturn.core.storage.codec import decode, encode
from everyturn.core.storage.files import FilePath
from everyturn.errors import UsageError

FORMAT_VERSION = 3
INDEX = "checkpoint.json"
MIXTURE = "mixture"  # the section that a saved mixture has in place of "policies"


def write_checkpoint(folder: Path, sections: Mapping[str, Any]) -> list[str]:
    """Fill an empty folder. Returns the names of the files, with the index last.

    Each section is a value that `codec.encode` takes.
    """
    index: dict[str, Any] = {"format_version": FORMAT_VERSION, "everyturn": __version__}
    index["sections"] = entries = {}
    for name, tree in sections.items():
        arrays: dict[str, Array] = {}
        entries[name] = entry = {"data": encode(tree, arrays, where=name)}
        if arrays:
            try:
                save_file(arrays, path := folder / name)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            with suppress(OSError):  # safetensors makes it private, and some drives have no modes
                path.chmod(folder.stat().st_mode & 0o666)
            entry["sha256"] = digest = _digest(path)
            entry["file"] = path.replace(folder / f"{name}-{digest[:16]}.safetensors").name
    (folder / INDEX).write_text(json.dumps(index, indent=1), "utf-8")
    return _files_in(index)


def checkpoint_files(folder: Path) -> list[str]:
    """The files of the checkpoint in `folder`, with the index last. Empty if it has none."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        return _files_in(index) if "everyturn" in index else []
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def checkpoint_digest(folder: Path) -> str | None:
    """Tells the checkpoint in `folder` from every other. The index has its files' checksums."""
    return _digest(folder / INDEX) if (folder / INDEX).is_file() else None


def _files_in(index: Mapping[str, Any]) -> list[str]:
    entries = index["sections"].values()
    return [*(Path(entry["file"]).name for entry in entries if "file" in entry), INDEX]


def read_checkpoint(folder: FilePath, *names: str, bulky: Collection[str] = ()) -> dict[str, Any]:
    """Those of the sections `names` and `bulky` that the checkpoint has.

    A bulky section has `StoredArray`s for its tables, and is left out if its file was removed.
    """
    folder = Path(folder).expanduser()
    if not (folder / INDEX).is_file():
        raise UsageError(f"{folder} is not a saved run: it has no {INDEX}.")
    text, found = (folder / INDEX).read_bytes(), {}
    with damage_reported(folder):
        index = json.loads(text)
        if index["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{folder} has format version {index['format_version']}, which is newer than "
                f"the {FORMAT_VERSION} that everyturn {__version__} reads. Upgrade everyturn."
            )
        if "policies" in names and MIXTURE in index["sections"]:
            raise UsageError(
                f"{folder} is a mixture, and not one run. It can be judged, played, loaded with "
                "et.load_policy, or be one of a league's players."
            )
        for name, entry in index["sections"].items():
            try:
                if name in names or name in bulky:
                    found[name] = _section(folder, entry, name in bulky)
            except FileNotFoundError:
                if (folder / INDEX).read_bytes() != text:  # a running trainer just saved
                    return read_checkpoint(folder, *names, bulky=bulky)
                if name not in bulky:
                    raise
                warnings.warn(
                    f"{folder} lacks {entry['file']}, so the run goes on without that {name} data.",
                    stacklevel=3,
                )
        if index["format_version"] < FORMAT_VERSION:
            from everyturn.core.storage.upgrade import upgraded  # a new run needs none of it

            return upgraded(found)
    return found


def is_mixture(folder: FilePath) -> bool:
    return bool(read_checkpoint(folder, MIXTURE))


class StoredArray:
    """An array in a safetensors file. A slice reads its rows, and holds no others in memory.

    The safetensors library's slices raise the peak memory by the whole array, with each backend.
    """

    def __init__(self, file: "_TensorFile", entry: Mapping[str, Any]) -> None:
        self._file, self._start = file, file.start + entry["data_offsets"][0]
        kind, bits = entry["dtype"][0].lower(), entry["dtype"][1:]
        self.dtype = np.dtype(bool if entry["dtype"] == "BOOL" else f"<{kind}{int(bits) // 8}")
        self.shape = tuple(entry["shape"])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        return self._read((stop - start, *self.shape[1:]), start * math.prod(self.shape[1:]))

    def __array__(self, *_: Any, **__: Any) -> Array:
        return self._read(self.shape, 0)

    def _read(self, shape: tuple[int, ...], skipped: int) -> Array:
        self._file.stream.seek(self._start + skipped * self.dtype.itemsize)
        return np.fromfile(self._file.stream, self.dtype, math.prod(shape)).reshape(shape)


class _TensorFile:
    """It stays open while its arrays are in use, so a running trainer may remove it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.stream = path.open("rb")
        weakref.finalize(self, self.stream.close)
        length = int.from_bytes(self.stream.read(8), "little")
        self.header, self.start = json.loads(self.stream.read(length)), 8 + length


@contextmanager
def damage_reported(folder: FilePath) -> Iterator[None]:
    """For code that takes a checkpoint's content on trust."""
    try:
        yield
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OSError) as error:
        cause = f"{INDEX} lacks {error}" if isinstance(error, KeyError) else error
        cause = (
            f"{INDEX} is not JSON ({error})" if isinstance(error, json.JSONDecodeError) else cause
        )
        raise UsageError(f"The checkpoint in {folder} is damaged: {cause}.") from error


def _section(folder: Path, entry: Mapping[str, Any], bulky: bool) -> Any:
    arrays: dict[str, Any] = {}
    if "file" in entry:
        path = folder / Path(entry["file"]).name
        if _digest(path) != entry["sha256"]:
            way_on = ". Remove that file to go on without it" * bulky
            raise ValueError(f"{path.name} does not match its checksum{way_on}")
        file = _TensorFile(path)
        for key in file.header.keys() - {"__metadata__"}:
            stored = StoredArray(file, file.header[key])
            arrays[key] = stored if bulky and len(stored.shape) > 1 else stored.__array__()
    return decode(entry["data"], arrays)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
