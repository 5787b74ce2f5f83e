"""The network of a search as machine code, from observations and masks to logits and values."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from everyturn.core.experience.rules import ROW
from everyturn.core.models.acting import Inference
from everyturn.core.models.batches import Batch
from everyturn.core.models.modules import Structure
from everyturn.core.spaces.layout import Array, tree_map
from everyturn.core.spaces.masks import MASK
from everyturn.kernels import kernel
from everyturn.parts.compiling import rows as moves
from everyturn.parts.compiling.attributes import Attributes
from everyturn.parts.compiling.rows import COLUMN, Plan, RowProgram, apply
from everyturn.parts.compiling.stand_ins import Live

_BLOCKS = 48, 6  # for most rows, and for those that are left


@kernel
def judge(plans: Array, seen: Array, masks: Array, width: int) -> tuple[bool, Array, Array]:
    """Whether it ran, the logits [M, actions] and the values [M, width] for the bytes `seen`."""
    count, no_log = len(seen), np.empty(0, ROW)
    logits, values = np.empty(masks.shape, np.float32), np.empty((count, width), np.float32)
    rows, most = np.arange(count), count - count % plans[0, 0, 2]
    for plan, start, stop in ((plans[0], 0, most), (plans[1], most, count)):
        plan[1, COLUMN], plan[2, COLUMN] = seen.ctypes.data, masks.ctypes.data
        plan[3, COLUMN], plan[4, COLUMN] = logits[start:].ctypes.data, values[start:].ctypes.data
        if not apply(plan, no_log, rows[start:stop], rows):
            return False, logits, values
    return True, logits, values


class CompiledJudge:
    """For observations `like` these [N, ...]. Raises an error of any kind if it cannot trace."""

    def __init__(self, inference: Inference, like: Array) -> None:
        network, encoder, actions = inference.network, inference.encoder, inference.actions.logits
        self._kind, self._columns = (like.shape[1:], like.dtype, actions), _ByColumn(network)

        def answer(seen: Any, mask: Any) -> list[Tensor]:
            obs = {"observation": seen, MASK: mask.astype(np.int8)}
            arrays = {MASK: mask, "inputs": encoder.inputs({"obs": obs, MASK: mask})}
            with self._columns:
                outputs = network(Batch(tree_map(Live.bare, arrays))).float()
            if outputs.ndim != 2 or len(outputs) != len(mask):
                raise TypeError("it gives no result for each row")
            return [outputs[:, :actions], outputs[:, actions:]]

        self._programs = []
        for block in _BLOCKS:
            given = np.zeros((block, *like.shape[1:]), like.dtype), np.ones((block, actions), bool)
            self._programs.append(program := RowProgram(answer, given, block))
            program.moves = [*[moves.READ_FIRST] * 2, *[moves.WRITE_LISTED] * 2]
        logits, values = program.program.trace.outputs
        if logits.shape[1] != actions:
            raise TypeError("it gives too few logits")
        self.width = values.shape[1]
        self._columns.keep_only_used()
        self._plans: list[tuple[Array, list[Plan]]] = []
        self._modules = list(network.modules())
        self._structure, self._attributes = Structure(network), Attributes([network])
        self._marks = self._marks_now()

    def _marks_now(self) -> list[int]:
        tables = (table for x in self._modules for table in (x._parameters, x._buffers))
        addresses = [x.data_ptr() for table in tables for x in table.values() if x is not None]
        return addresses + [len(vars(each)) + each.training for each in self._modules]

    def changed(self) -> bool:
        """Whether anything but the values of the network's tensors has."""
        altered = self._structure.changed() or self._attributes.changed()
        return bool(altered) or self._marks_now() != self._marks

    def refresh(self) -> None:
        """Take on the present weights."""
        self._columns.refresh()

    def takes(self, observations: Array, masks: Array) -> bool:
        kind = observations.shape[1:], observations.dtype, *masks.shape[1:]
        return kind == self._kind and len(observations) == len(masks) and masks.itemsize == 1

    def plans(self, thread: int) -> Array:
        """The first argument of `judge`."""
        while len(self._plans) <= thread:
            plans = [*map(Plan, self._programs)]
            self._plans.append((np.stack([each.table for each in plans]), plans))
        return self._plans[thread][0]


class _ByColumn(TorchFunctionMode):
    """Linear layers read copies of their weights that lie column by column, as a product needs.

    The program would otherwise make those copies for each block of rows.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        weights = (x.weight for x in network.modules() if type(x) is nn.Linear)
        self._pairs = {id(x): (x.detach(), x.detach().T.contiguous().T) for x in weights}
        self._used: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and args[1:] and id(args[1]) in self._pairs:
            self._used.add(id(args[1]))
            args = args[0], self._pairs[id(args[1])][1], *args[2:]
        return function(*args, **kwargs or {})

    def keep_only_used(self) -> None:
        self._arrays = [[x.numpy() for x in self._pairs[key]] for key in self._used]
        self._pairs = {}

    def refresh(self) -> None:
        for weights, copy in self._arrays:
            np.copyto(copy, weights)
