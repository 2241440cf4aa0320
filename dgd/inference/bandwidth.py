"""What the curvature of a robust loss depends on: a kernel's bandwidth, or the fitted scale."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import ndtri

from dgd.errors import DataError
from dgd.families.huber import Huber
from dgd.families.quantile import Quantile
from dgd.fitting.model import FittedModel
from dgd.inference.request import Request
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import margins
from dgd.rows.reduction import require_rows
from dgd.solvers.objective import Objective
from dgd.stats.distribution import MOST_BINS, Sketch
from dgd.stats.moments import DiagonalMoments

_NO_SPREAD = 1e-9  # of the residuals, as a share of y's


def with_curvature(objective: Objective, model: FittedModel, request: Request) -> Objective:
    """Return the objective with the loss that standard errors take. A quantile's needs a pass."""
    family = objective.family
    if isinstance(family, Huber):
        family = replace(family, scale=model.solution.chosen["scale_"])
    elif isinstance(family, Quantile):
        add = partial(Residuals.add, theta=model.theta)
        found = objective.reduce(Reduction("residuals", Residuals, add, 24 * MOST_BINS))
        require_rows(found.moments.means.count)
        n = found.weight if request.frequency else found.moments.means.count
        width = found.spread() * hall_sheather(family.quantile, n)
        family = replace(family, bandwidth=width, pooled=not request.clustered)
    return replace(objective, family=family)


def hall_sheather(tau: float, n: float) -> float:
    """Return the bandwidth for normal residuals of deviation 1, as quantreg finds it."""
    z = float(ndtri(tau))
    shape = 1.5 * math.exp(-z * z) / (2 * math.pi) / (2 * z * z + 1)
    half = (ndtri(0.975) ** 2 * shape / n) ** (1 / 3)
    while half >= min(tau, 1 - tau):
        half /= 2
    return float(ndtri(tau + half) - ndtri(tau - half))


@dataclass
class Residuals:
    """The distribution of the residuals, in which every row counts once."""

    sketch: Sketch = field(default_factory=Sketch)
    moments: DiagonalMoments = field(default_factory=lambda: DiagonalMoments.zero(1, 1))
    weight: float = 0.0

    def add(self, tile: Tile, theta: Floats) -> None:
        r, w = tile.active(tile.y) - margins(tile, theta), tile.active(tile.weights)
        if not np.isfinite(r).all():
            tile.require_finite()
        self.sketch.add(r[:, 0], w)
        self.moments.add(replace(tile.with_features(tile.schema, r), weight=None))
        self.weight += float(w.sum())

    def merge(self, other: Self) -> None:
        self.sketch.merge(other.sketch)
        self.moments.merge(other.moments)
        self.weight += other.weight

    def spread(self) -> float:
        """Return the standard deviation, or what the quartiles suggest if that is less."""
        means = self.moments.means
        deviation, of_y = np.sqrt(self.moments.squares / max(means.count - 1, 1))
        low, high = self.sketch.quantiles(np.array([0.25, 0.75]))
        spread = float(min(deviation, (high - low) / 1.34))
        if spread <= _NO_SPREAD * of_y or not of_y:
            raise DataError(
                "Half of the rows or more have the same residual, so it has no density, which the "
                "standard errors of a quantile need. For counts, add uniform noise to y first."
            )
        return spread
