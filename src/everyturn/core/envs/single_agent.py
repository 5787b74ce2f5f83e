"""Ticks from single-agent environments, which have one slot each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from everyturn.core.envs.tick import (
    Agent,
    ContractError,
    Envs,
    Info,
    Tick,
    checked_observations,
    checked_reward,
)
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array, BadValueError, Tree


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
        spaces = self._spaces
        try:
            rewards = self._unpaid if paid is None else self._rewards(envs, paid)
            going = terminated is truncated is self._none_ended or ~(terminated | truncated)[envs]
            seen = checked_observations(spaces, envs, obs, infos, going, self.keep_infos, batched)
        except BadValueError as error:
            raise ContractError(envs.item(error.index), SINGLE_AGENT, error) from None
        return Tick(envs, [seen], rewards, self._no_flags, self._no_flags, terminated, truncated)

    def _rewards(self, envs: Array, paid: Any) -> Array:
        """[E, 1]."""
        try:
            rewards = np.array(paid, float)
            sound = rewards.shape == envs.shape and math.hypot(*rewards.tolist()) < 3e38
        except (TypeError, ValueError):
            sound = False
        if not sound:
            if isinstance(self._spaces.actions.space, gym_spaces.Tuple) and np.size(paid[0]) > 1:
                problem = (
                    f"is {paid[0]!r:.60}, not one finite number. A reward for each agent needs an "
                    "environment with n_agents, and with a Tuple of that many in both spaces"
                )
                raise BadValueError(0, (), problem).within("the reward")
            rewards = np.array([checked_reward(each, i) for i, each in enumerate(paid)])
        if len(envs) == self.size:
            return rewards[:, None]
        spread = self._unpaid.copy()
        spread[envs, 0] = rewards
        return spread
