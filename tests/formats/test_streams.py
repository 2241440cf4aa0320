"""Several files are one table, which is parsed once."""

from pathlib import Path

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
from houses import (
    CLEAN,
    COLUMNS,
    HOUSES,
    N,
    assert_truth,
    i,
    opened,
    with_line,
)

import dgd
from dgd import thresholds
from dgd.formats.files import csv_file

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


def test_several_files_in_any_order_of_columns():
    Path("parts").mkdir()
    HOUSES[:15].to_csv("parts/part-2.csv", index=False)
    HOUSES[15:].iloc[:, ::-1].to_csv("parts/part-10.csv.gz", index=False, sep=";", decimal=",")
    Path("parts/_SUCCESS").touch()
    for path in "parts", "parts/part-*", ["parts/part-2.csv", Path("parts/part-10.csv.gz")]:
        data = dgd.open_dataset(path, **COLUMNS)
        np.testing.assert_allclose(assert_truth(data).predict(data), HOUSES.price)
    HOUSES.drop(columns="area").to_csv("parts/part-11.csv", index=False)
    with pytest.raises(dgd.DataError, match=r"no 'area' in .*part-11"):
        assert_truth(dgd.open_dataset("parts", **COLUMNS))


def test_parquet_plain_partitioned_and_remote():
    HOUSES.astype({"town": "category"}).set_axis(i * 7 % 11).to_parquet(
        "h.parquet", row_group_size=7
    )
    assert_truth(dgd.open_dataset("h.parquet", target="price", keep=["id", "date"]))
    HOUSES.to_parquet("parts", partition_cols=["town", "rooms"])
    assert_truth(dgd.open_dataset("parts", **COLUMNS))
    fsspec.filesystem("memory").pipe(
        {"/r/h.parquet": Path("h.parquet").read_bytes(), "/r/h.csv": CLEAN.encode()}
    )
    assert_truth(dgd.open_dataset("memory://r/h.*", **COLUMNS), 2 * N)
    with pytest.raises(dgd.DataError, match="damaged"):
        opened(Path("h.parquet").read_bytes()[:-9], "cut.parquet")


def test_text_is_parsed_once_and_leaves_nothing(pieces, monkeypatch, tmp_path):
    parse, lines = csv_file._Parser.parse, []
    monkeypatch.setattr(csv_file._Parser, "parse", lambda *a: lines.append(a[1]) or parse(*a))
    (scratch := tmp_path / "scratch").mkdir()
    with dask.config.set({"temporary-directory": str(scratch)}):
        train, test = opened().split(test_where="rooms == 2")
        assert dgd.LinearRegression(solver="gd").fit(train).score(test) == pytest.approx(1)
    assert len(lines) == len(set(lines))
    assert not list(scratch.iterdir())
    opened(with_line(3, ""))
    assert test.n_samples == 7


@pytest.mark.parametrize(("noise", "spooled"), [(1, False), (0, True)])
def test_a_one_pass_fit_keeps_no_rows(noise, spooled, pieces, monkeypatch):
    monkeypatch.setattr(thresholds, "STREAM_BYTES", 0)
    frame = pd.DataFrame(np.random.default_rng(0).random((900, 3)), columns=["a", "w", "y"])
    frame.y, frame.loc[5, "a"], frame.loc[9, "w"] = frame.a + noise * frame.y, np.nan, 0
    frame.to_csv("f.csv", index=False)
    data = dgd.open_dataset("f.csv", target="y", weight="w").dropna()
    model, frame = dgd.LinearRegression().fit(data), frame.dropna()
    assert (data.dropped().n_incomplete, data.unread.scan() is None) == (1, spooled)
    expected = dgd.LinearRegression().fit(frame[["a"]], frame.y, frame.w)
    assert (model.n_samples_, model.coef_) == (898, pytest.approx(expected.coef_, rel=1e-12))


@pytest.mark.parametrize("name", ["f.csv", "f.parquet"])
def test_a_condition_is_applied_while_files_are_parsed(name, pieces, monkeypatch):
    monkeypatch.setattr(thresholds, "STREAM_BYTES", 0)
    frame = pd.DataFrame(np.random.default_rng(0).random((900, 2)), columns=["a", "y"])
    frame["day"], frame["town"] = pd.date_range("2020-01-01", periods=900), ["b", "c", "d"] * 300
    (frame.to_csv if name == "f.csv" else frame.to_parquet)(name, index=False)
    data = dgd.open_dataset(name, target="y", keep=["day", "town"])
    model = dgd.LinearRegression().fit(data.where("day >= 2021-01-01 and town != 'c' and a < 0.9"))
    assert (data.unread.is_indexed, bool(data.unread.unindexed())) == (False, name == "f.csv")
    rows = frame[(frame.day >= "2021-01-01") & (frame.town != "c") & (frame.a < 0.9)]
    slope, intercept = np.polyfit(rows.a, rows.y, 1)
    assert model.n_samples_ == len(rows)
    assert (model.coef_[0], model.intercept_) == pytest.approx((slope, intercept), rel=1e-10)
    with pytest.raises(dgd.DataError, match="no rows"):
        dgd.LinearRegression().fit(data.where("day >= 2030-01-01"))
    dgd.LinearRegression().fit(data.split(test_where="town == 'c'")[0])
    assert not data.unread.unindexed()  # the other half need not be parsed again


def test_files_under_a_client(client, pieces):
    data = opened().where("id >= 0")
    np.testing.assert_allclose(assert_truth(data).predict(data).compute(), HOUSES.price)


def test_a_scan_makes_no_index(small_pieces):
    files = opened().unread
    assert np.concatenate([tile.y[:, 0] for tile in files.scan()]).tolist() == HOUSES.price.tolist()
    assert not files.is_indexed
    files.indexed()
    assert (files.scan(), files.is_indexed) == (None, True)
