"""The learner that replays sequences of an agent's own steps, from stored states."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, take_rows
from everyturn.experience.columns import STATE_IN, STATE_OUT
from everyturn.experience.log import Log
from everyturn.learning.data import Replay
from everyturn.learning.peers import ALONE, Peers
from everyturn.learning.replaying import ReplayLearner
from everyturn.learning.updater import Updater
from everyturn.models import batches
from everyturn.models.policy import Policy
from everyturn.replay.sequences import Sequences
from everyturn.spaces.layout import Array
from everyturn.spaces.masks import MASK


class SequenceLearner(ReplayLearner):
    """Each update has `count` sequences of `length` rows."""

    def __init__(
        self,
        policy: Policy,
        data: Replay,
        seed: np.random.SeedSequence,
        peers: Peers = ALONE,
        updater: Updater | None = None,
    ) -> None:
        super().__init__(policy, data, seed, peers, updater)
        if data.n_step > 1:
            raise UsageError(
                f"{self.name}.data has n_step={data.n_step}, but the rows of a sequence or of a "
                "team are single steps. Add them up in the loss, with tk.n_step."
            )
        self.sequences, self.length = Sequences(self.buffer), data.sequence_length or 1
        self.count = max(1, data.batch_size // self.length)
        self._burn_in = data.burn_in if policy.state_size else 0

    def preload(self, log: Log) -> None:
        if self.policy.state_size:
            raise UsageError(
                f"{self.name} replays a recurrent model from the states that it acted with, and a "
                "dataset has none. Leave out dataset=."
            )
        super().preload(log)

    def replay(self) -> bool:
        grid, drawn = self.sequences.draw(self.count, self.length, self.beta())
        steps, state = self.read_grid(grid)
        arrays = self.for_loss(steps, self._names) | sequence_columns(grid, drawn["weights"])
        tensors = batches.as_tensors(arrays, self.device)
        if state is not None:
            later = self._state_after(tensors, slice(self.count), state)
            tensors |= {STATE_IN: state, f"new_{STATE_IN}": later}
        result = self.updater.step(tensors, self.policy.scheduled, True, len(self.buffer))
        if self.data.prioritized:
            self.buffer.update_priorities(drawn["indexes"], mean_errors(grid, self.errors(result)))
        return True

    def read_grid(self, grid: Array, **columns: Array) -> tuple[Batch, Tensor | None]:
        """The steps after the connectors, and each sequence's first state [S, size] if it has one.

        `columns` [T * S] replace those of the steps before the connectors see them.
        """
        algorithm, earlier = self.algorithm, grid[:0]
        if self._burn_in:
            earlier = self.sequences.links().before(grid[0], self._burn_in)
            earlier = earlier[earlier.any(axis=1)]
        by_tick = algorithm.discount_by == "env_step"
        read = self.sequences.read(np.concatenate([earlier, grid]), algorithm.gamma, by_tick)
        for name, column in columns.items():
            read[name][earlier.size :] = column
        order = read["t"].copy()
        if not ((steps := self.connect(read)) and np.array_equal(steps["t"], order)):
            raise UsageError(
                f"{self.name} replays sequences, so a learner connector must keep all rows in "
                "their order."
            )
        state = None
        if self.policy.state_size:
            state = batches.as_tensors(steps[STATE_IN][: grid.shape[1]], self.device)
            if len(earlier):
                state = self._burned_in(take_rows(steps, slice(earlier.size)), earlier, state)
                steps = take_rows(steps, slice(earlier.size, None))
        return steps, state

    def _burned_in(self, steps: Batch, grid: Array, state: Tensor) -> Tensor:
        """The states after the `steps` of a grid. Each sequence keeps `state` until it begins."""
        arrays = {"inputs": self.policy.encoder.inputs(steps)}
        arrays |= {MASK: steps[MASK]} if MASK in steps else {}
        tensors, begun = batches.as_tensors((arrays, grid[:, :, None] > 0), self.device)
        starts = {len(grid), *(grid == 0).sum(axis=0).tolist()}
        for start, stop in pairwise(sorted(starts)):
            rows = slice(start * grid.shape[1], stop * grid.shape[1])
            state = self._state_after(tensors, rows, state).where(begun[start], state)
        return state

    @torch.no_grad()
    def _state_after(self, tensors: Batch, rows: slice, state: Tensor) -> Tensor:
        seen = take_rows(
            {name: tensors[name] for name in ("inputs", MASK) if name in tensors}, rows
        )
        self.policy.network(batch := batches.Batch(seen | {STATE_IN: state}))
        return batch[STATE_OUT]


def sequence_columns(grid: Array, weights: Array) -> dict[str, Any]:
    """The `weights` and `continues` of the rows of a grid, whose sequences have `weights` [S]."""
    real = grid > 0
    shares = real * (weights / (real.sum(axis=0) * len(weights)))
    continues = np.concatenate([real[1:], np.zeros_like(real[:1])])
    return {"weights": shares.astype(np.float32).ravel(), "continues": continues.ravel()}


def mean_errors(grid: Array, errors: Array) -> Array:
    """[S]: the mean size of `errors` [T * S] over the steps of each sequence."""
    return np.abs(errors, dtype=float).reshape(grid.shape).mean(axis=0, where=grid > 0)
