"""Learning curves."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.core.storage.checkpoints import INDEX, read_checkpoint
from everyturn.core.storage.files import replacing
from everyturn.core.storage.json_text import json_text
from everyturn.core.storage.ownership import require_free
from everyturn.core.training.metrics import read_metrics, scalars
from everyturn.errors import UsageError, require, suggest
from everyturn.parts.cli.display import printable


def draw(folders: Sequence[Path], out: Path, metric: str | None) -> Any:
    """The median over seeds, with a band from the lowest to the highest. Returns the figure."""
    require_free(out)
    figure = require("matplotlib.figure", "plot").Figure(figsize=(7, 4), layout="constrained")
    folders = [run for folder in folders for run in _runs_in(folder)]
    groups = defaultdict(list)
    for folder in folders:
        run = read_checkpoint(folder, "run")["run"]
        run["settings"] |= {"seed": None, "eval_seed": None}
        groups[json_text(run)].append(folder)
    rows = {folder: [scalars(row) for row in read_metrics(folder)] for folder in folders}
    if metric is None:  # in self-play the training return says little
        key = "evaluation/win_rate"
        metric = key if all(any(key in row for row in each) for each in rows.values()) else "return"
    axes, lines, labels = figure.subplots(), [], []
    for members in groups.values():
        curves = [_curve(folder, rows[folder], metric) for folder in members]
        steps = np.unique(np.concatenate([curve[0] for curve in curves]))
        values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in curves])
        lines += axes.plot(steps, np.nanmedian(values, 0), marker="o" if len(steps) < 5 else None)
        if len(members) > 1:
            low, high = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        names = [folder.resolve().name for folder in members]
        stem = os.path.commonprefix(names).rstrip("-_ ") or names[0]  # noqa: RUF071
        if stem == "seed":
            stem = members[0].resolve().parent.name
        labels.append(printable(f"{stem} ({len(names)} runs)" if len(names) > 1 else members[0]))
    texts = [*axes.legend(lines, ["-"] * len(lines)).get_texts(), axes.set_ylabel("")]
    for text, label in zip(texts, [*labels, metric], strict=True):
        text.set(text=label, parse_math=False)
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(out) as scratch:
            figure.savefig(scratch, dpi=120, format=out.suffix[1:] or "png")
    except ValueError as error:
        raise UsageError(f"Cannot write {out}: {error}") from None
    return figure


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, or the runs that `train --seeds` put there."""
    seeds = [] if (folder / INDEX).exists() else sorted(folder.glob(f"seed-*/{INDEX}"))
    return [each.parent for each in seeds] or [folder]


def _curve(folder: Path, rows: list[dict[str, float]], metric: str) -> Array:
    """[2, N]: steps and values."""
    points = [(row["env_steps"], row[metric]) for row in rows if metric in row]
    if not points:
        raise UsageError(
            f"{folder} has no values of {metric!r}. "
            f"{suggest(metric, {key for row in rows for key in row})}"
        )
    return np.array(points, float).T
