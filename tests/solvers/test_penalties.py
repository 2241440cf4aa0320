"""Ridge, lasso, elastic net and their cross-validation, against scikit-learn."""

import dask
import numpy as np
import pytest
from cases import STOCHASTIC, boston, case_b, case_s, noisy, wine
from sklearn import linear_model as sk
from sklearn.model_selection import KFold

import dgd

TIGHT = {"tol": 1e-14, "max_iter": 10**6}


def assert_same(model, peer, rtol=1e-6):
    assert np.shape(model.coef_) == np.shape(peer.coef_)
    np.testing.assert_allclose(model.coef_, peer.coef_, rtol, 1e-9 * np.abs(peer.coef_).max())
    np.testing.assert_allclose(model.intercept_, peer.intercept_, rtol)


@pytest.mark.parametrize(
    ("model", "slope", "intercept"),
    [
        (dgd.Ridge(10), 0.3, 3.1),
        (dgd.Lasso(0.4), 0.4, 2.8),
        (dgd.ElasticNet(0.4, l1_ratio=0.5), 5 / 11, 29 / 11),
    ],
)
def test_known_answers(model, slope, intercept, anywhere, tmp_path):
    model.fit(dgd.Dataset(*case_s()).to_zarr(tmp_path / "s", chunk_rows=2))
    assert [*model.coef_, model.intercept_] == pytest.approx([slope, intercept], rel=1e-12)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("memory", ["1GB", "2kB"])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Ridge", {"alpha": 30}),
        ("Lasso", {"alpha": 0.1}),
        ("Lasso", {"alpha": 0.1, "positive": True}),
        ("ElasticNet", {"alpha": 0.1, "l1_ratio": 0.3}),
    ],
)
def test_weighted_real_data_direct_and_streamed(name, parameters, memory, fit_intercept):
    X, y = boston()
    weight = np.arange(len(y)) % 4
    parameters = {**parameters, "fit_intercept": fit_intercept}
    with dask.config.set({"dgd.memory": memory}):
        model = getattr(dgd, name)(**parameters).fit(X, y, weight)
    assert (model.solver_ == "normal") == (memory == "1GB")
    peer = getattr(sk, name)(**parameters, **TIGHT).fit(X, y, sample_weight=weight)
    assert_same(model, peer, 1e-6 if memory == "1GB" else 1e-4)
    assert ((model.coef_ == 0) == (peer.coef_ == 0)).all()


