"""A method of a network, compiled for a block of rows and applied to all new steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optree
from torch import Tensor, nn

from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.rules import ROW
from everyturn.core.models.batches import Batch
from everyturn.core.spaces.masks import MASK
from everyturn.parts.compiling import rows as moves
from everyturn.parts.compiling.rows import Plan, RowProgram

_BLOCK = 96
_SEEN = ("inputs", MASK, GLOBAL_STATE)
_NO_LOG = np.zeros(0, ROW)


class CompiledMap:
    """`method(batch)`, for batches `like` this one. It gets only what the agents have seen.

    Raises an error of any kind if it reads more, or cannot be traced.
    """

    def __init__(self, method: Callable[[Batch], Tensor], network: nn.Module, like: Batch) -> None:
        leaves, self._nesting = self._leaves_of(like)
        self._shapes = [(each.shape[1:], each.dtype) for each in leaves]

        def on_block(*given: Any) -> list[Tensor]:
            return [method(Batch(self._nesting.unflatten(each.tensor for each in given)))]

        program = RowProgram(
            on_block, [x.new_zeros(_BLOCK, *x.shape[1:]).numpy() for x in leaves], _BLOCK
        )
        program.moves = [*[moves.READ_FIRST] * len(leaves), moves.WRITE_LISTED]
        self._plan, self._modules = Plan(program), list(network.modules())
        if self._plan.outputs[0].shape[:1] != (_BLOCK,):
            raise TypeError("it gives no result for each row")
        self._addresses = self._addresses_now()

    def _leaves_of(self, batch: Batch) -> tuple[list[Tensor], Any]:
        columns: Any = {name: batch[name] for name in batch if name in _SEEN}
        return optree.tree_flatten(columns)

    def _addresses_now(self) -> list[int]:
        tables = (table for x in self._modules for table in (x._parameters, x._buffers))
        return [x.data_ptr() for table in tables for x in table.values() if x is not None]

    def __call__(self, batch: Batch, rows: Tensor) -> Tensor | None:
        """None if the batch or the network's memory is not what it was compiled for."""
        leaves, nesting = self._leaves_of(batch)
        shapes = [(each.shape[1:], each.dtype) for each in leaves]
        if (nesting, shapes, self._addresses_now()) != (
            self._nesting,
            self._shapes,
            self._addresses,
        ):
            return None
        (like,), index = self._plan.outputs, rows.numpy()
        tensors = [*map(Tensor.contiguous, leaves), like.new_empty(len(rows), *like.shape[1:])]
        self._plan.columns[:] = [*map(Tensor.data_ptr, tensors)]
        fits = min([each.shape[0] for each in leaves]) > index.max()
        return (
            tensors[-1] if fits and moves.apply(self._plan.table, _NO_LOG, index, index) else None
        )
