"""A simulator that keeps its own loop, and asks for each decision when it needs one."""

import copy
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from greenlet import GreenletExit, getcurrent, greenlet
from gymnasium import Space

from everyturn.core.envs.adapter import Adapter, Answer
from everyturn.core.envs.tick import Agent, Info
from everyturn.core.spaces.layout import Layout, Tree
from everyturn.errors import EnvError, UsageError
from everyturn.parts.adapters.calls import Calls

Spaces: TypeAlias = Space[Any] | Mapping[Agent, Space[Any]] | Callable[[Agent], Space[Any]]
_SEEDS = 2**31


class Sim:
    """What the function of a `Simulation` gets. `seed` is an integer for this episode's draws.

    Each call takes the `time` on [the simulation's clock](time.md). It is optional, and by default
    the latest one given.
    """

    def __init__(self, seed: int, calls: Calls, decide: Callable[[Answer], Any]) -> None:
        self.seed, self._calls, self._decide = seed, calls, decide

    def act(
        self,
        agent: Agent,
        obs: Tree,
        *,
        mask: Any = None,
        info: Info | None = None,
        time: float | None = None,
    ) -> Any:
        """Return the agent's action. Its earlier step closes on this observation.

        `mask` marks the legal actions, and reaches a policy as `info["action_mask"]`.
        """
        return self._decide(self._calls.ask_one(agent, obs, mask, info, time))[agent]

    def act_all(
        self,
        obs: Mapping[Agent, Tree],
        *,
        masks: Mapping[Agent, Any] | None = None,
        infos: Mapping[Agent, Info] | None = None,
        time: float | None = None,
    ) -> dict[Agent, Any]:
        """Return the actions of several agents that decide at once. All dicts are by agent."""
        if not isinstance(obs, Mapping):
            raise EnvError(f"act_all takes a dict of observations by agent, not {obs!r:.60}.")
        return self._decide(self._calls.ask(obs, masks, infos, time)) if obs else {}

    def reward(self, agent: Agent, amount: float, *, time: float | None = None) -> None:
        """Pay an agent. The reward goes to its latest decision."""
        self._calls.reward(agent, amount, time)

    def end(
        self,
        agent: Agent = None,
        obs: Tree = None,
        *,
        truncated: bool = False,
        info: Info | None = None,
        time: float | None = None,
    ) -> None:
        """End one agent, or by default all that have acted and not ended.

        With `truncated=True`, its future is estimated from the final observation `obs`, or else
        from its last one. The numbers in `info` are reported.
        """
        self._calls.end(agent, obs, truncated, info, time)


class SimulationAdapter(Adapter):
    """Runs each episode in a greenlet, which is suspended while its agents decide."""

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        super().__init__(env, keep_infos)
        self._rng, self._running = np.random.default_rng(), list[_Episode]()
        # The collector of garbage leaves a suspended greenlet alone if that refers to itself.
        weakref.finalize(self, _unwind, self._running)

    def spaces(self, agent: Agent) -> tuple[Space[Any], Space[Any]]:
        return self.env._space("observation_space", agent), self.env._space("action_space", agent)

    def reset(self, seed: int | None) -> Answer:
        self.close()
        if seed is None:
            seed = int(self._rng.integers(_SEEDS))
        else:
            self._rng = np.random.default_rng(seed)
        self._calls = Calls(self.keep_infos)
        self._running.append(episode := _Episode(self.env._episode))
        self.endings = self._calls.endings
        return self.step(Sim(seed, self._calls, episode.wait))

    def step(self, actions: Any) -> Answer:
        return self._running[0].resume(actions) or self._calls.finish()

    def render(self) -> None:
        return None

    def close(self) -> None:
        _unwind(self._running)


class _Episode:
    """One call of the function. The simulator may have greenlets of its own, which ask too."""

    def __init__(self, function: Callable[[Sim], Any]) -> None:
        self._body = self._asker = greenlet(function)
        self._caller: Any = None
        self._thread, self._closing = threading.get_ident(), False

    def resume(self, given: Any) -> Answer | None:
        """Run until the next decision, or return None at the end."""
        if getcurrent() is not self._caller:
            if threading.get_ident() != self._thread:
                raise UsageError("A Simulation's episode must go on in the thread that began it.")
            self._body.parent = self._caller = getcurrent()
        answer = self._asker.switch(given)
        return None if self._body.dead else answer

    def wait(self, answer: Answer) -> Any:
        if self._closing:  # SimPy runs other processes before it passes an exception on
            raise GreenletExit
        if getcurrent() is not self._asker:
            if threading.get_ident() != self._thread:
                raise EnvError("sim.act must be called in the thread that runs the function.")
            self._asker = getcurrent()
        return self._caller.switch(answer)

    def unwind(self) -> None:
        """Raise GreenletExit where it waits, so that its `finally` and `with` blocks run."""
        self._closing = True
        if self._body and threading.get_ident() == self._thread:
            self._body.parent = getcurrent()
            self._body.throw()
            if self._asker:
                self._asker.throw()


