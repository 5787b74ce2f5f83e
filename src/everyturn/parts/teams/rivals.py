"""The check that agents whom nobody declared a team are not paid against each other."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np

from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.experience.log import Log
from everyturn.core.experience.rules import CLOSED, OPEN
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError
from everyturn.kernels import kernel


def require_no_rivals(
    algorithm: str,
    members: Collection[Hashable],
    logs: Iterable[Log],
    results: Iterable[EpisodeResult],
) -> None:
    """Raise if one of `members` gains and another loses, in one tick or over one episode.

    The `logs` of a rollout hold all that its ticks paid, since they include the open steps.
    """
    paid: list[Any] = [(*_payments(log.rows, log.size, log.payments), log) for log in logs]
    amounts = np.concatenate([np.zeros(1), *(each[2] for each in paid)])
    first: dict[tuple[str, int], tuple[Hashable, float]] = {}
    for rows, ticks, rewards, log in paid if amounts.min() < 0 < amounts.max() else ():
        facts = log.eps_id(rows), ticks.tolist(), log.agent_id(rows), rewards.tolist()
        for eps_id, tick, agent, reward in zip(*facts, strict=True):
            if agent in members:
                other = first.setdefault((eps_id, tick), (agent, reward))
                if (other[1] > 0) != (reward > 0):
                    raise _rivals(algorithm, "in one environment step", other, (agent, reward))
    for result in results:
        returns = [each for each in result.returns.items() if each[0] in members]
        returns.sort(key=lambda each: each[1])
        if returns and returns[0][1] < 0 < returns[-1][1]:
            raise _rivals(algorithm, "over one episode", returns[-1], returns[0])


def _rivals(algorithm: str, when: str, *paid: tuple[Hashable, float]) -> UsageError:
    both = " and ".join(f"{agent!r} got {reward:g}" for agent, reward in paid)
    return UsageError(
        f"{algorithm} maximises the sum of a team's rewards, but {when} {both}. If they are "
        'rivals, name the sides with teams=. If all agents are one team, say so with teams="all".'
    )


@kernel
def _payments(rows: Array, size: int, payments: Array) -> tuple[Array, Array, Array]:
    """The row, the tick and the amount [M] of each reward, other than 0, of a step of this log."""
    most, count = size + payments[0].earlier, 0
    payees, ticks, amounts = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most)
    for row in range(1, size):
        step = rows[row]
        if step.status != OPEN and step.status != CLOSED:
            continue
        at_once, entry = step.rewards, step.payment
        while entry and payments[entry].delay:
            amount, delay = 0.0, payments[entry].delay
            while entry and payments[entry].delay == delay:  # paid at several times in one tick
                amount += payments[entry].amount
                at_once, entry = payments[entry].before, payments[entry].earlier
            payees[count], ticks[count], amounts[count] = row, step.tick + delay, amount
            count += amount != 0
        if at_once:
            payees[count], ticks[count], amounts[count] = row, step.tick, at_once
            count += 1
    return payees[:count], ticks[:count], amounts[:count]
