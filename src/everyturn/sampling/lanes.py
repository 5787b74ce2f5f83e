"""The driver for single-agent environments. It works on arrays, with no loop over lanes."""

from typing import Any

import numpy as np

from everyturn.envs.adapter import Agent
from everyturn.envs.vector import Lanes, Seen
from everyturn.experience.log import SINGLE_AGENT
from everyturn.sampling.actors import Cast
from everyturn.sampling.driver import Driver, Options, checked_reward
from everyturn.sampling.rollout import Outcome
from everyturn.sampling.track import Checked, broken
from everyturn.spaces.agent import AgentSpaces
from everyturn.spaces.layout import Array, BadValueError, objects


class LaneDriver(Driver):
    """Lane i is slot i of the only track."""

    single_agent = True

    def __init__(
        self, envs: Lanes, cast: Cast, seed: np.random.SeedSequence, options: Options
    ) -> None:
        super().__init__(envs.size, cast, seed, options)
        self.envs, self.agents = envs, [SINGLE_AGENT]
        self._now, self._returns = np.zeros(self.size, np.int64), np.zeros(self.size)
        self._episodes: dict[int, tuple[str, int, int]] = {}

    def spaces(self, agent: Agent) -> AgentSpaces:
        return self.envs.spaces

    def start(self) -> None:
        self._track = self.track(self.cast(0, self.rng)(SINGLE_AGENT, self.envs.spaces))
        while len(self._track.heads) < self.size:
            self._track.claim()
        self._due = np.arange(self.size)
        self._begin(self._due, self.envs.reset([self.take_seed(env) for env in range(self.size)]))

    def advance(self) -> int:
        track, due = self._track, self._due
        actions = track.act(due, self.rng) if len(due) else self.envs.spaces.actions.zeros(0)
        seen, paid, terminated, truncated = self.envs.step(due, actions)
        done = terminated | truncated
        ended = due[done]
        # An int or a slice indexes quicker than an array does.
        lanes: Any = due if len(due) < self.size else 0 if self.size == 1 else slice(None)
        slots, now = lanes if type(lanes) is int else due, self._now[lanes] + 1
        rewards = self._rewards(paid, now)
        checked = self._check(seen, ~done if len(ended) else True, now)
        track.pay(slots, rewards, now)
        track.observe(slots, checked, now)
        self._now[lanes] = now
        self._returns[lanes] += rewards
        if len(ended):
            self._finish(ended, terminated[done])
        beginning = self.envs.restart(ended, self.take_seed)
        if beginning:
            self._begin(*beginning)
        if (beginning or len(ended)) and not (beginning and beginning[0] is ended):
            self._due = track.heads[: self.size].nonzero()[0]  # some lanes await a dummy step
        return len(due)

    def _rewards(self, paid: Any, now: Any) -> Any:
        if not now.ndim:
            return np.float64(checked_reward(paid[0], SINGLE_AGENT, now))
        try:
            rewards = np.array(paid, np.float64)
            if rewards.shape == now.shape and abs(rewards.dot(rewards)) < 1e76:
                return rewards
        except (TypeError, ValueError):
            pass
        pairs = zip(paid, now.tolist(), strict=True)
        return np.array([checked_reward(reward, SINGLE_AGENT, step) for reward, step in pairs])

    def _check(self, seen: Seen, must_act: Any, now: Array) -> Checked:
        try:
            return self._track.check(seen.obs, seen.infos, must_act, seen.batched)
        except BadValueError as error:
            raise broken(SINGLE_AGENT, now.ravel()[error.index], error) from None

    def _begin(self, lanes: Array, seen: Seen) -> None:
        now = np.zeros(len(lanes), np.int64)
        checked = self._check(seen, True, now)
        episodes = {lane: self.next_episode(lane) for lane in lanes.tolist()}
        self._episodes.update(episodes)
        ids, _, keys = zip(*episodes.values(), strict=True)
        self._track.assign(lanes, keys, 0, objects(ids), SINGLE_AGENT)
        self._track.observe(lanes, checked, now)
        self._now[lanes] = self._returns[lanes] = 0

    def _finish(self, lanes: Array, terminated: Array) -> None:
        now = self._now[lanes]
        self._track.end(lanes, terminated, now)
        actors: dict[Agent, str] = {SINGLE_AGENT: self._track.actor.name}
        columns = (lanes, now, terminated, self._returns[lanes])
        for lane, ticks, flag, total in zip(*(column.tolist() for column in columns), strict=True):
            eps_id, number, _ = self._episodes.pop(lane)
            self.outcomes.append(
                Outcome(eps_id, number, ticks, flag, {SINGLE_AGENT: total}, actors)
            )

    def clocks(self) -> dict[str, int]:
        now = self._now.tolist()
        return {episode[0]: now[lane] for lane, episode in self._episodes.items()}

    def close(self) -> None:
        self.envs.close()
