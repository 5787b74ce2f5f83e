"""The learner connector that works on episode objects."""

from collections.abc import Callable, Iterable
from typing import Any

from everyturn.connectors.base import name_of
from everyturn.errors import UsageError
from everyturn.experience.episodes.logs import Episode


class OnEpisodes:
    """Before a batch is made, `fn` maps the list of new chunks to another.

    It may merge or drop steps, and return episodes of length 0. An extra model output named
    "durations" says how many ticks each of the steps took.
    """

    def __init__(self, fn: Callable[[list[Any]], Iterable[Any]]) -> None:
        if not callable(fn):
            raise UsageError(
                f"OnEpisodes takes a function from a list of episodes to another, not {fn!r}."
            )
        self.fn = fn

    def __repr__(self) -> str:
        return f"OnEpisodes({name_of(self.fn)})"

    def __call__(self, chunks: list[Episode]) -> list[Episode]:
        result = self.fn(chunks)
        several = isinstance(result, Iterable) and not isinstance(result, Episode)
        listed: list[Any] = list(result) if several else [None]
        if not all(isinstance(each, Episode) for each in listed):
            raise UsageError(f"{self!r} must return a list of episodes, not {result!r:.80}.")
        return listed
