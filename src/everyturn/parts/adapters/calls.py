"""From the calls of a simulator that owns its loop to the answers that a step would give."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from numpy import ndarray

from everyturn.core.envs.adapter import NOT_AGENTS, Answer, copy_info
from everyturn.core.envs.tick import Agent, Info, checked_reward
from everyturn.core.spaces.layout import BadValueError, Tree, snapshot
from everyturn.core.spaces.masks import MASK
from everyturn.errors import EnvError


def _blank() -> Answer:
    return Answer({}, {}, {}, {}, False, False, None, [], [])


class Calls:
    """One episode's calls. Rewards and ends wait for the next `ask` or `finish`, which is a tick.

    A call copies what it keeps. One that raises changes nothing. Each takes the `time` on the
    simulator's clock, which is by default the latest one given. Without `keep_infos`, an info
    holds only its mask.
    """

    def __init__(self, keep_infos: bool = True) -> None:
        self.time: float | None = None
        self.playing: dict[Agent, None] = {}  # those that have acted and not ended
        self.endings: dict[Agent, Info] = {}  # the infos with which agents ended
        self._keep_infos, self._ended = keep_infos, set[Agent]()
        self._asked = self._terminated = False
        self._answer: Any = _blank()

    def ask(
        self,
        obs: Mapping[Agent, Tree],
        masks: Mapping[Agent, Any] | None = None,
        infos: Mapping[Agent, Info | None] | None = None,
        time: float | None = None,
    ) -> Answer:
        """The tick after which the agents in `obs` must act."""
        now, seen, notes = self._checked_time(time), {}, {}
        for agent, each in obs.items():
            if agent in self._ended or agent in NOT_AGENTS:
                raise EnvError(f"Agent {agent!r} has ended, or its id is taken. Give it a new id.")
            seen[agent] = snapshot(each)
        if masks or infos:
            for agent in [*(masks or ()), *(infos or ())]:
                if agent not in seen:
                    raise EnvError(f"Agent {agent!r} has a mask or an info, but no observation.")
                notes[agent] = self._info((infos or {}).get(agent), (masks or {}).get(agent))
        answer, self._answer = self._answer, _blank()
        answer.obs |= seen
        answer.infos |= notes
        self.playing |= dict.fromkeys(seen)
        self.time = answer.time = now
        self._asked = True
        return answer

    def ask_one(
        self, agent: Agent, obs: Tree, mask: Any, info: Info | None, time: float | None
    ) -> Answer:
        """`ask` for one agent, which is quicker if that has acted before."""
        if agent not in self.playing:
            return self.ask({agent: obs}, {agent: mask}, {agent: info}, time)
        now = self.time if time is None or time is self.time else self._checked_time(time)
        answer = self._answer
        seen = obs.copy() if type(obs) is ndarray and not obs.dtype.hasobject else snapshot(obs)
        if not (mask is None is info):
            answer.infos[agent] = self._info(info, mask)
        answer.obs[agent], answer.time, self.time = seen, now, now
        self._answer = _blank()
        return answer

    def reward(self, agent: Agent, amount: float, time: float | None = None) -> None:
        now = self.time if time is None or time is self.time else self._checked_time(time)
        if type(amount) is not float or not -3e38 < amount < 3e38:
            try:
                amount = checked_reward(amount)
            except BadValueError as error:
                raise EnvError(f"For agent {agent!r}, {error}.") from None
        rewards = self._answer.rewards
        rewards[agent], self.time = rewards.get(agent, 0.0) + amount, now
        if amount and now is not None:
            self._answer.payments.append((agent, amount, now))

    def end(
        self,
        agent: Agent = None,
        obs: Tree = None,
        truncated: bool = False,
        info: Info | None = None,
        time: float | None = None,
    ) -> None:
        """Without an `agent`, it ends all that are playing."""
        now, answer, kept = self._checked_time(time), self._answer, self._info(info, None)
        if agent in self._ended:
            raise EnvError(f"Agent {agent!r} has ended already.")
        if agent is None and obs is not None:
            raise EnvError("A final observation needs the agent whose it is.")
        if agent not in self.playing and agent is not None and obs is None:
            raise EnvError(
                f"Agent {agent!r} has not acted, so it cannot end without an observation. Those "
                f"that are playing are {[*self.playing]!r:.100}."
            )
        if obs is not None:
            answer.obs[agent] = snapshot(obs)
        for each in [*self.playing] if agent is None else [agent]:
            self.playing.pop(each, None)
            self._ended.add(each)
            answer.end_times.append((each, now))
            answer.ended[each], answer.infos[each] = not truncated, kept
            self._terminated |= not truncated
            if info:
                self.endings[each] = dict(info)
        self.time = now

    def finish(self) -> Answer:
        """The last tick. All who have acted must have ended."""
        if self.playing:
            raise EnvError(
                f"The episode is over, but the steps of {[*self.playing]!r:.100} are still open. "
                "Call sim.end(agent, obs) for each, with truncated=True if only time ran out."
            )
        answer = self._answer
        answer.over, answer.terminated, answer.time = True, self._terminated, self.time
        return answer

    def _checked_time(self, time: Any) -> float | None:
        if time is None:
            return self.time
        if type(time) is float and self.time is not None and self.time <= time < math.inf:
            return time
        if type(time) is not float:
            if not isinstance(time, Real) or isinstance(time, bool):
                raise EnvError(f"time is {time!r:.60}, not a number.")
            time = float(time)
        if not math.isfinite(time):
            raise EnvError(f"time is {time}, not a finite number.")
        if self.time is None and self._asked:
            raise EnvError("This call has a time, so the episode's first decision needs one too.")
        if self.time is not None and time < self.time:
            raise EnvError(f"The clock ran backward, from {self.time} to {time}.")
        return time

    def _info(self, info: Info | None, mask: Any) -> Info:
        if not (info is None or isinstance(info, Mapping)):
            raise EnvError(f"An info is a dict, not {info!r:.60}.")
        kept = copy_info(info, self._keep_infos)
        return kept if mask is None else kept | {MASK: snapshot(mask)}
