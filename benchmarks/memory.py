"""Peak memory under a cap, and how time and memory grow with the data. Linux only."""

import shutil
import time

import numpy as np
import polars as pl
import zarr
from scipy import sparse

import dgd
from benchmarks.capped import measure
from benchmarks.harness import heading, row

MB = 10**6
BUDGET, SLACK = 64 * MB, 64 * MB
OPEN = "dgd.open_dataset(path)"
FIT = f"dgd.LinearRegression().fit({OPEN})"
CALLS = {
    **{
        f'fit, "{solver}"': f"dgd.LinearRegression(solver='{solver}').fit({OPEN})"
        for solver in ("normal", "gd", "minibatch", "sgd")
    },
    "LassoCV": f"dgd.LassoCV().fit({OPEN})",
    "RidgeCV": f"dgd.RidgeCV().fit({OPEN})",
    "logistic": f"dgd.LogisticRegression().fit({OPEN}.map(lambda X, y: (X, y > 0)))",
    "fit, then HC3 errors": f"{FIT}.summary({OPEN}, cov_type='HC3')",
    "fit, then score": f"{FIT}.score({OPEN})",
    "fit, then predict": f"{FIT}.predict({OPEN}).sum().compute()",
    "to_zarr of a split": f"{OPEN}.split()[0].to_zarr(path + '-copy', mode='w')",
}


def run(folder, only):
    print(f"dgd.memory is {BUDGET // MB} MB. Each call runs in a new process that is killed if it")
    print(f"passes the budget plus {SLACK // MB} MB above the same call on 1,000 rows.")
    for case in (
        large_store,
        further_families,
        other_codecs,
        wide_stores,
        many_levels,
        billion_rows,
        growth,
        hostile_files,
    ):
        if only in case.__name__:
            (scratch := folder / case.__name__).mkdir()
            case(scratch)
            shutil.rmtree(scratch)


def generated(path, n, p=100, **options):
    dgd.make_regression(n, p, noise=1, features="correlated", random_state=0).to_zarr(
        path, **options
    )
    return path


def bounded(name, call, small, large, extra=0):
    measure(call, small, BUDGET)  # compile
    _, base = measure(call, small, BUDGET)
    cap = base + BUDGET + SLACK + extra
    measure(call, large, BUDGET)  # compile what only large data needs
    seconds, peak = measure(call, large, BUDGET, cap)
    row(name, f"{seconds:.1f}", *(f"{size / MB:.0f}" for size in (base, peak, cap)))


def bounded_heading(what):
    heading(what, "seconds", "1,000 rows, MB", "peak MB", "cap MB")


def large_store(folder):
    small, large = generated(folder / "small", 1000), generated(folder / "large", 5_000_000)
    bounded_heading("4 GB store")
    for name, call in CALLS.items():
        bounded(name, call, small, large)


def further_families(folder):
    stores = [
        generated(folder / name, n, 20) for name, n in (("small", 1000), ("large", 5_000_000))
    ]
    classes, amounts = (
        f"{OPEN}.map(lambda X, y: (X, {y}))" for y in ("abs(y) // 3 % 4", "1 + y * y")
    )
    labels = f"{OPEN}.map(lambda X, y: (X, y > X[:, 0]))"
    calls = {
        "softmax": f"dgd.LogisticRegression().fit({classes})",
        "Gamma": f"dgd.GammaRegressor().fit({amounts})",
        "Huber": f"dgd.HuberRegressor().fit({OPEN})",
        "quantile": f"dgd.QuantileRegressor().fit({OPEN})",
        "LogisticRegressionCV": f"dgd.LogisticRegressionCV(alphas=5, cv=3).fit({labels})",
        "logistic, then AUC": f"dgd.LogisticRegression().fit({labels}).evaluate({labels})",
    }
    bounded_heading("0.8 GB store")
    for name, call in calls.items():
        bounded(name, call, *stores)


def other_codecs(folder):
    def written(name, n, chunk_rows, codec):
        group = zarr.open_group(folder / name, mode="w")
        for key, values in zip("Xy", dgd.make_regression(n, 100, noise=1).to_dask(), strict=True):
            chunks = (min(n, chunk_rows), *values.shape[1:])
            group.create_array(key, data=values.compute(), chunks=chunks, compressors=codec)
        return folder / name

    bounded_heading('0.8 GB store from plain zarr, "gd"')
    for name, chunk_rows, codec, extra in [
        ("zstd, one chunk", 1_000_000, "auto", 0),
        ("zstd, 32 MB chunks", 40_000, "auto", 0),
        ("blosc, 32 MB chunks", 40_000, zarr.codecs.BloscCodec(), 4 * 32 * MB),
    ]:
        stores = (
            written("small", 1000, chunk_rows, codec),
            written("large", 10**6, chunk_rows, codec),
        )
        bounded(name, CALLS['fit, "gd"'], *stores, extra)


