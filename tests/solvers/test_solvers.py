"""Every solver reaches the known answer without tuning, whatever the units, types and rank."""

import dask
import numpy as np
import pytest
from cases import (
    SOLVERS,
    STOCHASTIC,
    assert_answer,
    assert_b,
    boston,
    case_b,
    case_s,
    fit,
    least_squares,
    noisy,
    store,
    wine,
)
from sklearn.exceptions import ConvergenceWarning

import dgd
from dgd.solvers.objective import Objective

each_solver = pytest.mark.parametrize("solver", SOLVERS)
X, Y = case_b()


@pytest.fixture
def stored(tmp_path, anywhere):
    def write(X, y, rows=7):
        path = store(tmp_path / "d", X, y, {"chunks": (rows, X.shape[1])})
        return dgd.open_dataset(path)

    return write


@each_solver
@pytest.mark.parametrize(("load", "r2"), [(boston, 0.7776594796), (wine, 0.2818703641)])
def test_real_data_in_many_chunks(stored, solver, load, r2):
    X, y = load()
    data = stored(X, y, rows=len(X) // 12)
    model = fit(solver, data)
    assert_answer(model, X, y, *least_squares(X, y), rtol=1e-6)
    assert model.score(data) == pytest.approx(r2, abs=1e-6 if solver in STOCHASTIC else 1e-9)
    assert model.n_passes_ <= (1 if solver == "normal" else 40)


@each_solver
@pytest.mark.parametrize(
    ("X", "y", "coef", "intercept"),
    [
        pytest.param(X + np.array([1.7e9, 0]), Y, [2, -1], 3 - 3.4e9, id="timestamp"),
        pytest.param(X * [1e9, 1e-20], Y, [2e-9, -1e20], 3, id="units"),
        pytest.param(X, Y * 1e-6, [2e-6, -1e-6], 3e-6, id="small y"),
        pytest.param((X * 40).astype("uint8"), Y, [0.05, -0.025], 3, id="uint8"),
        pytest.param(X.astype("float16"), Y, [2, -1], 3, id="float16"),
        pytest.param(np.c_[X, np.full(60, 14.62)], Y, [2, -1, 0], 3, id="constant"),
        pytest.param(np.c_[X, np.zeros(60)], Y, [2, -1, 0], 3, id="zeros"),
        pytest.param(X, np.full(60, 7.0), [0, 0], 7, id="constant y"),
    ],
)
def test_units_and_types(stored, solver, X, y, coef, intercept):
    assert_answer(fit(solver, stored(X, y)), X, y, coef, intercept)


@each_solver
@pytest.mark.parametrize(
    "X", [X.astype(">f8"), np.asfortranarray(X), np.repeat(X, 2, axis=1)[:, ::2], X.tolist()]
)
def test_memory_layouts(solver, X):
    assert_b(fit(solver, X, Y))


@each_solver
def test_units_of_y_do_not_change_the_iterations(solver):
    assert fit(solver, X, Y * 1e-6).n_iter_ == fit(solver, X, Y).n_iter_


@each_solver
def test_float32_is_summed_in_float64(stored, solver):
    u = 1000 + X[:, 0]
    near = np.tile(np.c_[u, u + X[:, 1] / 64], (20_000, 1))
    y = near @ [3, -2] + 5
    model = fit(solver, stored(near.astype("f4"), y.astype("f4"), rows=300_000))
    assert_answer(model, near, y, [3, -2], 5, rtol=1e-6)


@each_solver
@pytest.mark.parametrize(("factor", "shortest"), [(1, [1, -1, 1]), (2, [0.4, -1, 0.8])])
def test_a_repeated_column(stored, solver, factor, shortest):
    repeated = np.c_[X, factor * X[:, 0]]
    model = fit(solver, stored(repeated, Y))
    np.testing.assert_allclose(model.predict(repeated), Y, atol=1e-5)
    if solver == "normal":
        np.testing.assert_allclose(model.coef_, shortest, rtol=1e-12)
        assert model.aliased_.tolist() == [True, False, True]


@each_solver
def test_a_column_that_varies_by_rounding_alone_is_constant(solver):
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 60).sum(axis=1)
    assert np.ptp(shares) > 0
    assert fit(solver, np.c_[X, shares], Y + np.sin(np.arange(60))).coef_[2] == 0


@each_solver
def test_several_targets(solver):
    both = fit(solver, X, np.c_[Y, 1e6 * (1 - X[:, 0])])
    np.testing.assert_allclose(both.coef_ / [[1], [1e6]], [[2, -1], [-1, 0]], atol=1e-5)
    assert both.intercept_.shape == (2,)
    assert both.predict(X).shape == (60, 2)
    column = fit(solver, X, Y[:, None])
    assert (column.coef_.shape, column.intercept_.shape) == ((1, 2), (1,))
    assert column.predict(X).shape == (60, 1)


@each_solver
def test_rows_sorted_by_the_target(stored, solver):
    many = np.tile(X, (1000, 1)) * 1000
    y = np.tile(Y, 1000) + np.random.default_rng(0).normal(size=60_000)
    order = np.argsort(y)
    model = fit(solver, stored(many[order], y[order], rows=5000))
    assert_answer(model, many, y, *least_squares(many, y))


