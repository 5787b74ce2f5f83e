"""The checks. Each returns a finding or None, or raises NotChecked.

Their limits are shares of a run's own figures, so no units matter.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from everyturn.core import seams
from everyturn.core.connectors.actions import bounded
from everyturn.core.models.actions import ActionCode
from everyturn.core.models.policy import Policy
from everyturn.core.policies.records import spaces_in
from everyturn.core.spaces.layout import Array, leaf_name
from everyturn.core.storage.ownership import BEST
from everyturn.parts.diagnosis.history import FEWEST_POINTS, History, NotChecked, rise
from everyturn.parts.diagnosis.trials import RANDOM, SAMPLING, SERVED, Lead, Steps, Trials
from everyturn.parts.evaluation.intervals import mean_interval, t_interval
from everyturn.parts.evaluation.text import number, with_interval

_LITTLE, _MUCH = 0.05, 0.25
_LOW_ENTROPY, _LOW_BOX_ENTROPY = 0.1, -2.5  # for each entry; the latter is a deviation of 0.02


class Finding(NamedTuple):
    title: str
    evidence: str
    advice: str


class Checks:
    """A sound run may have little entropy, an idle critic or a short horizon too. So those count
    only beside a sign of harm.
    """

    def __init__(self, history: History, trials: Trials) -> None:
        self._run, self._trials = history, trials

    def by_topic(self) -> dict[str, Callable[[], Finding | None]]:
        """After a finding of the first two, the others would only show what follows from it."""
        return {
            "updates": self._no_update,
            "rewards": self._no_reward,
            **({"constraints": self._not_kept} if self._run.settings.get("constraints") else {}),
            "play against random": self._like_random,
            "late progress": self._improving,
            "lost progress": self._fallen,
            "the bounds of actions": self._at_a_bound,
            "entropy": self._collapsed,
            "the critic": self._idle_critic,
            "the horizon": self._short_horizon,
            "greedy play": self._greedy_below,
        }

    def _no_update(self) -> Finding | None:
        run = self._run
        counts = [x for name in run.records for x in run.values(f"policies/{name}/updates")]
        if run.steps and (any(counts) or not counts):
            return None
        starts = [x["recipe"]["algorithm"].get("learning_starts", 0) for x in run.records.values()]
        return Finding(
            "No update yet",
            f"Its {run.steps:,} steps led to no gradient update.",
            f"Train for at least {10 * max([1000, run.steps, *starts]):,} steps.",
        )

    def _no_reward(self) -> Finding | None:
        run = self._run
        if run.offline:
            return None
        if not run.last_returns:
            raise NotChecked("No episode of its training has ended.")
        returns = [*run.values("return"), *run.last_returns]
        if np.ptp(returns) > 1e-9 * abs(returns[0]):
            return None
        if run.rivals is not False:  # the agents' mean hides what they won from each other
            played = self._trials.match(RANDOM).outcomes
            if len({x for each in played for x in each.returns.values()}) > 1:
                return None
        with suppress(NotChecked):
            if self._over_random.interval[0] > 0:  # it was perfect from the start
                return None
        return Finding(
            "No reward to learn from",
            f"In {run.steps:,} steps and {run.episodes:,} episodes, every return that the run "
            f"recorded was {number(returns[0])}.",
            "Pay a reward for progress toward the goal, or start some episodes near it.",
        )

    def _not_kept(self) -> Finding | None:
        for key in self._run.settings["constraints"]:
            if (each := self._run.constraints.get(key, {})).get("mean") is None:
                raise NotChecked("Its metrics have no check of them. Try: everyturn eval RUN")
            if not each["kept"]:
                return Finding(
                    "A constraint is not kept",
                    f"Its {key} was {with_interval(each['mean'], each['interval'])} for each "
                    f"{each['per']} in the last check, and the bound is {number(each['bound'])}.",
                    f"Use {self._run.folder / BEST}, which keeps every bound."
                    if (self._run.folder / BEST).is_dir()
                    else "Find a rule that keeps the bound. If there is one, train for longer.",
                )
        return None

    def _require_no_constraints(self) -> None:
        if self._run.settings.get("constraints"):
            raise NotChecked("A run with constraints may give up return to keep them.")

    @functools.cached_property
    def _over_random(self) -> Lead:
        return self._trials.lead(SERVED, {RANDOM: 1})

    def _like_random(self) -> Finding | None:
        mean, interval, returns = self._over_random
        if interval[0] > 0:
            return None
        self._require_no_constraints()
        evidence = (
            f"Over {len(returns[SERVED]):,} episodes"
            f"{' against a random opponent' * self._trials.against_random}, its return is "
            f"{number(returns[SERVED].mean())}, and that of random play "
            f"{number(returns[RANDOM].mean())}. The difference is {with_interval(mean, interval)}"
        )
        if interval[1] > _MUCH * max(each.std() for each in returns.values()):
            raise NotChecked(f"{evidence}, which leaves it open. Try: everyturn compare random RUN")
        advice = f"Train for {10 * self._run.steps:,} steps, which is ten times as long."
        return Finding("No better than random", f"{evidence}.", self._for_raw_inputs() or advice)

    def _for_raw_inputs(self) -> str | None:
        for record in self._run.records.values():
            recipe, setting = record["recipe"], record["recipe"]["algorithm"].get("normalize_obs")
            if setting or recipe["env_to_module"] or "game" in record:
                continue
            if recipe["model"] is not None:
                return "Train anew with normalize_obs=true. Your own model got raw observations."
            if setting is False:
                return "Train anew with the default of normalize_obs, which standardises inputs."
        return None

    def _improving(self) -> Finding | None:
        metric, steps, values = self._run.score()
        late = max(FEWEST_POINTS, int(np.sum(steps >= 0.6 * self._run.steps)))
        (climb, interval), last = rise(steps[-late:], values[-late:]), max(2, late // 2)
        pace = np.polyfit(steps[-last:], values[-last:] - values[-1], 1)[0] * np.ptp(steps[-late:])
        # A cost can fall by much of what is left of it, and yet by little of what it was.
        size = min(abs(values[-1]), np.ptp(values))
        if interval[0] <= 0 or climb < _LITTLE * size or pace < climb / 3:
            return None
        return Finding(
            "Still improving",
            f"From step {steps[-late]:,.0f} on, its {metric} rose by "
            f"{with_interval(climb, interval)} to {number(values[-1])}, with no plateau yet.",
            f"Train for {3 * self._run.steps:,} steps, which is three times as long.",
        )

    def _fallen(self) -> Finding | None:
        metric, steps, values = self._run.score()
        # Second differences leave out a steady trend, and have three times the variance of first.
        peak, noise = values.argmax(), float(np.abs(np.diff(values, 2)).mean()) / math.sqrt(3)
        fall = values[peak] - values[-1]
        if fall <= max(5 * noise, _MUCH * np.ptp(values), _LITTLE * abs(values[peak])):
            return None
        self._require_no_constraints()
        best = self._run.folder / BEST
        return Finding(
            "Worse than it was",
            f"Its {metric} fell from {number(values[peak])} near step {steps[peak]:,.0f} to "
            f"{number(values[-1])}, while its noise from point to point is {number(noise)}.",
            f"Train anew with {self._lower_rate()}."
            + f" Until then, compare it with {best}." * (best.is_dir() and not self._run.rivals),
        )

    def _lower_rate(self) -> str:
        rates = [x for name in self._run.records for x in self._run.values(f"policies/{name}/lr")]
        return f"lr={max(rates) / 10:.1g}" if any(rates) else "a lower lr"

    def _harmed(self) -> bool:
        with suppress(NotChecked):
            if self._fallen():
                return True
        return bool(self._like_random())

    def _whose(self, name: str) -> str:
        return f"Policy {name}'s" if len(self._run.records) > 1 else "Its"

    def _at_a_bound(self) -> Finding | None:
        if not any(ActionCode(spaces_in(x)).continuous for x in self._run.records.values()):
            return None
        for policy, episodes in self._trials.steps.items():
            for column, name, bound, reach in _bounds_of(policy):
                shares = [fmean(abs(x.actions[:, column] - bound) <= reach) for x in episodes]
                if (interval := mean_interval(shares)) and interval[0] > 1 - _LITTLE:
                    return Finding(
                        "Actions stuck at a bound",
                        f"{self._whose(policy.name)} {name} is at the bound {number(bound)} in "
                        f"{fmean(shares):.0%} of its decisions, over {len(shares):,} episodes.",
                        "If the environment allows more, widen that bound. If the best action "
                        f"lies within it, train anew with {self._lower_rate()}.",
                    )
        return None

    def _collapsed(self) -> Finding | None:
        run = self._run
        for name, record in {} if run.offline else run.records.items():
            metric, code = f"policies/{name}/entropy", ActionCode(spaces_in(record))
            limit = _LOW_ENTROPY * len(code.counts) + _LOW_BOX_ENTROPY * code.continuous
            if run.rows and run.rows[-1].get(metric, limit) >= limit:
                continue
            steps, values = run.curve(metric)
            since = int(np.flatnonzero(np.append(True, values >= limit))[-1])
            if since > len(values) * 3 // 4 - 1:
                continue
            played = [x for each, x in self._trials.steps.items() if each.name == name]
            actions = [x.actions for episodes in played for x in episodes]
            alike = bool(actions) and not np.ptp(np.vstack(actions), 0).any()
            if alike or self._harmed():
                bonus = record["recipe"]["algorithm"].get("entropy") in (0, 0.0)
                return Finding(
                    "Entropy collapsed",
                    f"{self._whose(name)} entropy has been at most {number(values[since:].max())} "
                    f"since step {steps[since]:,.0f}, so it has stopped trying other actions."
                    + " It takes one action whatever it observes."
                    * alike,
                    f"Train anew with {'entropy=0.01 and ' * bonus}{self._lower_rate()}.",
                )
        return None

    def _idle_critic(self) -> Finding | None:
        for name in {} if self._run.offline else self._run.records:
            logged = self._run.values(metric := f"policies/{name}/explained_variance")
            if logged:
                values = self._run.curve(metric)[1]
                shares, where = values[len(values) // 2 :], "the later half of training"
                if t_interval(shares)[1] >= _LITTLE or not self._harmed():
                    continue
            elif not self._harmed():
                continue
            else:
                self._run.score()  # the critic of a shorter run has had no chance
                shares, where = self._explained(name), "new episodes"
            if len(shares) > 1 and (interval := t_interval(100 * shares))[1] < 100 * _LITTLE:
                return Finding(
                    "A critic that explains nothing",
                    f"{self._whose(name)} critic explains "
                    f"{with_interval(100 * shares.mean(), interval)} percent of the variance of "
                    f"the returns in {where}.",
                    self._for_raw_inputs()
                    or "Add to the observation what the rewards depend on, such as the time that "
                    "is left. If earlier steps show it, add a view of them.",
                )
        return None

    def _explained(self, name: str) -> Array:
        """For each episode, a figure whose mean is the explained variance."""
        played = [(x, y) for x, each in self._trials.steps.items() for y in each if x.name == name]
        if self._trials.against_random or not played or np.isnan(played[0][1].values).any():
            raise NotChecked("It logs no explained variance, and learned no value of such play.")
        returns = [
            _discounted(steps, _weight(policy, np.diff(steps.clock))) for policy, steps in played
        ]
        errors = [x - steps.values for x, (_, steps) in zip(returns, played, strict=True)]
        spread, left = (
            np.array([fmean((x - mean) ** 2) for x in each])
            for each in (returns, errors)
            for mean in [np.concatenate(each).mean()]
        )
        return (spread - left) / spread.mean() if spread.any() else np.zeros(0)

    def _short_horizon(self) -> Finding | None:
        for policy, episodes in self._trials.steps.items():
            if isinstance(policy.algorithm, seams.BC):
                continue
            ends = [np.arange(len(x.clock)) == len(x.clock) - 1 for x in episodes]
            stride = fmean(np.ptp(x.clock) / max(len(x.clock) - 1, 1) for x in episodes)
            for marks, what in ((_outcomes(episodes), "its outcome"), (ends, "the end")):
                waits = [_wait(x.clock, y) for x, y in zip(episodes, marks, strict=True) if y.any()]
                interval = mean_interval(waits)
                if not interval or _weight(policy, max(interval[0], 0)) > _LITTLE:
                    continue
                if marks is ends and not (_weight(policy, stride) < 0.9 and self._harmed()):
                    continue
                wait, way = fmean(waits), policy.algorithm._discount()
                gamma = 1 - 10 ** -math.ceil(math.log10(wait + 1))
                old = f"horizon={way.horizon:g}" if way.horizon else f"gamma={way.gamma:g}"
                new = f"horizon={float(f'{2 * wait:.2g}'):g}" if way.horizon else f"gamma={gamma:g}"
                unit = "units of time" if way.horizon else "steps"
                return Finding(
                    "A horizon that is too short",
                    f"{self._whose(policy.name)} typical decision comes "
                    f"{with_interval(wait, interval)} {unit} "
                    f"before {what}, and {old} gives that a weight of {_weight(policy, wait):.1g}.",
                    f"Train anew with {new}.",
                )
        return None

    def _greedy_below(self) -> Finding | None:
        player = self._trials.player
        if all(map(player.style.samples, player.policy_set.policies.values())):
            return None
        # Greedy play must lose more than a quarter of what sampling gains over random play.
        if self._trials.lead(SERVED, {SAMPLING: 1 - _MUCH, RANDOM: _MUCH}, 5000).interval[1] >= 0:
            return None
        mean, interval, returns = self._trials.lead(SAMPLING, {SERVED: 1})
        if interval[0] <= 0 or self._trials.lead(SAMPLING, {RANDOM: 1}).interval[0] <= 0:
            return None
        return Finding(
            "Greedy play far below sampling",
            f"Its return is {number(returns[SERVED].mean())} when it is greedy, as it is served, "
            f"and higher by {with_interval(mean, interval)} when it samples.",
            "Let it sample, with --explore or load_policy(..., stochastic=True).",
        )


def _bounds_of(policy: Policy) -> Iterator[tuple[int, str, float, float]]:
    """Each bound of a Box entry: its column in `Steps.actions`, name, value and tolerance."""
    start = 0
    for leaf in policy.spaces.actions.leaves:
        box, name = leaf.space, leaf_name("action", leaf.path)
        for i, place in enumerate(np.ndindex(leaf.shape)) if leaf.counts is None else ():
            low, high = float(box.low[place]), float(box.high[place])
            reach = 0.01 * (high - low) if bounded(box)[place] else 0.0
            for bound in (low, high) if low < high else ():
                yield start + i, name + str(list(place)) * (leaf.size > 1), bound, reach
        start += leaf.size


def _weight(policy: Policy, span: Any) -> Any:
    """That of a reward which lies `span` ahead on `Steps.clock`."""
    way = policy.algorithm._discount()
    return np.exp(-span / way.horizon) if way.horizon else way.gamma**span


def _discounted(steps: Steps, discounts: Array) -> Array:
    """[T]: the return from each decision on. The last one's value stands in for a truncated end."""
    returns = steps.rewards.copy()
    returns[-1] = returns[-1] if steps.terminated[-1] else steps.values[-1]
    for t in reversed(range(len(discounts))):
        returns[t] += discounts[t] * returns[t + 1]
    return returns


def _outcomes(episodes: list[Steps]) -> list[Array]:
    """For each episode [T]: the rewards above the usual one, and a termination that tells anything.

    If no reward is usual, every step is an outcome.
    """
    rewards = np.hstack([each.rewards for each in episodes])
    usual, timed = np.median(rewards), len({len(each.clock) for each in episodes}) > 1
    usual = usual if np.mean(rewards == usual) > 0.5 else -np.inf
    return [(x.rewards > usual) | (x.terminated & ((x.rewards < usual) | timed)) for x in episodes]


def _wait(clock: Array, marked: Array) -> float:
    """The median time from a decision to the next one that is `marked`, which may be itself."""
    places = np.flatnonzero(marked)
    before = np.arange(places[-1] + 1)
    return float(np.median(clock[places[np.searchsorted(places, before)]] - clock[before]))
