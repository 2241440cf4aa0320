"""The Tweedie families, whose variance is in proportion to meanᵖ. Gamma is that of p = 2.

Their curvature is its mean over y. That makes Newton's method Fisher's scoring, which also suits
the powers whose loss is not convex, and gives the standard errors of R.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, xlogy

from dgd.families.base import Family, Loss, curvature, explained, value_and_slope
from dgd.families.elementary import exp, log
from dgd.families.gaussian import Gaussian, SquaredLoss
from dgd.families.poisson import Poisson, PoissonLoss
from dgd.rows import Floats

_TINY = float(np.finfo(np.float64).tiny)
_LEAST_CURVED = 0.01  # of a row's expected curvature


class GammaLoss(NamedTuple):
    """Half the deviance: y/μ − 1 − log(y/μ), for μ = exp(margin)."""

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        ratio = y * exp(-margin)
        return (ratio - 1.0) + (margin - log(y)), 1.0 - ratio

    def curvature(self, margin: float, y: float) -> float:
        return 1.0


class TweedieLoss(NamedTuple):
    """Half the deviance: yᵇ/(ab) − y·μᵃ/a + μᵇ/b, for a = 1 − p, b = 2 − p and μ = exp(margin)."""

    power: float

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        a, b = 1.0 - self.power, 2.0 - self.power
        first, second = y * exp(a * margin), exp(b * margin)
        own = exp(b * log(y if y > 0 else 1.0)) if y > 0 else y * y * (self.power == 0)
        return own / (a * b) - first / a + second / b, second - first

    def curvature(self, margin: float, y: float) -> float:
        return exp((2.0 - self.power) * margin)


class OfTheMean(NamedTuple):
    """A loss of log μ as one of μ itself. It is infinite unless μ is above 0."""

    inner: Any

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        mean = max(margin, _TINY)
        value, slope = value_and_slope(self.inner, log(mean), y)
        return value if margin > 0 else math.inf, slope / mean

    def curvature(self, margin: float, y: float) -> float:
        mean = max(margin, _TINY)
        return curvature(self.inner, log(mean), y) / (mean * mean)


@dataclass(frozen=True)
class Tweedie(Family):
    """`power` is at most 0, or at least 1."""

    power: float
    identity_link: bool = False
    estimates_dispersion = True

    @cached_property
    def loss(self) -> Loss:
        if self.identity_link and not self.power:
            return SquaredLoss()
        limits: dict[float, Loss] = {1.0: PoissonLoss(), 2.0: GammaLoss()}
        own = limits.get(self.power, TweedieLoss(self.power))
        return OfTheMean(own) if self.identity_link else own

    @property
    def curves_as_expected(self) -> bool:  # type: ignore[override]
        # Under the identity link, the observed curvature changes too fast to judge a step by.
        return self.identity_link or self.power == 1

    @property
    def is_convex(self) -> bool:  # type: ignore[override]
        return self.power in (0, 1) if self.identity_link else 1 <= self.power <= 2

    @cached_property
    def lowest_y(self) -> float:  # type: ignore[override]
        return _TINY if self.power >= 2 else 0.0 if self.power >= 1 else -math.inf

    @cached_property
    def range_rule(self) -> str:  # type: ignore[override]
        name = "Gamma model" if self.power == 2 else f"Tweedie model of power {self.power:g}"
        return f"a {name} needs y {'above 0' if self.power >= 2 else 'from 0'}"

    @cached_property
    def separation_message(self) -> str:  # type: ignore[override]
        has_zeros = 1 <= self.power < 2 and not self.identity_link
        return Poisson.separation_message.replace("counts", "values") if has_zeros else ""

    @cached_property
    def sql_mean(self) -> str:  # type: ignore[override]
        return self._linked.sql_mean

    def link(self, mean: Any) -> Any:
        return np.where((mean > 0) | (not self.power), self._linked.link(mean), -np.inf)[()]

    def mean(self, margins: Floats) -> Floats:
        return self._linked.mean(margins)

    def expected_curvature(self, margin: float) -> float:
        if self.identity_link:
            return margin**-self.power if self.power else 1.0
        return math.exp((2 - self.power) * margin)

    def observed_curvature(self, slope: Floats, expected: Floats) -> Floats:
        if self.curves_as_expected:
            return expected
        with np.errstate(all="ignore"):  # a step that overflows is taken back
            return np.maximum(expected + (1 - self.power) * slope, _LEAST_CURVED * expected)

    def largest_curvature(self, largest_y: float) -> float:
        return max(largest_y, 1.0) ** max(2 - self.power, 1) if self.power else 1.0

    def separation_signs(self, y: Floats) -> Floats:
        return np.where(y > 0, 0.0, -1.0)

    def measures(self, slope: Floats, y: Floats) -> list[Floats]:
        return [y, self._own_part(y), np.ones(len(y))]

    def scores(self, loss: float, measures: list[float]) -> dict[str, float]:
        mean, own, _ = measures
        null_loss = own - float(self._own_part(np.array(mean)))
        return {"d2": explained(loss, null_loss), "deviance": 2 * loss}

    def log_likelihood(
        self, loss: float, measures: list[float], n_rows: int, log_weight: float
    ) -> float:
        """Return R's for the normal and the Gamma distribution. Others have no closed form."""
        if not self.power:
            return Gaussian().log_likelihood(loss, measures, n_rows, log_weight)
        if self.power != 2 or loss <= 0:
            return math.nan
        _, minus_log_y, weight = measures
        shape = weight / (2 * loss)
        return weight * float(shape * math.log(shape) - shape - gammaln(shape) - 0.5) + minus_log_y

    @property
    def _linked(self) -> Family:
        """A family that has the same link."""
        return Gaussian() if self.identity_link else Poisson()

    def _own_part(self, y: Floats) -> Floats:
        """Return the part of the loss that is not linear in y."""
        if self.power in (0, 1, 2):
            return -np.log(y) if self.power == 2 else xlogy(y, y) if self.power else y**2 / 2
        return np.maximum(y, 0) ** (2 - self.power) / ((1 - self.power) * (2 - self.power))
