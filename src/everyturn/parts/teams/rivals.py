"""The check that agents whom nobody declared a team are all paid the same."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from everyturn.core.collecting.rollout import EpisodeResult
from everyturn.core.experience.log import Log
from everyturn.core.experience.rules import OPEN
from everyturn.errors import UsageError


def require_shared_reward(
    algorithm: str,
    members: Collection[Hashable],
    logs: Iterable[Log],
    results: Iterable[EpisodeResult],
) -> None:
    """Raise if two of `members` get different rewards in one tick, or returns in one episode.

    Rewards that differ cannot tell rivals from teammates who are paid for their own work.
    """
    first: dict[Hashable, tuple[Hashable, float]] = {}

    def compare(moment: Hashable, when: str, agent: Hashable, reward: float) -> None:
        if agent in members:
            other = first.setdefault(moment, (agent, reward))
            if not math.isclose(reward, other[1], rel_tol=1e-5):
                paid = sorted([other, (agent, reward)], key=lambda each: -each[1])
                both = " and ".join(f"{name!r} got {amount:g}" for name, amount in paid)
                raise UsageError(
                    f"{algorithm} maximises the sum of a team's rewards, but {when} {both}. If "
                    "they are rivals, name the sides with teams=. If all agents are one team, say "
                    'so with teams="all".'
                )

    for moment, agent, reward in _rewards_by_tick(logs):
        compare(moment, "in one environment step", agent, reward)
    for result in results:
        for agent, total in result.returns.items():
            compare(result.eps_id, "over one episode", agent, total)


def _rewards_by_tick(logs: Iterable[Log]) -> Iterator[tuple[Hashable, Hashable, float]]:
    """The episode and tick, the agent and the reward, for each tick that a step spans so far."""
    steps, now = list[Any](), dict[str, int]()
    for log in logs:
        rows = np.append(log.closed(), np.flatnonzero(log.status[: log.size] == OPEN))
        found = log.rows[rows]
        ends = log.tick[found["next"]] * (found["status"] != OPEN)
        columns = log.eps_id(rows), ends, log.agent_id(rows), found[["tick", "rewards", "payment"]]
        for eps_id, end, *rest in zip(*(each.tolist() for each in columns), strict=True):
            now[eps_id] = max(now.get(eps_id, 0), end)
            steps.append((log.payments, eps_id, end, *rest))
    for payments, eps_id, end, agent, (start, at_once, entry) in steps:
        paid = defaultdict(float, dict.fromkeys(range(start, end or now[eps_id]), 0.0))
        while entry and (payment := payments[entry])["delay"]:
            paid[start + int(payment["delay"])] += payment["amount"]
            at_once, entry = payment["before"], payment["earlier"]
        if at_once:
            paid[start] = at_once
        yield from (((eps_id, tick), agent, reward) for tick, reward in paid.items())
