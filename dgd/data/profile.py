"""What each column of a table holds, judged on all of its cells in memory that does not grow.

A column is read as the kind that its first cells suggest. If a later cell does not fit, that
column alone is read again as a more general kind.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.formats.files.csv_options import Unsettled, is_number
from dgd.formats.tables.table import SAMPLED_ROWS, Batch, Request, Table
from dgd.formats.tables.uses import date_format_of
from dgd.rows.schema import plain_name
from dgd.values import times, vectors
from dgd.values.column import Column
from dgd.values.fields import EXACT_FLOATS, NUMBERS, TIMES, BadCell, Field, Kind, Levels, Spelling
from dgd.values.labels import in_order, kind_of_times, read_values
from dgd.values.vocabulary import Vocabulary

MOST_LEVELS = 1000  # that are counted in a column of labels
_MOST_NUMBERS = 12  # that are counted as levels
_FIRST_FEW = 64
_LONGEST_INTEGER = 1e30

Mask = NDArray[np.bool_]


class Misfit(NamedTuple):
    """The first cell that is not of the kind of those before it."""

    kind: Kind  # that was expected
    cell: BadCell
    place: str


class Counts(NamedTuple):
    """What some rows of a column hold. Those of several pieces add up."""

    n_present: int = 0
    n_missing: int = 0
    n_infinite: int = 0
    low: float = math.inf
    high: float = -math.inf
    kinds: frozenset[Kind] = frozenset()  # of numbers
    # The distinct values, each with its spelling if it is a file's cell. None if there are many.
    distinct: frozenset[tuple[Spelling | None, str]] | None = frozenset()
    example: str | None = None
    misfit: Misfit | None = None
    number: str | None = None  # these two are the first of each among a text file's labels
    word: str | None = None
    classes: frozenset[str] = frozenset()  # up to a few of its values in rows without any gap

    def plus(self, later: "Counts", most: int) -> "Counts":
        both = None if None in (self.distinct, later.distinct) else self.distinct | later.distinct  # type: ignore[operator]
        return Counts(
            self.n_present + later.n_present,
            self.n_missing + later.n_missing,
            self.n_infinite + later.n_infinite,
            min(self.low, later.low),
            max(self.high, later.high),
            self.kinds | later.kinds,
            both if both is not None and len(both) <= most else None,
            self.example or later.example,
            self.misfit or later.misfit,
            self.number or later.number,
            self.word or later.word,
            self.classes if len(self.classes) > 1 else self.classes | later.classes,
        )


class Naming(NamedTuple):
    """A column's levels, and the read options that it takes to settle them."""

    levels: Levels | None  # None if there are too many to count
    doubts: Sequence[Unsettled] = ()


