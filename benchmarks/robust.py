"""Quantile and Huber regression. dgd streams from zarr, and peers have the rows in memory."""

import shutil
import subprocess
from functools import partial

import dask
import numpy as np

import dgd
from benchmarks.families import coefficients
from benchmarks.harness import METHOD, compare, compare_at_equal_accuracy, comparison_heading, timed

QUANTILE_SHAPES = (5_000_000, 20), (500_000, 100)
HUBER_SHAPES = (2_000_000, 20), (200_000, 200)
QUANTILE = 0.9
PFN = """
given <- commandArgs(TRUE)
size <- as.numeric(given[2:4])
rows <- matrix(readBin(given[1], "double", size[1] * size[2]), size[1], byrow = TRUE)
x <- cbind(1, rows[, -1])
set.seed(0)
seconds <- system.time(fit <- quantreg::rq.fit(x, rows[, 1], size[3], method = "pfn"))
r <- rows[, 1] - x %*% fit$coefficients
cat(format(c(seconds[["elapsed"]], mean(r * (size[3] - (r < 0)))), digits = 17))
"""


def run(folder, only):
    print(METHOD)
    comparison_heading()
    with dask.config.set({"dgd.progress": False}):
        for case in quantile, huber:
            if only in case.__name__:
                case(folder)


def heavy_tails(folder, n_rows, n_features):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, n_features))
    y = X @ random.normal(size=n_features) + random.standard_t(2, n_rows)
    return X, y, dgd.Dataset(X, y).to_zarr(folder / "rows.zarr", mode="w")


def quantile(folder):
    if not (rscript := shutil.which("Rscript")):
        print("The quantile cases need Rscript with quantreg, which conda-forge has as r-quantreg.")
        return
    (script := folder / "pfn.R").write_text(PFN)
    for n, p in QUANTILE_SHAPES:
        X, y, data = heavy_tails(folder, n, p)
        np.c_[y, X].tofile(path := folder / "rows.bin")
        command = [rscript, script, path, *map(str, (n, p + 1, QUANTILE))]
        peer = tuple(map(float, subprocess.check_output(command, text=True).split()))
        dgd.LinearRegression().fit(data)  # while R ran, the store may have left the page cache
        seconds, model = timed(lambda data=data: dgd.QuantileRegressor(quantile=QUANTILE).fit(data))
        ours = seconds, model.evaluate(data)["pinball_loss"]
        work = f"quantile {QUANTILE}, {n:,} × {p}, {model.n_passes_} passes"
        compare(work, "quantreg's pfn", peer, ours, 20, tolerance=1e-9)


def huber(folder):
    from sklearn.linear_model import HuberRegressor

    for n, p in HUBER_SHAPES:
        X, y, data = heavy_tails(folder, n, p)
        peer = timed(lambda X=X, y=y: HuberRegressor(max_iter=1000).fit(X, y).coef_, most=1)
        fit = partial(coefficients, dgd.HuberRegressor, data)
        compare_at_equal_accuracy(f"Huber, {n:,} × {p}", "scikit-learn", peer, fit, 15)
