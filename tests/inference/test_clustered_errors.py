"""Errors clustered in several ways, against the formula in plain numpy."""

import itertools
import tracemalloc

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import dgd
from dgd.engine.runner import Runner
from dgd.inference import groups as steps
from dgd.values.column import Column
from dgd.values.key_table import KeyTable
from dgd.values.keys import value_keys

WAYS = ["firm", "year", "town"]


def panel(n=600, sizes=(40, 25, 30), seed=0):
    rng = np.random.default_rng(seed)
    ids = {way: rng.permutation(n) % size for way, size in zip(WAYS, sizes, strict=True)}
    shocks = sum(rng.normal(size=(n, 3))[own] for own in ids.values()) / 2 + rng.normal(size=(n, 3))
    a, b, noise = shocks.T
    return pd.DataFrame({"a": a, "b": 30 * b + 100, "y": a + noise, **ids})


def summed(scores, ways):
    """V_A + V_B − V_AB of rows' scores, with fixest's corrections."""
    (n, k), G, total = scores.shape, min(len(set(way)) for way in ways), 0
    for size in range(1, len(ways) + 1):
        for some in itertools.combinations(ways, size):
            sums = pd.DataFrame(scores).groupby(list(map(np.asarray, some))).sum().to_numpy()
            total += (-1) ** (size + 1) * sums.T @ sums
    return total * G / (G - 1) * (n - 1) / (n - k)


def formula(frame, ways, residuals, curvature=1.0):
    """Return the covariance, and whether it had to be repaired."""
    X = np.c_[np.ones(len(frame)), frame[["a", "b"]]]
    influence = (X * np.asarray(residuals)[:, None]) @ np.linalg.inv(X.T * curvature @ X)
    sizes, vectors = np.linalg.eigh(summed(influence, [frame[way] for way in ways]))
    return vectors * np.maximum(sizes, 0) @ vectors.T, sizes[0] < -1e-12 * sizes[-1]


def fitted(source, model=None, **options):
    data = dgd.open_dataset(source, target="y", features=["a", "b"], keep=WAYS, **options)
    return (model or dgd.LinearRegression()).fit(data), data


@pytest.fixture
def passes(monkeypatch):
    names, real = [], Runner.reduce
    monkeypatch.setattr(Runner, "reduce", lambda *a: names.append(a[1].name) or real(*a))
    return names


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 999),
    sizes=st.tuples(*[st.integers(4, 120)] * 3),
    n_ways=st.integers(1, 3),
    memory=st.sampled_from(["1GB", "60kB"]),
)
def test_random_panels(seed, sizes, n_ways, memory):
    frame, ways = panel(120, sizes, seed), WAYS[:n_ways]
    frame["w"] = np.random.default_rng(seed).uniform(1, 3, len(frame))
    model, data = fitted(frame, weight="w")
    with dask.config.set({"dgd.memory": memory}):
        summary = model.summary(data, groups=ways)
    residuals = frame.w * (frame.y - model.predict(frame[["a", "b"]]))
    cov, repaired = formula(frame, ways, residuals, frame.w.to_numpy())
    np.testing.assert_allclose(summary.cov, cov, rtol=1e-6, atol=1e-12)
    assert (summary.repaired, summary.groups) == (repaired, dict(zip(ways, sizes, strict=False)))
    expected = 2 * stats.t.sf(np.abs(summary.statistic), min(sizes[:n_ways]) - 1)
    np.testing.assert_allclose(summary.pvalues, expected)


@pytest.mark.parametrize("ways", [WAYS[:2], WAYS])
@pytest.mark.parametrize("name", ["LogisticRegression", "PoissonRegressor", "GammaRegressor"])
def test_generalised_models(name, ways, small_blocks):
    frame = panel()
    y = {"L": frame.y > 0, "P": np.exp(frame.y / 3).round(), "G": np.exp(frame.y / 3)}[name[0]]
    model, data = fitted(frame.assign(y=y), getattr(dgd, name)(alpha=0))
    margin = frame[["a", "b"]].to_numpy() @ model.coef_.ravel() + model.intercept_
    mean = 1 / (1 + np.exp(-margin)) if name[0] == "L" else np.exp(margin)
    curvature = {"L": mean * (1 - mean), "P": mean, "G": 1.0}[name[0]]
    cov, _ = formula(frame, ways, (y - mean) / (mean if name[0] == "G" else 1), curvature)
    np.testing.assert_allclose(model.summary(data, groups=ways).cov, cov, rtol=1e-6)
    few = model.summary(data, groups=ways, columns=["b"])
    np.testing.assert_allclose(few.stderr**2, cov.diagonal()[[0, 2]], rtol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        dgd.LinearRegression(fit_intercept=False),
        dgd.HuberRegressor(alpha=0),
        dgd.QuantileRegressor(),
        dgd.LogisticRegression(alpha=0, class_weight="balanced"),
    ],
    ids=repr,
)
def test_a_way_that_is_nested_in_another_adds_nothing(model):
    frame = panel()
    frame["town"] = frame.firm // 2
    model, data = fitted(frame.assign(y=frame.y > 1) if "Log" in repr(model) else frame, model)
    both = model.summary(data, groups=["firm", "town"])
    np.testing.assert_allclose(both.cov, model.summary(data, groups="town").cov)
    assert (both.repaired, both.n_groups) == (False, 20)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e7, 1e9), (1e-4, 0)])
