"""Notice a loss that has no lowest point, as that of separable classes has not.

A direction separates if it moves some margins the way that lowers their loss for ever, and none the
other way. Signs decide that, not sizes. A descent's own direction also stirs the rows that it does
not separate, so that part of it is fitted by least squares and taken out first.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dgd.errors import DataError
from dgd.families.base import Family
from dgd.families.gaussian import Gaussian
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import dot_rows, margins
from dgd.solvers.descent.conjugate import ConjugateDescent
from dgd.solvers.objective import Objective
from dgd.solvers.penalty import Penalty
from dgd.solvers.plan import plan
from dgd.solvers.settings import Settings
from dgd.stats.means import EPSILON
from dgd.storage.records import record

_PROMISING = 30  # times further than any margin moves the wrong way, some move their own
_CLEANING = Settings(tol=1e-11, max_iter=200)
_RESTLESS = 0.01  # a move of a margin that a descent's last step has no other reason for
_MOST_CLEANINGS = 3
_LEFT_BY_CLEANING = 1e-6  # of the moves that it takes out


class NoOptimum(DataError):
    """The loss has no lowest point. `terms` marks the coefficients that would grow for ever."""

    def __init__(self, terms: NDArray[np.bool_]) -> None:
        super().__init__("The loss has no lowest point.")
        self.terms = terms


@record("Moves", "gain harm")
@dataclass
class Moves:
    """For some directions, the most that any row's margin moves its own way, and the other way."""

    gain: Any = 0.0
    harm: Any = 0.0

    def add(self, tile: Tile, family: Family, directions: Floats) -> None:
        own_way = _own_way(tile, family, directions)
        self.merge(type(self)(own_way.max(axis=0), -own_way.min(axis=0)))

    def merge(self, other: Self) -> None:
        self.gain, self.harm = np.maximum(self.gain, other.gain), np.maximum(self.harm, other.harm)


def can_separate(family: Family, penalty: Penalty) -> bool:
    """Tell whether some rows may send a coefficient to infinity."""
    holds_all = (penalty.l1 or penalty.l2) and not penalty.spares_some
    return bool(family.separation_message) and not holds_all


def require_optimum(objective: Objective, directions: Floats, final: bool = False) -> None:
    """Raise if the loss falls for ever along a row of `directions`, or one close to it.

    It takes a pass, and some more if a direction looks like one. With `final`, the first row is a
    descent's last move, which may also stir rows that are fitted too well to matter.
    """
    if not can_separate(objective.family, objective.penalty):
        return
    found = _moves(objective, directions := objective.penalty.free_part(directions))
    candidates = list(zip(directions[:, None], found.gain, found.harm, strict=True))
    if final and min(found.gain[0], found.harm[0]) > _RESTLESS:
        candidates.append(_cleaned(objective, directions[:1], found.gain[0] / 100))
    for candidate in candidates:
        if (endless := _separating(objective, *candidate)) is not None:
            diagonal = objective.statistics().diagonal
            sizes = np.abs(endless[0, :-1]) * diagonal.means.spread(diagonal.squares)[:-1]
            raise NoOptimum(sizes >= 1e-3 * sizes.max())


def _separating(objective: Objective, direction: Floats, gain: float, harm: float) -> Floats | None:
    """Return the part of `direction` that separates, if there is one."""
    for _ in range(_MOST_CLEANINGS):
        if gain <= _PROMISING * harm:
            break
        if not harm:
            return direction
        direction, kept, left = _cleaned(objective, direction, _PROMISING / 3 * harm)
        # What a cleaning leaves by its own error can move an outlier too, but never twice alike.
        if abs(kept - gain) < 1e-3 * gain and left < max(_LEFT_BY_CLEANING * harm, EPSILON * kept):
            return direction
        if kept < _PROMISING * harm:  # it was all stirring, as that of an outlier is
            break
        gain, harm = kept, left
    return None


def _cleaned(objective: Objective, direction: Floats, limit: float) -> tuple[Floats, float, float]:
    """Take out all that moves the rows which gain up to `limit`. Also return the gain and harm."""
    rest = objective.through(partial(_stirred, objective.family, direction, limit))
    rest = replace(rest, family=Gaussian(), penalty=Penalty())
    cleaning = plan(rest.shape, rest.family, rest.penalty, _CLEANING, direct=False)
    (descent := ConjugateDescent.on_rows(rest, cleaning)).finish()
    direction = objective.penalty.free_part(direction - descent.iterate().theta)
    found = _moves(objective, direction)
    return direction, found.gain[0], found.harm[0]


def _moves(objective: Objective, directions: Floats) -> Moves:
    add = partial(Moves.add, family=objective.family, directions=directions)
    return objective.reduce(Reduction("separation", Moves, add))


def _own_way(tile: Tile, family: Family, directions: Floats) -> Floats:
    """Return how far each margin moves the way that lowers its loss for ever; 0 for rounding."""
    moves, S = margins(tile, directions), tile.S
    S = None if S is None else S._replace(values=np.abs(S.values))
    rounding = 16 * EPSILON * dot_rows(np.abs(tile.X), S, tile.rows, np.abs(directions))
    moves[np.abs(moves) <= rounding] = 0.0
    signs = family.separation_signs(tile.active(tile.target(0)))[:, None]
    return np.where(signs == 0, -np.abs(moves), signs * moves)


def _stirred(family: Family, direction: Floats, limit: float, tile: Tile) -> Tile:
    """Keep the rows that gain no more than `limit`, with their moves as the target."""
    moves = np.zeros((len(tile.X), 1))
    moves[tile.rows] = margins(tile, direction)
    return replace(tile.select(_own_way(tile, family, direction)[:, 0] <= limit), y=moves)
