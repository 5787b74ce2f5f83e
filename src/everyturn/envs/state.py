"""The global state that a central critic reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from everyturn.envs.adapter import Adapter, Agent, Tick
from everyturn.errors import UsageError
from everyturn.experience.log import GLOBAL_STATE
from everyturn.spaces.flat import FlatCode
from everyturn.spaces.layout import Array, BadValueError, Layout, Space, Tree


class InfoWithState(dict[str, Any]):
    """An info whose "global_state" is the critic's, and no key of the environment's own."""


class WithState(Adapter):
    """Adds one float vector to the info of each observation.

    It is `env.state()` where there is one. Otherwise each declared agent has a place in it: a 1 and
    its latest observation while it is in the episode, and zeros before and after.
    """

    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner.env, inner.keep_infos)
        self.inner, self.single_agent = inner, inner.single_agent
        self._places: dict[Agent, tuple[Layout, FlatCode, slice]] = {}
        self._laid_out = False
        self._latest = np.zeros(0, np.float32)

    @property
    def agents(self) -> list[Agent]:
        return self.inner.agents

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self.inner.spaces(agent)

    def reset(self, seed: int | None) -> Tick:
        tick = self.inner.reset(seed)
        if not self._laid_out:
            self._places = self._lay_out() if self.inner.state() is None else {}
            self._laid_out = True
        self._latest[:] = 0
        return self._stamp(tick)

    def step(self, actions: dict[Agent, Tree]) -> Tick:
        return self._stamp(self.inner.step(actions))

    def _lay_out(self) -> dict[Agent, tuple[Layout, FlatCode, slice]]:
        if not self.agents:
            raise UsageError(
                "A central critic needs the environment's state(), or else its possible_agents."
            )
        places, width = {}, 0
        for agent in self.agents:
            layout = Layout(self.spaces(agent)[0])
            code = FlatCode([leaf for leaf in layout.leaves if leaf.numeric])
            places[agent] = layout, code, slice(width, width + 1 + code.width)
            width += 1 + code.width
        self._latest = np.zeros(width, np.float32)
        return places

    def _stamp(self, tick: Tick) -> Tick:
        if self._places:
            self._note_observations(tick)
            # The last state of an agent that is cut off stands for a future in which it goes on.
            last = self._without(agent for agent, terminated in tick.ended.items() if terminated)
            state = last if tick.over or not tick.ended else self._without(tick.ended)
        else:
            last = state = _vector(self.inner.state())
        for agent in tick.obs:
            seen = last if agent in tick.ended else state
            tick.infos[agent] = InfoWithState({**tick.infos.get(agent, {}), GLOBAL_STATE: seen})
        return tick

    def _note_observations(self, tick: Tick) -> None:
        for agent in tick.obs.keys() & self._places.keys():
            layout, code, place = self._places[agent]
            try:
                columns = layout.stack([tick.obs[agent]])
            except BadValueError:
                continue  # the runner reports it, with the step
            entries = self._latest[place]
            entries[0], entries[1:] = 1, code.encode([c for c in columns if c.dtype != object])

    def _without(self, agents: Iterable[Agent]) -> Array:
        for agent in self._places.keys() & agents:
            self._latest[self._places[agent][2]] = 0
        return self._latest.copy()


def _vector(state: Any) -> Array:
    if isinstance(state, dict):
        state = [state[key] for key in sorted(state)]
    if isinstance(state, tuple | list):
        return np.concatenate([_vector(part) for part in state])
    return np.array(state, np.float32).ravel()
