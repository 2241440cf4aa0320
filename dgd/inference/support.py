"""Which terms rest on a single cluster, or on a single row.

The fit makes the residuals orthogonal to every column. So a column that is zero outside one cluster
has a score of zero in all of them, and a sandwich misses that cluster's noise altogether.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dgd.inference.hessian import Hessian
from dgd.jit import inlined_kernel, kernel
from dgd.rows import Array, Floats, Positions, Schema, SparseRows, Tile
from dgd.rows.sparse import Codes
from dgd.stats.moments import reciprocal
from dgd.values.keys import Keys


@dataclass
class Support:
    """The range of the keys of the rows in which a column is not zero, as far as it has one key.

    The columns are the terms, then 1 − x for each dense term, then each category's reference level.
    """

    lowest: Keys
    highest: Keys

    @classmethod
    def zero(cls, schema: Schema) -> Self:
        size = schema.n_features + schema.n_dense + len(schema.category_sizes)
        return cls(np.full(size, np.iinfo(np.uint64).max, np.uint64), np.zeros(size, np.uint64))

    def add(self, tile: Tile, first: Keys, last: Keys) -> None:
        """Add the active rows, each of which has the keys from `first` to `last`."""
        p, d = tile.schema.n_features, tile.schema.n_dense
        for value, at in (0.0, 0), (1.0, p):
            _add_dense(tile.X, tile.rows, value, first, last, self.lowest[at:], self.highest[at:])
        if isinstance(tile.S, Codes):
            _add_codes(tile.S.columns, tile.rows, p + d, first, last, self.lowest, self.highest)
        if tile.S is not None and p - d > sum(tile.schema.category_sizes):
            _add_sparse(tile.S.compressed(), tile.rows, first, last, self.lowest, self.highest)

    def merge(self, other: Self) -> None:
        np.minimum(self.lowest, other.lowest, out=self.lowest)
        np.maximum(self.highest, other.highest, out=self.highest)

    def confined(self, schema: Schema, hessian: Hessian, n_groups: int | None) -> Floats:
        """Return a θ whose margins are a random mixture of the columns that have one key."""
        p, d, categories = schema.n_features, schema.n_dense, schema.category_terms
        factors = np.random.default_rng(0).uniform(1, 2, len(self.lowest))
        factors[:p] *= reciprocal(np.hypot(hessian.means.values[:p], hessian.spread))
        own, complements, references = np.split(factors * (self.lowest == self.highest), [p, p + d])
        theta, constant = np.append(own, 0.0), references.sum()
        for terms, factor in zip(categories, references, strict=True):
            theta[terms] -= factor
        if hessian.fit_intercept:
            numeric = p - sum(schema.category_sizes)
            theta[:d] -= complements
            theta[-1] = constant + complements.sum()
            # With a term for each cluster but one, the intercept is that of the last.
            if n_groups == len(np.unique(self.lowest[:numeric][own[:numeric] != 0])) + 1:
                theta[-1] += 1.0
        elif categories:  # the one without a reference adds up to the constant
            theta[categories[int((self.lowest > self.highest)[p + d :].argmax())]] += constant
        return theta


@kernel
def _add_dense(
    X: Array, rows: Positions, value: float, first: Keys, last: Keys, lowest: Keys, highest: Keys
) -> None:
    """Widen each column's range by the rows in which it is not `value`, until it has two keys."""
    for j in range(X.shape[1]):
        for t in range(len(rows)):
            if lowest[j] < highest[j]:
                break
            if X[rows[t], j] != value:
                _widen(lowest, highest, j, first[t], last[t])


@kernel
def _add_codes(
    codes: Array, rows: Positions, at: int, first: Keys, last: Keys, lowest: Keys, highest: Keys
) -> None:
    """Widen the range of each row's levels. Those of the reference levels start `at`."""
    for k in range(len(codes)):
        for t, i in enumerate(rows):
            j = np.uint32(codes[k, i] if codes[k, i] >= 0 else at + k)
            if lowest[j] >= highest[j]:
                _widen(lowest, highest, j, first[t], last[t])


@kernel
def _add_sparse(
    S: SparseRows, rows: Positions, first: Keys, last: Keys, lowest: Keys, highest: Keys
) -> None:
    for t, i in enumerate(rows):
        for at in range(S.starts[i], S.starts[i + 1]):
            if S.values[at] != 0:
                _widen(lowest, highest, S.columns[at], first[t], last[t])


@inlined_kernel
def _widen(lowest: Keys, highest: Keys, j: Any, first: Any, last: Any) -> None:
    lowest[j], highest[j] = min(lowest[j], first), max(highest[j], last)
