"""What a solver carries over or starts from must leave its answer as it is."""

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone

import dgd
from dgd import thresholds
from dgd.engine.runner import Runner
from dgd.rows import Schema, Tile, scaling
from dgd.solvers.absorbed import schur
from dgd.solvers.absorbed.pairs import compressed
from dgd.solvers.direct.updating import UpdatedCholesky
from dgd.stats.moments import Moments


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.1]))
def test_an_updated_factor_solves_as_a_new_one(seed, ridge):
    random = np.random.default_rng(seed)
    H = np.corrcoef(random.normal(size=(80, 200)) + random.normal(size=200))
    factor, chosen, ridges = UpdatedCholesky(H), random.random(80) < 0.6, np.full(80, ridge, float)
    for _ in range(30):
        chosen[random.integers(80, size=random.integers(6))] ^= True
        b, expected = random.normal(size=80), np.zeros(80)
        expected[chosen] = np.linalg.solve((H + np.diag(ridges))[chosen][:, chosen], b[chosen])
        found = factor.solve(np.flatnonzero(chosen), ridges, b)
        np.testing.assert_allclose(found, expected, atol=1e-7)


def counts(n=40_000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=n), "shop": np.minimum(random.zipf(2, n), 12)})
    frame["late"], frame["days"] = np.arange(n) // (n - 50), random.uniform(0.1, 2, n)
    margin = frame.x / 2 + np.sin(frame.shop) - frame.late
    return frame.assign(y=random.poisson(frame.days * np.exp(margin)))


@pytest.mark.parametrize("order", [None, "y", "shop", "x"])
@pytest.mark.parametrize(
    "model",
    [
        dgd.PoissonRegressor(formula="y ~ x + C(shop) + C(late) + offset(log(days))"),
        dgd.GammaRegressor(formula="I(y + days) ~ x + C(shop) + late + I(1 * (shop > 3))"),
        dgd.LogisticRegression(formula="I(y > 0) ~ x * C(late) + C(shop)"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_newton_from_the_first_rows_ends_at_the_same_fit(model, order, monkeypatch):
    frame, spans, real = counts(), [], Runner.reduce
    monkeypatch.setattr("dgd.solvers.plan._HEAD_SHARE", 10**6)
    expected = clone(model).set_params(tol=1e-12).fit(frame)
    monkeypatch.undo()
    monkeypatch.setattr(thresholds, "TILE_ROWS", 4000)
    monkeypatch.setattr(Runner, "reduce", lambda *given: spans.append(given[2:]) or real(*given))
    found = clone(model).fit(frame.sort_values(order) if order else frame)
    assert (range(2500),) in spans
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-7)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_rows", [20, 2000])
def test_pairs_are_summed_alike_in_a_full_table_and_a_sparse_one(n_rows, weighted):
    random = np.random.default_rng(0)
    numbers = (random.integers([10, 6, 3], size=(n_rows, 3)) + np.r_[0, 10, 16]).astype(np.uint32)
    w = random.uniform(1, 2, n_rows) if weighted else np.ones(n_rows)
    expected = np.zeros((19, 19))
    for later in numbers.T[1:]:
        np.add.at(expected, (numbers[:, 0], later), w)
    part = compressed(range(3, 8), 0, [(numbers, w if weighted else None)], [], 19)
    found = sparse.csr_array((part.weights, part.columns, part.starts.astype(int)), (5, 19))
    np.testing.assert_allclose(found.toarray(), expected[3:8])


def test_the_effects_keep_their_preconditioner_between_steps(monkeypatch):
    random, rows, made, real = np.random.default_rng(0), np.arange(20_000), [], schur.joined
    frame = pd.DataFrame({"x": random.normal(size=len(rows)), "a": rows // 10, "b": rows % 997})
    frame["y"] = random.poisson(np.exp(1 + frame.x / 3))
    monkeypatch.setattr(schur, "joined", lambda *given: made.append(1) or real(*given))
    model = dgd.PoissonRegressor(formula="y ~ x | a + b").fit(frame)
    assert 0 < len(made) < model.n_iter_
    residuals = frame.y - np.asarray(model.predict(frame))
    for effect in "ab":
        assert residuals.groupby(frame[effect]).sum().abs().max() < 1e-6


@pytest.mark.parametrize(
    "model",
    [
        dgd.LinearRegression(learning_rate=0.1, tol=0, max_iter=8),
        dgd.Ridge(solver="gd"),
        dgd.LogisticRegression(solver="lbfgs", class_weight="balanced"),
        dgd.PoissonRegressor(solver="newton", fit_intercept=False),
    ],
    ids=repr,
)
@pytest.mark.parametrize("with_mean", [True, False])
def test_gradients_take_a_scaling_into_theta(model, with_mean, monkeypatch):
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 1)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 256)
    random = np.random.default_rng(0)
    Z, w = random.normal(size=(1000, 3)), random.uniform(0.5, 2, 1000)
    y = Z.sum(axis=1) + random.logistic(size=1000) > 0
    X = np.column_stack([Z * [1, 1e-3, 50] + [1e9 * with_mean, 0, 20], np.ones(1000)])
    scaler, calls = dgd.StandardScaler(with_mean=with_mean).fit(X), []
    expected = clone(model).fit(scaler.transform(X), y, w)
    view, scale = scaler.transform(dgd.Dataset(X, y, w)), scaling.standardised
    monkeypatch.setattr(scaling, "standardised", lambda *own: calls.append(1) or scale(*own))
    with dask.config.set({"dgd.cache": False}):
        found = clone(model).fit(view)
    assert len(calls) / 4 <= found.n_passes_ - found.n_iter_ / 2  # of four tiles
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-7)
    np.testing.assert_allclose(found.intercept_, expected.intercept_, atol=1e-7)
    np.testing.assert_array_equal(clone(model).fit(view).coef_, found.coef_)


@given(st.integers(1, 1600), st.integers(1, 11), st.sampled_from(["f4", "f8"]), st.booleans())
def test_slabs_give_the_scatter_about_the_common_mean(n, p, dtype, by_columns):
    random = np.random.default_rng(n)
    X = (random.normal(size=(n, p)) + np.arange(n)[:, None] / 100 + 1e4).astype(dtype)
    y, w, kept = random.normal(size=(n, 1)), random.lognormal(0, 3, n), random.random(n) < 0.8
    kept[0], schema = True, Schema(p, n_targets=1, weighted=True)
    tile = Tile.whole(schema, np.asfortranarray(X) if by_columns else X, y, w, 0).select(kept)
    (total := Moments.zero(p + 1)).add(tile)
    Z, w = np.hstack([X, y])[kept], w[kept]
    mean = np.average(Z, 0, w)
    np.testing.assert_allclose(total.means.values, mean, 1e-12, 1e-12)
    np.testing.assert_allclose(total.symmetric(), (Z - mean).T * w @ (Z - mean), 1e-9, 1e-9)
    assert total.log_weight == pytest.approx(np.log(w).sum(), abs=1e-9)
