"""Every frame is a source, and what a writer's metadata says is believed."""

import datetime as dt
import decimal
import multiprocessing
import pickle
import uuid
from pathlib import Path

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import xarray
from houses import CLEAN, COLUMNS, HOUSES, N, assert_truth, command, i, opened

import dgd
from dgd import thresholds

pytest_plugins = ["houses"]  # for its fixtures
pytestmark = pytest.mark.usefixtures("folder")


def stream(frame):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(7))


FRAMES = {
    "pandas": lambda frame: frame,
    "pandas with Arrow types": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
    "duckdb": lambda frame: duckdb.connect().from_df(frame),
    "Arrow table": pa.Table.from_pandas,
    "Arrow dataset": lambda frame: pyarrow.dataset.dataset(pa.Table.from_pandas(frame)),
    "Arrow stream": stream,
}


def features_of(data):
    return data.to_dask()[0].compute()


def written(**columns):
    pq.write_table(pa.table(columns), "t.parquet")
    return "t.parquet"


@pytest.mark.parametrize("form", FRAMES)
def test_every_frame_is_a_source(form):
    make = FRAMES[form]
    model = assert_truth(data := dgd.open_dataset(make(HOUSES), **COLUMNS))
    assert data.where("date >= 2024-11-01 and id != '0039'").n_samples == 5
    new = HOUSES.drop(columns="price").iloc[:, ::-1]
    for rows in make(new), dgd.open_dataset(make(new)):
        np.testing.assert_allclose(model.predict(rows), HOUSES.price)
    assert model.score(make(HOUSES)) == pytest.approx(1)
    assert model.summary(make(HOUSES), cov_type="cluster", groups="id").n_groups == N
    model.write_predictions(make(new), "p.parquet", keep=["id"])
    assert pd.read_parquet("p.parquet").id.tolist() == HOUSES.id.tolist()
    numbers = HOUSES[["rooms", "area", "price"]]
    expected = dgd.Ridge().fit(numbers[["rooms", "area"]].to_numpy(), numbers.price).coef_
    for arguments in (make(numbers), "price"), (make(numbers[["rooms", "area"]]), numbers.price):
        np.testing.assert_allclose(dgd.Ridge().fit(*arguments).coef_, expected)


def test_a_path_stands_for_its_dataset():
    model = assert_truth(opened())
    opened().to_zarr("h.zarr")
    for path in "h.csv", Path("h.csv"), ["h.csv"], "h.zarr":
        np.testing.assert_allclose(model.predict(path), HOUSES.price)
        assert model.evaluate(path)["r2"] == pytest.approx(1)
    assert_truth("h.zarr")
    with pytest.raises(ValueError, match="names of columns"):
        model.fit("h.csv", HOUSES.price)


def test_a_column_that_nothing_uses_is_never_read():
    roles = {"target": "price", "features": ["town", "rooms", "area"], "categorical": "town"}
    failing = pl.col("town").cast(pl.Int8).alias("junk")
    Path("h.csv").write_bytes(HOUSES.assign(junk='"').to_csv(index=False).encode())
    for rows in (
        HOUSES.assign(junk=[object() if k % 2 else {k} for k in i]),
        pl.from_pandas(HOUSES).lazy().with_columns(failing),
        duckdb.connect().from_df(HOUSES).project("*, error('read') AS junk"),
        dd.from_pandas(HOUSES, 2).pipe(lambda d: d.assign(junk=d.town.astype(int))),
        written(**HOUSES, junk=[{"a": [k]} for k in i]),
        "h.csv",
    ):
        model = assert_truth(dgd.open_dataset(rows, **roles))
        np.testing.assert_allclose(model.predict(dgd.open_dataset(rows)), HOUSES.price)


def test_a_query_that_changes_its_order_cannot_change_a_split():
    rng = np.random.default_rng(0)
    shuffled = pl.from_pandas(HOUSES).lazy()
    shuffled = shuffled.map_batches(
        lambda rows: rows[rng.permutation(N)], projection_pushdown=False
    )
    roles = {"target": "price", "features": ["rooms", "area", "town"], "categorical": "town"}
    model = assert_truth(data := dgd.open_dataset(shuffled, **roles))
    model.write_predictions(data, "p.csv", keep=["id"])
    np.testing.assert_allclose(pd.read_csv("p.csv").sort_values("id").prediction, HOUSES.price)
    model.fit(train := data.split(0.25, random_state=0)[0])
    with pytest.raises(dgd.DataError, match=r"another order.*keep"):
        model.write_predictions(train, "p.csv", keep=["date"])


