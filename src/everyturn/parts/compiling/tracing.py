"""Runs a function of tensors once, and notes which memory each operator read and wrote.

A view is only another way to address a buffer, so no later stage needs to know torch's views.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Function: TypeAlias = Callable[..., Sequence[Tensor]]
Shape: TypeAlias = tuple[int, ...]
# These read values with no operator that a trace would see.
_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__float__, Tensor.__int__)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Ref(NamedTuple):
    """Where a tensor lies in a buffer. `offset` and `strides` count entries."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape

    def spread(self, shape: Shape) -> "Ref":
        """Broadcast to `shape`."""
        own = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + (*own,))

    def permuted(self, axes: Sequence[int]) -> "Ref":
        """These axes alone, in this order."""
        shape, strides = ((*(each[a] for a in axes),) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def squeezed(self) -> "Ref":
        return self.permuted([axis for axis, n in enumerate(self.shape) if n != 1])

    def unsqueezed(self, axis: int) -> "Ref":
        shape, strides = self.shape, self.strides
        return self._replace(
            shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
        )

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "Ref":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return Ref(self.buffer, self.dtype, offset, (*shape,), (*strides,))

    def extent(self) -> range:
        """The bytes from its first entry to its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        size = self.dtype.itemsize
        return range(self.offset * size, (self.offset + last + 1) * size)

    def overlaps(self, other: "Ref") -> bool:
        if self.buffer != other.buffer:
            return False
        mine, theirs = self.extent(), other.extent()
        return mine.start < theirs.stop and theirs.start < mine.stop


class Call(NamedTuple):
    """One operator, with a `Ref` in place of each tensor. `results` is flat."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Ref | None, ...]


class Trace:
    """The first buffers are the inputs. `outside` has the bytes of those that no operator made."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.outputs: list[Ref] = []
        self.sizes: list[int] = []  # of each buffer, in bytes
        self.outside: dict[int, Tensor] = {}
        self.inputs = 0

    def temporary(self, dtype: torch.dtype, shape: Shape) -> Ref:
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Ref(len(self.sizes) - 1, dtype, 0, shape, (*strides,))

    def same_as(self, other: "Trace") -> bool:
        if repr((self.calls, self.outputs)) != repr((other.calls, other.outputs)):
            return False
        pairs = zip(self.outside.values(), other.outside.values(), strict=True)
        return all(mine.equal(theirs) for mine, theirs in pairs)


def traced(function: Function, inputs: Sequence[Tensor]) -> Trace:
    """It runs on contiguous copies of `inputs`, and leaves torch's generator as it was."""
    copies = [each.detach().clone(memory_format=torch.contiguous_format) for each in inputs]
    recorder = _Recorder(copies)
    with torch.random.fork_rng([]), KeptInTorch(), recorder:
        outputs = function(*copies)
    recorder.trace.outputs = [recorder.ref(each) for each in outputs]
    return recorder.trace


def with_refs(function: Callable[[Ref], Any], tree: Any) -> Any:
    """`tree` with the result of `function` in place of each `Ref`."""
    if isinstance(tree, Ref):
        return function(tree)
    if isinstance(tree, dict):
        return {key: with_refs(function, each) for key, each in tree.items()}
    return [with_refs(function, x) for x in tree] if isinstance(tree, list | tuple) else tree


class KeptInTorch(TorchFunctionMode):
    """Values that leave torch while tracing would be frozen into the graph."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READERS or (function in _FROM_LISTS and _lists_tensors(args, kwargs)):
            raise _rests_on_values(function.__name__)
        return function(*args, **kwargs or {})


def _lists_tensors(args: Any, kwargs: Any) -> bool:
    lists: Any = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, list | tuple)]
    return any(isinstance(each, Tensor) for each in optree.tree_leaves(lists))


def _rests_on_values(through: Any) -> TypeError:
    return TypeError(f"its steps depend on the values of a tensor, through {through}")


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.trace = Trace()
        self._buffers: dict[Any, int] = {}  # by storage, which this keeps alive
        self.trace.inputs = len([self.ref(each, made=True) for each in inputs])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def ref(self, tensor: Any, made: bool = False) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if not tensor.is_cpu:
            raise TypeError(f"it has a tensor on the device {tensor.device}")
        if tensor.is_conj() or tensor.is_neg():  # its memory holds other values than it shows
            raise TypeError("it takes the conjugate of complex numbers")
        storage, trace = tensor.untyped_storage(), self.trace
        if storage not in self._buffers:
            self._buffers[storage] = len(trace.sizes)
            if not made:
                trace.outside[len(trace.sizes)] = torch.empty(0, dtype=torch.uint8).set_(storage)
            trace.sizes.append(storage.nbytes())
        offset, buffer = int(tensor.storage_offset()), self._buffers[storage]
        if storage.nbytes() > trace.sizes[buffer]:  # as after `resize_` or `out=`
            if buffer < trace.inputs or buffer in trace.outside:
                raise TypeError("it resizes a tensor that it did not make")
            trace.sizes[buffer] = storage.nbytes()
        return Ref(buffer, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.lift_fresh.default:  # a literal, which may be written to
            operator = torch.ops.aten.clone.default
        given: Any = args, kwargs or {}
        leaves, nesting = optree.tree_flatten(given, none_is_leaf=True)
        if _depends_on_values(operator, leaves):
            raise _rests_on_values(operator)
        refs: Any = nesting.unflatten(map(self.ref, leaves))
        known, result = len(self.trace.sizes), operator(*args, **kwargs or {})
        results = [self.ref(x, made=True) for x in optree.tree_leaves(result, none_is_leaf=True)]
        made = any(isinstance(each, Ref) and each.buffer >= known for each in results)
        if made or (operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags):
            self.trace.calls.append(Call(operator, refs[0], refs[1], tuple(results)))
        return result


def _depends_on_values(operator: Any, arguments: list[Any]) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(getattr(x, "dtype", None) in (torch.bool, torch.uint8) for x in arguments[1:])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )
