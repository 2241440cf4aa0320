"""The exact leave-one-out error of ridge regression, for any number of penalties in one pass."""

from dataclasses import replace
from functools import partial

import numpy as np

from dgd.core.left_out import LeftOut, Ridges
from dgd.core.moments import Moments
from dgd.core.objective import Objective
from dgd.core.passes import Reduction
from dgd.core.tile import Floats
from dgd.solvers.direct import Equations
from dgd.solvers.wide import Rows


def from_moments(objective: Objective, moments: Moments, alphas: Floats) -> Floats:
    """Σ w·error² for each alpha.

    Coordinates that whiten the weakest ridge can be turned so that they make all others diagonal.
    """
    p, fit_intercept, means = objective.n_features, objective.fit_intercept, moments.means
    equations = Equations(moments, p, fit_intercept)
    unit = equations.strengths(replace(objective.penalty, l2=1.0)).l2
    root = equations.factorise(alphas.min() * unit)[0].root(p)
    stiffness, turn = np.linalg.eigh(root.T * unit @ root)
    # The last coordinate is the intercept's, which no penalty shrinks.
    directions = np.zeros((p + 1, len(turn) + 1))
    directions[:-1, :-1], directions[-1, -1] = root @ turn, fit_intercept / np.sqrt(means.weight)
    stiffness = np.append(np.maximum(stiffness, 0), 0.0)
    shrinkage = 1 / (1 + stiffness[:, None] * (alphas - alphas.min()))
    coefs = shrinkage[:, :, None] * (equations.cross @ directions[:-1]).T[:, None]
    centre = means.values * fit_intercept
    ridges = Ridges(centre[:p], directions, shrinkage, coefs, centre[p:])
    start, add = partial(LeftOut.zero, len(alphas)), partial(LeftOut.add, ridges=ridges)
    return objective.reduce(Reduction("leave-one-out", start, add)).squared


def from_rows(objective: Objective, rows: Rows, alphas: Floats) -> Floats:
    """The same for wide data. With G = (XXᵀ + α)⁻¹, a row's error is (G·y)ᵢ / Gᵢᵢ."""
    unit = replace(objective.penalty, l2=1.0).strengths(rows.means.weight, rows.spread).l2
    products = rows.X / unit @ rows.X.T
    # The intercept is not penalised, so its direction is lifted above the others and left out.
    products += 2 * np.trace(products) * np.outer(rows.null, rows.null)
    sizes, U = np.linalg.eigh(products)
    kept = slice(len(sizes) - objective.fit_intercept)
    sizes, U = np.maximum(sizes[kept], 0), U[:, kept]
    inverses = (1 / (sizes + alpha) for alpha in alphas)
    errors = ((U * g) @ (U.T @ rows.y) / (U**2 @ g)[:, None] for g in inverses)
    return np.array([(each**2).mean(axis=1).sum() for each in errors])
