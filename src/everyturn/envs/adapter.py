"""What the runner asks of an environment, whatever its protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from everyturn.errors import EnvError, UsageError
from everyturn.spaces.layout import Space, Tree, copied, snapshot
from everyturn.spaces.masks import MASK

Agent: TypeAlias = Hashable
Info: TypeAlias = Mapping[str, Any]


@dataclass(slots=True)
class Tick:
    """What one reset or step gave, copied. Every dict is keyed by agent and may be sparse.

    Those in `obs` that have not ended must act next.
    """

    obs: dict[Agent, Tree]
    infos: dict[Agent, Info]
    rewards: dict[Agent, Any]
    ended: dict[Agent, bool]  # True: terminated; False: truncated
    over: bool = False  # the episode ends, and every agent with it
    terminated: bool = False  # how `over` ends the agents that are not in `ended`


class Adapter(ABC):
    """Turns one environment into ticks. Without `keep_infos`, an info holds only its mask."""

    single_agent = False
    holds_episode = True  # whether `env` does, so that two adapters cannot share it

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        self.env, self.keep_infos = env, keep_infos

    @property
    def agents(self) -> list[Agent]:
        """The agents that the environment declares. Others may still appear."""
        return list(getattr(self.env, "possible_agents", None) or ())

    @abstractmethod
    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        """The agent's observation space and action space."""

    @abstractmethod
    def reset(self, seed: int | None) -> Tick: ...

    @abstractmethod
    def step(self, actions: dict[Agent, Tree]) -> Tick: ...

    def state(self) -> Any:
        """The environment's view of everything, or None if it has none."""
        try:
            return self.env.state()
        except (AttributeError, NotImplementedError, TypeError):
            return None

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def copy_infos(self, infos: Mapping[Agent, Info] | None, agents: Any) -> dict[Agent, Info]:
        if not infos:
            return {}
        keep = self.keep_infos
        return {agent: copy_info(infos[agent], keep) for agent in agents if infos.get(agent)}


def copy_info(info: Info | None, keep: bool) -> dict[str, Any]:
    """A copy of all of it with `keep`, and otherwise of its mask alone."""
    if not info:
        return {}
    if keep:
        return copied(dict(info))
    return {MASK: snapshot(info[MASK])} if MASK in info else {}


def unpack(result: Any, call: str, names: Sequence[str]) -> Any:
    """`result`, checked to be the tuple that `call` must return."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise EnvError(
            f"The environment's {call}() must return ({', '.join(names)}), not {result!r:.200}."
        )
    return result


RESET = ("obs", "info")
STEP = ("obs", "reward", "terminated", "truncated", "info")


class Pool:
    """Environments of one kind, stepped in this process."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = list(adapters)
        self.size, first = len(adapters), adapters[0]
        self.agents, self.single_agent = first.agents, first.single_agent
        if first.holds_episode and len({id(adapter.env) for adapter in adapters}) < self.size:
            raise UsageError("The env function must return a new environment each time.")

    def call(self, method: str, arguments: Iterable[tuple[int, Any]]) -> list[Any]:
        """For each (environment, argument), the result of a method of that one's adapter."""
        adapters = self.adapters
        return [getattr(adapters[env], method)(argument) for env, argument in arguments]

    def spaces(self, env: int, agent: Agent) -> tuple[Space, Space]:
        return self.call("spaces", [(env, agent)])[0]

    def reset(self, seeds: Mapping[int, int | None]) -> list[Tick]:
        """Reset the environments that `seeds` has a key for."""
        return self.call("reset", seeds.items())

    def step(self, actions: Mapping[int, dict[Agent, Tree]]) -> list[Tick]:
        return self.call("step", actions.items())

    def close(self) -> None:
        for adapter in self.adapters:
            adapter.close()


MakeAdapter: TypeAlias = Callable[[], Adapter]
