"""Leave-one-out errors of ridge regression: a row's residual over 1 − its leverage."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.core.prediction import project
from dgd.core.tile import Floats, Tile


@dataclass(frozen=True)
class Ridges:
    """Fits for several penalties, in coordinates z = [x − centre, 1]·directions that all share."""

    centre: Floats
    directions: Floats
    shrinkage: Floats  # (coordinates, penalties): a leverage is w·z²·shrinkage
    coefs: Floats  # (coordinates, penalties, targets)
    y_centre: Floats


@dataclass
class LeftOut:
    squared: Floats  # Σ w·error² for each penalty, as a mean over the targets

    @classmethod
    def zero(cls, n_penalties: int) -> Self:
        return cls(np.zeros(n_penalties))

    def add(self, tile: Tile, ridges: Ridges) -> None:
        rank, n_penalties, n_targets = ridges.coefs.shape
        for piece in tile.pieces(8 * (rank + n_penalties * n_targets)):
            Z, w = project(piece, ridges.centre, ridges.directions), piece.counted(piece.weights)
            errors = (Z @ ridges.coefs.reshape(rank, -1)).reshape(len(Z), n_penalties, n_targets)
            errors -= (piece.counted(piece.y) - ridges.y_centre)[:, None]
            Z *= Z
            room = np.maximum(1 - w[:, None] * (Z @ ridges.shrinkage), 1e-30)
            self.squared += w @ ((errors**2).mean(axis=2) / room**2)

    def merge(self, other: Self) -> None:
        self.squared += other.squared
