"""Settings as plain data, the way checkpoints and config files hold them.

The user's own code is stored by its name alone, as a `UserCode`, and never imported.
"""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core import seams
from everyturn.core.connectors import actions, observations, rewards
from everyturn.core.connectors.base import Connector, name_of
from everyturn.core.experience.views import View
from everyturn.core.learning.algorithm import Algorithm
from everyturn.core.policies.matchmaker import Matchmaker
from everyturn.core.settings import Settings, fixed_settings
from everyturn.core.storage.codec import INHERITED, USER_CODE, UserCode
from everyturn.errors import UsageError, suggest

# By the name in a config or a checkpoint, the name of the class.
ALGORITHMS = {
    x.lower(): x for x in ("PPO", "APPO", "DQN", "SAC", "BC", "IQL", "AlphaZero", "QMIX", "MMD")
}
CONNECTORS: dict[str, type[Connector]] = {
    each.__name__: each
    for each in (
        observations.DropObservations,
        observations.FlattenObservations,
        observations.NormalizeObservations,
        rewards.ClipRewards,
        rewards.NormalizeRewards,
        actions.ClipActions,
        actions.FlattenActions,
        actions.RescaleActions,
    )
}


def is_builtin(kind: type) -> bool:
    return kind.__module__.startswith("everyturn.")


def plain(value: Any) -> Any:
    if isinstance(value, Algorithm):
        shipped = is_builtin(type(value))
        name = type(value).__name__
        settings = plain(dict(value))
        return {"algo": name.lower()} | settings if shipped else code_named(name, settings)
    if isinstance(value, UserCode):
        return value
    if isinstance(value, Matchmaker):
        kind = type(value)
        return plain(value._described()) if is_builtin(kind) else code_named(kind.__name__)
    if isinstance(value, Settings):
        return plain(dict(value))
    if isinstance(value, View):
        return plain(dataclasses.asdict(value))
    if type(value) in CONNECTORS.values():
        return {"connector": name_of(value), **plain(value.arguments())}
    if isinstance(value, Mapping) and not code_in([plain(key) for key in value]):
        return {key: plain(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, np.generic | os.PathLike):
        return value.item() if isinstance(value, np.generic) else os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):  # an enum would lose its class
        return value
    return code_named(name_of(value))


def plain_arguments(value: Any) -> Any:
    """`plain`, for what the user's code gets back. So a path stays a path."""
    form = plain(value)
    if type(form) is dict and isinstance(value, Mapping):
        return {key: plain_arguments(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain_arguments, value))
    return value if isinstance(value, Path) else form


def code_named(name: str, settings: Mapping[str, Any] = {}) -> UserCode:
    return UserCode({USER_CODE: name, **settings})


def storable(agent: Any) -> Any:
    """An id as a checkpoint keeps it. One of the user's own class is known by its text."""
    if type(agent) in (str, int):
        return agent
    return str(agent) if code_in(form := plain(agent)) else form


def code_in(value: Any) -> list[str]:
    """The names of the user's code in a plain value."""
    if isinstance(value, UserCode):
        return [value[USER_CODE]]
    if isinstance(value, Mapping):
        return code_in(list(value.values()))
    return (
        [name for part in value for name in code_in(part)]
        if isinstance(value, list | tuple)
        else []
    )


