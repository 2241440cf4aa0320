"""Selections from dask frames keep their rows together, whatever made the frame."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from cases import rows_of

import dgd
from dgd.formats.dask_plans import in_memory

N = 600
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "key": rng.permutation(N),
        "x": rng.normal(size=N),
        "z": rng.normal(size=N),
        "town": rng.choice(["Oslo", "Alta", "Moss"], N),
        "shop": rng.integers(20, size=N),
    }
).assign(y=lambda t: 2 * t.x, w=lambda t: 1 + t.x**2, noisy=lambda t: t.x + rng.normal(size=N))
TABLE["label"] = np.where(TABLE.noisy > 0, "up", "down")


def merged(**options):
    left = dd.from_pandas(TABLE[["key", "x", "z", "town"]], npartitions=4, sort=False)
    right = dd.from_pandas(TABLE.drop(columns=["x", "z", "town"]), npartitions=3, sort=False)
    return left.merge(right, on="key", **options)


def whole():
    return dd.from_pandas(TABLE, npartitions=5)


SHUFFLED = {
    "merge": merged,
    "merge on disk, filtered": lambda: (d := merged(shuffle_method="disk"))[d.key >= 0],
    "shuffle": lambda: whole().shuffle("shop"),
    "sort with ties": lambda: whole().sort_values("shop"),
    "index with ties": lambda: whole().set_index("town"),
    "drop duplicates": lambda: whole().drop_duplicates("key", split_out=3),
}


@pytest.fixture
def from_parquet(tmp_path):
    whole().repartition(npartitions=4).to_parquet(tmp_path / "t", write_index=False)
    return dd.read_parquet(tmp_path / "t")


@pytest.mark.parametrize(
    ("anywhere", "made_by"),
    [*(("threads", name) for name in SHUFFLED), ("cluster", "merge")],
    indirect=["anywhere"],
)
@pytest.mark.slow
def test_shuffled_rows_line_up_in_one_order(anywhere, tmp_path, made_by):
    d = SHUFFLED[made_by]()
    data = dgd.Dataset(d[["x"]], d.y, d.w)
    model = dgd.LinearRegression().fit(data)
    assert (model.n_samples_, model.coef_) == (N, pytest.approx([2]))
    X, y = rows_of(data.to_zarr(tmp_path / "d", chunk_rows=250))
    np.testing.assert_array_equal(y, 2 * X[:, 0])
    np.testing.assert_array_equal(np.sort(y), np.sort(TABLE.y))
    np.testing.assert_allclose(model.predict(d[["x"]]).compute(), y, atol=1e-12)
    np.testing.assert_array_equal(in_memory(d.w), 1 + X[:, 0] ** 2)


def test_threads_and_a_cluster_see_the_same_order(two_workers):
    expected = rows_of(dgd.Dataset((d := merged())[["x"]], d.y))[1]
    with dask.config.set(scheduler=two_workers):
        d = merged(shuffle_method="p2p")
        np.testing.assert_array_equal(rows_of(dgd.Dataset(d[["x"]], d.y))[1], expected)


@pytest.mark.parametrize("made_by", [whole, merged])
def test_a_partition_is_evaluated_once_for_all_arguments(made_by):
    d = made_by()
    d = d.map_partitions(lambda part: part.sample(frac=1), meta=d._meta)
    assert dgd.LinearRegression().fit(d[["x"]], d.y, d.w).coef_ == pytest.approx([2])


def test_clusters_of_shuffled_rows():
    def stderr(frame):
        rows = frame[["x"]], frame.noisy
        model = dgd.LinearRegression().fit(*rows)
        summary = model.summary(rows, cov_type="cluster", groups=frame.shop)
        return summary.to_frame().stderr.tolist()

    assert stderr(merged()) == pytest.approx(stderr(TABLE))


def test_rows_from_separate_shuffles_are_refused(anywhere):
    d = merged()
    for X, y in (d[["x"]], d.y.compute()), (d[["x"]], d.y.values), (d[["x"]].values, d.y.values):
        with pytest.raises(dgd.DataError, match="no fixed order"):
            dgd.Dataset(X, y)
    d = d.persist()
    assert dgd.LinearRegression().fit(d[["x"]], d.y.compute(), 3).coef_ == pytest.approx([2])


def test_rows_that_no_shuffle_moves_may_be_paired_with_arrays():
    d = whole()
    X = d[["x"]] / d.town.nunique()
    for y in TABLE.y, d.y.values, dd.from_pandas(TABLE.y, npartitions=3):
        assert dgd.LinearRegression().fit(X, y).coef_ == pytest.approx([6])


@pytest.mark.parametrize(
    ("anywhere", "features", "prepare"),
    [
        ("cluster", ["x", "z"], lambda d: d),
        ("threads", ["x", "town"], lambda d: d.categorize(["town"])),
        ("threads", ["x", "town"], lambda d: d.astype({"town": "category"})),
        (
            "threads",
            ["x", "town"],
            lambda d: d.categorize(["town"]).merge(whole()[["key"]], on="key"),
        ),
    ],
    indirect=["anywhere"],
)
def test_frames_read_from_parquet(anywhere, from_parquet, tmp_path, features, prepare):
    d, table = prepare(from_parquet), TABLE.astype({"town": "category"})
    expected = dgd.LinearRegression().fit(table[features], table.noisy, table.w)
    stored = dgd.Dataset(d[features], d.noisy, d.w).to_zarr(tmp_path / "d")
    for rows in (d[features], d.noisy, d.w), (stored,):
        model = dgd.LinearRegression().fit(*rows)
        assert model.term_names_ == expected.term_names_
        np.testing.assert_allclose(model.coef_, expected.coef_)
    found = model.predict(d).compute()
    np.testing.assert_allclose(found, expected.predict(in_memory(d)), atol=1e-12)


@pytest.mark.parametrize(
    "target",
    [
        lambda t: t.label,
        lambda t: t.label.astype("category"),
        lambda t: (t.noisy > 0).astype("int8").astype("category"),
        lambda t: (t.noisy > 0).astype("Int64"),
    ],
)
def test_labels_as_the_target(from_parquet, target):
    def fit(frame):
        data = dgd.Dataset(frame[["x", "town"]], target(frame), categorical="Town")
        return dgd.LogisticRegression().fit(data)

    model, expected = fit(from_parquet), fit(TABLE)
    assert model.classes_.tolist() == expected.classes_.tolist()
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-6)
    assert model.predict(from_parquet).compute().tolist() == expected.predict(TABLE).tolist()


def test_undeclared_text_is_named():
    with pytest.raises(dgd.DataError, match="'town' of X"):
        dgd.Dataset((d := whole())[["x", "town"]], d.y)
