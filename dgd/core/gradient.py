"""The gradient pass: Xᵀ(Xθ − y), reading each row once.

Throughout, θ has one row per target and the intercept in its last column.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.core.jit import kernel, prefetch
from dgd.core.losses.base import Loss, value_and_slope
from dgd.core.sparse import SparseRows, add_row, dots
from dgd.core.tile import Floats, Positions, Tile


@dataclass
class Gradient:
    """Weighted sums over rows."""

    loss: Floats  # (targets,)
    slope: Floats  # shaped as θ
    weight: float = 0.0
    count: int = 0
    loss_at_zero: float = 0.0

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape[0]), np.zeros(shape))

    def add(
        self,
        tile: Tile,
        loss: Loss,
        theta: Floats,
        centre: Floats,
        fit_y: bool = True,
        with_loss_at_zero: bool = False,
    ) -> None:
        """Add the rows, with `centre` taken from their dense columns.

        Without `fit_y` the target is zero, which gives XᵀXθ.
        """
        w, rows = tile.weights, tile.rows
        for k in range(len(theta)):
            y = tile.target(k) if fit_y else np.zeros(len(w))
            value = add_gradient(loss, tile.X, tile.S, y, w, rows, centre, theta[k], self.slope[k])
            if not math.isfinite(value):
                tile.require_finite()
            self.loss[k] += value
            if with_loss_at_zero:
                self.loss_at_zero += _loss_at_zero(loss, y, w, rows)
        self.weight += len(rows) if tile.weight is None else float(tile.counted(w).sum())
        self.count += len(rows)

    def merge(self, other: Self) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # divergence is the Monitor's to report
            self.loss += other.loss
            self.slope += other.slope
        self.weight += other.weight
        self.count += other.count
        self.loss_at_zero += other.loss_at_zero


@kernel
def add_gradient(
    loss: Loss,
    X: NDArray[Any],
    S: SparseRows | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    centre: Floats,
    theta: Floats,
    slope: Floats,
    stretch: float = 1.0,
) -> float:
    """slope += Σ w·loss′·[x − centre, 1] over `rows`. Returns Σ w·loss.

    Four rows go together, one from each quarter of the tile: they share the loads of θ and
    `slope`, and four streams keep more of the memory bus busy than one. The coefficients of
    sparse columns count `stretch` times.
    """
    p, intercept = X.shape[1], theta[-1]
    quarter = len(rows) // 4
    address, stride = np.int64(X.ctypes.data), X.strides[0]
    total = intercept_slope = 0.0
    if S is not None:  # θ and `slope` may each fill the cache, so they take turns
        sparse = dots(S, rows, theta)
    for i in range(quarter):
        a, b, c, d = rows[i], rows[i + quarter], rows[i + 2 * quarter], rows[i + 3 * quarter]
        ma = mb = mc = md = 0.0
        for j in range(p):
            ma += (X[a, j] - centre[j]) * theta[j]
            mb += (X[b, j] - centre[j]) * theta[j]
            mc += (X[c, j] - centre[j]) * theta[j]
            md += (X[d, j] - centre[j]) * theta[j]
        if S is not None:
            ma, mb = ma + stretch * sparse[i], mb + stretch * sparse[i + quarter]
            mc, md = mc + stretch * sparse[i + 2 * quarter], md + stretch * sparse[i + 3 * quarter]
        if 128 <= stride <= 4096:  # shorter and longer rows are left to the hardware
            for ahead in range(address + 1024, address + 1024 + stride, 64):
                prefetch(ahead + a * stride)
                prefetch(ahead + b * stride)
                prefetch(ahead + c * stride)
                prefetch(ahead + d * stride)
        la, ra = value_and_slope(loss, ma + intercept, y[a])
        lb, rb = value_and_slope(loss, mb + intercept, y[b])
        lc, rc = value_and_slope(loss, mc + intercept, y[c])
        ld, rd = value_and_slope(loss, md + intercept, y[d])
        total += w[a] * la + w[b] * lb + w[c] * lc + w[d] * ld
        ra, rb, rc, rd = w[a] * ra, w[b] * rb, w[c] * rc, w[d] * rd
        intercept_slope += ra + rb + rc + rd
        for j in range(p):
            slope[j] += (
                ra * (X[a, j] - centre[j])
                + rb * (X[b, j] - centre[j])
                + rc * (X[c, j] - centre[j])
                + rd * (X[d, j] - centre[j])
            )
        if S is not None:
            sparse[i], sparse[i + quarter] = ra, rb
            sparse[i + 2 * quarter], sparse[i + 3 * quarter] = rc, rd
    for i in range(4 * quarter, len(rows)):
        a, ma = rows[i], 0.0
        if S is not None:
            ma = stretch * sparse[i]
        for j in range(p):
            ma += (X[a, j] - centre[j]) * theta[j]
        la, ra = value_and_slope(loss, ma + intercept, y[a])
        total += w[a] * la
        intercept_slope += w[a] * ra
        for j in range(p):
            slope[j] += w[a] * ra * (X[a, j] - centre[j])
        if S is not None:
            sparse[i] = w[a] * ra
    if S is not None:
        for i in range(len(rows)):
            add_row(S, rows[i], sparse[i], slope)
    slope[-1] += intercept_slope
    return total


@kernel
def _loss_at_zero(loss: Loss, y: Floats, w: Floats, rows: Positions) -> float:
    total = 0.0
    for i in range(len(rows)):
        total += w[rows[i]] * value_and_slope(loss, 0.0, y[rows[i]])[0]
    return total
