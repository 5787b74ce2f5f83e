"""Rounds of rollouts from Ray workers, which are replaced when they fail."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.collecting.source import Source
from everyturn.core.envs.methods import MethodCall
from everyturn.core.policies.records import record_of, spaces_in, trial_input_in
from everyturn.core.policies.training_set import TrainingSet
from everyturn.core.training.cluster_settings import START_SECONDS, ClusterSettings
from everyturn.errors import UsageError
from everyturn.parts.cluster.plans import plan_for
from everyturn.parts.cluster.session import Place, await_room, connected, ray
from everyturn.parts.cluster.worker import Worker, packed, unpacked

_RemoteWorker = ray.remote(Worker)
_FOREVER = float("inf")


@dataclass
class _WorkerPlace:
    """One worker at a time. `call` is the method that it is running, or "wait" for room."""

    number: int
    starts: int = 0  # how many workers have had it
    place: Any = None
    call: str | None = None
    ref: Any = None
    rollout: Any = None  # a second result of the call, which only the learners fetch
    deadline: float = _FOREVER
    version: int = 0  # of the weights that it samples with
    steps: int = 0  # that it was asked for
    failures: int = 0  # in a row


class ClusterSource(Source):
    def __init__(
        self,
        factory: Callable[[], Any],
        policy_set: TrainingSet,
        seed: np.random.SeedSequence,
        envs: int,
    ) -> None:
        """`envs` is the number of environments in each worker."""
        settings = cast(ClusterSettings, policy_set.settings)
        self._policy_set, self._settings = policy_set, settings
        self._plan = plan_for(factory, policy_set)
        self._calls: list[Callable[[], MethodCall]] = []  # which a replacement makes too
        self._envs, self.size = envs, envs * settings.workers
        self._seats, self._entropy = [*map(_WorkerPlace, range(settings.workers))], seed.entropy
        self._awaited = False  # whether the trainer is waiting for a round, which may hang
        self._version, self._snapshots = 0, dict[int, Any]()
        self._faults = Counter(restarts=0, lost_steps=0)
        self._running, self._abandoned = dict[int, list[str]](), list[str]()  # episodes' ids
        with ExitStack() as stack:
            stack.enter_context(connected(settings.ray_address, settings._cpus()))
            stack.callback(self._dismiss)
            for seat in self._seats:
                self._hire(seat)
            self._await_room(self._seats, everyone=True)
            while starting := [seat for seat in self._seats if seat.call]:
                self._collect(starting)
            self._stack = stack.pop_all()

    def _hire(self, seat: _WorkerPlace) -> None:
        seat.place = Place(_RemoteWorker, {"CPU": 1.0} | self._settings.worker_resources, "worker")
        seat.call, seat.ref, seat.deadline = "wait", seat.place.reserved, _FOREVER

    def _ask(self, seat: _WorkerPlace, call: str, seconds: float, *arguments: Any) -> None:
        seat.call, seat.deadline = call, time.monotonic() + seconds
        method = getattr(seat.place.actor, call)
        if call == "sample" and self._settings.learners:
            seat.ref, seat.rollout = method.options(num_returns=2).remote(*arguments)
        else:
            seat.ref = method.remote(*arguments)

    def _await_room(self, seats: list[_WorkerPlace], everyone: bool) -> None:
        places = [seat.place for seat in seats]
        await_room(places, len(seats) if everyone else 1, self._settings.placement_timeout)

    def begin(self, ticks: int, wanted: int) -> None:
        self._version += 1
        self._round = ticks, wanted, self._publish()
        self._hand_out(0)

    def _hand_out(self, taken: int) -> None:
        """Ask the idle workers for what the round lacks. It has `taken` steps so far."""
        (ticks, wanted, state), settings, lag = self._round, self._settings, self._settings.max_lag
        for seat in self._seats:
            busy = sum(each.steps for each in self._seats if each.call == "sample")
            again = seat.version == self._version
            if not seat.call and (not again or lag) and (taken + busy < wanted or not lag):
                seat.version, seat.steps = self._version, ticks * self._envs
                order = ticks, state, self._snapshots, bool(settings.learners)
                self._ask(seat, "sample", settings.worker_timeout, *order)

    def finish(self) -> list[Rollout]:
        """A round has one rollout per worker. With a lag, they come from whoever is quickest."""
        wanted, lag, found = self._round[1], self._settings.max_lag, list[tuple[int, Rollout]]()
        self._awaited = True
        while True:
            self._hand_out(taken := sum(rollout.env_steps for _, rollout in found))
            sampling = [seat for seat in self._seats if seat.call == "sample"]
            if len(found) >= len(self._seats) and taken < wanted:
                sampling = [seat for seat in sampling if self._version - seat.version >= lag]
            if found and not sampling:
                self._awaited = False
                return [rollout for _, rollout in sorted(found, key=lambda pair: pair[0])]
            if all(seat.call == "wait" for seat in self._seats):
                self._await_room(self._seats, everyone=False)
            found += self._collect(
                sampling + [s for s in self._seats if s.call in ("wait", "start")]
            )

    def call(self, method: MethodCall) -> list[Any]:
        return [each for seat in self._seats for each in self._answers(seat, method)]

    def remember(self, read: Callable[[], MethodCall]) -> None:
        self._calls.append(read)

    def _answers(self, seat: _WorkerPlace, method: MethodCall) -> list[Any]:
        """A worker that is sampling answers after that."""
        while True:
            while seat.call in ("wait", "start"):
                if seat.call == "wait":
                    self._await_room([seat], everyone=True)
                self._collect([seat])
            seconds = 2 * self._settings.worker_timeout
            try:
                return list(ray.get(seat.place.actor.call.remote(method), timeout=seconds))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                self._replace(seat, str(error))

    def _publish(self) -> Any:
        """Put the weights in Ray's store once per version, and each snapshot once."""
        policy_set = self._policy_set
        league = policy_set.matches.get_state() if policy_set.matches else {"snapshots": {}}
        self._snapshots = {
            step: self._snapshots.get(step) or ray.put(packed(snapshot))
            for step, snapshot in league.pop("snapshots").items()
        }
        records = {name: record_of(policy) for name, policy in policy_set.policies.items()}
        return ray.put(packed({"policies": records, "league": league}))

    def _collect(self, seats: list[_WorkerPlace]) -> list[tuple[int, Rollout]]:
        """Wait a moment for the calls of `seats`, and deal with those that ended or are overdue."""
        refs = [seat.ref for seat in seats]
        ray.wait(refs, timeout=0.25)
        ready, found = ray.wait(refs, num_returns=len(refs), timeout=0)[0], []
        for seat in seats:
            if seat.ref not in ready:
                if time.monotonic() > seat.deadline:
                    self._replace(
                        seat,
                        "it gave no answer in time "
                        f"(worker_timeout={self._settings.worker_timeout:g})",
                    )
                continue
            try:
                result = ray.get(seat.ref, timeout=self._settings.worker_timeout)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), UsageError):
                    raise type(cause)(f"Worker {seat.number}: {cause}") from None
                self._replace(seat, getattr(error, "traceback_str", None) or str(error))
                continue
            call, seat.call = seat.call, None
            if call == "wait":
                seconds = max(self._settings.worker_timeout, START_SECONDS)
                # The first has the seed of a trainer that samples by itself, and so the same steps.
                key, seat.starts = (seat.number, seat.starts), seat.starts + 1
                seed = np.random.SeedSequence(self._entropy, spawn_key=key * any(key))
                facts = sys.path, self._plan, seed, seat.number, [read() for read in self._calls]
                self._ask(seat, "start", seconds, *facts)
            elif call == "sample":
                seat.failures = 0
                if self._settings.learners:
                    result[0].reference, seat.rollout = seat.rollout, None
                found.append((seat.number, result[0]))
                self._running[seat.number] = list(result[0]._clocks_after)
                for name, record in unpacked(result[1]).items():
                    if name not in self._policy_set.policies:
                        self._policy_set.build(name, spaces_in(record), trial_input_in(record))
        return found

    def _replace(self, seat: _WorkerPlace, cause: str) -> None:
        """What it sampled in earlier rounds ends at a cut, so its episodes count as truncated."""
        seat.place.vacate()
        self._faults["lost_steps"] += seat.steps * (seat.call == "sample")
        self._abandoned += self._running.pop(seat.number, [])
        seat.failures, seat.version = seat.failures + 1, 0
        if seat.failures > self._settings.max_restarts:
            last = cause if cause.startswith("it ") else f"with this error:\n{cause}"
            raise UsageError(
                f"Worker {seat.number} failed {seat.failures} times in a row, so the run stops. "
                f"The last time, {last}"
            )
        self._faults["restarts"] += 1
        warnings.warn(
            f"Worker {seat.number} is being replaced: {cause.strip().splitlines()[-1]}",
            stacklevel=2,
        )
        self._hire(seat)

    def faults(self) -> dict[str, int]:
        counts, self._faults = dict(self._faults), Counter()
        return counts

    def abandoned(self) -> list[str]:
        episodes, self._abandoned = self._abandoned, []
        return episodes

    def _dismiss(self) -> None:
        hired = [seat for seat in self._seats if seat.place and ray.is_initialized()]
        sound = (None,) if self._awaited else (None, "sample")
        if closing := [seat.place.actor.close.remote() for seat in hired if seat.call in sound]:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        for seat in hired:
            seat.place.vacate()

    def close(self) -> None:
        self._stack.close()
