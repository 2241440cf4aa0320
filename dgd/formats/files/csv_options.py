"""Choose the options that a CSV file is read with: the user's, else what its start shows.

Where the start allows two readings with different numbers, that is an error, not a guess.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

from dgd.errors import DataError, unknown_name
from dgd.rows.schema import plain_name
from dgd.values.fields import EXACT_FLOATS, MISSING_NUMBERS, Field, Kind, Spelling
from dgd.values.labels import kind_of_times

BLANKS = " "  # as a delimiter, it stands for any run of spaces and tabs
_FORMATS = "csv", "parquet", "svmlight"
_DELIMITERS = "\t", ";", "|", ","  # the earlier wins a tie, because text and numbers hold commas
_SAMPLE_ROWS, _MOST_TITLE_ROWS = 2000, 100
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_BOOLEANS = "true", "false"
_YEARS = range(1800, 2200)
_RUNS = re.compile(r"""("[^"]*")|^[ \t]+|[ \t]+(?=\r?$)|( )[ \t]+|\t()[ \t]*""", re.MULTILINE)

Row = list[str]


class Unsettled(DataError):
    """A file can be read in two ways. `options` are the read options for the likelier."""

    def __init__(self, message: str, **options: Any) -> None:
        super().__init__(message)
        self.options = options