def test_a_repair_is_exact_in_any_units_and_is_reported(scale, shift):
    from mpmath import matrix, mp

    frame = panel(60, (4, 4, 4), seed=2)
    frame["b"] = frame.b * scale + shift
    model, data = fitted(frame)
    summary = model.summary(data, groups=WAYS[:2])
    X = np.c_[np.ones(60), frame[["a", "b"]]]
    centring = np.eye(3) - np.outer([1, 0, 0], [0, *X.mean(axis=0)[1:]])
    Z, residuals = X @ centring, (frame.y - model.predict(frame[["a", "b"]])).to_numpy()
    meat = summed(Z * residuals[:, None], [frame.firm, frame.year])
    with mp.workdps(80):
        bread = matrix(centring) * matrix(Z.T @ Z) ** -1
        sizes, vectors = mp.eigsy(bread * matrix(meat) * bread.T)
        cov = vectors * mp.diag([max(size, 0) for size in sizes]) * vectors.T
        expected = [float(mp.sqrt(cov[j, j])) for j in range(3)]
    np.testing.assert_allclose(summary.stderr, expected, rtol=1e-6)
    assert summary.repaired and "negative eigenvalues were set to zero" in str(summary)
    assert "firm (4 groups) × year (4 groups), t on 3 degrees" in str(summary)
    band = summary.intervals(frame[["a", "b"]][:1] * 0)
    np.testing.assert_allclose(band, summary.conf_int()[:1], rtol=1e-6)


def test_a_variance_that_the_repair_removes_gives_no_error():
    frame = panel(60, (4, 4, 4), seed=2)
    model, data = fitted(frame.assign(b=frame.b * 1e-9))
    summary = model.summary(data, groups=WAYS[:2])
    assert summary.unsupported == ["b"] and "negative variance" in str(summary)


def test_effects_of_either_way_have_no_error():
    frame = panel(sizes=(40, 6, 30))
    model = dgd.LinearRegression(formula="y ~ a + C(year)").fit(frame)
    summary = model.summary(frame, groups=["firm", "year"])
    assert [name for name in summary.names if name not in summary.unsupported] == ["a"]


def test_names_and_arrays_are_the_same():
    model, data = fitted(frame := panel())
    expected = model.summary(data, cov_type="cluster", groups=["firm", "year"]).cov
    text = [f"firm {each}" for each in frame.firm]
    for groups in (
        ("year", "firm"),
        [frame.firm, frame.year.to_numpy()],
        [text, "year"],
        [frame.firm.astype("category"), frame.year / 2],
    ):
        np.testing.assert_allclose(model.summary(data, groups=groups).cov, expected)
    for groups in text, ["firm"], frame.firm.tolist():
        found = model.summary(data, groups=groups)
        np.testing.assert_allclose(found.cov, model.summary(data, groups="firm").cov)


@pytest.mark.parametrize("ending", ["parquet", "csv"])
@pytest.mark.parametrize("spelt", [lambda id: 2**62 + id, "firm {}".format])
@pytest.mark.parametrize("text", ["y ~ a + C(town)", None])
def test_files_and_the_codes_of_a_category(text, spelt, ending, tmp_path, monkeypatch):
    frame, path = panel(), tmp_path / f"panel.{ending}"
    arrays, kinds = [frame.firm, frame.town], []
    frame = frame.assign(firm=frame.firm.map(spelt), town=frame.town.map(spelt))
    getattr(frame, f"to_{ending}")(path, index=False)
    data = dgd.open_dataset(path, target="y", categorical="town", keep="firm")
    model = dgd.LinearRegression(formula=text).fit(data)
    expected = model.summary(data, groups=arrays).stderr
    monkeypatch.setattr(
        steps, "value_keys", lambda *a: kinds.append(a[0].values.type) or value_keys(*a)
    )
    np.testing.assert_allclose(model.summary(data, groups=["firm", "town"]).stderr, expected)
    assert kinds[1] == pa.int32()


