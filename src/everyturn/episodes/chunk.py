"""What the two episode classes have in common."""

import copy
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

Bounds = slice  # the classes have a method of that name


class Chunk:
    is_terminated: bool
    is_truncated: bool

    def __init__(self, id_: str | None) -> None:
        self.id_ = uuid.uuid4().hex if id_ is None else id_
        self.custom_data: dict[Any, Any] = {}
        self.is_numpy = False
        self._began = self._latest = time.time()

    def __len__(self) -> int:
        raise NotImplementedError

    def slice(self, slice_: Bounds, *, len_lookback_buffer: int | None = None) -> Self:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("An episode is not iterable. Use its getters.")

    def _where(self) -> str:
        """Who and when, for errors."""
        raise NotImplementedError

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

    def _logs(self) -> Any:
        from everyturn.episodes.logs import to_logs

        return to_logs(self)

    def _clone(self) -> Self:
        raise NotImplementedError

    def _shell(self) -> Self:
        """A copy that still shares the steps."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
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

    def _require_successor(self, other: Any, mine: int, theirs: int) -> None:
        self._require(other.id_ == self.id_, f"cannot append the other episode {other.id_!r}")
        self._require(not self.is_done, "it is done, so nothing can be appended")
        self._require(mine == theirs, f"cannot append a chunk that starts at timestep {theirs}")

    def _absorb(self, other: "Chunk") -> None:
        self.custom_data.update(copy.deepcopy(other.custom_data))
        self._latest += other.get_duration_s()
