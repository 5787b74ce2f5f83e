"""What a run stored about its training, and the shape of its learning curve."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.core.storage.checkpoints import damage_reported, read_checkpoint
from everyturn.core.training.metrics import FEWEST_EPISODES, read_metrics, scalars
from everyturn.parts.evaluation.intervals import t_quantile

FEWEST_POINTS, _MOST_POINTS = 4, 20


class NotChecked(Exception):
    """Its message says why a check could not be made."""


class History:
    """`rivals` says whether the learners play against each other, or is None if unknown."""

    def __init__(self, folder: Path) -> None:
        saved = read_checkpoint(folder, "run", "policies", "training")
        with damage_reported(folder):
            state, records = saved["training"]["metrics"], saved["policies"]["policies"]
            self.folder, self.settings = folder, saved["run"]["settings"]
            self.steps, _, self.episodes, _ = state["totals"]
            self.rivals: bool | None = bool(self.settings["league"]) or (
                state["has_rivals"] if self.episodes else None
            )
            self.last_returns = [value for _, value in state["returns"]]
            self.records: Mapping[str, Any] = records
            since = state["changed_at"] or 0  # before that, a curriculum posed another task
        self.rows: list[dict[str, float]] = []
        self.constraints: Mapping[str, Any] = {}  # the latest check of each
        for row in (row for row in read_metrics(folder, self.steps) if row["env_steps"] > since):
            self.rows.append(scalars(row))
            self.constraints = row.get("constraints", {})
        self.offline = bool(self.settings["dataset"] and not self.episodes)

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows if metric in row]

    def score(self) -> tuple[str, Array, Array]:
        """The metric that shows its progress best, and the steps and values [N] of its curve."""
        if self.rivals or self.offline:
            judged = self.offline or self.settings["eval_opponent"]
            known = "evaluation/return" if judged else "strength/return"
            if not self.values(known):
                lacking = "eval_every" + " and eval_opponent" * bool(self.rivals)
                kind = "self-play" if self.rivals else "offline training"
                raise NotChecked(f"In {kind}, only a run with {lacking} has a learning curve.")
            return known, *self.curve(known)
        return "return", *self.curve("return")

    def curve(self, metric: str) -> tuple[Array, Array]:
        """Steps and values [N], each the mean of a twentieth of the run.

        Rows whose returns cover the same episodes would hide the noise, so only the last counts.
        """
        if not self.rows:
            raise NotChecked(
                "It has no metrics of its present task, which begins anew whenever call_envs calls "
                "a method. A run's best/ never has any."
            )
        kept: list[dict[str, float]] = []
        for row in (row for row in reversed(self.rows) if metric in row):
            if metric != "return" or not kept or _apart(row, kept[-1]):
                kept.append(row)
        steps, values = (np.array([row[key] for row in kept]) for key in ("env_steps", metric))
        parts = np.ceil(steps * _MOST_POINTS / max(self.steps, 1))
        if len(each := np.unique(parts)) < FEWEST_POINTS:
            raise NotChecked(
                f"A curve needs {FEWEST_POINTS} rows of metrics, each of other episodes, and the "
                "run has fewer. Train for longer, or lower report_every."
            )
        means = np.array([[x[parts == part].mean() for part in each] for x in (steps, values)])
        return means[0], means[1]


def _apart(row: Mapping[str, float], later: Mapping[str, float]) -> bool:
    """A row's return covers the latest tenth of the run, but 5 to 100 episodes."""
    between = later["episodes"] - row["episodes"]
    old = row["env_steps"] <= 0.9 * later["env_steps"]
    return between >= 100 or (old and between >= FEWEST_EPISODES)


def rise(steps: Array, values: Array) -> tuple[float, list[float]]:
    """How far a straight line through three or more points climbs, and the interval of that."""
    places = (steps - steps.mean()) / np.ptp(steps)
    climb = places @ (values - values[0]) / (places @ places)
    misses, dof = values - values.mean() - climb * places, len(steps) - 2
    margin = t_quantile(dof) * np.sqrt(misses @ misses / dof / (places @ places))
    return float(climb), [float(climb - margin), float(climb + margin)]
