"""`PerGroup` gives each group the fit that its rows get alone."""

import inspect
import json
import pickle

import dask
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score

import dgd
from dgd.cli import main


def sales(n=240, ids=("a", "b", "c", "d"), random=0):
    rng = np.random.default_rng(random)
    group = rng.integers(len(ids), size=n)
    rows = pd.DataFrame({"shop": pd.Index(ids)[group], "x": rng.normal(3, 1, n)})
    rows["z"] = rng.normal(size=n)
    return rows.assign(y=group * rows["x"] - rows["z"] + rng.normal(size=n))


def by_shop(estimator=None, **parameters):
    return dgd.PerGroup(estimator or dgd.LinearRegression(**parameters), by="shop")


def assert_as_alone(model, rows, tolerance=1e-8, **roles):
    """Compare the frame and the predictions with those of a fit on each group."""

    def opened(part):
        return dgd.open_dataset(part, target="y", keep="shop", **roles)

    frame, predicted = model.fit(opened(rows)).to_frame(), model.predict(rows)
    assert model.groups_.tolist() == sorted(set(rows["shop"]))
    for at, shop in enumerate(model.groups_):
        part, own = rows[rows["shop"] == shop], frame[frame["shop"] == shop].set_index("term")
        alone = clone(model.estimator).fit(opened(part))
        expected = pd.Series(alone.coef_, alone.term_names_).reindex(model.term_names_).fillna(0)
        assert_allclose(model.coef_[at], expected, tolerance, tolerance)
        assert_allclose(model.intercept_[at], alone.intercept_, tolerance, tolerance)
        assert_allclose(predicted[rows["shop"] == shop], alone.predict(part), 0, 1e-6)
        assert (own["n_samples"] == alone.n_samples_).all()
        if isinstance(alone, dgd.Ridge):
            assert own["stderr"].isna().all()
        else:
            summary = alone.summary(opened(part))
            assert model.too_small_[at] == (summary.df_resid <= 0)
            errors = pd.Series(summary.stderr, summary.names).reindex(own.index)
            assert_allclose(own["stderr"], errors, 1e-6, 1e-9)


@seed(18)
@settings(max_examples=60, deadline=None, database=None)
@given(
    random=st.integers(0, 1000),
    sizes=st.lists(st.integers(1, 25), min_size=1, max_size=4),
    extras=st.sets(st.sampled_from(["time", "constant", "sum", "kind", "weight", "offset"])),
    ridge=st.sampled_from([None, {}, {"standardize": True}, {"penalty_factor": {"x": 0.1}}]),
    intercept=st.booleans(),
)
def test_each_group_is_fitted_as_it_is_alone(random, sizes, extras, ridge, intercept):
    rng, n = np.random.default_rng(random), sum(sizes)
    rows = sales(n, random=random).assign(shop=rng.permutation(np.repeat(range(len(sizes)), sizes)))
    columns = {
        "time": 1.7e9 * intercept + rng.integers(-100, 100, n),
        "constant": 0.1 + rows["shop"],
        "sum": rows["x"] + 2 * rows["z"],
        "kind": rng.choice(list("pqr"), n),
        "weight": rng.uniform(0.1, 5, n),
        "offset": rng.normal(size=n),
    }
    rows = rows.assign(**{name: columns[name] for name in sorted(extras)})
    roles = {role: role for role in ("weight", "offset") if role in extras}
    roles |= {"categorical": "kind"} if "kind" in extras else {}
    estimator = dgd.LinearRegression() if ridge is None else dgd.Ridge(0.7, **ridge)
    assert_as_alone(by_shop(estimator.set_params(fit_intercept=intercept)), rows, **roles)


@pytest.mark.parametrize(
    "formula", ["y ~ .", "y ~ log(x + 9) * kind", "y ~ x + offset(z) - 1", "I(2 * y) ~ x:kind + z"]
)
def test_a_formula(formula, small_blocks):
    rows = sales().assign(kind=np.resize(list("pqr"), 240))
    assert_as_alone(by_shop(formula=formula), rows, categorical="kind")


def test_a_dot_leaves_out_the_ids_and_an_unused_column_is_not_read():
    rows = sales()
    assert by_shop(formula="y ~ .").fit(rows).term_names_ == ["x", "z"]
    assert by_shop(formula="y ~ x").fit(rows.assign(note="?!")).term_names_ == ["x"]


def test_nearly_dependent_columns_keep_their_digits(small_blocks):
    rows = sales()
    assert_as_alone(by_shop(), rows.assign(z=rows["x"] + 1e-6 * rows["z"]), 1e-7)


def test_a_dependence_is_found_in_a_large_group():
    rows = sales(400_000, ids=["a"])
    assert_as_alone(by_shop(), rows.assign(sum=0.3 * rows["x"] - rows["z"]))


