"""Errors that cannot be estimated are refused, or are NaN and named. They are never noise."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import dgd

N = 120
RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, N))
Y, FIRM, ROW = X + NOISE, np.arange(N) % 12, np.arange(N)
C = pd.Categorical


def summarise(terms, y=Y, model=None, **options):
    frame = pd.DataFrame(terms).astype({n: float for n, c in terms.items() if c.dtype == bool})
    options = {"cov_type": "cluster"} | options if "groups" in options else options
    return (model or dgd.LinearRegression()).fit(frame, y).summary((frame, y), **options)


def assert_unsupported(summary, names):
    errors = summary.to_frame().stderr
    assert summary.unsupported == errors.index[errors.isna()].tolist() == names
    assert repr(names[0]) in str(summary)


@pytest.mark.parametrize("coding", [(0, 1), (1, 2), (-1, 1)])
@pytest.mark.parametrize("solver", ["normal", "gd"])
def test_a_treatment_of_one_cluster_in_two_is_refused(coding, solver):
    model = dgd.LinearRegression(solver=solver)
    with pytest.raises(dgd.DataError, match="these 2 clusters"):
        summarise({"treated": np.array(coding)[ROW % 2]}, model=model, groups=ROW % 2)


@pytest.mark.parametrize("few", [False, True])
@pytest.mark.parametrize(
    ("treated", "names"),
    [
        (FIRM == 3, ["treated"]),
        ((FIRM == 3) & (ROW > 60), ["treated"]),
        (FIRM != 3, ["intercept", "treated"]),
        (C(FIRM != 3), ["intercept", "treated[True]"]),
    ],
)
def test_a_treatment_of_one_cluster_has_no_error(treated, names, few):
    terms = {"x": X, "treated": treated}
    summary = summarise(terms, groups=FIRM, columns=list(terms) if few else None)
    assert_unsupported(summary, names)
    assert np.isnan(summary.f_statistic)


def test_so_it_is_for_any_coding_family_and_layout():
    assert_unsupported(summarise({"x": X, "t": 5.0 + (FIRM == 3)}, groups=FIRM), ["intercept", "t"])
    counts, poisson = np.round(Y**2), dgd.PoissonRegressor(alpha=0)
    assert_unsupported(summarise({"x": X, "t": FIRM == 3}, counts, poisson, groups=FIRM), ["t"])
    rows = sparse.csr_array(np.c_[X, FIRM == 3]), Y
    model = dgd.LinearRegression().fit(*rows)
    assert_unsupported(model.summary(rows, cov_type="cluster", groups=FIRM, columns=["x1"]), ["x1"])


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_effects_nested_in_the_clusters(fit_intercept, small_blocks):
    model = dgd.LinearRegression(fit_intercept=fit_intercept)
    summary = summarise({"firm": C(FIRM), "x": X}, model=model, groups=FIRM // 2)
    assert_unsupported(summary, summary.names[:-1])
    x, y = (pd.Series(v).groupby(FIRM).transform(lambda v: v - v.mean()) for v in (X, Y))
    within = sm.OLS(y, sm.add_constant(x))
    within = within.fit(cov_type="cluster", cov_kwds={"groups": FIRM // 2}, use_t=True)
    found = [summary.stderr[-1], summary.pvalues[-1]]
    assert found == pytest.approx([within.bse.iloc[1], within.pvalues.iloc[1]])
    assert np.isnan(summary.intervals(pd.DataFrame({"firm": C(FIRM), "x": X}))).all()


@pytest.mark.parametrize(("n_singletons", "n_regions"), [(1, 1), (7, 1), (0, 2)])
def test_more_terms_than_clusters_is_no_fault(n_singletons, n_regions):
    year = ROW // 12
    used = (n_singletons <= FIRM) | (year == 0)
    terms = {"x": X, "firm": C(FIRM), "year": C(year * n_regions + FIRM % n_regions)}
    summary = summarise({n: c[used] for n, c in terms.items()}, Y[used], groups=FIRM[used])
    assert {name.partition("[")[0] for name in summary.unsupported} <= {"intercept", "firm"}
    assert summary.stderr[1] > 0.01


def test_effects_as_columns_of_numbers():
    terms = {"x": X, **{f"firm{j}": j == FIRM for j in range(1, 12)}}
    assert_unsupported(summarise(terms, groups=FIRM, columns=["x"]), ["intercept"])


@pytest.mark.parametrize("cov_type", ["HC0", "HC1"])
def test_a_row_of_leverage_one(cov_type):
    frame = pd.DataFrame({"x": X, "shop": C(np.where(ROW == 7, 2, ROW % 2))})
    summary = summarise(dict(frame), cov_type=cov_type)
    assert_unsupported(summary, ["shop[2]"])
    assert np.flatnonzero(np.isnan(summary.intervals(frame)[:, 0])).tolist() == [7]


def test_a_level_whose_residuals_are_all_zero():
    summary = summarise({"arm": C(ROW % 2)}, Y * (ROW % 2) + 0.1, cov_type="HC1")
    assert_unsupported(summary, ["intercept"])


def test_very_unequal_noise_is_not_taken_for_none():
    y = NOISE * np.where(FIRM % 2, 1e5, 1)
    summary = summarise({"arm": C(FIRM % 2)}, y, cov_type="HC0")
    assert summary.stderr[0] == pytest.approx(y[::2].std() / np.sqrt(N / 2), rel=1e-4)


def test_new_rows_that_depend_on_an_alias_have_no_interval():
    summary = summarise({"a": X, "b": 2 * X + 1, "same": np.full(N, 3.0)})
    new = pd.DataFrame({"a": [1, 1, 1, np.nan], "b": [3, 4, 3, 3], "same": [3, 3, 4, 3]})
    found = summary.intervals(new, missing="nan")
    np.testing.assert_allclose(found[0], summarise({"a": X}).intervals(new[["a"]][:1])[0])
    assert np.isnan(found[1:]).all()
    assert np.isnan(summary.intervals(new[:3])[1:]).all()


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
@pytest.mark.parametrize("solver", ["normal", "gd"])
def test_without_residuals_there_are_no_errors(solver, cov_type):
    model = dgd.LinearRegression(solver=solver)
    for y in 0.1 * X + 0.3 * NOISE, 1e9 + X, np.full(N, 0.1):
        with pytest.raises(dgd.DataError, match="perfect"):
            summarise({"x": X, "z": NOISE}, y, model, cov_type=cov_type)
    with pytest.raises(dgd.DataError, match="2 rows for 2 parameters"):
        summarise({"x": X[:2]}, Y[:2], model, cov_type=cov_type)


def test_tiny_residuals_need_the_rows_after_a_merge():
    x, y = X[:, None], X + 1e-9 * NOISE
    model = dgd.LinearRegression().partial_fit(x[:50], y[:50]).partial_fit(x[50:], y[50:])
    with pytest.raises(dgd.DataError, match=r"summary\(data\)"):
        model.summary()
    expected = sm.OLS(y, sm.add_constant(x)).fit().bse
    np.testing.assert_allclose(model.summary((x, y)).stderr, expected, rtol=1e-5)


def test_a_fit_that_stopped_early_is_refused():
    model = dgd.LinearRegression(solver="gd", learning_rate=0.1, max_iter=3)
    with pytest.warns(ConvergenceWarning), pytest.raises(dgd.DataError, match="short of"):
        summarise({"x": X}, model=model)
