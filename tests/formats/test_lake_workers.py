"""Workers read a lake and write its outputs. The client reads only listings and footers."""

import errno
import gc
import os
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path
from types import MethodType

import dask
import fsspec
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from lakes import COLUMNS, clicks, counting, write_lake

import dgd
from benchmarks.processes import until
from dgd import thresholds
from dgd.engine.parcels import Parcel
from dgd.fitting import writing
from dgd.fitting.fit import Training
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.file import File
from dgd.formats.files.parquet_file import ParquetFile
from dgd.formats.tables.spill import SpillFile

TABLE = clicks(4000)
KINDS = ["parquet", "csv", "csv.gz"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(thresholds, "PARQUET_PIECE_BYTES", 2**13)
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 2**13)


def lake(kind="parquet", **options):
    write_lake("lake", TABLE, kind)
    return dgd.open_dataset("lake", **COLUMNS, **options)


def descent():
    return dgd.LogisticRegression(solver="lbfgs")


def forbid_rows(monkeypatch):
    """Make it an error for this process to read a file's rows, or to hash them."""
    for kind, name in (CsvFile, "batches"), (ParquetFile, "batches"), (File, "digest"):
        monkeypatch.setattr(kind, name, None)


@pytest.mark.parametrize("kind", KINDS)
def test_no_rows_pass_through_the_client(kind, two_workers, monkeypatch):
    here = descent().fit(lake(kind))
    scores = here.evaluate(lake(kind))
    probabilities = here.predict_proba(TABLE)[:, 1]
    data = lake(kind, keep="id")
    forbid_rows(monkeypatch)
    with dask.config.set(scheduler=two_workers), warnings.catch_warnings(action="error"):
        model = descent().fit(data)
        assert model.coef_.tolist() == here.coef_.tolist()
        assert model.evaluate(data) == scores
        np.testing.assert_allclose(model.predict_proba(data)[:, 1], probabilities)
        linear = dgd.LinearRegression().fit(data)
        assert linear.summary(data, cov_type="cluster", groups="day").n_samples == len(TABLE)
        for path in "out/", "out.parquet":
            assert model.write_predictions(data, path).n_rows == len(TABLE)
            written = pd.read_parquet(path)
            assert written.id.astype(int).tolist() == TABLE.id.tolist()
            np.testing.assert_allclose(written.probability, probabilities)
        np.testing.assert_allclose(descent().fit(data.to_zarr("s.zarr")).coef_, here.coef_, 1e-6)
        with pytest.raises(dgd.DataError, match="already holds rows"):
            data.to_zarr("s.zarr", mode="a")


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.slow
def test_nothing_is_left_on_the_cluster(kind, client):
    def ours(dask_scheduler):
        return {str(key) for key in dask_scheduler.tasks if "dgd-" in str(key)}

    def kept():
        from dgd import unique

        gc.collect()
        return set(unique._alive)

    def held():
        return set(client.run_on_scheduler(ours)).union(*client.run(kept).values())

    before = held()  # other tests share this cluster
    descent().fit(data := lake(kind))
    until(lambda: held() <= before, seconds=10)
    assert data.n_samples == len(TABLE)


def test_levels_do_not_travel_with_each_task(client, monkeypatch):
    write_lake("lake", table := clicks(40_000, n_ads=3000))
    carriers, get = [], client.get

    def measured(_, graph, *arguments, **options):
        tasks = [task for key, task in graph.items() if "parcel" not in str(key)]
        carriers.extend(task.key for task in tasks if b"ad2999" in pickle.dumps(task))
        return get(graph, *arguments, **options)

    monkeypatch.setattr(client, "get", MethodType(measured, client))
    model = descent().fit(data := dgd.open_dataset("lake", **COLUMNS))
    model.write_predictions(data, "out/")
    assert f"ad[{table.ad[0]}]" in model.term_names_
    assert model.n_passes_ > 5
    assert not carriers


def test_a_parcel_is_opened_once_in_a_process():
    parcel = Parcel(pickle.dumps(["levels"]))
    assert pickle.loads(pickle.dumps(parcel)) is parcel


@pytest.mark.parametrize("fault", ["absent", "another size"])
def test_files_out_of_reach_are_fitted_here_with_one_message(fault, client, monkeypatch):
    expected = descent().fit(TABLE[[*COLUMNS["features"], "clicked"]], "clicked").coef_
    columns = {"target": "clicked", "features": COLUMNS["features"]}
    if fault == "absent":
        write_lake(path := f"memory://{os.getpid()}/lake", TABLE)
    else:
        write_lake(path := "lake", TABLE)
        stat = os.stat

        def seen_here(name, **options):
            found = stat(name, **options)
            later = {"st_mtime_ns": found.st_mtime_ns + 1} if "03-05/" in str(name) else None
            return os.stat_result(found, later) if later else found

        monkeypatch.setattr(os, "stat", seen_here)
    data = dgd.open_dataset(path, **columns)
    with pytest.warns(UserWarning, match=r"read by this process.*2026-03-0") as messages:
        model = descent().fit(data)
        assert model.predict(data).compute().shape == (len(TABLE),)
        assert data.to_zarr("s.zarr").n_samples == len(TABLE)
    assert len(messages) == 1
    np.testing.assert_allclose(model.coef_, expected, 1e-6)
    with pytest.raises((dgd.DataError, dgd.ClusterError), match=r"held .* here|another size"):
        dgd.submit(model, data, "job", client=client)
    assert not Path("job").exists()


# Later passes


