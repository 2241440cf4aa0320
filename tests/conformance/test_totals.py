"""Laws that every pass obeys. The passes are recorded from real calls, so none is left out."""

import copy
import importlib
import pickle
import pkgutil
from dataclasses import fields, is_dataclass
from functools import partial, reduce
from unittest.mock import patch

import dask
import numpy as np
import pandas as pd
import pytest
from dask._task_spec import convert_legacy_graph
from dask.core import toposort
from scipy import sparse

import dgd
from dgd import thresholds
from dgd.data.census import gaps
from dgd.data.picking import Labels
from dgd.design.effect_learning import Distinct
from dgd.engine.runner import Runner
from dgd.estimators.least_squares import LeastSquares
from dgd.fitting.grouping import Labelled
from dgd.formats.tables.decoding import Decoded
from dgd.formats.tables.index import Census
from dgd.formats.tables.levels import Cells
from dgd.inference.clusters import Clusters
from dgd.inference.nesting import Nesting
from dgd.inference.rank import Components
from dgd.inference.support import Support
from dgd.report.histogram import Histogram
from dgd.rows import Tile
from dgd.rows.reduction import Collected, Reduction
from dgd.solvers.absorbed.pairs import Pairs
from dgd.solvers.descent.svrg import Chains
from dgd.solvers.robust.strata import Sample
from dgd.stats.columns import WithinLevels
from dgd.stats.distribution import ExactMean
from dgd.stats.group_factors import GroupFactors
from dgd.stats.grouped import GroupScores
from dgd.stats.means import Means
from dgd.stats.moments import Triangle
from dgd.stats.precise import PreciseGradient
from dgd.stats.ranks import Ranks
from dgd.stats.sparse_moments import SparseMoments
from dgd.values.column import Column

RNG = np.random.default_rng(0)
X = np.c_[RNG.normal(size=(90, 2)) + np.array([0, 50]), RNG.integers(0, 4, 90)]
Y = X @ [1, 2, 1] + RNG.normal(size=90)
W, GROUPS = RNG.uniform(1, 3, 90), np.arange(90) % 7


