"""The record of `Trainer.call_envs`, from which a new environment catches up."""

import functools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from everyturn.core.collecting.source import Source
from everyturn.core.envs.methods import MethodCall
from everyturn.errors import UsageError

_READERS = ("get_wrapper_attr", "has_wrapper_attr")  # of Gymnasium, which change nothing
_MOST_DESCRIBED = 8  # calls of one method
_MOST_BYTES = 2**22  # of arguments in memory; more move to a temporary file


class EnvCalls:
    """A checkpoint keeps only a description, since loading never runs what a file names.

    `on_change` is told of each call that may have changed the task.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change, self._journal = on_change, _Journal()
        self._made: list[Callable[[], MethodCall]] = []
        self._is_method: dict[str, bool] = {}
        self._described: dict[str, list[str]] = {}  # the latest calls of each method
        self._lost: dict[str, list[str]] = {}  # those of a stored run that were not made again

    def make(self, source: Source, call: MethodCall) -> list[Any]:
        if call.name in _READERS:
            return source.call(call)
        if call.name not in self._is_method:
            self._is_method[call.name] = any(source.call(MethodCall(call.name, (), {}, "ask")))
        if not self._is_method[call.name]:
            return source.call(call)
        kept = self._journal.add(call._replace(purpose="catch up"))  # the call may change its input
        subject, text, answers = _subject(call), str(call), source.call(call)
        self._made.append(kept)
        source.remember(kept)
        lost = self._lost.pop(subject, None) or self._lost.pop(call.name, None)
        earlier = self._described.get(subject, [])
        self._described[subject] = [*earlier, text][-_MOST_DESCRIBED:]
        if not (lost and lost[-1] == text):
            self._on_change()
        return answers

    def made(self) -> Iterator[MethodCall]:
        return (kept() for kept in self._made)

    def repeat(self, source: Source) -> None:
        for kept in self._made:
            source.call(kept())
            source.remember(kept)

    def require_made_again(self) -> None:
        if lost := ", ".join(each for calls in self._lost.values() for each in calls):
            raise UsageError(
                f"Before it was saved, this run made {lost}. Its environments are new and know "
                "nothing of that. Call each of these methods again between load() and train(). To "
                "go on without them, load with forget_calls=True (--set forget_calls=true)."
            )

    def forget(self) -> None:
        if self._lost:
            self._lost = {}
            self._on_change()

    def get_state(self) -> dict[str, list[str]]:
        return self._lost | self._described

    def set_state(self, state: dict[str, list[str]]) -> None:
        self._lost = dict(state)


def _subject(call: MethodCall) -> str:
    """What a call sets. Gymnasium has one method for all attributes."""
    if call.name == "set_wrapper_attr":
        return f"{call.name} {next(iter(call.args), call.kwargs.get('name'))}"
    return call.name


class _Journal:
    """Copies of calls, in a private temporary file. No call is known to outdate an earlier one."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._code: dict[int, Any] = {}  # functions and classes, which may have no importable name

    def add(self, call: MethodCall) -> Callable[[], MethodCall]:
        """Returns a function that reads the copy."""
        place, code = self._file.seek(0, os.SEEK_END), self._code

        class Writer(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if isinstance(value, FunctionType | type):
                    code[id(value)] = value
                    return id(value)
                return None

        try:
            Writer(self._file).dump(call)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UsageError(
                f"An environment that is replaced must get the call of {call.name} again, so its "
                f"arguments must be values that can be copied: {error}."
            ) from None
        return functools.partial(self._read, place)

    def _read(self, place: int) -> MethodCall:
        code = self._code

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return code[key]

        self._file.seek(place)
        call: MethodCall = Reader(self._file).load()
        return call
