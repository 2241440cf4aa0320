"""`converged_` is earned, on data whose gradient is small long before the optimum."""

import tracemalloc

import dask
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import dgd
from benchmarks import differential
from benchmarks.problems import Problem, draw
from dgd.engine.runner import Runner
from dgd.stats.moments import Triangle

extended = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="no extended precision")
GENERALISED = [dgd.LogisticRegression, dgd.PoissonRegressor]


def outcome(kind, margins, rng):
    if kind is dgd.LogisticRegression:
        return (rng.random(len(margins)) < expit(margins)) * 1.0
    if kind is dgd.PoissonRegressor:
        return rng.poisson(np.exp(np.minimum(margins, 3))) * 1.0
    return margins + rng.normal(size=len(margins))


def assert_right(model, X, y, memory="1GB"):
    found, detail = differential.check(Problem(model, X, y, None, memory, []))
    assert found == differential.RIGHT, detail


@extended
@pytest.mark.parametrize("seconds", [3, 0.003])
@pytest.mark.parametrize("levels", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        dgd.LinearRegression(solver="gd"),
        dgd.Ridge(solver="sgd", random_state=0),
        dgd.Lasso(1e-5),
        dgd.LogisticRegression(alpha=1e-3),
        dgd.LogisticRegression(alpha=1e-2, l1_ratio=1),
        dgd.PoissonRegressor(alpha=0, solver="lbfgs"),
    ],
    ids=repr,
)
def test_start_and_end_times(model, levels, seconds):
    rng, n = np.random.default_rng(0), 1500
    start, duration = 1.7e9 + rng.uniform(0, 3e7, n), rng.exponential(seconds, n)
    X = pd.DataFrame({"x0": start, "x1": start + duration})
    if levels:
        X = X.assign(**{name: pd.Categorical(rng.integers(30, size=n)) for name in "ab"})
    y = outcome(type(model), duration / seconds - 1, rng)
    assert_right(model, X, y, "40kB" if levels else "1GB")
    assert not (levels and model.solver_ in ("normal", "newton"))


@extended
def test_a_time_that_the_levels_all_but_determine():
    rng, n = np.random.default_rng(0), 3000
    visit, wait = rng.integers(60, size=n), rng.exponential(0.01, n)
    X = pd.DataFrame({"x0": 1.7e9 + rng.uniform(0, 3e7, 60)[visit] + wait})
    X = X.assign(a=pd.Categorical(visit), b=pd.Categorical(rng.integers(30, size=n)))
    assert_right(dgd.LinearRegression(), X, 100 * wait + rng.normal(size=n), "40kB")


@extended
@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_raw_powers_of_a_year(solver):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, size=500) * 1.0
    y = outcome(dgd.LogisticRegression, ((year - 2005) / 12) ** 5 / 3, rng)
    model = dgd.LogisticRegression(alpha=0, solver=solver)
    assert_right(model, year[:, None] ** np.arange(1, 6), y)
    assert model.n_iter_ < 30


@pytest.mark.parametrize("solver", ["newton", "lbfgs", "sgd"])
@pytest.mark.parametrize("value", [1e8, 1e13])
@pytest.mark.parametrize("kind", GENERALISED)
def test_an_outlier_that_is_fitted_perfectly_changes_nothing(kind, value, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    y = outcome(kind, X @ [1, 0.5], rng)
    X[0, 0], y[0] = -value, 0
    expected = kind(alpha=0).fit(X[1:], y[1:]).coef_
    model = kind(alpha=0, solver=solver, random_state=0).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected, atol=1e-3 if solver == "sgd" else 1e-8)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("how", ["one row", "ties", "a difference", "beside an outlier"])
