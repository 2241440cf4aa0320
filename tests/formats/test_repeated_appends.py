"""A store refuses rows of a file that it holds already, and no others."""

import json
import shutil
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from cases import rows_of

import dgd
from dgd.formats.files.csv_file import CsvFile
from dgd.formats.files.file import File
from dgd.formats.zarr.ledger import Run
from dgd.formats.zarr.writer import Destination

pytest_plugins = ["houses"]  # for its fixtures


def write(name, first=0, n=40):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("x,y\n" + "".join(f"{i},{2 * i}\n" for i in range(first, first + n)))


@pytest.fixture(autouse=True)
def months(folder):
    write("jan.csv")
    write("feb.csv", 100)
    shutil.copy("jan.csv", "copy.csv")


def opened(path, **options):
    return dgd.open_dataset(path, target="y", features="x", **options)


def append(data, store="s"):
    data = data if isinstance(data, dgd.Dataset) else opened(data)
    return data.to_zarr(store, mode="a").n_samples


def attributes(store="s"):
    return json.loads(Path(store, "zarr.json").read_text())["attributes"]


def refused(data, name, store="s"):
    before = attributes(store), rows_of(dgd.open_dataset(store))[1].tolist()
    with pytest.raises(dgd.DataError, match=f"already holds rows of '[^']*{name}'.*leave that"):
        append(data, store)
    assert (attributes(store), rows_of(dgd.open_dataset(store))[1].tolist()) == before


def test_a_copy_in_the_same_call_is_not_appended():
    for expected in None, 40:
        with pytest.raises(dgd.DataError, match=r"is a copy of .*jan\.csv.*leave one"):
            append(["jan.csv", "copy.csv"])
        assert (dgd.open_dataset("s").n_samples if Path("s").exists() else None) == expected
        opened("feb.csv").to_zarr("s", mode="w")


def test_a_new_store_takes_copies_with_a_warning():
    with pytest.warns(UserWarning, match=r"copy\.csv is a copy of .*jan\.csv"):
        assert opened(["jan.csv", "copy.csv"]).to_zarr("s").n_samples == 80
    assert append(dgd.open_dataset("s"), "t") == 80


def test_files_without_rows_are_neither_recorded_nor_refused():
    write("none.csv", n=0)
    write("nothing.csv", n=0)
    append(["jan.csv", "none.csv", "nothing.csv"])
    assert append(["feb.csv", "none.csv"]) == 80
    assert [file["name"] for file in attributes()["dgd_sources"]["files"]] == ["jan.csv", "feb.csv"]


@pytest.mark.parametrize("store", ["s", "t"])
def test_the_record_follows_the_rows_through_a_rewrite(store, small_blocks):
    append(dgd.Dataset(pd.DataFrame({"x": [-1.0]}), [0]))
    append(opened(["jan.csv", "feb.csv"]).where("x != 3"))
    append(dgd.Dataset(pd.DataFrame({"x": [-1.0]}), [0]))
    dgd.open_dataset("s").dropna().where("x < 30 and x != 7").to_zarr(store, mode="w")
    refused("jan.csv", "jan.csv", store)
    refused(opened("jan.csv").where("x == 8"), "jan.csv", store)
    assert append("feb.csv", store) == 70
    assert append(opened("jan.csv").where("x >= 30 or x in (3, 7)"), store) == 82


def test_a_replaced_store_forgets_its_files():
    append("jan.csv")
    opened("feb.csv").to_zarr("s", mode="w")
    assert append("jan.csv") == 80


@pytest.mark.parametrize(
    "anywhere", ["threads", pytest.param("cluster", marks=pytest.mark.slow)], indirect=True
)
def test_records_are_joined_when_a_store_is_appended(anywhere):
    append("jan.csv")
    append("feb.csv", "t")
    assert append(dgd.open_dataset("t").where("x != 105")) == 79
    refused("jan.csv", "jan.csv")
    refused("feb.csv", "feb.csv")
    refused(dgd.open_dataset("t"), "feb.csv")
    assert append(dgd.open_dataset("t").where("x == 105")) == 80


def test_a_store_takes_its_own_rows_again():
    append("jan.csv")
    assert append(dgd.open_dataset("s").where("x < 5")) == 45
    assert append("feb.csv") == 85
    dgd.open_dataset("s").split(45, shuffle=False)[1].to_zarr("s", mode="w")
    refused("jan.csv", "jan.csv")


def test_a_file_that_differs_anywhere_is_new(monkeypatch):
    monkeypatch.setattr("dgd.formats.files.file._WINDOW_BYTES", 1)
    monkeypatch.setattr("dgd.formats.files.file._WINDOWS", 2)
    monkeypatch.setattr("dgd.formats.files.file._HASHED_BYTES", 16)
    Path("copy.csv").write_text(Path("jan.csv").read_text().replace("20,40", "20,41"))
    assert (append("jan.csv"), append("copy.csv")) == (40, 80)


def test_parquet_files_with_the_same_footer_differ():
    for name, x in ("a.pq", [0, 1, 2, 3]), ("b.pq", [0, 2, 1, 3]):
        pd.DataFrame({"x": x, "y": 1}).to_parquet(name, compression=None)
    assert (append("a.pq"), append("b.pq")) == (4, 8)
    refused("b.pq", "b.pq")


