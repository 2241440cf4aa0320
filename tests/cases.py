"""Small data with known answers, and checks that several test files share."""

import json
from pathlib import Path

import numpy as np
import zarr

import dgd

ROOT = Path(__file__).parent.parent
SOLVERS = ["normal", "gd", "minibatch", "sgd"]
STOCHASTIC = ["minibatch", "sgd"]


def case_b():
    """y = 3 + 2·x₀ − x₁, exactly."""
    i = np.arange(60)
    X = np.c_[i % 5, i * i % 7].astype(float)
    return X, 3 + 2 * X[:, 0] - X[:, 1]


def case_s():
    """Slope 0.6, intercept 2.2, R² 0.6."""
    return np.arange(1.0, 6)[:, None], np.array([2.0, 4, 5, 4, 5])


def boston():
    table = np.loadtxt(ROOT / "data/boston.csv", delimiter=",", skiprows=1)
    table = table[table[:, -1] < 50]
    return table[:, :-1], table[:, -1]


def wine():
    table = np.loadtxt(ROOT / "data/winequality-white.csv", delimiter=";", skiprows=1)
    return table[:, :-1], table[:, -1]


def nist(name):
    """X, y, and the certified facts."""
    facts = json.loads((ROOT / "data/nist/certified.json").read_text())[name]
    table = np.loadtxt(ROOT / f"data/nist/{name}.csv", delimiter=",", skiprows=1)
    X = table[:, 1:] if name == "Longley" else table[:, 1:] ** np.arange(1, facts["degree"] + 1)
    return X, table[:, 0], facts


def noisy(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, X @ rng.normal(size=p) + 1 + rng.normal(size=n)


def least_squares(X, y, weight=None):
    """(coef, intercept) by numpy, on standardised columns."""
    w = np.ones(len(y)) if weight is None else weight
    X = np.asarray(X, float)
    mean, y_mean, scale = w @ X / w.sum(), w @ y / w.sum(), X.std(axis=0)
    root = np.sqrt(w)
    coef = np.linalg.lstsq(root[:, None] * (X - mean) / scale, root * (y - y_mean))[0] / scale
    return coef, y_mean - mean @ coef


def fit(solver, *data, **parameters):
    return dgd.LinearRegression(solver=solver, random_state=0, **parameters).fit(*data)


def assert_answer(model, X, y, coef, intercept, rtol=1e-7):
    """Full-batch solvers must find the coefficients; stochastic ones, the loss."""
    assert model.converged_
    if model.solver_ in STOCHASTIC:
        X = np.asarray(X, float)
        found = np.mean((X @ model.coef_ + model.intercept_ - y) ** 2)
        best = np.mean((X @ np.asarray(coef, float) + intercept - y) ** 2)
        assert found <= 1.001 * best + 1e-10 * np.var(y)
    else:
        np.testing.assert_allclose(model.coef_, coef, rtol=rtol)
        np.testing.assert_allclose(model.intercept_, intercept, rtol=rtol)


def assert_b(model):
    assert_answer(model, *case_b(), [2, -1], 3)


def store(path, X, y, x=None, target=None, zarr_format=3, every_chunk=True):
    """A group written by plain zarr. `x` and `target` are options for the two arrays."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    config = {"write_empty_chunks": every_chunk}
    for name, values, options in ("X", X, x), ("y", y, target):
        options = {"dtype": values.dtype, **(options or {})}
        group.create_array(name, shape=values.shape, config=config, **options)[...] = values
    return path


def rows_of(data):
    X, y = data.to_dask()
    return X.compute(), None if y is None else y.compute()


ESTIMATORS = {name: kind for name in dgd.__all__ if hasattr(kind := getattr(dgd, name), "predict")}
del ESTIMATORS["PerGroup"]  # it wraps one of the others
