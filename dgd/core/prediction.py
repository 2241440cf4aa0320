"""Products of a tile's rows with coefficients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.core.jit import kernel
from dgd.core.sparse import SparseRows, dot
from dgd.core.tile import Floats, Positions, Tile


def margins(tile: Tile, theta: Floats) -> Floats:
    """One row per row that counts, one column per target."""
    return dot_rows(tile.X, tile.S, tile.rows, theta)


def project(tile: Tile, centre: Floats, directions: Floats) -> Floats:
    """[x − centre, 1]·directions for each row that counts: `margins`, for many columns."""
    d = tile.X.shape[1]
    result = (tile.counted(tile.X) - centre[:d]) @ directions[:d]
    result += directions[-1] - centre[d:] @ directions[d:-1]
    if tile.S is not None:
        result += tile.S.take(tile.rows).matrix(len(directions)) @ directions
    return result


@kernel
def dot_rows(X: NDArray[Any], S: SparseRows | None, rows: Positions, theta: Floats) -> Floats:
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
            if S is not None:
                ma, mb = ma + dot(S, a, theta[k]), mb + dot(S, b, theta[k])
            result[i, k] = ma + theta[k, -1]
            result[n - half + i, k] = mb + theta[k, -1]
    return result
