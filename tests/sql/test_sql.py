"""Exported queries, run in real databases, beside the model's own predictions."""

import numpy as np
import pandas as pd
import pytest
import sqlglot
from databases import DuckDB, PostgreSQL, SQLite, quoted
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlglot import exp
from trips import ZONE, trips

import dgd
from dgd.cli import main
from dgd.expressions.functions import FUNCTIONS
from dgd.expressions.sql import query as queries
from dgd.expressions.sql.dialects import DIALECTS

HOSTILE = ["it's", 'a"b', "back\\", "\\'; --", "/* c", "two\nlines", "${x}", "`", "%s ?", "é", " a"]


@pytest.fixture(scope="module", params=["duckdb", "sqlite", "postgres"])
def database(request):
    if request.param == "postgres":
        database = PostgreSQL(request.getfixturevalue("postgres"))
    else:
        database = DuckDB() if request.param == "duckdb" else SQLite()
    yield database
    database.connection.close()


def require_same(database, model, rows, table="rows"):
    """Compare the query's outputs with the model's, and return them."""
    database.load(table, rows)
    found = database.run(model.to_sql(quoted(table), dialect=database.dialect))
    options = {"missing": "nan", "unknown": "nan" if model.unknown == "error" else model.unknown}
    if "probability" in found:
        expected, numbers = model.predict_proba(rows, **options)[:, 1], found[["probability"]]
        labels = np.where(np.isnan(expected), None, model.classes_[(expected > 0.5) * 1])
        assert found.prediction.tolist() == labels.tolist()
    else:
        expected, numbers = model.predict(rows, **options), found
    expected = expected.reshape(len(rows), -1)
    np.testing.assert_array_equal(numbers.map(lambda cell: cell is None), np.isnan(expected))
    np.testing.assert_allclose(numbers.astype(float), expected, rtol=1e-9, atol=1e-9)
    return found


def typed(n=300, seed=0, zone=None):
    frame, rng = trips(n, seed, zone), np.random.default_rng(seed)
    return frame.assign(
        narrow=(frame["size"] / 10).astype(np.float32),
        whole=frame["size"] * 1.0,
        big=frame["size"] + 2**60,
        code=frame["size"].astype(str),
        date=frame.ts.dt.tz_localize(None).dt.floor("10D").dt.date,
        wait=pd.to_timedelta(rng.integers(0, 4, n) * 50_000.5, unit="s"),
        emb=list(rng.normal(size=(n, 3))),
    )


def faulty(n=120, zone=None):
    """Return new rows, with gaps, unseen levels, and values beyond the training range."""
    frame = typed(n, 1, zone)
    frame["ts"] += pd.to_timedelta(np.arange(n) * 1001, unit="us")
    faults = {
        "x": [np.nan, np.inf, -np.inf, 0.0, 30.0],
        "z": [np.nan, 0.0, 1.0, 1.5, -5.0],
        "price": [np.nan, 0.0, -1.0, 1e4],
        "country": [None, "", "XX", "fr"],
        "device": [None, "new"],
        "size": [9],
        "whole": [np.nan, 2.5, np.inf],
        "code": ["V58", None],
        "ts": [pd.NaT],
        "date": [None, pd.Timestamp("2020-01-01").date()],
        "wait": [pd.NaT],
    }
    cells = [(name, value) for name, values in faults.items() for value in values]
    for row, (name, value) in enumerate(cells):
        frame.loc[row, name] = value
    return frame


TERMS = [
    "x + country + member + size + narrow + ts + wait + emb",
    "log(price) + log1p(z) + log2(price) + log10(price) + sqrt(z + 1) + exp(-abs(x))",
    "I(size / 3) + I(x // 0.3) + I(x % -0.7) + I(price ** x) + I(x ** 3) + clip(x, z, 1)",
    "I(member * x) + I(x > 0 and not z > 1 or size == 2) + clip(z, 0, 2):I(2 * 3 - x - -z)",
    "I(country == 'FR') + I('app' < device) + I(country != device) + I(code in ('1', '3'))",
    "fill(x, 'mean') + isna(z) + isna(country) + fill(device, 'tv') + fill(log(price), -1)",
    "C(size) + C(whole) + C(narrow) + C(big) + code + C(date) + C(wait) + C(x > 0) + C(z // 1)",
    "C(country, missing='level') + C(device, min_count=100) + C(whole, missing='level')",
    "country * device * member + x:country + cut(z, [0, 1.5]):device",
    "bs(price, df=6):country + bs(x, df=4):bs(z, df=3, degree=2):size + bs(z, df=3, degree=0)",
    "bs(x, df=40) + bs(z, knots=[1], degree=20) + poly(ts, 4):device + poly(z, 3, raw=True)",
]


