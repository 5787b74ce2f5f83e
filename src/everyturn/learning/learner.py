"""What all learners share: the way from rollouts to tensors, and from those to updates."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyturn.connectors.on_episodes import rewritten
from everyturn.episodes.records import records_in, to_logs
from everyturn.errors import UsageError
from everyturn.experience.batch import Batch, concat_batches, continues, read_batch, take_rows
from everyturn.experience.columns import GLOBAL_STATE, STATE_IN
from everyturn.experience.log import Log
from everyturn.experience.ticks import SharedRows
from everyturn.learning.optimizer import Knobs, Optimizer
from everyturn.learning.settings import value_at
from everyturn.models.encoders import as_tensors
from everyturn.models.policy import Policy
from everyturn.sampling.rollout import Rollout
from everyturn.spaces.layout import Array, Tree
from everyturn.spaces.masks import MASK


class Round(NamedTuple):
    """Where a run stands after one round of sampling."""

    env_steps: int  # in all
    new_steps: int  # in this round
    ticks: int  # that each environment was asked for
    last: bool  # of this call of `train`


class Learner(ABC):
    """Improves one policy. A subclass gives the loss, and says which rows it sees."""

    reports: tuple[str, ...]  # the names of the entries of the loss's first report
    reporting = True  # whether the next updates count in the metrics
    has_target = False
    adam_eps = 1e-8

    def __init__(self, settings: Any, policy: Policy, seed: np.random.SeedSequence) -> None:
        self.settings, self.policy = settings, policy
        self.network: Any = policy.network
        self.rng = np.random.default_rng(seed)
        self.optimizer = Optimizer(
            self.network, self.loss, settings.max_grad_norm, self.adam_eps, self.has_target
        )
        self.env_steps = 0  # the clock of the schedules
        self._recent: deque[Tensor] = deque(maxlen=16)

    @abstractmethod
    def loss(self, batch: Batch, knobs: Knobs) -> tuple[Tensor, tuple[Tensor, ...]]: ...

    @abstractmethod
    def take(self, logs: Sequence[Log], now: Round) -> None:
        """Take in new steps, and update if it is time."""

    @abstractmethod
    def updates_in(self, env_steps: int) -> float:
        """About how many updates so many steps lead to."""

    def knobs(self) -> dict[str, float]:
        return {}

    def extra_columns(self) -> list[str]:
        """The log's extra columns that it reads, besides the mask and those of views."""
        return []

    def learn(self, rollouts: Sequence[Rollout], now: Round) -> None:
        """`rollouts` hold this policy's steps alone."""
        self.env_steps = now.env_steps
        logs = [log for rollout in rollouts for log in self._logs_of(rollout)]
        self.policy.masked |= any(MASK in log.extras for log in logs)
        self.take(logs, now)
        if self._recent:
            self.require_finite(sum(self._recent[-1].tolist()))

    def require_finite(self, total: float) -> None:
        if not math.isfinite(total):
            raise UsageError(
                f"Policy {self.policy.name!r} diverged by step {self.env_steps:,}: its numbers are "
                "no longer finite. Lower lr, set max_grad_norm or normalize_obs, and look for NaN "
                "in your model and connectors."
            )

    def _logs_of(self, rollout: Rollout) -> list[Log]:
        if not self.policy.pipelines.on_episodes:
            return rollout.logs
        policy, episodes = self.policy, rollout.episodes()
        needed = {*self.extra_columns(), *(view.column for view in policy.views.values())}
        if not policy.spaces.masks.in_obs:
            needed.add(MASK)
        needed &= {name for log in rollout.logs for name in log.extras} | {GLOBAL_STATE}
        for connector in policy.pipelines.on_episodes:
            episodes = rewritten(connector, episodes, sorted(needed), bool(policy.history))
        return to_logs(
            records_in(episodes), (self.policy.spaces.obs.space, self.policy.sampled.space)
        )

    def new_batch(self, logs: Sequence[Log]) -> Batch | None:
        """The steps of `logs` after the connectors, each agent's in a row. None for no rows."""
        discount = self.settings.gamma if self.settings.discount_by == "env_step" else None
        batches = [
            read_batch(log, log.in_order(rows), self.policy.reader, tick_discount=discount)
            for log in logs
            if len(rows := log.closed())
        ]
        if not batches:
            return None
        batch = batches[0] if len(batches) == 1 else _joined(concat_batches(batches))
        return self.connect(batch, update=True)

    def connect(self, batch: Batch, update: bool = False) -> Batch | None:
        pipelines = self.policy.pipelines
        if not (pipelines.env_to_module or pipelines.learner):
            return batch
        needed = [name for name in batch if not name.endswith("obs")]
        batch = pipelines.for_learner(batch, update)
        for name in (
            name for name in needed if name not in batch and name not in self.policy.views
        ):
            if name.removeprefix("new_") not in self.policy.views:
                raise UsageError(f"A learner connector removed the column {name!r}. Keep it.")
        return batch if len(batch["t"]) else None

    def arrays(self, batch: Batch) -> Batch:
        """What every loss reads: the model's `inputs`, and `picks`, `reals` and `legal`."""
        arrays = self.network.actions.matrices(batch["actions"])
        arrays["inputs"] = self.network.encoder.prepare(batch)
        if MASK in batch:
            arrays["legal"] = batch[MASK]
        return arrays

    def step(self, tensors: Batch) -> tuple[Tensor, ...]:
        plain = self.network.encoder.weightless  # no layer cares, and switching is slow
        if not plain:
            self.network.train()
        try:
            lr = value_at(self.settings.lr, self.env_steps)
            report = self.optimizer.step(tensors, lr, self.knobs())
        finally:
            if not plain:
                self.network.eval()
        if self.reporting:
            self._recent.append(report[0])
        return report

    def run_epoch(self, tensors: Batch, grid: Array, size: int) -> None:
        """One pass over the sequences `grid` [S, T] of rows, in minibatches of up to `size` rows.

        -1 in the grid is padding. A graph needs one shape, so it gets whole sequences of padding.
        """
        most = max(1, size // grid.shape[1])
        order, count = self.rng.permutation(len(grid)), -(-len(grid) // most)
        width = most if self.optimizer.graph else -(-len(grid) // count)
        rows = np.full((width * count, grid.shape[1]), -1)
        rows[: len(grid)] = grid[order]
        # Dealt out like cards, so that sizes differ by one at most: [count, T * width].
        rows = rows.reshape(width, count, -1).transpose(1, 2, 0).reshape(count, -1)
        shares = ((rows >= 0) / (rows >= 0).sum(1, keepdims=True)).astype(np.float32)
        for index, weights in zip(
            *as_tensors((rows.clip(0), shares), self.network.device), strict=True
        ):
            minibatch = rows_of(tensors, index)
            if STATE_IN in minibatch:
                minibatch[STATE_IN] = minibatch[STATE_IN][:width]
            self.step(minibatch | {"weights": weights})

    def metrics(self) -> dict[str, Any]:
        found = {
            "updates": self.optimizer.updates,
            "lr": value_at(self.settings.lr, self.env_steps),
        }
        if self._recent:
            found |= zip(self.reports, torch.stack([*self._recent]).mean(0).tolist(), strict=True)
        return found

    def get_state(self) -> dict[str, Any]:
        rng = self.rng.bit_generator.state
        return {"optimizer": self.optimizer.get_state(), "rng": rng, "env_steps": self.env_steps}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.optimizer.set_state(state["optimizer"])
        self.rng.bit_generator.state, self.env_steps = state["rng"], state["env_steps"]


def rows_of(tree: Tree, index: Tensor) -> Tree:
    """The rows `index` of nested tensors."""
    if isinstance(tree, Tensor):
        return tree.index_select(0, index)
    if isinstance(tree, SharedRows):
        return rows_of(tree.table, rows_of(tree.index, index))
    if isinstance(tree, dict):
        return {key: rows_of(part, index) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(rows_of(part, index) for part in tree)
    return tree[index.cpu().numpy()]


def chain_starts(linked: Array) -> Array:
    """The rows that do not follow from the row above, given `continues(batch)`."""
    return np.flatnonzero(~np.roll(linked, 1))


def _joined(batch: Batch) -> Batch:
    """Bring together the runs of an agent's steps that came in different rollouts."""
    starts, order = chain_starts(continues(batch)), dict[Any, int]()
    owners = zip(batch["eps_id"][starts], batch["agent_id"][starts], strict=True)
    keys = [order.setdefault(owner, len(order)) for owner in owners]
    if len(order) == len(keys):
        return batch
    lengths = np.diff(starts, append=len(batch["t"]))
    return take_rows(batch, np.repeat(keys, lengths).argsort(kind="stable"))
