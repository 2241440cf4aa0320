"""Logistic and Poisson regression."""

import warnings

import dask
import numpy as np
import pandas as pd
import pytest
from cases import STOCHASTIC, case_s, wine
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model as sk
from sklearn import metrics

import dgd
from dgd.families.binomial import LogisticLoss
from dgd.families.poisson import PoissonLoss

SOLVERS = ["auto", "newton", "lbfgs", "gd", *STOCHASTIC]
EXACT = {"solver": "newton-cholesky", "tol": 1e-13}


def theta(model):
    return np.append(model.coef_, model.intercept_)


def peer_logistic(X, y, weight=None, **parameters):
    with warnings.catch_warnings(action="ignore"):
        return sk.LogisticRegression(**{**EXACT, **parameters}).fit(X, y, weight)


@given(
    st.floats(-20, 20),
    st.sampled_from(
        [(LogisticLoss(), 0), (LogisticLoss(), 1), (PoissonLoss(), 0), (PoissonLoss(), 3.5)]
    ),
)
def test_derivatives_match_finite_differences(margin, case):
    loss, y = case
    above, below = (np.array(loss.value_and_slope(margin + h, y)) for h in (1e-5, -1e-5))
    exact = loss.value_and_slope(margin, y)[1], loss.curvature(margin, y)
    assert (above - below) / 2e-5 == pytest.approx(exact, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("solver", SOLVERS)
def test_known_answers(solver, anywhere, tmp_path):
    x, y = case_s()
    for name, target, expected in [
        ("PoissonRegressor", y, [0.15148608, 0.90900115]),
        ("LogisticRegression", [0, 1, 0, 1, 1], [1.09042556, -2.64858662]),
    ]:
        data = dgd.Dataset(x, target).to_zarr(tmp_path / name, chunk_rows=2)
        model = getattr(dgd, name)(alpha=0, solver=solver, random_state=0).fit(data)
        assert theta(model) == pytest.approx(expected, rel=2e-3 if solver in STOCHASTIC else 1e-7)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_unscaled_weighted_real_data(solver, fit_intercept, tmp_path):
    X, quality = wine()
    weight, options = np.arange(len(X)) % 3, {"fit_intercept": fit_intercept}
    for name, y, peer, parameters in [
        (
            "LogisticRegression",
            quality > 5,
            peer_logistic(X, quality > 5, weight, C=2, **options),
            {"C": 2},
        ),
        (
            "PoissonRegressor",
            quality,
            sk.PoissonRegressor(alpha=1e-3, **EXACT, **options).fit(X, quality, weight),
            {"alpha": 1e-3},
        ),
    ]:
        data = dgd.Dataset(X, y, weight).to_zarr(tmp_path / name, chunk_rows=500)
        model = getattr(dgd, name)(solver=solver, random_state=0, **parameters, **options).fit(data)
        assert model.coef_.shape == peer.coef_.shape
        assert model.n_passes_ < 150
        if solver in STOCHASTIC:
            np.testing.assert_allclose(
                X @ model.coef_.T + model.intercept_, X @ peer.coef_.T + peer.intercept_, atol=0.02
            )
        else:
            np.testing.assert_allclose(theta(model), theta(peer), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("sort", [False, True])
def test_large_data_starts_from_its_head(sort, small_blocks):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 2)) * [1, 1000] + [1.7e9, 0]
    y = rng.random(8000) < 1 / (1 + np.exp(1.7e9 - X[:, 0] - X[:, 1] / 1000))
    order = np.argsort(X[:, 0]) if sort else slice(None)
    model = dgd.LogisticRegression(solver="lbfgs").fit(X[order], y[order])
    np.testing.assert_allclose(model.coef_, peer_logistic(X - [1.7e9, 0], y).coef_, rtol=1e-7)
    assert model.n_passes_ <= (20 if sort else 10)


@pytest.mark.parametrize("memory", ["1GB", "1kB"])
@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_l1(memory, l1_ratio):
    X, quality = wine()
    X, y = ((X - X.mean(axis=0)) / X.std(axis=0))[:600], quality[:600] > 5
    with dask.config.set({"dgd.memory": memory}):
        model = dgd.LogisticRegression(alpha=10, l1_ratio=l1_ratio).fit(X, y)
    peer = peer_logistic(X, y, C=0.1, l1_ratio=l1_ratio, solver="saga", max_iter=10**5)
    np.testing.assert_allclose(theta(model), theta(peer), rtol=1e-6, atol=1e-8)
    assert 0 < (model.coef_ == 0).sum() == (peer.coef_ == 0).sum()


