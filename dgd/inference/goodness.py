"""How much of y a fit explains, and the test that it explains nothing."""

import math

import numpy as np
from scipy.linalg import eigh

from dgd.families.base import Family
from dgd.inference.hessian import Hessian
from dgd.inference.training import Sums
from dgd.rows import Floats


def deviance_explained(family: Family, sums: Sums) -> float:
    means = [each / sums.weight for each in sums.measures]
    return family.scores(sums.loss / sums.weight, means)["d2"]


def unexplained(sums: Sums, centred: bool) -> float:
    """Return 1 − R²: the residuals' share of the squares of y, about its mean or about zero."""
    total = sums.y_squares + (0.0 if centred else sums.weight * sums.y_mean**2)
    return float(sums.pearson / total) if total > 0 else math.nan


def robust_f(theta: Floats, hessian: Hessian, root: Floats, K: Floats, n_tested: int) -> float:
    """Return Wald's F for the hypothesis that the fit is constant, or zero if it has no constant.

    K is the covariance of the scores along `root`, a root of the inverse Hessian. The result is
    NaN if K is singular.
    """
    assert hessian.equations is not None
    root, K = root[:-1, :-1], K[:-1, :-1]
    whitened = hessian.equations.times(theta[:, :-1])[0] @ root
    if hessian.has_constant and not hessian.fit_intercept:
        constant = hessian.means.values[: len(root)] @ root
        others = np.eye(len(K)) - np.outer(constant, constant) / (constant @ constant)
        whitened, K = whitened @ others, others @ K @ others
    sizes, vectors = eigh(K, check_finite=False)
    if not sizes[-n_tested] > 1e-12 * sizes[-1]:
        return math.nan
    return float(((whitened @ vectors[:, -n_tested:]) ** 2 / sizes[-n_tested:]).mean())
