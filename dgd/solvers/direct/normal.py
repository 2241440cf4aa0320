"""The normal equation XᵀX·c = Xᵀy, in one pass unless the data asks for more.

Cholesky loses about log₁₀ cond(XᵀX) digits. Where that is too many, passes in extended precision
win them back; where it is all of them, a QR pass replaces the factor and finds the rank.
"""

from dataclasses import replace

import numpy as np

from dgd.rows import Floats
from dgd.rows.reduction import require_rows
from dgd.solvers.direct import factors
from dgd.solvers.direct.equations import AnyFactor, Equations, as_active_set
from dgd.solvers.direct.refinement import refine
from dgd.solvers.monitor import Monitor
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.plan import Plan
from dgd.stats.means import EPSILON, Centring
from dgd.stats.moments import Moments, Triangle
from dgd.stats.sparse_moments import moments_reduction, triangle_reduction

_TINY_VALUES, _TINY_CONDITION = 2000, 100  # a further pass over so few values costs nothing
_NEAR_PERFECT = 1e-4  # 1 − R² below which the moments say too little about the residuals


def solve(objective: Objective, plan: Plan, monitor: Monitor) -> Solution:
    return monitor.record_direct(from_equations(objective, gather(objective)))


def gather(objective: Objective) -> Equations:
    """Sum the moments in one pass, without the block of a large category."""
    shape, smooth = objective.shape, objective.penalty.smooth
    shape.require(shape.direct_bytes(smooth))
    moments = objective.reduce(moments_reduction(objective.schema, shape.n_eliminated(smooth)))
    require_rows(moments.means.count)
    sizes = objective.schema.category_sizes
    return Equations(moments, objective.n_features, objective.fit_intercept, sizes)


def from_equations(objective: Objective, equations: Equations) -> Solution:
    """Solve the equations, and go back to the rows if they have too few digits."""
    if not objective.penalty.smooth:
        return _lasso(objective, equations)
    ridge = equations.strengths(objective.penalty).l2
    equations, factor, coef = trusted_factor(objective, equations, ridge)
    condition = factor.condition
    if ridge.any() and not isinstance(equations.moments, Triangle):
        coef, condition = equations.balanced(factor, coef, ridge)
    theta, squares = equations.completed(coef)
    if _needs_refining(equations, condition, squares):
        theta, squares = refine(
            objective, equations, lambda _, downhill: factor.solve(downhill), factor.error, theta
        )
    return equations.solution(factor, theta, squares, ridge)


def _lasso(objective: Objective, equations: Equations) -> Solution:
    """Take what coordinate descent finds if its columns are mild, and else go on from there."""
    strengths = equations.strengths(objective.penalty)
    coef, trusted = equations.by_coordinates(strengths)
    if trusted:
        return equations.lasso_solution(coef, strengths, True)
    equations, factor, _ = trusted_factor(objective, equations, strengths.l2)
    active_set = as_active_set(factor, strengths)
    theta = equations.completed(equations.by_active_set(active_set, strengths.l2, coef))[0]
    theta, squares = refine(objective, equations, active_set.step, factor.error, theta)
    strengths.box.clipped(theta[:, :-1])  # which rounding may have passed
    solution = equations.lasso_solution(theta[:, :-1], strengths, active_set.settled)
    squares += 2 * np.abs(theta[:, :-1]) @ strengths.l1
    return replace(solution, theta=theta, residual_squares=squares)


def trusted_factor(
    objective: Objective,
    equations: Equations,
    ridge: Floats,
    worst: float = factors.WORST_CONDITION,
) -> tuple[Equations, AnyFactor, Floats]:
    """Return equations with enough digits, their factor, and a solution."""
    if found := from_moments(objective, equations, ridge, worst):
        return equations, *found
    equations = by_qr(objective, equations)
    # An L1 penalty adds right sides that are no combinations of the rows.
    return equations, *(equations.fit if objective.penalty.smooth else equations.factorise)(ridge)


def from_moments(
    objective: Objective,
    equations: Equations,
    ridge: Floats,
    worst: float = factors.WORST_CONDITION,
) -> tuple[AnyFactor, Floats] | None:
    """Return the factor and a solution, or None if that takes QR, as a condition over `worst` does.

    XᵀX cannot tell dependent columns from nearly dependent ones, but the rows can.
    """
    moments = equations.moments
    sparse = objective.schema.n_sparse  # QR would make the rows dense, so try to do without
    if isinstance(moments, Moments):
        factor = factors.by_cholesky(moments, objective.fit_intercept, ridge)
        if factor and (sparse or factor.condition <= worst):
            return factor, factor.solve(equations.cross)
    if sparse and not isinstance(moments, Triangle):
        pivoted, coef = equations.factorise(ridge)
        if _dependence_is_exact(objective, equations, pivoted, ridge):
            return pivoted, coef
    return None


def by_qr(objective: Objective, equations: Equations) -> Equations:
    """Return the same equations as a triangle, which takes a pass unless they are one."""
    if isinstance(equations.moments, Triangle):
        return equations
    objective.shape.require(objective.shape.qr_bytes)
    triangle = objective.reduce(triangle_reduction(objective.schema))
    return replace(equations, moments=replace(triangle, log_weight=equations.moments.log_weight))


def _needs_refining(equations: Equations, condition: float, squares: Floats) -> bool:
    means = equations.moments.means
    tiny = means.count * len(means.shift) <= _TINY_VALUES
    hard = condition > (_TINY_CONDITION if tiny else factors.MILD_CONDITION)
    return bool(hard or (squares < _NEAR_PERFECT * equations.total_squares).any())


def _dependence_is_exact(
    objective: Objective, equations: Equations, factor: AnyFactor, ridge: Floats
) -> bool:
    """Tell whether X·v is rounding error, for a mixture v of the factor's null vectors.

    A ridge that is lost in XᵀX still decides how columns share an effect. Levels have one unit, so
    for them the shortest solution does the same.
    """
    p, means = objective.n_features, equations.moments.means
    null = factor.null_vectors(p)
    if not len(null):
        return True
    if ridge.any() and null[:, : p - sum(objective.schema.category_sizes)].any():
        return False
    stored = factors.column_sizes(means, equations.moments.squares, p, objective.fit_intercept)[1]
    sizes = np.abs(null) @ equations.sizes
    mixture = np.random.default_rng(0).normal(size=len(null)) / sizes @ null
    centre = Centring.of(means, p, objective.fit_intercept).centre
    product = objective.gram_product(mixture[None], centre)
    squares, slope = 2 * product.loss[0], product.slope[:, :-1]
    if np.sqrt(squares / len(null)) >= 1000 * EPSILON * np.sqrt(factor.condition):
        return False
    # That allows for the null vectors' own error, which the other columns can explain.
    rounding = factors.ROUNDING * np.linalg.norm(np.abs(null) @ stored / sizes)
    return bool(squares - np.vdot(slope, factor.solve(slope)) < rounding**2)