@pytest.mark.parametrize("class_weight", [None, "balanced", {"good": 3}])
def test_labels_probabilities_and_class_weights(class_weight, tmp_path):
    X, quality = wine()
    y = np.where(quality > 6, "good", "plain")
    dgd.LogisticRegression(class_weight=class_weight).fit(X, y).save(tmp_path / "m.npz")
    model, peer = dgd.load(tmp_path / "m.npz"), peer_logistic(X, y, class_weight=class_weight)
    assert model.classes_.tolist() == ["good", "plain"]
    assert (model.predict(X) == peer.predict(X)).all()
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), rtol=1e-6)
    assert model.score(X, y) == peer.score(X, y)
    assert model.evaluate(X, y)["log_loss"] == pytest.approx(
        metrics.log_loss(y, peer.predict_proba(X))
    )
    assert (model.predict(dgd.Dataset(X)).compute() == peer.predict(X)).all()


@pytest.mark.parametrize("labels", [[False, True], [-1, 1], [2.5, 7.0], ["1", "2"]])
def test_classes_keep_their_type(labels):
    y = np.array(labels)[[0, 1, 0, 1, 1]]
    predicted = dgd.LogisticRegression().fit(case_s()[0], pd.Series(y)).predict([[-9], [9]])
    assert list(map(repr, predicted.tolist())) == list(map(repr, labels))


def test_poisson_scores_and_exposure():
    X, counts = wine()
    exposure = 1 + np.arange(len(X)) % 5
    model = dgd.PoissonRegressor(alpha=0.01).fit(X, counts / exposure, exposure)
    peer = sk.PoissonRegressor(alpha=0.01, **EXACT).fit(X, counts / exposure, exposure)
    np.testing.assert_allclose(model.predict(X), peer.predict(X), rtol=1e-8)
    expected = peer.score(X, counts), metrics.mean_poisson_deviance(counts, peer.predict(X))
    assert list(model.evaluate(X, counts).values()) == pytest.approx(expected)


def test_only_logistic_regression_is_penalised_by_default():
    x, counts = case_s()
    model = dgd.PoissonRegressor().fit(x, counts)
    assert theta(model) == pytest.approx([0.15148608, 0.90900115])
    assert "penalty" not in str(model)
    assert "penalty  L2, alpha=1\n" in str(dgd.LogisticRegression().fit(x, counts > 4))
    assert "penalty  L2, alpha=0.25\n" in str(dgd.LogisticRegression(C=4).fit(x, counts > 4))


def test_the_textbook_update():
    x, y = case_s()[0], np.array([0, 1, 0, 1, 1])
    rows, expected = np.c_[x, np.ones(5)], np.zeros(2)
    for _ in range(20):
        expected -= 0.3 * rows.T @ (1 / (1 + np.exp(-rows @ expected)) - y) / 5
    model = dgd.LogisticRegression(alpha=0, learning_rate=0.3, max_iter=20, tol=0).fit(x, y)
    np.testing.assert_allclose(theta(model), expected, rtol=1e-12)
    with pytest.raises(dgd.DivergenceError) as caught:
        dgd.PoissonRegressor(learning_rate=5.0).fit(*case_s())
    dgd.PoissonRegressor(learning_rate=caught.value.learning_rate, tol=0).fit(*case_s())


@pytest.mark.parametrize("solver", SOLVERS)
def test_separable_classes(solver):
    with pytest.raises(dgd.DataError, match="separable"):
        dgd.LogisticRegression(alpha=0, solver=solver).fit(case_s()[0], [0, 0, 1, 1, 1])


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("model", [dgd.LogisticRegression, dgd.PoissonRegressor])
def test_a_column_of_numbers_with_one_outcome_is_named(model, solver):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "c": rng.random(300) < 0.3}, dtype=float)
    y = (rng.random(300) < 0.5) * (frame.c == 0)
    with pytest.raises(dgd.DataError, match=r"separable.* by 'c'\."):
        model(alpha=0, solver=solver).fit(frame, y)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_nearly_separable_classes_have_an_answer(solver):
    x = np.arange(1000.0)[:, None]
    y = (x[:, 0] > 500) ^ np.isin(x[:, 0], [500, 501])
    model = dgd.LogisticRegression(alpha=0, solver=solver).fit(x, y)
    np.testing.assert_allclose(theta(model), theta(peer_logistic(x, y, C=np.inf)), rtol=1e-6)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
def test_dependent_and_constant_columns(solver):
    x, y = case_s()[0], [0, 1, 0, 1, 1]
    model = dgd.LogisticRegression(alpha=0, solver=solver).fit(np.c_[x, x, 0 * x + 3], y)
    assert theta(model) == pytest.approx([0.54521278, 0.54521278, 0, -2.64858662])


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (dgd.LogisticRegression(), [0, 1] * 20 + [2.5], "y is continuous"),
        (dgd.LogisticRegression(), [1] * 41, "only one class"),
        (dgd.LogisticRegression(), [0, 1] * 20 + [np.nan], "NaN"),
        (dgd.PoissonRegressor(), [1] * 40 + [-2], "row 40.*negative"),
        (dgd.PoissonRegressor(), [0] * 41, "no finite fit"),
        (dgd.LinearRegression(), ["a", "b"] * 20 + ["a"], "holds text"),
    ],
)
def test_bad_targets(model, y, message, small_blocks):
    with pytest.raises(dgd.DataError, match=message):
        model.fit(np.arange(41.0)[:, None], y)
