"""Quantile regression: the pinball loss of Koenker and Bassett."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dgd.families.base import Loss
from dgd.families.elementary import exp
from dgd.families.residuals import OfResiduals

_ROOT_OF_TWO_PI = math.sqrt(2 * math.pi)
_ON_THE_PLANE = 1e-7  # in bandwidths. The sign of a smaller residual is rounding error


class PinballLoss(NamedTuple):
    """max(τ·r, (τ − 1)·r), for r = y − margin.

    The mean of its curvature is the density of r at 0, which a normal kernel estimates.
    """

    quantile: float
    bandwidth: float
    pooled: bool  # every slope has the size √(τ·(1 − τ)) that the model expects of it

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        tau, residual = self.quantile, y - margin
        slope = 1.0 - tau if residual <= _ON_THE_PLANE * self.bandwidth else -tau
        expected = math.copysign(math.sqrt(tau * (1.0 - tau)), slope)
        return max(tau * residual, (tau - 1.0) * residual), expected if self.pooled else slope

    def curvature(self, margin: float, y: float) -> float:
        z = min(abs(y - margin) / self.bandwidth, 30.0)
        return exp(-0.5 * z * z) / (_ROOT_OF_TWO_PI * self.bandwidth)


@dataclass(frozen=True)
class Quantile(OfResiduals):
    """Only standard errors need `bandwidth` and `pooled`."""

    quantile: float
    bandwidth: float = 1.0
    pooled: bool = False
    piecewise_linear = True

    @property
    def loss(self) -> Loss:
        return PinballLoss(self.quantile, self.bandwidth, self.pooled)
