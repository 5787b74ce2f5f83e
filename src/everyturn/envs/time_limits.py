"""The libraries that report a time limit as a termination, although their agents see no clock."""

from collections.abc import Callable
from typing import Any

# By the environment's class: whether one that says "terminated" has only run out of time.
_OUT_OF_TIME: dict[str, Callable[[Any], bool]] = {
    "lbforaging.ForagingEnv": lambda env: (
        env.current_step >= env._max_episode_steps and env.field.any()
    ),
    "rware.Warehouse": lambda env: (
        0 < (env.max_steps or 0) <= env._cur_steps
        or 0 < (env.max_inactivity_steps or 0) <= env._cur_inactive_steps
    ),
}


def out_of_time(env: Any) -> bool:
    """Whether the termination that a Gymnasium environment has just reported is a time limit."""
    inner = getattr(env, "unwrapped", env)
    for kind in type(inner).__mro__:
        if test := _OUT_OF_TIME.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}"):
            return bool(test(inner))
    return False
