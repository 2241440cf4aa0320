"""What xarray and anndata say about their arrays is believed, wherever the group is."""

import pickle
import shutil
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anndata
import fsspec
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from cases import case_b, store
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from zarr import codecs

import dgd
from dgd.formats.columns import Converted, InMemory
from dgd.formats.zarr.group import _Group, open_group
from dgd.rows import Reading
from dgd.rows.roles import Roles
from dgd.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = case_b()
NAT = np.iinfo(np.int64).min


def read(columns):
    with pickle.loads(pickle.dumps(columns)).reader(Reading()) as rows:
        found = rows(range(columns.shape[0]))
    assert found.dtype == columns.dtype
    return found


def values(path, name="t"):
    return read(_Group(Location.of(path), False).values(name))[:, 0]


def table(path, options=None, **roles):
    return open_group(Location.of(path, options), Roles(**roles), False)


def features(source):
    return np.hstack([read(columns) for columns in source.features])


def rows(data):
    found = data.to_dask()[0].compute(scheduler="synchronous")
    return found.toarray() if sparse.issparse(found) else found


def one_array(path, data, version=3, **attributes):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    config = {"write_empty_chunks": True}
    group.create_array("t", data=np.asarray(data), attributes=attributes, config=config)
    return path


@pytest.mark.parametrize(
    ("units", "count", "expected"),
    [
        ("days since 2024-1-1", 31, "2024-02-01"),
        ("Day  since 2024-02", 29, "2024-03-01"),
        ("d since 20240101", -1, "2023-12-31"),
        ("weeks since 2024", 1, "2024-01-08"),
        ("hours since 1900-01-01 00:00:0.0", 25, "1900-01-02T01"),
        ("hrs since 2024-01-01T06:30:00Z", 1, "2024-01-01T07:30"),
        ("min since 2024-01-01 6:5 UTC", 1, "2024-01-01T06:06"),
        ("s since 2024-01-01T00:00:00+05:30", 1, "2023-12-31T18:30:01"),
        ("s since 20240101T010203-0800", 0, "2024-01-01T09:02:03"),
        ("seconds since 1992-10-8 15:15:42.5 -6:00", 1, "1992-10-08T21:15:43.5"),
        ("seconds since 1970-01-01 00:00:00 0:00", 1, "1970-01-01T00:00:01"),
        ("ms since 1970-01-01", 2**53 + 1, np.datetime64(2**53 + 1, "ms")),
        ("nanoseconds since 1970-01-01", 2**60 + 1, np.datetime64(2**60 + 1, "ns")),
        ("ns since 1600-01-01", 36525 * 86400 * 10**9 + 1, "1700-01-01T00:00:00.000000001"),
        ("days since 2024-01-01 00:00:00.000000001", 1, "2024-01-02T00:00:00.000000001"),
        ("days since 9999-12-30", 1, "9999-12-31"),
        ("days since 2999-12-31", 1.25, "3000-01-01T06"),
        ("days since 2024-01-01", -0.25, "2023-12-31T18"),
        ("hours since 1-1-1 00:00:0.0", 17067072.0, "1948-01-01"),  # from a Julian date
    ],
)
def test_cf_units(tmp_path, units, count, expected):
    found = values(one_array(tmp_path, [count], units=units))
    assert found[0] == np.datetime64(expected)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("encoding", [{}, {"_FillValue": -7}, {"dtype": "f8"}])
def test_times_that_xarray_wrote(tmp_path, version, encoding):
    t = np.array(["2020-01-01T00:00:00.000000001", "NaT", "2020-01-02T12"], "M8[ns]")
    wait = np.array([36, "NaT", -6], "m8[h]").astype("m8[ns]")
    frame = xr.Dataset({"t": ("row", t), "wait": ("row", wait)})
    encodings = dict.fromkeys(frame, encoding)
    frame.to_zarr(tmp_path, encoding=encodings, zarr_format=version, consolidated=False)
    assert_array_equal(values(tmp_path), t)
    assert_array_equal(values(tmp_path, "wait"), wait)
    source = table(tmp_path, features=["t", "wait"], target=["t"], weight="wait")
    assert source.schema.types == {0: "timestamp", 1: "duration"}
    expected = np.array([[18262, 1.5], [np.nan, np.nan], [18263.5, -0.25]])
    assert_array_equal(features(source), expected)
    assert_array_equal(np.hstack([read(source.targets[0]), read(source.weights[0])]), expected)
    stored = features(table(tmp_path, features=["wait"], untyped=True))
    assert_array_equal(stored[:, 0], [36, np.nan, -6])