def test_a_small_group_is_marked():
    rows = pd.concat([sales(), sales(2, ids=["tiny"])])
    model = by_shop().fit(rows, "y")
    assert model.groups_[model.too_small_].tolist() == ["tiny"]
    assert_array_equal(np.isnan(model.stderr_).any(axis=1), model.too_small_)
    assert "too small  'tiny'" in str(model)
    assert list(model.to_frame()) == ["shop", "term", "coef", "stderr", "n_samples"]


IDS = {
    "text": ["007", "7", "1.10", "1.1", "é"],
    "long": [-(2**63), 2**62, 2**62 + 1, 5],
    "unsigned": [2**64 - 1, 2**64 - 2, 0],
    "floats": [0.5, 2.0, 10.0],
    "truths": [True, False],
    "times": pd.date_range("2026-01-01", periods=3, tz="Europe/Oslo"),
}


@pytest.mark.parametrize("kind", IDS)
def test_an_id_is_itself_in_every_source_and_in_the_file(kind, tmp_path):
    rows = sales(ids=IDS[kind])
    rows.to_parquet(tmp_path / "rows.parquet")
    X, table = rows.drop(columns="y"), pa.table(rows)
    first = by_shop().fit(rows, "y")
    assert first.groups_.tolist() == sorted(IDS[kind])
    first.save(tmp_path / "model.npz")
    others = [by_shop().fit(each, "y") for each in (tmp_path / "rows.parquet", pl.DataFrame(table))]
    others += [by_shop().fit(X, rows["y"]), by_shop().fit(table.drop(["y"]), rows["y"].to_numpy())]
    for model in *others, dgd.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(first)):
        pd.testing.assert_frame_equal(model.to_frame(), first.to_frame())
        assert_allclose(model.predict(X.to_dict("records")), first.predict(X))
        assert_allclose(model.predict(tmp_path / "rows.parquet"), first.predict(X))


def test_ids_may_be_as_many_as_the_rows_also_as_a_category():
    rows = sales(300).assign(shop=np.arange(300))
    model = by_shop().fit(dgd.open_dataset(rows, target="y", categorical="shop"))
    assert model.too_small_.all()
    assert_allclose(model.intercept_, rows["y"])


def test_arrays_have_the_ids_as_a_column():
    rows = sales(ids=[3, 1, 2])
    X = rows[["x", "shop", "z"]].to_numpy()
    model = dgd.PerGroup(dgd.LinearRegression(), by="x1").fit(X, rows["y"].to_numpy())
    assert_allclose(model.predict(X), by_shop().fit(rows, "y").predict(rows))


def test_scores():
    rows, weight = sales(), np.linspace(1, 2, 240)
    model = by_shop().fit(rows, "y")
    rows["p"] = model.predict(rows)
    expected = r2_score(rows["y"], rows["p"], sample_weight=weight)
    assert model.score(rows, rows["y"], weight) == pytest.approx(expected)
    each = [r2_score(own["y"], own["p"]) for _, own in rows.groupby("shop")]
    assert_allclose(model.evaluate(rows, by="shop")["r2"], each)


def test_a_new_group_follows_unknown(tmp_path):
    rows = sales()
    model, new = by_shop().fit(rows, "y"), rows[:3].assign(shop=["a", "new", "b"])
    for call in model.predict, model.evaluate:
        with pytest.raises(dgd.DataError, match=r"'shop' has the group 'new' at .*unknown="):
            call(new)
    assert np.isnan(by_shop(unknown="nan").fit(rows, "y").predict(new)).tolist() == [0, 1, 0]
    pooled = dgd.LinearRegression().fit(rows[["x", "z"]], rows["y"])
    assert model.predict(new, unknown="reference")[1] == pytest.approx(pooled.predict(new)[1])
    new.loc[2, "shop"] = None
    counts = model.write_predictions(new, tmp_path / "out.csv", keep=["shop"], unknown="nan")
    assert (counts.n_rows, counts.n_missing, counts.n_unseen) == (3, 1, 1)
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].isna().tolist() == [0, 1, 1]


def test_a_missing_id_is_an_error_that_offers_dropna():
    rows = sales()
    rows.loc[7, "shop"] = None
    data, message = dgd.open_dataset(rows, target="y"), r"empty at row 7.*dropna\(subset='shop'\)"
    with pytest.raises(dgd.DataError, match=message):
        by_shop().fit(data)
    model = by_shop().fit(data.dropna(subset="shop"))
    assert model.n_samples_ == 239
    with pytest.raises(dgd.DataError, match=message):
        model.predict(rows)
    assert np.isnan(model.predict({"shop": None, "x": 1, "z": 1}, missing="nan")).all()


