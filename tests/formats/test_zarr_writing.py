"""`to_zarr` writes every row, and a failure at any moment loses none."""

import errno
import itertools
import json
import os
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from cases import case_b, noisy, rows_of, store
from hypothesis import given
from hypothesis import strategies as st

import dgd
from dgd.formats.zarr import manifest
from dgd.formats.zarr.writer import Appender
from dgd.storage.location import Location
from dgd.storage.staging import Staging

X, Y = case_b()


@given(st.integers(1, 90), st.integers(1, 99), st.booleans(), st.booleans())
def test_plain_zarr_reads_what_was_written(small_blocks, tmp_path, chunk, first, view, compress):
    X, y = noisy(100, 3)
    for rows, mode in (slice(first), "w"), (slice(first, None), "a"):
        data = dgd.Dataset(X[rows], y[rows], abs(y[rows]))
        data = data.filter(lambda X, y: X[:, 0] > 0) if view else data
        data.to_zarr(tmp_path / "d", chunk_rows=chunk, compress=compress, mode=mode)
    group, keep = zarr.open_group(tmp_path / "d", mode="r"), (X[:, 0] > 0) | (not view)
    for name, values in ("X", X), ("y", y), ("sample_weight", abs(y)):
        np.testing.assert_array_equal(group[name][:], values[keep])
    assert [entry.name for entry in tmp_path.iterdir()] == ["d"]


def test_writing_on_a_cluster(client, tmp_path):
    truth = dgd.make_regression(300_000, 10, random_state=0).split(random_state=0)[0]
    written = truth.to_zarr(tmp_path / "d", chunk_rows=17_001)
    np.testing.assert_array_equal(rows_of(written)[0], rows_of(truth)[0])


def test_names_survive_and_align_an_append(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "y"])
    dgd.Dataset(frame, pd.Series(Y, name="price")).to_zarr(tmp_path / "d")
    data = dgd.Dataset(frame[["y", "a"]], Y).to_zarr(tmp_path / "d", mode="a")
    assert data.feature_names == ["a", "y"]
    np.testing.assert_array_equal(rows_of(data)[0], np.r_[X, X])
    swapped = dgd.open_dataset(tmp_path / "d", target="y", features=["price", "a"])
    np.testing.assert_array_equal(rows_of(swapped)[0][:60], np.c_[Y, X[:, 0]])
    assert dgd.open_dataset(tmp_path / "d", target="a").feature_names == ["y"]


def test_an_append_that_does_not_match_changes_nothing(tmp_path):
    data = dgd.Dataset(X.astype("f4"), Y).to_zarr(tmp_path / "d", chunk_rows=7)
    for other, message in [
        (dgd.Dataset(X[:, :1], Y), "2 features"),
        (dgd.Dataset(X, Y, Y), "no weights"),
        (dgd.Dataset(X / 3, Y), "float32"),
    ]:
        with pytest.raises(dgd.DataError, match=message):
            other.to_zarr(tmp_path / "d", mode="a")
    np.testing.assert_array_equal(rows_of(data)[0], X)


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_view_may_be_written_over_its_own_source(small_blocks, tmp_path, mode):
    data = dgd.Dataset(X, Y).to_zarr(tmp_path / "d", chunk_rows=7)
    result = data.map(lambda X, y: (X, -y)).to_zarr(tmp_path / "d", mode=mode)
    np.testing.assert_array_equal(rows_of(result)[1], -Y if mode == "w" else np.r_[Y, -Y])


def test_only_a_dataset_is_replaced(tmp_path):
    data = dgd.Dataset(X, Y)
    data.to_zarr(store(tmp_path / "d", X, Y), mode="w")
    with pytest.raises(FileExistsError, match="mode='w'"):
        data.to_zarr(tmp_path / "d")
    (notes := tmp_path / "d" / "notes.txt").write_text("mine")
    for path in tmp_path, tmp_path / "d", notes:
        with pytest.raises(FileExistsError, match="not replaced"):
            data.to_zarr(path, mode="w")
    assert notes.read_text() == "mine"