@pytest.mark.parametrize(("version", "dtype"), [(3, "M8[ns]"), (2, ">M8[D]"), (3, "m8[6h]")])
def test_native_times(tmp_path, version, dtype):
    t = np.array([3, "NaT"], f"{np.dtype(dtype).kind}8[D]").astype(dtype)
    assert_array_equal(values(one_array(tmp_path, t, version)), t)
    assert_array_equal(features(table(tmp_path, features=["t"]))[:, 0], [3, np.nan])


def test_a_trend_carries_over_to_a_store_with_another_origin(tmp_path):
    whole = xr.Dataset({"y": ("t", np.arange(8.0))}, {"t": pd.date_range("2020", periods=8)})
    whole.isel(t=slice(5)).to_zarr(tmp_path / "old", consolidated=False)
    whole.isel(t=slice(5, 8)).to_zarr(tmp_path / "new", consolidated=False)
    model = dgd.LinearRegression().fit(dgd.open_dataset(tmp_path / "old", features="t"))
    assert_allclose(model.predict(dgd.open_dataset(tmp_path / "new", like=model)), [5, 6, 7])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"units": "days since 2000-1-1", "calendar": "360_day"}, "convert_calendar"),
        ({"units": "months since 2000-1-1"}, "one length"),
        ({"units": "days since 2023-02-29"}, "cannot be read"),
    ],
)
def test_times_that_are_no_dates(tmp_path, attributes, message):
    one_array(tmp_path, [4, NAT], **attributes)
    with pytest.raises(dgd.DataError, match=f"{message}.*remove its attribute 'units'"):
        table(tmp_path, features=["t"])
    assert_array_equal(features(table(tmp_path, features=["t"], untyped=True)), [[4], [np.nan]])
    assert values(tmp_path).tolist() == [4, None]


@pytest.mark.parametrize("units", ["days since last visit", "mm since 2020-01-01", "seconds"])
def test_other_units_leave_numbers_alone(tmp_path, units):
    assert features(table(one_array(tmp_path, [4], units=units), features=["t"])) == 4


@pytest.mark.parametrize("count", [2**62, 9.97e36, np.inf])
def test_a_time_out_of_range_does_not_wrap_around(tmp_path, count):
    with pytest.raises(dgd.DataError, match="out of the range"):
        values(one_array(tmp_path, [0, count], units="days since 2024-1-1"))


@pytest.mark.parametrize(
    ("data", "attributes", "expected", "dtype"),
    [
        ([2**60 + 1, -1], {"_FillValue": -1}, [2**60 + 1, None], "i8"),
        ([2**60 + 1, 2**60], {"missing_value": [2.0**60]}, [2**60 + 1, None], "i8"),
        (np.int8([-2, -1]), {"_FillValue": -1, "_Unsigned": "true"}, [254, None], "u1"),
        (np.int8([1, 0]), {"dtype": "bool"}, [True, False], "?"),
        (np.float32([0.5, 9]), {"missing_value": 9}, [0.5, np.nan], "f4"),
        ([b"a", b""], {}, ["a", ""], "O"),
    ],
)
def test_values_keep_their_type(tmp_path, data, attributes, expected, dtype):
    found = values(one_array(tmp_path, data, **attributes))
    np.testing.assert_equal((found.tolist(), found.dtype), (expected, np.dtype(dtype)))


def test_masks_survive_a_conversion_in_pieces():
    columns = InMemory.of(np.arange(2**19 + 2))
    masked = Converted.of(columns, partial(np.ma.masked_equal, value=2**19), 1, columns.dtype)
    assert read(masked)[-3:, 0].tolist() == [2**19 - 1, None, 2**19 + 1]


def test_values_of_an_own_store(tmp_path):
    frame = pd.DataFrame({"a": [1.5, 2], "town": pd.Categorical(["Oslo", None])})
    dgd.Dataset(frame, ["no", "yes"]).to_zarr(tmp_path / "d")
    found = [values(tmp_path / "d", name).tolist() for name in ("a", "town", "y")]
    assert found == [[1.5, 2], ["Oslo", ""], ["no", "yes"]]


def test_types(tmp_path):
    arrays = {dtype: ("row", np.ones(3, dtype)) for dtype in ("f8", "f4", "i8", "i4", "bool")}
    wide = ("row", "name"), np.ones((3, 2), "f4")
    xr.Dataset({**arrays, "wide": wide}, {"name": ["a", "b"]}).to_zarr(tmp_path)
    types = table(tmp_path, features=["wide", *arrays]).schema.types
    assert types == {3: "float32", 4: "integer", 6: "boolean"}
    assert table(tmp_path, features=["b"]).schema.types == {0: "float32"}
    with pytest.raises(dgd.DataError, match="one value per row"):
        values(tmp_path, "wide")


