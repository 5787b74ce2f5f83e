"""Columns of Python objects as numeric arrays, for files that hold no pickle."""

import json
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from everyturn.errors import UsageError
from everyturn.spaces.layout import Array, objects


def pack(column: Array) -> dict[str, Array]:
    """The distinct values of `column` as the bytes of a JSON list, and a code for each entry."""
    values = column.ravel()
    identities = np.fromiter(map(id, values), np.int64, len(values))
    _, firsts, inverse = np.unique(identities, return_index=True, return_inverse=True)
    table: dict[str, int] = {}
    codes = np.zeros(len(firsts), np.int64)
    for i in firsts.argsort():  # in order of appearance, so that equal columns give equal bytes
        codes[i] = table.setdefault(json.dumps(_encode(values[firsts[i]])), len(table))
    return {
        "table": np.frombuffer(bytearray(f"[{','.join(table)}]", "ascii"), np.uint8),
        "codes": codes[inverse].reshape(column.shape),
    }


def unpack(packed: dict[str, Array]) -> Array:
    table = objects([_decode(value) for value in json.loads(packed["table"].tobytes())])
    return table[packed["codes"]]


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.ravel().tolist(), value.dtype.str, value.shape]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", *map(_encode, value.items())]
    if isinstance(value, GraphInstance):
        return ["graph", *map(_encode, value)]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", *map(_encode, value)]
    raise UsageError(
        f"The replay buffer holds a {type(value).__name__}, which cannot be saved: ids and "
        "observations must be made of numbers, text, arrays, tuples, lists and dicts. "
        "Convert it in the environment, or save without the buffer."
    )


def _decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, *parts = data
    if kind in ("array", "scalar"):
        array = np.array(parts[0], parts[1]).reshape(parts[2])
        return array if kind == "array" else array[()]
    builders: dict[str, Any] = {"dict": dict, "graph": GraphInstance._make, "tuple": tuple}
    return builders.get(kind, list)(map(_decode, parts))
