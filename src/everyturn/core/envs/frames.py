"""Environments whose copies are records, which machine code steps without Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.layout import Array


@dataclass
class Frames:
    """E copies with A agent slots each, in the order of `Envs.agents`.

    `reset` and `step` are the addresses of C functions `int32 f(void *record, void *constants)`,
    which need no GIL. `reset` begins a copy's next episode, and `step` reads the actions of those
    who had to act. Each fills the `frame_fields` of the record, checks them, and returns 0 unless
    it failed. Only observers' entries of the observations and the mask mean anything. A call of
    `Envs.call` may change the three addresses.

    The records hold all that is remembered, so these functions and the ticks of `Envs` may take
    turns. An agent joins its episode when it first observes. A reward that it is paid until then,
    or in that very step, stands in `rewards`; a tick lists it as `unplaced`, so that it counts in
    the return and reaches no step. A copy in which nobody must act takes its next step with the
    others, and reads no action.
    """

    records: Array  # [E], aligned, with the `frame_fields` among its fields
    number_names: tuple[str, ...]
    reset: int
    step: int
    constants: int
    explain: Callable[[int], NoReturn]  # raises the error of a copy whose function has just failed


def frame_fields(
    spaces: AgentSpaces, slots: int, masked: bool, numbers: int, state_width: int
) -> list[tuple[str, Any, tuple[int, ...]]]:
    """The name, dtype and shape of each field that every record of `Frames` has.

    Whoever `observes` and does not end acts next, and an agent that ended earlier never observes.
    An episode is over with a flag for all, or once every agent that joined it has ended.
    """
    fields: list[tuple[str, Any, tuple[int, ...]]] = [
        (f"{name}{i}", leaf.dtype, (slots, *leaf.shape))
        for name, layout in (("action", spaces.actions), ("obs", spaces.obs))
        for i, leaf in enumerate(layout.leaves)
    ]
    fields += [("mask", bool, (slots, spaces.masks.width))] * masked
    fields += [(name, bool, (slots,)) for name in ("observes", "terminated", "truncated")]
    fields += [("all_terminated", bool, ()), ("all_truncated", bool, ())]
    fields += [("rewards", np.float64, (slots,))]
    fields += [("numbers", np.float64, (slots, numbers))] * (numbers > 0)
    return fields + [("global_state", np.float32, (state_width,))] * (state_width > 0)
