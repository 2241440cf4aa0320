"""Iterative refinement of least squares, with the gradient in twice the working precision."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dgd.rows import Floats
from dgd.solvers.direct.equations import Equations
from dgd.solvers.objective import Objective
from dgd.stats.means import EPSILON, Centring

_MOST_STEPS = 8


def refine(
    objective: Objective,
    equations: Equations,
    newton_step: Callable[[Floats, Floats], Floats],
    error: float,
    theta: Floats,
) -> tuple[Floats, Floats]:
    """Take Newton steps on the precise gradient. Return θ and the residual sums of squares.

    `newton_step` takes the coefficients and minus their gradient, and leaves the share `error`.
    """
    ridge = equations.strengths(objective.penalty).l2
    means, precise = equations.moments.means, replace(objective, precise=True)
    centring = Centring.of(means, objective.n_features, objective.fit_intercept)
    lost = np.zeros(len(theta))
    for _ in range(_MOST_STEPS):
        theta = np.column_stack([theta[:, :-1], theta[:, -1] + lost])
        measured = precise.gradient(theta)
        gradient, coef = measured.slope, theta[:, :-1]
        gradient[:, :-1] += ridge * coef
        if not objective.fit_intercept:
            gradient[:, -1] = 0.0
        step = centring.solve(-gradient, partial(newton_step, coef), means.weight)
        squares = 2 * measured.loss + coef**2 @ ridge + np.einsum("kj,kj->k", step, gradient)
        theta = theta + step
        # Large means magnify the coefficients' rounding, which would drown the next gradient.
        lost = (step[:, :-1] - (theta[:, :-1] - coef)) @ centring.centre
        moved, size = (np.abs(each[:, :-1]) @ equations.sizes for each in (step, theta))
        if (moved * min(error, 1) <= 0.1 * EPSILON * size).all():
            break
    return theta, np.maximum(squares, 0.0)
