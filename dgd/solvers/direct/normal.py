"""The normal equation XᵀX·c = Xᵀy, in one pass unless the data asks for more.

Cholesky loses about log₁₀ cond(XᵀX) digits. Where that is too many, passes in extended precision
win them back; where it is all of them, a QR pass replaces the factor and finds the rank.
"""

import numpy as np

from dgd.errors import DoesNotFit, format_bytes
from dgd.rows.reduction import require_rows
from dgd.rows.tile import Floats, fits_one_tile
from dgd.solvers.direct import factors, wide
from dgd.solvers.direct.equations import AnyFactor, Equations
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.solution import Solution
from dgd.stats.means import EPSILON
from dgd.stats.moments import Moments, Scatter

_ONE_PASS_CONDITION = 1e6
_TINY_VALUES, _TINY_CONDITION = 2000, 100  # a further pass over so few values costs nothing
_NEAR_PERFECT = 1e-4  # 1 − R² below which the moments say too little about the residuals
_MOST_REFINEMENTS = 8
_SMALL_BYTES = 2**26
_CHOLESKY_COPIES, _SPARSE_COPIES, _QR_COPIES = 2, 4, 5  # of XᵀX, held at once


def slower_than_descent(objective: Objective) -> bool:
    """Sparse passes are cheap, so a large factor can cost more than hundreds of them."""
    schema, n = objective.schema, objective.data.layout.n_rows
    head = objective.n_columns - objective.n_levels * objective.penalty.smooth
    operations = head**2 * (objective.n_columns - 2 / 3 * head)
    return bool(schema.n_sparse) and operations > max(2e10, 1000 * n * schema.row_entries)


def solve(objective: Objective) -> Solution:
    if wide.applies(objective):
        return wide.solve(objective)
    schema = objective.schema
    if schema.category_sizes and objective.data.layout.n_rows * schema.row_bytes <= _SMALL_BYTES:
        objective.data.keep_rows(
            fits_one_tile(objective.data.n_rows, objective.schema)
        )  # categories are often nested, and then checked
    return from_moments(objective, gather(objective))


def gather(objective: Objective) -> Scatter:
    require_room(objective)
    moments = objective.arrow() if objective.penalty.smooth else objective.moments()
    require_rows(moments.means.count)
    return moments


def from_moments(objective: Objective, moments: Scatter) -> Solution:
    equations = Equations(moments, objective.n_features, objective.fit_intercept)
    if not objective.penalty.smooth:
        return equations.solve(objective.penalty)
    ridge = equations.strengths(objective.penalty).l2
    equations, factor, coef = trusted_factor(objective, equations, ridge)
    theta, squares = equations.completed(coef)
    if _needs_refining(equations, factor, squares):
        theta, squares = _refine(objective, equations, factor, ridge, theta)
    return equations.solution(factor, theta, squares, ridge)


def without_rows(
    moments: Moments, p: int, fit_intercept: bool, penalty: Penalty
) -> Solution | None:
    """What `from_moments` gives, or None if that would take a further pass."""
    equations = Equations(moments, p, fit_intercept)
    if not penalty.smooth:
        return equations.solve(penalty)
    ridge = equations.strengths(penalty).l2
    if (factor := factors.by_cholesky(moments, fit_intercept, ridge)) is None:
        return None
    theta, squares = equations.completed(factor.solve(equations.cross))
    hard = _needs_refining(equations, factor, squares)
    return None if hard else equations.solution(factor, theta, squares, ridge)


def trusted_moments(objective: Objective) -> Scatter:
    """As many digits of the moments as a solve with them needs."""
    equations = Equations(gather(objective), objective.n_features, objective.fit_intercept)
    if objective.penalty.smooth:
        ridge = equations.strengths(objective.penalty).l2
        equations = trusted_factor(objective, equations, ridge)[0]
    return equations.moments


