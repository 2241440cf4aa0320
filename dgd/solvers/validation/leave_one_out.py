"""The exact leave-one-out error of ridge regression, for any number of penalties in one pass."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dgd.jit import kernel
from dgd.rows import Floats, Reduction, Tile
from dgd.rows.products import project
from dgd.solvers.direct.equations import Equations
from dgd.solvers.direct.wide import Rows
from dgd.solvers.objective import Objective
from dgd.stats.means import Centring
from dgd.stats.moments import Moments
from dgd.storage.records import record


def from_moments(objective: Objective, moments: Moments, alphas: Floats) -> Floats:
    """Return Σ w·error² for each alpha.

    Coordinates that whiten the weakest ridge can be rotated so that they make all others diagonal.
    """
    p, fit_intercept, means = objective.n_features, objective.fit_intercept, moments.means
    equations = Equations(moments, p, fit_intercept)
    unit = equations.strengths(replace(objective.penalty, l2=1.0)).l2
    root = equations.factorise(alphas.min() * unit)[0].root(p)
    eigenvalues, rotation = np.linalg.eigh(root.T * unit @ root)
    # The last coordinate is the intercept's, which no penalty shrinks.
    directions = np.zeros((p + 1, len(rotation) + 1))
    directions[:-1, :-1] = root @ rotation
    directions[-1, -1] = means.weight**-0.5 if fit_intercept else 0.0
    eigenvalues = np.append(np.maximum(eigenvalues, 0), 0.0)
    shrinkage = 1 / (1 + eigenvalues[:, None] * (alphas - alphas.min()))
    coefs = shrinkage[:, :, None] * (equations.cross @ directions[:-1]).T[:, None]
    centre = Centring.of(means, len(means.shift), fit_intercept).centre
    ridges = Ridges(centre[:p], directions, shrinkage, coefs, centre[p:])
    start, add = partial(LeftOut.zero, len(alphas)), partial(LeftOut.add, ridges=ridges)
    return objective.reduce(Reduction("leave-one-out", start, add)).squared


def from_rows(objective: Objective, rows: Rows, alphas: Floats) -> Floats:
    """Return the same for wide data. With G = (XXᵀ + α)⁻¹, a row's error is (G·y)ᵢ / Gᵢᵢ."""
    unit = replace(objective.penalty, l2=1.0).strengths(rows.means.weight, rows.spread).l2
    products = rows.X / unit @ rows.X.T
    # The intercept is not penalised, so its direction is lifted above the others and left out.
    products += 2 * np.trace(products) * np.outer(rows.null, rows.null)
    sizes, U = np.linalg.eigh(products)
    kept = slice(-1 if objective.fit_intercept else None)
    sizes, U = np.maximum(sizes[kept], 0), U[:, kept]
    inverses = (1 / (sizes + alpha) for alpha in alphas)
    errors = ((U * g) @ (U.T @ rows.y) / (U**2 @ g)[:, None] for g in inverses)
    return np.array([(each**2).mean(axis=1).sum() for each in errors])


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
            Z, w = project(piece, ridges.centre, ridges.directions), piece.active(piece.weights)
            fitted = (Z @ ridges.coefs.reshape(rank, -1)).reshape(len(Z), n_penalties, n_targets)
            Z *= Z
            y = piece.active(piece.y) - ridges.y_centre
            _add_errors(fitted, y, w, Z @ ridges.shrinkage, self.squared)

    def merge(self, other: Self) -> None:
        self.squared += other.squared


@kernel
def _add_errors(fitted: Floats, y: Floats, w: Floats, leverage: Floats, squared: Floats) -> None:
    """Add Σ w·error² to `squared`. `leverage` is for a weight of 1."""
    n, n_penalties, n_targets = fitted.shape
    for a in range(n_penalties):
        for k in range(n_targets):
            total = 0.0
            for i in range(n):
                room = max(1 - w[i] * leverage[i, a], 1e-30)
                total += w[i] * ((fitted[i, a, k] - y[i, k]) / room) ** 2
            squared[a] += total / n_targets
