"""What all learners share: the way from rollouts to tensors, and from those to updates."""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from everyturn.connectors.on_episodes import rewritten
from everyturn.episodes.records import records_in, to_logs
from everyturn.errors import UsageError, suggest
from everyturn.experience.batch import (
    Batch,
    concat_batches,
    continues,
    read_batch,
    take_rows,
    unshared,
)
from everyturn.experience.columns import GLOBAL_STATE, STATE_IN
from everyturn.experience.log import Log
from everyturn.experience.returns import require_durations
from everyturn.experience.unfinished import Unfinished
from everyturn.learning.algorithm import Algorithm, prepares
from everyturn.learning.peers import ALONE, Peers
from everyturn.learning.updater import Updater
from everyturn.models.actions import CONTINUOUS
from everyturn.models.batches import MethodError, Steps, as_tensors
from everyturn.models.policy import Policy
from everyturn.sampling.rollout import Rollout
from everyturn.spaces.layout import Array
from everyturn.spaces.masks import MASK

NEW_MASK = f"new_{MASK}"
_OPTIONAL = (MASK, NEW_MASK, STATE_IN, f"new_{STATE_IN}")
_FOR_PREPARE = ("new_inputs", "rewards", "discounts", "terminateds", "truncateds", "continues")
_FOR_PREPARE += ("durations", "t", "eps_id", "agent_id", *_OPTIONAL)  # type: ignore[assignment]
_DISCOUNTS_GIVEN = "discounts_before_connectors"  # a column, since connectors may move rows
_OWN_METRICS = {"agent_steps", "return", "updates", "buffer_steps"}


class Round(NamedTuple):
    """Where a run stands after one round of sampling."""

    env_steps: int  # in all
    new_steps: int  # in this round
    ticks: int  # that each environment was asked for
    last: bool  # of this call of `train`
    goal: int = 0  # the step at which that call ends


