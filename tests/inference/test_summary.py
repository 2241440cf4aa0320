"""Standard errors against statsmodels; partial_fit and merge against one fit."""

import dask
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from cases import boston, case_b, case_s, nist, noisy

import dgd
from dgd.engine.runner import Runner

KINDS = ["nonrobust", "HC0", "HC1", "HC3", "cluster"]


def shops(n=900, n_shops=6, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": rng.normal(size=n),
            "shop": pd.Categorical(rng.permutation(n) % n_shops),
            "b": rng.random(n) * 50,
            "day": pd.Categorical(rng.choice(["mo", "tu", "we"], n)),
        }
    )
    return frame, frame.a + frame.b / 20 + frame.shop.cat.codes % 3 + rng.normal(size=n) * (
        1 + frame.b / 50
    )


def dummies(frame, model):
    wide = pd.get_dummies(frame, dtype=float, prefix_sep="[")
    wide.columns = [name + "]" * ("[" in name) for name in wide]
    return wide[model.term_names_].to_numpy()


@pytest.mark.parametrize(
    ("cov_type", "expected"),
    [
        ("nonrobust", [0.93808315, 0.28284271]),
        ("HC0", [0.74135012, 0.18547237]),
        ("HC1", [0.95707889, 0.23944380]),
        ("HC3", [1.68923663, 0.42976026]),
        ("cluster", [0.61579217, 0.17435596]),
    ],
)
@pytest.mark.parametrize("solver", ["normal", "gd"])
def test_known_errors(cov_type, expected, solver, anywhere, tmp_path):
    data = dgd.Dataset(*case_s()).to_zarr(tmp_path / "s", chunk_rows=2)
    groups = [0, 0, 1, 1, 2] if cov_type == "cluster" else None
    summary = (
        dgd.LinearRegression(solver=solver)
        .fit(data)
        .summary(data, cov_type=cov_type, groups=groups)
    )
    assert summary.stderr == pytest.approx(expected, rel=1e-7)


def test_known_logistic_errors():
    data = case_s()[0], [0, 1, 0, 1, 1]
    summary = dgd.LogisticRegression(alpha=0).fit(*data).summary(data)
    assert summary.stderr == pytest.approx([2.80600001, 0.97485244], rel=1e-7)


@pytest.mark.parametrize("cov_type", KINDS)
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_shops", [6, 300])
def test_weighted_least_squares_with_categories(cov_type, fit_intercept, n_shops, small_blocks):
    frame, y = shops(n_shops=n_shops)
    weight = 1.0 + np.arange(len(y)) % 3
    groups = np.arange(len(y)) // 2 if cov_type == "cluster" else None
    model = dgd.LinearRegression(fit_intercept=fit_intercept).fit(frame, y, weight)
    X = np.c_[np.ones((len(y), int(fit_intercept))), dummies(frame, model)]
    options = {"cov_kwds": {"groups": groups}} if groups is not None else {}
    peer, with_constant = (
        sm.WLS(y.to_numpy(), columns, weight).fit(cov_type=cov_type, use_t=True, **options)
        for columns in (X, sm.add_constant(np.delete(X, 0 if fit_intercept else 1, axis=1)))
    )
    summary = model.summary((frame, y, weight), cov_type=cov_type, groups=groups)
    for ours, theirs in [
        (summary.coef, peer.params),
        (summary.stderr, peer.bse),
        (summary.pvalues, peer.pvalues),
        (summary.conf_int(0.1), peer.conf_int(0.1)),
        ([summary.r2, summary.adjusted_r2], [peer.rsquared, peer.rsquared_adj]),
        ([summary.aic, summary.bic], [peer.aic, peer.bic]),
        ([summary.f_statistic, summary.f_pvalue], [with_constant.fvalue, with_constant.f_pvalue]),
    ]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-200)
    band = peer.get_prediction(X[:9], weights=np.ones(9))
    if groups is not None:  # statsmodels has t on G − 1 for coefficients, but not for these
        band.dist_args = (groups.max(),)
    np.testing.assert_allclose(summary.intervals(frame[:9]), band.conf_int())
    np.testing.assert_allclose(summary.intervals(frame[:9], "prediction"), band.conf_int(obs=True))
    few = model.summary((frame, y, weight), cov_type=cov_type, groups=groups, columns=["b", "day"])
    assert few.names[fit_intercept:] == ["b", "day[tu]", "day[we]"]
    np.testing.assert_allclose(few.stderr, summary.to_frame().stderr[few.names])


