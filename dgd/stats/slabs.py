"""Products of a tile with many θ at once, by BLAS, on a few rows at a time.

Here θ is transposed: it has a column for each class or model, and the intercepts in its last row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dgd.jit import kernel
from dgd.rows import Floats, Tile
from dgd.rows.products import standardised
from dgd.rows.sparse import SparseRows

_VALUES, _FEWEST_ROWS = 2**16, 256  # a slab stays in the cache, and is enough for BLAS


@dataclass(frozen=True)
class Slab:
    """A few active rows, with their dense columns centred."""

    tile: Tile
    X: Floats
    S: SparseRows | None

    @cached_property
    def w(self) -> Floats:
        return self.tile.active(self.tile.weights)

    def margins(self, theta: Floats) -> Floats:
        values = self.X @ theta[: self.X.shape[1]]
        values += theta[-1]
        if self.S is not None:
            _add_sparse_margins(self.S, theta, values)
        return values

    def add_rows(self, factors: Floats, total: Floats) -> None:
        """total += [x, 1]ᵀ·factors."""
        total[: self.X.shape[1]] += self.X.T @ factors
        total[-1] += np.ones(len(factors)) @ factors
        if self.S is not None:
            add_sparse_rows(self.S, factors, total)


def slabs(tile: Tile, centre: Floats, row_values: int) -> Iterator[Slab]:
    """Split a tile, for work that needs so many values for each row besides its dense columns."""
    size, ones = max(_VALUES // (row_values + len(centre)), _FEWEST_ROWS), np.ones(len(centre))
    for first in range(0, len(tile), size):
        own = tile.select(slice(first, first + size))
        S = None if tile.S is None else tile.S.take(own.rows).compressed()
        yield Slab(own, standardised(tile.X, own.rows, centre, ones), S)


@kernel
def _add_sparse_margins(S: SparseRows, theta: Floats, margins: Floats) -> None:
    for i in range(len(margins)):
        for at in range(S.starts[i], S.starts[i + 1]):
            j, value = S.columns[at], S.values[at]
            for c in range(theta.shape[1]):
                margins[i, c] += value * theta[j, c]


@kernel
def add_sparse_rows(S: SparseRows, factors: Floats, total: Floats) -> None:
    for i in range(len(factors)):
        for at in range(S.starts[i], S.starts[i + 1]):
            j, value = S.columns[at], S.values[at]
            for c in range(total.shape[1]):
                total[j, c] += value * factors[i, c]