def test_a_cluster_need_not_be_a_column_of_the_formula(tmp_path):
    frame, path = panel(), tmp_path / "panel.zarr"
    store = dgd.open_dataset(frame, target="y", categorical="town").to_zarr(path)
    model = dgd.LinearRegression(formula="y ~ a + b").fit(store)
    expected, _ = formula(frame, WAYS, frame.y - model.predict(frame))
    for data in store, store.where("a < 99"), path, frame, (frame.drop(columns="y"), frame.y):
        np.testing.assert_allclose(model.summary(data, groups=WAYS).cov, expected)


def test_ways_share_one_pass_and_the_bits_do_not_depend_on_the_workers(small_blocks, passes):
    (model, data), found = fitted(panel()), []
    for options in {"scheduler": "sync"}, {"scheduler": "threads", "num_workers": 3}:
        passes.clear()
        with dask.config.set(options):
            found.append(model.summary(data, groups=WAYS).cov)
        assert passes == ["summary"]
    np.testing.assert_array_equal(*found)


@pytest.mark.slow
def test_intersections_keep_to_the_budget(passes, monkeypatch):
    monkeypatch.setattr(dgd.thresholds, "TILE_ROWS", 2048)
    model, data = fitted(panel(100_000, (997, 991, 983)))
    roomy = model.summary(data, groups=WAYS)
    passes.clear()
    with dask.config.set({"dgd.memory": "12MB"}):
        tracemalloc.start()
        tight = model.summary(data, groups=WAYS)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 12e6 and len(passes) == 25  # of 15,625 clusters each
    np.testing.assert_allclose(tight.cov, roomy.cov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [*WAYS, "a"]}, "one to three ways, but groups lists 4"),
        ({"groups": [np.arange(600)] * 4}, "one to three ways"),
        ({"groups": []}, "one to three ways"),
        ({"groups": ["firm", "year", "firm"]}, "'firm' twice"),
        ({"groups": ["firm", "yaer"]}, "Did you mean 'year'"),
        ({"groups": ["firm", "town"]}, r"'town' is empty at row 7.*dropna\(subset=\['town'\]\)"),
        ({"groups": ["firm", [1, None] * 300]}, r"groups\[1\] is empty at row 1.*dropna\(subset="),
        ({"groups": ["firm", np.arange(9)]}, r"groups\[1\] has 9 entries"),
        ({"groups": ["firm", np.ones(600)]}, r"one group of 'groups\[1\]'"),
        ({"groups": np.ones((600, 2))}, "give a list"),
        ({"groups": "firm", "cov_type": "nonrobust"}, "not 'nonrobust'"),
        ({"cov_type": "cluster"}, "needs groups="),
    ],
)
def test_refusals(options, message):
    frame = panel()
    model, data = fitted(frame.assign(town=frame.town.where(frame.index != 7)))
    with pytest.raises(ValueError, match=message):
        model.summary(data, **options)


def test_the_advice_for_a_missing_cluster_works():
    frame = panel()
    _, data = fitted(frame.assign(town=frame.town.where(frame.index != 7)))
    data, (model, expected) = data.dropna(subset=["town"]), fitted(frame.drop(7))
    found = dgd.LinearRegression().fit(data).summary(data, groups=WAYS)
    np.testing.assert_allclose(found.cov, model.summary(expected, groups=WAYS).cov)


def test_a_value_has_one_key_however_it_is_stored():
    def keys(values, type=None):
        return value_keys(Column(pa.array(values, type)))[0].tolist()

    ids = [0, 7, -7, 2**63 - 1, -(2**63)]
    assert keys(ids) == keys(list(map(str, ids)))
    assert keys(ids[:3], pa.int8()) == keys(ids[:3], pa.float32()) == keys(ids[:3])
    assert keys([2**64 - 1], pa.uint64()) == keys([str(2**64 - 1)])
    others = ["0", "-0", "00", "7", "07", "+7", "7a", "-", str(2**64), str(2**64 + 7), "1" * 40]
    assert len(set(keys(others))) == len(others)


def test_keys_are_numbered_as_they_first_come():
    keys = np.random.default_rng(0).integers(0, 3000, 10_000).astype(np.uint64) << np.uint64(50)
    table, (codes, distinct) = KeyTable(), pd.factorize(keys)
    found = [table.numbers(part) for part in np.split(keys, [0, 1, 17, 5000])]
    np.testing.assert_array_equal(np.concatenate(found), codes)
    np.testing.assert_array_equal(table.keys, distinct)