@pytest.mark.parametrize("solver", ["gd", *STOCHASTIC])
def test_descents_take_the_ridge_penalty(solver, small_blocks):
    X, y = boston()
    model = dgd.Ridge(300, solver=solver, random_state=0).fit(X, y)
    peer = sk.Ridge(300).fit(X, y)
    losses = [((m.predict(X) - y) ** 2).sum() + 300 * m.coef_ @ m.coef_ for m in (model, peer)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert model.history_["loss"][-1] == pytest.approx(losses[0] / 2 / len(y))


@pytest.mark.parametrize("batch", [1, 7, 60])
@pytest.mark.parametrize("cache", [True, False])
def test_the_textbook_update_with_a_penalty(batch, cache, tmp_path):
    X, y = case_b()
    theta, rows = np.zeros(3), np.c_[X, np.ones(60)]
    for at in [*range(0, 60, batch)] * 3:
        part = rows[at : at + batch]
        gradient = part.T @ (part @ theta - y[at : at + batch]) / len(part)
        theta -= 0.01 * (gradient + 30 / 60 * theta * [1, 1, 0])
    how = {1: {"solver": "sgd"}, 7: {"batch_size": 7}, 60: {"solver": "gd"}}[batch]
    model = dgd.Ridge(30, learning_rate=0.01, max_iter=3, tol=0, shuffle=False, **how)
    with dask.config.set({"dgd.cache": cache}):
        model.fit(dgd.Dataset(X, y).to_zarr(tmp_path / "b", chunk_rows=11))
    np.testing.assert_allclose([*model.coef_, model.intercept_], theta, rtol=1e-12)


@pytest.mark.parametrize("name", ["Ridge", "Lasso", "ElasticNet"])
def test_standardize_penalises_standardised_coefficients(name):
    X, y = wine()
    model = getattr(dgd, name)(0.01, standardize=True).fit(X, y)
    peer = getattr(sk, name)(0.01, **TIGHT).fit(X / X.std(axis=0), y)
    peer.coef_ /= X.std(axis=0)
    assert_same(model, peer)


@pytest.mark.parametrize("shape", [(40, 300), (40, 100)])
def test_more_columns_than_rows(shape):
    X, y = noisy(*shape)
    assert_same(dgd.Ridge(2).fit(X, y), sk.Ridge(2).fit(X, y))
    assert_same(dgd.Lasso(0.05).fit(X, y), sk.Lasso(0.05, **TIGHT).fit(X, y))
    model, peer = (module.RidgeCV([1, 30, 1000]).fit(X, y) for module in (dgd, sk))
    assert (model.alpha_, model.best_score_) == (peer.alpha_, pytest.approx(peer.best_score_))


@pytest.mark.parametrize("name", ["Ridge", "Lasso"])
@pytest.mark.parametrize("n_targets", [1, 3])
def test_targets_in_columns(name, n_targets):
    X, y = noisy(50, 4)
    Y = np.outer(y, np.arange(1, n_targets + 1))
    model, peer = getattr(dgd, name)(0.1).fit(X, Y), getattr(sk, name)(0.1, **TIGHT).fit(X, Y)
    assert_same(model, peer)
    assert model.predict(X).shape == peer.predict(X).shape


def test_a_lasso_on_duplicate_columns_and_a_timestamp():
    X, y = case_b()
    model = dgd.Lasso(0.1).fit(np.c_[X + np.array([1.7e9, 0]), X[:, 1]], y)
    peer = sk.Lasso(0.1, **TIGHT).fit(X, y)
    assert [model.coef_[0], model.coef_[1:].sum()] == pytest.approx(peer.coef_, rel=1e-9)


def test_positive_least_squares():
    X, y = boston()
    assert_same(*(module.LinearRegression(positive=True).fit(X, y) for module in (dgd, sk)))


def test_leave_one_out_on_s():
    model = dgd.RidgeCV([1, 10, 100]).fit(*case_s())
    assert model.mse_path_ == pytest.approx([1.42592250, 1.55427778, 1.81292857], rel=1e-8)
    assert (model.alpha_, model.n_passes_) == (1, 2)


@pytest.mark.parametrize("cv", [None, 4, KFold(3, shuffle=True, random_state=0)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ridge_cv(cv, fit_intercept, small_blocks):
    X, y = boston()
    weight, options = 1.0 + np.arange(len(y)) % 3, {"cv": cv, "fit_intercept": fit_intercept}
    alphas = np.logspace(-1, 4, 9)
    model = dgd.RidgeCV(alphas, **options).fit(X, y, weight)
    peer = sk.RidgeCV(alphas, **options).fit(X, y, weight)
    assert (model.alpha_, model.best_score_) == (peer.alpha_, pytest.approx(peer.best_score_))
    assert_same(model, peer)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LassoCV", {}),
        ("LassoCV", {"positive": True, "fit_intercept": False, "alphas": [0.01, 1, 0.1]}),
        ("ElasticNetCV", {"l1_ratio": [0.2, 0.9], "alphas": 12, "cv": 3}),
    ],
)
def test_the_whole_path_in_one_pass(name, parameters, anywhere, tmp_path):
    X, y = boston()
    weight = np.arange(len(y)) % 3
    data = dgd.Dataset(X, y, weight).to_zarr(tmp_path / "d", chunk_rows=37)
    model = getattr(dgd, name)(**parameters).fit(data)
    peer = getattr(sk, name)(**parameters, tol=1e-12, max_iter=10**5).fit(
        X, y, sample_weight=weight
    )
    np.testing.assert_allclose(model.alphas_, peer.alphas_, rtol=1e-10)
    np.testing.assert_allclose(model.mse_path_, peer.mse_path_, rtol=1e-6)
    assert (model.alpha_, model.n_passes_) == (pytest.approx(peer.alpha_), 1)
    assert_same(model, peer)


def test_folds_of_a_view_count_its_own_rows():
    X, y = noisy(103, 3)
    view = dgd.Dataset(X, y).filter(lambda X, y: X[:, 0] > -0.5)
    rows = X[:, 0] > -0.5
    expected = dgd.LassoCV(alphas=5).fit(X[rows], y[rows]).mse_path_
    np.testing.assert_allclose(dgd.LassoCV(alphas=5).fit(view).mse_path_, expected)


@pytest.mark.parametrize("model", [dgd.LassoCV(alphas=6, cv=3), dgd.RidgeCV([1, 50], cv=3)])
def test_cross_validation_streams_where_moments_do_not_fit(model):
    X, y = noisy(90, 12)
    expected = model.fit(X, y).mse_path_
    with dask.config.set({"dgd.memory": "2kB"}):
        model.fit(X, y)
    assert model.solver_ != "normal"
    np.testing.assert_allclose(model.mse_path_, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dgd.Lasso(solver="gd"), "L1"),
        (dgd.Ridge(-1), "alpha"),
        (dgd.Ridge(solver="lbfgs"), "solver"),
        (dgd.ElasticNet(l1_ratio=2), "l1_ratio"),
        (dgd.LassoCV(cv=9), "fewer folds"),
        (dgd.LassoCV(cv="five"), "cv"),
        (dgd.RidgeCV([0, 1]), "above 0"),
    ],
)
def test_bad_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*case_s())
