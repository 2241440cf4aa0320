"""Softmax, tariffs and a cross-validated path. dgd streams from zarr, and peers have the rows."""

import shutil
import subprocess
from functools import partial

import dask
import numpy as np
import pandas as pd

import dgd
from benchmarks.harness import METHOD, compare, compare_at_equal_accuracy, comparison_heading, timed

CV_GLMNET = """
given <- commandArgs(TRUE)
size <- as.numeric(given[2:3])
rows <- matrix(readBin(given[1], "double", size[1] * size[2]), size[1], byrow = TRUE)
x <- rows[, -(1:2)]
lambda <- as.numeric(given[-(1:3)])
seconds <- system.time(fit <- glmnet::cv.glmnet(
    x, rows[, 1], family = "binomial", foldid = rows[, 2], lambda = lambda, standardize = FALSE))
cat(format(c(seconds[["elapsed"]], fit$cvm), digits = 17))
"""


def run(folder, only):
    print(METHOD)
    comparison_heading()
    with dask.config.set({"dgd.progress": False}):
        for case in softmax, tariffs, path:
            if only in case.__name__:
                case(folder)


def softmax(folder):
    from sklearn.linear_model import LogisticRegression

    for n, p, k in (400_000, 256, 20), (100_000, 64, 50):
        random = np.random.default_rng(0)
        mixing = np.linalg.qr(random.normal(size=(p, p)))[0] * np.arange(1, p + 1)[:, None] ** -0.7
        X = random.standard_normal((n, p), np.float32) @ mixing.astype(np.float32)
        margins = X @ random.normal(0, 2, (p, k)) - np.log(np.arange(1, k + 1))
        y = (margins + random.gumbel(size=(n, k))).argmax(axis=1)
        data = dgd.Dataset(X, y).to_zarr(folder / "rows.zarr", mode="w")
        fit = partial(coefficients, dgd.LogisticRegression, data)
        peers = {
            solver: timed(partial(coefficients, LogisticRegression, X, y, solver=solver, tol=tol))
            for solver, tol in (("lbfgs", 1e-6), ("newton-cg", 1e-6))
        }
        name = min(peers, key=lambda name: peers[name][0])
        work = f"softmax, {n:,} × {p}, {k} classes"
        compare_at_equal_accuracy(work, f"scikit-learn's {name}", peers[name], fit, 15)


def coefficients(kind, *rows, **parameters):
    return kind(max_iter=10_000, **parameters).fit(*rows).coef_


def tariffs(folder):
    from glum import GeneralizedLinearRegressor, TweedieDistribution

    for n, p, sizes in (2_000_000, 6, (4, 12, 60, 300)), (500_000, 30, (8, 1000)):
        random = np.random.default_rng(0)
        X = pd.DataFrame(random.normal(size=(n, p))).add_prefix("x")
        offset = np.log(random.uniform(0.1, 1, n))
        margin = X.to_numpy() @ random.normal(0, 0.3 / p**0.5, p) + offset
        for size in sizes:
            codes = (size * random.random(n) ** 1.5).astype(int)
            X[f"c{size}"], margin = pd.Categorical(codes), margin + np.sin(codes) / 4
        counts = random.poisson(np.exp(margin))
        outcomes = {1: counts, 2: random.gamma(2, np.exp(margin)), 1.5: random.gamma(2 * counts)}
        for power, y in outcomes.items():
            data = dgd.Dataset(X, y, offset=offset).to_zarr(folder / "rows.zarr", mode="w")
            glum = GeneralizedLinearRegressor(
                family=TweedieDistribution(power), link="log", drop_first=True, gradient_tol=1e-7
            )
            peer = timed(lambda: glum.fit(X, y, offset=offset).coef_, most=1)  # noqa: B023
            fit = partial(coefficients, dgd.TweedieRegressor, data, power=power)
            work = f"power {power} with an offset, {n:,} × {p} and {sum(sizes):,} levels"
            compare_at_equal_accuracy(work, "glum", peer, fit, 5)


def path(folder):
    from sklearn.model_selection import StratifiedKFold

    if not (rscript := shutil.which("Rscript")):
        print("The path needs Rscript with glmnet, which conda-forge has as r-glmnet.")
        return
    (script := folder / "cv.R").write_text(CV_GLMNET)
    for n, p in (500_000, 100), (50_000, 300):
        random = np.random.default_rng(0)
        X = random.normal(size=(n, p)) + 0.5 * random.normal(size=(n, 1))
        coef = random.normal(0, 0.4, p) * (random.random(p) < 0.2)
        y, folds = X @ coef + random.logistic(size=n) > 0, np.empty(n)
        for fold, (_, test) in enumerate(StratifiedKFold(5).split(X, y), 1):
            folds[test] = fold
        data = dgd.Dataset(X, y).to_zarr(folder / "rows.zarr", mode="w")
        seconds, model = timed(partial(dgd.LogisticRegressionCV(alphas=50, l1_ratio=1).fit, data))
        np.c_[y, folds, X].tofile(file := folder / "rows.bin")
        strengths = model.alphas_ / (0.8 * n)  # glmnet's are on the mean loss
        command = [rscript, script, file, *map(str, (n, p + 2, *strengths))]
        peer, *deviances = map(float, subprocess.check_output(command, text=True).split())
        ours = seconds, -2 * model.score_path_.mean(axis=1)
        work = f"logistic lasso, 50 alphas, 5 folds, {n:,} × {p}"
        # glmnet's default threshold leaves its deviances off by about 1e-4.
        compare(work, "cv.glmnet", (peer, deviances), ours, 10, tolerance=1e-3)
