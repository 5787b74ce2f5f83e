"""A stand-in for arrays that runs NumPy code on tensors, so that export reuses that very code."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

ROWS = 2  # what `len` reports while tracing; the graph takes any number
_RENAMED = {
    "equal": "eq",
    "power": "pow",
    "rint": "round",
    "invert": "bitwise_not",
    "max": "amax",
    "min": "amin",
    "concatenate": "cat",
    "expand_dims": "unsqueeze",
    "transpose": "permute",
}
_METHODS = ("clip", "sum", "mean", "std", "var", "max", "min", "argmax", "squeeze", "round")
# Other functions of the same name, such as median, differ between NumPy and torch.
_FUNCTIONS = {*_METHODS, "where", "concatenate", "stack", "expand_dims", "transpose"}
_FUNCTIONS |= {"zeros_like", "ones_like", "full_like"}


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def _bare(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_bare, value))
    if isinstance(value, np.ndarray | np.generic):
        return torch.tensor(value.tolist(), dtype=torch_dtype(value.dtype))
    return value.tensor if isinstance(value, Traced) else value


class Traced(NDArrayOperatorsMixin):
    """Whatever would need its values raises, so nothing is frozen into the graph unnoticed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.ndim, self.shape = tensor, tensor.ndim, (ROWS, *tensor.shape[1:])
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __len__(self) -> int:
        return ROWS

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("it needs the values of an array, not just operations on it")

    __bool__ = __iter__ = __array__

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(self.tensor[_bare(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[_bare(index)] = _bare(value)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"arrays cannot be exported through .{name}")
        return functools.partial(getattr(np, name), self)

    def reshape(self, *shape: Any) -> "Traced":
        first, *rest = shape[0] if isinstance(shape[0], tuple | list) else shape
        return Traced(self.tensor.reshape(self.tensor.shape[0] if first == ROWS else first, *rest))

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        return Traced(self.tensor.to(torch_dtype(dtype), copy=copy))

    def copy(self) -> "Traced":
        return Traced(self.tensor.clone())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options.keys() - {"out"}:
            return NotImplemented
        # NumPy's promotion decides the type, as it does when the policy acts.
        kinds = [
            type(each) if type(each) in (int, float) else np.dtype(getattr(each, "dtype", bool))
            for each in inputs
        ]
        dtypes = ufunc.resolve_dtypes((*kinds, None))
        tensors = [
            torch.as_tensor(_bare(each), dtype=torch_dtype(dtype))
            for each, dtype in zip(inputs, dtypes, strict=False)
        ]
        result = getattr(torch, _RENAMED.get(ufunc.__name__, ufunc.__name__))(*tensors)
        return Traced(options["out"][0].tensor.copy_(result) if options else result)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name in ("ndim", "shape"):
            return getattr(self, name)
        if name not in _FUNCTIONS:
            raise TypeError(f"arrays cannot be exported through np.{name}")
        renamed = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction"}
        options = {renamed.get(key, key): each for key, each in options.items()}
        if name in ("std", "var"):
            options.setdefault("correction", 0)
        elif name == "round" and len(arguments) == 2:
            *arguments, options["decimals"] = arguments
        return Traced(getattr(torch, _RENAMED.get(name, name))(*_bare(arguments), **options))
