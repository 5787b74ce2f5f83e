"""What is asked of one environment, whatever its protocol, and of a group of them."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cloudpickle
import numpy as np
import optree
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from everyturn.core.envs.infos import numbers_in
from everyturn.core.envs.methods import MethodCall, attribute_of
from everyturn.core.envs.tick import CLOCK, Agent, Envs, Info
from everyturn.core.spaces.layout import Array, Space, Tree, copied, snapshot
from everyturn.core.spaces.masks import MASK, only_stray_mask
from everyturn.errors import EnvError

ALL = "__all__"
COMMON = "__common__"  # the key of an info that is for no agent in particular
NOT_AGENTS = (ALL, COMMON)


@dataclass(slots=True)
class Answer:
    """What one reset or step of a multi-agent environment gave, copied.

    Every dict is keyed by agent and may be sparse.

    Those in `obs` that have not ended must act next. One that ends may have an info and no `obs`.
    """

    obs: dict[Agent, Tree]
    infos: dict[Agent, Info]
    rewards: dict[Agent, Any]
    ended: dict[Agent, bool]  # True: terminated; False: truncated
    over: bool = False  # the episode ends, and every agent with it
    terminated: bool = False  # how `over` ends the agents that are not in `ended`
    # For an environment that says when each thing happened: its clock, each of the rewards that
    # `rewards` sums with its time, and the times of those that `ended`.
    time: float | None = None
    payments: Sequence[tuple[Agent, float, float]] = ()
    end_times: Sequence[tuple[Agent, float]] = ()


class Adapter(ABC):
    """Speaks one protocol. Without `keep_infos`, an info holds only its mask.

    `reset` and `step` return an `Answer`, or a plain tuple where there is a single agent.
    """

    single_agent = False

    def __init__(self, env: Any, keep_infos: bool = True) -> None:
        self.env, self.keep_infos = env, keep_infos
        self.now = 0  # steps since the reset, for messages
        self.endings: dict[Agent, Info] = {}  # the infos with which agents of this episode ended

    @property
    def agents(self) -> list[Agent]:
        """The agents that the environment declares. Others may still appear."""
        return list(getattr(self.env, "possible_agents", None) or ())

    @abstractmethod
    def spaces(self, agent: Agent) -> tuple[Space, Space]:
        """The agent's observation space and action space."""

    @abstractmethod
    def reset(self, seed: int | None) -> Any: ...

    @abstractmethod
    def step(self, actions: Any) -> Any: ...

    def state(self, _: None = None) -> Any:
        """The environment's view of everything, or None if it has none."""
        method = getattr(self.env, "state", None)
        try:
            return method() if callable(method) else None
        except NotImplementedError:  # any other error is a mistake for the user to see
            return None

    @functools.cached_property
    def _clock(self) -> Callable[[], Any]:
        return attribute_of(self.env, CLOCK)

    def time(self, _: None = None) -> Any:
        return self._clock()

    def note_endings(self, infos: Any, agents: Iterable[Agent]) -> None:
        for agent in agents if isinstance(infos, Mapping) else ():
            if isinstance(info := infos.get(agent), Mapping) and info:
                self.endings[agent] = dict(info)

    def last_infos(self, whole: bool) -> Mapping[Agent, Info]:
        found, self.endings = self.endings, {}
        return found if whole else {agent: numbers_in(info) for agent, info in found.items()}

    def portable_infos(self, whole: bool) -> Mapping[Agent, Info]:
        """`last_infos`, without the values that cannot leave a subprocess."""
        found = self.last_infos(whole).items()
        return {agent: {k: x for k, x in info.items() if _pickles(x)} for agent, info in found}

    def invoke(self, method: MethodCall) -> Any:
        return method.answers(self.env)[0]

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def copy_infos(self, infos: Mapping[Agent, Info] | None, agents: Any) -> dict[Agent, Info]:
        if not infos:
            return {}
        keep = self.keep_infos
        if COMMON in infos and isinstance(infos[COMMON], Mapping) and MASK in infos[COMMON]:
            raise EnvError(f"The info {COMMON!r} has an {MASK}. Put it in each agent's own info.")
        if keep and COMMON in infos:
            common = {COMMON: copied(infos[COMMON])}
            return {agent: copy_info(infos.get(agent), keep) | common for agent in agents}
        return {agent: copy_info(infos[agent], keep) for agent in agents if infos.get(agent)}

    def ends(self, terminateds: Any, truncateds: Any) -> dict[Agent, bool]:
        """For each key with a flag set, whether it is terminated rather than truncated."""
        ended = {}
        for name, flags in (("truncated", truncateds), ("terminated", terminateds)):
            for agent, flag in by_agent(flags).items():
                if flag is not False and checked_flag(flag, name, agent, self.now):
                    ended[agent] = name == "terminated"
        return ended


def _pickles(value: Any) -> bool:
    try:
        return type(value) is float or bool(cloudpickle.dumps(value))
    except Exception:
        return False


