"""A formula finds its columns in any source and view, and the saved model takes raw rows."""

import datetime as dt
import tracemalloc
from functools import partial

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import GridSearchCV
from trips import ZONE, trips

import dgd
from dgd import thresholds
from dgd.cli import main

TRIPS = trips(zone=ZONE)
FORMULA = (
    "log(y) ~ bs(price, df=5) + C(hour(ts)) + country * device + member + x:C(size) + poly(z, 2)"
    " + days(ts) + I(device == 'tv' and x > 0)"
)
LABELS = ["country", "device"]


@pytest.fixture(scope="module")
def model():
    return dgd.LinearRegression(formula=FORMULA).fit(TRIPS)


def as_file(write, name):
    return lambda folder: (write(folder / name), folder / name)[1]


def stored(**roles):
    return lambda folder: dgd.open_dataset(TRIPS, **roles).to_zarr(folder / "rows.zarr")


SOURCES = {
    "polars": lambda _: pl.from_pandas(TRIPS),
    "lazy": lambda _: pl.from_pandas(TRIPS).lazy(),
    "dicts": lambda _: TRIPS.to_dict("records"),
    "arrow": lambda _: pa.table(TRIPS),
    "dask": lambda _: dd.from_pandas(TRIPS, npartitions=3),
    "csv": as_file(lambda path: TRIPS.to_csv(path, index=False), "rows.csv"),
    "parquet": as_file(lambda path: TRIPS.to_parquet(path, row_group_size=100), "rows.parquet"),
    "other case": lambda _: TRIPS.rename(columns=str.upper),
    "store": stored(target="y", categorical=LABELS, keep=["ts", "id"]),
    "store of a time": stored(target="count", categorical=LABELS),
    "kept in a store": stored(features="clicked", keep=list(TRIPS.columns.drop("clicked"))),
    "filtered": lambda _: dgd.open_dataset(TRIPS, categorical=LABELS).filter(
        lambda X, y: X[:, 0] > 0
    ),
    "filled": lambda _: dgd.open_dataset(TRIPS).fillna(0).where("z > -9").dropna(),
    "persisted": lambda _: dgd.open_dataset(TRIPS, categorical=LABELS).persist(),
    "arguments": lambda _: dgd.Dataset(TRIPS.drop(columns="y"), TRIPS.y, categorical=LABELS),
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_source_gives_the_same_fit_and_predictions(name, model, tmp_path):
    rows = SOURCES[name](tmp_path)
    found = dgd.LinearRegression(formula=FORMULA).fit(rows)
    assert [each.lower() for each in found.term_names_] == [n.lower() for n in model.term_names_]
    expected = model.predict(TRIPS)
    np.testing.assert_allclose(found.predict(TRIPS), expected, atol=1e-8)
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-9)
    assert model.score(rows) == pytest.approx(model.score(TRIPS), abs=1e-9)


def test_y_and_weights_may_stand_beside_a_frame():
    weights = TRIPS["size"].to_numpy()
    expected = dgd.Ridge(formula=FORMULA).fit(TRIPS, sample_weight="size")
    for X, y in (TRIPS.drop(columns="y"), TRIPS.y.to_numpy()), (TRIPS, None), (TRIPS, TRIPS.y):
        model = dgd.Ridge(formula=FORMULA).fit(X, y, weights)
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    search = GridSearchCV(dgd.Ridge(formula="~ x * country"), {"alpha": [1e9, 1]})
    assert search.fit(TRIPS, TRIPS.y).best_params_ == {"alpha": 1}


def test_arrays_have_columns_x0_x1():
    X = TRIPS[["x", "z", "size"]].to_numpy()
    model = dgd.Ridge(formula="y ~ C(x2) + exp(x0)").fit(X, TRIPS.y.to_numpy())
    expected = dgd.Ridge(formula="y ~ C(size) + exp(x)").fit(TRIPS).predict(TRIPS)
    np.testing.assert_allclose(model.predict(X), expected)
    np.testing.assert_allclose(model.predict({"x0": X[0, 0], "x2": X[0, 2]}), expected[:1])


def test_a_column_that_the_formula_does_not_name_is_not_read(tmp_path):
    TRIPS.assign(x="no number", z=np.nan).to_csv(tmp_path / "rows.csv", index=False)
    data = dgd.open_dataset(tmp_path / "rows.csv").dropna().split(0.5, by="id")[0]
    assert 250 < dgd.Ridge(formula="y ~ log(price) + country").fit(data).n_samples_ < 350


