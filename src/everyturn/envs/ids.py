"""From an environment's id to a function that makes it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import gymnasium

from everyturn.envs.adapters.envpool import EnvPool
from everyturn.envs.adapters.openspiel import load_game
from everyturn.envs.adapters.pgx import Pgx
from everyturn.envs.adapters.vmas import Vmas
from everyturn.envs.games.connect_four import ConnectFour
from everyturn.errors import MissingExtraError, UsageError, require, suggest

EnvSource: TypeAlias = str | Callable[..., Any]

# Packages that an extra installs, and how their Gymnasium ids begin.
_REGISTRARS = {
    "minigrid": ("MiniGrid-", "BabyAI-"),
    "popgym": ("popgym-",),
    "lbforaging": ("Foraging-",),
    "rware": ("rware-",),
}
_REGISTERED_BY: dict[str, set[str]] = {}
_GAMES = {"connect_four": ConnectFour}


class UnknownEnvError(UsageError):
    """An id that names no environment."""


def factory_of(env: EnvSource, args: Mapping[str, Any] | None = None) -> Callable[[], Any]:
    """A function of no arguments that makes `env` with the keyword arguments `args`."""
    if isinstance(env, str):
        return functools.partial(_make, env.strip(), dict(args or {}))
    if not callable(env):
        raise UsageError(
            "env must be an id, or a function that returns a new environment each time, such as "
            f"env=lambda: MyEnv(). Got {env!r:.100}."
        )
    return functools.partial(env, **(args or {}))


def names_user_code(env_id: str) -> bool:
    """Whether making `env_id` imports a module of the user's choosing."""
    module, colon, name = env_id.partition(":")
    known = module in _LIBRARIES or name.startswith(_REGISTRARS.get(module, ()))
    return bool(colon) and not known


def _make(env_id: str, args: dict[str, Any]) -> Any:
    library, colon, name = env_id.partition(":")
    if colon and library in _LIBRARIES:
        make = _LIBRARIES[library](name)
    else:
        make = _from_module(*env_id.rpartition(":")[::2])
    try:
        return make(**args)
    except TypeError as error:
        if not args:
            raise
        raise UsageError(f"{env_id} cannot be made with the arguments {args}: {error}") from error
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"{env_id} needs another package: {error}") from error


def _from_module(module: str, name: str) -> Callable[..., Any]:
    for package, prefixes in _REGISTRARS.items():
        if name.startswith(prefixes) and module in ("", package):
            if not _ids_called(name):  # or else it may be the user's own
                require(package, package)
            module = ""
    own: list[str] = []
    if module:
        try:
            imported, registered = _imported(module)
        except (ModuleNotFoundError, TypeError) as error:
            hint = suggest(module, [*_LIBRARIES, *_REGISTRARS], listed=False)
            raise UsageError(
                f"Cannot import {module!r} for {module}:{name}: {error}. {hint}"
            ) from error
        if callable(getattr(imported, name, None)):
            return getattr(imported, name)
        own = [key for key, value in vars(imported).items() if callable(value)]
        ids = _ids_called(name)
        borrowed = ids and all(_comes_with_gymnasium(each) for each in ids)
        if borrowed and registered.isdisjoint(ids) and module.partition(".")[0] != "gymnasium":
            raise UnknownEnvError(
                f"The module {module!r} neither has nor registers {name!r}. For Gymnasium's own "
                f"environment, write {name} alone. For the module's, give a function that makes it."
            )
    if not _ids_called(name):
        hint = suggest(name, [*gymnasium.registry, *own], listed=False)
        raise UnknownEnvError(
            f"Unknown environment {name!r}. {hint}{' ' * bool(hint)}An id is "
            "a Gymnasium id, pettingzoo:FAMILY/NAME, module:name, or a name after everyturn:, "
            "openspiel:, pgx:, vmas: or envpool:."
        )
    # The runner checks the contract itself, and Gymnasium's checker refuses several agents.
    return functools.partial(gymnasium.make, name, disable_env_checker=True)


def _ids_called(name: str) -> list[str]:
    """The registered ids that `name` stands for, with or without its version."""
    return [each for each in gymnasium.registry if name in (each, each.rpartition("-v")[0])]


def _imported(module: str) -> tuple[ModuleType, set[str]]:
    """The module, and the ids that were seen to be registered by importing it."""
    before = dict(gymnasium.registry)
    imported = importlib.import_module(module)
    ids = _REGISTERED_BY.setdefault(module, set())
    ids.update(key for key, spec in gymnasium.registry.items() if spec is not before.get(key))
    return imported, ids


def _comes_with_gymnasium(env_id: str) -> bool:
    """The registry does not say who added an id, and a user's id may use Gymnasium's classes."""
    entry_point = str(gymnasium.registry[env_id].entry_point)
    source = inspect.getsource(gymnasium.envs) if entry_point.startswith("gymnasium.") else ""
    return f'"{env_id}"' in source


def _pettingzoo(name: str) -> Callable[..., Any]:
    zoo = require("pettingzoo", "pettingzoo")
    failures = importlib.import_module("pettingzoo.env_registry.exceptions")
    if name.startswith("mpe/"):
        require("mpe2", "pettingzoo")

    def make(**args: Any) -> Any:
        for form in ("parallel", "aec"):  # in AEC form, a simultaneous game pays late
            try:
                return zoo.make(form, name, **args)
            except failures.FailedToImport as error:
                family = name.partition("/")[0]
                raise MissingExtraError(
                    f"{name} needs another package ({error.__cause__}). "
                    f'Run pip install "pettingzoo[{family}]"'
                ) from error
            except failures.PettingZooRegistryError:
                continue
        hint = suggest(name, [*zoo.aec_registry, *zoo.parallel_registry])
        raise UsageError(f"PettingZoo has no environment {name!r}. {hint}")

    return make


def _own_game(name: str) -> Callable[..., Any]:
    if name not in _GAMES:
        raise UsageError(f"everyturn has no game {name!r}. {suggest(name, _GAMES)}")
    return _GAMES[name]


# By the prefix of an id: from the rest of it to a function that makes the environment.
_LIBRARIES: dict[str, Callable[[str], Callable[..., Any]]] = {
    "everyturn": _own_game,
    "pettingzoo": _pettingzoo,
    "openspiel": lambda name: functools.partial(load_game, name),
    "pgx": lambda name: functools.partial(Pgx, name),
    "vmas": lambda name: functools.partial(Vmas, name),
    "envpool": lambda name: functools.partial(EnvPool, name),
}
