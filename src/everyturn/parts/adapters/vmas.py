"""A scenario of VMAS as an array environment. VMAS is under the GPL, and only called from here."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.array_env import ArrayEnv, ArrayTick
from everyturn.core.spaces.layout import Array, Space, Tree, tree_map
from everyturn.errors import UsageError, require, suggest, whole_number


class Vmas(ArrayEnv):
    """Each agent is a group of its own. VMAS has no time limit unless it is given one."""

    def __init__(
        self, name: str, /, max_steps: int | None = 100, render_mode: str | None = None, **args: Any
    ) -> None:
        vmas = require("vmas", "vmas")
        known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
        if name not in known:
            raise UsageError(f"VMAS has no scenario {name!r}. {suggest(name, known)}")
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 1)
        self.device, self.render_mode = args.get("device", "cpu"), render_mode
        self._make = lambda num_envs, seed: vmas.make_env(
            name,
            num_envs=num_envs,
            seed=seed,
            max_steps=max_steps,
            wrapper=None,
            dict_spaces=True,
            terminated_truncated=True,
            **args,
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.start(1, 0)
        for warning in caught:
            if "passed but not used" in str(warning.message):
                raise UsageError(f"vmas:{name} does not take these env_args. {warning.message}")
        self.possible_agents = {agent.name: [agent.name] for agent in self._env.agents}
        self.observation_space = _converted(self._env.observation_space)
        self.action_space = _converted(self._env.action_space)

    def start(self, num_envs: int, seed: int) -> None:
        self._env = self._make(num_envs, seed)
        self._generators = list(self._env.vmas_random_state)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """All of VMAS draws from one set of generators, which an evaluation would disturb."""
        self._env.vmas_random_state[:] = self._generators
        result = method(*arguments)
        self._generators = list(self._env.vmas_random_state)
        return result

    def reset(self, envs: Array) -> ArrayTick:
        env = self._env
        if len(envs) == env.num_envs:
            self._call(functools.partial(env.reset, return_observations=False))
        else:
            for index in envs.tolist():
                self._call(functools.partial(env.reset_at, index, return_observations=False))
        obs, infos = _with_slots(self._call(env.get_from_scenario, True, False, True, False))
        return ArrayTick(obs, infos=infos)

    def step(self, actions: Tree) -> ArrayTick:
        sent = {agent: each[:, 0] for agent, each in actions.items()}
        obs, rewards, terminated, truncated, infos = self._call(self._env.step, sent)
        paid = np.stack([each.detach().cpu().reshape(-1) for each in rewards.values()], axis=1)
        return ArrayTick(_with_slots(obs), paid, terminated, truncated, infos=_with_slots(infos))

    def render(self) -> Any:
        return self._env.render(self.render_mode) if self.render_mode else None


def _with_slots(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf[:, None], tree)


def _converted(space: Any) -> Space:
    """VMAS has the spaces of the old `gym`."""
    if hasattr(space, "spaces"):
        return spaces.Dict({key: _converted(part) for key, part in space.items()})
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high, dtype=space.dtype)
    return spaces.MultiDiscrete(space.nvec) if hasattr(space, "nvec") else spaces.Discrete(space.n)
