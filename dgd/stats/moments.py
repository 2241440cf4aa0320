"""Second moments of [X, y] about their means: whole, as a triangular factor, or the diagonal.

No fit needs the product of one target with another. So the matrices have a row for each feature,
and one last row that all targets share, in which each has what its own row would have on the
diagonal. Version 1 stored a row for each target, and everything here reads that form too.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.families.elementary import log
from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Tile
from dgd.rows.arrays import of_rows
from dgd.rows.products import add_rows, quartet
from dgd.stats import gram
from dgd.stats.gram import add_gram, add_to_triangle
from dgd.stats.means import Means
from dgd.storage.records import record


@record("Moments", "means scatter log_weight")
@dataclass
class Moments:
    """The scatter matrix Σ w·(z − mean)(z − mean)ᵀ of z = [x, y], in its upper triangle."""

    means: Means
    scatter: Floats
    log_weight: float = 0.0  # Σ log w, which a likelihood needs

    @classmethod
    def zero(cls, n_columns: int, n_targets: int = 1) -> Self:
        return cls(Means.zero(n_columns), _trapezoid(n_columns, n_targets))

    @classmethod
    def of_blocks(
        cls, means: Means, gram: Floats, cross: Floats, squares: Floats, log_weight: float
    ) -> Self:
        """Put together the upper triangle of XᵀX, Xᵀy with one row per target, and each yᵀy."""
        p, scatter = len(gram), _trapezoid(len(means.shift), len(cross))
        scatter[:p, :p], scatter[:p, p:], scatter[p:, p:] = gram, cross.T, squares
        scatter[np.tri(len(scatter), len(means.shift), k=-1, dtype=bool)] = 0.0
        return cls(means, scatter, log_weight)

    def add(self, tile: Tile) -> None:
        if tile.schema.weighted:
            self.log_weight += sum_of_logs(tile.active(tile.weights))
        if self.scatter.shape[1] > gram.MOST_COLUMNS:
            add_gram(self.scatter, self.means.centre(tile))
            return
        own = Means.of(tile, partial(gram.add_scatter, scatter=self.scatter))
        add_gram(self.scatter, self.means.absorb(own)[None])

    def merge(self, other: Self) -> None:
        self.scatter += other.scatter
        self.log_weight += other.log_weight
        add_gram(self.scatter, self.means.absorb(other.means)[None])

    @property
    def squares(self) -> Floats:
        return np.concatenate([self.scatter.diagonal(), self.scatter[-1, len(self.scatter) :]])

    def whole(self) -> "Moments":
        return self

    def symmetric(self) -> Floats:
        """Return both triangles, for the features and the first target."""
        upper = self.scatter[:, : len(self.scatter)]
        return np.where(np.tri(len(upper), dtype=bool), upper.T, upper)

    def cross(self, p: int) -> Floats:
        """Return the centred Xᵀy of `p` features, with one row per target."""
        return self.scatter[:p, p:].T

    def times(self, coef: Floats) -> Floats:
        """Return the centred XᵀX·coef, for each row of `coef`."""
        upper = self.scatter[: coef.shape[1], : coef.shape[1]]
        return coef @ upper + coef @ upper.T - coef * upper.diagonal()

    def residual_squares(self, coef: Floats) -> Floats:
        """Return the centred Σ w·(x·coef − y)². `coef` is (..., targets, features)."""
        p = coef.shape[-1]
        products = self.times(coef.reshape(-1, p)).reshape(coef.shape) - 2 * self.cross(p)
        return np.maximum(self.squares[p:] + np.einsum("...j,...j->...", coef, products), 0.0)

    def transformed(self, means: Means, T: Any) -> "Moments":
        """Return the moments of [X·T, y], which have these `means`."""
        p = T.shape[0]
        blocks = T.T @ (self.symmetric()[:p, :p] @ T), self.cross(p) @ T, self.squares[p:]
        return Moments.of_blocks(means, *blocks, self.log_weight)

    def has_shape(self, p: int, n_columns: int) -> bool:
        """Check that the arrays are those of `p` features in `n_columns`, as LAPACK takes them."""
        return _is_trapezoid(self.means, self.scatter, p, n_columns)


@record("Triangle", "means factor log_weight")
@dataclass
class Triangle:
    """The R for which RᵀR is the scatter matrix. Four times the work, and twice the digits."""

    means: Means
    factor: Floats
    log_weight: float = 0.0

    @classmethod
    def zero(cls, n_columns: int, n_targets: int = 1) -> Self:
        return cls(Means.zero(n_columns), _trapezoid(n_columns, n_targets))

    @staticmethod
    def of_rows(means: Means, X: Floats, y: Floats, log_weight: float) -> "Triangle":
        """Factor any rows [X, y] whose Gram matrix is the scatter matrix."""
        factor = _trapezoid(len(means.shift), y.shape[1])
        add_to_triangle(factor, np.hstack([X, y]))
        return Triangle(means, factor, log_weight)

    def add(self, tile: Tile) -> None:
        for piece in tile.dense_pieces():
            add_to_triangle(self.factor, self.means.centre(piece))

    def merge(self, other: Self) -> None:
        add_to_triangle(self.factor, other.factor.copy(order="F"))
        add_to_triangle(self.factor, self.means.absorb(other.means)[None])
        self.log_weight += other.log_weight

    @property
    def squares(self) -> Floats:
        return np.einsum("ij,ij->j", self.factor, self.factor)

    def whole(self) -> Moments:
        scatter = np.zeros_like(self.factor, order="F")
        add_gram(scatter, self.factor)
        return Moments(self.means, scatter, self.log_weight)

    def cross(self, p: int) -> Floats:
        return self.factor[:, p:].T @ self.factor[:, :p]

    def times(self, coef: Floats) -> Floats:
        R = self.factor[:, : coef.shape[1]]
        return coef @ R.T @ R

    def residual_squares(self, coef: Floats) -> Floats:
        X, y = np.hsplit(self.factor, [coef.shape[-1]])
        fitted = coef.reshape(-1, coef.shape[-1]) @ X.T
        return ((fitted.reshape(*coef.shape[:-1], -1) - y.T) ** 2).sum(axis=-1)

    def transformed(self, means: Means, T: Any) -> "Triangle":
        X, y = np.hsplit(self.factor, [T.shape[0]])
        return self.of_rows(means, X @ T, y, self.log_weight)

    def has_shape(self, p: int, n_columns: int) -> bool:
        return _is_trapezoid(self.means, self.factor, p, n_columns)


@record("Factored", "means factor log_weight noise")
@dataclass
class Factored(Triangle):
    """A triangle that was in part made from XᵀX, where dependences hold to fewer digits."""

    noise: Floats = field(kw_only=True)  # what may be left of each feature, if it is dependent

    def transformed(self, means: Means, T: Any) -> "Factored":
        factor = super().transformed(means, T).factor
        return Factored(means, factor, self.log_weight, noise=self.noise @ abs(T))

    def has_shape(self, p: int, n_columns: int) -> bool:
        return super().has_shape(p, n_columns) and self.noise.shape == (p,)


@record("Arrow", "means head cross weights stop")
@dataclass
class Arrowhead:
    """Moments whose last features are the levels of one category.

    No row has two of them, so their own block is known from their weights and is not stored.
    """

    means: Means  # of all columns
    head: Moments  # of the other features and y
    border: Floats  # (levels, columns of the head)
    weights: Floats  # of each level
    stop: int  # the number of features

    @property
    def levels(self) -> slice:
        return slice(self.stop - len(self.weights), self.stop)

    @property
    def log_weight(self) -> float:
        return self.head.log_weight

    @property
    def squares(self) -> Floats:
        own = self.weights * (1 - self.weights / self.means.weight)
        return np.insert(self.head.squares, self.levels.start, np.maximum(own, 0.0))

    def whole(self) -> Moments:
        h, p, squares = self.levels.start, self.stop, self.squares
        gram = np.zeros((p, p))
        gram[:h, :h], gram[:h, h:] = self.head.scatter[:h, :h], self.border[:, :h].T
        gram[h:, h:] = np.outer(self.weights, -self.weights / self.means.weight)
        np.fill_diagonal(gram, squares[:p])
        return Moments.of_blocks(self.means, gram, self.cross(p), squares[p:], self.log_weight)

    def cross(self, p: int) -> Floats:
        h = self.levels.start
        return np.hstack([self.head.cross(h), self.border[:, h:].T])

    def times(self, coef: Floats) -> Floats:
        h, weights = self.levels.start, self.weights
        head, levels, border = coef[:, :h], coef[:, h:], self.border[:, :h]
        within = weights * (levels - (levels @ weights)[:, None] / self.means.weight)
        return np.hstack([self.head.times(head) + levels @ border, head @ border.T + within])

    def has_shape(self, p: int, n_columns: int) -> bool:
        k = len(self.weights)
        shapes = self.means.shift.shape, self.means.remainder.shape, self.border.shape, self.stop
        wanted = (n_columns,), (n_columns,), (k, n_columns - k), p
        return shapes == wanted and self.head.has_shape(p - k, n_columns - k)


Scatter = Moments | Triangle | Arrowhead  # the forms in which a direct fit keeps its data


def reciprocal(values: Floats) -> Floats:
    """Return 1 / values, with zero where a value is not positive."""
    return np.divide(1.0, values, out=np.zeros(len(values)), where=values > 0)


def _trapezoid(n_columns: int, n_targets: int) -> Floats:
    return np.zeros((n_columns - max(n_targets - 1, 0), n_columns), order="F")


def _is_trapezoid(means: Means, matrix: Floats, p: int, n_columns: int) -> bool:
    return (
        means.shift.shape == means.remainder.shape == (n_columns,)
        and matrix.shape in ((p + 1, n_columns), (n_columns, n_columns))
        and matrix.flags.f_contiguous
        and matrix.dtype == np.float64
    )


@record("Outline", "means squares cross row_sums")
@dataclass
class DiagonalMoments:
    """The scatter matrix's diagonal and its rows for y: memory in proportion to the columns."""

    means: Means
    squares: Floats  # (columns,)
    cross: Floats  # (targets, features)
    row_sums: float = 0.0  # the centred sum of squares of the sparse columns' sum

    @classmethod
    def zero(cls, n_features: int, n_targets: int) -> Self:
        n_columns = n_features + n_targets
        return cls(Means.zero(n_columns), np.zeros(n_columns), np.zeros((n_targets, n_features)))

    def add(self, tile: Tile) -> None:
        own = Means.of(tile)
        centre = own.values
        p, w = tile.X.shape[1], of_rows(tile.weights, tile.rows)
        _add_squares(tile.X, tile.rows, centre, w, self.squares)
        for k, cross in enumerate(self.cross):
            deviations, square = _deviations(of_rows(tile.target(k), tile.rows), centre[p + k], w)
            add_rows(tile.X, None, tile.rows, centre, deviations, cross)
            self.squares[p + k] += square
        rounding = (own.shift - centre) + own.remainder
        self._add_row(rounding, -own.weight)
        self._add_row(self.means.absorb(own), 1.0)

    def merge(self, other: Self) -> None:
        self.squares += other.squares
        self.cross += other.cross
        self._add_row(self.means.absorb(other.means), 1.0)

    def _add_row(self, row: Floats, weight: float) -> None:
        p = self.cross.shape[1]
        with np.errstate(over="ignore", invalid="ignore"):  # `Means.spread` reports it
            self.squares += weight * row * row
            self.cross += weight * row[p:, None] * row[:p]


