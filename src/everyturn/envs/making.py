"""Recognise an environment's protocol, and make as many as a runner needs."""

import functools
from collections.abc import Callable
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from everyturn.envs.adapter import Adapter, Pool
from everyturn.envs.dicts import DictAdapter
from everyturn.envs.gym import GymAdapter
from everyturn.envs.openspiel import OpenSpielAdapter
from everyturn.envs.pettingzoo import AECAdapter, ParallelAdapter
from everyturn.envs.state import WithState
from everyturn.envs.vector import GymLanes, Lanes, VectorLanes
from everyturn.errors import UsageError


def adapt(env: Any, keep_infos: bool = True, state: bool = False) -> Adapter:
    adapter = _protocol(env)(env, keep_infos)
    return WithState(adapter) if state else adapter


def _protocol(env: Any) -> type[Adapter]:
    if hasattr(env, "new_initial_state"):
        return OpenSpielAdapter
    if hasattr(env, "reset") and hasattr(env, "step"):
        if callable(getattr(env, "observation_space", None)):
            return AECAdapter if hasattr(env, "last") else ParallelAdapter
        marks = ("get_observation_space", "observation_spaces", "possible_agents")
        if any(hasattr(env, mark) for mark in marks):
            return DictAdapter
        if hasattr(env, "observation_space") and hasattr(env, "action_space"):
            return GymAdapter
    raise UsageError(
        f"{env!r:.100} is not an environment. It needs reset(), step() and spaces, as in "
        "Gymnasium, PettingZoo or RLlib's multi-agent protocol."
    )


def make_envs(
    factory: Callable[[], Any], count: int, keep_infos: bool, state: bool, processes: int
) -> Pool | Lanes:
    """`count` environments. A vector environment is made once, and brings its own number."""
    first = factory()
    if isinstance(first, VectorEnv):
        if processes:
            raise UsageError("A vector environment steps itself, so it takes no processes=.")
        if type(first) is not SyncVectorEnv:
            return VectorLanes(first, keep_infos)
        envs = first.envs  # stepped directly, they need no dummy steps and keep their endings
    elif processes:
        from everyturn.envs.processes import ProcessPool

        adapt(first).close()
        return ProcessPool(
            functools.partial(_adapted, factory, keep_infos, state), count, processes
        )
    else:
        envs = [first, *(factory() for _ in range(count - 1))]
        if count > 1 and envs[1] is first and not hasattr(first, "new_initial_state"):
            raise UsageError("The env function must return a new environment each time.")
    adapters = [adapt(env, keep_infos, state) for env in envs]
    singles = [adapter for adapter in adapters if isinstance(adapter, GymAdapter)]
    return GymLanes(singles) if singles else Pool(adapters)


def _adapted(factory: Callable[[], Any], keep_infos: bool, state: bool) -> Adapter:
    return adapt(factory(), keep_infos, state)
