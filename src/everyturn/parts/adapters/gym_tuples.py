"""Many agents behind Gymnasium's interface, with tuples of spaces, as in lbforaging and RWARE."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from everyturn.core.envs.adapter import (
    RESET,
    STEP,
    Adapter,
    Agent,
    Answer,
    checked_flag,
    copy_info,
    mask_method,
    unpack,
    with_mask,
)
from everyturn.core.envs.sharing import require_unused
from everyturn.core.envs.time_limits import out_of_time
from everyturn.core.spaces.layout import Space, Tree, snapshot
from everyturn.core.spaces.masks import MASK
from everyturn.errors import EnvError


def pays_each_agent(env: Any) -> bool:
    """Whether `env` has `n_agents`, a part of each space for each, and a list of rewards.

    With one reward it is one agent that moves all the parts. Only a step tells the two apart.
    """
    both = env.observation_space, env.action_space
    if not all(isinstance(each, spaces.Tuple) for each in both):
        return False
    if set(map(len, both)) != {getattr(getattr(env, "unwrapped", env), "n_agents", None)}:
        return False
    require_unused(env)
    with suppress(Exception):  # a broken environment gets its error where the step is known
        choices, (_, info) = copy.deepcopy(env.action_space), env.reset(seed=0)
        choices.seed(0)
        if method := mask_method(env):
            info = {MASK: method()}
        masks = tuple(np.int8(each) for each in info[MASK]) if MASK in info else None
        reward = env.step(choices.sample(masks))[1]
        return isinstance(reward, list | tuple) or np.size(reward) > 1
    return False


class GymTuplesAdapter(Adapter):
    """All agents act at each step, and end together."""

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        super().__init__(env, keep_infos)
        self._places = {f"agent_{place}": place for place in range(len(env.action_space))}
        self._action_masks = mask_method(env)

    @property
    def agents(self) -> list[Agent]:
        return list(self._places)

    def spaces(self, agent: Any) -> tuple[Space, Space]:
        place = self._places[agent]
        return self.env.observation_space[place], self.env.action_space[place]

    def reset(self, seed: int | None) -> Answer:
        obs, info = unpack(self.env.reset(seed=seed), "reset", RESET)
        self.now = 0
        return Answer(self._by_agent(obs, "observations"), self._infos(info), {}, {})

    def step(self, actions: dict[Agent, Tree]) -> Answer:
        result = self.env.step(tuple(actions[agent] for agent in self._places))
        obs, rewards, terminated, truncated, info = unpack(result, "step", STEP)
        self.now += 1
        terminated = checked_flag(terminated, "terminated", "agent_0", self.now)
        over = checked_flag(truncated, "truncated", "agent_0", self.now) or terminated
        terminated = terminated and not out_of_time(self.env)
        seen, paid = self._by_agent(obs, "observations"), self._by_agent(rewards, "rewards")
        if over:
            self.note_endings(dict.fromkeys(self._places, info), self._places)
        return Answer(seen, self._infos(info), paid, {}, over, terminated)

    def _by_agent(self, values: Any, name: str) -> dict[Agent, Any]:
        listed = isinstance(values, list | tuple) or np.ndim(values) > 0
        if not listed or len(values) != len(self._places):
            raise EnvError(
                f"At step {self.now}, the environment's {name} are {values!r:.100}, not one for "
                f"each of its {len(self._places)} agents."
            )
        return dict(zip(self._places, map(snapshot, values), strict=True))

    def _infos(self, info: Any) -> dict[Agent, Any]:
        """Each agent gets the whole info, but only its own mask."""
        info = copy_info(info, self.keep_infos)
        if self._action_masks:
            info = with_mask(info, self._action_masks())
        if not info:
            return {}
        masks = self._by_agent(info[MASK], "action masks") if MASK in info else {}
        return {agent: info | {MASK: masks[agent]} if masks else info for agent in self._places}
