"""The AUC, average precision, scores by group and calibration, against scikit-learn and pandas."""

import json

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from scipy import sparse
from scipy.stats import rankdata
from sklearn import metrics

import dgd
from dgd import thresholds
from dgd.cli import main
from dgd.fitting import grouping, predict
from dgd.stats import ranks

RNG, N = np.random.default_rng(0), 30_000
Z, U, W = RNG.normal(size=N), RNG.random(N), RNG.exponential(size=N)
Y = 1 / (1 + np.exp(1 - Z)) > U
ROWS = pd.DataFrame({"x": Z, "shop": RNG.choice(list("abc"), N), "y": Y, "w": W})[:3000]
ROWS = ROWS.assign(day=RNG.integers(8, 13, 3000), visits=RNG.poisson(np.exp(ROWS.x / 2)))


@pytest.fixture
def passes(monkeypatch):
    made, real = [], predict.reduce_scored
    monkeypatch.setattr(predict, "reduce_scored", lambda *a: made.append(1) or real(*a))
    return made


@pytest.fixture
def few_bins(monkeypatch):
    monkeypatch.setattr(ranks, "USUAL_BINS", 512)


@pytest.fixture(scope="module")
def identity():
    """A model whose margin is its only feature."""
    model = dgd.LogisticRegression().fit(Z[:50, None], Y[:50])
    model.coef_, model.intercept_ = np.ones((1, 1)), np.zeros(1)
    return model


@pytest.fixture(scope="module")
def model():
    return dgd.LogisticRegression(formula="y ~ bs(x, df=4) + shop").fit(ROWS)


def exact(y, margins, weight=None):
    order = rankdata(margins)  # scikit-learn takes no infinity
    return [
        metrics.roc_auc_score(y, order, sample_weight=weight),
        metrics.average_precision_score(y, order, sample_weight=weight),
    ]


def areas(scores):
    return [scores["roc_auc"], scores["average_precision"]]


HARD = {
    "plain": (Z, Y, None),
    "rare positives": (Z, (U < 0.02) & (Z > 2), None),
    "ties": (Z.round(1), Y, W),
    "narrow": (3 + 1e-13 * Z, Y, None),
    "narrow, among others": (np.where(W > 0.1, 3 + 1e-11 * Z, 100 * Z), Y, None),
    "huge": (np.sign(Z) * 10 ** np.abs(70 * Z).clip(0, 300), Y, None),
    "uneven weights": (Z, Y, W**9),
    "ordered within each bin": ((8 * Z).round() + 1e-12 * (Y + U / 2), Y, W),
}


@pytest.mark.parametrize("case", HARD)
def test_areas_are_within_the_tolerance_on_hard_data(case, identity, few_bins, passes):
    margins, y, weight = HARD[case]
    found = identity.evaluate(margins[:, None], y, weight)
    assert areas(found) == pytest.approx(exact(y, margins, weight), abs=1e-4)
    assert len(passes) <= (1 if case == "ties" else 4)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-5, 0.1), (0, 30), (2, 1e-9)])
def test_more_scores_than_bins_take_one_pass(centre, spread, identity, passes):
    z = RNG.normal(size=300_000)
    y, margins = RNG.random(len(z)) < 1 / (1 + np.exp(1 - z)), centre + spread * z
    found = identity.evaluate(margins[:, None], y)
    assert areas(found) == pytest.approx(exact(y, margins), abs=1e-4)
    assert len(passes) == 1


def test_chunks_and_order_change_nothing(identity, few_bins, monkeypatch):
    expected = identity.evaluate(Z[:, None], Y, W), identity.calibration(Z[:, None], Y, W)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 701)
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 2**16)
    rows = [each[Z.argsort()] for each in (Z[:, None], Y, W)]
    assert identity.evaluate(*rows) == pytest.approx(expected[0], rel=1e-12)
    pd.testing.assert_frame_equal(identity.calibration(*rows), expected[1], rtol=1e-12)


@pytest.mark.parametrize("form", [np.float64, np.float32, sparse.csr_array])
def test_equal_rows_tie_wherever_they_are_in_a_tile(form, monkeypatch):
    distinct, which = RNG.normal(size=(6, 37)).astype(np.float32), RNG.integers(0, 6, 200)
    model = dgd.LogisticRegression().fit(distinct[which].astype(float), Y[:200])
    expected = exact(Y[:200], (distinct @ model.coef_[0])[which])
    monkeypatch.setattr(thresholds, "TILE_ROWS", 7)
    assert areas(model.evaluate(form(distinct[which]), Y[:200])) == pytest.approx(expected)


