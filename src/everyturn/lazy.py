"""Names of a module that are imported when they are first read."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def attributes(
    namespace: dict[str, Any], package: str, homes: Mapping[str, Sequence[str]]
) -> Callable[[str], Any]:
    """A module's `__getattr__`. `homes` lists the names of each module under `package`."""
    modules = {name: f"{package}.{module}" for module, names in homes.items() for name in names}

    def imported(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(modules[name]), name)
        return namespace[name]

    return imported
