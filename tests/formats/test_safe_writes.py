"""A write never damages what was there: on a disk, on S3, on Azure or elsewhere."""

import gc
import itertools
import json
import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from cases import case_b, noisy, rows_of

import dgd
from dgd.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")

X, Y = case_b()
DATA = dgd.Dataset(X, Y)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refused(path, message, data=DATA):
    before = files_in(path.parent)
    with pytest.raises(dgd.DataError, match=f"Nothing was appended.*{message}"):
        data.to_zarr(path, mode="a")
    assert files_in(path.parent) == before


def record(path, **fields):
    group = zarr.open_group(path, mode="r+")
    group.attrs["dgd"] = {**group.attrs["dgd"], **fields}


@pytest.fixture
def path(tmp_path):
    DATA.to_zarr(tmp_path / "d", chunk_rows=25)
    return tmp_path / "d"


@pytest.fixture
def with_kept(tmp_path):
    pd.DataFrame({"id": range(60), "a": X[:, 0], "y": Y}).to_parquet(tmp_path / "a.pq")
    pd.DataFrame({"id": range(60), "a": X[:, 1], "y": Y}).to_parquet(tmp_path / "b.pq")
    return [dgd.open_dataset(tmp_path / f"{name}.pq", target="y", keep=["id"]) for name in "ab"]


@pytest.mark.parametrize("version", [2, 3])
def test_a_copy_by_xarray_is_refused_and_the_way_out_works(path, tmp_path, version):
    copy = xr.open_zarr(path, consolidated=False)
    (copy if version == 3 else copy.drop_encoding()).to_zarr(tmp_path / "b", zarr_format=version)
    refused(tmp_path / "b", "append to the copy")
    dgd.open_dataset(tmp_path / "b").to_zarr(tmp_path / "c")
    np.testing.assert_array_equal(rows_of(DATA.to_zarr(tmp_path / "c", mode="a"))[0], np.r_[X, X])


def test_a_copy_that_lost_its_kept_columns_is_refused(with_kept, tmp_path):
    with_kept[0].to_zarr(tmp_path / "d")
    xr.open_zarr(tmp_path / "d", consolidated=False).to_zarr(tmp_path / "b")
    refused(tmp_path / "b", "lacks 'kept/0'", with_kept[1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("X", {"chunk_key_encoding": {"name": "v2"}}, "chunk_key_encoding"),
        ("X", {"chunks": (25, 1)}, "chunk_grid"),
        ("X", {"shards": (50, 2)}, "codecs"),
        ("X", {"dtype": "int16", "fill_value": -1}, "data_type"),
        ("X", {"attributes": {"scale_factor": 2}}, "scale_factor"),
        ("y", {"chunks": (30,)}, "chunk_grid"),
        ("y", {"compressors": [zarr.codecs.GzipCodec()]}, "codecs"),
        ("y", {"serializer": zarr.codecs.BytesCodec(endian="big")}, "codecs"),
        ("y", {"dtype": "float32"}, "data_type"),
        ("y", {"attributes": {"missing_value": 3}}, "missing_value"),
    ],
)
def test_an_array_in_another_layout_is_refused(path, name, change, message):
    old = zarr.open_array(path / name, mode="r")
    values = old[:]
    same = {key: getattr(old, key) for key in ("shape", "dtype", "chunks", "compressors")}
    same |= {key: getattr(old.metadata, key) for key in ("chunk_key_encoding", "dimension_names")}
    options = {**same, "fill_value": np.nan, **change}
    zarr.create_array(path / name, overwrite=True, **options)[:] = values
    refused(path, f"'{name}'.*{message}")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": (50,)}, "X has 60, y has 50"),
        ({"y": (70,)}, "X has 60, y has 70"),
        ({"X": (100, 2), "y": (100,)}, "c.3.0 is missing"),
        ({"X": (60, 1)}, "chunk_grid"),
    ],
)
def test_a_resized_store_is_refused(path, shapes, message):
    for name, shape in shapes.items():
        zarr.open_array(path / name, mode="r+").resize(shape)
    refused(path, message)


