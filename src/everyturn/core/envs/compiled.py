"""The mark of a class that is one copy of an environment or a game, for Numba to compile."""

import abc
import copy
from typing import Any, TypeVar

import numpy as np

from everyturn.core.envs.game import Game
from everyturn.errors import UsageError

Class = TypeVar("Class", bound=type)
_MARK = "_everyturn_compiled"


def compiled(cls: Class) -> Class:
    """Mark a class as a [compiled simulator](simulators.md): an environment, or an `et.Game`.

    Its annotated fields are its state. The class stays an ordinary one, and is compiled when it is
    first given as an environment. Its subclasses are compiled too.
    """
    if not isinstance(cls, type):
        raise UsageError(f"@et.compiled goes on a class, not on {cls!r:.60}.")
    setattr(cls, _MARK, True)
    if issubclass(cls, Game):
        if hasattr(cls, "observe") and cls.observation is Game.observation:
            cls.observation = filled_observation  # type: ignore[method-assign]
        if cls.copy is Game.copy:
            cls.copy = _copied  # type: ignore[method-assign]
        abc.update_abstractmethods(cls)
    return cls


def is_compiled(env: Any) -> bool:
    return getattr(type(env), _MARK, False)


def filled_observation(self: Any) -> Any:
    self.observe(out := np.zeros(self.observation_space.shape, self.observation_space.dtype))
    return out


def _copied(self: Any) -> Any:
    """Only the annotated fields can change, so the copies share all else."""
    other = copy.copy(self)
    for cls in type(self).__mro__:
        for name in getattr(cls, "__annotations__", ()):
            if isinstance(value := getattr(self, name, None), np.ndarray):
                setattr(other, name, value.copy())
    return other
