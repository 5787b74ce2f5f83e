"""Finding a Ray to use or starting one, and finding room in it for actors."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from everyturn.cluster.settings import PLACEMENT_SECONDS, ClusterSettings
from everyturn.errors import UsageError, require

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
        _joined = address or os.environ.get("RAY_ADDRESS")
        _connect(_joined, cpus)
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


def _connect(address: str | None, cpus: float) -> None:
    if address:
        try:
            ray.init(address=address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise UsageError(f"Cannot join a Ray cluster at {address!r}: {error}") from error
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Environments that mostly wait gain from more workers than cores, and trainers may share it.
    room = max(os.cpu_count() or 1, 4 * int(cpus + 1))
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    ray.init(address="local", num_cpus=room, include_dashboard=False, logging_level=logging.WARNING)


def new_actor(kind: Any, wanted: Mapping[str, float], role: str) -> Any:
    """A worker or a learner that reserves the `wanted` resources."""
    others = dict(wanted)
    named = {"num_cpus": others.pop("CPU", 1.0), "num_gpus": others.pop("GPU", 0)}
    named |= {"memory": others.pop("memory")} if "memory" in others else {}
    try:
        return kind.options(**named, resources=others).remote()
    except ValueError as error:
        reason = "".join(map(str, error.args))
        raise UsageError(f"Ray cannot reserve {role}_resources={wanted}. {reason}") from None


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


def await_places(
    pings: list[Any], wanted: int, seconds: float, role: str, needs: Mapping[str, float]
) -> None:
    """Wait until `wanted` of the new actors have answered."""
    placed = ray.wait(pings, num_returns=wanted, timeout=seconds)[0] if wanted else []
    if len(placed) < wanted:
        has = {x: n for x, n in ray.cluster_resources().items() if not x.startswith("node:")}
        raise UsageError(
            f"After {seconds:g} s, the Ray cluster had room for {len(placed)} of {len(pings)} "
            f"{role}s, each needing {needs}. In all it has {has}. Lower {role}s or "
            f"{role}_resources, add nodes, or raise placement_timeout."
        )
