"""A policy's steps in a replay buffer, with the columns of `prepare`, and read as sequences."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyturn.core.experience.batch import Arrays, take_rows
from everyturn.core.experience.columns import ELAPSED, STATE_IN, STATE_OUT
from everyturn.core.experience.log import Log
from everyturn.core.models.acting import TAKEN
from everyturn.core.models.batches import Batch, as_tensors
from everyturn.core.replay.buffer import ReplayBuffer
from everyturn.core.replay.sequences import Sequences
from everyturn.core.samplers.batcher import Batcher, single_precision
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError


class StoredSteps:
    """The last `capacity` steps. With None, it holds those that the joint steps of `teams` need.

    A recurrent network runs over `burn_in` steps before each sequence.
    """

    def __init__(
        self, batcher: Batcher, capacity: int | None, alpha: float = 0, burn_in: int = 0
    ) -> None:
        self._batcher, self._on_policy, policy = batcher, capacity is None, batcher.policy
        seed = int(batcher.rng.integers(2**63))
        self.buffer = ReplayBuffer(capacity or 1, alpha, seed, policy.batch_views.views)
        self.buffer._counts_steps = bool(policy.identity)
        self.buffer._reserve(policy.spaces.obs, policy.sampled)
        self.sequences, self._burn_in = Sequences(self.buffer), burn_in * bool(policy.state_size)
        self.teams: list[Any] = []  # the indexes of their joint steps
        self.agents: set[Any] = set()  # the members of those teams that the policy plays
        self.prepared: list[str] = []  # the columns that `prepare` has added
        self.adding = False  # stays set if an interrupt leaves the buffer half written

    def add(self, logs: Sequence[Log]) -> None:
        self.store(self.with_prepared_columns(logs))

    def store(
        self, logs: Sequence[Log], keeps: Callable[[Log, Array], Array] | None = None
    ) -> None:
        """`keeps` says which of some rows fall to this learner."""
        self.adding = True
        for log in logs:
            steps = log.closed()
            if len(steps := steps[keeps(log, steps)] if keeps and len(steps) else steps):
                if self.teams:
                    self._announce(log, steps)
                self.buffer._add([(log, steps)])
        self.adding = False

    def _announce(self, log: Log, steps: Array) -> None:
        ring = self.sequences.ring
        for agent in set(log.agent_id(log.closed())) - self.agents:
            if self._batcher.policy.is_declared(agent):
                raise UsageError(
                    f"Policy {self._batcher.policy.name!r} learns from joint steps, so a "
                    f"matchmaker cannot give it the agent {agent!r} of another policy."
                )
            raise undeclared(self._batcher.name, agent)
        for team in self.teams:
            team.expect(log, steps, ring.added)
        if self._on_policy:
            oldest = min(team.oldest(self.sequences) for team in self.teams)
            ring.grow(ring.added + len(steps) - min(oldest - 1, ring.added))

    def abandon(self) -> None:
        for team in self.teams:
            team.abandon(None)
            team.clear()

    def with_prepared_columns(self, logs: Sequence[Log]) -> Sequence[Log]:
        """Copies of `logs`. In replay, learner connectors come later, on each sample."""
        batcher = self._batcher
        steps = batcher.read(logs, sources=True) if batcher.prepares else None
        if not (
            steps := steps and (batcher.connect if self._on_policy else batcher.observed)(steps)
        ):
            return logs
        sources, paid = steps["sources"], steps["rewards"].copy()
        elapsed = np.array(steps.get(ELAPSED, 0.0))
        batch, changed = batcher.prepare(steps)
        if not (self._on_policy and batcher.policy.pipelines.on_batches):  # which would run again
            changed.pop("rewards", None)
        changed.pop(STATE_OUT, None)  # a recurrent network leaves it in the batch that it reads
        for name in changed:
            if name in TAKEN or name.startswith("new_"):
                raise UsageError(
                    f"{batcher.name}.prepare gave {name!r}. With replay or joint steps, it can add "
                    "columns and change rewards that no connector has seen, but not replace others."
                )
        self.prepared = list(dict.fromkeys([*self.prepared, *changed]))
        columns = {name: single_precision(x).numpy(force=True) for name, x in changed.items()}
        gains, copies = batch["rewards"].numpy(force=True) - paid, []
        if batcher.discount.horizon:  # the log counts them as paid when their steps close
            gains = gains / batcher.discount.weights(elapsed)
        for number, log in enumerate(logs):
            mine = sources[:, 0] == number
            copies.append(log := log.delivering(rows := sources[mine, 1]))
            log.rewards[rows] += gains[mine]
            for name, column in columns.items():
                log.extras.pop(name, None)  # the rollout's own array stays as it is
                log.write_extra(name, rows, column[mine])
        return copies

    def arrays(self, steps: Arrays, names: Iterable[str]) -> Arrays:
        """The columns of a loss, with those of `prepare`."""
        return self._batcher.in_single_precision(steps, (*names, *self.prepared))

    def read_grid(self, grid: Array, **columns: Array) -> tuple[Arrays, Tensor | None]:
        """The steps after the connectors, and each sequence's first state [S, size] if it has one.

        `columns` [T * S] replace those of the steps before the connectors see them.
        """
        batcher, earlier = self._batcher, grid[:0]
        if self._burn_in:
            earlier = self.sequences.links().before(grid[0], self._burn_in)
            earlier = earlier[earlier.any(axis=1)]
        read = self.sequences.read(np.concatenate([earlier, grid]), batcher.discount)
        for name, column in columns.items():
            read[name][earlier.size :] = column
        order = read["t"].copy()
        if not ((steps := batcher.connect(read)) and np.array_equal(steps["t"], order)):
            raise UsageError(
                f"{batcher.name} replays sequences, so a learner connector must keep all rows in "
                "their order."
            )
        state = None
        if batcher.policy.state_size:
            state = as_tensors(steps[STATE_IN][: grid.shape[1]], batcher.device)
            if len(earlier):
                state = self._burned_in(take_rows(steps, slice(earlier.size)), earlier, state)
                steps = take_rows(steps, slice(earlier.size, None))
        return steps, state

    def _burned_in(self, steps: Arrays, grid: Array, state: Tensor) -> Tensor:
        """The states after the `steps` of a grid. Each sequence keeps `state` until it begins."""
        policy = self._batcher.policy
        seen = self._batcher.arrays(steps, (MASK, *policy.identity))
        tensors, begun = as_tensors((seen, grid[:, :, None] > 0), self._batcher.device)
        starts = {len(grid), *(grid == 0).sum(axis=0).tolist()}
        for start, stop in pairwise(sorted(starts)):
            rows = slice(start * grid.shape[1], stop * grid.shape[1])
            state = self.state_after(tensors, rows, state).where(begun[start], state)
        return state

    @torch.no_grad()
    def state_after(self, tensors: Arrays, rows: slice, state: Tensor) -> Tensor:
        policy = self._batcher.policy
        names = (name for name in ("inputs", MASK, *policy.identity) if name in tensors)
        seen = take_rows({name: tensors[name] for name in names}, rows)
        policy.network(batch := Batch(seen | {STATE_IN: state}))
        return batch[STATE_OUT]


def sequence_columns(grid: Array, weights: Array) -> Arrays:
    """The `weights` and `continues` of the rows of a grid, whose sequences have `weights` [S]."""
    real = grid > 0
    shares = real * (weights / (real.sum(axis=0) * len(weights)))
    continues = np.concatenate([real[1:], np.zeros_like(real[:1])])
    return {"weights": shares.astype(np.float32).ravel(), "continues": continues.ravel()}


def mean_errors(grid: Array, errors: Array) -> Array:
    """[S]: the mean size of `errors` [T * S] over the steps of each sequence."""
    return np.abs(errors, dtype=float).reshape(grid.shape).mean(axis=0, where=grid > 0)


def undeclared(algorithm: str, agent: object) -> UsageError:
    return UsageError(
        f"{algorithm} has a place for each member of a team, so the environment must declare its "
        f"agents as possible_agents. It does not declare {agent!r}."
    )
