"""Files that earlier versions wrote must go on opening. Never change those in `stored/`.

For a new format version, add a folder with `python tests/fitting/test_stored.py tests/stored/NAME`.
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


def scaled(data):
    return dgd.StandardScaler().fit([[0.0, 1.0], [2.0, 5.0]]).transform(data)


def squared(data):
    return data.map(lambda X, y: (X**2, y))


def shops():
    """Levels too long for a model's header. The first has no sales."""
    shop = np.array([f"{i}{'é' * 400}" for i in range(3)])[np.arange(60) % 3]
    return dgd.Dataset(FRAME.assign(town=pd.Categorical(shop)), np.arange(60) % 3 * (X[:, 1] + 1))


def slowing(update):
    return 0.01 if update < 40 else 0.005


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
    scheduled = dgd.LinearRegression(**SLOW | {"learning_rate": slowing})
    scheduled.fit(X, Y, checkpoint=folder / "schedule.npz")
    dgd.PoissonRegressor().fit(shops()).save(folder / "separated.npz")
    transformed = scaled(squared(dgd.Dataset(X, Y))).to_zarr(folder / "transformed.zarr")
    dgd.Ridge().fit(transformed).save(folder / "transformed.npz")
    with dgd.local_cluster(1) as cluster, Client(cluster):
        dgd.submit(dgd.Ridge(), generated().as_given(), folder / "job-as-given").result()
        dgd.submit(dgd.LinearRegression(**SLOW), generated(), folder / "job").result()


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def present(path):
    if not path.exists():
        pytest.skip("this version has no such file")
    return path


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


def test_files_without_a_record_of_their_views_take_any(tmp_path):
    folder = shutil.copytree(VERSIONS[0], tmp_path / "stored")
    dgd.load(folder / "logistic.npz").predict(scaled(dgd.Dataset(X)))
    data = dgd.open_dataset(folder / "coded.zarr")
    view = dgd.StandardScaler().fit(data).transform(data)
    dgd.Ridge().fit(view.to_zarr(folder / "coded.zarr", mode="a")).predict(view)


def test_separated_levels(folder):
    model, fresh = dgd.load(present(folder / "separated.npz")), dgd.PoissonRegressor().fit(shops())
    assert (model.separated_, model.separated_.n_rows) == ({f"town[0{'é' * 400}]": 20}, 20)
    np.testing.assert_allclose(model.predict(shops()), fresh.predict(shops()), rtol=1e-7)


def test_transforms(folder):
    model, raw = dgd.load(present(folder / "transformed.npz")), dgd.Dataset(X, Y)
    stored = dgd.open_dataset(folder / "transformed.zarr")
    assert model.score(stored) == pytest.approx(model.score(scaled(squared(raw))))
    for call in model.score, lambda data: data.to_zarr(folder / "transformed.zarr", mode="a"):
        with pytest.raises(dgd.DataError, match="went through a map, then a scaler"):
            call(scaled(raw))


def test_a_schedule(folder):
    model, file = dgd.LinearRegression(**SLOW), present(folder / "schedule.npz")
    with pytest.raises(ValueError, match="learning_rate"):
        model.set_params(learning_rate=lambda update: 0.01).fit(X, Y, checkpoint=file)
    resumed = model.set_params(learning_rate=slowing).fit(X, Y, checkpoint=file).coef_
    np.testing.assert_allclose(resumed, model.fit(X, Y).coef_)


def test_a_job_of_rows_as_given(folder, client):
    job = dgd.Job(present(folder / "job-as-given"))
    (folder / "job-as-given/model.npz").unlink()
    job.resume(client).result(120).predict(scaled(generated()))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
