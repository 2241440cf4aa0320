"""The headline table."""

from functools import partial
from pathlib import Path

import dask
import numpy as np
from sklearn.linear_model import LinearRegression

import dgd
from benchmarks.harness import METHOD, compare, comparison_heading, timed
from benchmarks.workloads import Workloads


def run(folder, only):
    print(METHOD, "The data is 2,000,000 × 100 float64, and dgd.cache is off.")
    comparison_heading()
    with dask.config.set({"dgd.cache": False, "dgd.progress": False}):
        for case in [*Workloads(folder, 2_000_000, 100).cases(), textbook, boston, wide]:
            if only in case.__name__:
                case()


def numpy_descent(X, y, theta, rate, epochs, batch):
    theta = theta.copy()
    for _ in range(epochs):
        if batch == len(y):
            theta -= rate / batch * (X.T @ (X @ theta - y))
        elif batch == 1:
            for x, target in zip(X, y, strict=True):
                theta -= rate * (x @ theta - target) * x
        else:
            for at in range(0, len(y), batch):
                rows = X[at : at + batch]
                theta -= rate / batch * (rows.T @ (rows @ theta - y[at : at + batch]))
    return theta


def textbook():
    rng = np.random.default_rng(0)
    X, start = rng.random((2000, 5)), rng.normal(0, 0.1, 5)
    y = X @ rng.random(5) + rng.normal(0, 0.1, 2000)
    plain = {
        "fit_intercept": False,
        "learning_rate": 0.1,
        "max_iter": 100,
        "tol": 0,
        "shuffle": False,
    }
    for name, batch, settings, target in [
        ("full batch", 2000, {"solver": "gd"}, 1),
        ("by row", 1, {"solver": "sgd"}, 50),
        ("batches of 20", 20, {"batch_size": 20}, 10),
    ]:
        model = dgd.LinearRegression(**settings, **plain)
        ours = timed(lambda model=model: model.fit(X, y, coef_init=start).coef_)
        peer = timed(partial(numpy_descent, X, y, start, 0.1, 100, batch))
        compare(f"textbook, 2,000 × 5, {name}", "numpy loop", peer, ours, target, 1e-10)


def boston():
    table = np.loadtxt(Path(__file__).parents[1] / "data/boston.csv", delimiter=",", skiprows=1)
    table = table[table[:, -1] < 50][np.random.RandomState(666).permutation(490)[98:]]
    X, y = table[:, :-1].copy(), table[:, -1].copy()
    model = dgd.LinearRegression(learning_rate=2e-6, max_iter=10**6, tol=0)
    with_ones = np.c_[X, np.ones(len(y))]
    peer = timed(lambda: numpy_descent(with_ones, y, np.zeros(14), 2e-6, 10**6, len(y))[:-1])
    compare(
        "Boston, a million iterations", "numpy loop", peer, timed(lambda: model.fit(X, y).coef_), 2
    )


def wide():
    truth = dgd.make_regression(1000, 5000, noise=10, features="normal", coef_range=(0, 100))
    X, y = dask.compute(*truth.to_dask())
    peer = timed(lambda: LinearRegression().fit(X, y).coef_)
    ours = timed(lambda: dgd.LinearRegression().fit(X, y).coef_)
    compare("exact fit, 1,000 × 5,000", "scikit-learn", peer, ours, 2)
