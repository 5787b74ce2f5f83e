"""From an environment's id to a function that makes it."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import gymnasium
from gymnasium.envs.registration import load_env_creator

from everyturn.core import seams
from everyturn.core.envs.atari import make_atari
from everyturn.core.envs.constructors import Indices, config_parameter, construct
from everyturn.errors import MissingExtraError, UsageError, require, suggest

EnvSource: TypeAlias = str | Callable[..., Any]

# Packages that register Gymnasium ids: the extra that installs each, and how its ids begin.
_REGISTRARS = {
    "minigrid": ("minigrid", "MiniGrid-|BabyAI-"),
    "popgym": ("popgym", "popgym-"),
    "lbforaging": ("lbforaging", "Foraging-"),
    "rware": ("rware", "rware-"),
    "ale_py": ("atari", r"ALE/|\w+NoFrameskip\b"),
    "minatar": ("minatar", "MinAtar/"),
    "gymnasium_robotics": (
        "robotics",
        "Fetch|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_|FrankaKitchen",
    ),
}
# Gymnasium's own families that need an extra, by their entry points.
_EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}
_GAMES = {
    "cartpole": "CartPole",
    "connect_four": "ConnectFour",
    "kuhn_poker": "KuhnPoker",
    "leduc_poker": "LeducPoker",
    "pendulum": "Pendulum",
}


class UnknownEnvError(UsageError):
    """An id that names no environment."""


@dataclasses.dataclass(frozen=True)
class Factory:
    """Makes a new environment at each call."""

    env: EnvSource
    args: dict[str, Any]
    indices: Indices = Indices()  # noqa: RUF009
    copies: int | None = None  # of the training run, so that evaluation meets no new index

    def __call__(self) -> Any:
        indices = self.indices
        if self.copies:
            indices = indices._replace(vector_index=indices.vector_index % self.copies)
        if isinstance(self.env, str):
            return _make(self.env, self.args, indices)
        return construct(self.env, self.args, indices)


def factory_of(env: EnvSource, args: Mapping[str, Any] | None = None) -> Factory:
    if not (isinstance(env, str) or callable(env)):
        raise UsageError(
            "An environment is given as an id, or as a function that returns a new one each time, "
            f"such as lambda: MyEnv(). Got {env!r:.100}."
        )
    return env if isinstance(env, Factory) and not args else Factory(env, dict(args or {}))


def indexed(factory: Callable[[], Any], **indices: int) -> Factory:
    """`factory` with other values for some fields of `Indices`."""
    factory = factory_of(factory)
    return dataclasses.replace(factory, indices=factory.indices._replace(**indices))


class _Id(NamedTuple):
    """An id is a `name`, which at most one of the other fields says where to find."""

    name: str  # it has no colon, at which Gymnasium would import, unless it is a library's
    library: str = ""  # one of `_LIBRARIES`
    package: str = ""  # one of `_REGISTRARS`
    module: str = ""  # any other


def _parse(env_id: str) -> _Id:
    prefix, colon, name = env_id.strip().partition(":")
    if colon and prefix in _LIBRARIES:
        return _Id(name, library=prefix)
    prefix, _, name = env_id.strip().rpartition(":")
    if (package := _registrar(name)) and prefix in ("", package):
        return _Id(name, package=package)
    return _Id(name, module=prefix)


def names_user_code(env_id: str) -> bool:
    """Whether making `env_id` imports a module of the user's choosing."""
    return bool(_parse(env_id).module)


def _registrar(name: str) -> str | None:
    return next((key for key, (_, ids) in _REGISTRARS.items() if re.match(ids, name)), None)


def _make(env_id: str, args: dict[str, Any], indices: Indices) -> Any:
    name, library, package, module = _parse(env_id)
    if package and not _ids_called(name):  # or else it may be the user's own
        _register(package)
    found = _LIBRARIES[library](name) if library else _from_module(module, name)
    try:
        if isinstance(found, str):
            return _gymnasium(found, args, indices)
        return construct(found, args, indices)
    except TypeError as error:
        if not args:
            raise
        raise UsageError(f"{env_id} cannot be made with the arguments {args}: {error}") from error
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"{env_id} needs another package: {error}") from error


