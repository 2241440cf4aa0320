"""`penalty_factor` and `bounds`."""

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut, cross_val_score

import dgd

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 5)) @ (np.eye(5) + 0.4) + 1
MARGIN = (X - 1) @ [0.8, -0.6, 0.05, 0.4, -0.3]
Y, COUNTS = MARGIN + RANDOM.normal(size=300), RANDOM.poisson(np.exp(MARGIN))
FRAME = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "y": Y + (X[:, 2] > 1), "count": COUNTS})
FRAME["arm"] = pd.Categorical(np.where(X[:, 2] > 1, "treated", "control"))
FRAME["shop"] = pd.Categorical(RANDOM.choice(list("abc"), 300))

FACTORS, BOUNDS = {"x2": 0, "x3": 2.5}, {"x0": (None, 0.3), "x1": (-0.2, 0), "x4": (0.1, 0.5)}
W, LOW, HIGH = np.array([[1, 1, 0, 2.5, 1], [-9, -0.2, -9, -9, 0.1], [0.3, 0, 9, 9, 0.5]])


def assert_optimal(coef, gradient, l1, low, high, tolerance):
    """A proximal step stays at the optimum, and only there."""
    moved = coef - gradient
    moved = np.clip(np.sign(moved) * np.maximum(np.abs(moved) - l1, 0), low, high)
    np.testing.assert_allclose(moved, coef, rtol=0, atol=tolerance)
    assert ((low <= coef) & (coef <= high)).all()


@pytest.mark.parametrize("memory", ["1GB", "1kB"])
@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "softmax"])
def test_conditions_of_the_optimum(family, l1_ratio, bounded, memory):
    model, y, mean = {
        "gaussian": (dgd.ElasticNet(0.05), Y, np.positive),
        "poisson": (dgd.PoissonRegressor(alpha=0.05), COUNTS, np.exp),
        "binomial": (dgd.LogisticRegression(alpha=15), Y > 0, expit),
        "softmax": (dgd.LogisticRegression(alpha=15), COUNTS.clip(0, 2), lambda m: softmax(m, 1)),
    }[family]
    model.set_params(l1_ratio=l1_ratio, penalty_factor=FACTORS, bounds=BOUNDS if bounded else None)
    with dask.config.set({"dgd.memory": memory}):
        coef = np.atleast_2d(model.fit(X, y).coef_)
    y = np.eye(3)[y] if family == "softmax" else y[:, None]
    residuals = mean(X @ coef.T + model.intercept_) - y
    gradient = residuals.T @ X / 300 + 0.05 * (1 - l1_ratio) * W * coef
    ends = (LOW, HIGH) if bounded else (-9, 9)
    assert_optimal(coef, gradient, 0.05 * l1_ratio * W, *ends, 1e-7)
    np.testing.assert_allclose(residuals.mean(axis=0), 0, atol=1e-7)


@given(st.integers(0, 10**6), st.sampled_from([1, 1e-5, 0]), st.sampled_from([0, 0.02]))
def test_bounds_on_columns_that_are_nearly_or_wholly_dependent(seed, gap, alpha):
    random = np.random.default_rng(seed)
    A = random.normal(size=(40, 6))
    A[:, 3:] = A[:, :3] @ random.normal(size=(3, 3)) + gap * A[:, 3:]
    y, (low, high) = (
        A @ random.normal(size=6) + random.normal(size=40),
        np.sort(random.normal(size=(2, 6)), 0),
    )
    bounds = {f"x{j}": (low[j], high[j]) for j in range(6)}
    model = dgd.Lasso(alpha, bounds=bounds, fit_intercept=False).fit(A, y)
    assert model.converged_
    assert_optimal(model.coef_, A.T @ (A @ model.coef_ - y) / 40, alpha, low, high, 1e-10)
    if gap and not alpha:
        expected = lsq_linear(A, y, (low, high), method="bvls", tol=1e-15).x
        np.testing.assert_allclose(model.coef_, expected, atol=1e-6)


@pytest.mark.parametrize("rate", ["auto", 0.1])
@pytest.mark.parametrize("shape", [(300, 5), (20, 300)])
def test_ridge(shape, rate):
    A, y = np.random.default_rng(1).normal(size=shape) / 3, Y[: shape[0]]
    model = dgd.Ridge(5, penalty_factor=FACTORS, learning_rate=rate, tol=1e-12, max_iter=50_000)
    centred, ridge = A - A.mean(axis=0), 5 * np.r_[W, np.ones(shape[1] - 5)]
    expected = np.linalg.solve(centred.T @ centred + np.diag(ridge), centred.T @ y)
    np.testing.assert_allclose(model.fit(A, y).coef_, expected, atol=1e-7)