@pytest.mark.parametrize("cov_type", KINDS)
@pytest.mark.parametrize("name", ["LogisticRegression", "PoissonRegressor"])
def test_generalised_models(name, cov_type):
    frame, y = shops()
    y, family = (
        (y > 2, sm.families.Binomial())
        if name[0] == "L"
        else (y.abs().round(), sm.families.Poisson())
    )
    groups = np.arange(len(y)) % 40 if cov_type == "cluster" else None
    model = getattr(dgd, name)(alpha=0).fit(frame, y)
    X = sm.add_constant(dummies(frame, model))
    options = {"cov_kwds": {"groups": groups}} if groups is not None else {}
    peer = sm.GLM(y.to_numpy(float), X, family).fit(cov_type=cov_type, tol=1e-13, **options)
    if cov_type in ("HC1", "HC3"):  # statsmodels gives HC0 for both
        variance = family.variance(peer.mu)
        bread = np.linalg.inv(X.T * variance @ X)
        leverage = variance * np.sum(X @ bread * X, axis=1)
        shrinkage = np.sqrt(peer.df_resid / len(y)) if cov_type == "HC1" else 1 - leverage
        influence = (X * (peer.resid_response / shrinkage)[:, None]) @ bread
        peer._results.cov_params_default = influence.T @ influence
    summary = model.summary((frame, y), cov_type=cov_type, groups=groups)
    np.testing.assert_allclose(
        summary.to_frame()[["coef", "stderr"]].T, [peer.params, peer.bse], rtol=1e-6
    )
    assert [summary.aic, summary.r2] == pytest.approx(
        [peer.aic, 1 - peer.deviance / peer.null_deviance]
    )
    np.testing.assert_allclose(
        summary.intervals(frame[:9]), peer.get_prediction(X[:9]).conf_int(), rtol=1e-6
    )


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
@pytest.mark.parametrize("constant", ["column", "shares", None])
def test_r2_and_f_are_centred_if_the_columns_hold_a_constant(constant, cov_type):
    X, y = noisy(60, 2)
    own = {"column": np.full(60, 2.0), "shares": 1 - X.sum(axis=1), None: X[:, 0] ** 2}[constant]
    data = np.c_[X, own], y + 10
    model = dgd.LinearRegression(fit_intercept=False).fit(*data)
    peer = sm.OLS(y + 10, sm.add_constant(X) if constant else data[0]).fit(cov_type=cov_type)
    summary = model.summary(data, cov_type=cov_type)
    found = [summary.r2, summary.adjusted_r2, summary.f_statistic, *summary.f_df]
    expected = [peer.rsquared, peer.rsquared_adj, peer.fvalue, peer.df_model, peer.df_resid]
    assert found == pytest.approx(expected)
    assert ("uncentred R²" in str(summary)) == (constant is None)


def test_a_saved_direct_fit_needs_no_data(tmp_path):
    X, y = boston()
    weight = np.arange(len(y)) % 3
    dgd.LinearRegression().fit(X, y, weight).save(tmp_path / "m.npz")
    summary, used = dgd.load(tmp_path / "m.npz").summary(), weight > 0
    peer = sm.WLS(y[used], sm.add_constant(X[used]), weight[used]).fit()
    np.testing.assert_allclose([*summary.stderr, summary.aic], [*peer.bse, peer.aic], rtol=1e-9)


@pytest.mark.parametrize(("name", "digits"), [("Norris", 11), ("Longley", 10), ("Filip", 6)])
def test_certified_standard_errors(name, digits):
    from mpmath import matrix, mp

    X, y, _ = nist(name)
    with mp.workdps(80):
        A = matrix(np.c_[np.ones(len(y)), X].tolist())
        inverse, b = (A.T * A) ** -1, matrix(y.tolist())
        variance = mp.norm(A * (inverse * (A.T * b)) - b) ** 2 / (A.rows - A.cols)
        expected = [float(mp.sqrt(variance * inverse[j, j])) for j in range(A.cols)]
    np.testing.assert_allclose(
        dgd.LinearRegression().fit(X, y).summary().stderr, expected, rtol=10.0**-digits
    )


@pytest.mark.parametrize("cov_type", KINDS)
def test_a_summary_of_a_direct_fit_makes_one_pass(cov_type, monkeypatch):
    frame, y = shops()
    model, names, real = dgd.LinearRegression().fit(frame, y), [], Runner.reduce
    monkeypatch.setattr(Runner, "reduce", lambda *a: names.append(a[1].name) or real(*a))
    groups = np.arange(len(y)) % 30 if cov_type == "cluster" else None
    model.summary((frame, y), cov_type=cov_type, groups=groups)
    assert names == ["summary"]


