"""The global state of each tick, which a central critic reads."""

from typing import Any

import numpy as np

from everyturn.core.envs.tick import Agent, ContractError, Envs, Tick
from everyturn.core.spaces.flat import FlatCode
from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError


class GlobalState:
    """One float vector per environment and tick.

    It is `env.state()` where there is one. Otherwise each declared agent has a part of it: a 1 and
    its latest observation while it is in the episode, and zeros before and after.
    """

    def __init__(self, envs: Envs) -> None:
        self._envs = envs
        self._width: int | None = None
        self._joined: _JoinedObservations | None = None

    def of(self, tick: Tick, beginning: bool) -> Array:
        """[len(tick.envs), S]. `beginning` says that the tick comes from a reset."""
        if self._joined:
            return self._joined.after(tick, beginning)
        given = self._envs.states(tick.envs)
        if self._width is None and given[0] is None:
            self._joined = _JoinedObservations(self._envs)
            return self.of(tick, beginning)
        states = given if isinstance(given, np.ndarray) else [_vector(each) for each in given]
        self._width = len(states[0]) if self._width is None else self._width
        for index in np.flatnonzero(np.fromiter(map(len, states), int) != self._width):
            problem = f"state() no longer has {self._width} entries"
            raise ContractError(tick.envs.item(index), None, problem)
        stacked = np.asarray(states)
        for index in np.flatnonzero(~np.isfinite(stacked).all(axis=1)):
            env = tick.envs.item(index)
            raise ContractError(env, None, f"state() holds NaN or infinity in environment {env}")
        return stacked


class _JoinedObservations:
    def __init__(self, envs: Envs) -> None:
        if not envs.agents:
            raise UsageError(
                "A central critic needs the environment's state(), or else its possible_agents. "
                "A team's mixer needs possible_agents in any case. A Simulation takes them as "
                "agents=."
            )
        self._size, self._codes = envs.size, dict[str, FlatCode]()
        self._parts: dict[Agent, tuple[int, int]] = {}  # where each one starts and stops
        width = 0
        for agent in envs.agents:
            spaces = envs.spaces(agent)
            if spaces.key not in self._codes:
                self._codes[spaces.key] = FlatCode([x for x in spaces.obs.leaves if x.numeric])
            self._parts[agent] = width, (width := width + 1 + self._codes[spaces.key].width)
        self._latest = np.zeros((envs.size, width), np.float32)
        self._part_at = np.zeros((0, 2), np.int64)  # by place; empty for an undeclared agent

    def after(self, tick: Tick, beginning: bool) -> Array:
        if beginning:
            self._latest[tick.envs] = 0
        if (missing := tick.rewards.size - len(self._part_at)) > 0:
            self._part_at = np.pad(self._part_at, ((0, missing), (0, 0)))
        for place, agent, _ in tick.joined:
            self._part_at[place] = self._parts.get(agent, (0, 0))
        for seen in tick.observations:
            spaces, places, obs = seen.spaces, seen.places, seen.obs
            starts, stops = self._part_at[places].T
            if code := self._codes.get(spaces.key):
                flat = np.ones((len(places), 1 + code.width), np.float32)
                if code.width:
                    flat[:, 1:] = code.encode([each for each in obs if not each.dtype.hasobject])
                declared = starts < stops
                entries = starts[declared, None] + np.arange(1 + code.width)
                self._latest[places[declared, None] % self._size, entries] = flat[declared]
        self._remove(tick.terminated)
        state = self._latest[tick.envs]
        # The last state of an agent that is cut off stands for a future in which it goes on.
        self._remove(tick.truncated)
        return state

    def _remove(self, leaving: Array) -> None:
        for env, slot in np.argwhere(leaving).tolist():
            self._latest[env, slice(*self._part_at[slot * self._size + env])] = 0


def _vector(state: Any) -> Array:
    if isinstance(state, dict):
        state = [state[key] for key in sorted(state)]
    if isinstance(state, tuple | list):
        return np.concatenate([_vector(part) for part in state])
    return np.array(state, np.float32).ravel()