def test_a_member_of_an_archive_is_its_unpacked_copy():
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("jan.csv")
    append("jan.csv")
    refused("a.zip", "a.zip/jan.csv")


def test_a_file_that_is_replaced_before_it_is_hashed_is_an_error(monkeypatch):
    monkeypatch.setattr(File, "digest", lambda *_: write("jan.csv", n=50) or "")
    with pytest.raises(dgd.DataError, match="rewritten while"):
        append("jan.csv")


def test_the_days_of_a_lake_are_appended_once_by_any_path():
    for day in 7, 8, 9:
        write(f"lake/date=2026-03-0{day}/part.csv")  # all the same
    append("lake/date=2026-03-07")
    refused(opened("lake").where("date == 2026-03-07"), "07/part.csv")
    assert append(opened("lake").where("date == 2026-03-08")) == 80
    refused("lake/date=2026-03-08/part.csv", "08/part.csv")
    refused("lake", "07/part.csv")
    refused("jan.csv", "jan.csv")  # a copy that was taken out of its folder
    assert append("lake/date=2026-03-09") == 120
    assert append("lake", "t") == 120


HALVES = {
    "where": lambda data: (data.where("x < 9 or x > 110"), data.where("x >= 9 and x <= 110")),
    "random": lambda data: data.split(0.5, random_state=0),
    "last": lambda data: data.split(0.3, shuffle=False),
}


@pytest.mark.parametrize("parsed", [False, True])
@pytest.mark.parametrize("halves", HALVES)
def test_only_a_real_overlap_is_refused(halves, parsed, small_pieces, small_blocks):
    data = opened(["jan.csv", "feb.csv"])
    assert not parsed or data.n_samples == 80
    first, second = HALVES[halves](data)
    append(first)
    refused(data.where("x < 100"), "jan.csv")
    assert append(second) == 80
    refused(data.where("x == 139"), "feb.csv")


def test_sparse_files_are_followed_too():
    Path("a.svm").write_text("1 1:2\n2 2:3\n3 1:1\n")
    first, second = dgd.open_dataset("a.svm").split(1, shuffle=False)
    assert (append(first), append(second)) == (2, 3)
    refused(dgd.open_dataset("a.svm"), "a.svm")


def test_a_held_file_is_refused_before_it_is_parsed(monkeypatch):
    append("jan.csv")
    monkeypatch.delattr(CsvFile, "batches")
    refused(["feb.csv", "copy.csv"], "copy.csv")


def test_runs_meet_as_sets_do():
    sets = [[0], [0, 1, 2], [0, 2, 9], [1, 3, 8], [3, 4, 5], [4, 6], [9, 10]]
    for a, b in product(sets, sets):
        assert Run.of(np.array(a)).meets(Run.of(np.array(b))) == bool({*a} & {*b})


@pytest.fixture
def halves():
    pd.DataFrame({"x": np.arange(150_000), "y": 1}).to_parquet("a.pq")
    return opened("a.pq").split(0.5, random_state=0)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_long_record_has_a_file_that_a_stopped_append_does_not_spoil(halves, monkeypatch):
    append(halves[0])
    assert attributes()["dgd_sources"] == {"path": "X/dgd_sources.json"}
    assert sorted(zarr.open_group("s", mode="r")) == ["X", "y"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Destination, "write_metadata", lambda *_: 1 / 0)
        append(halves[1])
    refused(halves[0], "a.pq")
    assert append(halves[1]) == 150_000


def test_a_lost_record_is_reported(halves):
    append(halves[0])
    Path("s/X/dgd_sources.json").unlink()
    with pytest.warns(UserWarning, match="could be appended again"):
        assert append(halves[1]) == 150_000


def test_the_record_leaves_version_1_as_it_was():
    append("jan.csv")
    assert (attributes()["dgd"]["format_version"], attributes()["dgd"]["files"]) == (1, [])


# As dgd 54f8ff8 recorded ten rows: whole, and under conditions.
WHOLE, LOW, LESS = (
    "6bf55601e97dc895e7d793567b7e99b2",
    "1b795e98121e6190c3703fa89d7740e4",
    "d7d133c7bd758dbcf7fdfa41e6201d7c",
)


def earlier_store(digest):
    write("a.csv", n=10)
    append("a.csv")
    group = zarr.open_group("s", mode="r+")
    group.attrs.put({"dgd": group.attrs["dgd"] | {"files": [digest]}})


def test_a_file_in_a_store_of_version_1_is_still_known():
    earlier_store(WHOLE)
    write("lake/k=1/a.csv", n=10)
    assert append("feb.csv") == 50
    dgd.open_dataset("s").dropna().to_zarr("s", mode="w")
    for data in "a.csv", opened("a.csv").where("x > 2"), opened("lake").where("k == 1"):
        refused(data, "a.csv")
    assert append(opened(["a.csv", "jan.csv"]).where("x >= 30")) == 60


@pytest.mark.parametrize(("digest", "condition"), [(LOW, "x < 5"), (LESS, "x < y")])
def test_so_is_one_under_the_same_condition(digest, condition):
    earlier_store(digest)
    refused(opened("a.csv").where(condition), "a.csv")
    assert append(opened("a.csv").where(f"not ({condition})")) > 10
