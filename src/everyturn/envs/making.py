"""Recognise an environment's protocol, and make as many as a runner needs."""

import functools
from collections.abc import Callable
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from everyturn.envs.adapter import Adapter, Pool
from everyturn.envs.dicts import DictAdapter, behind_make
from everyturn.envs.gym import GymAdapter
from everyturn.envs.openspiel import OpenSpielAdapter
from everyturn.envs.pettingzoo import AECAdapter, ParallelAdapter
from everyturn.envs.registrations import packed_registry, unpack_registry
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
        if any(hasattr(behind_make(env)[0], mark) for mark in marks):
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
            if state:
                raise UsageError("A central critic needs plain environments, not a vector of them.")
            return VectorLanes(first, keep_infos)
        # Stepped directly, they need no dummy steps and keep their endings.
        adapters = [adapt(env, keep_infos, state) for env in first.envs]
    else:
        adapters = [adapt(first, keep_infos, state)]
        if not processes:
            adapters += [adapt(factory(), keep_infos, state) for _ in range(count - 1)]
    if processes:
        from everyturn.envs.processes import ProcessPool

        adapters[0].close()
        make = functools.partial(_adapt_elsewhere, factory, packed_registry(), keep_infos, state)
        pool: Pool = ProcessPool(make, count, processes)
    else:
        pool = Pool(adapters)
    return GymLanes(pool) if isinstance(adapters[0], GymAdapter) else pool


def _adapt_elsewhere(
    factory: Callable[[], Any], registry: dict[str, bytes], keep_infos: bool, state: bool
) -> Adapter:
    """Runs in a subprocess, which has not seen the parent's `gymnasium.register`."""
    unpack_registry(registry)
    registry.clear()  # once is enough for all the environments of this process
    return adapt(factory(), keep_infos, state)
