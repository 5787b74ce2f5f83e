"""The learners' side: each step pays for its numbers, at the present multipliers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.experience import rules
from everyturn.core.experience.log import Log
from everyturn.core.learning.learner import Learner
from everyturn.core.samplers.replay import Replay
from everyturn.core.spaces.layout import Array
from everyturn.parts.evaluation.bounds import numbers_of, with_numbers

_PAID = "price paid"  # an extra column, so that a stored step can be priced again


class Price(NamedTuple):
    """A step's reward loses `amount` times its number's excess over what is `free`."""

    key: str
    amount: float
    free: float


class Tally(NamedTuple):
    """What the multipliers learn from, of N steps."""

    numbers: Array  # [N, K]
    rewards: Array  # [N], the environment's own
    lengths: Array  # of the agents' episodes that ended, in their own steps


class Pricing:
    """It keeps nothing that a checkpoint needs."""

    def __init__(self) -> None:
        self._prices: Sequence[Price] = ()  # of the steps in the replay buffers

    def apply(
        self, prices: Sequence[Price], rollouts: Sequence[Rollout], learners: Mapping[str, Learner]
    ) -> tuple[list[Rollout], list[Tally]]:
        """Price the replay buffers in place, and return priced copies of the new rollouts.

        Prices seldom change, and so no way of reading a buffer needs to know of them.
        """
        for each in learners.values() if prices != self._prices else ():
            if isinstance(each.sampler, Replay) and len(each.sampler.buffer):
                _charge(each.sampler._stored.sequences.ring.log, prices)
        self._prices, keys, tallies = prices, [each.key for each in prices], []

        def priced(log: Log) -> Log:
            log = with_numbers(log.delivering(steps := log.closed()), keys)
            after = log.next[steps]
            lengths = log.t[after[log.status[after] >= rules.TERMINATED]]
            tallies.append(Tally(numbers_of(log, steps, keys), log.rewards[steps], lengths))
            log.extras[_PAID] = np.zeros(log.capacity)
            _charge(log, prices)
            return log

        parts = [
            [x._replace(log=priced(x.log)) for x in each._parts if x.actor in learners]
            for each in rollouts
        ]
        pairs = zip(rollouts, parts, strict=True)
        return [dataclasses.replace(each, _parts=own) for each, own in pairs], tallies


def _charge(log: Log, prices: Sequence[Price]) -> None:
    steps, (keys, amounts, free) = log.closed(), zip(*prices, strict=True)
    owed = (numbers_of(log, steps, keys) - free) @ amounts
    log.rewards[steps] += log.extras[_PAID][steps] - owed
    log.extras[_PAID][steps] = owed