def wide_stores(folder):
    bounded_heading('0.8 GB store, "auto"')
    for p in 1900, 5000:
        dgd.make_regression(1000, p, noise=1).to_zarr(small := folder / f"small-{p}")
        dgd.make_regression(10**8 // p, p, noise=1).to_zarr(large := folder / f"large-{p}")
        bounded(f"{p:,} columns", FIT, small, large)


def many_levels(folder):
    rng = np.random.default_rng(0)
    for name, n, levels in ("small", 1000, 100), ("large", 5_000_000, 1_000_000):
        X = np.c_[
            rng.normal(size=(n, 8)),
            rng.integers(levels // 10, size=n),
            rng.integers(levels, size=n),
        ]
        dgd.Dataset(
            X,
            X[:, 0] + rng.normal(size=n),
            feature_names=[f"x{j}" for j in range(10)],
            categorical=[8],
        ).to_zarr(folder / name)
        rows = sparse.random_array((n, 2**18), density=20 / 2**18, format="csr", rng=rng)
        dgd.Dataset(rows, rng.random(n) < 0.5).to_zarr(folder / f"{name}-sparse")
    bounded_heading("5,000,000 rows")
    numbers = (
        "dgd.open_dataset(path, features=['x0', 'x1', 'x2', 'x3', 'x4', 'x5', 'x6', 'x7', 'x9'])"
    )
    clustered = (
        f"dgd.LinearRegression().fit(d := {numbers}).summary(d, cov_type='cluster', groups='x9')"
    )
    for name, call in ("100,000 levels", FIT), ("errors for 1,000,000 clusters", clustered):
        bounded(name, call, folder / "small", folder / "large")
    call = f"dgd.LogisticRegression().fit({OPEN})"
    bounded(
        "logistic, 262,144 sparse columns", call, folder / "small-sparse", folder / "large-sparse"
    )


def billion_rows(folder):
    call = "dgd.LinearRegression().fit(dgd.make_regression(int(path), 10))"
    bounded_heading("generated")
    bounded("1,000,000,000 × 10", call, 1000, 10**9)


def sparse_store(path, size):
    rng, n = np.random.default_rng(0), 500_000 * size
    rows = sparse.random_array((n, 2**16), density=20 / 2**16, format="csr", rng=rng)
    dgd.Dataset(rows, rng.normal(size=n)).to_zarr(path)
    return path


def coded_store(path, size):
    rng, n = np.random.default_rng(0), 2_000_000 * size
    codes = rng.integers([20_000, 100], size=(n, 2))
    dgd.Dataset(codes, rng.normal(size=n), categorical=[0, 1]).to_zarr(path)
    return path


def csv_file(path, size):
    values = np.random.default_rng(0).random((500_000 * size, 11))
    pl.DataFrame(values, [*"abcdefghij", "y"]).write_csv(path := path.with_suffix(".csv"))
    return path


def growth(folder):
    heading("ten times the", "time", "memory")
    warm = "dgd.LinearRegression().fit(dgd.make_regression(10**6, 3)); import zarr"
    for name, sizes in [
        ("rows (to 5,000,000 × 100)", [(500_000, 100, 20_000), (5_000_000, 100, 20_000)]),
        ("chunks (to 100,000 of 100 × 10)", [(10**6, 10, 100), (10**7, 10, 100)]),
    ]:
        paths = [generated(folder / f"{n}-{p}", n, p, chunk_rows=rows) for n, p, rows in sizes]
        before, after = (
            np.min([measure(FIT, path, BUDGET, prepare=warm) for _ in range(3)], axis=0)
            for path in paths
        )
        row(name, *(f"{ratio:.2f}×" for ratio in after / before))
    for name, write, call in [
        ("sparse rows (to 5,000,000), by descent", sparse_store, f"dgd.Ridge().fit({OPEN})"),
        ("rows with categories (to 20,000,000)", coded_store, FIT),
        ("CSV (to 5,000,000 × 10)", csv_file, FIT.replace("(path)", "(path, target='y')")),
    ]:
        sizes = [write(folder / f"{write.__name__}-{size}", size) for size in (1, 10)]
        before, after = (
            np.min([measure(call, path, BUDGET, prepare=warm) for _ in range(3)], axis=0)
            for path in sizes
        )
        row(name, *(f"{ratio:.2f}×" for ratio in after / before))
    first_reads = []
    dgd.LinearRegression().fit(dgd.open_dataset(paths[0]))  # so that imports are not timed
    started = time.perf_counter()
    watched = dgd.open_dataset(paths[-1]).filter(
        lambda X, y: first_reads.append(time.perf_counter()) or np.ones(len(X), bool)
    )
    dgd.LinearRegression().fit(watched)
    print(
        f"\nWith 100,000 chunks the first rows are read after {min(first_reads) - started:.2f} s."
    )


def hostile_files(folder):
    np.savez_compressed(folder / "bomb.npz", header=np.zeros(8, "u1"), coef_=np.zeros(10**8))
    np.savez(folder / "header.npz", header=np.full(10**8, ord("["), "u1"))
    np.savez(folder / "nested.npz", header=np.full(6 * 10**7, ord("["), "u1"))
    call = "try: dgd.load(path)\nexcept dgd.DataError: pass\nelse: sys.exit('not refused')"
    heading("model file refused", "seconds", "peak MB")
    for name, file in [
        ("0.8 MB that unpacks to 800 MB", "bomb.npz"),
        ("a header of 100 MB", "header.npz"),
        ("a header of 60 MB of brackets", "nested.npz"),
    ]:
        seconds, peak = measure(call, folder / file, BUDGET, 600 * MB, prepare="dgd.load")
        row(name, f"{seconds:.2f}", f"{peak / MB:.0f}")