def test_a_saved_model_takes_raw_rows_and_carries_its_defaults(model, tmp_path):
    model.set_params(unknown="reference", missing="nan").save(tmp_path / "model.npz")
    model.set_params(unknown="error", missing="error")
    loaded, rows = dgd.load(tmp_path / "model.npz"), TRIPS.to_dict("records")
    assert (loaded.term_names_, loaded.target_names_) == (model.term_names_, ["log(y)"])
    assert str(loaded.summary()).count(FORMULA) == 1
    np.testing.assert_array_equal(loaded.predict(TRIPS), model.predict(TRIPS))
    np.testing.assert_allclose(loaded.predict(rows), model.predict(TRIPS), rtol=0, atol=1e-12)
    odd = [rows[0] | change for change in ({"country": "SE"}, {"price": None}, {"ts": pd.NaT})]
    assert np.isnan(loaded.predict(odd)).tolist() == [False, True, True]
    np.testing.assert_allclose(loaded.predict(odd), loaded.predict(pd.DataFrame(odd)))
    with pytest.raises(dgd.DataError, match=r"'country' has the level 'SE' at row 0"):
        loaded.predict(odd[0], unknown="error")


def test_times_without_a_zone_are_read_in_that_of_the_training_rows(model):
    row = TRIPS.iloc[0].to_dict() | {"ts": pd.Timestamp("2026-04-01 00:30", tz=ZONE)}
    expected = model.predict(pd.DataFrame([row]))
    naive, in_utc = dt.datetime(2026, 4, 1, 0, 30), pd.Timestamp("2026-03-31 22:30", tz="UTC")
    for ts in naive, np.datetime64(naive), in_utc, "2026-04-01T00:30", "2026-04-01 04:00:00+05:30":
        for rows in row | {"ts": ts}, pd.DataFrame([row | {"ts": ts}]):
            np.testing.assert_allclose(model.predict(rows), expected, atol=1e-10)


def test_a_model_without_a_formula_takes_dicts():
    data = dgd.open_dataset(TRIPS, target="clicked", features=["x", "ts"], categorical=["size"])
    model = dgd.LogisticRegression().fit(data.fillna({"x": 2, "size": 1}))
    rows = TRIPS[:5].to_dict("records")
    np.testing.assert_allclose(model.predict_proba(rows), model.predict_proba(TRIPS[:5]))
    spelt = {"X": " 2.0", "ts": "2026-04-01", "Size": "1", "unused": []}
    gaps = {"x": None, "ts": dt.date(2026, 4, 1), "size": np.nan}
    assert model.predict_proba(spelt).tolist() == model.predict_proba([gaps]).tolist()
    assert model.predict(spelt).shape == (1,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "cheap"}, r"'price' cannot be read: .*'cheap'"),
        ({"price": [1, 2]}, r"For columns of values, use a data frame"),
        ({"ts": "1/2/26"}, r"'ts' cannot be read: .*such as '2024-01-31T12:00'"),
        ({"ts": 5}, r"'ts' cannot be read"),
        ({"z": None}, r"'z' has a missing value .* at row 0, so poly\(z, 2\) has no value"),
        ({"size": 9}, r"'size' has the level '9' at row 0"),
    ],
)
def test_bad_dicts(model, change, message):
    with pytest.raises(dgd.DataError, match=message):
        model.predict(TRIPS.iloc[0].to_dict() | change)
    with pytest.raises(dgd.DataError, match=r"no 'price' in row 0\. Did you mean 'prise'"):
        model.predict(TRIPS.iloc[0].rename({"price": "prise"}).to_dict())


def test_what_is_learned_depends_neither_on_chunks_nor_on_order(monkeypatch, tmp_path, client):
    frame = trips(80_000).assign(x=lambda f: f.x.mask(f.z > 2.5))
    formula = "y ~ bs(price, df=8) + poly(fill(x, 'mean'), 3) + C(size, min_count=20000):device"

    def learned(rows):
        own = dgd.Ridge(formula=formula).fit(rows).fitted_model().design.formula
        spline, polynomial, size, _ = own.variables
        return [own.means, spline.knots.tolist(), polynomial.norms.tolist(), size.levels]

    expected = learned(frame)
    frame.sort_values("price").to_parquet(tmp_path / "rows.parquet", row_group_size=7000)
    monkeypatch.setattr(thresholds, "PARQUET_PIECE_BYTES", 2**18)
    assert learned(tmp_path / "rows.parquet") == expected
    ranks = np.searchsorted(np.sort(frame.price), expected[1][1:-1]) / len(frame)
    np.testing.assert_allclose(ranks, np.arange(1, 6) / 6, atol=1e-4)


