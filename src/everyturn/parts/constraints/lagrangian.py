"""The trainer's side: when the multipliers move, and when the served policy is checked.

The steps of training are free and plenty, so they steer. But they explore, so episodes of the
served policy correct the aim now and then, and only those say whether a bound is kept.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from everyturn.core.policies.builder import PolicyBuilder
from everyturn.core.samplers.replay import Replay
from everyturn.core.samplers.rollouts import Rollouts
from everyturn.core.training.env_calls import EnvCalls
from everyturn.core.training.metrics import Metrics
from everyturn.core.training.settings import RunSettings
from everyturn.errors import UsageError
from everyturn.parts.constraints.checks import FEWEST, Checks
from everyturn.parts.constraints.multiplier import Multiplier
from everyturn.parts.constraints.pricing import Price, Tally
from everyturn.parts.evaluation.bounds import Bound, Totals, bounds_of

_SHORTEST, _LONGEST, _WINDOWS_IN_RUN = 256, 2**20, 50  # a window is a fiftieth of the run so far
_WINDOWS_PER_CHECK = 5
_USUAL = 100  # episodes in the last check of a call that was as long
_UNCHECKED = {"mean": None, "interval": None, "kept": None, "ever_kept": False, "env_steps": None}


class Lagrangian:
    """`prices` are for the next round."""

    def __init__(self, env: Any, builder: PolicyBuilder, metrics: Metrics, calls: EnvCalls) -> None:
        settings = cast(RunSettings, builder.settings)
        _require_possible(builder, settings)
        self._metrics, self._checks = metrics, Checks(env, builder, metrics, calls)
        self._bounds = bounds_of(settings.constraints)
        self._multipliers = {each.key: Multiplier() for each in self._bounds}
        self._found = {each.key: each.described() | _UNCHECKED for each in self._bounds}
        self._window: list[Tally] = []
        # Nothing answers to a price before the first update.
        self._start = max(getattr(each, "learning_starts", 0) for each in builder.data.values())
        self._length = 0.0  # of an agent's episodes in training; 0 until one has ended
        self._checked = self._windows = 0  # the step of the last regular check, and windows since
        self._began, self._ended = 0, -1  # the steps at which calls of `train` last did
        self._set_prices()

    def _set_prices(self) -> None:
        """A mean over steps is kept by the sum of the excesses, however long the episodes are."""
        self.prices = [
            Price(x.key, self._multipliers[x.key].value, 0.0 if x.per_episode else x.most)
            for x in self._bounds
        ]

    def begin(self) -> None:
        """For a call of `train`."""
        self._began = self._metrics.env_steps
        self._checks.try_once(self._bounds)

    def count(self, tallies: Sequence[Tally]) -> None:
        """Take in the steps of a round."""
        now = self._metrics.env_steps
        self._window += [each for each in tallies if len(each.rewards) and now > self._start]
        span = min(max(self._start // _WINDOWS_IN_RUN, _SHORTEST), _LONGEST)
        if self._window and now >= self._start + span:
            self._learn(Tally(*map(np.concatenate, zip(*self._window, strict=True))))
            self._window, self._start, self._windows = [], now, self._windows + 1

    def _learn(self, steps: Tally) -> None:
        if len(steps.lengths):
            share = 0.4 if self._length else 1
            self._length += share * (float(steps.lengths.mean()) - self._length)
        for bound, numbers in zip(self._bounds, steps.numbers.T, strict=True):
            if length := self._steps_in(bound):
                self._multipliers[bound.key].learn(numbers, steps.rewards, bound.most / length)
        self._set_prices()

    def _steps_in(self, bound: Bound) -> float:
        """The multipliers work with means over steps."""
        return self._length if bound.per_episode else 1

    def check_is_due(self) -> bool:
        """Even the smallest check then takes at most half as many steps as training did."""
        if self._windows < _WINDOWS_PER_CHECK or not all(map(self._steps_in, self._bounds)):
            return False
        return self._metrics.env_steps - self._checked >= 2 * FEWEST * self._checks.length()

    def check(self, last: bool) -> dict[str, dict[str, Any]]:
        """Make any check that is due, and return `report`. `last` says that `train` ends here.

        The last check only watches, so that the length of a call changes nothing.
        """
        now = self._metrics.env_steps
        if self.check_is_due():
            totals = self._played((now - self._checked) / 4, "check")
            for bound, values in zip(self._bounds, totals.values(), strict=True):
                length, multiplier = self._steps_in(bound), self._multipliers[bound.key]
                multiplier.calibrate(values / length, totals.steps(), bound.most / length)
            self._checked, self._windows = now, 0
        if last and self._ended != now:
            trained, usual = now - self._began, _USUAL * self._checks.length()
            self._played(max(trained / 4, min(trained, usual)), "last check")
            self._ended = now
        return self.report()

    def _played(self, steps: float, purpose: str) -> Totals:
        totals, now = self._checks.play(self._bounds, steps, purpose), self._metrics.env_steps
        for key, found in totals.report().items():
            ever_kept = found["kept"] or self._found[key]["ever_kept"]
            self._found[key] = found | {"ever_kept": ever_kept, "env_steps": now}
        return totals

    def report(self) -> dict[str, dict[str, Any]]:
        """What the latest check found, and the multipliers, by key."""
        return {k: x | {"multiplier": self._multipliers[k].value} for k, x in self._found.items()}

    def get_state(self) -> dict[str, Any]:
        return {
            "multipliers": {key: dataclasses.asdict(x) for key, x in self._multipliers.items()},
            "found": dict(self._found),
            "clocks": [self._start, self._length, self._checked, self._windows],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Under another bound, only the price carries over."""
        self._start, self._length, self._checked, self._windows = state["clocks"]
        for bound in (each for each in self._bounds if each.key in state["found"]):
            old, found = Multiplier(**state["multipliers"][bound.key]), state["found"][bound.key]
            if bound.described().items() <= found.items():
                self._multipliers[bound.key], self._found[bound.key] = old, found
            else:
                self._multipliers[bound.key] = Multiplier(old.value, old.integral, old.first)
        self._set_prices()


def _require_possible(builder: PolicyBuilder, settings: RunSettings) -> None:
    samplers = builder.data.values()
    views = [x for name in builder.algorithms for x in builder._recipe(name).views.values()]
    views += [view for each in samplers for view in each.views.values()]
    problems = {
        "dataset=": settings.dataset,
        "search, which reads the game's own rewards": builder.searches,
        "hindsight, which computes the rewards anew": any(
            getattr(x, "hindsight", 0) for x in samplers
        ),
        "OnEpisodes": builder.reads_episodes,
        'a view of "rewards"': any(view.column == "rewards" for view in views),
        "a sampler other than Rollouts or Replay": not all(
            isinstance(each, Rollouts | Replay) for each in samplers
        ),
    }
    for name in (name for name, found in problems.items() if found):
        raise UsageError(f"constraints= puts a price on new steps, and does not go with {name}.")
