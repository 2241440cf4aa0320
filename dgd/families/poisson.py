"""The Poisson family with the log link."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from dgd.families.base import Family, explained
from dgd.families.elementary import exp, log
from dgd.rows import Floats


class PoissonLoss(NamedTuple):
    """Half the deviance: eᵐ − y − y·(m − log y), for the margin m."""

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        residual = exp(margin) - y
        return residual - y * (margin - log(y if y > 0 else 1.0)), residual

    def curvature(self, margin: float, y: float) -> float:
        return exp(margin)


class Poisson(Family):
    lowest_y, range_rule = 0.0, "counts cannot be negative"
    separation_message = (
        "Some rows whose counts are all zero are separable from the others by {terms}. "
        "Without a penalty the likelihood has no maximum. Use alpha > 0, or leave them out."
    )
    # Some databases raise where EXP leaves the range of a double.
    sql_mean = "CASE WHEN a > 709.782712893 THEN inf WHEN a < -745 THEN 0 ELSE EXP(a) END"
    loss = PoissonLoss()

    def link(self, mean: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(mean, 0.0))

    def mean(self, margins: Floats) -> Floats:
        return np.exp(margins)

    def expected_curvature(self, margin: float) -> float:
        return math.exp(margin)

    def largest_curvature(self, largest_y: float) -> float:
        return max(largest_y, 1.0)

    def separation_signs(self, y: Floats) -> Floats:
        return np.where(y > 0, 0.0, -1.0)

    def measures(self, slope: Floats, y: Floats) -> list[Floats]:
        y_log_y = xlogy(y, y)
        return [y, y_log_y, gammaln(y + 1)]

    def scores(self, loss: float, measures: list[float]) -> dict[str, float]:
        mean, y_log_y, _ = measures
        return {"d2": explained(loss, y_log_y - float(xlogy(mean, mean))), "deviance": 2 * loss}

    def log_likelihood(
        self, loss: float, measures: list[float], n_rows: int, log_weight: float
    ) -> float:
        y, y_log_y, log_factorial = measures
        return y_log_y - y - log_factorial - loss
