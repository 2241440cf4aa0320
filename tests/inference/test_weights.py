"""What weights mean for standard errors: frequencies, class weights, and Pearson's dispersion."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import dgd
from dgd.cli import main

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 2))
COPIES, GROUPS = RNG.integers(0, 5, 120), np.arange(120) % 9
CLASSES, COUNTS = RNG.random(120) < expit(X[:, 0] - 1), RNG.poisson(3 * RNG.gamma(2, 0.5, 120))
LOGISTIC = partial(dgd.LogisticRegression, alpha=0)
MODELS = {
    "linear": (dgd.LinearRegression, X[:, 0] + RNG.normal(size=120)),
    "logistic": (LOGISTIC, CLASSES),
    "balanced": (partial(LOGISTIC, class_weight="balanced"), CLASSES),
    "poisson": (partial(dgd.PoissonRegressor, alpha=0), COUNTS),
}


def results(summary):
    names = "n_samples df_resid r2 adjusted_r2 f_statistic f_pvalue log_likelihood aic bic"
    numbers = [getattr(summary, name) for name in names.split()]
    return np.r_[numbers, summary.to_frame().to_numpy().ravel(), summary.intervals(X).ravel()]


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC3", "cluster"])
@pytest.mark.parametrize("name", MODELS)
def test_frequency_weights_give_the_summary_of_repeated_rows(name, cov_type):
    def summary(data, groups, **options):
        groups = groups if cov_type == "cluster" else None
        return make().fit(*data).summary(data, cov_type=cov_type, groups=groups, **options)

    (make, y), rows = MODELS[name], np.repeat(np.arange(120), COPIES)
    found = summary((X, y, COPIES), GROUPS, weights="frequency")
    np.testing.assert_allclose(
        results(found), results(summary((X[rows], y[rows]), GROUPS[rows])), 1e-6
    )


def test_the_table_says_what_the_weights_mean_also_without_data(tmp_path):
    y, rows = MODELS["linear"][1], np.repeat(np.arange(120), COPIES)
    halves = [dgd.LinearRegression().fit(X[s], y[s], COPIES[s]) for s in (np.s_[:50], np.s_[50:])]
    halves[0].merge(halves[1]).save(tmp_path / "m.npz")
    model, repeated = dgd.load(tmp_path / "m.npz"), dgd.LinearRegression().fit(X[rows], y[rows])
    found = model.summary(weights="frequency")
    np.testing.assert_allclose(results(found), results(repeated.summary()))
    assert f"frequency, standing for {len(rows)} rows" in str(found)
    assert "precision" in str(model.summary())
    assert "weights" not in str(repeated.summary())


@pytest.mark.parametrize("class_weight", ["balanced", {True: 4}])
def test_class_weights_get_the_errors_of_the_infinitesimal_jackknife(class_weight):
    def theta(weight):
        model = LOGISTIC(class_weight=class_weight, tol=1e-13).fit(X[:40], y, weight)
        return np.r_[model.intercept_, model.coef_[0]]

    y, step = CLASSES[:40], 1e-5
    influence = (np.array([theta(1 + step * row) for row in np.eye(40)]) - theta(None)) / step
    summary = LOGISTIC(class_weight=class_weight).fit(X[:40], y).summary((X[:40], y))
    np.testing.assert_allclose(summary.cov, influence.T @ influence * 40 / 37, rtol=1e-3)
    assert (summary.cov_type, summary.weights) == ("HC1", None)
    assert "a sandwich" in str(summary)


@pytest.mark.parametrize("n_levels", [3, 150])
def test_balanced_errors_are_the_same_by_rows_clusters_and_columns(n_levels):
    random, rows = np.random.default_rng(1), np.arange(3000)
    frame = pd.DataFrame({"x": random.normal(size=3000), "shop": pd.Categorical(rows % n_levels)})
    y = (random.random(3000) < expit(frame.x - 1)).to_numpy(copy=True)
    y[: 2 * n_levels] = rows[: 2 * n_levels] < n_levels
    frame.loc[0, "x"] = 900.0  # a row whose slope is zero
    summary = partial(LOGISTIC(class_weight="balanced").fit(frame, y).summary, (frame, y))
    expected = summary(cov_type="cluster", groups=rows).stderr
    np.testing.assert_allclose(summary().stderr, expected, rtol=1e-8)
    np.testing.assert_allclose(summary(columns=["x"]).stderr, expected[:2], rtol=1e-8)


def test_pearsons_dispersion():
    model = dgd.PoissonRegressor(alpha=0).fit(X, COUNTS, 1 + COPIES)
    summary = model.summary((X, COUNTS, 1 + COPIES), scale="X2")
    peer = sm.GLM(COUNTS, sm.add_constant(X), sm.families.Poisson(), var_weights=1 + COPIES)
    peer = peer.fit(scale="X2", tol=1e-13)
    found = [summary.dispersion, *summary.stderr, *summary.pvalues]
    np.testing.assert_allclose(found, [peer.scale, *peer.bse, *peer.pvalues], rtol=1e-6)
    assert "Pearson" in str(summary)
    with pytest.raises(ValueError, match="kind must be"):
        summary.intervals(X, "prediction")


def test_the_command_takes_frequencies_and_a_scale(tmp_path, capsys):
    pd.DataFrame({"x": X[:, 0], "y": COUNTS, "n": COPIES}).to_csv(tmp_path / "t.csv", index=False)
    options = "--target y --weight n --model poisson --set alpha=0 --frequency-weights --scale X2"
    assert main(["fit", str(tmp_path / "t.csv"), *options.split(), "--json"]) == 0
    rows = np.repeat(np.arange(120), COPIES)
    peer = sm.GLM(COUNTS[rows], sm.add_constant(X[rows, 0]), sm.families.Poisson()).fit(scale="X2")
    assert json.loads(capsys.readouterr().out)["stderr"]["x"] == pytest.approx(peer.bse[1], 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("poisson", {"scale": "dev"}, "scale must be"),
        ("poisson", {"scale": "X2", "cov_type": "HC1"}, "any dispersion"),
        ("logistic", {"scale": "X2"}, "no dispersion"),
        ("linear", {"weights": COPIES}, "weights must be"),
    ],
)
def test_bad_arguments(name, options, message):
    make, y = MODELS[name]
    with pytest.raises(ValueError, match=message):
        make().fit(X, y).summary((X, y), **options)
