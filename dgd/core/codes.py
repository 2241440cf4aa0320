"""Categories as the numbers of their terms: sparse rows that need no values and no row starts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgd.core.jit import kernel
from dgd.core.positions import Positions, of_rows
from dgd.core.sparse import SparseRows

_ONES = np.ones(2**18, np.float32)


class Codes(NamedTuple):
    """For each category and row, the column that holds a 1. It is negative if none does."""

    columns: NDArray[np.int32]

    @property
    def nbytes(self) -> int:
        return self.columns.nbytes

    def take(self, rows: Positions) -> "Codes":
        return Codes(self.columns.take(rows, axis=1))

    def compressed(self) -> SparseRows:
        starts, columns = _compressed(self.columns)
        count = len(columns)
        return SparseRows(
            starts, columns, _ONES[:count] if count <= len(_ONES) else np.ones(count, np.float32)
        )

    def add_dots(self, rows: Positions, vector: Any, factor: float, result: Any) -> None:
        for category in range(len(self.columns)):
            columns = of_rows(self.columns[category], rows)
            for t in range(len(rows)):
                value = factor * vector[np.uint32(max(columns[t], 0))]
                result[t] += value if columns[t] >= 0 else 0.0

    def add_scaled(self, rows: Positions, factors: Any, total: Any) -> None:
        for category in range(len(self.columns)):
            columns = of_rows(self.columns[category], rows)
            for t in range(len(rows)):
                total[np.uint32(max(columns[t], 0))] += factors[t] if columns[t] >= 0 else 0.0


@kernel
def _compressed(codes: NDArray[np.int32]) -> tuple[Positions, Positions]:
    k, n = codes.shape
    starts, columns, count = np.zeros(n + 1, np.uint32), np.empty(k * n, np.uint32), np.uint64(0)
    for i in range(n):
        for category in range(k):
            columns[count] = codes[category, i]
            count += np.uint64(codes[category, i] >= 0)
        starts[i + 1] = count
    return starts, columns[:count]
