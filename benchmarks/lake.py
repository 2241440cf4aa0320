"""From a lake of Parquet files to a model, a store and predictions. Each side starts from the path.

DGD_RELEASED may name a checkout of the last release, beside which the ingest is then timed.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial

import dask
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import dgd
from benchmarks.harness import METHOD, cluster, compare, comparison_heading, heading, row, timed

# The rows in a file, the files in a day, the numeric features, and the levels of each category.
SHAPES = {
    "large files": (1_500_000, 1, 6, (3, 40, 300, 2000)),
    "small files": (4000, 125, 12, (7, 150, 900)),
}
DAYS = [f"2026-03-0{day}" for day in range(1, 9)]


def write_lake(folder, n_rows, n_files, n_numbers, sizes):
    """Write clicks with an id and a time, in a folder for each day. Return the columns' roles."""
    random, numbers = np.random.default_rng(0), [f"x{j}" for j in range(n_numbers)]
    labels = {f"c{k}": pa.array([f"level {at}" for at in range(k)]) for k in sizes}
    for at in range(n_files * len(DAYS)):
        day, X = DAYS[at // n_files], random.normal(size=(n_numbers, n_rows))
        codes = {
            name: (len(own) * random.random(n_rows) ** 2).astype(int)
            for name, own in labels.items()
        }
        margin = np.linspace(-0.4, 0.4, n_numbers) @ X + sum(map(np.sin, codes.values())) / 3 - 1
        times = np.sort(random.integers(0, 86_400 * 10**6, n_rows))
        columns = {
            "id": 2**60 + at * n_rows + np.arange(n_rows),
            "ts": np.datetime64(day, "us") + times,
            **dict(zip(numbers, X, strict=True)),
            **{name: own.take(codes[name]) for name, own in labels.items()},
            "y": (random.logistic(size=n_rows) < margin).astype(np.int8),
        }
        (folder / f"day={day}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), folder / f"day={day}" / f"part-{at}.parquet")
    return {"target": "y", "features": [*numbers, *labels], "categorical": list(labels)}


def run(folder, only):
    print(METHOD)
    with dask.config.set({"dgd.progress": False}):
        for name, shape in SHAPES.items():
            lake = folder / name.replace(" ", "-")
            roles = write_lake(lake, *shape)
            print(f"\n{shape[0] * shape[1] * len(DAYS):,} rows in {shape[1] * len(DAYS):,} {name}")
            comparison_heading()
            for case in logistic, ridge, ingest, predictions, workers, one_day, memory:
                if only in case.__name__:
                    case(lake, roles)
        if only in "growth":
            growth(folder)


# The peers


def with_pandas(lake, names, categorical):
    import pandas as pd

    return pd.read_parquet(lake, columns=names, read_dictionary=categorical)


def with_polars(lake, names, categorical):
    import polars as pl

    rows = pl.scan_parquet(f"{lake}/*/*.parquet").select(names)
    return rows.with_columns(pl.col(categorical).cast(pl.Categorical)).collect().to_pandas()


def faster_reader(lake, roles, *more):
    arguments = lake, [*roles["features"], *more], roles["categorical"]
    readers = [partial(read, *arguments) for read in (with_pandas, with_polars)]
    return min(readers, key=lambda read: timed(read, most=1)[0])


def glum(table, roles, family):
    """Return the numeric coefficients, with the penalty that dgd has by default."""
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family=family, alpha=1 / len(table), l1_ratio=0)
    return model.fit(table[roles["features"]], table.y).coef_[: n_numbers(roles)]


def pipeline(roles, model):
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    numbers = "passthrough", roles["features"][: n_numbers(roles)]
    encoder = make_column_transformer(numbers, (OneHotEncoder(), roles["categorical"]))
    return make_pipeline(encoder, model)


def n_numbers(roles):
    return len(roles["features"]) - len(roles["categorical"])


def fit(model, lake, roles, condition=None):
    data = dgd.open_dataset(lake, **roles)
    return model.fit(data.where(condition) if condition else data).coef_[..., : n_numbers(roles)]


# The cases


def logistic(lake, roles):
    read = faster_reader(lake, roles, "y")
    peer = timed(lambda: glum(read(), roles, "binomial"))
    ours = timed(lambda: fit(dgd.LogisticRegression(), lake, roles)[0])
    compare("to a logistic model", "glum", peer, ours, 5, tolerance=1e-3)


def ridge(lake, roles):
    from sklearn.linear_model import Ridge

    def with_scikit_learn(table):
        return pipeline(roles, Ridge()).fit(table, table.y)[-1].coef_[: n_numbers(roles)]

    read, ours = faster_reader(lake, roles, "y"), timed(lambda: fit(dgd.Ridge(), lake, roles))
    peers = {
        "glum": timed(lambda: glum(read(), roles, "normal")),
        "scikit-learn": timed(lambda: with_scikit_learn(read())),
    }
    name = min(peers, key=lambda name: peers[name][0])
    compare("to a ridge model", name, peers[name], ours, 8, tolerance=1e-3)


_INGEST = """
import json, shutil, sys, time, dgd
lake, roles = sys.argv[1], json.loads(sys.argv[2])
times = []
for _ in range(4):
    started = time.perf_counter()
    dgd.open_dataset(lake, **roles).to_zarr(lake + ".zarr", mode="w")
    times.append(time.perf_counter() - started)
    shutil.rmtree(lake + ".zarr")
print(min(times))
"""


def ingest(lake, roles):
    def seconds(checkout):
        command = [sys.executable, "-c", _INGEST, str(lake), json.dumps(roles)]
        return float(subprocess.check_output(command, cwd=checkout)), 1

    ours = seconds(os.path.dirname(dgd.__path__[0]))  # noqa: PTH120
    if released := os.environ.get("DGD_RELEASED"):
        compare("to a store", "the last release", seconds(released), ours, 3)
    else:
        row("to a store", "", "", f"{ours[0]:.3g}", "", "")


def predictions(lake, roles):
    import pandas as pd
    from sklearn.linear_model import Ridge

    sample = with_pandas(lake / f"day={DAYS[0]}", [*roles["features"], "y"], roles["categorical"])
    theirs = pipeline(roles, Ridge(tol=1e-10)).fit(sample, sample.y)
    model, read = dgd.Ridge().fit(sample, "y"), faster_reader(lake, roles, "id")

    def peer(out):
        table = read()
        pd.DataFrame({"id": table.id, "prediction": theirs.predict(table)}).to_parquet(out)

    def checked(write, out):
        seconds = timed(partial(write, out))[0]
        return seconds, pq.read_table(out).sort_by("id")["prediction"].to_numpy()

    reference = checked(peer, f"{lake}.parquet")
    for name, out in ("one file", f"{lake}.parquet"), ("a folder", f"{lake}-scores/"):
        ours = checked(partial(model.write_predictions, lake, keep=["id"]), out)
        compare(f"an id and a prediction, to {name}", "scikit-learn", reference, ours, 3, 1e-6)


def workers(lake, roles):
    for model in dgd.LogisticRegression(), dgd.Ridge():
        times = []
        for n_workers in 1, 2:
            with cluster(n_workers):
                fit(model, lake, roles)  # the workers load their kernels
                times.append(timed(partial(fit, model, lake, roles), seconds=10))
        compare(f"{type(model).__name__} on two workers", "one worker", *times, 1.7, tolerance=0)


def one_day(lake, roles):
    def bytes_read(condition):
        before = psutil.Process().io_counters().read_chars
        fit(dgd.Ridge(), lake, roles, condition)
        return (psutil.Process().io_counters().read_chars - before) / 1e6, 1

    conditions = f"day == {DAYS[3]}", f"{DAYS[3]} <= ts < {DAYS[4]}"
    bytes_read(conditions[0])  # Python reads its own modules
    for name, condition in zip(("its folder", "its times"), conditions, strict=True):
        compare(
            f"MB read for one day, by {name}",
            "all days",
            bytes_read(None),
            bytes_read(condition),
            6,
        )


def peak_megabytes(statement, lake, roles):
    script = (
        "from benchmarks.lake import *; "
        f"lake, roles = {str(lake)!r}, {roles!r}; {statement}; "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return int(subprocess.check_output([sys.executable, "-c", script])) / 1e3


def memory(lake, roles):
    read = "with_pandas(lake, [*roles['features'], 'y'], roles['categorical'])"
    peer = peak_megabytes(f"glum({read}, roles, 'binomial')", lake, roles), 1
    ours = peak_megabytes("fit(dgd.LogisticRegression(), lake, roles)", lake, roles), 1
    compare("peak MB, to a logistic model", "glum", peer, ours, 4)


def growth(folder):
    """Lakes far larger than the memory budget, and with many files."""
    heading("lake", "dgd.memory", "rows as float64", "peak MB", "of which imports", "seconds")
    shapes = [(n_rows, 1) for n_rows in (750_000, 3_000_000)] + [(1000, n) for n in (312, 1250)]
    for n_rows, n_files in shapes:
        lake = folder / f"growth-{n_rows}-{n_files}"
        roles = write_lake(lake, n_rows, n_files, 6, (3, 40, 300))
        write_lake(tiny := folder / "tiny", 1000, 1, 6, (3, 40, 300))
        statement = (
            "dask.config.set({'dgd.memory': '96MB'}); fit(dgd.LogisticRegression(), lake, roles)"
        )
        idle, started = peak_megabytes(statement, tiny, roles), time.perf_counter()
        peak = peak_megabytes(statement, lake, roles)
        total = n_rows * n_files * len(DAYS)
        size = f"{total:,} rows in {n_files * len(DAYS):,} files"
        seconds = f"{time.perf_counter() - started:.1f}"
        row(size, "96 MB", f"{total * 80 / 1e6:,.0f} MB", f"{peak:.0f}", f"{idle:.0f}", seconds)
