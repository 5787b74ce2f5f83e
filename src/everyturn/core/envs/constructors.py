"""Calls an environment's constructor: with keywords, or with one config as RLlib does."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from everyturn.core.spaces.layout import copied

_NAMES = re.compile(r"(\w*_|env)?(config|conf|cfg|ctx)(_dict)?|env_context")
# An optional parameter with one of these names is more often a keyword.
_REQUIRED_NAMES = re.compile(r"\w*(config|cfg|context|params|settings|options|args)|c|_+")
_DICT_TYPE = re.compile(r"[dD]ict|Mapping|EnvContext")


class Indices(NamedTuple):
    """Which copy of an environment this is. Workers count from 1, and 0 is the main process."""

    worker_index: int = 0
    vector_index: int = 0
    num_workers: int = 0


class EnvConfig(dict[str, Any]):
    """A dict that has the fields of `Indices` as attributes."""

    remote = False  # RLlib's flag for an environment that is a Ray actor of its own


def config_parameter(creator: Callable[..., Any]) -> inspect.Parameter | None:
    """The first parameter of `creator`, if its name or type marks it as a config."""
    try:
        first, *_ = inspect.signature(creator).parameters.values()
    except (TypeError, ValueError):  # no signature, or no parameter
        return None
    marked = _NAMES.fullmatch(first.name)
    if first.default is first.empty:
        typed = _DICT_TYPE.search(str(first.annotation))
        marked = marked or typed or _REQUIRED_NAMES.fullmatch(first.name)
    elif not isinstance(first.default, Mapping | None) and repr(first.default) != "<factory>":
        return None
    return first if marked and first.kind is first.POSITIONAL_OR_KEYWORD else None


def construct(
    creator: Callable[..., Any],
    args: Mapping[str, Any],
    indices: Indices,
    call: Callable[..., Any] | None = None,
) -> Any:
    """A new environment. `call` takes the keywords in place of `creator`, and passes them on.

    If `creator` takes a config, that holds the `args` for which it has no keyword.
    """
    call, first = call or creator, config_parameter(creator)
    if first is None or type(given := args.get(first.name, {})) is not dict:
        try:
            return call(**args)
        except TypeError as error:
            if re.search("unexpected keyword|required positional", str(error)):
                error.add_note(
                    "Check the names in env_args. To get them as one dict, name the first "
                    "parameter config."
                )
            raise
    parameters = inspect.signature(creator).parameters
    satisfied = first.name in args or first.default is not first.empty
    takes_any = satisfied and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    keywords = {key: each for key, each in args.items() if key in parameters or takes_any}
    rest = {key: each for key, each in args.items() if key not in keywords}
    unasked = first.name not in args and rest.keys() <= {"render_mode"}
    if unasked and _keeps_default(first, len(parameters)):  # in a video too
        return _rendering(call(**keywords), rest)
    config = EnvConfig(copied(given | rest))  # the environment may change it
    vars(config).update(indices._asdict())
    try:
        return _rendering(call(**keywords | {first.name: config}), rest)
    except Exception as error:
        if first.default is None and not config:
            error.add_note(
                f"{first.name} was an empty dict. To leave it at its default, give "
                f"env_args={{{first.name!r}: None}}."
            )
        raise


def _keeps_default(config: inspect.Parameter, parameters: int) -> bool:
    """Whether an empty config is left out. RLlib's `(config=None)` expects one all the same."""
    if config.default is config.empty or "EnvContext" in str(config.annotation):
        return False
    untyped = config.annotation in (config.empty, Any, "Any")
    is_dict = untyped or _DICT_TYPE.search(str(config.annotation))
    return bool(config.default) or parameters > 1 or not is_dict


def _rendering(env: Any, config: Mapping[str, Any]) -> Any:
    """Most configs have no key for the render mode, and Gymnasium's classes read the attribute."""
    if "render_mode" in config and getattr(env, "render_mode", "") is None:
        getattr(env, "unwrapped", env).render_mode = config["render_mode"]
    return env
