"""Datasets from the objects that users hold, and their views."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from cases import SOLVERS, assert_b, case_b, fit, noisy, rows_of
from sklearn.preprocessing import StandardScaler

import dgd

X, Y = case_b()


def numbered(n, chunks):
    return dgd.Dataset(da.arange(n, chunks=chunks, dtype=float)[:, None], np.arange(n))


@pytest.mark.parametrize(
    ("anywhere", "solver"),
    [("cluster", "normal"), ("threads", "gd"), ("cluster", "minibatch"), ("threads", "sgd")],
    indirect=["anywhere"],
)
def test_dask_arrays_of_unknown_size_with_empty_chunks(anywhere, solver):
    keep = da.from_array((np.arange(60) < 10) | (np.arange(60) > 29), 10)
    assert_b(fit(solver, da.from_array(X, (10, 1))[keep], da.from_array(Y, 10)[keep]))


def test_pandas_and_xarray_input():
    frame = pd.DataFrame({"a": pd.array(X[:, 0], "Int64"), "b": X[:, 1].astype("i1")})
    labelled = xr.DataArray(X.T, {"name": ["a", "b"]}, ("name", "row"))
    variables = labelled.to_dataset("name")
    for features in frame, frame.astype(float), labelled, labelled.chunk(row=7), variables:
        model = fit("normal", features, xr.DataArray(Y, dims="row"))
        assert_b(model)
        assert model.term_names_ == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[:59]), "X has 60 rows but y has 59"),
        ((X[:0], Y[:0]), "no rows"),
        ((X, Y, np.r_[1, -1, np.ones(58)]), "-1.0 at row 1"),
        ((X, Y, np.zeros(60)), "every sample_weight is zero"),
        ((X[:, 0], Y), "reshape"),
        ((X, None), "requires y"),
        ((X + 1j, Y), "Complex"),
        ((pd.DataFrame({"town": ["a"] * 60}), Y), "'town'"),
        ((pd.DataFrame(X, columns=["a", "a"]), Y), "More than one"),
        ((np.ma.masked_equal(X, 4), Y), "NaN .* row 2, column 1"),
    ],
)
@pytest.mark.parametrize("solver", SOLVERS)
def test_bad_input(solver, arguments, message):
    with pytest.raises(dgd.DataError, match=message):
        fit(solver, *arguments)


@pytest.mark.parametrize(
    ("anywhere", "solver", "rate"),
    [
        *(("threads", solver, "auto") for solver in SOLVERS),
        *(("threads", solver, 0.001) for solver in SOLVERS[1:]),
        ("cluster", "normal", "auto"),
        ("cluster", "sgd", 0.001),
    ],
    indirect=["anywhere"],
)
def test_missing_values_are_located(anywhere, tmp_path, solver, rate):
    settings = {} if rate == "auto" else {"learning_rate": rate, "tol": 0}
    gap, endless = Y.copy(), X.copy()
    gap[17], endless[41, 1] = np.nan, np.inf
    with_gap = dgd.Dataset(X, gap).to_zarr(tmp_path / "a", chunk_rows=7)
    with pytest.raises(dgd.DataError, match=r"y has NaN .* row 17\b"):
        fit(solver, with_gap, **settings)
    with pytest.raises(dgd.DataError, match="X has infinity at row 41, column 1"):
        fit(solver, dgd.Dataset(endless, Y).to_zarr(tmp_path / "b", chunk_rows=7), **settings)
    assert with_gap.dropna().n_samples == 59
    assert_b(fit(solver, with_gap.dropna()))


def test_a_split_depends_on_the_seed_and_row_number_alone():
    train, test = (rows_of(part)[1] for part in numbered(5000, 64).split(0.2, random_state=3))
    assert sorted([*train, *test]) == list(range(5000))
    assert 900 < len(test) < 1100
    even = numbered(5000, 999).filter(lambda X, y: y % 2 == 0)
    for other in even, even.persist():
        assert (
            rows_of(other.split(0.2, random_state=3)[1])[1].tolist() == test[test % 2 == 0].tolist()
        )
    assert numbered(5000, 64).split(0.2, random_state=3)[1].n_samples == len(test)


def test_a_split_of_a_split_with_the_same_seed():
    train = numbered(5000, 999).split(0.2, random_state=0)[0]
    assert 700 < train.split(0.2, random_state=0)[1].n_samples < 900


def test_an_unshuffled_split_holds_out_the_last_rows():
    train, test = numbered(100, 7).filter(lambda X, y: y < 50).split(0.2, shuffle=False)
    assert rows_of(test)[1].tolist() == list(range(40, 50))
    assert train.n_samples == 40


def test_map_and_filter_cannot_change_the_data():
    def square(X, y):
        X **= 2
        return np.c_[X, X[:, 0] * X[:, 1]], y

    mine = X.copy()
    data = dgd.Dataset(mine, Y).filter(lambda X, y: y > 3).map(square, ["a", "b", "ab"])
    np.testing.assert_array_equal(rows_of(data)[0][:, :2], X[Y > 3] ** 2)
    assert (mine == X).all()
    assert data.feature_names == ["a", "b", "ab"]
    with pytest.raises(dgd.DataError, match="use filter"):
        data.map(lambda X, y: (X[:1], y[:1]))
    with pytest.raises(dgd.DataError, match="one boolean per row"):
        fit("normal", data.filter(lambda X, y: y))


def test_persisted_rows_outlive_their_store(anywhere, tmp_path):
    data = dgd.Dataset(X, Y).to_zarr(tmp_path / "d", chunk_rows=7).persist()
    assert_b(fit("normal", data))
    (tmp_path / "d").rename(tmp_path / "gone")
    assert_b(fit("minibatch", data))
    np.testing.assert_array_equal(rows_of(data)[0], X)


def test_a_model_fills_new_data_with_the_training_means(tmp_path):
    gaps = X.copy()
    gaps[::7, 0] = np.nan
    mean = np.nanmean(gaps[:, 0])
    fit("normal", dgd.Dataset(gaps, Y).fillna("mean")).save(tmp_path / "m")
    expected = fit("normal", np.nan_to_num(gaps, nan=mean), Y).predict([[mean, 1.0]])
    assert dgd.load(tmp_path / "m").predict([[np.nan, 1.0]]) == pytest.approx(expected)


def test_the_scaler_agrees_with_scikit_learn(small_blocks):
    X, y = noisy(200, 3)
    X, weight = np.c_[X * [1, 1e6, 1] + [0, 0, 1e4], np.full(200, 14.62)], abs(y)
    ours = dgd.StandardScaler().fit(dgd.Dataset(X, y, weight))
    theirs = StandardScaler().fit(X, sample_weight=weight)
    np.testing.assert_allclose(ours.scale_, theirs.scale_)
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-10)
    np.testing.assert_array_equal(rows_of(ours.transform(dgd.Dataset(X)))[0], ours.transform(X))


@pytest.mark.parametrize("features", ["uniform", "normal", "correlated"])
def test_generated_data_holds_its_truth(features):
    settings = {"features": features, "coef_range": (5, 9), "intercept": 2, "random_state": 1}
    data = dgd.make_regression(200_000, 4, noise=0.5, **settings)
    model = fit("normal", data)
    np.testing.assert_allclose([*model.coef_, model.intercept_], [*data.coef, 2], atol=0.03)
    assert model.evaluate(data)["rmse"] == pytest.approx(0.5, rel=0.01)
    X = rows_of(data)[0]
    assert np.corrcoef(X.T)[1, 2] == pytest.approx(0.9 * (features == "correlated"), abs=0.01)
    np.testing.assert_array_equal(rows_of(dgd.make_regression(9, 4, **settings))[0], X[:9])


def test_a_huge_dataset_costs_nothing_until_it_is_read():
    assert "1,000,000,000,000 rows" in repr(dgd.make_regression(10**12, 100))
