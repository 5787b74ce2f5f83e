"""The Lagrange multiplier of one bound, set by a PI controller on its logarithm.

An excess is a step's number minus the bound. The controller's error is the mean excess over the
mean size of an excess, so it has no unit. For a rare event, it is about half of log(rate / bound).
"""

import math
from dataclasses import dataclass

import numpy as np

from everyturn.core.spaces.layout import Array

_PROPORTIONAL, _INTEGRAL = 2.5, 0.25  # the gains, for one window of steps
_QUICK, _SLOW = 0.4, 0.1  # the weights of a new window in running means
_AHEAD = 7  # windows; an error that its trend removes by then is not integrated
_PATIENCE = 10  # windows with an error of one sign, after which the gains grow back
_FIRST, _MOST = 0.1, 100.0  # the size of the price over that of the rewards


@dataclass
class Multiplier:
    """`value` is the price of one unit of the number. It is 0 until the bound is at risk."""

    value: float = 0.0
    integral: float = 0.0  # the value for an error of 0
    first: float = 0.0  # with which the integral began
    windows: int = 0
    # Running means over the steps of training.
    excess: float = 0.0
    size: float = 0.0
    square: float = 0.0
    jitter: float = 0.0  # how far a window's excess lies from `excess`
    noise: float = 0.0  # how far it would by chance, if steps were independent
    least: float = math.inf  # the lowest number so far, which may be a floor
    spread: float = 1.0  # of the rewards
    magnitude: float = 1.0
    # What the checks of the served policy have found.
    gap: float = 0.0  # its excess minus that of training
    surprise: float = 0.0  # how far it was from what was expected, beyond its interval
    # For damping.
    gain: float = 1.0
    peak: float = 0.0  # the largest error since that changed its sign
    streak: int = 0
    calm: float = 1.0  # the share of the proportional term that is in use
    move: float = 0.0  # the last change of `excess`, over `size`

    def learn(self, numbers: Array, rewards: Array, bound: float) -> None:
        """Take in a window of steps [N], whose mean number is to be at most `bound`."""
        before, self.least = self.excess, min(self.least, float(numbers.min()))
        self._measure(numbers - bound, rewards)
        # It aims under the bound, and further where the policy is less steady.
        margin = 0.05 * self.size + 0.3 * self.jitter + 1.5 * self.surprise
        room = bound - self.least if self.least <= bound else math.inf  # a count has none under 0
        miss = max(self.excess + self.gap, -room) + min(margin, room / 4)
        error, chance = (min(max(x / (self.size or 1), -1), 1) for x in (miss, self.noise))
        push, in_use = _PROPORTIONAL * error / (1 + 5 * chance), self.gain * self.calm
        self._damp(error, chance)
        self._soothe((self.excess - before) / (self.size or 1), chance)
        # What damping takes from the proportional term goes to the integral, so the price stays.
        self.integral *= math.exp(max(in_use - self.gain * self.calm, 0) * push)
        if miss * (miss + _AHEAD * (self.excess - before)) > 0:
            self.integral *= math.exp(_INTEGRAL * self.gain * error)
        if error > 0:
            unit = math.sqrt(self.square) or self.size
            if not self.integral:
                self.integral = self.first = _FIRST * self.spread / unit
            self.integral = min(self.integral, _MOST * self.magnitude / unit)
        elif error < 0 and self.integral < self.first / 100:
            self.integral = 0.0
        self.value = self.integral * math.exp(self.gain * self.calm * push)

    def _measure(self, excesses: Array, rewards: Array) -> None:
        self.windows += 1
        mean = float(excesses.mean())
        quick, slow = (max(x, 1 / self.windows) for x in (_QUICK, _SLOW))
        self.jitter += slow * (abs(mean - self.excess) - self.jitter) * (self.windows > 1)
        self.excess += quick * (mean - self.excess)
        self.size += slow * (float(np.abs(excesses).mean()) - self.size)
        self.square += slow * (float(np.square(excesses).mean()) - self.square)
        self.noise = math.sqrt(self.square / len(excesses))
        if rewards.any():
            self.magnitude = math.sqrt(np.square(rewards).mean())
            self.spread = float(rewards.std()) if np.ptp(rewards) else self.magnitude

    def _damp(self, error: float, chance: float) -> None:
        """Each swing lowers the gains, as far as it is higher than `chance` explains."""
        if error * self.peak < 0:
            self.gain = max(self.gain * (1 - 0.3 * max(abs(self.peak) - 2 * chance, 0)), 0.03)
            self.peak, self.streak = 0.0, 0
        self.peak, self.streak = max(self.peak, error, key=abs), self.streak + 1
        if self.streak > _PATIENCE:
            self.gain = min(1.15 * self.gain, 1)

    def _soothe(self, move: float, chance: float) -> None:
        """A policy that answers within a window zigzags under the whole proportional term."""
        if move * self.move < 0:
            self.calm *= 1 - min(max(abs(move - self.move) - 2 * chance, 0), 0.5)
        else:
            self.calm *= 1.05
        self.calm, self.move = min(max(self.calm, 0.05), 1), move

    def calibrate(self, means: Array, steps: float, bound: float) -> None:
        """Take in the served policy's mean number in some episodes, which had so many `steps`."""
        # A few episodes in which a rare event never came say little, although they agree.
        variance = max(means.var(ddof=1) / len(means), self.square / max(steps, 1))
        mean, noise = float(means.mean()), math.sqrt(variance + self.noise**2 / 4)
        if mean < self.least:  # so that was no floor, unless the bound itself is
            self.least = mean if mean >= bound else -math.inf
        off = mean - bound - self.excess - self.gap
        # A check sees one moment of an unsteady policy, so widening the gap takes more evidence.
        doubt = math.hypot(noise, 2 * self.jitter * (off * self.gap >= 0))
        # The limits keep one wild check, as of an untrained policy, from having a long effect.
        self.gap += math.copysign(min(0.6 * max(abs(off) - doubt, 0), self.size), off)
        self.surprise += 0.35 * (min(max(abs(off) - 2 * noise, 0), self.size / 2) - self.surprise)
