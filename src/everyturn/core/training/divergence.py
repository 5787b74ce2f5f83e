"""Keeps a run that has diverged from replacing a checkpoint that can still be trained on."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from everyturn.core.experience.columns import TIME
from everyturn.errors import UsageError

Place: TypeAlias = tuple[Any, ...]  # the keys that lead to a value of a nested state


def non_finite(state: Any, nan_only: bool = False, place: Place = ()) -> Iterator[Place]:
    """Where a nested state holds NaN or infinity."""
    if isinstance(state, Mapping | list | tuple):
        for key, part in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from non_finite(part, nan_only, (*place, key))
    elif _is_float(state):
        ends = (state,) if isinstance(state, float) else (state.min().item(), state.max().item())
        if any(math.isnan(each) if nan_only else not math.isfinite(each) for each in ends):
            yield place


def _is_float(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() and value.numel() > 0
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind == "f" and value.size > 0
    return isinstance(value, float)


def require_sound(name: str, sections: Mapping[str, Any], by_design: Collection[Place]) -> None:
    """Check all that a checkpoint holds of one policy.

    `by_design` is where the policy was not finite before it trained, as in an attention mask. A
    replay buffer may hold infinite observations, and NaN for an unknown time.
    """
    policy = sections["policies"]["policies"][name]["state"]
    copies = {place[-1] for place in by_design}  # which a target network has too
    learner = dict(sections["training"]["learners"][name])
    sampler = learner.pop("sampler")
    in_buffer = non_finite(sections.get("replay", {}).get(name), nan_only=True)
    found = {
        "state": (each for each in non_finite(policy) if each not in by_design),
        "learner": (each for each in non_finite(learner) if each[-1] not in copies),
        "sampler": non_finite(sampler, nan_only=True),
        "replay buffer": (each for each in in_buffer if each[-1] != f"extras/{TIME}"),
    }
    for part, places in found.items():
        for place in places:
            raise UsageError(
                f"Policy {name!r} diverged, so it is not saved: in its {part}, "
                f"{'/'.join(map(str, place))} is no longer finite. Lower lr, set max_grad_norm or "
                "normalize_obs, and look for NaN in your loss, model and connectors."
            )
