"""Levels have one order, codes never leak, and a value is itself in every role."""

from datetime import date, datetime
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from houses import HOUSES, N, assert_truth, i, opened
from sklearn.pipeline import make_pipeline

import dgd
from dgd.values import zones
from dgd.values.column import Column
from dgd.values.labels import in_order

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


BIG = 2**60
FRAME = HOUSES[["town", "rooms", "area"]].astype({"town": "category"})


def csv(name="t.csv", **columns):
    Path(name).write_text(pd.DataFrame(columns).to_csv(index=False), encoding="utf-8")
    return name


def levels_of(cells, **options):
    return dgd.open_dataset(csv(v=cells, y=1), target="y", categorical="v", **options).levels["v"]


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (["3", "3.0", "10", "2.50", "1e1"], ["2.5", "3", "10"]),
        (["250", "250.0", "250.00", "V58"], ["250", "250.0", "250.00", "V58"]),
        (["007", "7"], ["007", "7"]),
        (["TRUE", "true", "False"], ["False", "True"]),
        (
            ["2024-01-02 00:00:00", "2024-01-02", "2024-01-01T01:00+01:00"],
            ["2024-01-01", "2024-01-02"],
        ),
        (["31/01/2024", "02/01/2024"], ["2024-01-02", "2024-01-31"]),
        (["01/02/2024", "02/01/2024"], ["01/02/2024", "02/01/2024"]),
        (["e\u0301", "é ", "NULL"], ["é"]),
    ],
)
def test_the_levels_of_a_text_file(cells, levels, monkeypatch):
    for size in 2**20, 1:
        monkeypatch.setattr(dgd.thresholds, "CSV_PIECE_BYTES", size)
        assert levels_of(cells) == levels_of(cells[::-1]) == levels
        data = dgd.open_dataset("t.csv", target="y", categorical="v")
        assert data.to_zarr("t.zarr", mode="w").levels["v"] == levels


def test_a_models_levels_say_how_cells_are_read():
    frame = pd.DataFrame({"v": pd.Categorical(["250", "250.0", "V58", "NA"])})
    model = dgd.LinearRegression().fit(frame, [1, 2, 3, 4])
    np.testing.assert_allclose(model.predict(csv(v=["250.0", "NA"], w=1)), [2, 4])
    model.fit(pd.DataFrame({"v": pd.Categorical([1, 12])}), [1, 2])
    np.testing.assert_allclose(model.predict(csv(v=["12.0", "01"], w=1)), [2, 1])
    model.fit(pd.DataFrame({"v": pd.Categorical(["low", "High"])}), [1, 2])
    with pytest.raises(dgd.DataError, match="match_case"):
        model.predict(csv(v=["HIGH", "low."], w=1), unknown="reference")
    loose = dgd.open_dataset("t.csv", read_options={"match_case": False})
    np.testing.assert_allclose(model.predict(loose), [2, 1])


def test_clusters_of_text_are_not_merged_by_value():
    codes = np.array(["250", "250.0", "3"])[np.arange(3000) % 3].astype(object)
    x = np.sin(np.arange(3000))
    for last, count in ("3.0", 2), ("V58", 4):
        codes[-1] = last
        data = dgd.open_dataset(csv(g=codes, x=x, y=np.cos(x)), target="y", keep="g")
        model = dgd.LinearRegression().fit(data)
        assert model.summary(data, cov_type="cluster", groups="g").n_groups == count


def test_long_integers_as_classes():
    frame = pd.DataFrame({"x": np.sin(i), "y": BIG + (np.sin(i) + np.cos(3 * i) > 0)})
    frame.to_parquet("t.parquet")
    frame.to_xarray().to_zarr("t.zarr", consolidated=False)
    expected = dgd.LogisticRegression().fit(frame[["x"]], frame.y - BIG).predict(frame[["x"]]) + BIG
    for rows in (
        (frame[["x"]], frame.y),
        (frame, "y"),
        (csv(**frame), "y"),
        ("t.parquet", "y"),
        ("t.zarr", "y"),
    ):
        model = dgd.LogisticRegression().fit(*rows)
        assert model.classes_.tolist() == [BIG, BIG + 1]
        assert model.predict(frame[["x"]]).tolist() == expected.tolist()
        assert model.score(*rows) == np.mean(expected == frame.y)


