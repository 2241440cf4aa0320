"""The kinds of array that kernels take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.jit import doubles_at, kernel

Array = NDArray[Any]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Positions = NDArray[np.uint32]  # unsigned, so that kernels skip the test for negative indices

_SLAB_VALUES = 2**11  # that stay in the first-level cache


@kernel
def of_rows(values: NDArray[Any], rows: Positions) -> NDArray[Any]:
    """Return values[rows], without a copy if the rows are consecutive."""
    gaps = np.uint32(len(rows) == 0)
    for t in range(len(rows) - 1):
        gaps |= np.uint32(rows[t + 1] - rows[t] - 1)
    if not gaps:
        return values[rows[0] : rows[0] + len(rows)]
    result = np.empty(len(rows), values.dtype)
    for t in range(len(rows)):
        result[t] = values[rows[t]]
    return result


def side_by_side(arrays: Sequence[Floats], n_rows: int) -> Floats:
    """Return some columns as one row-major matrix."""
    arrays = [np.ascontiguousarray(each, np.float64).reshape(n_rows) for each in arrays]
    if len(arrays) == 1:
        return arrays[0][:, None]
    # Addresses, because numba would compile anew for each length of a tuple.
    return _interleaved(np.array([each.ctypes.data for each in arrays], np.int64), n_rows)


@kernel
def _interleaved(addresses: NDArray[np.int64], n_rows: int) -> Floats:
    matrix, size = np.empty((n_rows, len(addresses))), max(_SLAB_VALUES // len(addresses), 16)
    for first in range(0, n_rows, size):
        slab = matrix[first : first + size]
        for j in range(len(addresses)):
            column = doubles_at(addresses[j] + 8 * first)
            for i in range(len(slab)):
                slab[i, j] = column[i]
    return matrix
