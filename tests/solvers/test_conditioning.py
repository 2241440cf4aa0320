"""Everything that works from XᵀX, on columns for which that has too few digits."""

from functools import reduce

import numpy as np
import pytest
from cases import noisy
from exact import fitted, left_out, start_and_end
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import KFold

import dgd
from dgd.solvers.direct.equations import Equations
from dgd.stats.means import Means
from dgd.stats.moments import Triangle

ALL, SECONDS = slice(None), [30, 0.3, 0.003]
SIGNS = np.array([-1.0, 1.0])  # of the coefficients of start and end


def in_many_units(n, p, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    y = X[:, :3].sum(axis=1) + rng.normal(size=n)
    return X * 10 ** rng.uniform(-12, 12, p), y


def fold_errors(X, y, k, alphas, fit):
    splits = list(KFold(k).split(X))
    return np.array([[np.mean(fit(a, train)[test] ** 2) for train, test in splits] for a in alphas])


@pytest.mark.parametrize("seconds", SECONDS)
def test_ridge_folds(seconds, small_blocks):
    (X, y), alphas = start_and_end(90, seconds), seconds**2 * np.array([1e-3, 1, 1e3])
    model = dgd.RidgeCV(alphas, cv=3, scoring="neg_mean_squared_error").fit(X, y)
    errors = fold_errors(X, y, 3, alphas, lambda alpha, rows: fitted(X, y, rows, l2=alpha)[1])
    assert_allclose(model.mse_path_, errors, 1e-5)
    assert_allclose(model.best_score_, -errors.mean(axis=1).min(), 1e-5)
    assert model.alpha_ == alphas[errors.mean(axis=1).argmin()]
    assert_allclose(model.coef_, fitted(X, y, ALL, l2=model.alpha_)[0], 1e-9)


@pytest.mark.parametrize("seconds", SECONDS)
def test_lasso_folds(seconds):
    (X, y), alphas = start_and_end(90, seconds), seconds * np.array([0.2, 0.05, 1e-4])

    def lasso(alpha, rows):
        return fitted(X, y, rows, l1=alpha * len(y[rows]) * SIGNS)

    model = dgd.LassoCV(alphas=alphas, cv=3).fit(X, y)
    errors = fold_errors(X, y, 3, alphas, lambda *arguments: lasso(*arguments)[1])
    assert_allclose(model.mse_path_, errors, 1e-5)
    assert model.alpha_ == alphas[errors.mean(axis=1).argmin()]
    assert_allclose(model.coef_, lasso(model.alpha_, ALL)[0], 1e-7)


@pytest.mark.parametrize("seconds", SECONDS)
def test_positive(seconds):
    X, y = start_and_end(90, seconds)
    model = dgd.LinearRegression(positive=True).fit(X * SIGNS, y)
    assert_allclose(model.coef_ * SIGNS, fitted(X, y, ALL)[0], 1e-11)


@pytest.mark.parametrize("seconds", SECONDS)
def test_leave_one_out(seconds, small_blocks):
    (X, y), alphas = start_and_end(30, seconds), seconds**2 * np.array([1e-3, 1, 1e3])
    weight = np.random.default_rng(0).uniform(0.5, 2, 30)
    model = dgd.RidgeCV(alphas).fit(X, y, weight)
    errors = [left_out(X, y, alpha, weight) for alpha in alphas]
    assert_allclose(model.mse_path_, errors, 1e-5)
    assert_allclose(model.best_score_, -min(errors), 1e-5)
    assert_allclose(model.coef_, fitted(X, y, ALL, weight, alphas[np.argmin(errors)])[0], 1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_leave_one_out_where_a_row_has_all_the_leverage(fit_intercept):
    X, y = noisy(20, 3)
    X[0, 0], X[:, 2] = 1e9, np.arange(20) == 1
    model = dgd.RidgeCV([1e-9, 1.0], fit_intercept=fit_intercept).fit(X, y)
    errors = [left_out(X, y, alpha, None, fit_intercept) for alpha in (1e-9, 1.0)]
    assert_allclose(model.mse_path_, errors, 1e-6)


def test_leave_one_out_where_columns_stand_in_for_the_intercept():
    X, y = noisy(20, 3)
    X, y = X + np.array([1e7, 3e7, 0]), y + 1e6
    model = dgd.RidgeCV([1e-3, 10], fit_intercept=False).fit(X, y)
    assert_allclose(model.mse_path_, [left_out(X, y, a, None, False) for a in (1e-3, 10)], 1e-6)


@pytest.mark.parametrize("p", [14, 260])
@pytest.mark.parametrize("units", ["large", "many"])
def test_more_columns_than_rows(p, units):
    X, y = in_many_units(9, p, seed=1) if units == "many" else noisy(9, p)
    X, alphas = X if units == "many" else 1e4 * X, [0.1, 1e9, 1e22]
    model = dgd.RidgeCV(alphas).fit(X, y)
    assert_allclose(model.mse_path_, [left_out(X, y, alpha) for alpha in alphas], 1e-6)
    coef, residuals = fitted(X, y, ALL, l2=model.alpha_)
    assert_allclose(y - model.predict(X), residuals, atol=1e-9)
    assert np.linalg.norm(model.coef_ - coef) <= 1e-8 * np.linalg.norm(coef)


def test_a_faint_ridge_decides_among_dependent_sparse_columns():
    X, y = in_many_units(12, 30, seed=2)
    X *= np.random.default_rng(0).random(X.shape) < 0.6
    model = dgd.RidgeCV([1e-3, 1.0], cv=3).fit(sparse.csr_array(X), y)
    errors = fold_errors(X, y, 3, [1e-3, 1.0], lambda a, rows: fitted(X, y, rows, l2=a)[1])
    assert_allclose(model.mse_path_, errors, 1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_the_shortest_solution_does_not_cost_the_fit(seed):
    X, y = in_many_units(19, 21, seed)
    assert_allclose(dgd.LinearRegression().fit(X, y).predict(X), y, atol=1e-6)


def test_no_effect_moves_to_a_column_whose_offset_would_round_it_away():
    X, y = noisy(40, 1)
    X = np.round(10 * X)
    model = dgd.LinearRegression().fit(twice := np.c_[X, 3 * X + 1e14], y)
    assert_allclose(y - model.predict(twice), fitted(X, y, ALL)[1], atol=1e-7)


def test_a_newton_step_with_a_ridge_ends_at_the_optimum_from_anywhere():
    X, y = in_many_units(8, 20, seed=3)
    means = Means(np.zeros(21), np.zeros(21), 8.0, 8)
    equations, ridge = Equations(Triangle.of_rows(means, X, y[:, None], 0), 20, False), np.ones(20)
    start = np.random.default_rng(0).normal(size=(1, 20)) / np.hypot(1, X.std(axis=0))
    found = start + equations.fit(ridge)[0].step(start, equations.downhill(start, ridge))
    coef, residuals = fitted(X, y, ALL, l2=1.0, fit_intercept=False)
    assert_allclose(y - X @ found[0], residuals, atol=1e-9)
    assert np.linalg.norm(found - coef) < 1e-9


@pytest.mark.parametrize("seconds", SECONDS)
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso"])
def test_batches(name, seconds, tmp_path):
    X, y = start_and_end(90, seconds)
    parameters, penalty = {
        "LinearRegression": ({}, {}),
        "Ridge": ({"alpha": seconds**2}, {"l2": seconds**2}),
        "Lasso": ({"alpha": seconds / 90}, {"l1": seconds * SIGNS}),
    }[name]
    kind, batches = getattr(dgd, name), [(X[i::3], y[i::3]) for i in range(3)]
    kind(**parameters).partial_fit(*batches[0]).partial_fit(*batches[1]).save(tmp_path / "m.npz")
    updated = dgd.load(tmp_path / "m.npz").partial_fit(*batches[2])
    merged = reduce(kind.merge, [kind(**parameters).fit(*batch) for batch in batches])
    for model in updated, merged:
        assert_allclose(model.coef_, fitted(X, y, ALL, **penalty)[0], 1e-5)


def test_mild_batches_that_are_hard_together(tmp_path):
    X, y = noisy(40, 3)
    X[:4, 2] = X[:4, 0] - X[:4, 1]
    X[39, :2] = 1e10
    model = dgd.Ridge(1e-6).fit(X[:4], y[:4]).partial_fit(X[4:30], y[4:30])
    model.partial_fit(X[30:], y[30:]).save(tmp_path / "m.npz")
    assert_allclose(dgd.load(tmp_path / "m.npz").coef_, fitted(X, y, ALL, l2=1e-6)[0], 1e-5)


def test_moments_that_have_lost_what_a_merger_needs_are_refused():
    X, y = start_and_end(90, 0.003)
    X, alpha = (X - 1.7e9) / 1e7, 1e-6
    parts = [dgd.Ridge(alpha).fit(X[i::2], y[i::2]) for i in range(2)]
    with pytest.raises(dgd.DataError, match="partial_fit"):
        reduce(dgd.Ridge.merge, parts * 1000)


@pytest.mark.parametrize(
    ("model", "n_passes"),
    [
        (dgd.Lasso(0.01), 1),
        (dgd.LinearRegression(positive=True), 1),
        (dgd.LassoCV(alphas=5), 1),
        (dgd.RidgeCV(cv=5), 1),
        (dgd.RidgeCV(), 2),
    ],
)
def test_mild_columns_take_no_further_pass(model, n_passes):
    X, y = noisy(2000, 5)
    assert model.fit(X + 1e9, y).n_passes_ == n_passes
    if hasattr(model, "partial_fit"):
        assert model.partial_fit(X + 1e9, y).n_passes_ == 1


def test_lasso_folds_where_a_column_stands_in_for_the_intercept():
    X, y = noisy(30, 3)
    X, y = X + np.array([5e7, 0, 0]), y + 1e6

    def residuals(alpha, rows):
        return y - dgd.Lasso(alpha, fit_intercept=False).fit(X[rows], y[rows]).predict(X)

    model = dgd.LassoCV(alphas=[0.1, 0.01], cv=3, fit_intercept=False).fit(X, y)
    assert_allclose(model.mse_path_, fold_errors(X, y, 3, [0.1, 0.01], residuals), 1e-5)
