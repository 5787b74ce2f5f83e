"""Learning curves."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from everyturn.core.storage.files import replacing
from everyturn.core.storage.ownership import require_free
from everyturn.errors import UsageError, require
from everyturn.parts.cli.config import groups_named
from everyturn.parts.evaluation.text import printable
from everyturn.parts.reporting.curves import (
    axis_of,
    band,
    chosen_metric,
    curves_of,
    legend,
    opponents_of,
)

if TYPE_CHECKING:
    from everyturn.parts.reporting.scores import Scores


def draw(
    folders: Sequence[str | Path],
    out: Path,
    metric: str | None,
    score: Callable[[dict[str, list[Path]]], "Scores"] | None = None,
) -> Any:
    """The curves of the report, with baselines if there is a way to `score`. Returns the figure."""
    require_free(out)
    figure = require("matplotlib.figure", "plot").Figure(figsize=(7, 4), layout="constrained")
    groups = groups_named(map(str, folders))
    runs = {run: curves_of(run) for members in groups.values() for run in members}
    metric = chosen_metric(runs, metric)
    names = legend({name: opponents_of(members[0]) for name, members in groups.items()}, metric)
    scores = score(groups).beside(metric) if score else {}
    if score and not scores.keys() - groups.keys():
        raise UsageError(
            f"No baseline has a score that was measured like {metric!r}. Choose another --metric, "
            "or the --opponent of the runs."
        )
    axes, lines, labels, heights = figure.subplots(), [], [], list(scores.values())
    for name, members in groups.items():
        steps, mean, low, high = band([runs[run][metric] for run in members])
        lines += axes.plot(steps, mean, marker="o" if len(steps) < 5 else None)
        heights += mean.tolist()
        colour, label = lines[-1].get_color(), names[name]
        if len(members) > 1:
            axes.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.set_title("Mean over seeds, with its 95% confidence interval", fontsize="medium")
        if name in scores:
            axes.plot(steps[-1], scores[name], "D", color=colour, markeredgecolor="white", zorder=3)
        labels.append(printable(f"{label} ({len(members)} runs)" if len(members) > 1 else label))
    for place, name in enumerate(x for x in scores if x not in groups):
        lines.append(axes.axhline(scores[name], color="0.3", dashes=[4, 2, *[1, 2] * place]))
        labels.append(printable(name))
    if scores:
        lines += axes.plot([], [], "D", color="0.3")
        labels.append("final score")
    # The bands of few seeds can be so wide that they would flatten the lines.
    least, most, (bottom, top) = np.nanmin(heights), np.nanmax(heights), axes.get_ylim()
    if (room := 0.3 * (most - least)) > 0:
        axes.set_ylim(max(bottom, least - room), min(top, most + room))
    texts = [*axes.legend(lines, ["-"] * len(lines)).get_texts(), axes.set_ylabel("")]
    for text, label in zip(texts, [*labels, axis_of(metric)], strict=True):
        text.set(text=label, parse_math=False)
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    out.parent.mkdir(parents=True, exist_ok=True)
    fonts: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}  # publishers refuse the default, Type 3
    try:
        with replacing(out) as scratch, require("matplotlib", "plot").rc_context(fonts):
            figure.savefig(scratch, dpi=120, format=out.suffix[1:] or "png")
    except ValueError as error:
        raise UsageError(f"Cannot write {out}: {error}") from None
    return figure
