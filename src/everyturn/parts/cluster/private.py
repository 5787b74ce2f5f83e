"""Starting a Ray that stays on this machine."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from everyturn.errors import require

ray: Any = require("ray", "ray")

_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, on Linux too
_DEFAULTS = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # or workers starve on a busy machine
}


def start_private_ray(cpus: float) -> None:
    """It has room for actors that reserve `cpus`, listens on loopback, and asks no other host."""
    # Environments that mostly wait gain from more workers than cores, and trainers may share it.
    room = max(os.cpu_count() or 1, 4 * int(cpus + 1))
    unset = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    # Ray has no public option for the last two. It read that variable when it was imported, and
    # even with include_dashboard=False it starts a server that queries cloud metadata addresses.
    with (
        _replaced(os.environ, unset | _ON_LOOPBACK),
        _replaced(vars(ray._private.ray_constants), {"ENABLE_RAY_CLUSTER": False}),
        _replaced(vars(ray._private.services), {"start_api_server": lambda *_, **__: (None, None)}),
    ):
        ray.init(
            address="local",
            num_cpus=room,
            resources={"TPU": 0},  # Ray would look a TPU's kind up at a metadata address
            include_dashboard=False,
            logging_level=logging.WARNING,
        )


@contextmanager
def _replaced(entries: Any, values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: entries[name] for name in values if name in entries}
    entries.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del entries[name]
        entries.update(before)