def test_cross_validation():
    alone = np.c_[X[:30], np.eye(30)[0]]  # the first row has a column of its own
    for cv, own in (LeaveOneOut(), {}), (5, {"bounds": BOUNDS}):
        model = dgd.RidgeCV([1e-9, 10], cv=cv if own else None, penalty_factor=FACTORS, **own)
        plain = dgd.Ridge(10, penalty_factor=FACTORS, **own)
        expected = -cross_val_score(plain, alone, Y[:30], cv=cv, scoring="neg_mean_squared_error")
        assert model.fit(alone, Y[:30]).mse_path_[1].mean() == pytest.approx(expected.mean())
    own = {"power": 1, "l1_ratio": 0.5, "penalty_factor": FACTORS, "bounds": BOUNDS}
    plain, scoring = dgd.TweedieRegressor(alpha=0.1, **own), "neg_mean_poisson_deviance"
    found = dgd.TweedieRegressorCV(alphas=[0.1], **own).fit(X, COUNTS).score_path_[0]
    np.testing.assert_allclose(found, cross_val_score(plain, X, COUNTS, scoring=scoring), 1e-6)


@pytest.mark.parametrize("formula", ["y ~ x + arm + shop", "y ~ bs(x, df=4) * shop + arm"])
def test_a_spared_treatment_has_its_plain_effect(formula, tmp_path):
    model = dgd.Lasso(100, formula=formula, penalty_factor={"arm": 0})
    means = FRAME.groupby("arm", observed=True).y.mean()
    clone(model).fit(FRAME).save(tmp_path / "model.npz")
    for found in dgd.load(tmp_path / "model.npz"), model.partial_fit(FRAME).partial_fit(FRAME):
        coef = pd.Series(found.coef_, found.term_names_)
        assert coef[coef != 0].to_dict() == pytest.approx({"arm[treated]": means.diff().iloc[1]})
        assert found.intercept_ == pytest.approx(means["control"])
        assert "times 0 on arm" in str(found)


@pytest.mark.parametrize("kind", [dgd.QuantileRegressor, dgd.HuberRegressor])
def test_robust_models_take_factors_but_no_bounds(kind):
    found = kind(alpha=1e12, penalty_factor={"x0": 0}).fit(X, Y).coef_
    np.testing.assert_allclose(
        found, np.r_[kind(alpha=0).fit(X[:, :1], Y).coef_, [0] * 4], atol=1e-6
    )
    with pytest.raises(ValueError, match="bounds must be None"):
        kind(bounds=BOUNDS).fit(X, Y)


def test_the_narrowest_name_decides(tmp_path):
    bounds = {"x:shop[b]": (3, 3), "x:shop": (2, 2), "x": (1, 1), "shop[c]": (-np.inf, -4)}
    model = dgd.LinearRegression(formula="y ~ log(x + 9) + shop + x:shop", bounds=bounds).fit(FRAME)
    model.save(tmp_path / "model.npz")
    coef = dict(zip(model.term_names_, dgd.load(tmp_path / "model.npz").coef_, strict=True))
    assert [coef[n] for n in ("log(x + 9)", "x:shop[a]", "x:shop[b]", "shop[c]")] == [1, 2, 3, -4]


def test_a_level_without_counts_stops_at_its_bound_or_is_named():
    frame = FRAME.assign(count=COUNTS * (FRAME.shop != "b"))
    model = dgd.PoissonRegressor(formula="count ~ z + shop", bounds={"shop": (-2, 2)})
    assert model.fit(frame).coef_[1] == -2
    for own in {"bounds": {"z": (0, 1)}}, {"alpha": 1, "penalty_factor": {"shop[b]": 0}}:
        with pytest.raises(dgd.DataError, match=r"shop\[b\]"):
            dgd.PoissonRegressor(formula="count ~ z + shop", **own).fit(frame)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"bounds": {"x11": (0, 1)}}, "no 'x11' in the model's terms.*Did you mean 'x1'"),
        ({"bounds": {"x1": (1, 0)}}, "in order"),
        ({"bounds": {"x1": 3}}, r"\(low, high\)"),
        ({"bounds": {"x1": (-2, -1)}, "positive": True}, "above 0"),
        ({"penalty_factor": {"x1": -1}}, "finite number from 0"),
        ({"penalty_factor": [1, 0]}, "a dict"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        dgd.Ridge(**parameters).fit(X, Y)
