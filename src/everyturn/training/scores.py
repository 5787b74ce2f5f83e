"""The metric that chooses the best checkpoint, and that may stop a run."""

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

from everyturn.errors import suggest
from everyturn.policies import config_io
from everyturn.storage.json_text import json_text
from everyturn.training.metrics import line_of, scalars
from everyturn.training.settings import RunSettings


def _name(settings: RunSettings) -> str:
    return settings.best_by or ("evaluation/return" if settings.eval_every else "return")


def yardstick(settings: RunSettings) -> str:
    """What two scores must have in common to be compared."""
    data: list[Any] = [settings.env_args]
    if "evaluation/" in _name(settings):  # without `eval_env`, its arguments join those of training
        inherited = {} if settings.eval_env else settings.env_args
        data = [settings.eval_env, inherited | settings.eval_env_args]
    return json_text([_name(settings), *config_io.plain(data)])


class Score:
    """Higher is better. For a metric whose name follows a minus sign, it is the negative."""

    def __init__(self, settings: RunSettings) -> None:
        self._chosen, self._goal = settings.best_by, settings.stop_at
        name = _name(settings)
        self._metric, self._sign = name.removeprefix("-"), -1 if name.startswith("-") else 1
        self.evaluated = self._metric.startswith("evaluation/")
        self._seen: set[str] = set()
        self._warned = False

    def of(self, row: Mapping[str, Any]) -> float | None:
        found = scalars(json.loads(line_of(row)))  # as the file has them
        if self._metric not in self._seen:
            self._seen |= found.keys()
            if self.evaluated and "evaluation" in row:
                self.warn_if_unseen()
        value = found.get(self._metric, math.nan)
        return self._sign * value if math.isfinite(value) else None

    def reached(self, score: float | None) -> bool:
        return score is not None and self._goal is not None and score >= self._sign * self._goal

    def warn_if_unseen(self) -> None:
        if self._chosen and self._metric not in self._seen and not self._warned:
            self._warned = True
            warnings.warn(
                f"best_by names {self._metric!r}, which no row of metrics has had. "
                f"{suggest(self._metric, self._seen)}",
                stacklevel=3,
            )
