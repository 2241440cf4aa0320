"""What a job's folder holds gives back the dataset and the error that it was made from."""

import json
from itertools import combinations, cycle, permutations, product

import anndata
import numpy as np
import pandas as pd
import pytest
import zarr
from cases import noisy, store
from scipy import sparse

import dgd
from dgd.data.fingerprint import fingerprint
from dgd.data.recipes import follow, recipe_of
from dgd.errors import DoesNotFit, UnseenLevel
from dgd.jobs.folder import Folder
from dgd.jobs.status import Status
from dgd.storage.location import Location


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each kind of source that a job takes. All have a feature x1."""
    folder = tmp_path_factory.mktemp("sources")
    X, y = noisy(200, 3)
    X[:, 0], X[::17, 2] = np.arange(200) % 4, np.nan
    thin = sparse.csr_array(X * (np.arange(600).reshape(200, 3) % 5 > 0))
    plain = zarr.open_group(store(folder / "plain", X, y), mode="r")
    frame = pd.DataFrame(X, columns=["x0", "x1", "x2"])
    frame.assign(y=y, w=np.arange(200) % 3, town=["a", "b"] * 100, id=range(200)).to_parquet(
        folder / "t.parquet"
    )
    roles = {"target": "y", "weight": "w", "categorical": "town", "keep": "id"}
    table = dgd.open_dataset(folder / "t.parquet", **roles).to_zarr(folder / "table")
    dgd.Dataset(thin, y, feature_names=list(frame)).to_zarr(folder / "sparse")
    cells = pd.DataFrame({"y": y}, index=list(map(str, range(200))))
    anndata.AnnData(X, cells, pd.DataFrame(index=list(frame))).write_zarr(folder / "cells")
    return {
        "generated": dgd.make_regression(200, 3, features="normal"),
        "arrays": dgd.Dataset(plain["X"], plain["y"]),
        "arrays with levels": dgd.Dataset(
            plain["X"], plain["y"], feature_names=["c", "x1", "z"], categorical="c"
        ),
        "group": dgd.open_dataset(folder / "plain"),
        "written": table,
        "written with filled gaps": table.fillna().to_zarr(folder / "filled"),
        "chosen columns": dgd.open_dataset(
            folder / "table", features=["x1", "town", "x0"], categorical=["town", "x0"]
        ),
        "sparse": dgd.open_dataset(folder / "sparse"),
        "chosen sparse columns": dgd.open_dataset(folder / "sparse", features=["x2", "x1"]),
        "permuted sparse columns": dgd.open_dataset(folder / "sparse", features=["x1", "x2", "x0"]),
        "anndata": dgd.open_dataset(folder / "cells", target="y"),
    }


def scaled(data):
    return dgd.StandardScaler(with_mean=not data.schema.n_sparse).fit(data.dropna()).transform(data)


VIEWS = {
    "dropna": lambda data: data.dropna(),
    "fillna": lambda data: data.fillna("mean"),
    "where": lambda data: data.where("x1 > -0.5"),
    "split": lambda data: data.split(0.3)[0],
    "split in order": lambda data: data.split(0.7, shuffle=False)[1],
    "split where": lambda data: data.split(test_where="x1 > 1")[0],
    "scaler": scaled,
}


def contents(data):
    X, y = (part.compute(scheduler="sync") for part in data.to_dask())
    return X.toarray() if sparse.issparse(X) else X, y, data.lineage.fill_values


@pytest.mark.parametrize("length", [0, 1, 2, len(VIEWS)])
def test_a_recipe_gives_back_its_dataset(sources, length):
    """Each source meets each view alone and all at once. The ordered pairs go round the sources."""
    if length == 2:
        cases = zip(cycle(sources), permutations(VIEWS, 2))
    else:
        cases = product(sources, combinations(VIEWS, length))
    for name, views in cases:
        data = sources[name]
        for view in views:
            data = VIEWS[view](data)
        again = follow(json.loads(json.dumps(recipe_of(data))), None)
        case = f"{name}, {views}"
        assert again.schema == data.schema, case
        assert fingerprint(again.source) == fingerprint(data.source), case
        np.testing.assert_equal(contents(again), contents(data), case)


def recorded(error, tmp_path):
    folder = Folder(Location.of(tmp_path))
    failed = Status("failed").with_error(error, lambda text: text.replace("hunter2", "***"))
    folder.report(folder.claim_after(None, "launch"), failed)
    return folder.status().exception()


@pytest.mark.parametrize(
    "error",
    [
        dgd.DataError("No rows."),
        dgd.ClusterError("No workers."),
        dgd.DivergenceError("Too fast.", 0.25),
        DoesNotFit("Too wide."),
        UnseenLevel("There is a new town."),
        KeyError("x"),
        FileNotFoundError(2, "No such file"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_type_and_message(error, tmp_path):
    found = recorded(error, tmp_path)
    assert (type(found), str(found), vars(found)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    "error",
    [zarr.errors.MetadataValidationError("Bad."), UnicodeDecodeError("utf-8", b"a", 0, 1, "bad")],
    ids=lambda error: type(error).__name__,
)
def test_an_error_that_cannot_be_rebuilt_is_named(error, tmp_path):
    found = recorded(error, tmp_path)
    assert (type(found), str(found)) == (RuntimeError, f"{type(error).__name__}: {error}")


def test_an_error_is_stored_without_its_secrets(tmp_path):
    assert str(recorded(OSError("Bad key hunter2."), tmp_path)) == "Bad key ***."
    assert "hunter2" not in (tmp_path / "attempt-0/status.json").read_text()