@dataclass(frozen=True)
class ReadOptions:
    """The `read_options` of `open_dataset`. None is to be worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: bool | None = None
    skip: int | None = None  # lines before the header
    total_row: bool | None = None  # whether the last row is a total, to be left out
    encoding: str = "utf-8"
    na_values: Sequence[str] | None = None
    match_case: bool | None = None  # whether labels that differ only in case are two levels
    date_format: str | None = None
    format: str | None = None  # "csv", "parquet" or "svmlight", if the name does not say
    zero_based: bool | None = None  # these two are for svmlight
    n_features: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        values = dict(given or {})
        known = [field.name for field in fields(cls)]
        for name in values.keys() - known:
            raise unknown_name(name, known, "the read options")
        if (spellings := values.get("na_values")) is not None:
            listed = spellings if isinstance(spellings, list | tuple | set) else [spellings]
            values["na_values"] = tuple(map(str, listed))
        if values.get("delimiter") in ("\\t", "tab"):
            values["delimiter"] = "\t"
        if values.get("delimiter") == "space":
            values["delimiter"] = BLANKS
        options = cls(**values)
        options._require_valid()
        return options

    def is_missing(self, cell: str) -> bool:
        """Whether a cell in a column of numbers is a missing value."""
        return cell.lower() in MISSING_NUMBERS or cell in (self.na_values or ())

    def _require_valid(self) -> None:
        def require(names: str, wanted: str, valid: Callable[[Any], bool]) -> None:
            for name in names.split():
                if (value := getattr(self, name)) is not None and not valid(value):
                    raise ValueError(f"The read option {name} must be {wanted}, not {value!r}.")

        def character(value: Any) -> bool:
            return isinstance(value, str) and len(value) == 1

        require("delimiter", "one ASCII character", lambda v: character(v) and v.isascii())
        require("decimal", "'.' or ','", lambda v: v in (".", ","))
        other_mark = "one character, other than the decimal mark"
        require("thousands", other_mark, lambda v: character(v) and v != self.decimal)
        require("format", "'csv', 'parquet' or 'svmlight'", lambda v: v in _FORMATS)
        require("skip n_features", "a whole number", lambda v: isinstance(v, int) and v >= 0)
        flags = "header total_row match_case zero_based"
        require(flags, "True or False", lambda v: isinstance(v, bool))
        try:
            codecs.lookup(self.encoding)
        except (LookupError, TypeError):
            raise ValueError(f"There is no encoding {self.encoding!r}.") from None


@dataclass(frozen=True)
class Dialect:
    """What the start of a CSV file shows."""

    options: ReadOptions  # with the delimiter settled
    names: list[str]  # empty for a column without a name
    first_line: int  # of the data, counting from 0
    sample: list[Row]

    def cells(self, column: int) -> Iterator[str]:
        return (row[column].strip() for row in self.sample if len(row) == len(self.names))

    def field(self, column: int) -> Field:
        import pyarrow as pa

        spelling, options = self.spelling(column), self.options
        cells = [cell for cell in dict.fromkeys(self.cells(column)) if not options.is_missing(cell)]
        plain = (
            (cell.replace(options.thousands, "") for cell in cells) if options.thousands else cells
        )
        numbers = list(map(is_number, plain))
        if not all(numbers) or any(cell.count(".") > 1 and not options.thousands for cell in cells):
            kind = kind_of_times(cells, spelling)
        elif cells and all(cell.lower() in _BOOLEANS for cell in cells):
            kind = Kind.BOOLEAN
        else:
            whole = cells and all(cell.lstrip("+-").isdigit() for cell in cells)
            kind = Kind.INTEGER if whole else Kind.FLOAT
        amounts = sum(bool(re.match(r"\W{0,3}\d", cell)) for cell in cells) > 2  # $12, or 12 kg
        holds_labels = kind is Kind.TEXT and not (any(numbers) or amounts)
        long = kind is Kind.INTEGER and max(map(len, cells)) >= len(str(EXACT_FLOATS))
        return Field(self.names[column], kind, pa.string(), spelling, holds_labels, long=long)

    def spelling(self, column: int) -> Spelling:
        """Return how a column is written. Its own decimal mark counts before that of the others."""
        options = self.options
        decimal = options.decimal or self._marks[column] or self._common_mark
        if options.thousands in (".", ","):
            decimal = options.decimal or ("," if options.thousands == "." else ".")
        given = options.thousands, options.na_values, options.match_case, options.date_format
        return Spelling(decimal, *given, semicolons=options.delimiter == ";")

    @cached_property
    def _marks(self) -> list[str | None]:
        from dgd.values.numbers import decimal_mark

        return [decimal_mark(self.cells(j)) for j in range(len(self.names))]

    @cached_property
    def _common_mark(self) -> str | None:
        marks = set(filter(None, self._marks))
        return marks.pop() if len(marks) == 1 else None


def plain_names(names: Iterable[str]) -> set[str]:
    """Return the names without their case and padding."""
    return set(map(plain_name, names))


def records(text: str, delimiter: str, empty: bool = False) -> Iterator[tuple[int, int, Row]]:
    """Yield each row as (its first line, the line after it, its cells), from line 0.

    A row of empty cells counts only with `empty`, and a blank line never.
    """
    text = single_spaced(text) if delimiter == BLANKS else text
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 0
    for row in reader:
        if any(map(str.strip, row)) or (empty and len(row) > 1):
            yield line, reader.line_num, row
        line = reader.line_num


def single_spaced(text: str) -> str:
    """Return lines whose cells are set apart by one space, in place of any spaces and tabs."""
    padded = any(mark in text for mark in ("  ", "\t", "\n ", " \n", " \r")) or text[:1] == " "
    if not (padded or text[-1:] == " "):
        return text
    return _RUNS.sub(lambda run: run[1] or ("" if run.lastindex is None else " "), text)


def sniff(start: str, options: ReadOptions, wanted: Sequence[str], file: object) -> Dialect:
    """Find the delimiter and header in `start`, which is whole lines. It should name `wanted`."""
    *skipped, start = start.split("\n", options.skip or 0)
    delimiters = [options.delimiter] if options.delimiter else _DELIMITERS
    tables = {each: _first_records(start, each) for each in delimiters}
    plain = plain_names(wanted)
    fitness = {each: _fitness([row for *_, row in tables[each]], plain) for each in tables}
    delimiter = max(fitness, key=fitness.__getitem__)
    if not (options.delimiter or fitness[delimiter][0] or (fitness[delimiter][1] and not plain)):
        tables[BLANKS] = _first_records(start, BLANKS)
        spaced = [row for *_, row in tables[BLANKS]]
        delimiter = BLANKS if _is_spaced(spaced, plain, fitness[delimiter]) else delimiter
    elif not options.delimiter and delimiter == "\t" and fitness["\t"][1] < len(tables["\t"]):
        tables[BLANKS] = _first_records(start, BLANKS)  # tabs among spaces
        even = len({len(row) for *_, row in tables[BLANKS]}) == 1
        delimiter = BLANKS if even else delimiter
    table, options = tables[delimiter], replace(options, delimiter=delimiter)
    table = table or list(islice(records(start, delimiter), 1))  # which says what is wrong
    if not table:
        raise DataError(f"{file} is empty. Check the export that made it.")
    rows = [row for *_, row in table]
    if options.header is False:
        names = [f"column{j}" for j in range(len(rows[0]))]
        return Dialect(options, names, len(skipped), rows)
    at = 0 if options.skip is not None else _header_row(rows, plain)
    names, sample = list(map(_name, rows[at])), rows[at + 1 :]
    is_open = options.header is None and not plain & plain_names(names)
    if is_open and sample and _looks_like_data(names, sample[0], options):
        line = len(skipped) + table[at][0]
        # Rows above it that are as wide are data with gaps, and others are titles.
        first = next(first for first, _, row in table if len(row) == len(names))
        as_data = {"header": False} | ({"skip": len(skipped) + first} if first else {})
        raise Unsettled(
            f"Line {line + 1} of {file} looks like data, not like column names. If it is, the "
            "read option header=False names the columns column0, column1, ...; if not, use "
            "header=True.",
            **({"header": True} if _count_up(names) else as_data),
        )
    widths = Counter(map(len, sample)).most_common(1)
    if widths and widths[0][0] == len(names) + 1:
        if not any(row[-1].strip() for row in sample):  # each row ends in a separator
            names.append("")
        elif delimiter != "," or all(not is_number(row[0]) for row in sample):  # R's row names
            names.insert(0, "")
    return Dialect(options, names, len(skipped) + table[at][1], sample)


def _first_records(start: str, delimiter: str) -> list[tuple[int, int, Row]]:
    """Return the rows before any cell that is too long, as a wide row is by a wrong delimiter."""
    found: list[tuple[int, int, Row]] = []
    with suppress(csv.Error):
        found.extend(islice(records(start, delimiter), _SAMPLE_ROWS))
    return found


def _looks_like_data(first: Row, second: Row, options: ReadOptions) -> bool:
    """Tell whether a row has numbers just where the next has, leaving aside the gaps in either."""
    pairs = [
        (is_number(above), is_number(below))
        for above, below in zip(first, map(_name, second), strict=False)
        if not (above and options.is_missing(above))
        and not (is_number(above) and options.is_missing(below))
    ]
    alike = len(first) == len(second) and all(above == below for above, below in pairs)
    return alike and any(above for above, _ in pairs)


def _count_up(names: Row) -> bool:
    """Tell whether the numbers in a row are 0, 1, 2, ... or a run of years."""
    numbers = [int(name) if name.isdecimal() else -1 for name in filter(is_number, names)]
    first = numbers[0]
    is_run = len(numbers) > 1 and numbers == list(range(first, first + len(numbers)))
    return is_run and (first == 0 or first in _YEARS)


def _fitness(rows: list[Row], wanted: set[str]) -> tuple[int, int]:
    """Score a delimiter: by the wanted names that it finds, then by the rows of one width."""
    matches = [_matches(row, wanted) for row in rows[:_MOST_TITLE_ROWS] if len(row) > 1]
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    lone = any(len(row) == 1 and _matches(row, wanted) for row in rows[:1])
    return max(matches, default=0), count if width > 1 and not lone else 0


def _is_spaced(rows: list[Row], wanted: set[str], other: tuple[int, int]) -> bool:
    """Tell whether blanks do better than the `other` score. Unlike words, cells hold numbers."""
    cells = [cell for row in rows[-10:] for cell in row]
    mostly_numbers = 2 * sum(map(is_number, cells)) >= len(cells) and not other[1]
    matches, count = _fitness(rows, wanted)
    return 2 * count > len(rows) - 1 > 0 and bool(matches or mostly_numbers)


def _header_row(rows: list[Row], wanted: set[str]) -> int:
    """Find the row with most of the wanted names, else the first that names every used column."""
    head, width = rows[:_MOST_TITLE_ROWS], Counter(map(len, rows)).most_common(1)[0][0]
    full = [row for row in rows if len(row) == width]
    used = [j for j in range(1, width) if any(row[j].strip() for row in full)]

    def merit(row: Row) -> tuple[int, bool]:
        complete = width <= len(row) and all(row[j].strip() for j in used)
        return _matches(row, wanted), complete

    return max(range(len(head)), key=lambda at: merit(head[at]))


def _matches(row: Row, wanted: set[str]) -> int:
    return len(wanted & plain_names(map(_name, row))) if wanted else 0


def _name(cell: str) -> str:
    name = cell.strip()
    return name[1:-1].strip() if len(name) > 2 and name[0] == name[-1] == "'" else name


def is_number(cell: str) -> bool:
    """Tell whether a cell looks like a number or a truth value, whatever its marks mean."""
    return bool(_NUMBER.fullmatch(cell.strip())) or cell.strip().lower() in _BOOLEANS
