"""The calls and commands around a fit. Both sides start from the same zarr store."""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count

import dask
import dask.array as da
import fsspec
import numpy as np
import polars as pl
import statsmodels.api as sm
import zarr
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import dgd
from benchmarks.harness import cluster, heading, quick, row
from benchmarks.s3 import seaweed

CASES = {
    "narrow": (1_000_000, 3, "f8", "threads"),
    "medium": (1_000_000, 100, "f4", "threads"),
    "tall": (50_000_000, 3, "f4", "threads"),
    "wide": (20_000, 3000, "f4", "threads"),
    "cluster": (1_000_000, 100, "f8", "cluster"),
    "s3": (1_000_000, 37, "f8", "S3"),
}
LOAD = "import sys, zarr; g = zarr.open_group(sys.argv[1]); X, y = g['X'][:], g['y'][:]; "
FIT = LOAD + "from sklearn.linear_model import Ridge; m = Ridge().fit(X, y); "
INGEST = (
    "import sys, zarr, polars as pl; t = pl.read_csv(sys.argv[1]); "
    "g = zarr.open_group(sys.argv[2], mode='w'); "
    "g.create_array('X', data=t.drop('y').to_numpy(), compressors=None); "
    "g.create_array('y', data=t['y'].to_numpy(), compressors=None)"
)


def run(folder, only):
    print("Ratios are peer time / dgd time. The peers are dask.array, numpy and scikit-learn.")
    for name, (n, p, dtype, place) in CASES.items():
        if only and name not in only.split(","):
            continue
        with ExitStack() as stack:
            stack.enter_context(dask.config.set({"dgd.progress": False}))
            client = stack.enter_context(cluster()) if place == "cluster" else None
            options = stack.enter_context(seaweed(folder)) if place == "S3" else None
            root = f"s3://test/{name}" if options else str(folder / name)
            X, y = dgd.make_regression(n, p, noise=1, features="normal").to_dask()
            data = dgd.Dataset(X.astype(dtype), y).to_zarr(f"{root}/d", storage_options=options)
            work = [*data_calls(data, root, options), *model_calls(data, root, options, client)]
            work += [] if options else commands(data, root, client)
            results = [(quick(peer), quick(ours), call) for call, peer, ours in work]
        heading(f"{n:,} × {p:,} {dtype}, {place}", "peer s", "dgd s", "ratio")
        for peer, ours, call in sorted(results, key=lambda r: r[0] / r[1]):
            row(call, f"{peer:.3g}", f"{ours:.3g}", f"{peer / ours:.1f}×")


def lazy(root, options):
    return [da.from_zarr(f"{root}/d/{name}", storage_options=options) for name in "Xy"]


def positive(X, y):
    return X[:, 0] > 0


def squared(X, y):
    return X**2, y