def test_knots_find_a_narrow_cluster_among_outliers():
    rng = np.random.default_rng(0)
    x = np.r_[1e9 + rng.exponential(1e-3, 60_000), np.exp(rng.uniform(-200, 200, 50_000))]
    model = dgd.Ridge(formula="y ~ bs(x0, df=3, degree=0)").fit(x[:, None], x > 0)
    knots = model.fitted_model().design.formula.variables[0].knots[1:-1]
    np.testing.assert_allclose(
        np.searchsorted(np.sort(x), knots) / len(x), [0.25, 0.5, 0.75], atol=1e-3
    )


@pytest.mark.parametrize(
    ("terms", "passes"),
    [
        ("log(price) + x:country", 1),
        ("bs(price, df=5) + poly(z, 2) + fill(x, 'mean') + C(z // 1) + country:member", 2),
        ("bs(fill(x, 'mean'), df=4) + poly(z, 2)", 3),
    ],
)
def test_learning_takes_a_pass_for_each_level_of_nesting(terms, passes, small_blocks):
    model = dgd.Ridge(formula=f"y ~ {terms}").fit(TRIPS)
    assert model.n_passes_ == passes


def test_partial_fit_keeps_knots_and_adds_levels():
    late = (TRIPS.country == "DE") | ((TRIPS.device == "tv") & (TRIPS.country == "NO"))
    first, rest = TRIPS[~late], TRIPS[late]
    formula = "y ~ bs(price, df=4) + country * device + x:country"
    model = dgd.LinearRegression(formula=formula).partial_fit(first).partial_fit(rest)
    low, knot, high = first.price.quantile([0, 0.5, 1])
    named = f"knots=[{knot}], lower_bound={low}, upper_bound={high}"
    expected = dgd.LinearRegression(formula=formula.replace("df=4", named)).fit(TRIPS)
    np.testing.assert_allclose(model.predict(TRIPS), expected.predict(TRIPS))
    assert "country[DE]" in model.term_names_  # the first rows chose the reference


@pytest.mark.parametrize("kind", [dgd.LinearRegression, dgd.Ridge])
def test_merge_is_exact_or_says_why_it_cannot_be(kind):
    halves = TRIPS[TRIPS.country > "FR"], TRIPS[TRIPS.country <= "FR"]

    def merged(formula):
        first, second = (kind(formula=formula).fit(half) for half in halves)
        return first.merge(second)

    formula = "log(y) ~ country + x * device + member:device + poly(z, 2, raw=True)"
    found, expected = merged(formula), kind(formula=formula).fit(TRIPS)
    assert found.term_names_ == expected.term_names_
    np.testing.assert_allclose(found.coef_, expected.coef_, atol=1e-10)
    np.testing.assert_allclose(found.predict(TRIPS), expected.predict(TRIPS), atol=1e-10)
    with pytest.raises(dgd.DataError, match=r"learned 'bs\(z, df=4\)' from its own.*partial_fit"):
        merged("y ~ bs(z, df=4)")
    with pytest.raises(dgd.DataError, match="differ in their formulas"):
        found.merge(kind(formula="y ~ log(price)").fit(TRIPS))
    if kind is dgd.LinearRegression:
        with pytest.raises(dgd.DataError, match=r"reference 'NO' in one fit and 'DE' in the other"):
            merged("y ~ x * country")


def test_a_fit_goes_on_from_a_checkpoint_or_from_a_model(tmp_path):
    make = partial(dgd.LogisticRegression, formula=FORMULA.replace("log(y)", "clicked"))
    model = make().fit(TRIPS, checkpoint=tmp_path / "state")
    again = make(unknown="nan").fit(TRIPS, checkpoint=tmp_path / "state")
    np.testing.assert_array_equal(again.coef_, model.coef_)
    assert make().fit(TRIPS, coef_init=model).n_passes_ < model.n_passes_ / 2


