import bz2
import datetime
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import deltalake
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from fsspec.implementations.memory import MemoryFileSystem

import dgd
from dgd.formats.files.file import File, explaining_errors
from dgd.formats.files.listing import find_files
from dgd.storage.location import Location

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CSV = b"x,y\n1,2\n2,4\n3,7\n"
TABLE = pa.table({"x": [1.0, 2, 3], "y": [2.0, 4, 7]})
pq.write_table(TABLE, _buffer := io.BytesIO())
PARQUET = _buffer.getvalue()
CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstandard.compress,
    "lz4": partial(pa.compress, codec="lz4", asbytes=True),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def http(tmp_path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def found(path, options=None):
    return find_files(path, options)


def names(path, options=None):
    return [file.name for file in found(path, options)]


def rows(path, options=None):
    return dgd.open_dataset(path, target="y", features="x", storage_options=options).n_samples


def test_a_zip_is_all_of_its_members():
    members = {"k=1/p10.csv": CSV, "k=1/p2.csv.gz": gzip.compress(CSV), "k=2/p.parquet": PARQUET}
    others = {
        "__MACOSX/k=1/._p.csv": b"\0",
        ".DS_Store": b"\0",
        "README.txt": b"a, b",
        "e.csv": b"",
    }
    write({"day=3/a.zip": zipped(members | others)})
    files = pickle.loads(pickle.dumps(found("day=3/a.zip")))
    assert [file.name for file in files] == ["p2.csv.gz", "p10.csv", "p.parquet"]
    assert (files[2].partition, files[2].inherited) == ({"day": "3", "k": "2"}, {"day"})
    assert not any(file.is_plain for file in files)
    assert rows("day=3/a.zip") == rows("day=3") == 9
    with files[1].open() as stream:
        assert (stream.readline(2), stream.seek(0), stream.read(99)) == (b"x,", 0, CSV)


def test_members_are_read_from_the_archive_as_it_is_now():
    write({"a.zip": zipped({"a.csv": CSV, "b.csv": CSV})})
    first, second = found("a.zip")
    assert second.head() == CSV
    write({"a.zip": zipped({"b.csv": CSV * 2})})
    assert second.head() == CSV * 2
    with pytest.raises(FileNotFoundError, match="is gone"):
        first.head()


def test_a_member_is_known_by_its_content():
    write({"a.zip": zipped({"a.csv": CSV, "b.csv": CSV * 2}), "a.csv": CSV})
    write({"one.zip": zipped({"file": CSV})})
    first, second = found("a.zip")
    assert first.digest() == found("a.csv")[0].digest() != second.digest()
    assert found("one.zip")[0].digest() == first.digest()
    assert found("one.zip")[0].sampled_digests() == File(Location.of("one.zip")).sampled_digests()


@pytest.mark.parametrize("mark", ["zarr.json", "a.zarr/.zgroup"])
def test_a_zipped_zarr_group_is_no_list_of_files(mark):
    write({"a.zarr.zip": zipped({mark: b"{}", str(Path(mark).with_name("0")): CSV})})
    assert found("a.zarr.zip") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped({"a.csv": CSV})[:-9], "cut short"),
        (zipped({"a.csv": CSV, "b.csv": CSV}).replace(b"b.csv", b"a.csv"), "more than once"),
        (zipped({"t/_delta_log/0.json": b"", "t/a.parquet": PARQUET}), "log of a table"),
        (zipped({"a.xlsx": b"PK"}), "Convert it"),
        (zipped({}), "has no CSV"),
    ],
    ids=["cut", "repeated", "delta", "foreign", "empty"],
)
def test_a_zip_that_cannot_be_read_whole_is_refused(content, message):
    write({"a.zip": content})
    with pytest.raises(dgd.DataError, match=message):
        found("a.zip")


