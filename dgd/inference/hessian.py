"""The covariance of a fit's coefficients: H⁻¹·meat·H⁻¹, without forming more of H⁻¹ than is asked.

All of it is for centred columns, with the intercept last. There H is block diagonal.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.design.terms import Indices
from dgd.errors import DoesNotFit
from dgd.inference.sandwich import NO_LIMIT, Clusters, Evidence, Products, Scores
from dgd.rows.reduction import Reduction
from dgd.rows.tile import Floats, fits_one_tile
from dgd.solvers.descent.conjugate import ConjugateDescent
from dgd.solvers.descent.quadratic import Quadratic
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import AnyFactor, Equations
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.stats.means import Means
from dgd.stats.sparse_moments import centred

_MOST_ITERATIONS = 1000
_MILD_CONDITION = 1e8


@dataclass(frozen=True)
class Hessian:
    means: Means
    fit_intercept: bool
    rank: int  # without the intercept
    solve: Callable[[Floats], Floats]  # gives NaN where there is no solution
    factor: AnyFactor | None = None
    equations: Equations | None = None

    @classmethod
    def of_moments(cls, equations: Equations, factor: AnyFactor | None = None) -> Self:
        factor = factor or equations.factorise(np.zeros(equations.n_features))[0]
        means = equations.moments.means
        return cls(means, equations.fit_intercept, factor.rank, factor.solve, factor, equations)

    @classmethod
    def of_rows(cls, local: Objective, may_iterate: bool) -> Self:
        try:
            if may_iterate and normal.slower_than_descent(local):
                raise DoesNotFit
            equations = Equations(normal.gather(local), local.n_features, local.fit_intercept)
            return cls.of_moments(
                *normal.trusted_factor(local, equations, np.zeros(local.n_features))[:2]
            )
        except DoesNotFit:
            if not may_iterate:
                raise
        local.data.keep_rows(fits_one_tile(local.data.n_rows, local.schema))
        quadratic = Quadratic(local)
        rank = int(np.count_nonzero(quadratic.whitening.scale))
        return cls(quadratic.means, local.fit_intercept, rank, partial(_by_descent, quadratic))

    def centre(self, p: int) -> Floats:
        return self.means.values[:p] * self.fit_intercept

    def root(self, p: int) -> Floats:
        """V with V·Vᵀ = H⁻¹."""
        assert self.factor is not None
        root = np.pad(self.factor.root(p), (0, 1))
        root[-1, -1] = self.fit_intercept / np.sqrt(self.means.weight)
        return root

    def inverse_for(self, terms: Indices, p: int) -> tuple[Floats, Floats]:
        """H⁻¹·Lᵀ and L, where L·θ is the user's intercept and these coefficients."""
        L = np.zeros((1 + len(terms), p + 1))
        L[0] = np.append(-self.centre(p), self.fit_intercept)
        L[np.arange(1, len(L)), terms] = 1.0
        return np.column_stack([self.solve(L[:, :p]), L[:, p] / self.means.weight]).T, L

    @property
    def mild(self) -> bool:
        """Whether the meat can be summed as it is, and whitened afterwards."""
        return self.factor is not None and self.factor.condition < _MILD_CONDITION


def _by_descent(quadratic: Quadratic, right_sides: Floats) -> Floats:
    system = copy.copy(quadratic)
    system.first_gradient = -right_sides / quadratic.weight
    system.first_size = quadratic.size(system.first_gradient)
    system.first_loss = system.first_size**2
    descent = ConjugateDescent(system, Settings("gd", None, _MOST_ITERATIONS, 1e-9, None, False, 0))
    for _ in range(_MOST_ITERATIONS):
        before = descent.state.coef.copy()
        if descent.step(1).distance <= 1 or np.array_equal(before, descent.state.coef):
            break
    solved = quadratic.size(descent.state.gradient) <= 1e-6 * system.first_size
    solved &= (system.first_size > 0) | ~right_sides.any(axis=1)
    return np.where(solved[:, None], descent.state.coef, np.nan)


def plain_evidence(objective: Objective, scores: Scores) -> Evidence:
    return _gather(objective, replace(scores, directions=None), type(None), 0)


def row_meat(objective: Objective, scores: Scores, project: bool) -> tuple[Evidence, Floats]:
    """Σ score·scoreᵀ along `scores.directions`."""
    directions = scores.directions
    assert directions is not None
    if project:
        evidence = _gather(objective, scores, Products, 8 * directions.shape[1] ** 2)
        return evidence, evidence.meat.total
    start, p = objective.empty_moments(), objective.n_features
    evidence = _gather(objective, replace(scores, directions=None), start, objective.scatter_bytes)
    moments = centred(evidence.meat, objective.schema)
    offset = (moments.means.shift[:p] - scores.centre) + moments.means.remainder[:p]
    mean = np.append(offset, 1.0) @ directions
    spread = directions[:p].T @ moments.symmetric()[:p, :p] @ directions[:p]
    return evidence, spread + moments.means.weight * np.outer(mean, mean)


def cluster_meat(objective: Objective, scores: Scores) -> tuple[Evidence, Floats, int]:
    """The same for the sums of clusters, and their number. Less memory means more passes."""
    assert scores.directions is not None
    width = scores.directions.shape[1]
    most = max(16, objective.data.memory // 24 // (8 * width + 8))
    first, count, meat = 0, 0, np.zeros((width, width))
    while first < NO_LIMIT:
        nbytes = 4 * min(most, objective.data.layout.n_rows) * 8 * width
        evidence = _gather(objective, scores, partial(Clusters, first, most), nbytes)
        if not evidence.averages.count:
            break
        sums = evidence.meat.sums()
        meat += sums.T @ sums
        first, count = evidence.meat.limit, count + len(sums)
    return evidence, meat, count


def _gather(objective: Objective, scores: Scores, meat: Callable[[], Any], nbytes: int) -> Evidence:
    add = partial(Evidence.add, scores=scores)
    return objective.reduce(Reduction("summary", partial(_empty, meat), add, nbytes))


def _empty(meat: Callable[[], Any]) -> Evidence:
    return Evidence(meat())
