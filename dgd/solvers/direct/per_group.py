"""Least squares for many small groups, each from its own factor, in one compiled loop.

The rank is found by the rules of `factors.by_pivoted_qr`, whose calls would take longer than the
pass. Dependent columns give the shortest solution.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgd.jit import strict_inlined_kernel, strict_kernel
from dgd.rows import Floats, Indices
from dgd.solvers.direct.factors import ROUNDING
from dgd.solvers.penalty import Penalty
from dgd.stats.group_factors import GroupFactors, unpack
from dgd.stats.means import EPSILON


class Solutions(NamedTuple):
    """A row for each group. The intercept is last."""

    theta: Floats
    stderr: Floats  # NaN where there is none
    df: Indices  # of the residuals


def solve_each(
    groups: GroupFactors, penalty: Penalty, fit_intercept: bool, categories: Sequence[slice]
) -> Solutions:
    """Solve each group. In each of `categories`, a group's first level is its reference."""
    p = groups.n_columns - 1
    ridge = replace(penalty, standardize=False).strengths(1.0, np.ones(p)).l2.copy()
    wanted = np.ones((groups.count, p), bool)
    for terms in categories:
        if terms.start < terms.stop and not ridge[terms].any():
            shares = groups.means(terms)
            (whole,) = np.nonzero(shares.sum(axis=1) > 1 - 1e-12)
            wanted[whole, terms.start + (shares[whole] > 0).argmax(axis=1)] = False
    return Solutions(*_solve(groups.records, wanted, ridge, penalty.standardize, fit_intercept))


@strict_kernel
def _solve(
    records: Floats, wanted: NDArray[np.bool_], ridge: Floats, standardize: bool, intercept: bool
) -> tuple[Floats, Floats, Indices]:
    (n, p), penalised = wanted.shape, ridge.any()
    theta, stderr, df = np.zeros((n, p + 1)), np.full((n, p + 1), np.nan), np.empty(n, np.intp)
    A = np.empty((p + 1, p + 2 + p * penalised))  # a row for each column of [X, y]
    means, scale, order = np.empty(p + 1), np.empty(p), np.empty(p, np.intp)
    inverse, lengths, aliased = np.empty((p, p)), np.empty(p), np.empty(p, np.bool_)
    for g in range(n):
        record, coef = records[g], theta[g]
        used = _gather(record, wanted[g], ridge, standardize, intercept, A, means, scale, order)
        rounding = ROUNDING * np.sqrt(used)
        rank = _triangulate(A, order, used, rounding)
        _invert(A, order, rank, inverse, lengths)
        for i in range(rank - 1, -1, -1):
            rest = A[p, i]
            for k in range(i + 1, rank):
                rest -= A[order[k], i] * coef[order[k]]
            coef[order[i]] = rest / A[order[i], i]
        for i in range(rank):
            coef[order[i]] /= scale[order[i]]
        aliased[:] = False
        if rank < used:
            null = _null_vectors(A, order[:used], inverse, rounding * lengths[:rank], scale)
            for vector in null:
                for j in range(p):
                    aliased[j] |= vector[j] != 0
            _shorten(coef, null)
        if intercept:
            coef[p] = means[p] - _dot(coef, means, 0, p)
        df[g] = int(record[0]) - rank - intercept
        if penalised or df[g] <= 0:
            continue
        sigma = np.sqrt(_dot(A[p], A[p], rank, A.shape[1]) / df[g])
        at_origin = 1 / record[p + 2]
        for k in range(rank):
            if not aliased[order[k]]:
                stderr[g, order[k]] = sigma * lengths[k] / scale[order[k]]
            lever = 0.0
            for i in range(k + 1):
                lever += means[order[i]] / scale[order[i]] * inverse[i, k]
            at_origin += lever * lever
        if intercept and not (rank < used and _moves_intercept(null, means)):
            stderr[g, p] = sigma * np.sqrt(at_origin)
    return theta, stderr, df


