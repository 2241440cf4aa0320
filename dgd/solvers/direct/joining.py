"""The fit on two sets of rows that are gone, from what their own fits kept of them.

A triangle holds twice the digits of XᵀX. Parts that XᵀX serves well may need that together, and
their moments can be factored without loss, unless they have lost a direction already.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dgd.errors import DataError
from dgd.solvers.direct import factors, normal
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective, Solution
from dgd.solvers.penalty import Penalty
from dgd.stats.means import EPSILON
from dgd.stats.moments import Factored, Moments, Scatter, Triangle

Summed = Moments | Triangle

_MOST_NOISE = 1e-6  # XᵀX shows any more that is left of a column
_ROUNDING = 500 * EPSILON  # of a sum over many rows, as a share of its bound


@dataclass(frozen=True)
class Part:
    """What a fit kept of its rows, and how to restate that for the terms of the union."""

    moments: Scatter
    n_features: int
    restated: Callable[[Summed], Summed]


def gather(objective: Objective) -> Equations:
    """Return equations whose digits will do for any union, since the rows will not be there."""
    equations, penalty = normal.gather(objective), objective.penalty
    if penalty.smooth:
        ridge = equations.strengths(penalty).l2
        equations = normal.trusted_factor(objective, equations, ridge, factors.MILD_CONDITION)[0]
    moments, fits = equations.moments, objective.shape.qr_bytes <= objective.shape.memory
    if penalty and fits and isinstance(moments, Moments):  # a union may outweigh the penalty
        centred, factor = _centred(moments, equations.n_features)
        if factor.condition > factors.MILD_CONDITION or not _is_faithful(centred, factor):
            return normal.by_qr(objective, equations)
    return equations


def solve(
    parts: Sequence[Part], equations_of: Callable[[Summed], Equations], penalty: Penalty
) -> Solution:
    """Solve the equations of the union, in the form that has the digits for it."""

    def joined(totals: Sequence[Summed]) -> Equations:
        first, second = (part.restated(total) for part, total in zip(parts, totals, strict=True))
        first.merge(second)  # type: ignore[arg-type]
        if noises := [total.noise for total in (first, second) if isinstance(total, Factored)]:
            assert isinstance(first, Triangle)
            first = Factored(
                first.means, first.factor, first.log_weight, noise=np.hypot.reduce(noises)
            )
        return equations_of(first)

    def from_moments() -> Equations:
        return joined([part.moments.whole() for part in parts])

    if not any(isinstance(part.moments, Triangle) for part in parts):
        equations = from_moments()
        if equations.is_mild(equations.strengths(penalty).l2):
            return equations.solve(penalty)
        del equations
    triangles, faithful = zip(
        *(_factored(part.moments, part.n_features) for part in parts), strict=True
    )
    # Without a penalty, each part's own fit has confirmed its dependences on the rows.
    if all(faithful) or not penalty:
        return joined(triangles).solve(penalty)
    del triangles
    if (equations := from_moments()).carries(penalty):
        return equations.solve(penalty)
    raise DataError(
        "Some columns are so nearly dependent that the XᵀX which fit() kept has too few digits "
        "for the joint fit. Fit each part with partial_fit(), which keeps more, or fit all rows."
    )


def _factored(moments: Scatter, p: int) -> tuple[Triangle, bool]:
    """Return the moments as a triangle, and whether that is faithful to the rows."""
    if isinstance(moments, Triangle):
        return moments, True
    centred, factor = _centred(moments, p)
    X = factor.rows(p)
    y = X @ factor.solve(centred.cross).T
    left = np.sqrt(np.maximum(centred.total_squares - np.einsum("ik,ik->k", y, y), 0.0))
    R = Triangle.of_rows(moments.means, np.pad(X, ((0, 1), (0, 0))), np.vstack([y, left]), 0).factor
    noise = min(factor.error, _MOST_NOISE) * centred.sizes * bool(len(factor.dependent))
    return Factored(moments.means, R, moments.log_weight, noise=noise), _is_faithful(
        centred, factor
    )


def _centred(moments: Scatter, p: int) -> tuple[Equations, factors.Factor]:
    """Return the equations of the centred columns, and their factor without a penalty."""
    equations = Equations(moments.whole(), p, fit_intercept=True)
    factor = equations.factorise(np.zeros(p))[0]
    assert isinstance(factor, factors.Factor)
    return equations, factor


def _is_faithful(equations: Equations, factor: factors.Factor) -> bool:
    """Tell whether v·Xᵀy = 0 for the null vectors. A direction that XᵀX has lost shows there."""
    null = factor.null_vectors(equations.n_features)
    bounds = np.outer(np.sqrt(equations.total_squares), np.abs(null) @ equations.sizes)
    return bool((np.abs(equations.cross @ null.T) <= _ROUNDING * bounds).all())
