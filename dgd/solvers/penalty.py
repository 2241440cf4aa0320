"""Σ l1·|c| + ½·l2·c² over the coefficients. The intercept is never penalised."""

from dataclasses import dataclass

import numpy as np

from dgd.rows.tile import Floats


@dataclass(frozen=True)
class Strengths:
    """Each coefficient's penalty, as it is added to the sum of the rows' losses."""

    l1: Floats
    l2: Floats
    positive: bool = False

    def value(self, coef: Floats) -> float:
        return float(np.sum(np.abs(coef) @ self.l1 + 0.5 * coef**2 @ self.l2))


@dataclass(frozen=True)
class Penalty:
    l1: float = 0.0
    l2: float = 0.0
    on_mean: bool = False  # it is added to the mean of the losses, not to their sum
    standardize: bool = False  # it is on the coefficients of standardised columns
    positive: bool = False

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2 or self.positive)

    @property
    def smooth(self) -> bool:
        return not (self.l1 or self.positive)

    def strengths(self, weight: float, spread: Floats) -> Strengths:
        """For rows of this total weight, whose columns have these standard deviations."""
        size = np.where(spread > 0, spread, 1.0) if self.standardize else np.ones(len(spread))
        factor = weight if self.on_mean else 1.0
        return Strengths(factor * self.l1 * size, factor * self.l2 * size**2, self.positive)
