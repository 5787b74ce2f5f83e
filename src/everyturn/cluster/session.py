"""Finding a Ray to use, or starting one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from everyturn.errors import UsageError, require

ray: Any = require("ray", "ray")

_users = 0  # of a connection that this module made


@contextmanager
def connected(address: str | None, cpus: float) -> Iterator[None]:
    """A Ray that the user initialised stays up. One begun here ends with its last user."""
    global _users
    if ray.is_initialized() and not _users:
        yield
        return
    if not ray.is_initialized():
        _connect(address or os.environ.get("RAY_ADDRESS"), cpus)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            ray.shutdown()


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