@strict_kernel
def _gather(
    record: Floats,
    wanted: NDArray[np.bool_],
    ridge: Floats,
    standardize: bool,
    intercept: bool,
    A: Floats,
    means: Floats,
    scale: Floats,
    order: Indices,
) -> int:
    """Fill A with a group's scaled problem and `order` with its usable columns, and count those."""
    p, used = len(ridge), 0
    weight, A[:] = record[p + 2], 0.0
    unpack(record, p + 1, A, 1)
    for j in range(p + 1):
        means[j] = record[1 + j] + record[p + 3 + j]
        A[j, 0] = 0.0 if intercept else np.sqrt(weight) * means[j]
    for j in range(p):
        squares = _dot(A[j], A[j], 1, j + 2)
        stored = squares + weight * means[j] ** 2
        varies = squares > weight * (EPSILON * means[j]) ** 2
        if not (wanted[j] and (varies if intercept else stored > 0)):
            continue
        strength = ridge[j] * (squares / weight if standardize and varies else 1.0)
        if strength:
            A[j, p + 2 + j] = np.sqrt(strength)
        size = (squares if intercept else stored) + strength
        # Rounding adds up like a random walk, in a factor that is made row by row.
        noise = (squares + weight * record[p + 3 + j] ** 2) * record[0] / 64
        scale[j] = np.sqrt(min(max(stored + strength, noise), 1e16 * size))
        for i in range(A.shape[1]):
            A[j, i] /= scale[j]
        order[used] = j
        used += 1
    return used


@strict_kernel
def _triangulate(A: Floats, order: Indices, used: int, rounding: float) -> int:
    """Make a QR factorisation in place, with its pivots in `order`, and return the rank."""
    m = A.shape[1]
    for k in range(used):
        best, largest = k, 0.0
        for at in range(k, used):
            squares = _dot(A[order[at]], A[order[at]], k, m)
            if squares > largest:
                best, largest = at, squares
        if largest <= rounding**2:
            return k
        order[k], order[best] = order[best], order[k]
        pivot = A[order[k]]
        diagonal = -np.copysign(np.sqrt(largest), pivot[k])
        pivot[k] -= diagonal  # which makes it Householder's vector
        for at in range(k + 1, used + 1):
            j = order[at] if at < used else len(A) - 1
            factor = _dot(pivot, A[j], k, m) / (diagonal * pivot[k])
            for i in range(k, m):
                A[j, i] += factor * pivot[i]
        pivot[k] = diagonal
    return used


@strict_kernel
def _invert(A: Floats, order: Indices, rank: int, inverse: Floats, lengths: Floats) -> None:
    """Find the upper triangle of R⁻¹, and the length of each of its rows."""
    for i in range(rank):
        for k in range(i, rank):
            column = A[order[k]]
            inverse[i, k] = ((i == k) - _dot(inverse[i], column, i, k)) / column[k]
        lengths[i] = np.sqrt(_dot(inverse[i], inverse[i], i, rank))


@strict_kernel
def _null_vectors(
    A: Floats, order: Indices, inverse: Floats, doubt: Floats, scale: Floats
) -> Floats:
    """Return a row v with X·v = 0 for each dependent column. Entries within `doubt` are zero."""
    rank = len(doubt)
    null = np.zeros((len(order) - rank, len(scale)))
    for at, j in enumerate(order[rank:]):
        null[at, j] = 1 / scale[j]
        for i in range(rank):
            share = _dot(inverse[i], A[j], i, rank)
            if abs(share) >= doubt[i]:
                null[at, order[i]] = -share / scale[order[i]]
    return null


@strict_kernel
def _moves_intercept(null: Floats, means: Floats) -> bool:
    for vector in null:
        total = size = 0.0
        for j in range(len(vector)):
            total, size = total + vector[j] * means[j], size + abs(vector[j] * means[j])
        if abs(total) > 1e-9 * size:
            return True
    return False


@strict_kernel
def _shorten(coef: Floats, null: Floats) -> None:
    """Take from `coef` all that lies along the rows of `null`, which become orthogonal."""
    p = null.shape[1]
    for k in range(len(null) + 1):
        vector = null[k] if k < len(null) else coef
        for at in range(2 * k):  # Gram–Schmidt needs two rounds
            other = null[at % k]
            share = _dot(vector, other, 0, p) / _dot(other, other, 0, p)
            for j in range(p):
                vector[j] -= share * other[j]


@strict_inlined_kernel
def _dot(a: Floats, b: Floats, start: int, stop: int) -> float:
    total = 0.0
    for i in range(np.uint64(start), np.uint64(stop)):
        total += a[i] * b[i]
    return total
