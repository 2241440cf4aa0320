"""Stores in any layout read correctly, and damage is named."""

import json
import os

import dask.array as da
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from cases import SOLVERS, assert_b, case_b, fit, noisy, rows_of, store
from hypothesis import given
from hypothesis import strategies as st
from zarr import codecs

import dgd

X, Y = case_b()
RAW = {"compressors": None}
LAYOUTS = {
    "other chunks": {"x": {"chunks": (7, 2)}, "target": {"chunks": (11,)}},
    "by column": {"x": {"chunks": (25, 1)}},
    "by row": {"x": {"chunks": (1, 2), **RAW}, "target": {"chunks": (1,), **RAW}},
    "shards": {"x": {"chunks": (5, 1), "shards": (20, 2)}},
    "blosc": {"x": {"chunks": (7, 2), "compressors": codecs.BloscCodec()}},
    "transposed": {"x": {"chunks": (7, 2), "filters": codecs.TransposeCodec(order=(1, 0))}},
    "big-endian": {"x": {"chunks": (7, 2), "serializer": codecs.BytesCodec(endian="big")}},
    "checksum": {
        "x": {"chunks": (7, 2), "compressors": [codecs.ZstdCodec(), codecs.Crc32cCodec()]}
    },
    "v2": {"x": {"chunks": (7, 2), "dtype": ">i2"}, "zarr_format": 2},
    "v2 column-major": {"x": {"chunks": (7, 2), "order": "F"}, "zarr_format": 2},
    "v2 delta": {"x": {"chunks": (7, 2), "filters": numcodecs.Delta("f8")}, "zarr_format": 2},
}


def first_chunk(path, array="X"):
    files = (file for file in (path / array).rglob("*") if file.is_file())
    return min(file for file in files if not file.name.startswith((".", "zarr.json")))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    assert_b(fit("normal", dgd.open_dataset(store(tmp_path / "d", X, Y, **LAYOUTS[layout]))))


@pytest.mark.parametrize(("layout", "solver"), [("other chunks", "sgd"), ("shards", "minibatch")])
def test_both_readers_serve_many_shuffled_passes(tmp_path, layout, solver):
    assert_b(fit(solver, dgd.open_dataset(store(tmp_path / "d", X, Y, **LAYOUTS[layout]))))


@pytest.mark.parametrize("layout", ["other chunks", "shards", "v2 delta"])
def test_layouts_on_a_cluster(client, tmp_path, layout):
    assert_b(fit("gd", dgd.open_dataset(store(tmp_path / "d", X, Y, **LAYOUTS[layout]))))


@pytest.mark.slow
@given(
    chunks=st.tuples(st.integers(1, 70), st.integers(1, 6)),
    y_rows=st.integers(1, 70),
    dtype=st.sampled_from(["?", "u1", "i4", "u8", "f2", "f4", ">f8"]),
    compressors=st.sampled_from([None, "auto"]),
    version=st.sampled_from([2, 3]),
)
def test_the_fast_reader_agrees_with_zarr(
    small_blocks, tmp_path, chunks, y_rows, dtype, compressors, version
):
    values, y = noisy(61, 5)
    x = {"chunks": chunks, "compressors": compressors}
    target = {"chunks": (y_rows,), "compressors": compressors}
    path = store(tmp_path / "d", abs(values * 9).astype(dtype), y, x, target, version)
    found = rows_of(dgd.open_dataset(path))
    np.testing.assert_array_equal(found[0], zarr.open_array(path / "X", mode="r")[:])
    np.testing.assert_array_equal(found[1], y)


