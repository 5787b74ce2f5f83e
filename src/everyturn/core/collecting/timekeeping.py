"""The clocks of environments that report one."""

from typing import Any

import numpy as np

from everyturn.core.envs.tick import CLOCK, ContractError, Tick
from everyturn.core.experience.columns import TIME
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array


class Timekeeper:
    """What each environment's clock showed when its episode began, and at its latest tick."""

    def __init__(self, size: int) -> None:
        self._first, self._latest = np.full((2, size), np.nan)

    def note(self, tick: Tick, beginning: bool) -> None:
        envs, times = tick.envs, np.asarray(tick.times)
        if beginning:
            self._first[envs] = times
        elif True in (backward := (times < self._latest[envs]).tolist()):
            i = backward.index(True)
            problem = f"its clock ran backward, from {self._latest[envs[i]]} to {times[i]}"
            raise ContractError(envs.item(i), None, problem)
        self._latest[envs] = times

    def payments(self, tick: Tick) -> Array:
        """[M, 3]: the place, amount and time of each reward of the tick."""
        if tick.payments is not None:
            return np.array(tick.payments, float).reshape(-1, 3)
        rows, slots = tick.rewards[tick.envs].nonzero()
        envs = tick.envs[rows]
        places = slots * len(self._latest) + envs
        return np.stack([places, tick.rewards[envs, slots], self._latest[envs]], axis=1)

    def stamp(self, log: Log, rows: slice) -> None:
        """Give the time to the `rows` that the latest tick added."""
        log.write_extra(TIME, rows, self._latest[log.rows["order"][rows] >> 32])

    def elapsed(self, envs: Array) -> list[float]:
        """In the episodes that have just ended there. It is NaN for one without a clock."""
        found, self._first[envs] = (self._latest - self._first)[envs], np.nan
        return found.tolist()


def checked_times(given: Any, envs: Array) -> Array:
    """[N], from what the method `clock_time` gave for each of `envs`."""
    try:
        times = np.asarray(given)
        if times.shape == envs.shape and times.dtype.kind in "iuf" and np.isfinite(times).all():
            return times.astype(float)
    except ValueError:
        pass
    if len(envs) > 1:
        return np.concatenate([checked_times([x], envs[i : i + 1]) for i, x in enumerate(given)])
    raise ContractError(envs.item(), None, f"{CLOCK}() is {given[0]!r:.60}, not one finite number")
