"""A run of rows small enough for the processor's cache: what every kernel works on."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd import thresholds
from dgd.errors import DataError
from dgd.rows.arrays import Array, Floats, Positions
from dgd.rows.schema import Schema, plain_name
from dgd.rows.sparse import Codes, SparseRows, stack
from dgd.values.fields import Need

if TYPE_CHECKING:
    from dgd.values.column import Column

Sparse = SparseRows | Codes

OFFSET = "offset"  # an extra, which is added to the margin
EMPTY = "empty"  # an extra: which rows are lines of empty cells, which only predictions have
GROWTH = 3  # by which steps may enlarge a tile

_MOST_ROWS = 2**16
_EVERY_ROW = np.arange(_MOST_ROWS, dtype=np.uint32)
_ONES, _ZEROS = np.ones(_MOST_ROWS), np.zeros(_MOST_ROWS)
LEVELS = "levels"  # the extra that has a row's level in each absorbed effect, by its number
GROUP = "fold group"  # the extra that has a key for the rows that must stay in one fold


def clock_of(name: str) -> str:
    """Return the extra that has a timestamp's seconds since 1970 in its own zone."""
    return f"clock of {name}"


def id_of(name: str) -> str:
    """Return the extra that has a column of `Ids`."""
    return f"id of {plain_name(name)}"


