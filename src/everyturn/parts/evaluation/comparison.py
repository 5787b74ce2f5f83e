"""The result of a comparison, as text, Markdown, CSV and JSON."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from everyturn.core.storage.files import FilePath, replacing
from everyturn.core.storage.json_text import json_text
from everyturn.core.storage.ownership import require_free
from everyturn.errors import UsageError
from everyturn.parts.evaluation.text import printable, table, with_interval

_MOST_MEASURES = 8  # in a table for reading; CSV and JSON have all
_FORMATS = {".md": "_markdown", ".csv": "_csv", ".json": "_json"}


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
        seeds = ["seeds"] * (most > 1)
        found = [["player", *seeds, *own, *keys]]
        for name, row in self.items():
            cells = [with_interval(row.get(key), row.get(f"{key}_interval")) for key in own]
            others = [row["measures"].get(key, {}) for key in keys]
            cells += [with_interval(each.get("mean"), each.get("interval")) for each in others]
            found.append([str(name), *(str(row[key]) for key in seeds), *cells])
        return found

    def _sentences(self) -> list[str]:
        (first, top), *others = self.items()
        found = [f"Means over {top['episodes']:,} episodes, with 95% intervals in brackets."]
        for name, row in others:
            if row["verdict"] == "not shown":
                found.append(
                    f"No difference between {name} and {first} is shown. That does not show that "
                    f"they are equal: more {'seeds or ' * (row['seeds'] + top['seeds'] > 2)}"
                    "episodes may tell them apart."
                )
            else:
                gap = with_interval(
                    abs(row["difference"]), sorted(map(abs, row["difference_interval"]))
                )
                found.append(f"{name} is {row['verdict']} than {first}, by a return of {gap}.")
        return [*found, *self.notes]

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
        """Write the table as Markdown, CSV or JSON, by the ending `.md`, `.csv` or `.json`."""
        require_table(path := Path(path).expanduser())
        write_text(path, getattr(self, _FORMATS[path.suffix.lower()])())


def require_table(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"A table's file ends in .md, .csv or .json, unlike {path}.")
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
