"""The way from rows of a log to tensors, which all samplers share."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from everyturn.core.connectors.pipelines import is_shipped
from everyturn.core.experience.batch import (
    Arrays,
    concat_batches,
    continues,
    read_batch,
    take_rows,
    unshared,
)
from everyturn.core.experience.columns import (
    ACTOR_STATE,
    ELAPSED,
    GLOBAL_STATE,
    GROUP,
    IDENTITY,
    LATER_T,
    STATE_IN,
)
from everyturn.core.experience.log import Log
from everyturn.core.experience.returns import require_durations
from everyturn.core.experience.ticks import SharedRows
from everyturn.core.models.actions import CONTINUOUS, DISCRETE
from everyturn.core.models.batches import CPU, Batch, MethodError, Steps, as_tensors
from everyturn.core.models.policy import Policy
from everyturn.core.samplers.peers import Peers
from everyturn.core.samplers.runs import NEW_STATE, BatchRun, Pass
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError, suggest

if TYPE_CHECKING:
    from everyturn.core.learning.algorithm import Algorithm
    from everyturn.core.learning.updater import Updater
    from everyturn.core.samplers.base import Sampler

NEW_MASK = f"new_{MASK}"
NOISES = ("noise", "new_noise")  # as wide as the Box entries, and left out where there are none
_OPTIONAL = (MASK, NEW_MASK, STATE_IN, NEW_STATE)
_FOR_PREPARE = ("new_inputs", "rewards", "discounts", "terminateds", "truncateds", "continues")
_FOR_PREPARE += ("durations", "t", "eps_id", "agent_id", *_OPTIONAL)  # type: ignore[assignment]
_DISCOUNTS_GIVEN = "discounts_before_connectors"  # a column, since connectors may move rows
_FIRST_STEPS = 128
_DOUBLE = np.dtype(np.float64)


class Batcher:
    """Reads steps, runs the connectors and `prepare`, and makes the columns that `asked` names.

    `updaters` train the policy's network: its own, or one for each team of its `members` agents.
    `env()` gives a copy of the environment that is never stepped.
    """

    def __init__(
        self,
        policy: Policy,
        asked: "Sampler",
        seed: np.random.SeedSequence,
        peers: Peers,
        updaters: Sequence["Updater"],
        env: Callable[[], Any],
        members: int = 1,
    ) -> None:
        self.members, self.env_steps = members, 0
        self.policy, self.peers, self.updaters, self.env = policy, peers, updaters, env
        self.algorithm: Algorithm = policy.algorithm
        self.discount = self.algorithm._discount()
        self.name, self.device = type(self.algorithm).__name__, policy.inference.device
        self.rng, self.prepares = np.random.default_rng(seed), self.algorithm._prepares()
        columns = [x for x in asked.columns if policy.actions.continuous or x not in NOISES]
        self.columns = (*columns, *asked.views, *(f"new_{x}" for x in policy.identity))
        self._views, self._keeps_steps = tuple(asked.views), asked.prepare_each_epoch
        # Replay fits them to samples, since its rounds are too short for that.
        self.fits_statistics = bool(policy.statistics.all) and not asked._replays
        self._central = [f"new_{GLOBAL_STATE}"] if GLOBAL_STATE in asked.columns else []
        self._numbers = ("rewards", "discounts", *self.columns, *self._central)
        self.replayed_columns = dict.fromkeys((MASK, NEW_MASK, "new_inputs", *self._numbers))
        self.piece = getattr(asked, "minibatch_size", 0) or getattr(asked, "batch_size", 256)
        self.scalars: dict[str, float] = {}  # that `prepare` gave
        if GROUP in policy.identity and not asked.joint:
            raise UsageError(
                f"{self.name}.data asks for the column {GROUP!r}, which needs joint=True. Other "
                "batches do not keep the agents of one tick together."
            )
        if GROUP in policy.identity and len(updaters) > 1:
            raise UsageError(
                f"Policy {policy.name!r} reads the column {GROUP!r} and plays in several teams, "
                "which act together but learn apart. Give each team its own policy with assign=."
            )

    def is_plain(self) -> bool:
        """Whether a loss gets single rows of the log, changed by our own code alone."""
        policy, pipelines = self.policy, self.policy.pipelines
        shipped = all(map(is_shipped, pipelines.env_to_module)) and not pipelines.on_batches
        alone = not (policy.batch_views.views or policy.identity or self._central)
        return shipped and alone and policy.encoder.weightless and self.device == CPU

    def read(self, logs: Sequence[Log], sources: bool = False) -> Arrays | None:
        """The steps of `logs`, each agent's in a row. `sources` adds each one's log and row."""
        batches = []
        for number, log in enumerate(logs):
            if len(rows := log.in_order(log.closed())):
                batches.append(read_batch(log, rows, self.policy.batch_views, self.discount))
                if sources:
                    batches[-1]["sources"] = np.stack([np.full_like(rows, number), rows], axis=1)
        return _joined(concat_batches(batches)) if batches[1:] else batches[0] if batches else None

    def observed(self, steps: Arrays) -> Arrays:
        """The steps after the connectors of the model's inputs alone."""
        steps = self.policy.pipelines.for_both_ends(self._apart_from_views(steps))
        statistics = self.policy.statistics
        if statistics.steps < _FIRST_STEPS and statistics.due(len(steps["t"])):
            statistics.fit(steps)  # replay has yet to do so, and `prepare` must not see zeros
        return statistics.with_standard_state(steps)

    def fit_statistics(self, sample: Arrays | None) -> None:
        """`sample` is this learner's, before the connectors. All get the mean of their results."""
        statistics, pipelines = self.policy.statistics, self.policy.pipelines
        statistics.fit(sample and pipelines.for_both_ends(self._apart_from_views(sample)))
        for each in statistics.all if self.peers.size > 1 else ():
            own = [1.0, *each.moments.ravel()]
            count, *totals = self.peers.totals([x * bool(sample) for x in own])
            each.set_moments(np.divide(totals, count) if count else each.moments)

    def _apart_from_views(self, steps: Arrays) -> Arrays:
        """Without a `new_` twin, the sampler's views count as no input of the model."""
        for name in self._views:
            steps.pop(f"new_{name}", None)
        return steps

    def connect(self, steps: Arrays | None, update: bool = False) -> Arrays | None:
        """The steps after the connectors, or None for no rows. With `update`, they are new."""
        if not (steps := self._connected(steps, update)):
            return None
        statistics = self.policy.statistics
        if update and self.fits_statistics and statistics.due(len(steps["t"])):
            statistics.fit(steps)
        return statistics.with_standard_state(steps)

    def _connected(self, steps: Arrays | None, update: bool) -> Arrays | None:
        """A row's discount follows what learner connectors made of its duration and its end flag.

        That is, unless they changed the discount itself.
        """
        pipelines = self.policy.pipelines
        if not (steps and (pipelines.env_to_module or pipelines.learner)):
            return steps
        if pipelines.on_batches:
            if "discounts" not in steps:
                steps["discounts"] = self.discount.after(steps)
            steps[_DISCOUNTS_GIVEN] = steps["discounts"].copy()
        needed = [name for name in self._apart_from_views(steps) if not name.endswith("obs")]
        steps = pipelines.for_learner(steps, update)
        for name in needed:
            if name not in steps and name.removeprefix("new_") not in self.policy.views:
                raise UsageError(f"A learner connector removed the column {name!r}. Keep it.")
        if pipelines.on_batches:
            for name in ("durations", *[ELAPSED] * bool(self.discount.horizon)):
                require_durations(np.asarray(steps[name]), f"After the connectors, {name!r}")
            given, left = steps.pop(_DISCOUNTS_GIVEN), steps["discounts"]
            steps["discounts"] = np.where(left == given, self.discount.after(steps), left)
        return steps if len(steps["t"]) else None

    def require_agreement(self, columns: Iterable[Array]) -> None:
        """`columns` tell apart the rows that the learner connectors left."""
        if self.peers.size > 1 and not self.peers.agree_on(str([x.tolist() for x in columns])):
            raise UsageError(
                f"The learner connectors of policy {self.policy.name!r} left other rows in each "
                "learner. With learners=, draw from the global generator of NumPy or torch, or "
                "keep your own generator in the connector's get_state."
            )

    def arrays(self, steps: Arrays, names: Iterable[str]) -> Arrays:
        """The model's `inputs`, the actions as `discrete` and `continuous`, and `names`."""
        found, asked = self.policy.actions.matrices(steps["actions"]), self.columns
        found["inputs"] = self.policy.encoder.inputs(steps)  # type: ignore[assignment]
        for name in names:
            if name in steps:
                found[name] = unshared(steps[name]) if name in asked else steps[name]
            elif name not in _OPTIONAL and name not in found:
                found[name] = self._derived(steps, name, found)
        if NEW_MASK in found:  # a final observation may allow nothing
            found[NEW_MASK] = found[NEW_MASK] | ~found[NEW_MASK].any(axis=1, keepdims=True)
        return found

    def _derived(self, steps: Arrays, name: str, found: Arrays) -> Any:
        if name == "new_inputs":
            return self.policy.encoder.inputs(steps, "new_")
        if name in NOISES:
            return self.rng.standard_normal(found[CONTINUOUS].shape, np.float32)
        if name == "continues":
            return continues(steps)
        if name == "discounts":
            return self.discount.after(steps)
        if name == ACTOR_STATE and self.policy.initial_state:
            return self.policy.initial_state.in_batch(steps)
        if name.removeprefix("new_") in self.policy.identity:
            return _identity(steps, name)
        raise UsageError(
            f"{self.name}.data asks for the column {name!r}, which neither the steps nor the actor "
            f"give. {suggest(name, [*steps, 'new_inputs', 'discounts', *IDENTITY])} A number from "
            'the info is "info/NAME".'
        )

    def in_single_precision(self, steps: Arrays, names: Iterable[str]) -> Arrays:
        """`arrays`, for a batch that is used once."""
        found = self.arrays(steps, names)
        for name in self._numbers:
            column = found.get(name)
            if type(column) is SharedRows or getattr(column, "dtype", 0) is _DOUBLE:
                found[name] = np.asarray(column, np.float32)
        return found

    def replayed(self, steps: Arrays | None, more: Iterable[str] = (), size: int = 0) -> Batch:
        """A replay buffer's sample as tensors. A graph needs one shape, so it gets `size` rows."""
        if not steps:
            return Batch.without_rows()
        rows, found = (
            len(steps["t"]),
            self.in_single_precision(steps, (*self.replayed_columns, *more)),
        )
        found["weights"] = steps["weights"] / np.float32(rows)
        if rows < size and self.updaters[0].graph:
            found = take_rows(found, np.arange(size) % rows)
            found["weights"][rows:] = 0
        batch = Batch(as_tensors(found, self.device))
        batch._gradient_weight = rows
        return batch

    def prepared(self, steps: Arrays | None) -> Batch | None:
        """A round's steps, after the connectors, as the tensors that minibatches come from."""
        if self.policy.pipelines.on_batches:
            self.require_agreement([steps["eps_id"], steps["t"]] if steps else [])
        if not steps:
            return None
        names = [MASK, STATE_IN, *self.columns]
        names += [NEW_MASK, NEW_STATE] if "new_inputs" in names else []
        if not self.prepares:
            tensors = as_tensors(self.arrays(steps, names), self.device)
        else:
            if self._keeps_steps:  # each call gets a copy, which it may write to
                steps = take_rows(steps, np.arange(len(steps["t"])))
            batch, changed = self.prepare(steps)
            wanted = {"inputs", DISCRETE, CONTINUOUS, *names, *changed}
            tensors = {name: column for name, column in batch.items() if name in wanted}
        return Batch({name: single_precision(column) for name, column in tensors.items()})

    def prepare(self, steps: Arrays) -> tuple[Steps, dict[str, Any]]:
        """All columns after the algorithm's `prepare`, and those that it added or changed.

        It may write to the arrays of `steps`.
        """
        names = dict.fromkeys((*self.columns, *_FOR_PREPARE, *self._central))
        before, policy = as_tensors(self.arrays(steps, names), self.device), self.policy
        copies = {k: _content(x) for k, x in before.items() if type(x) is Tensor and x.ndim == 1}
        batch, rows, changed = Steps(before), len(steps["t"]), {}
        batch._target, batch.scheduled = (
            self.updaters[0].target_of(policy.network),
            policy.scheduled,
        )
        batch._rows, batch._spread = torch.arange(rows, device=self.device), self.peers.spread
        batch._compiled = self._mapped
        batch._piece = max(self.piece, 8192 * (policy.encoder.weightless and not self._central))
        if GROUP in policy.identity:  # a piece would part the agents of one tick
            batch._piece, batch._spread = rows, lambda function, own: function(own)
        try:
            with torch.no_grad():
                result = self.algorithm.prepare(policy.network, batch)
            if not isinstance(result, Mapping):
                raise MethodError(f"must return a dict of columns, not {result!r:.60}.")
            for name, column in {**batch, **result}.items():
                if column is before.get(name) and (
                    name not in copies or _content(column) == copies[name]
                ):
                    continue
                if name != "inputs" and name != "new_inputs":
                    column = torch.as_tensor(column, device=self.device).detach()
                    if not column.ndim:
                        self.scalars[name] = column.item()
                        continue
                    if name == "weights":
                        raise MethodError("gave the column 'weights', whose name is taken.")
                    if len(column) != rows:
                        raise MethodError(f"gave {name!r} {len(column)} rows, not {rows}.")
                changed[name] = column
        except MethodError as error:
            raise error.within(self.name, "prepare") from None
        for updater in self.updaters:
            updater.settle_target()
        return batch | changed, changed

    def _mapped(self, function: Any, batch: Batch, rows: Tensor) -> Tensor | None:
        policy, graph = self.policy, self.updaters[0].graph
        if getattr(function, "__self__", None) is not policy.network or policy.state_size:
            return None
        return graph.mapped(function, batch, rows) if graph and not policy.identity else None

    def dealt(self, grid: Array, size: int) -> tuple[Array, Array]:
        """Deal the sequences `grid` [S, T] of rows, at random, into M batches of up to `size` rows.

        Returns this learner's rows [M, T * width], by step and then by sequence, and which of them
        are real. -1 in the grid is padding. Each shape needs its own graph, so graphs get whole
        sequences of padding.
        """
        most, peers = max(1, size // grid.shape[1]), self.peers
        order, count = self.rng.permutation(len(grid)), -(-len(grid) // most)
        width = -(-len(grid) // count)
        if any(each.graph for each in self.updaters):
            width = min(most, 1 << (width - 1).bit_length())
        width = peers.part_of(width)
        if grid.shape[1] == 1 == peers.size and width * count == len(grid):  # the same, but quicker
            return grid.take(order.reshape(width, count).T), np.ones((count, width), bool)
        rows = np.full((width * peers.size * count, grid.shape[1]), -1)
        rows[: len(grid)] = grid[order]
        # Dealt out like cards, so that sizes differ by one at most.
        rows = rows.reshape(width, peers.size, count, -1)[:, peers.rank]
        rows = np.ascontiguousarray(rows.transpose(1, 2, 0).reshape(count, -1))
        real = rows >= 0
        if not real.all():  # varied padding, which does little harm to batch norm or a plain mean
            rows[~real] = np.resize(rows[real][::-1], rows.size - real.sum())
        return rows, real

    def minibatches(self, tensors: Mapping[str, Any], grid: Array, size: int) -> Pass:
        """Each loop over the result is one pass over the sequences `grid` [S, T] of the rows.

        Passes that are given the same `tensors` must find the same tensors in it.
        """

        def one_pass() -> Iterator[BatchRun]:
            rows, real = self.dealt(grid, size)
            shares, counts = _shares_of(real.tobytes(), len(real))
            width = rows.shape[1] // grid.shape[1]
            yield BatchRun(tensors, rows, shares, counts, width, self.device)

        return Pass(one_pass)


@functools.lru_cache(maxsize=1)
def _shares_of(which: bytes, batches: int) -> tuple[Array, list[int]]:
    """The weights [M, B] of rows, and the counts [M], from `which` rows [M, B] are real."""
    real = np.frombuffer(which, bool).reshape(batches, -1)
    counts = np.count_nonzero(real, axis=1)
    return real * (1 / np.maximum(counts, 1)).astype(np.float32)[:, None], counts.tolist()


def _content(column: Tensor) -> bytes:
    return column.numpy(force=column.requires_grad or not column.is_cpu).tobytes()


def single_precision(column: Any) -> Any:
    return column.float() if isinstance(column, Tensor) and column.is_floating_point() else column


def sequences_of(linked: Array, length: int) -> Array:
    """[S, length]: rows that are `linked` to the next, in runs, padded with -1."""
    if length == 1:
        return np.arange(len(linked))[:, None]
    rows, starts = np.arange(len(linked)), _chain_starts(linked)
    places = (rows - np.repeat(starts, np.diff(starts, append=len(rows)))) % length
    runs = np.cumsum(places == 0) - 1
    grid = np.full((runs[-1] + 1, length), -1)
    grid[runs, places] = rows
    return grid


def _chain_starts(linked: Array) -> Array:
    """The rows that do not follow from the row above, given `continues(batch)`."""
    return np.flatnonzero(~np.roll(linked, 1))


def _joined(batch: Arrays) -> Arrays:
    """Bring together the runs of an agent's steps that came in different rollouts."""
    starts, order = _chain_starts(continues(batch)), dict[Any, int]()
    owners = zip(batch["eps_id"][starts], batch["agent_id"][starts], strict=True)
    keys = [order.setdefault(owner, len(order)) for owner in owners]
    if len(order) == len(keys):
        return batch
    lengths = np.diff(starts, append=len(batch["t"]))
    return take_rows(batch, np.repeat(keys, lengths).argsort(kind="stable"))


def _identity(steps: Arrays, name: str) -> Array:
    """A column that says whose step a row is, or its twin for the next observation."""
    later, name = name.startswith("new_"), name.removeprefix("new_")
    if name == "t":
        return steps.get(LATER_T, steps["t"] + 1) if later else steps["t"]
    if name not in ("tick", GROUP):
        return steps[name].copy()
    ticks = steps["tick"] + later * steps["durations"].astype(np.int64)
    if name == "tick":
        return ticks
    episodes = np.unique(steps["eps_id"].astype(str), return_inverse=True)[1]
    return np.unique(np.stack([episodes, ticks], axis=1), axis=0, return_inverse=True)[1].ravel()
