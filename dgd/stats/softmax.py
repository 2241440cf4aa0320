"""The sums of the softmax loss. All classes share one read of each tile, by matrix products.

Here θ is transposed: it has a column for each class, and the intercepts in its last row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import entr

from dgd.families.base import explained
from dgd.families.elementary import exp
from dgd.jit import kernel
from dgd.rows import Array, Floats, Tile
from dgd.rows.products import standardised
from dgd.rows.reduction import require_rows
from dgd.rows.sparse import SparseRows
from dgd.stats.gradient import Gradient
from dgd.storage.records import record

_SLAB_VALUES, _FEWEST_ROWS = 2**16, 256  # a slab stays in the cache, and is enough for BLAS


@dataclass(frozen=True)
class Slab:
    """A few active rows, with their dense columns centred."""

    tile: Tile
    X: Floats
    S: SparseRows | None

    @cached_property
    def y(self) -> Array:
        return self.tile.active(self.tile.y)[:, 0].astype(np.intp)

    @cached_property
    def w(self) -> Floats:
        return self.tile.active(self.tile.weights)

    def margins(self, theta: Floats) -> Floats:
        values = self.X @ theta[: self.X.shape[1]]
        values += theta[-1]
        if self.S is not None:
            _add_sparse_margins(self.S, theta, values)
        return values

    def fitted(self, theta: Floats) -> tuple[float, Floats]:
        """Return Σ w·loss, and each class's probability, less 1 for the row's own."""
        loss = _to_residuals(residuals := self.margins(theta), self.y, self.w)
        if not np.isfinite(loss):
            self.tile.require_finite()
        return loss, residuals

    def shares(self, theta: Floats) -> tuple[Floats, Floats]:
        """Return each class's probability p, and p·(1 − p)."""
        residuals = self.fitted(theta)[1]
        own = np.arange(len(self.y)), self.y
        p, rest = residuals.copy(), 1 - residuals
        p[own], rest[own] = 1 + residuals[own], -residuals[own]
        return p, p * rest


def slabs(tile: Tile, centre: Floats, row_values: int) -> Iterator[Slab]:
    """Split a tile, for work that needs so many values for each row besides its dense columns."""
    size, ones = max(_SLAB_VALUES // (row_values + len(centre)), _FEWEST_ROWS), np.ones(len(centre))
    for first in range(0, len(tile), size):
        own = tile.select(slice(first, first + size))
        S = None if tile.S is None else tile.S.take(own.rows).compressed()
        yield Slab(own, standardised(tile.X, own.rows, centre, ones), S)


def add_gradient(total: Gradient, tile: Tile, theta: Floats, centre: Floats) -> None:
    """Add to a total whose slope is transposed too."""
    with np.errstate(over="ignore", invalid="ignore"):  # the line search steps back
        for slab in slabs(tile, centre, theta.shape[1]):
            loss, residuals = slab.fitted(theta)
            if tile.weight is not None:
                residuals *= slab.w[:, None]
            total.slope[: len(centre)] += slab.X.T @ residuals
            total.slope[-1] += np.ones(len(residuals)) @ residuals
            if slab.S is not None:
                _add_sparse_slopes(slab.S, residuals, total.slope)
            total.loss += loss
            total.weight += float(slab.w.sum())
    total.count += len(tile)


@record("SoftmaxCurvature", "classes diagonal")
@dataclass
class Curvature:
    """Parts of the Hessian Σ w·(diag(p) − ppᵀ) ⊗ xxᵀ."""

    classes: Floats  # the block of the intercepts
    diagonal: Floats  # shaped as θ, but only for the sparse columns

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros((shape[1], shape[1])), np.zeros(shape))

    def add(self, tile: Tile, theta: Floats, centre: Floats) -> None:
        for slab in slabs(tile, centre, theta.shape[1]):
            p, variance = slab.shares(theta)
            p *= np.sqrt(slab.w)[:, None]
            products = p.T @ p
            np.fill_diagonal(products, -slab.w @ variance)
            self.classes -= products
            if (S := slab.S) is not None:
                squares = S._replace(values=np.square(S.values, dtype=np.float64))
                _add_sparse_slopes(squares, slab.w[:, None] * variance, self.diagonal)

    def merge(self, other: Self) -> None:
        self.classes += other.classes
        self.diagonal += other.diagonal


