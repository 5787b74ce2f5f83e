"""The result of a comparison, as text, Markdown, LaTeX, CSV and JSON."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from everyturn.core.storage.files import FilePath, replacing
from everyturn.core.storage.json_text import json_text
from everyturn.core.storage.ownership import require_free
from everyturn.errors import UsageError
from everyturn.parts.evaluation.intervals import difference_interval, differences_of
from everyturn.parts.evaluation.text import LAST_INFO, column, printable, table, with_interval

_MOST_MEASURES = 8  # in a table for reading; CSV and JSON have all
_FORMATS = {".md": "_markdown", ".tex": "_latex", ".csv": "_csv", ".json": "_json"}
_LATEX = str.maketrans(
    {c: rf"\{c}" for c in "{}$&#_%"}
    | {c: f"{{{c}}}" for c in "[]*`"}  # which a line break or a ligature would take
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
)


class Comparison(dict[str, dict[str, Any]]):
    """What `compare` returns: a dict with [a row](judging.md#compare-players) for each player.

    Printing it gives a table, with a plain sentence on each difference.
    """

    notes: list[str]
    """What a reader should know about these figures, as a list of sentences."""

    def _cells(self) -> list[list[str]]:
        rows = self.values()
        keys = list(dict.fromkeys(x for row in rows for x in row["measures"]))
        keys = [x for x in keys[1:] if x != "draw_rate"][:_MOST_MEASURES]
        most = max(row["seeds"] for row in rows)  # fewer than four have no quarter to drop
        own = ["return", *["difference"] * (len(self) > 1), *["iqm"] * (most > 3)]
        columns = [["player", *map(str, self)]]
        columns += [["seeds", *(str(row["seeds"]) for row in rows)]] * (most > 1)
        for key in own:
            columns.append([key, *column([(x.get(key), x.get(f"{key}_interval")) for x in rows])])
        for key in keys:
            found = [row["measures"].get(key, {}) for row in rows]
            columns.append([key, *column([(x.get("mean"), x.get("interval")) for x in found])])
        return [list(each) for each in zip(*columns, strict=True)]

    def _method(self) -> list[str]:
        """What the columns are."""
        (first, top), head = next(iter(self.items())), self._cells()[0]
        meanings = {
            "difference": f"The difference is the return minus that of {first}.",
            "iqm": "The iqm is the mean return of the seeds without their best and worst quarter.",
            "info": LAST_INFO,
        }
        shown = {each.partition("/")[0] for each in head}
        means = f"Means over {top['episodes']:,} episodes, with 95% intervals in brackets."
        return [means, *(text for key, text in meanings.items() if key in shown)]

    def _verdicts(self, names: list[str]) -> list[str]:
        """A sentence on each of these entries against the first of them."""
        returns = [np.array([x["episode_returns"] for x in self[y]["reports"]]) for y in names]
        found = []
        for name, own in zip(names[1:], returns[1:], strict=True):
            low, high = difference_interval(own, returns[0]) or (0, 0)
            if low > 0 or high < 0:
                mean = abs(float(differences_of(own, returns[0]).mean()))
                gap = with_interval(mean, sorted([abs(low), abs(high)]))
                verdict = "better" if low > 0 else "worse"
                found.append(f"{name} is {verdict} than {names[0]}, by a return of {gap}.")
            else:
                found.append(
                    f"No difference between {name} and {names[0]} is shown. That does not show "
                    f"that they are equal: more {'seeds or ' * (len(own) + len(returns[0]) > 2)}"
                    "episodes may tell them apart."
                )
        return found

    def _sentences(self) -> list[str]:
        return [*self._method(), *self._verdicts(list(self)), *self.notes]

    def __str__(self) -> str:
        return "\n".join([table(self._cells()), "", *map(printable, self._sentences())])

    def _markdown(self) -> str:
        def plain(text: str) -> str:
            return re.sub(r"[\\`*\[\]<>|&#!~$]|\b_|_\b", r"\\\g<0>", printable(text)).replace(
                "\n", " "
            )

        head, *lines = ("| " + " | ".join(map(plain, row)) + " |" for row in self._cells())
        rule = "|---" * len(self._cells()[0]) + "|"
        return "\n".join([head, rule, *lines, "", " ".join(map(plain, self._sentences())), ""])

    _repr_markdown_ = _markdown

    def _latex(self) -> str:
        """It needs no package."""

        def plain(text: str) -> str:
            escaped = re.sub("-(?=-)", "-{}", printable(text).translate(_LATEX))
            return re.sub(r"(?<![^ (])-(?=\d)", "$-$", escaped)

        head, *rows = (" & ".join(map(plain, row)) + r" \\" for row in self._cells())
        lines = [
            r"\begin{table}\centering\small",
            rf"\caption{{{plain(' '.join(self._sentences()))}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self._cells()[0]) - 1)}}}",
            *(r"\hline", head, r"\hline", *rows, r"\hline"),
        ]
        return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])

    def _csv(self) -> str:
        def plain(text: object) -> str:  # or else a spreadsheet would run it as a formula
            return re.sub(r"^(?=\s*[=+\-@])", "'", printable(text))

        writer = csv.writer(out := io.StringIO())
        head = (
            "player seeds episodes measure mean low high difference difference_low difference_high"
        )
        writer.writerow(head.split())
        for name, row in self.items():
            iqm = (
                {"iqm": {"mean": row["iqm"], "interval": row["iqm_interval"]}}
                if "iqm" in row
                else {}
            )
            for key, each in (row["measures"] | iqm).items():
                figures = [each["mean"], *(each["interval"] or ("", "")), each.get("difference")]
                figures += each.get("difference_interval") or ("", "")
                writer.writerow([plain(name), row["seeds"], row["episodes"], plain(key), *figures])
        return out.getvalue()

    def _json(self) -> str:
        return json_text({"players": self, "notes": self.notes}, indent=1)

    def save(self, path: FilePath) -> None:
        """Write the table in the format of its ending: `.md`, `.tex`, `.csv` or `.json`."""
        require_table(path := Path(path).expanduser())
        write_text(path, getattr(self, _FORMATS[path.suffix.lower()])())


def require_table(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"A table's file ends in .md, .tex, .csv or .json, unlike {path}.")
    require_free(path)


def empty_or_marked(path: Path, mark: bytes) -> bool:
    """Whether writing to `path` loses nothing of the user's: ours have `mark` near their start."""
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return not (head := file.read(1000)) or mark in head


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", "backslashreplace", newline="")
