"""What a graph holds as constants: the plain attributes of modules, and where their tensors lie."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from everyturn.core.connectors.base import Connector
from everyturn.core.models.encoders import Encoder
from everyturn.core.models.layers import MLP

_OF_EVERY_MODULE = vars(nn.Module()).keys()
_WITH_CACHES = MLP | Encoder | nn.RNNBase | Connector  # their private attributes are their own
_GET: Any = dict.get
_SIMPLE = {bool, int, float, str, type(None)}
_CONTAINERS, _ARRAYS = (list, tuple, dict), (np.ndarray, np.generic)


class Attributes:
    """Remembers the plain attributes of all modules in `networks`, and those of `connectors`."""

    def __init__(self, networks: list[nn.Module], connectors: Sequence[Any] = ()) -> None:
        modules = [*(module for network in networks for module in network.modules()), *connectors]
        self._tables = [*map(vars, modules)]
        self._watched = [
            (vars(module), name, value, _mark(value), f"{type(module).__name__}.{name}")
            for module in modules
            for name, value in vars(module).items()
            if name not in _OF_EVERY_MODULE
            and not isinstance(value, nn.Module)
            and not (name[0] == "_" and isinstance(module, _WITH_CACHES))
        ]
        self._index()

    def _index(self) -> None:
        self._counts = [*map(len, self._tables)]
        self._owners, self._names, self._values = ([x[i] for x in self._watched] for i in range(3))
        self._mutable = any(
            isinstance(each, (*_CONTAINERS, np.ndarray, Tensor)) for each in self._values
        )

    def added(self) -> bool:
        """Whether there is a new one, which may hide a method or a default of its class."""
        return [*map(len, self._tables)] != self._counts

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


class Addresses:
    """Remembers where the parameters and buffers of a network lie now."""

    def __init__(self, network: nn.Module) -> None:
        self._tables = [x for each in network.modules() for x in (each._parameters, each._buffers)]
        self._before = self._now()

    def _now(self) -> list[int]:
        return [x.data_ptr() for table in self._tables for x in table.values() if x is not None]

    def changed(self) -> bool:
        return self._now() != self._before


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
