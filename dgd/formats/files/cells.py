"""Convert the cells of a file to numbers, codes and times. A cell that does not fit is an error."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from dgd.errors import DataError
from dgd.formats.files.csv_options import BOOLEANS, MISSING_LABELS, MISSING_NUMBERS, ReadOptions
from dgd.rows import Floats
from dgd.rows.schema import MAX_LEVELS, too_many_levels

_WHOLE = re.compile(r"(-?\d+)\.0*")
_ABBREVIATION = re.compile("[A-Z]{2,5}")
ISO = "%Y-%m-%d"
DATE_FORMATS = (
    *(ISO, "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"),
)
_TIMES = [
    "",
    *(f"{gap}%H:%M{rest}" for rest in (":%S%.f", ":%S%.f%#z", "", "%#z") for gap in " T"),
    " %I:%M:%S %p",
    " %I:%M %p",
]


@dataclass(frozen=True)
class Batch:
    """Some rows of a file."""

    frame: pl.DataFrame  # the columns asked for, under the names that they were asked by
    place: Callable[[int], str]  # of a row. It may use the file's bytes.
    lasting_place: Callable[[int], str]  # the same, as well as it can be said without them
    options: ReadOptions | None = None  # if the file is text


class ColumnFile(Protocol):
    """One file of named columns. A new table format implements this."""

    names: list[str]  # empty for a column without a name
    categories: list[str]  # those that the file declares to be categorical

    def holds_labels(self, column: int) -> bool:
        """Whether the column looks like anything but numbers."""

    def holds_classes(self, column: int) -> bool:
        """Whether the column, as a target, holds class labels."""

    def kind(self, column: int) -> str:
        """Return the kind under which the column is stored if it is kept."""

    def batches(
        self, columns: Mapping[str, int], numbers: Sequence[str], text: Sequence[str]
    ) -> Iterator[Callable[[], Batch]]:
        """Yield calls that each give some rows. `numbers` are parsed, unless also in `text`."""


class BadCell(ValueError):
    def __init__(self, column: str, row: int, value: object) -> None:
        self.column, self.row, self.value = column, row, value


def as_numbers(frame: pl.DataFrame, options: ReadOptions | None = None) -> pl.DataFrame:
    """Convert columns to floats, with nulls for missing values. Any other text raises `BadCell`."""
    options = options or ReadOptions()
    if set(frame.dtypes) <= {pl.Float64()}:
        return frame
    text = [name for name, dtype in frame.schema.items() if not _is_numeric(dtype)]
    if not text:
        return frame.cast(pl.Float64)
    # Positions, because polars would read a name such as ^a$ or * as a pattern.
    cells = pl.DataFrame({str(j): frame[name].cast(pl.String) for j, name in enumerate(text)})
    cells = cells.select(pl.all().str.strip_chars())
    numbers = cells.select(_number(pl.all(), options))
    parsed = {}
    for name, cell, number in zip(text, cells, numbers, strict=True):
        if number.null_count() > cell.null_count():
            word = cell.str.to_lowercase()
            number = number.fill_null(word.replace_strict(BOOLEANS, default=None).cast(pl.Float64))
            known = word.is_in(list(MISSING_NUMBERS)) | cell.is_in(list(options.na_values or ()))
            if (bad := (number.is_null() & ~known).arg_true()).len():
                raise BadCell(name, bad[0], cell[bad[0]])
        parsed[name] = number
    columns = {c.name: parsed.get(c.name, c) for c in frame}
    return pl.DataFrame(columns).cast(pl.Float64)


def _is_numeric(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype in (pl.Boolean, pl.Null)


def _number(cell: pl.Expr, options: ReadOptions) -> pl.Expr:
    if options.na_values:
        cell = pl.when(~cell.is_in(list(options.na_values))).then(cell)
    if options.thousands:
        mark = r"\s" if options.thousands.isspace() else pl.escape_regex(options.thousands)
        grouped = cell.str.contains(rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+([.,]\d*)?$")
        cell = pl.when(grouped).then(cell.str.replace_all(mark, "")).otherwise(cell)
    if options.decimal == ",":
        cell = cell.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    return cell.cast(pl.Float64, strict=False)


def as_labels(column: pl.Series) -> tuple[list[str], Floats]:
    """Return the distinct cells as text, in order of appearance, and each row's index in them."""
    if column.dtype == pl.Boolean:
        column = column.replace_strict({True: "True", False: "False"}, return_dtype=pl.String)
    elif column.dtype.is_float():
        column = column.fill_nan(None).cast(pl.String).str.replace(r"^(-?\d+)\.0$", "$1")
    column = column.cast(pl.String)
    distinct = column.drop_nulls().unique(maintain_order=True)
    indices = column.cast(pl.Enum(distinct)).to_physical().cast(pl.Float64)
    return distinct.to_list(), indices.to_numpy()


