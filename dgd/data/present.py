"""Means and variances of features, each over the rows that have a value for it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.data.steps import FillMissing
from dgd.rows import Floats, Reduction, Schema, Tile
from dgd.stats.counts import complete
from dgd.stats.sparse_moments import diagonal_reduction


@dataclass
class Present:
    """Each feature's weighted moments, without the rows in which it is NaN or infinite."""

    mean: Floats
    squares: Floats  # Σ w·(x − mean)²
    weight: Floats
    count: NDArray[np.int64]

    @classmethod
    def zero(cls, n_features: int) -> Self:
        mean, squares, weight = np.zeros((3, n_features))
        return cls(mean, squares, weight, np.zeros(n_features, np.int64))

    def add(self, tile: Tile) -> None:
        moments = self._of_dense if tile.S is None else self._of_sparse
        self.merge(moments(tile.matrix(), tile.active(tile.weights)))

    def merge(self, other: Self) -> None:
        gap, weight = other.mean - self.mean, self.weight + other.weight
        share = other.weight / np.where(weight, weight, 1)
        with np.errstate(over="ignore"):  # whoever uses the squares reports it
            self.squares += other.squares + self.weight * share * gap * gap
        self.mean += share * gap
        self.weight = weight
        self.count += other.count

    @classmethod
    def _of_dense(cls, X: Any, w: Floats) -> Self:
        present = np.isfinite(X)
        # Differences from a value of the column keep a constant column exactly constant.
        shift = np.nan_to_num(X[present.argmax(axis=0), np.arange(X.shape[1])], posinf=0, neginf=0)
        weight = w @ present
        shifted = np.where(present, X - shift.astype(np.float64), 0.0)
        offset = w @ shifted / np.where(weight, weight, 1)
        with np.errstate(over="ignore"):
            squares = w @ ((shifted - offset) * present) ** 2
        return cls(shift + offset, squares, weight, present.sum(axis=0))

    @classmethod
    def _of_sparse(cls, X: Any, w: Floats) -> Self:
        p, missing = X.shape[1], ~np.isfinite(X.data)
        of_entry = np.repeat(w, np.diff(X.indptr))
        count = len(w) - np.bincount(X.indices[missing], minlength=p)
        weight = np.where(count, w.sum() - np.bincount(X.indices, of_entry * missing, p), 0.0)
        columns, values, of_entry = X.indices[~missing], X.data[~missing], of_entry[~missing]
        mean = np.bincount(columns, of_entry * values, p) / np.where(weight, weight, 1)
        has_zeros = count > np.bincount(columns, minlength=p)
        of_zeros = (weight - np.bincount(columns, of_entry, p)) * has_zeros
        with np.errstate(over="ignore"):
            squares = np.bincount(columns, of_entry * (values - mean[columns]) ** 2, p)
            return cls(mean, squares + of_zeros * mean * mean, weight, count)


def feature_moments(schema: Schema) -> Reduction[Any, tuple[Present, int]]:
    """Return the pass that finds the moments and counts the rows. It refuses infinity."""
    whole = diagonal_reduction(schema.changed(n_targets=0))
    return Reduction(
        "features",
        partial(_Features.zero, whole, schema.n_features),
        partial(_Features.add, whole=whole),
        whole.nbytes + 32 * schema.n_features,
        partial(_Features.joined, whole=whole),
    )


def require_no_infinity(tile: Tile) -> None:
    """Raise an error that locates the first infinite feature, if there is one."""
    if not complete(tile).all():
        FillMissing(np.zeros(tile.schema.n_features))(tile).require_finite_features()


def _has_full_column(tile: Tile) -> bool:
    """Tell whether a sparse column has no zeros, so that its raw sum of squares may cancel."""
    return tile.S is not None and np.bincount(tile.matrix().indices, minlength=1).max() >= len(tile)


@dataclass
class _Features:
    """Most tiles go to the solvers' total, which is several times faster, and the rest to ours."""

    whole: Any
    rest: Present
    n_rows: int = 0

    @classmethod
    def zero(cls, whole: Reduction[Any], n_features: int) -> Self:
        return cls(whole.start(), Present.zero(n_features))

    def add(self, tile: Tile, whole: Reduction[Any]) -> None:
        tile = replace(tile, y=np.empty((len(tile.X), 0)))
        if complete(tile).all() and not _has_full_column(tile):
            whole.add(self.whole, tile)
        else:
            require_no_infinity(tile)
            self.rest.add(tile)
        self.n_rows += len(tile)

    def merge(self, other: Self) -> None:
        self.whole.merge(other.whole)
        self.rest.merge(other.rest)
        self.n_rows += other.n_rows

    def joined(self, whole: Reduction[Any]) -> tuple[Present, int]:
        total = whole.finalize(self.whole)
        means, p = total.means, len(total.squares)
        weight, count = np.full(p, float(means.weight)), np.full(p, means.count)
        found = Present(means.values, total.squares.copy(), weight, count)
        found.merge(self.rest)
        return found, self.n_rows
