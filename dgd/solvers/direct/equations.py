"""Least squares, with any penalty, from moments alone."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from dgd.rows import Floats
from dgd.rows.schema import category_terms
from dgd.solvers.direct import factors
from dgd.solvers.direct.active_set import ActiveSet
from dgd.solvers.direct.coordinate_descent import TOLERANCE, Lasso
from dgd.solvers.direct.elimination import Eliminated
from dgd.solvers.direct.ridge import Shared
from dgd.solvers.objective import Solution
from dgd.solvers.penalty import Penalty, Strengths
from dgd.solvers.settings import Solver
from dgd.stats.moments import Arrowhead, Factored, Moments, Scatter, Triangle

AnyFactor = factors.Factor | Eliminated | Shared


def as_active_set(factor: AnyFactor, strengths: Strengths) -> ActiveSet:
    assert isinstance(factor, factors.Factor)  # only a smooth penalty eliminates a category
    return ActiveSet(factor, strengths)


@dataclass(frozen=True)
class Equations:
    """(XᵀX + l2)·c = Xᵀy, where X and y are centred if there is an intercept."""

    moments: Scatter
    n_features: int
    fit_intercept: bool
    category_sizes: tuple[int, ...] = ()  # of the last features, if they are known to be levels

    @cached_property
    def spread(self) -> Floats:
        return self.moments.means.spread(self.moments.squares)[: self.n_features]

    @cached_property
    def sizes(self) -> Floats:
        """Each feature's norm as it is fitted, or zero if it cannot be."""
        means, squares = self.moments.means, self.moments.squares
        return factors.column_sizes(means, squares, self.n_features, self.fit_intercept)[0]

    @cached_property
    def cross(self) -> Floats:
        """Xᵀy, one row per target."""
        p = self.n_features
        return self.moments.cross(p) + self._uncentred[p:, None] * self._uncentred[:p]

    @cached_property
    def total_squares(self) -> Floats:
        """yᵀy."""
        return (self.moments.squares + self._uncentred**2)[self.n_features :]

    def strengths(self, penalty: Penalty) -> Strengths:
        return penalty.strengths(self.moments.means.weight, self.spread)

    def times(self, coef: Floats) -> Floats:
        """Return XᵀX·coef."""
        row = self._uncentred[: self.n_features]
        return self.moments.times(coef) + (coef @ row)[:, None] * row

    def factorise(self, ridge: Floats) -> tuple[AnyFactor, Floats]:
        """Return the factor and a solution. It finds dependent columns as well as moments can."""
        factor: AnyFactor | None
        match self.moments:
            case Triangle():
                factor, projected = self._by_qr(ridge)
                return factor, factor.coefficients(projected, self.n_features)
            case Arrowhead():
                factor = Eliminated.of(self.moments, self.fit_intercept, ridge)
            case Moments():
                cholesky = partial(factors.by_cholesky, self.moments, self.fit_intercept, ridge)
                factor = cholesky() or cholesky(pivoting=True)
        assert factor is not None
        return factor, factor.solve(self.cross)

    def fit(self, ridge: Floats) -> tuple[AnyFactor, Floats]:
        """Do as `factorise`, for right sides that are combinations of the rows, as Xᵀy is."""
        if isinstance(self.moments, Triangle) and ridge.all():
            return Shared.fit(*self._unpenalised, ridge)
        return self.factorise(ridge)

    def shortest(self, factor: AnyFactor, theta: Floats) -> Floats:
        """Return the θ of least norm that predicts as this one does."""
        coef, means = factor.shortest(theta[:, :-1]), self.moments.means.values[: self.n_features]
        shift = (theta[:, :-1] - coef) @ means * self.fit_intercept
        return np.column_stack([coef, theta[:, -1] + shift])

    def lasso(self) -> Lasso:
        p = self.n_features
        gram = self.moments.whole().symmetric()[:p, :p]
        if not self.fit_intercept:
            gram += np.outer(self._uncentred[:p], self._uncentred[:p])
        return Lasso(gram, self.sizes)

    def is_mild(self, ridge: Floats, support: NDArray[np.bool_] | bool = True) -> bool:
        """Tell whether XᵀX has enough digits for a fit on the columns `support`."""
        return self.condition(ridge, support) <= factors.MILD_CONDITION

    def condition(self, ridge: Floats, support: NDArray[np.bool_] | bool) -> float:
        """Return the condition of XᵀX + ridge on the columns `support`, or infinity."""
        among = self._with_references(np.full(self.n_features, support))
        factor = factors.by_cholesky(self.moments.whole(), self.fit_intercept, ridge, among=among)
        return factor.condition if factor else np.inf

    def balanced(self, factor: AnyFactor, coef: Floats, ridge: Floats) -> tuple[Floats, float]:
        """Return a ridge's `coef` without one known error, and the condition of what is left.

        Adding the same to all levels of a category only changes the intercept, so XᵀX hardly
        tells how much to add. The penalty does: Σ ridge·coef over those levels is zero.
        """
        usable = self.sizes > 0
        categories = [t for t in self._whole_categories(usable) if ridge[t][usable[t]].all()]
        for terms in categories:
            weights = (ridge * usable)[terms]
            coef[:, terms] -= (coef[:, terms] @ weights / weights.sum())[:, None] * usable[terms]
        if not categories or factor.condition <= factors.MILD_CONDITION:
            return coef, factor.condition
        if not isinstance(self.moments, Arrowhead):
            return coef, self.condition(ridge, usable)
        among = self._with_references(usable)
        rest = Eliminated.of(self.moments, self.fit_intercept, ridge, among).head
        return coef, np.inf if len(rest.dependent) else rest.condition

    def _whole_categories(self, support: NDArray[np.bool_]) -> list[slice]:
        """Return the categories whose levels in `support` add up to the intercept."""
        shares = self.moments.means.values[: self.n_features] * support
        every = category_terms(self.n_features, self.category_sizes if self.fit_intercept else ())
        return [terms for terms in every if shares[terms].sum() > 1 - 1e-12]

    def _with_references(self, support: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return `support` without the commonest level of each whole category."""
        shares, result = self.moments.means.values[: self.n_features] * support, support.copy()
        for terms in self._whole_categories(support):
            result[terms.start + shares[terms].argmax()] = False
        return result

    def by_coordinates(self, strengths: Strengths) -> tuple[Floats, bool]:
        """Return what coordinate descent finds, and whether that can be trusted."""
        lasso, coef = self.lasso(), np.zeros(self.cross.shape)
        settled = self.descend(lasso, strengths, coef)
        support = self.support(lasso, strengths, coef)
        del lasso
        return coef, settled and self.is_mild(strengths.l2, support)

    def descend(
        self, lasso: Lasso, strengths: Strengths, coef: Floats, tolerance: float = TOLERANCE
    ) -> bool:
        """Move each target's `coef` to its optimum, in place. Return whether all settled."""
        all_settled = True
        for k in range(len(coef)):
            coef[k], settled = lasso.solve(
                self.cross[k], self._norms[k], strengths, coef[k], tolerance
            )
            all_settled &= settled
        return all_settled

    def support(
        self, lasso: Lasso, strengths: Strengths, coef: Floats, tolerance: float = TOLERANCE
    ) -> NDArray[np.bool_]:
        """Mark the columns that any target uses. `coef` is (..., targets, features)."""
        each = lasso.support(self.cross, self._norms[:, None], strengths, coef, tolerance)
        return np.logical_or.reduce(each, axis=-2)

    def carries(self, penalty: Penalty) -> bool:
        """Tell whether XᵀX gives several digits of the fit, if it cannot be refined."""
        strengths = self.strengths(penalty)
        if not penalty.smooth:
            return self.by_coordinates(strengths)[1]
        return bool(factors.by_cholesky(self.moments.whole(), self.fit_intercept, strengths.l2))

    def by_active_set(self, active_set: ActiveSet, ridge: Floats, start: Floats) -> Floats:
        """Return the optimum, as well as the moments know it."""
        for _ in range(2):  # the first step's error is in proportion to its length
            start = start + active_set.step(start, self.downhill(start, ridge))
        return start

    def downhill(self, coef: Floats, ridge: Floats) -> Floats:
        """Return minus the gradient of the loss and the ridge."""
        if not isinstance(self.moments, Triangle):
            return self.cross - self.times(coef) - ridge * coef
        result = -ridge * coef
        for rows in self.moments.factor, self._uncentred[None]:  # residuals keep a factor's digits
            X, y = np.hsplit(rows, [self.n_features])
            result += (y.T - coef @ X.T) @ X
        return result

    def solve(self, penalty: Penalty) -> Solution:
        """Solve without going back to the rows."""
        strengths = self.strengths(penalty)
        if penalty.smooth:
            factor, coef = self.fit(strengths.l2)
            return self.solution(factor, *self.completed(coef), strengths.l2)
        coef, trusted = self.by_coordinates(strengths)
        if not trusted:
            active_set = as_active_set(self.factorise(strengths.l2)[0], strengths)
            coef = self.by_active_set(active_set, strengths.l2, coef)
            trusted = active_set.settled
        return self.lasso_solution(coef, strengths, trusted)

    def lasso_solution(self, coef: Floats, strengths: Strengths, settled: bool) -> Solution:
        """Return the solution for an optimum `coef` under a penalty that is not smooth."""
        theta, means = self.completed(coef)[0], self.moments.means
        explained = np.einsum("kj,kj->k", coef, self.cross + self.downhill(coef, strengths.l2))
        return Solution(
            Solver.NORMAL,
            theta,
            means.count,
            converged=settled,
            weight=means.weight,
            moments=self.moments,
            residual_squares=np.maximum(self.total_squares - explained, 0.0)
            + 2 * np.abs(coef) @ strengths.l1,
        )

    def completed(self, coef: Floats) -> tuple[Floats, Floats]:
        """Return θ and the residual sum of squares, with twice the ridge, for an optimum `coef`."""
        squares = np.maximum(self.total_squares - np.einsum("kj,kj->k", coef, self.cross), 0.0)
        return self.moments.means.with_intercept(coef, self.fit_intercept), squares

    def solution(
        self, factor: AnyFactor, theta: Floats, squares: Floats, ridge: Floats
    ) -> Solution:
        """Return the shortest of all the θ that predict as this one does."""
        p, means = self.n_features, self.moments.means
        shortest = factor.shortest(theta[:, :p])
        if self.fit_intercept:
            theta[:, p] += (theta[:, :p] - shortest) @ means.values[:p]
        theta[:, :p] = shortest
        gradient = self.downhill(shortest, ridge)
        return Solution(
            Solver.NORMAL,
            theta,
            means.count,
            weight=means.weight,
            moments=self.moments,
            aliased=factor.aliased(p),
            residual_squares=squares,
            gradient_norm=float(np.linalg.norm(gradient)) / means.weight,
        )

    @cached_property
    def _norms(self) -> Floats:
        return np.sqrt(self.total_squares)

    @cached_property
    def _unpenalised(self) -> tuple[factors.Factor, Floats]:
        return self._by_qr(np.zeros(self.n_features))

    def _by_qr(self, ridge: Floats) -> tuple[factors.Factor, Floats]:
        triangle = self.moments
        assert isinstance(triangle, Triangle)
        noise = triangle.noise if isinstance(triangle, Factored) else 0.0
        return factors.by_pivoted_qr(
            triangle.factor, triangle.means, self.fit_intercept, ridge, noise
        )

    @cached_property
    def _uncentred(self) -> Floats:
        """The row whose square the scatter matrix gains if there is no intercept."""
        means = self.moments.means
        return (
            np.zeros(len(means.shift))
            if self.fit_intercept
            else np.sqrt(means.weight) * means.values
        )
