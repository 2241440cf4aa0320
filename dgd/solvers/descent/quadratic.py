"""Least squares as a quadratic in the coefficients alone, and what a gradient says of the error."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dgd.rows import Floats
from dgd.solvers.descent.preconditioner import Preconditioner
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings
from dgd.stats.means import EPSILON
from dgd.stats.moments import DiagonalMoments
from dgd.storage.records import record

SLACK = 100  # the error in the margins is at most this many times `tol`
HIDDEN = 1e-12  # the least curvature that is allowed for, where none is known
_ROUNDING_FLOOR = 1e-11  # of the target's spread: whitening magnifies rounding error up to this


@record(
    "Quadratic",
    "preconditioner ridge weight n_rows x_mean mean_rounding y_mean first_loss "
    "weakest condition typical",
)
@dataclass(frozen=True)
class Quadratic:
    """loss(c) = first_loss + first_gradient·c + ½·cᵀHc, with the intercept always at its best."""

    preconditioner: Preconditioner
    ridge: Floats  # against the mean loss
    weight: float
    n_rows: int
    x_mean: Floats
    mean_rounding: Floats  # of the dense columns
    y_mean: Floats
    first_loss: Floats  # at zero coefficients, for each target
    weakest: float  # the least curvature in whitened coordinates, or 0 if that is unknown
    condition: float  # of the dense columns, if they are whitened exactly; else 1
    typical: bool  # no few rows dominate a dense column

    @classmethod
    def of(
        cls,
        objective: Objective,
        diagonal: DiagonalMoments,
        preconditioner: Preconditioner,
        ridge: Floats,
        findings: tuple[float, float, bool],
    ) -> Self:
        means, p, d = diagonal.means, objective.n_features, objective.schema.n_dense
        x_mean = preconditioner.centre if objective.fit_intercept else means.values[:p]
        y_mean, rounding = means.shift[p:] + means.remainder[p:], means.shift[:d] - x_mean[:d]
        loss = 0.5 * np.maximum(diagonal.squares[p:], 0) / means.weight
        loss += 0 if objective.fit_intercept else 0.5 * y_mean**2
        centres = x_mean, rounding + means.remainder[:d], y_mean
        return cls(preconditioner, ridge, means.weight, means.count, *centres, loss, *findings)

    def first_gradient(self, objective: Objective, diagonal: DiagonalMoments) -> Floats:
        """Return the gradient at zero coefficients."""
        gradient = diagonal.cross / -self.weight
        if not objective.fit_intercept:
            gradient -= np.outer(self.y_mean, self.x_mean)
        return gradient

    def size(self, gradient: Floats) -> Floats:
        """Return the gradient's norm in whitened coordinates, for each target."""
        return norms(self.preconditioner.whiten(gradient))

    def error(self, gradient: Floats, weakest: float) -> Floats:
        """Bound the root mean square of what a step to the optimum would do to the margins.

        That is √(gᵀH⁻¹g). H is at least the ridge, and at least `weakest` once it is whitened.
        """
        bound = (
            self.size(gradient) / np.sqrt(weakest) if weakest else np.full(len(gradient), np.inf)
        )
        if self.ridge.all():
            return np.minimum(
                bound, np.sqrt(np.einsum("kj,kj->k", gradient / self.ridge, gradient))
            )
        return bound

    def times(self, objective: Objective, direction: Floats, rows: range | None = None) -> Floats:
        """Return H·direction in one pass, or the share of it that comes from `rows`."""
        if rows is not None and not objective.fit_intercept:
            intercept, centre = np.zeros(len(direction)), np.zeros_like(self.x_mean)
        else:
            rounding = self.mean_rounding
            intercept, centre = -direction[:, : len(rounding)] @ rounding, self.x_mean
        total = objective.gram_product(direction, centre, rows, intercept)
        product = direction * self.ridge
        product *= total.weight
        product += total.slope[:, :-1]
        product /= self.weight
        if rows is None and not objective.fit_intercept:
            product += (direction @ self.x_mean)[:, None] * self.x_mean
        return product

    def with_intercept(self, objective: Objective, coef: Floats) -> Floats:
        """Return θ: the best intercept puts the fit through the means."""
        best = self.y_mean - coef @ self.x_mean
        return np.column_stack([coef, best if objective.fit_intercept else np.zeros(len(coef))])

    def measure(self, objective: Objective, coef: Floats) -> tuple[Floats, Floats]:
        """Return the loss and the gradient from the rows, in one pass of twice the precision."""
        total = replace(objective, precise=True).gradient(self.with_intercept(objective, coef))
        loss, slope = total.loss / self.weight, total.slope / self.weight
        offset = slope[:, -1] * objective.fit_intercept  # by which rounding misses the intercept
        loss += 0.5 * (coef**2 @ self.ridge - offset**2)
        return loss, slope[:, :-1] - offset[:, None] * self.x_mean + self.ridge * coef


def norms(rows: Floats) -> Floats:
    """Return the length of each row, without a copy of them."""
    return np.sqrt(np.einsum("...j,...j->...", rows, rows))


def needs_precision(condition: float, settings: Settings) -> bool:
    """Tell whether columns of this condition magnify a gradient's rounding beyond `tol`."""
    return bool(settings.tol and SLACK * EPSILON * np.sqrt(condition) > max(settings.tol, 1e-9))


def allowance(settings: Settings, loss: Floats, first_size: Floats, first_loss: Floats) -> Floats:
    """Return how large a whitened gradient may be, within `tol`.

    Targets are the last axis; "first" is at zero coefficients. Full-batch descent is held to a
    share of the first gradient. Stochastic descent is held to a share of the residual, which
    puts its loss within about tol² of the optimum.
    """
    if settings.stochastic:
        scale = np.sqrt(2 * (np.maximum(loss, 0) + 1e-8 * first_loss))
    else:
        scale = first_size
    return np.maximum(settings.tol * scale, _ROUNDING_FLOOR * np.sqrt(2 * first_loss))


def distance(size: Floats, allowed: Floats) -> Floats:
    """Return a size in units of what is allowed, for the target that is furthest off."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(size == 0, 0.0, size / allowed).max(axis=-1)
