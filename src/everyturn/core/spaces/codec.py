"""Spaces as JSON, for stored files and for comparing them."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.spaces.layout import Array, Space, children, require_shallow
from everyturn.errors import UsageError


class Opaque(spaces.Space[Any]):
    """Stands in for a stored space whose values are Python objects."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
        return True

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.name == self.name


class Repeated(spaces.Sequence):
    """RLlib's space of this name, as the Sequence that it is."""


def standard(space: Any) -> Any:
    """The space itself, or Gymnasium's form of it."""
    if type(space).__name__ == "Repeated" and hasattr(space, "child_space"):
        return Repeated(space.child_space)
    return space


def encode_space(space: Space | None, contents: bool = True, depth: int = 0) -> Any:
    """Without `contents`, a Graph, Sequence or OneOf is described by its kind alone, and the labels
    of a space that came from a `table` are left out."""
    table = {"table": space._table} if contents and hasattr(space, "_table") else None  # type: ignore[union-attr]
    return _encoded(space, contents, depth) | table if table else _encoded(space, contents, depth)


def _encoded(space: Space | None, contents: bool, depth: int) -> Any:
    require_shallow(depth)
    if (space := standard(space)) is None:
        return None

    def inner(part: Space | None) -> Any:
        return encode_space(part, contents, depth + 1)

    if (parts := children(space)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"type": kind, "parts": [[plain_key(key), inner(part)] for key, part in parts]}
    if isinstance(space, spaces.Text):
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {"type": "Text", **lengths, "charset": "".join(sorted(space.character_set))}
    common = {"shape": [int(side) for side in space.shape or ()], "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        low = _bound(space.low, space.bounded_below, "-inf")
        high = _bound(space.high, space.bounded_above, "inf")
        return {"type": "Box", **common, "low": low, "high": high}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **common, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        ranges = {"n": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", **common, **ranges}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **common}
    name = space.name if isinstance(space, Opaque) else type(space).__name__
    opaque = {"type": "Opaque", "name": name}
    if contents and type(space) is spaces.Graph:
        return opaque | {"nodes": inner(space.node_space), "edges": inner(space.edge_space)}
    if contents and type(space) in (spaces.Sequence, Repeated):
        return opaque | {"item": inner(space.feature_space), "stack": space.stack}
    if contents and type(space) is spaces.OneOf:
        return opaque | {"options": list(map(inner, space.spaces))}
    return opaque


def decode_space(data: Any) -> Any:
    space = data and _decoded(data)
    if data and "table" in data:
        space._table = data["table"]
    return space


def _decoded(data: Any) -> Any:
    match data["type"]:
        case "Dict":
            return spaces.Dict({_key(key): decode_space(part) for key, part in data["parts"]})
        case "Tuple":
            return spaces.Tuple([decode_space(part) for _, part in data["parts"]])
        case "Text":
            return spaces.Text(
                data["max_length"], min_length=data["min_length"], charset=data["charset"]
            )
        case "Box":
            low, high = (_unbound(data[side], data["shape"]) for side in ("low", "high"))
            dtype = np.dtype(data["dtype"])
            if dtype.kind == "f":  # spares Gymnasium's warning about lost precision
                low, high = (np.full(data["shape"], side, dtype) for side in (low, high))
            return spaces.Box(low, high, tuple(data["shape"]), dtype.type)
        case "Discrete":
            dtype = {} if data["dtype"] == "int64" else {"dtype": data["dtype"]}
            return spaces.Discrete(data["n"], start=data["start"], **dtype)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["n"], data["dtype"], start=data["start"])
        case "MultiBinary":
            shape = data["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Opaque" if "nodes" in data:
            return spaces.Graph(decode_space(data["nodes"]), decode_space(data["edges"]))
        case "Opaque" if "item" in data:
            kind = Repeated if data["name"] == "Repeated" else spaces.Sequence
            return kind(decode_space(data["item"]), stack=data["stack"])
        case "Opaque" if "options" in data:
            return spaces.OneOf(list(map(decode_space, data["options"])))
        case "Opaque":
            return Opaque(data["name"])
    raise UsageError(f"Unknown kind of space {data['type']!r}.")


def signature(*group: Space | None, contents: bool = False) -> str:
    """A key that is the same for equal spaces. The first release stored them without `contents`."""
    return json.dumps([encode_space(space, contents) for space in group])


def plain_key(key: Any) -> Any:
    """A NumPy scalar as the Python value that finds the same entry of a dict."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return key.item() if isinstance(key, np.generic) else key


def _key(stored: Any) -> Any:
    """JSON has no tuples, and a list is no key."""
    return tuple(map(_key, stored)) if isinstance(stored, list) else stored


def _bound(values: Array, bounded: Array, infinity: str) -> Any:
    """One entry where all are the same, else a flat list. JSON has no infinity, so that is text."""
    numbers = values.astype(int) if values.dtype == bool else values
    flat, finite = numbers.ravel(), np.ravel(bounded)
    if flat.size and (flat == flat[0]).all() and (finite == finite[0]).all():
        return flat[0].item() if finite[0] else infinity
    return [value if ok else infinity for value, ok in zip(flat.tolist(), finite, strict=True)]


def _unbound(data: Any, shape: list[int]) -> Any:
    if isinstance(data, list):
        return np.reshape([_unbound(entry, []) for entry in data], shape)
    return float(data) if isinstance(data, str) else data
