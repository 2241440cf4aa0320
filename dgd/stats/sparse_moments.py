"""Moments of rows with sparse columns, at a cost that follows the stored values.

Sparse columns are mostly zero, so their sums can be centred at the end without losing digits.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel
from dgd.rows.positions import Positions, of_rows
from dgd.rows.schema import Schema
from dgd.rows.sparse import Codes, SparseRows
from dgd.rows.tile import Floats, Tile
from dgd.stats.moments import Arrowhead, DiagonalMoments, Moments
from dgd.storage.records import record

_CONSTANT = 1e-11  # a centred sum of squares that is this share of the raw one is rounding error


@record("SparseMoments", "dense shift sums row_sums")
@dataclass
class SparseMoments:
    """`sums` has a row for each sparse column s: Σ w·s·[1, s, z − shift, the earlier sparse ones].

    z is y alone for an outline, else the dense columns and y.
    """

    dense: Moments | DiagonalMoments
    shift: Floats
    sums: Floats
    row_sums: float = 0.0  # Σ w·(Σ s)²

    @classmethod
    def for_outline(cls, schema: Schema) -> Self:
        k = schema.n_targets
        return cls(
            DiagonalMoments.zero(schema.n_dense, k), np.zeros(k), np.zeros((schema.n_sparse, 2 + k))
        )

    @classmethod
    def for_moments(cls, schema: Schema, n_levels: int = 0) -> Self:
        """The last `n_levels` columns are the levels of one category, and need no products."""
        q = schema.n_dense + schema.n_targets
        width = 2 + q + schema.n_sparse - n_levels
        return cls(Moments.zero(q), np.zeros(q), np.zeros((schema.n_sparse, width)))

    def add(self, tile: Tile) -> None:
        first = not self.dense.means.count
        self.dense.add(tile)
        if first:
            self.shift = self.dense.means.shift[len(self.dense.means.shift) - len(self.shift) :]
        rest = tile.y, tile.weights, tile.rows, self.shift, self.sums
        assert tile.S is not None
        if not isinstance(self.dense, DiagonalMoments):
            self.row_sums += _add_products(tile.X, tile.S.compressed(), *rest)
        elif isinstance(tile.S, Codes):
            _add_levels(tile.X, tile.S, *rest)
        else:
            self.row_sums += _add_outline(tile.X, tile.S, *rest)
        if not np.isfinite(self.row_sums):
            tile.require_finite()

    def merge(self, other: Self) -> None:
        if not self.dense.means.count:
            self.shift = other.shift
        self.sums += other.sums
        self.row_sums += other.row_sums
        self.sums[:, 2 : 2 + len(self.shift)] += other.sums[:, :1] * (other.shift - self.shift)
        self.dense.merge(other.dense)  # type: ignore[arg-type]

    def centred(self, n_dense: int) -> Any:
        """The `DiagonalMoments`, `Moments` or `Arrowhead` of all columns."""
        dense, d, q = self.dense, n_dense, len(self.shift)
        totals, raw = self.sums[:, 0].copy(), self.sums[:, 1]
        mean = totals / (dense.means.weight or 1.0)
        means = dense.means.inserted(d, mean)
        crossed = slice(len(dense.means.shift) - q, None)
        gap = (dense.means.shift[crossed] - self.shift) + dense.means.remainder[crossed]
        with np.errstate(over="ignore", invalid="ignore"):  # `Means.spread` reports it
            squares = raw - totals * mean
            squares[squares <= _CONSTANT * raw] = 0.0
            cross = self.sums[:, 2 : 2 + q] - np.outer(totals, gap)
        if isinstance(dense, DiagonalMoments):
            squares = np.concatenate([dense.squares[:d], squares, dense.squares[d:]])
            row_sums = self.row_sums - totals.sum() * mean.sum()
            return DiagonalMoments(means, squares, np.hstack([dense.cross, cross.T]), row_sums)

        products = self.sums[:, 2 + q :] - np.outer(totals, mean[: self.sums.shape[1] - 2 - q])
        h = products.shape[1]
        others, own = np.r_[:d, d + h : q + h], slice(d, d + h)
        scatter = np.zeros((q + h, q + h), order="F")
        scatter[np.ix_(others, others)] = dense.scatter
        scatter[:d, own], scatter[own, d + h :] = cross[:h, :d].T, cross[:h, d:]
        scatter[own, own] = products[:h].T
        np.fill_diagonal(scatter[own, own], squares[:h])
        scatter[np.tri(q + h, k=-1, dtype=bool)] = 0.0
        head = replace(dense, means=dense.means.inserted(d, mean[:h]), scatter=scatter)
        if h == len(totals):
            return head
        border = np.hstack([cross[h:, :d], products[h:], cross[h:, d:]])
        return Arrowhead(means, head, border, totals[h:], d + len(totals))


def centred(total: Any, schema: Schema) -> Any:
    return total.centred(schema.n_dense) if isinstance(total, SparseMoments) else total


@kernel
def _add_outline(
    X: NDArray[Any],
    S: SparseRows,
    y: Floats,
    w: Floats,
    rows: Positions,
    shift: Floats,
    sums: Floats,
) -> float:
    """Returns Σ w·(Σ s)². One target at a time, because a loop over them would cost the most."""
    (starts, columns, values), d, row_sums = S, np.uint64(X.shape[1]), 0.0
    for k in range(max(len(shift), 1)):
        for t in range(len(rows)):
            i = rows[t]
            weight, row_sum = w[i], 0.0
            z = y[i, k] - shift[k] if len(shift) else 0.0
            for at in range(starts[i], starts[i + np.uint32(1)]):
                j, x = columns[at] - d, values[at]
                if k == 0:
                    sums[j, 0] += weight * x
                    sums[j, 1] += weight * x * x
                    row_sum += x
                if len(shift):
                    sums[j, 2 + k] += weight * x * z
            row_sums += weight * row_sum * row_sum
    return row_sums


@kernel
def _add_levels(
    X: NDArray[Any], S: Codes, y: Floats, w: Floats, rows: Positions, shift: Floats, sums: Floats
) -> None:
    """`_add_outline` for categories, whose values are 1 and which need no sums of rows."""
    d, weights = X.shape[1], of_rows(w, rows)
    for category in range(len(S.columns)):
        columns = of_rows(S.columns[category], rows)
        for k in range(len(shift)):
            for t in range(len(rows)):
                if columns[t] >= 0:
                    j = np.uint32(columns[t] - d)
                    sums[j, 2 + k] += weights[t] * (y[rows[t], k] - shift[k])
                    if k == 0:
                        sums[j, 1] = sums[j, 0] = sums[j, 0] + weights[t]


@kernel
def _add_products(
    X: NDArray[Any],
    S: SparseRows,
    y: Floats,
    w: Floats,
    rows: Positions,
    shift: Floats,
    sums: Floats,
) -> float:
    """Returns Σ w·(Σ s)²."""
    # Unsigned throughout, which spares each index the test for a negative one.
    d, q, width = np.uint64(X.shape[1]), np.uint64(len(shift)), np.uint64(sums.shape[1])
    one, two = np.uint64(1), np.uint64(2)
    (starts, columns, values), flat, z, row_sums = S, sums.ravel(), np.empty(q), 0.0
    for t in range(len(rows)):
        i = rows[t]
        for j in range(d):
            z[j] = X[i, j] - shift[j]
        for j in range(d, q):
            z[j] = y[i, j - d] - shift[j]
        first, weight, row_sum = starts[i], w[i], 0.0
        for at in range(first, starts[i + np.uint32(1)]):
            row, value = (columns[at] - d) * width, weight * values[at]
            row_sum += values[at]
            flat[row] += value
            flat[row + one] += value * values[at]
            for j in range(q):
                flat[row + two + j] += value * z[j]
            for earlier in range(first, at):
                flat[row + two + q + (columns[earlier] - d)] += value * values[earlier]
        row_sums += weight * row_sum * row_sum
    return row_sums
