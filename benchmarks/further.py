"""The differential search for softmax, Gamma, Tweedie, Huber and quantile fits, on the same rows.

From dgd's margins, scipy looks for a lower objective, in coordinates where the columns are
orthogonal. A fit is wrong if that gains more than `GAP` of it, beyond rounding.
"""

import warnings
from dataclasses import replace

import numpy as np
from scipy import optimize, sparse, special
from scipy.linalg import solve_triangular
from sklearn.exceptions import ConvergenceWarning

import dgd
from benchmarks import differential, problems
from benchmarks.differential import EPSILON, LONG, REFUSED, RIGHT, WARNED, WRONG

GAP = 1e-9


def run(folder, only):
    differential.search(only or "0:1000", draw, check)


def draw(seed):
    problem, rng = problems.draw(seed), np.random.default_rng([seed, 1])
    n, alpha = len(problem.y), float(10 ** rng.uniform(-4, 0))
    y = problem.y - np.median(problem.y)
    y = np.clip(y / (y.std() or 1), -4, 4) + rng.normal(0, 0.3, n)
    noisy = (y + rng.standard_t(2, n)) * 10 ** rng.choice([0, -6, 6.0])
    kinds = [
        (
            dgd.LogisticRegression(alpha=10 * alpha),
            np.argsort(y + rng.logistic(size=n)).argsort() * rng.integers(3, 9) // n,
        ),
        (dgd.GammaRegressor(alpha=alpha * rng.integers(2)), rng.gamma(2, np.exp(y))),
        (dgd.TweedieRegressor(power=1.5, alpha=alpha), rng.gamma(rng.poisson(np.exp(y)))),
        (dgd.HuberRegressor(alpha=0), noisy),
        (
            dgd.QuantileRegressor(quantile=rng.choice([0.1, 0.5, 0.9])),
            [noisy, y.round()][rng.integers(2)],
        ),
    ]
    model, y = kinds[rng.integers(4 if n > 5000 else 5)]  # the linear program would take minutes
    model.set_params(fit_intercept=problem.model.fit_intercept)
    return replace(problem, model=model, y=y, memory="1GB")


def check(problem):
    model = problem.model
    try:
        with warnings.catch_warnings(action="error"):
            model.fit(problem.X, problem.y, problem.weight)
    except ConvergenceWarning as warning:
        return WARNED, str(warning)[:60]
    except dgd.DataError as error:
        return REFUSED, str(error)[:60]
    w = np.ones(len(problem.y)) if problem.weight is None else problem.weight
    X = np.c_[differential.design(problem.X, model), np.full(len(w), model.fit_intercept)]
    X, y, w = X[w > 0].astype(LONG), problem.y[w > 0], w[w > 0]
    theta = np.c_[np.atleast_2d(model.coef_), np.atleast_1d(model.intercept_)].T
    ridge = np.append(np.full(len(theta) - 1, model.alpha), 0.0)
    ridge *= 1 if isinstance(model, dgd.LogisticRegression) else w.sum()
    rows = np.vstack([np.sqrt(w)[:, None] * X, np.diag(np.sqrt(ridge))])
    R, basis, scale = differential.factor(rows, np.linalg.norm(rows, axis=0), 1e-11)
    T = np.zeros((len(theta), len(R)), LONG)
    T[basis] = solve_triangular(R, np.eye(len(R))) / scale[:, None] * np.sqrt(w.sum())
    margins, Z = (X @ theta).astype(float), (X @ T).astype(float)
    if isinstance(model, dgd.QuantileRegressor):
        given, lowest, slopes = _program(model.quantile, y - margins[:, 0], Z, w)
    else:
        given, lowest, slopes = _descent(model, y, margins, Z, w, theta, T.astype(float), ridge)
    errors = 16 * EPSILON * (np.abs(X) @ np.abs(theta)).max(axis=1)
    allowed = GAP * abs(given) + float(w @ (errors * slopes))
    if len(w) <= 2 * len(R):  # a perfect fit has no loss to compare with
        allowed += GAP * (w @ np.abs(y))
    return RIGHT if given - lowest <= allowed else WRONG, f"{given - lowest:.1e} for {allowed:.1e}"


def _program(tau, r, Z, w):
    """Return the loss, the lowest, and each row's largest slope."""

    def loss(r):
        return w @ np.maximum(tau * r, (tau - 1) * r)

    unit, shares = np.abs(r).mean() or 1.0, w / w.mean()
    bounds = np.c_[(tau - 1) * shares, tau * shares]
    found = optimize.linprog(-r / unit, A_eq=sparse.csr_array(Z.T), b_eq=0 * Z[0], bounds=bounds)
    return loss(r), loss(r + unit * Z @ found.eqlin.marginals) if found.success else loss(r), 1.0


def _descent(model, y, margins, Z, w, theta, T, ridge):
    """Do what `_program` does, for a smooth loss. Huber's has its scale as a last unknown."""
    unit = getattr(model, "scale_", 1.0)

    def objective(unknowns):
        move = unit * unknowns[:-1].reshape(-1, theta.shape[1])
        loss, slope, of_scale = _rows(model, y, margins + Z @ move, unit * unknowns[-1])
        coef = theta + T @ move
        gradient = Z.T @ (w[:, None] * slope) + T.T @ (ridge[:, None] * coef)
        value = w @ loss + ridge @ (coef**2).sum(axis=1) / 2
        return value / (unit * w.sum()), np.append(gradient, w @ of_scale) / w.sum()

    start = np.append(np.zeros(Z.shape[1] * theta.shape[1]), 1.0)
    bounds, options = (
        [(None, None)] * (len(start) - 1) + [(1e-6, None)],
        {"ftol": 0, "gtol": 0, "maxiter": 200},
    )
    with np.errstate(all="ignore"):
        found = optimize.minimize(objective, start, jac=True, bounds=bounds, options=options)
    slopes = np.abs(_rows(model, y, margins, unit)[1]).max(axis=1)
    return objective(start)[0] * unit * w.sum(), found.fun * unit * w.sum(), slopes


def _rows(model, y, margins, scale):
    """Return each row's loss, its slopes in the margins, and that in the scale."""
    m, nothing = margins[:, 0], np.zeros(len(y))
    if isinstance(model, dgd.LogisticRegression):
        own, logs = y[:, None] == model.classes_, special.log_softmax(margins, axis=1)
        return -logs[own], np.exp(logs) - own, nothing
    if isinstance(model, dgd.HuberRegressor):
        z = np.clip((y - m) / scale, -model.epsilon, model.epsilon)
        return scale * (1 - z**2) + 2 * z * (y - m), -2 * z[:, None], 1 - z**2
    if isinstance(model, dgd.GammaRegressor):
        ratio = y * np.exp(-m)
        return ratio - np.log(ratio), 1 - ratio[:, None], nothing
    root = np.exp(m / 2)
    return 2 * (y / root + root), (root - y / root)[:, None], nothing
