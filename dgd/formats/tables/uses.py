"""How a typed column becomes features, a target or weights: as numbers, or as codes of levels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.jit import doubles_at, kernel
from dgd.rows import Floats, Levels
from dgd.values import times, vectors
from dgd.values.adoption import floats_to_numpy
from dgd.values.column import Column
from dgd.values.fields import NUMBERS, TIMES, BadCell, Field, Kind, Spelling

Coder = Callable[[str, Column], Floats]

MOST_DENSE = 10_000  # entries of a sparse vector, which beside a category is made dense
_SLAB_ROWS, _SLAB_COLUMNS = 256, 8  # the first-level cache holds eight streams that are aligned


@dataclass(frozen=True)
class Use:
    """One column in one role."""

    name: str  # as the user spells it
    field: Field
    labelled: bool = False
    kind: Kind = Kind.FLOAT  # of the values that it is read as
    date_format: str | None = None  # once it is settled, if text holds timestamps

    @classmethod
    def of(cls, name: str, field: Field, labelled: bool, expected: str | None = None) -> Self:
        """`expected` is the type that a model found in this column."""
        is_text = field.spelling is not None or field.kind is Kind.TEXT
        return cls(
            name, field, labelled, Kind(expected) if is_text and expected in TIMES else field.kind
        )

    @property
    def is_vector(self) -> bool:
        return self.kind is Kind.VECTOR and not self.labelled

    @property
    def names(self) -> list[str]:
        """The names of its features."""
        if not self.is_vector:
            return [self.name]
        return [f"{self.name}[{j}]" for j in range(self.field.width)]

    @property
    def type(self) -> str | None:
        """What the values were, if float64 does not say it all."""
        if self.labelled or self.kind in (Kind.TEXT, Kind.VECTOR, Kind.OTHER):
            return None
        if self.kind is Kind.FLOAT:
            return "float32" if self.field.type == pa.float32() else None
        return self.kind.value

    @property
    def is_undeclared_text(self) -> bool:
        return self.kind is Kind.TEXT and self.field.holds_labels and not self.labelled

    def settled(self, pieces: Iterable[Column]) -> Self:
        """Return the use with the format of its dates, which the column's `pieces` show."""
        is_text = self.field.spelling is not None or self.field.kind is Kind.TEXT
        if self.labelled or self.kind is not Kind.TIMESTAMP or not is_text:
            return self
        return replace(self, date_format=date_format_of(self.name, self.field.spelling, pieces))

    def floats(self, column: Column) -> pa.Array:
        """Return the numbers of a column that holds one in each row."""
        if self.kind in TIMES and column.kind is Kind.TEXT:
            date_format = self.date_format or times.ISO
            column = Column(column.times(date_format if self.kind is Kind.TIMESTAMP else None))
        elif self.kind not in TIMES and column.kind in TIMES:
            raise BadCell(0, str(column.values[0]), "is a time, where earlier rows have numbers")
        elif self.field.kind in TIMES and column.kind in NUMBERS and not column.missing().all():
            raise BadCell(0, str(column.values[0]), "is a number, where earlier rows have times")
        return column.floats()


def date_format_of(name: str, spelling: Spelling | None, pieces: Iterable[Column]) -> str:
    """Return the format of a column of text that holds dates."""
    if spelling and spelling.date_format:
        return spelling.date_format
    texts = (piece.without_gaps() for piece in pieces if piece.kind is Kind.TEXT)
    return times.settle_date_format(name, texts, times.DATE_FORMATS)


def is_sparse(uses: Sequence[Use]) -> bool:
    """Tell whether these features make sparse rows."""
    sparse = [use for use in uses if use.is_vector and use.field.sparse]
    if not (sparse and any(use.labelled for use in uses)):
        return bool(sparse)
    if wide := [use.name for use in sparse if use.field.width > MOST_DENSE]:
        raise DataError(
            f"Column {wide[0]!r} holds sparse vectors of over {MOST_DENSE:,} entries, which "
            "cannot stand beside categorical columns. Encode those into the vector, or leave them "
            "out."
        )
    return False


def by_position(uses: Sequence[Use], by_name: Mapping[str, Any]) -> dict[int, Any]:
    """Return the values that are not None under the position of each use's first feature."""
    found, first = {}, 0
    for use in uses:
        if (value := by_name.get(use.name)) is not None:
            found[first] = value
        first += use.field.width if use.is_vector else 1
    return found


