"""Loops over rows, compiled by Numba when they are first called."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, and keep the result on disk if a folder for that can be written.

    The cache notices changes to the function's own file alone, so kernels that call each other
    stand in one file.
    """
    try:
        return numba.njit(cache=True)(function)
    except RuntimeError:
        return numba.njit(function)
