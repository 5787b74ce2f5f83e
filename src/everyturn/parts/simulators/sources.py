"""All that a simulator's machine code is made of, as Numba's functions and as one key."""

import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

from everyturn.parts.simulators.lowering import NATIVE, Frozen, Method, dict_class
from everyturn.parts.simulators.reads import Reads
from everyturn.parts.simulators.rewriting import pipeline
from everyturn.parts.simulators.schema import Schema, widened

_PLAIN = bool, int, float, complex, str, bytes, type(None), slice, range, np.generic, np.dtype
_OPTIONS = "boundscheck", "forceinline", "no_cpython_wrapper", "no_cfunc_wrapper"
_ABSENT = object()


class Sources:
    """Follows every name that the `entries` of `root` can reach, in globals and in the schemas.

    It may reach more than is ever compiled, which costs little. Each function gets a twin whose
    globals are twins too, so the user's own functions stay as they are.
    """

    def __init__(self, root: Schema, entries: Iterable[str]) -> None:
        self.schemas = [root, *(schema for schema, _ in root.parts.values())]
        self.members: dict[Schema, dict[str, Any]] = {each: {} for each in self.schemas}
        self.constants: dict[tuple[Schema, str], Any] = {}  # which are read through a pointer
        self.failures: list[tuple[str, int, Exception]] = []
        self.storable = True  # whether the key tells this code apart in other processes too
        self.reads = Reads()
        self._options: Any = dict.fromkeys(_OPTIONS, True)
        self._options["pipeline_class"] = pipeline(self.failures)
        self._hash = hashlib.sha256(_own_digest())
        self._twins: dict[FunctionType, Any] = {}
        self._names: set[str] = set()
        for each in self.schemas:
            self._note(each.name, each.fields, each.outputs)
            if inputs := each.inputs:
                self._note(inputs[1:], inputs.layout.join([0] * len(inputs.chosen)))
            self._note({name: offset for name, (_, offset) in each.parts.items()})
        self.reads.note_class(type(root.parts["sim"][0].instance))
        self._reach(entries)
        self.key = self._hash.hexdigest()[:32]
        for twin in self._twins.values():  # code from the disk must not take another's symbols
            twin.py_func.__qualname__ += f"_{self.key}"

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

    def _reach(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names:
                self._names.add(name)
                for number, schema in enumerate(self.schemas):
                    self._member(number, schema, name)

    def _member(self, number: int, schema: Schema, name: str) -> None:
        value = inspect.getattr_static(schema.instance, name, _ABSENT)
        if value is _ABSENT or name in schema.fields:
            return
        self._note(number, name, type(value) is property)
        members, own = self.members[schema], name in getattr(schema.instance, "__dict__", ())
        if (array := widened(value)) is not None:
            self._note(array.dtype, array.shape)
            self.reads.note_content(value)
            self.constants[schema, name] = array
        elif isinstance(value, FunctionType) and not own:
            members[name] = Method(self._twin(value), False)
        elif isinstance(value, property) and isinstance(value.fget, FunctionType):
            members[name] = Method(self._twin(value.fget), True)
        else:
            self._note("frozen")
            members[name] = Frozen(self._frozen(value, ()))

    def _twin(self, function: FunctionType) -> Any:
        if function in self._twins:
            self._note(list(self._twins).index(function))
            return self._twins[function]
        code, scope = function.__code__, {"__name__": __name__}
        cells = tuple(CellType() for _ in code.co_freevars)
        self._note(*_facts_of(code))
        defaults = self._frozen(function.__defaults__, ())
        twin = FunctionType(code, scope, function.__name__, defaults, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        self._frozen(function.__kwdefaults__, ())
        self._twins[function] = compiled = numba.njit(twin, **self._options)
        names = tuple(dict.fromkeys(_names_in(code)))
        self.reads.note_function(function, names)
        for name in filter(function.__globals__.__contains__, names):
            self._note(name)
            scope[name] = self._frozen(function.__globals__[name], names)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._frozen(_contents(original), names)
        self._reach(names)
        return compiled

    def _frozen(self, value: Any, names: tuple[str, ...]) -> Any:
        """What compiled code sees of `value`, of which it may read the attributes `names`."""
        kind = type(value)
        self._note(kind.__name__)
        self.reads.note_content(value)
        if isinstance(value, staticmethod | Dispatcher):
            return self._frozen(value.__wrapped__, names)  # type: ignore[union-attr]
        if isinstance(value, enum.Enum | enum.EnumType):
            members: Any = kind if isinstance(value, enum.Enum) else value
            self._note(value, [(each.name, each.value) for each in members])
        elif isinstance(value, _PLAIN):
            self._note(value.tobytes() if isinstance(value, np.generic) else value)
            self._note(getattr(value, "dtype", None))
        elif kind is list and (array := widened(value)) is not None:
            return self._frozen(array, names)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._note(value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest())
            return np.array(value, order="C")
        elif isinstance(value, tuple) or kind is list:
            self._note(len(value), getattr(value, "_fields", None))
            return getattr(value, "_make", tuple)(self._frozen(each, names) for each in value)
        elif kind is dict and value and all(type(key) is str for key in value):
            self._note(keys := tuple(sorted(value)))
            return dict_class(keys)(*(self._frozen(value[key], names) for key in keys))
        elif isinstance(value, ModuleType | type) or callable(value):
            return self._frozen_code(value, names)
        else:
            self._note_unknown(value)
        return value

    def _frozen_code(self, value: Any, names: tuple[str, ...]) -> Any:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        is_class = isinstance(value, type)
        if isinstance(value, FunctionType) and value in NATIVE:
            self._note(value.__name__)
            return NATIVE[value]
        if isinstance(value, np.ufunc) or _is_library(str(home).partition(".")[0]):
            self._note(home, getattr(value, "__name__", id(value)))
            return value
        if isinstance(value, FunctionType):
            return self._twin(value)
        if is_class and issubclass(value, BaseException | tuple):
            self._note(value.__name__, getattr(value, "_fields", None))
            self._frozen(getattr(value.__new__, "__defaults__", None), ())
        elif is_class or isinstance(value, ModuleType):
            space = ModuleType(value.__name__)
            for each in getattr(value, "__mro__", [value]):
                self.reads.note_names(vars(each), names)
            for name in names:
                if (found := inspect.getattr_static(value, name, _ABSENT)) is not _ABSENT:
                    self._note(name)
                    setattr(space, name, self._frozen(found, tuple(x for x in names if x != name)))
            return space
        else:
            self._note_unknown(value)
        return value

    def _note_unknown(self, value: Any) -> None:
        """If Numba can compile it in, the key cannot tell what it holds."""
        try:
            numba.typeof(value)
        except Exception:
            return
        self.storable = False
        self._note(id(value))


def _is_library(package: str) -> bool:
    """Whether Numba has its own version of the package's functions, if it has any."""
    if package not in sys.stdlib_module_names:
        return package in ("numpy", "numba")
    file = getattr(sys.modules.get(package), "__file__", None) or ""  # a user may have a queue.py
    return not file.endswith(".py") or Path(file).is_relative_to(Path(inspect.__file__).parent)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)


def _facts_of(code: CodeType) -> Iterator[Any]:
    """All but the lines, so that a new comment does not make it compile again."""
    yield code.co_code, code.co_exceptiontable, code.co_flags, code.co_argcount
    yield code.co_kwonlyargcount, code.co_names, code.co_varnames, code.co_freevars
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield tuple(_facts_of(each))
        else:
            yield sorted(map(repr, each)) if isinstance(each, frozenset) else each


@functools.cache
def _own_digest() -> bytes:
    files = sorted(Path(__file__).parent.glob("*.py"))
    versions = repr((sys.version, numba.__version__, np.__version__)).encode()
    return hashlib.sha256(versions + b"".join(each.read_bytes() for each in files)).digest()