@pytest.mark.parametrize("terms", TERMS)
def test_a_query_predicts_as_the_model_does(database, terms):
    train = typed()
    train.loc[:9, "country"] = None if "missing" in terms else "DE"
    model = dgd.Ridge(formula=f"y ~ {terms}").fit(train)
    assert require_same(database, model, faulty()).prediction.notna().sum() > 80


def test_these_tests_use_every_function():
    used = " ".join([*TERMS, CLOCKS, "negative"])
    assert [name for name in FUNCTIONS if name not in used] == []


@pytest.mark.parametrize("unknown", ["error", "reference"])
def test_unseen_levels_are_null_or_add_nothing(database, unknown):
    formula = "y ~ country * device + bs(x, df=4):C(size) + code"
    model = dgd.LinearRegression(formula=formula, unknown=unknown).fit(typed())
    found = require_same(database, model, rows := faulty())
    assert found.prediction[rows.country == "XX"].isna().all() == (unknown == "error")


CLOCKS = "year(ts) + month(ts) + day(ts) + dayofyear(ts) + weekday(ts) + hour(ts) + days(ts)"


@pytest.mark.parametrize("zone", [None, ZONE, pytest.param("+05:30", marks=pytest.mark.slow)])
def test_times_are_read_in_the_training_zone(database, zone):
    model = dgd.Ridge(formula=f"y ~ {CLOCKS}").fit(trips(zone=zone))
    model.coef_ = np.arange(1.0, 8.0)
    days = "1904-02-28", "1969-12-31", "2000-02-28", "2026-03-29", "2026-10-25", "2028-12-31"
    naive = pd.Series(np.concatenate([pd.date_range(d, periods=70, freq="45min") for d in days]))
    for ts in naive, naive.dt.tz_localize("UTC"), naive.astype(str), naive.dt.date:
        assert require_same(database, model, pd.DataFrame({"ts": ts})).prediction.notna().all()


def test_a_fit_without_a_formula_fills_its_gaps(database):
    features = ["x", "z", "member", "ts", "wait", "emb", "country", "size", "whole"]
    data = dgd.open_dataset(
        typed(), target=["y", "price"], features=features, categorical=["country", "size", "whole"]
    )
    model = dgd.LinearRegression().fit(data.fillna({"x": 0.5, "country": "FR", "whole": "2"}))
    assert list(require_same(database, model, faulty())) == ["prediction_y", "prediction_price"]


def test_a_filled_time_has_an_hour(database):
    data = dgd.open_dataset(trips(zone=ZONE), target="y", features=["ts", "x"]).fillna("mean")
    model = dgd.Ridge(formula="y ~ C(hour(ts)) + ts").fit(data)
    assert require_same(database, model, faulty(zone=ZONE)).prediction.notna().all()


@pytest.mark.parametrize(
    ("levels", "cells"),
    [
        (["a", "é"], ["a", "e\u0301", "A", "a ", "", "NA", "nan", None]),
        ([1, 2], ["1", "2.0", "3", "x", "", None]),
        ([1, 2], [1.0, 2.0, np.nan, np.inf]),
        ([False, True], [0, 1, 2]),
        (["1.50", "007"], ["1.50", "007", "1.5", "7"]),
    ],
)
def test_a_level_is_its_value_in_any_type_of_column(database, levels, cells):
    train = pd.DataFrame({"c": [*levels, None] * 3, "y": np.arange(9.0)}, dtype=object)
    model = dgd.Ridge(formula="y ~ C(c, missing='level')").fit(train.astype({"y": float}))
    for rows in (pd.DataFrame({"c": [cell, cells[0]]}) for cell in cells):
        assert require_same(database, model, rows).prediction[1] is not None


def test_unnamed_columns_are_numbered(database):
    X = np.random.default_rng(0).normal(size=(20, 2))
    model = dgd.LinearRegression().fit(X, X[:, 0] - X[:, 1])
    database.load("rows", pd.DataFrame({"x1": [1], "x0": [3]}))
    found = database.run(model.to_sql("rows", dialect=database.dialect))
    assert found.prediction.tolist() == [pytest.approx(2)]