def test_a_long_class_need_not_be_in_the_first_row():
    frame = pd.DataFrame({"x": np.sin(i), "y": np.where(i % 3, BIG + 1, 1)})
    assert frame.y[0] == 1
    frame.to_xarray().to_zarr("t.zarr", consolidated=False)
    stream = pa.table(frame).to_reader()
    for rows in (frame[["x"]], frame.y), (frame, "y"), (stream, "y"), ("t.zarr", "y"):
        assert dgd.LogisticRegression().fit(*rows).classes_.tolist() == [1, BIG + 1]


def test_the_order_of_levels_does_not_follow_the_rows():
    for cells in permutations(["7", "10 days", "2 days"]):
        assert dgd.Dataset(pd.DataFrame({"v": cells}), categorical="v").levels == {
            "v": ["10 days", "2 days", "7"]
        }
        assert in_order(cells) == ("10 days", "2 days", "7")
    assert in_order(["10 days", "2 days"]) == ("2 days", "10 days")


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        ([date(2024, 1, 1), datetime(2024, 1, 1, 12)], ["2024-01-01", "2024-01-01 12:00:00"]),
        ([date(2024, 1, 1), 5], ["2024-01-01", "5"]),
        ([datetime(2024, 1, 1, 12), 5], ["2024-01-01 12:00:00", "5"]),
    ],
)
def test_objects_of_several_types_keep_their_values(cells, levels):
    for own in cells, cells[::-1]:
        frame = pd.DataFrame({"v": pd.Series(own, dtype=object)})
        assert dgd.open_dataset(frame, categorical="v").levels == {"v": levels}


def test_a_time_after_a_date_keeps_its_hour():
    frame = pd.DataFrame(
        {"t": pd.Series([date(1970, 1, 2), datetime(1970, 1, 2, 12)], dtype=object)}
    )
    assert dgd.open_dataset(frame).to_dask()[0].compute().tolist() == [[1], [1.5]]


def test_a_sparse_column_of_pandas_holds_numbers():
    x = np.array([0, 0, 1.5, 2, 0, 3])
    frame = pd.DataFrame({"x": pd.arrays.SparseArray(x, fill_value=0), "y": 2 * x + 1})
    model = dgd.LinearRegression(formula="y ~ x").fit(frame)
    assert model.term_names_ == ["x"]
    assert model.coef_ == pytest.approx([2])


@pytest.mark.parametrize("zone", ["Europe/Paris", "Australia/Lord_Howe", "+05:30"])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_summer_time_goes_on_after_2037(zone, unit):
    own = zones.tzinfo_of(zone)
    shown = [datetime(year, month, 1) for year in (2030, 2040, 2200) for month in (1, 7)]
    instants = pa.array(
        [*(each.replace(tzinfo=own) for each in shown), None], pa.timestamp(unit, zone)
    )
    naive = pa.array([*shown, None], pa.timestamp(unit))
    assert zones.on_the_clock(Column(instants), None, None)[0] == naive
    assert zones.on_the_clock(Column(naive), None, zone)[1] == instants.view(naive.type)


def test_the_last_day_of_the_calendar_has_a_zone():
    end = pa.array([datetime(9999, 12, 31, 23, 59, 59)], pa.timestamp("s"))
    assert zones.seconds(zones.local(end, "Asia/Tokyo")) - zones.seconds(end) == [9 * 3600]


