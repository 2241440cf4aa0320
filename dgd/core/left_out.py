"""Leave-one-out errors of ridge regression: a row's residual over 1 − its leverage."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dgd.core.jit import kernel
from dgd.core.products import project
from dgd.core.records import record
from dgd.core.tile import Floats, Tile


@dataclass(frozen=True)
class Ridges:
    """Fits for several penalties, in coordinates z = [x − centre, 1]·directions that all share."""

    centre: Floats
    directions: Floats
    shrinkage: Floats  # (coordinates, penalties): a leverage is w·z²·shrinkage
    coefs: Floats  # (coordinates, penalties, targets)
    y_centre: Floats


@record("LeftOut", "squared")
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
            fitted = (Z @ ridges.coefs.reshape(rank, -1)).reshape(len(Z), n_penalties, n_targets)
            Z *= Z
            y = piece.counted(piece.y) - ridges.y_centre
            _add_errors(fitted, y, w, Z @ ridges.shrinkage, self.squared)

    def merge(self, other: Self) -> None:
        self.squared += other.squared


@kernel
def _add_errors(fitted: Floats, y: Floats, w: Floats, reach: Floats, squared: Floats) -> None:
    """A row's leverage is w·reach."""
    n, n_penalties, n_targets = fitted.shape
    for a in range(n_penalties):
        for k in range(n_targets):
            total = 0.0
            for i in range(n):
                room = max(1 - w[i] * reach[i, a], 1e-30)
                total += w[i] * ((fitted[i, a, k] - y[i, k]) / room) ** 2
            squared[a] += total / n_targets
