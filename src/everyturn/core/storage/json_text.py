"""Metrics, reports and settings as strict JSON, whatever ids and values they hold."""

import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any


def labels(ids: Collection[Any]) -> list[str]:
    """A distinct text for each id. Ids that print alike, such as 1 and "1", get their `repr`."""
    if {*map(type, ids)} == {str} and len({*ids}) == len(ids):
        return list(ids)
    counts, found = Counter(map(str, ids)), dict[str, None]()
    for each in ids:
        label = repr(each) if counts[str(each)] > 1 else str(each)
        while label in found:
            label += "'"
        found[label] = None
    return list(found)


def json_text(value: Any, indent: int | None = None) -> str:
    """NaN and infinity become null, arrays and tensors lists, and other objects their `repr`."""
    return json.dumps(_strict(value), indent=indent)


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return dict(zip(labels(value), map(_strict, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    listed = value.tolist() if hasattr(value, "tolist") else value
    return repr(value) if type(listed) is type(value) else _strict(listed)
