"""Σ l1·|c| + ½·l2·c² over the coefficients. The intercept is never penalised."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dgd.errors import is_number, require
from dgd.rows import Floats


@dataclass(frozen=True)
class Strengths:
    """Each coefficient's penalty, as it is added to the sum of the rows' losses."""

    l1: Floats
    l2: Floats
    positive: bool = False

    def value(self, coef: Floats) -> float:
        ridge = 0.5 * np.einsum("kj,kj,j->", coef, coef, self.l2)
        return float(ridge + np.einsum("kj,j->", np.abs(coef), self.l1))


@dataclass(frozen=True)
class Penalty:
    """An elastic net, and optionally the constraint that no coefficient is negative."""

    l1: float = 0.0
    l2: float = 0.0
    on_mean: bool = False  # it is added to the mean of the losses, not to their sum
    standardize: bool = False  # it is on the coefficients of standardised columns
    positive: bool = False

    def with_strength(self, alpha: Any, l1_ratio: Any) -> Self:
        """Return the penalty alpha·(l1_ratio·‖c‖₁ + ½·(1 − l1_ratio)·‖c‖²), after checking both."""
        valid = is_number(alpha) and 0 <= alpha < math.inf
        require(valid, "alpha", "one finite number from 0", alpha)
        require(is_number(l1_ratio) and 0 <= l1_ratio <= 1, "l1_ratio", "from 0 to 1", l1_ratio)
        return replace(self, l1=float(alpha * l1_ratio), l2=float(alpha * (1 - l1_ratio)))

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2 or self.positive)

    @property
    def smooth(self) -> bool:
        return not (self.l1 or self.positive)

    def strengths(self, weight: float, spread: Floats, per: float = 1.0) -> Strengths:
        """Return the strengths for rows of this total weight and these deviations, over `per`."""
        factor = (weight if self.on_mean else 1.0) / per
        l1, l2 = (_repeated(factor * each, len(spread)) for each in (self.l1, self.l2))
        if self.standardize:
            size = np.where(spread > 0, spread, 1.0)
            l1 = l1 * size if self.l1 else l1
            l2 = np.multiply(np.square(size, out=size), l2, out=size) if self.l2 else l2
        return Strengths(l1, l2, self.positive)


def _repeated(value: float, count: int) -> Floats:
    """Return a read-only array of one value, which takes no memory."""
    return np.ndarray(count, buffer=np.float64(value).tobytes(), strides=0)
