"""Iterative refinement of least squares, with the gradient in twice the working precision.

Each number is a pair high + low; sums and products keep their rounding error in `low`, as in
Ogita, Rump and Oishi's compensated dot product.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.jit import fma, strict_kernel
from dgd.rows import Array, Floats, Positions, Reduction, SparseRows, Tile
from dgd.solvers.direct.equations import AnyFactor, Equations
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON, Centring
from dgd.storage.records import record

_GROUP = 32  # rows whose residuals are summed side by side, in vector registers
_MOST_STEPS = 8


def refine(
    objective: Objective, equations: Equations, factor: AnyFactor, ridge: Floats, theta: Floats
) -> tuple[Floats, Floats]:
    """Take Newton steps on the precise gradient. Return θ and the residual sums of squares."""
    means, start = equations.moments.means, partial(PreciseGradient.zero, theta.shape)
    centring = Centring.of(means, objective.n_features, objective.fit_intercept)
    for _ in range(_MOST_STEPS):
        add = partial(PreciseGradient.add, theta=theta)
        measured = objective.reduce(Reduction("refinement", start, add, 2 * theta.nbytes))
        gradient, coef = measured.slope, theta[:, :-1]
        gradient[:, :-1] += ridge * coef
        if not objective.fit_intercept:
            gradient[:, -1] = 0.0
        step = centring.solve(-gradient, factor.solve, means.weight)
        squares = measured.squares + coef**2 @ ridge + np.einsum("kj,kj->k", step, gradient)
        theta = theta + step
        moved, size = (np.abs(each[:, :-1]) @ equations.sizes for each in (step, theta))
        if (moved * min(factor.error, 1) <= 0.1 * EPSILON * size).all():
            break
    return theta, np.maximum(squares, 0.0)


@record("PreciseGradient", "high low squares")
@dataclass
class PreciseGradient:
    """Σ w·r·[x, 1] and Σ w·r², where r = x·θ − y."""

    high: Floats
    low: Floats
    squares: Floats

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape), np.zeros(shape), np.zeros(shape[0]))

    @property
    def slope(self) -> Floats:
        return self.high + self.low

    def add(self, tile: Tile, theta: Floats) -> None:
        S = tile.csr
        for k in range(len(theta)):
            rows = tile.X, S, tile.target(k), tile.weights, tile.rows
            self.squares[k] += _add(*rows, theta[k], self.high[k], self.low[k])

    def merge(self, other: Self) -> None:
        self.high, error = _two_sum.py_func(self.high, other.high)  # type: ignore[attr-defined]
        self.low += other.low + error
        self.squares += other.squares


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
    X: Array,
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    theta: Floats,
    high: Floats,
    low: Floats,
) -> float:
    p = X.shape[1]
    squares = 0.0
    column, r_high, r_low = np.empty(_GROUP), np.empty(_GROUP), np.empty(_GROUP)
    for first in range(0, len(rows), _GROUP):
        group = rows[first : first + _GROUP]
        for at in range(len(group)):
            r_high[at], r_low[at] = _two_sum(theta[-1], -y[group[at]])
        for j in range(p):
            for at in range(len(group)):
                column[at] = X[group[at], j]
            for at in range(len(group)):
                r_high[at], r_low[at] = _add_product(r_high[at], r_low[at], column[at], theta[j])
        for at in range(len(group)):
            i = group[at]
            if S is not None:
                for entry in range(S.starts[i], S.starts[i + 1]):
                    x, c = float(S.values[entry]), theta[S.columns[entry]]
                    r_high[at], r_low[at] = _add_product(r_high[at], r_low[at], x, c)
            residual, error = _two_sum(r_high[at], r_low[at])
            weighted, lost = _add_product(0.0, w[i] * error, w[i], residual)
            squares += weighted * residual
            for j in range(p):
                x = float(X[i, j])
                high[j], low[j] = _add_product(high[j], low[j] + lost * x, weighted, x)
            if S is not None:
                for entry in range(S.starts[i], S.starts[i + 1]):
                    x, k = float(S.values[entry]), S.columns[entry]
                    high[k], low[k] = _add_product(high[k], low[k] + lost * x, weighted, x)
            high[-1], low[-1] = _add_product(high[-1], low[-1] + lost, weighted, 1.0)
    return squares
