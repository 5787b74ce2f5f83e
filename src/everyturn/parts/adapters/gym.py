"""A Gymnasium environment: the case of one agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from everyturn.core.envs.adapter import (
    RESET,
    STEP,
    Adapter,
    AdapterGroup,
    Agent,
    GroupedEnvs,
    Info,
    checked_flag,
    copy_info,
    mask_method,
    unpack,
    with_mask,
)
from everyturn.core.envs.single_agent import SingleAgentEnvs
from everyturn.core.envs.tick import Actions, SeedOf, Tick
from everyturn.core.envs.time_limits import out_of_time
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import signature
from everyturn.core.spaces.layout import Array, Space, Tree, snapshot
from everyturn.errors import EnvError


class GymAdapter(Adapter):
    single_agent = True

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        super().__init__(env, keep_infos)
        self._action_masks = mask_method(env)

    @property
    def agents(self) -> list[Agent]:
        return [SINGLE_AGENT]

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self.env.observation_space, self.env.action_space

    def reset(self, seed: int | None) -> tuple[Tree, Info]:
        obs, info = unpack(self.env.reset(seed=seed), "reset", RESET)
        self.now = 0
        return snapshot(obs), self._info(info)

    def step(self, action: Tree) -> tuple[Tree, Any, bool, bool, Info]:
        result = self.env.step(action)
        if type(result) is not tuple or len(result) != 5:
            unpack(result, "step", STEP)
        obs, reward, terminated, truncated, info = result
        obs = obs.copy() if type(obs) is np.ndarray else snapshot(obs)
        self.now += 1
        if terminated is not False:
            terminated = checked_flag(terminated, "terminated", SINGLE_AGENT, self.now)
        if truncated is not False:
            truncated = checked_flag(truncated, "truncated", SINGLE_AGENT, self.now)
        if terminated or truncated:
            if terminated and out_of_time(self.env):
                terminated, truncated = False, True
            self.note_endings({SINGLE_AGENT: info}, [SINGLE_AGENT])
        info = self._info(info) if info or self._action_masks else {}
        return obs, reward, terminated, truncated, info

    def _info(self, info: Info) -> Info:
        copied = copy_info(info, self.keep_infos)
        return with_mask(copied, self._action_masks()) if self._action_masks else copied


class GymEnvs(GroupedEnvs, SingleAgentEnvs):
    """Plain Gymnasium environments: a group of `GymAdapter`s."""

    def __init__(self, group: AdapterGroup, keep_infos: bool) -> None:
        super().__init__(group.size, AgentSpaces(*group.spaces(0, SINGLE_AGENT)), keep_infos)
        self.group, self.objects = group, group.objects
        first = self._spaces.actions.space
        for env in range(1, group.size):
            if signature(other := group.spaces(env, SINGLE_AGENT)[1]) != signature(first):
                group.close()
                raise EnvError(
                    f"Copy {env} of the environment has the actions {other}, but copy 0 has "
                    f"{first}. Give all copies one action space, and mask what some of them lack."
                )

    def reset(self, seed_of: SeedOf) -> Tick:
        return self.restart(self._all, seed_of)

    def restart(self, ended: Array, seed_of: SeedOf) -> Tick:
        seeds = [(env, seed_of(env)) for env in ended.tolist()]
        obs, infos = zip(*self.group.call("reset", seeds), strict=True)
        return self._first(ended, obs, infos, False)

    def step(self, envs: Array, actions: Sequence[Actions]) -> Tick:
        given: list[Any] = [None] * self.size
        for spaces, places, columns in actions:
            chosen = spaces.actions.unstack(columns, len(places))
            if places is envs:  # as is usual
                given = chosen
                break
            for place, action in zip(places.tolist(), chosen):  # noqa: B905
                given[place] = action
        answers = self.group.call("step", enumerate(given))
        obs, paid, ends, cuts, infos = zip(*answers)  # noqa: B905 (a keyword doubles its cost)
        terminated = np.array(ends, bool) if any(ends) else self._none_ended
        truncated = np.array(cuts, bool) if any(cuts) else self._none_ended
        return self._later(envs, obs, infos, False, paid, terminated, truncated)
