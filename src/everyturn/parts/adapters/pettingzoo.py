"""PettingZoo's two protocols."""

from typing import Any

from everyturn.core.envs.adapter import (
    RESET,
    STEP,
    Adapter,
    Agent,
    Answer,
    by_agent,
    checked_flag,
    copy_info,
    unpack,
)
from everyturn.core.envs.sharing import layers
from everyturn.core.spaces.layout import Space, Tree, snapshot
from everyturn.errors import EnvError


class _ZooAdapter(Adapter):
    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def state(self, _: None = None) -> Any:
        try:
            return super().state()
        except TypeError:
            # Some games keep data under that name, which PettingZoo's wrappers try to call.
            if callable(getattr(getattr(self.env, "unwrapped", self.env), "state", None)):
                raise
            return None


class AECAdapter(_ZooAdapter):
    """One agent acts at a time. The extra turns of finished agents are part of the same tick."""

    _restarted = False  # whether the environment has begun its next game by itself

    def reset(self, seed: int | None) -> Answer:
        if seed is not None or not self._restarted:
            self.env.reset(seed=seed)
        self.now, self._restarted, self.endings = 0, False, {}
        return self._answer()

    def step(self, actions: dict[Agent, Tree]) -> Answer:
        (action,) = actions.values()
        self.env.step(action)
        self.now += 1
        return self._answer()

    def _answer(self) -> Answer:
        env = self.env
        # `rewards` tells on which tick a reward was paid, which the sum in `last()` does not.
        answer = Answer({}, {}, dict(env.rewards), {})
        while env.agents and not self._restarted:
            agent = env.agent_selection
            if agent in answer.ended:
                raise EnvError(f"Agent {agent!r} has ended, but step(None) did not remove it.")
            obs, _, terminated, truncated, info = self._last(agent)
            terminated = checked_flag(terminated, "terminated", agent, self.now)
            truncated = checked_flag(truncated, "truncated", agent, self.now)
            answer.obs[agent], answer.infos[agent] = snapshot(obs), copy_info(info, self.keep_infos)
            if not (terminated or truncated):
                return answer
            answer.ended[agent] = terminated
            self.note_endings({agent: info}, [agent])
            if obs is None:
                del answer.obs[agent]
            alone = len(env.agents) == 1
            env.step(None)
            if alone and agent in env.agents:  # as with MultiEpisodeEnv
                self._restarted = not (env.terminations[agent] or env.truncations[agent])
        answer.over, answer.terminated = True, any(answer.ended.values())
        return answer

    def _last(self, agent: Agent) -> Any:
        """PettingZoo's own `last()` reads two more attributes, each through every wrapper."""
        env = self.env
        if getattr(env.last, "__qualname__", "") != "AECEnv.last" or env.last.__self__ is not env:
            return env.last()
        obs = env.observe(agent)
        return obs, 0, env.terminations[agent], env.truncations[agent], env.infos[agent]


class ParallelAdapter(_ZooAdapter):
    """All of `env.agents` act at once, unless it is a turn-based game in this form."""

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        super().__init__(env, keep_infos)
        # This wrapper takes the action of the agent whose turn it is, and discards the others.
        name = "turn_based_aec_to_parallel_wrapper"
        self._turns = next((x.aec_env for x in layers(env) if type(x).__name__ == name), None)

    def reset(self, seed: int | None) -> Answer:
        obs, infos = unpack(self.env.reset(seed=seed), "reset", RESET)
        self.now, self.endings = 0, {}
        due = self._due(self._live(obs))
        return Answer(
            {agent: snapshot(obs[agent]) for agent in due}, self.copy_infos(infos, due), {}, {}
        )

    def step(self, actions: dict[Agent, Tree]) -> Answer:
        acted = list(actions)
        obs, rewards, terminateds, truncateds, infos = unpack(self.env.step(actions), "step", STEP)
        self.now += 1
        ended = self.ends(terminateds, truncateds)
        live = self._live(obs, ended)
        # An agent that leaves with no flag has not been told that it has no future.
        ended.update({agent: False for agent in acted if agent not in live and agent not in ended})
        due = self._due(live)
        seen = {agent: snapshot(obs[agent]) for agent in obs if agent in due or agent in ended}
        self.note_endings(infos, ended)
        infos = self.copy_infos(infos, seen | ended)
        return Answer(seen, infos, dict(by_agent(rewards)), ended, not live, any(ended.values()))

    def _live(self, obs: dict[Agent, Tree], ended: Any = ()) -> dict[Agent, None]:
        live = dict.fromkeys(agent for agent in self.env.agents if agent not in ended)
        for agent in live.keys() - by_agent(obs).keys():
            raise EnvError(f"Agent {agent!r} is in env.agents, but got no observation.")
        return live

    def _due(self, live: dict[Agent, None]) -> dict[Agent, None]:
        return {self._turns.agent_selection: None} if live and self._turns is not None else live
