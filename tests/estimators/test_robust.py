"""Quantile and Huber regression, beside a linear program, scikit-learn and quantreg."""

import itertools
import json
import os

import dask
import duckdb
import numpy as np
import pandas as pd
import pytest
from cases import ROOT
from scipy import sparse
from scipy.optimize import linprog
from sklearn import linear_model, metrics
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import dgd
from benchmarks import further
from dgd import thresholds
from dgd.cli import main
from dgd.engine.assignment import Assignment
from dgd.engine.runner import Runner
from dgd.solvers import plan
from dgd.solvers.robust.interior_point import Program

RNG, N = np.random.default_rng(0), 3000
X, NOISE = RNG.normal(size=(N, 3)), RNG.standard_t(2, N)
Y, W = X @ [1, 2, 0] + NOISE, RNG.uniform(0.2, 3, N)
COUNTS = RNG.poisson(np.exp(0.5 + 0.1 * X[:, 0])).astype(float)
SHOP = np.minimum(RNG.zipf(1.7, N), 12)
RARE = np.where(np.arange(N) < 6, np.arange(N) // 2 - 3, SHOP)  # the reference is among them
SCATTERED = sparse.random_array((N, 8), density=0.1, format="csr", rng=1)
CASES = {  # the features, y, and the categorical column
    "plain": (X, Y, None),
    "ties": (X, COUNTS, None),
    "mostly zeros": (X, np.maximum(Y - 3, 0), None),
    "repeated rows": (X.round(), Y.round(), None),
    "collinear": (np.c_[X, X[:, 0] - X[:, 1], np.ones(N)], Y, None),
    "rare levels": (np.c_[X, RARE], Y + RARE, [3]),
    "ties in some levels": (np.c_[X, SHOP], np.where(SHOP == 1, COUNTS, Y), [3]),
    "sparse": (SCATTERED, SCATTERED @ np.arange(8) + NOISE, None),
}
BOTH = [dgd.QuantileRegressor(quantile=0.8), dgd.HuberRegressor()]


@pytest.fixture
def small_samples(monkeypatch):
    """Strata of some 200 rows, so that small data is sampled as large data is."""
    monkeypatch.setattr(plan, "_STRATUM", 100)
    monkeypatch.setattr(plan.Shape, "largest_stratum", 200)
    monkeypatch.setattr(thresholds, "MANY_LEVELS", 8)


def indicators(rows, categorical):
    return pd.get_dummies(pd.DataFrame(rows), columns=categorical) * 1.0 if categorical else rows


def least_loss(rows, y, tau, w, alpha=0.0, intercept=True):
    """Return the optimum of the dual linear program."""
    p, most = rows.shape[1], np.full(rows.shape[1], alpha * w.sum())
    A = sparse.hstack([sparse.csr_array(rows), np.full((len(y), 1), 1.0 * intercept)])
    A = sparse.vstack([A, sparse.eye_array(p, p + 1)])
    bounds = np.c_[np.r_[(tau - 1) * w, -most], np.r_[tau * w, most]]
    found = linprog(-np.r_[y, 0 * most], A_eq=A.T, b_eq=np.zeros(p + 1), bounds=bounds)
    return -found.fun / w.sum()


def loss_of(model, data, y, w):
    given = {"sample_weight": w, "alpha": model.quantile}
    penalty = model.alpha * np.abs(model.coef_).sum()
    return metrics.mean_pinball_loss(y, np.asarray(model.predict(data)), **given) + penalty


@pytest.mark.parametrize(("tau", "alpha", "w"), [(0.5, 0, np.ones(N)), (0.9, 0, W), (0.3, 0.01, W)])
@pytest.mark.parametrize("name", CASES)
def test_a_quantile_has_the_loss_of_the_linear_program(small_samples, name, tau, alpha, w):
    rows, y, categorical = CASES[name]
    data = dgd.Dataset(rows, y, w, categorical=categorical)
    model = dgd.QuantileRegressor(quantile=tau, alpha=alpha, max_iter=25).fit(data)
    expected = least_loss(indicators(rows, categorical), y, tau, w, alpha)
    assert model.converged_
    assert loss_of(model, data, y, w) == pytest.approx(expected, rel=1e-10)
    assert model.history_["loss"][-1] == pytest.approx(expected, rel=1e-10)


def test_many_ties_take_few_passes_and_few_rows(monkeypatch):
    n, sizes, solve = 200_000, [], Program.solve
    monkeypatch.setattr(Program, "solve", lambda it, *a: sizes.append(len(it.r)) or solve(it, *a))
    random = np.random.default_rng(1)
    model = dgd.QuantileRegressor().fit(random.normal(size=(n, 3)), random.poisson(2, n))
    assert [*model.coef_, model.intercept_] == pytest.approx([0, 0, 0, 2], abs=1e-11)
    assert model.n_passes_ <= 7
    assert max(sizes) < n / 10


def test_weights_of_every_size():
    rows, y, _ = CASES["sparse"]
    w = np.exp(np.random.default_rng(1).normal(0, 3, N))
    for tau, alpha in (0.5, 0), (0.999, 1):
        model = dgd.QuantileRegressor(quantile=tau, alpha=alpha, max_iter=5).fit(rows, y, w)
        expected = least_loss(rows, y, tau, w, alpha)
        assert loss_of(model, rows, y, w) == pytest.approx(expected, rel=1e-10)


def test_a_thousand_levels_get_their_own_medians():
    level = np.arange(N) % 1000
    data = dgd.Dataset(level[:, None], Y, categorical=[0])
    found = dgd.QuantileRegressor().fit(data).predict(data).compute()
    np.testing.assert_allclose(found[:1000], np.median(Y.reshape(3, -1), axis=0), atol=1e-8)


def test_the_penalty_is_scikit_learns_and_gives_exact_zeros():
    given = {"quantile": 0.7, "alpha": 0.05, "fit_intercept": False}
    expected = linear_model.QuantileRegressor(**given).fit(X[:300], Y[:300], W[:300])
    model = dgd.QuantileRegressor(**given).fit(X[:300], Y[:300], W[:300])
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert (model.coef_[2], model.intercept_) == (0, 0)


@pytest.mark.parametrize("model", [dgd.QuantileRegressor(), dgd.HuberRegressor(alpha=0)], ids=repr)
def test_units_and_the_size_of_an_outlier_change_nothing(model):
    y, top = Y.copy(), Y.argmax()
    expected = clone(model).fit(X, y)
    for unit in 1e-12, 1e12:
        np.testing.assert_allclose(clone(model).fit(X, y * unit).coef_ / unit, expected.coef_, 1e-7)
    y[top] = 1e13
    np.testing.assert_allclose(clone(model).fit(X, y).coef_, expected.coef_, 1e-7)
    np.testing.assert_allclose(clone(model).fit(X + 1e6, Y).coef_, expected.coef_, 1e-7)


@pytest.mark.parametrize(
    ("tau", "expected"),  # summary(rq(MEDV ~ RM + LSTAT + CRIM, tau), se = "ker") of quantreg 6.1
    [
        (0.5, [6.1104176452161, 0.9041094704035, 0.0712729308250, 0.0318719497846]),
        (0.9, [5.4974796012381, 0.7174749282957, 0.0947902688722, 0.1024485723638]),
    ],
)
def test_errors_are_those_of_quantreg(tau, expected):
    frame = pd.read_csv(ROOT / "data" / "boston.csv")
    model = dgd.QuantileRegressor(quantile=tau, formula="MEDV ~ RM + LSTAT + CRIM").fit(frame)
    summary = model.summary(frame)
    np.testing.assert_allclose(summary.stderr, expected, rtol=1e-8)
    assert (summary.cov_type, summary.df_test) == ("ker", 502)


@pytest.mark.parametrize("model", [dgd.QuantileRegressor(), dgd.HuberRegressor(alpha=0)], ids=repr)
def test_clustered_errors_see_through_copies_of_rows(model):
    copies = np.repeat(X, 4, axis=0), np.repeat(Y, 4)
    expected = clone(model).fit(X, Y).summary((X, Y)).stderr
    groups = np.arange(4 * N) // 4
    found = clone(model).fit(*copies).summary(copies, cov_type="cluster", groups=groups)
    np.testing.assert_allclose(found.stderr, expected, rtol=0.1)


def test_hubers_errors_are_the_sandwich_at_its_scale():
    model = dgd.HuberRegressor(alpha=0).fit(X, Y, W)
    z, A = (Y - model.predict(X)) / model.scale_, np.c_[np.ones(N), X]
    bread = np.linalg.inv((A.T * W * (abs(z) <= 1.35)) @ A) * model.scale_
    scores = (A.T * W * z.clip(-1.35, 1.35)).T @ bread
    expected = np.sqrt((scores**2).sum(axis=0) * N / (N - 4))
    np.testing.assert_allclose(model.summary((X, Y, W)).stderr, expected, rtol=1e-8)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("epsilon", "alpha"), [(1.35, 1e-4), (1.1, 0), (2.5, 300)])
