"""The unit of an algorithm's loop: one update on one batch, or a run of them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from everyturn.core.learning.updater import Result, Task, Updater
from everyturn.core.models.batches import Batch, MethodError
from everyturn.core.samplers.base import Batches
from everyturn.core.samplers.peers import Peers
from everyturn.core.samplers.runs import BatchRun, Pass
from everyturn.errors import UsageError, suggest


class Step:
    """What `learn` gets to change the weights with.

    `target` is the target network, and `scheduled` has the current value of each schedule. `rng`
    is a NumPy generator for this round, which draws the same in all learners.
    """

    def __init__(
        self,
        updater: Updater,
        scheduled: Mapping[str, float],
        peers: Peers,
        seed: Callable[[], np.random.SeedSequence],
    ) -> None:
        self._updater, self.scheduled, self._peers, self._seed = updater, scheduled, peers, seed
        self._latest: tuple[Result, int] | None = None  # and how much its batch counts
        self._stepped = self._answered = False  # whether it had rows, and gave any priorities

    @property
    def target(self) -> Any:
        return self._updater.context.target

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self._seed())

    def __call__(
        self,
        loss: Callable[..., Any],
        batch: Mapping[str, Any] | Iterable[Mapping[str, Any]],
        *,
        optimizer: str | int | None = None,
        limits: Mapping[str, float] | None = None,
        report: bool = True,
    ) -> bool:
        """Make an update on `loss(net, batch, update)`, for one batch or for each of several.

        `optimizer` is a key or an index of what `Algorithm.optimizer` returned, and then only its
        parameters change. With `limits={"kl": 0.05}`, it stops after the first batch whose metric
        `kl` is above 0.05, and returns False. Otherwise `report=False` skips the metrics.
        """
        task = self._updater.task_of(loss, optimizer)
        batch = batch._one_pass() if isinstance(batch, Batches) else batch
        pieces: Any = batch.pieces() if isinstance(batch, Pass) else batch
        for piece in [batch] if isinstance(batch, Mapping) else pieces:
            take: Any = self._take_run if type(piece) is BatchRun else self._take_batch
            if not take(piece, task, limits or {}, report):
                return False
        return True

    def _take_batch(
        self, batch: Any, task: Task, limits: Mapping[str, float], report: bool
    ) -> bool:
        rows = batch if isinstance(batch, Batch) else _as_batch(batch)
        if rows._gradient_weight and "weights" not in rows:
            rows = rows | {"weights": rows.row_weights()}
        reporting = report or bool(limits or rows._on_errors)
        result = self._updater.step(rows, self.scheduled, reporting, rows._gradient_weight, task)
        self._note(result, reporting, rows._gradient_weight, rows._on_errors)
        return not (limits and self._is_over(limits))

    def _take_run(
        self, run: BatchRun, task: Task, limits: Mapping[str, float], report: bool
    ) -> bool:
        """As many batches at a time as the updater can take."""
        done, reporting = 0, report or bool(limits or run.on_errors)
        while done < len(run.counts):
            results = self._updater.steps(run, done, self.scheduled, reporting, task, limits)
            if results:
                done += len(results)
                self._note(results[-1], reporting, run.counts[done - 1], run.on_errors)
                within = not (limits and self._is_over(limits))
            else:
                within, done = self._take_batch(run.batch(done), task, limits, report), done + 1
            if not within:
                return False
        return True

    def _note(self, result: Result, reported: bool, weight: int, on_errors: Any) -> None:
        self._latest = (result, weight) if reported else None
        self._stepped |= weight > 0
        if on_errors and len(result.tensors) > 1:  # the learner reports divergence
            on_errors(np.nan_to_num(result.tensors[1].cpu().numpy()))
            self._answered = True

    def metric(self, name: str) -> float:
        """Return a metric of the latest update's loss, as its mean over all learners."""
        if not self._latest:
            raise MethodError(
                f"read the metric {name!r} before the first step, or with report=False."
            )
        (result, count), value = self._latest, 0.0
        if count:
            found = result.metrics if result.tensors else ()
            if name not in found:
                raise UsageError(
                    f"{self._updater.name} has a limit on {name!r} or reads it, which the loss "
                    f"does not report. {suggest(name, found)}"
                )
            value = result.tensors[0].tolist()[1 + found.index(name)]
        if self._peers.size == 1:
            return value
        total, counts = self._peers.totals([value * count, count])
        return total / max(counts, 1)

    def _is_over(self, limits: Mapping[str, float]) -> bool:
        return any(self.metric(name) > limit for name, limit in limits.items())

    def _run(self, net: Any, batches: Batches) -> None:
        """One round of the algorithm's own loop."""
        algorithm, name = self._updater.algorithm, self._updater.name
        self._peers.reseed(alike=False)
        try:
            algorithm.learn(net, batches, self)
        except MethodError as error:
            raise error.within(name, "learn") from None
        if self._updater.prioritized and self._stepped and not self._answered:
            raise UsageError(
                f"{name}.loss gives no priorities, which prioritized needs. They must be for a "
                "whole batch of the sampler, to which you may add columns with |."
            )


def _as_batch(given: Any) -> Batch:
    if not isinstance(given, Mapping):
        raise MethodError(f"gave step {given!r:.60}, which is no batch: a dict of tensors.")
    return Batch(given)
