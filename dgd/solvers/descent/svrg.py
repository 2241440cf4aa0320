"""Variance-reduced stochastic descent (SVRG) for the squared loss, in whitened coordinates.

With g the full gradient at the epoch's start and δ the distance gone since, a batch B steps by
δ ← δ − rate·Σ w·(z·zᵀδ + g). The noise is in proportion to δ, so it dies out near the optimum.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.jit import kernel
from dgd.rows.positions import Positions
from dgd.rows.products import standardised
from dgd.rows.randomness import scramble, shuffled
from dgd.rows.sparse import SparseRows
from dgd.rows.tile import Floats, Tile
from dgd.solvers.descent.preconditioner import Preconditioner
from dgd.solvers.descent.textbook_kernels import NO_SHUFFLE
from dgd.storage.records import record


@dataclass(frozen=True)
class Epoch:
    """What all the chains of one epoch share."""

    whitening: Preconditioner
    gradient: Floats  # (targets, features), whitened
    rate: float
    batch_size: int
    seed: int


@record("Chains", "delta owed count")
@dataclass
class Chains:
    """Each block runs its own chain of updates, and their ends are averaged."""

    delta: Floats  # (targets, features)
    # With sparse rows, δ is `delta` + a·g + b·(whitened centre): parts of every step that would
    # cost a pass over all columns. This holds a, b and delta·(whitened centre) for each target.
    owed: Floats
    count: int = 0

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape), np.zeros((shape[0], 3)))

    def add(self, tile: Tile, epoch: Epoch) -> None:
        rows, whitening = _order(tile, epoch), epoch.whitening
        Z = whitening.turn(standardised(tile.X, rows, whitening.centre, whitening.scale))
        weights = tile.weights[rows]
        for delta, pull in zip(self.delta, epoch.gradient, strict=True):
            if epoch.batch_size == 1:
                _chain_of_rows(Z, weights, pull, epoch.rate, delta)
            else:
                _chain_of_batches(Z, weights, pull, epoch.rate, epoch.batch_size, delta)
        self.count += len(rows)

    def add_sparse(self, tile: Tile, epoch: Epoch, offset: Floats, products: Floats) -> None:
        """`offset` is the whitened centre of the sparse columns; `products`, offset·[g, offset]."""
        S = tile.csr
        assert S is not None
        rows, whitening = _order(tile, epoch), epoch.whitening
        Z = standardised(tile.X, rows, whitening.centre, whitening.scale)
        data = Z, S, tile.weights, rows, whitening.scale, offset, epoch.rate, epoch.batch_size
        for k, pull in enumerate(epoch.gradient):
            _sparse_chain(*data, pull, products[k], products[-1], self.delta[k], self.owed[k])
        self.count += len(rows)

    def merge(self, other: Self) -> None:
        self.count += other.count
        share = other.count / max(self.count, 1)
        self.delta += share * (other.delta - self.delta)
        self.owed += share * (other.owed - self.owed)


def _order(tile: Tile, epoch: Epoch) -> Positions:
    if epoch.seed == NO_SHUFFLE:
        return tile.rows
    return shuffled(tile.rows, scramble(epoch.seed, tile.numbers[0]))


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
def _sparse_chain(
    Z: Floats,
    S: SparseRows,
    w: Floats,
    rows: Positions,
    scale: Floats,
    offset: Floats,
    rate: float,
    batch_size: int,
    gradient: Floats,
    offset_gradient: float,
    offset_square: float,
    delta: Floats,
    owed: Floats,
) -> None:
    """The same updates at the cost of the stored values. Each row's rate is cut on its own."""
    a, b, offset_delta = owed[0], owed[1], owed[2]
    moves = np.empty(min(batch_size, len(rows)))
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        for t, i in enumerate(batch):
            margin = -(offset_delta + a * offset_gradient + b * offset_square)
            length = offset_square
            for j in range(Z.shape[1]):
                margin += Z[start + t, j] * (delta[j] + a * gradient[j])
                length += Z[start + t, j] ** 2
            for at in range(S.starts[i], S.starts[i + 1]):
                c = S.columns[at]
                z = S.values[at] * scale[c]
                margin += z * (delta[c] + a * gradient[c] + b * offset[c])
                length += z * (z - 2 * offset[c])
            moves[t] = margin * min(rate * w[i], 1.0 / (len(batch) * abs(length)))
        for t, i in enumerate(batch):
            for j in range(Z.shape[1]):
                delta[j] -= moves[t] * Z[start + t, j]
            for at in range(S.starts[i], S.starts[i + 1]):
                c = S.columns[at]
                move = moves[t] * S.values[at] * scale[c]
                delta[c] -= move
                offset_delta -= move * offset[c]
            a, b = a - rate * w[i], b + moves[t]
    owed[0], owed[1], owed[2] = a, b, offset_delta
