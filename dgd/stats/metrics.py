"""The sums behind a model's scores."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.families.base import Family
from dgd.families.quantile import Quantile
from dgd.jit import kernel
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import predictors
from dgd.rows.reduction import require_rows
from dgd.stats.gradient import derivatives
from dgd.stats.means import Means


def r_squared(squared: Floats, variation: Floats) -> Floats:
    """Return the mean R² over targets, which are the last axis. A constant one scores 1 or 0."""
    unexplained = np.where(squared > 0, 1.0, 0.0)
    np.divide(squared, variation, out=unexplained, where=variation > 0)
    return 1 - unexplained.mean(axis=-1)


@dataclass
class Errors:
    """Weighted sums of the errors in the units of y, for each target."""

    means: Means
    variation: Floats  # Σ w·(y − mean)²
    squared: Floats
    absolute: Floats
    is_deviance: bool = False  # the squared error is the family's deviance

    @classmethod
    def zero(cls, n_targets: int, is_deviance: bool = False) -> Self:
        variation, squared, absolute = np.zeros((3, n_targets))
        return cls(Means.zero(n_targets), variation, squared, absolute, is_deviance)

    @property
    def count(self) -> int:
        return self.means.count

    def add(self, tile: Tile, theta: Floats) -> None:
        y, w = tile.active(tile.y), tile.active(tile.weights)
        shift = y[w.argmax()].copy()
        weight, sums = _sums(predictors(tile, theta), y, w, shift)
        if not np.isfinite(sums).all():
            tile.require_finite()
        self.merge(type(self)(Means(shift, sums[0], weight, len(tile)), *sums[1:]))

    def merge(self, other: Self) -> None:
        self.variation += other.variation + self.means.absorb(other.means) ** 2
        self.squared += other.squared
        self.absolute += other.absolute

    def scores(self) -> dict[str, float]:
        """Return R², RMSE, MAE and the deviance, averaged over targets as in scikit-learn."""
        require_rows(self.count)
        scores = {
            "r2": float(r_squared(self.squared, self.variation)),
            "rmse": float(np.sqrt(self.squared / self.means.weight).mean()),
            "mae": float(self.absolute.mean() / self.means.weight),
        }
        deviance = float(self.squared.mean() / self.means.weight)
        return scores | {"deviance": deviance} if self.is_deviance else scores


@dataclass
class QuantileErrors(Errors):
    """Errors, with the pinball loss of one target."""

    pinball: float = 0.0

    def add_rows(self, tile: Tile, theta: Floats, quantile: float) -> None:
        super().add(tile, theta)
        r = (tile.active(tile.y) - predictors(tile, theta))[:, 0]
        self.pinball += float(
            tile.active(tile.weights) @ np.maximum(quantile * r, (quantile - 1) * r)
        )

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.pinball += other.pinball

    def scores(self) -> dict[str, float]:
        return super().scores() | {"pinball_loss": self.pinball / self.means.weight}


@dataclass
class Averages:
    """Weighted sums of the loss, and of the family's measures of each row."""

    family: Family
    sums: Floats = field(default_factory=lambda: np.zeros(1))
    weight: float = 0.0
    count: int = 0

    def add(self, tile: Tile, theta: Floats) -> None:
        self.add_derivatives(tile, derivatives(tile, self.family, theta))

    def add_derivatives(self, tile: Tile, derived: Floats) -> None:
        w, y = tile.active(tile.weights), tile.active(tile.target(0))
        sums = [w @ values for values in (derived[0], *self.family.measures(derived[1], y))]
        self.merge(type(self)(self.family, np.array(sums), float(w.sum()), len(w)))

    def merge(self, other: Self) -> None:
        self.sums = self.sums + other.sums
        self.weight += other.weight
        self.count += other.count

    def scores(self) -> dict[str, float]:
        require_rows(self.count)
        loss, *measures = (self.sums / self.weight).tolist()
        return self.family.scores(loss, measures)


def scoring(family: Family, theta: Floats) -> Reduction[Any, Errors | Averages]:
    """Return the pass whose total has the `scores` of θ, and a `count` of rows."""
    if isinstance(family, Quantile):
        add = partial(QuantileErrors.add_rows, theta=theta, quantile=family.quantile)
        return Reduction("score", partial(QuantileErrors.zero, 1), add)
    if family.residual_loss:
        start = partial(Errors.zero, len(theta), family.constant_hessian)
        return Reduction("score", start, partial(_add, theta=theta))
    return Reduction("score", partial(Averages, family), partial(_add, theta=theta))


def _add(total: Any, tile: Tile, theta: Floats) -> None:
    """Call the total's own `add`, so that one by groups can take its place."""
    total.add(tile, theta)


@kernel
def _sums(predicted: Floats, y: Floats, w: Floats, shift: Floats) -> tuple[float, Floats]:
    sums = np.empty((4, y.shape[1]))
    weight = 0.0
    for i in range(len(w)):  # numba's own sum would import scipy's BLAS
        weight += w[i]
    for k in range(y.shape[1]):
        total = variation = squared = absolute = 0.0
        for i in range(len(y)):
            total += w[i] * (y[i, k] - shift[k])
            squared += w[i] * (predicted[i, k] - y[i, k]) ** 2
            absolute += w[i] * abs(predicted[i, k] - y[i, k])
        mean = shift[k] + total / weight
        for i in range(len(y)):
            variation += w[i] * (y[i, k] - mean) ** 2
        sums[0, k], sums[1, k] = total / weight, variation
        sums[2, k], sums[3, k] = squared, absolute
    return weight, sums
