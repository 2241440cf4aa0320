"""Logistic regression on more than two classes."""

import sqlite3
from unittest import mock

import dask
import duckdb
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import linear_model, metrics

import dgd
from dgd.cli import main
from dgd.solvers.monitor import Monitor

SOLVERS = pytest.mark.parametrize("solver", ["newton", "lbfgs"])


def rows(n=900, p=6, k=4, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, p)) @ (np.eye(p) + 0.4) + 2
    margins = (X - 2) @ random.normal(0, 0.6, (p, k)) + np.linspace(0, 1.5, k)
    return X, (margins + random.gumbel(size=(n, k))).argmax(axis=1)


def reference(X, y, weight=None, **parameters):
    parameters = {"solver": "newton-cholesky", "tol": 1e-13, "max_iter": 100_000} | parameters
    return linear_model.LogisticRegression(**parameters).fit(X, y, sample_weight=weight)


def assert_same(model, expected):
    assert model.converged_
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-6)


def table():
    X, y = rows()
    shop = np.random.default_rng(1).integers(0, 12, len(y)) + 3 * y
    labels = np.array(["it's", "b", "c", "d"])[y]
    return pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "shop": [f"s{s}" for s in shop], "y": labels})


@SOLVERS
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"C": 0.01},
        {"C": np.inf},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3, 2: 0.5}},
    ],
)
def test_agrees_with_scikit_learn(solver, parameters):
    (X, y), weight = rows(), np.random.default_rng(2).uniform(0, 3, 900)
    model = dgd.LogisticRegression(solver=solver, **parameters).fit(X, y, weight)
    assert_same(model, reference(X, y, weight, **parameters))


@pytest.mark.parametrize("memory", ["1GB", "16kB"])
@pytest.mark.parametrize("l1_ratio", [0.5, 1])
def test_l1(l1_ratio, memory):
    (X, y), parameters = rows(400, k=5), {"C": 0.1, "l1_ratio": l1_ratio}
    with dask.config.set({"dgd.memory": memory}):
        model = dgd.LogisticRegression(**parameters).fit(X - 2, y)
    assert model.solver_ == {"1GB": "newton", "16kB": "lbfgs"}[memory]
    expected = reference(X - 2, y, solver="saga", random_state=0, **parameters)
    assert_same(model, expected)
    np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


@SOLVERS
def test_categories_and_sparse_rows(solver):
    frame, model = table(), dgd.LogisticRegression(solver=solver)
    X = pd.get_dummies(frame.drop(columns="y")).to_numpy(float)
    expected = reference(X, frame.y)
    assert_same(model.fit(sparse.csr_array(X), frame.y), expected)
    assert_same(model.fit(dgd.open_dataset(frame, target="y", categorical="shop")), expected)


@SOLVERS
def test_units_do_not_matter(solver):
    (X, y), scales = rows(), 10.0 ** np.arange(-6, 12, 3)
    model = dgd.LogisticRegression(alpha=0, solver=solver)
    expected = model.fit(X, y).predict_proba(X)
    X = np.c_[(X + 1e6 * np.eye(6)[2]) * scales, X[:, 0], np.ones(len(X))]
    np.testing.assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=1e-7)


def test_outputs_and_scores(tmp_path):
    X, y = rows()
    dgd.LogisticRegression().fit(X, 10 * y).save(tmp_path / "model.npz")
    model, expected = dgd.load(tmp_path / "model.npz"), reference(X, y := 10 * y)
    for method in "predict", "predict_proba", "predict_log_proba", "decision_function":
        found, right = (getattr(each, method)(X) for each in (model, expected))
        np.testing.assert_allclose(found, right, atol=1e-6, strict=True)
    shares, scores = expected.predict_proba(X), model.evaluate(X, y)
    assert scores["accuracy"] == expected.score(X, y)
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(y, shares))
    assert scores["d2"] == pytest.approx(metrics.d2_log_loss_score(y, shares))
    with pytest.raises(dgd.DataError, match="y is 7 at row 0, which is none of the model's"):
        model.score(X[:1], [7])
    with pytest.raises(ValueError, match="summary is of two classes"):
        dgd.LogisticRegression(alpha=0).fit(X, y).summary((X, y))
    X[1, 0] = np.nan
    assert np.isnan(model.predict(X[:3], missing="nan")).tolist() == [False, True, False]