@kernel
def _deviations(y: Floats, centre: float, w: Floats) -> tuple[Floats, float]:
    """Return w·(y − centre), and Σ w·(y − centre)²."""
    result, square = np.empty(len(y)), 0.0
    for t in range(len(y)):
        result[t] = w[t] * (y[t] - centre)
        square += result[t] * (y[t] - centre)
    return result, square


@kernel
def _add_squares(X: Array, rows: Positions, centre: Floats, w: Floats, total: Floats) -> None:
    """Add Σ w·(x − centre)² to `total`."""
    quarter = len(rows) // 4 if X.shape[1] else 0
    for t in range(quarter):
        a, b, c, d = quartet(t, quarter)
        wa, wb, wc, wd = w[a], w[b], w[c], w[d]
        a, b, c, d = rows[a], rows[b], rows[c], rows[d]
        for j in range(X.shape[1]):
            total[j] += (
                wa * (X[a, j] - centre[j]) ** 2
                + wb * (X[b, j] - centre[j]) ** 2
                + wc * (X[c, j] - centre[j]) ** 2
                + wd * (X[d, j] - centre[j]) ** 2
            )
    for t in range(4 * quarter, len(rows) if X.shape[1] else 0):
        for j in range(X.shape[1]):
            total[j] += w[t] * (X[rows[t], j] - centre[j]) ** 2


@kernel
def sum_of_logs(weights: Floats) -> float:
    total = 0.0
    for i in range(len(weights)):
        subnormal = weights[i] < 1e-300
        total += log(weights[i] * (2.0**64 if subnormal else 1.0)) - subnormal * log(2.0**64)
    return total
