"""Least squares with more columns than rows, from the rows themselves: no p × p matrix."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.linalg import cho_solve, lapack

from dgd.rows import Collected, Floats, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.rows.tile import concatenate
from dgd.solvers.direct import factors
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.solvers.settings import Solver
from dgd.stats.means import Means
from dgd.stats.moments import reciprocal

_FAINT = 1e-6  # the share of a column's largest value below which none is typical


@dataclass(frozen=True)
class Rows:
    """[X, y], times the roots of the weights, and centred if there is an intercept."""

    X: Floats
    y: Floats
    means: Means
    centred: Floats  # whether or not there is an intercept
    spread: Floats
    null: Floats  # a unit vector along which centring makes XXᵀ singular, or zeros

    @classmethod
    def of(cls, objective: Objective) -> Self:
        """Read all rows, in one pass."""
        p, fit_intercept = objective.n_features, objective.fit_intercept
        tile = collect(objective)
        means, roots = Means.zero(objective.shape.n_columns), np.sqrt(tile.active(tile.weights))
        centred = means.centre(tile)[:-1]
        rows = centred if fit_intercept else stacked(tile)
        del tile
        squares = np.einsum("ij,ij->j", centred, centred)
        sizes, _ = factors.column_sizes(means, squares, p, fit_intercept)
        rows[:, np.flatnonzero(sizes == 0)] = 0.0
        null = roots / np.sqrt(means.weight) if fit_intercept else np.zeros(len(roots))
        return cls(rows[:, :p], rows[:, p:], means, centred, means.spread(squares)[:p], null)


def collect(objective: Objective) -> Tile:
    """Return all rows as one dense tile."""
    add = partial(Collected.add, function=Tile.compact)
    tiles = objective.reduce(Reduction("rows", Collected, add)).items
    require_rows(len(tiles))
    return concatenate([piece for each in tiles for piece in each.dense_pieces()])


def stacked(tile: Tile, centre: Floats | float = 0.0) -> Floats:
    """Return √w·([X, y] − centre) for a dense tile."""
    rows = np.hstack([tile.active(tile.X), tile.active(tile.y)])
    rows -= centre
    rows *= np.sqrt(tile.active(tile.weights))[:, None]
    return rows


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    rows, fit_intercept = Rows.of(objective), objective.fit_intercept
    means, ridge = rows.means, objective.penalty.strengths(rows.means.weight, rows.spread).l2
    if ridge.any():  # it is a further column for each row
        X = rows.X / np.sqrt(ridge)
        coef = _by_cholesky(X, rows.y, rows.null, 1.0)
        if coef is None:
            basis = row_space(X, rows.null)[0]
            X, y = basis.T @ X, basis.T @ rows.y
            X = np.hstack([X, np.eye(len(X))])
            coef = factors.shortest_solution(X.T, y)[: len(ridge)].T
        coef /= np.sqrt(ridge)
    elif (coef := _by_cholesky(rows.X, rows.y, rows.null, 0.0)) is None:
        factor, projected = factors.by_pivoted_qr(rows.centred, means, fit_intercept, ridge)
        coef = factor.shortest(factor.coefficients(projected, len(ridge)))
    residuals = rows.X @ coef.T - rows.y
    solution = Solution(
        Solver.NORMAL,
        means.with_intercept(coef, fit_intercept),
        means.count,
        weight=means.weight,
        residual_squares=np.einsum("ik,ik->k", residuals, residuals) + coef**2 @ ridge,
        gradient_norm=float(np.linalg.norm(residuals.T @ rows.X + ridge * coef)) / means.weight,
    )
    return monitor.record_direct(solution)


def _by_cholesky(X: Floats, y: Floats, null: Floats, ridge: float) -> Floats | None:
    """Return c = Xᵀ(XXᵀ + ridge)⁻¹y, or None if the rows are too near to dependent."""
    R, trusted = cholesky(X @ X.T, null, ridge)
    if not trusted:
        return None
    coef, dual = np.zeros((y.shape[1], X.shape[1])), np.zeros(y.shape)
    for _ in range(3):  # a solve, then refinements
        step = cho_solve((R, False), y - X @ coef.T - ridge * dual, check_finite=False)
        coef += step.T @ X
        dual += step
    return coef


def cholesky(products: Floats, null: Floats, ridge: float) -> tuple[Floats, bool]:
    """Return the factor of XXᵀ + ridge, and whether it has enough digits.

    Filling in the direction `null`, which centring has emptied, changes no solution.
    """
    matrix = products + products.diagonal().mean() * np.outer(null, null)
    matrix.flat[:: len(matrix) + 1] += ridge
    norm = lapack.dlange("1", matrix.T)
    R, failed = lapack.dpotrf(matrix.T, overwrite_a=True)
    return R, not failed and lapack.dpocon(R, norm)[0] >= 1 / factors.FAIR_CONDITION


def row_space(X: Floats, null: Floats) -> tuple[Floats, Floats]:
    """Return orthonormal combinations of the rows: independent ones, and those that vanish.

    None has a part along `null`, the intercept's column. Those that vanish are exactly zero in the
    rows that they do not involve: a repeated row leaves a residual which no fit removes, and large
    columns would otherwise seem to explain it by their rounding.
    """
    scaled = np.column_stack([X, null])
    for columns in np.array_split(scaled, 16, axis=1):  # a typical size, which no outlier sets
        sizes = np.sort(np.abs(columns), axis=0)
        sizes[sizes < _FAINT * sizes[-1]] = 0.0
        middle = len(sizes) - 1 - np.count_nonzero(sizes, axis=0) // 2
        columns *= reciprocal(sizes[middle, np.arange(len(middle))])
    vanishing = factors.graded_qr(factors.null_vectors(scaled.T).T)[0]
    taken = np.column_stack([vanishing, null]) if null.any() else vanishing
    return factors.graded_qr(taken, "full")[0][:, taken.shape[1] :], vanishing