def test_an_index_is_a_feature_only_by_name():
    frame = HOUSES[["rooms", "area", "price"]].set_axis(pd.Index(i * 3, name="key"))
    frame.to_parquet("h.parquet")
    dd.from_pandas(frame.rename_axis(None), npartitions=2).to_parquet("parts")
    assert dgd.open_dataset("parts", target="price").feature_names == ["rooms", "area"]
    for rows in frame, "h.parquet", pa.Table.from_pandas(frame), dd.from_pandas(frame, 2):
        data = dgd.open_dataset(rows, target="price")
        assert (data.feature_names, data.where("key < 30").n_samples) == (["rooms", "area"], 10)
        assert features_of(dgd.open_dataset(rows, features="key"))[:, 0].tolist() == list(i * 3)


def test_categories_in_parquet_are_categories():
    sizes = pd.Categorical(["S", "L", "M", "L"], ["S", "M", "L", "XL"], ordered=True)
    frame = pd.DataFrame({"size": sizes, "shop": pd.Categorical([30, 4, 4, 30]), "y": 1.0})
    frame.to_parquet("t.parquet")
    enum = pl.col("size").cast(pl.String).cast(pl.Enum(["S", "M", "L", "XL"]))
    expected = {"size": ["S", "M", "L"], "shop": ["4", "30"]}
    for rows in frame, "t.parquet", dd.from_pandas(frame, 2):
        data = dgd.open_dataset(rows, target="y")
        assert data.levels == data.to_zarr("t.zarr", mode="w").levels == expected
    for rows in (eager := pl.read_parquet("t.parquet").with_columns(enum)), eager.lazy():
        assert dgd.open_dataset(rows, target="y").levels["size"] == expected["size"]


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (pa.array([0, 1], pa.timestamp("s", "+05:30")), ["1970-01-01", "1970-01-01 00:00:01"]),
        (
            pa.array([decimal.Decimal("1.50"), decimal.Decimal(10**40)], pa.decimal256(60, 2)),
            ["1.5", str(10**40)],
        ),
        (
            pa.array([uuid.UUID(int=k).bytes for k in (1, 2)], pa.uuid()),
            [str(uuid.UUID(int=k)) for k in (1, 2)],
        ),
        (pa.array([b"a", "é".encode()]), ["a", "é"]),
        (pa.array([b"a", b"\xff"]), ["\\xff", "a"]),
        (pa.array([60, 2 * 86400], pa.duration("s")), ["0 days 00:01:00", "2 days 00:00:00"]),
        (pa.array([dt.time(9), dt.time(17, 30, 0, 500)]), ["09:00:00", "17:30:00.0005"]),
        (pa.array(np.float16([0.5, 2])), ["0.5", "2"]),
        (pa.array(pd.period_range("2020-01", periods=2, freq="M")), ["2020-01", "2020-02"]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquets_logical_types(values, levels):
    path = written(v=values, x=[1.0, 2.0], y=[1.0, 3.0])
    assert dgd.open_dataset(path, target="y", categorical="v").levels == {"v": levels}
    data = dgd.open_dataset(path, target="y", keep="v")
    model = dgd.LinearRegression().fit(data)
    for rows, out in (data, "p.csv"), (data.to_zarr("t.zarr"), "p.parquet"), (data, "p.zarr"):
        assert model.write_predictions(rows, out).n_rows == 2
    assert pd.read_csv("p.csv").v.nunique() == pd.read_parquet("p.parquet").v.nunique() == 2


def test_a_timestamp_counts_days_from_every_source():
    times = pd.Series(pd.to_datetime(["1970-01-02 00:00", "2024-02-13 18:00", None]))
    frame, expected = pd.DataFrame({"t": times, "y": [1.0, 2, 3]}), [1, 19766.75, np.nan]
    frame.to_csv("iso.csv", index=False)
    frame.to_csv("uk.csv", index=False, date_format="%d/%m/%Y %H:%M")
    zoned = frame.assign(t=times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    zoned.to_csv("zoned.csv", index=False)
    zoned.to_parquet("t.parquet")
    frame.to_xarray().to_zarr("t.zarr", consolidated=False)
    model = dgd.LinearRegression().fit(dgd.open_dataset(frame, target="y").dropna())
    model.save("m.npz")
    for rows in (
        frame,
        zoned,
        pl.from_pandas(frame),
        "iso.csv",
        "uk.csv",
        "zoned.csv",
        "t.parquet",
        "t.zarr",
    ):
        data = dgd.open_dataset(rows, target="y")
        for each in data, data.to_zarr("s.zarr", mode="w"):
            np.testing.assert_array_equal(features_of(each)[:, 0], expected)
            np.testing.assert_allclose(
                dgd.load("m.npz").predict(each, missing="nan"), [1, 2, np.nan]
            )
        assert each.where("t > 2024-02-13T17:59").n_samples == 1
    as_text = pd.DataFrame({"t": ["1970-01-02", "2024-02-13T18:00"]})
    for rows in as_text, frame[["t"]][:2], frame.t[:2].to_numpy()[:, None]:
        np.testing.assert_allclose(model.predict(rows), [1, 2])


def test_a_date_in_a_condition_is_no_feature_by_default():
    HOUSES.assign(date=pd.to_datetime(HOUSES.date)).to_parquet("lake", partition_cols=["town"])
    data = dgd.open_dataset("lake", target="price", keep="id")
    with pytest.raises(dgd.DataError, match=r"'town' has 'Bergen' at row 0 of .*categorical"):
        dgd.LinearRegression().fit(data)
    data = dgd.open_dataset("lake", target="price", keep="id", categorical="town")
    assert_truth(data.where("date < 2030-01-01"))
    alone = dgd.open_dataset("lake/town=Oslo", target="price", keep=["id", "date"])
    assert (alone.feature_names, alone.where("town == 'Oslo'").n_samples) == (["rooms", "area"], 14)


def spark_vectors(matrix, sparse):
    def one(row):
        (at,) = np.nonzero(row)
        if sparse:
            return {"type": 0, "size": len(row), "indices": at.tolist(), "values": row[at].tolist()}
        return {"type": 1, "size": None, "indices": None, "values": row.tolist()}

    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32())}
    return pa.array(map(one, matrix), pa.struct({**fields, "values": pa.list_(pa.float64())}))


