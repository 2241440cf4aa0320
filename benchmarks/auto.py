"""The solver that "auto" chooses, beside each that can be named."""

import warnings
from functools import partial

import dask
import numpy as np
from scipy.special import expit

import dgd
from benchmarks.harness import heading, row, timed

# Rows, numeric columns, the levels of each category, and whether those are nested and skewed.
SHAPES = {
    "small": (1000, 3, (), False),
    "small-100": (1000, 100, (), False),
    "some rows": (30_000, 20, (), False),
    "narrow": (1_000_000, 3, (), False),
    "medium": (1_000_000, 37, (), False),
    "medium-100": (500_000, 100, (), False),
    "wide": (30_000, 1000, (), False),
    "one category": (2_000_000, 5, (50,), False),
    "few rows, categories": (20_000, 4, (5, 60), False),
    "clicks": (4_000_000, 6, (3, 40, 300, 2000), False),
    "clicks, fewer": (300_000, 12, (7, 150, 900), False),
    "nested": (2_000_000, 4, (20, 200, 2000), True),
    "many categories": (1_000_000, 2, (10,) * 12, False),
}
MODELS = {
    dgd.LogisticRegression: ("newton", "lbfgs"),
    dgd.PoissonRegressor: ("newton", "lbfgs"),
    dgd.Ridge: ("normal", "gd"),
}


def problem(n, p, sizes, nested):
    """Return X, with its categories last, and a linear predictor."""
    random = np.random.default_rng(0)
    numbers, shared = random.normal(size=(n, p)), random.random(n) ** 3
    codes = [(k * (shared if nested else random.random(n) ** 2)).astype(int) for k in sizes]
    margin = numbers @ random.normal(size=p) / (2 * p**0.5) + sum(map(np.sin, codes)) / 4 - 1
    return np.column_stack([numbers, *codes]), margin


def run(folder, only):
    heading("shape", "model", "auto chooses", "s", "the best named", "s", "auto / best")
    random = np.random.default_rng(1)
    with dask.config.set({"dgd.progress": False}), warnings.catch_warnings(action="ignore"):
        for name, (n, p, sizes, nested) in SHAPES.items():
            if only not in name:
                continue
            X, margin = problem(n, p, sizes, nested)
            targets = random.random(n) < expit(margin), random.poisson(np.exp(margin))
            targets += (margin + random.normal(size=n),)
            for (model, named), y in zip(MODELS.items(), targets, strict=True):
                data = dgd.Dataset(X, y, categorical=range(p, X.shape[1])).persist()
                times = {each: seconds(model(solver=each), data) for each in named}
                best, chosen = min(times, key=times.get), model().fit(data).solver_
                auto = times.get(chosen) or seconds(model(), data)  # the same fit, so the same time
                ratio = f"{auto / times[best]:.2f}" + " **missed**" * (auto > 1.3 * times[best])
                row(name, model.__name__, chosen, f"{auto:.3g}", best, f"{times[best]:.3g}", ratio)


def seconds(model, data):
    try:
        return timed(partial(model.fit, data), seconds=1)[0]
    except dgd.DataError:  # XᵀX does not fit
        return np.inf