@dataclass
class ColumnProfile:
    field: Field
    read_as: Kind
    labelled: bool = False  # it is declared categorical
    counted: bool = True  # it has a name to be read by
    counts: Counts = Counts()  # noqa: RUF009
    misfit: Misfit | None = None  # which ended an earlier reading
    date_format: str | None = None
    date_doubt: str | None = None
    has_long_integers: bool = False

    @property
    def name(self) -> str:
        return self.field.name

    @property
    def kind(self) -> Kind:
        if self.has_long_integers:
            return Kind.INTEGER
        if self.read_as in NUMBERS:
            return next((kind for kind in NUMBERS if kind in self.counts.kinds), self.read_as)
        if self.labelled and self.read_as is Kind.TEXT:
            if self.field.spelling and self.levels:
                return read_values(self.levels, Spelling())[0]
            return self.field.kind
        return self.read_as

    @property
    def levels(self) -> Levels | None:
        return self.naming.levels

    @property
    def stray(self) -> str | None:
        """A cell that keeps a text file's column from being numbers, if it starts like one."""
        if self.read_as is not Kind.TEXT or self.labelled or not self.field.spelling:
            return None
        if self.misfit:
            return str(self.misfit.cell.value)
        return self.counts.word or (None if self.field.holds_labels else self.counts.example)

    @cached_property
    def naming(self) -> Naming:
        """The levels as a fit would name them. Ask only once all rows are counted."""
        distinct = self.counts.distinct
        if distinct is None or not self.counted or self.read_as not in (*NUMBERS, Kind.TEXT):
            return Naming(None)
        cells: dict[Spelling | None, list[str]] = {}
        for spelling, cell in sorted(distinct, key=lambda each: each[1]):
            cells.setdefault(spelling, []).append(cell)
        if not any(cells):
            return Naming(in_order(cells.get(None, ()), self.field.order))
        return _named(self.name, cells)

    def count(self, column: Column, place: Any) -> tuple[Counts, Mask | None]:
        """Return the counts of one piece, and its rows that a fit cannot use, if there are any."""
        if column.values.null_count == len(column):
            return Counts(n_missing=len(column)), np.ones(len(column), bool)
        if not self.counts.misfit:
            try:
                return self._count(column)
            except BadCell as bad:
                misfit = Misfit(self.read_as, bad.with_traceback(None), place(bad.row))
                return Counts(misfit=misfit), column.missing()
        return Counts(), column.missing()

    def add(self, counts: Counts) -> None:
        self.counts = self.counts.plus(counts, self._most)

    def revised(self) -> Self | None:
        """Return the column as it has to be read again, or None if its counts stand."""
        counts, spelling = self.counts, self.field.spelling
        again = replace(self, counts=Counts(), read_as=Kind.TEXT)
        if counts.misfit is None:
            is_long = self.kind is Kind.INTEGER and max(-counts.low, counts.high) >= EXACT_FLOATS
            return replace(again, has_long_integers=True) if is_long else None
        if self.read_as in (Kind.TEXT, Kind.VECTOR):
            return replace(again, read_as=Kind.OTHER, misfit=counts.misfit)
        if spelling and self.read_as in NUMBERS and not counts.n_present:
            again.read_as = kind_of_times([str(counts.misfit.cell.value).strip()], spelling)
        return replace(again, misfit=counts.misfit, date_doubt=None)

    @property
    def _most(self) -> int:
        return _MOST_NUMBERS if self.read_as in NUMBERS else MOST_LEVELS

    def _count(self, column: Column) -> tuple[Counts, Mask | None]:
        kind, own = self.read_as, column.kind
        is_cells = bool(column.spelling) and own is Kind.TEXT
        if kind is Kind.OTHER:
            return _with_gaps(Counts(distinct=None), column.missing())
        if kind is Kind.TEXT and own not in (Kind.VECTOR, Kind.OTHER):
            return self._labels(column)
        if kind in NUMBERS and (is_cells or own in NUMBERS):
            return self._numbers(column, own)
        if kind in TIMES and (is_cells or own is kind):
            counts, gaps = _range(times.days(column.times(self.date_format)))
            example = self.counts.example or next(iter(_first_labels(column)), None)
            return counts._replace(distinct=None, example=example), gaps
        if kind is Kind.VECTOR and own is kind:
            X = vectors.matrix(column.values, self.field.width, self.field.sparse)
            counts = _range(np.ravel(X.data if self.field.sparse else X))[0]
            return _with_gaps(counts._replace(distinct=None), column.missing())
        row = pc.index(column.values.is_valid(), True).as_py()
        raise BadCell(row, column.values[row].as_py(), f"is not {kind}")

    def _numbers(self, column: Column, kind: Kind) -> tuple[Counts, Mask | None]:
        values = column.floats().to_numpy(zero_copy_only=False)
        counts, gaps = _range(values)
        if not counts.n_present:
            return counts, gaps
        distinct = None
        if column.spelling:
            kind = Kind.FLOAT if Kind.FLOAT in self.counts.kinds else _spelt_kind(column, values)
        if self.counts.distinct is not None and len(np.unique(values[:_FIRST_FEW])) <= self._most:
            found = pc.unique(pa.array(values) if column.spelling else column.plain)
            if len(found) <= self._most + 1:
                is_truth = kind is Kind.BOOLEAN and column.spelling
                distinct = _cells(
                    Column(Column(found).numbers().cast(pa.bool_()) if is_truth else found)
                )
        return counts._replace(kinds=frozenset([kind]), distinct=distinct), gaps

    def _labels(self, column: Column) -> tuple[Counts, Mask | None]:
        if self.counts.distinct is None:
            return _with_gaps(Counts(distinct=None), column.missing())
        distinct, indices = column.distinct()
        counts = Counts(
            distinct=_cells(distinct) if len(distinct) <= MOST_LEVELS else None,
            example=next(iter(_first_labels(distinct)), None),
        )
        if column.spelling and not (self.field.holds_labels or self.counts.word):
            cells = distinct[:SAMPLED_ROWS]
            cells = cells[np.flatnonzero(~cells.missing(as_number=True))]
            texts = cells.labels().drop_null().to_pylist()
            number, word = (next(f(is_number, texts), None) for f in (filter, filterfalse))
            counts = counts._replace(number=number, word=word)
        return _with_gaps(counts, np.append(distinct.missing(), True)[indices])


