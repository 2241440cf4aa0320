"""Weighted means, and centring that loses no digits to a large offset."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.core.errors import DataError
from dgd.core.jit import strict_kernel
from dgd.core.tile import Floats, Positions, Tile

EPSILON = float(np.finfo(np.float64).eps)


@dataclass
class Means:
    """The means of the columns [X, y], each held as shift + remainder.

    The shift is a value from the data. Differences from it are exact for a timestamp, and zero
    for a constant column.
    """

    shift: Floats
    remainder: Floats
    weight: float = 0.0
    count: int = 0

    @classmethod
    def zero(cls, n_columns: int) -> Self:
        return cls(np.zeros(n_columns), np.zeros(n_columns))

    @classmethod
    def of(cls, tile: Tile) -> Self:
        shift, remainder, weight = _means(tile.X, tile.y, tile.weights, tile.rows)
        if not np.isfinite(remainder).all():
            tile.require_finite()
        return cls(shift, remainder, weight, len(tile))

    @property
    def values(self) -> Floats:
        return self.shift + self.remainder

    def absorb(self, other: Self) -> Floats:
        """Merge `other` in. Returns the row whose square the joint scatter matrix gains.

        That is the update of Chan, Golub and LeVeque: √(wa·wb / (wa + wb)) · (mean b − mean a).
        """
        if not self.weight:
            self.shift = other.shift
        gap = (other.shift - self.shift) + (other.remainder - self.remainder)
        share = other.weight / (self.weight + other.weight) if other.weight else 0.0
        bridge = np.sqrt(self.weight * share) * gap
        self.remainder = self.remainder + share * gap
        self.weight += other.weight
        self.count += other.count
        return bridge

    def centre(self, tile: Tile) -> Floats:
        """Absorb a tile. Returns rows Z such that the scatter matrix gains ZᵀZ."""
        own = self.of(tile)
        rows = np.empty((len(tile) + 1, len(self.shift)))
        _centre(tile.X, tile.y, tile.weights, tile.rows, own.shift, own.remainder, rows)
        rows[-1] = self.absorb(own)
        return rows

    def with_intercept(self, coef: Floats, fit_intercept: bool) -> Floats:
        """θ for these coefficients: the best intercept puts the fit through the means."""
        p, mean = coef.shape[1], self.values
        intercept = mean[p:] - coef @ mean[:p] if fit_intercept else np.zeros(len(coef))
        return np.column_stack([coef, intercept])

    def spread(self, squares: Floats) -> Floats:
        """Standard deviations: zero for the columns that vary by no more than their rounding."""
        squares = np.maximum(squares, 0.0)
        return np.sqrt(squares / self.weight) * self.varies(squares)

    def inserted(self, at: int, values: Floats) -> Self:
        """With more columns, which have these means."""
        shift = np.concatenate([self.shift[:at], values, self.shift[at:]])
        remainder = np.concatenate([self.remainder[:at], 0 * values, self.remainder[at:]])
        return type(self)(shift, remainder, self.weight, self.count)

    def varies(self, squares: Floats) -> NDArray[np.bool_]:
        """Which columns vary by more than their rounding, given their centred sums of squares."""
        spread, size = np.sqrt(squares / self.weight), np.abs(self.values)
        underflow = (spread < 1e-140) & (size < 1e-120) & ((size > 0) | (self.remainder != 0))
        out_of_range = ~(spread < 1e140) | ~(size < 1e140) | underflow
        if out_of_range.any():
            raise DataError(
                f"Column {np.argmax(out_of_range)} of [X, y] has values beyond 1e±140, whose "
                "squares do not fit in float64. Rescale it with map()."
            )
        return spread > EPSILON * size


@strict_kernel
def _means(X: NDArray[Any], y: Floats, w: Floats, rows: Positions) -> tuple[Floats, Floats, float]:
    p, k = X.shape[1], y.shape[1]
    heaviest, most, weight = rows[0], 0.0, 0.0
    for i in rows:
        weight += w[i]
        if w[i] > most:
            heaviest, most = i, w[i]
    shift, total = np.empty(p + k), np.zeros(p + k)
    for j in range(p):
        shift[j] = X[heaviest, j]
    quarter = len(rows) // 4
    for at in range(quarter):
        a, b, c, d = rows[at], rows[at + quarter], rows[at + 2 * quarter], rows[at + 3 * quarter]
        wa, wb, wc, wd = w[a], w[b], w[c], w[d]
        for j in range(p):
            total[j] += (wa * (X[a, j] - shift[j]) + wb * (X[b, j] - shift[j])) + (
                wc * (X[c, j] - shift[j]) + wd * (X[d, j] - shift[j])
            )
    for i in rows[4 * quarter :]:
        for j in range(p):
            total[j] += w[i] * (X[i, j] - shift[j])
    for j in range(k):
        shift[p + j] = origin = y[heaviest, j]
        running = 0.0
        for i in rows:
            running += w[i] * (y[i, j] - origin)
        total[p + j] = running
    for j in range(p + k):
        total[j] /= weight
    return shift, total, weight


@strict_kernel
def _centre(
    X: NDArray[Any],
    y: Floats,
    w: Floats,
    rows: Positions,
    shift: Floats,
    remainder: Floats,
    out: Floats,
) -> None:
    p = X.shape[1]
    for at in range(len(rows)):
        i = rows[at]
        root = 1.0 if w[i] == 1.0 else np.sqrt(w[i])
        for j in range(p):
            out[at, j] = root * ((X[i, j] - shift[j]) - remainder[j])
        for j in range(y.shape[1]):
            out[at, p + j] = root * ((y[i, j] - shift[p + j]) - remainder[p + j])
