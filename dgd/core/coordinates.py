"""Coordinate descent on ½·cᵀ(H + l2)·c − bᵀc + Σ l1·|c|."""

import numpy as np

from dgd.core.jit import kernel
from dgd.core.tile import Floats


@kernel
def sweep(
    H: Floats, b: Floats, l1: Floats, l2: Floats, positive: bool, c: Floats, tol: float, most: int
) -> bool:
    """Up to `most` sweeps over `c`, in place. Returns whether the last moved none by over `tol`."""
    pull = b.copy()  # b − H·c
    for j in range(len(c)):
        if c[j]:
            for k in range(len(c)):
                pull[k] -= c[j] * H[j, k]
    for _ in range(most):
        largest = 0.0
        for j in range(len(c)):
            bend = H[j, j] + l2[j]
            free = pull[j] + H[j, j] * c[j]
            size = (free if positive else abs(free)) - l1[j]
            new = np.copysign(size, free) / bend if size > 0 and H[j, j] > 0 else 0.0
            move = new - c[j]
            if move:
                c[j] = new
                largest = max(largest, abs(move) * np.sqrt(bend))
                for k in range(len(c)):
                    pull[k] -= move * H[j, k]
        if largest <= tol:
            return True
    return False
