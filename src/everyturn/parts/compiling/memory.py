"""What kernels need to work on memory that they know only by address."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from everyturn.core.spaces.layout import Array
from everyturn.kernels import inner

_BYTES = ir.IntType(8).as_pointer()
_first_byte: Any = ctypes.c_char.from_buffer
_in_llvm: Callable[[Any], Any] = intrinsic  # its functions lose their first parameter


def address_of(array: Array) -> int:
    """Of a contiguous array that may be written to. It is quicker than `array.ctypes.data`."""
    return ctypes.addressof(_first_byte(array)) if array.size else 0


@_in_llvm
def pointer(context: Any, address: Any) -> Any:
    """For `numba.carray`."""
    return types.voidptr(types.int64), lambda _, builder, __, x: builder.inttoptr(x[0], _BYTES)


@_in_llvm
def borrowed(context: Any, arrays: Any) -> Any:
    """A tuple of the caller's arrays, without the counts of references that each use would update.

    Those take more time than the rules do. Nothing that a kernel returns may come from it.
    """

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        parts = []
        for kind, value in zip(arrays, cgutils.unpack_tuple(builder, given[0]), strict=True):
            array = context.make_array(kind)(context, builder, value)
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            parts.append(array._getvalue())
        return context.make_tuple(builder, arrays, parts)

    return arrays(arrays), generate


@_in_llvm
def _move(context: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, given: Any) -> None:
        target, source = (builder.inttoptr(each, _BYTES) for each in given[:2])
        cgutils.raw_memmove(builder, target, source, given[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@inner
def copy(target: int, source: int, size: int) -> None:
    """Bytes, which may overlap. For a size that the compiler knows, it makes no call."""
    if size == 4:
        _move(target, source, 4)
    elif size == 8:
        _move(target, source, 8)
    else:
        _move(target, source, size)


@inner
def gather(target: int, source: int, size: int, rows: Array) -> None:
    """Those `rows` of `size` bytes, side by side."""
    for i in range(len(rows)):
        copy(target + i * size, source + np.int64(rows[i]) * size, size)
