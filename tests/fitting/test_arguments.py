"""Beside a frame, the target, the weights and the offset may each be a name or an array."""

from itertools import product

import dask.dataframe as dd
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from panels import panel
from sklearn.linear_model import LinearRegression

import dgd

ROWS = panel()[["x", "y", "w", "d", "o", "firm"]]
FRAMES = {
    "pandas": lambda rows: rows,
    "polars": pl.from_pandas,
    "lazy": lambda rows: pl.from_pandas(rows).lazy(),
    "arrow": lambda rows: pa.Table.from_pandas(rows, preserve_index=False),
    "dask": lambda rows: dd.from_pandas(rows, npartitions=2),
}
close = np.testing.assert_allclose


@pytest.mark.parametrize("formula", [None, "y ~ x + d"])
@pytest.mark.parametrize("library", FRAMES)
def test_names_and_arrays_mix(library, formula):
    X, y = ROWS[["x", "d"]], ROWS.y - ROWS.o
    exact = LinearRegression().fit(X, y, ROWS.w)
    for named in product(["y", None], ["w", None], ["o", None]):
        frame = FRAMES[library](ROWS[["x", *filter(None, named), "d"]])
        *given, offset = (n or ROWS[own].to_numpy() for n, own in zip(named, "ywo", strict=True))
        model = dgd.LinearRegression(formula=formula).fit(frame, *given, offset=offset)
        assert model.term_names_ == ["x", "d"]
        close(model.coef_, exact.coef_)
        rmse = np.average((y - exact.predict(X)) ** 2, weights=ROWS.w) ** 0.5
        close(model.evaluate(frame, *given, offset=offset)["rmse"], rmse)


def test_every_call_takes_a_named_target_beside_an_array_of_weights():
    rows, w = ROWS[["x", "y", "firm"]], ROWS.w.to_numpy()
    data = dgd.open_dataset(ROWS, target="y", features=["x"], weight="w")
    model, expected = dgd.LinearRegression().fit(rows[["x", "y"]], "y", w), dgd.LinearRegression()
    assert model.target_names_ == expected.fit(data).target_names_
    close(model.score(rows, sample_weight=w), expected.score(data))
    close(model.evaluate(rows, "y", w, by="firm"), expected.evaluate(data, by="firm"))
    errors = expected.summary(data, groups="firm").stderr
    close(model.summary((rows, "y", w), groups="firm").stderr, errors)
    close(model.partial_fit(rows, "y", w).coef_, expected.coef_)
    each = dgd.PerGroup(dgd.LinearRegression(), by="firm")
    coef, score = each.fit(data).coef_, each.score(data)
    close(each.fit(rows, "y", w).coef_, coef)
    close(each.score(rows, "y", w), score)
    search = dgd.RidgeCV(formula="y ~ x", cv=3)
    errors = search.fit(rows, rows.y, w, groups="firm").mse_path_
    close(search.fit(rows, "y", w, groups="firm").mse_path_, errors)
    with pytest.raises(dgd.DataError, match="'yy'"):
        model.fit(rows, "yy", w)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow", "dask"])
def test_groups_of_text_are_no_feature_beside_an_array(library):
    rows, w = ROWS[["x", "y"]].assign(user=ROWS.firm.map("u{}".format)), ROWS.w.to_numpy()
    expected = dgd.RidgeCV(cv=3).fit(rows[["x"]], rows.y, w, groups=rows.user).mse_path_
    close(dgd.RidgeCV(cv=3).fit(FRAMES[library](rows), "y", w, groups="user").mse_path_, expected)


def test_a_scaler_takes_the_name_of_the_weights():
    scaler = dgd.StandardScaler().fit(ROWS[["x", "w"]], sample_weight="w")
    close(scaler.mean_, [np.average(ROWS.x, weights=ROWS.w)])
    close(scaler.transform(ROWS[["x", "w"]])[:, 0], (ROWS.x - scaler.mean_) / scaler.scale_)
