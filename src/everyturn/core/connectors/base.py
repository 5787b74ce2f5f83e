"""What the shipped connectors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from everyturn.core.experience.batch import Arrays
from everyturn.core.spaces.layout import Space
from everyturn.errors import UsageError


class Connector(ABC):
    """A transformation of whole batches that a checkpoint can name. Users need not subclass it."""

    lists: tuple[str, ...]  # where it can stand

    def arguments(self) -> dict[str, Any]:
        """The keywords that make an equal connector."""
        return {}

    def setup(self, columns: Mapping[str, Space], action_space: Space) -> None:  # noqa: B027
        """Called before the first batch, with the spaces of the columns that will arrive."""

    @abstractmethod
    def __call__(self, batch: Arrays) -> Arrays: ...

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        return f"{type(self).__name__}({shown})"


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def name_of(code: Any) -> str:
    """The name of a function or class, or of an object's class."""
    return getattr(code, "__name__", None) or type(code).__name__


class EpisodeConnector:
    """The base of `OnEpisodes`, which runs on episode objects before a batch exists."""
