"""The trainer's side of `learners=`: it hands out rounds, and keeps the last whole update."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import optree

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.connectors.base import name_of
from everyturn.core.experience.log import Log
from everyturn.core.learning.learner import Round
from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.policies.records import record_of
from everyturn.core.replay.shards import SHARDS
from everyturn.core.samplers.peers import Peers
from everyturn.core.storage.checkpoints import StoredArray
from everyturn.core.training.learners import Learners
from everyturn.core.training.settings import RunSettings
from everyturn.errors import UsageError
from everyturn.parts.cluster.group import Group, GroupError
from everyturn.parts.cluster.learner_actor import LearnerActor, Report, Task
from everyturn.parts.cluster.plans import plan_for
from everyturn.parts.cluster.session import ray
from everyturn.parts.cluster.summaries import RolloutSummary
from everyturn.parts.cluster.worker import packed, unpacked
from everyturn.parts.warm_start.runs import StartingRuns

_T = TypeVar("_T")


class RemoteLearners(Learners):
    """The learners in this process never update. They hold the state that the actors start from."""

    def __init__(
        self,
        builder: PolicyBuilder,
        settings: RunSettings,
        start: StartingRuns | None,
        make_env: Callable[[], Any],
    ) -> None:
        super().__init__(builder, settings, start, make_env, Peers(0, settings.learners))
        self._make_env, self._rounds = make_env, 0
        self._group: Group | None = None
        self._in_step = False  # whether the actors are together, and at the last whole round
        self._known: set[str] = set()  # the policies that they have
        self._states: dict[str, Any] = {}  # from the latest round; taken on only when needed
        self._reported: dict[str, dict[str, Any]] = {}
        self._abandoned: list[list[str] | None] = []
        self._faults = Counter(learner_restarts=0)
        self._kept: dict[str, Any] | None = None  # the replay buffers, since `keep_buffers`

    def get_ready(self) -> None:
        """The user may have changed weights or connectors since the last call of `train`."""
        if self._kept:  # a closed trainer goes on, with new learners
            self._known = set()
            self.restore_buffers(self._kept)
            self._kept = None
        self._together(lambda group: group.ask("adopt", self._message(self, learners=False)))

    def learn(self, rollouts: Sequence[Rollout], now: Round) -> Sequence[Rollout]:
        self._rounds += 1
        stored = [x.reference if isinstance(x, RolloutSummary) else ray.put(x) for x in rollouts]
        task = Task(self._rounds, stored, now, self._abandoned)

        def attempt(group: Group) -> list[Report]:
            reports = list(group.ask("learn", task).values())
            group.require_all(*(each.failure for each in reports))
            return reports

        reports = self._together(attempt)
        self._take_on(reports[0].states)
        self._report([each.metrics for each in reports])
        self._abandoned, self.tallies = [], reports[0].tallies
        for place, rollout in enumerate(rollouts):
            if place not in reports[0].delivered:
                self._faults["lost_steps"] += rollout.env_steps
                self.abandon(rollout._clocks_before)
        return [rollouts[place] for place in reports[0].delivered]

    def _take_on(self, states: Any) -> None:
        policies, self._states = unpacked(states)
        for name, state in policies.items():
            self._builder.policies[name].set_state(state)

    def _together(self, attempt: Callable[[Group], _T]) -> _T:
        """Make the `attempt` with a whole group, and again after each failure."""
        self.catch_up()
        failures = 0
        while True:
            in_step, self._in_step = self._in_step, False
            try:
                group = self._group if self._group and in_step else self._regrouped()
                if new := [name for name in self if name not in self._known]:
                    group.ask("adopt", self._message(new))
                    self._known = set(self)
                result, self._in_step = attempt(group), True
                return result
            except GroupError as error:
                if (failures := failures + 1) > self._settings.max_restarts:
                    raise UsageError(
                        f"The learners failed {failures} times in a row, so the run stops. The "
                        f"last time, {error}"
                    ) from None
                self._faults["learner_restarts"] += 1

    def _regrouped(self) -> Group:
        """Those who survive keep their shards of the replay buffers."""
        settings = self._settings
        if not self._group:
            needed = any(x.reads_env for x in self._builder.data.values())
            make_env = self._make_env if needed else object  # which no other learner calls
            plan = plan_for(make_env, self._builder, "learner")
            needs = {"CPU": 1.0} | ({"GPU": 1.0} if settings.device == "cuda" else {})
            make = functools.partial(LearnerActor, plan)
            self._group = Group(make, settings, needs | settings.learner_resources)
        group = self._group
        held = [each for each in group.ask("leave").values() if each is not None]
        if self._known and not held:
            self._take_on_states()
            super().restore_buffers({})  # all shards are lost, so the buffers warm up again
        group.fill()
        one_node = len(set(group.ask("node").values())) == 1
        address = group.ask_each("listen", {0: (one_node,)}).get(0)
        group.require_all()
        complaints = group.ask("join", address, self._message(self), next(iter(held), None))
        self._known = set(self)
        group.require_all(*complaints.values())
        return group

    def _message(self, names: Collection[str], learners: bool = True) -> Any:
        records = {name: record_of(self._builder.policies[name]) for name in names}
        states = self.get_state() if learners else {}
        return ray.put(packed((records, {name: states[name] for name in states if name in names})))

    def _take_on_states(self) -> None:
        states, self._states = self._states, {}
        scheduled = {name: dict(each.policy.scheduled) for name, each in self.items()}
        self.set_state(states)
        for name, values in scheduled.items():  # setting a clock forgets `lr_decay`
            self[name].policy.scheduled |= values

    def catch_up(self) -> None:
        if len(self) < len(self._builder.policies):
            self._take_on_states()
            super().catch_up()
            for each in (
                x for learner in self.values() for x in learner.policy.pipelines.env_to_module
            ):
                if hasattr(each, "update") and not hasattr(each, "get_state"):
                    raise UsageError(
                        f"With learners=, the connector {name_of(each)} needs get_state and "
                        "set_state, or what its update learns would never reach the acting policy."
                    )

    def get_state(self) -> dict[str, Any]:
        self._take_on_states()
        return super().get_state()

    def abandon(self, episodes: Collection[str] | None = None) -> None:
        self._abandoned.append(None if episodes is None else list(episodes))

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        yield  # nothing here changes before a round is whole

    @property
    def whole(self) -> bool:
        """False while shards are lost. The last checkpoint has them, and must then be kept."""
        alive = len(self._group.places) if self._group else 0
        lost = self._known and not self._kept and alive < self._settings.learners
        return not (lost and self._settings.save_buffer and self._buffered())

    def faults(self) -> dict[str, int]:
        counts, self._faults = dict(self._faults), Counter()
        return counts

    def _report(self, shards: Sequence[Mapping[str, Mapping[str, Any]]]) -> None:
        for name in shards[0]:
            found = [shard[name] for shard in shards]
            self._reported[name] = {
                key: _joined(key, [each[key] for each in found if key in each])
                for key in {key: None for each in found for key in each}
            }

    def metrics(self) -> dict[str, dict[str, Any]]:
        return {name: self._reported.get(name) or each.metrics() for name, each in self.items()}

    def preload(self, parts: Sequence[tuple[str, Log]]) -> None:
        def attempt(group: Group) -> Any:
            answers = group.ask("preload", ray.put(parts))
            self._require_all_to_fill(group)
            return answers[0]

        self._take_on(self._together(attempt))

    def buffers(self) -> dict[str, Any]:
        """The shard of a learner that is lost is left out."""
        if self._kept or not (self._group and self._buffered() and self._known):
            return self._kept or {}
        found = {rank: unpacked(each) for rank, each in self._group.ask("buffers").items()}
        ranks = range(self._settings.learners)
        shards = {name: [found.get(x, {}).get(name) for x in ranks] for name in self._buffered()}
        return {name: {SHARDS: each} for name, each in shards.items() if any(each)}

    def keep_buffers(self) -> None:
        """Fetch the shards before `close`, so that a later save or call of `train` has them."""
        if self._group and self._in_step and self._settings.save_buffer and ray.is_initialized():
            buffers = self.buffers()
            self._kept = copy.deepcopy(buffers) if self.whole else None  # out of Ray's store

    def restore_buffers(self, buffers: Mapping[str, Any]) -> None:
        for name in self._buffered().keys() - buffers.keys():
            self._buffered()[name]._restore_buffer(None)
        if not buffers:
            return

        def needed_by(rank: int) -> Any:
            found = {}
            for name, state in buffers.items():
                shards = state.get(SHARDS, [state])
                if len(shards) == self._settings.learners:
                    shards = [each if place == rank else None for place, each in enumerate(shards)]
                found[name] = {SHARDS: optree.tree_map(_read, shards)}
            return ray.put(found)

        def attempt(group: Group) -> Any:
            answers = [
                group.ask_each("restore_buffers", {x: (needed_by(x),)}) for x in [*group.places]
            ]
            self._require_all_to_fill(group)
            return [each for answer in answers for each in answer.values()]

        self._report(self._together(attempt))

    def _require_all_to_fill(self, group: Group) -> None:
        """Filling again would store the steps twice in those who survive."""
        try:
            group.require_all()
        except GroupError as error:
            raise UsageError(f"While the replay buffers were filled, {error}") from None

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()
        super().close()


def _joined(metric: str, values: list[Any]) -> Any:
    if metric == "buffer_steps":
        return sum(values)
    return values[0] if len(set(values)) == 1 else fmean(values)


def _read(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, StoredArray) else leaf
