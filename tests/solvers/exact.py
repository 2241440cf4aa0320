"""References in 100 digits, and columns that XᵀX cannot tell apart."""

from decimal import Decimal, localcontext

import numpy as np

_exactly = np.vectorize(lambda value: Decimal(float(value)), otypes=[object])


def start_and_end(n, seconds, seed=0):
    """Unix seconds over a year, with y following their difference."""
    rng = np.random.default_rng(seed)
    start = 1.7e9 + rng.uniform(0, 3e7, n)
    X = np.c_[start, start + rng.exponential(seconds, n)]
    return X, (X[:, 1] - X[:, 0]) / seconds + rng.normal(size=n)


def fitted(X, y, rows, weight=None, l2=0.0, l1=0.0, fit_intercept=True):
    """Return c and all rows' residuals, for ½·Σ w·residual² + ½·l2·c² + l1·c on `rows`."""
    with localcontext(prec=100):
        w = _exactly(np.ones(len(y)) if weight is None else weight)[rows]
        X, y, l2 = _exactly(X), _exactly(y), Decimal(float(l2))
        if fit_intercept:
            X, y = X - w @ X[rows] / w.sum(), y - w @ y[rows] / w.sum()
        Z = X[rows]
        if X.shape[1] > len(Z):
            coef = _solved(Z @ Z.T + np.diag(l2 / w), y[rows]) @ Z
        else:
            gram = Z.T * w @ Z + l2 * np.eye(X.shape[1], dtype=int)
            coef = _solved(gram, Z.T * w @ y[rows] - _exactly(l1))
        return coef.astype(float), (y - X @ coef).astype(float)


def left_out(X, y, alpha, weight=None, fit_intercept=True):
    """Return the mean of w·error², by a fit without each row."""
    rows = np.arange(len(y))
    errors = [fitted(X, y, rows != i, weight, alpha, 0.0, fit_intercept)[1][i] for i in rows]
    return np.mean(np.square(errors) * (1 if weight is None else weight))


def _solved(matrix, right_side):
    system = np.c_[matrix, right_side]
    for j in range(len(system)):
        pivot = system[j] / system[j, j]
        system -= np.outer(system[:, j], pivot)
        system[j] = pivot
    return system[:, -1]
