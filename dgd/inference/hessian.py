"""The inverse Hessian of a fit, without forming more of it than is asked for.

All of it is for centred columns, with the intercept last. There H is block diagonal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError, DoesNotFit
from dgd.rows import Floats, Indices
from dgd.solvers.descent.conjugate import solve_linear
from dgd.solvers.descent.survey import column_statistics, survey
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import AnyFactor, Equations
from dgd.solvers.objective import Objective
from dgd.solvers.plan import plan
from dgd.solvers.settings import Settings
from dgd.stats.means import Centring, Means

_MILD_CONDITION = 1e8


@dataclass(frozen=True)
class Hessian:
    means: Means
    centre: Floats
    fit_intercept: bool
    rank: int  # without the intercept
    solve: Callable[[Floats], Floats]  # gives NaN where there is no solution
    factor: AnyFactor | None = None
    equations: Equations | None = None

    @classmethod
    def of_equations(cls, equations: Equations, factor: AnyFactor | None = None) -> Self:
        p = equations.n_features
        means = equations.moments.means
        fit_intercept = equations.fit_intercept
        factor = factor or equations.factorise(np.zeros(p))[0]
        centre = Centring.of(means, p, fit_intercept).centre
        return cls(means, centre, fit_intercept, factor.rank, factor.solve, factor, equations)

    @classmethod
    def of_rows(cls, local: Objective, may_iterate: bool) -> Self:
        """Factor XᵀX of a least-squares problem, or solve by conjugate gradients if that pays."""
        shape, p = local.shape, local.n_features
        if not may_iterate or shape.direct_pays(smooth=True):
            try:
                return cls.of_equations(
                    *normal.trusted_factor(local, normal.gather(local), np.zeros(p))[:2]
                )
            except DoesNotFit as error:
                if not may_iterate:
                    raise DataError(
                        f"Name the columns that you need, with columns=. {error}"
                    ) from None
        descent = plan(shape, local.family, local.penalty, Settings(), direct=False)
        local.data.keep_rows(descent.resident)
        statistics = column_statistics(local, descent)
        quadratic, means = survey(local, statistics), statistics.diagonal.means
        centre = Centring.of(means, p, local.fit_intercept).centre
        rank = int(np.count_nonzero(quadratic.preconditioner.scale))
        solve = partial(solve_linear, local, quadratic, descent)
        return cls(means, centre, local.fit_intercept, rank, solve)

    def root(self) -> Floats:
        """Return V with V·Vᵀ = H⁻¹."""
        assert self.factor is not None
        root = np.pad(self.factor.root(len(self.centre)), (0, 1))
        root[-1, -1] = self.means.weight**-0.5 if self.fit_intercept else 0.0
        return root

    def inverse_for(self, terms: Indices) -> tuple[Floats, Floats]:
        """Return H⁻¹·Lᵀ and L, where L·θ is the user's intercept and these coefficients."""
        L = np.zeros((1 + len(terms), len(self.centre) + 1))
        L[0] = np.append(-self.centre, float(self.fit_intercept))
        L[np.arange(1, len(L)), terms] = 1.0
        return np.column_stack([self.solve(L[:, :-1]), L[:, -1] / self.means.weight]).T, L

    def aliased(self, terms: Indices) -> NDArray[np.bool_]:
        """Mark which of the intercept and these terms the data cannot tell from others."""
        if self.factor is None:
            return np.zeros(1 + len(terms), bool)
        null = self.factor.null_vectors(len(self.centre))
        intercept = (np.abs(null @ self.centre) > 1e-8 * (np.abs(null) @ np.abs(self.centre))).any()
        return np.append(intercept, self.factor.aliased(len(self.centre))[terms])

    @property
    def mild(self) -> bool:
        """Whether the meat can be summed as it is, and whitened afterwards."""
        return self.factor is not None and self.factor.condition < _MILD_CONDITION
