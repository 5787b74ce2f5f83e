"""Calls an environment's constructor: with keywords, or with one config as RLlib does."""

import contextlib
import dis
import functools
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
    code = _constructor_code(creator)

    def with_config() -> Any:
        config = copied(given | rest)  # it may change that
        if not re.search(rf"type {first.name} (\w*CALL )+dict", code):  # type(config) is dict
            config = EnvConfig(config)
            vars(config).update(indices._asdict())
        return _rendering(call(**keywords | {first.name: config}), rest)

    tests_none = re.search(rf"\b{first.name} (None IS_OP|\w+_NONE)", code)
    if satisfied and [*rest] == ["render_mode"] and (tests_none or first.default) and not given:
        # A video must show the environment that its default config makes.
        return _rendering(construct(creator, keywords, indices, call), rest)
    if rest or not satisfied:
        return with_config()
    # Keywords alone would do. They come first wherever a config could mean something else.
    is_dict = first.annotation in (first.empty, Any) or _DICT_TYPE.search(str(first.annotation))
    alone = is_dict and len(parameters) == 1 and not args
    calls: list[Callable[[], Any]] = [functools.partial(call, **args), with_config]
    replaceable = first.name in args or not first.default
    expects = "EnvContext" in str(first.annotation) or _reads_indices(creator)
    if replaceable and (expects or (alone and not tests_none)):
        calls.reverse()
    try:
        return calls[0]()
    except Exception as error:
        lacks_key = isinstance(error, KeyError) and isinstance(next(iter(error.args), 0), str)
        if expects and calls[0] is with_config and not lacks_key:
            raise  # it may fail for this copy alone, which must not become another environment
        with contextlib.suppress(Exception):
            return calls[1]()
        raise


def _rendering(env: Any, config: Mapping[str, Any]) -> Any:
    """Most configs have no key for the render mode, and Gymnasium's classes read the attribute."""
    if "render_mode" in config and getattr(env, "render_mode", "") is None:
        getattr(env, "unwrapped", env).render_mode = config["render_mode"]
    return env


def _functions(creator: Callable[..., Any]) -> list[Any]:
    """A function itself, or the methods of a class and its bases."""
    creator = creator.func if isinstance(creator, functools.partial) else creator
    found = [each for base in getattr(creator, "__mro__", ()) for each in vars(base).values()]
    return [inspect.unwrap(each) for each in found or [creator] if inspect.isfunction(each)]


def _reads_indices(creator: Callable[..., Any]) -> bool:
    codes = [each.__code__ for each in _functions(creator)]
    return any({"worker_index", "vector_index"} & {*x.co_names, *x.co_consts} for x in codes)


def _constructor_code(creator: Callable[..., Any]) -> str:
    """Its bytecode as words. Unlike its source, that is at hand in every process."""
    return " ".join(
        str(step.argval) if step.opname.startswith("LOAD") else step.opname
        for each in _functions(creator)
        if each.__name__ == "__init__" or not isinstance(creator, type)
        for step in dis.get_instructions(each)
    )
