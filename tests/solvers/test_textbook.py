"""A given learning rate means the textbook update and nothing else."""

import dask
import numpy as np
import pytest
from cases import boston, case_s, fit, noisy
from sklearn.exceptions import ConvergenceWarning

import dgd

PLAIN = {"shuffle": False, "tol": 0}


def numpy_descent(X, y, theta, rate, epochs, batch, weight=None):
    weight = np.ones(len(y)) if weight is None else weight
    theta, t = theta.copy(), 0
    for _ in range(epochs):
        for at in range(0, len(y), batch):
            A, b, w = X[at : at + batch], y[at : at + batch], weight[at : at + batch]
            theta -= (rate(t) if callable(rate) else rate) * A.T @ (w * (A @ theta - b)) / w.sum()
            t += 1
    return theta


@pytest.mark.parametrize("chunk_rows", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("solver", "settings", "intercept", "slope"),
    [
        ("gd", {"learning_rate": 0.1, "max_iter": 1}, 0.4, 1.32),
        ("gd", {"learning_rate": 0.1, "max_iter": 2}, 0.364, 1.068),
        ("sgd", {"learning_rate": 0.05, "max_iter": 1}, 0.437083125, 0.915578125),
        ("auto", {"learning_rate": 0.05, "max_iter": 1, "batch_size": 2}, 0.3469375, 0.9584375),
    ],
)
def test_known_updates(anywhere, tmp_path, chunk_rows, solver, settings, intercept, slope):
    data = dgd.Dataset(*case_s()).to_zarr(tmp_path / "s", chunk_rows=chunk_rows)
    model = fit(solver, data, **settings, **PLAIN)
    assert (model.intercept_, model.coef_[0]) == pytest.approx((intercept, slope), rel=1e-12)
    assert model.n_iter_ == settings["max_iter"]


@pytest.mark.parametrize(("solver", "batch"), [("gd", 2000), ("sgd", 1), ("minibatch", 20)])
def test_three_descents_equal_a_numpy_loop(solver, batch):
    rng = np.random.default_rng(0)
    X, start = rng.random((2000, 5)), rng.normal(0, 0.1, 5)
    y = X @ rng.random(5) + rng.normal(0, 0.1, 2000)
    size = {"batch_size": batch} if solver == "minibatch" else {}
    model = dgd.LinearRegression(
        solver=solver, fit_intercept=False, learning_rate=0.1, max_iter=100, **size, **PLAIN
    ).fit(X, y, coef_init=start)
    np.testing.assert_allclose(model.coef_, numpy_descent(X, y, start, 0.1, 100, batch), atol=1e-10)
    assert model.history_["loss"][-1] == pytest.approx(np.mean((X @ model.coef_ - y) ** 2) / 2)


@pytest.mark.parametrize("batch", [1, 7, 16, 50, 500, None])
@pytest.mark.parametrize("view", [False, True])
def test_batches_run_across_blocks(small_blocks, tmp_path, batch, view):
    X, y = noisy(203, 3)
    weight = np.random.default_rng(1).uniform(0.5, 2, 203) if view else None
    data = dgd.Dataset(X, y, weight).to_zarr(tmp_path / "d", chunk_rows=10)
    if view and batch:
        keep = X[:, 0] > -0.5
        data, X, y, weight = (
            data.filter(lambda X, y: X[:, 0] > -0.5),
            X[keep],
            y[keep],
            weight[keep],
        )

    def schedule(t):
        return 5 / (t + 50)

    model = fit("minibatch", data, batch_size=batch, learning_rate=schedule, max_iter=3, **PLAIN)
    expected = numpy_descent(
        np.c_[X, np.ones(len(X))], y, np.zeros(4), schedule, 3, batch or 10, weight
    )
    np.testing.assert_allclose([*model.coef_, model.intercept_], expected, atol=1e-12)


