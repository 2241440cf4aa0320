"""What the families share that are a loss of the residuals, and no distribution of y."""

import math
from typing import Any

from dgd.families.base import Family
from dgd.rows import Floats


class OfResiduals(Family):
    identity_link = residual_loss = estimates_dispersion = True
    is_distribution = False

    def link(self, mean: Any) -> Any:
        return mean

    def mean(self, margins: Floats) -> Floats:
        return margins

    def expected_curvature(self, margin: float) -> float:
        return math.nan  # it depends on the distribution

    def largest_curvature(self, largest_y: float) -> float:
        return math.inf

    def log_likelihood(
        self, loss: float, measures: list[float], n_rows: int, log_weight: float
    ) -> float:
        return math.nan
