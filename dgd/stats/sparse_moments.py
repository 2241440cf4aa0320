"""Moments of rows with sparse columns, at a cost that follows the stored values.

Sparse columns are mostly zero, so their sums can be centred at the end without losing digits.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.jit import add_lanes, inlined_kernel, kernel, lanes_at, prefetch
from dgd.rows import Array, Floats, Positions, Reduction, Schema, SparseRows, Tile
from dgd.rows.arrays import of_rows
from dgd.rows.sparse import Codes, column_or_none
from dgd.stats.moments import Arrowhead, DiagonalMoments, Moments, Triangle
from dgd.storage.records import record

_CONSTANT = 1e-11  # a centred sum of squares that is this share of the raw one is rounding error
_SLAB_VALUES = 2**11  # that stay in the first-level cache
_CACHED_VALUES = 2**17  # and in the second


@record("SparseMoments", "dense shift sums row_sums")
@dataclass
class SparseMoments:
    """Raw sums, a row for each sparse column s: Σ w·s·[1, s, z − shift, earlier sparse ones].

    z is y alone for the diagonal, else the dense columns and y.
    """

    dense: Moments | DiagonalMoments
    shift: Floats
    sums: Floats
    row_sums: float = 0.0  # Σ w·(Σ s)²

    @classmethod
    def zero(cls, n_dense: int, n_sparse: int, n_targets: int, n_levels: int) -> Self:
        """Start the full moments. The last `n_levels` columns, one category, need no products."""
        q = n_dense + n_targets
        sums = np.zeros((n_sparse, 2 + q + n_sparse - n_levels))
        return cls(Moments.zero(q, n_targets), np.zeros(q), sums)

    @classmethod
    def zero_diagonal(cls, n_dense: int, n_sparse: int, n_targets: int) -> Self:
        dense = DiagonalMoments.zero(n_dense, n_targets)
        return cls(dense, np.zeros(n_targets), np.zeros((n_sparse, 2 + n_targets)))

    def add(self, tile: Tile) -> None:
        first = not self.dense.means.count
        self.dense.add(tile)
        if first:
            self.shift = self.dense.means.shift[len(self.dense.means.shift) - len(self.shift) :]
        rest = tile.y, tile.weights, tile.rows, self.shift, self.sums
        assert tile.S is not None
        diagonal = isinstance(self.dense, DiagonalMoments)
        if isinstance(tile.S, Codes):
            self.row_sums += _add_entries(tile.X, tile.S, *rest, diagonal)
        else:
            self.row_sums += (_add_diagonal if diagonal else _add_products)(tile.X, tile.S, *rest)
        if not np.isfinite(self.row_sums):
            tile.require_finite()

    def merge(self, other: Self) -> None:
        if not self.dense.means.count:
            self.shift = other.shift
        self.sums += other.sums
        self.row_sums += other.row_sums
        _add_outer(self.sums[:, 2:], other.sums[:, 0], other.shift - self.shift)
        self.dense.merge(other.dense)  # type: ignore[arg-type]

    def centred(self, n_dense: int) -> Any:
        """Return the `DiagonalMoments`, `Moments` or `Arrowhead` of all columns.

        There may be millions of them, so each result is computed in the place where it stays.
        """
        dense, d, q = self.dense, n_dense, len(self.shift)
        totals, raw, sparse = self.sums[:, 0], self.sums[:, 1], slice(d, d + len(self.sums))
        means = dense.means.inserted(d, totals / (dense.means.weight or 1.0))
        all_squares = np.concatenate([dense.squares[:d], raw, dense.squares[d:]])
        mean, squares = means.shift[sparse], all_squares[sparse]
        with np.errstate(over="ignore", invalid="ignore"):  # `Means.spread` reports it
            squares -= totals * mean
            squares[constant := squares <= _CONSTANT * raw] = 0.0
        # Two sums of the same weights differ, but a level that all rows have must not seem to.
        mean[constant & (raw == totals) & (raw > 0)] = 1.0
        crossed = slice(len(dense.means.shift) - q, None)
        gap = (dense.means.shift[crossed] - self.shift) + dense.means.remainder[crossed]
        if isinstance(dense, DiagonalMoments):
            cross = np.hstack([dense.cross, self.sums[:, 2:].T])
            _add_outer(cross[:, d:].T, totals, -gap)
            row_sums = self.row_sums - totals.sum() * mean.sum()
            return DiagonalMoments(means, all_squares, cross, row_sums)

        cross = self.sums[:, 2 : 2 + q].copy()
        _add_outer(cross, totals, -gap)
        products = self.sums[:, 2 + q :] - np.outer(totals, mean[: self.sums.shape[1] - 2 - q])
        h = products.shape[1]
        others, own, height = np.r_[:d, d + h : q + h], slice(d, d + h), len(dense.scatter)
        scatter = np.zeros((height + h, q + h), order="F")
        scatter[np.ix_(others[:height], others)] = dense.scatter
        scatter[:d, own], scatter[own, d + h :] = cross[:h, :d].T, cross[:h, d:]
        scatter[own, own] = products[:h].T
        np.fill_diagonal(scatter[own, own], squares[:h])
        scatter[np.tri(height + h, q + h, k=-1, dtype=bool)] = 0.0
        head = replace(dense, means=dense.means.inserted(d, mean[:h]), scatter=scatter)
        if h == len(totals):
            return head
        border = np.hstack([cross[h:, :d], products[h:], cross[h:, d:]])
        return Arrowhead(means, head, border, totals[h:].copy(), d + len(totals))


def moments_reduction(schema: Schema, n_levels: int = 0) -> Reduction[Any, Any]:
    """Return the pass that gives `Moments`, or an `Arrowhead` for the last `n_levels` columns."""
    size = schema.n_features + schema.n_targets
    nbytes, k = scatter_bytes(schema, n_levels), schema.n_targets
    if not schema.n_sparse:
        return Reduction("moments", partial(Moments.zero, size, k), Moments.add, nbytes)
    start = partial(SparseMoments.zero, schema.n_dense, schema.n_sparse, k, n_levels)
    finalize = partial(SparseMoments.centred, n_dense=schema.n_dense)
    return Reduction("moments", start, SparseMoments.add, nbytes, finalize)


def triangle_reduction(schema: Schema) -> Reduction[Triangle, Triangle]:
    """Return the pass that gives a `Triangle`."""
    start = partial(Triangle.zero, schema.n_features + schema.n_targets, schema.n_targets)
    return Reduction("qr", start, Triangle.add, scatter_bytes(schema))


def scatter_bytes(schema: Schema, n_levels: int = 0) -> int:
    """Return the size of XᵀX and Xᵀy, without the block of the last `n_levels` columns."""
    p, k = schema.n_features, schema.n_targets
    return 8 * (p + 1) * (p + k - n_levels)


def diagonal_reduction(schema: Schema) -> Reduction[Any, DiagonalMoments]:
    """Return the pass that gives `DiagonalMoments`."""
    p, k = schema.n_features, schema.n_targets
    nbytes = 16 * (p + k) * (3 + k)
    if not schema.n_sparse:
        return Reduction(
            "diagonal", partial(DiagonalMoments.zero, p, k), DiagonalMoments.add, nbytes
        )
    start = partial(SparseMoments.zero_diagonal, schema.n_dense, schema.n_sparse, k)
    finalize = partial(SparseMoments.centred, n_dense=schema.n_dense)
    return Reduction("diagonal", start, SparseMoments.add, nbytes, finalize)


@kernel
def _add_outer(matrix: Floats, column: Floats, row: Floats) -> None:
    """Add column·rowᵀ to the first columns of `matrix`, with no temporary."""
    for i in range(len(column)):
        for j in range(len(row)):
            matrix[i, j] += column[i] * row[j]


@kernel
def _add_diagonal(
    X: Array, S: SparseRows, y: Floats, w: Floats, rows: Positions, shift: Floats, sums: Floats
) -> float:
    """Add to `sums` one target at a time, which is fastest, and return Σ w·(Σ s)²."""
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
def _add_entries(
    X: Array,
    S: Codes,
    y: Floats,
    w: Floats,
    rows: Positions,
    shift: Floats,
    sums: Floats,
    diagonal: bool,
) -> float:
    """Add to `sums` entry by entry. Return Σ w·(Σ s)², unless categories make that needless."""
    d, width, flat = X.shape[1], np.uint64(sums.shape[1]), sums.ravel()
    size, n_slab = 2 + len(shift), max(_SLAB_VALUES // (2 + len(shift)), 1)
    z, at = np.empty((n_slab, size)), np.empty(n_slab, np.int64)
    m, ones, factors, row_sums = len(S.places), np.ones(n_slab), np.empty(n_slab), 0.0
    runs, by_row, scaled = _runs(S.places), np.empty((n_slab, m)), np.empty(n_slab)
    for first in range(0, len(rows), n_slab):
        slab = rows[first : first + n_slab]
        _weigh(X[:, :0] if diagonal else X[:, :], y, w, slab, shift, z)
        weights, totals = of_rows(w, slab), np.zeros(len(slab))
        for entry in range(m):
            by_row[: len(slab), entry] = of_rows(S.values[entry], slab)
        for entry in range(m + len(S.columns) - 1, -1, -1):  # categories first, while z[:, 1] is w
            columns, values = _entry(S, entry, slab, ones)
            for t in range(len(slab)):
                scaled[t] = weights[t] * values[t]
            for t in range(len(slab) if entry < m else 0):
                z[t, 1] = scaled[t]
                totals[t] += values[t] if columns[t] >= 0 else 0.0
            _add_rows(flat, width, columns, d, z, values)
            earlier = entry if diagonal else 0
            while earlier < entry:
                others, theirs = _entry(S, earlier, slab, ones)
                for t in range(len(slab)):
                    place = (columns[t] - d) * np.int64(width) + size + others[t] - d
                    both = min(columns[t], others[t]) >= 0  # else a zero is added, without a test
                    at[t], factors[t] = place if both else 0, scaled[t] if both else 0.0
                for t in range(len(slab) if len(flat) > _CACHED_VALUES else 0):
                    prefetch(flat.ctypes.data + 8 * at[t])
                in_four = earlier + 4 <= min(entry, m) and runs[earlier]
                for t in range(len(slab)):
                    if in_four:
                        own = np.uint64(t * m + earlier)
                        add_lanes(flat, at[t], factors[t] * lanes_at(by_row, own))
                    else:
                        flat[np.uint64(at[t])] += factors[t] * theirs[t]
                earlier += 4 if in_four else 1
        for t in range(0 if len(S.columns) else len(slab)):
            row_sums += weights[t] * totals[t] ** 2
    return row_sums


@kernel
def _runs(places: Array) -> Array:
    """Mark the entries that in all rows begin four neighbouring columns, as a cubic spline's do."""
    steps = np.zeros(len(places) + 2, np.bool_)
    for entry in range(len(places) - 1):
        breaks = 0
        for own, following in zip(places[entry], places[entry + 1]):  # noqa: B905
            breaks += following != own + (own >= 0)
        steps[entry] = not breaks
    return steps[:-2] & steps[1:-1] & steps[2:]


