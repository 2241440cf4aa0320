"""Least squares, with any penalty, from moments alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dgd.rows.tile import Floats
from dgd.solvers.direct import factors
from dgd.solvers.direct.coordinate_descent import Lasso
from dgd.solvers.direct.elimination import Eliminated
from dgd.solvers.penalty import Penalty, Strengths
from dgd.solvers.solution import Solution
from dgd.stats.moments import Arrowhead, Moments, Scatter, Triangle

AnyFactor = factors.Factor | Eliminated


@dataclass(frozen=True)
class Equations:
    """(XᵀX + l2)·c = Xᵀy, where X and y are centred if there is an intercept."""

    moments: Scatter
    n_features: int
    fit_intercept: bool

    @cached_property
    def spread(self) -> Floats:
        return self.moments.means.spread(self.moments.squares)[: self.n_features]

    @cached_property
    def cross(self) -> Floats:
        """Xᵀy, one row per target."""
        moments, p = self.moments, self.n_features
        if isinstance(moments, Triangle):
            cross = moments.factor[:, p:].T @ moments.factor[:, :p]
        elif isinstance(moments, Arrowhead):
            h = moments.levels.start
            cross = np.vstack([moments.head.scatter[:h, h:], moments.cross[:, h:]]).T
        else:
            cross = moments.scatter[:p, p:].T
        return cross + self._uncentred[p:, None] * self._uncentred[:p]

    @cached_property
    def total_squares(self) -> Floats:
        """yᵀy."""
        return (self.moments.squares + self._uncentred**2)[self.n_features :]

    def strengths(self, penalty: Penalty) -> Strengths:
        return penalty.strengths(self.moments.means.weight, self.spread)

    def factorise(self, ridge: Floats) -> tuple[AnyFactor, Floats]:
        """The factor and a solution. Dependent columns are found as well as these moments can."""
        moments, factor = self.moments, None
        if isinstance(moments, Triangle):
            return factors.by_pivoted_qr(moments.factor, moments.means, self.fit_intercept, ridge)
        if isinstance(moments, Arrowhead):
            eliminated = Eliminated.of(moments, self.fit_intercept, ridge)
            return eliminated, eliminated.solve(self.cross)
        for pivoting in False, True:
            factor = factor or factors.by_cholesky(moments, self.fit_intercept, ridge, pivoting)
        assert factor is not None
        return factor, factor.solve(self.cross)

    def lasso(self) -> Lasso:
        moments, p = self.moments.whole(), self.n_features
        gram = moments.symmetric()[:p, :p]
        if not self.fit_intercept:
            gram += np.outer(self._uncentred[:p], self._uncentred[:p])
        return Lasso(
            gram, factors.column_sizes(moments.means, moments.squares, p, self.fit_intercept)[0]
        )

    def solve(self, penalty: Penalty) -> Solution:
        strengths = self.strengths(penalty)
        if penalty.smooth:
            factor, coef = self.factorise(strengths.l2)
            return self.solution(factor, *self.completed(coef), strengths.l2)
        lasso, means = self.lasso(), self.moments.means
        sides = zip(self.cross, np.sqrt(self.total_squares), strict=True)
        coefs, settled = zip(*(lasso.solve(b, size, strengths) for b, size in sides), strict=True)
        coef = np.array(coefs)
        theta, squares = self.completed(coef)
        return Solution(
            "normal",
            theta,
            means.count,
            converged=all(settled),
            weight=means.weight,
            moments=self.moments,
            residual_squares=squares + np.abs(coef) @ strengths.l1,
        )

    def completed(self, coef: Floats) -> tuple[Floats, Floats]:
        """For an optimum: θ, and the residual sum of squares with twice the ridge penalty."""
        squares = np.maximum(self.total_squares - np.einsum("kj,kj->k", coef, self.cross), 0.0)
        return self.moments.means.with_intercept(coef, self.fit_intercept), squares

    def solution(
        self, factor: AnyFactor, theta: Floats, squares: Floats, ridge: Floats
    ) -> Solution:
        """Of all the θ that predict as this one does, the shortest."""
        p, means = self.n_features, self.moments.means
        shortest = factor.shortest(theta[:, :p])
        theta[:, p] += self.fit_intercept * (theta[:, :p] - shortest) @ means.values[:p]
        theta[:, :p] = shortest
        gradient = self.times(shortest) + ridge * shortest - self.cross
        return Solution(
            "normal",
            theta,
            means.count,
            weight=means.weight,
            moments=self.moments,
            aliased=factor.aliased(p),
            residual_squares=squares,
            gradient_norm=float(np.linalg.norm(gradient)) / means.weight,
        )

    @cached_property
    def _uncentred(self) -> Floats:
        """The row whose square the scatter matrix gains if there is no intercept."""
        means = self.moments.means
        return np.sqrt(means.weight) * means.values * (not self.fit_intercept)

    def times(self, coef: Floats) -> Floats:
        """XᵀX·coef."""
        moments, p = self.moments, self.n_features
        if isinstance(moments, Triangle):
            product = coef @ moments.factor[:, :p].T @ moments.factor[:, :p]
        elif isinstance(moments, Arrowhead):
            h, weights = moments.levels.start, moments.weights
            head, levels, border = coef[:, :h], coef[:, h:], moments.cross[:, :h]
            within = weights * (levels - (levels @ weights)[:, None] / moments.means.weight)
            product = np.hstack(
                [_times(moments.head, head) + levels @ border, head @ border.T + within]
            )
        else:
            product = _times(moments, coef)
        return product + (coef @ self._uncentred[:p])[:, None] * self._uncentred[:p]


def _times(moments: Moments, coef: Floats) -> Floats:
    upper = moments.scatter[: coef.shape[1], : coef.shape[1]]
    return coef @ upper + coef @ upper.T - coef * upper.diagonal()
