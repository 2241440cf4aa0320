"""Fits from a formula, and a prediction for one row. Each side starts from the same raw columns."""

from functools import partial

import dask
import numpy as np
import pandas as pd

import dgd
from benchmarks import lake
from benchmarks.harness import METHOD, compare, comparison_heading, timed

SIZES = {"shop": 86, "region": 12, "channel": 5, "brand": 30}


def run(folder, only):
    print(METHOD)
    comparison_heading()
    with dask.config.set({"dgd.progress": False}):
        for case in from_a_lake, many_terms, plain_terms, one_row:
            if only in case.__name__:
                case(folder)


def sales(n_rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{j}": random.normal(size=n_rows) for j in range(6)})
    frame["x2"], margin = np.exp(frame.x2), np.sin(2 * frame.x0) + frame.x3 * frame.x4
    for name, size in SIZES.items():
        codes = random.integers(0, size, n_rows)
        frame[name] = pd.Categorical.from_codes(codes, [f"{name} {at:03}" for at in range(size)])
        margin += np.cos(codes) * (1 + frame.x5 / 4)
    return frame.assign(y=margin + random.normal(size=n_rows))


def from_a_lake(folder):
    from glum import GeneralizedLinearRegressor

    for name, shape in lake.SHAPES.items():
        roles = lake.write_lake(path := folder / name.replace(" ", "-"), *shape)
        first, second = roles["categorical"][:2]
        numbers = [each for each in roles["features"][1:] if each not in roles["categorical"]]
        others = " + ".join([*numbers, *roles["categorical"], f"{second}:{first}"])
        formula = f"y ~ bs(x0, df=5) + C(hour(ts)) + {others}"
        read = lake.faster_reader(path, roles, "y", "ts")

        def peer(read=read, formula=formula, numbers=numbers):
            table = read()
            model = GeneralizedLinearRegressor(
                family="binomial", alpha=1 / len(table), l1_ratio=0, formula=formula
            )
            model.fit(table, context={"hour": lambda ts: ts.dt.hour()})  # of a narwhals series
            return pd.Series(model.coef_, model.feature_names_)[numbers]

        def ours(path=path, formula=formula, numbers=numbers):
            model = dgd.LogisticRegression(formula=formula).fit(path)
            return pd.Series(model.coef_[0], model.term_names_)[numbers]

        work = f"logistic with a spline, hours and an interaction, {name}"
        compare(work, "glum", timed(peer, most=1), timed(ours), 6, tolerance=1e-3)


def many_terms(folder):
    import pyfixest
    import statsmodels.formula.api as smf

    frame = sales(2_000_000)
    terms = "bs(x0, df=12) + bs(x1, df=8) + np.log(x2) + I(x3 ** 2) + x3 * x4 + x5 * shop"
    formula = f"y ~ {terms} + region * channel + x4:region + x3:channel + brand"
    ours = timed(lambda: dgd.LinearRegression(formula=formula).fit(frame))
    peers = {
        "statsmodels": timed(lambda: smf.ols(formula, frame).fit().params["x3:x4"], most=1),
        "pyfixest": timed(lambda: pyfixest.feols(formula, frame).coef()["x3:x4"], most=1),
    }
    name, model = min(peers, key=lambda name: peers[name][0]), ours[1]
    found = model.coef_[model.term_names_.index("x3:x4")]
    work = f"least squares, {len(model.coef_)} terms, 2,000,000 rows"
    compare(work, name, peers[name], (ours[0], found), 10, tolerance=1e-6)


def plain_terms(folder):
    features = [*(f"x{j}" for j in range(6)), *SIZES]
    formula = f"y ~ {' + '.join(features)}"
    for n_rows in 1000, 2_000_000:
        frame = sales(n_rows)
        frame.to_parquet(path := folder / "sales.parquet")
        for name, rows in ("a frame", frame), ("Parquet", path):
            opened = partial(dgd.open_dataset, rows, target="y", categorical=list(SIZES))
            plain = timed(lambda opened=opened: dgd.Ridge().fit(opened()).coef_, most=50)
            ours = timed(lambda rows=rows: dgd.Ridge(formula=formula).fit(rows).coef_, most=50)
            compare(f"plain terms, {n_rows:,} rows of {name}", "no formula", plain, ours, 0.95)


def one_row(folder):
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, SplineTransformer

    frame = sales(20_000).astype(dict.fromkeys(SIZES, str))
    frame["ts"] = pd.Timestamp("2026-03-01") + pd.to_timedelta(frame.index * 97, unit="s")
    indicators = partial(OneHotEncoder, drop="first", sparse_output=False)
    hours = FunctionTransformer(lambda X: pd.to_datetime(X.ts).dt.hour.to_frame())
    cells = FunctionTransformer(lambda X: (X.region + ":" + X.channel).to_frame())
    terms = make_column_transformer(
        (SplineTransformer(4, knots="quantile", include_bias=False), ["x0"]),
        (FunctionTransformer(np.log), ["x2"]),
        (make_pipeline(hours, indicators()), ["ts"]),
        (make_pipeline(cells, indicators()), ["region", "channel"]),
        (indicators(), ["shop"]),
    )
    theirs = make_pipeline(terms, LinearRegression()).fit(frame, frame.y)
    formula = "y ~ bs(x0, df=5) + log(x2) + C(hour(ts)) + region * channel + shop"
    model = dgd.LinearRegression(formula=formula).fit(frame)
    row = frame.iloc[7].to_dict() | {"ts": "2026-03-09T12:00"}
    peer = timed(lambda: theirs.predict(pd.DataFrame([row])), most=500)
    compare(
        "one row from a dict", "scikit-learn", peer, timed(partial(model.predict, row), 500), 15
    )