def test_offsets_and_separated_levels_count_in_the_order():
    rows = ROWS.assign(shop=ROWS.shop.mask(ROWS.y & (ROWS.w > 2), "all"))
    rows["shop"] = rows.shop.mask(~rows.y & (rows.w > 2), "none")
    model = dgd.LogisticRegression(alpha=0, formula="y ~ x + shop + offset(w)").fit(rows)
    assert len(model.separated_) == 2
    rows["y"] ^= rows.index % 9 == 0
    expected = exact(rows.y, np.asarray(model.decision_function(rows)))
    assert areas(model.evaluate(rows)) == pytest.approx(expected)
    by_shop = model.evaluate(rows, by="shop")
    assert by_shop.loc["all"].to_dict() == pytest.approx(
        model.evaluate(own := rows[rows.shop == "all"]) | {"n_samples": len(own)}
    )
    assert model.calibration(rows, by="shop").mean_prediction[["none", "all"]].tolist() == [0, 1]


def test_score_ranks_nothing(identity, monkeypatch):
    monkeypatch.setattr(ranks.Ranks, "add", None)
    assert identity.score(Z[:, None], Y) == pytest.approx(np.mean((Z > 0) == Y))


@pytest.mark.parametrize(
    "estimator",
    [
        dgd.LinearRegression(formula="I(visits + 1e6) ~ x + shop"),
        dgd.LinearRegression(formula="visits + x ~ shop"),
        dgd.PoissonRegressor(formula="visits ~ x + offset(log(w))"),
        dgd.LogisticRegression(formula="y ~ x + shop"),
    ],
    ids=["far from zero", "two targets", "poisson", "logistic"],
)
def test_a_group_scores_as_its_rows_do_alone(estimator, small_blocks):
    model = estimator.fit(ROWS)
    found = model.evaluate(ROWS, sample_weight="w", by="day")
    assert found.index.tolist() == [8, 9, 10, 11, 12]
    for day, rows in ROWS.groupby("day"):
        expected = model.evaluate(rows, sample_weight="w") | {"n_samples": len(rows)}
        assert found.loc[day].to_dict() == pytest.approx(expected, rel=1e-8)


def test_thousands_of_groups_share_a_bounded_number_of_bins(identity, few_bins, passes):
    groups = np.where(np.arange(N) < 10_000, 0, RNG.integers(1, 3000, N))
    found = identity.evaluate(Z[:, None], Y, by=groups)
    assert 1 < len(passes) < 8
    rows = pd.DataFrame({"y": Y, "rank": pd.Series(Z).groupby(groups).rank() * Y})
    n, sums = rows.groupby(groups).size(), rows.groupby(groups).sum()
    expected = (sums["rank"] - sums.y * (sums.y + 1) / 2) / (sums.y * (n - sums.y))
    assert 0 < expected.isna().sum() < 1000  # groups with one class
    np.testing.assert_allclose(found.roc_auc, expected, atol=1e-4)
    assert found.average_precision.isna().equals(sums.y == 0)
    assert areas(found.loc[0]) == pytest.approx(exact(Y[:10_000], Z[:10_000]), abs=1e-4)


@pytest.mark.parametrize("by", ["shop", "day", "y", "town", "date", "half"])
def test_every_source_has_the_same_groups(by, model, tmp_path):
    rows = ROWS.assign(
        town=ROWS.day.map({8: "007", 9: "Köln", 10: "7", 11: "7"}),
        date=pd.Timestamp("2026-03-01") + pd.to_timedelta(ROWS.day, unit="D"),
        half=ROWS.day / 2,
    )
    rows.to_csv(tmp_path / "r.csv", index=False)
    rows.to_parquet(tmp_path / "r.parquet")
    roles = {"target": "y", "categorical": ["shop"], "keep": ["town", "date", "half"]}
    store = dgd.open_dataset(rows, **roles).to_zarr(tmp_path / "r.zarr")
    columns = rows.assign(p=np.asarray(model.predict_proba(rows))[:, 1], y1=rows.y * 1.0)
    expected = columns.groupby(by, dropna=False)[["p", "y1"]].mean()
    files = ([tmp_path / f"r.{suffix}"] for suffix in ("csv", "parquet", "zarr"))
    for data in [rows], [rows, rows.y], [store], [store.fillna(0).dropna()], *files:
        found = model.calibration(*data, by=by)
        assert found.index.name == by
        assert found.index.dropna().tolist() == expected.index.dropna().tolist()
        np.testing.assert_allclose(found[["mean_prediction", "mean_outcome"]], expected)


