"""An object whose state lies in a record: its fields, its constants, and a view for Python."""

import functools
import inspect
import sys
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np

from everyturn.core.envs.game import Game
from everyturn.core.spaces.layout import Array
from everyturn.errors import EnvError
from everyturn.parts.simulators.outputs import Inputs, Output

MOST_STATE_BYTES = 1 << 20
_WIDE = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


class Schema:
    """The `state` of `instance` is a record, and its other attributes are constants.

    `parts` are further such objects, each with its offset in the same record.
    """

    def __init__(
        self,
        instance: Any,
        state: np.dtype[Any],
        parts: Mapping[str, tuple["Schema", int]] | None = None,
        outputs: Mapping[str, list[Output]] | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        self.instance, self.state, self.name = instance, state, type(instance).__name__
        self.parts, self.outputs, self.inputs = parts or {}, outputs or {}, inputs
        self.fields = {name: _field(state, name) for name in state.names or ()}

    def view(self, memory: Array, stepping: bool = True) -> Any:
        """An instance whose fields lie in the bytes `memory`.

        For `stepping`, it has the constants that machine code has, and cannot change them.
        """
        view: Any = object.__new__(self._strict_class if stepping else self._class)
        attributes = dict(self._constants) if stepping else getattr(self.instance, "__dict__", {})
        for name, (schema, offset) in self.parts.items():
            attributes[name] = schema.view(memory[offset:])
        object.__setattr__(view, "__dict__", attributes)
        object.__setattr__(view, "_memory", memory)
        return view

    def packed(self, instance: Any) -> Array:
        """The bytes of the record that holds an ordinary instance's fields, or else zeros."""
        memory = np.zeros(self.state.itemsize, np.uint8)
        for name, field in self.fields.items():
            if (value := getattr(instance, name, None)) is not None:
                field.write(memory, 0, value)
        return memory

    @staticmethod
    def not_state(name: str) -> str:
        return (
            f"self.{name} is a constant, which all copies share. To make it state, annotate it in "
            f"the class, as {name}: float, or with int, bool or np.ndarray"
        )

    @functools.cached_property
    def _constants(self) -> dict[str, Any]:
        found = dict(getattr(self.instance, "__dict__", {}))
        for name in dir(self.instance):
            if (value := widened(inspect.getattr_static(self.instance, name, None))) is not None:
                found[name] = value if value.ndim else value.item()
        return found

    @functools.cached_property
    def _class(self) -> type:
        members: dict[str, Any] = {name: _property(each) for name, each in self.fields.items()}
        members |= {"__slots__": ("_memory",), "_schema": self}
        return type(self.name, (type(self.instance),), members)

    @functools.cached_property
    def _strict_class(self) -> type:
        def assign(view: Any, name: str, value: Any) -> None:
            if name not in self.fields:
                raise EnvError(self.not_state(name))
            object.__setattr__(view, name, value)

        return type(self.name, (self._class,), {"__setattr__": assign})


def _field(state: np.dtype[Any], name: str) -> Output:
    field = Output.of(state, name, f"self.{name}")
    return field.between(-np.inf, np.inf) if field.dtype.kind == "f" else field


def _property(field: Output) -> property:
    def read(view: Any) -> Any:
        array = field.array(view._memory)
        return array if field.shape else array.item()

    return property(read, lambda view, value: field.write(view._memory, 0, value))


def widened(value: Any) -> Array | None:
    """A read-only copy of a number, an array or a list of numbers; None for anything else.

    NumPy and Numba treat narrow types differently, so numbers have 64 bits in both.
    """
    if not (type(value) in (bool, int, float, list) or isinstance(value, np.ndarray | np.generic)):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in _WIDE or (array.dtype == np.uint64 and (array >> 63).any()):
        return None
    array = np.array(array, _WIDE[array.dtype.kind], order="C")
    array.flags.writeable = False
    return array


def state_of(instance: Any) -> np.dtype[Any]:
    """The record of a user's annotated fields. It is a whole number of 64-bit words."""
    owner, fields = type(instance).__name__, []
    for name, kind in _annotations(type(instance)).items():
        if kind is np.ndarray or typing.get_origin(kind) is np.ndarray:
            own = getattr(instance, "__dict__", {}).get(name)
            if not isinstance(own, np.ndarray) or (array := widened(own)) is None or not own.ndim:
                raise EnvError(
                    f"{owner}.{name} is an array of state, so __init__ must give its shape and "
                    f"its kind of number, as in self.{name} = np.zeros(3, int)."
                )
            fields.append((name, array.dtype, array.shape))
        elif kind in (bool, int, float) or (type(kind) is type and issubclass(kind, np.generic)):
            fields += [(name, np.dtype(x), ()) for x in [_WIDE.get(np.dtype(kind).kind)] if x]
    state = np.dtype(fields, align=True)
    if state.itemsize > MOST_STATE_BYTES:
        raise EnvError(
            f"The state of {owner} takes {state.itemsize:,} bytes in each copy, and the limit is "
            f"{MOST_STATE_BYTES:,}. Leave a table that never changes without an annotation."
        )
    return state


def _annotations(cls: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in reversed(cls.__mro__):
        scope = {"np": np} | getattr(sys.modules.get(each.__module__), "__dict__", {})
        own = {"mover": int} if each is Game else inspect.get_annotations(each)
        for name, kind in own.items():
            try:
                found[name] = eval(kind, scope) if isinstance(kind, str) else kind
            except Exception:  # a name that only a type checker knows is no type of state
                found[name] = None
    return found