@pytest.mark.parametrize("name", ["a.tar", "a.tgz", "a.csv.tar.gz", "a.csv.gz", "b.csv", "a"])
def test_a_tar_is_refused(name):
    write({"a.csv": CSV})
    with tarfile.open(name, "w:gz" if name.endswith("gz") else "w") as archive:
        archive.add("a.csv")
    with pytest.raises(dgd.DataError, match=r"tar archive\. Unpack"):
        rows(name)


@pytest.mark.parametrize("path", ["lake", "lake/*", "lake/*/*.csv", "lake/**/*.csv"])
def test_linked_folders_are_followed_without_looping(path, tmp_path):
    write({"lake/year=2024/a.csv": CSV, "old/a.csv": CSV})
    Path("lake/year=2023").symlink_to(tmp_path / "old")
    Path("old/back").symlink_to(tmp_path / "lake")
    Path("lake/up").symlink_to("..")
    assert [file.partition["year"] for file in found(path)] == ["2023", "2024"]
    assert rows(path) == 6


def test_a_file_that_is_reached_twice_or_not_at_all_is_an_error():
    write({"lake/day=1/a.csv": CSV})
    Path("lake/latest").symlink_to("day=1")
    with pytest.raises(dgd.DataError, match=r"more than once, also as .*latest"):
        found("lake")
    Path("lake/day=2").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match="day=2"):
        found("lake/day=*")


