"""A run of rows small enough for the processor's cache: what every kernel works on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.core.errors import DataError
from dgd.core.schema import Schema

Floats = NDArray[np.float64]
Positions = NDArray[np.uint32]  # unsigned, so that kernels skip the test for negative indices

_MOST_ROWS = 2**16
_EVERY_ROW = np.arange(_MOST_ROWS, dtype=np.uint32)
_ONES = np.ones(_MOST_ROWS)


def tile_rows(row_bytes: int) -> int:
    """About 2 MB of rows; up to 8 MB of long ones, because BLAS wants a few hundred at once."""
    enough_for_blas = min(256, 2**23 // row_bytes)
    return min(max(2**21 // row_bytes, enough_for_blas, 1), _MOST_ROWS)


def every_row(n: int) -> Positions:
    return _EVERY_ROW[:n] if n <= _MOST_ROWS else np.arange(n, dtype=np.uint32)


@dataclass(frozen=True)
class Tile:
    """Stored rows, of which those at the positions `rows` count.

    Leaving rows out changes `rows` alone, so a split or a filter copies no data.
    """

    schema: Schema
    X: NDArray[Any]  # (stored, features), row-major, float32 or float64
    y: Floats  # (stored, targets)
    weight: Floats | None
    numbers: range | NDArray[np.int64]  # each stored row's number in the source
    rows: Positions

    @classmethod
    def whole(
        cls, schema: Schema, X: NDArray[Any], y: Floats, weight: Floats | None, first: int
    ) -> Self:
        return cls(schema, X, y, weight, range(first, first + len(X)), every_row(len(X)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return len(self.X) * (self.schema.row_bytes + 12)

    @property
    def weights(self) -> Floats:
        """Each stored row's weight: ones if there are none."""
        if self.weight is not None:
            return self.weight
        return _ONES[: len(self.X)] if len(self.X) <= _MOST_ROWS else np.ones(len(self.X))

    def target(self, index: int) -> Floats:
        return np.ascontiguousarray(self.y[:, index])

    def counted(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The entries of a per-row array that belong to the rows that count."""
        return stored if len(self.rows) == len(self.X) else stored.take(self.rows, axis=0)

    def row_numbers(self) -> NDArray[np.int64]:
        if isinstance(self.numbers, range):
            return self.rows + np.int64(self.numbers.start)
        return self.counted(self.numbers)

    def select(self, keep: NDArray[np.bool_] | slice) -> Self:
        """Keep some of the rows that count."""
        return replace(self, rows=self.rows[keep])

    def within(self, span: range) -> Self:
        """Keep the rows whose numbers are in `span`."""
        if not len(self) or (span.start <= self.numbers[0] and self.numbers[-1] < span.stop):
            return self
        return self.select(slice(*np.searchsorted(self.row_numbers(), (span.start, span.stop))))

    def compact(self) -> Self:
        """The same rows, without storing those that do not count."""
        if len(self) == len(self.X):
            return self
        weight = None if self.weight is None else self.counted(self.weight)
        X, y = self.counted(self.X), self.counted(self.y)
        return type(self)(self.schema, X, y, weight, self.row_numbers(), every_row(len(X)))

    def require_finite(self) -> None:
        """Raise an error that locates the first NaN or infinity, if there is one."""
        self.require_finite_features()
        self._require_finite("y", self.y, self.schema.target_names, "")

    def require_finite_features(self, advice: str = "") -> None:
        advice = f" Or fill the gaps with fillna('mean'). {advice}".rstrip()
        self._require_finite("X", self.X, self.schema.names, advice)

    def _require_finite(
        self, label: str, stored: NDArray[Any], names: Sequence[str] | None, advice: str
    ) -> None:
        values = self.counted(stored)
        if np.isfinite(values).all():
            return
        i, j = np.argwhere(~np.isfinite(values))[0]
        place = f"row {self.row_numbers()[i]}"
        if label == "X" or values.shape[1] > 1:
            place += f", column {j}"
        if names:
            place += f" ({names[j]!r})"
        what = "NaN (a missing value)" if np.isnan(values[i, j]) else "infinity"
        raise DataError(
            f"{label} has {what} at {place}, counting from 0. "
            f"Leave such rows out with dropna().{advice}"
        )


def concatenate(tiles: Sequence[Tile]) -> Tile:
    if len(tiles) == 1:
        return tiles[0]
    tiles = [tile.compact() for tile in tiles]
    schema = tiles[0].schema
    X = np.concatenate([tile.X for tile in tiles])
    y = np.concatenate([tile.y for tile in tiles])
    weight = np.concatenate([tile.weights for tile in tiles]) if schema.weighted else None
    numbers = np.concatenate([tile.row_numbers() for tile in tiles])
    return Tile(schema, X, y, weight, numbers, every_row(len(X)))