def test_a_store_that_was_cut_short_evenly_goes_on_from_there(path):
    for name, shape in ("X", (30, 2)), ("y", (30,)):
        zarr.open_array(path / name, mode="r+").resize(shape)
    np.testing.assert_array_equal(rows_of(DATA.to_zarr(path, mode="a"))[0], np.r_[X[:30], X])


@pytest.mark.parametrize(("name", "length"), [("indptr", 70), ("indices", 9), ("data", 999)])
def test_sparse_parts_must_agree(tmp_path, name, length):
    data = dgd.Dataset(scipy.sparse.csr_array(X), Y)
    data.to_zarr(tmp_path / "d")
    zarr.open_array(tmp_path / "d/X" / name, mode="r+").resize((length,))
    refused(tmp_path / "d", f"X/{name}' has the length {length}", data)


@pytest.mark.parametrize(
    "fields",
    [
        {"rows_before_append": 70},
        {"rows_before_append": -1},
        {"levels": {"2": ["a", "b"]}},
        {"feature_names": ["a", "b", "c"]},
        {"target_names": ["a", "b"]},
    ],
)
def test_a_record_that_does_not_fit_is_refused(path, fields):
    record(path, **fields)
    refused(path, "write it again")


def test_a_damaged_last_chunk_gets_no_new_checksum(path):
    damaged = bytes([1]) + (path / "y/c.2").read_bytes()[1:]
    (path / "y/c.2").write_bytes(damaged)
    with pytest.raises(dgd.DataError, match="checksum"):
        DATA.to_zarr(path, mode="a")
    assert (path / "y/c.2").read_bytes() == damaged


@pytest.mark.parametrize("dimensions", [None, ["sample"]])
def test_a_further_array_that_follows_the_rows_is_refused(path, dimensions):
    zarr.open_group(path, mode="r+").create_array("more/z", data=Y, dimension_names=dimensions)
    refused(path, "also holds 'more/z'")


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kind", ["kept", "sparse"])
def test_attributes_and_further_arrays_are_kept(with_kept, tmp_path, kind, compress):
    first, second = with_kept if kind == "kept" else [dgd.Dataset(scipy.sparse.csr_array(X), Y)] * 2
    first.to_zarr(tmp_path / "d", compress=compress)
    group, mine = zarr.open_group(tmp_path / "d", mode="r+"), {"unit": "€", "gap": [None, 2**60]}
    group.create_array("scales", data=np.arange(3))
    (tmp_path / "d/notes.txt").write_text("mine")
    names = ["", *dict(group.members(max_depth=None))]
    for name in names:
        zarr.open(tmp_path / "d" / name, mode="r+").attrs["mine"] = mine
    assert second.to_zarr(tmp_path / "d", mode="a").n_samples == 120
    for name in names:
        assert zarr.open(tmp_path / "d" / name, mode="r").attrs["mine"] == mine
    assert group["scales"][:].tolist() == [0, 1, 2]


def test_consolidated_metadata_shows_the_new_rows(with_kept, tmp_path):
    zarr.create_group(root := tmp_path / "root", attributes={"mine": 1})
    with_kept[0].to_zarr(root / "d")
    for group in root / "d/kept", root / "d", root:
        zarr.consolidate_metadata(group)
    with_kept[1].to_zarr(root / "d", mode="a")
    assert xr.open_zarr(root / "d", consolidated=True).sizes["sample"] == 120
    for group, name in (root / "d/kept", "0"), (root / "d", "kept/0"), (root, "d/kept/0"):
        assert zarr.open_consolidated(group, mode="r")[name].shape == (120,)
    assert zarr.open_group(root, mode="r").attrs["mine"] == 1