def test_arrays_from_other_writers(reference_data):
    folder = reference_data / "zarr-public"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        array = zarr.open_array(folder / name, mode="r")
        data = (
            dgd.Dataset(array) if array.ndim == 2 else dgd.Dataset(np.ones((array.size, 1)), array)
        )
        np.testing.assert_array_equal(rows_of(data)[2 - array.ndim], expected["values"], name)


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="needs a newer zarr")
def test_rectilinear_chunks(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        path = store(tmp_path / "d", X, Y, {"chunks": [[5, 40, 15], [2]]})
    assert_b(fit("normal", dgd.open_dataset(path)))


@pytest.mark.parametrize(
    ("anywhere", "compressors"),
    [("threads", None), ("cluster", "auto"), ("threads", codecs.GzipCodec())],
    indirect=["anywhere"],
)
def test_chunks_left_out_by_their_writer(anywhere, tmp_path, compressors):
    x = {"chunks": (1, 2), "compressors": compressors}
    path = store(tmp_path / "d", X, Y, x, every_chunk=False)
    for data in dgd.open_dataset(path), dgd.Dataset(da.from_zarr(path / "X"), Y):
        with pytest.raises(dgd.DataError, match=r'c/0/0 .*missing_chunks="fill"'):
            fit("normal", data)
    assert_b(fit("normal", dgd.open_dataset(path, missing_chunks="fill")))


@pytest.mark.parametrize("damage", ["delete", "cut", "empty"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_chunk_is_named(tmp_path, layout, damage):
    path = store(tmp_path / "d", X, Y, **LAYOUTS[layout])
    chunk = first_chunk(path)
    if damage == "delete":
        chunk.unlink()
    else:
        os.truncate(chunk, chunk.stat().st_size // 2 if damage == "cut" else 0)
    with pytest.raises(dgd.DataError, match=f"Chunk {chunk.relative_to(path / 'X')} of .*/X"):
        fit("normal", dgd.open_dataset(path))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("array", ["X", "y"])
def test_any_flipped_bit_is_found(tmp_path, array, compress):
    path = tmp_path / "d"
    data = dgd.Dataset(X[:5], Y[:5]).to_zarr(path, chunk_rows=7, compress=compress)
    chunk = first_chunk(path, array)
    content = chunk.read_bytes()
    for at in range(len(content)):
        chunk.write_bytes(content[:at] + bytes([content[at] ^ 64]) + content[at + 1 :])
        with pytest.raises(dgd.DataError, match=f"Chunk {chunk.name} "):
            fit(SOLVERS[at % 4], data)


def test_a_mistyped_path_creates_nothing(tmp_path):
    with pytest.raises(FileNotFoundError, match="Check the path"):
        dgd.open_dataset(tmp_path / "typo.zarr")
    with pytest.raises(dgd.DataError, match="not a zarr group"):
        dgd.open_dataset(tmp_path)
    assert not list(tmp_path.iterdir())


def test_bad_groups(tmp_path):
    path = store(tmp_path / "d", X, Y[:59])
    with pytest.raises(dgd.DataError, match="X has 60 rows but y has 59"):
        dgd.open_dataset(path)
    with pytest.raises(dgd.DataError, match="Did you mean 'y'"):
        dgd.open_dataset(path, target="yy")
    with pytest.raises(dgd.DataError, match="single zarr array"):
        dgd.open_dataset(path / "X")
    (path / "X/zarr.json").write_text("{")
    with pytest.raises(dgd.DataError, match="metadata"):
        dgd.open_dataset(path)


def test_a_pickle_codec_is_never_run(tmp_path):
    path = store(tmp_path / "d", X, Y, zarr_format=2)
    metadata = json.loads((path / "X/.zarray").read_text())
    (path / "X/.zarray").write_text(json.dumps({**metadata, "compressor": {"id": "pickle"}}))
    with pytest.raises(dgd.DataError, match="pickle"):
        dgd.open_dataset(path)


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [((10, 10**9), (1, 10**6), "columns|limit"), ((10**9, 10), (10**9, 10), "limit")],
)
def test_stores_past_the_limits_are_refused_at_once(tmp_path, shape, chunks, message):
    array = zarr.create_array(
        tmp_path / "X", shape=shape, chunks=chunks, dtype="f8", compressors=codecs.GzipCodec()
    )
    with pytest.raises(dgd.DataError, match=message):
        dgd.Dataset(array)


def test_a_relative_path_reaches_workers_in_another_folder(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("d", X, Y, **LAYOUTS["shards"])
    assert_b(fit("normal", dgd.open_dataset("d")))
    assert_b(fit("normal", zarr.open_array("d/X"), zarr.open_array("d/y")))


def test_a_rewritten_store_gives_the_new_answer(anywhere, tmp_path):
    data = dgd.open_dataset(store(tmp_path / "d", X, Y, {"chunks": (7, 2)}))
    assert_b(fit("gd", data))
    store(tmp_path / "d", X[:50], 2 * Y[:50], {"chunks": (9, 1)})
    np.testing.assert_allclose(fit("gd", data).coef_, [4, -2])


def test_a_store_rewritten_during_a_fit_is_noticed(tmp_path):
    def rewrite(X, y):
        dgd.Dataset(X, -y).to_zarr(tmp_path / "d", mode="w")
        return np.ones(len(X), bool)

    with pytest.raises(dgd.DataError, match="rewritten"):
        fit("normal", dgd.Dataset(X, Y).to_zarr(tmp_path / "d").filter(rewrite))


def test_a_store_in_memory(client):
    group = zarr.group()
    assert_b(fit("gd", group.create_array("X", data=X), group.create_array("y", data=Y)))
    assert_b(fit("gd", dgd.Dataset(X, Y).to_zarr("memory://in-memory.zarr", chunk_rows=7)))


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_packing_and_coordinates(tmp_path, version):
    a = X[:, 0].copy()
    a[3] = np.nan
    frame = xr.Dataset({"a": ("b", a), "c": ("b", a), "out": ("b", Y)}, {"b": X[:, 1]})
    encoding = {
        "a": {"dtype": "i2", "scale_factor": 0.25, "add_offset": 100, "_FillValue": -999},
        "c": {"dtype": "f4", "_FillValue": -9999.1},
    }
    frame.to_zarr(tmp_path / "d", encoding=encoding, zarr_format=version, consolidated=False)
    for packed in "a", "c":
        data = dgd.open_dataset(tmp_path / "d", features=[packed, "b"], target="out")
        with pytest.raises(dgd.DataError, match=rf"row 3, column 0 \('{packed}'\)"):
            fit("normal", data)
        assert_b(fit("normal", data.dropna()))


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("dimensions", [("row", "name"), ("name", "row")])
def test_xarray_column_labels(tmp_path, dimensions):
    table = xr.DataArray(X[:, ::-1], {"name": ["b", "a"]}, ("row", "name")).transpose(*dimensions)
    xr.Dataset({"X": table, "y": ("row", Y)}).to_zarr(tmp_path / "d", consolidated=False)
    assert dgd.open_dataset(tmp_path / "d").feature_names == ["b", "a"]
    assert_b(fit("normal", dgd.open_dataset(tmp_path / "d", features=["a", "b"])))


def test_a_gridded_xarray_store(small_blocks, tmp_path):
    grid = xr.Dataset(coords={"time": np.arange(9.0), "lat": [10.0, 20, 40], "lon": [1.0, 2]})
    grid["rain"] = ("lon", "time", "lat"), np.random.default_rng(0).random((2, 9, 3))
    grid["heat"] = (1 + 2 * grid.time - grid.lat + 5 * grid.rain).transpose("time", "lat", "lon")
    grid.chunk(time=2).to_zarr(tmp_path / "d", consolidated=False)
    data = dgd.open_dataset(tmp_path / "d", features=["lat", "time", "rain"], target="heat")
    assert data.n_samples == 54
    np.testing.assert_allclose(fit("normal", data).coef_, [-1, 2, 5])
