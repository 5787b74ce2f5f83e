"""The cells of one column as floats [N], with NaN for those that are missing."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from everyturn.core.spaces.layout import Array
from everyturn.errors import UsageError, suggest
from everyturn.parts.datasets.codebook import BETWEEN_LABELS, FLAGS
from everyturn.parts.datasets.columns import pa
from everyturn.parts.datasets.labels import CHOICE, DATE, NUMBER, finder, text_of
from everyturn.parts.tables.sources import Table, csv, pc, without

MOST_LABELS = 1000  # of a column that is not named in `categories`
MISSING = [*csv.ConvertOptions().null_values, "NAN", "Null", "NaT", "<NA>"]
_WHOLE = r"^(\d+)[.,]0+$"
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_YEAR_1000 = -30_610_224_000  # in seconds since 1970
_AS_NUMBER = 'Write numbers as -1234.5, or as -1234,5 with decimal=",", and without units.'
_AS_DATE = 'Write dates as 2024-01-31 08:00, or give their time_format=, as in "%d/%m/%Y %H:%M".'


class Spelling(NamedTuple):
    decimal: str = "."
    time_format: str | None = None


class Cells:
    """With `as_written`, texts such as NA are no missing values, and letter case counts."""

    def __init__(self, table: Table, name: str, spelling: Spelling, as_written: bool) -> None:
        self._table, self.name, self._spelling, self._as_written = table, name, spelling, as_written
        self.values = cells = table.column(name)
        self._is_text = cells.type == pa.string()
        if self._is_text and not as_written:
            self.values = without(cells, pc.is_in(cells, pa.array(MISSING)))
        self.first = max(pc.index(self.values.is_valid(), True).as_py(), 0)

    def error(self, row: Any, problem: str) -> UsageError:
        shown = self.values[int(row)].as_py()
        return self._table.error(row, self.name, f"{shown!r:.60} {problem}")

    def refuse(self, bad: Array, problem: str) -> None:
        if bad.any():
            raise self.error(bad.argmax(), problem)

    def kind(self) -> str:
        """That of the first value. The others must then be of the same."""
        if pa.types.is_timestamp(self.values.type) or pa.types.is_date(self.values.type):
            return DATE
        if not self._is_text:
            return CHOICE if pa.types.is_boolean(self.values.type) else NUMBER
        first = self.values[self.first : self.first + 1]
        return NUMBER if _can(self._as_numbers, first) else DATE if self._date_reader() else CHOICE

    def numbers(self) -> Array:
        kind = self.values.type
        if pa.types.is_duration(kind) or pa.types.is_time(kind):
            whole = self.values.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
            return _floats(whole) / _PER_SECOND[kind.unit]
        numbers = _floats(self._converted(self._as_numbers, f"is not a number. {_AS_NUMBER}"))
        self.refuse(np.isinf(numbers), "is not finite.")
        return numbers

    def dates(self) -> Array:
        """Seconds since 1970. A date without a time zone counts as UTC."""
        read = self._date_reader() or _cast_to(pa.timestamp("us"))
        moments = self._converted(read, f"is not a date like that in {self._first_row}. {_AS_DATE}")
        seconds = _floats(moments.cast(pa.int64())) / _PER_SECOND[moments.type.unit]
        if self._is_text and self._spelling.time_format:
            self.refuse(seconds < _YEAR_1000, "has a short year. %Y is for 2024, and %y for 24.")
        return seconds

    def times(self) -> tuple[Array, str]:
        """Numbers or dates, and which of the two."""
        if self.kind() == DATE or (self._is_text and self._spelling.time_format):
            if self._date_reader():
                return self.dates(), DATE
            raise self.error(self.first, f"is no date in the format {self._spelling.time_format}.")
        if self.kind() == NUMBER:
            return self.numbers(), NUMBER
        raise self.error(self.first, f"is neither a number nor a date. {_AS_DATE} {_AS_NUMBER}")

    def has_flags(self) -> bool:
        """Whether the first value is a flag that is no number."""
        return self.kind() == CHOICE and text_of(self.values[self.first].as_py()).lower() in FLAGS

    def flags(self) -> Array:
        found, codes = self.distinct()
        texts = (text_of(*self._typed([each])).casefold() for each in found.to_pylist())
        flags = np.array([*(FLAGS.get(each, -1) for each in texts), np.nan], np.float16)[codes]
        self.refuse(flags < 0, "is no flag. Write true or false, yes or no, or 1 or 0.")
        return flags

    def ids(self) -> tuple[Any, Array]:
        """The distinct values as text, in natural order, and the position [N] of each, or -1."""
        found, codes = self.distinct()
        texts = self._as_text(found)
        if not self._as_written:  # a spreadsheet may save 7 as 7.0
            texts, codes = _unified(pc.replace_substring_regex(texts, _WHOLE, r"\1"), codes)
        self._require_one_spelling(texts, codes)
        keys = pa.table({"length": pc.utf8_length(texts), "text": texts})
        order = pc.sort_indices(keys, [(x, "ascending") for x in keys.column_names]).to_numpy()
        return texts.take(order), np.append(order.argsort(), -1).astype(np.int32)[codes]

    def choices(self, listed: Sequence[Any], others: Sequence[str]) -> tuple[list[Any], Array]:
        """The labels, and each cell's position. They are those `listed`, or else the sorted values
        with any `others`."""
        found, codes = self.distinct()
        if self._is_text and not self._as_written and self.kind() == NUMBER:
            self.numbers()  # which all must be
        elif self._is_text and not self._as_written:
            self._require_words(found, codes)
            self._require_one_spelling(found, codes)
        texts = list(map(text_of, found.to_pylist()))
        known = finder(texts)
        typed = self._typed([*texts, *(each for each in others if known(each) < 0)])
        both = {False, True} if typed and isinstance(typed[0], bool) else set()
        labels = list(listed) or sorted({*typed, *both})
        place = finder(labels)
        pairs = zip(texts, typed, strict=False)
        places = np.array([*(max(map(place, each)) for each in pairs), np.nan], np.float32)[codes]
        if (unknown := places < 0).any():
            hint = suggest(texts[codes[unknown.argmax()]], labels)
            self.refuse(unknown, f"is not among its categories. {hint}")
        return labels, places

    def listed_labels(self) -> tuple[list[str], Array, Array]:
        """For cells that list labels: the labels [L], which of them each distinct cell has [D, L],
        and which of those each cell is [N], or -1."""
        if "list" in str(self.values.type):
            self.values = pc.binary_join(self.values.cast(pa.list_(pa.string())), BETWEEN_LABELS)
        found, codes = self.distinct()
        lists = pc.split_pattern(self._as_text(found), BETWEEN_LABELS)
        labels = pc.utf8_trim_whitespace(lists.flatten()).dictionary_encode()
        if len(labels.dictionary) > MOST_LABELS and not self._as_written:
            raise self.error(self.first, f"is in a mask with over {MOST_LABELS:,} labels.")
        has = np.zeros((len(found), len(labels.dictionary)), bool)
        has[pc.list_parent_indices(lists).to_numpy(), labels.indices.to_numpy()] = True
        real = pc.not_equal(labels.dictionary, "").to_numpy(False)
        texts = self._typed(labels.dictionary.filter(real).to_pylist())
        return list(map(text_of, texts)), has[:, real], codes

    def distinct(self) -> tuple[Any, Array]:
        """The values that occur, and the position [N] of each cell among them, or -1."""
        try:
            found = self.values.unique().drop_null()
        except pa.ArrowException:
            raise self.error(self.first, "is not a single value.") from None
        codes = pc.index_in(self.values, found).fill_null(-1).to_numpy()
        if self._is_text and not pc.all(pc.string_is_ascii(found), min_count=0).as_py():
            return _unified(pa.array(map(text_of, found.to_pylist())), codes)
        return found, codes

    @property
    def _first_row(self) -> str:
        return self._table.row(self.first)

    def _as_text(self, found: Any) -> Any:
        with suppress(pa.ArrowException):  # pandas turns whole numbers with gaps into floats
            found = found.cast(pa.int64()) if pa.types.is_floating(found.type) else found
        return found.cast(pa.string())

    def _typed(self, texts: list[Any]) -> list[Any]:
        """Flags or numbers if all `texts` are. An id such as 007 stays text."""
        texts = list(map(text_of, texts))
        if all(each.casefold() in ("true", "false") for each in texts):
            return [each.casefold() == "true" for each in texts]
        points = [each.replace(self._spelling.decimal, ".") for each in texts]
        if not all(re.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?", each) for each in points):
            return texts
        return [int(x) if x.is_integer() else x for x in map(float, points)]

    def _require_words(self, found: Any, codes: Array) -> None:
        """Or else numbers and dates in an unknown spelling would pass for categories."""
        declare = f"If the column holds categories, say so with categories=[{self.name!r}]."
        words = pc.match_substring_regex(found, r"^\pL").to_numpy(False)
        if not words[codes[self.first]]:
            raise self.error(
                self.first, f"is no number, date or word. {_AS_NUMBER} {_AS_DATE} {declare}"
            )
        first = f"{self.values[self.first].as_py()!r:.60} in {self._first_row}"
        self.refuse(~np.append(words, True)[codes], f"is not a word, unlike {first}. {declare}")
        if len(found) > MOST_LABELS:
            raise self.error(self.first, f"is one of {len(found):,} different texts. {declare}")

    def _require_one_spelling(self, texts: Any, codes: Array) -> None:
        plain = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(texts, "NFKD")), ".\0")
        firsts = pc.index_in(plain, plain).to_numpy()
        for code in () if self._as_written else np.flatnonzero(firsts != np.arange(len(texts))):
            self.refuse(
                codes == code,
                f"looks like another spelling of {texts[firsts[code]].as_py()!r:.60}. Spell them "
                f"alike, or keep them apart with categories=[{self.name!r}].",
            )

    def _as_numbers(self, cells: Any) -> Any:
        if self._is_text and self._spelling.decimal == ",":  # a point would separate thousands
            cells = pc.replace_substring(pc.replace_substring(cells, ".", " "), ",", ".")
        return cells.cast(pa.float64(), safe=False)

    def _date_reader(self) -> Callable[[Any], Any] | None:
        """One that can read the first value."""
        if pa.types.is_timestamp(self.values.type):
            return _cast_to(self.values.type)
        readers = [_cast_to(pa.timestamp("us", zone)) for zone in (None, "UTC")]
        readers += [_cast_to(pa.timestamp("ns", zone)) for zone in (None, "UTC")]
        if form := self._spelling.time_format:
            readers.insert(0, lambda cells: pc.strptime(cells, form, "s"))
        first = self.values[self.first : self.first + 1]
        return next((each for each in readers if _can(each, first)), None)

    def _converted(self, convert: Callable[[Any], Any], problem: str) -> Any:
        """Arrow does not say which cell it refused, so that one is found by halving."""
        with suppress(pa.ArrowException):
            return convert(self.values)
        start, stop = self.first, len(self.values)
        while stop - start > 1:
            middle = (start + stop) // 2
            fine = _can(convert, self.values[start:middle])
            start, stop = (middle, stop) if fine else (start, middle)
        raise self.error(start, problem)


def _unified(texts: Any, codes: Array) -> tuple[Any, Array]:
    """The distinct `texts`, and the `codes` [N] among those."""
    found = texts.unique()
    return found, np.append(pc.index_in(texts, found).to_numpy(), np.int32(-1))[codes]


def _cast_to(kind: Any) -> Callable[[Any], Any]:
    return lambda cells: cells.cast(kind)


def _can(convert: Callable[[Any], Any], cells: Any) -> bool:
    with suppress(pa.ArrowException):
        return convert(cells) is not None
    return False


def _floats(cells: Any) -> Array:
    return cells.cast(pa.float64(), safe=False).to_numpy()