@pytest.mark.parametrize(
    "values",
    [
        pd.CategoricalIndex(["2", "3", "1"], ["2", "3", "1"], ordered=True),
        pd.date_range("2026-03-28", periods=3, tz="Europe/Paris"),
        pd.array([2**60, 2**60 + 1, None], "Int64"),
    ],
    ids=["ordered", "zone", "long"],
)
def test_groups_keep_their_values_and_their_order(values, model):
    rows = ROWS.assign(group=values[np.arange(len(ROWS)) % 3])
    for by in "group", rows["group"]:
        found = model.evaluate(rows, by=by).index
        assert found.tolist() == [None if each is pd.NA else each for each in values.tolist()]


def test_more_classes_are_scored_by_group_and_not_ranked(tmp_path, small_blocks):
    model = dgd.LogisticRegression(formula="shop ~ bs(x, df=3)").fit(ROWS)
    scores = model.evaluate(rows := ROWS[ROWS.day == 9])
    assert "roc_auc" not in scores
    assert scores["deviance"] == 2 * scores["log_loss"]
    found = model.evaluate(ROWS, by="day").loc[9].to_dict()
    assert found == pytest.approx(scores | {"n_samples": len(rows)})
    model.report(ROWS, tmp_path / "r.html")
    assert "<th>a</th><th>b</th><th>c</th>" in (tmp_path / "r.html").read_text("utf-8")


def test_groups_on_a_cluster_have_the_same_bits(identity, few_bins, two_workers, tmp_path):
    store = dgd.Dataset(Z[:, None], Y, W).to_zarr(tmp_path / "r.zarr", chunk_rows=4000)
    here = identity.evaluate(store, by=np.arange(N) % 3)
    with Client(two_workers.scheduler.address):
        assert identity.evaluate(store, by=np.arange(N) % 3).equals(here)


def test_calibration_cuts_at_quantiles(model):
    p = np.asarray(model.predict_proba(ROWS))[:, 1]
    parts = ROWS.assign(p=p).groupby(pd.qcut(p, 5, labels=False))
    expected = parts.agg({"p": ["min", "max", "size", "size", "mean"], "y": "mean"})
    np.testing.assert_allclose(model.calibration(ROWS, bins=5), expected)


def test_calibration_has_equal_weights_and_keeps_ties_together(identity, few_bins):
    found = identity.calibration(np.where(U > 0.1, 3 + 1e-11 * Z, Z)[:, None], Y, 1 + U)
    np.testing.assert_allclose(found.weight / (1 + U).sum(), 0.1, atol=2e-4)
    found = identity.calibration((np.sign(Z)[:, None], Y))
    assert found.n_samples.tolist() == [(Z < 0).sum(), (Z > 0).sum()]


def test_bad_requests_say_what_to_do(model, monkeypatch):
    monkeypatch.setattr(grouping, "MOST_GROUPS", 100)
    nothing = dgd.open_dataset(ROWS).where("x > 99")
    for call in model.evaluate, model.calibration:
        for data, by, message in [
            (ROWS, "dya", "dya.*day"),
            (ROWS, ["day", "shop"], "name of one column"),
            (ROWS, 3, "name of one column"),
            (ROWS, "x", "over 100 distinct"),
            (nothing, "day", "no rows"),
            (nothing, None, "no rows"),
            (ROWS.assign(x=ROWS.x.shift()), None, "missing"),
        ]:
            with pytest.raises(dgd.DataError, match=message):
                call(data, by=by)
    for bins in 0, 2.5, [0, 1]:
        with pytest.raises(ValueError, match="bins must be a whole number"):
            model.calibration(ROWS, bins=bins)
    with pytest.raises(ValueError, match="one prediction for each row"):
        dgd.LinearRegression(formula="visits + x ~ shop").fit(ROWS).calibration(ROWS)


def test_the_command_shows_groups_and_calibration(model, tmp_path, capsys):
    model.save(tmp_path / "m.npz")
    (rows := ROWS.assign(day=ROWS.day.mask(ROWS.day == 8))).to_csv(tmp_path / "r.csv", index=False)
    command = ["score", str(tmp_path / "m.npz"), str(tmp_path / "r.csv")]
    expected = model.evaluate(rows, by="day")
    assert main([*command, "--by", "day", "--calibration"]) == 0
    text = capsys.readouterr().out
    assert f"ROC AUC {model.evaluate(rows)['roc_auc']:.4f}" in text
    assert all(each in text for each in (f"{expected.roc_auc[9]:.4f}", "(missing)", "mean outcome"))
    assert main([*command, "--by", "day", "--json"]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert [each["group"] for each in groups] == [9, 10, 11, 12, None]
    assert [each["roc_auc"] for each in groups] == pytest.approx(expected.roc_auc.tolist())
