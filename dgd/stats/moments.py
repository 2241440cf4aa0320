"""Second moments of [X, y] about their means: whole, as a triangular factor, or the diagonal."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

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
    def zero(cls, n_columns: int) -> Self:
        return cls(Means.zero(n_columns), np.zeros((n_columns, n_columns), order="F"))

    def add(self, tile: Tile) -> None:
        if tile.schema.weighted:
            self.log_weight += float(np.log(tile.active(tile.weights)).sum())
        if len(self.scatter) > gram.MOST_COLUMNS:
            add_gram(self.scatter, self.means.centre(tile))
            return
        own = Means.of(tile)
        rows = tile.X, tile.y, tile.weights, tile.rows
        gram.add_scatter(*rows, own.shift, own.remainder, self.scatter)
        add_gram(self.scatter, self.means.absorb(own)[None])

    def merge(self, other: Self) -> None:
        self.scatter += other.scatter
        self.log_weight += other.log_weight
        add_gram(self.scatter, self.means.absorb(other.means)[None])

    @property
    def squares(self) -> Floats:
        return self.scatter.diagonal()

    def whole(self) -> "Moments":
        return self

    def symmetric(self) -> Floats:
        return np.where(np.tri(len(self.scatter), dtype=bool), self.scatter.T, self.scatter)

    def cross(self, p: int) -> Floats:
        """Return the centred Xᵀy of `p` features, with one row per target."""
        return self.scatter[:p, p:].T

    def times(self, coef: Floats) -> Floats:
        """Return the centred XᵀX·coef, for each row of `coef`."""
        upper = self.scatter[: coef.shape[1], : coef.shape[1]]
        return coef @ upper + coef @ upper.T - coef * upper.diagonal()

    def transformed(self, means: Means, T: Any) -> "Moments":
        """Return the moments of the columns z·T, which have these `means`."""
        scatter = np.triu(T.T @ (self.symmetric() @ T))
        return Moments(means, np.asfortranarray(scatter), self.log_weight)

    def triangle(self) -> "Triangle":
        """Factor the scatter matrix, which may be singular, by pivoted Cholesky."""
        size = np.sqrt(np.maximum(self.squares, 0))
        unit = reciprocal(size)
        R, pivots, rank, _ = lapack.dpstrf(self.scatter * unit * unit[:, None])
        rows = np.zeros((max(rank, 1), len(size)))
        rows[:rank, pivots - 1] = np.triu(R)[:rank]
        return Triangle.of_rows(self.means, rows * size, self.log_weight)

    def has_shape(self, p: int, n_columns: int) -> bool:
        """Check that the arrays are those of `p` features in `n_columns`, as LAPACK takes them."""
        return _is_square(self.means, self.scatter, n_columns)


@record("Triangle", "means factor log_weight")
@dataclass
class Triangle:
    """The R for which RᵀR is the scatter matrix. Four times the work, and twice the digits."""

    means: Means
    factor: Floats
    log_weight: float = 0.0

    @classmethod
    def zero(cls, n_columns: int) -> Self:
        return cls(Means.zero(n_columns), np.zeros((n_columns, n_columns), order="F"))

    @classmethod
    def of_rows(cls, means: Means, rows: Floats, log_weight: float) -> Self:
        """Factor any `rows` whose Gram matrix is the scatter matrix."""
        factor = np.zeros((rows.shape[1],) * 2, order="F")
        add_to_triangle(factor, rows)
        return cls(means, factor, log_weight)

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

    def transformed(self, means: Means, T: Any) -> Self:
        return self.of_rows(means, self.factor @ T, self.log_weight)

    def triangle(self) -> Self:
        return self

    def has_shape(self, p: int, n_columns: int) -> bool:
        return _is_square(self.means, self.factor, n_columns)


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
        size, levels = len(self.means.shift), self.levels
        others = np.r_[: levels.start, levels.stop : size]
        scatter = np.zeros((size, size), order="F")
        scatter[np.ix_(others, others)] = self.head.scatter
        scatter[: levels.start, levels] = self.border[:, : levels.start].T
        scatter[levels, levels.stop :] = self.border[:, levels.start :]
        scatter[levels, levels] = np.outer(self.weights, -self.weights / self.means.weight)
        np.fill_diagonal(scatter, self.squares)
        return Moments(self.means, scatter, self.log_weight)

    def cross(self, p: int) -> Floats:
        h = self.levels.start
        return np.hstack([self.head.cross(h), self.border[:, h:].T])

    def times(self, coef: Floats) -> Floats:
        h, weights = self.levels.start, self.weights
        head, levels, border = coef[:, :h], coef[:, h:], self.border[:, :h]
        within = weights * (levels - (levels @ weights)[:, None] / self.means.weight)
        return np.hstack([self.head.times(head) + levels @ border, head @ border.T + within])

    def transformed(self, means: Means, T: Any) -> Moments:
        return self.whole().transformed(means, T)

    def has_shape(self, p: int, n_columns: int) -> bool:
        k = len(self.weights)
        shapes = self.means.shift.shape, self.means.remainder.shape, self.border.shape, self.stop
        wanted = (n_columns,), (n_columns,), (k, n_columns - k), p
        return shapes == wanted and self.head.has_shape(p - k, n_columns - k)


Scatter = Moments | Triangle | Arrowhead  # the forms in which a direct fit keeps its data


def reciprocal(values: Floats) -> Floats:
    """Return 1 / values, with zero where a value is not positive."""
    return np.divide(1.0, values, out=np.zeros(len(values)), where=values > 0)


def _is_square(means: Means, matrix: Floats, size: int) -> bool:
    shapes = means.shift.shape + means.remainder.shape + matrix.shape
    return shapes == (size,) * 4 and matrix.flags.f_contiguous and matrix.dtype == np.float64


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
