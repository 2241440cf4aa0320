"""The sums of the softmax loss. All classes share one read of each tile, in `slabs`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy  # which loads `special` on first use

from dgd.families.base import explained
from dgd.families.elementary import exp
from dgd.jit import kernel
from dgd.rows import Array, Floats, Reduction, Tile
from dgd.rows.reduction import require_rows
from dgd.stats.gradient import Gradient
from dgd.stats.slabs import Slab, add_sparse_rows, slabs
from dgd.storage.records import record


def _residuals(slab: Slab, theta: Floats) -> tuple[float, Floats]:
    """Return Σ w·loss, and each class's probability, less 1 for the row's own."""
    loss = _to_residuals(residuals := slab.margins(theta), _classes(slab), slab.w)
    if not np.isfinite(loss):
        slab.tile.require_finite()
    return loss, residuals


def _shares(slab: Slab, theta: Floats) -> tuple[Floats, Floats]:
    """Return each class's probability p, and p·(1 − p)."""
    residuals = _residuals(slab, theta)[1]
    own = np.arange(len(residuals)), _classes(slab)
    p, rest = residuals.copy(), 1 - residuals
    p[own], rest[own] = 1 + residuals[own], -residuals[own]
    return p, p * rest


def _classes(slab: Slab) -> Array:
    return slab.tile.active(slab.tile.y)[:, 0].astype(np.intp)


def add_gradient(total: Gradient, tile: Tile, theta: Floats, centre: Floats) -> None:
    """Add to a total whose slope is transposed too."""
    with np.errstate(over="ignore", invalid="ignore"):  # the line search steps back
        for slab in slabs(tile, centre, theta.shape[1]):
            loss, residuals = _residuals(slab, theta)
            if tile.weight is not None:
                residuals *= slab.w[:, None]
            slab.add_rows(residuals, total.slope)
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
            p, variance = _shares(slab, theta)
            p *= np.sqrt(slab.w)[:, None]
            products = p.T @ p
            np.fill_diagonal(products, -slab.w @ variance)
            self.classes -= products
            if (S := slab.S) is not None:
                squares = S._replace(values=np.square(S.values, dtype=np.float64))
                add_sparse_rows(squares, slab.w[:, None] * variance, self.diagonal)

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
            p, variance = _shares(slab, theta)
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
            gains = moves[np.arange(len(moves)), _classes(slab)] - moves.min(axis=1)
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
    def reduction(cls, theta: Floats) -> "Reduction[ClassScores]":
        """Return the pass for a θ that has a row for each class."""
        add = partial(cls.add, theta=np.ascontiguousarray(theta.T))
        return Reduction("score", partial(cls.zero, len(theta)), add)

    @classmethod
    def zero(cls, n_classes: int) -> Self:
        return cls(np.zeros(n_classes))

    def add(self, tile: Tile, theta: Floats) -> None:
        for slab in slabs(tile, np.zeros(tile.X.shape[1]), len(self.weights)):
            margins, y = slab.margins(theta), _classes(slab)
            right = float(slab.w @ (margins.argmax(axis=1) == y))
            if not np.isfinite(margins).all():
                slab.tile.require_finite()
            weights = np.bincount(y, slab.w, len(self.weights)).astype(np.float64)
            loss = _to_residuals(margins, y, slab.w)
            self.merge(replace(self, weights=weights, loss=loss, right=right, count=len(y)))

    def merge(self, other: Self) -> None:
        self.weights = self.weights + other.weights
        self.loss += other.loss
        self.right += other.right
        self.count += other.count

    def scores(self) -> dict[str, float]:
        require_rows(self.count)
        weight = float(self.weights.sum())
        loss, entropy = self.loss / weight, float(scipy.special.entr(self.weights / weight).sum())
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
