"""Numbers and tables as text. Names from users and environments stay plain text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len

from everyturn.core.storage.json_text import labels


def printable(text: object) -> str:
    """With control characters spelled out, so that they cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


LAST_INFO = "A number under info/ is the value at an episode's last step, or that of a hook."


def _places(bounds: Sequence[float] | None) -> int | None:
    """For two digits of the interval's width, since more would be noise."""
    if not bounds or not 1e-6 < (width := bounds[1] - bounds[0]) < 1e12:
        return None
    return max(0, 1 - math.floor(math.log10(width)))


def with_interval(value: float | None, bounds: Sequence[float] | None) -> str:
    return column([(value, bounds)])[0]


def column(figures: Sequence[tuple[float | None, Sequence[float] | None]]) -> list[str]:
    """Values with their intervals, all to the decimal places that the narrowest one needs."""
    places = max((x for _, ends in figures if (x := _places(ends)) is not None), default=None)
    cells = []
    for value, bounds in figures:
        plain = value is None or places is None
        form = "{:.8g}" if plain else f"{{:z,.{places}f}}"
        ends = f" ({form} to {form})".format(*bounds) if bounds else ""
        cells.append((number(value) if plain else form.format(value)) + ends)
    return cells


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, each)) for each in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def payoff_cells(result: Mapping[str, Any]) -> list[list[str]]:
    """A row for each line-up: its players, and then each seat's return."""
    seats, returns, rows = labels(result["seats"]), result["returns"], []
    for places in np.ndindex(*returns.shape[:-1]):
        pairs = zip(returns[places], result["intervals"][places].tolist(), strict=True)
        figures = [with_interval(x, None if np.isnan(ends[0]) else ends) for x, ends in pairs]
        rows.append([*(str(result["players"][i]) for i in places), *figures])
    return [[*seats, *(f"return of {seat}" for seat in seats)], *rows]