@pytest.mark.parametrize("cell", ["31/04/2024", "30/02/2024", "29/02/2023"])
def test_a_day_that_its_month_lacks_does_not_roll_over(cell):
    data = dgd.open_dataset(csv(d=["13/01/2024"] * 2000 + [cell], y=1), target="y")
    with pytest.raises(dgd.DataError, match=f"'{cell}' at line 2002 .* is not a date"):
        dgd.LinearRegression().fit(data)


def test_dates_that_begin_after_the_first_rows_are_explained():
    path = csv(d=[""] * 2000 + ["2024-01-31"], x=1, y=1)
    with pytest.raises(dgd.DataError, match=r"line 2002 .* holds times only if its first rows do"):
        dgd.LinearRegression().fit(dgd.open_dataset(path, target="y").dropna())
    assert dgd.open_dataset(path, target="y", keep="d").where("d > 2024-01-01").n_samples == 1


def test_long_integers_are_never_rounded_without_a_word():
    frame = pd.DataFrame({"id": BIG + i, "x": i})
    model = dgd.LinearRegression().fit(frame[["x"]], i)
    model.write_predictions(dgd.Dataset(frame), "p.parquet", keep=["id"])
    assert pd.read_parquet("p.parquet").id.tolist() == frame.id.tolist()
    assert dgd.Dataset(frame).where(f"id == {BIG + 1}").n_samples == 1
    assert len(dgd.Dataset(frame.to_numpy(), categorical=[0]).levels["x0"]) == N
    stored = dgd.Dataset(frame, i).to_zarr("t.zarr")
    for call in (
        lambda: stored.where("id > 0").n_samples,
        lambda: dgd.open_dataset("t.zarr", categorical="id"),
    ):
        with pytest.raises(dgd.DataError, match="long integers"):
            call()


def test_a_reference_is_named_or_is_the_first():
    for data in (
        opened(categorical={"town": "Oslo", "rooms": 3.0}),
        dgd.Dataset(FRAME, HOUSES.price, categorical={"town": "Oslo", 1: "3"}),
    ):
        for each in data, data.to_zarr("h.zarr", mode="w"), data.dropna():
            assert each.levels == {"town": ["Oslo", "Bergen", "Tromsø"], "rooms": list("31245")}
            model = dgd.LinearRegression().fit(each)
            assert model.term_names_[:3] == ["town[Bergen]", "town[Tromsø]", "rooms[1]"]
    model.save("m.npz")
    late = dgd.Dataset(FRAME.assign(town="Alta"), HOUSES.price, categorical=["town", "rooms"])
    assert dgd.load("m.npz").partial_fit(late).term_names_[:2] == ["town[Alta]", "town[Bergen]"]
    with pytest.raises(dgd.DataError, match=r"no 'Olso'.*reference.*Did you mean 'Oslo'"):
        dgd.LinearRegression().fit(opened(categorical={"town": "Olso"}))


def test_codes_follow_the_level_order_or_anothers():
    first, later = HOUSES[HOUSES.town != "Bergen"], HOUSES[::-1]
    store = opened(first.to_csv(index=False), "a.csv").to_zarr("h.zarr")
    new = dgd.open_dataset(csv(**later), like=store)
    assert new.levels == {"town": ["Oslo", "Tromsø", "Bergen"]}
    both = new.to_zarr("h.zarr", mode="a")
    for data, towns in (new, later.town), (both, pd.concat([first, later]).town):
        names = np.array(data.levels["town"])
        assert names[data.to_dask()[0][:, 0].compute().astype(int)].tolist() == towns.tolist()
        assert data.filter(lambda X, y: X[:, 0] == 0).n_samples == (towns == names[0]).sum()
    assert both.levels == {"town": ["Bergen", "Oslo", "Tromsø"]}


def test_a_map_sees_the_codes_that_it_saw_in_training():
    def dummies(X, y):
        return np.c_[X[:, 0] == 1, X[:, 0] == 2, X[:, 1:]], y

    dgd.LinearRegression().fit(dgd.Dataset(FRAME, HOUSES.price).map(dummies)).save("m.npz")
    for rows in i[::-1], i[i % 3 == 1]:
        new = dgd.Dataset(FRAME.iloc[rows]).map(dummies)
        np.testing.assert_allclose(dgd.load("m.npz").predict(new), HOUSES.price[rows])


