"""Columns of Python objects as numeric arrays, for files that hold no pickle."""

import json
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from everyturn.errors import UsageError
from everyturn.spaces.layout import Array, objects

_CONTAINERS: dict[str, Any] = {
    "dict": dict,
    "graph": GraphInstance,  # before tuple, since it is one
    "tuple": tuple,
    "list": list,
}
_ID_CONTAINERS = _CONTAINERS | {"frozenset": frozenset, "bytes": bytes}


def pack(column: Array, ids: bool = False) -> dict[str, Array]:
    """The distinct values of `column` as the bytes of a JSON list, and a code for each entry.

    With `ids`, an object of the user's own class is stored as its `repr`.
    """
    values = column.ravel()
    identities = np.fromiter(map(id, values), np.int64, len(values))
    _, firsts, inverse = np.unique(identities, return_index=True, return_inverse=True)
    table: dict[str, int] = {}
    codes = np.zeros(len(firsts), np.int64)
    for i in firsts.argsort():  # in order of appearance, so that equal columns give equal bytes
        codes[i] = table.setdefault(json.dumps(_encode(values[firsts[i]], ids)), len(table))
    return {
        "table": np.frombuffer(bytearray(f"[{','.join(table)}]", "ascii"), np.uint8),
        "codes": codes[inverse].reshape(column.shape),
    }


def unpack(packed: dict[str, Array]) -> Array:
    table = objects([_decode(value) for value in json.loads(packed["table"].tobytes())])
    return table[packed["codes"][:]]


def _encode(value: Any, ids: bool = False) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, value.ravel().tolist(), value.dtype.str, value.shape]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    for kind, container in (_ID_CONTAINERS if ids else _CONTAINERS).items():
        if isinstance(value, container):
            parts = value.items() if isinstance(value, dict) else value
            return [kind, *(_encode(part, ids) for part in parts)]
    if ids:
        return repr(value)
    raise UsageError(
        f"The replay buffer holds a {type(value).__name__}, which cannot be saved: "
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
    build = GraphInstance._make if kind == "graph" else _ID_CONTAINERS.get(kind, list)
    return build(map(_decode, parts))