def test_huber_is_scikit_learns(epsilon, alpha, fit_intercept):
    given = {"epsilon": epsilon, "alpha": alpha, "fit_intercept": fit_intercept}
    expected = linear_model.HuberRegressor(**given, tol=1e-12, max_iter=1000).fit(X, Y, W)
    model = dgd.HuberRegressor(**given).fit(X, Y, W)
    found, right = (np.r_[each.coef_, each.intercept_, each.scale_] for each in (model, expected))
    np.testing.assert_allclose(found, right, atol=1e-4)  # it stops at a gain of 2e-9, whatever tol
    gradient = linear_model._huber._huber_loss_and_gradient(
        found if fit_intercept else np.delete(found, 3), X, Y, epsilon, alpha, W
    )[1]
    assert np.abs(gradient).max() < 1e-8 * N
    assert model.n_passes_ <= 9


@pytest.mark.parametrize("alpha", [0, 1e-4, 10])
@pytest.mark.parametrize("name", [name for name in CASES if name != "mostly zeros"])
def test_huber_ends_where_the_gradient_is_zero(small_samples, name, alpha):
    rows, y, categorical = CASES[name]
    data = dgd.Dataset(rows, y, W, categorical=categorical)
    model = dgd.HuberRegressor(alpha=alpha, max_iter=40).fit(data)
    z = ((y - np.asarray(model.predict(data))) / model.scale_).clip(-1.35, 1.35)
    slopes = np.asarray((W * z) @ indicators(rows, categorical))
    slopes -= alpha * model.coef_ if alpha else 0
    np.testing.assert_allclose(np.r_[slopes, W @ z, W @ (z**2 - 1)] / N, 0, atol=1e-8)