def tile_rows(row_bytes: int) -> int:
    """Return the rows in a tile: about 2 MB, or up to 8 MB so that BLAS gets a few hundred."""
    enough_for_blas = min(256, 2**23 // row_bytes)
    return min(max(2**21 // row_bytes, enough_for_blas, 1), thresholds.TILE_ROWS)


def every_row(n: int) -> Positions:
    return _EVERY_ROW[:n] if n <= _MOST_ROWS else np.arange(n, dtype=np.uint32)


def zeros(n: int) -> Floats:
    """Return `n` zeros, which are shared and must not be written to."""
    return _ZEROS[:n] if n <= _MOST_ROWS else np.zeros(n)


@dataclass(frozen=True)
class Tile:
    """Stored rows, of which those at the positions `rows` are active.

    Leaving rows out changes `rows` alone, so a split or a filter copies no data.
    """

    schema: Schema
    X: Array  # (stored, dense features), row-major, float32 or float64
    y: Floats  # (stored, targets)
    weight: Floats | None
    numbers: range | NDArray[np.int64]  # each stored row's number in the source
    rows: Positions
    S: Sparse | None = None  # the other features
    carried: Mapping[Need, "Column"] = field(default_factory=dict)  # other columns
    extras: Mapping[str, Array] = field(default_factory=dict)  # by role, such as "group"

    @classmethod
    def whole(
        cls,
        schema: Schema,
        X: Any,
        y: Floats,
        weight: Floats | None,
        first: int,
        carried: Any = None,
    ) -> Self:
        """Return a tile of active rows, numbered from `first`. X may be `SparseRows`."""
        X, S = (np.empty((len(y), 0), schema.dtype), X) if isinstance(X, SparseRows) else (X, None)
        numbers = range(first, first + len(X))
        return cls(schema, X, y, weight, numbers, every_row(len(X)), S, carried or {})

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        dense = self.schema.changed(row_entries=0).row_bytes
        return len(self.X) * (dense + 8) + (0 if self.S is None else self.S.nbytes)

    @property
    def csr(self) -> SparseRows | None:
        """`S` as compressed rows, for work that goes row by row."""
        return None if self.S is None else self.S.compressed()

    @property
    def weights(self) -> Floats:
        """Each stored row's weight: ones if there are none."""
        if self.weight is not None:
            return self.weight
        return _ONES[: len(self.X)] if len(self.X) <= _MOST_ROWS else np.ones(len(self.X))

    @property
    def offset(self) -> Floats | None:
        """Each stored row's offset, if they have any."""
        return self.extras.get(OFFSET)

    def target(self, index: int) -> Floats:
        return np.ascontiguousarray(self.y[:, index])

    def active(self, stored: Any) -> Any:
        """Return the entries of a per-row array or `Column` that belong to the active rows."""
        if len(self.rows) == len(self.X):
            return stored
        return stored.take(self.rows, 0) if isinstance(stored, np.ndarray) else stored[self.rows]

    def with_active_extra(self, role: str, values: Array) -> Self:
        """Do what `with_extra` does, for entries of the active rows. The others get zeros."""
        if len(self) < len(self.X):
            values, given = np.zeros(len(self.X), values.dtype), values
            values[self.rows] = given
        return self.with_extra(role, values)

    def with_features(self, schema: Schema, X: Array, S: Sparse | None = None) -> Self:
        """Return the active rows with other features, which are given for those alone."""
        rest = (
            self if len(self) == len(self.X) else replace(self, X=self.X[:, :0], S=None).compact()
        )
        others = rest.numbers, rest.rows, S, rest.carried, rest.extras
        return type(self)(schema, X, rest.y, rest.weight, *others)

    def with_extra(self, role: str, values: Array) -> Self:
        """Return the tile with one more array that has an entry for each stored row."""
        return replace(self, extras={**self.extras, role: values})

    def row_numbers(self) -> NDArray[np.int64]:
        """Return each active row's number in the source."""
        if isinstance(self.numbers, range):
            return self.rows + np.int64(self.numbers.start)
        return self.active(self.numbers)

    def select(self, keep: NDArray[np.bool_] | slice) -> Self:
        """Keep some of the active rows."""
        return replace(self, rows=self.rows[keep])

    def within(self, span: range) -> Self:
        """Keep the rows whose numbers are in `span`."""
        if not len(self) or (span.start <= self.numbers[0] and self.numbers[-1] < span.stop):
            return self
        return self.select(slice(*np.searchsorted(self.row_numbers(), (span.start, span.stop))))

    def compact(self) -> Self:
        """Return a tile that stores only the active rows."""
        if len(self) == len(self.X):
            return self
        weight = None if self.weight is None else self.active(self.weight)
        X, y = self.active(self.X), self.active(self.y)
        S = None if self.S is None else self.S.take(self.rows)
        numbers, rows = self.row_numbers(), every_row(len(X))
        extras = {role: self.active(values) for role, values in self.extras.items()}
        carried = {need: self.active(column) for need, column in self.carried.items()}
        return type(self)(self.schema, X, y, weight, numbers, rows, S, carried, extras)

    def matrix(self) -> Any:
        """Return the active rows' features: a numpy array, or a scipy one if any are sparse."""
        if self.S is None:
            return self.active(self.X)
        S = self.S if len(self) == len(self.X) else self.S.take(self.rows)
        matrix = S.compressed().matrix(self.schema.n_features)
        if self.X.shape[1]:
            dense = type(matrix)(self.active(self.X))
            dense.resize(matrix.shape)
            matrix = matrix + dense
        return matrix

    def with_matrix(self, schema: Schema, matrix: Any) -> Self:
        """Return the active rows with other features: all sparse or all dense, as in `schema`."""
        if not schema.n_sparse:
            dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
            return self.with_features(schema, np.ascontiguousarray(dense, schema.dtype))
        from scipy.sparse import csr_array

        nothing = np.empty((len(self), 0), schema.dtype)
        return self.with_features(schema, nothing, SparseRows.of(csr_array(matrix), schema.dtype))

    def pieces(self, row_bytes: int) -> Iterator[Self]:
        """Split the active rows into tiles, for work that needs `row_bytes` for each row."""
        size = tile_rows(row_bytes)
        return (self.select(slice(at, at + size)) for at in range(0, len(self), size))

    def narrowed_for(self, row_bytes: int) -> Iterable[Self]:
        """Split the tile if it would grow too large with rows of that size."""
        row_bytes //= GROWTH
        return (
            self.pieces(row_bytes)
            if len(self) > 1 and row_bytes > self.schema.row_bytes
            else [self]
        )

    def dense_pieces(self) -> Iterator[Self]:
        """Yield the active rows as dense tiles of the usual size."""
        if self.S is None:
            yield self
            return
        schema = self.schema.changed(n_sparse=0, row_entries=0)
        for piece in self.pieces(schema.row_bytes):
            yield piece.with_matrix(schema, piece.matrix())

    def require_finite(self) -> None:
        """Raise an error that locates the first NaN or infinity, if there is one."""
        self.require_finite_features()
        self._require_finite("y", self.active(self.y), self.schema.target_names, "")

    def require_finite_features(self, advice: str = "") -> None:
        self._require_finite("X", self.active(self.X), self.schema.names, advice)
        if (
            isinstance(self.S, SparseRows)
            and not np.isfinite((S := self.S.take(self.rows)).values).all()
        ):
            at = np.argmin(np.isfinite(S.values))
            i, j = S.row_of(at), S.columns[at]
            raise self._not_finite("X", S.values[at], i, j, self.schema.names, advice)
        if self.offset is not None and not (finite := np.isfinite(self.active(self.offset))).all():
            at = finite.argmin()
            raise DataError(
                f"The offset {self.schema.offset!r} is {self.active(self.offset)[at]} at "
                f"{self.schema.place(self.row_numbers()[at])}. Leave such rows out with dropna(), "
                f"which is --dropna on the command line. {advice}".rstrip()
            )

    def _require_finite(
        self, label: str, values: Array, names: Sequence[str] | None, advice: str
    ) -> None:
        if not np.isfinite(values).all():
            i, j = np.argwhere(~np.isfinite(values))[0]
            raise self._not_finite(label, values[i, j], i, j, names, advice)

    def _not_finite(
        self, label: str, value: float, i: int, j: int, names: Sequence[str] | None, advice: str
    ) -> DataError:
        place = self.schema.place(self.row_numbers()[i])
        if self.schema.place_of_row:
            place += f", column {names[j]!r}" if names else ""
        else:
            place += f", column {j}" if label == "X" or self.y.shape[1] > 1 else ""
            place += (f" ({names[j]!r})" if names else "") + ", counting from 0"
        if label == "X" and j in self.schema.levels:
            advice = (
                f" Or give them a level with fillna({{{self.schema.name(j)!r}: 'none'}}). If NA in "
                f"a text file is a level, use the read option na_values=''. {advice}"
            )
        elif label == "X":
            advice = f" Or fill the gaps with fillna('mean'). {advice}"
        what = "NaN (a missing value)" if np.isnan(value) else "infinity"
        return DataError(
            f"{label} has {what} at {place}. Leave such rows out with dropna(), which is "
            f"--dropna on the command line.{advice.rstrip()}"
        )


def concatenate(tiles: Sequence[Tile]) -> Tile:
    """Join the active rows of tiles into one, for a solver: it need not carry other columns."""
    if len(tiles) == 1:
        return tiles[0]
    tiles = [tile.compact() for tile in tiles]
    schema = tiles[0].schema
    X = np.concatenate([tile.X for tile in tiles])
    y = np.concatenate([tile.y for tile in tiles])
    weight = np.concatenate([tile.weights for tile in tiles]) if schema.weighted else None
    numbers = np.concatenate([tile.row_numbers() for tile in tiles])
    sparse = [tile.S for tile in tiles if tile.S is not None]
    S = stack(sparse) if sparse else None
    extras = {role: np.concatenate([t.extras[role] for t in tiles]) for role in tiles[0].extras}
    return Tile(schema, X, y, weight, numbers, every_row(len(X)), S, {}, extras)


def fits_one_tile(n_rows: float, schema: Schema) -> bool:
    return n_rows <= tile_rows(schema.row_bytes)
