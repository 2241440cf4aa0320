"""Tables whose values are easily rounded, misspelt or taken for something else."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from houses import N, command, i

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")

BIG = 2**60
FORMS = ["frame", "csv", "parquet", "zarr"]


def held(frame, form, name="t"):
    path = f"{name}.{form}"
    if form == "csv":
        frame.to_csv(path, index=False)
    elif form == "parquet":
        frame.to_parquet(path)
    elif form == "zarr":
        frame.to_xarray().to_zarr(path, consolidated=False)
    return frame if form == "frame" else path


@pytest.mark.parametrize("form", ["frame", "parquet"])
def test_a_condition_on_a_float32_feature(form):
    frame = pd.DataFrame({"rate": np.float32([0.6, 0.7, 0.8, 0.7]), "y": 1.0})
    data = dgd.open_dataset(held(frame, form), target="y")
    assert [data.where(f"rate {sign} 0.7").n_samples for sign in ("<", "==", ">=")] == [1, 2, 3]


def test_a_day_is_one_level_in_any_resolution():
    frame = pd.DataFrame({"day": pd.date_range("2023-05-01", periods=3), "y": [4.0, 9, 1]})
    paths = [held(frame.astype({"day": f"M8[{u}]"}), "parquet", u) for u in ("ms", "us", "ns")]
    model = dgd.LinearRegression().fit(dgd.open_dataset(paths, target="y", categorical="day"))
    assert model.term_names_ == ["day[2023-05-02]", "day[2023-05-03]"]
    for rows in frame, held(frame, "csv"), *paths:
        np.testing.assert_allclose(model.predict(rows), frame.y)


def test_a_cluster_is_one_whether_a_file_has_it_as_integer_or_float():
    frame = pd.DataFrame({"g": i % 8, "x": np.sin(i), "y": np.cos(i) + i % 8})
    paths = [held(frame[:17], "csv", "a"), held(frame[17:].astype(float), "csv", "b")]
    data = dgd.open_dataset(paths, target="y", keep="g")
    model = dgd.LinearRegression().fit(data)
    found = model.summary(data, cov_type="cluster", groups="g")
    expected = model.summary((frame[["x"]], frame.y), cov_type="cluster", groups=i % 8)
    assert found.n_groups == 8
    np.testing.assert_allclose(found.stderr, expected.stderr)


def test_a_truth_value_from_parquet_is_known_in_lower_case():
    path = held(pd.DataFrame({"sold": [True, False], "y": [5.0, 2]}), "parquet")
    model = dgd.LinearRegression().fit(dgd.open_dataset(path, target="y", categorical="sold"))
    Path("new.csv").write_text("sold,y\nfalse,0\ntrue,0\n")
    np.testing.assert_allclose(model.predict("new.csv"), [2, 5])


def test_classes_with_a_last_full_stop_are_scored(capsys):
    frame = pd.DataFrame({"x": np.sin(i), "y": np.where(np.sin(i) > np.cos(3 * i), "yes", "no")})
    model = dgd.LogisticRegression().fit(held(frame, "csv"), "y")
    model.save("m.npz")
    path = held(frame.assign(y=frame.y + "."), "csv", "new")
    scored = command(capsys, "score", "m.npz", path, "--read", "match_case=false", "--json")
    expected = np.mean(model.predict(frame[["x"]]) == frame.y)
    assert json.loads(scored.out)["score"] == pytest.approx(expected)


def test_a_number_in_apostrophes_does_not_make_the_first_row_a_header():
    Path("t.csv").write_text("".join(f"{k}.5,{k * k},'{k % 2}'\n" for k in i))
    with pytest.raises(dgd.DataError, match="header=False"):
        dgd.open_dataset("t.csv")
    data = dgd.open_dataset("t.csv", categorical="column2", read_options={"header": False})
    assert data.n_samples == N


def late_classes(long):
    k = np.arange(3000)
    return pd.DataFrame(
        {"x": np.sin(k) + k / 1000, "y": np.where(k < 2500, 0, np.resize(long, 3000))}
    )


@pytest.mark.parametrize("form", ["csv", "zarr"])  # of which only the start is looked at
@pytest.mark.parametrize("long", [[BIG + 1], [BIG, BIG + 1]])
def test_long_classes_after_a_short_one_are_not_rounded(long, form, monkeypatch):
    monkeypatch.setattr("dgd.thresholds.TILE_ROWS", 1000)
    with pytest.raises(dgd.DataError, match=r"too long for float64.*categorical"):
        dgd.LogisticRegression().fit(held(late_classes(long), form), "y")


@pytest.mark.parametrize("long", [[BIG + 1], [BIG, BIG + 1]])
def test_long_classes_are_found_anywhere_in_a_frame(long, monkeypatch):
    monkeypatch.setattr("dgd.thresholds.TILE_ROWS", 1000)
    assert dgd.LogisticRegression().fit(late_classes(long), "y").classes_.tolist() == [0, *long]


@pytest.mark.parametrize("form", FORMS)
def test_long_classes_of_a_table_are_exact_as_categories(form):
    def fit(long):
        rows = held(late_classes(long), form, f"t{len(long)}")
        return dgd.LogisticRegression().fit(dgd.open_dataset(rows, target="y", categorical="y"))

    model = fit([BIG + 1])
    assert model.classes_.tolist() == [0, BIG + 1]
    assert model.predict(pd.DataFrame({"x": [-9.0, 9.0]})).tolist() == [0, BIG + 1]
    assert fit([BIG, BIG + 1]).classes_.tolist() == [0, BIG, BIG + 1]


def test_ordered_integer_categories_keep_their_reference_in_a_frame():
    grade = pd.Categorical([10, 20, 30] * 2, [30, 10, 20], ordered=True)
    frame = pd.DataFrame({"grade": grade, "y": [1.0, 2, 7] * 2})
    model = dgd.LinearRegression().fit(frame, "y")
    assert model.term_names_ == ["grade[10]", "grade[20]"]
    np.testing.assert_allclose(model.coef_, [-6, -5])


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y"])
@pytest.mark.parametrize("stored", [False, True])
def test_dates_that_begin_late(spelling, stored):
    days = pd.date_range("2024-01-01", periods=N).strftime(spelling).tolist()
    frame = pd.DataFrame({"day": [""] * 3000 + days, "x": np.arange(3000 + N), "y": 1})
    data = dgd.open_dataset(held(frame, "csv"), target="y", keep="day")
    data = data.to_zarr("t.zarr") if stored else data
    dgd.LinearRegression().fit([[0], [1]], [0, 1]).write_predictions(data, "p.csv")
    assert pd.read_csv("p.csv", dtype=str).day.fillna("").tolist() == frame.day.tolist()
    assert data.where("day is null").n_samples == 3000
    february = data.where("day >= 2024-02-01").to_dask()[0].compute()
    assert february[:, 0].tolist() == list(range(3031, 3000 + N))


@pytest.mark.slow
def test_memory_does_not_grow_with_files_times_levels():
    def peak(n_files):
        (parts := Path(f"parts{n_files}")).mkdir()
        for k in range(n_files):
            rows = "".join(f"shop{k}-{j},{j}\n" for j in range(200))
            (parts / f"{k}.csv").write_text("shop,y\n" + rows)
        tracemalloc.start()
        try:
            store = dgd.open_dataset(parts, target="y", categorical="shop").to_zarr(f"{parts}.zarr")
            assert len(store.levels["shop"]) == 200 * n_files
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # so that imports do not count
    assert peak(200) < 6 * peak(50)  # the square would be 16 times as much
