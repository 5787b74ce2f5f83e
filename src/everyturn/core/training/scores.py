"""The metric that chooses the best checkpoint, and that may stop a run."""

import json
import math
import warnings
from collections.abc import Mapping
from statistics import stdev
from typing import Any

from everyturn.core.storage.json_text import json_text
from everyturn.core.training.metrics import FEWEST_EPISODES, Metrics, line_of, scalars
from everyturn.core.training.settings import RunSettings
from everyturn.errors import UsageError, suggest

_EVALUATION = "evaluation/"
# The settings that say what is played, and against whom.
_GAME = ("env_args", "assign", "teams", "league")


def _name(best_by: str | None, eval_every: int | None) -> str:
    return best_by or (f"{_EVALUATION}return" if eval_every else "return")


def same_scale(run: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether the scores of two runs, as checkpoints describe them, can be compared."""
    return _conditions(run) == _conditions(other)


def _conditions(run: Mapping[str, Any]) -> str:
    settings = run["settings"]
    name = _name(settings["best_by"], settings["eval_every"])
    found = {"env": run["env"], **{key: settings[key] for key in _GAME}}
    found["constraints"] = sorted(settings.get("constraints", {}).items())
    if _EVALUATION in name:
        if settings["eval_env"]:
            del found["env"], found["env_args"]
        found |= {key: settings[key] for key in sorted(settings) if key.startswith("eval_")}
        found["eval_seed"] = found["eval_seed"] or 0
        del found["eval_every"], found["league"]
    return json_text([name, found])


def _keeps_bounds(row: Mapping[str, Any], last: bool) -> bool:
    """Whether this very policy was found to keep its constraints.

    Of many that are checked, some pass by luck. So all but the last need intervals that show it.
    """
    checked = [x for x in row["constraints"].values() if x["env_steps"] == row["env_steps"]]
    evaluated = [*row.get("evaluation", {}).get("constraints", {}).values()]
    if not all(each["kept"] for each in checked + evaluated):
        return False
    return any(each and (last or all(map(_is_sure, each))) for each in (checked, evaluated))


def _is_sure(found: Mapping[str, Any]) -> bool:
    """No interval can lie under a bound of 0 on a count."""
    highest = found["interval"][1] if found["interval"] else math.inf
    return bool(highest <= found["bound"] or found["mean"] == found["bound"])


class Score:
    """Higher is better. For a metric whose name follows a minus sign, it is the negative.

    `bar` is the highest score that a policy has been shown to reach.
    """

    def __init__(self, settings: RunSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        name = _name(settings.best_by, settings.eval_every)
        self._metric, self._sign = name.removeprefix("-"), -1 if name.startswith("-") else 1
        self.evaluated = self._metric.startswith(_EVALUATION)
        self.bar = -math.inf
        self._seen: set[str] = set()
        self._warned, self._allowed = False, True

    def of(self, row: Mapping[str, Any], last: bool) -> float | None:
        """A policy that is not known to keep its constraints has none, and is never the best."""
        self._allowed = not self._settings.constraints or _keeps_bounds(row, last)
        score = self._read(row)
        return score if self._allowed else None

    def _read(self, row: Mapping[str, Any]) -> float | None:
        if type(value := row.get(self._metric)) is float and self._metric in self._seen:
            return self._sign * value if math.isfinite(value) else None
        found = scalars(json.loads(line_of(row)))  # as the file has them
        if self._metric not in self._seen:
            self._seen |= found.keys()
        value = found.get(self._metric, math.nan)
        return self._sign * value if math.isfinite(value) else None

    def reached(self, score: float | None) -> bool:
        goal = self._settings.stop_at
        return score is not None and goal is not None and score >= self._sign * goal

    def is_best(self, score: float | None, last: bool) -> bool:
        """Whether the present policy becomes the best one. `last` says that `train` ends here.

        An earlier policy stays only while a score shows that it was better. A mean over training
        episodes has an error, and lags behind the policy, so it must raise the bar by more than
        its error. Only the last policy need not.
        """
        if not self._allowed:
            return False
        if not self._tells_policies_apart():
            self.bar = -math.inf
            return True
        if score is None:
            return False
        error, episodes = 0.0, self._metrics.values_of(self._metric)
        if episodes is not None:
            enough = len(episodes) >= FEWEST_EPISODES and not self._metrics.is_biased(self._metric)
            error = 2 * stdev(episodes) / math.sqrt(len(episodes)) if enough else math.inf
        shown = score - error > self.bar or self.bar == -math.inf
        tied = score >= self.bar and (last or episodes is None)
        self.bar = max(self.bar, score - error)
        return shown or tied

    def _tells_policies_apart(self) -> bool:
        """The return of self-play measures the opponent as much as the policy."""
        settings, metrics = self._settings, self._metrics
        if not (settings.best_by or (settings.eval_every and settings.eval_opponent)) and (
            settings.league or metrics.has_rivals
        ):
            return False
        return not metrics.spans_a_change(self._metric)

    def require_in(self, row: Mapping[str, Any]) -> None:
        """Every report has the same keys, apart from the numbers of `info`."""
        fixed = self.evaluated and not self._metric.startswith(f"{_EVALUATION}info/")
        if fixed and "evaluation" in row and self._metric not in self._seen:
            raise UsageError(self._unseen())

    def warn_if_unseen(self) -> None:
        if self._settings.best_by and self._metric not in self._seen and not self._warned:
            self._warned = True
            warnings.warn(self._unseen(), stacklevel=3)

    def _unseen(self) -> str:
        hint = suggest(self._metric, self._seen)
        return f"best_by names {self._metric!r}, which no row of metrics has had. {hint}"
