"""RLlib's multi-agent protocol of sparse dicts, recognised by its methods."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from everyturn.core.envs.adapter import (
    ALL,
    NOT_AGENTS,
    RESET,
    STEP,
    Adapter,
    Agent,
    Answer,
    behind_make,
    by_agent,
    unpack,
)
from everyturn.core.spaces.layout import Space, Tree, snapshot
from everyturn.errors import EnvError


class RLlibAdapter(Adapter):
    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        inner, self._limit = behind_make(env)
        super().__init__(inner, keep_infos)
        self._playing: set[Agent] = set()

    @property
    def agents(self) -> list[Agent]:
        return super().agents or list(getattr(self.env, "observation_spaces", None) or ())

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self._space("observation", agent), self._space("action", agent)

    def _space(self, kind: str, agent: Agent) -> Space:
        env = self.env
        try:
            if hasattr(env, f"get_{kind}_space"):
                space = getattr(env, f"get_{kind}_space")(agent)
            elif each := getattr(env, f"{kind}_spaces", None):
                space = each[agent]
            else:
                space = getattr(env, f"{kind}_space", None)
                if isinstance(space, Mapping):
                    space = dict(space).get(agent, space)
        except KeyError:
            space = None
        if not isinstance(space, spaces.Space):
            raise EnvError(f"The environment gives no {kind} space for agent {agent!r}.")
        return space

    def reset(self, seed: int | None) -> Answer:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", RESET)
        obs = _copied(obs)
        self.now, self._playing, self.endings = 0, set(obs), {}
        return Answer(obs, self.copy_infos(infos, obs), {}, {})

    def step(self, actions: dict[Agent, Tree]) -> Answer:
        obs, rewards, terminateds, truncateds, infos = unpack(self.env.step(actions), "step", STEP)
        self.now += 1
        obs = _copied(obs)
        rewards = {a: each for a, each in by_agent(rewards).items() if each is not None}
        ended = self.ends(terminateds, truncateds)
        over, terminated = ALL in ended or self.now >= self._limit, ended.pop(ALL, False)
        self._playing.update(obs)
        leaving = [*(self._playing if over else ended)]  # they may get an info and no observation
        self.note_endings(infos, [*leaving, *NOT_AGENTS] if over else leaving)
        infos = self.copy_infos(infos, [*obs, *leaving])
        self._playing.difference_update(leaving)
        return Answer(obs, infos, rewards, ended, over, terminated)


def _copied(values: Any) -> dict[Agent, Any]:
    items = by_agent(values).items()
    return {agent: snapshot(value) for agent, value in items if agent not in NOT_AGENTS}
