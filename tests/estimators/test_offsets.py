"""An offset is added to the linear predictor: in each family, solver, source and call."""

from unittest import mock

import dask.array as da
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import zarr
from sklearn.base import clone
from trips import trips

import dgd
from dgd.cli import main
from dgd.formats.zarr.kept import Kept

ROWS = trips().assign(o=lambda f: np.log(f["size"]) + 3)[["id", "x", "device", "o", "size"]]
ROWS["y"] = np.random.default_rng(0).poisson(np.exp(ROWS.o - 3 + ROWS.x / 2))
X, Y, OFFSETS = ROWS[["x"]].to_numpy(), ROWS.y.to_numpy(), ROWS.o.to_numpy()
ROLES = {"target": "y", "features": ["x", "device"], "categorical": "device", "offset": "o"}
DUMMIES = np.c_[np.ones(600), ROWS.x, pd.get_dummies(ROWS.device, drop_first=True)].astype(float)
EXPECTED = sm.GLM(Y, DUMMIES, sm.families.Poisson(), offset=OFFSETS).fit(tol=1e-14)


def test_the_known_case():
    x, y, offset = [[1], [2], [3], [4], [5]], [2, 4, 5, 4, 5], np.log([1, 2, 1, 2, 4])
    model = dgd.PoissonRegressor().fit(x, y, offset=offset)
    summary = model.summary(dgd.Dataset(x, y, offset=offset))
    found = *summary.coef, summary.log_likelihood
    assert found == pytest.approx((1.180177616, -0.141094863, -9.85629771), abs=1e-8)


@pytest.mark.parametrize(
    ("model", "family", "y"),
    [
        (dgd.LinearRegression(), sm.families.Gaussian(), Y),
        (dgd.LinearRegression(solver="gd"), sm.families.Gaussian(), Y),
        (dgd.LogisticRegression(alpha=0), sm.families.Binomial(), Y > 2),
        (dgd.PoissonRegressor(solver="lbfgs"), sm.families.Poisson(), Y),
        (dgd.GammaRegressor(), sm.families.Gamma(sm.families.links.Log()), Y + 0.5),
    ],
)
def test_each_family(model, family, y):
    data = dgd.Dataset(X, y, offset=OFFSETS)
    summary = (model := clone(model).fit(data)).summary(data)
    expected = sm.GLM(y * 1.0, sm.add_constant(X), family, offset=OFFSETS).fit(
        tol=1e-14, use_t=isinstance(family, sm.families.Gaussian | sm.families.Gamma)
    )
    np.testing.assert_allclose(summary.coef, expected.params, rtol=1e-7)
    np.testing.assert_allclose(summary.stderr, expected.bse, rtol=1e-6)
    bounds = expected.get_prediction(sm.add_constant(X), offset=OFFSETS).conf_int()
    np.testing.assert_allclose(summary.intervals(X, offset=OFFSETS), bounds, rtol=1e-6)
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(model.predict_proba(X, offset=OFFSETS)[:, 1], expected.mu)
        return
    np.testing.assert_allclose(model.predict(X, offset=OFFSETS), expected.mu, rtol=1e-6)
    scores = model.evaluate(X, y, offset=OFFSETS)
    assert scores.get("deviance", scores.get("rmse", 0) ** 2) == pytest.approx(
        expected.deviance / 600
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"solver": "sgd", "random_state": 0},
        {"solver": "gd", "learning_rate": 0.2, "tol": 0, "max_iter": 300},
        {"solver": "sgd", "learning_rate": lambda t: 5 / (1000 + t), "tol": 0, "random_state": 0},
        {"alpha": 1e-9, "l1_ratio": 1},
    ],
)
@pytest.mark.parametrize("blocks", ["one", "small_blocks"])
def test_each_solver(settings, blocks, request):
    if blocks != "one":
        request.getfixturevalue(blocks)
    expected = dgd.PoissonRegressor().fit(X, Y, offset=OFFSETS - 3)
    model = dgd.PoissonRegressor(**settings).fit(X, Y, offset=OFFSETS - 3)
    np.testing.assert_allclose(
        [*model.coef_, model.intercept_], [*expected.coef_, expected.intercept_], atol=0.01
    )


def sources(folder):
    ROWS.to_csv(folder / "rows.csv", index=False)
    ROWS.to_parquet(folder / "rows.parquet")
    tables = ROWS, pl.from_pandas(ROWS), dd.from_pandas(ROWS, npartitions=3)
    for table in *tables, folder / "rows.csv", folder / "rows.parquet":
        yield dgd.open_dataset(table, **ROLES)
    for table in tables:
        yield dgd.Dataset(
            table[["x", "device"]], table["y"], offset=table["o"], categorical="device"
        )
    given = dgd.Dataset(
        ROWS[["x", "device"]], Y, offset=da.from_array(OFFSETS, 70), categorical=[1]
    )
    yield given.to_zarr(folder / "arrays.zarr")
    first, rest = dgd.open_dataset(folder / "rows.csv", **ROLES).split(0.5, shuffle=False)
    first.to_zarr(folder / "rows.zarr")
    yield rest.to_zarr(folder / "rows.zarr", mode="a")
    yield dgd.open_dataset(folder / "rows.zarr").dropna().persist()
    yield given.map(lambda X, y: (X, y))


