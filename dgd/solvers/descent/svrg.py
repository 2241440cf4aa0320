"""Variance-reduced stochastic descent (SVRG) for the squared loss, in whitened coordinates.

With g the full gradient at the epoch's start and δ the distance gone since, a batch B steps by
δ ← δ − rate·Σ w·(z·zᵀδ + g). The noise is in proportion to δ, so it dies out near the optimum.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dgd.jit import kernel
from dgd.rows import Floats, Grid, Positions, Reduction, SparseRows, Tile
from dgd.rows.products import standardised
from dgd.rows.randomness import scramble, shuffled
from dgd.solvers.descent.preconditioner import Preconditioner
from dgd.solvers.descent.quadratic import Quadratic
from dgd.solvers.objective import Objective
from dgd.solvers.plan import Plan
from dgd.solvers.settings import NO_SHUFFLE, Settings
from dgd.storage.records import record

# An epoch's rates add up to this. In whitened coordinates that leaves e⁻⁴ of the distance, and
# more would let the last rows of sorted data outweigh the rest.
_EPOCH_LENGTH = 4.0
_MOST_EPOCHS = 25  # by which they have done what they can. Their noise then only slows a descent


def takes_epoch(settings: Settings, iteration: int) -> bool:
    """Tell whether this iteration's direction comes from an epoch, or else from the gradient."""
    return settings.stochastic and (iteration < _MOST_EPOCHS or not settings.tol)


def epoch_step(
    objective: Objective, quadratic: Quadratic, plan: Plan, gradient: Floats, epoch: int
) -> Floats:
    """Return the step that one epoch takes from where the quadratic has this `gradient`."""
    if plan.batches is not None:
        return _in_large_batches(objective, quadratic, plan.settings, plan.batches, gradient, epoch)
    batch_size = plan.settings.batch_size or 1
    schema, rows_per_chain = objective.schema, quadratic.n_rows / len(objective.data.layout.blocks)
    if schema.n_sparse:  # a rotated row would be dense
        preconditioner = quadratic.preconditioner.keeping_sparse(quadratic.x_mean, schema.n_dense)
    else:
        preconditioner = quadratic.preconditioner.without_needless_rotation()
    per_row = min(0.25 / schema.n_features, 1 / batch_size, _EPOCH_LENGTH / rows_per_chain)
    rate, gradient = per_row * quadratic.n_rows / quadratic.weight, preconditioner.whiten(gradient)
    shared = Epoch(preconditioner, gradient, rate, batch_size, plan.settings.epoch_seed(epoch))
    offset = preconditioner.centre * preconditioner.scale
    offset[: schema.n_dense] = 0.0
    start, add = partial(Chains.zero, gradient.shape), partial(Chains.add, epoch=shared)
    if schema.n_sparse:
        products = np.append(gradient @ offset, offset @ offset)
        add = partial(Chains.add_sparse, epoch=shared, offset=offset, products=products)
    total = objective.reduce(Reduction("epoch", start, add, 4 * gradient.nbytes))
    delta, lazy = np.multiply(gradient, total.lazy[:, :1], out=gradient), total.lazy
    delta += total.delta
    del total
    delta += lazy[:, 1:2] * offset
    return preconditioner.restore(delta)


def _in_large_batches(
    objective: Objective,
    quadratic: Quadratic,
    settings: Settings,
    batches: Grid,
    gradient: Floats,
    epoch: int,
) -> Floats:
    """Run one chain, with each batch's product reduced from its own tasks."""
    whiten, restore = quadratic.preconditioner.whiten, quadratic.preconditioner.restore
    gradient, delta = whiten(gradient), np.zeros_like(gradient)
    rate = min(_EPOCH_LENGTH, float(len(batches)))
    for index in settings.epoch_order(epoch, len(batches)):
        rows, product = batches[index], np.zeros_like(delta)
        if delta.any():
            product = whiten(quadratic.times(objective, restore(delta.copy()), rows))
        for k in range(len(delta)):
            _damped_step(delta[k], product[k], gradient[k], len(rows) / batches.n_rows, rate)
    return restore(delta)


