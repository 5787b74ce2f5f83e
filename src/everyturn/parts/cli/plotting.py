"""Learning curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.storage.files import replacing
from everyturn.core.storage.ownership import require_free
from everyturn.errors import UsageError, require
from everyturn.parts.evaluation.text import printable
from everyturn.parts.reporting.curves import chosen_metric, curves_of, grouped, legend, opponents_of


def draw(folders: Sequence[Path], out: Path, metric: str | None) -> Any:
    """The median over seeds, with a band from the lowest to the highest. Returns the figure."""
    require_free(out)
    figure = require("matplotlib.figure", "plot").Figure(figsize=(7, 4), layout="constrained")
    groups = grouped(folders)
    runs = {run: curves_of(run) for members in groups.values() for run in members}
    metric = chosen_metric(runs, metric)
    names = legend({name: opponents_of(members[0]) for name, members in groups.items()}, metric)
    axes, lines, labels = figure.subplots(), [], []
    for name, members in zip(names.values(), groups.values(), strict=True):
        curves = [runs[run][metric] for run in members]
        steps = np.unique(np.concatenate([curve[0] for curve in curves]))
        values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in curves])
        lines += axes.plot(steps, np.nanmedian(values, 0), marker="o" if len(steps) < 5 else None)
        if len(members) > 1:
            low, high = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.2, linewidth=0)
        labels.append(printable(f"{name} ({len(members)} runs)" if len(members) > 1 else name))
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
