"""A CSV file, Parquet or a data frame, one column at a time, so that none need fit in memory."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from everyturn.errors import UsageError, require, suggest, whole_number
from everyturn.parts.datasets.columns import pa

pc: Any = require("pyarrow.compute", "datasets")
csv: Any = require("pyarrow.csv", "datasets")
pq: Any = require("pyarrow.parquet", "datasets")

_LONGEST_ROW = 2**22  # bytes
_OTHER_FORMS = (
    'If another character separates the cells, give it, as in delimiter=";" or delimiter="tab", '
    'with decimal="," for decimal commas. If lines stand above the header, give their number as '
    "skip_rows=. If the file is not UTF-8, give its encoding=."
)


class CsvForm(NamedTuple):
    delimiter: str = ","
    skip_rows: int = 0
    encoding: str = "utf-8"


class Table:
    """The columns `names` of a `source`. Those of a CSV file wait as text in the file `scratch`."""

    def __init__(self, source: Any, names: Iterable[str], form: CsvForm, scratch: IO[bytes]):
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
        self._title, self._first_row = str(path or "the table"), 0
        self._skipped: list[int] = []  # the numbers of rows that have only spaces
        self._read: Callable[[Any], Any]
        if path and not path.exists():
            raise UsageError(f"The table {path} does not exist.")
        if path and not (path.is_dir() or path.suffix.lower() in (".parquet", ".pq")):
            self._open_csv(path, names, form, scratch)
        elif form != CsvForm():
            raise UsageError("delimiter, skip_rows and encoding have an effect only on a CSV file.")
        elif path:
            files = self._guarded(pq.ParquetDataset, path)
            self._keys = self._found(names, files.schema.names)
            self._read = lambda key: files.read([key]).column(0)
        elif hasattr(source, "columns") or isinstance(source, dict):
            header = getattr(source, "column_names", getattr(source, "columns", source))
            self._keys = self._found(names, list(header))
            self._read = lambda key: pa.table({"only": source[key]}).column(0)
        else:
            raise UsageError(f"Expected a file or a DataFrame as the table, not {source!r:.60}.")

    def _open_csv(self, path: Path, names: Iterable[str], form: CsvForm, scratch: Any) -> None:
        self._first_row = whole_number("skip_rows", form.skip_rows) + 2
        delimiter = "\t" if form.delimiter in ("tab", r"\t") else form.delimiter
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
            raise UsageError(f"{path} is a workbook. Save its sheet as a CSV file.")

        def opened(convert: Any, on_bad_row: Any) -> Any:
            reading = csv.ReadOptions(
                use_threads=False,
                block_size=_LONGEST_ROW,
                skip_rows=form.skip_rows,
                encoding=form.encoding,
            )
            parsing = csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,  # so that rows keep their numbers
                invalid_row_handler=on_bad_row,
            )
            return csv.open_csv(path, reading, parsing, convert)

        def skip_if_blank(row: Any) -> str:
            self._skipped.append(row.number)
            return "error" if row.text.strip() else "skip"

        def copy() -> None:
            header, row = opened(None, lambda _: "skip").schema.names, 0
            self._keys = self._found(names, header)
            keys = list(dict.fromkeys(self._keys.values()))
            types = dict.fromkeys(header, pa.binary()) | dict.fromkeys(keys, pa.string())
            with pa.ipc.new_file(scratch, pa.schema([(x, pa.string()) for x in keys])) as writer:
                for batch in opened(csv.ConvertOptions(column_types=types), skip_if_blank):
                    self._require_closed_quotes(batch, delimiter, row)
                    writer.write(batch.select(keys))
                    row += len(batch)
            self._read = lambda key: pa.ipc.open_file(
                scratch, options=pa.ipc.IpcReadOptions(included_fields=[keys.index(key)])
            ).read_all()[0]

        self._guarded(copy)

    def _require_closed_quotes(self, batch: Any, delimiter: str, start: int) -> None:
        """A quote that is left open would turn the rows below it into one cell."""
        for name, cells in zip(batch.schema.names, batch.columns, strict=True):
            broken = pc.match_substring(cells, "\n")
            if pc.any(broken).as_py():
                full = pc.greater(pc.count_substring(cells, delimiter), batch.num_columns - 2)
                if (row := pc.index(pc.and_(broken, full), True).as_py()) >= 0:
                    raise self.error(start + row, name, "its quote encloses whole rows. Close it.")

    def _guarded(self, read: Callable[..., Any], *arguments: Any, what: str = "") -> Any:
        try:
            return read(*arguments)
        except UsageError:
            raise
        except (pa.ArrowException, ValueError, LookupError) as error:
            cause = str(error).encode("ascii", "replace").decode()[:200]
            hint = f" {_OTHER_FORMS}" * bool(self._first_row)
            if isinstance(error, UnicodeError) or "UTF8" in cause:
                hint = ' Save it as UTF-8, or give its encoding=, such as "cp1252" or "utf-16".'
            raise UsageError(f"Cannot read {what}{self._title}: {cause}.{hint}") from None

    def _found(self, names: Iterable[str], header: Sequence[Any]) -> dict[str, Any]:
        """The header's spelling of each name, which may differ in case and outer spaces."""
        keys = {}
        for name in names:
            alike = [x for x in header if str(x).strip().casefold() == name.strip().casefold()]
            fitting = [each for each in alike if each == name] or alike
            if len(fitting) > 1:
                raise UsageError(f"{self._title} has {len(fitting)} columns called {name!r}.")
            if not fitting:
                named = sum(bool(str(each).strip()) for each in header)
                hint = suggest(name, header, False) if named > 1 else ""
                raise UsageError(
                    f"{self._title} has no column {name!r}. Its header is {header!r:.300}. "
                    + (hint or _OTHER_FORMS * bool(self._first_row))
                )
            keys[name] = fitting[0]
        return keys

    def shared(self, names: Sequence[str], others: Sequence[str]) -> list[str]:
        """Those `names` whose columns are among the `others`, in whatever spelling."""
        return [name for name in names if self._keys[name] in map(self._keys.get, others)]

    def column(self, name: str) -> Any:
        """Text comes without outer spaces. Empty cells and NaN are null."""
        cells = self._guarded(self._read, self._keys[name], what=f"the column {name!r} of ")
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_floating(cells.type):
            return without(cells := cells.cast(pa.float64()), pc.is_nan(cells))
        if pa.types.is_null(cells.type) or "string" in str(cells.type).partition("<")[0]:
            cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
            return without(cells, pc.equal(cells, ""))
        return cells

    def row(self, index: Any) -> str:
        """As a spreadsheet numbers the rows of a CSV file, and otherwise as `iloc` does."""
        number = index + self._first_row
        for skipped in self._skipped:
            number += skipped <= number
        return f"row {number}"

    def error(self, index: Any, name: str, problem: str) -> UsageError:
        counted = " (counted from 0)" * (not self._first_row)
        return UsageError(
            f"In {self._title}, {self.row(index)}{counted}, column {name!r}: {problem}"
        )


def without(cells: Any, unwanted: Any) -> Any:
    return pc.if_else(unwanted, None, cells) if pc.any(unwanted).as_py() else cells
