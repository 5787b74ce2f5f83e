"""Hindsight replay (Andrychowicz et al. 2017): goals that the agent reached later."""

from typing import Any

import numpy as np

from everyturn.errors import UsageError
from everyturn.experience.batch import Batch
from everyturn.experience.log import Log
from everyturn.experience.rules import CLOSED
from everyturn.kernels import kernel
from everyturn.spaces.layout import Array, Layout

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Hindsight:
    """`reward` and `terminated` are an environment's `compute_reward` and `compute_terminated`."""

    def __init__(self, obs: Layout, reward: Any, terminated: Any) -> None:
        goals = {x.path[0]: x for x in obs.leaves if x.path in ((ACHIEVED,), (DESIRED,))}
        if len(goals) < 2 or len({(x.shape, x.numeric) for x in goals.values()}) > 1:
            raise UsageError(
                f"hindsight needs a Dict observation whose {ACHIEVED!r} and {DESIRED!r} are arrays "
                f"of one shape, not {obs.space}."
            )
        if not callable(reward):
            raise UsageError(
                "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, "
                "info), which it lacks."
            )
        self._achieved, self._reward = obs.leaves.index(goals[ACHIEVED]), reward
        self._terminated = terminated

    def relabel(self, log: Log, rows: Array, steps: Batch, share: float, rng: Any) -> Batch:
        """Give that `share` of `steps`, which lie at `rows` [N], a goal that was reached later."""
        chosen = np.flatnonzero(rng.random(len(rows)) < share)
        if not (count := len(chosen)):
            return steps
        later = _later_rows(log.rows, rows[chosen], rng.random(count))
        goals, reached = log.obs[self._achieved][later], steps["new_obs"][ACHIEVED][chosen]
        wanted = steps["new_obs"][DESIRED][chosen]
        steps["obs"][DESIRED][chosen] = steps["new_obs"][DESIRED][chosen] = goals
        rewards = np.asarray(self._reward(reached, goals, [{} for _ in chosen]))
        if rewards.shape != (count,) or not np.isfinite(rewards).all():
            raise UsageError(
                f"For {count} goals at once, compute_reward must give {count} finite numbers, not "
                f"{rewards!r:.100}."
            )
        steps["rewards"][chosen] = rewards
        if self._terminated:  # most take one goal at a time
            for row, got, old, new in zip(chosen, reached, wanted, goals, strict=True):
                otherwise = steps["terminateds"][row] and not self._terminated(got, old, {})
                steps["terminateds"][row] = otherwise or self._terminated(got, new, {})
        return steps


@kernel
def _later_rows(rows: Array, steps: Array, fractions: Array) -> Array:
    """For each step, the observation that lies at its fraction of those that follow it."""
    found = np.empty_like(steps)
    for i, step in enumerate(steps):
        count, row = 0, step
        while rows[row].status == CLOSED:
            count, row = count + 1, rows[row].next
        row = rows[step].next
        for _ in range(int(fractions[i] * count)):
            row = rows[row].next
        found[i] = row
    return found