def test_commands_and_sql(tmp_path):
    data, saved, out = (str(tmp_path / name) for name in ("a.csv", "m.npz", "out.csv"))
    (frame := table()).to_csv(data, index=False)
    formula = "y ~ a * b + shop"
    assert not main(["fit", data, "--model", "logistic", "--formula", formula, "--out", saved])
    assert not main(["predict", saved, data, "--out", out])
    model, written = dgd.load(saved), pd.read_csv(out)
    assert list(written) == ["prediction", *(f"probability_{c}" for c in model.classes_)]
    np.testing.assert_allclose(written.iloc[:, 1:], model.predict_proba(frame))
    assert model.predict(frame.iloc[0].to_dict()).tolist() == [written.prediction[0]]
    frame.to_sql("frame", connection := sqlite3.connect(":memory:"))
    lite = pd.read_sql(model.to_sql("frame", dialect="sqlite"), connection)
    connection.close()
    for found in duckdb.sql(model.to_sql("frame")).df(), lite:
        pd.testing.assert_frame_equal(found, written, check_dtype=False, atol=1e-9)


@SOLVERS
def test_a_class_that_comes_late_is_found_also_after_a_checkpoint(solver, small_blocks, tmp_path):
    X, y = rows(300, k=3)
    X, y = X[order := np.argsort(y == 2, kind="stable")], y[order]
    model, file = dgd.LogisticRegression(solver=solver), tmp_path / "checkpoint.npz"
    assert_same(model.fit(X, y), reference(X, y))
    plain = model.coef_
    stop = mock.patch.object(Monitor, "_estimate", side_effect=[None, None, KeyboardInterrupt])
    with stop, pytest.raises(KeyboardInterrupt):
        model.fit(X, y, checkpoint=file)
    np.testing.assert_array_equal(model.fit(X, y, checkpoint=file).coef_, plain)


def test_a_start_is_matched_by_class():
    data = dgd.open_dataset(table(), target="y", categorical="shop")
    expected = dgd.LogisticRegression().fit(data)
    model = dgd.LogisticRegression(solver="lbfgs")
    assert model.fit(data, coef_init=expected).n_iter_ == 1
    for condition in "y != 'b'", "y == 'b' or y == 'd'":
        fewer = dgd.LogisticRegression().fit(data.where(condition), coef_init=expected)
        assert_same(model.fit(data, coef_init=fewer), expected)


@SOLVERS
@pytest.mark.parametrize("wholly", [True, False])
def test_separation_is_named(solver, wholly):
    X, y = rows()
    frame = pd.DataFrame({"x": X[:, 0], "leak": y if wholly else (y == 1) & (X[:, 1] > 4)})
    with pytest.raises(dgd.DataError, match=r"separable.*'leak'"):
        dgd.LogisticRegression(alpha=0, solver=solver).fit(frame * 1.0, y)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"y": np.arange(3000)}, "over 1,000 classes.*regression"),
        ({}, {"y": np.arange(3000) % 4 / 3}, "continuous"),
        ({}, {"offset": np.ones(3000)}, "offset has no meaning"),
        ({"solver": "sgd"}, {}, "has 4 classes. Use solver='auto'"),
    ],
)
def test_refusals(parameters, arguments, message):
    X, y = rows(3000)
    with pytest.raises(ValueError, match=message):
        dgd.LogisticRegression(**parameters).fit(X, **{"y": y} | arguments)
