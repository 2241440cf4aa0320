"""Rows that store only their non-zeros, and the two things that kernels do with one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.jit import inlined_kernel, kernel
from dgd.rows.arrays import Array, Floats, Positions, of_rows


class SparseRows(NamedTuple):
    """Compressed rows (CSR). Within a row, columns are in order and none repeats.

    Columns are numbered among all of the tile's, after the dense ones.
    """

    starts: NDArray[np.uint32]
    columns: NDArray[np.uint32]
    values: Array

    @classmethod
    def checked(cls, starts: Array, columns: Array, values: Array, width: int) -> "SparseRows":
        """Build from any CSR arrays, and check their bounds, which kernels do not."""
        starts = starts - starts[0]
        if starts[-1] != len(columns) or not (order := _order(starts, columns, width)):
            raise DataError(
                f"The sparse matrix is damaged: its indptr or indices do not fit its {width:,} "
                "columns. Restore it from a copy, or build it again."
            )
        columns = columns.view(np.uint32) if columns.dtype == np.int32 else columns
        rows = cls(starts.astype(np.uint32), np.ascontiguousarray(columns, np.uint32), values)
        if order == _CANONICAL:
            return rows
        matrix = rows.matrix(width).copy()
        matrix.sum_duplicates()
        return cls.of(matrix, values.dtype)

    @classmethod
    def of(cls, matrix: Any, dtype: Any) -> "SparseRows":
        """Build from a scipy matrix."""
        matrix = matrix.tocsr()
        values = np.ascontiguousarray(matrix.data[: matrix.nnz], dtype)
        return cls.checked(matrix.indptr, matrix.indices[: matrix.nnz], values, matrix.shape[1])

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.columns.nbytes + self.values.nbytes

    def matrix(self, width: int) -> Any:
        """Return a `scipy.sparse.csr_array` that shares the memory."""
        from scipy.sparse import csr_array

        parts = self.values, self.columns.view(np.int32), self.starts.astype(np.int32)
        return csr_array(parts, shape=(len(self.starts) - 1, width))

    def take(self, rows: Positions) -> "SparseRows":
        return SparseRows(*_take(self, rows))

    def compressed(self) -> "SparseRows":
        return self

    def add_dots(self, rows: Positions, vector: Any, factor: float, result: Any) -> None:
        _add_dots(self, rows, vector, factor, result)

    def add_scaled(self, rows: Positions, factors: Any, total: Any) -> None:
        for t in range(len(rows)):
            add_row(self, rows[t], factors[t], total)

    def row_of(self, entries: Any) -> Any:
        return np.searchsorted(self.starts, entries, side="right") - 1


def stack(parts: list[Any]) -> "SparseRows | Codes":
    """Join rows that are all of one kind."""
    if isinstance(parts[0], Codes):
        return Codes(*map(np.hstack, zip(*parts, strict=True)))
    lengths = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
    return SparseRows(
        lengths.cumsum().astype(np.uint32),
        np.concatenate([part.columns for part in parts]),
        np.concatenate([part.values for part in parts]),
    )


@inlined_kernel
def dot(S: SparseRows, i: Any, vector: Array) -> float:
    """Return row i times `vector`."""
    starts, columns, values = S
    total = 0.0
    for at in range(starts[i], starts[i + np.uint32(1)]):
        total += values[at] * vector[columns[at]]
    return total


@inlined_kernel
def add_row(S: SparseRows, i: Any, factor: float, vector: Array) -> None:
    """vector += factor · row i."""
    starts, columns, values = S
    for at in range(starts[i], starts[i + np.uint32(1)]):
        vector[columns[at]] += factor * values[at]


@kernel
def _add_dots(S: SparseRows, rows: Positions, vector: Any, factor: float, result: Any) -> None:
    for t in range(len(rows)):
        result[t] += factor * dot(S, rows[t], vector)


_DAMAGED, _UNORDERED, _CANONICAL = range(3)


@kernel
def _order(starts: Array, columns: Array, width: int) -> int:
    outside = descents = 0
    for at in range(len(columns)):
        outside += (columns[at] < 0) | (columns[at] >= width)
    for at in range(len(columns) - 1):
        descents += columns[at + 1] <= columns[at]
    for i in range(len(starts) - 1):
        first, stop = np.int64(starts[i]), np.int64(starts[i + 1])
        if not 0 <= first <= stop <= len(columns):
            return _DAMAGED
        if 0 < first < stop:
            descents -= columns[first] <= columns[first - 1]
    return _DAMAGED if outside else _UNORDERED if descents else _CANONICAL


@kernel
def _take(S: SparseRows, rows: Positions) -> tuple[Any, Any, Any]:
    starts = np.zeros(len(rows) + 1, np.uint32)
    for k, i in enumerate(rows):
        starts[k + 1] = starts[k] + (S.starts[i + 1] - S.starts[i])
    columns, values = np.empty(starts[-1], np.uint32), np.empty(starts[-1], S.values.dtype)
    for k, i in enumerate(rows):
        source, target = S.starts[i], starts[k]
        for at in range(S.starts[i + 1] - source):
            columns[target + at], values[target + at] = (
                S.columns[source + at],
                S.values[source + at],
            )
    return starts, columns, values


_ONES, _COUNTS = np.ones(2**18, np.float32), np.array([0.0, 1.0])


class Codes(NamedTuple):
    """Rows with a fixed number of entries, each in a column that is negative if there is none.

    Each category has one entry, which is 1. Other entries have `values`, and come before those.
    """

    columns: NDArray[np.int32]  # for each category and row
    places: NDArray[np.int32]  # for each other entry and row, in the order of the columns
    values: Floats

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self)

    def take(self, rows: Positions) -> "Codes":
        return Codes._make(each.take(rows, axis=1) for each in self)

    def compressed(self) -> SparseRows:
        starts, columns, values = _compressed(self)
        if len(self.places):
            return SparseRows(starts, columns, values)
        count = len(columns)
        return SparseRows(
            starts, columns, _ONES[:count] if count <= len(_ONES) else np.ones(count, np.float32)
        )

    def add_dots(self, rows: Positions, vector: Any, factor: float, result: Any) -> None:
        for entry in range(len(self.places)):
            places, values = of_rows(self.places[entry], rows), of_rows(self.values[entry], rows)
            for t in range(len(rows)):
                at, count = column_or_none(places[t])
                result[t] += count * factor * values[t] * vector[at]
        for category in range(len(self.columns)):
            columns = of_rows(self.columns[category], rows)
            for t in range(len(rows)):
                at, count = column_or_none(columns[t])
                result[t] += count * factor * vector[at]

    def add_scaled(self, rows: Positions, factors: Any, total: Any) -> None:
        for entry in range(len(self.places)):
            places, values = of_rows(self.places[entry], rows), of_rows(self.values[entry], rows)
            for t in range(len(rows)):
                at, count = column_or_none(places[t])
                total[at] += count * factors[t] * values[t]
        for category in range(len(self.columns)):
            columns = of_rows(self.columns[category], rows)
            for t in range(len(rows)):
                at, count = column_or_none(columns[t])
                total[at] += count * factors[t]


@inlined_kernel
def column_or_none(column: np.int32) -> tuple[np.uint32, float]:
    """Return a column and 1, or two zeros for none. A test would guess wrong at each reference."""
    count = np.uint32(~column) >> np.uint32(31)
    return np.uint32(column * count), _COUNTS[count]


@kernel
def _compressed(S: Codes) -> tuple[Positions, Positions, Floats]:
    """Return CSR arrays. The values are left out if all are 1."""
    (k, n), m, count = S.columns.shape, len(S.places), np.uint64(0)
    starts, columns = np.zeros(n + 1, np.uint32), np.empty((m + k) * n, np.uint32)
    values = np.ones(len(columns) if m else 0)
    for i in range(n):
        for entry in range(m):
            if S.places[entry, i] >= 0:
                columns[count], values[count] = S.places[entry, i], S.values[entry, i]
                count += np.uint64(1)
        for category in range(k):
            columns[count] = S.columns[category, i]
            count += np.uint64(S.columns[category, i] >= 0)
        starts[i + 1] = count
    return starts, columns[:count], values[:count]