def _gymnasium(name: str, args: dict[str, Any], indices: Indices) -> Any:
    # The runner checks the contract itself, and Gymnasium's checker refuses several agents.
    make = functools.partial(gymnasium.make, disable_env_checker=True)
    specs = [gymnasium.registry[each] for each in _ids_called(name)]
    spec = max(specs, key=lambda each: each.version or 0)
    if str(spec.entry_point).startswith("ale_py."):
        return make_atari(functools.partial(make, name), args)
    creator = _loaded(name, spec.entry_point)
    if not config_parameter(creator):
        return make(name, **args)
    args = copy.deepcopy(spec.kwargs) | args
    own = {
        key: args.pop(key) for key in ("max_episode_steps", "disable_env_checker") if key in args
    }
    call = functools.partial(make, dataclasses.replace(spec, kwargs={}), **own)
    return construct(creator, args, indices, call)


def _loaded(name: str, entry_point: Any) -> Any:
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (ModuleNotFoundError, gymnasium.error.DependencyNotInstalled) as error:
        for extra in (each for key, each in _EXTRAS.items() if entry_point.startswith(key)):
            raise MissingExtraError(
                f'{name} needs another package. Run pip install "everyturn[{extra}]"'
            ) from error
        raise


def _register(package: str) -> None:
    require(package, _REGISTRARS[package][0])
    if package == "minatar" and not _ids_called("MinAtar/Breakout"):  # its import registers none
        importlib.import_module("minatar.gym").register_envs()


def _from_module(module: str, name: str) -> EnvSource:
    """A function or class of the module, or else the name of a registered Gymnasium id."""
    own: list[str] = []
    if module:
        try:
            imported = importlib.import_module(module)
        except (ModuleNotFoundError, TypeError) as error:
            hint = suggest(module, [*_LIBRARIES, *_REGISTRARS], listed=False)
            raise UsageError(
                f"Cannot import {module!r} for {module}:{name}: {error}. {hint}"
            ) from error
        if callable(getattr(imported, name, None)):
            return getattr(imported, name)
        own = [key for key, value in vars(imported).items() if callable(value)]
        if name not in gymnasium.registry and (ids := _ids_called(name)):
            # It reads like a class that the module lacks, and the id may be anyone's.
            raise UnknownEnvError(
                f"The module {module!r} has no {name!r}. If you mean a Gymnasium id, give its "
                f"version, as in {module}:{ids[-1]}."
            )
    if not _ids_called(name):
        with contextlib.suppress(ImportError):  # ids such as Pong-v4 have no common beginning
            _register("ale_py")
    if not _ids_called(name):
        hint = suggest(name, [*gymnasium.registry, *own], listed=False)
        raise UnknownEnvError(
            f"Unknown environment {name!r}. {hint}{' ' * bool(hint)}An id is "
            "a Gymnasium id, pettingzoo:FAMILY/NAME, module:name, or a name after everyturn:, "
            "openspiel:, pgx:, vmas: or envpool:."
        )
    return name


def _ids_called(name: str) -> list[str]:
    """The registered ids that `name` stands for, with or without its version."""
    return [each for each in gymnasium.registry if name in (each, each.rpartition("-v")[0])]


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
        raise UsageError(f"everyturn has no environment {name!r}. {suggest(name, _GAMES)}")
    return getattr(seams, _GAMES[name])


# By the prefix of an id: from the rest of it to a function that makes the environment.
_LIBRARIES: dict[str, Callable[[str], Callable[..., Any]]] = {
    "everyturn": _own_game,
    "pettingzoo": _pettingzoo,
    "openspiel": lambda name: functools.partial(seams.load_game, name),
    "pgx": lambda name: functools.partial(seams.Pgx, name),
    "vmas": lambda name: functools.partial(seams.Vmas, name),
    "envpool": lambda name: functools.partial(seams.EnvPool, name),
}
