"""A job fits the rows that its store had when it was submitted, and refuses them once changed."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from cases import ROOT, noisy
from scipy import sparse

import dgd
from benchmarks.processes import until
from dgd.data.census import fingerprint
from dgd.data.recipes import follow, recipe_of, with_rows_fixed
from dgd.formats.zarr.manifest import Manifest
from dgd.storage.location import Location

X, Y = noisy(250, 3)


def table(towns, rows=slice(None)):
    frame = pd.DataFrame(X, columns=list("uvw")).assign(y=Y, id=range(250), n=np.arange(250) % 3)
    frame["town"] = np.resize(list(towns), 250)
    return dgd.open_dataset(frame[rows], target="y", categorical="town", keep="id")


def labelled(path):
    """The new rows have a level that sorts first, and no row of the others."""
    table("bcd").to_zarr(path, chunk_rows=100)
    data = dgd.open_dataset(path, categorical=["town", "n"]).where("id > 5")
    data = data.split(0.2, random_state=0)[0]
    return data, lambda: table("a").to_zarr(path, mode="a")


def whole_chunks(path):
    data = table("bcd").to_zarr(path, chunk_rows=125, compress=True)
    return data, lambda: table("ab", slice(7)).to_zarr(path, mode="a")


def thin(path):
    data = dgd.Dataset(sparse.csr_array(X * (X > 1)), Y).to_zarr(path, chunk_rows=100)
    return data, lambda: dgd.Dataset(sparse.csr_array(X), Y).to_zarr(path, mode="a")


def arrays(path, **options):
    group = zarr.open_group(path, mode="w", zarr_format=options.pop("version", 3))
    stored = (
        group.create_array("X", data=X, chunks=(50, 2), **options),
        group.create_array("y", data=Y, chunks=(60,)),
    )
    return dgd.Dataset(*stored), lambda: (stored[0].append(X), stored[1].append(-Y))


def shards(path):
    append = arrays(path, shards=(100, 4))[1]
    return dgd.open_dataset(path), append


def version_2(path):
    append = arrays(path, version=2)[1]
    return dgd.open_dataset(path), append


def grid(path):
    dimensions = "time", "lat", "lon"
    cube = xr.Dataset({n: (dimensions, v.reshape(10, 5, 5)) for n, v in (("u", X[:, 0]), ("y", Y))})
    cube.to_zarr(path, consolidated=False, encoding={n: {"chunks": (4, 5, 3)} for n in "uy"})
    data = dgd.open_dataset(path, features="u", target="y")
    return data, lambda: (cube + 1).to_zarr(path, append_dim="time", consolidated=False)


STORES = [labelled, whole_chunks, thin, arrays, shards, version_2, grid]


def fixed(data, options=None):
    """Return a function that opens the present rows again, as a job does."""
    recipe = json.dumps(with_rows_fixed(recipe_of(data), options))
    return lambda: follow(json.loads(recipe), options)


def facts(data):
    model = dgd.LinearRegression(solver="sgd", random_state=0, tol=0, max_iter=2).fit(data)
    return data.schema, data.levels, model.term_names_, model.coef_.tolist(), model.n_samples_


@pytest.mark.parametrize("make", STORES)
def test_an_append_leaves_the_fixed_rows_as_they_were(make, tmp_path):
    data, append = make(tmp_path / "d")
    expected, reopen = facts(data), fixed(data)
    opened = reopen()
    digest = fingerprint(opened.source)
    append()
    assert data.n_samples > expected[-1]
    for again in opened, reopen():
        assert facts(again) == expected
        assert fingerprint(again.source) == digest


@pytest.mark.parametrize("row", [0, -1])
@pytest.mark.parametrize("make", STORES)
def test_a_changed_row_is_noticed_after_an_append(make, row, tmp_path):
    data, append = make(tmp_path / "d")
    reopen = fixed(data)
    digest, length = fingerprint(reopen().source), zarr.open_array(tmp_path / "d/y").shape[0]
    append()
    zarr.open_array(tmp_path / "d/y")[row % length] = 99
    assert fingerprint(reopen().source) != digest


def test_other_labels_and_fewer_rows_are_noticed(tmp_path):
    reopen = fixed(table("bcd").to_zarr(tmp_path / "d"))
    digest = fingerprint(reopen().source)
    table("bce").to_zarr(tmp_path / "d", mode="w")
    assert fingerprint(reopen().source) != digest
    table("bcd", slice(200)).to_zarr(tmp_path / "d", mode="w")
    with pytest.raises(dgd.DataError, match=r"has changed.*length 250, and now has 200"):
        reopen()


@pytest.mark.parametrize("name", ["coded.zarr", "sparse.zarr"])
def test_an_append_to_a_first_version_store(name, tmp_path):
    original = ROOT / "tests/stored/version-1" / name
    data = dgd.open_dataset(shutil.copytree(original, tmp_path / name)).dropna()
    expected, reopen = facts(data), fixed(data)
    digest = fingerprint(reopen().source)
    dgd.open_dataset(original).to_zarr(tmp_path / name, mode="a")
    assert (facts(reopen()), fingerprint(reopen().source)) == (expected, digest)


def test_a_class_that_is_appended_is_not_fitted(tmp_path):
    def write(labels):
        return dgd.Dataset(X, np.where(Y > 1, *labels)).to_zarr(tmp_path / "d", mode="a")

    reopen = fixed(write(["yes", "no"]))
    write(["yes", "maybe"])
    assert dgd.LogisticRegression().fit(reopen()).classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize("make", [whole_chunks, thin])
def test_the_rows_of_an_unfinished_append_are_left_out(make, tmp_path):
    data, append = make(tmp_path / "d")
    location, expected, early = Location.of(tmp_path / "d"), facts(data), fixed(data)
    digest, manifest = fingerprint(early().source), Manifest.read(location)
    append()
    replace(manifest, rows_before_append=250).write(location)
    late = fixed(dgd.open_dataset(tmp_path / "d"))
    append()
    for reopen in early, late:
        assert (facts(reopen()), fingerprint(reopen().source)) == (expected, digest)


def test_rows_on_s3_and_in_a_zip(s3, tmp_path):
    data = table("bcd").to_zarr("s3://test/nightly", chunk_rows=100, storage_options=s3)
    expected, reopen = facts(data), fixed(data, s3)
    digest = fingerprint(reopen().source)
    table("a").to_zarr("s3://test/nightly", mode="a", storage_options=s3)
    assert (facts(reopen()), fingerprint(reopen().source)) == (expected, digest)

    table("bcd").to_zarr(tmp_path / "d", chunk_rows=100)
    reopen = fixed(dgd.open_dataset(shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d")))
    assert facts(reopen()) == expected
    assert fingerprint(reopen().source) == fingerprint(reopen().source)


def test_appends_while_a_job_runs_and_before_it_resumes(two_workers, tmp_path):
    def hold(gate):
        """Make fits wait while `gate` exists, and yet notice a cancel."""
        import time

        from dgd.jobs.driver import Driver

        def watch(self, progress, real=Driver._watch):
            while gate.exists():
                real(self, progress)
                time.sleep(0.01)
            real(self, progress)

        Driver._watch = watch

    data, append = labelled(tmp_path / "d")
    model = dgd.LinearRegression(learning_rate=0.01, tol=0, max_iter=20)
    two_workers.run(hold, gate := tmp_path / "gate")
    gate.touch()
    expected = model.fit(data).coef_.tolist()
    try:
        jobs = [dgd.submit(model, data, tmp_path / name, client=two_workers) for name in "ab"]
        rewritten, _ = labelled(tmp_path / "e")
        jobs.append(dgd.submit(model, rewritten, tmp_path / "c", client=two_workers))
        until(
            lambda: all(
                job.status().loss or job.status().rows_per_second is not None for job in jobs
            )
        )
        jobs[1].cancel()
        append()
        zarr.open_array(tmp_path / "e/y")[249] = 99
        assert [job.status().state for job in jobs] == ["running", "cancelled", "running"]
    finally:
        gate.unlink()
    jobs[1].resume(two_workers)
    with pytest.raises(dgd.DataError, match="has changed"):
        jobs.pop().result(60)
    for job in jobs:
        found = job.result(60)
        assert (found.term_names_, found.coef_.tolist()) == (model.term_names_, expected)
    assert "stopped at iteration" in jobs[1].logs()