class Learner(ABC):
    """Improves one policy by its algorithm. A subclass says which rows each update sees."""

    _HELD: tuple[str, ...] = ("_unfinished",)  # what it keeps between rounds, and no file stores

    def __init__(
        self,
        policy: Policy,
        data: Any,
        seed: np.random.SeedSequence,
        peers: Peers = ALONE,
        updater: Updater | None = None,
    ) -> None:
        self.policy, self.data, self.device = policy, data, policy.inference.device
        self.algorithm: Algorithm = policy.algorithm
        self.name, self.rng = type(self.algorithm).__name__, np.random.default_rng(seed)
        self.peers, self.updater = peers, updater or Updater(self.algorithm, policy.network, peers)
        self.updaters = [self.updater]  # a policy that plays in several teams has one for each
        self.env_steps = 0  # the clock of the schedules
        self.prepares = prepares(self.algorithm)
        self._from_prepare: dict[str, float] = {}
        self._unfinished = Unfinished()

    @abstractmethod
    def take(self, logs: Sequence[Log], now: Round) -> None:
        """Take in new steps, and update if it is time."""

    def learn(self, rollouts: Sequence[Rollout], now: Round) -> None:
        """`rollouts` hold this policy's steps alone."""
        self._set_clock(now.env_steps)
        if self.algorithm.lr_decay is True and now.goal:  # a subclass may give it another type
            middle = now.env_steps - now.new_steps / 2  # so that the last round learns too
            self.policy.scheduled["lr"] *= max(0.0, 1 - middle / now.goal)
        self.peers.reseed(alike=True)
        logs = [log for rollout in rollouts for log in self._logs_of(rollout)]
        if self.policy.pipelines.on_episodes:
            self.require_agreement(
                x for log in logs for x in (log.t[: log.size], log.eps_id(log.closed()))
            )
        if logs:
            self.policy.masked = self.policy.masked or any(MASK in log.extras for log in logs)
        if getattr(self.data, "whole_episodes", False):
            ended = {x.eps_id for each in rollouts for x in each._results}
            logs = self._unfinished.finish(logs, ended)
        before = self.updater.updates
        self.take(logs, now)
        if self.updater.updates > before:
            self.require_finite(self.updater.last_loss(), f"{self.name}.loss is")

    def require_agreement(self, columns: Iterable[Array]) -> None:
        """`columns` tell apart the rows that the learner connectors left."""
        if self.peers.size > 1 and not self.peers.agree_on(str([x.tolist() for x in columns])):
            raise UsageError(
                f"The learner connectors of policy {self.policy.name!r} left other rows in each "
                "learner. With learners=, draw from the global generator of NumPy or torch, or "
                "keep your own generator in the connector's get_state."
            )

    def _set_clock(self, env_steps: int) -> None:
        self.env_steps = env_steps
        self.policy.scheduled |= self.algorithm.schedules(env_steps)

    def require_finite(self, total: float, subject: str) -> None:
        if not math.isfinite(total):
            raise UsageError(
                f"Policy {self.policy.name!r} diverged by step {self.env_steps:,}: {subject} no "
                "longer finite. Lower lr, set max_grad_norm or normalize_obs, and look for NaN in "
                "your loss, model and connectors."
            )

    def _logs_of(self, rollout: Rollout) -> list[Log]:
        if not self.policy.pipelines.on_episodes:
            return rollout.logs
        policy, episodes = self.policy, rollout.episodes()
        needed = {*self.data.columns, *(view.column for view in policy.views.values())}
        if not policy.spaces.masks.in_obs:
            needed.add(MASK)
        needed &= {name for log in rollout.logs for name in log.extras} | {GLOBAL_STATE}
        for connector in policy.pipelines.on_episodes:
            episodes = rewritten(connector, episodes, sorted(needed), bool(policy.history))
        return to_logs(
            records_in(episodes), (self.policy.spaces.obs.space, self.policy.sampled.space)
        )

    def abandon(self, episodes: Collection[str] | None) -> None:
        """Stop waiting for the ends of these episodes, or with None of all."""
        if episodes is None:
            self._unfinished = Unfinished()
        else:
            self._unfinished.finish([], set(episodes))

    def held(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in self._HELD}

    def hold(self, held: Mapping[str, Any]) -> None:
        vars(self).update({name: copy.copy(each) for name, each in held.items()})

    def read(self, logs: Sequence[Log], sources: bool = False) -> Batch | None:
        """The steps of `logs`, each agent's in a row. `sources` adds each one's log and row."""
        discount = self.algorithm.gamma if self.algorithm.discount_by == "env_step" else None
        batches = []
        for number, log in enumerate(logs):
            if len(rows := log.in_order(log.closed())):
                batches.append(read_batch(log, rows, self.policy.reader, tick_discount=discount))
                if sources:
                    batches[-1]["sources"] = np.stack([np.full_like(rows, number), rows], axis=1)
        return _joined(concat_batches(batches)) if batches[1:] else batches[0] if batches else None

    def connect(self, steps: Batch | None, update: bool = False) -> Batch | None:
        """The steps after the connectors, or None for no rows.

        A row's discount follows what learner connectors made of its duration and its end flag,
        unless they changed the discount itself.
        """
        pipelines = self.policy.pipelines
        if not (steps and (pipelines.env_to_module or pipelines.learner)):
            return steps
        if pipelines.on_batches:
            if "discounts" not in steps:
                steps["discounts"] = self.discounts(steps)
            steps[_DISCOUNTS_GIVEN] = steps["discounts"].copy()
        needed = [name for name in steps if not name.endswith("obs")]
        steps = pipelines.for_learner(steps, update)
        for name in needed:
            if name not in steps and name.removeprefix("new_") not in self.policy.views:
                raise UsageError(f"A learner connector removed the column {name!r}. Keep it.")
        if pipelines.on_batches:
            require_durations(np.asarray(steps["durations"]), "After the connectors, 'durations'")
            given, left = steps.pop(_DISCOUNTS_GIVEN), steps["discounts"]
            steps["discounts"] = np.where(left == given, self.discounts(steps), left)
        return steps if len(steps["t"]) else None

    def discounts(self, steps: Batch) -> Array:
        """[N]: the factor for what follows each single step, from its end flag and its duration."""
        powers = steps["durations"] if self.algorithm.discount_by == "env_step" else 1
        return np.logical_not(steps["terminateds"]) * self.algorithm.gamma**powers

    def arrays(self, steps: Batch, names: Iterable[str]) -> Batch:
        """The model's `inputs`, the actions as `discrete` and `continuous`, and `names`."""
        arrays, asked = self.policy.actions.matrices(steps["actions"]), self.data.columns
        arrays["inputs"] = self.policy.encoder.inputs(steps)  # type: ignore[assignment]
        for name in names:
            if name in steps:
                arrays[name] = unshared(steps[name]) if name in asked else steps[name]
            elif name not in _OPTIONAL and name not in arrays:
                arrays[name] = self._derived(steps, name, arrays)
        if NEW_MASK in arrays:  # a final observation may allow nothing
            arrays[NEW_MASK] = arrays[NEW_MASK] | ~arrays[NEW_MASK].any(axis=1, keepdims=True)
        return arrays

    def _derived(self, steps: Batch, name: str, arrays: Batch) -> Any:
        if name == "new_inputs":
            return self.policy.encoder.inputs(steps, "new_")
        if name in ("noise", "new_noise") and CONTINUOUS in arrays:
            return self.rng.standard_normal(arrays[CONTINUOUS].shape, np.float32)
        if name == "continues":
            return continues(steps)
        if name == "discounts":
            return self.discounts(steps)
        raise UsageError(
            f"{self.name}.data asks for the column {name!r}, which neither the steps nor the actor "
            f"give. {suggest(name, [*steps, 'new_inputs', 'discounts'])}"
        )

    def target(self) -> Any:
        """The policy's target network, or None."""
        return self.updater.facts._target

    def prepare(self, steps: Batch, piece: int) -> tuple[Steps, dict[str, Any]]:
        """All columns after the algorithm's `prepare`, and those that it added or changed.

        It may write to the arrays of `steps`.
        """
        asked = self.data.columns
        central = [f"new_{GLOBAL_STATE}"] if GLOBAL_STATE in asked else []
        arrays = self.arrays(steps, dict.fromkeys((*asked, *_FOR_PREPARE, *central)))
        before = as_tensors(arrays, self.device)
        copies = {k: x.clone() for k, x in before.items() if isinstance(x, Tensor) and x.ndim == 1}
        batch, rows, changed = Steps(before), len(steps["t"]), {}
        batch._target, batch.scheduled = self.target(), self.policy.scheduled
        batch._rows, batch._spread = torch.arange(rows, device=self.device), self.peers.spread
        batch._piece = max(piece, 8192 * (self.policy.encoder.weightless and not central))
        try:
            with torch.no_grad():
                result = self.algorithm.prepare(self.policy.network, batch)
            if not isinstance(result, Mapping):
                raise MethodError(f"must return a dict of columns, not {result!r:.60}.")
            for name, column in {**batch, **result}.items():
                if column is before.get(name) and (
                    name not in copies or column.equal(copies[name])
                ):
                    continue
                if name != "inputs" and name != "new_inputs":
                    column = torch.as_tensor(column, device=self.device).detach()
                    if not column.ndim:
                        self._from_prepare[name] = column.item()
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

    def metrics(self) -> dict[str, Any]:
        """Each metric of the loss is its mean in the last 16 updates that reported."""
        recent = defaultdict(list)
        for result in (result for each in self.updaters for result in each.recent):
            for name, value in zip(result.metrics, result.tensors[0].tolist()[1:], strict=True):
                recent[name].append(value)
        found = {"lr": self.policy.scheduled["lr"]} | self._further_metrics() | self._from_prepare
        found |= {name: fmean(each) for name, each in recent.items()}
        for name in found.keys() & _OWN_METRICS:
            raise UsageError(f"{self.name} reports the metric {name!r}, whose name is taken.")
        return {"updates": sum(each.updates for each in self.updaters)} | found

    @torch.no_grad()
    def _further_metrics(self) -> dict[str, float]:
        found = self.algorithm.metrics(self.policy.network, self.policy.scheduled)
        try:
            return {k: float(x.item() if isinstance(x, Tensor) else x) for k, x in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"{self.name}.metrics must return a dict of numbers, not {found!r:.60}."
            ) from None

    def get_state(self) -> dict[str, Any]:
        rng = self.rng.bit_generator.state
        return {"optimizer": self._get_updaters(), "rng": rng, "env_steps": self.env_steps}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._set_updaters(state["optimizer"])
        self.rng.bit_generator.state = state["rng"]
        self._set_clock(state["env_steps"])

    def _get_updaters(self) -> Any:
        return self.updater.get_state()

    def _set_updaters(self, state: Any) -> None:
        self.updater.set_state(state)


def single_precision(column: Any) -> Any:
    return column.float() if isinstance(column, Tensor) and column.is_floating_point() else column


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
