"""What a trainer asks of the origin of its steps."""

from collections.abc import Callable
from typing import Any

from everyturn.core.collecting.rollout import Rollout
from everyturn.core.envs.methods import MethodCall


class Source:
    size = 1  # how many steps one tick gives

    def sample(self, ticks: int, wanted: int) -> list[Rollout]:
        """A round of `ticks` steps per environment. `wanted` steps remain until the goal."""
        raise NotImplementedError

    def begin(self, ticks: int, wanted: int) -> None:
        """Start a round, which acts with the policies as they are now, whatever they learn next."""
        self._sampled = self.sample(ticks, wanted)

    def finish(self) -> list[Rollout]:
        """Wait for the round that was begun."""
        rollouts, self._sampled = self._sampled, []
        return rollouts

    def call(self, method: MethodCall) -> list[Any]:
        """The answer of each environment."""
        raise NotImplementedError

    def remember(self, read: Callable[[], MethodCall]) -> None:
        """Keep the call that `read` gives, for environments that this source replaces itself."""

    def faults(self) -> dict[str, int]:
        """What went wrong since the last call, as counts to add to the metrics."""
        return {}

    def metrics(self, learners: Any, steps: int, last: bool) -> dict[str, Any]:
        """What it adds to each policy's metrics. `last` says that `train` has reached its goal."""
        return {}

    def abandoned(self) -> list[str]:
        """The episodes that were lost since the last call, and so will never end."""
        return []

    def close(self) -> None:
        pass
