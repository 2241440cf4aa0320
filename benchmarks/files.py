"""From files to a model, and back to a file. Each side starts from the path."""

import subprocess
import sys
from functools import partial

import dask
import numpy as np
import pandas as pd
import polars as pl
from sklearn.linear_model import LinearRegression

import dgd
from benchmarks.capped import measure
from benchmarks.harness import METHOD, compare, comparison_heading, heading, row, timed

ROWS, FEATURES = 2_100_000, 50
NAMES = [f"x{j}" for j in range(FEATURES)]


def run(folder, only):
    print(METHOD, f"The table is {ROWS:,} × {FEATURES} numbers with six decimals, and an id.")
    X, y = dask.compute(*dgd.make_regression(ROWS, FEATURES, features="normal").to_dask())
    ids = pl.int_range(ROWS, eager=True).cast(pl.String).str.zfill(8)
    table = pl.DataFrame(X.round(6), NAMES).with_columns(y=y.round(6), id=ids)
    table.write_csv(folder / "t.csv")
    table.write_parquet(folder / "t.parquet")
    table.head(1000).write_csv(folder / "small.csv")
    del X, y, table
    comparison_heading()
    with dask.config.set({"dgd.progress": False}):
        for case in csv, parquet, predictions, kept_date, small_file, start_up, memory:
            if only in case.__name__:
                case(folder)


def fit(path):
    return dgd.LinearRegression().fit(dgd.open_dataset(path, target="y", features=NAMES))


def csv(folder):
    path = folder / "t.csv"

    def with_pandas():
        table = pd.read_csv(path, usecols=[*NAMES, "y"])
        return LinearRegression().fit(table[NAMES], table.y).coef_

    def with_polars():
        table = pl.read_csv(path, columns=[*NAMES, "y"])
        X = table.select(*NAMES, one=1.0).to_numpy()
        return np.linalg.lstsq(X, table["y"].to_numpy())[0][:-1]

    ours, work = (
        timed(lambda: fit(path).coef_),
        f"{path.stat().st_size / 1e9:.1f} GB CSV to a model",
    )
    compare(work, "pandas, scikit-learn", timed(with_pandas), ours, 3)
    compare(work, "polars, numpy", timed(with_polars), ours, 2)


def parquet(folder):
    import dask.dataframe as dd
    from dask_ml.linear_model import LinearRegression

    def peer():
        table = dd.read_parquet(folder / "t.parquet", columns=[*NAMES, "y"]).persist()
        X, y = (part.to_dask_array(lengths=True) for part in (table[NAMES], table.y))
        return LinearRegression(solver="newton", max_iter=1, C=1e30).fit(X, y).coef_

    ours = timed(lambda: fit(folder / "t.parquet").coef_)
    compare("Parquet to a model", "dask.dataframe, dask-ml", timed(peer), ours, 3)


def predictions(folder):
    model, small = fit(folder / "small.csv"), pd.read_csv(folder / "small.csv")
    theirs, out = LinearRegression().fit(small[NAMES], small.y), folder / "p.parquet"

    def peer(read, path):
        table = read(path)
        pd.DataFrame({"id": table.id, "prediction": theirs.predict(table[NAMES])}).to_parquet(out)

    def ours(path):
        model.write_predictions(dgd.open_dataset(path, like=model.schema, keep="id"), out)

    def checked(action):
        return timed(action)[0], pl.read_parquet(out)["prediction"].to_numpy()

    for kind, read in (
        ("Parquet", pd.read_parquet),
        ("CSV", partial(pd.read_csv, dtype={"id": str})),
    ):
        path = folder / f"t.{kind.lower()}"
        times = checked(partial(peer, read, path)), checked(partial(ours, path))
        compare(f"an id and a prediction, {kind} to Parquet", "pandas, scikit-learn", *times, 2)


def kept_date(folder):
    """A pass with a condition that every row meets, beside one without."""
    X, y = dask.compute(*dgd.make_regression(ROWS, 20).to_dask())
    days = np.datetime64("2020-01-01") + np.arange(ROWS) * 1500 // ROWS
    table = pl.DataFrame(X.round(6), NAMES[:20]).with_columns(y=y.round(6), day=days)
    table.write_csv(folder / "d.csv")
    table.write_parquet(folder / "d.parquet")
    for name in "d.csv", "d.parquet":
        files = partial(dgd.open_dataset, folder / name, target="y", keep="day")
        files().to_zarr(folder / f"{name}.zarr")
        store = partial(dgd.open_dataset, folder / f"{name}.zarr")
        for place, opened in ("store", store), ("parsed", files):
            times = [timed(partial(fit_where, opened, c)) for c in (None, "day >= 2020-01-01")]
            compare(
                f"a condition on a kept date: {name}, {place}", "no condition", *times, 1 / 1.15
            )


def fit_where(opened, condition):
    data = opened()  # each time, since a view keeps what it has parsed
    return dgd.LinearRegression().fit(data.where(condition) if condition else data).coef_


def python(*arguments):
    return timed(partial(subprocess.check_output, [sys.executable, *map(str, arguments)]))[0]


def small_file(folder):
    path = folder / "small.csv"
    script = (
        "import pandas as pd; from sklearn.linear_model import LinearRegression as L; "
        f"t = pd.read_csv({str(path)!r}); X = t.drop(columns=['y', 'id']); "
        "m = L().fit(X, t.y); print(m.coef_, m.score(X, t.y))"
    )
    peer, ours = python("-c", script), python("-m", "dgd", "fit", path, "--target=y", "--keep=id")
    compare(
        "`dgd fit` on 1,000 rows, whole process", "pandas, scikit-learn", (peer, 1), (ours, 1), 1
    )


def start_up(folder):
    peer = python("-c", "import sklearn.linear_model"), 1
    for script in "import dgd", "import dgd; dgd.LinearRegression":
        compare(
            f"`{script}`",
            "`import sklearn.linear_model`",
            peer,
            (python("-c", script), 1),
            1 if script == "import dgd" else None,
        )
    row("`dgd --help`", "", "", f"{python('-m', 'dgd', '--help'):.3g}", "", "0.3 s")


def memory(folder):
    heading("CSV to a model, default settings", "peak MB")
    with (folder / "t.csv").open("rb") as one, (folder / "four.csv").open("wb") as four:
        four.write(one.readline())
        four.writelines([one.read()] * 4)
    for name in "t.csv", "four.csv":
        call = "dgd.LinearRegression().fit(dgd.open_dataset(path, target='y', keep='id'))"
        peak = measure(call, folder / name, budget=6e9, cap=1e9)[1]
        row(f"{(folder / name).stat().st_size / 1e9:.1f} GB", f"{peak / 1e6:.0f}")