@pytest.mark.parametrize(
    "roles",
    [
        {"features": ["b"], "target": ["a"]},
        {"features": ["a", "b"]},
        {"features": ["a"], "weight": "b"},
        {"features": ["a"], "keep": ["b"]},
        {"features": ["a", "b"], "target": ["bare"]},
        {"features": ["a", "b"], "target": ["grid"]},
    ],
)
def test_other_dimensions_are_not_paired_by_position(tmp_path, roles):
    grid = ("time", "lat", "lon"), np.ones((3, 2, 2))
    xr.Dataset({"a": ("time", Y[:3]), "b": ("site", Y[:3]), "grid": grid}).to_zarr(tmp_path)
    zarr.create_array(tmp_path / "bare", data=Y[:3])
    with pytest.raises(dgd.DataError, match=r"'b' .* along 'site', .* along 'time'"):
        table(tmp_path, **roles)
    assert table(tmp_path, features=["a", "bare"]).schema.n_features == 2


COUNTS = np.array([[1.0, 2, 1], [3, 1, 0], [0, 5, 2], [4, 4, 7]])


@pytest.fixture(scope="module", params=[np.array, sparse.csr_matrix])
def cells(request, tmp_path_factory):
    obs = {
        "age": [1.0, 2, 4, 3],
        "CD8": [9.0, 8, 6, 7],
        "id": pd.array([2**60 + 1, None, 3, 4], "Int64"),
        "ill": pd.array([True, None, False, True], "boolean"),
        "lab": pd.array(["b", None, "a", "c"], "string"),
        "stage": pd.Categorical(["low", None, "high", "low"], ["low", "high"], ordered=True),
        "dose": pd.Categorical([10, None, 20, 10]),
    }
    form, index = request.param, list("wxyz")
    data = anndata.AnnData(
        form(COUNTS),
        pd.DataFrame(obs, index),
        pd.DataFrame(index=["CD4", "CD8", "a/b"]),
        layers={"dense": 2 * COUNTS, "csr": sparse.csr_matrix(3 * COUNTS)},
        obsm={"dense": 4 * COUNTS, "csr": sparse.csr_matrix(5 * COUNTS)},
    )
    data.obsm["frame"] = pd.DataFrame(6 * COUNTS, index, list("abc"))
    path = tmp_path_factory.mktemp("cells")
    with anndata.settings.override(allow_write_nullable_strings=True):
        group = zarr.open_group(path, mode="w", zarr_format=2)
        with zarr.config.set({"array.write_empty_chunks": True}):
            anndata.io.write_elem(group, "/", data)
    return path


def test_nullable_columns(cells):
    names = ["id", "ill", "lab", "stage"]
    source = table(cells, features=names, categorical=["lab"], target=["ill"], weight="id")
    expected = np.array([[2.0**60, 1, 1, 0], [np.nan] * 4, [3, 0, 0, 1], [4, 1, 2, 0]])
    assert_array_equal(features(source), expected)
    assert_array_equal(read(source.targets[0])[:, 0], expected[:, 1])
    assert_array_equal(read(source.weights[0])[:, 0], expected[:, 0])
    assert source.schema.types == {0: "integer", 1: "boolean"}
    assert source.schema.levels == {2: ("a", "b", "c"), 3: ("low", "high")}
    group = _Group(Location.of(cells), False)
    found = [read(group.values(name))[:2, 0].tolist() for name in [*names, "dose"]]
    assert found == [[2**60 + 1, None], [True, None], ["b", ""], ["low", ""], [10, None]]
    assert group._members.ordered == {"stage"}
    assert dgd.open_dataset(cells, keep="id").where("id < 10").n_samples == 2


def test_genes_as_features(cells):
    data = dgd.open_dataset(cells, features=["a/b", "CD8"], target="age")
    assert data.feature_names == ["a/b", "CD8"]
    assert_array_equal(rows(data), COUNTS[:, [2, 1]])
    assert_array_equal(features(table(cells, features=["obs/CD8"]))[:, 0], [9, 8, 6, 7])
    assert_array_equal(rows(dgd.open_dataset(cells, features="layers/csr/a/b")), 3 * COUNTS[:, 2:])


@pytest.mark.parametrize(
    ("name", "factor", "first"),
    [
        ("layers/dense", 2, "CD4"),
        ("layers/csr", 3, "CD4"),
        ("obsm/dense", 4, "0"),
        ("obsm/csr", 5, "0"),
        ("obsm/frame", 6, "a"),
    ],
)
def test_further_matrices_are_found_again(cells, name, factor, first):
    data = dgd.open_dataset(cells, features=name, target="age")
    assert data.feature_names[0] == f"{name}/{first}"
    again = dgd.open_dataset(cells, like=data), dgd.open_dataset(cells, like=data, target="age")
    for each in data, *again:
        assert each.schema == data.schema
        assert_array_equal(rows(each), factor * COUNTS)


