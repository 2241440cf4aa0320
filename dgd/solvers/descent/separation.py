"""Notice a loss that has no lowest point, as that of separable classes has not."""

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.rows.tile import Floats
from dgd.solvers.objective import Objective

_NOISE = 1e-6  # what a step still does to other rows, as a share of what it does to these


class NoOptimum(DataError):
    """`terms` marks the coefficients that would grow for ever. The model words the message."""

    def __init__(self, terms: NDArray[np.bool_]) -> None:
        super().__init__("The loss has no lowest point.")
        self.terms = terms


def can_recede(objective: Objective) -> bool:
    return not objective.penalty and any(objective.loss.escape(y) for y in (0.0, 1.0))


def require_optimum(objective: Objective, directions: Floats, spread: Floats) -> None:
    """Raise if the loss falls for ever along any of the rows of `directions`. It takes a pass."""
    if can_recede(objective):
        found = objective.recession(directions)
        endless = (found.gain > 0) & (found.harm <= _NOISE * found.gain)
        if endless.any():
            moves = np.abs(directions[np.argmax(endless), :-1]) * spread
            raise NoOptimum(moves >= 1e-3 * moves.max())