def test_each_source(tmp_path, anywhere):
    for data in sources(tmp_path):
        model = dgd.PoissonRegressor().fit(data)
        np.testing.assert_allclose(model.predict(data), EXPECTED.mu, rtol=1e-7)


@pytest.mark.parametrize(
    ("formula", "offset"),
    [(None, "o"), ("y ~ x + device", "o"), ("y ~ x + device + offset(log(size) + 3)", None)],
)
def test_the_model_finds_the_offset_in_new_rows(formula, offset, tmp_path, client):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    data = dgd.open_dataset(path, **ROLES | {"offset": offset})
    job = dgd.submit(dgd.PoissonRegressor(formula=formula), data, tmp_path / "job", client=client)
    model = job.result(120)
    model.write_predictions(path, tmp_path / "out.csv")
    found = [model.predict(rows) for rows in (ROWS, path, ROWS.to_dict("records"), data)]
    found += [
        pd.read_csv(tmp_path / "out.csv").squeeze(),
        duckdb.sql(model.to_sql("ROWS")).df().squeeze(),
    ]
    for each in found:
        np.testing.assert_allclose(each, EXPECTED.mu, rtol=1e-7)
    gappy = ROWS.assign(o=ROWS.o.mask(ROWS.index == 5), size=ROWS["size"].mask(ROWS.index == 5))
    assert np.isnan(model.predict(gappy, missing="nan")).nonzero()[0].tolist() == [5]
    with pytest.raises(dgd.DataError, match=r"('o' is nan|'size' has a missing value).* at row 5"):
        model.predict(gappy)
    with pytest.raises(
        dgd.DataError, match=r"fitted with an offset, and these rows have none|'size'"
    ):
        model.predict(ROWS[["x", "device"]])
    kept = dgd.open_dataset(gappy, **ROLES | {"offset": offset}).dropna()
    assert clone(model).fit(kept).n_samples_ == 599


def test_a_frame_may_name_it_and_a_number_stands_for_all_rows(tmp_path, client):
    model = dgd.PoissonRegressor().fit(ROWS[["x", "o"]], Y, offset="o")
    assert model.term_names_ == ["x"]
    np.testing.assert_array_equal(model.predict(ROWS), model.predict(X[:, :1], offset=OFFSETS))
    assert (
        model.predict({"x": 0}, offset=0)
        == model.predict([[0]], offset=0)
        == np.exp(model.intercept_)
    )
    arrays = [zarr.create_array(tmp_path / f"{at}", data=a) for at, a in enumerate([X, Y, OFFSETS])]
    data = dgd.Dataset(*arrays[:2], offset=arrays[2])
    job = dgd.submit(clone(model), data, tmp_path / "job", client=client)
    np.testing.assert_allclose(job.result(120).coef_, model.coef_)


@pytest.mark.parametrize("kind", ["csv", "float32", "int64"])
def test_a_pass_over_a_store_reads_it_without_parsing(kind, tmp_path):
    rows = ROWS.assign(o=ROWS.o.astype("float64" if kind == "csv" else kind))
    rows.o.mask(rows.index == 5).to_frame().join(rows.drop(columns="o")).to_csv(tmp_path / "a.csv")
    data = dgd.open_dataset(tmp_path / "a.csv" if kind == "csv" else rows, **ROLES)
    stored, model = data.to_zarr(tmp_path / "a.zarr"), dgd.PoissonRegressor()
    with mock.patch.object(Kept, "from_text", side_effect=AssertionError):
        found = clone(model).fit(stored.dropna())
    assert found.n_samples_ == 600 - (kind == "csv")
    np.testing.assert_allclose(found.coef_, model.fit(data.dropna()).coef_, rtol=1e-9)


def test_least_squares_takes_it_from_y():
    model = dgd.Ridge().partial_fit(X[:9], Y[:9], offset=OFFSETS[:9])
    model.partial_fit(X[9:], Y[9:], offset=OFFSETS[9:])
    np.testing.assert_allclose(model.coef_, (plain := dgd.Ridge().fit(X, Y - OFFSETS)).coef_)
    with pytest.raises(dgd.DataError, match="Only some of the rows have an offset"):
        model.merge(plain)


def test_an_exposure_in_place_of_its_logarithm_is_refused():
    with pytest.raises(dgd.DataError, match="give its logarithm"):
        dgd.PoissonRegressor().fit(X, Y, offset=365 * ROWS["size"])


def test_commands(tmp_path, capsys):
    rows, store, model, out = (str(tmp_path / n) for n in ("a.csv", "a.zarr", "m.npz", "out.csv"))
    ROWS.to_csv(rows, index=False)
    roles = ["--target", "y", "--features", "x", "--categorical", "device", "--offset", "o"]
    assert not main(["ingest", rows, store, *roles])
    assert not main(["fit", store, "--model", "poisson", "--out", model])
    assert "offset" in capsys.readouterr().out
    assert not main(["predict", model, rows, "--out", out])
    np.testing.assert_allclose(pd.read_csv(out).squeeze(), EXPECTED.mu, rtol=1e-7)