def test_what_anndata_cannot_give(cells):
    with pytest.raises(dgd.DataError, match="Did you mean 'layers/csr'"):
        dgd.open_dataset(cells, features="layers/crs")
    for roles in {"features": ["age", "layers/csr"]}, {"target": "layers/csr/CD4"}:
        with pytest.raises(dgd.DataError, match="is sparse"):
            dgd.open_dataset(cells, **roles)


LAYOUTS = {
    "plain": {"x": {"chunks": (25, 2)}},
    "shards": {"x": {"chunks": (5, 1), "shards": (40, 2)}},
    "blosc": {"x": {"chunks": (25, 2), "compressors": codecs.BloscCodec()}},
    "v2": {"x": {"chunks": (25, 2)}, "zarr_format": 2},
}


def zipped(folder, top="", compression=zipfile.ZIP_STORED):
    path = folder.with_name("a.zarr.zip")
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in folder.rglob("*"):
            archive.write(file, f"{top}{file.relative_to(folder)}")
    return path


def assert_reads_x(source):
    assert_array_equal(features(source), X)
    with source.features[0].reader(Reading()) as part:
        assert_array_equal(part(range(27, 33)), X[27:33])
    assert source.identity() == source.identity()
    assert not source.changed()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("top", "compression"), [("", zipfile.ZIP_STORED), ("a.zarr/", zipfile.ZIP_DEFLATED)]
)
def test_a_zipped_group(tmp_path, layout, top, compression):
    assert_reads_x(table(zipped(store(tmp_path / "d", X, Y, **LAYOUTS[layout]), top, compression)))


def test_a_large_zipped_chunk_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr("dgd.formats.zarr.plain._WHOLE_REMOTE", 64)
    x = {"chunks": (60, 2), "compressors": None}
    assert_reads_x(table(zipped(store(tmp_path / "d", X, Y, x))))


def test_a_zip_that_is_replaced_or_damaged(tmp_path):
    x = {"chunks": (60, 2), "compressors": None}
    source = table(zipped(store(tmp_path / "d", X, Y, x)))
    identity, path = source.identity(), zipped(store(tmp_path / "d", X + 1, Y, x), "moved/")
    assert_array_equal(features(source.refreshed()), X + 1)
    assert source.refreshed().identity() != identity
    path.write_bytes(path.read_bytes().replace((X + 1).tobytes(), X.tobytes()))
    with pytest.raises(dgd.DataError, match="CRC"):
        features(table(path))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(dgd.DataError, match="as a zip file"):
        table(path)
    with pytest.raises(dgd.DataError, match="one zarr group"):
        table(zipped(tmp_path / "d", "too/deep/"))


def test_a_zipped_group_on_s3(s3, tmp_path):
    path = zipped(store(tmp_path / "d", X, Y, **LAYOUTS["shards"]))
    fsspec.filesystem("s3", **s3).pipe("test/a.zarr.zip", path.read_bytes())
    assert_reads_x(table("s3://test/a.zarr.zip", s3))


class WithoutIndex(SimpleHTTPRequestHandler):
    """Serves neither listings nor ranges. A file NAME.busy makes NAME fail."""

    def list_directory(self, path):
        self.send_error(404)

    def send_head(self):
        if Location.of(self.translate_path(self.path) + ".busy").exists():
            return self.send_error(503)
        return super().send_head()

    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(WithoutIndex, directory=folder)) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_group_over_http(tmp_path, layout):
    store(tmp_path / "d", X, Y, **LAYOUTS[layout])
    with served(tmp_path) as url:
        assert_reads_x(table(f"{url}/d"))
        with pytest.raises(FileNotFoundError, match="Check the path"):
            table(f"{url}/typo")


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_gives_only_names(tmp_path, version):
    frame = xr.Dataset({"table": (("row", "name"), X)}, {"name": ["a", "b"]})
    frame.isel(row=slice(9)).to_zarr(tmp_path / "d", zarr_format=version, consolidated=True)
    frame.to_zarr(tmp_path / "longer", zarr_format=version, consolidated=False)
    shutil.copytree(tmp_path / "longer/table", tmp_path / "d/table", dirs_exist_ok=True)
    with served(tmp_path) as url:
        assert_reads_x(table(f"{url}/d", features=["a", "b"]))
        with pytest.raises(dgd.DataError, match="consolidated metadata"):
            table(f"{url}/longer", features=["a"])


@pytest.mark.parametrize("layout", ["plain", "blosc"])
@pytest.mark.slow
def test_a_failing_server_is_not_a_missing_chunk(tmp_path, layout):
    (store(tmp_path / "d", X, Y, **LAYOUTS[layout]) / "X/c/0/0.busy").touch()
    with served(tmp_path) as url, pytest.raises(Exception, match="503"):
        features(open_group(Location.of(f"{url}/d"), Roles(), True))