def trusted_factor(
    objective: Objective, equations: Equations, ridge: Floats
) -> tuple[Equations, AnyFactor, Floats]:
    """XᵀX cannot tell dependent columns from nearly dependent ones, but the rows can."""
    moments, factor = equations.moments, None
    if isinstance(moments, Moments):
        factor = factors.by_cholesky(moments, objective.fit_intercept, ridge)
    if factor is not None:
        return equations, factor, factor.solve(equations.cross)
    if objective.schema.n_sparse:  # QR would make the rows dense, so try to do without
        pivoted, coef = equations.factorise(ridge)
        if _dependence_is_exact(objective, equations, pivoted):
            return equations, pivoted, coef
    require_bytes(objective, _QR_COPIES * objective.scatter_bytes)
    triangle = objective.triangle()
    triangle.log_weight = moments.log_weight
    equations = Equations(triangle, objective.n_features, objective.fit_intercept)
    return equations, *equations.factorise(ridge)


def recorded(solution: Solution, monitor: Monitor) -> Solution:
    monitor.record(np.array([solution.loss]), np.array([solution.gradient_norm]))
    if not solution.converged:
        monitor.warn("Coordinate descent did not settle. Use a larger alpha, or fewer columns.")
    return solution


def require_room(objective: Objective, extra_copies: int = 0) -> None:
    smooth = objective.penalty.smooth
    copies = _CHOLESKY_COPIES if smooth and not objective.schema.n_sparse else _SPARSE_COPIES
    size = objective.arrow_bytes if smooth and not extra_copies else objective.scatter_bytes
    require_bytes(objective, (copies + extra_copies) * size)


def require_bytes(objective: Objective, needed: int) -> None:
    if needed > objective.data.memory:
        raise DoesNotFit(
            f"A direct solve needs {format_bytes(needed)} for these {objective.n_features:,} "
            f"features (XᵀX alone is {format_bytes(objective.scatter_bytes)}), but dgd.memory is "
            f"{format_bytes(objective.data.memory)}. Use solver='gd', or raise dgd.memory."
        )


def _needs_refining(equations: Equations, factor: AnyFactor, squares: Floats) -> bool:
    means = equations.moments.means
    tiny = means.count * len(means.shift) <= _TINY_VALUES
    hard = factor.condition > (_TINY_CONDITION if tiny else _ONE_PASS_CONDITION)
    return bool(hard or (squares < _NEAR_PERFECT * equations.total_squares).any())


def _dependence_is_exact(objective: Objective, equations: Equations, factor: AnyFactor) -> bool:
    """Whether X·v is rounding error, for a mixture v of the factor's null vectors."""
    p, means = objective.n_features, equations.moments.means
    null = factor.null_vectors(p)
    if not len(null):
        return True
    size, _ = factors.column_sizes(means, equations.moments.squares, p, objective.fit_intercept)
    mixture = np.random.default_rng(0).normal(size=len(null)) / (np.abs(null) @ size) @ null
    centre = means.values[:p] * objective.fit_intercept
    squares = 2 * objective.curvature(np.append(mixture, 0.0)[None], centre).loss[0]
    return bool(np.sqrt(squares / len(null)) < 1000 * EPSILON * np.sqrt(factor.condition))


def _refine(
    objective: Objective, equations: Equations, factor: AnyFactor, ridge: Floats, theta: Floats
) -> tuple[Floats, Floats]:
    """Newton steps on an exact gradient. Returns θ and the residual sums of squares."""
    p, means = objective.n_features, equations.moments.means
    centre = means.values[:p] * objective.fit_intercept
    scale, _ = factors.column_sizes(means, equations.moments.squares, p, objective.fit_intercept)
    for _ in range(_MOST_REFINEMENTS):
        measured = objective.precise_gradient(theta)
        level = measured.slope[:, p] * objective.fit_intercept
        gradient = measured.slope[:, :p] - level[:, None] * centre + ridge * theta[:, :p]
        step = -factor.solve(gradient)
        squares = measured.squares + theta[:, :p] ** 2 @ ridge
        squares += np.einsum("kj,kj->k", step, gradient) - level**2 / means.weight
        theta = theta + np.column_stack([step, -level / means.weight - step @ centre])
        moved, size = (np.abs(c[:, :p]) @ scale for c in (step, theta))
        if (moved * min(factor.error, 1) <= 0.1 * EPSILON * size).all():
            break
    return theta, np.maximum(squares, 0.0)
