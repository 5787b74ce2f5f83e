"""What the commands print. Names from users and environments stay plain text."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from everyturn.core.storage.json_text import labels

_SECONDS_PER_LINE = 5


def printable(text: object) -> str:
    """With control characters spelled out, so that they cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def report_text(report: Mapping[str, Any]) -> str:
    rows = [["episodes", report["episodes"], ""]]
    for key in ("return", "win_rate", "draw_rate", "loss_rate", "exploitability"):
        if key in report:
            bounds = report.get(f"{key}_interval")
            interval = "(95%: {} to {})".format(*map(number, bounds)) if bounds else ""
            rows.append([key.replace("_", " "), number(report[key]), interval])
    rows += [[f"info/{key}", number(x), ""] for key, x in [*report["info"].items()][:20]]
    returns, seats, teams = report["returns"], report.get("seats", {}), report.get("teams")
    for team in seats if teams else ():
        members = ", ".join(labels(report["teams"][team]))
        rows.append([f"win rate as team {team}", number(seats[team]["win_rate"]), members[:60]])
    for agent, label in [*zip(returns, labels(returns), strict=True)][: 20 * (len(returns) > 1)]:
        seat = None if teams else seats.get(agent)
        wins = f"wins {seat['win_rate']:.3g}" if seat else ""
        rows.append([f"return as {label}", number(returns[agent]), wins])
    return table(rows)


def tournament_text(result: Mapping[str, Any]) -> str:
    """A table of returns and one of scores, each with the best run first."""
    names, tables = list(result["returns"]), []
    for title, means, by_pair in (
        ("return", "returns", "return_table"),
        ("score", "scores", "table"),
    ):
        rows = [["run", title, *(f"vs {place}" for place in range(1, len(names) + 1))]]
        for place, name in enumerate(names, 1):
            figures = result[means][name], *map(result[by_pair][name].get, names)
            rows.append([f"{place}. {name}", *map(number, figures)])
        tables.append(table(rows))
    return "\n\n".join(tables)


def _infos(info: Mapping[str, float], chosen: str, most: int = 3) -> str:
    """A few of the user's numbers: first the `chosen` one, and then any of success."""
    keys = sorted(info, key=lambda key: (key != chosen, "success" not in key))[:most]
    return "".join(f"  {' '.join(printable(key).split()):.24} {number(info[key])}" for key in keys)


@contextmanager
def progress(trainer: Any, steps: int) -> Iterator[Any]:
    """Shows a bar on a terminal, and plain lines in a pipe. Yields the callback for `train`."""
    start, began = trainer._metrics.env_steps, time.monotonic()
    live, shown, evaluation = sys.stdout.isatty(), -float("inf"), ""
    chosen = (trainer._settings.best_by or "").partition("info/")[2]
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()

    def show(metrics: Any) -> None:
        nonlocal shown
        now, done = time.monotonic(), metrics.env_steps - start
        if now - shown > (0.1 if live else _SECONDS_PER_LINE) or done >= steps:
            shown = now
            text = (
                f"steps {metrics.env_steps:,}/{start + steps:,}  {done / (now - began):,.0f} "
                "steps/s"
            )
            row = metrics.row({})
            text += f"  return {number(row['return'])}{_infos(row['info'], chosen)}{evaluation}"
            bar.update(task, completed=done, description=text, refresh=True) if live else say(text)

    def on_row(_: object, row: Mapping[str, Any]) -> None:
        nonlocal evaluation
        if report := row.get("evaluation"):
            key = "win_rate" if "win_rate" in report else "return"
            evaluation = f"  evaluated {key.replace('_', ' ')} {number(report[key])}"
            evaluation += _infos(report["info"], chosen, 1)

    bar = Progress(*columns, auto_refresh=False)
    task = bar.add_task("", total=steps)
    trainer._on_round = show
    if live:
        bar.start()
    try:
        yield on_row
    finally:
        if live:
            bar.stop()
