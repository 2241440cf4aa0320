"""Data frames as tables. Their columns lie side by side where they are, here or in dask."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dgd import thresholds
from dgd.formats.columns import Columns, InMemory, ReadRows, Storage
from dgd.formats.libraries import is_a
from dgd.formats.side_by_side import Catalogue
from dgd.formats.tables.selection import explain
from dgd.formats.tables.table import (
    SAMPLED_ROWS,
    WHOLE,
    Batch,
    Piece,
    Request,
    Table,
    Work,
    place_in,
    typed_field,
)
from dgd.formats.tables.uses import BadColumn, Codes, Use, as_matrix, by_position, is_sparse
from dgd.rows import Array, Grid, Levels, Reading
from dgd.rows.grid import cut
from dgd.values.column import Column
from dgd.values.fields import BadCell, Field, Kind, Need
from dgd.values.vocabulary import Vocabulary


class Adopted(NamedTuple):
    """The columns of one role, and their levels by position."""

    columns: tuple[Columns, ...]
    levels: dict[int, Levels]


class Frame(Table, Catalogue):
    """A pandas or polars frame, an Arrow table, or a list of arrays with `names`.

    The named levels of a pandas index come after its columns.
    """

    def __init__(
        self, frame: Any, title: str = "the frame", names: Sequence[Any] | None = None
    ) -> None:
        self.frame, self._title, self._fields = frame, title, dict[int, Field]()
        self._held: dict[str, Held] = {}
        if names is None:
            names = frame.column_names if is_a(frame, "pyarrow", "Table") else frame.columns
        self.names = list(map(str, names))
        self.n_columns = len(self.names)
        index = getattr(frame.index, "names", [frame.index.name]) if hasattr(frame, "iloc") else []
        self._index = [name for name in index if name is not None and str(name) not in self.names]
        self.names += map(str, self._index)

    def __str__(self) -> str:
        return self._title

    def series(self, position: int) -> Any:
        """Return a column as its library has it."""
        frame = self.frame
        if position >= self.n_columns:
            return frame.index.get_level_values(self._index[position - self.n_columns])
        if hasattr(frame, "iloc"):
            return frame.iloc[:, position]
        return frame.to_series(position) if hasattr(frame, "to_series") else frame[position]

    def field(self, position: int) -> Field:
        if position not in self._fields:
            sample = self._sample(position)
            field = typed_field(self.names[position], sample, lambda: sample)
            self._fields[position] = replace(field, is_index=self._is_index(position))
        return self._fields[position]

    def open(self, need: Need) -> Columns:
        if need.name not in self._held:
            column = Column.of(self.series(self.find([need.name])[0]))
            self._held[need.name] = Held((len(column), 1), np.dtype(np.int64), column)
        return self._held[need.name]

    def batches(self, request: Request, piece: Piece = WHOLE) -> Iterator[Work]:
        series = dict(zip(request.names, map(self.series, self.find(request.names)), strict=True))
        for rows in cut(range(len(self.series(0))), thresholds.TILE_ROWS):
            yield partial(_batch, series, rows, partial(place_in, self, rows.start))

    def adopt(self, uses: Sequence[Use], positions: Sequence[int]) -> Adopted:
        """Convert the columns at `positions`. Numbers stay where they are."""
        arrays, levels, sparse = [], {}, is_sparse(uses)
        for use, series in zip(uses, map(self.series, positions), strict=True):
            try:
                if use.labelled:
                    values, levels[use.name] = codes_of(use.name, series)
                else:
                    values = _numbers(use, series, sparse)
            except BadCell as bad:
                raise explain(BadColumn(use, bad), place_in(self, 0, bad.row), uses) from None
            except BadColumn as bad:
                raise explain(bad, place_in(self, 0, bad.cell.row), uses) from None
            arrays.append(values)
        if sparse:
            from scipy.sparse import hstack

            arrays = [hstack(arrays, "csr")]
        return Adopted(tuple(map(InMemory.of, arrays)), by_position(uses, levels))

    def _sample(self, position: int) -> Column:
        series = self.series(position)
        if str(getattr(series, "dtype", "")) == "object" and hasattr(series, "dropna"):
            head = _rows(series, slice(SAMPLED_ROWS)).dropna()
            series = head if len(head) else series.dropna()
        return Column.of(_rows(series, slice(SAMPLED_ROWS)))

    def _is_index(self, position: int) -> bool:
        if not is_a(self.frame, "pyarrow", "Table"):
            return position >= self.n_columns
        described = self.frame.schema.pandas_metadata or {}
        return self.names[position] in described.get("index_columns", ())


def codes_of(name: str, series: Any) -> tuple[Array, Levels]:
    """Return each row's index among the levels that occur (NaN for a gap), and those levels."""
    if str(getattr(series, "dtype", "")) == "object" and hasattr(series, "factorize"):
        try:  # it is quicker than making Arrow text of every row
            indices, values = series.factorize()
        except TypeError:
            raise BadCell(0, np.asarray(series)[0], "is not a single value") from None
        distinct = Column.of(np.asarray(values, object))
    else:
        distinct, indices = Column.of(series).distinct()
    codes = Codes()
    return codes.table(Vocabulary(name).labels(distinct))[indices], codes.levels


def _numbers(use: Use, series: Any, sparse: bool) -> Any:
    dtype = getattr(series, "dtype", None)
    if not sparse and isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return np.asarray(series)
    column = Column.of(series)
    values = column.values
    if not sparse and use.kind in (Kind.FLOAT, Kind.INTEGER) and pa.types.is_primitive(values.type):
        return values.to_numpy(zero_copy_only=False)
    if use.is_vector:
        from dgd.values.vectors import matrix

        return matrix(values, use.field.width, sparse)
    return as_matrix([use], {use.name: column}, len(column), sparse)[0]


def _rows(series: Any, rows: slice) -> Any:
    return series.iloc[rows] if hasattr(series, "iloc") else series[rows]


def _batch(series: Mapping[str, Any], rows: range, place: Any) -> Batch:
    part = slice(rows.start, rows.stop)
    columns = {name: Column.of(_rows(each, part)) for name, each in series.items()}
    return Batch(columns, len(rows), place)


@dataclass(frozen=True)
class Held(Columns):
    """A typed column in memory, from row `first` on."""

    column: Column
    first: int = 0

    def storage(self) -> Storage:
        return Storage(in_process=True)

    def reader(self, reading: Reading) -> AbstractContextManager[ReadRows]:
        return nullcontext(
            lambda span: self.column[span.start - self.first : span.stop - self.first]
        )

    def part(self, spans: Sequence[range] | Grid) -> Self:
        start = min((span.start for span in spans), default=self.first)
        stop = max((span.stop for span in spans), default=self.first)
        return replace(
            self, column=self.column[start - self.first : stop - self.first], first=start
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"column": Column.joined([self.column])}  # a slice pickles all rows
