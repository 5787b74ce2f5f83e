"""Formulas for one entry of a tensor. Its functions are made of a processor's own operations.

NaN in gives NaN out, as in torch, since that is how a run notices that it has diverged.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from everyturn.parts.compiling.tracing import Ref

DTYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool}
DTYPES |= {torch.int16, torch.int8}
POSITION = -1  # a buffer whose entries are their own positions
_ROUNDING = 1.5 * 2**23  # adding it rounds a float32 to a whole number, in its lowest bits
_LOG2_HIGH = 710 / 1024  # its products with exponents are exact


class Unsupported(Exception):
    """torch runs this operator itself."""


class Expr:
    """`op` applied to `args`. `detail` is the number of a constant, or the `Ref` of a load."""

    __slots__ = ("args", "detail", "dtype", "op")

    def __init__(self, op: str, dtype: torch.dtype, *args: "Expr", detail: Any = None) -> None:
        if dtype not in DTYPES:
            raise Unsupported
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail

    def like(self, other: Any) -> "Expr":
        """A number or an expression, in this one's dtype."""
        return converted(other, self.dtype)

    def _with(self, op: str, other: Any) -> "Expr":
        if self.dtype is torch.bool or (op == "div" and not self.dtype.is_floating_point):
            raise Unsupported
        return Expr(op, self.dtype, self, self.like(other))

    def compared(self, relation: str, other: Any) -> "Expr":
        return Expr(relation, torch.bool, self, self.like(other))

    def __add__(self, other: Any) -> "Expr":
        return self._with("add", other)

    def __sub__(self, other: Any) -> "Expr":
        return self._with("sub", other)

    def __mul__(self, other: Any) -> "Expr":
        if self.dtype is torch.bool:
            return self & other
        return self if type(other) is int and other == 1 else self._with("mul", other)

    def __truediv__(self, other: Any) -> "Expr":
        return self._with("div", other)

    def __rsub__(self, other: Any) -> "Expr":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Expr":
        return self.like(other) / self

    def __neg__(self) -> "Expr":
        return self * -1

    def __and__(self, other: Any) -> "Expr":
        return Expr("and", self.dtype, self, self.like(other))

    def __or__(self, other: Any) -> "Expr":
        return Expr("or", self.dtype, self, self.like(other))

    def __invert__(self) -> "Expr":
        return Expr("xor", self.dtype, self, self.like(-1))

    def __lt__(self, other: Any) -> "Expr":
        return self.compared("lt", other)

    def __le__(self, other: Any) -> "Expr":
        return self.compared("le", other)

    def __gt__(self, other: Any) -> "Expr":
        return self.compared("gt", other)

    def __ge__(self, other: Any) -> "Expr":
        return self.compared("ge", other)

    def __abs__(self) -> "Expr":
        return where(self < 0, -self, self)

    def nodes(self, seen: set["Expr"]) -> Iterator["Expr"]:
        """Itself and all that it is made of, but for those already `seen`."""
        if self not in seen:
            seen.add(self)
            for each in self.args:
                yield from each.nodes(seen)
            yield self


def load(ref: Ref) -> Expr:
    """`ref` has the shape of the loop."""
    return Expr("load", ref.dtype, detail=ref.squeezed())


def position(shape: tuple[int, ...], axis: int) -> Expr:
    strides = tuple(int(each == axis) for each in range(len(shape)))
    return load(Ref(POSITION, torch.int64, 0, shape, strides))


def converted(value: Any, dtype: torch.dtype) -> Expr:
    if isinstance(value, Expr):
        return value if value.dtype is dtype else Expr("convert", dtype, value)
    if not isinstance(value, int | float):
        raise Unsupported
    return Expr("constant", dtype, detail=value)


