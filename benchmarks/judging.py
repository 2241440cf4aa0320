"""The AUC, scores by group and calibration. dgd streams from zarr, and peers have the arrays."""

from functools import partial

import dask
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import linear_model, metrics

import dgd
from benchmarks.harness import METHOD, compare, comparison_heading, timed

N_ROWS = 20_000_000
SHAPES = {"balanced": (10, 0.0), "rare positives": (4, -7.0)}  # features, and the intercept


def run(folder, only):
    print(METHOD)
    comparison_heading()
    with dask.config.set({"dgd.progress": False}):
        for case in auc, by_group, calibration:
            if only in case.__name__:
                case(folder)


def clicks(folder, n_rows, n_features, intercept):
    """Return a store, its X and y, and the same model in dgd and in scikit-learn."""
    random = np.random.default_rng(0)
    X = random.standard_normal((n_rows, n_features), np.float32)
    y = random.random(n_rows) < expit(X @ np.linspace(-0.6, 0.8, n_features) + intercept)
    X[:, 0] = random.integers(0, 2000, n_rows)  # a shop
    store = dgd.Dataset(X, y).to_zarr(folder / "clicks.zarr", mode="w")
    model, theirs = dgd.LogisticRegression().fit(store), linear_model.LogisticRegression()
    theirs.classes_, theirs.coef_, theirs.intercept_ = model.classes_, model.coef_, model.intercept_
    return store, X, y, model, theirs


def auc(folder):
    for name, shape in SHAPES.items():
        store, X, y, model, theirs = clicks(folder, N_ROWS, *shape)
        peer = timed(partial(_auc, theirs, X, y), most=1)
        seconds, scores = timed(partial(model.evaluate, store))
        work = f"AUC of {N_ROWS:,} × {shape[0]}, {name}"
        compare(work, "scikit-learn", peer, (seconds, scores["roc_auc"]), 5, tolerance=1e-4)


def _auc(model, X, y):
    return metrics.roc_auc_score(y, model.predict_proba(X)[:, 1])


def by_group(folder):
    store, X, y, model, theirs = clicks(folder, N_ROWS // 4, *SHAPES["balanced"])

    def peer():
        rows = pd.DataFrame({"y": y, "p": theirs.predict_proba(X)[:, 1]})
        return [metrics.roc_auc_score(own.y, own.p) for _, own in rows.groupby(X[:, 0])]

    ours = timed(lambda: model.evaluate(store, by="x0").roc_auc.to_numpy())
    work = f"AUC of 2,000 groups, {len(y):,} rows"
    compare(work, "pandas, scikit-learn", timed(peer, most=1), ours, tolerance=2e-4)


def calibration(folder):
    from sklearn.calibration import calibration_curve

    store, X, y, model, theirs = clicks(folder, N_ROWS, *SHAPES["balanced"])
    curve = partial(calibration_curve, y, n_bins=10, strategy="quantile")
    peer = timed(lambda: curve(theirs.predict_proba(X)[:, 1])[0], most=1)
    ours = timed(lambda: model.calibration(store).mean_outcome.to_numpy())
    compare(f"calibration of {N_ROWS:,} rows", "scikit-learn", peer, ours, tolerance=1e-3)
