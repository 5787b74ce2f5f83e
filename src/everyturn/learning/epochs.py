"""The learner that passes over new steps in minibatches: those of a rollout, or of a dataset."""

from collections.abc import Sequence

import numpy as np

from everyturn.errors import UsageError, suggest
from everyturn.experience.batch import Batch, continues, take_rows
from everyturn.experience.columns import STATE_IN
from everyturn.experience.log import Log
from everyturn.learning.data import Offline, Rollouts
from everyturn.learning.learner import NEW_MASK, Learner, Round, chain_starts, single_precision
from everyturn.learning.peers import ALONE, Peers
from everyturn.learning.updater import Result
from everyturn.models.actions import CONTINUOUS, DISCRETE
from everyturn.models.batches import as_tensors, rows_of
from everyturn.models.policy import Policy
from everyturn.spaces.layout import Array
from everyturn.spaces.masks import MASK


class EpochLearner(Learner):
    data: Rollouts
    _HELD = (*Learner._HELD, "_waiting", "_ticks")

    def __init__(
        self,
        policy: Policy,
        data: Rollouts | Offline,
        seed: np.random.SeedSequence,
        peers: Peers = ALONE,
    ) -> None:
        if isinstance(data, Offline):
            if policy.state_size:
                raise UsageError(
                    f"{type(policy.algorithm).__name__} takes no recurrent model. Give it history "
                    "with views=."
                )
            data = Rollouts(columns=data.columns, steps=1, minibatch_size=data.batch_size)
        super().__init__(policy, data, seed, peers)
        self._names = [MASK, STATE_IN, *data.columns]
        if "new_inputs" in data.columns:
            self._names += [NEW_MASK, f"new_{STATE_IN}"]
        self._waiting: list[Log] = []  # rounds are shorter where another policy learns more often
        self._ticks = 0

    def take(self, logs: Sequence[Log], now: Round) -> None:
        self._waiting += logs
        self._ticks += now.ticks
        if self._ticks >= self.data.steps or now.last:
            logs, self._waiting, self._ticks = self._waiting, [], 0
            steps = self.connect(self.read(logs), update=True)
            if self.policy.pipelines.on_batches:
                self.require_agreement([steps["eps_id"], steps["t"]] if steps else [])
            self.peers.reseed(alike=False)
            if steps:
                tensors, rows = self._tensors(steps), np.arange(len(steps["t"]))[:, None]
                if self.policy.state_size:
                    rows = sequences(continues(steps), self.data.sequence_length)
                for left in reversed(range(self.data.epochs)):
                    if not self.run_epoch(tensors, rows, not left or bool(self.data.limits)):
                        break
                    if left and self.data.prepare_each_epoch:
                        tensors = self._tensors(steps)

    def _tensors(self, steps: Batch) -> Batch:
        if not self.prepares:
            tensors = as_tensors(self.arrays(steps, self._names), self.device)
        else:
            if self.data.prepare_each_epoch:  # each call gets a copy, which it may write to
                steps = take_rows(steps, np.arange(len(steps["t"])))
            batch, changed = self.prepare(steps, self.data.minibatch_size)
            wanted = {"inputs", DISCRETE, CONTINUOUS, *self._names, *changed}
            tensors = {name: column for name, column in batch.items() if name in wanted}
        return {name: single_precision(column) for name, column in tensors.items()}

    def run_epoch(self, tensors: Batch, grid: Array, reporting: bool) -> bool:
        """One pass over the sequences `grid` [S, T] of rows, in minibatches.

        It returns False if a limit ends it early.
        -1 in the grid is padding. A graph needs one shape, so it gets whole sequences of padding.
        """
        most = max(1, self.data.minibatch_size // grid.shape[1])
        order, count = self.rng.permutation(len(grid)), -(-len(grid) // most)
        width = most if self.updater.graph else -(-len(grid) // count)
        width, peers = self.peers.part_of(width), self.peers
        rows = np.full((width * peers.size * count, grid.shape[1]), -1)
        rows[: len(grid)] = grid[order]
        # Dealt out like cards, so that sizes differ by one at most: [count, T * width].
        rows = rows.reshape(width, peers.size, count, -1)[:, peers.rank]
        rows = rows.transpose(1, 2, 0).reshape(count, -1)
        real = rows >= 0
        sizes = real.sum(1)
        shares = (real / sizes[:, None].clip(1)).astype(np.float32)
        if not real.all():  # varied padding, which does little harm to batch norm or a plain mean
            rows[~real] = np.resize(rows[real][::-1], rows.size - real.sum())
        tables = as_tensors((rows, shares), self.device)
        for index, weights, size in zip(*tables, sizes.tolist(), strict=True):
            minibatch = rows_of(tensors, index)
            for name in (STATE_IN, f"new_{STATE_IN}") if STATE_IN in minibatch else ():
                if name in minibatch:
                    minibatch[name] = minibatch[name][:width]
            minibatch["weights"] = weights
            result = self.updater.step(minibatch, self.policy.scheduled, reporting, size)
            if self.data.limits and self._over_a_limit(result, size):
                return False
        return True

    def _over_a_limit(self, result: Result, rows: int) -> bool:
        limits = found = self.data.limits
        if rows:
            found = dict(zip(result.metrics, result.tensors[0].tolist()[1:], strict=True))
        for name in limits.keys() - found.keys():
            raise UsageError(
                f"{self.name}.data has a limit on {name!r}, which the loss does not report. "
                f"{suggest(name, found)}"
            )
        excess = [rows * (found[name] - limit) for name, limit in limits.items()]
        return max(self.peers.totals(excess)) > 0


def sequences(linked: Array, length: int) -> Array:
    """[S, length]: each agent's rows in runs of at most `length`, padded with -1."""
    rows, starts = np.arange(len(linked)), chain_starts(linked)
    places = (rows - np.repeat(starts, np.diff(starts, append=len(rows)))) % length
    runs = np.cumsum(places == 0) - 1
    grid = np.full((runs[-1] + 1, length), -1)
    grid[runs, places] = rows
    return grid
