"""The binomial family with the logit link: logistic regression on two classes."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads `special` on first use

from dgd.families.base import Family, explained
from dgd.families.elementary import exp, log1p
from dgd.rows import Floats


class LogisticLoss(NamedTuple):
    """log(1 + eᵐ) − y·m, for the margin m and y = 0 or 1."""

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        sign = 1.0 - 2.0 * y
        wrong = sign * margin  # the log-odds of the other class
        small = exp(-abs(wrong))
        value = 0.5 * (wrong + abs(wrong)) + log1p(small)
        return value, sign * (1.0 if wrong > 0 else small) / (1.0 + small)

    def curvature(self, margin: float, y: float) -> float:
        small = exp(-abs(margin))
        return small / (1.0 + small) ** 2


class Binomial(Family):
    has_classes = True
    separation_message = (
        "The classes are separable, wholly or in some rows, by {terms}. Without a penalty the "
        "likelihood has no maximum. Use alpha > 0, or leave out those columns or rows."
    )
    # Some databases raise where EXP leaves the range of a double.
    sql_mean = "CASE WHEN a > 40 THEN 1 WHEN a < -709 THEN 0 ELSE 1 / (1 + EXP(-a)) END"
    loss = LogisticLoss()

    def link(self, mean: Any) -> Any:
        return scipy.special.logit(mean)

    def mean(self, margins: Floats) -> Floats:
        return scipy.special.expit(margins)

    def expected_curvature(self, margin: float) -> float:
        return self.loss.curvature(margin, 0.0)

    def largest_curvature(self, largest_y: float) -> float:
        return 0.25

    def separation_signs(self, y: Floats) -> Floats:
        return 2 * y - 1

    def measures(self, slope: Floats, y: Floats) -> list[Floats]:
        right = np.where(y == 1, slope > -0.5, slope <= 0.5)
        return [y, right]

    def scores(self, loss: float, measures: list[float]) -> dict[str, float]:
        share, accuracy = measures
        entropy = float(scipy.special.entr([share, max(1 - share, 0)]).sum())
        d2 = explained(loss, entropy)
        return {"accuracy": accuracy, "log_loss": loss, "d2": d2, "deviance": 2 * loss}

    def log_likelihood(
        self, loss: float, measures: list[float], n_rows: int, log_weight: float
    ) -> float:
        return -loss