@dataclass
class Profile:
    columns: list[ColumnProfile]
    n_rows: int = 0
    n_incomplete: int = 0  # the rows with a gap in any column, or if not `exact` no fewer
    n_empty: int = 0  # a text file's rows of empty cells, which are not among `n_rows`
    exact: bool = True


def profile_of(table: Table, labelled: Collection[str] = ()) -> Profile:
    """Read all of a table. The columns named in `labelled` hold labels, whatever their type."""
    declared, names = set(map(plain_name, labelled)), table.names
    unique = set(filter(None, names)) - {name for name, n in Counter(names).items() if n > 1}
    columns = []
    for j, name in enumerate(names):
        own = table.field(j)
        is_label = own.categorical or plain_name(name) in declared
        kind = Kind.TEXT if is_label and own.kind not in (Kind.VECTOR, Kind.OTHER) else own.kind
        columns.append(ColumnProfile(own, kind, is_label, name in unique))
    profile = _read(table, [column for column in columns if column.counted])
    profile.columns = columns
    while again := {j: new for j, old in enumerate(columns) if (new := old.revised())}:
        _read(table, list(again.values()))
        for j, column in again.items():
            profile.exact &= column.misfit is None
            columns[j] = column
    return profile


def _read(table: Table, columns: list[ColumnProfile]) -> Profile:
    """Count these columns in one pass, whose pieces are parsed side by side."""
    for column in columns:
        if column.read_as is Kind.TIMESTAMP and column.field.spelling:
            _settle_dates(table, column)
    by_name = {column.name: column for column in columns}
    numbers = {c.name for c in columns if c.read_as in (Kind.FLOAT, Kind.INTEGER)}
    request = Request(
        list(by_name), numbers, [c.name for c in columns if c.labelled and c.read_as is Kind.TEXT]
    )
    profile = Profile(columns)
    for counts, n_rows, n_incomplete, n_empty in table.read(request, partial(_count, by_name)):
        for column, own in zip(columns, counts, strict=True):
            column.add(own)
        profile.n_rows += n_rows
        profile.n_incomplete += n_incomplete
        profile.n_empty += n_empty
    return profile


def _count(
    columns: Mapping[str, ColumnProfile], batch: Batch
) -> tuple[list[Counts], int, int, int]:
    found, incomplete = [], np.zeros(batch.n_rows, bool)
    for name, column in columns.items():
        cells = batch.columns.get(name)  # a later file may lack it
        counts, gaps = column.count(
            Column(pa.nulls(batch.n_rows)) if cells is None else cells, batch.place
        )
        found.append(counts)
        if gaps is not None:
            incomplete |= gaps
    for j, (name, column) in enumerate(columns.items()):
        if 0 < len(found[j].distinct or ()) <= _MOST_NUMBERS and len(column.counts.classes) < 2:
            cells = batch.columns[name]
            values = Column(pc.unique(cells.plain.filter(~incomplete)), cells.spelling)
            found[j] = found[j]._replace(
                classes=frozenset(values.labels(by_value=True).to_pylist())
            )
    n_empty = 0 if batch.empty is None else int(batch.empty.sum())
    return found, batch.n_rows, int(incomplete.sum()), n_empty