class BadColumn(ValueError):
    def __init__(self, use: Use, cell: BadCell) -> None:
        super().__init__(use, cell)
        self.use, self.cell = use, cell


def as_matrix(
    uses: Sequence[Use],
    columns: Mapping[str, Column],
    n_rows: int,
    sparse: bool = False,
    codes: Coder | None = None,
) -> tuple[Any, dict[str, Column]]:
    """Return the columns side by side in float64, and the distinct values of the labelled ones.

    A labelled column holds indices into its distinct values, and −1 for a null. Or it holds what
    `codes` makes of its name and its cells.

    Raises:
        BadColumn: If a cell is not a number.
    """
    parts, distinct = list[Any](), {}

    def scalars(use: Use) -> Floats:
        if not use.labelled:
            return floats_to_numpy(use.floats(columns[use.name]))
        if codes:
            return codes(use.name, columns[use.name])
        distinct[use.name], indices = columns[use.name].distinct()
        return indices.astype(np.float64)

    def converted(use: Use) -> Any:
        try:
            if use.is_vector:
                return vectors.matrix(columns[use.name].values, use.field.width, sparse)
            return scalars(use)
        except BadCell as bad:
            raise BadColumn(use, bad) from None

    for is_vector, run in groupby(uses if n_rows else (), lambda use: use.is_vector):
        arrays = list(map(converted, run))
        parts += arrays if is_vector else [_side_by_side(arrays, n_rows)]
    parts = parts or [np.empty((n_rows, sum(len(use.names) for use in uses)))]
    if sparse:
        from scipy.sparse import csr_array, hstack

        return hstack(list(map(csr_array, parts)), "csr", np.float64), distinct
    joined = parts[0] if len(parts) == 1 else np.hstack(parts)
    return np.require(joined, np.float64, ["C", "W"]), distinct


def _side_by_side(arrays: Sequence[Floats], n_rows: int) -> Floats:
    arrays = [np.ascontiguousarray(each, np.float64).reshape(n_rows) for each in arrays]
    if len(arrays) == 1:
        return arrays[0][:, None]
    # Addresses, because numba would compile anew for each length of a tuple.
    return _interleaved(np.array([each.ctypes.data for each in arrays], np.int64), n_rows)


@kernel
def _interleaved(addresses: NDArray[np.int64], n_rows: int) -> Floats:
    matrix, n_columns = np.empty((n_rows, len(addresses))), len(addresses)
    for first in range(0, n_rows, _SLAB_ROWS):
        for left in range(0, n_columns, _SLAB_COLUMNS):
            # Unsigned, which spares each index the test for a negative one.
            for i in range(np.uint64(first), np.uint64(min(first + _SLAB_ROWS, n_rows))):
                for j in range(np.uint64(left), np.uint64(min(left + _SLAB_COLUMNS, n_columns))):
                    matrix[i, j] = doubles_at(addresses[j])[i]
    return matrix


class Codes:
    """Numbers the labels of a column in the order in which they come."""

    def __init__(self, first: Levels = ()) -> None:
        self._code_of: dict[str | None, float] = {None: np.nan}
        self.table(first)

    @property
    def levels(self) -> Levels:
        return tuple(self._code_of)[1:]  # type: ignore[return-value]

    def table(self, labels: Sequence[str | None]) -> Floats:
        """Return the code of each label, and after them NaN, which the index −1 finds."""
        code_of = self._code_of
        new = dict.fromkeys(label for label in labels if label not in code_of)
        code_of.update(zip(new, range(len(code_of) - 1, len(code_of) + len(new)), strict=False))
        return self.known(labels)

    def known(self, labels: Sequence[str | None]) -> Floats:
        """Return what `table` does, for labels that it has seen."""
        return np.array([*map(self._code_of.__getitem__, labels), np.nan], np.float32)


def recode(matrix: Floats, tables: Mapping[int, Floats]) -> None:
    """Replace the indices in some columns, by their position, with their entries in a table."""
    for position, table in tables.items():
        _recode(matrix, position, table)


@kernel
def _recode(matrix: Floats, position: int, table: Floats) -> None:
    for i in range(len(matrix)):
        matrix[i, position] = table[int(matrix[i, position])]
