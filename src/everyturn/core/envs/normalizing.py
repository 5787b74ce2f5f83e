"""Wrappers that scale by running statistics, which no run could save or report through."""

from contextlib import closing
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from everyturn.core.envs.sharing import parts
from everyturn.errors import UsageError

_OBSERVATIONS = (
    "observations by running statistics of its own, so evaluation and a saved policy would see "
    "other inputs than training. Remove it: the default model standardises its inputs, and "
    "normalize_obs=True does so for a model of your own"
)
_REWARDS = (
    "rewards by running statistics of its own, so every reported return would be in changing "
    "units. Remove it: the built-in algorithms take any units, and normalize_rewards=True scales "
    "the rewards for one of your own"
)
# By the attribute in which Gymnasium's wrappers, and the many copies of them, keep statistics.
_PROBLEMS = {"obs_rms": _OBSERVATIONS, "return_rms": _REWARDS, "ret_rms": _REWARDS}


def refuse_running_statistics(env: Any) -> None:
    """A wrapper whose statistics are frozen is a fixed function, and may stay."""
    for part in parts(env):
        for name, problem in _PROBLEMS.items():
            if name in getattr(part, "__dict__", ()) and getattr(part, "update_running_mean", True):
                raise UsageError(f"{type(part).__name__} scales the {problem}.")
        if isinstance(part, AsyncVectorEnv):
            answers = [part.call("has_wrapper_attr", name) for name in _PROBLEMS]
            for make, *has in zip(part.env_fns, *answers, strict=True):
                if any(has):  # its wrappers are in another process, so this looks at a twin
                    with closing(make()) as twin:
                        refuse_running_statistics(twin)
