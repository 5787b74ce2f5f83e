"""A simulator's machine code, which is compiled once, and then kept in memory and on disk."""

import contextlib
import hashlib
import os
import pickle
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import ccallback, compiler, errors, registry, serialize, types
from platformdirs import user_cache_path

from everyturn.core.spaces.layout import Array
from everyturn.errors import EnvError
from everyturn.parts.simulators.lowering import Constant, Instance, Part, instance_at
from everyturn.parts.simulators.messages import uncompilable
from everyturn.parts.simulators.outputs import Output
from everyturn.parts.simulators.schema import Schema
from everyturn.parts.simulators.sources import Sources

_ENTRIES = "reset", "step", "play", "look"
_SUM_BYTES = 32


class Machine:
    """C functions `int32 f(record, constants)` for the methods of a frame, and their constants."""

    def __init__(self, frame: Schema) -> None:
        sources = Sources(frame, [x for x in _ENTRIES if hasattr(frame.instance, x)])
        arrays = list(sources.constants.values())
        dtype = np.dtype([(str(i), x.dtype, x.shape) for i, x in enumerate(arrays)], align=True)
        self.constants = np.array([tuple(arrays)], dtype)
        self.constants_address: int = self.constants.ctypes.data
        if sources.key not in _CODE:
            _CODE[sources.key] = _Code(sources, dtype)
        self._code = _CODE[sources.key]
        self.address, self.reads = self._code.address, sources.reads

    def fingerprint(self) -> bytes:
        """Equal for equal rules: the same code, with the same constants."""
        values = (self.constants[name].tobytes() for name in self.constants.dtype.names or ())
        return self._code.key.encode() + b"".join(values)

    def error_of(self, entry: str, record: Array) -> Exception:
        """What a function that fails on `record` [1] raises. It may have to compile again."""
        try:
            numba.njit(self._code.caller(entry))(record.ctypes.data, self.constants_address)
        except Exception as error:
            return error
        return EnvError("it failed once, and passed when it was repeated")


class _Code:
    def __init__(self, sources: Sources, constants: np.dtype[Any]) -> None:
        self.key, self._storable, self._failures = sources.key, sources.storable, sources.failures
        self._functions: dict[str, Any] = {}
        for i, (schema, name) in enumerate(sources.constants):
            sources.members[schema][name] = Constant(Output.of(constants, str(i), name))
        kinds = {
            schema: Instance(f"{schema.name}_{i}_{self.key}", schema, members)
            for i, (schema, members) in enumerate(sources.members.items())
        }
        frame = sources.schemas[0]
        self._kind, self._name = kinds[frame], frame.parts["sim"][0].name
        self._kind.members |= {name: Part(kinds[x], at) for name, (x, at) in frame.parts.items()}

    def caller(self, entry: str) -> Callable[[int, int], None]:
        method, frame_at = self._kind.members[entry].function, instance_at(self._kind)
        return lambda record, constants: method(frame_at(record, constants))

    def address(self, entry: str) -> int:
        if entry not in self._functions:
            self._functions[entry] = self._compiled(entry)
        return self._functions[entry].address

    def _compiled(self, entry: str) -> Any:
        method, frame_at = self._kind.members[entry].function, instance_at(self._kind)

        def guarded(record: int, constants: int) -> int:
            try:
                method(frame_at(record, constants))
            except Exception:
                return 1
            return 0

        guarded.__qualname__ = f"{entry}_{self.key}"
        signature: Any = (types.intp, types.intp), types.int32
        function: Any = ccallback.CFunc(guarded, signature, {}, {})
        if self._storable:
            function._cache = _StoredCode(f"{entry} {self.key}")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", errors.NumbaWarning)
                function.compile()
        except Exception as error:
            failures = self._failures or [(__file__, 0, error)]
            raise uncompilable(self._name, failures) from None
        return function


_CODE: dict[str, _Code] = {}  # by key; the addresses stay valid as long as the process lives


class _StoredCode:
    """Stands in for Numba's cache, whose key covers one function and none that it calls."""

    def __init__(self, key: str) -> None:
        processor = registry.cpu_target.target_context.codegen().magic_tuple()
        self._key = repr((key, processor)).encode()

    def load_overload(self, _: Any, context: Any) -> Any:
        if (content := recall(self._key)) is None:
            return None
        context.refresh()
        try:
            return compiler.CompileResult._rebuild(context, *pickle.loads(content))
        except Exception:  # a cache that cannot be used costs only time
            return None

    def save_overload(self, _: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # such as the address of a large global array
            with contextlib.suppress(Exception):
                remember(self._key, serialize.dumps(result._reduce()))


def _file_for(key: bytes) -> Path:
    folder = Path(os.environ.get("EVERYTURN_CACHE") or user_cache_path("everyturn"))
    return folder / "simulators" / hashlib.sha256(key).hexdigest()[:32]


def remember(key: bytes, content: bytes) -> None:
    """Store `content` with a checksum, since damaged code would crash or compute wrongly."""
    file = _file_for(key)
    with contextlib.suppress(OSError):
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(key + content).digest() + content)
        draft.replace(file)


def recall(key: bytes) -> bytes | None:
    try:
        stored = _file_for(key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_SUM_BYTES], stored[_SUM_BYTES:]
    return content if checksum == hashlib.sha256(key + content).digest() else None
