"""The bounds of `constraints=`, and whether some episodes kept them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.experience.columns import INFOS
from everyturn.core.experience.log import Log
from everyturn.core.policies.players import TRAINED
from everyturn.core.samplers.columns import with_infos
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.parts.evaluation.intervals import mean_interval, mean_of, possible_for
from everyturn.parts.evaluation.text import with_interval

_PER_EPISODE = "per_episode"


class Bound(NamedTuple):
    key: str
    most: float
    per_episode: bool  # whether it bounds the mean of an agent's sum over an episode

    def described(self) -> dict[str, Any]:
        return {"bound": self.most, "per": "episode" if self.per_episode else "step"}

    def allows(self, mean: float) -> bool:
        """The numbers have been rounded to single precision."""
        return mean <= self.most + 2e-7 * abs(self.most)


def checked_constraints(given: Any) -> dict[str, Any]:
    """The setting as plain values. A bound of None is left out."""
    found = {}
    for key, value in given.items() if isinstance(given, Mapping) else [(None, given)]:
        summed = isinstance(value, Mapping) and value.keys() == {_PER_EPISODE}
        most = value[_PER_EPISODE] if summed else value
        sound = (
            isinstance(most, int | float | np.number)
            and not isinstance(most, bool)
            and abs(float(most)) < 1e30
        )
        if not (isinstance(key, str) and (sound or most is None)):
            raise UsageError(
                'constraints is a dict from keys of info to bounds, such as {"late": 0.02} for a '
                f'mean over steps, or {{"late": {{"{_PER_EPISODE}": 3}}}} for a sum over an '
                f"episode. It cannot be {given!r:.100}."
            )
        if sound:
            found[key] = {_PER_EPISODE: float(most)} if summed else float(most)
    return found


def bounds_of(constraints: Mapping[str, Any]) -> list[Bound]:
    return [
        Bound(key, x[_PER_EPISODE], True) if isinstance(x, dict) else Bound(key, x, False)
        for key, x in constraints.items()
    ]


def with_numbers(log: Log, keys: Sequence[str]) -> Log:
    """A copy that has the columns for `numbers_of`, and still its infos."""
    found = with_infos(log, [f"info/{key}" for key in keys], "The constraint on")
    found.extras |= {INFOS: log.extras[INFOS]} if INFOS in log.extras else {}
    return found


def numbers_of(log: Log, steps: Array, keys: Sequence[str]) -> Array:
    """[N, K]."""
    return np.array([log.extras[f"info/{key}"][steps] for key in keys], float).T


class Totals:
    """The sums of the judged agents' numbers in each of some episodes."""

    def __init__(self, bounds: Sequence[Bound], episodes: int) -> None:
        self._bounds = bounds
        self._sums = np.zeros((episodes, 2 + len(bounds)))  # first the steps and the agents

    def add(self, rollout: Rollout, wanted: range, num_envs: int) -> None:
        """Take in the steps of the episodes whose numbers are `wanted`."""
        keys = [each.key for each in self._bounds]
        for log in (with_numbers(x.log, keys) for x in rollout._parts if x.actor == TRAINED):
            envs, counts = np.divmod(log.rows["order"][steps := log.closed()], 1 << 32)
            episodes = counts * num_envs + envs
            found = np.c_[np.ones(len(steps)), log.t[steps] == 0, numbers_of(log, steps, keys)]
            chosen = (wanted.start <= episodes) & (episodes < wanted.stop)
            np.add.at(self._sums, episodes[chosen], found[chosen])

    def steps(self) -> float:
        return float(self._sums[:, 0].sum())

    def values(self) -> list[Array]:
        """For each bound, values [episodes] whose mean and error are those of its figure.

        That is a ratio of two sums, so these are the terms of the delta method.
        """
        found = []
        for bound, sums in zip(self._bounds, self._sums.T[2:], strict=True):
            counts = self._sums[:, int(bound.per_episode)]
            usual = counts.mean() or 1.0
            found.append((sums - sums.mean() / usual * (counts - usual)) / usual)
        return found

    def report(self) -> dict[str, dict[str, Any]]:
        return {
            bound.key: bound.described()
            | {
                "mean": (mean := mean_of(values)),
                "interval": mean_interval(values, possible_for(values)),
                "kept": bound.allows(mean),
            }
            for bound, values in zip(self._bounds, self.values(), strict=True)
        }


def verdicts(name: str, constraints: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A sentence or two on each constraint of a report, a row of a comparison or of metrics."""
    found = []
    for key, each in constraints.items():
        bound, mean, (low, high) = each["bound"], each["mean"], each["interval"] or (math.inf, 0)
        text = (
            f"{name} {'keeps' if each['kept'] else 'breaks'} the bound of {bound:.12g} on {key} "
            f"per {each['per']}, with {with_interval(mean, each['interval'])}."
        )
        text += " The bound lies within that interval." * (low < bound < high)
        text += " No check of this run has kept it." * (each.get("ever_kept") is False)
        seeds = each.get("kept_by_seed", ())
        text += f" {sum(seeds)} of its {len(seeds)} seeds keep it." * (len(seeds) > 1)
        found.append(text)
    return found
