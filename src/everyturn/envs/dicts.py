"""RLlib's multi-agent protocol of sparse dicts, recognised by its methods."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from everyturn.envs.adapter import RESET, STEP, Adapter, Agent, Tick, unpack
from everyturn.errors import EnvError
from everyturn.spaces.layout import Space, Tree, snapshot

ALL = "__all__"
_NOT_AGENTS = (ALL, "__common__")


class DictAdapter(Adapter):
    @property
    def agents(self) -> list[Agent]:
        return super().agents or list(getattr(self.env, "observation_spaces", None) or ())

    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self._space("observation", agent), self._space("action", agent)

    def _space(self, kind: str, agent: Agent) -> Space:
        try:
            if hasattr(self.env, f"get_{kind}_space"):
                space = getattr(self.env, f"get_{kind}_space")(agent)
            elif by_agent := getattr(self.env, f"{kind}_spaces", None):
                space = by_agent[agent]
            else:
                space = getattr(self.env, f"{kind}_space", None)
                if isinstance(space, Mapping):
                    space = dict(space).get(agent, space)
        except KeyError:
            space = None
        if not isinstance(space, spaces.Space):
            raise EnvError(f"The environment gives no {kind} space for agent {agent!r}.")
        return space

    def reset(self, seed: int | None) -> Tick:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", RESET)
        obs = _copied(obs)
        return Tick(obs, self.copy_infos(infos, obs), {}, {})

    def step(self, actions: dict[Agent, Tree]) -> Tick:
        obs, rewards, terminateds, truncateds, infos = unpack(self.env.step(actions), "step", STEP)
        obs, rewards = _copied(obs), _copied(rewards)
        terminated = bool(_by_agent(terminateds).get(ALL))
        over = bool(_by_agent(truncateds).get(ALL)) or terminated
        ended = {agent: terminated for agent, flag in truncateds.items() if flag}
        ended.update({agent: True for agent, flag in terminateds.items() if flag})
        ended.pop(ALL, None)
        return Tick(obs, self.copy_infos(infos, obs), rewards, ended, over, terminated)


def _by_agent(values: Any) -> Mapping[Agent, Any]:
    if type(values) is not dict and not isinstance(values, Mapping):
        raise EnvError(f"A multi-agent environment returns dicts by agent, not {values!r:.100}.")
    return values


def _copied(values: Any) -> dict[Agent, Any]:
    items = _by_agent(values).items()
    return {agent: snapshot(value) for agent, value in items if agent not in _NOT_AGENTS}
