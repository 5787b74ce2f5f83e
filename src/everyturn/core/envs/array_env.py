"""The public protocol for environments that step many copies at once, as arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from everyturn.core.envs.tick import Agent
from everyturn.core.experience.columns import SINGLE_AGENT
from everyturn.core.spaces.layout import Array, Space, Tree


@dataclass(slots=True)
class ArrayTick:
    """What an `ArrayEnv` returns from `reset` and `step`, for E environments with A agent slots.

    The arrays are NumPy arrays or torch tensors. They are copied, so the environment may reuse
    them.
    """

    obs: Tree
    """[E, A, ...] for each leaf of the space. Only the entries of those who observe are read."""
    rewards: Any = None
    """[E, A]. Anyone may be paid, also out of turn."""
    terminated: Any = None
    """[E] ends whole episodes, and [E, A] single agents."""
    truncated: Any = None
    """Like `terminated`, for an end that the value function bootstraps from."""
    _: KW_ONLY
    observes: Any = None
    """[E, A]. Whoever observes and does not end acts next. By default, all who have not ended."""
    infos: Mapping[str, Any] | None = None
    """A dict of arrays [E, A, ...], which may hold the "action_mask"."""


class ArrayEnv(ABC):
    """The base class of [environments that step many copies at once](arrays.md).

    Each of the E copies has A agent slots, and slot a belongs to the agent `possible_agents[a]`. If
    the agents' spaces differ, `possible_agents` is a dict of named groups of agents. The spaces,
    `obs`, `infos` and `actions` are then dicts by group, whose arrays have one slot for each
    member.
    """

    possible_agents: Sequence[Agent] | Mapping[str, Sequence[Agent]] = (SINGLE_AGENT,)
    observation_space: Space | Mapping[str, Space]
    action_space: Space | Mapping[str, Space]
    device: Any = None
    """With a torch device, `reset` and `step` get tensors on it in place of NumPy arrays."""
    hidden_information: bool | None = None  # whether rivals hide something, if that is known

    @abstractmethod
    def start(self, num_envs: int, seed: int) -> None:
        """Make `num_envs` environments in place of any earlier ones. A reset of all follows."""

    @abstractmethod
    def reset(self, envs: Array) -> ArrayTick:
        """Begin an episode in the environments with the indices `envs`.

        Only their rows of `obs`, `observes` and `infos` are read.
        """

    @abstractmethod
    def step(self, actions: Tree) -> ArrayTick:
        """Step every environment. Where an episode ends, `obs` is its final observation.

        `actions` has [E, A, ...] for each leaf, with zeros for the agents that do not act.
        """

    def state(self) -> Any:
        """[E, ...]: what a central critic reads, or None for the joined observations."""
        return None

    def simulator(self) -> Any:
        """The `tk.Simulator` with which search looks ahead from the present positions, or None."""
        return None

    def render(self) -> Any:
        """Environment 0 as text, or as an RGB array if it was made with that `render_mode`."""
        return None

    def close(self) -> None:  # noqa: B027 (most have nothing to close)
        pass


def for_all_slots(value: Any, slots: int) -> Array:
    """A view [E, slots, ...] of `value` [E, ...]."""
    array = np.asarray(value)
    return np.broadcast_to(array[:, None], (len(array), slots, *array.shape[1:]))
