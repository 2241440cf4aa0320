"""Files that earlier versions wrote must go on opening. Never change those in `stored/`.

For a new format version, add a folder with `python tests/test_stored.py tests/stored/NAME`.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cases import ROOT, case_b
from distributed import Client
from scipy import sparse

import dgd

X, Y = case_b()
TOWNS = np.array(["b", "a", "c"])[np.arange(60) % 3]
FRAME = pd.DataFrame({"u": X[:, 0], "town": pd.Categorical(TOWNS), "v": X[:, 1]})
PRICE = Y + 5 * (TOWNS == "c")
SLOW = {"learning_rate": 0.01, "tol": 0, "max_iter": 50}
VERSIONS = sorted((ROOT / "tests/stored").glob("*"))


def generated():
    return dgd.make_regression(500, 2, random_state=0)


def write(folder):
    folder.mkdir(parents=True)
    FRAME.assign(price=PRICE, w=1, id=[f"{i:03}" for i in range(60)]).to_csv(
        text := folder / "t.csv", index=False
    )
    data = dgd.open_dataset(text, target="price", categorical="town", weight="w", keep="id")
    data.to_zarr(folder / "coded.zarr", chunk_rows=40)
    dgd.LinearRegression().fit(data).save(folder / "linear.npz")
    text.unlink()
    dgd.Dataset(sparse.csr_array(X), Y).to_zarr(
        folder / "sparse.zarr", chunk_rows=60, compress=True
    )
    dgd.LogisticRegression().fit(X, np.where(Y > 4, "yes", "no")).save(folder / "logistic.npz")
    dgd.LinearRegression(**SLOW).fit(X, Y, checkpoint=folder / "checkpoint.npz")
    with dgd.local_cluster(1) as cluster, Client(cluster):
        dgd.submit(dgd.LinearRegression(**SLOW), generated(), folder / "job").result()


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_datasets(folder):
    data = dgd.open_dataset(folder / "coded.zarr")
    assert dgd.LinearRegression().fit(data).coef_ == pytest.approx([2, 0, 5, -1])
    assert (
        data.where("id >= '050' and town == 'c'").to_zarr(folder / "coded.zarr", mode="a").n_samples
        == 64
    )
    assert (dgd.open_dataset(folder / "sparse.zarr").to_dask()[0].compute().toarray() == X).all()


def test_models(folder):
    model = dgd.load(folder / "linear.npz")
    np.testing.assert_allclose(model.partial_fit(FRAME, PRICE).predict(FRAME), PRICE)
    summary = model.partial_fit(FRAME, PRICE + 1).summary()  # a perfect fit has none
    assert summary.names == ["intercept", "u", "town[b]", "town[c]", "v"]
    assert dgd.load(folder / "logistic.npz").predict([[0, 6], [4, 0]]).tolist() == ["no", "yes"]


def test_a_checkpoint(folder):
    model = dgd.LinearRegression(**SLOW).fit(X, Y, checkpoint=folder / "checkpoint.npz")
    np.testing.assert_allclose(model.coef_, dgd.LinearRegression(**SLOW).fit(X, Y).coef_)


def test_a_job(folder, client):
    job, expected = dgd.Job(folder / "job"), dgd.LinearRegression(**SLOW).fit(generated()).coef_
    np.testing.assert_allclose(job.result().coef_, expected)
    (folder / "job/model.npz").unlink()
    np.testing.assert_allclose(job.resume(client).result(120).coef_, expected)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
