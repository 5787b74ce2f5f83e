"""A stand-in for arrays that runs NumPy code on tensors, so that graphs reuse that very code."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

ROWS = 2  # what `len` reports in an export, whose graph takes any number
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
    "take_along_axis": "gather",
    "absolute": "abs",
}
_METHODS = ("clip", "sum", "mean", "std", "var", "max", "min", "argmax", "squeeze", "round", "any")
# Other functions of the same name, such as median, differ between NumPy and torch.
_FUNCTIONS = {*_METHODS, "where", "concatenate", "stack", "expand_dims", "transpose"}
_FUNCTIONS |= {"zeros_like", "ones_like", "full_like", "take_along_axis"}


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


class Traced(NDArrayOperatorsMixin):
    """Whatever would need its values raises, so nothing is frozen into the graph unnoticed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.ndim, self.shape = tensor, tensor.ndim, (ROWS, *tensor.shape[1:])
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    @staticmethod
    def like(tensor: torch.Tensor) -> "Traced":
        return Traced(tensor)

    @staticmethod
    def _constant(value: Any) -> torch.Tensor:
        return torch.tensor(value.tolist(), dtype=torch_dtype(value.dtype))

    @classmethod
    def bare(cls, value: Any) -> Any:
        """`value`, with tensors in place of stand-ins and arrays."""
        if isinstance(value, list | tuple):
            return type(value)(map(cls.bare, value))
        if isinstance(value, np.ndarray | np.generic):
            return cls._constant(value)
        return value.tensor if isinstance(value, Traced) else value

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("it needs the values of an array, not just operations on it")

    __bool__ = __iter__ = __array__

    def __getitem__(self, index: Any) -> "Traced":
        return self.like(self.tensor[self.bare(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[self.bare(index)] = self.bare(value)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"arrays cannot be exported through .{name}")
        return functools.partial(getattr(np, name), self)

    def reshape(self, *shape: Any) -> "Traced":
        first, *rest = shape[0] if isinstance(shape[0], tuple | list) else shape
        return self.like(
            self.tensor.reshape(self.tensor.shape[0] if first == ROWS else first, *rest)
        )

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        return self.like(self.tensor.to(torch_dtype(dtype), copy=copy))

    def copy(self) -> "Traced":
        return self.like(self.tensor.clone())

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
            torch.as_tensor(self.bare(each), dtype=torch_dtype(dtype))
            for each, dtype in zip(inputs, dtypes, strict=False)
        ]
        result = getattr(torch, _RENAMED.get(ufunc.__name__, ufunc.__name__))(*tensors)
        return self.like(options["out"][0].tensor.copy_(result) if options else result)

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
        elif name == "take_along_axis":
            arguments = arguments[0], arguments[2], arguments[1]
        return self.like(getattr(torch, _RENAMED.get(name, name))(*self.bare(arguments), **options))


class Live(Traced):
    """For a program with a fixed number of rows, which reads other arrays where they lie.

    It therefore follows what is later written into them, such as a normaliser's statistics.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self.shape = tuple(tensor.shape)

    @staticmethod
    def like(tensor: torch.Tensor) -> "Live":
        return Live(tensor)

    @staticmethod
    def of(array: Any) -> "Live":
        return Live(torch.from_numpy(array))

    @staticmethod
    def _constant(value: Any) -> torch.Tensor:
        shared = isinstance(value, np.ndarray) and value.flags.carray
        return torch.from_numpy(value if shared else np.array(value, order="C"))

    def reshape(self, *shape: Any) -> "Live":
        return Live(self.tensor.reshape(*shape))
