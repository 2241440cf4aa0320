"""The two products of a tile: X·θ and Xᵀ·r, with `centre` taken from the dense columns.

Four dense rows go together, one from each quarter of the tile: they share the loads of θ, and
four streams keep more of the memory bus busy than one.
"""

from typing import Any

import numpy as np

from dgd.jit import inlined_kernel, kernel, method, prefetch
from dgd.rows.arrays import Array, Floats, Positions
from dgd.rows.tile import Sparse, Tile

Four = tuple[Any, Any, Any, Any]


def margins(tile: Tile, theta: Floats) -> Floats:
    """Return X·θ: one row for each active row, one column for each target."""
    return dot_rows(tile.X, tile.S, tile.rows, theta)


def predictors(tile: Tile, theta: Floats) -> Floats:
    """Return the linear predictors: `margins`, plus any offset."""
    values = margins(tile, theta)
    return values if tile.offset is None else values + tile.active(tile.offset)[:, None]


def dot_rows(X: Array, S: Sparse | None, rows: Positions, theta: Floats) -> Floats:
    origin = np.zeros(X.shape[1])
    columns = [times(X, S, rows, origin, each, 1.0) for each in theta]
    return columns[0][:, None] if len(columns) == 1 else np.column_stack(columns)


def project(tile: Tile, centre: Floats, directions: Floats) -> Floats:
    """Return [x − centre, 1]·directions for each active row: `margins`, for many columns."""
    d = tile.X.shape[1]
    dense = np.vstack([directions[:d], directions[-1] - centre[d:] @ directions[d:-1]])
    result = _centred_with_one(tile.X, tile.rows, centre) @ dense
    if tile.S is not None:
        result += tile.S.take(tile.rows).compressed().matrix(len(directions)) @ directions
    return result


@kernel
def _centred_with_one(X: Array, rows: Positions, centre: Floats) -> Floats:
    """Return [x − centre, 1]. numpy is slow to broadcast along short rows."""
    Z = np.empty((len(rows), X.shape[1] + 1))
    for at, i in enumerate(rows):
        for j in range(X.shape[1]):
            Z[at, j] = X[i, j] - centre[j]
        Z[at, X.shape[1]] = 1.0
    return Z


@kernel
def times(
    X: Array, S: Sparse | None, rows: Positions, centre: Floats, theta: Floats, scale: float
) -> Floats:
    """Return [x − centre, 1]·θ for each row, with sparse columns' θ multiplied by `scale`."""
    result, intercept = np.empty(len(rows)), theta[-1]
    quarter = len(rows) // 4 if X.shape[1] else 0
    for t in range(quarter):
        a, b, c, d = quartet(t, quarter)
        ma, mb, mc, md = dot_four(X, (rows[a], rows[b], rows[c], rows[d]), centre, theta)
        result[a], result[b] = ma + intercept, mb + intercept
        result[c], result[d] = mc + intercept, md + intercept
    for t in range(np.uint64(4 * quarter), np.uint64(len(rows))):
        result[t] = dot_one(X, rows[t], centre, theta) + intercept
    if S is not None:
        add_dots(S, rows, theta, scale, result)
    return result


@kernel
def add_rows(
    X: Array, S: Sparse | None, rows: Positions, centre: Floats, factors: Floats, total: Floats
) -> None:
    """total += Σ factor·(x − centre)."""
    quarter = len(rows) // 4 if X.shape[1] else 0
    for t in range(quarter):
        a, b, c, d = quartet(t, quarter)
        own = factors[a], factors[b], factors[c], factors[d]
        add_four(X, (rows[a], rows[b], rows[c], rows[d]), centre, own, total)
    for t in range(4 * quarter, len(rows) if X.shape[1] else 0):
        add_one(X, rows[t], centre, factors[t], total)
    if S is not None:
        add_scaled(S, rows, factors, total)


@method
def add_dots(S: Sparse, rows: Positions, vector: Floats, factor: float, result: Floats) -> None:
    """result += factor · (each row times `vector`)."""
    S.add_dots(rows, vector, factor, result)


@method
def add_scaled(S: Sparse, rows: Positions, factors: Floats, total: Floats) -> None:
    """total += Σ factor · row."""
    S.add_scaled(rows, factors, total)


@inlined_kernel
def quartet(t: int, quarter: int) -> tuple[np.uint64, np.uint64, np.uint64, np.uint64]:
    first, step = np.uint64(t), np.uint64(quarter)
    return first, first + step, first + step + step, first + step + step + step


@inlined_kernel
def dot_four(X: Array, rows: Four, centre: Floats, theta: Floats) -> Four:
    a, b, c, d = rows
    ma = mb = mc = md = 0.0
    for j in range(X.shape[1]):
        ma += (X[a, j] - centre[j]) * theta[j]
        mb += (X[b, j] - centre[j]) * theta[j]
        mc += (X[c, j] - centre[j]) * theta[j]
        md += (X[d, j] - centre[j]) * theta[j]
    address, stride = np.int64(X.ctypes.data), X.strides[0]
    if 128 <= stride <= 4096:  # shorter and longer rows are left to the hardware
        for ahead in range(address + 1024, address + 1024 + stride, 64):
            prefetch(ahead + a * stride)
            prefetch(ahead + b * stride)
            prefetch(ahead + c * stride)
            prefetch(ahead + d * stride)
    return ma, mb, mc, md


@inlined_kernel
def add_four(X: Array, rows: Four, centre: Floats, factors: Four, total: Floats) -> None:
    (a, b, c, d), (fa, fb, fc, fd) = rows, factors
    for j in range(X.shape[1]):
        total[j] += (
            fa * (X[a, j] - centre[j])
            + fb * (X[b, j] - centre[j])
            + fc * (X[c, j] - centre[j])
            + fd * (X[d, j] - centre[j])
        )


@inlined_kernel
def dot_one(X: Array, i: Any, centre: Floats, theta: Floats) -> float:
    margin = 0.0
    for j in range(X.shape[1]):
        margin += (X[i, j] - centre[j]) * theta[j]
    return margin


@inlined_kernel
def add_one(X: Array, i: Any, centre: Floats, factor: float, total: Floats) -> None:
    for j in range(X.shape[1]):
        total[j] += factor * (X[i, j] - centre[j])


@kernel
def standardised(X: Array, rows: Positions, centre: Floats, scale: Floats) -> Floats:
    Z = np.empty((len(rows), X.shape[1]))
    for at in range(len(rows)):
        i = rows[at]
        for j in range(X.shape[1]):
            Z[at, j] = (X[i, j] - centre[j]) * scale[j]
    return Z
