"""Matrix products. A tile of the result is added up in registers, and then its loop takes over.

So a bias, an activation or its gradient costs no second pass through memory.
"""

from typing import Any

import torch

from everyturn.parts.compiling.loops import Axis, Entry, refs_of, write_stores
from everyturn.parts.compiling.machine import processor
from everyturn.parts.compiling.stages import Loop, Product
from everyturn.parts.compiling.tracing import Ref, Trace
from everyturn.parts.compiling.writer import Place, Value, Writer, pieces

_FLIPPED = (0, 2, 1)
_FIRST_CACHE = 8192  # numbers


def panel_width() -> int:
    return processor().lanes * processor().registers // 8


def arranged(left: Ref, right: Ref, width: int, trace: Trace) -> tuple[Product, Any]:
    """The product of [B, M, K] and [B, K, N], and the target and source of a copy that it needs."""
    rows, columns = left.shape[1], right.shape[2]
    flipped = left.strides[1] == 1 and rows > columns and columns < processor().lanes
    if flipped:
        left, right = right.permuted(_FLIPPED), left.permuted(_FLIPPED)
    count, depth, columns = right.shape
    apart = right.strides[2] != 1 and columns > 1
    large = columns > width and depth * columns > _FIRST_CACHE and left.shape[1] >= 64
    if not (apart or (large and not columns % width)):
        return Product(left, right, 0, flipped), None
    if columns % width:
        copy = trace.temporary(right.dtype, right.shape)
        return Product(left, copy, 0, flipped), (copy, right)
    copy = trace.temporary(right.dtype, (count, columns // width, depth, width))
    batch, down, across = right.strides
    source = right._replace(shape=copy.shape, strides=(batch, across * width, down, across))
    panels = copy.permuted((0, 2, 3))._replace(shape=right.shape)
    return Product(left, panels, depth * width, flipped), (copy, source)


def write_product(writer: Writer, loop: Loop, product: Product) -> None:
    left, right, panel, flipped = product
    (count, rows, depth), columns = left.shape, right.shape[2]
    refs, given = refs_of(loop.stores), iter(range(3))
    sizes = (count, columns, rows) if flipped else (count, rows, columns)
    places = [next(given) if n > 1 else None for n in sizes]
    axes = [
        Axis(n, {x: 0 if place is None else x.strides[place] for x in refs})
        for n, place in zip(sizes, places, strict=True)
    ]
    batches, down, across = (axes[i] for i in (_FLIPPED if flipped else range(3)))
    lanes, widest = processor().lanes, panel_width()
    tile = writer.new(f"alloca [{16 * widest} x float], align 64")

    def in_tile(row: Any, width: int) -> str:
        return writer.new(f"getelementptr [{width} x float], ptr {tile}, i64 {row}")

    def one_tile(batch: Any, row: Any, height: int, column: Any, width: int) -> None:
        def add_up(k: Any, sums: list[Value]) -> list[Value]:
            skip = panel // widest or right.strides[2]
            terms = [(batch, right.strides[0]), (k, right.strides[1]), (column, skip)]
            vector, found = writer.load(Place(right, terms, 1, width)), []
            for i, total in enumerate(sums):
                terms = [*zip((batch, row, k), left.strides, strict=True), (i, left.strides[1])]
                factor = writer.load(Place(left, terms, 0, width))
                found.append(writer.apply("fmuladd", torch.float32, factor, vector, total))
            return found

        def finish(i: Any, _: Any) -> None:
            sums = Value("", torch.float32, width)
            sums = sums._replace(name=writer.new(f"load {sums.type}, ptr {in_tile(i, width)}"))
            entry = Entry().at(batches, batch).at(down, row).at(down, i).at(across, column, width)
            write_stores(writer, loop, entry, {"product": sums})

        zeros = [writer.constant(0, torch.float32, width)] * height
        for i, total in enumerate(writer.loop(range(depth), add_up, zeros)):
            writer.lines.append(f"store {total}, ptr {in_tile(i, width)}")
        writer.loop(range(height), finish)

    def one_panel(batch: Any, column: Any, width: int) -> None:
        height = min(rows, 12, processor().registers * 3 // 4 // -(-width // lanes))
        whole = rows - rows % height
        writer.loop(range(0, whole, height), lambda x, _: one_tile(batch, x, height, column, width))
        if whole < rows:
            one_tile(batch, whole, rows - whole, column, width)

    def one_batch(batch: Any, _: Any) -> None:
        for steps in pieces(columns, widest):
            writer.loop(steps, lambda x, _, width=steps.step: one_panel(batch, x, width))  # type: ignore[misc]

    writer.loop(range(count), one_batch)
