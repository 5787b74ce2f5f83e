"""The unit of an algorithm's loop: one update on one batch, or a run of them."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from everyturn.core.learning.updater import Result, Updater
from everyturn.core.models.batches import Batch, MethodError
from everyturn.core.samplers.base import Batches
from everyturn.core.samplers.peers import Peers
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
        updater, task = self._updater, self._updater.task_of(loss, optimizer)
        for each in [batch] if isinstance(batch, Mapping) else batch:
            rows = each if isinstance(each, Batch) else _as_batch(each)
            if rows._gradient_weight and "weights" not in rows:
                rows = rows | {"weights": rows.row_weights()}
            reporting = report or bool(limits or rows._on_errors)
            result = updater.step(rows, self.scheduled, reporting, rows._gradient_weight, task)
            self._latest = (result, rows._gradient_weight) if reporting else None
            self._stepped |= rows._gradient_weight > 0
            if rows._on_errors and len(result.tensors) > 1:  # the learner reports divergence
                rows._on_errors(np.nan_to_num(result.tensors[1].cpu().numpy()))
                self._answered = True
            if limits and self._is_over(limits):
                return False
        return True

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
