"""The kinds of array that kernels take."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.jit import kernel

Array = NDArray[Any]
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Positions = NDArray[np.uint32]  # unsigned, so that kernels skip the test for negative indices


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