@pytest.mark.parametrize("form", ["list", "fixed", "dense", "sparse", "mixed"])
def test_vectors_are_features(form, monkeypatch):
    monkeypatch.setattr(thresholds, "TILE_ROWS", 16)
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(N, 3)) * (rng.random((N, 3)) < 0.6)
    vectors = {
        "list": pa.array(list(matrix)),
        "fixed": pa.array(list(matrix), pa.list_(pa.float64(), 3)),
        "dense": spark_vectors(matrix, False),
        "sparse": spark_vectors(matrix, True),
        "mixed": pa.concat_arrays(
            [spark_vectors(matrix[:9], False), spark_vectors(matrix[9:], True)]
        ),
    }[form]
    y = matrix @ [1, 2, 3] + 4 * i + 5 * (i % 2)
    path = written(e=vectors, k=i, odd=i % 2, y=y)
    for rows in path, pq.read_table(path), pl.scan_parquet(path):
        for categorical, last in (None, "odd"), ("odd", "odd[1]"):
            model = dgd.LinearRegression().fit(
                dgd.open_dataset(rows, target="y", categorical=categorical)
            )
            assert model.term_names_ == ["e[0]", "e[1]", "e[2]", "k", last]
            np.testing.assert_allclose(model.coef_, [1, 2, 3, 4, 5])
            np.testing.assert_allclose(model.predict(rows), y)
    stored = dgd.open_dataset(path, target="y").to_zarr("t.zarr")
    assert hasattr(features_of(stored), "nnz") == (form in ("sparse", "mixed"))
    gappy = (
        written(e=pa.concat_arrays([vectors[1:], pa.nulls(1, vectors.type)]), y=y)
        if form != "fixed"
        else path
    )
    assert dgd.open_dataset(gappy, target="y").dropna().n_samples == N - (form != "fixed")


def test_embeddings_in_a_pandas_frame():
    matrix = np.random.default_rng(0).normal(size=(N, 2))
    frame = pd.DataFrame({"e": list(matrix), "town": pd.Categorical(HOUSES.town)})
    model = dgd.LinearRegression().fit(frame, y := matrix @ [1, 2] + (HOUSES.town == "Oslo"))
    assert model.term_names_ == ["e[0]", "e[1]", "town[Oslo]", "town[Tromsø]"]
    np.testing.assert_allclose(model.predict(frame.astype({"town": str}).iloc[:, ::-1]), y)


def test_lists_of_other_lengths_are_refused():
    for lists, message in ([[1], [2, 3]], "one length"), ([[1, 2]] * 1500 + [[3]], "row 1500"):
        with pytest.raises(dgd.DataError, match=message):
            dgd.Ridge().fit(written(e=lists, y=np.ones(len(lists))), "y")


def test_xarray_variables_on_other_dimensions_are_not_paired():
    data = xarray.Dataset({"x": ("a", [1.0, 2]), "z": ("b", [1.0, 3])})
    for arguments in (data, [1, 2]), (data[["x"]], data.z):
        with pytest.raises(dgd.DataError, match="lie along 'a', 'b'"):
            dgd.Dataset(*arguments)


