"""What earlier versions made of typed columns must keep its values, levels and units.

For a new version, run `python tests/fitting/test_stored_tables.py tests/stored/NAME/tables`.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray

import dgd

VERSIONS = sorted((Path(__file__).parents[1] / "stored").glob("*"))
i = np.arange(12)
TABLE = pd.DataFrame(
    {
        "id": 2**60 + i,
        "at": pd.Timestamp("2024-01-31 12:00:00.000000001", tz="Europe/Oslo")
        + pd.to_timedelta(i, "D"),
        "day": pd.date_range("2024-01-28", periods=12).date,
        "dose": np.float32([0.1, 0.2, 0.3])[i % 3],
        "country": np.array(["NA", "DE"])[i % 2],
        "x": np.sin(i),
        "y": np.cos(i),
    }
)
KEPT = ["id", "at", "day", "dose", "country"]
CODES = "code,y\n" + "1.0,1\n2.0,2\nA,4\n" * 2
DESCENT = {"solver": "gd", "tol": 1e-12}


def gridded(path):
    times = pd.date_range("2020-01-01", periods=12, freq="6h")
    data = xarray.Dataset({"t": ("row", times), "y": ("row", 3.0 * i + 1)})
    data.to_zarr(path, consolidated=False, mode="w")
    return path


def write(folder):
    folder.mkdir(parents=True)
    TABLE.to_parquet(file := folder / "t.parquet")
    dgd.open_dataset(file, target="y", keep=KEPT).to_zarr(
        folder / "kept.zarr", chunk_rows=12, compress=True
    )
    file.unlink()
    (file := folder / "codes.csv").write_text(CODES)
    codes = dgd.open_dataset(file, target="y", categorical="code")
    dgd.LinearRegression(**DESCENT).fit(codes, checkpoint=folder / "codes.checkpoint")
    dgd.LinearRegression().fit(codes).save(folder / "codes.npz")
    file.unlink()
    times = dgd.open_dataset(gridded(folder / "times.zarr"), target="y", features=["t"])
    dgd.LinearRegression().fit(times).save(folder / "times.npz")
    shutil.rmtree(folder / "times.zarr")


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param / "tables", tmp_path / "stored")


def test_kept_columns(folder):
    store = dgd.open_dataset(folder / "kept.zarr")
    TABLE.assign(x=0.0).to_parquet(folder / "more.parquet")
    longer = dgd.open_dataset(folder / "more.parquet", like=store).to_zarr(
        folder / "kept.zarr", mode="a"
    )
    conditions = {
        f"id == {2**60 + 1}": 2,
        "at > 2024-01-31T11:00": 24,
        "at == 2024-01-31T11:00:00.000000001": 2,
        "day < 2024-02-01": 8,
        "dose == 0.1": 8,
        "country == 'NA'": 12,
    }
    for data in longer, longer.to_zarr(folder / "copy.zarr"):
        assert {text: data.where(text).n_samples for text in conditions} == conditions
        dgd.Ridge().fit(data).write_predictions(data, folder / "p.parquet")
        found = pd.read_parquet(folder / "p.parquet")[12:]
        for name in "id", "at", "day", "country":
            assert found[name].tolist() == TABLE[name].tolist()


def test_a_model_keeps_its_levels(folder):
    (folder / "codes.csv").write_text(CODES)
    np.testing.assert_allclose(
        dgd.load(folder / "codes.npz").predict(folder / "codes.csv")[:3], [1, 2, 4]
    )


def test_a_model_keeps_its_units(folder):
    model, path = dgd.load(folder / "times.npz"), gridded(folder / "times.zarr")
    data = dgd.open_dataset(path, target="y", features=["t"])
    for rows in path, data, data.map(lambda X, y: (X, y)):
        assert model.score(rows) == pytest.approx(1)
    if model.schema.types is None:
        days = dgd.LinearRegression().fit(data)
        for call in (
            lambda: model.merge(days),
            lambda: model.score(data.to_zarr(folder / "days.zarr")),
        ):
            with pytest.raises(dgd.DataError, match="days since 1970"):
                call()


def test_a_checkpoint_of_untyped_rows_is_only_a_start(tmp_path):
    checkpoint = shutil.copy(VERSIONS[0] / "tables/codes.checkpoint", tmp_path)
    (tmp_path / "codes.csv").write_text(CODES.replace("A,4", "A,7"))
    data = dgd.open_dataset(tmp_path / "codes.csv", target="y", categorical="code")
    model = dgd.LinearRegression(**DESCENT).fit(data, checkpoint=checkpoint)
    np.testing.assert_allclose(model.coef_, [1, 6])


if __name__ == "__main__":
    write(Path(sys.argv[1]))
