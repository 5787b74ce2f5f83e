"""What the two episode classes have in common."""

import copy
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from everyturn.core.experience.log import Log
from everyturn.errors import UsageError
from everyturn.parts.episodes.records import records_in, to_logs

Bounds = slice  # the classes have a method of that name


class Chunk:
    is_terminated: bool
    is_truncated: bool
    _auto_lookback = False  # whether the constructor took steps as lookback only by default

    def __init__(self, id_: str | None) -> None:
        self.id_ = uuid.uuid4().hex if id_ is None else id_
        self.custom_data: dict[Any, Any] = {}
        self.is_numpy = False
        self._began = self._latest = time.time()

    # Each class defines these. `_where` says who and when, for errors.
    __len__: Callable[[], int]
    slice: Callable[..., Self]
    _where: Callable[[], str]
    _clone: Callable[[], Self]

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("An episode is not iterable. Use its getters.")

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    def env_steps(self) -> int:
        return len(self)

    def get_duration_s(self) -> float:
        """Seconds from the chunk's start to its latest step."""
        return self._latest - self._began

    def __getitem__(self, item: Bounds) -> Self:
        if not isinstance(item, Bounds):
            raise NotImplementedError(f"An episode takes slices, such as [1:3], not [{item!r}].")
        return self.slice(item)

    def get_state(self) -> dict[str, Any]:
        """A picklable copy of everything, for `from_state`."""
        return vars(self._clone())

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        episode = cls.__new__(cls)
        vars(episode).update(state)
        return episode._clone()

    def _logs(self) -> list[Log]:
        return to_logs(records_in(self))

    def _successor(self, lookback: Any) -> Self:
        lookback = self._lookback(lookback)
        successor = self.slice(Bounds(len(self), None), len_lookback_buffer=lookback)
        successor._began = successor._latest = time.time()
        return successor

    def _shell(self) -> Self:
        """A copy that still shares the steps."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        other._auto_lookback = self._auto_lookback and not len(self)
        other.custom_data = copy.deepcopy(self.custom_data) if self.custom_data else {}
        return other

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._where()}: {problem}.")

    def _require(self, condition: Any, problem: str) -> None:
        """Not for a formatted `problem` at every step: formatting costs more than the step."""
        if not condition:
            raise self._error(problem)

    def _reward(self, value: Any, agent: Any = None) -> float:
        if isinstance(value, float):
            return float(value)
        array = np.asarray(value, object)
        if array.size != 1 or not hasattr(array.item(), "__float__"):
            whose = "" if agent is None else f" of agent {agent!r}"
            raise self._error(f"the reward{whose} must be one number, not {value!r:.60}")
        return float(array.item())

    def _lookback(self, steps: Any) -> int:
        if not (isinstance(steps, (int, np.integer)) and steps >= 0):
            raise self._error(f"len_lookback_buffer must be a whole number from 0, not {steps!r}")
        return int(steps)

    def _given_lookback(self, lookback: Any, observations: int, lists: Mapping[str, Any]) -> int:
        """Check the lengths of a constructor's `lists`, and return how many steps are lookback."""
        steps = max(observations - 1, 0)
        for name, items in lists.items():
            if len(items) != (observations if name == "infos" else steps):
                raise self._error(f"{observations} observations do not fit the number of {name}")
        self._auto_lookback = lookback == "auto" and steps > 0
        return steps if lookback == "auto" else min(self._lookback(lookback), steps)

    def _require_steps(self) -> None:
        """Before the chunk's steps are read for a batch, a buffer or a dataset."""
        if self._auto_lookback and not len(self):
            raise UsageError(
                f"Episode {self.id_!r} has no steps: with the default len_lookback_buffer="
                '"auto", all the steps that its constructor got are lookback. Pass '
                "len_lookback_buffer=0 to build an episode from lists."
            )

    def _require_successor(self, other: Any, mine: int, theirs: int) -> None:
        self._require(other.id_ == self.id_, f"cannot append the other episode {other.id_!r}")
        self._require(not self.is_done, "it is done, so nothing can be appended")
        self._require(mine == theirs, f"cannot append a chunk that starts at timestep {theirs}")

    def _absorb(self, other: "Chunk") -> None:
        self.custom_data.update(copy.deepcopy(other.custom_data))
        self._latest += other.get_duration_s()
