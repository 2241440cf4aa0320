"""The gradient in twice the working precision, for columns that are nearly dependent.

Each number is a pair high + low; sums and products keep their rounding error in `low`, as in
Ogita, Rump and Oishi's compensated dot product.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dgd.families.base import Family, Loss, value_and_slope
from dgd.jit import fma, strict_kernel
from dgd.rows import Array, Floats, Positions, SparseRows, Tile
from dgd.rows.tile import zeros
from dgd.stats.gradient import Gradient, loss_and_y
from dgd.storage.records import record

_GROUP = 32  # rows whose margins are summed side by side, in vector registers


@record("PreciseGradient", "high low")
@dataclass
class PreciseGradient:
    """A `Gradient`, and what rounding took from its slope."""

    high: Gradient
    low: Floats

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(Gradient.zero(shape), np.zeros(shape))

    def add(
        self, tile: Tile, family: Family, theta: Floats, centre: Floats, fit_y: bool = True
    ) -> None:
        """Add the rows, as `Gradient.add` does."""
        high, S, w, linear = self.high, tile.csr, tile.weights, family.constant_hessian
        for k in range(len(theta)):
            loss, y = loss_and_y(family, tile, k) if fit_y else (family.loss, zeros(len(w)))
            rows = tile.X, S, y, w, tile.rows
            sums = high.slope[k], self.low[k]
            high.loss[k] += _add(loss, linear, *rows, centre, theta[k], *sums)
        high.weight += float(tile.active(w).sum())
        high.count += len(tile)

    def merge(self, other: Self) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # a line search steps back
            _, error = _two_sum.py_func(self.high.slope, other.high.slope)  # type: ignore[attr-defined]
            self.low += other.low + error
        self.high.merge(other.high)

    def rounded(self) -> Gradient:
        with np.errstate(invalid="ignore"):
            return replace(self.high, slope=self.high.slope + self.low)


@strict_kernel
def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


@strict_kernel
def _add_product(high: Any, low: Any, a: Any, b: Any) -> tuple[Any, Any]:
    product = a * b
    high, error = _two_sum(high, product)
    return high, low + (error + fma(a, b, -product))


@strict_kernel
def _add(
    loss: Loss,
    linear: bool,
    X: Array,
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    centre: Floats,
    theta: Floats,
    high: Floats,
    low: Floats,
) -> float:
    """Return Σ w·loss. If the slope is `linear`, the margin less y, it keeps all its digits."""
    p, total = X.shape[1], 0.0
    column, r_high, r_low = np.empty(_GROUP), np.empty(_GROUP), np.empty(_GROUP)
    for first in range(0, len(rows), _GROUP):
        group = rows[first : first + _GROUP]
        for at in range(len(group)):
            r_high[at], r_low[at] = _two_sum(theta[-1], -y[group[at]].real if linear else 0.0)
        for j in range(p):
            for at in range(len(group)):
                column[at] = X[group[at], j] - centre[j]
            for at in range(len(group)):
                r_high[at], r_low[at] = _add_product(r_high[at], r_low[at], column[at], theta[j])
        for at in range(len(group)):
            i = group[at]
            if S is not None:
                for entry in range(S.starts[i], S.starts[i + 1]):
                    x, c = float(S.values[entry]), theta[S.columns[entry]]
                    r_high[at], r_low[at] = _add_product(r_high[at], r_low[at], x, c)
            margin, error = _two_sum(r_high[at], r_low[at])
            value, slope = value_and_slope(loss, margin, 0.0 if linear else y[i])
            weighted, lost = _add_product(0.0, w[i] * error if linear else 0.0, w[i], slope)
            total += w[i] * value
            for j in range(p):
                x = X[i, j] - centre[j]
                high[j], low[j] = _add_product(high[j], low[j] + lost * x, weighted, x)
            if S is not None:
                for entry in range(S.starts[i], S.starts[i + 1]):
                    x, k = float(S.values[entry]), S.columns[entry]
                    high[k], low[k] = _add_product(high[k], low[k] + lost * x, weighted, x)
            high[-1], low[-1] = _add_product(high[-1], low[-1] + lost, weighted, 1.0)
    return total
