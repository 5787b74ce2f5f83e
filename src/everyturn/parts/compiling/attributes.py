"""The plain attributes of modules, which a graph holds as constants."""

import operator
from typing import Any

import numpy as np
from torch import Tensor, nn

from everyturn.core.models.encoders import Encoder
from everyturn.core.models.layers import MLP

_OF_EVERY_MODULE = vars(nn.Module()).keys()
_WITH_CACHES = MLP | Encoder | nn.RNNBase  # their private attributes are their own business
_GET: Any = dict.get
_SIMPLE = {bool, int, float, str, type(None)}
_CONTAINERS, _ARRAYS = (list, tuple, dict), (np.ndarray, np.generic)


class Attributes:
    """Remembers the plain attributes of all modules in `networks`, as they are now."""

    def __init__(self, networks: list[nn.Module]) -> None:
        self._watched = [
            (vars(module), name, value, _mark(value), f"{type(module).__name__}.{name}")
            for network in networks
            for module in network.modules()
            for name, value in vars(module).items()
            if name not in _OF_EVERY_MODULE
            and not isinstance(value, nn.Module)
            and not (name[0] == "_" and isinstance(module, _WITH_CACHES))
        ]
        self._index()

    def _index(self) -> None:
        self._owners, self._names, self._values = ([x[i] for x in self._watched] for i in range(3))
        self._mutable = any(
            isinstance(each, (*_CONTAINERS, np.ndarray, Tensor)) for each in self._values
        )

    def changed(self) -> list[str]:
        now: Any = map(_GET, self._owners, self._names)
        if not self._mutable and all(map(operator.is_, now, self._values)):
            return []
        return [
            label
            for owner, name, value, mark, label in self._watched
            if (owner.get(name) is not value or mark is not value)
            and _mark(owner.get(name)) != mark
        ]

    def ignore_changed(self) -> None:
        changed = self.changed()
        self._watched = [each for each in self._watched if each[-1] not in changed]
        self._index()


def _mark(value: Any) -> Any:
    """What stays equal until `value` changes, also in place. Other objects count by identity."""
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, _CONTAINERS):
        return [*map(_mark, value.items() if isinstance(value, dict) else value)]
    if isinstance(value, _ARRAYS):
        return value.tobytes()
    if type(value) is Tensor and not value.is_inference():
        return id(value), value._version
    return id(value)
