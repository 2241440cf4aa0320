"""Derivatives of a loss over a tile: the gradient Xᵀ(Xθ − y), reading each row once.

Throughout, θ has one row per target and the intercept in its last column.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dgd.families.base import Family, Loss, WithOffset, curvature, value_and_slope
from dgd.jit import kernel
from dgd.rows import Array, Floats, Positions, Tile
from dgd.rows.arrays import of_rows
from dgd.rows.products import (
    add_four,
    add_one,
    add_rows,
    dot_four,
    dot_one,
    margins,
    quartet,
    times,
)
from dgd.rows.tile import Sparse, zeros
from dgd.storage.records import record

_NARROW = 32  # below this many columns, a row costs less than the exp and log of its loss
_FLATTEST = 1e-60  # rows keep some weight, so that every column keeps a scale
_SLAB = 1024  # narrow rows that stay in the cache from one stage to the next
_SHORT = 2**14


@record("Gradient", "loss slope weight count loss_at_zero")
@dataclass
class Gradient:
    """Σ w·loss and its gradient."""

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
        family: Family,
        theta: Floats,
        centre: Floats,
        fit_y: bool = True,
        with_loss_at_zero: bool = False,
    ) -> None:
        """Add the rows, with `centre` taken from their dense columns.

        Without `fit_y` the target is zero, which gives XᵀXθ.
        """
        w, rows = tile.weights, tile.rows
        staged = tile.X.shape[1] < _NARROW and not family.cheap_loss
        add = _in_stages if staged else add_gradient
        for k in range(len(theta)):
            loss, y = loss_and_y(family, tile, k) if fit_y else (family.loss, zeros(len(w)))
            value = add(loss, tile.X, tile.S, y, w, rows, centre, theta[k], self.slope[k], 1.0)
            if not math.isfinite(value):
                tile.require_finite()
            self.loss[k] += value
            if with_loss_at_zero:
                self.loss_at_zero += _loss_at_zero(loss, y, w, rows)
        self.weight += len(rows) if tile.weight is None else float(tile.active(w).sum())
        self.count += len(rows)

    def merge(self, other: Self) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # divergence is the Monitor's to report
            self.loss += other.loss
            self.slope += other.slope
        self.weight += other.weight
        self.count += other.count
        self.loss_at_zero += other.loss_at_zero


@record("LargestMove", "value")
@dataclass
class LargestMove:
    """The most that a step moves the margin of any row that still has curvature at θ."""

    value: float = 0.0

    def add(self, tile: Tile, family: Family, theta: Floats, step: Floats) -> None:
        curved = derivatives(tile, family, theta)[2] > _FLATTEST
        self.merge(type(self)(float(np.abs(margins(tile, step)[curved]).max(initial=0.0))))

    def merge(self, other: Self) -> None:
        self.value = max(self.value, other.value)


def loss_and_y(family: Family, tile: Tile, target: int) -> tuple[Loss, Array]:
    """Return the loss and a target's stored rows as kernels take them, with any offsets.

    Those of a loss of the residuals have been taken from y. A problem of least squares that stands
    in for another leaves them out too.
    """
    if tile.offset is None or family.residual_loss:
        return family.loss, tile.target(target)
    y = np.empty(len(tile.y), np.complex128)
    y.real, y.imag = tile.y[:, target], tile.offset
    return WithOffset(family.loss), y  # type: ignore[return-value]


def derivatives(tile: Tile, family: Family, theta: Floats) -> Floats:
    """Return the loss, its slope and its curvature for each active row, of the first target."""
    loss, y = loss_and_y(family, tile, 0)
    result = _derivatives(loss, margins(tile, theta)[:, 0], tile.active(y))
    if not np.isfinite(result[0]).all():
        tile.require_finite()
    return result


def weighted_by_curvature(
    tile: Tile, family: Family, theta: Floats, least: float, observed: bool
) -> Tile:
    """Weight the rows by w·loss″, or at `least` so much, so that their XᵀX is the Hessian at θ."""
    weight, (_, slope, curvatures) = np.array(tile.weights), derivatives(tile, family, theta)
    if observed:
        curvatures = family.observed_curvature(slope, curvatures)
    weight[tile.rows if len(tile) < len(weight) else ...] *= np.maximum(
        curvatures, least + _FLATTEST
    )
    return replace(tile, weight=weight)


@kernel
def add_gradient(
    loss: Loss,
    X: Array,
    S: Sparse | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    centre: Floats,
    theta: Floats,
    slope: Floats,
    sparse_scale: float,
) -> float:
    """Add Σ w·loss′·[x − centre, 1] over `rows` to `slope`, and return Σ w·loss.

    Dense rows are added to the slope while they are still in the first-level cache.
    """
    if S is not None:
        return _in_stages(loss, X, S, y, w, rows, centre, theta, slope, sparse_scale)
    quarter, intercept = len(rows) // 4, theta[-1]
    total = intercept_slope = 0.0
    for t in range(quarter):
        a, b, c, d = quartet(t, quarter)
        a, b, c, d = four = rows[a], rows[b], rows[c], rows[d]
        ma, mb, mc, md = dot_four(X, four, centre, theta)
        la, ra = value_and_slope(loss, ma + intercept, y[a])
        lb, rb = value_and_slope(loss, mb + intercept, y[b])
        lc, rc = value_and_slope(loss, mc + intercept, y[c])
        ld, rd = value_and_slope(loss, md + intercept, y[d])
        total += w[a] * la + w[b] * lb + w[c] * lc + w[d] * ld
        ra, rb, rc, rd = residuals = w[a] * ra, w[b] * rb, w[c] * rc, w[d] * rd
        intercept_slope += ra + rb + rc + rd
        add_four(X, four, centre, residuals, slope)
    for t in range(4 * quarter, len(rows)):
        a = rows[t]
        la, ra = value_and_slope(loss, dot_one(X, a, centre, theta) + intercept, y[a])
        total += w[a] * la
        intercept_slope += w[a] * ra
        add_one(X, a, centre, w[a] * ra, slope)
    slope[-1] += intercept_slope
    return total


@kernel
def _in_stages(
    loss: Loss,
    X: Array,
    S: Sparse | None,
    y: Floats,
    w: Floats,
    rows: Positions,
    centre: Floats,
    theta: Floats,
    slope: Floats,
    sparse_scale: float,
) -> float:
    """Compute the gradient in three loops (Xθ, residuals, Xᵀr), so that exp and log vectorise."""
    # A long θ and its slope take turns in the cache, so each gets all the rows at once.
    total, size = 0.0, _SLAB if S is None or len(theta) < _SHORT else max(len(rows), 1)
    for first in range(0, len(rows), size):
        slab = rows[first : first + size]
        values = times(X, S, slab, centre, theta, sparse_scale)
        value, intercept_slope = _to_residuals(loss, values, of_rows(y, slab), of_rows(w, slab))
        add_rows(X, S, slab, centre, values, slope)
        total += value
        slope[-1] += intercept_slope
    return total


@kernel
def _to_residuals(loss: Loss, values: Floats, y: Floats, w: Floats) -> tuple[float, float]:
    """Replace each margin by the weighted residual w·loss′. Return Σ w·loss and Σ w·loss′."""
    total = intercept_slope = 0.0
    for t in range(len(values)):
        value, slope = value_and_slope(loss, values[t], y[t])
        values[t] = w[t] * slope
        total += w[t] * value
        intercept_slope += w[t] * slope
    return total, intercept_slope


@kernel
def _loss_at_zero(loss: Loss, y: Floats, w: Floats, rows: Positions) -> float:
    return _to_residuals(loss, np.zeros(len(rows)), of_rows(y, rows), of_rows(w, rows))[0]


@kernel
def _derivatives(loss: Loss, margin: Floats, y: Floats) -> Floats:
    result = np.empty((3, len(y)))
    for i in range(len(y)):
        result[0, i], result[1, i] = value_and_slope(loss, margin[i], y[i])
        result[2, i] = curvature(loss, margin[i], y[i])
    return result