def with_code(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings under those `given` now, which must replace any code of the user's."""
    settings = {**stored, **{name: each for name, each in given.items() if each is not None}}
    missing = {name: found for name, each in settings.items() if (found := code_in(each))}
    if missing:
        used = ", ".join(f"{name} ({', '.join(found)})" for name, found in missing.items())
        ways = {"env": "--env MODULE:NAME", "algorithm": "--set algorithm=MODULE:CLASS"}
        flags = " ".join(ways.get(name, f"--set {name}=...") for name in missing)
        raise UsageError(
            f"This run was made with your own {used}. Loading never imports code that a file "
            f"names, so pass {'=, '.join(missing)}= again (on the command line: {flags})."
        )
    return settings


def with_class(stored: Any, given: Any) -> Any:
    """A stored algorithm under the one `given` now. A class gets the settings stored for it.

    An object gets those that it leaves out and the weights depend on, since defaults may change.
    """
    if isinstance(given, Algorithm) and isinstance(stored, Mapping):
        form = with_class(stored, type(given))
        if form.get("algo") in (type(given), type(given).__name__.lower()):
            names = {*fixed_settings(type(given))} & form.keys() - given.model_fields_set
            return given._with({x: form[x] for x in names if not code_in(form[x])})
    if not isinstance(given, type):
        return stored if given is None else given
    if not (isinstance(stored, UserCode) and stored[USER_CODE] == given.__name__):
        return stored
    found = {"algo": given}
    for name, settings in stored.get(INHERITED, {}).items():
        found |= settings if issubclass(given, class_of(name)) else {}
    return found | {name: x for name, x in stored.items() if name not in (USER_CODE, INHERITED)}


def require_class_used(stored: Any, given: Any) -> None:
    if isinstance(given, type) and given.__name__ not in code_in(stored):
        raise UsageError(
            f"The run has no algorithm of your class {given.__name__}. To use it in place of the "
            f"stored one, give it with its settings: algorithm={given.__name__}(...)."
        )


def is_algorithm(form: Any) -> bool:
    if isinstance(form, Mapping):
        # In a dict by policy, one may be called "algo".
        name = form.get("algo")
        return isinstance(name, str | type) and not any(map(_is_player, form.values()))
    return isinstance(form, Algorithm) or (isinstance(form, str) and form.lower() in ALGORITHMS)


def _is_player(value: Any) -> bool:
    return isinstance(value, Algorithm) or (isinstance(value, Mapping) and is_algorithm(value))


def class_of(name: Any) -> type[Algorithm]:
    if isinstance(name, type) and issubclass(name, Algorithm):
        return name
    if not isinstance(name, str):
        raise UsageError(f"The algorithm is an object such as et.PPO(), not {name!r:.80}.")
    if name.lower() not in ALGORITHMS:
        raise UsageError(f"Unknown algorithm {name!r}. {suggest(name, ALGORITHMS)}")
    return getattr(seams, ALGORITHMS[name.lower()])


def algorithm_of(form: Any) -> Algorithm:
    """From an algorithm, its name, or a dict of `algo` and settings."""
    if isinstance(form, Algorithm):
        return form
    if isinstance(form, type):
        raise UsageError(f"The algorithm is an object such as et.PPO(), not {form!r:.80}.")
    settings = dict(form) if isinstance(form, Mapping) else {"algo": form}
    return class_of(settings.pop("algo", "ppo"))(**settings)


def views_of(forms: Any) -> dict[str, View]:
    """From views, or dicts of their arguments."""
    if not isinstance(forms or {}, Mapping):
        raise UsageError(f"views must be a dict of names and et.View objects, not {forms!r:.80}.")
    views, known = {}, [field.name for field in dataclasses.fields(View)]
    for name, form in (forms or {}).items():
        if not isinstance(form, View | Mapping):
            raise UsageError(f"View {name!r} must be an et.View, not {form!r:.80}.")
        for key in () if isinstance(form, View) else form.keys() - set(known):
            raise UsageError(f"View {name!r} has no setting {key!r}. {suggest(key, known)}")
        views[name] = form if isinstance(form, View) else View(**form)
    return views


def connectors_of(forms: Any) -> list[Any]:
    """From connectors, the names of shipped ones, or dicts of `connector` and arguments."""
    found = []
    for form in forms if isinstance(forms, list | tuple) else [forms] * (forms is not None):
        if isinstance(form, str | Mapping):
            arguments = {"connector": form} if isinstance(form, str) else dict(form)
            name = str(arguments.pop("connector", None))
            if name not in CONNECTORS:
                raise UsageError(f"Unknown connector {name!r}. {suggest(name, CONNECTORS)}")
            try:
                form = CONNECTORS[name](**arguments)
            except TypeError as error:
                raise UsageError(f"{name} cannot take {arguments}: {error}") from None
        found.append(form)
    return found