@pytest.mark.parametrize("header", ["a,b", "a"])
def test_a_row_of_empty_cells_gets_a_prediction(header, capsys, pieces):
    width = len(header.split(","))
    lines = ["," * (width - 1) if k % 7 == 3 else ",".join([str(k)] * width) for k in range(61)]
    Path("new.csv").write_text("\n".join([header, *lines, "", ""]))
    expected = np.where(np.arange(61) % 7 == 3, np.nan, np.arange(61))
    model = dgd.LinearRegression().fit(pd.DataFrame({"a": [0.0, 1]}), [0, 1])
    data = dgd.open_dataset("new.csv")
    assert data.n_samples == 52
    np.testing.assert_allclose(model.predict(data), expected, atol=1e-12)
    model.save("m.npz")
    command(capsys, "predict", "m.npz", "new.csv", "--out", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, expected, atol=1e-12)


def test_a_gap_in_another_row_is_still_an_error():
    Path("new.csv").write_text("a,b\n,\n,2\n")
    model = dgd.LinearRegression().fit(pd.DataFrame({"a": [0.0, 1]}), [0, 1])
    with pytest.raises(dgd.DataError, match="line 3"):
        model.predict("new.csv").compute()


@pytest.mark.parametrize("cell", ['"7 disk', '"7 disk,2024-01-01,Oslo,1,1,1\n"9 disk'])
def test_an_open_quote_swallows_no_rows(cell, pieces):
    with pytest.raises(dgd.DataError, match=r"Line 9 .* quote"):
        assert_truth(opened(CLEAN.replace("0007", cell)))


def test_what_the_sample_left_open_is_checked_on_the_rest():
    rows = "x;y\n" + "5;1\n" * 70_000
    roles = {"target": "y", "keep": None, "categorical": None}
    with pytest.raises(dgd.DataError, match=r"'1\.199' at line 70002.*thousands="):
        features_of(opened(rows + "1.199;2\n", **roles))
    assert features_of(opened(rows + "1,5;2\n", **roles))[-1] == 1.5


@pytest.mark.parametrize(
    "text", ['"x" "y"\n"1" 1.5 2\n"2" 2.5 4\n', " x \t y\n  1.5\t2 \n2.5    4\n"]
)
def test_cells_set_apart_by_blanks(text):
    X, y = opened(text, "a.txt", target="y", keep=None, categorical=None).to_dask()
    assert (X.compute().tolist(), y.compute().tolist()) == ([[1.5], [2.5]], [2, 4])


def test_a_file_that_is_replaced_midway_is_an_error(small_pieces):
    def meanwhile(X, y):
        Path("h.csv").write_text(CLEAN + "\n", encoding="utf-8")
        return np.ones(len(X), bool)

    with pytest.raises(dgd.DataError, match="rewritten"):
        opened(categorical=None, features="area").filter(meanwhile).to_zarr("h.zarr")
    assert not Path("h.zarr").exists()


def test_the_temporary_directory_is_made(small_pieces):
    with dask.config.set({"temporary-directory": "not/yet"}):
        assert_truth(opened())
    assert Path("not/yet").is_dir()


def test_a_dataset_of_files_pickles_without_its_rows(small_pieces):
    assert_truth(data := opened().where("id >= 0"))
    assert_truth(pickle.loads(pickle.dumps(data)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_forking_after_a_read(small_pieces):
    assert_truth(data := opened())
    context = multiprocessing.get_context("fork")
    work = [
        lambda: [assert_truth(data) for _ in range(5)],
        lambda: assert_truth(opened(name="i.csv")),
    ]
    children = [context.Process(target=each, daemon=True) for each in (*work, work[0])]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.parametrize("lazy", [False, True])
def test_polars_integers_of_128_bits_are_numbers_or_exact_levels(lazy):
    ids, counts = [10**20, 10**20 + 1] * 3, [1, 2, 4, 3, 7, 9]
    frame = pl.DataFrame({"id": ids, "n": counts}, dict.fromkeys(["id", "n"], pl.Int128))
    frame = frame.with_columns(y=pl.Series(2.0 * np.array(counts) + [0, 5] * 3))
    data = dgd.open_dataset(frame.lazy() if lazy else frame, target="y", categorical="id")
    model = dgd.LinearRegression().fit(data)
    assert dict(zip(model.term_names_, model.coef_, strict=True)) == pytest.approx(
        {"n": 2, f"id[{ids[1]}]": 5}
    )
