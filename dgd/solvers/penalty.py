"""Σ l1·|c| + ½·l2·c² over the coefficients, within bounds. The intercept has neither."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.errors import is_number, require
from dgd.rows import Floats


@dataclass(frozen=True, eq=False)
class Box:
    """The lowest and the highest value of each coefficient, or of all."""

    low: Any = -math.inf
    high: Any = math.inf

    @cached_property
    def binds(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def clipped(self, coef: Floats) -> Floats:
        """Overwrite `coef` by the nearest values within the bounds."""
        return np.clip(coef, self.low, self.high, out=coef) if self.binds else coef

    def scaled(self, sizes: Floats) -> "Box":
        """Return the bounds for columns that are divided by `sizes`. A size of 0 fixes one at 0."""
        with np.errstate(invalid="ignore"):
            return Box(*(np.where(sizes > 0, end * sizes, 0.0) for end in (self.low, self.high)))

    def unscaled(self, coef: Floats, scaled: "Box", units: Floats) -> Floats:
        """Return coef·units, and exactly the bound where `coef` is at that of `scaled`."""
        result = coef * units
        if self.binds:
            np.copyto(result, self.low, where=(coef == scaled.low) & (units > 0))
            np.copyto(result, self.high, where=(coef == scaled.high) & (units > 0))
        return self.clipped(result)


UNBOUNDED = Box()


@dataclass(frozen=True)
class Strengths:
    """Each coefficient's penalty, as it is added to the sum of the rows' losses."""

    l1: Floats
    l2: Floats
    box: Box = UNBOUNDED

    def value(self, coef: Floats) -> float:
        ridge = 0.5 * np.einsum("kj,kj,j->", coef, coef, self.l2)
        return float(ridge + np.einsum("kj,j->", np.abs(coef), self.l1))

    def at_kink(self, coef: Floats) -> NDArray[np.bool_]:
        """Mark the coefficients that are at a bound, or at the corner of their L1 penalty."""
        return ((coef == 0) & (self.l1 > 0)) | (coef <= self.box.low) | (coef >= self.box.high)

    def subgradient(self, coef: Floats, gradient: Floats, out: Floats | None = None) -> Floats:
        """Return the shortest subgradient: at a kink the penalty takes up all the slope it can."""
        result, l1 = np.negative(gradient, out=out), self.l1
        may_rise, may_fall = coef < self.box.high, coef > self.box.low
        np.minimum(result, l1, out=result, where=may_rise)
        np.maximum(result, l1, out=result, where=may_fall & (coef > 0))
        np.maximum(result, l1 := -l1, out=result, where=may_fall)
        np.minimum(result, l1, out=result, where=may_rise & (coef < 0))
        result += gradient
        return result

    def enough_for(self, gradient: Floats) -> float:
        """Return the least multiple of the L1 penalty that holds its coefficients at zero."""
        pull = replace(self, l1=0 * self.l1).subgradient(self.box.clipped(0 * gradient), gradient)
        shares = np.divide(np.abs(pull), self.l1, out=np.zeros(pull.shape), where=self.l1 > 0)
        return max(float(shares.max()), 1e-300)

    def stopped(self, coef: Floats, moved: Floats) -> Floats:
        """Overwrite `moved` so that each coefficient stops at the first kink on its way there."""
        moved[(moved * coef < 0) & (self.l1 > 0)] = 0.0
        return self.box.clipped(moved)

    def until_a_kink(self, coef: Floats, moved: Floats) -> Floats:
        """Return the point on the line from `coef` to `moved` at which the first one stops."""
        step, ends = moved - coef, self.stopped(coef, moved.copy())
        shares = np.divide(ends - coef, step, out=np.ones(step.shape), where=ends != moved)
        return np.where(shares == shares.min(), ends, coef + shares.min() * step)

    def of_theta(self, count: int = 1) -> "Strengths":
        """Return the strengths for so many rows of θ end to end, each with its intercept."""

        def spread(values: Any, last: float) -> Floats:
            return np.tile(np.append(np.broadcast_to(values, self.l1.shape), last), count)

        box = self.box
        box = Box(spread(box.low, -math.inf), spread(box.high, math.inf)) if box.binds else box
        return Strengths(spread(self.l1, 0.0), spread(self.l2, 0.0), box)


@dataclass(frozen=True)
class Penalty:
    """An elastic net, with a factor and bounds for each coefficient."""

    l1: float = 0.0
    l2: float = 0.0
    on_mean: bool = False  # it is added to the mean of the losses, not to their sum
    standardize: bool = False  # it is on the coefficients of standardised columns
    box: Box = UNBOUNDED
    factors: Floats | None = None
    spread: Floats | None = None  # to standardise by, if not that of the columns as they are solved

    def with_strength(self, alpha: Any, l1_ratio: Any) -> Self:
        """Return the penalty alpha·(l1_ratio·‖c‖₁ + ½·(1 − l1_ratio)·‖c‖²), after checking both."""
        valid = is_number(alpha) and 0 <= alpha < math.inf
        require(valid, "alpha", "one finite number from 0", alpha)
        require(is_number(l1_ratio) and 0 <= l1_ratio <= 1, "l1_ratio", "from 0 to 1", l1_ratio)
        return replace(self, l1=float(alpha * l1_ratio), l2=float(alpha * (1 - l1_ratio)))

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2 or self.box.binds)

    @property
    def smooth(self) -> bool:
        return not (self.l1 or self.box.binds)

    @property
    def spares_some(self) -> bool:
        """Whether some coefficient has a factor of 0."""
        return self.factors is not None and not self.factors.all()

    def free_part(self, directions: Floats) -> Floats:
        """Return the part of each row of θ along which the penalty lets a descent go for ever."""
        result = directions.copy()
        coef = result[:, :-1]
        if self.l1 or self.l2:
            coef *= self.factors is not None and self.factors == 0
        coef[np.where(coef > 0, np.isfinite(self.box.high), np.isfinite(self.box.low))] = 0.0
        return result

    def strengths(self, weight: float, spread: Floats, per: float = 1.0) -> Strengths:
        """Return the strengths for rows of this total weight and these deviations, over `per`."""
        factor = (weight if self.on_mean else 1.0) / per
        l1, l2 = (_repeated(factor * each, len(spread)) for each in (self.l1, self.l2))
        if self.standardize:
            spread = spread if self.spread is None else self.spread
            size = np.where(spread > 0, spread, 1.0)
            l1 = l1 * size if self.l1 else l1
            l2 = np.multiply(np.square(size, out=size), l2, out=size) if self.l2 else l2
        if self.factors is not None:
            l1, l2 = l1 * self.factors, l2 * self.factors
        return Strengths(l1, l2, self.box)


def _repeated(value: float, count: int) -> Floats:
    """Return a read-only array of one value, which takes no memory."""
    return np.ndarray(count, buffer=np.float64(value).tobytes(), strides=0)
