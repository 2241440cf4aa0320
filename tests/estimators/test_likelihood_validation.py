"""Cross-validation of logistic and Tweedie models, groups, and an alpha for each target."""

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn.model_selection import (
    GroupShuffleSplit,
    KFold,
    LeaveOneGroupOut,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)

import dgd
from dgd import LogisticRegressionCV, TweedieRegressorCV
from dgd.cli import main

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 5)) @ (np.eye(5) + 0.3) + 1
MARGIN = (X - 1) @ [0.8, -0.6, 0, 0, 0.1]
CLICKS, COUNTS = MARGIN + RANDOM.logistic(size=600) > 1, RANDOM.poisson(np.exp(MARGIN / 2))
GRADES = np.digitize(MARGIN + RANDOM.logistic(size=600), [-1, 1])
SHOPS = RANDOM.choice(4, 600, p=[0.4, 0.3, 0.2, 0.1])
ALPHAS = [30.0, 3.0, 0.03]
EXACT = {"solver": "newton-cholesky", "tol": 1e-12}
# Without room for their Hessians, the fits come one after another.
MEMORY = pytest.mark.parametrize("memory", ["1GB", "3kB"])


def path(models, y, **options):
    return np.array([cross_val_score(model, X, y, **options) for model in models])


def logistic(**parameters):
    return [linear_model.LogisticRegression(C=1 / alpha, **parameters) for alpha in ALPHAS]


def assert_chooses(model, models, y, **options):
    scores = path(models, y, **options)
    np.testing.assert_allclose(model.score_path_, scores, atol=2e-6)
    best = scores.mean(axis=1).argmax()
    assert model.alpha_ == model.alphas_[best]
    np.testing.assert_allclose(model.coef_, models[best].fit(X, y).coef_, atol=1e-6)


@MEMORY
@pytest.mark.parametrize("y", [CLICKS, GRADES])
@pytest.mark.parametrize("scoring", ["neg_log_loss", "accuracy"])
def test_logistic(y, scoring, memory):
    with dask.config.set({"dgd.memory": memory}):
        model = LogisticRegressionCV(alphas=ALPHAS, scoring=scoring).fit(X, y)
    assert_chooses(model, logistic(**EXACT), y, scoring=scoring)


def test_ranking_scores():
    model = LogisticRegressionCV(alphas=ALPHAS, scoring="roc_auc").fit(X, CLICKS)
    assert_chooses(model, logistic(**EXACT), CLICKS, scoring="roc_auc")
    with pytest.raises(ValueError, match="for two classes"):
        model.fit(X, GRADES)


@MEMORY
def test_each_fold_is_standardised_alone(memory):
    own = {"standardize": True, "l1_ratio": 0.5}
    with dask.config.set({"dgd.memory": memory}):
        model = LogisticRegressionCV(alphas=ALPHAS, **own).fit(X, CLICKS)
    models = [dgd.LogisticRegression(alpha=alpha, **own) for alpha in ALPHAS]
    assert_chooses(model, models, CLICKS, scoring="neg_log_loss")


@pytest.mark.parametrize("cv", [KFold(12, shuffle=True, random_state=0), TimeSeriesSplit(3)])
def test_lasso_with_a_splitter(cv):
    model = LogisticRegressionCV(alphas=ALPHAS, l1_ratio=1, cv=cv).fit(X, CLICKS)
    # saga stops before its intercept has settled, where all coefficients are zero.
    models = [dgd.LogisticRegression(alpha=alpha, l1_ratio=1) for alpha in ALPHAS]
    assert_chooses(model, models, CLICKS, scoring="neg_log_loss", cv=cv)


@MEMORY
@pytest.mark.parametrize(
    ("power", "scoring"),
    [(1, "neg_mean_poisson_deviance"), (2, "neg_mean_gamma_deviance"), (1.5, "r2"), (0, "r2")],
)
def test_tweedie(power, scoring, memory):
    y = COUNTS + (power == 2)
    with dask.config.set({"dgd.memory": memory}):
        model = TweedieRegressorCV(power=power, alphas=ALPHAS, scoring=scoring).fit(X, y)
    models = [linear_model.TweedieRegressor(power=power, alpha=a, **EXACT) for a in ALPHAS]
    assert_chooses(model, models, y, scoring=scoring)


@pytest.mark.parametrize("y", [CLICKS, GRADES])
def test_the_path_starts_where_all_coefficients_are_zero(y):
    first = LogisticRegressionCV(alphas=2, l1_ratio=[1, 0.5]).fit(X, y).alphas_[1, 0]
    fits = (dgd.LogisticRegression(alpha=a * first, l1_ratio=0.5) for a in (1.001, 0.999))
    assert [each.fit(X, y).coef_.any() for each in fits] == [False, True]