def test_clusters_beyond_the_budget_take_more_passes(small_blocks):
    X, y = noisy(600, 3)
    calls = []
    data = dgd.Dataset(X, y).filter(lambda X, y: calls.append(len(y)) or np.ones(len(y), bool))
    model, options = (
        dgd.LinearRegression().fit(data),
        {"cov_type": "cluster", "groups": np.arange(600) % 200},
    )
    results = []
    for memory in "1GB", "48kB":
        calls.clear()
        with dask.config.set({"dgd.memory": memory}):
            results.append((model.summary(data, **options), sum(calls) // 600))
    (roomy, one), (tight, several) = results
    assert (one, several, tight.n_groups) == (1, 4, 200)
    np.testing.assert_allclose(tight.stderr, roomy.stderr)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_a_few_errors_without_inverting_everything(cov_type):
    frame, y = shops(n_shops=100)
    expected = (
        dgd.LinearRegression().fit(frame, y).summary((frame, y), cov_type=cov_type).to_frame()
    )
    with dask.config.set({"dgd.memory": "50kB"}):
        model = dgd.LinearRegression().fit(frame, y)
        with pytest.raises(dgd.DataError, match="columns="):
            model.summary((frame, y))
        few = model.summary((frame, y), cov_type=cov_type, columns=["a", "shop[7]"])
    assert model.solver_ == "gd"
    np.testing.assert_allclose(few.stderr, expected.stderr[few.names], rtol=1e-6)


@pytest.mark.parametrize("solver", ["normal", "gd"])
def test_aliased_columns_are_named(solver):
    X, y = case_b()
    data = dgd.Dataset(np.c_[X, 2 * X[:, 0]], y + np.sin(y), feature_names=["a", "b", "twice a"])
    summary = dgd.LinearRegression(solver=solver).fit(data).summary(data)
    assert summary.aliased == ["a", "twice a"]
    assert "'a', 'twice a'" in str(summary)
    peer = sm.OLS(y + np.sin(y), sm.add_constant(X)).fit()
    np.testing.assert_allclose(summary.stderr, [peer.bse[0], np.nan, peer.bse[2], np.nan])


@pytest.mark.parametrize("solver", ["normal", "gd", "sgd"])
def test_refusals(solver):
    X, y = noisy(50, 2)
    model = dgd.LinearRegression(solver=solver).fit(X, y)
    model.summary((X[::-1], y[::-1]))
    for other in (
        (X[1:], y[1:]),
        noisy(50, 2, seed=1),
        (X, y + 1e-3 * (np.arange(50) == 3)),
        (X, y, 1 + np.arange(50) % 2),
    ):
        with pytest.raises(dgd.DataError, match="fitted on"):
            model.summary(other, cov_type="HC1")
    with pytest.raises(ValueError, match="training data"):
        model.summary(cov_type="HC1")
    with pytest.raises(ValueError, match="penalised"):
        dgd.Ridge().fit(X, y).summary()


def test_hc3_names_a_row_of_leverage_one():
    X, y = noisy(20, 1)
    data = np.c_[X, np.arange(20) == 13], y
    with pytest.raises(dgd.DataError, match="row 13 has leverage 1"):
        dgd.LinearRegression().fit(*data).summary(data, cov_type="HC3")


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_shops", [6, 300])
def test_updates_and_merges_align_columns_and_levels(name, fit_intercept, n_shops, tmp_path):
    frame, y = shops(n_shops=n_shops, n=2400)
    options = {"fit_intercept": fit_intercept} | (
        {} if name[0] + name[1] == "Li" else {"alpha": 0.02}
    )
    whole, first, second = (getattr(dgd, name)(**options) for _ in range(3))
    whole.fit(frame, y)
    early = (frame.shop.cat.codes > 1) & (frame.day != "mo") & (np.arange(len(y)) < 1900)
    first.fit(frame[early], y[early]).save(tmp_path / "m.npz")
    later = frame[~early].iloc[:, ::-1], y[~early]
    second.set_params(**options).fit(*later) if fit_intercept else second.fit(
        frame[~early], y[~early]
    )
    for model in first.merge(second), dgd.load(tmp_path / "m.npz").partial_fit(*later):
        assert (model.term_names_, model.n_samples_) == (whole.term_names_, len(y))
        np.testing.assert_allclose(model.predict(frame), whole.predict(frame), atol=1e-8)
        if name == "LinearRegression":
            np.testing.assert_allclose(model.summary().stderr, whole.summary().stderr)
    assert first.n_samples_ == early.sum()


@pytest.mark.parametrize(("name", "rtol"), [("Longley", 1e-8), ("Filip", 1e-5)])
def test_hard_data_row_by_row(name, rtol):
    X, y, facts = nist(name)
    model = dgd.LinearRegression()
    for at in range(0, len(y), 3):
        model.partial_fit(X[at : at + 3], y[at : at + 3])
    np.testing.assert_allclose(
        [model.intercept_, *model.coef_], np.array(facts["coef"], float), rtol=rtol
    )


def test_a_batch_is_not_counted_twice():
    X, y = noisy(30, 2)
    model = dgd.LinearRegression().partial_fit(X, y, batch_id="monday")
    for again in (lambda: model.partial_fit(X, y, batch_id="monday"), lambda: model.merge(model)):
        with pytest.raises(dgd.DataError, match="monday"):
            again()
    assert model.n_samples_ == 30
    with pytest.raises(ValueError, match="cannot be updated"):
        dgd.LinearRegression(solver="gd").fit(X, y).partial_fit(X, y)
    with pytest.raises(ValueError, match="different things"):
        dgd.Ridge(1).fit(X, y).merge(dgd.Ridge(2).fit(X, y))
