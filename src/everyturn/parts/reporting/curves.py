"""Runs in groups of seeds, and their learning curves."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.core.storage.json_text import json_text
from everyturn.core.training.metrics import read_metrics, scalars
from everyturn.errors import UsageError, suggest
from everyturn.parts.evaluation.entrants import training_of
from everyturn.parts.evaluation.intervals import t_quantile
from everyturn.parts.evaluation.mixtures import runs_in

Curves: TypeAlias = dict[str, Array]  # for each metric, [2, N]: steps and values
_MOST_POINTS = 200


def grouped(folders: Sequence[Path], given: Mapping[Path, str] = {}) -> dict[str, list[Path]]:
    """Runs that differ only in their seed are one group, named by what their folders share.

    A folder of seeds is always a group of its own, and so is one with a `given` name. A second run
    with one seed, such as a longer one or its best checkpoint, is no further seed.
    """
    groups, found, seen = defaultdict(list), dict[str, list[Path]](), Counter[Any]()
    for folder in dict.fromkeys(folders):
        for run in runs_in(folder):
            settings, seed, _ = training_of(run)
            kind = folder if run != folder or folder in given else None, json_text(settings)
            seen[kind, seed] += 1
            groups[*kind, seen[kind, seed]].append(run)
    for (home, *_), members in groups.items():
        names = [run.resolve().name for run in members]
        stem = os.path.commonprefix(names).rstrip("-_ ") or names[0]  # noqa: RUF071
        if home or stem == "seed":
            stem = members[0].resolve().parent.name
        name = stem if len(members) > 1 else str(home or members[0])
        name = str(home or members[0]) if name in found else name
        name = given.get(home, name) if home else name
        while name in found:
            name += "'"
        found[name] = members
    return found


def curves_of(folder: Path) -> Curves:
    points = defaultdict(list)
    for row in read_metrics(folder):
        for key, value in scalars(row).items():
            points[key].append((row["env_steps"], value))
    return {key: np.array(each, float).T for key, each in points.items()}


def chosen_metric(runs: Mapping[Path, Curves], metric: str | None) -> str:
    """By default the return. In self-play that says little, so wins go first."""
    likely = "evaluation/win_rate", "strength/win_rate"
    metric = metric or next((x for x in likely if all(x in y for y in runs.values())), "return")
    for folder, curves in runs.items():
        if metric not in curves:
            raise UsageError(f"{folder} has no values of {metric!r}. {suggest(metric, curves)}")
    return metric


def opponents_of(run: Path) -> dict[str, Any]:
    """Who a run's metrics were measured against, by how their names begin."""
    rows = (x["strength"] for x in read_metrics(run) if isinstance(x.get("strength"), dict))
    return {
        "evaluation/": training_of(run).settings["settings"]["eval_opponent"],
        "strength/": next((each.get("opponent") for each in rows), None),
    }


def legend(opponents: Mapping[str, Mapping[str, Any]], metric: str) -> dict[str, str]:
    """Each group's name, with its opponent in `metric` unless all had the same."""
    rivals = {name: x.get(metric.partition("/")[0] + "/") for name, x in opponents.items()}
    alike = len(set(map(str, rivals.values()))) == 1
    return {name: name if alike or not x else f"{name}, against {x}" for name, x in rivals.items()}


def axis_of(metric: str) -> str:
    explores = metric.partition("/")[0] in ("return", "info")
    return f"{metric} in training, with exploration" if explores else metric


def band(curves: Sequence[Array]) -> Array:
    """[4, N]: steps, the mean over seeds, and the ends of its 95% interval, or NaN for one seed.

    A point of a long curve is the mean of its neighbouring rows.
    """
    short = []
    for curve in curves:
        starts = np.unique(np.linspace(0, curve.shape[1], _MOST_POINTS, False).astype(int))
        short.append(np.add.reduceat(curve, starts, 1) / np.diff(starts, append=curve.shape[1]))
    steps = max(short, key=lambda each: each[0, -1])[0]
    values = np.ma.masked_invalid([np.interp(steps, x, y, right=np.nan) for x, y in short])
    counts, mean = values.count(0), values.mean(0).filled(np.nan)
    widths = [t_quantile(n - 1) / np.sqrt(n - 1) if n > 1 else np.nan for n in counts.tolist()]
    margin = values.std(0).filled(np.nan) * widths
    return np.array([steps, mean, mean - margin, mean + margin])