@inlined_kernel
def _entry(S: Codes, entry: int, rows: Positions, ones: Floats) -> tuple[Array, Floats]:
    """Return the columns and the values that some rows have in one entry."""
    if entry < len(S.places):
        return of_rows(S.places[entry], rows), of_rows(S.values[entry], rows)
    return of_rows(S.columns[entry - len(S.places)], rows), ones


@kernel
def _add_rows(flat: Floats, width: Any, columns: Array, d: int, z: Floats, values: Floats) -> None:
    """Add each row of z, times its value, to the start of the sums of its column."""
    size, four = np.uint64(z.shape[1]), np.uint64(4)
    in_fours = size - size % four
    for t in range(len(columns)):
        column, count = column_or_none(np.int32(columns[t] - d))
        row, at, value = np.uint64(column) * width, np.uint64(t) * size, count * values[t]
        for j in range(np.uint64(0), in_fours, four):
            add_lanes(flat, row + j, value * lanes_at(z, at + j))
        for j in range(size - in_fours):
            flat[row + in_fours + j] += value * z[t, in_fours + j]


@inlined_kernel
def _weigh(X: Array, y: Floats, w: Floats, rows: Positions, shift: Floats, out: Floats) -> None:
    """Set each row of `out` to w·[1, 1, (x, y) − shift]."""
    d, weights = X.shape[1], of_rows(w, rows)
    for t in range(len(rows)):
        out[t, 0] = out[t, 1] = weights[t]
    for j in range(d):
        column, centre = out[:, 2 + j], shift[j]
        for t in range(len(rows)):
            column[t] = weights[t] * (X[rows[t], j] - centre)
    for k in range(len(shift) - d):
        column, centre = out[:, 2 + d + k], shift[d + k]
        for t in range(len(rows)):
            column[t] = weights[t] * (y[rows[t], k] - centre)


@kernel
def _add_products(
    X: Array, S: SparseRows, y: Floats, w: Floats, rows: Positions, shift: Floats, sums: Floats
) -> float:
    """Add to `sums`, with the products of the sparse columns, and return Σ w·(Σ s)²."""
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
