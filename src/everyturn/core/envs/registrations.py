"""Carries `gymnasium.register` calls to other processes, which never run the user's script."""

import copy
import functools
import pickle
import warnings
from typing import Any, NoReturn

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from everyturn.errors import UsageError


def packed_registry() -> dict[str, bytes]:
    """Every registered id, since an env function may make any of them.

    An id that cannot travel gives its error only where it is made.
    """
    packed = {}
    for env_id, spec in gymnasium.registry.items():
        try:
            packed[env_id] = cloudpickle.dumps(_by_value(spec))
        except Exception as error:
            packed[env_id] = cloudpickle.dumps(_broken(env_id, str(error)))
    return packed


def unpack_registry(packed: dict[str, bytes]) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")  # an import may repeat an id
    specs = {}
    for env_id, pickled in packed.items():
        try:
            specs[env_id] = pickle.loads(pickled)
        except Exception as error:
            specs[env_id] = _broken(env_id, str(error), error)
    gymnasium.registry.update(specs)


def _by_value(spec: EnvSpec) -> EnvSpec:
    """Another process has another `__main__`, in which "__main__:Name" would find nothing."""
    spec = copy.copy(spec)
    for field in ("entry_point", "vector_entry_point"):
        if isinstance(name := getattr(spec, field), str) and name.startswith("__main__:"):
            setattr(spec, field, load_env_creator(name))
    return spec


def _broken(env_id: str, problem: str, cause: Exception | None = None) -> EnvSpec:
    return EnvSpec(env_id, functools.partial(_refuse, env_id, problem, cause))


def _refuse(env_id: str, problem: str, cause: Exception | None, /, **_: Any) -> NoReturn:
    raise UsageError(
        f"The environment {env_id} cannot be sent to another process: {problem}. Register it in "
        'a module, and give env as "module:id".'
    ) from cause
