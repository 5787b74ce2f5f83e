"""Connectors that change the rewards that are learned from. Reported returns stay as they were."""

from typing import Any

import numpy as np

from everyturn.core.connectors.base import Connector, positive
from everyturn.core.connectors.moments import Moments
from everyturn.core.experience.batch import Arrays


class ClipRewards(Connector):
    """Clips the reward of each row of the training batch to ±`limit`."""

    lists = ("learner",)

    def __init__(self, limit: float = 1.0) -> None:
        self.limit = positive("limit", limit)

    def arguments(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def __call__(self, batch: Arrays) -> Arrays:
        return batch | {"rewards": np.clip(batch["rewards"], -self.limit, self.limit)}


class NormalizeRewards(Connector):
    """Divides the rewards by the root mean square of all rewards so far.

    It does not subtract their mean, since that could change which policy is best.
    """

    lists = ("learner",)

    def __init__(self) -> None:
        self._moments = Moments(())

    @property
    def scale(self) -> float:
        return float(np.sqrt(self._moments.variance + self._moments.mean**2)) or 1.0

    def __call__(self, batch: Arrays) -> Arrays:
        return batch | {"rewards": batch["rewards"] / self.scale}

    def update(self, batch: Arrays) -> None:
        self._moments.update(batch["rewards"])

    def get_state(self) -> dict[str, Any]:
        return self._moments.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._moments.set_state(state)