@pytest.mark.parametrize("labels", [[-1, 2**40], [False, True], [0.5, 1.5], ["it's", "no"]])
def test_classes_keep_their_type_and_large_margins_do_not_overflow(database, labels):
    train = trips().assign(clicked=lambda frame: np.array(labels)[frame.clicked])
    model = dgd.LogisticRegression(formula="clicked ~ x + country").fit(train)
    rows = faulty().assign(x=lambda frame: frame.x * 10.0 ** (np.arange(len(frame)) % 6))
    found = require_same(database, model, rows).prediction.dropna()
    as_stored = int if database.dialect == "sqlite" and labels[1] is True else type(labels[0])
    assert set(map(type, found)) == {as_stored}


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_extreme_arguments_raise_nothing(database):
    formula = "count ~ x + fill(exp(z), 0) + fill(z ** x, 0) + fill(log1p(z * 1e-12) * 1e12, 0)"
    model = dgd.PoissonRegressor(formula=formula).fit(trips())
    model.coef_ = np.array([1.0, 1e-9, 1e-9, 1e-3])
    x, z = np.meshgrid([-2000, -1.5, 0, 2, 2000], [-800, -744, -2, 0, 1e-3, 800])
    found = require_same(database, model, pd.DataFrame({"x": x.ravel(), "z": z.ravel()}))
    assert {0, np.inf} < set(found.prediction)


