"""Loops over entries and reductions, with one axis in vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from everyturn.parts.compiling import expressions as ex
from everyturn.parts.compiling.machine import processor
from everyturn.parts.compiling.stages import Loop, Reduction, Store, loads_of
from everyturn.parts.compiling.tracing import Ref
from everyturn.parts.compiling.writer import Place, Value, Writer, pieces

_COMBINED: dict[str, Callable[..., ex.Expr]] = {
    "add": ex.Expr.__add__,
    "max": ex.maximum,
    "min": ex.minimum,
}
_CROSSED = [True, False, False, True]


class Axis(NamedTuple):
    size: int
    strides: dict[Ref, int]


class Entry(NamedTuple):
    """Where loops stand: the counter of each axis so far, and the axis that is in vectors."""

    counters: tuple[tuple[Axis, Any], ...] = ()
    vector: Axis | None = None
    width: int = 1

    def at(self, axis: Axis, counter: Any, width: int = 0) -> "Entry":
        counters = (*self.counters, (axis, counter))
        return Entry(counters, axis, width) if width else self._replace(counters=counters)

    def place_of(self, ref: Ref) -> Place:
        terms = [(counter, axis.strides[ref]) for axis, counter in self.counters]
        return Place(ref, terms, self.vector.strides[ref] if self.vector else 0, self.width)


def refs_of(stores: Sequence[Store]) -> list[Ref]:
    return [*(x.target for x in stores), *loads_of([x.value for x in stores])]


def write_stores(writer: Writer, loop: Loop, entry: Entry, known: dict[Any, Value]) -> None:
    for place, (target, value) in enumerate(loop.stores):
        known[target] = writer.evaluate(value, entry.place_of, entry.width, known)
        if place not in loop.unstored:
            writer.store(entry.place_of(target), known[target])


def write_loop(writer: Writer, loop: Loop) -> None:
    axes, lanes = _axes_of(refs := refs_of(loop.stores)), processor().lanes
    if len(loop.stores) == 1 and loop.stores[0].value.op == "load":
        along = [x for ref in refs for x in axes if x.strides[ref] == 1 and not x.size % lanes]
        if len(along) == 2 and [x.strides[ref] == 1 for x in along for ref in refs] == _CROSSED:
            return _write_transposition(writer, refs, along, [x for x in axes if x not in along])
    body = lambda entry: write_stores(writer, loop, entry, {})  # noqa: E731
    return _nest(writer, axes, _best_in_vectors(axes), lanes, Entry(), body)


def _write_transposition(
    writer: Writer, refs: list[Ref], along: list[Axis], outer: list[Axis]
) -> None:
    """A copy to the first of `refs` from the second, whose entries are neighbours `along` an axis.

    A square of vectors is transposed in registers, by interleaving its halves again and again.
    """
    (target, source), (across, down), lanes = refs, along, processor().lanes
    half = lanes // 2
    zips = [[start + i // 2 + i % 2 * lanes for i in range(lanes)] for start in (0, half)]

    def square(entry: Entry, row: Any, column: Any) -> None:
        read = entry.at(across, column).at(down, row, lanes)
        vectors = [writer.load(read.at(across, i).place_of(source)) for i in range(lanes)]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [
                writer.lanes(first, each, second) for first, second in pairs for each in zips
            ]
        written = entry.at(down, row).at(across, column, lanes)
        for i, vector in enumerate(vectors):
            writer.store(written.at(down, i).place_of(target), vector)

    def squares(entry: Entry) -> None:
        def one_row(row: Any, _: Any) -> None:
            writer.loop(range(0, across.size, lanes), lambda column, _: square(entry, row, column))

        writer.loop(range(0, down.size, lanes), one_row)

    _nest(writer, outer, None, lanes, Entry(), squares)


def write_reduction(writer: Writer, reduction: Reduction) -> None:
    target, value = reduction.store
    axes = _axes_of(refs_of([reduction.store]))
    vector, kind = _best_in_vectors(axes), reduction.kind
    # Several registers at once, since each sum must wait for the one before it.
    simple = vector and max(vector.strides.values()) == 1 and len([*value.nodes(set())]) < 8
    lanes = processor().lanes * (4 if simple else 1)
    start = 0 if kind == "add" else _extreme(target.dtype, kind == "min")

    def combine(*values: Value) -> Value:
        terms = [ex.Expr("given", target.dtype) for _ in values]
        known: dict[Any, Value] = dict(zip(terms, values, strict=True))
        return writer.evaluate(_COMBINED[kind](*terms), Entry().place_of, values[0].width, known)

    def along(axis: Axis, steps: range, entry: Entry, inner: list[Axis]) -> Value:
        width = steps.step if axis is vector else 0

        def body(counter: Any, totals: list[Value]) -> list[Value]:
            return [combine(totals[0], reduced(inner, entry.at(axis, counter, width)))]

        (total,) = writer.loop(
            steps, body, [writer.constant(start, target.dtype, width or entry.width)]
        )
        while total.width > entry.width:
            halves = range(total.width // 2), range(total.width // 2, total.width)
            total = combine(*(writer.lanes(total, half) for half in halves))
        return total

    def reduced(inner: list[Axis], entry: Entry) -> Value:
        if not inner:
            return writer.evaluate(value, entry.place_of, entry.width, {})
        axis, *inner = inner
        total, *rest = (
            along(axis, steps, entry, inner)
            for steps in pieces(axis.size, lanes if axis is vector else 1)
        )
        for each in rest:
            total = combine(total, each)
        return total

    def store(entry: Entry) -> None:
        inner = [axis for axis in axes if not axis.strides[target]]
        writer.store(entry.place_of(target), reduced(inner, entry))

    _nest(writer, [x for x in axes if x.strides[target]], vector, lanes, Entry(), store)


def _extreme(dtype: torch.dtype, highest: bool) -> Any:
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    if dtype is torch.bool:
        return highest
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def _nest(
    writer: Writer,
    axes: list[Axis],
    vector: Axis | None,
    lanes: int,
    entry: Entry,
    body: Callable[[Entry], None],
) -> None:
    if not axes:
        return body(entry)
    axis, *inner = axes
    for steps in pieces(axis.size, lanes if axis is vector else 1):

        def inside(counter: Any, _: Any, width: int = steps.step * (axis is vector)) -> None:
            _nest(writer, inner, vector, lanes, entry.at(axis, counter, width), body)

        writer.loop(steps, inside)
    return None


def _axes_of(refs: list[Ref]) -> list[Axis]:
    """From the longest strides to the shortest. Axes that all refs run through as one are one."""
    given = (Axis(n, {x: x.strides[i] for x in refs}) for i, n in enumerate(refs[0].shape))
    axes: list[Axis] = []
    for axis in sorted(given, key=lambda each: -max(each.strides.values())):
        if axes and all(axes[-1].strides[x] == axis.size * axis.strides[x] for x in refs):
            axis = Axis(axes.pop().size * axis.size, axis.strides)
        axes.append(axis)
    return axes


def _best_in_vectors(axes: list[Axis]) -> Axis | None:
    """Entries that are not side by side are moved one by one."""

    def cost(axis: Axis) -> float:
        vectors = sum(map(len, pieces(axis.size, processor().lanes)))
        scattered = sum(stride > 1 for stride in axis.strides.values())
        return 3 * len(axis.strides) * vectors / axis.size + scattered

    return min(reversed(axes), key=cost, default=None)
