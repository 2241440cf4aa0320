"""Least squares as a quadratic in the coefficients alone, known from its column statistics."""

import numpy as np

from dgd.rows import Floats
from dgd.rows.reduction import require_rows
from dgd.solvers.descent.preconditioner import Preconditioner
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.stats.columns import ColumnStatistics


class Quadratic:
    """loss(c) = first_loss + first_gradient·c + ½·cᵀHc, with the intercept always at its best.

    `ridge`, against the sum of the losses, takes the place of the objective's penalty.
    """

    def __init__(
        self, objective: Objective, statistics: ColumnStatistics, ridge: Floats | None = None
    ) -> None:
        self.objective = objective
        p = objective.n_features
        diagonal, means = statistics.diagonal, statistics.diagonal.means
        require_rows(means.count)
        self.spread = means.spread(diagonal.squares)[:p]
        if ridge is None:
            ridge = objective.penalty.strengths(means.weight, self.spread).l2
        self.ridge = ridge / means.weight
        schema = objective.schema if objective.penalty.smooth else None
        self.preconditioner = Preconditioner.of(
            statistics, objective.fit_intercept, self.ridge, schema
        )
        self.means = means
        self.weight, self.n_rows = means.weight, means.count
        self.x_mean, self.y_mean = means.values[:p], means.values[p:]
        self._mean_rounding = (means.shift - means.values + means.remainder)[:p]
        self.first_gradient = -diagonal.cross / means.weight
        self.first_loss = 0.5 * np.maximum(diagonal.squares[p:], 0) / means.weight
        if not objective.fit_intercept:
            self.first_gradient -= self.y_mean[:, None] * self.x_mean
            self.first_loss += 0.5 * self.y_mean**2
        self.first_size = self.size(self.first_gradient)

    def size(self, gradient: Floats) -> Floats:
        """Return the gradient's norm in whitened coordinates, for each target."""
        return np.linalg.norm(self.preconditioner.whiten(gradient), axis=-1)

    def times(self, direction: Floats, rows: range | None = None) -> Floats:
        """Return H·direction in one pass, or the share of it that comes from `rows`."""
        if rows is not None and not self.objective.fit_intercept:
            intercept, centre = np.zeros(len(direction)), np.zeros_like(self.x_mean)
        else:
            intercept, centre = -direction @ self._mean_rounding, self.x_mean
        total = self.objective.gram_product(np.column_stack([direction, intercept]), centre, rows)
        product = (total.slope[:, :-1] + total.weight * self.ridge * direction) / self.weight
        if rows is None and not self.objective.fit_intercept:
            product += (direction @ self.x_mean)[:, None] * self.x_mean
        return product


_ROUNDING_FLOOR = 1e-11  # of the target's spread: whitening magnifies rounding error up to this


def distance(
    settings: Settings, gradient: Floats, loss: Floats, first_gradient: Floats, first_loss: Floats
) -> Floats:
    """Return the gradient's size in units of the tolerance, for the target that is furthest off.

    Targets are the last axis; "first" is at zero coefficients. Full-batch descent is held to a
    share of the first gradient. Stochastic descent is held to a share of the residual, which
    puts its loss within about tol² of the optimum.
    """
    if settings.stochastic:
        scale = np.sqrt(2 * (np.maximum(loss, 0) + 1e-8 * first_loss))
    else:
        scale = first_gradient
    allowed = np.maximum(settings.tol * scale, _ROUNDING_FLOOR * np.sqrt(2 * first_loss))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(gradient == 0, 0.0, gradient / allowed).max(axis=-1)
