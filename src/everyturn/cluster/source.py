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

from everyturn.cluster.plans import plan_for
from everyturn.cluster.session import connected, ray
from everyturn.cluster.settings import ClusterSettings
from everyturn.cluster.worker import Worker, packed, unpacked
from everyturn.envs.methods import MethodCall
from everyturn.errors import UsageError
from everyturn.learning.data import Rollouts
from everyturn.policies.spec import probe_in, spaces_in
from everyturn.policies.training_set import TrainingSet
from everyturn.sampling.rollout import Rollout
from everyturn.sampling.source import Source

_RemoteWorker = ray.remote(Worker)
_FOREVER = float("inf")
_IMPORT_SECONDS = 120  # that a new worker gets at least, to load torch and make its environments


@dataclass
class _Seat:
    """A place for one worker. `call` is the method that it is running, if any."""

    number: int
    seeds: np.random.SeedSequence
    handle: Any = None
    call: str | None = None
    ref: Any = None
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
        if not any(isinstance(each, Rollouts) for each in policy_set.data.values()):
            self.least_ticks = 32  # a round trip costs more than a few steps
        self._plan = plan_for(factory, policy_set)
        self._calls: list[MethodCall] = []  # which a replacement makes too
        self._envs, self.size = envs, envs * settings.workers
        self._seats = [_Seat(i, seeds) for i, seeds in enumerate(seed.spawn(settings.workers))]
        self._version, self._snapshots = 0, dict[int, Any]()
        self._faults = Counter(restarts=0, lost_steps=0)
        self._running, self._abandoned = dict[int, list[str]](), list[str]()  # episodes' ids
        cpus = settings.workers * settings.worker_resources.get("CPU", 1)
        with ExitStack() as stack:
            stack.enter_context(connected(settings.ray_address, cpus))
            stack.callback(self._dismiss)
            for seat in self._seats:
                self._hire(seat)
            self._await_places(self._seats, everyone=True)
            while starting := [seat for seat in self._seats if seat.call]:
                self._collect(starting)
            self._stack = stack.pop_all()

    def _hire(self, seat: _Seat) -> None:
        seat.handle = _new_worker(self._settings.worker_resources)
        self._ask(seat, "ping", _FOREVER)

    def _ask(self, seat: _Seat, call: str, seconds: float, *arguments: Any) -> None:
        seat.call, seat.deadline = call, time.monotonic() + seconds
        seat.ref = getattr(seat.handle, call).remote(*arguments)

    def _await_places(self, seats: list[_Seat], everyone: bool) -> None:
        wanted, patience = len(seats) if everyone else 1, self._settings.placement_timeout
        placed, _ = ray.wait([seat.ref for seat in seats], num_returns=wanted, timeout=patience)
        if len(placed) < wanted:
            has = {
                name: n
                for name, n in ray.cluster_resources().items()
                if not name.startswith("node:")
            }
            needs = {"CPU": 1.0} | self._settings.worker_resources
            raise UsageError(
                f"After {patience:g} s, the Ray cluster had room for {len(placed)} of {len(seats)} "
                f"workers, each needing {needs}. In all it has {has}. Lower workers or "
                "worker_resources, add nodes, or raise placement_timeout."
            )

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        """A round has one rollout per worker. With a lag, they come from whoever is quickest."""
        self._version += 1
        state, lag, found = self._publish(), self._settings.max_lag, list[tuple[int, Rollout]]()
        while True:
            taken = sum(rollout.env_steps for _, rollout in found)
            for seat in self._seats:
                busy = sum(each.steps for each in self._seats if each.call == "sample")
                again = seat.version == self._version
                if not seat.call and (not again or lag) and (taken + busy < wanted or not lag):
                    seat.version, seat.steps = self._version, ticks * self._envs
                    self._ask(
                        seat, "sample", self._settings.worker_timeout, ticks, state, self._snapshots
                    )
            sampling = [seat for seat in self._seats if seat.call == "sample"]
            if len(found) >= len(self._seats) and taken < wanted:
                sampling = [seat for seat in sampling if self._version - seat.version >= lag]
            if found and not sampling:
                return [rollout for _, rollout in sorted(found, key=lambda pair: pair[0])]
            if all(seat.call == "ping" for seat in self._seats):
                self._await_places(self._seats, everyone=False)
            found += self._collect(
                sampling + [s for s in self._seats if s.call in ("ping", "start")]
            )

    def call(self, method: MethodCall) -> list[Any]:
        return [each for seat in self._seats for each in self._answers(seat, method)]

    def remember(self, method: MethodCall) -> None:
        self._calls.append(method)

    def _answers(self, seat: _Seat, method: MethodCall) -> list[Any]:
        """A worker that is sampling answers after that."""
        while True:
            while seat.call in ("ping", "start"):
                if seat.call == "ping":
                    self._await_places([seat], everyone=True)
                self._collect([seat])
            seconds = 2 * self._settings.worker_timeout
            try:
                return list(ray.get(seat.handle.call.remote(method), timeout=seconds))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                self._replace(seat, str(error))

    def _publish(self) -> Any:
        """Put the weights in Ray's store once per version, and each snapshot once."""
        policy_set = self._policy_set
        league = policy_set.pool.get_state() if policy_set.pool else {"snapshots": {}}
        self._snapshots = {
            step: self._snapshots.get(step) or ray.put(packed(snapshot))
            for step, snapshot in league.pop("snapshots").items()
        }
        records = {name: policy.record() for name, policy in policy_set.policies.items()}
        return ray.put(packed({"policies": records, "league": league}))

    def _collect(self, seats: list[_Seat]) -> list[tuple[int, Rollout]]:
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
            if call == "ping":
                seconds = max(self._settings.worker_timeout, _IMPORT_SECONDS)
                seed = seat.seeds.spawn(1)[0]
                facts = sys.path, self._plan, seed, seat.number, self._calls
                self._ask(seat, "start", seconds, *facts)
            elif call == "sample":
                seat.failures = 0
                found.append((seat.number, result[0]))
                self._running[seat.number] = list(result[0]._clocks_after)
                for name, record in unpacked(result[1]).items():
                    if name not in self._policy_set.policies:
                        self._policy_set.build(name, spaces_in(record), probe_in(record))
        return found

    def _replace(self, seat: _Seat, cause: str) -> None:
        """What it sampled in earlier rounds ends at a cut, so its episodes count as truncated."""
        ray.kill(seat.handle)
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
        hired = [seat for seat in self._seats if seat.handle is not None and ray.is_initialized()]
        if closing := [seat.handle.close.remote() for seat in hired if not seat.call]:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        for seat in hired:
            ray.kill(seat.handle)

    def close(self) -> None:
        self._stack.close()


def _new_worker(wanted: dict[str, float]) -> Any:
    """A worker that reserves the `wanted` resources."""
    others = dict(wanted)
    named = {"num_cpus": others.pop("CPU", 1.0), "num_gpus": others.pop("GPU", 0)}
    named |= {"memory": others.pop("memory")} if "memory" in others else {}
    try:
        return _RemoteWorker.options(**named, resources=others).remote()
    except ValueError as error:
        reason = "".join(map(str, error.args))
        raise UsageError(f"Ray cannot reserve worker_resources={wanted}. {reason}") from None
