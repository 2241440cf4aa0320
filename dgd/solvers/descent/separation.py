"""Notice a loss that has no lowest point, as that of separable classes has not."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.families.base import Family
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import margins
from dgd.solvers.objective import Objective
from dgd.storage.records import record

_NOISE = 1e-6  # what a step still does to other rows, as a share of what it does to these


class NoOptimum(DataError):
    """The loss has no lowest point. `terms` marks the coefficients that would grow for ever."""

    def __init__(self, terms: NDArray[np.bool_]) -> None:
        super().__init__("The loss has no lowest point.")
        self.terms = terms


@record("Moves", "gain harm")
@dataclass
class Moves:
    """For some directions, the most that any row's margin moves its own way, and the other way.

    A direction with no move the other way is a direction of separation.
    """

    gain: Any = 0.0
    harm: Any = 0.0

    def add(self, tile: Tile, family: Family, directions: Floats) -> None:
        moves = margins(tile, directions)
        signs = family.separation_signs(tile.active(tile.target(0)))[:, None]
        own_way = np.where(signs == 0, -np.abs(moves), signs * moves)
        self.merge(type(self)(own_way.max(axis=0), -own_way.min(axis=0)))

    def merge(self, other: Self) -> None:
        self.gain, self.harm = np.maximum(self.gain, other.gain), np.maximum(self.harm, other.harm)


def can_separate(objective: Objective) -> bool:
    return bool(objective.family.separation_message) and not objective.penalty


def require_optimum(objective: Objective, directions: Floats, spread: Floats) -> None:
    """Raise if the loss falls for ever along any of the rows of `directions`. It takes a pass."""
    if can_separate(objective):
        add = partial(Moves.add, family=objective.family, directions=directions)
        found = objective.reduce(Reduction("separation", Moves, add))
        endless = (found.gain > 0) & (found.harm <= _NOISE * found.gain)
        if endless.any():
            moves = np.abs(directions[np.argmax(endless), :-1]) * spread
            raise NoOptimum(moves >= 1e-3 * moves.max())