@record("SoftmaxHessian", "matrix")
@dataclass
class Hessian:
    """The whole Hessian, class by class."""

    matrix: Floats

    @classmethod
    def zero(cls, size: int) -> Self:
        return cls(np.zeros((size, size)))

    def add(self, tile: Tile, theta: Floats, centre: Floats) -> None:
        q, k = theta.shape
        blocks, own = self.matrix.reshape(k, q, k, q), np.arange(k)
        for slab in slabs(tile, centre, theta.size // 4):
            p, variance = slab.shares(theta)
            X = np.zeros((len(p), q)) if slab.S is None else slab.S.matrix(q).toarray()
            X = X.astype(np.float64, copy=False)
            X[:, : len(centre)], X[:, -1] = slab.X, 1.0
            X *= np.sqrt(slab.w)[:, None]
            # A class's own block would lose its digits as a difference, where p is nearly 1.
            within = blocks[own, :, own] + (variance.T[:, None] * X.T) @ X
            crossed = (p[:, :, None] * X[:, None]).reshape(len(p), -1)
            self.matrix -= crossed.T @ crossed
            blocks[own, :, own] = within

    def merge(self, other: Self) -> None:
        self.matrix += other.matrix


@record("LargestGain", "value")
@dataclass
class LargestGain:
    """The most that a step moves any row's own class ahead of another."""

    value: float = 0.0

    def add(self, tile: Tile, theta: Floats, centre: Floats) -> None:
        for slab in slabs(tile, centre, theta.shape[1]):
            moves = slab.margins(theta)
            gains = moves[np.arange(len(moves)), slab.y] - moves.min(axis=1)
            self.value = max(self.value, float(gains.max()))

    def merge(self, other: Self) -> None:
        self.value = max(self.value, other.value)


@dataclass
class ClassScores:
    """The sums behind the scores of a softmax model."""

    weights: Floats  # of each class
    loss: float = 0.0
    right: float = 0.0
    count: int = 0

    @classmethod
    def zero(cls, n_classes: int) -> Self:
        return cls(np.zeros(n_classes))

    def add(self, tile: Tile, theta: Floats) -> None:
        for slab in slabs(tile, np.zeros(tile.X.shape[1]), len(self.weights)):
            margins = slab.margins(theta)
            right = float(slab.w @ (margins.argmax(axis=1) == slab.y))
            if not np.isfinite(margins).all():
                slab.tile.require_finite()
            weights = np.bincount(slab.y, slab.w, len(self.weights)).astype(np.float64)
            loss = _to_residuals(margins, slab.y, slab.w)
            self.merge(replace(self, weights=weights, loss=loss, right=right, count=len(slab.y)))

    def merge(self, other: Self) -> None:
        self.weights = self.weights + other.weights
        self.loss += other.loss
        self.right += other.right
        self.count += other.count

    def scores(self) -> dict[str, float]:
        require_rows(self.count)
        weight = float(self.weights.sum())
        loss, entropy = self.loss / weight, float(entr(self.weights / weight).sum())
        d2 = explained(loss, entropy)
        return {"accuracy": self.right / weight, "log_loss": loss, "d2": d2, "deviance": 2 * loss}


@kernel
def _to_residuals(margins: Floats, y: Array, w: Floats) -> float:
    """Replace margins by the probabilities, less 1 for the row's own class. Return Σ w·loss."""
    (n, k), values, total = margins.shape, margins.reshape(-1), 0.0
    behind = np.empty(n)
    for i in range(n):
        top = margins[i, 0]
        for c in range(1, k):
            top = max(top, margins[i, c])
        for c in range(k):
            margins[i, c] -= top
        behind[i] = -margins[i, y[i]]
    for at in range(len(values)):
        values[at] = exp(values[at])
    for i in range(n):
        own, others, margins[i, y[i]] = margins[i, y[i]], 0.0, 0.0
        for c in range(k):
            others += margins[i, c]
        total += w[i] * (behind[i] + np.log(own + others) if behind[i] else np.log1p(others))
        margins[i, y[i]], share = -others, 1 / (own + others)
        for c in range(k):
            margins[i, c] *= share
    return total


@kernel
def _add_sparse_margins(S: SparseRows, theta: Floats, margins: Floats) -> None:
    for i in range(len(margins)):
        for at in range(S.starts[i], S.starts[i + 1]):
            j, value = S.columns[at], S.values[at]
            for c in range(theta.shape[1]):
                margins[i, c] += value * theta[j, c]


@kernel
def _add_sparse_slopes(S: SparseRows, factors: Floats, slope: Floats) -> None:
    for i in range(len(factors)):
        for at in range(S.starts[i], S.starts[i + 1]):
            j, value = S.columns[at], S.values[at]
            for c in range(slope.shape[1]):
                slope[j, c] += value * factors[i, c]