@pytest.mark.parametrize("unknown", ["nan", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("terms", ["x + country + device", "log(price) + country * device"])
def test_separated_levels_give_their_limits(database, terms, unknown):
    train = trips()
    train.loc[train.device == "tv", "clicked"] = 1
    train.loc[train.country == "NO", "clicked"] = (train.device == "tv") * 1
    model = dgd.LogisticRegression(alpha=0, formula=f"clicked ~ {terms}", unknown=unknown)
    rows = pd.concat([faulty().assign(device="tv"), faulty()], ignore_index=True)
    assert {0, 1} < set(require_same(database, model.fit(train), rows).probability)


def test_thousands_of_levels_keep_the_order_of_the_rows(database):
    rng = np.random.default_rng(0)
    frame = trips(6000).assign(shop=rng.integers(0, 3000, 6000), town=rng.integers(0, 40, 6000))
    frame["shop"] = "shop " + frame.shop.astype(str)
    model = dgd.Ridge(formula="y ~ shop + C(town):bs(x, df=4)").fit(frame[:4000])
    database.load("rows", frame)
    found = database.run(model.to_sql("rows", dialect=database.dialect, keep=["id"]))
    assert found.id.tolist() == database.run('SELECT id FROM "rows"').id.tolist()
    expected = model.predict(frame, unknown="nan")
    assert np.isnan(expected).any()
    np.testing.assert_allclose(found.sort_values("id").prediction.astype(float), expected, 1e-9)


@pytest.mark.slow
def test_hundreds_of_terms_and_deep_ones(database):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{j}": rng.integers(1, 40, 120) for j in range(150)})
    frame = frame.assign(y=rng.normal(size=120), emb=list(rng.normal(size=(120, 1700))))
    terms = [f"C(x{j})" if j < 35 else f"log(x{j})" for j in range(150)]
    terms += ["log1p(" * 15 + "x0" + ")" * 15, f"I({' + '.join(frame.columns[:150])})", "emb"]
    model = dgd.Ridge(formula=f"y ~ {' + '.join(terms)}").fit(frame)
    assert require_same(database, model, frame[:10]).prediction.notna().all()


VARIABLES = [
    "{n}",
    "log(abs({n}))",
    "bs({n}, df=4)",
    "poly(z, 2)",
    "cut({n}, [0])",
    "{c}",
    "member",
]
VARIABLES += ["C({c}, min_count=40)", "C(weekday(ts))", "I(z > {n})", "fill({n}, 'mean')"]
PRODUCTS = st.lists(st.sampled_from(VARIABLES), min_size=1, max_size=2, unique=True)
TEXTS = st.lists(st.sampled_from(HOSTILE), min_size=1, max_size=2).map("".join)


@settings(max_examples=8)
@given(
    st.lists(st.builds(str.join, st.sampled_from(":*"), PRODUCTS), min_size=1, max_size=3),
    st.lists(TEXTS, min_size=7, max_size=7, unique_by=str.strip),
    st.sampled_from([0.0, 1.0]),
)
def test_drawn_formulas_with_hostile_names_and_levels(database, products, texts, alpha):
    (number, category, table, *levels), formula = texts, " + ".join(products)
    spelt = [f"`{name.replace('`', '``')}`" for name in (number, category)]
    relabelled = dict(zip(["DE", "FR", "NO", "it's"], levels, strict=True))
    train, rows = (
        frame.replace({"country": relabelled}).rename(columns={"x": number, "country": category})
        for frame in (typed(), faulty(40))
    )
    model = dgd.Ridge(alpha, formula="y ~ " + formula.format(n=spelt[0], c=spelt[1])).fit(train)
    assert require_same(database, model, rows, table).prediction.notna().any()


@pytest.mark.parametrize("table", ["dgd_step1", "t", "a.b", "x; DROP TABLE x"])
def test_a_table_is_a_name(database, table):
    model, rows = dgd.Ridge(formula="y ~ log(price)").fit(trips()), trips(3).assign(v1=7)
    require_same(database, model, rows, table)
    name = f"{database.schema}.{quoted(table) if '.' in table else table}"
    found = database.run(model.to_sql(name, dialect=database.dialect, keep=["v1", "id"]))
    assert found[["v1", "id"]].to_numpy().tolist() == rows[["v1", "id"]].to_numpy().tolist()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_parses_back_with_its_names_and_levels(dialect):
    levels = [f"{text}{n}" for text in HOSTILE if "${" not in text for n in range(4)]
    frame = typed().assign(**{'it\'s "a"': np.resize(levels, 300)})
    formula = 'clicked ~ `it\'s "a"` + bs(x, df=4) + hour(ts) + wait + emb + C(size) + I(z ** 2)'
    query = dgd.LogisticRegression(formula=formula).fit(frame).to_sql("a.b.c", dialect=dialect)
    (tree,) = sqlglot.parse(query, dialect)
    assert set(levels) <= {each.this for each in tree.find_all(exp.Literal)}
    assert 'it\'s "a"' in {each.name for each in tree.find_all(exp.Column)}
    assert tree.named_selects == ["prediction", "probability"]


def test_spark_finds_no_variable_to_substitute():
    model = dgd.Ridge(formula="y ~ device").fit(trips().replace({"device": {"tv": "${a}${b}"}}))
    assert "${" not in model.to_sql("rows", dialect="spark")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": "oracle"}, "dialect must be one of duckdb"),
        ({"table": ""}, "table must be a name"),
        ({"table": "a.b.c.d"}, "table must be a name"),
        ({"table": "a\0"}, "cannot hold"),
        ({"table": "a\\", "dialect": "bigquery"}, "cannot hold"),
        ({"keep": ["prediction"]}, "cannot be kept"),
        ({"keep": [3]}, "keep must be column names"),
        ({"keep": [f"c{j}" for j in range(1601)]}, "over 1,600 values"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dgd.Ridge(formula="y ~ x").fit(trips()).to_sql(**{"table": "rows", **options})


def test_what_sql_cannot_state_is_refused(monkeypatch):
    data = dgd.open_dataset(trips(), target="y", features=["x", "z"])
    with pytest.raises(ValueError, match="went through a scaler"):
        dgd.Ridge().fit(dgd.StandardScaler().fit(data).transform(data)).to_sql("rows")
    monkeypatch.setattr(queries, "MOST_CONSTANTS", 20)
    with pytest.raises(ValueError, match="too large for SQL"):
        dgd.Ridge(formula="y ~ country:device").fit(trips()).to_sql("rows")


def test_the_command_prints_the_query_of_a_saved_model(tmp_path, capsys):
    train = trips().replace({"device": {"tv": "t\tv\r\né"}})
    model = dgd.Ridge(formula="y ~ bs(x, df=4) + device", unknown="reference").fit(train)
    model.save(path := str(tmp_path / "model.npz"))
    assert main(["export", path, "--sql", "a.b", "--dialect", "sqlite", "--keep", "id,z"]) == 0
    assert capsys.readouterr().out == model.to_sql("a.b", dialect="sqlite", keep=["id", "z"]) + "\n"
