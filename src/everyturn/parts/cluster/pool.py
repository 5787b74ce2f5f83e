"""Numbered Ray actors with reserved resources, for workers and learners alike."""

import os
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import cloudpickle

from everyturn.core.training.cluster_settings import PLACEMENT_SECONDS, ClusterSettings
from everyturn.errors import UsageError
from everyturn.parts.cluster.session import connected, is_private, ray


class Host:
    """It makes its guest in `start`, so that an error there reaches the caller as it is."""

    def start(self, paths: list[str], make: bytes, *arguments: Any) -> None:
        sys.path += [path for path in paths if path not in sys.path]
        self._guest = cloudpickle.loads(make)(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._guest, method)(*arguments)


_RemoteHost = ray.remote(Host)


class Place:
    """The `actor` of a worker or a learner, with the resources that it `needs`.

    `reserved` is ready as soon as the cluster has room, however long the actor's process then
    takes to start.
    """

    def __init__(self, needs: Mapping[str, float], role: str) -> None:
        self._group = None
        others = dict(needs)
        options = {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0)}
        options |= {"memory": others.pop("memory")} if "memory" in others else {}
        # A Tune trial has reserved the room for its actors already.
        inherits = ray.get_runtime_context().should_capture_child_tasks_in_placement_group
        provided = inherits and ray.util.get_current_placement_group()
        try:
            _RemoteHost.options(**options, resources=others)  # checks the amounts first
            if (bundle := {name: x for name, x in needs.items() if x}) and not provided:
                self._group = ray.util.placement_group([bundle])
                strategies = ray.util.scheduling_strategies
                options["scheduling_strategy"] = strategies.PlacementGroupSchedulingStrategy(
                    self._group
                )
            self.actor = _RemoteHost.options(**options, resources=others).remote()
        except ValueError as error:
            self._release()
            reason = "".join(map(str, error.args))
            raise UsageError(f"Ray cannot reserve {role}_resources={needs}. {reason}") from None
        self.reserved = self._group.ready() if self._group else ray.put(None)

    def vacate(self) -> None:
        ray.kill(self.actor)
        self._release()

    def _release(self) -> None:
        group, self._group = self._group, None
        if group:
            ray.util.remove_placement_group(group)


class Pool:
    """Each actor holds what `make` returns. One that was lost is missing from `places`."""

    def __init__(
        self,
        role: str,
        make: Callable[..., Any],
        needs: Mapping[str, float],
        settings: ClusterSettings,
    ) -> None:
        """`role` is "worker" or "learner", and `needs` are the resources of one actor."""
        self._role, self._make, self._needs = role, cloudpickle.dumps(make), needs
        self._settings, self._connection = settings, ExitStack()
        self.places: dict[int, Place] = {}
        self._connection.enter_context(connected(settings.ray_address, settings._cpus()))

    def reserve(self, number: int) -> Any:
        """A reference that is ready when the cluster has room for this actor."""
        self.places[number] = Place(self._needs, self._role)
        return self.places[number].reserved

    def await_room(self, numbers: Collection[int], wanted: int) -> None:
        """Wait until the cluster has room for `wanted` of these actors."""
        reserved = [self.places[number].reserved for number in numbers]
        role, seconds = self._role, self._settings.placement_timeout
        placed = ray.wait(reserved, num_returns=wanted, timeout=seconds)[0] if wanted else []
        if len(placed) < wanted:
            has = {
                name: amount
                for name, amount in ray.cluster_resources().items()
                if not name.startswith("node:") and "_group_" not in name  # Ray's own bookkeeping
            }
            raise UsageError(
                f"After {seconds:g} s, the Ray cluster had room for {len(placed)} of "
                f"{len(numbers)} {role}s, each needing {self._needs}. In all it has {has}. Lower "
                f"{role}s or {role}_resources, add nodes, or raise placement_timeout."
            )

    def start(self, number: int, *arguments: Any) -> Any:
        """A reference that is ready when the actor holds `make(*arguments)`."""
        return self.places[number].actor.start.remote(sys.path, self._make, *arguments)

    def call(self, number: int, method: str, *arguments: Any, results: int = 1) -> Any:
        """A reference to the result, or a list of references if there are several."""
        call = self.places[number].actor.call
        return (call.options(num_returns=results) if results > 1 else call).remote(
            method, *arguments
        )

    def vacate(self, number: int) -> None:
        if place := self.places.pop(number, None):
            place.vacate()

    def warn_of_replacing(self, number: int, cause: str) -> None:
        warnings.warn(
            f"{self._role.title()} {number} is being replaced: {cause:.200}", stacklevel=3
        )

    def close(self) -> None:
        with self._connection:
            for number in list(self.places) if ray.is_initialized() else ():
                self.vacate(number)


def require_room(settings: ClusterSettings, needs: Mapping[str, float]) -> None:
    """Refuse learners that the cluster is too small for, unless the user will wait for nodes."""
    has, private = ray.cluster_resources(), is_private()
    if settings.placement_timeout > PLACEMENT_SECONDS and not private:
        return
    beside = settings._worker_needs()
    if private:  # which has more room for workers than there are cores
        has["CPU"], beside["CPU"] = os.cpu_count() or 1, 0
    for name, each in needs.items():
        for_workers = settings.workers * beside.get(name, 0)
        if (needed := settings.learners * each + for_workers) > has.get(name, 0):
            workers = f" and workers={settings.workers}" if for_workers else ""
            raise UsageError(
                f"learners={settings.learners}{workers} "
                f"would reserve {needed:g} of the resource {name!r}, but "
                f"{'this machine' if private else 'the Ray cluster'} has {has.get(name, 0):g}. Ask "
                "for fewer, add nodes, or learn in the trainer's own process with learners=0. If "
                "the cluster grows on demand, raise placement_timeout."
            )
