"""A method of a network, compiled for a block of rows and applied to all new steps."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optree
from torch import Tensor, nn

from everyturn.core.experience.columns import GLOBAL_STATE
from everyturn.core.experience.rules import ROW
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.models.batches import Batch
from everyturn.core.spaces.masks import MASK
from everyturn.parts.compiling import rows as moves
from everyturn.parts.compiling.attributes import Addresses
from everyturn.parts.compiling.rows import Plan, RowProgram

_BLOCK = 96
_NO_LOG = np.zeros(0, ROW)


class CompiledMap:
    """`method(batch)`, for batches `like` this one. It gets only what the agents have seen.

    Raises an error of any kind if it reads more, or cannot be traced.
    """

    def __init__(self, method: Callable[[Batch], Tensor], network: nn.Module, like: Batch) -> None:
        leaves, self._outline, index = _seen_in(like)
        nesting, unreadable = self._outline[0], dict.fromkeys(like, object())

        def on_block(*given: Any) -> list[Tensor]:
            seen, state = nesting.unflatten(each.tensor for each in given)
            return [method(Batch(unreadable | seen | state))]

        examples = [each.new_zeros(_BLOCK, *each.shape[1:]).numpy() for each in leaves]
        program = RowProgram(on_block, examples, _BLOCK)
        last = moves.READ_FIRST if index is None else moves.READ_SECOND
        program.moves = [*[moves.READ_FIRST] * (len(leaves) - 1), last, moves.WRITE_LISTED]
        self._plan, self._addresses = Plan(program), Addresses(network)
        if self._plan.outputs[0].shape[:1] != (_BLOCK,):
            raise TypeError("it gives no result for each row")

    def __call__(self, batch: Batch, rows: Tensor) -> Tensor | None:
        """None if the batch or the network's memory is not what it was compiled for."""
        leaves, outline, index = _seen_in(batch)
        if outline != self._outline or self._addresses.changed() or not len(rows):
            return None
        own = rows.numpy()
        last = own if index is None else index.numpy()[own].astype(np.int64)
        if len(leaves[-1]) <= last.max() or min(map(len, leaves[:-1]), default=np.inf) <= own.max():
            return None
        (like,) = self._plan.outputs
        tensors = [*map(Tensor.contiguous, leaves), like.new_empty(len(own), *like.shape[1:])]
        self._plan.columns[:] = [*map(Tensor.data_ptr, tensors)]
        return tensors[-1] if moves.apply(self._plan.table, _NO_LOG, own, last) else None


def _seen_in(batch: Batch) -> tuple[list[Tensor], Any, Tensor | None]:
    """The leaves, what must stay the same about them, and any index into the last of them.

    That is the table of global states, which would take much memory with a row for each agent.
    """
    seen = {name: batch[name] for name in ("inputs", MASK) if name in batch}
    state: Any = dict.get(batch, GLOBAL_STATE)
    index: Any = None
    if isinstance(state, SharedRows):
        index, state = state.index, state.table
    columns: Any = seen, {} if state is None else {GLOBAL_STATE: state}
    leaves: list[Any]
    leaves, nesting = optree.tree_flatten(columns)
    return leaves, (nesting, index is None, [(x.shape[1:], x.dtype) for x in leaves]), index