def test_passes_do_not_grow_with_alphas_and_folds():
    few, many = (LogisticRegressionCV(alphas=n, l1_ratio=1, cv=k) for n, k in ((3, 2), (50, 10)))
    assert many.fit(X, CLICKS).n_passes_ <= few.fit(X, CLICKS).n_passes_ + 3 < 50


@given(st.lists(st.integers(0, 2), min_size=20, max_size=60), st.integers(2, 4))
def test_folds_are_stratified_as_in_scikit_learn(labels, n_folds):
    y = np.array([*labels, *[0, 1, 2] * 4]) % (2 + len(labels) % 2)
    splits = list(StratifiedKFold(n_folds).split(y, y))
    fits = (LogisticRegressionCV(alphas=[1], cv=cv).fit(X[: len(y)], y) for cv in (n_folds, splits))
    np.testing.assert_allclose(*(each.score_path_ for each in fits))


def test_a_class_in_one_fold_is_named():
    with pytest.raises(dgd.DataError, match="all rows of the class 'rare'"):
        LogisticRegressionCV().fit(X, np.where(np.arange(600) == 7, "rare", CLICKS))


@pytest.mark.parametrize("form", ["array", "name", "file"])
def test_groups_stay_in_one_fold(form, tmp_path, small_blocks):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=CLICKS, shop=np.array(list("abcd"))[SHOPS])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    arguments = {"array": (X, CLICKS), "name": (frame, "y"), "file": (tmp_path / "rows.csv", "y")}
    groups, splits = SHOPS if form == "array" else "shop", LeaveOneGroupOut().split(X, groups=SHOPS)
    model = LogisticRegressionCV(alphas=ALPHAS, cv=4).fit(*arguments[form], groups=groups)
    assert_chooses(model, logistic(**EXACT), CLICKS, scoring="neg_log_loss", cv=list(splits))
    with pytest.raises(dgd.DataError, match="5 folds need as many groups, but there are 4"):
        dgd.RidgeCV().fit(*arguments[form], groups=groups)


def test_groups_in_a_job_and_in_a_command(tmp_path, client):
    path, out = str(tmp_path / "rows.csv"), str(tmp_path / "model.npz")
    pd.DataFrame(X).add_prefix("x").assign(y=CLICKS, shop=SHOPS).to_csv(path, index=False)
    model, data = LogisticRegressionCV(cv=2), dgd.open_dataset(path, target="y", keep="shop")
    job = dgd.submit(model, data, tmp_path / "job", groups="shop", client=client)
    options = [
        "--target",
        "y",
        "--model",
        "logistic-cv",
        "--set",
        "cv=2",
        "--groups",
        "shop",
        "--out",
    ]
    assert not main(["fit", path, *options, out, "--report", str(tmp_path / "report.html")])
    assert "held-out neg_log_loss" in (tmp_path / "report.html").read_text()
    for found in job.result(120), dgd.load(out):
        np.testing.assert_allclose(
            found.score_path_, model.fit(X, CLICKS, groups=SHOPS).score_path_
        )


def test_a_splitter_gets_the_groups():
    cv = GroupShuffleSplit(3, random_state=0)
    expected = dgd.LassoCV(cv=list(cv.split(X, groups=SHOPS))).fit(X, COUNTS)
    found = dgd.LassoCV(cv=cv).fit(X, COUNTS, groups=SHOPS)
    np.testing.assert_array_equal(found.mse_path_, expected.mse_path_)


@pytest.mark.parametrize("scoring", [None, "r2"])
def test_an_alpha_for_each_target(scoring, tmp_path):
    y, alphas = np.c_[MARGIN + SHOPS / 9, SHOPS, COUNTS], [0.1, 10, 1e4]
    parameters = {"alpha_per_target": True, "scoring": scoring}
    dgd.RidgeCV(alphas, **parameters).fit(X, y).save(tmp_path / "model.npz")
    model, expected = dgd.load(tmp_path / "model.npz"), linear_model.RidgeCV(alphas, **parameters)
    assert len(set(expected.fit(X, y).alpha_)) > 1
    for name in "alpha_", "best_score_", "coef_", "intercept_":
        np.testing.assert_allclose(getattr(model, name), getattr(expected, name), rtol=1e-8)
    assert "alpha=0.1, 10000, " in str(model)
