"""A run of compiled updates as one call, which also gathers each batch."""

from typing import Any

import numba
import numpy as np
import optree
from torch import Tensor

from everyturn.core.samplers.runs import BatchRun
from everyturn.core.spaces.layout import Array
from everyturn.kernels import call_at, kernel
from everyturn.parts.compiling.memory import borrowed, copy, gather, pointer
from everyturn.parts.compiling.program import Workspace


class Feed:
    """Tensors for one batch of a run, and how to fill them. `leaves` ends with the numbers [K]."""

    def __init__(self, run: BatchRun, leaves: list[Tensor], key: int) -> None:
        self.leaves, self.key, self.numbers = leaves, key, len(leaves[-1])
        self.columns: Any = None  # of the runs that it reads now
        sources, self._outline = _outlined(run)
        self._weights = [each is None for each in sources].index(True)
        self._places = leaves[self._weights].data_ptr(), leaves[-1].data_ptr()
        own = leaves[: self._weights] + leaves[self._weights + 1 : -1]
        moves = [(0, x.data_ptr(), x[0].nbytes, len(x)) for x in own]
        self._moves = np.array(moves, np.int64).reshape(-1, 4)
        self._plans: dict[Workspace, Array] = {}

    def reads(self, run: BatchRun) -> bool:
        """Read from this run's columns, if they are like those that it was made for."""
        if run.columns is not self.columns:
            sources, outline = _outlined(run)
            if outline != self._outline:
                return False
            del sources[self._weights]
            if min(map(len, sources), default=0) <= run.rows.max():
                return False
            self._sources = [*map(Tensor.contiguous, sources)]
            # A copy would miss what is written to its column before the next run.
            self.columns = run.columns if all(map(Tensor.is_contiguous, sources)) else None
            self._moves[:, 0] = [*map(Tensor.data_ptr, self._sources)]
        return True

    def run(
        self,
        workspace: Workspace,
        rows: Array,
        weights: Array,
        numbers: Array,
        limits: Array,
    ) -> Array:
        """Make an update for each of `rows` [M, B], until a report is above its entry of `limits`.

        Returns the reports [made, 1 + metrics].
        """
        if (plan := self._plans.get(workspace)) is None:
            entry, report = workspace.program.address, workspace.outputs[0].data_ptr()
            plan = np.array([entry, workspace.table.ctypes.data, *self._places, report])
            self._plans[workspace] = plan
        reports = np.empty((len(rows), len(limits)), np.float32)
        made = _update(plan, self._moves, rows, weights, numbers, limits, reports)
        if made < 0:
            raise workspace.failure(-made)
        return reports[:made]


def can_feed(run: BatchRun) -> bool:
    """Whether its columns are plain tensors."""
    return all(x is None or (type(x) is Tensor and x.is_cpu) for x in _sources(run)[0])


def _sources(run: BatchRun) -> tuple[list[Any], Any]:
    """In the order of a batch's leaves, with None for its weights."""
    columns: Any = {**run.columns, "weights": None}
    return optree.tree_flatten(columns, none_is_leaf=True)


def _outlined(run: BatchRun) -> tuple[list[Any], Any]:
    sources, nesting = _sources(run)
    shapes = [(x.shape[1:], x.dtype, x.is_cpu) if type(x) is Tensor else x is None for x in sources]
    return sources, (nesting, shapes, run.rows.shape[1], run.sequences)


@kernel
def _update(
    plan: Array,
    moves: Array,
    rows: Array,
    weights: Array,
    numbers: Array,
    limits: Array,
    reports: Array,
) -> int:
    """Returns the number of updates that it made, or minus the status of one that failed."""
    moves, rows = borrowed((moves, rows))
    report = numba.carray(pointer(plan[4]), len(limits), np.float32)
    for made in range(len(rows)):
        for move in moves:
            gather(move[1], move[0], move[2], rows[made, : move[3]])
        copy(plan[2], np.int64(weights[made].ctypes.data), 4 * weights.shape[1])
        copy(plan[3], np.int64(numbers[made].ctypes.data), 4 * numbers.shape[1])
        status = call_at(plan[0], plan[1], 0)
        if status:
            return -status
        over = False
        for i in range(len(limits)):
            reports[made, i] = report[i]
            over |= report[i] > limits[i]
        if over:
            return made + 1
    return len(rows)
