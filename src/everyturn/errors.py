"""Errors that name a user's mistake. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from types import ModuleType


class UsageError(ValueError):
    """A `ValueError` whose message names the cause.

    The cause is a bad setting or call, a damaged file, a missing extra, or an environment that
    breaks its contract.
    """


class EnvError(UsageError):
    """An environment broke its contract."""


class MissingExtraError(UsageError, ImportError):
    """An optional dependency is not installed."""


def suggest(name: object, known: Iterable[object], listed: bool = True) -> str:
    """A sentence that offers the known names nearest to `name`, or else, if `listed`, all."""
    names = {str(each).lower(): str(each) for each in known}
    nearest = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.6)
    if nearest:
        return f"Did you mean {' or '.join(repr(names[each]) for each in nearest)}?"
    if not listed:
        return ""
    shown = sorted(names.values())
    return f"Valid names: {', '.join(shown[:30]) or 'none'}{', ...' if len(shown) > 30 else ''}."


@contextmanager
def noted(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed. Run pip install "everyturn[{extra}]"'
        ) from error


def whole_number(name: str, value: object, least: int = 0) -> int:
    """`value` as an int, checked. Floats such as 1e5 count."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
