"""Methods and properties that offer a mask, but that no adapter reads."""

import inspect
from contextlib import closing
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from everyturn.core.envs.sharing import layers
from everyturn.core.envs.tick import Tick
from everyturn.core.spaces.masks import MASK, MASKS
from everyturn.errors import EnvError

_ABSENT = object()


def unread_mask_member(env: Any, calls_method: bool) -> str | None:
    """Its name, if `env` has one. `calls_method` says that `action_masks()` is read."""
    for name in (MASKS, MASK):
        # A property may fail before the first reset, so none is evaluated.
        found = (inspect.getattr_static(layer, name, _ABSENT) for layer in layers(env))
        member = next((each for each in found if each is not _ABSENT), None)
        if name == MASKS and member is not None:
            return None if calls_method and callable(member) else name
        if callable(member) or hasattr(member, "__get__"):  # plain data may be anything
            return name
    for layer in layers(env):
        if isinstance(layer, AsyncVectorEnv) and layer.call("has_wrapper_attr", MASK)[0]:
            with closing(layer.env_fns[0]()) as twin:  # its parts are in other processes
                return unread_mask_member(twin, calls_method)
    return None


def require_mask(member: str, first: Tick) -> None:
    """Many environments with such a member also give its mask in a way that is applied."""
    if first.observations and all(seen.masks is None for seen in first.observations):
        raise EnvError(
            f"The environment's {member} is not applied, and its reset gave no other mask. Put "
            f"each agent's mask in its observation or its info, under the key {MASK!r}. Only a "
            f"Gymnasium environment may give it by a method, {MASKS}(). If it is no mask, "
            f"rename it, or set {member} = None on the environment or on a wrapper."
        )
