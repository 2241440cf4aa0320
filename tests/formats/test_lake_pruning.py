"""Only what a call needs is read from a lake, and what was left unread never shows."""

import io
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from lakes import COLUMNS, DAYS, clicks, counting, write_lake

import dgd
from dgd import thresholds
from dgd.formats.files import parquet_file
from dgd.formats.files.csv_cuts import find_cut
from dgd.formats.files.file_table import FileTable

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


def fitted(data):
    model = dgd.Ridge().fit(data)
    return model.n_samples_, model.term_names_, model.coef_.round(9).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_one_day_of_eight_reads_a_sixth_at_most(kind):
    condition = "day in ('2026-03-04', '2030-01-01')"
    write_lake("lake", table := clicks(16_000 if kind == "parquet" else 240_000), kind)

    def read(view):
        with counting("lake") as (url, count):
            return fitted(view(dgd.open_dataset(url, **COLUMNS))), count.n_bytes

    (_, everything), (found, one_day) = read(lambda d: d), read(lambda d: d.where(condition))
    assert found == fitted(dgd.open_dataset(table[table.day == "2026-03-04"], **COLUMNS))
    assert one_day <= everything / 6


def test_row_groups_are_pruned_by_their_statistics():
    clicks(80_000).to_parquet(Path("lake").mkdir() or "lake/all.parquet", row_group_size=10_000)
    n_bytes = []
    for condition in "ts >= 2020-01-01", "2026-03-04 <= ts < 2026-03-05":
        with counting("lake") as (url, count):
            n_rows = fitted(dgd.open_dataset(url, **COLUMNS).where(condition))[0]
            n_bytes.append(count.n_bytes)
    assert n_rows == 10_000
    assert n_bytes[1] <= n_bytes[0] / 6


def test_unused_columns_are_not_fetched():
    table = clicks(20_000)
    table["note"] = [np.random.default_rng(i).bytes(200).hex() for i in range(len(table))]
    write_lake("lake", table)
    with counting("lake") as (url, count):
        fitted(dgd.open_dataset(url, **COLUMNS))
    assert count.n_bytes < sum(path.stat().st_size for path in Path("lake").rglob("*.*")) / 5


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_pruning_does_not_show(kind):
    write_lake("lake", table := clicks(4000), kind, row_group_size=100)
    condition = "day >= 2026-03-07 and id < 1152921504606850700"
    lake, frame = (dgd.open_dataset(each, **COLUMNS) for each in ("lake", table))
    views = {
        "random": lambda data: data.where(condition).split(0.3, random_state=1)[1],
        "random first": lambda data: data.split(0.3, random_state=1)[1].where(condition),
        "last": lambda data: data.where(condition).split(100, shuffle=False)[1],
        "persisted": lambda data: data.where(condition).persist().split(0.3, random_state=1)[1],
        "training": lambda data: data.split(test_where=condition)[0],
    }
    for name, view in views.items():
        assert fitted(view(lake)) == fitted(view(frame)), name
    ours, theirs = (each.where(condition) for each in (lake, frame))
    assert ours.levels == theirs.levels
    np.testing.assert_allclose(ours.to_dask()[0], theirs.to_dask()[0])
    assert ours.to_zarr("a.zarr").levels == theirs.to_zarr("b.zarr").levels
    folds = [
        dgd.RidgeCV(alphas=[1, 30, 900], cv=3).fit(each).best_score_ for each in (ours, theirs)
    ]
    assert folds[0] == pytest.approx(folds[1])


def test_a_pruned_append_knows_its_rows():
    clicks(800).to_parquet("a.parquet", row_group_size=100)
    data = dgd.open_dataset("a.parquet", **COLUMNS)
    data.where("ts >= 2026-03-07").to_zarr("s.zarr")
    assert data.where("ts < 2026-03-03").to_zarr("s.zarr", mode="a").n_samples == 400
    with pytest.raises(dgd.DataError, match="already holds rows"):
        data.where("ts >= 2026-03-08").to_zarr("s.zarr", mode="a")