@pytest.mark.parametrize("noise", [NOISE, NOISE * np.exp(X[:, 0]), np.abs(NOISE)], ids=[*"abc"])
@pytest.mark.parametrize("model", BOTH, ids=repr)
def test_a_start_on_the_first_rows_ends_at_the_same_fit(model, noise, small_samples, monkeypatch):
    rows, y = np.tile(X, (4, 1)), np.tile(X @ [1, 2, 0], 4) + np.resize(noise[1:], 4 * N)
    expected = clone(model).fit(rows, y)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 1000)
    spans, real = [], Runner.reduce
    monkeypatch.setattr(Runner, "reduce", lambda *given: spans.append(given[2]) or real(*given))
    for order in np.arange(4 * N), np.argsort(y), np.argsort(rows[:, 0] > 0):
        found = clone(model).fit(rows[order], y[order])
        np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-8)
    assert range(N // 4) in spans


@pytest.mark.parametrize("scale", [0, 1e-9, 1e6])
@pytest.mark.parametrize("what", ["noise", "weight"])
@pytest.mark.parametrize("model", BOTH, ids=repr)
def test_first_rows_that_are_unlike_the_rest(model, what, scale, small_samples, monkeypatch):
    rows, factors = np.tile(X, (4, 1)), np.where(np.arange(4 * N) < N // 3, scale, 1.0)
    y = rows @ [1, 2, 0] + np.resize(NOISE[1:], 4 * N) * (factors if what == "noise" else 1)
    w = factors if what == "weight" else None
    expected = clone(model).fit(rows, y, w)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 1000)
    found = clone(model).fit(rows, y, w)
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-7)
    assert found.n_passes_ <= expected.n_passes_ + 12


@pytest.mark.parametrize("seed", [460, 1061, 1158, 1306])
def test_scales_of_zero_and_columns_that_levels_all_but_determine(seed):
    assert further.check(further.draw(seed))[0] == further.RIGHT


def test_huber_without_a_scale_is_the_median():
    model = dgd.HuberRegressor(epsilon=1, alpha=0).fit(X, Y)
    loss = np.abs(Y - model.predict(X)).mean() / 2
    assert loss == pytest.approx(least_loss(X, Y, 0.5, np.ones(N)), rel=1e-9)
    assert model.scale_ < 0.01


@pytest.mark.parametrize("model", BOTH, ids=repr)
def test_the_whole_way_with_a_formula_and_an_offset(model, tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "shop": SHOP % 3, "y": Y})
    expected = clone(model).set_params(formula="I(y - b) ~ a + C(shop)").fit(frame)
    clone(model).set_params(formula="y ~ a + C(shop) + offset(b)").fit(frame).save(tmp_path / "m")
    loaded = dgd.load(tmp_path / "m")
    predicted = np.asarray(loaded.predict(frame))
    np.testing.assert_allclose(predicted, expected.predict(frame) + frame.b, atol=1e-9)
    np.testing.assert_allclose(duckdb.sql(loaded.to_sql("frame")).df().prediction, predicted)
    assert vars(loaded).get("scale_") == pytest.approx(vars(expected).get("scale_"))
    scores = loaded.evaluate(frame)
    assert scores["r2"] == pytest.approx(metrics.r2_score(Y, predicted))
    if isinstance(model, dgd.QuantileRegressor):
        pinball = metrics.mean_pinball_loss(Y, predicted, alpha=0.8)
        assert scores["pinball_loss"] == pytest.approx(pinball)