def calls(stored, folder):
    """Yield the results of calls that between them make every kind of pass."""
    dense, coded = stored(X, Y, W), stored(X, Y, W, categorical=[2])
    labels = stored(X, GROUPS > 3, categorical=[2]).where("x0 > -9")
    for data in dense, coded, stored(sparse.csr_array(X), Y):
        for solver in "normal", "gd", "sgd":
            model = dgd.LinearRegression(solver=solver, tol=0, max_iter=2, random_state=0)
            yield model.fit(data).coef_
        model = dgd.LinearRegression().fit(data)
        yield list(model.evaluate(data).values())
        yield model.summary(data, cov_type="HC3").stderr
        yield model.summary(data, cov_type="HC1", columns=["x0"]).stderr
        yield model.summary(data, cov_type="cluster", groups=GROUPS).stderr
    model = dgd.LogisticRegression(alpha=0, class_weight="balanced").fit(labels)
    yield model.coef_
    yield model.summary(labels).stderr
    model.report(labels, folder / "report.html")
    yield model.evaluate(labels, by="x2").to_numpy()
    (two := dgd.Ridge().fit(both := stored(X, np.c_[Y, W]))).report(both, folder / "report.html")
    yield two.evaluate(both, by="x2").to_numpy()
    yield model.count_unseen(stored(X + np.array([0, 0, 1]), Y > 0, categorical=[2]))
    yield dgd.LinearRegression().fit(stored(np.c_[X, X[:, 0]], Y)).coef_
    yield dgd.LinearRegression().fit(stored(X, X.sum(axis=1))).coef_
    yield dense.where("x0 > 0").to_zarr(folder / "copy", mode="w").to_dask()[0].compute()
    yield labels.to_zarr(folder / "coded", mode="w").to_dask()[0].compute()
    nested = stored(np.c_[X, X[:, 2] // 2], Y, categorical=[2, 3])
    with dask.config.set({"dgd.memory": "1kB"}):  # no room for XᵀX
        yield dgd.LinearRegression().fit(nested).summary(nested, columns=["x0"]).stderr
    chain = np.c_[np.arange(90) // 3, np.arange(1, 91) // 3]
    with patch.object(thresholds, "MANY_LEVELS", 8), dask.config.set({"dgd.memory": "20kB"}):
        linked = stored(chain, Y, categorical=[0, 1])
        yield dgd.LinearRegression().fit(linked).score(linked)
    yield (each := dgd.PerGroup(dgd.LinearRegression(), by="x2").fit(dense)).stderr_
    yield list(each.evaluate(dense).values())
    panel = stored(np.c_[X, GROUPS, np.arange(90) % 50], np.exp(Y / 50).round() - 7)
    yield (model := dgd.LinearRegression(formula="y ~ x0 | x2 + x3 + x4").fit(panel)).coef_
    yield model.summary(panel, groups=GROUPS).stderr
    yield dgd.GammaRegressor(formula="I(y + 8) ~ x0 | x2 + x3").fit(panel).coef_
    yield dgd.HuberRegressor().fit(coded).coef_
    model = dgd.QuantileRegressor().fit(coded)
    yield model.summary(coded).stderr
    yield list(model.evaluate(coded).values())
    yield dgd.RidgeCV().fit(dense).mse_path_
    yield dgd.LogisticRegressionCV(alphas=[1], cv=2).fit(labels, groups="x2").score_path_
    grades = stored(X, GROUPS % 3, categorical=[2])
    for solver in "newton", "lbfgs":
        model = dgd.LogisticRegression(alpha=0, solver=solver, tol=1e-4).fit(grades)
        yield list(model.evaluate(grades).values())
    yield dgd.RidgeCV(cv=3).fit(dense).mse_path_
    yield dgd.Ridge().fit(stored(np.sin(np.outer(Y, range(300))), Y)).coef_
    gappy = stored(np.where(X > 51, np.nan, X), Y)
    yield gappy.fillna("mean").to_dask()[0].compute()
    formula = "y ~ bs(fill(x1, 'mean'), df=4) + C(x2, min_count=2) * cut(x0, [0])"
    yield dgd.Ridge(formula=formula).fit(gappy).coef_
    kept = dgd.open_dataset(pd.DataFrame({"x": Y, "y": W, "g": GROUPS}), target="y", keep="g")
    yield dgd.Ridge(formula="y ~ C(g)").fit(kept.to_zarr(folder / "kept", mode="w")).coef_
    yield len(str(gaps(gappy.source)))
    yield dgd.StandardScaler().fit(gappy).scale_
    yield (
        dgd.LogisticRegression(solver="sgd", tol=0.1, random_state=0)
        .fit(stored(X, Y.mean() < Y))
        .coef_
    )
    with pytest.raises(dgd.DataError, match="separable"):
        dgd.LogisticRegression(alpha=0).fit(stored(X, X[:, 0] > 0))
    with pytest.raises(dgd.DivergenceError):
        dgd.LinearRegression(learning_rate=1.0).fit(dense)


def contents(value):
    """Flatten a total into its numbers, apart from the form in which it holds them."""
    match value:
        case Means():
            value = [value.values, value.weight, value.count]
        case Triangle():
            value = value.whole()
        case SparseMoments():
            value = value.centred(len(value.dense.means.shift) - 1)
        case PreciseGradient():
            value = value.rounded()
        case Clusters():
            value = copy.deepcopy(value).sums()
        case WithinLevels():
            value = [[R.T @ R for R in value.factors], value.weights, value.counts]
        case Components():
            value = value.roots()
        case Support():
            value = np.sign(value.highest * 1.0 - value.lowest)
        case Histogram():
            value = [value.weights.sum(), value.y_sums.sum()]
        case Ranks():
            value = value.bins()
        case Labelled():
            value = [value.total, sorted(value.labels)]
        case GroupScores():
            value = value.groups
        case GroupFactors():
            value = [value.table.keys % 2**20, value.records]
        case Labels():
            value = sorted(map(int, value.labels))
        case Sample():
            value = value.trimmed()
        case ExactMean():
            value = value.value
        case Distinct():
            value = [value.table.keys, value.counts[: len(value.table)]]
        case Pairs():
            pieces = ((range(*value.starts[k : k + 2]), k) for k in range(len(value.starts) - 2))
            value = [
                sparse.csr_array((p.weights, p.columns, p.starts.astype(int))).toarray()
                for p in map(value.part, pieces)
            ]
        case Nesting():
            value = [each is None for each in value.clusters]
        case Collected():
            value = [each.row_numbers() if isinstance(each, Tile) else each for each in value.items]
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return np.concatenate([[], *map(contents, value)])
    return np.ravel([] if value is None else value)


def kinds_in(value):
    parts = (
        vars(value).values() if is_dataclass(value) else value if isinstance(value, list) else ()
    )
    return {type(value)}.union(*map(kinds_in, parts))


def merged(first, second):
    before = pickle.dumps(second)
    first.merge(second)
    assert pickle.dumps(second) == before, f"{type(first)} changed its argument"
    return first


def in_any_grouping(totals):
    if len(totals) == 1:
        return totals[0]
    border = RNG.integers(1, len(totals))
    return merged(in_any_grouping(totals[:border]), in_any_grouping(totals[border:]))


def test_every_total_merges_in_any_grouping(small_blocks, monkeypatch, tmp_path):
    seen, real = set(), Runner.reduce

    def checked(runner, reduction, rows=None):
        tiles = real(
            runner, Reduction("tiles", Collected, partial(Collected.add, function=copy.copy))
        )
        tiles = [piece for tile in tiles.items for piece in tile.pieces(1)]
        whole, parts = reduction.start(), [reduction.start() for _ in tiles]
        for tile, part in zip(tiles, parts, strict=True):
            reduction.add(whole, tile)
            reduction.add(part, tile)
        parts.insert(RNG.integers(len(parts)), reduction.start())  # a block without rows
        if isinstance(whole, Chains):  # each chain starts afresh, so only merging is associative
            whole = reduce(merged, copy.deepcopy(parts))
        expected, found = contents(whole), contents(in_any_grouping(parts))
        np.testing.assert_allclose(found, expected, 1e-9, 1e-9, err_msg=reduction.name)
        seen.update(kinds_in(whole))
        return real(runner, reduction, rows)

    monkeypatch.setattr(Runner, "reduce", checked)
    list(calls(dgd.Dataset, tmp_path))
    modules = (found.name for found in pkgutil.walk_packages(dgd.__path__, "dgd."))
    kinds = (kind for name in modules for kind in vars(importlib.import_module(name)).values())
    totals = {kind for kind in kinds if isinstance(kind, type) and "merge" in vars(kind)}
    others = {LeastSquares, Census, Cells}  # a model; and the totals of the next test
    assert {kind for kind in totals if is_dataclass(kind)} - seen == others


def test_a_census_merges_in_any_grouping():
    batches = [Column.of(RNG.integers(0, 40, 9).astype(str)).distinct()[0] for _ in range(12)]
    whole, parts = Census.zero(["town"]), [Census.zero(["town"]) for _ in batches]
    for at, (part, distinct) in enumerate(zip(parts, batches, strict=True)):
        for total in whole, part:
            total.add((at // 3, Decoded(9, None, [distinct], {}, at == 5)))
    found = in_any_grouping([Census.zero(["town"]), *parts])
    assert (found.n_rows, found.has_empty_rows) == (dict.fromkeys(range(4), 27), True)
    expected = list(dict.fromkeys(cell for each in batches for cell in each.values.to_pylist()))
    for total in whole, found:
        assert total.cells[0].united()[0].values.to_pylist() == expected


@pytest.mark.slow
def test_any_task_may_run_twice(small_blocks, monkeypatch, tmp_path):
    monkeypatch.setattr(thresholds, "LOCAL_MERGE_BYTES", 0)
    names = set()

    def twice(graph, keys, **_):
        graph, values = (
            convert_legacy_graph(dict(getattr(graph, "__dask_graph__", lambda: graph)())),
            {},
        )
        for key in toposort(graph):
            graph[key](values)
            values[key] = graph[key](values)
            names.add(str(key).split("-")[1])
        return nested(keys, values)

    def nested(keys, values):
        return [nested(key, values) for key in keys] if isinstance(keys, list) else values[keys]

    def stored(*arrays, **options):
        return dgd.Dataset(*arrays, **options).to_zarr(next(paths), chunk_rows=32)

    paths = (tmp_path / f"{number}.zarr" for number in range(1000))
    results = []
    for scheduler in "sync", twice:
        with dask.config.set({"scheduler": scheduler, "dgd.cache": False}):
            results.append(list(calls(stored, tmp_path)))
    np.testing.assert_equal(*results)
    assert {"merge", "moments", "gradient", "summary", "write"} <= names