@dataclass(frozen=True)
class Epoch:
    """What all the chains of one epoch share."""

    preconditioner: Preconditioner
    gradient: Floats  # (targets, features), whitened
    rate: float
    batch_size: int
    seed: int


@record("Chains", "delta lazy count")
@dataclass
class Chains:
    """Each block runs its own chain of updates, and their ends are averaged."""

    delta: Floats  # (targets, features)
    # With sparse rows, δ is `delta` + a·g + b·(whitened centre): lazy updates, which would each
    # touch all columns. This holds a, b and delta·(whitened centre) for each target.
    lazy: Floats
    count: int = 0

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> Self:
        return cls(np.zeros(shape), np.zeros((shape[0], 3)))

    def add(self, tile: Tile, epoch: Epoch) -> None:
        rows, preconditioner = _order(tile, epoch), epoch.preconditioner
        Z = preconditioner.rotate(
            standardised(tile.X, rows, preconditioner.centre, preconditioner.scale)
        )
        weights = tile.weights[rows]
        for delta, gradient in zip(self.delta, epoch.gradient, strict=True):
            if epoch.batch_size == 1:
                _chain_of_rows(Z, weights, gradient, epoch.rate, delta)
            else:
                _chain_of_batches(Z, weights, gradient, epoch.rate, epoch.batch_size, delta)
        self.count += len(rows)

    def add_sparse(self, tile: Tile, epoch: Epoch, offset: Floats, products: Floats) -> None:
        """Add sparse rows. `offset` is their whitened centre; `products`, offset·[g, offset]."""
        S = tile.csr
        assert S is not None
        rows, preconditioner = _order(tile, epoch), epoch.preconditioner
        Z = preconditioner.rotate(
            standardised(tile.X, rows, preconditioner.centre, preconditioner.scale)
        )
        data = Z, S, tile.weights, rows, preconditioner.scale, offset, epoch.rate, epoch.batch_size
        for k, gradient in enumerate(epoch.gradient):
            _sparse_chain(*data, gradient, products[k], products[-1], self.delta[k], self.lazy[k])
        self.count += len(rows)

    def merge(self, other: Self) -> None:
        self.count += other.count
        share = other.count / max(self.count, 1)
        self.delta += share * (other.delta - self.delta)
        self.lazy += share * (other.lazy - self.lazy)


def _order(tile: Tile, epoch: Epoch) -> Positions:
    if epoch.seed == NO_SHUFFLE:
        return tile.rows
    return shuffled(tile.rows, scramble(epoch.seed, tile.numbers[0]))


@kernel
def _damped_step(
    delta: Floats, product: Floats, gradient: Floats, weight: float, rate: float
) -> None:
    """Make one batch's update, where `product` is Σ w·z·zᵀδ and `weight` is Σ w.

    The rate on `product` is cut to what shortens δ most, so no outlier can throw δ away.
    """
    along = length = 0.0
    for j in range(len(delta)):
        along += product[j] * delta[j]
        length += product[j] * product[j]
    damped = rate if rate * length <= along or length == 0 else along / length
    for j in range(len(delta)):
        delta[j] -= damped * product[j] + rate * weight * gradient[j]


@kernel
def _chain_of_batches(
    Z: Floats, w: Floats, gradient: Floats, rate: float, batch_size: int, delta: Floats
) -> None:
    n, p = Z.shape
    product = np.empty(p)
    for start in range(0, n, batch_size):
        product[:] = 0.0
        weight = 0.0
        for i in range(start, min(start + batch_size, n)):
            margin = 0.0
            for j in range(p):
                margin += Z[i, j] * delta[j]
            weight += w[i]
            for j in range(p):
                product[j] += w[i] * margin * Z[i, j]
        _damped_step(delta, product, gradient, weight, rate)


@kernel
def _chain_of_rows(Z: Floats, w: Floats, gradient: Floats, rate: float, delta: Floats) -> None:
    """Do `_damped_step` for batches of one, where the cut rate is 1/(w·‖z‖²)."""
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
    lazy: Floats,
) -> None:
    """Make the same updates at the cost of the stored values. Each row's rate is cut on its own."""
    a, b, offset_delta = lazy[0], lazy[1], lazy[2]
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
    lazy[0], lazy[1], lazy[2] = a, b, offset_delta
