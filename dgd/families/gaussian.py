"""The Gaussian family: least squares."""

from typing import Any, NamedTuple

import numpy as np

from dgd.families.base import Family
from dgd.rows import Floats


class SquaredLoss(NamedTuple):
    """½(margin − y)²."""

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        residual = margin - y
        return 0.5 * residual * residual, residual

    def curvature(self, margin: float, y: float) -> float:
        return 1.0


class Gaussian(Family):
    constant_hessian = identity_link = residual_loss = estimates_dispersion = cheap_loss = True
    loss = SquaredLoss()

    def link(self, mean: Any) -> Any:
        return mean

    def mean(self, margins: Floats) -> Floats:
        return margins

    def expected_curvature(self, margin: float) -> float:
        return 1.0

    def largest_curvature(self, largest_y: float) -> float:
        return 1.0

    def log_likelihood(
        self, loss: float, measures: list[float], n_rows: int, log_weight: float
    ) -> float:
        with np.errstate(divide="ignore"):
            return float(log_weight - n_rows * (np.log(4 * np.pi * loss / n_rows) + 1)) / 2