def data_calls(data, root, options):
    def load():
        return da.compute(*lazy(root, options))

    def fit(view):
        return dgd.Ridge().fit(view)

    def peer_fit(change):
        return lambda: Ridge().fit(*change(*load()))

    def only(mask):
        return peer_fit(lambda X, y: (X[kept := mask(X, y)], y[kept]))

    yield (
        "open",
        partial(lazy, root, options),
        partial(dgd.open_dataset, f"{root}/d", storage_options=options),
    )
    yield "fit", peer_fit(lambda X, y: (X, y)), partial(fit, data)
    yield (
        "split, fit",
        peer_fit(lambda X, y: train_test_split(X, y, test_size=0.2)[::2]),
        lambda: fit(data.split()[0]),
    )
    yield "filter, fit", only(positive), lambda: fit(data.filter(positive))
    yield "where, fit", only(positive), lambda: fit(data.where("x0 > 0"))
    yield "dropna, fit", only(lambda X, y: np.isfinite(X).all(axis=1)), lambda: fit(data.dropna())
    yield "map, fit", peer_fit(squared), lambda: fit(data.map(squared))
    yield (
        "fillna, fit",
        peer_fit(lambda X, y: (SimpleImputer().fit_transform(X), y)),
        lambda: fit(data.fillna()),
    )
    yield (
        "scale, fit",
        peer_fit(lambda X, y: (StandardScaler().fit_transform(X), y)),
        lambda: fit(dgd.StandardScaler().fit_transform(data)),
    )
    yield "persist, fit", peer_fit(lambda X, y: (X, y)), lambda: fit(data.persist())

    X, y = (part[: len(part) // 10] for part in load())
    batch, path = dgd.Dataset(X, y), f"{root}/grown"
    batch.to_zarr(path, storage_options=options)
    group = zarr.open_group(f"{root}/grown-peer", mode="w", storage_options=options)
    for name, values in ("X", X), ("y", y):
        group.create_array(name, data=values, compressors=None)
    yield (
        "append a tenth (peer: zarr)",
        lambda: (group["X"].append(X), group["y"].append(y)),
        partial(batch.to_zarr, path, mode="a", storage_options=options),
    )


def model_calls(data, root, options, client):
    model, peer = dgd.LinearRegression().fit(data), Ridge().fit(*da.compute(*lazy(root, options)))
    place = {"storage_options": options}

    def peer_predict():
        return peer.predict(lazy(root, options)[0].compute())

    def peer_write():
        with fsspec.open(f"{root}/peer.parquet", "wb", **options or {}) as file:
            pl.DataFrame({"prediction": peer_predict()}).write_parquet(file)

    def peer_save_and_load():
        with fsspec.open(f"{root}/peer.npz", "wb", **options or {}) as file:
            np.savez(file, coef=peer.coef_)
        with fsspec.open(f"{root}/peer.npz", **options or {}) as file:
            return np.load(file)["coef"]

    def peer_summary():
        X, y = da.compute(*lazy(root, options))
        return sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC1").bse

    def peer_histogram():
        X, y = da.compute(*lazy(root, options))
        return np.histogram2d(peer.predict(X), y, 256)

    def save_and_load():
        model.save(f"{root}/m.npz", **place)
        return dgd.load(f"{root}/m.npz", **place)

    yield "predict", peer_predict, lambda: model.predict(data).compute()
    yield "score", lambda: peer.score(*da.compute(*lazy(root, options))), partial(model.score, data)
    yield (
        "write_predictions",
        peer_write,
        partial(model.write_predictions, data, f"{root}/p.parquet", **place),
    )
    yield "save, load (peer: the coefficients alone)", peer_save_and_load, save_and_load
    yield (
        "fit, summary with HC1 (peer: statsmodels)",
        peer_summary,
        lambda: dgd.LinearRegression().fit(data).summary(data, cov_type="HC1"),
    )
    yield (
        "report (peer: one of its histograms)",
        peer_histogram,
        partial(model.report, data, f"{root}/r.html", **place),
    )
    if client:
        folders = (f"{root}/job-{number}" for number in count())
        yield (
            "submit, result",
            lambda: Ridge().fit(*da.compute(*lazy(root, options))),
            lambda: dgd.submit(dgd.Ridge(), data, next(folders)).result(),
        )


def commands(data, root, client):
    """Whole processes, beside a script that does the same."""

    def python(*arguments):
        return partial(
            subprocess.run, [sys.executable, *arguments], check=True, capture_output=True
        )

    store, model, where = f"{root}/d", f"{root}/c.npz", []
    if client:
        where = ["--scheduler", client.scheduler.address]
    ours = partial(python, "-m", "dgd")
    save = f"import numpy; numpy.save('{root}/c.npy', m.coef_); m.score(X, y)"
    predict = f"import numpy; p = X @ numpy.load('{root}/c.npy'); "
    score = "from sklearn.metrics import r2_score; r2_score(y, p)"
    write = f"import polars; polars.DataFrame(p).write_parquet('{root}/c.parquet')"
    yield "`dgd fit`", python("-c", FIT + save, store), ours("fit", store, "--out", model, *where)
    yield (
        "`dgd score`",
        python("-c", LOAD + predict + score, store),
        ours("score", model, store, *where),
    )
    yield (
        "`dgd predict`",
        python("-c", LOAD + predict + write, store),
        ours("predict", model, store, "--out", f"{root}/c.parquet", *where),
    )
    if not client:
        X, y = dask.compute(*data.to_dask())
        table = pl.DataFrame(X, data.feature_names).with_columns(y=y)
        table.write_csv(text := f"{root}/t.csv", float_precision=4)
        yield (
            "`dgd ingest` (peer: polars, zarr)",
            python("-c", INGEST, text, f"{root}/i-peer"),
            ours("ingest", text, f"{root}/i", "--target=y", "--replace"),
        )