def _settle_dates(table: Table, column: ColumnProfile) -> None:
    """Find the format as a fit does. If the day or the month may be first, take either."""
    name, first = column.name, list[Column]()

    def pieces() -> Iterator[Column]:
        for piece in table.column(name):
            if not first and piece.kind is Kind.TEXT and len(piece.without_gaps()):
                first.append(piece)
            yield piece

    try:
        column.date_format = date_format_of(name, column.field.spelling, pieces())
    except Unsettled:
        raise
    except DataError as error:
        fitting = first and times.formats_that_fit(first[0].without_gaps(), times.DATE_FORMATS)
        column.date_format, column.date_doubt = (fitting or [times.ISO])[0], str(error)


def _range(values: NDArray[Any]) -> tuple[Counts, Mask | None]:
    """Count numbers. Their gaps include infinity, as those of a fit do."""
    values = values.astype(np.float64, copy=False)
    low, high = values.min(initial=math.inf), values.max(initial=-math.inf)
    if math.isfinite(low) and math.isfinite(high):
        return Counts(len(values), low=float(low), high=float(high)), None
    n_missing, gaps = int(np.isnan(values).sum()), ~np.isfinite(values)
    low, high = (f.reduce(values, initial=np.nan) for f in (np.fmin, np.fmax))
    n_infinite = int(np.count_nonzero(gaps)) - n_missing
    counts = Counts(len(values) - n_missing, n_missing, n_infinite)
    return counts._replace(low=float(low), high=float(high)) if counts.n_present else counts, gaps


def _with_gaps(counts: Counts, gaps: Mask) -> tuple[Counts, Mask]:
    n_missing = int(np.count_nonzero(gaps))
    return counts._replace(n_present=len(gaps) - n_missing, n_missing=n_missing), gaps


def _spelt_kind(column: Column, values: NDArray[np.float64]) -> Kind:
    """Tell which kind of number a text file's cells are, given their `values`."""
    sizes = np.abs(values)
    if ((np.trunc(sizes) < sizes) | (sizes >= _LONGEST_INTEGER)).any():
        return Kind.FLOAT
    if column.kind is Kind.TEXT and not ((values < 0) | (values > 1)).any():
        cells = Column(pc.unique(column.plain), column.spelling)
        words = cells[np.flatnonzero(~cells.missing(as_number=True))].labels().drop_null()
        if read_values(words.to_pylist(), Spelling())[0] is Kind.BOOLEAN:
            return Kind.BOOLEAN
    return Kind.INTEGER


def _cells(distinct: Column) -> frozenset[tuple[Spelling | None, str]]:
    spelling = distinct.spelling
    cells = (distinct.values if spelling else distinct.labels()).drop_null().to_pylist()
    return frozenset((spelling, cell) for cell in cells)


def _first_labels(column: Column) -> list[str]:
    return column[:_FIRST_FEW].labels().drop_null().to_pylist()


def _named(name: str, cells: Mapping[Spelling | None, list[str]]) -> Naming:
    """Name the levels of a text file's column, and find the doubts for which a fit would stop."""
    doubts, changes = list[Unsettled](), dict[str, Any]()
    while True:
        vocabulary = Vocabulary(name)
        try:
            for spelling, own in cells.items():
                vocabulary.labels(Column(pa.array(own), spelling and replace(spelling, **changes)))
            vocabulary.settle()
        except DataError as error:
            if not changes and "match_case=" in str(error):
                changes["match_case"] = True
                doubts.append(Unsettled(str(error), match_case=True))
                continue
            # Codes of two letters, as NA is, may well be those of countries.
            is_level = all(len(level) == 2 for level in vocabulary.levels)
            doubts.append(Unsettled(str(error), na_values=() if is_level else ("NA",)))
        return Naming(in_order(vocabulary.levels), doubts)