def test_summaries_and_the_report_have_the_same_names(model, tmp_path):
    asked = model.summary(TRIPS, cov_type="cluster", groups="count", columns=["x:size", "days(ts)"])
    assert asked.names == ["intercept", *(f"x:size[{j}]" for j in range(1, 5)), "days(ts)"]
    ends = model.summary().intervals(TRIPS.to_dict("records")[:3])
    np.testing.assert_allclose(ends.mean(axis=1), model.predict(TRIPS[:3]))
    model.report(TRIPS, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(
        name in page for name in ("bs(price, df=5)[5]", "hour(ts)[7]", "country[FR]:device[tv]")
    )


@pytest.mark.slow
def test_a_job_holds_a_formula(client, model, tmp_path):
    frame = TRIPS.assign(ts=TRIPS.ts.dt.tz_localize(None))
    frame.to_xarray().to_zarr(tmp_path / "group.zarr", consolidated=False, zarr_format=2)
    TRIPS.to_parquet(tmp_path / "rows.parquet")
    store = SOURCES["kept in a store"](tmp_path)
    group = dgd.open_dataset(tmp_path / "group.zarr", features="x").where("z > -9")
    for at, rows in enumerate([str(tmp_path / "rows.parquet"), store, group]):
        found = dgd.submit(model, rows, tmp_path / f"job{at}", client=client).result(120)
        np.testing.assert_array_equal(
            found.coef_, dgd.LinearRegression(formula=FORMULA).fit(rows).coef_
        )
    with pytest.raises(dgd.DataError, match="no 'prise'"):
        dgd.submit(dgd.Ridge(formula="y ~ prise"), store, tmp_path / "never", client=client)


def test_commands(tmp_path, capsys):
    rows, saved, out = (str(tmp_path / name) for name in ("rows.csv", "model.npz", "out.csv"))
    frame = TRIPS.assign(x=TRIPS.x.mask(TRIPS.index < 7), count=None)
    frame.to_csv(rows, index=False)
    assert not main(["fit", rows, "--formula", FORMULA, "--dropna", "--out", saved])
    assert not main(["score", saved, rows, "--dropna"])
    assert not main(["predict", saved, rows, "--keep", "id", "--out", out])
    printed = capsys.readouterr()
    assert "country[FR]:device[tv]" in printed.out
    assert printed.err.count("7 of 600 rows have missing values: 'x' in 7.") == 2
    expected = dgd.LinearRegression(formula=FORMULA, missing="nan").fit(frame[7:]).predict(frame)
    np.testing.assert_allclose(pd.read_csv(out).prediction, expected, atol=1e-8)
    assert not main(["fit", rows, "--formula", FORMULA, "--fillna", "mean", "--out", saved])
    assert np.isfinite(dgd.load(saved).predict(frame)).all()


@pytest.mark.parametrize(
    ("condition", "query"),
    [
        ("log(price) + x * 2 > 3", "ln(price) + x * 2 > 3"),
        ("-x ** 2 < -1 or size % 2 == 0", "-(x * x) < -1 or size % 2 = 0"),
        ("not sqrt(x) >= z / 2", "not sqrt(case when x >= 0 then x end) >= z / 2"),
        ("(x + 1) / 2 in (0.5, z) or isna(log(z))", "z <= 0"),
        ("hour(ts) < 6 and weekday(ts) in (5, 6)", "hour(wall) < 6 and isodow(wall) in (6, 7)"),
        (
            "days(ts) - 1 > 2026-04-01 and country == 'NO'",
            "epoch(ts) > 1775088000 and country = 'NO'",
        ),
    ],
)
def test_conditions_take_functions_and_arithmetic(condition, query, tmp_path):
    table = TRIPS.assign(wall=TRIPS.ts.dt.tz_localize(None))
    expected = duckdb.from_df(table).filter(query).df().y.to_numpy()
    assert 0 < len(expected) < len(TRIPS)
    for rows in TRIPS, SOURCES["csv"](tmp_path), SOURCES["parquet"](tmp_path):
        data = dgd.open_dataset(rows, target="y", features="x").where(condition)
        np.testing.assert_allclose(dask.compute(data.to_dask()[1])[0], expected)


def test_a_wide_frame_comes_in_small_tiles():
    frame = trips(70_000).rename(columns={"x": "plan"})
    model = dgd.Ridge(formula="y ~ poly(plan, 12):poly(z, 12)").fit(frame[:1000])
    for call in partial(model.predict, frame), partial(model.score, frame):
        call()
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 70_000 * 144 * 8 / 2
    np.testing.assert_allclose(model.predict(frame)[-9:], model.predict(frame[-9:]))


def test_an_error_names_the_row_of_its_own_call(tmp_path):
    model = dgd.Ridge(formula="y ~ device").fit(TRIPS)
    for name in "first.csv", "second.csv":
        (tmp_path / name).write_text("device,x\ntv,1\nfax,2\n")
        with pytest.raises(dgd.DataError, match=f"'fax' at line 3 of .*{name}"):
            model.predict(tmp_path / name).compute()
