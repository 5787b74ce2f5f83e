"""The one codec for values: in checkpoints, in datasets and in messages to workers.

A value becomes JSON data. What JSON lacks is a dict with a single key that starts with "$".
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from everyturn.core.spaces.layout import Array, objects
from everyturn.errors import UsageError

USER_CODE = "user_code"
INHERITED = "$inherited"  # in an older algorithm of the user's: what a subclass of ours gets


class UserCode(dict[str, Any]):
    """Stands for code that a file cannot hold. It has the name under `USER_CODE`, and any settings.

    It is a class of its own, so that no dict of the user's can be taken for one.
    """


_AS_IS = {type(None), bool, int, str}
_CONTAINERS: dict[str, Any] = {
    "$graph": GraphInstance,  # before tuple, since it is one
    "$tuple": tuple,
    "$frozenset": frozenset,
    "$bytes": bytes,
}


def encode(
    value: Any,
    arrays: dict[str, Any] | None = None,
    other: Callable[[Any], Any] | None = None,
    where: str = "the value",
) -> Any:
    """JSON data for `value`. Numeric arrays go to `arrays`, if that is given, and are named.

    `other` gives a stand-in for an object of any other class. Without it, such objects are refused.
    """
    if type(value) in _AS_IS:  # most values are, and the checks below take far longer
        return value

    def part(item: Any, key: object) -> Any:
        return encode(item, arrays, other, f"{where}/{key}")

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        kind = "$array" if isinstance(value, np.ndarray) else "$scalar"
        if arrays is None or value.dtype.kind == "U" or kind == "$scalar":
            flat = value.ravel().tolist()
            plain = value.dtype.kind != "f" or np.isfinite(value).all()
            return {kind: [flat if plain else encode(flat), value.dtype.str, list(value.shape)]}
        arrays[name := f"{len(arrays)}:{where}"] = np.require(value, requirements="C")
        return {kind: name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, Path):
        return {"$path": str(value)}
    if isinstance(value, list):
        return [part(item, i) for i, item in enumerate(value)]
    if isinstance(value, UserCode):
        return {"$code": encode(dict(value), arrays, other, where)}
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: part(item, key) for key, item in value.items()}
        return {"$dict": part([list(pair) for pair in value.items()], "items")}
    for kind, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {kind: [part(item, i) for i, item in enumerate(value)]}
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"$objects": part(_packed(value, other, where), "packed")}
    if hasattr(value, "detach"):
        return {"$tensor": encode(value.numpy(force=True), arrays, other, where)}
    if other is None:
        raise UsageError(
            f"A {type(value).__name__} cannot be saved (at {where}). Values must be made of "
            "numbers, text, arrays, tuples, lists and dicts."
        )
    return encode(other(value), arrays, None, where)


def decode(data: Any, arrays: Mapping[str, Any] | None = None) -> Any:
    if isinstance(data, list):
        return [decode(item, arrays) for item in data]
    if not isinstance(data, dict):
        return data
    return _value_of({key: decode(item, arrays) for key, item in data.items()}, arrays)


def _value_of(data: dict[str, Any], arrays: Mapping[str, Any] | None = None) -> Any:
    """What a JSON object stands for, whose values are decoded already."""
    if len(data) != 1 or not (kind := next(iter(data))).startswith("$"):
        return data
    content = data[kind]
    match kind:
        case "$array" | "$scalar":
            named = isinstance(content, str)
            array = (arrays or {})[content] if named else np.array(*content[:2]).reshape(content[2])
            return array if kind == "$array" else array[()]
        case "$float":
            return float(content)
        case "$path":
            return Path(content)
        case "$dict":
            return dict(content)
        case "$code":
            return UserCode(content)
        case "$graph":
            return GraphInstance(*content)
        case "$objects":
            table, codes = content
            return objects(from_json(table.tobytes()))[np.asarray(codes)]
        case "$tensor":
            import torch

            return torch.tensor(content)
    return _CONTAINERS[kind](content)


def to_json(value: Any, other: Callable[[Any], Any] | None = None) -> str:
    return json.dumps(encode(value, None, other))


def from_json(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_value_of)


def _packed(column: Array, other: Callable[[Any], Any] | None, where: str) -> list[Array]:
    """The distinct values of `column` as the bytes of a JSON list, and a code for each entry."""
    values = column.ravel()
    identities = np.fromiter(map(id, values), np.int64, len(values))
    _, firsts, inverse = np.unique(identities, return_index=True, return_inverse=True)
    table: dict[str, int] = {}
    codes = np.zeros(len(firsts), np.int64)
    for i in firsts.argsort():  # in order of appearance, so that equal columns give equal bytes
        text = json.dumps(encode(values[firsts[i]], None, other, where))
        codes[i] = table.setdefault(text, len(table))
    listed = np.frombuffer(bytearray(f"[{','.join(table)}]", "ascii"), np.uint8)
    return [listed, codes[inverse].reshape(column.shape)]