def where(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    like = chosen if isinstance(chosen, Expr) else otherwise
    condition = converted(condition, torch.bool)
    return Expr("select", like.dtype, condition, like.like(chosen), like.like(otherwise))


def is_nan(x: Expr) -> Expr:
    return x.compared("ne", x)


def maximum(x: Expr, y: Any) -> Expr:
    larger = where(x < y, y, x)
    return where(is_nan(y), y, larger) if isinstance(y, Expr) and y.op != "constant" else larger


def minimum(x: Expr, y: Any) -> Expr:
    smaller = where(x > y, y, x)
    return where(is_nan(y), y, smaller) if isinstance(y, Expr) and y.op != "constant" else smaller


def clamp(x: Expr, min: Any = None, max: Any = None) -> Expr:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def sqrt(x: Expr) -> Expr:
    return Expr("sqrt", x.dtype, x)


def multiply_add(x: Expr, y: Any, z: Any) -> Expr:
    """x * y + z, with one rounding where the processor can."""
    if not x.dtype.is_floating_point:
        return x * y + z
    return Expr("fmuladd", x.dtype, x, x.like(y), x.like(z))


def _polynomial(x: Expr, coefficients: list[float]) -> Expr:
    """From the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _bits(x: Expr, dtype: torch.dtype) -> Expr:
    if x.dtype.itemsize != 4:
        raise Unsupported  # the series below have the terms that single precision needs
    return Expr("bitcast", dtype, x)


def _exp_parts(x: Expr, less: int = 0) -> tuple[Expr, Expr]:
    """2 ** (n - less) and exp(r) - 1, where x = n * log(2) + r for a whole n."""
    shifted = multiply_add(x, 1 / math.log(2), _ROUNDING)
    n = shifted - _ROUNDING
    r = multiply_add(n, _LOG2_HIGH - math.log(2), multiply_add(n, -_LOG2_HIGH, x))
    scale = _bits((_bits(shifted, torch.int32) + (127 - less)) * 2**23, torch.float32)
    return scale, r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 8)])


def exp(x: Expr) -> Expr:
    """Results that would be nearly subnormal are 0, which is also much quicker."""
    half, rest = _exp_parts(clamp(x, -86.0, 89.0), less=1)
    return where(x < -86.0, 0.0, multiply_add(half, rest, half) * 2)


def expm1(x: Expr) -> Expr:
    scale, rest = _exp_parts(clamp(x, -20.0, 88.0))
    return multiply_add(scale, rest, scale - 1)


def tanh(x: Expr) -> Expr:
    scale, rest = _exp_parts(clamp(x + x, -20.0, 20.0))
    grown = multiply_add(scale, rest, scale - 1)
    return grown / (grown + 2)


def log(x: Expr) -> Expr:
    """x = 2 ** n * m with m near 1, and log(m) = 2 * atanh((m - 1) / (m + 1))."""
    if x.dtype is torch.float64:
        return Expr("log", x.dtype, x)  # the C library's
    tiny, root_of_half = x < 2.0**-126, 0x3F3504F3
    bits = _bits(where(tiny, x * 2.0**24, x), torch.int32)
    exponent = (bits - root_of_half) & -(2**23)
    m = _bits(bits - exponent, torch.float32)
    n = x.like(exponent) * 2.0**-23 - where(tiny, x.like(24), 0)
    s = (m - 1) / (m + 1)
    result = multiply_add(n, math.log(2), s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)]))
    odd = where(x < 0, math.nan, where(x <= 0, -math.inf, x))
    return where((x > 0) & (x < math.inf), result, odd)


def log1p(x: Expr) -> Expr:
    """The second factor undoes the rounding of 1 + x."""
    rounded = x + 1
    exact = rounded.compared("eq", 1) | rounded.compared("eq", math.inf)
    return where(exact, x, log(rounded) * (x / (rounded - 1)))


def power(x: Expr, exponent: Any) -> Expr:
    if isinstance(exponent, Expr) or abs(exponent) not in (0, 0.5, 1, 2, 3, 4):
        raise Unsupported
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent <= 1:
        return sqrt(x) if exponent == 0.5 else x if exponent else x.like(1)
    return x * power(x, exponent - 1)
