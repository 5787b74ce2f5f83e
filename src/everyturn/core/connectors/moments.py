"""Running mean and variance."""

from typing import Any

import numpy as np

from everyturn.core.spaces.layout import Array


class Moments:
    """Of all rows so far, entry by entry. Before the first row, the mean is 0 and `scale` is 1."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.centre, self.scale = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        self.set_state({"count": 0, "mean": np.zeros(shape), "variance": np.ones(shape)})

    def update(self, rows: Array) -> None:
        if not len(rows):
            return
        count = self.count + len(rows)
        share, gap = len(rows) / count, rows.mean(axis=0, dtype=np.float64) - self.mean
        within = (1 - share) * self.variance + share * rows.var(axis=0, dtype=np.float64)
        variance = within + share * (1 - share) * gap**2
        self.set_state({"count": count, "mean": self.mean + share * gap, "variance": variance})

    def get_state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def set_state(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.mean, self.variance = np.asarray(state["mean"]), np.asarray(state["variance"])
        if self.centre.shape != self.mean.shape:
            self.centre, self.scale = np.zeros((2, *self.mean.shape), np.float32)
        # In place, since compiled code reads them where they lie.
        self.centre[...], self.scale[...] = self.mean, 1 / np.sqrt(self.variance + 1e-8)
