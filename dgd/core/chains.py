"""Variance-reduced stochastic descent (SVRG) for the squared loss, in whitened coordinates.

With g the full gradient at the epoch's start and δ the distance gone since, a batch B steps by
δ ← δ − rate·Σ w·(z·zᵀδ + g). The noise is in proportion to δ, so it dies out near the optimum.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.core.jit import kernel
from dgd.core.randomness import scramble, shuffled
from dgd.core.textbook import NO_SHUFFLE
from dgd.core.tile import Floats, Positions, Tile
from dgd.core.whitening import Whitening


@dataclass
class Chains:
    """Each block runs its own chain of updates, and their ends are averaged."""

    delta: Floats  # (targets, features)
    count: int = 0

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape))

    def add(
        self,
        tile: Tile,
        whitening: Whitening,
        gradient: Floats,
        rate: float,
        batch_size: int,
        seed: int,
    ) -> None:
        rows = tile.rows
        if seed != NO_SHUFFLE:
            rows = shuffled(rows, scramble(seed, tile.numbers[0]))
        Z = whitening.turn(_standardise(tile.X, rows, whitening.centre, whitening.scale))
        weights = tile.weights[rows]
        for delta, pull in zip(self.delta, gradient, strict=True):
            if batch_size == 1:
                _chain_of_rows(Z, weights, pull, rate, delta)
            else:
                _chain_of_batches(Z, weights, pull, rate, batch_size, delta)
        self.count += len(rows)

    def merge(self, other: Self) -> None:
        self.count += other.count
        self.delta += other.count / max(self.count, 1) * (other.delta - self.delta)


@kernel
def damped_step(delta: Floats, bend: Floats, gradient: Floats, weight: float, rate: float) -> None:
    """One batch's update, where `bend` is Σ w·z·zᵀδ and `weight` is Σ w.

    The rate on `bend` is cut to what shortens δ most, so no outlier can throw δ away.
    """
    along = length = 0.0
    for j in range(len(delta)):
        along += bend[j] * delta[j]
        length += bend[j] * bend[j]
    damped = rate if rate * length <= along or length == 0 else along / length
    for j in range(len(delta)):
        delta[j] -= damped * bend[j] + rate * weight * gradient[j]


@kernel
def _chain_of_batches(
    Z: Floats, w: Floats, gradient: Floats, rate: float, batch_size: int, delta: Floats
) -> None:
    n, p = Z.shape
    bend = np.empty(p)
    for start in range(0, n, batch_size):
        bend[:] = 0.0
        weight = 0.0
        for i in range(start, min(start + batch_size, n)):
            margin = 0.0
            for j in range(p):
                margin += Z[i, j] * delta[j]
            weight += w[i]
            for j in range(p):
                bend[j] += w[i] * margin * Z[i, j]
        damped_step(delta, bend, gradient, weight, rate)


@kernel
def _chain_of_rows(Z: Floats, w: Floats, gradient: Floats, rate: float, delta: Floats) -> None:
    """`damped_step` for batches of one, where the cut rate is 1/(w·‖z‖²)."""
    n, p = Z.shape
    for i in range(n):
        margin = length = 0.0
        for j in range(p):
            margin += Z[i, j] * delta[j]
            length += Z[i, j] * Z[i, j]
        step = rate * w[i]
        damped = margin * min(step, 1.0 / length)
        for j in range(p):
            delta[j] -= damped * Z[i, j] + step * gradient[j]


@kernel
def _standardise(X: NDArray[Any], rows: Positions, centre: Floats, scale: Floats) -> Floats:
    Z = np.empty((len(rows), X.shape[1]))
    for at in range(len(rows)):
        i = rows[at]
        for j in range(X.shape[1]):
            Z[at, j] = (X[i, j] - centre[j]) * scale[j]
    return Z
