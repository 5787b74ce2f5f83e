"""Ticks from single-agent environments, which have one slot each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from everyturn.envs.adapters.base import AdapterGroup
from everyturn.envs.tick import (
    Actions,
    Agent,
    ContractError,
    Envs,
    Info,
    SeedOf,
    Tick,
    checked_observations,
    checked_reward,
)
from everyturn.experience.columns import SINGLE_AGENT
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, BadValueError, Tree


class SingleAgentEnvs(Envs):
    single_agent = True

    def __init__(self, size: int, spaces: AgentSpaces, keep_infos: bool) -> None:
        self.size, self.agents, self.keep_infos = size, [SINGLE_AGENT], keep_infos
        self._spaces, self._all = spaces, np.arange(size)
        self._unpaid, self._no_flags = np.zeros((size, 1)), np.zeros((size, 1), bool)
        self._none_ended = np.zeros(size, bool)

    def spaces(self, agent: Agent) -> AgentSpaces:
        return self._spaces

    def _first(self, envs: Array, obs: Tree, infos: Sequence[Info], batched: bool) -> Tick:
        """The tick of `envs` after a reset. `obs` has their observations, or one batch of them."""
        tick = self._later(envs, obs, infos, batched, None, self._none_ended, self._none_ended)
        tick.joined = [(env, SINGLE_AGENT, self._spaces) for env in envs.tolist()]
        return tick

    def _later(
        self,
        envs: Array,
        obs: Tree,
        infos: Sequence[Info],
        batched: bool,
        paid: Any,
        terminated: Array,
        truncated: Array,
    ) -> Tick:
        """The tick of `envs` after a step. `paid` is for those, and the flags [E] are for all."""
        try:
            rewards = self._unpaid if paid is None else self._rewards(envs, paid)
            masked = self._spaces.masks.in_obs or any(infos)
            must_act = ~(terminated | truncated)[envs] if masked else True
            seen = checked_observations(
                self._spaces, envs, obs, infos, must_act, self.keep_infos, batched
            )
        except BadValueError as error:
            raise ContractError(envs.item(error.index), SINGLE_AGENT, error) from None
        return Tick(envs, [seen], rewards, self._no_flags, self._no_flags, terminated, truncated)

    def _rewards(self, envs: Array, paid: Any) -> Array:
        """[E, 1]."""
        try:
            rewards = np.array(paid, np.float64)
            sound = rewards.shape == envs.shape and float(rewards.dot(rewards)) < 1e76
        except (TypeError, ValueError):
            sound = False
        if not sound:
            rewards = np.array([checked_reward(each, i) for i, each in enumerate(paid)])
        if len(envs) == self.size:
            return rewards[:, None]
        spread = self._unpaid.copy()
        spread[envs, 0] = rewards
        return spread


class GymEnvs(SingleAgentEnvs):
    """Plain Gymnasium environments: a group of `GymAdapter`s."""

    def __init__(self, group: AdapterGroup, keep_infos: bool) -> None:
        super().__init__(group.size, AgentSpaces(*group.spaces(0, SINGLE_AGENT)), keep_infos)
        self.group, self.objects = group, group.objects

    def reset(self, seed_of: SeedOf) -> Tick:
        return self.restart(self._all, seed_of)

    def restart(self, ended: Array, seed_of: SeedOf) -> Tick:
        seeds = [(env, seed_of(env)) for env in ended.tolist()]
        obs, infos = zip(*self.group.call("reset", seeds), strict=True)
        return self._first(ended, obs, infos, False)

    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        given = dict.fromkeys(range(self.size))
        for spaces, places, columns in actions:
            values = spaces.actions.unstack(columns, len(places))
            given.update(zip(places.tolist(), values, strict=True))
        obs, paid, ends, cuts, infos = zip(*self.group.call("step", given.items()), strict=True)
        terminated = np.array(ends, bool) if any(ends) else self._none_ended
        truncated = np.array(cuts, bool) if any(cuts) else self._none_ended
        return self._later(envs, obs, infos, False, paid, terminated, truncated)

    def states(self, envs: Array) -> list[Any]:
        return self.group.states(envs)

    def render(self) -> Any:
        return self.group.adapters[0].render()

    def close(self) -> None:
        self.group.close()
