"""The normal equation XᵀX·c = Xᵀy, in one pass unless the data asks for more.

Cholesky loses about log₁₀ cond(XᵀX) digits. Where that is too many, passes in extended precision
win them back; where it is all of them, a QR pass replaces the factor and finds the rank.
"""

import numpy as np

from dgd.core.errors import DataError, format_bytes
from dgd.core.means import EPSILON, Means
from dgd.core.moments import Moments
from dgd.core.objective import Objective
from dgd.core.tile import Floats
from dgd.solvers import factors, wide
from dgd.solvers.monitor import Monitor
from dgd.solvers.solution import Solution

_CHOLESKY_CONDITION = 1e10
_ONE_PASS_CONDITION = 1e6
_TINY_VALUES, _TINY_CONDITION = 2000, 100  # a further pass over so few values costs nothing
_NEAR_PERFECT = 1e-4  # 1 − R² below which the moments say too little about the residuals
_MOST_REFINEMENTS = 8
_CHOLESKY_COPIES, _QR_COPIES = 2, 5  # of XᵀX, held at once


class DoesNotFit(DataError):
    """A direct solve needs more memory than it may use."""


def solve(objective: Objective, monitor: Monitor) -> Solution:
    solution = wide.solve(objective) if wide.applies(objective) else _solve_tall(objective)
    assert solution.residual_squares is not None
    loss = solution.residual_squares.sum() / (2 * solution.weight)
    monitor.record(np.array([loss]), np.array([solution.gradient_norm]))
    return solution


def _solve_tall(objective: Objective) -> Solution:
    p, fit_intercept = objective.n_features, objective.fit_intercept
    _require_bytes(objective, _CHOLESKY_COPIES * objective.scatter_bytes)
    moments = objective.moments()
    means = moments.means
    cross, total_squares = _against_target(moments, p, fit_intercept)
    factor = factors.by_cholesky(moments, p, fit_intercept, _CHOLESKY_CONDITION)
    if factor is not None:
        coef = factor.solve(cross)
    else:
        _require_bytes(objective, _QR_COPIES * objective.scatter_bytes)
        factor, coef = factors.by_pivoted_qr(objective.triangle().factor, means, p, fit_intercept)
    theta = means.with_intercept(coef, fit_intercept)
    squares = np.maximum(total_squares - np.einsum("kj,kj->k", coef, cross), 0.0)

    tiny = means.count * objective.n_columns <= _TINY_VALUES
    hard = factor.condition > (_TINY_CONDITION if tiny else _ONE_PASS_CONDITION)
    if hard or (squares < _NEAR_PERFECT * total_squares).any():
        theta, squares = _refine(objective, factor, means, theta)
    if len(factor.dependent):
        shortest = factor.shortest(theta[:, :p])
        theta[:, p] += fit_intercept * (theta[:, :p] - shortest) @ means.values[:p]
        theta[:, :p] = shortest
    gradient = _gradient(moments, theta[:, :p], cross, fit_intercept)
    return Solution(
        "normal",
        theta,
        means.count,
        weight=means.weight,
        moments=moments,
        aliased=factor.aliased(p),
        residual_squares=squares,
        gradient_norm=float(np.linalg.norm(gradient)),
    )


def _against_target(moments: Moments, p: int, fit_intercept: bool) -> tuple[Floats, Floats]:
    """Xᵀy and yᵀy, one row per target."""
    cross, squares = moments.scatter[:p, p:].T, moments.scatter.diagonal()[p:]
    if fit_intercept:
        return cross, squares
    weight, mean = moments.means.weight, moments.means.values
    return cross + weight * mean[p:, None] * mean[:p], squares + weight * mean[p:] ** 2


def _gradient(moments: Moments, coef: Floats, cross: Floats, fit_intercept: bool) -> Floats:
    p = coef.shape[1]
    upper, mean = moments.scatter[:p, :p], moments.means.values[:p]
    product = coef @ upper + coef @ upper.T - coef * upper.diagonal()
    gradient = (product - cross) / moments.means.weight
    return gradient if fit_intercept else gradient + (coef @ mean)[:, None] * mean


def _refine(
    objective: Objective, factor: factors.Factor, means: Means, theta: Floats
) -> tuple[Floats, Floats]:
    """Newton steps on an exact gradient. Returns θ and the residual sums of squares."""
    p = objective.n_features
    centre = means.values[:p] * objective.fit_intercept
    for _ in range(_MOST_REFINEMENTS):
        measured = objective.precise_gradient(theta)
        level = measured.slope[:, p] * objective.fit_intercept
        gradient = measured.slope[:, :p] - level[:, None] * centre
        step = -factor.solve(gradient)
        theta = theta + np.column_stack([step, -level / means.weight - step @ centre])
        squares = measured.squares + np.einsum("kj,kj->k", step, gradient) - level**2 / means.weight
        moved, size = (np.abs(c[:, factor.basis]) @ factor.scale for c in (step, theta))
        if (moved * min(factor.error, 1) <= 0.1 * EPSILON * size).all():
            break
    return theta, np.maximum(squares, 0.0)


def _require_bytes(objective: Objective, needed: int) -> None:
    if needed > objective.data.memory:
        raise DoesNotFit(
            f"solver='normal' needs {format_bytes(needed)} for these {objective.n_features:,} "
            f"features (XᵀX alone is {format_bytes(objective.scatter_bytes)}), but dgd.memory is "
            f"{format_bytes(objective.data.memory)}. Use solver='gd', or raise dgd.memory."
        )
