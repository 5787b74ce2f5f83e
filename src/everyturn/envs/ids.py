"""From an environment's id to a function that makes it."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import gymnasium

from everyturn.envs.openspiel import load_game
from everyturn.errors import MissingExtraError, UsageError, require, suggest

EnvSource: TypeAlias = str | Callable[..., Any]

# Packages that an extra installs, and how their Gymnasium ids begin.
_REGISTRARS = {"minigrid": ("MiniGrid-", "BabyAI-"), "popgym": ("popgym-",)}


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
    known = module in ("pettingzoo", "openspiel") or name.startswith(_REGISTRARS.get(module, ()))
    return bool(colon) and not known


def _make(env_id: str, args: dict[str, Any]) -> Any:
    module, _, name = env_id.rpartition(":")
    if env_id.startswith("openspiel:"):
        return load_game(env_id.removeprefix("openspiel:"), **args)
    make = _pettingzoo(name) if module == "pettingzoo" else _from_module(module, name)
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
            require(package, package)
            module = ""
    own: list[str] = []
    if module:
        try:
            imported = importlib.import_module(module)
        except (ModuleNotFoundError, TypeError) as error:
            hint = suggest(module, ["pettingzoo", "openspiel", *_REGISTRARS], listed=False)
            raise UsageError(
                f"Cannot import {module!r} for {module}:{name}: {error}. {hint}"
            ) from error
        if callable(getattr(imported, name, None)):
            return getattr(imported, name)
        own = [key for key, value in vars(imported).items() if callable(value)]
    known = list(gymnasium.registry)
    if name not in known and not any(each.startswith(f"{name}-v") for each in known):
        raise UsageError(
            f"Unknown environment {name!r}. {suggest(name, known + own, listed=False)} An id is "
            "a Gymnasium id, pettingzoo:FAMILY/NAME, openspiel:NAME or module:name."
        )
    return functools.partial(gymnasium.make, name)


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