def test_an_error_names_its_row_after_pruned_ones():
    table = clicks(800)
    table.loc[765, "price"] = np.nan
    table.to_parquet("a.parquet", row_group_size=100)
    with pytest.raises(dgd.DataError, match=r"row 765 of .*a\.parquet, column 'price'"):
        fitted(dgd.open_dataset("a.parquet", **COLUMNS).where(f"ts >= {DAYS[-1]}"))


_VALUES = {
    "i": (pa.int64(), [None, -1, 0, 2**60, 2**60 + 1], ["0", "-0.5", str(2**60), "1e30"]),
    "u": (pa.uint64(), [None, 0, 2**63, 2**64 - 1], ["0", str(2**63), "-1"]),
    "f": (pa.float32(), [None, np.nan, -np.inf, 0.1, 2.5], ["0.1", "2.5", "-3"]),
    "t": (pa.timestamp("ns", "+05:30"), [None, 0, 1, 10**18], ["1970-01-01T00:00:00.000000001"]),
    "d": (pa.date32(), [None, 0, 1, 20_000], ["1970-01-02", "1970-01-01T12:00"]),
    "s": (pa.string(), [None, "", "a", "e\u0301", "z"], ["'a'", "'é'", "'f'"]),
    "b": (pa.bool_(), [None, False, True], ["true", "0"]),
}
_TESTS = st.sampled_from(
    [f"{name} is null" for name in _VALUES]
    + [
        test
        for name, (_, _, literals) in _VALUES.items()
        for literal in literals
        for sign in ("<", "<=", "==", "!=")
        for test in (f"{name} {sign} {literal}", f"{literal} {sign} {name}")
    ]
)
_CONDITIONS = st.recursive(
    _TESTS,
    lambda inner: (
        inner.map("not ({})".format)
        | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
    ),
    max_leaves=3,
)


@settings(max_examples=150)
@given(_CONDITIONS, st.integers(0, 100))
@pytest.mark.slow
def test_a_condition_keeps_the_same_rows_with_and_without_statistics(condition, seed):
    random, n = np.random.default_rng(seed), 24
    columns = {
        name: pa.array([values[at] for at in random.integers(len(values), size=n)], type)
        for name, (type, values, _) in _VALUES.items()
    }
    table, found = pa.table({**columns, "x": np.arange(float(n))}), []
    for has_statistics in True, False:
        pq.write_table(table, "t.parquet", row_group_size=2, write_statistics=has_statistics)
        halves = dgd.open_dataset("t.parquet", features="x").split(test_where=condition)
        found.append([half.to_dask()[0].compute(scheduler="sync").tolist() for half in halves])
    assert found[0] == found[1]


# Cutting text

_CELLS = st.sampled_from(
    ["1", "", 'a"b', '7" disk', '"a,b"', '"\n"', '"1,2\n3,4\n"', '",\n"",""\n"', '""', '"x""\ny"']
)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=12), st.sampled_from(["\n", "\r\n"])
)
def test_a_cut_is_always_between_rows(rows, end):
    lines = [f"{first},{second}{end}".encode() for first, second in rows]
    content, starts = b"".join(lines), np.cumsum(list(map(len, lines))).tolist()
    for offset in range(1, len(content)):
        assert find_cut(io.BytesIO(content), range(offset, len(content)), b",") in [None, *starts]


@pytest.mark.parametrize("note", ["plain", "1,2,x\n3,4,y\n", "\n", '7" disk', 'say "1"\n,"2",'])
def test_a_quoted_line_break_splits_no_row(note, monkeypatch):
    monkeypatch.setattr(thresholds, "CSV_PIECE_BYTES", 200)
    table = pd.DataFrame({"x": np.arange(300.0), "y": np.arange(300.0) % 7, "note": note})
    table.to_csv("t.csv", index=False)
    data = dgd.open_dataset("t.csv", target="y", keep="note")
    assert data.to_dask()[0].compute()[:, 0].tolist() == table.x.tolist()
    if note != "\n":  # whose quotes could each open or close a cell
        assert len(data.source.index.pieces) > 10


