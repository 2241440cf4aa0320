"""Every file format is read from S3 and written to it."""

import gzip
import io

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
import zstandard
from cases import case_b, rows_of
from sklearn.datasets import dump_svmlight_file

import dgd
from dgd.formats.files.file import File
from dgd.storage.location import Location

X, Y = case_b()
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
CSV = FRAME.to_csv(index=False).encode()


@pytest.fixture
def bucket(s3):
    return fsspec.filesystem("s3", **s3)


def svmlight():
    dump_svmlight_file(X, Y, buffer := io.BytesIO())
    return buffer.getvalue()


FILES = {
    "a.csv": CSV,
    "a.txt": CSV,
    "a.csv.gz": gzip.compress(CSV),
    "a.csv.zst": zstandard.compress(CSV),
    "a.parquet": FRAME.to_parquet(row_group_size=25),
    "a.svm": svmlight(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_ingested_once(s3, bucket, name):
    bucket.pipe(f"test/in/{name}", FILES[name])
    data = dgd.open_dataset(f"s3://test/in/{name}", target="y", storage_options=s3)
    stored = data.to_zarr(f"s3://test/out/{name}.zarr", storage_options=s3)
    np.testing.assert_array_equal(rows_of(stored)[1], Y)
    assert dgd.LinearRegression().fit(stored).coef_ == pytest.approx([2, -1])
    with pytest.raises(dgd.DataError, match="already holds"):
        data.to_zarr(f"s3://test/out/{name}.zarr", mode="a", storage_options=s3)


@pytest.mark.parametrize("path", ["s3://test/lake", "s3://test/lake/", "s3://test/lake/*/*.pq"])
def test_a_partitioned_folder(s3, bucket, path, tmp_path):
    for a, part in FRAME.groupby("a"):
        bucket.pipe(f"test/lake/a={a:g}/part.pq", part.drop(columns="a").to_parquet(index=False))
    stored = dgd.open_dataset(path, target="y", storage_options=s3).to_zarr(tmp_path / "d")
    model = dgd.LinearRegression().fit(stored)
    assert (model.term_names_, model.coef_) == (["b", "a"], pytest.approx([-1, 2]))


def test_a_large_file_has_the_digest_of_its_local_copy(s3, bucket, tmp_path):
    content = np.random.default_rng(0).bytes(700_000)  # three windows
    bucket.pipe("test/large.csv", content)
    (tmp_path / "large.csv").write_bytes(content)
    remote, local = Location.of("s3://test/large.csv", s3), Location.of(tmp_path / "large.csv")
    assert File(remote).digest() == File(local).digest()
    assert File(remote).sampled_digests() == File(local).sampled_digests()


@pytest.mark.parametrize("name", sorted(set(FILES) - {"a.parquet"}))
def test_text_is_hashed_as_it_is_parsed(s3, bucket, name, tmp_path, monkeypatch):
    bucket.pipe(f"test/in/{name}", FILES[name])
    (tmp_path / name).write_bytes(FILES[name])
    with monkeypatch.context() as patch:
        patch.delattr(File, "digest")
        data = dgd.open_dataset(f"s3://test/in/{name}", target="y", storage_options=s3)
        data.to_zarr(tmp_path / "d")
    with pytest.raises(dgd.DataError, match="already holds"):
        dgd.open_dataset(tmp_path / name, target="y").to_zarr(tmp_path / "d", mode="a")


@pytest.mark.parametrize("name", ["p.csv", "p.csv.gz", "p.parquet", "p.zarr"])
def test_predictions(s3, bucket, name, tmp_path):
    bucket.pipe("test/new.csv", CSV)
    data = dgd.open_dataset("s3://test/new.csv", target="y", storage_options=s3)
    model = dgd.LinearRegression().fit(data)
    model.write_predictions(data, f"s3://test/{name}", keep=["a"], storage_options=s3)
    bucket.get(f"test/{name}", str(copy := tmp_path / name), recursive=name == "p.zarr")
    if name == "p.zarr":
        found = zarr.open_array(copy / "prediction", mode="r")[:]
    else:
        found = (pd.read_parquet if name == "p.parquet" else pd.read_csv)(copy).prediction
    np.testing.assert_allclose(found, Y, atol=1e-12)