class Vocabulary:
    """The levels of one column. A level keeps its code when later rows bring more."""

    def __init__(self, column: str) -> None:
        self.levels: list[str] = []
        self._column = column
        self._code_of_cell: dict[str, float] = {}
        self._code_of_label: dict[str, int] = {}
        self._by_folded: dict[str, str] = {}
        self._dropped_na = False

    def codes(self, cells: list[str], indices: Floats, options: ReadOptions | None) -> Floats:
        """Return each row's code, given what `as_labels` found. With `options`, tidy the cells."""
        known = self._code_of_cell
        for cell in cells:
            if cell not in known:
                label = cell if options is None else self._tidy(cell, options)
                known[cell] = np.nan if label is None else self._code(label)
        table = np.array([*map(known.__getitem__, cells), np.nan])
        return table[np.nan_to_num(indices, nan=len(cells)).astype(np.intp)]

    def require_unambiguous(self) -> None:
        if self._dropped_na and self.levels and all(map(_ABBREVIATION.fullmatch, self.levels)):
            raise DataError(
                f"In column {self._column!r}, among levels such as {self.levels[0]!r}, 'NA' may be "
                "a level or a missing value. The read option na_values='' keeps it as a level, "
                "and na_values='NA' makes it missing."
            )

    def _code(self, label: str) -> int:
        if label not in self._code_of_label:
            if len(self.levels) == MAX_LEVELS:
                raise too_many_levels(self._column)
            self._code_of_label[label] = len(self.levels)
            self.levels.append(label)
        return self._code_of_label[label]

    def _tidy(self, cell: str, options: ReadOptions) -> str | None:
        """Return the label that a text file's cell stands for, or None if it is missing."""
        label = unicodedata.normalize("NFC", cell).strip()
        looks_missing = label.lower() in MISSING_LABELS and label not in ("Na", "Nan")
        if looks_missing and options.na_values is None:
            self._dropped_na |= label == "NA"
            return None
        if not label or label in (options.na_values or ()):
            return None
        if options.decimal == "," and re.fullmatch(r"-?\d+,\d+", label):
            label = label.replace(",", ".")
        label = whole[1] if (whole := _WHOLE.fullmatch(label)) else label
        if options.match_case:
            return label
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first = self._by_folded.setdefault(folded, label)
        if first != label and options.match_case is None:
            raise DataError(
                f"Column {self._column!r} has both {first!r} and {label!r}, which differ only in "
                "case, width or a last full stop. The read option match_case=False makes them one "
                "level, and match_case=True keeps two."
            )
        return first


def as_times(text: pl.Series, date_format: str) -> pl.Series:
    """Parse dates, with null where a cell does not match. A time may follow; a zone becomes UTC."""
    result = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    for time in [""] if "%H" in date_format or "%I" in date_format else _TIMES:
        if result.null_count() > text.null_count():
            found = text.str.to_datetime(date_format + time, time_unit="us", strict=False)
            result = result.fill_null(found.dt.replace_time_zone(None))
    return result.set((result.dt.year() < 100).fill_null(False), None)  # such as 1/2/24 for %Y


def formats_that_fit(text: pl.Series, candidates: Sequence[str]) -> list[str]:
    """Return the date formats that match every cell."""
    distinct = text.drop_nulls().unique()
    likely = [each for each in candidates if not as_times(distinct[:20], each).null_count()]
    return [each for each in likely if not as_times(distinct, each).null_count()]
