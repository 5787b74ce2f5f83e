"""A run of batches, as all their rows and an index. A compiled update takes it in one call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from everyturn.core.experience.columns import STATE_IN
from everyturn.core.models.batches import Batch, as_tensors, rows_of
from everyturn.core.spaces.layout import Array

NEW_STATE = f"new_{STATE_IN}"


class BatchRun(NamedTuple):
    """M batches of B rows each. The next run may overwrite its arrays and tensors."""

    columns: Mapping[str, Any]  # tensors [N, ...]; runs that share this dict share its tensors
    rows: Array  # [M, B]
    weights: Array  # [M, B]
    counts: Sequence[int]  # how much each batch counts among several learners
    sequences: int  # in a batch, whose first rows have their states
    device: torch.device
    on_errors: Callable[[Array], None] | None = None  # takes the priorities of a run of one batch

    def batch(self, number: int) -> Batch:
        """A copy."""
        index, weights = as_tensors((self.rows[number], self.weights[number].copy()), self.device)
        batch = Batch(rows_of(dict(self.columns), index))
        for name in (STATE_IN, NEW_STATE) if STATE_IN in batch else ():
            if name in batch:
                batch[name] = batch[name][: self.sequences]
        batch["weights"], batch._gradient_weight = weights, self.counts[number]
        batch._on_errors = self.on_errors
        return batch


class Pass:
    """Batches for one loop over them, which `make` gives singly or in runs."""

    def __init__(self, make: Callable[[], Iterator[Batch | BatchRun]]) -> None:
        self.pieces = make

    def __iter__(self) -> Iterator[Batch]:
        for piece in self.pieces():
            if isinstance(piece, BatchRun):
                yield from map(piece.batch, range(len(piece.counts)))
            else:
                yield piece
