"""Weighted means, and centring that loses no digits to a large offset."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.errors import DataError
from dgd.jit import kernel, strict_kernel
from dgd.rows import Array, Floats, Positions, Tile
from dgd.rows.arrays import of_rows
from dgd.rows.products import add_rows
from dgd.storage.records import record

Average = Callable[[Array, Floats, Floats, Positions, Floats], tuple[Floats, float]]

EPSILON = float(np.finfo(np.float64).eps)


@record("Means", "shift remainder weight count")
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
    def of(cls, tile: Tile, average: Average | None = None) -> Self:
        """`average` takes the place of `_means`, for a kernel that finds them on its way."""
        X, w = np.ascontiguousarray(tile.X), of_rows(tile.weights, tile.rows)
        heaviest = tile.rows[0 if tile.weight is None else w.argmax()]
        shift = np.concatenate([X[heaviest], tile.y[heaviest]], dtype=np.float64)
        remainder, weight = (average or _means)(X, tile.y, w, tile.rows, shift)
        if not np.isfinite(remainder).all():
            tile.require_finite()
        return cls(shift, remainder, weight, len(tile))

    @property
    def values(self) -> Floats:
        return self.shift + self.remainder

    def beyond(self, other: Self) -> Floats:
        """Return these means less the other ones, without the rounding of `values`."""
        return (self.shift - other.shift) + (self.remainder - other.remainder)

    def absorb(self, other: Self) -> Floats:
        """Merge `other` in, and return the row whose square the joint scatter matrix gains.

        That is the update of Chan, Golub and LeVeque: √(wa·wb / (wa + wb)) · (mean b − mean a).
        """
        if not self.weight:
            self.shift, self.remainder, self.weight = other.shift, other.remainder, other.weight
            self.count += other.count
            return np.zeros(len(self.shift))
        gap = other.beyond(self)
        share = other.weight / (self.weight + other.weight) if other.weight else 0.0
        bridge = np.sqrt(self.weight * share) * gap
        self.remainder = self.remainder + share * gap
        self.weight += other.weight
        self.count += other.count
        return bridge

    def centre(self, tile: Tile) -> Floats:
        """Absorb a tile, and return rows Z such that the scatter matrix gains ZᵀZ."""
        own = self.of(tile)
        rows = np.empty((len(tile) + 1, len(self.shift)))
        _centre(tile.X, tile.y, tile.weights, tile.rows, own.shift, own.remainder, rows)
        rows[-1] = self.absorb(own)
        return rows

    def with_intercept(self, coef: Floats, fit_intercept: bool) -> Floats:
        """Return θ for these coefficients: the best intercept puts the fit through the means."""
        p, mean = coef.shape[1], self.values
        intercept = mean[p:] - coef @ mean[:p] if fit_intercept else np.zeros(len(coef))
        return np.concatenate([coef, intercept[:, None]], axis=1)

    def spread(self, squares: Floats) -> Floats:
        """Return the standard deviations, with zero where a column varies by its rounding alone."""
        spread, out_of_range = _spread(self.shift, self.remainder, squares, self.weight)
        if out_of_range >= 0:
            raise DataError(
                f"Column {out_of_range} of [X, y] has values beyond 1e±140, whose squares do not "
                "fit in float64. Rescale it with map()."
            )
        return spread

    def inserted(self, at: int, values: Floats) -> Self:
        """Return the means with more columns, which have the means `values`."""
        zeros = np.broadcast_to(0.0, len(values))
        shift = np.concatenate([self.shift[:at], values, self.shift[at:]])
        remainder = np.concatenate([self.remainder[:at], zeros, self.remainder[at:]])
        return type(self)(shift, remainder, self.weight, self.count)


@dataclass(frozen=True)
class Centring:
    """The change of coordinates from the first columns x to x − centre. θ ends in the intercept."""

    centre: Floats

    @classmethod
    def of(cls, means: Means, p: int, fit_intercept: bool) -> Self:
        """Centre `p` features on their means, if there is an intercept."""
        return cls(means.shift[:p] + means.remainder[:p] if fit_intercept else np.zeros(p))

    def further(self, shift: Floats, remainder: Floats) -> Self:
        """Return the centring from these coordinates on to shift + remainder, with all digits."""
        centre = shift.copy()
        centre[: len(self.centre)] -= self.centre
        centre[: len(remainder)] += remainder
        return type(self)(centre)

    def centred(self, theta: Floats) -> Floats:
        """Return the θ that gives the same margins on the centred columns."""
        return np.column_stack([theta[:, :-1], theta[:, -1] + self._at_centre(theta)])

    def uncentred(self, theta: Floats) -> Floats:
        """Undo `centred`."""
        return np.column_stack([theta[:, :-1], theta[:, -1] - self._at_centre(theta)])

    def coef_gradient(self, gradient: Floats) -> Floats:
        """Return the gradient for the centred columns' coefficients, without the intercept's."""
        result = gradient[..., :-1].copy()
        result[..., : len(self.centre)] -= gradient[..., -1:] * self.centre
        return result

    def solve(self, gradient: Floats, inverse: Callable[[Floats], Floats], weight: float) -> Floats:
        """Return H⁻¹·gradient, where centring makes H block diagonal.

        `inverse` applies the inverse of the coefficients' block, and `weight` is the intercept's.
        """
        coef = inverse(self.coef_gradient(gradient))
        return np.column_stack([coef, gradient[:, -1] / weight - self._at_centre(coef)])

    def _at_centre(self, theta: Floats) -> Floats:
        return theta[:, : len(self.centre)] @ self.centre


@strict_kernel
def _spread(shift: Floats, remainder: Floats, squares: Floats, weight: float) -> tuple[Floats, int]:
    """Return the deviations, and the first column whose squares leave float64's range, or −1."""
    result = np.zeros(len(shift))
    for j in range(len(shift)):
        spread = 0.0 if squares[j] < 0 else np.sqrt(squares[j] / weight)
        size = abs(shift[j] + remainder[j])
        underflow = spread < 1e-140 and size < 1e-120 and (size > 0 or remainder[j] != 0)
        if underflow or not (spread < 1e140 and size < 1e140):
            return result, j
        result[j] = spread if spread > EPSILON * size else 0.0
    return result, -1


@kernel
def _means(X: Array, y: Floats, w: Floats, rows: Positions, shift: Floats) -> tuple[Floats, float]:
    """Return the means less `shift`, and Σ w. `w` lines up with `rows`."""
    p, q = X.shape[1], len(shift)
    total, weight = np.zeros(q), 0.0
    for t in range(len(w)):
        weight += w[t]
    add_rows(X, None, rows, shift, w, total)
    for k in range(q - p):
        running = 0.0
        for t in range(len(w)):
            running += w[t] * (y[rows[t], k] - shift[p + k])
        total[p + k] = running
    for j in range(q):
        total[j] /= weight
    return total, weight


@strict_kernel
def _centre(
    X: Array, y: Floats, w: Floats, rows: Positions, shift: Floats, remainder: Floats, out: Floats
) -> None:
    p = X.shape[1]
    for at in range(len(rows)):
        i = rows[at]
        root = 1.0 if w[i] == 1.0 else np.sqrt(w[i])
        for j in range(p):
            out[at, j] = root * ((X[i, j] - shift[j]) - remainder[j])
        for j in range(y.shape[1]):
            out[at, p + j] = root * ((y[i, j] - shift[p + j]) - remainder[p + j])
