"""NumPy code that treats each row alone, compiled for a block of rows and applied to any number.

One call reads the rows from the columns of a log, runs the program, and writes its results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch

from everyturn.core.models import noise
from everyturn.core.spaces.layout import Array
from everyturn.kernels import call_at, kernel
from everyturn.parts.compiling.memory import borrowed, copy, gather, pointer
from everyturn.parts.compiling.program import Program, Workspace
from everyturn.parts.compiling.stand_ins import Live, torch_dtype

# What a move does with its column, before the program runs
READ_FIRST, READ_SECOND, UNIFORM, NORMAL, UNMOVED = range(5)
# and after it. REQUIRE has no column: a row that it finds false ends the call.
WRITE_FIRST, WRITE_LISTED, REQUIRE = range(5, 8)
# The entries of a move. The first row of a plan instead has the program, table, block and seed.
_KIND, COLUMN, _SIZE, _OWN = range(4)


class RowProgram:
    """`function` takes stand-ins for arrays like `examples`, and returns arrays [block, ...].

    `moves` has the kind of move for each input, and then for each output.
    """

    def __init__(
        self, function: Callable[..., Sequence[Any]], examples: Sequence[Array], block: int
    ) -> None:
        def on_tensors(*tensors: torch.Tensor) -> list[torch.Tensor]:
            with torch.no_grad():
                results = function(*map(Live, tensors))
            return [Live.bare(x).clone(memory_format=torch.contiguous_format) for x in results]

        self.block, self.moves = block, list[int]()
        self.inputs = [torch.zeros(each.shape, dtype=torch_dtype(each.dtype)) for each in examples]
        self.program = Program(on_tensors, self.inputs)
        if self.program.in_torch:
            raise TypeError(f"it needs torch for {self.program.in_torch[0].operator}")


class Plan:
    """One thread's memory for a program. Before `apply`, write each address into `columns`."""

    def __init__(self, rows: RowProgram, seed: int = 0) -> None:
        self._workspace = workspace = Workspace(rows.program)
        self.inputs = [each.clone() for each in rows.inputs]
        workspace.bind(self.inputs)
        self.outputs = workspace.outputs
        moves = [
            (kind, 0, each.nbytes // rows.block, each.data_ptr())
            for kind, each in zip(rows.moves, self.inputs + self.outputs, strict=True)
        ]
        first = rows.program.address, workspace.table.ctypes.data, rows.block, seed
        self.table = np.array([first, *moves], np.int64)
        self.columns = self.table[1:, COLUMN]


@kernel
def apply(plan: Array, rows: Array, firsts: Array, seconds: Array) -> bool:
    """Run a plan on the `firsts` [N] of a log's `rows`. Returns whether all were found true."""
    plan, rows, firsts, seconds = borrowed((plan, rows, firsts, seconds))
    program, table, block, seed = plan[0, 0], plan[0, 1], plan[0, 2], plan[0, 3]
    for start in range(0, len(firsts), block):
        chosen, used = firsts[start : start + block], 0
        for move in range(1, len(plan)):
            kind, column, size, own = plan[move, 0], plan[move, 1], plan[move, 2], plan[move, 3]
            if kind <= READ_SECOND:
                gather(own, column, size, seconds[start : start + block] if kind else chosen)
            elif kind <= NORMAL:
                values = numba.carray(pointer(own), (len(chosen), size // 4), np.float32)
                noise.fill(values, kind == NORMAL, used, seed, rows, chosen)
                used += size // 4
        if call_at(program, table, 0):
            return False
        for move in range(1, len(plan)):
            kind, column, size, own = plan[move, 0], plan[move, 1], plan[move, 2], plan[move, 3]
            if kind == WRITE_FIRST:
                for i in range(len(chosen)):
                    copy(column + chosen[i] * size, own + i * size, size)
            elif kind == WRITE_LISTED:
                copy(column + start * size, own, len(chosen) * size)
            elif kind == REQUIRE:
                for found in numba.carray(pointer(own), len(chosen), np.bool_):
                    if not found:
                        return False
    return True
