"""Hindsight replay (Andrychowicz et al. 2017): goals that the agent reached later."""

from typing import Any

import numpy as np

from everyturn.core.experience.batch import Arrays
from everyturn.core.experience.log import Log
from everyturn.core.experience.rules import CLOSED
from everyturn.core.spaces.layout import Array, Layout
from everyturn.errors import UsageError
from everyturn.kernels import kernel

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_ARRIVALS = 10  # at the goal, which must all end their episodes to show that the goal ends them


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
        self._ended_arrivals: float = 0  # that compute_terminated denies; -inf once one goes on

    def check(self, steps: Arrays) -> None:
        """Raise unless relabelling `steps` with their true goals would leave them as they are."""
        reached, wanted = steps["new_obs"][ACHIEVED], steps["new_obs"][DESIRED]
        stored, ended = steps["rewards"], steps["terminateds"]
        computed = self._rewards(reached, wanted)
        for row in np.flatnonzero(~_close(computed, stored)).tolist():
            if not _close(self._rewards(*_readings(steps, row)), stored[row]).any():
                raise UsageError(
                    f"hindsight relabels steps with compute_reward, which gives {computed[row]:g} "
                    f"for the true goal of {_described(steps, row)}, but that step's reward is "
                    f"{stored[row]:g}. Whatever changes the rewards, such as a wrapper or "
                    "prepare(), must change compute_reward alike. A learner connector changes both."
                )
        if not self._terminated:
            for row in np.flatnonzero(ended).tolist():
                raise UsageError(
                    f"hindsight must know whether reaching a goal ends an episode, since "
                    f"{_described(steps, row)} terminated. Give the environment a method "
                    "compute_terminated(achieved_goal, desired_goal, info), which returns False if "
                    "goals end no episodes."
                )
            return
        ends = self._ends(reached, wanted)
        for row in np.flatnonzero(ends & ~ended).tolist():
            if self._ends(*_readings(steps, row)).all():
                raise UsageError(
                    "hindsight relabels steps with compute_terminated, which is true for the true "
                    f"goal of {_described(steps, row)}, but that step did not terminate."
                )
        if self._ended_arrivals >= 0:
            denied = ended[~ends & _close(self._rewards(reached, reached), stored)]
            self._ended_arrivals += len(denied) if denied.all() else -np.inf
            if self._ended_arrivals >= _ARRIVALS:
                raise UsageError(
                    "hindsight relabels steps with compute_terminated, which is false at the goal, "
                    "but every step that reached its goal terminated. Whatever ends those "
                    "episodes, such as a wrapper, must change compute_terminated alike."
                )

    def _rewards(self, reached: Array, goals: Array) -> Array:
        count = len(goals)
        rewards = np.asarray(self._reward(reached, goals, [{} for _ in range(count)]))
        if rewards.shape != (count,) or not np.isfinite(rewards).all():
            raise UsageError(
                f"For {count} goals at once, compute_reward must give {count} finite numbers, not "
                f"{rewards!r:.100}."
            )
        return rewards

    def _ends(self, reached: Array, goals: Array) -> Array:
        """Most environments' `compute_terminated` takes one goal at a time."""
        pairs = zip(reached, goals, strict=True)
        return np.array([bool(self._terminated(*pair, {})) for pair in pairs], bool)

    def relabel(
        self, log: Log, rows: Array, steps: Arrays, share: float, rng: Any, weights: Any = 1.0
    ) -> Arrays:
        """Give that `share` of `steps`, which lie at `rows` [N], a goal that was reached later.

        A new reward counts with its step's entry of `weights`.
        """
        chosen = np.flatnonzero(rng.random(len(rows)) < share)
        if not (count := len(chosen)):
            return steps
        later = _later_rows(log.rows, rows[chosen], rng.random(count))
        goals, reached = log.obs[self._achieved][later], steps["new_obs"][ACHIEVED][chosen]
        wanted = steps["new_obs"][DESIRED][chosen]
        steps["obs"][DESIRED][chosen] = steps["new_obs"][DESIRED][chosen] = goals
        steps["rewards"][chosen] = (
            self._rewards(reached, goals) * np.broadcast_to(weights, len(rows))[chosen]
        )
        if self._terminated:
            otherwise = steps["terminateds"][chosen]  # than by reaching the true goal
            otherwise[otherwise] = ~self._ends(reached[otherwise], wanted[otherwise])
            steps["terminateds"][chosen] = otherwise | self._ends(reached, goals)
        return steps


def _close(computed: Array, stored: Array) -> Array:
    return np.abs(computed - stored) <= 1e-6 + 1e-4 * np.abs(stored)


def _readings(steps: Arrays, row: int) -> tuple[Array, Array]:
    """The achieved and desired goals [K, ...] from which an environment may have judged a step.

    It may have set a new goal since, and may have had more digits than the observation has.
    """
    reached = steps["new_obs"][ACHIEVED][row]
    pairs = [(reached, steps[name][DESIRED][row]) for name in ("obs", "new_obs")]
    for _, goal in pairs[:] if reached.dtype.kind == "f" else ():
        rounding = np.sign(goal - reached) * 2 * np.spacing(np.maximum(abs(reached), abs(goal)))
        pairs += [(reached + rounding, goal), (reached - rounding, goal)]
    achieved, desired = map(np.stack, zip(*pairs, strict=True))
    return achieved, desired


def _described(steps: Arrays, row: int) -> str:
    return f"step {steps['t'][row]} of agent {steps['agent_id'][row]!r}"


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
