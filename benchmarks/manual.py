"""Reads the manual's tables of scores."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def score_rows(page):
    """The rows that give a score by seed, as dicts by column. An empty cell repeats the last."""
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", (DOCS / page).read_text(), re.MULTILINE):
        head, _, *lines = (
            [x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if {"median", "by seed"} <= set(head):
            row = dict.fromkeys(head, "")
            for cells in lines:
                row = {name: cell or row[name] for name, cell in zip(head, cells, strict=True)}
                rows.append(row)
    return rows


def rows_of(page, cells):
    """The rows that have these cells, by column."""
    return [row for row in score_rows(page) if cells.items() <= row.items()]


def numbers(cell):
    return [float(x.replace(",", "")) for x in re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", cell)]
