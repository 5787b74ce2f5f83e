"""What machine code took from Python. Asking whether that has changed is quicker than a new key."""

import operator
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

import numpy as np

_ABSENT = object()


class Reads:
    def __init__(self) -> None:
        self._names: list[tuple[Mapping[str, Any], str]] = []
        self._attributes: list[tuple[Any, str]] = []
        self._values: list[Any] = []  # of the names
        self._held: list[Any] = []  # by the attributes
        self._contents: list[tuple[Any, Any]] = []

    def note_names(self, scope: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._names.append((scope, name))
            self._values.append(scope.get(name, _ABSENT))

    def note_class(self, cls: type) -> None:
        for each in cls.__mro__[:-1]:
            self.note_content(vars(each))

    def note_function(self, function: FunctionType, names: Iterable[str]) -> None:
        self.note_names(function.__globals__, names)
        own = [(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
        for owner, name in own + [(x, "cell_contents") for x in function.__closure__ or ()]:
            self._attributes.append((owner, name))
            self._held.append(_attribute(owner, name))

    def note_content(self, value: Any) -> None:
        if isinstance(value, np.ndarray | list | Mapping):
            self._contents.append((value, _content(value)))

    def changed(self) -> bool:
        now = [scope.get(name, _ABSENT) for scope, name in self._names]
        now += [_attribute(*each) for each in self._attributes]
        same = all(map(operator.is_, now, self._values + self._held))
        return not (same and all(_content(value) == was for value, was in self._contents))


class _Same:
    """It equals one for the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except ValueError:  # an empty cell
        return _ABSENT


def _content(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return [*map(_content, value)]
    if isinstance(value, Mapping):  # Python keeps caches of its own in a class
        return {key: _Same(x) for key, x in value.items() if key not in _CACHES}
    return _Same(value)


_CACHES = "__slotnames__", "__annotations__"