@pytest.mark.parametrize("stored", sorted(Path(__file__).parents[1].glob("stored/**/*.zarr")))
def test_a_store_of_an_earlier_dgd_can_be_appended_to(stored, tmp_path):
    data = dgd.open_dataset(stored)
    copy = shutil.copytree(stored, tmp_path / "d")
    if "version-2/tables" in stored.as_posix():  # it knows which rows of which files it holds
        with pytest.raises(dgd.DataError, match="already holds rows"):
            data.to_zarr(copy, mode="a")
        assert dgd.open_dataset(copy).n_samples == data.n_samples
    else:
        assert data.to_zarr(copy, mode="a").n_samples == 2 * data.n_samples


class Place:
    """An empty folder behind a URL."""

    def __init__(self, kind, request):
        name = secrets.token_hex(4)
        if kind in ("s3", "azure"):
            self.url = f"{'az' if kind == 'azure' else kind}://test/{name}"
            self.options = request.getfixturevalue(kind)
        elif kind == "memory":
            self.url, self.options = f"memory://{name}", {}
        else:  # "other" stands for any file system that writes straight to the name it is given
            folder = request.getfixturevalue("tmp_path")
            (folder / name).mkdir()
            disk = {"path": str(folder), "fs": fsspec.filesystem("file", auto_mkdir=True)}
            self.url, self.options = (
                (f"dir://{name}", disk) if kind == "other" else (folder / name, {})
            )
        self.folder = Location.of(self.url, self.options)

    def to(self, name):
        return {"path": f"{self.url}/{name}", "storage_options": self.options}


@pytest.fixture(params=["disk", "memory", "other", "s3", "azure"])
def place(request):
    return Place(request.param, request)


objects = pytest.mark.parametrize("place", ["memory", "s3", "azure"], indirect=True)
clouds = pytest.mark.parametrize("place", ["s3", "azure"], indirect=True)


@pytest.mark.parametrize("ending", [RuntimeError, KeyboardInterrupt, "collected"])
def test_an_unfinished_file_replaces_nothing(place, ending):
    (place.folder / "old").write_bytes(b"good")
    for name in "old", "new":
        writing = (place.folder / name).replacing()
        file = writing.__enter__()
        file.write(b"half")
        assert (place.folder / "old").read_bytes() == b"good"
        if ending == "collected":
            file.cycle = file, writing  # so that the file may be finalised first
        else:
            assert not writing.__exit__(ending, ending(), None)
        del writing, file
    if ending == "collected":
        gc.collect()
    assert (place.folder / "old").read_bytes() == b"good"
    assert place.folder.names() == ["old"]


@clouds
def test_a_large_file_is_sent_in_parts_and_published_at_its_end(place):
    size = {"default_block_size" if "key" in place.options else "blocksize": 5 * 2**20}
    target, part = Location.of(f"{place.url}/a", place.options | size), bytes(6 * 2**20)
    target.write_bytes(b"good")
    with pytest.raises(KeyboardInterrupt), target.replacing() as file:
        file.write(part)
        assert file.buffer.tell() < 2**21
        raise KeyboardInterrupt
    assert target.read_bytes() == b"good"
    with target.replacing() as file:
        file.write(part)
        file.write(b"end")
    assert target.read_bytes() == part + b"end"


@pytest.mark.parametrize("place", ["disk", "memory", "azure"], indirect=True)  # moto has a race
def test_one_of_several_creators_wins(place):
    start = threading.Barrier(6)

    def create(number):
        start.wait()
        return (place.folder / "claim").create(bytes([number]))

    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(create, range(6)))
    assert sum(won) == 1
    assert (place.folder / "claim").read_bytes() == bytes([won.index(True)])


@objects
def test_a_location_sees_each_change(place):
    folder, file = place.folder / "a", place.folder / "a/file"
    (place.folder / "a2/other").write_bytes(b"")
    assert (folder.exists(), file.exists(), file.stamp()) == (False, False, None)
    assert file.create(b"1") and not file.create(b"2")
    (folder / "inner/empty").write_bytes(b"")
    assert folder.exists() and file.exists() and (folder / "inner").exists()
    assert folder.names() == ["file", "inner"]
    before = file.stamp(), folder.digest()
    (place.folder / "a2/other").write_bytes(b"3")
    assert (file.stamp(), folder.digest()) == before
    file.write_bytes(b"2")
    assert file.stamp() != before[0] and folder.digest() != before[1]


