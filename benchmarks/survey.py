"""Every call beside a peer and beside its limit. dgd reads zarr; scikit-learn gets arrays."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import dask
import dask.array as da
import numpy as np
from scipy.special import expit
from sklearn import linear_model as sk
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import dgd
from benchmarks.harness import cluster, heading, quick, row

SHAPES = {
    "small": (1000, 3, "f8", None, False),
    "small-100": (1000, 100, "f8", None, False),
    "narrow": (1_000_000, 3, "f8", None, False),
    "medium": (1_000_000, 100, "f4", None, False),
    "tiny-chunks": (1_000_000, 37, "f8", 300, False),
    "one-chunk": (1_000_000, 37, "f8", 1_000_000, False),
    "compressed": (1_000_000, 37, "f4", None, True),
    "tall": (50_000_000, 3, "f4", None, False),
    "wide": (30_000, 3000, "f4", None, False),
    "cluster": (1_000_000, 100, "f8", None, False),
}


def run(folder, only):
    print("Ratios are peer time / dgd time. Shapes of 1,000 rows are in memory for both.")
    with dask.config.set({"dgd.progress": False}), warnings.catch_warnings(action="ignore"):
        for name, (n, p, dtype, chunk_rows, compress) in SHAPES.items():
            if name not in only.split(",") and only:
                continue
            truth = dgd.make_regression(n, p, noise=1, features="normal", coef_range=(0, p**-0.5))
            X, y = dask.compute(*truth.to_dask())
            write = partial(dgd.Dataset.to_zarr, chunk_rows=chunk_rows, compress=compress, mode="w")
            with cluster() if name == "cluster" else nullcontext():
                results = [
                    (quick(peer), quick(ours), call)
                    for call, peer, ours in calls(folder, X.astype(dtype), y, write)
                ]
            loading = quick(lambda: da.from_zarr(folder / "d/X").compute()) if n > 1000 else 0
            heading(
                f"{name}: {n:,} × {p:,} {dtype}",
                "peer s",
                "dgd s",
                "ratio",
                "ratio if the peer loads the store",
            )
            for peer, ours, call in sorted(results, key=lambda r: r[0] / r[1]):
                row(
                    call,
                    f"{peer:.3g}",
                    f"{ours:.3g}",
                    f"{peer / ours:.1f}×",
                    f"{(peer + loading) / ours:.1f}×" * ("copy" not in call and n > 1000),
                )
        if not only or "limits" in only.split(","):
            limits(folder)


def calls(folder, X, y, write):
    n, p = X.shape
    labels = np.random.default_rng(0).random(n) < expit(y)

    def stored(target, name):
        return (X, target) if n <= 1000 else (write(dgd.Dataset(X, target), folder / name),)

    data, classes, counts = stored(y, "d"), stored(labels, "c"), stored(np.abs(y).round(), "n")
    exact = {"tol": 1e-8, "solver": "newton-cholesky" if p < 1000 else "lbfgs"}
    for name, ours, theirs, rows, target in [
        ("LinearRegression", {}, {}, data, y),
        ("Ridge", {}, {}, data, y),
        ("Lasso", {"alpha": 1e-3}, {"alpha": 1e-3, "tol": 1e-8}, data, y),
        ("RidgeCV", {}, {}, data, y),
        ("LassoCV", {}, {}, data, y),
        ("LogisticRegression", {}, exact, classes, labels),
        ("PoissonRegressor", {"alpha": 1}, exact, counts, np.abs(y).round()),
    ]:
        if n * p < 5 * 10**7 or name in ("Ridge", "Lasso", "LogisticRegression"):
            yield (
                name,
                partial(getattr(sk, name)(**theirs).fit, X, target),
                partial(getattr(dgd, name)(**ours).fit, *rows),
            )
    for solver, peer in (
        ("gd", sk.Ridge(solver="lsqr", tol=1e-9)),
        ("sgd", sk.SGDRegressor(eta0=0.1 / p)),
        ("minibatch", sk.SGDRegressor(eta0=0.1 / p)),
    ):
        if n * p < 5 * 10**7 or solver == "gd":
            yield (
                f'Ridge, "{solver}"',
                partial(peer.fit, X, y),
                partial(dgd.Ridge(solver=solver).fit, *data),
            )
    if n * p < 10**7:
        yield from further_calls(X, y, stored)
    peer, model = sk.Ridge().fit(X, y), dgd.LinearRegression().fit(*data)
    yield "predict", partial(peer.predict, X), lambda: np.asarray(model.predict(data[0]))
    yield "score", partial(peer.score, X, y), partial(model.score, *data)
    yield (
        "StandardScaler.fit",
        partial(StandardScaler().fit, X),
        partial(dgd.StandardScaler().fit, data[0]),
    )
    if n > 1000:
        path = data[0].lineage.location.path
        lazy = da.from_zarr(f"{path}/X")
        yield (
            "copy a store (peer: dask.array)",
            partial(lazy.to_zarr, f"{path}-peer", mode="w"),
            partial(write, data[0], f"{path}-copy"),
        )


def further_calls(X, y, stored):
    """Yield the other families, where scikit-learn fits them within seconds."""
    random, exact = np.random.default_rng(0), {"tol": 1e-8, "solver": "newton-cholesky"}
    grades = np.digitize(y + random.logistic(size=len(y)), [-1, 0, 1])
    sizes, unpenalised = random.gamma(2, np.exp(y / 2)), {"alpha": 0, **exact}
    for name, ours, theirs, target in [
        ("LogisticRegression", {}, exact, grades),
        ("LogisticRegressionCV", {}, exact, grades > 1),
        ("GammaRegressor", {}, unpenalised, sizes),
        ("TweedieRegressor", {"power": 1.5}, {"power": 1.5, **unpenalised}, sizes * (grades > 0)),
        ("HuberRegressor", {}, {}, y),
        ("QuantileRegressor", {}, {"alpha": 0}, y),
    ]:
        if len(y) <= 1000 or name != "QuantileRegressor":
            yield (
                f"{name}, four classes" if target is grades else name,
                partial(getattr(sk, name)(**theirs).fit, X, target),
                partial(getattr(dgd, name)(**ours).fit, *stored(target, name)),
            )


def gram(X):
    return X.T @ X


def limits(folder):
    heading(
        "pass",
        "seconds",
        "limit s",
        "share of the limit",
        "with a split",
        "with weights",
        "with scaling",
    )
    for n, p in (50_000_000, 3), (2_000_000, 100), (30_000, 3000):
        X, y = dask.compute(*dgd.make_regression(n, p, noise=1).to_dask())
        plain, parts = dgd.Dataset(X, y), np.array_split(X, 8 * os.cpu_count())
        views = (
            plain.split()[0],
            dgd.Dataset(X, y, 1 + y**2),
            dgd.StandardScaler().fit(plain).transform(plain),
        )
        with ThreadPoolExecutor(os.cpu_count()) as pool, threadpool_limits(1):
            reading = quick(lambda parts=parts: list(pool.map(np.max, parts))) * (p + 1) / p
            syrk = quick(lambda parts=parts: list(pool.map(gram, parts))) if p > 10 else reading
        descent = dgd.LinearRegression(learning_rate=1e-4, tol=0, max_iter=4)
        for name, model, passes, limit in (
            ("gradient", descent, 5, reading),
            ("XᵀX", dgd.Ridge(), 1, syrk),
        ):
            with dask.config.set({"dgd.cache": False}):
                base, *others = (
                    quick(partial(model.fit, data)) / passes for data in (plain, *views)
                )
            extras = (f"{seconds / base - 1:+.0%}" for seconds in others)
            row(
                f"{name}, {n:,} × {p:,} in memory",
                f"{base:.3g}",
                f"{limit:.3g}",
                f"{limit / base:.0%}",
                *extras,
            )
