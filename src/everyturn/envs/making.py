"""Recognise an environment's protocol, and make as many as a runner needs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import SyncVectorEnv, VectorEnv

from everyturn.envs.adapters.arrays import ArrayEnvs
from everyturn.envs.adapters.base import Adapter, AdapterGroup
from everyturn.envs.adapters.game import GameAdapter
from everyturn.envs.adapters.gym import GymAdapter, GymEnvs
from everyturn.envs.adapters.gym_tuples import GymTuplesAdapter, pays_each_agent
from everyturn.envs.adapters.gym_vector import VectorEnvs
from everyturn.envs.adapters.openspiel import OpenSpielAdapter
from everyturn.envs.adapters.pettingzoo import AECAdapter, ParallelAdapter
from everyturn.envs.adapters.rllib import RLlibAdapter, behind_make
from everyturn.envs.array_env import ArrayEnv
from everyturn.envs.game import Game
from everyturn.envs.ids import factory_of, indexed
from everyturn.envs.mask_members import unread_mask_member
from everyturn.envs.mixing import must_mix
from everyturn.envs.normalizing import refuse_running_statistics
from everyturn.envs.processes import ProcessGroup
from everyturn.envs.registrations import packed_registry, unpack_registry
from everyturn.envs.sharing import Lease, require_unused
from everyturn.envs.single_agent import SingleAgentEnvs
from everyturn.envs.slots import SlottedEnvs
from everyturn.envs.tick import Envs
from everyturn.errors import UsageError
from everyturn.spaces.masks import MASKS


def adapt(env: Any, keep_infos: bool = True) -> Adapter:
    return _protocol(env)(env, keep_infos)


def _protocol(env: Any) -> type[Adapter]:
    if isinstance(env, Game):
        require_unused(env)  # its adapter resets it, to see the shape of an observation
        return GameAdapter
    if hasattr(env, "new_initial_state"):
        return OpenSpielAdapter
    if hasattr(env, "reset") and hasattr(env, "step"):
        if callable(getattr(env, "observation_space", None)):
            return AECAdapter if hasattr(env, "last") else ParallelAdapter
        marks = ("get_observation_space", "observation_spaces", "possible_agents")
        if any(hasattr(behind_make(env)[0], mark) for mark in marks):
            return RLlibAdapter
        if hasattr(env, "observation_space") and hasattr(env, "action_space"):
            return GymTuplesAdapter if pays_each_agent(env) else GymAdapter
    raise UsageError(
        f"{env!r:.100} is not an environment. It needs reset(), step() and spaces, as in "
        "Gymnasium, PettingZoo or RLlib's multi-agent protocol, or to be an et.ArrayEnv or et.Game."
    )


def make_envs(
    factory: Callable[[], Any],
    count: int,
    keep_infos: bool,
    patience: int,
    processes: int,
    lease: Lease,
) -> Envs:
    """`count` environments, added to `lease`. A vector environment brings its own number."""
    first = _made(factory, Lease() if processes else lease)  # subprocesses get copies
    if processes and isinstance(first, ArrayEnv):
        raise UsageError(
            "An array environment steps all its copies at once, so it takes no processes=. "
            "To use more cores, give workers=."
        )
    if processes and isinstance(first, VectorEnv):
        raise UsageError("A vector environment steps itself, so it takes no processes=.")
    envs: Envs
    if isinstance(first, ArrayEnv):
        envs = ArrayEnvs(first, count, keep_infos)
    elif isinstance(first, VectorEnv) and not _is_plain_list(first):
        envs = VectorEnvs(first, keep_infos)
    else:
        if processes:
            group = _group_elsewhere(first, factory, count, keep_infos, processes)
        else:
            copies = _copies(first, factory, count, lease)
            group = AdapterGroup([adapt(env, keep_infos) for env in copies])
        single = group.single_agent
        envs = GymEnvs(group, keep_infos) if single else SlottedEnvs(group, keep_infos, patience)
    envs.must_mix = must_mix(first, envs)
    envs.mask_member = unread_mask_member(first, isinstance(envs, SingleAgentEnvs))
    return envs


def _is_plain_list(env: VectorEnv) -> bool:
    """Whether it adds nothing to its parts, which can then be stepped directly."""
    return type(env) is SyncVectorEnv and not hasattr(env, MASKS)


def _made(factory: Callable[[], Any], lease: Lease) -> Any:
    """Every environment of every kind passes through here, in whichever process."""
    env = factory()
    lease.add(env, factory_of(factory).args.values())
    refuse_running_statistics(env)
    return env


def _copies(first: Any, factory: Callable[[], Any], count: int, lease: Lease) -> Iterator[Any]:
    if isinstance(first, SyncVectorEnv):
        yield from first.envs  # stepped directly, they need no dummy steps and keep their endings
    else:
        yield first
        for number in range(1, count):
            yield _made(indexed(factory, vector_index=number), lease)


def _group_elsewhere(
    first: Any, factory: Callable[[], Any], count: int, keep_infos: bool, processes: int
) -> AdapterGroup:
    """The subprocesses make their own environments. `first` only shows a mistake sooner."""
    adapter = adapt(first, keep_infos)
    if not Lease([first]).contested():  # or else it is someone else's to close
        adapter.close()
    make = functools.partial(_adapt_elsewhere, factory, packed_registry(), keep_infos, Lease())
    return ProcessGroup(make, count, processes)


def require_size(size: int | None, num_envs: int | None) -> None:
    """A vector environment brings its own number. 1 is the default, which asks for nothing."""
    if num_envs not in (None, 1, size):
        raise UsageError(
            f"num_envs is {num_envs}, but the vector environment has {size}. Leave num_envs out."
        )


def _adapt_elsewhere(
    factory: Callable[[], Any],
    registry: dict[str, bytes],
    keep_infos: bool,
    lease: Lease,
    number: int,
) -> Adapter:
    """Runs in a subprocess, which has not seen the parent's `gymnasium.register`."""
    unpack_registry(registry)
    registry.clear()  # once is enough for all the environments of this process
    return adapt(_made(indexed(factory, vector_index=number), lease), keep_infos)