def test_an_error_in_a_later_piece_names_its_line(monkeypatch):
    monkeypatch.setattr(thresholds, "CSV_PIECE_BYTES", 200)
    lines = ["x,y,note", *(f'{i},1,"two\nlines"' for i in range(300))]
    for cell, message in ("", "NaN .* at line 402 of"), ("1o", "'1o' at line 402 of"):
        lines[201] = f'{cell},1,"a"'
        Path("t.csv").write_text("\n".join(lines))
        with pytest.raises(dgd.DataError, match=message):
            fitted(dgd.open_dataset("t.csv", target="y", keep="note"))


def test_a_call_asks_once_for_the_versions_of_its_files(monkeypatch):
    write_lake("lake", clicks(800))
    model, asked, real = dgd.Ridge().fit(dgd.open_dataset("lake", **COLUMNS)), [], FileTable.stamps
    monkeypatch.setattr(FileTable, "stamps", lambda table: asked.append(1) or real(table))
    data = dgd.open_dataset("lake", **COLUMNS)
    model.write_predictions(data, "scores.parquet")
    assert len(asked) == 1
    clicks(800)[:5].drop(columns="day").to_parquet(f"lake/day={DAYS[0]}/part.parquet")
    assert model.fit(data).n_samples_ == 705


def test_small_files_are_matched_by_name_whatever_their_columns():
    table = pa.table({"a": [{"b": 9.0, "c": 9.0}] * 2, "a.b": [1.0, 2], "y": [3.0, 6]})
    Path("lake").mkdir()
    for at, order in enumerate([[0, 1, 2], [0, 1, 2], [2, 0, 1], [1, 2]]):
        pq.write_table(table.select(order), f"lake/{at}.parquet")
    model = dgd.LinearRegression().fit(dgd.open_dataset("lake", target="y", features=["a.b"]))
    assert (model.n_samples_, *model.coef_) == pytest.approx((8, 3))


def test_an_ingest_decodes_few_rows_twice(monkeypatch):
    Path("lake").mkdir()
    (table := clicks(82_000)).to_parquet("lake/all.parquet", row_group_size=5_150)
    monkeypatch.setattr(thresholds, "PARQUET_PIECE_BYTES", 2**15)
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 2**15)
    decoded, real = [], parquet_file._batch
    monkeypatch.setattr(parquet_file, "_batch", lambda *a: decoded.append(len(a[0])) or real(*a))
    data = dgd.open_dataset("lake", target="clicked", features=["price", "age"])
    assert data.n_samples == len(table)
    with dask.config.set(num_workers=1):
        data.to_zarr("store", chunk_rows=1000)
    assert len(table) <= sum(decoded) <= 1.1 * len(table)
    assert zarr.open_array("store/X", mode="r")[:, 0].tolist() == table.price.tolist()


def test_partitions_are_not_searched_for_each_column(monkeypatch):
    table = pa.table({"day": range(10), **{f"x{j}": np.arange(10.0) for j in range(20)}})
    pq.write_to_dataset(table, "lake", partition_cols=["day"])
    asked, in_path = [], FileTable._in_path
    monkeypatch.setattr(FileTable, "_in_path", lambda *given: asked.append(1) or in_path(*given))
    assert dgd.open_dataset("lake", target="x0").n_samples == 10
    assert not asked


@pytest.mark.parametrize(
    ("values", "border"),
    [
        (pa.array([0, 1, 1, 2**32 - 1], pa.uint32()), "2"),
        (pa.array([-1, 1, 1, 3 * 86_400], pa.duration("s")), "2"),
        (pa.array(np.array([-3, 1, 1, 3], np.float16)), "2"),
        (pa.array([-3, 1, -1, 3]).cast(pa.decimal128(22, 2)), "2"),
        (pa.array([0, 0, 0, 3 * 86_400_000], pa.date64()), "1970-01-02"),
    ],
)
def test_statistics_of_types_that_parquet_stores_as_others(values, border):
    pq.write_table(pa.table({"k": values, "x": np.arange(4.0)}), "t.parquet", row_group_size=2)
    data = dgd.open_dataset("t.parquet", features="x").where(f"k > {border}")
    assert data.to_dask()[0].compute().tolist() == [[3]]
