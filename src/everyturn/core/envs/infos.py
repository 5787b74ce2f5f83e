"""The numbers in an info."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from everyturn.core.spaces.masks import MASK

_DEEPEST = 4


def numbers_in(info: Any, depth: int = _DEEPEST) -> dict[str, float]:
    """Its finite numbers and flags. The keys of nested dicts are joined by "/"."""
    found: dict[str, float] = {}
    for key, value in info.items() if depth and isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            found |= {f"{_text(key)}/{name}": x for name, x in numbers_in(value, depth - 1).items()}
        elif key != MASK:
            with contextlib.suppress(Exception):  # an info may hold anything
                alone = hasattr(value, "item") and math.prod(np.shape(value)) == 1
                value = value.item() if alone else value
                if isinstance(value, int | float) and math.isfinite(value):
                    found[_text(key)] = float(value)
    return found


def _text(key: Any) -> str:
    """Any file can hold it."""
    return str(key).encode(errors="backslashreplace").decode()


def means_of(several: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """For each key, the mean over those that have it."""
    values = defaultdict(list)
    for numbers in several:
        for key, value in numbers.items():
            values[key].append(value)
    scale = 2.0**-64  # exact, and keeps a sum of huge numbers finite
    return {
        key: math.fsum(x * scale for x in each) / len(each) / scale
        for key, each in sorted(values.items())
    }
