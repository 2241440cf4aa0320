"""½(margin − y)²."""

from typing import NamedTuple


class Squared(NamedTuple):
    def value_and_slope(self, margin: float, y: float) -> tuple[float, float]:
        residual = margin - y
        return 0.5 * residual * residual, residual
