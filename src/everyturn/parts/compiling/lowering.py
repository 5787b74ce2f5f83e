"""torch's operators as stages. Whichever is not listed here, torch runs itself."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from everyturn.parts.compiling import expressions as ex
from everyturn.parts.compiling.expressions import Expr, Unsupported, converted, load, where
from everyturn.parts.compiling.products import arranged, panel_width
from everyturn.parts.compiling.stages import IndexCheck, InTorch, Loop, Reduction, Stage, Store
from everyturn.parts.compiling.tracing import Call, Ref, Shape, Trace, with_refs

# In multiplications. Above these, torch's library is as quick as ours, or shares out the work.
_LARGE_PRODUCT, _LARGE_PRODUCT_WITH_THREADS = 2**26, 2**22
_LONGEST_SEARCH = 64  # entries of an axis, if each is compared with every index


def _elu_backward(g: Expr, alpha: Any, scale: Any, inner: Any, is_result: bool, x: Expr) -> Expr:
    below = x + alpha * scale if is_result else ex.exp(x * inner) * (alpha * scale)
    return g * where(x > 0, scale, below * inner)


def _divide(x: Expr, y: Any, rounding_mode: str | None = None) -> Expr:
    if rounding_mode:
        raise Unsupported
    return x / y


def _round(x: Expr, decimals: int = 0) -> Expr:
    if decimals:
        raise Unsupported
    return Expr("rint", x.dtype, x) if x.dtype.is_floating_point else x


def _sign(x: Expr) -> Expr:
    return x.like(x > 0) - x.like(x < 0)


def _scaled(x: Expr, factor: Any, alpha: Any) -> Expr:
    return x.like(factor) * alpha


# Each gets its tensors in the dtype of the result.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + _scaled(x, y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(x, y, alpha),
    "rsub": lambda x, y, alpha=1: x.like(y) - x * alpha,
    "mul": operator.mul,
    "div": _divide,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "pow": lambda x, exponent: ex.power(x, exponent),
    "sqrt": ex.sqrt,
    "rsqrt": lambda x: 1 / ex.sqrt(x),
    "exp": ex.exp,
    "log": ex.log,
    "log1p": ex.log1p,
    "round": _round,
    "sign": _sign,
    "tanh": ex.tanh,
    "sigmoid": lambda x: 1 / (ex.exp(-x) + 1),
    "relu": lambda x: ex.maximum(x, 0),
    "elu": lambda x, alpha=1, scale=1, inner=1: (
        where(x > 0, x, ex.expm1(x * inner) * alpha) * scale
    ),
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "elu_backward": _elu_backward,
    "sgn": _sign,
    "maximum": ex.maximum,
    "minimum": ex.minimum,
    "clamp": ex.clamp,
    "clamp_min": ex.maximum,
    "clamp_max": ex.minimum,
    "lerp": lambda x, end, weight: ex.multiply_add(end - x, weight, x),
    "addcmul": lambda x, y, z, value=1: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1: x + y * value / z,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_not": operator.invert,
    "logical_and": lambda x, y: converted(x, torch.bool) & y,
    "logical_or": lambda x, y: converted(x, torch.bool) | y,
    "logical_not": lambda x: ~converted(x, torch.bool),
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "copy": lambda _, x, non_blocking=False: x,
    "fill": lambda _, value: value,
}
_RELATIONS = ("lt", "le", "gt", "ge", "eq", "ne")
# The number that fills a new tensor, from the operator's arguments.
_FILLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_: 1),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), lambda *given: given[-1]),
}
_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


def lowered(trace: Trace) -> list[Stage]:
    stages: list[Stage] = []
    for call in trace.calls:
        lowering = _Lowering(trace, call)
        try:
            stages += lowering.run()
        except Unsupported:
            stages.append(InTorch(call))
    return stages


class _Lowering:
    """Of one call. A method that is named `op_` and an operator's name takes its arguments."""

    def __init__(self, trace: Trace, call: Call) -> None:
        self.trace, self.call, self.stages = trace, call, list[Stage]()
        self.results: Any = call.results
        self.out: Ref = self.results[0] if self.results else None  # type: ignore[assignment]

    def run(self) -> list[Stage]:
        call, refs = self.call, list[Ref]()
        name = call.operator.overloadpacket.__name__.removesuffix("_")
        with_refs(refs.append, [call.args, call.kwargs, call.results])
        if call.operator.namespace != "aten" or "out" in call.kwargs:
            raise Unsupported
        if name in _UNFILLED:
            return []
        if name not in ("cat", "stack") and any(0 in each.shape for each in refs):
            raise Unsupported
        if name in _FILLS:
            self.store(self.out, _FILLS[name](*call.args))
        elif name in _RELATIONS:
            dtype = torch.result_type(*with_refs(_stand_in, call.args))
            left, right = self.entries(call.args, dtype)
            self.store(self.out, left.compared(name, right))
        elif name in _FORMULAS and isinstance(call.args[0], Ref):
            args, kwargs = self.entries([call.args, call.kwargs], self.out.dtype)
            self.store(self.out, _FORMULAS[name](*args, **kwargs))
        elif method := getattr(self, f"op_{name.lstrip('_')}", None):
            method(*call.args, **call.kwargs)
        else:
            raise Unsupported
        return self.stages

    def entries(self, tree: Any, dtype: torch.dtype) -> Any:
        return with_refs(lambda x: converted(load(x.spread(self.out.shape)), dtype), tree)

    def store(self, target: Ref, value: Any) -> None:
        target = target.squeezed()
        if 0 not in target.shape:
            self.stages.append(Loop(target.shape, [Store(target, converted(value, target.dtype))]))

    def reduce(self, kind: str, value: Expr, shape: Shape, axes: Any, into: Any = None) -> Expr:
        """Combine `value` along `axes` of `shape`. Returns the result, broadcast to that shape."""
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        into = (into or self.trace.temporary(value.dtype, kept)).squeezed()
        for axis in (axis for axis, n in enumerate(kept) if n == 1):
            into = into.unsqueezed(axis)
        value, target = converted(value, into.dtype), into.spread(shape)
        if kept == shape:
            self.store(target, value)
        else:
            self.stages.append(Reduction(kind, Store(target.squeezed(), value)))
        return load(target)

    def op_sum(self, x: Ref, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
        self.reduce("add", load(x), x.shape, _axes(x, dim), self.out)

    def op_mean(self, x: Ref, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
        self.op_sum(x, dim)
        self.store(self.out, load(self.out) / math.prod(x.shape[a] for a in _axes(x, dim)))

    def op_amax(self, x: Ref, dim: Any = None, keepdim: bool = False) -> None:
        self.reduce("max", load(x), x.shape, _axes(x, dim), self.out)

    def op_amin(self, x: Ref, dim: Any = None, keepdim: bool = False) -> None:
        self.reduce("min", load(x), x.shape, _axes(x, dim), self.out)

    def op_any(self, x: Ref, dim: Any = None, keepdim: bool = False) -> None:
        if dim == []:  # only here does that mean no axis
            raise Unsupported
        self.reduce("max", converted(load(x), torch.bool), x.shape, _axes(x, dim), self.out)

    def op_argmax(self, x: Ref, dim: int | None = None, keepdim: bool = False) -> None:
        if dim is None or not x.shape:
            raise Unsupported
        (axis,), value = _axes(x, dim), load(x)
        is_best = value.compared("eq", self.reduce("max", value, x.shape, [axis]))
        places = where(is_best | ex.is_nan(value), ex.position(x.shape, axis), x.shape[axis])
        self.reduce("min", places, x.shape, [axis], self.out)

    def op_dot(self, x: Ref, y: Ref) -> None:
        self.reduce("add", load(x) * load(y), x.shape, [0], self.out)

    def _below_highest(self, x: Ref, dim: int) -> Expr:
        return load(x) - self.reduce("max", load(x), x.shape, _axes(x, dim))

    def op_softmax(self, x: Ref, dim: int, half_to_float: bool) -> None:
        self.store(self.out, ex.exp(self._below_highest(x, dim)))
        self.store(self.out, (y := load(self.out)) / self.reduce("add", y, x.shape, _axes(x, dim)))

    def op_log_softmax(self, x: Ref, dim: int, half_to_float: bool) -> None:
        lowered, axes = self._below_highest(x, dim), _axes(x, dim)
        total = self.trace.temporary(x.dtype, _kept(x.shape, axes))
        log_total = self.reduce("add", ex.exp(lowered), x.shape, axes, total)
        self.store(total, ex.log(load(total)))
        self.store(self.out, lowered - log_total)

    def op_softmax_backward_data(self, g: Ref, y: Ref, dim: int, dtype: Any) -> None:
        total = self.reduce("add", load(g) * load(y), g.shape, _axes(g, dim))
        self.store(self.out, load(y) * (load(g) - total))

    def op_log_softmax_backward_data(self, g: Ref, y: Ref, dim: int, dtype: Any) -> None:
        total = self.reduce("add", load(g), g.shape, _axes(g, dim))
        self.store(self.out, load(g) - ex.exp(load(y)) * total)

    def op_native_layer_norm(self, x: Ref, last: Shape, weight: Any, bias: Any, eps: float) -> None:
        (_, means, scales), axes, count = self.results, _last(x, last), math.prod(last)
        mean = self.reduce("add", load(x), x.shape, axes, means)
        self.store(means, load(means) / count)
        centred = load(x) - mean
        scale = self.reduce("add", centred * centred, x.shape, axes, scales)
        self.store(scales, 1 / ex.sqrt(load(scales) / count + eps))
        result = centred * scale * (load(weight.spread(x.shape)) if weight else 1)
        self.store(self.out, result + load(bias.spread(x.shape)) if bias else result)

    def op_native_layer_norm_backward(
        self, g: Ref, x: Ref, last: Shape, means: Ref, scales: Ref, weight: Any, *_: Any
    ) -> None:
        shape, axes, scale = x.shape, _last(x, last), load(scales.spread(x.shape))
        normal = (load(x) - load(means.spread(shape))) * scale
        if self.out:
            inner = load(g) * (load(weight.spread(shape)) if weight else 1)
            total, along = (self.reduce("add", v, shape, axes) for v in (inner, inner * normal))
            self.store(self.out, (inner - (total + normal * along) * (1 / math.prod(last))) * scale)
        for result, value in zip(self.results[1:], (load(g) * normal, load(g)), strict=True):
            if result:
                self.reduce("add", value, shape, range(axes[0]), result)

    def op_cat(self, parts: Sequence[Ref], dim: int = 0) -> None:
        (axis,), start = _axes(self.out, dim), 0
        for part in (part for part in parts if 0 not in part.shape):
            self.store(self.out.sliced(axis, start, part.shape[axis]), load(part))
            start += part.shape[axis]

    def op_stack(self, parts: Sequence[Ref], dim: int = 0) -> None:
        self.op_cat([part.unsqueezed(*_axes(self.out, dim)) for part in parts], dim)

    def op_roll(self, x: Ref, shifts: Sequence[int], dims: Sequence[int] = ()) -> None:
        if len(dims) != 1:
            raise Unsupported
        (axis,) = _axes(x, dims)
        cut = -shifts[0] % (size := x.shape[axis])
        self.op_cat([x.sliced(axis, cut, size - cut), x.sliced(axis, 0, cut)], axis)

    def op_slice_backward(self, g: Ref, _: Any, dim: int, start: int, end: int, step: int) -> None:
        (axis,) = _axes(self.out, dim)
        first = slice(start, end).indices(self.out.shape[axis])[0]
        self.store(self.out, 0)
        self.store(self.out.sliced(axis, first, g.shape[axis], step), load(g))

    def op_select_backward(self, g: Ref, sizes: Shape, dim: int, index: int) -> None:
        spread = g.unsqueezed(*_axes(self.out, dim))
        self.op_slice_backward(spread, sizes, dim, index, sizes[dim], 1)

    def _checked(self, index: Ref, size: int, least: int = 0) -> None:
        flag, value = self.trace.temporary(torch.bool, ()), load(index)
        self.reduce("max", (value < least) | (value >= size), index.shape, _axes(index, None), flag)
        self.stages.append(IndexCheck(flag))

    def op_gather(self, x: Ref, dim: int, index: Ref, sparse_grad: bool = False) -> None:
        if not x.shape or len(index.shape) != len(x.shape):
            raise Unsupported
        (axis,), shape = _axes(x, dim), self.out.shape
        self._checked(index, x.shape[axis])
        firsts = x.sliced(axis, 0, 1, 0)._replace(shape=shape).squeezed()
        offsets = converted(load(index.spread(shape)), torch.int64) * x.strides[axis]
        self.store(self.out, Expr("gather", x.dtype, offsets, detail=firsts))

    def op_index_select(self, x: Ref, dim: int, index: Ref) -> None:
        for axis in (axis for axis in range(len(x.shape)) if axis not in _axes(x, dim)):
            index = index.unsqueezed(axis)
        self.op_gather(x, dim, index)

    def op_index(self, x: Ref, indices: Sequence[Any]) -> None:
        """Only with one tensor, whose axes take the place of the one that it indexes."""
        (axis, index), shape = (len(indices) - 1, indices[-1]), self.out.shape
        if any(indices[:-1]) or not index:
            raise Unsupported
        self._checked(index, size := x.shape[axis], -size)
        strides = (*x.strides[:axis], *[0] * len(index.shape), *x.strides[axis + 1 :])
        for _ in x.shape[axis + 1 :]:
            index = index.unsqueezed(len(index.shape))
        places = converted(load(index.spread(shape)), torch.int64)
        offsets = where(places < 0, places + size, places) * x.strides[axis]
        firsts = x._replace(shape=shape, strides=strides).squeezed()
        self.store(self.out, Expr("gather", x.dtype, offsets, detail=firsts))

    def op_index_put(
        self, x: Ref, indices: Sequence[Any], values: Ref, accumulate: bool = False
    ) -> None:
        """Only as the gradient of `index` on a short last axis, as of `by_choice`."""
        *others, index = indices
        if any(others) or not (index and accumulate) or len(indices) != len(x.shape):
            raise Unsupported
        if (size := x.shape[-1]) > _LONGEST_SEARCH or values.shape != x.shape[:-1] + index.shape:
            raise Unsupported
        self._checked(index, size, -size)
        axis, shape = len(others), x.shape + index.shape
        places, here = converted(load(index.spread(shape)), torch.int64), ex.position(shape, axis)
        chosen = where(places < 0, places + size, places).compared("eq", here)
        terms = where(chosen, load(values.unsqueezed(axis).spread(shape)), 0)
        total = self.trace.temporary(x.dtype, x.shape)
        self.reduce("add", terms, shape, range(axis + 1, len(shape)), total)
        self.store(self.out, load(x) + load(total))

    def op_scatter_add(self, x: Ref, dim: int, index: Ref, source: Ref) -> None:
        """Only of one entry into each row, as in the gradient of a chosen action."""
        axes, shape = _axes(x, dim), x.shape
        if not (shape and index.shape == source.shape == _kept(shape, axes)):
            raise Unsupported
        self._checked(index, shape[axes[0]])
        chosen = load(index.spread(shape)).compared("eq", ex.position(shape, axes[0]))
        self.store(self.out, load(x) + where(chosen, load(source.spread(shape)), 0))

    def op_mm(self, left: Ref, right: Ref) -> None:
        self.op_baddbmm(None, left, right)

    def op_baddbmm(self, bias: Any, left: Ref, right: Ref, beta: Any = 1, alpha: Any = 1) -> None:
        out = self.out
        if len(out.shape) == 2:
            out, left, right = (each.unsqueezed(0) for each in (out, left, right))
        (count, rows, depth), columns = left.shape, right.shape[2]
        if out.dtype is not torch.float32 or _is_left_to_torch(rows, depth, columns):
            raise Unsupported
        if bias and bias.buffer == out.buffer:
            raise Unsupported
        product = None
        if columns == 1 and left.strides[1] != 1:  # each entry is a sum along a row in memory
            value = load(left) * load(right.permuted((0, 2, 1)).spread(left.shape))
            self.reduce("add", value, (count, rows, depth), [2], out)
            value = load(out)
        else:
            product, copy = arranged(left, right, panel_width(), self.trace)
            if copy:
                self.store(copy[0], load(copy[1]))
            value = Expr("product", out.dtype)
        value *= alpha
        self.store(out, value + load(bias.spread(out.shape)) * beta if bias and beta else value)
        self.stages[-1].product = product  # type: ignore[union-attr]

    op_bmm, op_addmm = op_mm, op_baddbmm


def _is_left_to_torch(*sides: int) -> bool:
    most = _LARGE_PRODUCT if torch.get_num_threads() == 1 else _LARGE_PRODUCT_WITH_THREADS
    return math.prod(sides) > most and min(sides) >= 16


def _axes(x: Ref, dims: Any) -> list[int]:
    """From 0 up. None and an empty list mean all."""
    if dims is None or dims == [] or not x.shape:
        return list(range(len(x.shape)))
    return [dim % len(x.shape) for dim in ([dims] if isinstance(dims, int) else dims)]


def _last(x: Ref, shape: Shape) -> range:
    return range(len(x.shape) - len(shape), len(x.shape))


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def _stand_in(ref: Ref) -> torch.Tensor:
    """It has the same say in the dtype of a result."""
    return torch.empty((1,) * len(ref.shape), dtype=ref.dtype)
