"""What a loss looks like from one θ: its curvature, and whether it falls for ever."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dgd.families.base import Loss, curvature, escape, value_and_slope
from dgd.jit import kernel
from dgd.rows.products import margins
from dgd.rows.tile import Floats, Tile
from dgd.storage.records import record

_FLATTEST = 1e-30  # rows keep some weight, so that every column keeps a scale


def curved(tile: Tile, loss: Loss, theta: Floats) -> Tile:
    """The rows weighted by w·loss″. Their XᵀX is the Hessian."""
    return reweighed(tile, np.maximum(derivatives(tile, loss, theta)[2], _FLATTEST))


def derivatives(tile: Tile, loss: Loss, theta: Floats) -> Floats:
    """The loss, its slope and its curvature for each row that counts, of the first target."""
    result = _derivatives(loss, margins(tile, theta)[:, 0], tile.active(tile.target(0)))
    if not np.isfinite(result[0]).all():
        tile.require_finite()
    return result


def reweighed(tile: Tile, factors: Floats) -> Tile:
    weight = np.array(tile.weights)
    weight[tile.rows if len(tile) < len(weight) else ...] *= factors
    return replace(tile, weight=weight)


@record("Recession", "gain harm")
@dataclass
class Recession:
    """For some directions, the most that any row's margin moves its own way, and the other way.

    Along a direction with no move the other way, the loss falls for ever.
    """

    gain: Floats
    harm: Floats

    @classmethod
    def zero(cls, n_directions: int) -> Self:
        return cls(np.zeros(n_directions), np.zeros(n_directions))

    def add(self, tile: Tile, loss: Loss, directions: Floats) -> None:
        moves = margins(tile, directions)
        signs = _escapes(loss, tile.active(tile.target(0)))[:, None]
        own_way = np.where(signs == 0, -np.abs(moves), signs * moves)
        self.merge(type(self)(own_way.max(axis=0), -own_way.min(axis=0)))

    def merge(self, other: Self) -> None:
        self.gain, self.harm = np.maximum(self.gain, other.gain), np.maximum(self.harm, other.harm)


@kernel
def _derivatives(loss: Loss, margin: Floats, y: Floats) -> Floats:
    result = np.empty((3, len(y)))
    for i in range(len(y)):
        result[0, i], result[1, i] = value_and_slope(loss, margin[i], y[i])
        result[2, i] = curvature(loss, margin[i], y[i])
    return result


@kernel
def _escapes(loss: Loss, y: Floats) -> Floats:
    return np.array([escape(loss, value) for value in y])