def test_a_map_that_adds_a_column_keeps_its_categories():
    data = dgd.Dataset(FRAME, HOUSES.price).map(lambda X, y: (np.c_[X, X[:, 1] ** 2], y))
    assert dgd.LinearRegression().fit(data).term_names_[:2] == ["x0[Oslo]", "x0[Tromsø]"]


def test_a_map_that_changes_y_drops_its_labels():
    data = dgd.Dataset(HOUSES[["area"]], HOUSES.town)
    assert dgd.LogisticRegression().fit(data.map(lambda X, y: (X, y == 2))).classes_.tolist() == [
        0,
        1,
    ]
    same = data.where("town != 'Oslo'").map(lambda X, y: (X**2, y))
    assert dgd.LogisticRegression().fit(same).classes_.tolist() == ["Bergen", "Tromsø"]


def test_a_pipeline_keeps_categories():
    pipeline = make_pipeline(dgd.StandardScaler(), dgd.LinearRegression()).fit(FRAME, HOUSES.price)
    for rows in i[::-1], i[i % 3 == 1]:
        np.testing.assert_allclose(pipeline.predict(FRAME.iloc[rows]), HOUSES.price[rows])


def test_the_codes_from_to_dask_are_known_for_what_they_are():
    model = assert_truth(opened())
    X, y = opened(HOUSES[i % 3 > 0].to_csv(index=False), "i.csv").to_dask()
    np.testing.assert_allclose(model.predict(X), y)
    assert dgd.LinearRegression().fit(X, y).term_names_[0] == "x0[Tromsø]"


GAPPY = pd.DataFrame(
    {
        "note": ["a", None, "c", "", "e"],
        "town": ["Oslo", "Alta", None, "Alta", "Oslo"],
        "x": [1, np.nan, 3, np.inf, 8],
        "y": [1, 2, 3, 4, np.nan],
    }
)


@pytest.fixture(params=["frame", "csv", "store"])
def gappy(request):
    rows = GAPPY if request.param == "frame" else csv(**GAPPY)
    data = dgd.open_dataset(rows, target="y", categorical="town", keep="note")
    return data.to_zarr("t.zarr") if request.param == "store" else data


def test_dropna_and_is_null(gappy):
    assert gappy.dropna().n_samples == 1
    for name, nulls, dropped in ("note", 2, 2), ("town", 1, 1), ("x", 1, 2), ("y", 1, 1):
        assert gappy.where(f"{name} is null").n_samples == nulls
        assert gappy.where(f"{name} IS NOT NULL").n_samples == 5 - nulls
        assert gappy.dropna(name).n_samples == 5 - dropped
    assert str(gappy.dropna(["note", "y"]).dropped()).endswith(
        "3 of 5 rows have missing values: 'note' in 2, 'y' in 1"
    )
    twice = gappy.dropna("note").dropna().dropped()
    assert (twice.n_rows, twice.n_incomplete) == (5, 5 - gappy.dropna("note").dropna().n_samples)


def test_fillna(gappy):
    def rows(data):
        X, y = data.to_dask()
        return np.c_[X, y].T.tolist()

    assert rows(gappy.fillna(7))[1] == [1, 7, 3, np.inf, 8]
    filled = gappy.fillna({"town": "none", "x": "mean", "y": 0})
    assert filled.levels == {"town": ["Alta", "Oslo", "none"]}
    assert rows(filled) == [[1, 0, 2, 0, 1], [1, 4, 3, np.inf, 8], [1, 2, 3, 4, 0]]
    dgd.Ridge().fit(filled := filled.dropna()).save("m.npz")
    model = dgd.load("m.npz")
    np.testing.assert_allclose(model.predict(GAPPY.drop(3)), model.predict(filled))
    for wrong in "median", np.nan, {"x": "none"}, {"note": "none"}:
        with pytest.raises(ValueError, match=r"must be|no 'note'"):
            gappy.fillna(wrong)


