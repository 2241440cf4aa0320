"""Checkpoints, models and job folders of earlier versions give the optimum that they were after.

For a new format version, add to its folder with `python THIS_FILE tests/stored/NAME`.
"""

import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from cases import ROOT
from distributed import Client
from scipy import sparse

import dgd
from dgd.solvers.monitor import Monitor

VERSIONS = sorted((ROOT / "tests/stored").glob("*"))
FIXED = {"learning_rate": 1e-3, "tol": 0, "max_iter": 6, "random_state": 0}


def rows(n, kind="dense"):
    """Whole numbers, so that a digest of them is the same on every machine."""
    i = np.arange(n)
    X = np.c_[i * 7 % 5, i * i % 11, 3 + i * 13 % 17].astype(float)
    y = (X[:, 1] + 2 * X[:, 2] - 3 * (X[:, 0] == 2) + i * 31 % 29 > 36).astype(float)
    if kind == "sparse":
        return dgd.Dataset(sparse.csr_array(X * (X % 2)), y)
    y = y * (X[:, 0] > 0) if kind == "separated" else y
    return dgd.Dataset(X, y, categorical=None if kind == "dense" else [0])


# Each keeps its state in another form. 70,000 rows are enough for a start on the first of them.
FITS = {
    "normal": (dgd.Ridge(), 900, "levels"),
    "folds": (dgd.LassoCV(alphas=5), 900, "dense"),
    "conjugate": (dgd.LinearRegression(solver="gd"), 900, "levels"),
    "newton": (dgd.LogisticRegression(solver="newton"), 900, "levels"),
    "lbfgs": (dgd.PoissonRegressor(solver="lbfgs", alpha=0.01), 70_000, "dense"),
    "sparse": (dgd.LogisticRegression(solver="lbfgs"), 900, "sparse"),
    "textbook": (dgd.LinearRegression(solver="sgd", **FIXED), 70_000, "dense"),
    "separated": (dgd.PoissonRegressor(), 900, "separated"),
}
DESCENTS = [name for name in FITS if name not in ("normal", "folds")]


def viewed():
    """One feature and no noise, so that no sum depends on the processor."""
    data = dgd.make_regression(900, 1, noise=0, random_state=0).dropna().where("x0 > 0.1")
    data = data.split(0.2, random_state=0)[0].split(0.1, shuffle=False)[0]
    scaler = dgd.StandardScaler().fit([[0.0], [1.0]])
    return scaler.transform(data)


def write(folder):
    folder = folder / "fits"
    folder.mkdir(parents=True)
    record = Monitor.record

    def stop_after_one(monitor, *values):
        if monitor.n_iter == 1:
            raise KeyboardInterrupt
        record(monitor, *values)

    for name, (model, *shape) in FITS.items():
        model.fit(rows(*shape), checkpoint=folder / f"{name}.finished").save(folder / f"{name}.npz")
        if name in DESCENTS:
            with patch.object(Monitor, "record", stop_after_one), pytest.raises(KeyboardInterrupt):
                model.fit(rows(*shape), checkpoint=folder / f"{name}.stopped")
    with dgd.local_cluster(1) as cluster, Client(cluster):
        dgd.submit(dgd.RidgeCV(alphas=np.array([1.0, 2.0])), viewed(), folder / "job").result()


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param / "fits", tmp_path / "stored")


def saved_model(folder, name):
    if name == "separated" and not (folder / f"{name}.npz").exists():
        pytest.skip("version 1 set no levels aside")
    return dgd.load(folder / f"{name}.npz")


def theta(model):
    return np.append(model.coef_, model.intercept_)


@pytest.mark.parametrize("name", FITS)
def test_a_finished_checkpoint_gives_its_model(folder, name):
    model, *shape = FITS[name]
    saved = saved_model(folder, name)
    model.fit(rows(*shape), checkpoint=folder / f"{name}.finished")
    np.testing.assert_allclose(theta(model), theta(saved), rtol=1e-11, atol=1e-13)
    assert model.history_["loss"] == pytest.approx(saved.history_["loss"], rel=1e-11)
    facts = "term_names_", "n_samples_", "n_iter_", "converged_", "solver_", "separated_"
    assert [getattr(model, fact) for fact in facts] == [getattr(saved, fact) for fact in facts]


@pytest.mark.parametrize("name", DESCENTS)
def test_a_stopped_checkpoint_goes_on_from_its_theta(folder, name):
    model, *shape = FITS[name]
    saved = saved_model(folder, name)
    model.fit(rows(*shape), checkpoint=folder / f"{name}.stopped")
    np.testing.assert_allclose(theta(model), theta(saved), rtol=1e-7, atol=1e-9)
    losses, before = model.history_["loss"], saved.history_["loss"]
    assert losses[0] == before[0]
    if name != "textbook":  # whose loss is noisy, but whose θ has just been found the same
        assert losses[1] <= losses[0] * (1 + 1e-12)


def test_a_job_with_views_resumes(folder, client):
    job = dgd.Job(folder / "job")
    saved = job.result()
    (folder / "job/model.npz").unlink()
    model = job.resume(client).result(120)
    np.testing.assert_allclose(theta(model), theta(saved), rtol=1e-11)
    assert (model.n_samples_, model.alpha_) == (viewed().n_samples, saved.alpha_)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
