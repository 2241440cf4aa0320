"""Ids name the same groups through any view, and however long they are."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from panels import panel
from sklearn.metrics import r2_score, roc_auc_score

import dgd
from dgd import thresholds
from dgd.fitting import grouping

ROWS = panel(kept=1, moving=1)[["x", "firm", "y"]]
close = np.testing.assert_allclose


def scaled(data):
    return dgd.StandardScaler().fit(data).transform(data)


def mapped(data):
    return data.map(lambda X, y: (np.minimum(X, 9) / 2, y))  # which would merge most firms


def changed_x(view):
    """Return the rows with x as a view has it, and the firms as they were."""
    return ROWS.assign(x=view(dgd.open_dataset(ROWS, target="y")).to_dask()[0].compute()[:, 0])


@pytest.fixture(params=["frame", "csv", "zarr", "arrays"])
def data(request, tmp_path):
    if request.param == "arrays":
        return dgd.Dataset(ROWS[["x", "firm"]].to_numpy(), ROWS.y, feature_names=["x", "firm"])
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    data = dgd.open_dataset(path if request.param == "csv" else ROWS, target="y")
    return data.to_zarr(tmp_path / "rows.zarr") if request.param == "zarr" else data


@pytest.fixture(params=[scaled, mapped, lambda data: scaled(mapped(data)).dropna()])
def view(request):
    return request.param


@pytest.mark.parametrize("formula", [None, "y ~ x"])
def test_each_group_has_its_model_through_a_view(data, view, formula, tmp_path):
    model, rows = dgd.PerGroup(dgd.LinearRegression(formula=formula), by="firm"), changed_x(view)
    model.fit(data := view(data))
    lines = rows.groupby("firm")[["x", "y"]].apply(lambda own: np.polyfit(own.x, own.y, 1))
    assert model.groups_.tolist() == lines.index.tolist()
    close(np.c_[model.coef_, model.intercept_], np.stack(lines), 1e-7)
    expected = [np.polyval(lines[row.firm], row.x) for row in rows.itertuples()]
    close(model.predict(data), expected, 1e-7)
    model.write_predictions(data, tmp_path / "out.parquet", keep=["firm"])
    assert pd.read_parquet(tmp_path / "out.parquet").firm.astype(int).tolist() == list(rows.firm)


def test_effects_are_absorbed_through_a_view(data, view):
    model, rows = dgd.LinearRegression(formula="y ~ x | firm"), changed_x(view)
    effects, expected = model.fit(rows).fixed_effects_["firm"].to_series(), model.predict(rows)
    model.fit(data := view(data))
    pd.testing.assert_series_equal(model.fixed_effects_["firm"].to_series(), effects)
    close(model.predict(data), expected)
    close(model.predict(rows), expected)


def test_scores_clusters_and_folds_have_their_groups_through_a_view(data, view):
    model, rows, data = dgd.LinearRegression(formula="y ~ x"), changed_x(view), view(data)
    scores, errors = model.fit(rows).evaluate(rows, by="firm"), model.summary(rows, groups="firm")
    found = model.fit(data).evaluate(data, by="firm")
    assert found.index.tolist() == sorted(set(ROWS.firm))
    close(found, scores)
    close(model.summary(data, groups="firm").stderr, errors.stderr)
    search = dgd.RidgeCV(formula="y ~ x", cv=3)
    expected = search.fit(rows, groups="firm").mse_path_
    close(search.fit(data, groups="firm").mse_path_, expected)


def test_a_column_that_a_map_makes_has_the_values_of_that_map():
    data = dgd.open_dataset(ROWS, target="y")
    data = scaled(data.map(lambda X, y: (np.c_[X[:, 0], X[:, 1] // 10], y), ["x", "tens"]))
    assert dgd.PerGroup(dgd.Ridge(), by="tens").fit(data).groups_.tolist() == [0, 1, 2]


def test_ids_that_were_stored_after_a_scaler_are_refused(tmp_path):
    view, model = scaled(dgd.open_dataset(ROWS, target="y")), dgd.LinearRegression()
    for data in view.persist(), view.to_zarr(tmp_path / "rows.zarr"):
        for other in dgd.PerGroup(model, by="firm"), dgd.Ridge(formula="y ~ x | firm"):
            with pytest.raises(dgd.DataError, match=r"'firm' holds ids.*after a scaler.*keep"):
                other.fit(data)
        with pytest.raises(dgd.DataError, match="'firm' holds ids"):
            model.fit(data).evaluate(data, by="firm")
        assert len(model.evaluate(data.as_given(), by="firm")) == ROWS.firm.nunique()
    kept = scaled(dgd.open_dataset(ROWS, target="y", keep=["firm"])).to_zarr(tmp_path / "kept.zarr")
    assert dgd.PerGroup(model, by="firm").fit(kept).groups_.tolist() == sorted(set(ROWS.firm))


@pytest.mark.parametrize(
    "ids",
    [[2**53, 2**53 + 1, 2**53 + 2], [2**63 + 1, 2**63 + 2, 5], [2**62 + 1, 2**62 + 2, np.nan]],
)
@pytest.mark.parametrize("form", ["list", "pandas", "polars", "name"])
def test_long_ids_stay_apart(ids, form):
    rows, model = ROWS[["x", "y"]], dgd.LinearRegression(formula="y ~ x").fit(ROWS)
    by = [ids[each % 3] for each in ROWS.firm]
    if form != "list":
        by = pd.Series([each if each == each else None for each in by], dtype="UInt64")
    if form == "name":
        rows, by = rows.assign(id=by), "id"
    found = model.evaluate(rows, by=pl.from_pandas(by) if form == "polars" else by)
    for at, each in enumerate(ids):
        own = rows[ROWS.firm % 3 == at]
        place = found.index.tolist().index(each if each == each else None)
        close(found.r2.iloc[place], r2_score(own.y, model.predict(own)))


@pytest.mark.parametrize("tile_rows", [5, 1000])
def test_groups_whose_keys_clash_stay_apart(monkeypatch, tile_rows):
    rows = panel(kept=1).sort_values("firm")
    rows = rows.assign(id=rows.firm // 3 * 7919 + 2**60)
    model = dgd.LogisticRegression(formula="sold ~ x").fit(rows)
    monkeypatch.setattr(grouping, "_N_KEYS", 17)
    monkeypatch.setattr(thresholds, "TILE_ROWS", tile_rows)
    seeds, real = set(), grouping.keys_of
    monkeypatch.setattr(grouping, "keys_of", lambda own, seed: seeds.add(seed) or real(own, seed))
    found, groups = model.evaluate(rows, by="id"), rows.groupby("id")
    assert len(seeds) > 1
    assert found.n_samples.to_dict() == groups.size().to_dict()
    close(found.roc_auc, groups[["sold", "x"]].apply(lambda own: roc_auc_score(own.sold, own.x)))
