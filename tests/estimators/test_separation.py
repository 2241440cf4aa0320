"""Levels whose rows alone send a coefficient to infinity are set aside."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn import metrics

import dgd
from dgd.cli import main
from dgd.stats.counts import Tally

KINDS = {
    dgd.PoissonRegressor: sm.families.Poisson(),
    dgd.LogisticRegression: sm.families.Binomial(),
}


def shops(n=400, n_shops=60, seed=0):
    """Rows with rare shops. The first shop and the first town, both references, have only zeros."""
    rng = np.random.default_rng(seed)
    x, shop, town = rng.normal(size=n), rng.integers(0, n_shops, n), rng.integers(0, 4, n)
    y = (rng.random(n) < expit(0.5 * x)) * (shop > 0) * (town > 0)
    frame = pd.DataFrame({"shop": shop, "x": x, "town": town})
    return frame.astype({"shop": "category", "town": "category"}), y * 1.0


def remaining(X, y, kind):
    """Return which rows are left when levels with one outcome are taken away again and again."""
    left, y = np.ones(len(y), bool), pd.Series(y)
    while True:
        before = left.sum()
        for name in X.select_dtypes("category"):
            levels = y.where(left).groupby(X[name], observed=True)
            low, high = levels.transform("min"), levels.transform("max")
            left &= (high > (0 if kind is dgd.PoissonRegressor else low)).to_numpy()
        if left.sum() == before:
            return left


def peer(X, y, kind, **options):
    labels = X.astype({"shop": int, "town": int})
    terms = pd.get_dummies(labels, columns=["shop", "town"], drop_first=True, dtype=float)
    return sm.GLM(y, sm.add_constant(terms), KINDS[kind], **options).fit(tol=1e-13)


def means(model, X, **options):
    if isinstance(model, dgd.LogisticRegression):
        return model.predict_proba(X, **options)[:, 1]
    return model.predict(X, **options)


@pytest.mark.parametrize("solver", ["newton", "lbfgs"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_is_fitted_as_if_alone(kind, fit_intercept, solver):
    X, y = shops()
    model = kind(alpha=0, solver=solver, fit_intercept=fit_intercept).fit(X, y)
    left = remaining(X, y, kind)
    assert (model.n_samples_, model.separated_.n_rows) == (left.sum(), (~left).sum())
    assert model.separated_["town[0]"] == (X.town == 0).sum()
    assert not set(model.separated_) & set(model.term_names_)
    expected = y.copy()
    expected[left] = peer(X[left], y[left], kind).fittedvalues
    np.testing.assert_allclose(means(model, X), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_summaries_and_files(kind, small_blocks, tmp_path):
    X, y = shops()
    left, weight = remaining(X, y, kind), 1.0 + np.arange(len(y)) % 3
    kind(alpha=0).fit(X, y, weight).save(tmp_path / "m.npz")
    model, right = (
        dgd.load(tmp_path / "m.npz"),
        peer(X[left], y[left], kind, var_weights=weight[left]),
    )
    assert model.separated_.n_rows == (~left).sum()

    scores, predicted = model.evaluate(X, y, weight), means(model, X)
    loss = 2 * scores["log_loss"] if "log_loss" in scores else scores["deviance"]
    assert loss * weight.sum() == pytest.approx(right.deviance)
    if kind is dgd.LogisticRegression:
        accuracy = metrics.accuracy_score(y, predicted > 0.5, sample_weight=weight)
        assert scores["accuracy"] == pytest.approx(accuracy)

    summary = model.summary((X, y, weight))
    assert summary.n_samples == left.sum()
    assert summary.stderr[summary.names.index("x")] == pytest.approx(right.bse["x"])
    assert f"{(~left).sum()} rows in {len(model.separated_)} separated levels" in repr(summary)
    ends = summary.intervals(X)
    assert np.isfinite(ends[left]).all()
    assert (ends[~left] == [0, np.inf if kind is dgd.PoissonRegressor else 1]).all()

    counts = model.write_predictions(X, tmp_path / "p.parquet")
    assert (counts.n_unseen, model.count_unseen(dgd.Dataset(X, y))) == (0, 0)
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "p.parquet").iloc[:, -1], predicted)
    model.report((X, y), tmp_path / "r.html")
    assert "shop[0]" in (tmp_path / "r.html").read_text()


def table(text):
    """Return X and y from words such as "ap1": a level of `u`, one of `v`, and y."""
    rows = pd.DataFrame(map(list, text.split()), columns=["u", "v", "y"])
    return rows[["u", "v"]].astype("category"), rows.y.astype(int)


def test_the_level_that_went_first_decides():
    X, y = table("ap0 aq0 bp1 bp1 bq0 bq1 cq0 cq1 cq1 dq1 as0 ds1")
    model = dgd.LogisticRegression(alpha=0).fit(X, y)
    assert list(model.separated_.items()) == [("u[a]", 3), ("u[d]", 2), ("v[p]", 2)]
    assert model.separated_.limits == {"u[a]": 0, "u[d]": 1, "v[p]": 1}
    assert means(model, X) == pytest.approx([0, 0, 1, 1, 0.5, 0.5, *[2 / 3] * 3, 1, 0, 1])
    assert model.decision_function(table("ap0 cp0")[0]).tolist() == [-np.inf, np.inf]
    with pytest.raises(dgd.DataError, match=r"level 's'.*not fitted on"):  # it lost all its rows
        model.predict(table("bs0")[0])


def test_a_row_that_contradicts_a_limit_has_an_infinite_loss():
    model = dgd.LogisticRegression(alpha=0).fit(*table("ap0 ap0 bp0 bp1 cp1 cp0"))
    scores = model.evaluate(*table("ap1 ap0"))
    ties = {"roc_auc": 0.5, "average_precision": 0.5}
    assert scores == {"accuracy": 0.5, "log_loss": np.inf, "d2": -np.inf, "deviance": np.inf} | ties


def test_weights_and_views_decide_which_rows_count():
    X, y = table("ap0 ap1 bp0 bp2 cp1")
    assert dgd.PoissonRegressor().fit(X, y).separated_ == {}
    assert dgd.PoissonRegressor().fit(X, y, [1, 0, 1, 1, 1]).separated_ == {"u[a]": 1}
    assert dgd.PoissonRegressor().fit(dgd.Dataset(X, y).where("y < 2")).separated_ == {"u[b]": 1}


def test_classes_are_balanced_among_the_rest():
    X, y = shops()
    left = remaining(X, y, dgd.LogisticRegression)
    whole, alone = (
        dgd.LogisticRegression(alpha=0, class_weight="balanced").fit(X[rows], y[rows])
        for rows in (slice(None), left)
    )
    np.testing.assert_allclose(whole.coef_, alone.coef_, atol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "lbfgs", "sgd"])
def test_only_the_intercept_may_be_left(solver, tmp_path):
    X, y = table("ap0 ap0 bp1 bp3")
    dgd.PoissonRegressor(solver=solver).fit(X, y).save(tmp_path / "m.npz")
    model = dgd.load(tmp_path / "m.npz")
    assert model.predict(X) == pytest.approx([0, 0, 2, 2])
    assert model.summary((X, y)).stderr == pytest.approx([0.5])


@pytest.mark.parametrize(
    ("kind", "text"),
    [(dgd.LogisticRegression, "ap0 aq0 bp1 bq0"), (dgd.PoissonRegressor, "ap0 bp0")],
)
def test_nothing_may_be_left(kind, text):
    with pytest.raises(dgd.DataError, match=r"Every row is in a separated level \('u\[a\]'"):
        kind(alpha=0).fit(*table(text))


@pytest.mark.parametrize(
    ("x", "y", "message"), [(np.nan, 0, "X has NaN"), (0, np.nan, "y has NaN"), (0, -1, "negative")]
)
def test_a_bad_row_is_not_hidden_by_its_level(x, y, message):
    X = table("ap0 ap0 bp0 bp0 bp0")[0].assign(x=[x, 1, 2, 3, 4])
    with pytest.raises(dgd.DataError, match=message):
        dgd.PoissonRegressor().fit(X, [y, 0, 1, 2, 1])


def test_rows_are_counted_only_as_far_as_needed(small_blocks, monkeypatch):
    counted, add = [], Tally.add_signs

    def spy(total, tile, signs_of):
        counted.append(len(tile))
        add(total, tile, signs_of)

    monkeypatch.setattr(Tally, "add_signs", spy)
    level = np.arange(320) % 20
    for alpha, y, expected in (1, level, 0), (0, level + 1, 64), (0, level, 320):
        counted.clear()
        dgd.PoissonRegressor(alpha=alpha).fit(dgd.Dataset(level[:, None], y, categorical=[0]))
        assert sum(counted) == expected


def test_thousands_of_levels():
    X, y = shops(n=12_000, n_shops=3000)
    model, left = dgd.LogisticRegression(alpha=0).fit(X, y), remaining(X, y, dgd.LogisticRegression)
    assert model.n_samples_ == left.sum()
    residuals = pd.Series(y - means(model, X))
    assert not residuals[~left].any()
    scores = [residuals.groupby(X[name], observed=True).sum() for name in ("shop", "town")]
    assert np.abs([*scores[0], *scores[1], residuals @ X.x]).max() < 1e-6


def test_the_commands_say_what_was_set_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("shop,y\nclosed,0\nclosed,0\nn,1\nn,3\ns,0\ns,2\n")
    (tmp_path / "new.csv").write_text("shop,y\nclosed,1\nn,2\n")
    fit = "fit t.csv --target y --categorical shop --model poisson --out m.npz"

    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr()

    for line in fit, "info m.npz":
        assert "2 rows in 1 separated level: 'shop[closed]'" in run(line).out
    result = json.loads(run(f"{fit} --json").out)
    assert result["separated"] == {"shop[closed]": {"n_rows": 2, "limit": 0}}
    assert (result["n_set_aside"], result["n_samples"], result["penalty"]) == (2, 4, None)
    out, err = run("score m.npz new.csv --json")
    assert json.loads(out)["deviance"] is None
    assert "contradict the limit" in err