def test_a_gap_in_a_category_names_its_way_out():
    data = dgd.open_dataset(csv(v=["NA", "Paved", "Gravel"], y=1), target="y", categorical="v")
    with pytest.raises(dgd.DataError, match=r"fillna\(\{'v': .*na_values") as error:
        dgd.Ridge().fit(data)
    assert "mean" not in str(error.value)


def test_a_split_by_a_column():
    users = np.arange(4000) % 1000
    frame = pd.DataFrame({"user": users, "y": 1.0})

    def sides(rows, **options):
        views = dgd.open_dataset(rows, target="y").split(0.25, by="user", **options)
        return [set(view.to_dask()[0].compute()[:, 0]) for view in views]

    train, test = sides(frame)
    assert (train | test, train & test) == (set(users), set())
    assert len(test) == pytest.approx(250, abs=45)
    assert sides(csv(**frame[:500].astype(float)))[1] == test & set(range(500))
    assert sides(frame, random_state=1)[1] != test
    assert sorted(test)[:6] == [0, 2, 8, 10, 11, 19]  # it is the same in every version
    inner = dgd.open_dataset(frame, target="y").split(0.25, by="user")[0].split(0.25, by="user")
    assert inner[1].n_samples == pytest.approx(750, abs=170)


def test_appended_kept_columns_keep_their_type():
    def append(rows, **options):
        return dgd.open_dataset(rows, target="y", keep="k", **options).to_zarr("t.zarr", mode="a")

    append(pd.DataFrame({"k": [BIG], "x": 1, "y": 1}))
    assert append(csv(k=[f"{BIG + 1}.0"], x=1, y=1)).where(f"k > {BIG}").n_samples == 1
    for cell in "A17", "1.5":
        with pytest.raises(dgd.DataError, match=f"'k' has '{cell}' at line 2"):
            append(csv(k=[cell], x=1, y=1))
    assert dgd.open_dataset("t.zarr").n_samples == 2


def test_appended_dates_are_compared_by_value_and_written_as_they_were():
    days = {"13/01/2024": None, "02/01/2024": "%m/%d/%Y", "2024-03-01": None, "04/03/2024": None}
    for day, form in days.items():
        options = {"target": "y", "keep": "day", "read_options": {"date_format": form}}
        store = dgd.open_dataset(csv(day=[day], x=1, y=1), **options).to_zarr("t.zarr", mode="a")
    for rows in store, store.to_zarr("copy.zarr"):
        counts = [rows.where(f"day < 2024-0{month}-01").n_samples for month in (2, 3, 4)]
        assert counts == [1, 2, 4]
    dgd.LinearRegression().fit([[0], [1]], [0, 1]).write_predictions(store, "p.csv")
    assert pd.read_csv("p.csv").day.tolist() == list(days)


def test_a_kept_cell_that_is_no_date_is_an_error_only_where_it_is_needed():
    path = csv(day=["2024-01-31"] * 2500 + ["soon"], x=np.arange(2501), y=1)
    data = dgd.open_dataset(path, target="y", keep="day")
    for rows in data, data.to_zarr("t.zarr"):
        assert rows.where("x < 2500").where("day > 2024-01-01").n_samples == 2500
        with pytest.raises(dgd.DataError, match=r"'soon' at (line 2502|row 2500)"):
            rows.where("day > 2024-01-01").to_dask()


def test_a_split_by_dates_is_the_same_in_any_spelling():
    days = pd.date_range("2024-01-01", periods=N)
    sides = []
    for rows in pd.DataFrame({"day": days, "x": i}), csv(day=days.strftime("%d/%m/%Y"), x=i):
        sides.append(dgd.open_dataset(rows).split(0.5, by="day")[0].to_dask()[0].compute().tolist())
    assert sides[0] == sides[1]