def test_beyond_64_chunks_a_batch_takes_several(tmp_path):
    X, y = noisy(256, 2)
    data = dgd.Dataset(X, y).to_zarr(tmp_path / "d", chunk_rows=2)
    model = fit("minibatch", data, learning_rate=0.1, max_iter=1, fit_intercept=False, **PLAIN)
    np.testing.assert_allclose(model.coef_, numpy_descent(X, y, np.zeros(2), 0.1, 1, 4))


def test_the_seed_fixes_the_shuffle():
    X, y = noisy(300, 3)
    first, again, other = (
        dgd.LinearRegression(solver="sgd", learning_rate=0.01, max_iter=2, tol=0, random_state=seed)
        .fit(X, y)
        .coef_
        for seed in (1, 1, 2)
    )
    assert (first == again).all()
    assert (first != other).all()


@pytest.fixture(scope="module")
def boston_split():
    X, y = boston()
    order = np.random.RandomState(666).permutation(490)
    return (X[order[98:]], y[order[98:]]), (X[order[:98]], y[order[:98]])


@pytest.mark.parametrize(
    ("settings", "r2"),
    [
        ({"solver": "normal"}, 0.8129794056),
        ({"solver": "gd"}, 0.8129794056),
        ({"learning_rate": 2e-6, "max_iter": 10_000, "tol": 0}, 0.2758681872),
        ({"learning_rate": 2e-6, "max_iter": 1_000_000, "tol": 0}, 0.7542932582),
    ],
)
def test_boston_unscaled(boston_split, settings, r2):
    train, test = boston_split
    assert dgd.LinearRegression(**settings).fit(*train).score(*test) == pytest.approx(r2, abs=1e-9)


def test_boston_scaled(boston_split):
    train, test = (dgd.Dataset(*part) for part in boston_split)
    scaler = dgd.StandardScaler().fit(train)
    model = fit("gd", scaler.transform(train), learning_rate=0.02, max_iter=10_000, tol=0)
    assert model.score(scaler.transform(test)) == pytest.approx(0.8129794117, abs=1e-9)


def test_divergence_states_the_limit(boston_split, anywhere, tmp_path):
    for (X, y), rate, limit in (case_s(), 0.2, "0.16905"), (boston_split[0], 0.02, "6.3578e-06"):
        data = dgd.Dataset(X, y).to_zarr(tmp_path / limit)
        with pytest.raises(dgd.DivergenceError, match=limit):
            fit("gd", data, learning_rate=rate, max_iter=1000, **PLAIN)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("rate", [0.02, 1e300, lambda t: 1.0])
@pytest.mark.parametrize("solver", ["gd", "sgd", "minibatch"])
def test_the_rate_in_a_divergence_error_works(tmp_path, solver, rate, cache):
    X, y = boston()
    data = dgd.Dataset(X, y).to_zarr(tmp_path / "d", chunk_rows=50)
    with dask.config.set({"dgd.cache": cache}), pytest.raises(dgd.DivergenceError) as caught:
        fit(solver, data, learning_rate=rate, max_iter=3, tol=0)
    works = caught.value.learning_rate
    assert f"learning_rate={works:g}" in str(caught.value)
    model = fit(solver, data, learning_rate=works, max_iter=50, tol=0)
    assert model.history_["loss"][-1] < np.mean(y**2) / 4


def test_a_schedule_may_start_too_high():
    model = fit("gd", *case_s(), learning_rate=lambda t: 0.3 if t < 5 else 0.1, max_iter=5000)
    assert model.coef_[0] == pytest.approx(0.6, rel=1e-7)


def test_tol_stops_a_fixed_rate_in_any_units():
    X, y = case_s()
    first, scaled = (fit("gd", X, y * c, learning_rate=0.1, max_iter=10**5) for c in (1, 1e-6))
    assert first.converged_
    assert first.n_iter_ == scaled.n_iter_ < 2000
    with pytest.warns(ConvergenceWarning, match="learning_rate='auto'"):
        assert not fit("gd", X, y, learning_rate=0.1, max_iter=10).converged_
