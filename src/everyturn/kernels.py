"""Loops over rows, compiled by Numba when they are first called."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numba
from llvmlite import ir
from numba.core import caching, serialize, types
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

_jit: Any = numba.njit  # its stub lacks some options
_SOURCES: dict[str, str] = {}  # by module: the versions of the files that its kernels consist of


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, and keep the result on disk if that is possible.

    It runs without the GIL. The cache notices changes to the function's own file, and to the files
    of kernels that this imports.
    """
    compiled: Any = _jit(function, nogil=True, no_cfunc_wrapper=True)
    with contextlib.suppress(Exception):  # as where no folder can be written
        compiled._cache = _OptionalCache(function)
    return compiled


def inner(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that only other kernels call. It compiles faster, and is stored as part of them."""
    compiled: Any = _jit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    with contextlib.suppress(Exception):
        _OptionalCache(function)  # notes its file as a source of those that import it
    return compiled


def direct(compiled: Any, *like: Any) -> Callable[..., Any]:
    """A kernel for arguments of just the types of `like`, which it then no longer looks at."""
    return compiled.compile(tuple(map(numba.typeof, like)))


def _call_at(_: Any, function: Any, first: Any, second: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [each.type for each in args[1:]])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.int32(types.intp, types.intp, types.intp), emit


call_at: Any = intrinsic(_call_at)
"""For kernels: `call_at(f, a, b)` calls the C function `int32 f(void *, void *)` by address."""


def _home_of(value: Any) -> str:
    return value.py_func.__module__ if isinstance(value, Dispatcher) else ""


class _OptionalCache(caching.FunctionCache):
    """Where Numba's own cache raises an error, this one misses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        imported = function.__globals__.values()
        names = {x.__name__ if isinstance(x, ModuleType) else _home_of(x) for x in imported}
        others = [
            _SOURCES[name] for name in sorted(names & _SOURCES.keys() - {function.__module__})
        ]
        _SOURCES[function.__module__] = sources = repr((self._cache_file._source_stamp, others))
        self._cache_file: Any = _CheckedFiles(self._cache_file, sources)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()  # a damaged index would prevent the next save
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(sig, data)


class _CheckedFiles:
    """Stores machine code with a checksum, since damaged code would crash or compute wrongly.

    The sum covers the key and the source's version too: after a failed write, the index points
    at a file that was written for others.
    """

    def __init__(self, files: Any, sources: str) -> None:
        self._files, self.flush, self._source = files, files.flush, sources

    def _checksum(self, key: Any, content: bytes) -> bytes:
        return hashlib.sha256(repr((self._source, key)).encode() + content).digest()

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps(data)
        self._files.save(key, (self._checksum(key, content), content))

    def load(self, key: Any) -> Any:
        checksum, content = self._files.load(key) or (None, b"")
        return pickle.loads(content) if checksum == self._checksum(key, content) else None
