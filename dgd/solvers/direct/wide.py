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
        add = partial(Collected.add, function=Tile.compact)
        tiles = objective.reduce(Reduction("rows", Collected, add)).items
        require_rows(len(tiles))
        tile = concatenate([piece for each in tiles for piece in each.dense_pieces()])
        means, roots = Means.zero(objective.shape.n_columns), np.sqrt(tile.active(tile.weights))
        del tiles
        centred = means.centre(tile)[:-1]
        del tile
        squares = np.einsum("ij,ij->j", centred, centred)
        rows = centred if fit_intercept else centred + roots[:, None] * means.values
        sizes, _ = factors.column_sizes(means, squares, p, fit_intercept)
        rows[:, np.flatnonzero(sizes == 0)] = 0.0
        null = roots / np.sqrt(means.weight) if fit_intercept else np.zeros(len(roots))
        return cls(rows[:, :p], rows[:, p:], means, centred, means.spread(squares)[:p], null)


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    rows, fit_intercept = Rows.of(objective), objective.fit_intercept
    means, ridge = rows.means, objective.penalty.strengths(rows.means.weight, rows.spread).l2
    coef = _through_row_products(rows, ridge)
    if coef is None:
        factor, coef = factors.by_pivoted_qr(rows.centred, means, fit_intercept, ridge)
        coef = factor.shortest(coef)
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


def _through_row_products(rows: Rows, ridge: Floats) -> Floats | None:
    """Return c = Xᵀ(XXᵀ)⁻¹y, or None if the rows are too near to dependent.

    A ridge is a further column for each row. Filling in the null direction changes no solution.
    """
    X = rows.X / np.sqrt(ridge) if ridge.any() else rows.X
    if ridge.any():
        X = np.hstack([X, np.eye(len(X))])
    products = X @ X.T
    products += products.diagonal().mean() * np.outer(rows.null, rows.null)
    norm = lapack.dlange("1", products.T)
    R, failed = lapack.dpotrf(products.T, overwrite_a=True)
    coef = np.zeros((rows.y.shape[1], X.shape[1]))
    if not failed and lapack.dpocon(R, norm)[0] >= 1 / factors.WORST_CONDITION:
        for _ in range(3):  # a solve, then refinements
            coef += cho_solve((R, False), rows.y - X @ coef.T, check_finite=False).T @ X
    elif ridge.any():
        coef = factors.shortest_solution(X.T, rows.y).T
    else:
        return None
    return coef[:, : len(ridge)] / np.sqrt(ridge) if ridge.any() else coef
