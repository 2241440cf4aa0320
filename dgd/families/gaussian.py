"""½(margin − y)²."""

from typing import NamedTuple


class Squared(NamedTuple):
    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        residual = margin - y
        return 0.5 * residual * residual, residual

    def curvature(self, margin: float, y: float) -> float:
        return 1.0

    def escape(self, y: float) -> float:
        return 0.0

    def best_margin(self, mean: float) -> float:
        return mean

    def steepest(self, largest_y: float) -> float:
        return 1.0