def test_a_numeric_column_that_separates_some_rows_is_named(how, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = outcome(dgd.LogisticRegression, X[:, 0], rng)
    beyond = np.arange(2000) == 7 if how == "one row" else rng.random(2000) < 0.1
    y[beyond] = 1
    X[:, 2] = beyond * rng.uniform(0.5, 2, 2000) + {"ties": 5, "a difference": X[:, 1]}.get(how, 0)
    if how == "beside an outlier":
        X[0, 0], y[0] = 1e9, 1
    names = "'x1', 'x2'" if how == "a difference" else "'x2'"
    with pytest.raises(dgd.DataError, match=f"separable.*{names}\\."):
        dgd.LogisticRegression(alpha=0, solver=solver).fit(X, y)


@pytest.mark.parametrize(
    ("parameters", "advice"),
    [
        ({}, r"iterations\. Use a larger max_iter"),
        ({"solver": "sgd"}, "Use solver='auto'"),
        ({"learning_rate": 0.01}, "Use learning_rate='auto'"),
    ],
)
def test_advice_is_not_what_was_done_already(parameters, advice):
    X = np.random.default_rng(0).normal(size=(100, 2))
    with pytest.warns(ConvergenceWarning, match=advice) as caught:
        dgd.LogisticRegression(max_iter=1, **parameters).fit(X, X[:, 0] > 0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "model",
    [
        dgd.LogisticRegression(),
        dgd.LogisticRegression(fit_intercept=False),
        dgd.Ridge(solver="sgd"),
        dgd.Lasso(1e-4),
    ],
    ids=repr,
)
def test_a_descent_holds_twelve_vectors_besides_its_history(model):
    rng, n, p = np.random.default_rng(0), 2000, 2**19
    columns = np.sort(rng.integers(p, size=(n, 10))).ravel()
    X, y = (
        sparse.csr_array((np.ones(10 * n), columns, 10 * np.arange(n + 1)), (n, p)),
        columns[::10] % 2,
    )
    model.set_params(tol=0, max_iter=10).fit(X[:, :20_000], y)  # compiles
    history = 2 * 8 * p  # one pair is all that the budget has room for
    with dask.config.set({"dgd.memory": 3 * history}):
        tracemalloc.start()
        model.fit(X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < history + 12 * 8 * p + 2e6


@extended
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 240), marks=pytest.mark.slow)], ids=str
)
def test_the_differential_search_finds_nothing(seeds):
    found = {seed: differential.check(draw(seed)) for seed in seeds}
    fine = differential.RIGHT, differential.NO_OPTIMUM
    others = {seed: each for seed, each in found.items() if each[0] not in fine}
    assert all(kind == differential.WARNED for kind, _ in others.values()), others
    assert len(others) < max(len(seeds) / 200, 1), others


@extended
def test_the_search_can_tell_a_wrong_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    loose = dgd.LogisticRegression(solver="lbfgs", tol=0, max_iter=2)
    problem = Problem(loose, X, outcome(dgd.LogisticRegression, X[:, 0], rng), None, "1GB", [])
    assert differential.check(problem)[0] == differential.WRONG


@pytest.mark.parametrize("kind", [dgd.LinearRegression, dgd.PoissonRegressor])
def test_a_descent_on_levels_from_several_chunks(kind, tmp_path):
    rng = np.random.default_rng(0)
    X, y = (
        np.c_[rng.normal(size=(200, 2)), rng.integers(4, size=200), np.zeros(200)],
        rng.poisson(2, 200),
    )
    data = dgd.Dataset(X, y, categorical=[2, 3]).to_zarr(tmp_path / "d", chunk_rows=30)
    np.testing.assert_allclose(kind(solver="gd").fit(data).coef_, kind().fit(data).coef_, rtol=1e-6)


def test_a_full_set_of_dummies_takes_no_qr(monkeypatch):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(20_000, 5)), np.eye(12)[rng.integers(12, size=20_000)]]
    monkeypatch.setattr(Triangle, "add", None)
    y = outcome(dgd.PoissonRegressor, X[:, 0] + X[:, 5], rng)
    assert dgd.PoissonRegressor(solver="lbfgs").fit(X, y).converged_


@pytest.mark.parametrize(("strength", "most"), [(0.3, 1), (1.5, 2)])
def test_newton_takes_few_hessians_and_the_means_with_the_first(strength, most, monkeypatch):
    random, names, real = np.random.default_rng(0), [], Runner.reduce
    X = np.column_stack([random.normal(size=(20_000, 3)), random.integers(0, 20, 20_000)])
    y = random.random(len(X)) < expit(strength * (X[:, 0] + np.sin(X[:, 3])) - 1)
    data = dgd.Dataset(X, y, categorical=[3])
    expected = dgd.LogisticRegression(solver="lbfgs").fit(data).coef_

    def reduce(runner, reduction, rows=None):
        names.append(reduction.name)
        return real(runner, reduction, rows)

    monkeypatch.setattr(Runner, "reduce", reduce)
    found = dgd.LogisticRegression(solver="newton").fit(data).coef_
    assert found == pytest.approx(expected, abs=1e-6)
    assert "statistics" not in names
    assert names.count("moments") <= most