@pytest.mark.parametrize("model", BOTH, ids=repr)
def test_a_start_ends_at_the_same_fit(model):
    rows = CASES["collinear"][0]
    expected = clone(model).fit(rows, Y)
    found = clone(model).fit(rows, Y, coef_init=[5, -3, 2, 7, 1])
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-7)


def test_workers_give_the_bits_of_one_thread(client, monkeypatch, tmp_path):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 1)
    rows = np.tile(np.c_[X, SHOP], (8, 1))
    data = dgd.Dataset(rows, np.resize(Y[1:], len(rows)), categorical=[3])
    data = data.to_zarr(tmp_path / "rows", chunk_rows=N)
    for model in BOTH:
        found = clone(model).fit(data)
        with dask.config.set(scheduler="sync"):
            assert clone(model).fit(data).coef_.tolist() == found.coef_.tolist()


@pytest.mark.parametrize("model", BOTH, ids=repr)
def test_stopping_again_and_again_gives_the_same_bits(model, small_samples, monkeypatch, tmp_path):
    def outcome(**options):
        fitted = clone(model).fit(data, **options)
        return fitted.coef_.tolist(), fitted.n_passes_, fitted.history_["loss"].tolist()

    def run(assignment, *values):
        if next(calls) % 8 == 7:
            raise KeyboardInterrupt
        return real(assignment, *values)

    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 1)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 250)
    monkeypatch.setattr("dgd.engine.dispatch.Pace.segment_rows", lambda *_, **__: 500)
    data = dgd.Dataset(np.c_[X, SHOP % 3], Y, categorical=[3])
    expected, calls, real, stops = outcome(), itertools.count(), Assignment.run, 0
    monkeypatch.setattr(Assignment, "run", run)
    with dask.config.set(scheduler="sync"):
        for stops in range(30):  # noqa: B007
            try:
                assert outcome(checkpoint=tmp_path / "c") == expected
                break
            except KeyboardInterrupt:
                continue
    assert 2 <= stops < 29


@pytest.mark.parametrize(
    ("name", "setting", "errors"),
    [("quantile", "quantile=0.9", "ker"), ("huber", "alpha=0", "HC1")],
)
def test_the_command(name, setting, errors, capsys):
    arguments = ["fit", str(ROOT / "data" / "boston.csv"), "--formula", "MEDV ~ RM + LSTAT + CRIM"]
    assert main([*arguments, "--model", name, "--set", setting]) == 0
    assert f"standard errors  {errors}" in capsys.readouterr().out
    assert main([*arguments, "--model", name, "--set", setting, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["converged"]


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (dgd.QuantileRegressor(quantile=90), Y, r"quantile must be one number between 0 and 1"),
        (dgd.QuantileRegressor(quantile=[0.1, 0.9]), Y, r"quantile must be one number"),
        (dgd.QuantileRegressor(solver="highs"), Y, r"solver must be 'auto'"),
        (dgd.QuantileRegressor(), np.r_[Y[1:], np.inf], r"y has infinity at row 2999"),
        (dgd.HuberRegressor(epsilon=0.5), Y, r"epsilon must be one finite number from 1"),
        (dgd.HuberRegressor(learning_rate=0.1), Y, r"learning_rate must be 'auto'"),
    ],
)
def test_bad_input(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)


def test_what_cannot_be_done_says_why():
    zeros = CASES["mostly zeros"][1]
    with pytest.raises(dgd.DataError, match=r"no density.*add uniform noise"):
        dgd.QuantileRegressor().fit(X, zeros).summary((X, zeros))
    with pytest.raises(ValueError, match=r"HC3 is not defined.*HC1"):
        dgd.QuantileRegressor().fit(X, Y).summary((X, Y), cov_type="HC3")
    with pytest.warns(ConvergenceWarning, match="larger max_iter"):
        short = dgd.QuantileRegressor(max_iter=1).fit(X, Y)
    with pytest.raises(dgd.DataError, match="stopped short"):
        short.summary((X, Y))
    with dask.config.set({"dgd.memory": "100kB"}), pytest.raises(ValueError, match=r"raise dgd\.m"):
        dgd.QuantileRegressor().fit(X, Y)


@pytest.mark.skipif("DGD_FLIGHTS" not in os.environ, reason="needs flights.csv.zip of nycflights13")
def test_flights():
    needed = ["arr_delay", "dep_delay", "air_time", "distance", "tailnum"]
    data = dgd.open_dataset(os.environ["DGD_FLIGHTS"]).dropna(subset=needed)
    model = dgd.QuantileRegressor(quantile=0.9, formula="arr_delay ~ dep_delay + distance")
    assert model.fit(data).evaluate(data)["pinball_loss"] == pytest.approx(3.60428275678, rel=1e-11)
    expected = [12.5272681, 1.09090313, 0.00166708812]
    assert [model.intercept_, *model.coef_] == pytest.approx(expected, rel=1e-8)
