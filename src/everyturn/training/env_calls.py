"""The record of `Trainer.call_envs`, from which a new environment catches up."""

import copy
import warnings
from typing import Any

from everyturn.envs.methods import MethodCall
from everyturn.sampling.source import Source


class EnvCalls:
    """A checkpoint keeps only a description, since loading never runs what a file names."""

    def __init__(self) -> None:
        self.made: list[MethodCall] = []
        self._changes: dict[str, str] = {}  # the latest call of each method that may set something
        self._lost: dict[str, str] = {}  # those of a stored run that have not been made again

    def make(self, source: Source, call: MethodCall) -> list[Any]:
        kept = copy.deepcopy(call)
        answers = source.call(call)
        self.made.append(kept)
        self._lost.pop(call.name, None)
        if call.args or call.kwargs or all(each is None for each in answers):
            shown = [f"{each!r:.60}" for each in (call.name, *call.args)]
            shown += [f"{key}={each!r:.60}" for key, each in call.kwargs.items()]
            self._changes[call.name] = f"call_envs({', '.join(shown)})"
        return answers

    def warn_of_lost(self) -> None:
        if lost := ", ".join(self._lost.values()):
            self._lost = {}
            warnings.warn(
                f"Before it was saved, this run made {lost}. Its environments are new and know "
                "nothing of that. To go on where they were, call it again before train().",
                stacklevel=3,
            )

    def get_state(self) -> dict[str, str]:
        return dict(self._changes)

    def set_state(self, state: dict[str, str]) -> None:
        self._changes, self._lost = dict(state), dict(state)
