"""How each descent proposes its next direction when the learning rate is automatic."""

from collections.abc import Callable
from functools import partial

import numpy as np

from dgd.rows.grid import Grid
from dgd.rows.tile import Floats
from dgd.solvers.descent.batches import epoch_order, epoch_seed, large_batches
from dgd.solvers.descent.preconditioner import Preconditioner
from dgd.solvers.descent.quadratic import Quadratic
from dgd.solvers.descent.svrg import Epoch, damped_step
from dgd.solvers.settings import Settings

Propose = Callable[[Floats, int], Floats]  # from the gradient and the iteration's number

# An epoch's rates add up to this. In whitened coordinates that leaves e⁻⁴ of the distance, and
# more would let the last rows of sorted data outweigh the rest.
_EPOCH_LENGTH = 4.0


def proposer(quadratic: Quadratic, settings: Settings) -> Propose:
    if not settings.stochastic:
        return partial(_steepest, quadratic.whitening)
    if settings.solver == "minibatch":
        batches = large_batches(quadratic.objective.data.layout, settings.batch_size)
        if batches is not None:
            return partial(_epoch_of_large_batches, quadratic, settings, batches)
    whitening = quadratic.whitening.without_needless_rotation()
    if quadratic.objective.schema.n_sparse:  # a rotated row would be dense
        whitening = quadratic.whitening.diagonal(quadratic.x_mean)
    return partial(_epoch_of_chains, quadratic, settings, whitening)


def _steepest(whitening: Preconditioner, gradient: Floats, iteration: int) -> Floats:
    return -whitening.restore(whitening.whiten(gradient))


def _epoch_of_chains(
    quadratic: Quadratic,
    settings: Settings,
    whitening: Preconditioner,
    gradient: Floats,
    epoch: int,
) -> Floats:
    objective, batch_size = quadratic.objective, settings.batch_size or 1
    rows_per_chain = quadratic.n_rows / len(objective.data.layout.blocks)
    per_row = min(0.25 / objective.n_features, 1 / batch_size, _EPOCH_LENGTH / rows_per_chain)
    rate = per_row * quadratic.n_rows / quadratic.weight
    seed = epoch_seed(settings, epoch)
    delta = objective.chains(Epoch(whitening, whitening.whiten(gradient), rate, batch_size, seed))
    return whitening.restore(delta)


def _epoch_of_large_batches(
    quadratic: Quadratic, settings: Settings, batches: Grid, gradient: Floats, epoch: int
) -> Floats:
    """The update of `core.chains`, with each batch's product reduced from its own tasks."""
    whitening = quadratic.whitening
    pull = whitening.whiten(gradient)
    delta = np.zeros_like(pull)
    rate = min(_EPOCH_LENGTH, float(len(batches)))
    for index in epoch_order(settings, epoch, len(batches)):
        rows, bend = batches[index], np.zeros_like(delta)
        if delta.any():
            bend = whitening.whiten(quadratic.times(whitening.restore(delta), rows))
        for k in range(len(delta)):
            damped_step(delta[k], bend[k], pull[k], len(rows) / batches.n_rows, rate)
    return whitening.restore(delta)
