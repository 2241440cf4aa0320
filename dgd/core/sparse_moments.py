"""Moments of rows with sparse columns, at a cost that follows the stored values.

Sparse columns are mostly zero, so their sums can be centred at the end without losing digits.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.core.jit import kernel
from dgd.core.moments import Arrow, Moments, Outline
from dgd.core.schema import Schema
from dgd.core.sparse import SparseRows
from dgd.core.tile import Floats, Positions, Tile

_CONSTANT = 1e-11  # a centred sum of squares that is this share of the raw one is rounding error


@dataclass
class SparseMoments:
    """`sums` has a row for each sparse column s: Σ w·s·[1, s, z − shift, the earlier sparse ones].

    z is y alone for an outline, else the dense columns and y.
    """

    dense: Moments | Outline
    shift: Floats
    sums: Floats

    @classmethod
    def for_outline(cls, schema: Schema) -> Self:
        k = schema.n_targets
        return cls(Outline.zero(schema.n_dense, k), np.zeros(k), np.zeros((schema.n_sparse, 2 + k)))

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
        assert tile.S is not None
        rows = tile.X, tile.S, tile.y, tile.weights, tile.rows
        if not np.isfinite(_add_sums(*rows, self.shift, self.sums)):
            tile.require_finite()

    def merge(self, other: Self) -> None:
        if not self.dense.means.count:
            self.shift = other.shift
        self.sums += other.sums
        self.sums[:, 2 : 2 + len(self.shift)] += other.sums[:, :1] * (other.shift - self.shift)
        self.dense.merge(other.dense)  # type: ignore[arg-type]

    def centred(self, n_dense: int) -> Any:
        """The `Outline`, `Moments` or `Arrow` of all columns."""
        dense, d, q = self.dense, n_dense, len(self.shift)
        totals, raw = self.sums[:, 0].copy(), self.sums[:, 1]
        mean = totals / (dense.means.weight or 1.0)
        means = dense.means.inserted(d, mean)
        crossed = slice(len(dense.means.shift) - q, None)
        gap = (dense.means.shift[crossed] - self.shift) + dense.means.remainder[crossed]
        with np.errstate(over="ignore", invalid="ignore"):  # `Means.varies` reports it
            squares = raw - totals * mean
            squares[squares <= _CONSTANT * raw] = 0.0
            cross = self.sums[:, 2 : 2 + q] - np.outer(totals, gap)
        if isinstance(dense, Outline):
            squares = np.concatenate([dense.squares[:d], squares, dense.squares[d:]])
            return Outline(means, squares, np.hstack([dense.cross, cross.T]))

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
        return Arrow(means, head, border, totals[h:], d + len(totals))


def centred(total: Any, schema: Schema) -> Any:
    return total.centred(schema.n_dense) if isinstance(total, SparseMoments) else total


@kernel
def _add_sums(
    X: NDArray[Any],
    S: SparseRows,
    y: Floats,
    w: Floats,
    rows: Positions,
    shift: Floats,
    sums: Floats,
) -> float:
    """Returns something that is finite if the values are."""
    # Unsigned throughout, which spares each index the test for a negative one.
    d, q, width = np.uint64(X.shape[1]), np.uint64(len(shift)), np.uint64(sums.shape[1])
    crossed, one, two = q - np.uint64(y.shape[1]), np.uint64(1), np.uint64(2)
    flat, z, check = sums.ravel(), np.empty(q), 0.0
    for i in rows:
        for j in range(crossed):
            z[j] = X[i, j] - shift[j]
        for j in range(crossed, q):
            z[j] = y[i, j - crossed] - shift[j]
        first, weight, last_z = S.starts[i], w[i], z[-1] if q else 0.0
        for at in range(first, S.starts[i + 1]):
            row, x = (S.columns[at] - d) * width, S.values[at]
            value = weight * x
            check += value
            flat[row] += value
            flat[row + one] += value * x
            if width == 3 and q == 1:  # an outline, for which the loops below cost the most
                flat[row + two] += value * last_z
                continue
            for j in range(q):
                flat[row + two + j] += value * z[j]
            if width > two + q:
                for earlier in range(first, at):
                    flat[row + two + q + (S.columns[earlier] - d)] += value * S.values[earlier]
    return check