def test_a_second_writer_is_refused(tmp_path):
    with Staging(Location.of(tmp_path / "d")).locked():  # noqa: SIM117
        with pytest.raises(dgd.DataError, match="Another writer"):
            dgd.Dataset(X, Y).to_zarr(tmp_path / "d")


def test_a_random_filter_cannot_write_wrong_rows(tmp_path):
    sizes = itertools.count(10)
    with pytest.raises(dgd.DataError, match="number of rows changed"):
        dgd.Dataset(X, Y).filter(lambda X, y: np.arange(60) < next(sizes)).to_zarr(tmp_path / "d")
    assert not list(tmp_path.iterdir())


def die_at_rename(number, action):
    """Run `action` in a child that exits, with no clean-up, at its nth rename."""
    if (child := os.fork()) == 0:
        renames = itertools.count()
        for name in "rename", "replace":
            real = getattr(Path, name)
            setattr(
                Path,
                name,
                lambda *a, real=real: os._exit(9) if next(renames) == number else real(*a),
            )
        try:
            with dask.config.set(scheduler="sync"):
                action()
        except BaseException:
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("mode", ["w-", "w", "a"])
@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_or_the_new_rows(tmp_path, mode):
    old = None if mode == "w-" else Y.tolist()
    new = [*Y, *-Y[:30]] if mode == "a" else (-Y[:30]).tolist()
    for number in itertools.count():
        path = tmp_path / str(number)
        if old:
            dgd.Dataset(X, Y).to_zarr(path, chunk_rows=25)

        def write(path=path):
            return dgd.Dataset(X[:30], -Y[:30]).to_zarr(path, chunk_rows=25, mode=mode)

        killed = die_at_rename(number, write)
        found = rows_of(dgd.open_dataset(path))[1].tolist() if old or path.exists() else None
        assert found == (old if killed else new)
        if not killed:
            break
        assert rows_of(write())[1].tolist() == new
    assert number > 5


@pytest.mark.filterwarnings("ignore:This process")
def test_a_killed_save_leaves_the_old_model(tmp_path):
    dgd.LinearRegression().fit(X, Y).save(tmp_path / "m.npz")
    other = dgd.LinearRegression().fit(X, -Y)
    assert die_at_rename(0, lambda: other.save(tmp_path / "m.npz"))
    assert dgd.load(tmp_path / "m.npz").coef_ == pytest.approx([2, -1])


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_full_disk_leaves_the_old_rows(tmp_path, monkeypatch, mode):
    data = dgd.Dataset(X, Y).to_zarr(tmp_path / "d", chunk_rows=7)
    writes, real = itertools.count(), Appender._store

    def filling(self, content):
        if next(writes) > 8:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(self, content)

    monkeypatch.setattr(Appender, "_store", filling)
    with pytest.raises(OSError, match="No space"):
        dgd.Dataset(X, -Y).to_zarr(tmp_path / "d", chunk_rows=7, mode=mode)
    np.testing.assert_array_equal(rows_of(data)[1], Y)
    assert not list(tmp_path.rglob(".*"))


def test_object_storage_refuses_an_incomplete_store_and_a_replacement():
    def fail(X, y):
        if len(X) > 256:  # not the first call, which only learns the columns
            raise RuntimeError
        return X, y

    with pytest.raises(RuntimeError):
        dgd.Dataset(*noisy(500, 2)).map(fail).to_zarr("memory://broken")
    with pytest.raises(dgd.DataError, match="incomplete"):
        dgd.open_dataset("memory://broken")
    with pytest.raises(FileExistsError, match="object storage"):
        dgd.Dataset(X, Y).to_zarr("memory://broken", mode="w")


def test_a_newer_format_is_refused(tmp_path):
    dgd.Dataset(X, Y).to_zarr(tmp_path / "d")
    group = json.loads((tmp_path / "d/zarr.json").read_text())
    group["attributes"]["dgd"]["format_version"] = manifest.FORMAT_VERSION + 1
    (tmp_path / "d/zarr.json").write_text(json.dumps(group))
    with pytest.raises(dgd.DataError, match="Upgrade dgd"):
        dgd.open_dataset(tmp_path / "d")
