"""Where a simulator's values go in a record, and the checks on the way, in plain Python.

`lowering.py` has the same in machine code, which only tells whether a check failed.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.layout import Array, BadValueError, Layout, Leaf, Path, leaf_name, pick
from everyturn.errors import EnvError

_LARGEST = 2**63 - 1


class ResultError(EnvError):
    """Its `args` are the problem and the name of the outputs, which tells whose result it was."""

    def __str__(self) -> str:
        return str(self.args[0])


class FormError(ResultError):
    """`reset` or `step` returns other things than it must, such as Gymnasium's."""


class Output(NamedTuple):
    """One array in a record, and the part of a method's result that fills it."""

    label: str  # for messages
    path: Path | None  # None where the array has been filled in place, and is only checked
    offset: int
    stride: int  # from one agent's array to the next one's
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    lows: tuple[float, ...]  # one for all entries, or one for each
    highs: tuple[float, ...]
    spreads: bool = False  # whether one number may stand for all entries
    optional: bool = False  # whether None, or a tuple that ends too soon, stands for zeros
    names_part: bool = False  # whether the label stands for the path too

    @staticmethod
    def of(
        record: np.dtype[Any], name: str, label: str, path: Path | None = (), by_agent: bool = False
    ) -> "Output":
        """For a whole field, or one agent's row of it. It takes any finite value of its dtype."""
        field, offset, *_ = record.fields[name]  # type: ignore[index]
        shape, dtype = field.shape[by_agent:], field.base
        if dtype.kind == "b":
            low, high = 0.0, 1.0
        elif dtype.kind == "f":
            low, high = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
        else:
            low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, _LARGEST)
        stride = by_agent * math.prod(shape) * dtype.itemsize
        return Output(label, path, offset, stride, dtype, shape, (low,), (high,))

    def between(self, low: float, high: float) -> "Output":
        return self._replace(lows=(low,), highs=(high,))

    def inside(self, leaf: Leaf) -> "Output":
        """As for every environment, a Box's bounds are not checked, and a discrete space's are."""
        if leaf.counts is None or leaf.starts is None:
            return self
        lows, highs = leaf.starts.tolist(), (leaf.starts + leaf.counts - 1).tolist()
        if len({*lows}) == len({*highs}) == 1:
            return self.between(lows[0], highs[0])
        return self._replace(lows=tuple(lows), highs=tuple(highs))

    def array(self, memory: Array, agent: int = 0) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.offset + agent * self.stride)

    def write(self, memory: Array, agent: int, result: Any) -> None:
        target = self.array(memory, agent)
        value = target if self.path is None else self._part(result)
        try:
            given = np.array(0 if value is None and self.optional else value)
        except ValueError:
            raise self._error("is ragged") from None
        if given.dtype.kind not in "biuf":
            raise self._error(f"is {value!r:.60}, not made of floats or integers of 64 bits")
        alone = given.ndim == 0 and (self.spreads or value is None or target.size == 1)
        if given.shape != self.shape and not alone:
            raise self._error(f"has shape {given.shape}, but needs {self.shape}")
        entries = np.broadcast_to(given, self.shape).ravel()
        entries = entries.astype(np.float64 if given.dtype.kind == "f" else np.int64)
        right = (entries >= self.lows) & (entries <= self.highs)
        if self.dtype.kind != "f":
            right &= entries == np.floor(entries)
        if not right.all():
            raise self._error(
                self._problem(entries, int(right.argmin()), "holds" if given.ndim else "is")
            )
        target[...] = entries.reshape(self.shape)

    def _part(self, result: Any) -> Any:
        try:
            return pick([result], self.path or ())[0]
        except BadValueError:
            if self.optional:
                return None
            raise self._error(f"is missing from {result!r:.100}") from None

    def _problem(self, entries: Array, index: int, verb: str) -> str:
        entry = entries.item(index)
        low, high = (each[index % len(each)] for each in (self.lows, self.highs))
        if not math.isfinite(entry):
            return f"{verb} {'NaN' if math.isnan(entry) else 'infinity'}"
        if self.dtype.kind == "b":
            return f"{verb} {entry}, not True or False"
        if low <= entry <= high:
            return f"{verb} {entry}, not a whole number"
        return f"{verb} {entry}, which is outside {low:g} to {high:g}"

    def _error(self, problem: str) -> EnvError:
        name = self.label if self.names_part else leaf_name(self.label, self.path or ())
        return EnvError(f"{name} {problem}")


class Inputs(NamedTuple):
    """How the actions in a record reach `step`."""

    layout: Layout
    chosen: list[Output]  # each leaf, by agent
    given: list[Output]  # the same, widened to 64 bits, and zero for those who do not act
    acts: Output
    alone: bool  # whether `step` takes one agent's action, without an axis for the agents


def store(frame: Any, name: str, agent: int, result: Any) -> None:
    """Check `result`, and write it to the frame's outputs of that name."""
    try:
        for output in frame._schema.outputs[name]:
            output.write(frame._memory, agent, result)
    except EnvError as error:
        raise ResultError(str(error), name) from None


def tuple_length(result: Any) -> int:
    """0 for anything but a tuple."""
    return len(result) if isinstance(result, tuple) else 0


def actions_of(frame: Any) -> Any:
    inputs, memory, leaves = frame._schema.inputs, frame._memory, []
    acts = inputs.acts.array(memory)
    for chosen, given in zip(inputs.chosen, inputs.given, strict=True):
        array = given.array(memory)
        array[...] = chosen.array(memory)
        array[~acts] = 0
        leaves.append((array[0] if array.ndim > 1 else array.item()) if inputs.alone else array)
    return inputs.layout.join(leaves)
