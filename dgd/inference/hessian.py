"""The inverse Hessian of a fit, without forming more of it than is asked for.

All of it is for centred columns, with the intercept last. There H is block diagonal.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from dgd.errors import DataError, DoesNotFit
from dgd.fitting.model import FittedModel
from dgd.inference.rank import null_space
from dgd.rows import Floats, Indices
from dgd.solvers.descent.conjugate import solve_linear
from dgd.solvers.descent.survey import column_statistics, survey
from dgd.solvers.direct import normal
from dgd.solvers.direct.equations import AnyFactor, Equations
from dgd.solvers.direct.factors import column_sizes
from dgd.solvers.objective import Objective
from dgd.solvers.plan import plan
from dgd.solvers.settings import Settings
from dgd.stats.means import Centring, Means
from dgd.stats.moments import reciprocal

_IN_NULL_SPACE = 1e-4  # the least share of a term in a null vector that iteration found


class Hessian(ABC):
    """XᵀX, with each row weighted by the curvature of its loss."""

    rank: int  # without the intercept
    rank_is_exact = True  # else it is an upper bound
    equations: Equations | None = None

    def __init__(self, model: FittedModel, means: Means, squares: Floats) -> None:
        p, self.means = model.terms.count, means
        self.fit_intercept = model.specification.fit_intercept
        self.centre = Centring.of(means, p, self.fit_intercept).centre
        self.spread = means.spread(squares)[:p]
        self.sizes = column_sizes(means, squares, p, self.fit_intercept)[0]
        self._has_levels, self._absorbs = bool(model.terms.categories), bool(model.design.effects)

    @cached_property
    def has_constant(self) -> bool:
        """Whether the model can fit a constant, by its intercept or by its own columns."""
        if self._absorbs:  # the effects have taken it from the columns
            return False
        column = bool(self.sizes[self.spread == 0].any())
        return self.fit_intercept or self._has_levels or column or self._mixes_to_constant()

    @abstractmethod
    def solve(self, right_sides: Floats) -> Floats:
        """Return H⁻¹·b for each row b, without the intercept. NaN where there is no solution."""

    def inverse_for(self, terms: Indices) -> tuple[Floats, Floats]:
        """Return H⁻¹·Lᵀ and L, where L·θ is the user's intercept and these coefficients.

        The columns of aliased terms are NaN.
        """
        L = np.zeros((1 + len(terms), len(self.centre) + 1))
        L[0] = np.append(-self.centre, float(self.fit_intercept))
        L[np.arange(1, len(L)), terms] = 1.0
        inverse, known = np.full(L.shape, np.nan), ~self.aliased(terms)
        if known.any():
            # A constant column has a coefficient of zero, and takes no part in the intercept.
            right_sides, intercept = L[known, :-1] * (self.sizes > 0), L[known, -1]
            inverse[known] = np.column_stack(
                [self.solve(right_sides), intercept / self.means.weight]
            )
        return inverse.T, L

    @abstractmethod
    def aliased(self, terms: Indices) -> NDArray[np.bool_]:
        """Mark which of the intercept and these terms the data cannot tell from others."""

    @abstractmethod
    def _mixes_to_constant(self) -> bool:
        """Tell whether some mixture of the columns is 1 in every row."""


class Factored(Hessian):
    """A Hessian with a triangular factor, which gives its rank and all of its inverse."""

    equations: Equations

    def __init__(
        self, model: FittedModel, equations: Equations, factor: AnyFactor | None = None
    ) -> None:
        super().__init__(model, equations.moments.means, equations.moments.squares)
        self.equations = equations
        self._factor = factor or equations.factorise(np.zeros(len(self.centre)))[0]
        self.rank, self.condition = self._factor.rank, self._factor.condition

    def solve(self, right_sides: Floats) -> Floats:
        return self._factor.solve(right_sides)

    def root(self) -> Floats:
        """Return V with V·Vᵀ = H⁻¹."""
        root = np.pad(self._factor.root(len(self.centre)), (0, 1))
        root[-1, -1] = self.means.weight**-0.5 if self.fit_intercept else 0.0
        return root

    def aliased(self, terms: Indices) -> NDArray[np.bool_]:
        intercept = self._null_intercepts.any()
        return np.append(intercept, self._factor.aliased(len(self.centre))[terms])

    def null_mixture(self) -> Floats:
        """Return a random θ whose margins are zero in all training rows."""
        p, random = len(self.centre), np.random.default_rng(0)
        null, mean = self._factor.null_vectors(p), self.means.values[:p]
        lengths = np.linalg.norm(null * self.sizes, axis=1) / np.sqrt(self.means.weight)
        factors = random.uniform(1, 2, len(null)) / lengths
        constants = random.uniform(1, 2, p) * (self.sizes == 0) / np.where(mean, np.abs(mean), 1)
        intercept = factors @ self._null_intercepts - constants @ self.centre
        return np.append(factors @ null + constants, intercept)

    @cached_property
    def _null_intercepts(self) -> Floats:
        """The intercept that goes with each null vector, or zero if it is rounding error."""
        null = self._factor.null_vectors(len(self.centre))
        intercepts = -null @ self.centre
        return intercepts * (np.abs(intercepts) > 1e-8 * (np.abs(null) @ np.abs(self.centre)))

    def _mixes_to_constant(self) -> bool:
        centred = replace(self.equations, fit_intercept=True)
        return centred.factorise(np.zeros(len(self.centre)))[0].rank < self.rank


class Iterated(Hessian):
    """A Hessian that is known by its products, and solved by conjugate gradients."""

    def __init__(self, model: FittedModel, local: Objective) -> None:
        descent = plan(local.shape, local.family, local.penalty, Settings(), direct=False)
        local.data.keep_rows(descent.resident)
        statistics = column_statistics(local, descent)
        super().__init__(model, statistics.diagonal.means, statistics.diagonal.squares)
        quadratic = survey(local, statistics)
        self._solve = partial(solve_linear, local, quadratic, descent)
        blurred = quadratic.preconditioner.nearly_dependent()
        self._null = null_space(local, self.centre, self.sizes, self._solve, blurred)
        self.rank = min(self._null.rank, self.means.count - self.fit_intercept)
        self.rank_is_exact = self._null.is_exact

    def solve(self, right_sides: Floats) -> Floats:
        return self._solve(right_sides)

    def aliased(self, terms: Indices) -> NDArray[np.bool_]:
        """Mark the terms that clearly are aliased. For the faintly aliased, `solve` fails."""
        null, centre = self._null.samples, self.centre * reciprocal(self.sizes)
        intercept = (np.abs(null @ centre) > _IN_NULL_SPACE * np.linalg.norm(centre)).any()
        own = (np.abs(null[:, terms]) > _IN_NULL_SPACE).any(axis=0)
        return np.append(intercept, own | (self.sizes[terms] == 0))

    def _mixes_to_constant(self) -> bool:
        mean = self.means.values[: len(self.centre)]
        explained = self.means.weight * (self.solve(mean[None])[0] @ mean)
        return bool(explained > 1 - 1e-12)


def hessian_of(model: FittedModel, objective: Objective | None, may_iterate: bool) -> Hessian:
    """Factor the XᵀX of the fit or of its rows, or solve by conjugate gradients if that pays."""
    if moments := model.solution.moments:
        fit_intercept = model.specification.fit_intercept
        return Factored(model, Equations(moments, model.terms.count, fit_intercept))
    assert objective is not None
    local = objective.near(model.theta)
    if not may_iterate or local.shape.direct_pays(smooth=True):
        try:
            trusted = normal.trusted_factor(local, normal.gather(local), np.zeros(local.n_features))
            return Factored(model, *trusted[:2])
        except DoesNotFit as error:
            if not may_iterate:
                raise DataError(f"Name the columns that you need, with columns=. {error}") from None
    return Iterated(model, local)


@dataclass(frozen=True)
class Basis:
    """The coefficients have the covariance B·K·Bᵀ, where K is that of the scores on `directions`.

    For all terms the directions whiten the Hessian. For a few they are columns of its inverse, and
    B is the identity.
    """

    shown: Indices  # places in `coef_`
    places: Indices  # in θ, of the intercept and then of those terms. So are the rows of B
    directions: Floats
    B: Floats
    aliased: NDArray[np.bool_]
    inverse: Floats | None  # the Hessian's, at `places`, if the directions do not whiten it

    @classmethod
    def of(cls, model: FittedModel, hessian: Hessian, asked: Indices | None) -> Self:
        p = model.terms.count
        shown = np.arange(p) if asked is None else asked
        terms = np.arange(p)[model.terms.order][shown]
        places = np.append(p, terms)
        if asked is None:
            assert isinstance(hessian, Factored)
            root = hessian.root()
            B = np.vstack([np.append(-hessian.centre, 1.0) @ root, root[terms]])
            return cls(shown, places, root, B, hessian.aliased(terms), None)
        columns, L = hessian.inverse_for(terms)
        aliased, columns = np.isnan(columns.sum(axis=0)), np.nan_to_num(columns)
        inverse = L @ columns * ~aliased[:, None]
        return cls(shown, places, columns, np.eye(len(L)), aliased, (inverse + inverse.T) / 2)

    @property
    def whole(self) -> bool:
        return self.inverse is None

    @property
    def plain_variances(self) -> Floats:
        """The diagonal of the inverse Hessian."""
        return row_squares(self.B) if self.inverse is None else self.inverse.diagonal()

    def plain_root(self, dispersion: float) -> Floats | float:
        """Return a root of the K that the model implies."""
        return dispersion**0.5 * (1.0 if self.inverse is None else square_root(self.inverse))


def row_squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def square_root(K: Floats) -> Floats:
    """Return A with A·Aᵀ = K, whatever the scales of its rows."""
    size = np.sqrt(np.maximum(K.diagonal(), 0))
    unit = reciprocal(size)
    sizes, vectors = eigh(K * unit * unit[:, None], check_finite=False)
    return size[:, None] * vectors * np.sqrt(np.maximum(sizes, 0))
