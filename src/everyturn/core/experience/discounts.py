"""How much less a reward weighs the later it comes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.experience.columns import ELAPSED, TIME
from everyturn.core.experience.log import Log
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError, suggest

_WAYS = ("own_step", "env_step", "time")
MOST_HORIZONS = 500.0  # that a step counts as, so that its weight can still be divided by
_NO_TIMES = np.zeros(0)
_NO_CLOCK = (
    'discount_by="time" needs a clock, but {} has none. Give the environment a method '
    "clock_time(), or pass time= to sim.act. A dataset needs the times of its steps, and an "
    "OnEpisodes connector must keep the episodes that it is given."
)


class Discount(NamedTuple):
    """`gamma` for each step, or if `by_tick` for each tick; or else the clock's `horizon`."""

    gamma: float = 1.0
    by_tick: bool = False
    horizon: float = 0.0

    @staticmethod
    def of(gamma: float, discount_by: str, horizon: float | None = None) -> "Discount":
        if discount_by not in _WAYS:
            raise UsageError(f"Unknown discount_by={discount_by!r}. {suggest(discount_by, _WAYS)}")
        if discount_by != "time":
            return Discount(float(gamma), discount_by == "env_step")
        if not horizon:
            raise UsageError(
                'discount_by="time" needs horizon=, in the units of the clock. A reward that lies '
                "so far ahead weighs 1/e."
            )
        return Discount(horizon=float(horizon))

    def times_in(self, log: Log) -> Array:
        """The log's column of times if it discounts by those, and else an empty one."""
        if self.horizon and TIME not in log.extras:
            raise UsageError(_NO_CLOCK.format("this experience"))
        return log.extras[TIME] if self.horizon else _NO_TIMES

    def require_clock(self, log: Log, steps: Array) -> None:
        """If it discounts by time, each of `steps` must have a start and a later or equal end."""
        if self.horizon and len(steps):
            times = log.extras.get(TIME, np.full(log.size, np.nan))
            for step in steps[~(times[log.next[steps]] >= times[steps])]:
                which = f"step {log.t[step]} of agent {log.agent_id(step)!r}"
                start, end = times[step], times[log.next[step]]
                if end < start:
                    raise UsageError(f"The clock runs backward in {which}, from {start} to {end}.")
                raise UsageError(_NO_CLOCK.format(which))

    def weights(self, elapsed: Array) -> Array:
        """Of what lies so far ahead on the clock."""
        return np.exp(-np.minimum(np.asarray(elapsed, float) / self.horizon, MOST_HORIZONS))

    def after(self, steps: Mapping[str, Any]) -> Array:
        """The factor for what follows each single step of a batch."""
        going_on = np.logical_not(steps["terminateds"])
        if self.horizon:
            return going_on * self.weights(steps[ELAPSED])
        return going_on * self.gamma ** (steps["durations"] if self.by_tick else 1)


UNDISCOUNTED = Discount()
