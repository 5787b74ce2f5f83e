"""The record of `Trainer.call_envs`, from which a new environment catches up."""

import copy
import warnings
from typing import Any

from everyturn.envs.methods import MethodCall
from everyturn.sampling.source import Source

_MOST_DESCRIBED = 8  # calls of one method


class EnvCalls:
    """A checkpoint keeps only a description, since loading never runs what a file names."""

    def __init__(self) -> None:
        self._made: list[MethodCall] = []
        self._is_method: dict[str, bool] = {}
        self._described: dict[str, list[str]] = {}  # the latest calls of each method
        self._lost: dict[str, list[str]] = {}  # those of a stored run that were not made again

    def make(self, source: Source, call: MethodCall) -> list[Any]:
        kept, name = copy.deepcopy(call)._replace(purpose="catch up"), call.name
        answers = source.call(call)
        if name not in self._is_method:
            self._is_method[name] = any(source.call(MethodCall(name, (), {}, "ask")))
        if self._is_method[name]:
            self._made.append(kept)
            source.remember(kept)
            earlier = [] if self._lost.pop(name, None) else self._described.get(name, [])
            self._described[name] = [*earlier, str(call)][-_MOST_DESCRIBED:]
        return answers

    def repeat(self, source: Source) -> None:
        for call in self._made:
            source.call(call)
            source.remember(call)

    def warn_of_lost(self) -> None:
        if lost := ", ".join(each for calls in self._lost.values() for each in calls):
            self._lost = {}
            warnings.warn(
                f"Before it was saved, this run made {lost}. Its environments are new and know "
                "nothing of that, so training goes on without it. To go on where they were, make "
                "these calls between load() and train().",
                stacklevel=3,
            )

    def get_state(self) -> dict[str, list[str]]:
        return dict(self._described)

    def set_state(self, state: dict[str, list[str]]) -> None:
        self._described, self._lost = dict(state), dict(state)
