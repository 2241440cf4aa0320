"""The sums behind a model's scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.families.base import Loss
from dgd.jit import kernel
from dgd.rows.products import margins
from dgd.rows.reduction import Reduction
from dgd.rows.tile import Floats, Tile
from dgd.stats.curvature import derivatives
from dgd.stats.means import Means

Measures = Callable[[Floats, Floats], list[Floats]]  # of each row, from its loss's slope and its y


def r_squared(squared: Floats, variation: Floats) -> Floats:
    """The mean over targets, which are the last axis. A constant target scores 1 or 0."""
    unexplained = np.where(squared > 0, 1.0, 0.0)
    np.divide(squared, variation, out=unexplained, where=variation > 0)
    return 1 - unexplained.mean(axis=-1)


@dataclass
class Errors:
    """Weighted sums per target."""

    means: Means
    variation: Floats  # Σ w·(y − mean)²
    squared: Floats
    absolute: Floats

    @classmethod
    def zero(cls, n_targets: int) -> Self:
        return cls(Means.zero(n_targets), *np.zeros((3, n_targets)))

    @classmethod
    def reduction(cls, theta: Floats) -> Reduction[Self]:
        return Reduction("score", partial(cls.zero, len(theta)), partial(cls.add, theta=theta))

    @property
    def count(self) -> int:
        return self.means.count

    def add(self, tile: Tile, theta: Floats) -> None:
        y, w = tile.active(tile.y), tile.active(tile.weights)
        shift = y[w.argmax()].copy()
        weight, sums = _sums(margins(tile, theta), y, w, shift)
        if not np.isfinite(sums).all():
            tile.require_finite()
        self.merge(type(self)(Means(shift, sums[0], weight, len(tile)), *sums[1:]))

    def merge(self, other: Self) -> None:
        self.variation += other.variation + self.means.absorb(other.means) ** 2
        self.squared += other.squared
        self.absolute += other.absolute

    def scores(self) -> dict[str, float]:
        """R², RMSE and MAE, averaged over targets as in scikit-learn."""
        return {
            "r2": float(r_squared(self.squared, self.variation)),
            "rmse": float(np.sqrt(self.squared / self.means.weight).mean()),
            "mae": float(self.absolute.mean() / self.means.weight),
        }


@dataclass
class Averages:
    """Weighted sums of the loss, and of other measures of each row."""

    sums: Any = 0.0
    weight: float = 0.0
    count: int = 0

    @property
    def means(self) -> list[float]:
        return (self.sums / self.weight).tolist()

    def add(self, tile: Tile, loss: Loss, theta: Floats, measures: Measures) -> None:
        self.add_rows(tile, derivatives(tile, loss, theta), measures)

    def add_rows(self, tile: Tile, derived: Floats, measures: Measures) -> None:
        w, y = tile.active(tile.weights), tile.active(tile.target(0))
        sums = np.array([w @ values for values in (derived[0], *measures(derived[1], y))])
        self.merge(type(self)(sums, float(w.sum()), len(w)))

    def merge(self, other: Self) -> None:
        self.sums = self.sums + other.sums
        self.weight += other.weight
        self.count += other.count


@kernel
def _sums(predicted: Floats, y: Floats, w: Floats, shift: Floats) -> tuple[float, Floats]:
    sums = np.empty((4, y.shape[1]))
    weight = w.sum()
    for k in range(y.shape[1]):
        total = variation = squared = absolute = 0.0
        for i in range(len(y)):
            total += w[i] * (y[i, k] - shift[k])
            squared += w[i] * (predicted[i, k] - y[i, k]) ** 2
            absolute += w[i] * abs(predicted[i, k] - y[i, k])
        mean = shift[k] + total / weight
        for i in range(len(y)):
            variation += w[i] * (y[i, k] - mean) ** 2
        sums[0, k], sums[1, k], sums[2, k], sums[3, k] = (
            total / weight,
            variation,
            squared,
            absolute,
        )
    return weight, sums
