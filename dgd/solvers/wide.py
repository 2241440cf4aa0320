"""Least squares with more columns than rows, from the rows themselves: no p × p matrix."""

import numpy as np
from scipy.linalg import cho_solve, lapack

from dgd.core.means import Means
from dgd.core.objective import Objective
from dgd.core.tile import Floats
from dgd.solvers import factors
from dgd.solvers.solution import Solution

_FEWEST_FEATURES = 256  # below it XᵀX costs nothing, and a model that keeps it can do more
_COPIES = 5  # of the rows, held at once
_CHOLESKY_CONDITION = 1e10


def applies(objective: Objective) -> bool:
    n, p = objective.data.layout.n_rows, objective.n_features
    fits = _COPIES * 8 * n * objective.n_columns <= objective.data.memory
    return p > max(n, _FEWEST_FEATURES) and fits


def solve(objective: Objective) -> Solution:
    p, fit_intercept = objective.n_features, objective.fit_intercept
    tile, means = objective.all_rows(), Means.zero(objective.n_columns)
    root_weights = np.sqrt(tile.counted(tile.weights))
    centred = means.centre(tile)[:-1]
    del tile
    size, _ = factors.column_sizes(means, np.einsum("ij,ij->j", centred, centred), p, fit_intercept)
    rows = centred if fit_intercept else centred + root_weights[:, None] * means.values
    X, y = rows[:, :p], rows[:, p:]
    X[:, size == 0] = 0.0
    coef = _through_row_products(X, y, root_weights / np.sqrt(means.weight) * fit_intercept)
    if coef is None:
        factor, coef = factors.by_pivoted_qr(centred, means, p, fit_intercept)
        coef = factor.shortest(coef)
    residuals = X @ coef.T - y
    return Solution(
        "normal",
        means.with_intercept(coef, fit_intercept),
        means.count,
        weight=means.weight,
        residual_squares=np.einsum("ik,ik->k", residuals, residuals),
        gradient_norm=float(np.linalg.norm(residuals.T @ X)) / means.weight,
    )


def _through_row_products(X: Floats, y: Floats, null: Floats) -> Floats | None:
    """c = Xᵀ(XXᵀ)⁻¹y, or None if the rows are too near to dependent.

    Centring makes XXᵀ singular along the unit vector `null`; filling that in changes no solution.
    """
    products = X @ X.T
    products += products.diagonal().mean() * np.outer(null, null)
    norm = lapack.dlange("1", products.T)
    R, failed = lapack.dpotrf(products.T, overwrite_a=True)
    if failed or lapack.dpocon(R, norm)[0] < 1 / _CHOLESKY_CONDITION:
        return None
    coef = np.zeros((y.shape[1], X.shape[1]))
    for _ in range(3):  # a solve, then refinements
        coef += cho_solve((R, False), y - X @ coef.T, check_finite=False).T @ X
    return coef
