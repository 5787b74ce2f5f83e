"""Finding a Ray to use, or starting one."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def is_private() -> bool:
    """Whether the Ray in use was started here, on this machine alone."""
    return bool(_users and not _joined)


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