def fetched(kind, model, **settings):
    """Return a fit's coefficients, and how often it fetched the lake."""
    write_lake("lake", clicks(40_000), kind)
    size = sum(path.stat().st_size for path in Path("lake").rglob("part.*"))
    with counting("lake") as (url, count), dask.config.set(settings):
        model.fit(dgd.open_dataset(url, **COLUMNS))
    assert model.n_passes_ > 5
    return model.coef_.tolist(), count.n_bytes / size


@pytest.mark.parametrize("kind", ["parquet", "csv.gz"])
@pytest.mark.slow
def test_later_passes_read_nothing_unless_the_disk_is_full(kind, monkeypatch):
    monkeypatch.setattr(thresholds, "SPILL_BYTES", 2**16)
    monkeypatch.setattr(thresholds, "PARQUET_PIECE_BYTES", 2**17)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 2**11)
    most = 1.2 if kind == "parquet" else 3.1  # text is read for its header too
    assert fetched(kind, descent())[1] < most
    spilled, times = fetched(kind, descent(), **{"dgd.memory": "1MB"})
    assert times < most

    write, count = SpillFile._write, iter(range(10**6))

    def nearly_full(*arguments):
        if next(count) == 10:
            monkeypatch.setattr(tempfile, "TemporaryFile", no_space)
            arguments[0]._files.clear()
        return write(*arguments)

    def no_space(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SpillFile, "_write", nearly_full)
    found, times = fetched(kind, descent(), **{"dgd.memory": "1MB"})
    assert (found, times > most) == (spilled, True)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_file_that_changes_during_a_fit_is_named(kind):
    def rewrite(progress):
        write_lake("lake", TABLE[TABLE.day == "2026-03-05"][1:], kind)

    with (
        dask.config.set({"dgd.cache": False}),
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(dgd.DataError, match=r"2026-03-05/part.* was rewritten"),
    ):
        patch.setattr("dgd.formats.tables.reading.disk_is_nearly_full", lambda: True)
        descent().train(lake(kind), Training(watch=rewrite))


# Folders of predictions


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path):
    if request.param == "disk":
        return f"{tmp_path}/out/", None
    return f"s3://test/{tmp_path.name}/", request.getfixturevalue("s3")


def names_in(url, options):
    fs, path = fsspec.url_to_fs(url, **options or {})
    fs.invalidate_cache()
    return [name.removeprefix(path.rstrip("/") + "/") for name in fs.find(path)]


def test_a_folder_is_replaced_whole_or_not_at_all(out, monkeypatch):
    url, options = out
    model = dgd.Ridge().fit(data := lake(keep="id"))
    model.write_predictions(data, url, storage_options=options)
    before, first = names_in(*out), pd.read_parquet(url, storage_options=options)
    assert before == ["_SUCCESS", *(f"part-{at:05}.parquet" for at in range(len(before) - 1))]
    assert len(before) > 3
    assert first.id.tolist() == TABLE.id.tolist()

    write_part, count = writing.write_part, iter(range(100))

    def third_fails(*arguments):
        if next(count) == 2:
            raise ConnectionError("lost")
        return write_part(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(writing, "write_part", third_fails)
        dgd.Ridge(1e6).fit(data).write_predictions(data, url, storage_options=options)
    assert names_in(*out) == before
    assert pd.read_parquet(url, storage_options=options).equals(first)

    for condition, n_rows in ("day == 2026-03-02", 500), ("day > 2030-01-01", 0):
        model.write_predictions(data.where(condition), url, storage_options=options)
        assert len(pd.read_parquet(url, storage_options=options)) == n_rows
    assert names_in(*out) == ["_SUCCESS", "part-00000.parquet"]
    assert {path.name for path in Path().iterdir()} <= {"lake", "out"}


def test_a_task_may_write_its_part_twice(monkeypatch):
    write = writing._write_part
    monkeypatch.setattr(writing, "_write_part", lambda *each: write(*each) and write(*each))
    counts = dgd.Ridge().fit(data := lake(keep="id")).write_predictions(data, "out/")
    assert (counts.n_rows, pd.read_parquet("out").id.tolist()) == (4000, TABLE.id.tolist())


def test_other_files_are_never_replaced():
    model = dgd.Ridge().fit(data := lake())
    Path("out").mkdir()
    shutil.copy("lake/day=2026-03-01/part.parquet", "out/part-00000.parquet")
    with pytest.raises(FileExistsError, match=r"'part-00000\.parquet', which is not"):
        model.write_predictions(data, "out/")
    with pytest.raises(dgd.DataError, match="is the input"):
        model.write_predictions(data, "lake/")
    assert len(pd.read_parquet("out")) == 500


def test_a_zarr_path_with_a_slash_stays_zarr():
    dgd.Ridge().fit(data := lake()).write_predictions(data, "p.zarr/")
    assert zarr.open_group("p.zarr")["prediction"].shape == (len(TABLE),)


def test_all_parts_have_the_same_types():
    table = TABLE.assign(code=np.arange(len(TABLE)))
    write_lake("lake", table[:2000])
    write_lake("lake", table[2000:].astype({"code": "int32"}))
    data = dgd.open_dataset("lake", **COLUMNS, keep="code")
    dgd.Ridge().fit(data).write_predictions(data, "out/")
    assert {str(pq.read_schema(path).types[0]) for path in Path("out").glob("part*")} == {"int64"}


def test_reading_and_writing_show_progress(capsys, monkeypatch):
    monkeypatch.setattr("dgd.engine.progress._QUIET_SECONDS", 0)
    with dask.config.set({"dgd.progress": True}):
        model = dgd.Ridge().fit(lake().to_zarr("s.zarr"))
        model.write_predictions(lake(), "out/")
        model.write_predictions("lake/day=2026-03-01", "out.csv")
    shown = capsys.readouterr().err
    assert all(f"{title}:" in shown for title in ("reading", "writing", "predicting"))
