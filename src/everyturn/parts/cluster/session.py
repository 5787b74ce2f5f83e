"""Finding a Ray to use or starting one, and finding room in it for actors."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from everyturn.core.training.cluster_settings import PLACEMENT_SECONDS, ClusterSettings
from everyturn.errors import UsageError, require
from everyturn.parts.cluster.private import start_private_ray

ray: Any = require("ray", "ray")

_users = 0  # of a connection that this module made
_joined: str | None = None  # the address that it was made with


@contextmanager
def connected(address: str | None, cpus: float) -> Iterator[None]:
    """A Ray that the user initialised stays up. One begun here ends with its last user."""
    global _users, _joined
    if ray.is_initialized() and address and not _is_connected_to(address):
        raise UsageError(
            f"ray_address is {address!r}, but this process is connected to the Ray at "
            f"{ray.get_runtime_context().gcs_address}. Leave ray_address out, or first close the "
            "other trainers and call ray.shutdown()."
        )
    if ray.is_initialized() and not _users:
        yield
        return
    if not ray.is_initialized():
        address = address or os.environ.get("RAY_ADDRESS")
        _joined = None if address == "local" else address
        if _joined:
            _join(_joined)
        else:
            start_private_ray(cpus)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            ray.shutdown()


def _is_connected_to(address: str) -> bool:
    if _users and address == (_joined or "local"):
        return True
    if address == "auto":  # any cluster, but not the private Ray of another trainer
        return bool(_joined or not _users)
    if address.startswith("ray://"):  # Ray's client does not tell which address it was given
        return not _users and ray.util.client.ray.is_connected()
    host, _, port = address.rpartition(":")
    own_host, _, own_port = ray.get_runtime_context().gcs_address.rpartition(":")
    if port != own_port or host == own_host:
        return port == own_port
    try:
        found = socket.gethostbyname(host)
    except OSError:
        return False
    return own_host in (found, ray.util.get_node_ip_address() if found.startswith("127.") else "")


def _join(address: str) -> None:
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot join a Ray cluster at {address!r}: {error}") from error


class Place:
    """The `actor` of a worker or a learner, with the resources that it `needs`.

    `reserved` is ready as soon as the cluster has room, however long the actor's process then
    takes to start.
    """

    def __init__(self, kind: Any, needs: Mapping[str, float], role: str) -> None:
        self.needs, self.role, self._group = needs, role, None
        others = dict(needs)
        options = {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0)}
        options |= {"memory": others.pop("memory")} if "memory" in others else {}
        # A Tune trial has reserved the room for its actors already.
        inherits = ray.get_runtime_context().should_capture_child_tasks_in_placement_group
        provided = inherits and ray.util.get_current_placement_group()
        try:
            kind.options(**options, resources=others)  # checks the amounts before any is reserved
            if (bundle := {name: x for name, x in needs.items() if x}) and not provided:
                self._group = ray.util.placement_group([bundle])
                strategies = ray.util.scheduling_strategies
                options["scheduling_strategy"] = strategies.PlacementGroupSchedulingStrategy(
                    self._group
                )
            self.actor = kind.options(**options, resources=others).remote()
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


def require_room(settings: ClusterSettings, needs: Mapping[str, float]) -> None:
    """Refuse learners that the cluster is too small for, unless the user will wait for nodes."""
    has, private = ray.cluster_resources(), _users and not _joined
    if settings.placement_timeout > PLACEMENT_SECONDS and not private:
        return
    beside = {"CPU": 1.0} | settings.worker_resources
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


def await_room(places: Sequence[Place], wanted: int, seconds: float) -> None:
    """Wait until the cluster has room for `wanted` of the `places`."""
    reserved = [each.reserved for each in places]
    placed = ray.wait(reserved, num_returns=wanted, timeout=seconds)[0] if wanted else []
    if len(placed) < wanted:
        role, needs = places[0].role, places[0].needs
        has = {
            name: amount
            for name, amount in ray.cluster_resources().items()
            if not name.startswith("node:") and "_group_" not in name  # Ray's own bookkeeping
        }
        raise UsageError(
            f"After {seconds:g} s, the Ray cluster had room for {len(placed)} of {len(places)} "
            f"{role}s, each needing {needs}. In all it has {has}. Lower {role}s or "
            f"{role}_resources, add nodes, or raise placement_timeout."
        )
