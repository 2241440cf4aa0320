"""Penalties, other losses and standard errors. dgd streams from zarr; peers get arrays."""

import warnings

import dask
import dask.array as da
import numpy as np
import statsmodels.api as sm
from scipy.special import expit
from sklearn import linear_model as sk

import dgd
from benchmarks.harness import METHOD, compare, comparison_heading, timed

ROWS, FEATURES = 2_000_000, 100


def run(folder, only):
    print(METHOD, f"The data is {ROWS:,} × {FEATURES} correlated columns, and dgd.cache is off.")
    truth = dgd.make_regression(
        ROWS, FEATURES, noise=3, features="correlated", coef_range=(-1, 1), random_state=0
    )
    X, y = dask.compute(*truth.to_dask())
    margin, rng = X @ truth.coef / (X @ truth.coef).std(), np.random.default_rng(0)
    labels, counts = (rng.random(ROWS) < expit(1.5 * margin)) * 1.0, rng.poisson(np.exp(margin / 2))
    comparison_heading()
    with (
        dask.config.set({"dgd.cache": False, "dgd.progress": False}),
        warnings.catch_warnings(action="ignore"),
    ):
        for case, target in (
            (lasso_cv, y),
            (ridge, y),
            (logistic, labels),
            (poisson, counts),
            (robust, y),
        ):
            if only in case.__name__:
                case(dgd.Dataset(X, target).to_zarr(folder / "d", mode="w"), X, target)
        if only in "wide_lasso_cv":
            wide_lasso_cv(folder)


def coefficients(model, *data):
    return timed(lambda: np.ravel(model.fit(*data).coef_))


def lasso_cv(data, X, y):
    peer = coefficients(sk.LassoCV(tol=1e-8, max_iter=10**5), X, y)
    compare(
        "`LassoCV`, 100 alphas, 5 folds",
        "scikit-learn",
        peer,
        coefficients(dgd.LassoCV(), data),
        40,
        1e-5,
    )


def wide_lasso_cv(folder):
    """The peer stops at its default `tol`, well short of the optimum."""
    truth = dgd.make_regression(10_000, 1000, noise=3, features="correlated", coef_range=(-1, 1))
    X, y = dask.compute(*truth.to_dask())
    data = dgd.Dataset(X, y).to_zarr(folder / "d", mode="w")
    answers = coefficients(sk.LassoCV(), X, y), coefficients(dgd.LassoCV(), data)
    compare("`LassoCV`, 10,000 × 1,000", "scikit-learn", *answers, 2, 0.1)


def ridge(data, X, y):
    compare(
        "`Ridge`",
        "scikit-learn",
        coefficients(sk.Ridge(), X, y),
        coefficients(dgd.Ridge(), data),
        3,
    )


def generalised(name, family, data, X, y, alpha):
    """Compare at scikit-learn's default penalty, which glum calls `alpha`."""
    from glum import GeneralizedLinearRegressor

    ours = coefficients(model := getattr(dgd, name)(alpha=1), data)
    peers = {
        "scikit-learn": getattr(sk, name)(solver="newton-cholesky", tol=1e-8),
        "glum": GeneralizedLinearRegressor(
            family=family, alpha=alpha, l1_ratio=0, gradient_tol=1e-8
        ),
    }
    work = f"`{name}` ({model.n_passes_} passes)"
    for peer_name, peer in peers.items():
        compare(work, peer_name, coefficients(peer, X, y), ours, 5, 1e-6)
    return work


def logistic(data, X, y):
    from dask_ml.linear_model import LogisticRegression

    generalised("LogisticRegression", "binomial", data, X, y, 1 / len(y))
    arrays = da.from_array(X, (80_000, -1)), da.from_array(y, 80_000)
    # Its Newton solver, the only one that gets there, takes no penalty.
    peer = coefficients(LogisticRegression(solver="newton", tol=1e-6), *arrays)
    ours = coefficients(dgd.LogisticRegression(alpha=0), data)
    compare("`LogisticRegression`, no penalty", "dask-ml", peer, ours, 15, 1e-6)


def poisson(data, X, y):
    generalised("PoissonRegressor", "poisson", data, X, y, 1)


def robust(data, X, y):
    with_ones = sm.add_constant(X)
    peer = timed(lambda: sm.OLS(y, with_ones, hasconst=True).fit(cov_type="HC1").bse)
    ours = timed(lambda: dgd.LinearRegression().fit(data).summary(data, cov_type="HC1").stderr)
    compare("fit with HC1 errors", "statsmodels", peer, ours, 25)