def checked_flag(flag: Any, name: str, agent: Agent, step: int) -> bool:
    """An end flag as a bool. `bool()` would take {"agent": False} or "False" for true."""
    if flag is True or flag is False or type(flag) is np.bool_:
        return bool(flag)
    value = flag.item() if hasattr(flag, "item") and math.prod(flag.shape) == 1 else flag
    if value is None or (isinstance(value, int | float) and value in (0, 1)):
        return bool(value)
    hint = " Flags by agent need an environment with possible_agents." * isinstance(flag, Mapping)
    raise EnvError(
        f"Agent {agent!r} at step {step} of its episode: {name} is {flag!r:.60}, not True or "
        f"False.{hint}"
    )


def by_agent(values: Any) -> Mapping[Agent, Any]:
    if type(values) is not dict and not isinstance(values, Mapping):
        raise EnvError(f"A multi-agent environment returns dicts by agent, not {values!r:.100}.")
    return values


def copy_info(info: Info | None, keep: bool) -> dict[str, Any]:
    """A copy of all of it with `keep`, and otherwise of its mask alone."""
    if not info:
        return {}
    if keep:
        return copied(dict(info))
    if MASK in info:
        return {MASK: snapshot(info[MASK])}
    return only_stray_mask(info)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The `action_masks` of a Gymnasium environment, or of its outermost wrapper that has one."""
    try:
        method = env.get_wrapper_attr("action_masks")
    except AttributeError:
        method = attribute_of(env, "action_masks")
    return method if callable(method) else None


def with_mask(info: Info, mask: Tree) -> dict[str, Any]:
    """`info` with the `mask` that `action_masks()` gave, which must allow no more than its own."""
    if info.get(MASK) is not None:
        used, other = (
            np.concatenate([np.ravel(part) for part in optree.tree_leaves(each)]) != 0
            for each in (mask, info[MASK])
        )
        # An empty mask is that of a final observation.
        if other.any() and (len(used) != len(other) or (used & ~other).any()):
            raise EnvError(
                f"The environment's action_masks() allows an action that info[{MASK!r}] forbids. "
                "Only one mask is applied, so make them agree, or give only one."
            )
    return {**info, MASK: snapshot(mask)}


def unpack(result: Any, call: str, names: Sequence[str]) -> Any:
    """`result`, checked to be the tuple that `call` must return."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise EnvError(
            f"The environment's {call}() must return ({', '.join(names)}), not {result!r:.200}."
        )
    return result


RESET = ("obs", "info")
STEP = ("obs", "reward", "terminated", "truncated", "info")


class AdapterGroup:
    """Environments of one kind, stepped in this process."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.adapters = list(adapters)
        self.size, first = len(adapters), adapters[0]
        self.agents, self.single_agent = first.agents, first.single_agent

    @property
    def objects(self) -> list[Any]:
        """The user's environments that live in this process."""
        return [adapter.env for adapter in self.adapters]

    def call(self, method: str, arguments: Iterable[tuple[int, Any]]) -> list[Any]:
        """For each (environment, argument), the result of a method of that one's adapter."""
        adapters = self.adapters
        return [getattr(adapters[env], method)(argument) for env, argument in arguments]

    def spaces(self, env: int, agent: Agent) -> tuple[Space, Space]:
        return self.call("spaces", [(env, agent)])[0]

    def states(self, envs: Array) -> list[Any]:
        return self.call("state", dict.fromkeys(envs.tolist()).items())

    def last_infos(self, envs: Array, whole: bool) -> list[Any]:
        return self.call("last_infos", [(env, whole) for env in envs.tolist()])

    def invoke(self, method: MethodCall) -> list[Any]:
        return self.call("invoke", [(env, method) for env in range(self.size)])

    def close(self) -> None:
        for adapter in self.adapters:
            adapter.close()


MakeAdapter: TypeAlias = Callable[[int], Adapter]  # from an environment's number


def behind_make(env: Any) -> tuple[Any, float]:
    """`env` without the wrappers of `gymnasium.make`, which know one agent, and their time limit.

    Any other wrapper stays, since it may change the protocol.
    """
    limit = math.inf
    while type(env) in (OrderEnforcing, PassiveEnvChecker, TimeLimit):
        limit, env = min(limit, getattr(env, "_max_episode_steps", limit)), env.env
    return env, limit


class GroupedEnvs(Envs):
    """Environments whose `group` answers all that is no step or reset."""

    group: AdapterGroup

    def states(self, envs: Array) -> list[Any]:
        return self.group.states(envs)

    def times(self, envs: Array) -> list[Any]:
        return self.group.call("time", dict.fromkeys(envs.tolist()).items())

    def last_infos(self, envs: Array, whole: bool) -> list[Any]:
        return self.group.last_infos(envs, whole)

    def call(self, method: MethodCall) -> list[Any]:
        return self.group.invoke(method)

    def render(self) -> Any:
        return self.group.adapters[0].render()

    def close(self) -> None:
        self.group.close()
