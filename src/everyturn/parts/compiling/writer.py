"""Writes one function in LLVM's language. Every value is a vector, of one entry if need be."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from everyturn.parts.compiling.expressions import POSITION, Expr
from everyturn.parts.compiling.tracing import Ref

_TYPES = {torch.float32: "float", torch.float64: "double", torch.int64: "i64", torch.int32: "i32"}
_TYPES |= {torch.uint8: "i8", torch.bool: "i1", torch.int16: "i16", torch.int8: "i8"}
_SUFFIXES = {"float": "f32", "double": "f64"}
_UNSIGNED = (torch.uint8, torch.bool)


class Value(NamedTuple):
    name: str
    dtype: torch.dtype
    width: int

    @property
    def type(self) -> str:
        return f"<{self.width} x {_TYPES[self.dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """In the name of one of LLVM's own functions."""
        return f"v{self.width}{_SUFFIXES.get(_TYPES[self.dtype], _TYPES[self.dtype])}"


class Place(NamedTuple):
    """`width` entries that are `stride` apart, from the sum of `terms`: counters times strides."""

    ref: Ref
    terms: Sequence[tuple[str | int, int]]
    stride: int
    width: int


class Writer:
    """The function takes a pointer for each of `pointers`, so stages that look alike share it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.pointers: dict[tuple[int, int], str] = {}  # by buffer and offset in bytes
        self.declarations: set[str] = set()
        self._block, self._count = "entry", 0

    def text(self) -> str:
        """The definition, from its parameters on."""
        parameters = ", ".join(f"ptr {name}" for name in self.pointers.values())
        return "\n".join([f"({parameters}) nounwind {{", "entry:", *self.lines, "ret void", "}"])

    def new(self, instruction: str) -> str:
        self._count += 1
        self.lines.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def loop(
        self,
        steps: range,
        body: Callable[[Any, list[Value]], Sequence[Value] | None],
        carried: Iterable[Value] = (),
    ) -> list[Value]:
        """`body(counter, values)` gives the next values. Returns the last ones."""
        carried = list(carried)
        if len(steps) < 2:
            return list(body(steps.start, carried) or ()) if steps else carried
        self._count += 1
        label, before = f"loop{self._count}", self._block
        self.lines += f"br label %{label}", f"{label}:"
        self._block, top, counter = label, len(self.lines), self.new("phi i64")
        inside = [each._replace(name=self.new(f"phi {each.type}")) for each in carried]
        after = list(body(counter, inside) or ())
        following = self.new(f"add nsw i64 {counter}, {steps.step}")
        pairs = [(steps.start, following)]
        pairs += [(old.name, new.name) for old, new in zip(carried, after, strict=True)]  # type: ignore[misc]
        for line, (old, new) in enumerate(pairs, top):
            self.lines[line] += f" [{old}, %{before}], [{new}, %{self._block}]"
        more = self.new(f"icmp ne i64 {following}, {steps[-1] + steps.step}")
        self.lines += f"br i1 {more}, label %{label}, label %after{label}", f"after{label}:"
        self._block = f"after{label}"
        return after

    def constant(self, number: Any, dtype: torch.dtype, width: int) -> Value:
        if dtype.is_floating_point:
            with np.errstate(over="ignore"):
                number = float(np.float32(number) if dtype is torch.float32 else number)
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(bool(number)).lower() if dtype is torch.bool else str(int(number))
        return Value(f"splat ({_TYPES[dtype]} {text})", dtype, width)

    def lanes(self, value: Value, chosen: Sequence[int], more: Value | None = None) -> Value:
        """The entries of `value`, followed by those of any `more`, at these positions."""
        picks = ", ".join(f"i32 {each}" for each in chosen)
        picks = f"<{len(chosen)} x i32> " + (f"<{picks}>" if any(chosen) else "zeroinitializer")
        name = self.new(f"shufflevector {value}, {more or f'{value.type} poison'}, {picks}")
        return value._replace(name=name, width=len(chosen))

    def call(self, function: str, result: str, *arguments: str | Value) -> str:
        """Of one of LLVM's own functions. A text among `arguments` is a type and a value."""
        types = (x.type if isinstance(x, Value) else x.rpartition(" ")[0] for x in arguments)
        self.declarations.add(f"declare {result} @llvm.{function}({', '.join(types)})")
        instruction = f"call {result} @llvm.{function}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.new(instruction)
        self.lines.append(instruction)
        return ""

    def apply(self, op: str, dtype: torch.dtype, *args: Value) -> Value:
        """One of the operations of `expressions.py`."""
        first, result = args[0], args[0]._replace(dtype=dtype)
        floats, pair = first.dtype.is_floating_point, f"{first}, {args[-1].name}"
        if op == "convert":
            return self._converted(first, result)
        if op in ("sqrt", "fmuladd", "rint", "log"):
            return result._replace(name=self.call(f"{op}.{first.suffix}", first.type, *args))
        if op == "select":
            instruction = f"select {', '.join(map(str, args))}"
        elif op == "bitcast":
            instruction = f"bitcast {first} to {result.type}"
        elif op in ("lt", "le", "gt", "ge", "eq", "ne") and floats:
            instruction = f"fcmp {'une' if op == 'ne' else 'o' + op} {pair}"
        elif op in ("lt", "le", "gt", "ge"):
            instruction = f"icmp {'u' if first.dtype in _UNSIGNED else 's'}{op} {pair}"
        else:
            instruction = (
                f"icmp {op} {pair}" if op in ("eq", "ne") else f"{'f' * floats}{op} {pair}"
            )
        return result._replace(name=self.new(instruction))

    def _converted(self, value: Value, result: Value) -> Value:
        old, new = value.dtype, result.dtype
        if new is torch.bool:
            return self.apply("ne", new, value, self.constant(0, old, value.width))
        if old.is_floating_point and not new.is_floating_point:  # defined for NaN too
            function = f"fpto{'u' if new in _UNSIGNED else 's'}i.sat.{result.suffix}.{value.suffix}"
            return result._replace(name=self.call(function, result.type, value))
        if old.is_floating_point:
            op = "fpext" if new is torch.float64 else "fptrunc"
        elif new.is_floating_point:
            op = "uitofp" if old in _UNSIGNED else "sitofp"
        elif old is torch.bool or new.itemsize > old.itemsize:
            op = "zext" if old in _UNSIGNED else "sext"
        else:
            op = "trunc" if new.itemsize < old.itemsize else "bitcast"
        return result._replace(name=self.new(f"{op} {value} to {result.type}"))

    def evaluate(
        self, expr: Expr, place_of: Callable[[Ref], Place], width: int, known: dict[Any, Value]
    ) -> Value:
        """`known` has the values of expressions and of refs that are at hand, and gets new ones."""
        key = expr.detail if expr.op == "load" else "product" if expr.op == "product" else expr
        if key not in known:
            args = [self.evaluate(each, place_of, width, known) for each in expr.args]
            if expr.op == "constant":
                known[key] = self.constant(expr.detail, expr.dtype, width)
            elif expr.op in ("load", "gather"):
                known[key] = self.load(place_of(expr.detail), *args)
            else:
                known[key] = self.apply(expr.op, expr.dtype, *args)
        return known[key]

    def _index(self, place: Place) -> str:
        total: Any = sum(counter * n for counter, n in place.terms if isinstance(counter, int))
        for counter, stride in place.terms:
            if stride and isinstance(counter, str):
                term = counter if stride == 1 else self.new(f"mul nsw i64 {counter}, {stride}")
                total = self.new(f"add nsw i64 {term}, {total}") if total else term
        return str(total)

    def address(self, place: Place) -> str:
        ref = place.ref
        key = ref.buffer, ref.offset * ref.dtype.itemsize
        start = self.pointers.setdefault(key, f"%p{len(self.pointers)}")
        entry = _TYPES[_in_memory(ref.dtype)]
        return self.new(f"getelementptr inbounds {entry}, ptr {start}, i64 {self._index(place)}")

    def _steps(self, place: Place) -> Value:
        listed = ", ".join(f"i64 {lane * place.stride}" for lane in range(place.width))
        return Value(f"<{listed}>", torch.int64, place.width)

    def _addresses(self, place: Place, offsets: Value | None) -> str:
        steps = self._steps(place)
        steps = self.apply("add", torch.int64, offsets, steps) if offsets else steps
        entry = _TYPES[_in_memory(place.ref.dtype)]
        name = self.new(f"getelementptr {entry}, ptr {self.address(place)}, {steps}")
        return f"<{place.width} x ptr> {name}"

    def load(self, place: Place, offsets: Value | None = None) -> Value:
        """With `offsets`, each entry is that much further on."""
        ref, _, stride, width = place
        if ref.buffer == POSITION:
            first = self.new(f"bitcast i64 {self._index(place)} to <1 x i64>")
            spread = self.lanes(Value(first, torch.int64, 1), [0] * width)
            return self.apply("add", torch.int64, spread, self._steps(place))
        value, size = Value("poison", _in_memory(ref.dtype), width), ref.dtype.itemsize
        if offsets or (stride > 1 and width > 1):
            everyone = self.constant(True, torch.bool, width)
            arguments = self._addresses(place, offsets), f"i32 {size}", everyone, value
            function = f"masked.gather.{value.suffix}.v{width}p0"
            value = value._replace(name=self.call(function, value.type, *arguments))
        else:
            value = value._replace(width=width if stride else 1)
            name = self.new(f"load {value.type}, ptr {self.address(place)}, align {size}")
            value = value._replace(name=name)
            value = value if value.width == width else self.lanes(value, [0] * width)
        return value if value.dtype is ref.dtype else self.apply("convert", ref.dtype, value)

    def store(self, place: Place, value: Value) -> None:
        if value.dtype is torch.bool:
            value = self.apply("convert", torch.uint8, value)
        size, width = value.dtype.itemsize, value.width
        if place.stride == 1 or width == 1:
            self.lines.append(f"store {value}, ptr {self.address(place)}, align {size}")
        else:
            everyone = self.constant(True, torch.bool, width)
            arguments = value, self._addresses(place, None), f"i32 {size}", everyone
            self.call(f"masked.scatter.{value.suffix}.v{width}p0", "void", *arguments)


def _in_memory(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype is torch.bool else dtype


def pieces(size: int, width: int) -> list[range]:
    """Steps of `width` through `size` entries, and then steps of a power of two for the rest."""
    found, start = [], 0
    while start < size:
        width = width if size - start >= width else 2 ** int(math.log2(size - start))
        found.append(range(start, size - (size - start) % width, width))
        start = found[-1].stop
    return found
