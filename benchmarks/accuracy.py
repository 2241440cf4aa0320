"""Correct digits of the worst coefficient on the NIST problems, with default settings."""

import json
import warnings
from pathlib import Path

import dask.array as da
import dask_ml.linear_model
import numpy as np
import sklearn.linear_model
import statsmodels.api as sm

import dgd
from benchmarks.harness import heading, row

NIST = Path(__file__).parents[1] / "data/nist"


def run(folder, only):
    heading(
        "problem",
        "dgd",
        "dgd's passes",
        "scikit-learn",
        "statsmodels",
        "dask-ml",
        "dask-ml, Newton",
    )
    for name, facts in json.loads((NIST / "certified.json").read_text()).items():
        table = np.loadtxt(NIST / f"{name}.csv", delimiter=",", skiprows=1)
        X = table[:, 1:] if name == "Longley" else table[:, 1:] ** np.arange(1, facts["degree"] + 1)
        y, intercept = table[:, 0], facts["intercept"]
        chunked = da.from_array(X, (7, -1)), da.from_array(y, 7)
        with warnings.catch_warnings(action="ignore"):
            ours = dgd.LinearRegression(fit_intercept=intercept).fit(*chunked)
            theirs = dask_ml.linear_model.LinearRegression
            found = [
                parameters(ours),
                parameters(
                    sklearn.linear_model.LinearRegression(fit_intercept=intercept).fit(X, y)
                ),
                sm.OLS(y, sm.add_constant(X) if intercept else X).fit().params,
                parameters(theirs(fit_intercept=intercept).fit(*chunked)),
                parameters(theirs(fit_intercept=intercept, solver="newton", C=1e30).fit(*chunked)),
            ]
        first, *others = (digits(each, np.array(facts["coef"], float)) for each in found)
        row(name, first, ours.n_passes_, *others)


def parameters(model):
    return np.r_[model.intercept_, model.coef_] if model.fit_intercept else model.coef_


def digits(found, certified):
    error = np.nan_to_num(np.abs(found / certified - 1).max(), nan=1)
    return f"{-np.log10(np.clip(error, 1e-15, 1)) + 0:.1f}"