def _unwind(running: list[_Episode]) -> None:
    while running:
        running.pop().unwind()


class Simulation:
    """An environment made of a function that [keeps its own loop](own-loop.md).

    One call `function(sim, **env_args)` is one episode. Each space is one for all agents, a dict
    by agent, or a function of the agent. `agents` lists the ids where no dict does, and only a
    central critic and a team's mixer need that.
    """

    _adapter = SimulationAdapter

    def __init__(
        self,
        function: Callable[..., Any],
        observation_space: Spaces,
        action_space: Spaces,
        *,
        agents: Sequence[Agent] | None = None,
    ) -> None:
        lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
        if lazy or not callable(function):
            raise UsageError(
                f"A Simulation takes a plain function of sim that runs one episode, not "
                f"{function!r:.80}. With SimPy, that is the one that calls env.run()."
            )
        self.function, self.__name__ = function, getattr(function, "__name__", "Simulation")
        self.observation_space, self.action_space = observation_space, action_space
        by_agent = [x for x in (observation_space, action_space) if _is_by_agent(x)]
        if isinstance(agents, str):
            raise UsageError(f"agents is a list of ids, not the text {agents!r:.60}.")
        self.possible_agents = list(agents or next(iter(by_agent), ()))  # type: ignore[arg-type]
        self._args: dict[str, Any] = {}
        for name in ("observation_space", "action_space"):
            if not callable(getattr(self, name)):
                for agent in self.possible_agents or [None]:
                    self._space(name, agent)

    def __call__(self, **env_args: Any) -> "Simulation":
        """Return the same simulation, with these keywords for its function."""
        other = copy.copy(self)
        other._args = self._args | env_args
        return other

    def run(self, policy: Any, seed: int | None = None, **env_args: Any) -> Any:
        """Call the function once, with a trained policy deciding, and return what it returns.

        `policy` is what `load_policy` gives, or a dict of such policies by agent. Nothing else
        calls the function, so it may drive a real system.
        """
        seed = int(np.random.default_rng().integers(_SEEDS)) if seed is None else seed
        calls = Calls()
        result = self(**env_args)._episode(Sim(seed, calls, _Deployed(policy)))
        calls.finish()
        return result

    def _episode(self, sim: Sim) -> Any:
        return self.function(sim, **self._args)

    def _space(self, name: str, agent: Agent) -> Space[Any]:
        given = getattr(self, name)
        found = (
            given(agent) if callable(given) else given.get(agent) if _is_by_agent(given) else given
        )
        if not isinstance(found, Space):
            whose = "" if agent is None else f" for agent {agent!r}"
            raise EnvError(f"The {name}{whose} is {found!r:.60}, not a Gymnasium space.")
        return found


def _is_by_agent(spaces: Any) -> bool:
    return isinstance(spaces, Mapping) and not isinstance(spaces, Space)


class _Deployed:
    """Answers ticks with served policies, which see the histories that they saw in training."""

    def __init__(self, policy: Any) -> None:
        self._policy, self._unseen = policy, dict[Agent, float]()  # rewards since each one's action
        for each in policy.values() if isinstance(policy, Mapping) else [policy]:
            if not hasattr(each, "act_batch"):
                raise UsageError(f"run takes the result of et.load_policy(), not {each!r:.60}.")
            each.reset()

    def _policy_of(self, agent: Agent) -> Any:
        if isinstance(self._policy, Mapping) and agent not in self._policy:
            raise UsageError(f"run got no policy for agent {agent!r}.")
        return self._policy[agent] if isinstance(self._policy, Mapping) else self._policy

    def __call__(self, answer: Answer) -> dict[Agent, Any]:
        unseen, groups, actions = self._unseen, dict[Any, list[Agent]](), dict[Agent, Any]()
        for agent in answer.rewards.keys() & unseen.keys():
            unseen[agent] += answer.rewards[agent]
        for agent in answer.ended.keys() & unseen.keys():
            self._policy_of(agent).reset(agent)
            del unseen[agent]
        for agent in (each for each in answer.obs if each not in answer.ended):
            groups.setdefault(self._policy_of(agent), []).append(agent)
        for policy, agents in groups.items():
            obs, infos = ([x.get(agent) for agent in agents] for x in (answer.obs, answer.infos))
            rewards = [unseen.get(agent, 0.0) for agent in agents]
            if len(agents) == 1:
                chosen = [policy.act(obs[0], agents[0], rewards[0], infos[0])]
            else:  # a network may attend across them
                seen, sent = Layout(policy.observation_space), Layout(policy.action_space)
                batch = policy.act_batch(seen.join(seen.stack(obs)), agents, rewards, infos)
                chosen = sent.unstack(sent.split(batch), len(agents))
            actions |= zip(agents, chosen, strict=True)
            unseen |= dict.fromkeys(agents, 0.0)
        return actions
