"""Finding a Ray to use, or starting one."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