def failing(data, after):
    calls = itertools.count()

    def fail(X, y):
        if next(calls) > after:
            raise RuntimeError("failed midway")
        return np.ones(len(X), bool)

    return data.filter(fail)


@objects
def test_a_failed_append_leaves_the_old_rows(place, monkeypatch):
    DATA.to_zarr(**place.to("d"), chunk_rows=50)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dgd.formats.zarr.writer.Destination._values", lambda *_: 1 / 0)
        DATA.to_zarr(**place.to("d"), mode="a")
    stored = dgd.Dataset(X, -Y).to_zarr(**place.to("d"), mode="a")
    np.testing.assert_array_equal(rows_of(stored)[1], np.r_[Y, -Y])


@pytest.mark.parametrize("place", ["memory", "azure"], indirect=True)
@pytest.mark.parametrize("name", ["p.csv", "p.csv.gz", "p.parquet"])
def test_failed_predictions_leave_the_old_ones(place, name, small_blocks, monkeypatch):
    monkeypatch.setattr("dgd.formats.predictions._ROWS_AT_ONCE", 1)
    model = dgd.LinearRegression().fit(X, Y)
    model.write_predictions(DATA, **place.to(name))
    good = (place.folder / name).read_bytes()
    written = dgd.open_dataset(f"{place.url}/{name}", storage_options=place.options)
    np.testing.assert_allclose(rows_of(written)[0][:, 0], Y, atol=1e-12)
    with pytest.raises(RuntimeError, match="midway"):
        model.write_predictions(failing(dgd.Dataset(*noisy(2000, 2)), 100), **place.to(name))
    assert (place.folder / name).read_bytes() == good


@pytest.mark.parametrize("place", ["azure"], indirect=True)
def test_models_reports_and_checkpoints(place):
    data, options = DATA.to_zarr(**place.to("d")), {"storage_options": place.options}
    model = dgd.LinearRegression().fit(data, checkpoint=f"{place.url}/c", **options)
    resumed = dgd.LinearRegression().fit(data, checkpoint=f"{place.url}/c", **options)
    for saved in dgd.LinearRegression().fit(X, -Y), resumed:
        saved.save(**place.to("m.npz"))
        np.testing.assert_array_equal(dgd.load(**place.to("m.npz")).coef_, saved.coef_)
    model.report(DATA, **place.to("r.html"))
    assert place.folder.names() == ["c", "d", "m.npz", "r.html"]
    DATA.to_zarr(**place.to("d"), mode="a")
    with pytest.raises(dgd.DataError, match="other data"):
        dgd.LinearRegression().fit(data, checkpoint=f"{place.url}/c", **options)


@clouds
def test_folder_markers_neither_occupy_a_destination_nor_hide_a_store(place):
    for name, marker in itertools.product(["d", "p.zarr"], ["", "X/", "kept/0/"]):
        key, fs = f"{place.folder.path}/{name}/{marker}".removeprefix("test/"), place.folder.fs
        if "key" in place.options:
            fs.call_s3("put_object", Bucket="test", Key=key)
        else:
            from azure.storage.blob import ContainerClient

            text = place.options["connection_string"]
            ContainerClient.from_connection_string(text, "test").upload_blob(key, b"")
    DATA.to_zarr(**place.to("d"))
    stored = DATA.to_zarr(**place.to("d"), mode="a")
    dgd.LinearRegression().fit(stored).write_predictions(stored, **place.to("p.zarr"))
    assert json.loads((place.folder / "p.zarr/prediction/zarr.json").read_bytes())["shape"] == [120]
    with pytest.raises(FileExistsError):
        DATA.to_zarr(**place.to("d"))
