"""The combinations that give no answer. To offer one, delete it here: the draw then takes it in."""

from dataclasses import dataclass

from calls import CALLS
from oracles import MODELS

import dgd


@dataclass(frozen=True)
class Combination:
    """The cases that have one of the listed values on each of the listed axes."""

    reason: str
    values: dict
    error: type | None = None
    words: str | None = None  # a pattern that the error's message must hold

    def holds(self, case):
        return all(case.get(axis) in values for axis, values in self.values.items())


_DASK_FRAMES = ["dask_parquet", "dask_merged", "dask_shuffled"]
_FOLDS, _GLMS = ["lasso_cv", "elastic_net_cv"], ["logistic_newton", "logistic_l1", "poisson_lbfgs"]
_JOB = {"run": ["job"], "call": [call for call in CALLS if call != "to_zarr"]}  # that fits a store

# Nobody can write these down, so there is no error to ask for.
INEXPRESSIBLE = [
    Combination(
        "a table of named columns holds no sparse matrix",
        {"source": ["pandas", "polars", *_DASK_FRAMES, "parquet_folder"], "columns": ["sparse"]},
    ),
]

NOT_OFFERED = [
    Combination(
        "a job outlives the process that holds or computes the rows",
        {**_JOB, "source": ["arrays", "pandas", "polars", *_DASK_FRAMES]},
        dgd.DataError,
        r"cannot use arrays that are held or computed here.*to_zarr",
    ),
    Combination(
        "workers do not parse files",
        {**_JOB, "source": ["csv", "parquet_folder"]},
        dgd.DataError,
        r"do not parse CSV or Parquet.*to_zarr",
    ),
    Combination(
        "a job holds no code",
        {**_JOB, "source": ["zarr"], "view": ["map"]},
        dgd.DataError,
        r"cannot use filter\(\) or map\(\).*to_zarr",
    ),
    Combination(
        "tests on a penalised fit are not valid",
        {"call": ["summary"], "model": [name for name in MODELS if MODELS[name].penalised]},
        ValueError,
        r"is penalised.*alpha=0",
    ),
    Combination(
        "a summary is of one target",
        {"call": ["summary"], "columns": ["several_targets"]},
        ValueError,
        r"of one target\. Fit each target alone",
    ),
    Combination(
        "these models take one target, as in scikit-learn",
        {"model": [*_FOLDS, *_GLMS], "columns": ["several_targets"]},
        dgd.DataError,
        r"takes one target, not 2",
    ),
    Combination(
        "only least squares with a given penalty can be updated from moments",
        {"call": ["partial_fit"], "model": ["ridge_cv", *_FOLDS, *_GLMS]},
        AttributeError,  # scikit-learn asks with hasattr
        r"has no attribute 'partial_fit'",
    ),
    Combination(
        "a descent leaves no moments to update",
        {
            "source": ["zarr"],
            "run": ["job"],
            "model": ["linear_gd", "linear_sgd", "ridge_minibatch"],
            "call": ["partial_fit"],
        },
        ValueError,
        r"cannot be updated.*partial_fit from the start",
    ),
]


def excluded(case):
    return any(each.holds(case) for each in (*INEXPRESSIBLE, *NOT_OFFERED))