@pytest.mark.parametrize(
    "settings",
    [{"solver": s} for s in SOLVERS] + [{"solver": "minibatch", "batch_size": b} for b in (8, 400)],
    ids=str,
)
@pytest.mark.parametrize("shuffle", [True, False])
def test_heavy_tails_rare_columns_and_weights(small_blocks, settings, shuffle):
    rng = np.random.default_rng(0)
    X = np.c_[rng.lognormal(0, 3, 3000), rng.standard_cauchy(3000), np.arange(3000) == 5]
    X = np.c_[X, X[:, 0] + rng.normal(size=3000), np.arange(3000) + 1.7e9]
    y, weight = X[:, :4] @ [1, 2, 30, 4] + rng.normal(size=3000), rng.lognormal(0, 2, 3000)
    model = dgd.LinearRegression(**settings, shuffle=shuffle, random_state=0).fit(X, y, weight)
    coef, intercept = least_squares(X, y, weight)
    assert weight @ (model.predict(X) - y) ** 2 <= 1.001 * weight @ (X @ coef + intercept - y) ** 2


@each_solver
def test_weights_and_no_intercept(solver):
    x, y = case_s()
    weighted = fit(solver, x, y, [1, 2, 0, 1, 3])
    assert (weighted.coef_[0], weighted.intercept_) == pytest.approx((67 / 124, 71 / 31), rel=1e-4)
    assert weighted.score(x, y, [1, 2, 0, 1, 3]) == pytest.approx(0.75420027)
    through_zero = fit(solver, x, y, fit_intercept=False)
    assert (through_zero.coef_[0], through_zero.intercept_) == pytest.approx((1.2, 0), rel=1e-4)


@each_solver
@pytest.mark.parametrize("offset", [0, 1e6])
def test_a_column_of_ones_serves_as_the_intercept(solver, offset):
    X, y = boston()
    X[:, 0] += offset
    model = fit(solver, np.c_[X, np.ones(490)], y, fit_intercept=False)
    assert model.score(np.c_[X, np.ones(490)], y) == pytest.approx(0.7776594796, abs=1e-6)


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
def test_ninety_thousand_columns(solver):
    X, y = noisy(100, 90_000)
    assert fit(solver, X, y).score(X, y) == pytest.approx(1, abs=1e-9)


@pytest.mark.parametrize("solver", ["normal", "gd"])
@pytest.mark.parametrize("shape", [(20, 50), (200, 1000)])
def test_wide_data_gives_the_shortest_solution(solver, shape):
    X, y = noisy(*shape)
    shortest = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), rcond=1e-10)[0]
    np.testing.assert_allclose(fit(solver, X, y).coef_, shortest, atol=1e-7)


@pytest.mark.parametrize("solver", ["gd", *STOCHASTIC])
def test_running_on_past_the_optimum_is_harmless(solver):
    X, y = boston()
    X = np.c_[X, X[:, 0] + X[:, 5]]
    model = fit(solver, X, y, tol=0, max_iter=300)
    assert model.n_iter_ == len(model.history_["seconds"]) == 300
    assert model.score(X, y) == pytest.approx(0.7776594796, abs=1e-9)
    assert np.abs(model.coef_).max() < 100


def test_correlated_unscaled_columns_take_few_passes():
    truth = dgd.make_regression(100_000, 40, features="correlated", random_state=0)
    data = truth.map(lambda X, y: (X * np.logspace(-3, 4, 40) + 100, y)).persist()
    model = fit("gd", data)
    np.testing.assert_allclose(model.coef_, fit("normal", data).coef_, rtol=1e-6)
    assert model.n_passes_ <= 15
    assert (np.diff(model.history_["loss"]) <= 0).all()


def test_a_start_at_the_optimum_ends_at_once():
    X, y = boston()
    model = dgd.LinearRegression(solver="gd").fit(X, y, coef_init=least_squares(X, y)[0])
    assert model.n_iter_ == 1


def test_running_out_of_iterations_warns():
    with pytest.warns(ConvergenceWarning):
        assert not fit("gd", *boston(), max_iter=1).converged_


def test_auto_iterates_when_the_scatter_matrix_does_not_fit():
    X, y = noisy(3000, 400)
    with dask.config.set({"dgd.memory": "1MB"}):
        model = fit("auto", X, y)
        with pytest.raises(dgd.DataError, match=r"XᵀX alone is 1\.29 MB.*solver='gd'"):
            fit("normal", X, y)
    assert model.solver_ == "gd"
    np.testing.assert_allclose(model.coef_, least_squares(X, y)[0], atol=1e-7)


@each_solver
@pytest.mark.parametrize("factor", [1e200, 1e-200])
def test_values_whose_squares_do_not_fit_are_refused(solver, factor):
    with pytest.raises(dgd.DataError, match="Rescale"):
        fit(solver, X * [factor, 1], Y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"solver": "adam"}, "solver must be"),
        ({"solver": "normal", "learning_rate": 0.1}, "takes no learning_rate"),
        ({"solver": "gd", "batch_size": 5}, "takes no batch_size"),
        ({"learning_rate": -1}, "learning_rate must be"),
        ({"learning_rate": lambda t: np.nan}, "gave nan for update 0"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"tol": -1}, "tol must be"),
        ({"random_state": "x"}, "random_state must be"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        dgd.LinearRegression(**parameters).fit(X, Y)


@pytest.mark.parametrize("model", [dgd.Ridge(solver="gd"), dgd.LogisticRegression()], ids=repr)
@pytest.mark.parametrize("features", ["normal", "correlated"])
def test_correlations_of_many_columns_are_sampled_only_if_they_matter(model, features, monkeypatch):
    rows = dgd.make_regression(4800, 600, features=features, noise=30, random_state=0)
    X, y = dask.compute(*rows.to_dask())
    sampled, statistics = [], Objective.statistics

    def watched(self, sample_size=0, *others):
        sampled.append(sample_size)
        return statistics(self, sample_size, *others)

    monkeypatch.setattr(Objective, "statistics", watched)
    y = (y > 0) * 1.0
    model.fit(X, y)
    assert any(sampled) == (features == "correlated")
    fitted = model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)
    np.testing.assert_allclose(X.T @ (y - fitted), np.ravel(model.coef_), atol=1e-4)
