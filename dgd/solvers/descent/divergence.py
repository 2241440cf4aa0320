"""Explain a divergence, with a learning rate that works."""

import math

import numpy as np
from scipy.linalg import eigvalsh

from dgd.errors import DivergenceError
from dgd.families.gaussian import Squared
from dgd.solvers.objective import Objective
from dgd.solvers.settings import Settings

_MOST_FEATURES_FOR_EIGENVALUE = 1000


def divergence(objective: Objective, settings: Settings, ridge: float) -> DivergenceError:
    longest, limit = objective.longest_row(by_row=settings.solver == "sgd"), ""
    if settings.stochastic:
        curvature = longest.square
    elif objective.n_features <= _MOST_FEATURES_FOR_EIGENVALUE:
        curvature = _largest_eigenvalue(objective)
        if isinstance(objective.loss, Squared) and not ridge:
            limit = f" Gradient descent is stable only below {2 / curvature:.5g}."
    else:
        outline, p = objective.survey(False).outline, objective.n_features
        means = outline.means.values[:p]
        curvature = float(1 + means @ means + outline.squares[:p].sum() / outline.means.weight)
    curvature = curvature * objective.loss.steepest(longest.largest_y) + ridge
    works = _rounded_down(1 / curvature)
    given = "This schedule" if callable(settings.rate) else "This learning rate"
    return DivergenceError(
        f"{given} is too large for the data: the loss grows. Use learning_rate={works:g}, which "
        f"works, or learning_rate='auto', which needs no tuning or scaling.{limit}",
        works,
    )


def _largest_eigenvalue(objective: Objective) -> float:
    """Of XᵀX/m, with a column of ones for the intercept."""
    moments, p = objective.moments(), objective.n_features
    means = np.append(moments.means.values[:p], float(objective.fit_intercept))
    hessian = np.outer(means, means)
    hessian[:p, :p] += moments.scatter[:p, :p] / moments.means.weight
    return float(eigvalsh(hessian, lower=False, subset_by_index=(p, p))[0])


def _rounded_down(value: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.floor(value / unit) * unit:.2g}")