@pytest.mark.parametrize(
    "files",
    [
        {"000000_0": PARQUET, "000001_0": PARQUET},
        {"0.part": CSV, "1.part": CSV},
        {"000000_0": PARQUET, "part-0.parquet": PARQUET},
        {"000000_0.gz": gzip.compress(CSV), "license.csv": CSV},
        {"a.txt": CSV, "b.txt": CSV},
        {"a.parquet.gz": PARQUET, "b.parquet.gz": gzip.compress(PARQUET)},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("path", ["d", "d/*"])
def test_content_decides_and_marks_are_passed_over(files, path):
    notes = ["README", "README.txt", "LICENSE", "a.md", "_SUCCESS", ".0.crc", "_temporary/a.csv"]
    empty = {"0.csv": b"", "000009_0": b"", "00.csv.gz": gzip.compress(b"")}
    write({f"d/{k}": v for k, v in (files | dict.fromkeys(notes, b"a, b") | empty).items()})
    assert names(path) == list(files)
    assert rows(path) == 6


@pytest.mark.parametrize(
    "name", ["b.txt", "b.json", "b.xlsx", "b.tar", "a.csv.bak", "a.csv.1", "_b.csv", "c", "d.bin"]
)
def test_what_is_left_out_is_named(name):
    write({"d/a.csv": CSV, f"d/{name}": {"c": b"Some words", "d.bin": b"\0,\0"}.get(name, CSV)})
    with pytest.warns(UserWarning, match=f"leaves out '.*d/{name}'") as said:
        assert rows("d") == 3
    assert said[0].filename == __file__


def test_a_glob_reads_the_ending_that_it_names():
    write({"d/a.bak": CSV, "d/._a.bak": b"\0", "d/_b.csv": CSV})
    assert (names("d/*.bak"), names("d/_*.csv")) == (["a.bak"], ["_b.csv"])


def test_a_store_or_a_copy_in_the_folder_is_named():
    write({"d/a.csv": CSV, "d/s/zarr.json": b"{}", "d/s/X/zarr.json": b"{}", "d/s/X/c/0": CSV})
    with pytest.warns(UserWarning, match="leaves out '[^']*d/s', which"):
        assert names("d") == ["a.csv"]
    write({"e/a.csv": CSV, "e/b.zip": zipped({"a.csv": CSV})})
    with pytest.warns(UserWarning, match="count twice"):
        found("e")


def test_a_folder_of_other_formats_is_refused_by_name():
    write({"d/000000_0": b"ORC\0\0"})
    with pytest.raises(dgd.DataError, match="000000_0"):
        found("d")


@pytest.mark.parametrize("ending", [".parquet", ""])
def test_requests_do_not_grow_with_the_files(ending):
    class Counting(MemoryFileSystem):
        protocol, store, pseudo_dirs, calls = "counting", {}, [""], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("counting://"))

    def counted(method):
        return lambda *args, **kwargs: (Counting.calls.append(1), method(*args, **kwargs))[1]

    for name in "info", "ls", "cat_file", "open":
        setattr(Counting, name, counted(getattr(MemoryFileSystem, name)))
    fsspec.register_implementation("counting", Counting, clobber=True)
    Counting().pipe({f"/lake/k={i % 2}/{i:06}_0{ending}": PARQUET for i in range(500)})
    for path in "counting://lake", "counting://lake/*/0*":
        Counting.calls.clear()
        assert sum(file.size for file in found(path)) == 500 * len(PARQUET)
        assert len(Counting.calls) < 40


@pytest.mark.parametrize(
    ("path", "inherited"),
    [
        ("lr=0.1/lake", set()),
        ("lr=0.1/lake/r=eu/date=2026-03-07", {"r", "date"}),
        ("lr=0.1/lake/r=eu/date=2026-03-07/a.csv", {"r", "date"}),
        (["lr=0.1/lake/r=eu/date=2026-03-07/a.csv"], {"r", "date"}),
        ("lr=0.1/lake/r=eu/date=2026-03-07/*.csv", {"r", "date"}),
        ("lr=0.1/lake/r=eu/date=*/*.csv", {"r"}),
    ],
)
def test_folders_directly_above_give_columns(path, inherited):
    write({"lr=0.1/lake/r=eu/date=2026-03-07/a.csv": CSV})
    [file] = found(path)
    assert (file.partition, file.inherited) == ({"r": "eu", "date": "2026-03-07"}, inherited)
    assert dgd.open_dataset(path, target="y", features="x", keep="date").n_samples == 3


def test_a_partition_is_part_of_a_sampled_digest_at_each_depth():
    write({"k=1/a.csv": CSV, "a.csv": CSV})
    with_partition, without = found("k=*")[0].sampled_digests()
    assert found("a.csv")[0].sampled_digests() == [without] != [with_partition]


@pytest.mark.parametrize("ending", CODECS)
def test_compressed_files_are_read_whole_or_refused(ending):
    first, second = CODECS[ending](CSV), CODECS[ending](b"4,9\n" * 50)
    write({(name := f"a.csv.{ending}"): first + second})
    assert rows(name) == 53
    for cut in 1, 5, len(second) - 3, len(second) + 5:
        write({name: (first + second)[:-cut]})
        with pytest.raises(dgd.DataError, match="cut short"):
            [file] = found(name)
            with explaining_errors(file), file.open() as stream:
                stream.read(2**20)


@pytest.mark.parametrize("path", ["a.csv", "memory://listing/a.csv"])
def test_the_stamp_follows_the_file(path):
    (location := Location.of(path)).write_bytes(CSV)
    [file] = found(path)
    before = file.stamp()
    assert (file.size, file.is_plain, file.stamp()) == (len(CSV), True, before)
    location.fs.pipe_file(location.path, CSV.replace(b"7", b"8"))
    if location.is_local:
        os.utime(path, (1, 1))  # the clock may not have ticked
    assert file.stamp() != before
    location.remove()
    assert file.stamp() is None


def test_a_query_is_no_part_of_the_name(http):
    write({"k=1/a.csv.gz": gzip.compress(CSV), "a.parquet": PARQUET})
    url = f"{http}/k=1/a.csv.gz?sig=se/cr=et*.json"
    [file] = found(url)
    assert (str(file), file.suffix, file.partition) == (f"{http}/k=1/a.csv.gz", "csv", {"k": "1"})
    assert rows(url) == rows(f"{http}/a.parquet?sig=secret") == 3
    with pytest.raises(FileNotFoundError) as error:
        found(f"{http}/b.csv?sig=secret")
    assert "secret" not in str(error.value)


def test_folders_over_http(http):
    write({"g/zarr.json": b"{}", "lake/k=1/a.csv": CSV, "lake/k=2/a b.csv": CSV, "plain": CSV})
    assert found(f"{http}/g") is found(f"{http}/g/") is None
    assert [file.partition for file in found(f"{http}/lake")] == [{"k": "1"}, {"k": "2"}]
    assert rows(f"{http}/lake/*/*.csv") == 2 * rows(f"{http}/plain") == 6


def delta(path, **options):
    """Write a table with the partitions "a b/%" and None, whose first files were removed."""
    table = pa.concat_tables(
        TABLE.append_column("k", pa.array([k] * 3, "string")) for k in ("a b/%", None)
    )
    for _ in range(2):
        deltalake.write_deltalake(path, table, partition_by=["k"], mode="overwrite", **options)


def commit(path, *actions):
    version = len(list(Path(path, "_delta_log").glob("*.json")))
    Path(path, f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def logged(path, kind):
    lines = max(Path(path, "_delta_log").glob("*.json")).read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def test_a_delta_table_is_its_live_files(http):
    delta("lake/t")
    files = pickle.loads(pickle.dumps(found("lake/t")))
    assert [file.partition for file in files] == [{"k": None}, {"k": "a b/%"}]
    assert files[0].schema.names == ["x", "y", "k"]
    for path in "lake/t", "lake", "lake/*/*/*.parquet", "lake/t/**/*.parquet":
        assert (found(path), rows(path)) == (files, 6)
    folder = Path(files[1].location.parent.path)
    Path("linked").symlink_to(folder)
    for path in folder, f"{folder}/*.parquet", files[1].location.path, "linked":
        assert (found(path)[0].partition, rows(path)) == ({"k": "a b/%"}, 3)
    assert found(folder)[0].inherited == {"k"}
    assert rows(f"{http}/lake/t") == 6
    with pytest.raises(dgd.DataError, match="not among its current files"):
        found(sorted(folder.iterdir()))
    files[1].location.remove()
    with pytest.raises(FileNotFoundError):
        rows("lake/t")


@pytest.mark.parametrize(
    "values",
    [
        ["50%", "a b", "a%20b", "a+b", "x/y", "é=1", "007", "NA", None],
        [True, False],
        [1.5, 2.0],
        [datetime.date(2024, 1, 2), datetime.date(2024, 1, 3)],
        [datetime.datetime(2024, 1, day, 3, 4, 5, 6, datetime.UTC) for day in (2, 3)],
    ],
)
def test_a_delta_partition_has_the_values_that_were_written(values):
    table = pa.table({"k": values, "x": range(len(values))})
    deltalake.write_deltalake("t", table, partition_by=["k"])
    stored, held = (dgd.open_dataset(each, categorical="k") for each in ("t", table))
    assert stored.levels == held.levels
    codes = (data.dropna().to_dask()[0].compute().tolist() for data in (stored, held))
    assert sorted(next(codes)) == sorted(next(codes))


def test_other_files_in_a_delta_table():
    day = pa.array([datetime.date(2026, 3, 7)] * 3)
    deltalake.write_deltalake("t", TABLE.append_column("day", day), partition_by=["day"])
    write({"t/extra/a.csv": CSV})
    assert rows("t/extra") == rows("t/extra/a.csv") == 3
    with pytest.warns(UserWarning, match="a.csv"):
        assert [file.partition for file in found("t")] == [{"day": "2026-03-07"}]
    deltalake.DeltaTable("t").delete()
    with pytest.raises(dgd.DataError, match="no current file"):
        found("t")


def test_delta_features_that_change_rows_are_refused():
    deltalake.write_deltalake("t", TABLE, configuration={"delta.enableDeletionVectors": "true"})
    assert rows("t") == 3
    add, metadata = logged("t", "add"), logged("t", "metaData")
    vector = {"storageType": "u", "pathOrInlineDv": "vBn[lx{q8@P<9BNH/isA", "offset": 1}
    vector |= {"sizeInBytes": 36, "cardinality": 1}
    remove = {"path": add["path"], "dataChange": True}
    commit("t", {"remove": remove}, {"add": add | {"deletionVector": vector}})
    with pytest.raises(dgd.DataError, match=r"deletion vectors.*PURGE"):
        found("t")
    commit("t", {"add": add | {"path": "s3://elsewhere/a.parquet"}})
    with pytest.raises(dgd.DataError, match="outside its folder"):
        found("t")
    commit("t", {"metaData": metadata | {"schemaString": "?"}})
    with pytest.raises(dgd.DataError, match="cannot be read"):
        found("t")
    deltalake.write_deltalake("m", TABLE, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(dgd.DataError, match=r"column mapping.*Export"):
        found("m")


def test_delta_names_its_extra(monkeypatch):
    write({"t/_delta_log/0.json": b"", "t/a.parquet": PARQUET})
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(dgd.DataError, match=r"pip install dgd\[delta\]"):
        found("t")


@pytest.mark.slow
def test_a_forked_child_says_why_it_cannot_open_a_delta_table():
    delta("t")
    script = """
import os, signal
from dgd.formats.files.listing import find_files
find_files("t", None)
if os.fork():
    os.wait()
else:
    signal.alarm(20)
    try:
        print("opened", len(find_files("t", None)))
    except RuntimeError as error:
        print(error)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(dgd.__file__).parents[1])}
    said = subprocess.check_output([sys.executable, "-c", script], text=True, env=environment)
    assert "'spawn'" in said or "opened 2" in said


def test_markers_and_a_delta_table_on_s3(s3):
    bucket = fsspec.filesystem("s3", **s3)
    for key in "m", "m/", "m/k=1/", "m/k=1_$folder$", "m/k=1/_SUCCESS", "m/k=1/000000_0":
        body = PARQUET if key.endswith("_0") else b""
        bucket.call_s3("put_object", Bucket="test", Key=f"listing/{key}", Body=body)
    for path in "m", "m/*", "m/k=1/":
        [file] = found(f"s3://test/listing/{path}", s3)
        assert (file.partition, file.size) == ({"k": "1"}, len(PARQUET))
    bucket.pipe("test/listing/a.zip", zipped({"a.csv": CSV, "b.parquet": PARQUET}))
    assert rows("s3://test/listing/a.zip", s3) == 6
    delta("t")
    deltalake.DeltaTable("t").create_checkpoint()
    deltalake.write_deltalake("t", TABLE.append_column("k", [["c"] * 3]), mode="append")
    bucket.pipe({f"test/listing/{p}": p.read_bytes() for p in Path("t").rglob("*") if p.is_file()})
    assert rows("s3://test/listing/t", s3) == 9
    assert len(found("s3://test/listing/t/k=a*", s3)) == 1
    assert len(found("s3://test/listing/t/k=__HIVE_DEFAULT_PARTITION__", s3)) == 1


@pytest.mark.parametrize(
    ("kind", "mark"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/a.properties")]
)
@pytest.mark.parametrize("path", ["l", "l/t", "l/t/data", "l/t/data/*/*", "l/t/data/k=1/a.parquet"])
def test_iceberg_and_hudi_are_refused(kind, mark, path):
    write({f"l/t/{mark}": b"{}", "l/t/data/k=1/a.parquet": PARQUET})
    with pytest.raises(dgd.DataError, match=f"{kind} table.*Export"):
        found(path)


def test_a_spark_stream_is_its_committed_files():
    def batch(*names):
        records = (json.dumps({"path": f"file:///moved/{name}", "action": "add"}) for name in names)
        return "\n".join(["v1", *records]).encode()

    write({f"s/{name}.csv": CSV for name in "abcd"})
    log = {"8": batch("a.csv"), "9.compact": batch("a.csv", "b.csv"), "10": batch("c.csv")}
    write({f"s/_spark_metadata/{name}": content for name, content in log.items()})
    with pytest.warns(UserWarning, match="d.csv"):
        assert rows("s") == 9
