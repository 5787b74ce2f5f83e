"""Recognise an environment's protocol, and make as many as a runner needs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.spaces import Tuple
from gymnasium.vector import SyncVectorEnv, VectorEnv

from everyturn.core import seams
from everyturn.core.envs.adapter import Adapter, AdapterGroup, behind_make
from everyturn.core.envs.array_env import ArrayEnv
from everyturn.core.envs.compiled import is_compiled
from everyturn.core.envs.game import Game
from everyturn.core.envs.ids import factory_of, indexed
from everyturn.core.envs.mask_members import unread_mask_member
from everyturn.core.envs.methods import attribute_of
from everyturn.core.envs.mixing import must_mix
from everyturn.core.envs.normalizing import refuse_running_statistics
from everyturn.core.envs.registrations import packed_registry, unpack_registry
from everyturn.core.envs.sharing import EnvsInUse, require_unused
from everyturn.core.envs.single_agent import SingleAgentEnvs
from everyturn.core.envs.slots import SlottedEnvs
from everyturn.core.envs.tick import CLOCK, Envs
from everyturn.core.spaces.masks import MASKS
from everyturn.errors import UsageError


def adapt(env: Any, keep_infos: bool = True) -> Adapter:
    return _protocol(env)(env, keep_infos)


def _protocol(env: Any) -> type[Adapter]:
    if adapter := getattr(type(env), "_adapter", None):  # one of our own, such as a Simulation
        return adapter
    if isinstance(env, Game):
        require_unused(env)  # its adapter resets it, to see the shape of an observation
        return seams.GameAdapter
    if hasattr(env, "new_initial_state"):
        return seams.OpenSpielAdapter
    if hasattr(env, "reset") and hasattr(env, "step"):
        if callable(getattr(env, "observation_space", None)):
            return seams.AECAdapter if hasattr(env, "last") else seams.ParallelAdapter
        marks = ("get_observation_space", "observation_spaces", "possible_agents")
        if any(hasattr(behind_make(env)[0], mark) for mark in marks):
            return seams.RLlibAdapter
        if hasattr(env, "observation_space") and hasattr(env, "action_space"):
            several = isinstance(env.action_space, Tuple) and seams.pays_each_agent(env)
            return seams.GymTuplesAdapter if several else seams.GymAdapter
    raise UsageError(
        f"{env!r:.100} is not an environment. It needs reset(), step() and spaces, as in "
        "Gymnasium, PettingZoo or RLlib's multi-agent protocol, or to be an et.ArrayEnv, an "
        "et.Game or a class with @et.compiled."
    )


def make_envs(
    factory: Callable[[], Any],
    count: int,
    keep_infos: bool,
    patience: int,
    processes: int,
    in_use: EnvsInUse,
) -> Envs:
    """`count` environments, added to `in_use`. A vector environment brings its own number."""
    first = _made(factory, EnvsInUse() if processes else in_use)  # subprocesses get copies
    if processes and (isinstance(first, ArrayEnv) or is_compiled(first)):
        kind = "A compiled simulator" if is_compiled(first) else "An array environment"
        raise UsageError(
            f"{kind} steps all its copies at once, so it takes no processes=. "
            "To use more cores, give workers=."
        )
    if processes and isinstance(first, VectorEnv):
        raise UsageError("A vector environment steps itself, so it takes no processes=.")
    envs: Envs
    if hasattr(type(first), "_envs"):  # one of our own, such as a Remote
        envs = first._envs(keep_infos, patience, processes)
    elif is_compiled(first):
        envs = seams.CompiledEnvs(first, count, keep_infos)
    elif isinstance(first, ArrayEnv):
        envs = seams.ArrayEnvs(first, count, keep_infos)
    elif isinstance(first, VectorEnv) and not _is_plain_list(first):
        envs = seams.VectorEnvs(first, keep_infos)
    else:
        if processes:
            group = _group_elsewhere(first, factory, count, keep_infos, processes)
        else:
            copies = _copies(first, factory, count, in_use)
            group = AdapterGroup([adapt(env, keep_infos) for env in copies])
        single = group.single_agent
        envs = (
            seams.GymEnvs(group, keep_infos) if single else SlottedEnvs(group, keep_infos, patience)
        )
    if not isinstance(first, VectorEnv) or _is_plain_list(first):  # or else it knows itself
        envs.has_clock = callable(attribute_of(first, CLOCK))
    envs.must_mix = must_mix(first, envs)
    if not is_compiled(first):  # which refuses a mask that it would not read
        envs.mask_member = unread_mask_member(first, isinstance(envs, SingleAgentEnvs))
    return envs


def _is_plain_list(env: VectorEnv) -> bool:
    """Whether it adds nothing to its parts, which can then be stepped directly."""
    return type(env) is SyncVectorEnv and not hasattr(env, MASKS)


def _made(factory: Callable[[], Any], in_use: EnvsInUse) -> Any:
    """Every environment of every kind passes through here, in whichever process."""
    env = factory()
    in_use.add(env, factory_of(factory).args.values())
    refuse_running_statistics(env)
    return env


def _copies(first: Any, factory: Callable[[], Any], count: int, in_use: EnvsInUse) -> Iterator[Any]:
    if isinstance(first, SyncVectorEnv):
        yield from first.envs  # stepped directly, they need no dummy steps and keep their endings
    else:
        yield first
        for number in range(1, count):
            yield _made(indexed(factory, vector_index=number), in_use)


def _group_elsewhere(
    first: Any, factory: Callable[[], Any], count: int, keep_infos: bool, processes: int
) -> AdapterGroup:
    """The subprocesses make their own environments. `first` only shows a mistake sooner."""
    adapter = adapt(first, keep_infos)
    if not EnvsInUse([first]).contested():  # or else it is someone else's to close
        adapter.close()
    make = functools.partial(_adapt_elsewhere, factory, packed_registry(), keep_infos, EnvsInUse())
    return seams.ProcessGroup(make, count, processes)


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
    in_use: EnvsInUse,
    number: int,
) -> Adapter:
    """Runs in a subprocess, which has not seen the parent's `gymnasium.register`."""
    unpack_registry(registry)
    registry.clear()  # once is enough for all the environments of this process
    return adapt(_made(indexed(factory, vector_index=number), in_use), keep_infos)
