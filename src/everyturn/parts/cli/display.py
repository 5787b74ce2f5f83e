"""What the commands print. Names from users and environments stay plain text."""

from collections.abc import Mapping
from typing import Any

from everyturn.core.storage.json_text import labels
from everyturn.parts.evaluation.text import LAST_INFO, number, printable, table


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def report_text(report: Mapping[str, Any]) -> str:
    rows = [["episodes", report["episodes"], ""]]
    keys = ["return", "return_per_time", "win_rate", "draw_rate", "loss_rate", "exploitability"]
    keys = [x for x in keys if x in report]
    figures = [(x.replace("_", " "), report[x], report.get(f"{x}_interval")) for x in keys]
    figures += [(f"info/{x}", y, report["info_intervals"][x]) for x, y in report["info"].items()][
        :20
    ]
    for name, value, bounds in figures:
        rows.append(
            [name, number(value), "(95%: {} to {})".format(*map(number, bounds)) if bounds else ""]
        )
    returns, seats, teams = report["returns"], report.get("seats", {}), report.get("teams")
    for team in seats if teams else ():
        members = ", ".join(labels(report["teams"][team]))
        rows.append([f"win rate as team {team}", number(seats[team]["win_rate"]), members[:60]])
    for agent, label in [*zip(returns, labels(returns), strict=True)][: 20 * (len(returns) > 1)]:
        seat = None if teams else seats.get(agent)
        wins = f"wins {seat['win_rate']:.3g}" if seat else ""
        rows.append([f"return as {label}", number(returns[agent]), wins])
    return "\n".join([table(rows), *[LAST_INFO] * bool(report["info"]), *report.get("notes", ())])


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
    return "\n\n".join([*tables, *result["notes"]])
