"""log(1 + eᵐ) − y·m, for the margin m and y = 0 or 1."""

import math
from typing import NamedTuple

from dgd.families.elementary import exp, log1p


class Logistic(NamedTuple):
    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        sign = 1.0 - 2.0 * y
        wrong = sign * margin  # the log-odds of the other class
        small = exp(-abs(wrong))
        value = 0.5 * (wrong + abs(wrong)) + log1p(small)
        return value, sign * (1.0 if wrong > 0 else small) / (1.0 + small)

    def curvature(self, margin: float, y: float) -> float:
        small = exp(-abs(margin))
        return small / (1.0 + small) ** 2

    def escape(self, y: float) -> float:
        return 2.0 * y - 1.0

    def best_margin(self, mean: float) -> float:
        return math.log(mean / (1 - mean)) if 0 < mean < 1 else math.inf

    def steepest(self, largest_y: float) -> float:
        return 0.25
