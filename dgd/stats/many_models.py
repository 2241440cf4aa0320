"""The losses and gradients of many models of one family, from one read of each tile."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dgd.families.base import Family, Loss, curvature, value_and_slope
from dgd.jit import kernel
from dgd.rows import Array, Floats, Reduction, Tile
from dgd.stats.gradient import loss_and_y
from dgd.stats.slabs import slabs


@dataclass
class Gradients:
    """Weighted sums, with a column for each model."""

    loss: Floats
    curvature: Floats
    slope: Floats
    weight: float = 0.0

    @classmethod
    def reduction(cls, family: Family, thetas: Floats, centre: Floats) -> "Reduction[Gradients]":
        """Return the pass for `thetas`, which has a row for each model."""
        theta = np.ascontiguousarray(thetas.T)
        add = partial(cls.add, family=family, theta=theta, centre=centre)
        return Reduction("gradients", partial(cls.zero, theta.shape), add, theta.nbytes)

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape[1]), np.zeros(shape[1]), np.zeros(shape))

    def add(self, tile: Tile, family: Family, theta: Floats, centre: Floats) -> None:
        loss, y = loss_and_y(family, tile, 0)
        with np.errstate(over="ignore", invalid="ignore"):  # the line search steps back
            for slab in slabs(tile, centre, theta.shape[1]):
                values = slab.margins(theta)
                _to_residuals(loss, values, slab.tile.active(y), slab.w, self.loss, self.curvature)
                slab.add_rows(values, self.slope)
                self.weight += float(slab.w.sum())

    def merge(self, other: Self) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self.loss += other.loss
            self.curvature += other.curvature
            self.slope += other.slope
        self.weight += other.weight


@kernel
def _to_residuals(
    loss: Loss, values: Floats, y: Array, w: Floats, losses: Floats, curvatures: Floats
) -> None:
    """Replace each margin by w·loss′, and add w·loss and w·loss″ to each model's sums."""
    for i in range(len(y)):
        row, own, weight = values[i], y[i], w[i]
        for m in range(len(row)):
            value, slope = value_and_slope(loss, row[m], own)
            curvatures[m] += weight * curvature(loss, row[m], own)
            losses[m] += weight * value
            row[m] = weight * slope
