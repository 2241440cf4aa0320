"""`where` and `test_where`, on every form of data."""

import numpy as np
import pandas as pd
import pytest
import xarray
from houses import (
    COLUMNS,
    HOUSES,
    assert_truth,
    i,
    opened,
)

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("town == 'Oslo' and not rooms > 2", (HOUSES.town == "Oslo") & (HOUSES.rooms <= 2)),
        (
            'town in ("Oslo", "Bergen") or price < 520',
            (HOUSES.town != "Tromsø") | (HOUSES.price < 520),
        ),
        ("date >= 2024-06-01", HOUSES.date >= "2024-06-01"),
        (
            "'2024-03-01' <= Date < '2024-06-01T12:00'",
            HOUSES.date.between("2024-03-01", "2024-06-01"),
        ),
        ("id >= 30 AND `area` != 990.25", (i >= 30) & (HOUSES.area != 990.25)),
        ("id = '0007' or id < rooms", (i == 7) | (i < HOUSES.rooms)),
    ],
)
@pytest.mark.parametrize("form", ["csv", "zarr", "typed", "xarray"])
def test_conditions(condition, expected, form, small_pieces):
    data = opened()
    if form == "typed":
        HOUSES.assign(date=pd.to_datetime(HOUSES.date, utc=True)).to_parquet("h.parquet")
        data = dgd.open_dataset("h.parquet", **COLUMNS)
    if form == "xarray":
        columns = {name: ("row", np.array(HOUSES[name].tolist())) for name in HOUSES}
        columns["date"] = "row", columns["date"][1].astype("M8[s]")
        xarray.Dataset(columns).to_zarr("x.zarr", consolidated=False, zarr_format=2)
        data = dgd.open_dataset("x.zarr", features=["town", "Rooms", "area"], **COLUMNS)
    data = data if form == "csv" else data.to_zarr("h.zarr", chunk_rows=9)
    train, test = data.split(test_where=condition)
    for view, rows in (data.where(condition), expected), (test, expected), (train, ~expected):
        assert view.to_dask()[1].compute().tolist() == HOUSES.price[rows].tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%Y/%m/%d %H:%M",
        "%Y%m%d",
        "%Y-%m-%dT%H:%M:%SZ",
    ],
)
def test_dates_as_people_write_them(spelling, small_pieces):
    content = HOUSES.assign(date=pd.to_datetime(HOUSES.date).dt.strftime(spelling)).to_csv(
        index=False
    )
    assert opened(content, keep=None, features=["area"]).where("date < 2024-02-07").n_samples == 5


def test_a_date_in_a_condition_need_not_be_declared():
    assert_truth(opened(keep="id").split(test_where="date >= 2024-11-01")[0], 34)


def test_day_or_month_first_is_not_guessed():
    content = HOUSES.assign(date=[f"{k % 12 + 1}/2/2024" for k in i]).to_csv(index=False)
    with pytest.raises(dgd.DataError, match="date_format"):
        opened(content).where("date < 2024-02-01")
    stored = opened(content, read_options={"date_format": "%m/%d/%Y"}).to_zarr("h.zarr")
    assert stored.where("date < 2024-02-01").n_samples == 4


@pytest.mark.parametrize(
    "condition",
    [
        "__import__('os').mkdir('x')",
        "rooms >",
        "rooms > 1 1",
        "1 < 2",
        "roms > 1",
        "town > 3",
        "area > 'big'",
        "(" * 999,
    ],
)
def test_bad_conditions(condition):
    with pytest.raises(ValueError, match=r"condition|Did you mean|must be"):
        opened().where(condition).n_samples  # noqa: B018
