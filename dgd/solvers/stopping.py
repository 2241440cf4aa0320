"""What `tol` means. Gradients are measured in whitened coordinates, so units do not matter."""

import numpy as np

from dgd.core.tile import Floats
from dgd.solvers.settings import Settings

_ROUNDING_FLOOR = 1e-11  # of the target's spread: whitening magnifies rounding error up to this


def distance(
    settings: Settings, gradient: Floats, loss: Floats, first_gradient: Floats, first_loss: Floats
) -> Floats:
    """The gradient's size in units of the tolerance, for the target that is furthest off.

    Targets are the last axis; "first" is at zero coefficients. Full-batch descent is held to a
    share of the first gradient. Stochastic descent is held to a share of the residual, which
    puts its loss within about tol² of the optimum.
    """
    if settings.stochastic:
        scale = np.sqrt(2 * (np.maximum(loss, 0) + 1e-8 * first_loss))
    else:
        scale = first_gradient
    allowed = np.maximum(settings.tol * scale, _ROUNDING_FLOOR * np.sqrt(2 * first_loss))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(gradient == 0, 0.0, gradient / allowed).max(axis=-1)