def test_rows_of_no_weight_make_no_group():
    rows = sales()
    data = dgd.open_dataset(rows.assign(w=1.0 * (rows["shop"] != "b")), target="y", weight="w")
    model = by_shop().fit(data)
    assert model.groups_.tolist() == ["a", "c", "d"]
    assert model.evaluate(data, by="shop")["n_samples"].tolist() == model.group_sizes_.tolist()


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (by_shop(dgd.Lasso()), sales(), "LinearRegression or Ridge"),
        (by_shop(positive=True), sales(), "no bounds"),
        (by_shop(solver="sgd"), sales(), "descent"),
        (dgd.PerGroup(dgd.Ridge(), by=["shop"]), sales(), "name of one column"),
        (dgd.PerGroup(dgd.Ridge(), by="term"), sales(), "column 'term' of their own"),
        (dgd.PerGroup(dgd.Ridge(), by="shp"), sales(), "Did you mean 'shop'"),
        (by_shop(), sales()[["shop", "y"]], "needs another feature"),
        (by_shop(), sales()[:0], "no rows"),
        (by_shop(), sales().assign(z=np.nan), "NaN.*'z'"),
        (by_shop(), sales().assign(y=np.inf), "infinity"),
        (by_shop(), sales().assign(z=lambda r: r["z"] * 1e200), "Rescale"),
    ],
)
def test_bad_input(model, rows, message):
    with pytest.raises(ValueError, match=message):
        model.fit(rows, "y")
    with pytest.raises(NotFittedError):
        model.to_frame()


def test_too_many_groups_are_refused():
    rows = sales(5000).assign(shop=np.arange(5000))
    with dask.config.set({"dgd.memory": "1MB"}), pytest.raises(dgd.DataError, match="for 710"):
        by_shop().fit(rows, "y")


def test_one_pass_with_the_same_bits_on_any_number_of_threads(small_blocks, tmp_path):
    rows = sales(4000, ids=range(50))
    data = dgd.open_dataset(rows, target="y", keep="shop").to_zarr(tmp_path / "z", chunk_rows=100)
    models = []
    for threads in 1, 2, 3:
        with dask.config.set(num_workers=threads):
            models.append(by_shop().fit(data))
    assert {model.n_passes_ for model in models} == {1}
    assert len({model.coef_.tobytes() + model.stderr_.tobytes() for model in models}) == 1


def test_a_damaged_file_is_refused(tmp_path):
    by_shop().fit(sales(), "y").save(path := tmp_path / "model.npz")
    arrays = dict(np.load(path, allow_pickle=False))
    np.savez(path, **arrays | {"group_fits_.theta": arrays["group_fits_.theta"][:2]})
    with pytest.raises(dgd.DataError, match="damaged"):
        dgd.load(path)


def test_help_describes_every_parameter_and_attribute():
    names = [name for name in vars(dgd.PerGroup) if name.endswith("_") and name[0] != "_"]
    text = inspect.getdoc(dgd.PerGroup)
    assert [name for name in (*names, "estimator", "by") if f"\n{name} : " not in text] == []


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (rows := sales()).to_csv("rows.csv", index=False)
    expected, fit = by_shop().fit(rows, "y"), "fit rows.csv --target y --by shop"

    def run(command, code=0):
        assert main(command.split()) == code
        return "".join(capsys.readouterr())

    assert "std. error" in run(f"{fit} --out model.npz")
    assert "for each 'shop'" in run("info model.npz")
    assert "held-out" in run(f"{fit} --model ridge --test-size 0.2 --seed 0 --fillna mean")
    assert "unseen group" in run(f"{fit} --test-where shop=='a' --formula y~x --dropna")
    found = pd.DataFrame(json.loads(run(f"{fit} --json"))["coef"])
    pd.testing.assert_frame_equal(found, expected.to_frame())
    run("predict model.npz rows.csv --keep shop --out out.csv")
    assert_allclose(pd.read_csv("out.csv")["prediction"], expected.predict(rows))
    scores = json.loads(run("score model.npz rows.csv --by shop --json"))
    assert (scores["r2"], len(scores["groups"])) == (pytest.approx(expected.score(rows)), 4)
    for command in f"{fit} --cov-type HC1", "export model.npz --sql t":
        assert "is not for a model that is fitted with --by" in run(command, 1)


@pytest.mark.slow
def test_a_job_from_the_command_line(two_workers, tmp_path):
    sales().to_parquet(path := tmp_path / "rows.parquet")
    where = f"--job {tmp_path}/job --scheduler {two_workers.scheduler.address}"
    assert main(f"submit {path} --target y --by shop {where}".split()) == 0
    assert main(f"wait {tmp_path}/job".split()) == 0
    job = dgd.Job(tmp_path / "job")
    assert job.status().converged
    assert_array_equal(job.result().coef_, by_shop().fit(path, "y").coef_)
