"""Two-stage least squares, against its formula."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from panels import fixest_errors, panel, partialled, remaining

import dgd

ROWS = panel(kept=0.6)
close = np.testing.assert_allclose


def two_stages(rows, effects, constant, cov_type, groups):
    """Return the coefficients of x and d, their errors, and those of the first stage."""
    w, columns = rows.w.to_numpy(), rows.assign(one=1.0)[["y", "d", "z", "z2", "x", "one"]]
    columns = columns.to_numpy()[:, : 5 + constant]
    columns = partialled(rows, effects, columns, w) if effects else columns
    y, d, Z, given = columns[:, 0], columns[:, 1], columns[:, 2:], columns[:, 4:]
    first = np.linalg.solve((Z.T * w) @ Z, (Z.T * w) @ d)
    X = np.c_[given, Z @ first]
    coef = np.linalg.solve((X.T * w) @ X, (X.T * w) @ y)
    residuals = y - np.c_[given, d] @ coef
    errors = fixest_errors(rows, effects, X, w, residuals, cov_type, groups)
    # Wald's statistic, from the errors of the two coefficients and of their sum.
    mixed = np.c_[Z[:, 0], Z[:, 1] - Z[:, 0], given]
    a, b, both = (
        fixest_errors(rows, effects, own, w, d - Z @ first, cov_type, groups)[j] ** 2
        for own, j in ((Z, 0), (Z, 1), (mixed, 0))
    )
    V = np.array([[a, (both - a - b) / 2], [(both - a - b) / 2, b]])
    return coef[[0, -1]], errors[[0, -1]], first[:2] @ np.linalg.solve(V, first[:2]) / 2, residuals


@pytest.mark.parametrize(
    ("cov_type", "groups"), [("nonrobust", ()), ("HC1", ()), ("cluster", ["firm"])]
)
@pytest.mark.parametrize("rest", ["", "- 1", "| firm", "| person + year"])
def test_instruments_give_the_two_stage_fit(rest, cov_type, groups, tmp_path):
    effects, data = rest[2:].split(" + ") if "|" in rest else [], dgd.open_dataset(ROWS, weight="w")
    dgd.LinearRegression(formula=f"y ~ x + [d ~ z + z2] {rest}").fit(data).save(tmp_path / "m.npz")
    model, left = dgd.load(tmp_path / "m.npz"), remaining(ROWS, effects)
    coef, errors, f, residuals = two_stages(left, effects, not rest, cov_type, groups)
    summary = model.summary(
        None if cov_type == "nonrobust" else data, cov_type=cov_type, groups=groups or None
    )
    assert model.term_names_ == summary.names[-2:] == ["x", "d"]
    close([model.coef_, summary.stderr[-2:]], [coef, errors], 1e-7)
    close(summary.first_stage_f["d"], f, 1e-7)
    assert "first-stage F" in str(summary)
    rows = left[["x", "d", *effects]]  # new rows need no instruments
    close(model.predict(rows), left.y - residuals, atol=1e-7)
    close(duckdb.sql(model.to_sql("rows")).df().prediction, left.y - residuals, atol=1e-7)
    mean = 0 if rest == "- 1" else np.average(left.y, weights=left.w)
    close(summary.r2, 1 - left.w @ residuals**2 / (left.w @ (left.y - mean) ** 2), 1e-7)


def test_terms_and_instruments_may_be_categories():
    rows = ROWS.assign(side=np.where(ROWS.z > 0, "right", "left"))
    coded = rows.join(pd.get_dummies(rows.kind, dtype=float)).assign(right=1.0 * (rows.z > 0))
    model = dgd.LinearRegression(formula="y ~ kind + [d + x ~ side + z2 + side:z2]").fit(rows)
    plain = dgd.LinearRegression(formula="y ~ b + c + [d + x ~ right * z2]").fit(coded)
    found, expected = model.summary(rows, cov_type="HC1"), plain.summary(coded, cov_type="HC1")
    assert found.names == ["intercept", "kind[b]", "kind[c]", "d", "x"]
    close(found.to_frame(), expected.to_frame(), 1e-8)
    close(*(list(each.first_stage_f.values()) for each in (found, expected)), 1e-8)
    close(found.intervals(rows[["kind", "d", "x"]]), expected.intervals(coded), 1e-7)


def test_a_repeated_instrument_changes_nothing():
    rows = ROWS.assign(twice=2 * ROWS.z + ROWS.x)
    found, expected = (
        dgd.LinearRegression(formula=f"y ~ x + [d ~ {own}]").fit(rows).summary(rows, groups="firm")
        for own in ("z + twice", "z")
    )
    close(found.to_frame(), expected.to_frame(), 1e-7)
    close(found.first_stage_f["d"], expected.first_stage_f["d"], 1e-7)


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (dgd.LinearRegression(), "y ~ [d + x ~ z]", "too few instruments"),
        (dgd.LinearRegression(), "y ~ x + [d ~ x]", "too few instruments"),
        (dgd.LinearRegression(), "y ~ x + [d ~ I(2 * x)]", "too few instruments"),
        (dgd.LinearRegression(), "y ~ x + [d ~ region] | firm", "too few instruments"),
        (dgd.LinearRegression(), "y ~ d + [d ~ z]", "endogenous term"),
        (dgd.Ridge(), "y ~ [d ~ z]", "for LinearRegression"),
        (dgd.PoissonRegressor(), "count ~ [d ~ z]", "for LinearRegression"),
    ],
)
def test_what_cannot_be_instrumented_is_refused(model, formula, message):
    with pytest.raises(ValueError, match=message):
        model.set_params(formula=formula).fit(ROWS)
