"""Levels and columns are matched by name, between files, stores and models."""

from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from houses import (
    FLAGS,
    HOUSES,
    N,
    assert_truth,
    command,
    i,
    opened,
    with_line,
)

import dgd

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


def test_appending(capsys, pieces):
    early = (HOUSES.town == "Oslo") | (i == 1)
    HOUSES[early].to_csv("a.csv", index=False)
    HOUSES[~early].iloc[::-1, ::-1].to_csv("b.csv", index=False)
    command(capsys, "ingest", "a.csv", "h.zarr", *FLAGS, "--chunk-rows", "6")
    command(capsys, "ingest", "b.csv", "h.zarr", "--append")
    Path("copy.csv").write_bytes(Path("a.csv").read_bytes())
    assert (
        "already holds" in command(capsys, "ingest", "copy.csv", "h.zarr", "--append", status=1).err
    )
    assert "--append" in command(capsys, "ingest", "a.csv", "h.zarr", *FLAGS, status=1).err
    Path("bad.csv").write_text(with_line(39, "x,x,Alta,1,x,1"))
    command(capsys, "ingest", "bad.csv", "h.zarr", "--append", status=1)
    assert_truth(data := dgd.open_dataset("h.zarr"))
    group = zarr.open_group("h.zarr", mode="r")
    assert group["X"].shape == (N, 3)
    assert sorted(group["kept/0"][:]) == HOUSES.id.tolist()
    assert_truth(data.where("id >= 3").to_zarr("h.zarr", mode="a"), 2 * N - 3)


def test_levels_are_those_of_the_fitted_rows(anywhere):
    data = opened(categorical=["town", "rooms"]).to_zarr("h.zarr")
    train, test = data.split(test_where="town == 'Bergen' or rooms in (1, 3)")
    model = dgd.LinearRegression().fit(train)
    assert model.term_names_ == ["town[Tromsø]", "rooms[4]", "rooms[5]", "area"]
    assert dgd.Ridge().fit(train).term_names_[:3] == ["town[Oslo]", "town[Tromsø]", "rooms[2]"]
    assert dgd.LinearRegression(fit_intercept=False).fit(train).term_names_[:3] == [
        "town[Oslo]",
        "town[Tromsø]",
        "rooms[4]",
    ]
    with pytest.raises(dgd.DataError, match=r"'rooms' has the level '1' at row 0.*unknown="):
        model.score(test)
    assert np.isnan(model.predict(test, unknown="nan")).all()
    assert model.predict(test, unknown="reference")[0].compute() == pytest.approx(
        HOUSES.price[0] + 2
    )
    assert model.count_unseen(test) == test.n_samples


def test_new_rows_match_by_name_in_any_container():
    model = assert_truth(opened())
    new = HOUSES.drop(columns="price").iloc[::-1, ::-1]
    new.to_csv("new.csv", index=False)
    for X in (
        new,
        new.astype({"town": "category"}),
        dgd.open_dataset("new.csv"),
        dgd.open_dataset("new.csv").dropna().where("date > 2020-01-01"),
        xarray.Dataset.from_dataframe(new[["town", "rooms", "area"]]),
        new[["town", "rooms", "area"]].to_numpy(),
    ):
        np.testing.assert_allclose(model.predict(X), HOUSES.price[::-1])
