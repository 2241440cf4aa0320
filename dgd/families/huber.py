"""Huber's loss, with a scale that is fitted beside the coefficients (Owen, 2007)."""

from dataclasses import dataclass
from typing import NamedTuple

from dgd.families.base import Loss
from dgd.families.residuals import OfResiduals


class HuberLoss(NamedTuple):
    """½σ·(1 + H(r/σ)) for r = y − margin, where H(z) is z² up to |z| = ε, and linear beyond."""

    epsilon: float
    scale: float

    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        residual = y - margin
        z = min(max(residual / self.scale, -self.epsilon), self.epsilon)
        return 0.5 * self.scale * (1.0 - z * z) + z * residual, -z

    def curvature(self, margin: float, y: float) -> float:
        return (abs(y - margin) <= self.epsilon * self.scale) / self.scale


@dataclass(frozen=True)
class Huber(OfResiduals):
    """Rows more than `epsilon` times `scale` from the fit are outliers."""

    epsilon: float
    scale: float = 1.0
    fits_scale = True

    @property
    def loss(self) -> Loss:
        return HuberLoss(self.epsilon, self.scale)
