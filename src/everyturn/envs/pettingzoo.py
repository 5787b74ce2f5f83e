"""PettingZoo's two protocols."""

from typing import Any

from everyturn.envs.adapter import RESET, STEP, Adapter, Agent, Tick, copy_info, unpack
from everyturn.errors import EnvError
from everyturn.spaces.layout import Space, Tree, snapshot


class _ZooAdapter(Adapter):
    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)


class AECAdapter(_ZooAdapter):
    """One agent acts at a time. The extra turns of finished agents are part of the same tick."""

    def reset(self, seed: int | None) -> Tick:
        self.env.reset(seed=seed)
        return self._tick()

    def step(self, actions: dict[Agent, Tree]) -> Tick:
        (action,) = actions.values()
        self.env.step(action)
        return self._tick()

    def _tick(self) -> Tick:
        env = self.env
        # `rewards` tells on which tick a reward was paid, which the sum in `last()` does not.
        tick = Tick({}, {}, dict(env.rewards), {})
        while env.agents:
            agent = env.agent_selection
            if agent in tick.ended:
                raise EnvError(f"Agent {agent!r} has ended, but step(None) did not remove it.")
            obs, _, terminated, truncated, info = env.last()
            tick.obs[agent], tick.infos[agent] = snapshot(obs), copy_info(info, self.keep_infos)
            if not (terminated or truncated):
                return tick
            tick.ended[agent] = bool(terminated)
            if obs is None:
                del tick.obs[agent]
            env.step(None)
        tick.over, tick.terminated = True, any(tick.ended.values())
        return tick


class ParallelAdapter(_ZooAdapter):
    """All of `env.agents` act at once."""

    def reset(self, seed: int | None) -> Tick:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", RESET)
        live = self._live(obs)
        return Tick(
            {agent: snapshot(obs[agent]) for agent in live}, self.copy_infos(infos, live), {}, {}
        )

    def step(self, actions: dict[Agent, Tree]) -> Tick:
        acted = list(actions)
        obs, rewards, terminateds, truncateds, infos = unpack(self.env.step(actions), "step", STEP)
        ended = {agent: False for agent, flag in truncateds.items() if flag}
        ended.update({agent: True for agent, flag in terminateds.items() if flag})
        live = self._live(obs, ended)
        # An agent that leaves with no flag has not been told that it has no future.
        ended.update({agent: False for agent in acted if agent not in live and agent not in ended})
        seen = {agent: snapshot(obs[agent]) for agent in obs if agent in live or agent in ended}
        infos = self.copy_infos(infos, seen)
        return Tick(seen, infos, dict(rewards), ended, not live, any(ended.values()))

    def _live(self, obs: dict[Agent, Tree], ended: Any = ()) -> dict[Agent, None]:
        live = dict.fromkeys(agent for agent in self.env.agents if agent not in ended)
        for agent in live.keys() - obs.keys():
            raise EnvError(f"Agent {agent!r} is in env.agents, but got no observation.")
        return live
