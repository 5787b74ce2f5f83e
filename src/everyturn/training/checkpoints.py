"""The checkpoint format: `checkpoint.json`, and one safetensors file per section.

Files of tensors are named by their content and written first. Replacing `checkpoint.json` then
switches to them in one step, so a crash at any moment leaves one whole checkpoint.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from everyturn import __version__
from everyturn.errors import UsageError
from everyturn.files import FilePath, replacing, sync
from everyturn.spaces.layout import Array

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
_TENSORS = re.compile(r"[a-z]+-[0-9a-f]{16}\.safetensors")


def write_checkpoint(folder: Path, sections: Mapping[str, Any]) -> None:
    """Each section is a tree of dicts, lists, tuples, plain values and numeric arrays."""
    index: dict[str, Any] = {"format_version": FORMAT_VERSION, "everyturn": __version__}
    index["sections"] = entries = {}
    scratch = folder / "tensors.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, tree in sections.items():
            arrays: dict[str, Array] = {}
            entries[name] = entry = {"data": _pack(tree, arrays, name)}
            if arrays:
                save_file(arrays, scratch)
                scratch.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
                sync(scratch)
                entry["sha256"] = digest = _digest(scratch)
                entry["file"] = scratch.replace(folder / f"{name}-{digest[:16]}.safetensors").name
        with replacing(folder / INDEX) as path:
            path.write_text(json.dumps(index, indent=1), "utf-8")
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"Cannot save to {folder}: {error}. Any earlier checkpoint there is intact."
        ) from error
    finally:
        _sweep(folder)


def _sweep(folder: Path) -> None:
    """Remove the files of tensors that the current checkpoint does not name."""
    index = (folder / INDEX).read_text("utf-8", "replace") if (folder / INDEX).is_file() else ""
    for path in folder.iterdir() if folder.is_dir() else ():
        stale = _TENSORS.fullmatch(path.name) and path.name not in index
        if stale or path.name == "tensors.partial" or re.fullmatch(r"\.tmp\w{6}", path.name):
            path.unlink()


def read_checkpoint(folder: FilePath, *names: str) -> dict[str, Any]:
    """Those of the sections `names` that the checkpoint has."""
    folder = Path(folder).expanduser()
    if not (folder / INDEX).is_file():
        raise UsageError(f"{folder} is not a saved run: it has no {INDEX}.")
    while True:
        text = (folder / INDEX).read_bytes()
        with damage_reported(folder):
            index = json.loads(text)
            if index["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{folder} has format version {index['format_version']}, which is newer than "
                    f"the {FORMAT_VERSION} that everyturn {__version__} reads. Upgrade everyturn."
                )
            try:
                entries = index["sections"].items()
                return {name: _section(folder, entry) for name, entry in entries if name in names}
            except FileNotFoundError:
                if (folder / INDEX).read_bytes() == text:  # else a running trainer just saved
                    raise


@contextmanager
def damage_reported(folder: FilePath) -> Iterator[None]:
    """For code that takes a checkpoint's content on trust."""
    try:
        yield
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OSError, SafetensorError) as error:
        cause = f"{INDEX} lacks {error}" if isinstance(error, KeyError) else error
        cause = (
            f"{INDEX} is not JSON ({error})" if isinstance(error, json.JSONDecodeError) else cause
        )
        raise UsageError(f"The checkpoint in {folder} is damaged: {cause}.") from error


def _section(folder: Path, entry: Mapping[str, Any]) -> Any:
    arrays = {}
    if "file" in entry:
        path = folder / Path(entry["file"]).name
        if _digest(path) != entry["sha256"]:
            raise ValueError(f"{path.name} does not match its checksum")
        arrays = load_file(path)
    return _unpack(entry["data"], arrays)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _pack(value: Any, arrays: dict[str, Array], where: str) -> Any:
    """JSON for `value`. What JSON lacks is a dict with one key that starts with "$"."""
    if hasattr(value, "detach"):
        return {"$tensor": _pack(value.numpy(force=True), arrays, where)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        key = f"{len(arrays)}:{where}"
        arrays[key] = np.require(value, requirements="C")
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": key}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        parts = [_pack(part, arrays, f"{where}/{i}") for i, part in enumerate(value)]
        return parts if isinstance(value, list) else {"$tuple": parts}
    if not isinstance(value, Mapping):
        raise UsageError(
            f"A {type(value).__name__} cannot be saved (at {where}). A state is made of numbers, "
            "text, numeric arrays, lists, tuples and dicts."
        )
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: _pack(part, arrays, f"{where}/{key}") for key, part in value.items()}
    return {"$dict": _pack([list(pair) for pair in value.items()], arrays, where)}


def _unpack(data: Any, arrays: Mapping[str, Array]) -> Any:
    match data:
        case {"$array": key}:
            return arrays[key]
        case {"$scalar": key}:
            return arrays[key][()]
        case {"$tensor": array}:
            import torch

            return torch.tensor(_unpack(array, arrays))
        case {"$float": text}:
            return float(text)
        case {"$tuple": parts}:
            return tuple(_unpack(parts, arrays))
        case {"$dict": pairs}:
            return dict(_unpack(pairs, arrays))
        case dict():
            return {key: _unpack(part, arrays) for key, part in data.items()}
        case list():
            return [_unpack(part, arrays) for part in data]
    return data
