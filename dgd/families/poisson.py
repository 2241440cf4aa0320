"""Half the Poisson deviance: eᵐ − y − y·(m − log y), for the margin m."""

import math
from typing import NamedTuple

from dgd.families.elementary import exp, log


class Poisson(NamedTuple):
    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        residual = exp(margin) - y
        return residual - y * (margin - log(y if y > 0 else 1.0)), residual

    def curvature(self, margin: float, y: float) -> float:
        return exp(margin)

    def escape(self, y: float) -> float:
        return 0.0 if y > 0 else -1.0

    def best_margin(self, mean: float) -> float:
        return math.log(mean) if mean > 0 else -math.inf

    def steepest(self, largest_y: float) -> float:
        return max(largest_y, 1.0)
