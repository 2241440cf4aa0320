"""Xθ for the rows of a tile."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.core.jit import kernel
from dgd.core.tile import Floats, Positions, Tile


def margins(tile: Tile, theta: Floats) -> Floats:
    """One row per row that counts, one column per target."""
    return dot_rows(tile.X, tile.rows, theta)


@kernel
def dot_rows(X: NDArray[Any], rows: Positions, theta: Floats) -> Floats:
    n, p = len(rows), X.shape[1]
    result = np.empty((n, len(theta)))
    half = (n + 1) // 2
    for k in range(len(theta)):
        for i in range(half):  # two streams from memory; an odd middle row is done twice
            a, b = rows[i], rows[n - half + i]
            ma = mb = 0.0
            for j in range(p):
                ma += X[a, j] * theta[k, j]
                mb += X[b, j] * theta[k, j]
            result[i, k] = ma + theta[k, p]
            result[n - half + i, k] = mb + theta[k, p]
    return result
