"""The combinations that prove less than they seem to: those refused, and those with an idle value.

To offer a combination, delete its refusal. The draw then takes it in.
"""

from dataclasses import dataclass

from calls import CALLS
from oracles import GAUSSIAN, MODELS
from pairwise import pairs_in

import dgd


@dataclass(frozen=True)
class Combination:
    """The cases that have one of the listed values on each of the listed axes."""

    reason: str
    values: dict

    def holds(self, case):
        return all(case.get(axis) in values for axis, values in self.values.items())


@dataclass(frozen=True)
class Refusal(Combination):
    """A combination that dgd does not offer, and the error that says so."""

    error: type
    message: str  # a pattern


@dataclass(frozen=True)
class Idle(Combination):
    """A combination in which the value of one axis has little or nothing to do."""

    axis: str
    meets: tuple = ()  # the axes whose values it meets even so

    def hides(self, pair):
        axes = dict(pair).keys()
        return self.axis in axes and axes.isdisjoint(self.meets)


_IN_MEMORY = ["arrays", "pandas", "polars"]
_DASK_FRAMES = ["dask_parquet", "dask_merged", "dask_shuffled"]
_FOLDS = ["lasso_cv", "elastic_net_cv"]
_OTHER_LOSSES = [name for name in MODELS if MODELS[name].family is not GAUSSIAN]
_ABSORBING = [
    *("linear", "ridge", "ridge_bounded", "lasso", "elastic_net"),
    *("logistic_newton", "logistic_l1", "gamma", "tweedie_offset"),
]
_OF_FORMULAS = ["absorb", "instrument"]
_ZEROS_IN_TABLES = {
    "columns": ["sparse"],
    "source": ["pandas", "polars", *_DASK_FRAMES, "parquet_folder"],
}

NOT_OFFERED = [
    Refusal(
        "a job outlives the process that holds or computes the rows",
        {"run": ["job"], "source": [*_IN_MEMORY, *_DASK_FRAMES]},
        dgd.DataError,
        r"cannot use arrays that are held or computed here.*to_zarr",
    ),
    Refusal(
        "a job holds no code",
        {"run": ["job"], "view": ["map"]},
        dgd.DataError,
        r"cannot use filter\(\) or map\(\).*to_zarr",
    ),
    Refusal(
        "a formula would make sparse rows dense",
        {
            "formula": ["every_column", "terms"],
            "columns": ["sparse"],
            "source": ["arrays", "zarr", "csv"],
        },
        dgd.DataError,
        r"needs dense columns\. Fit sparse rows without one",
    ),
    Refusal(
        "tests on a penalised fit are not valid",
        {"call": ["summary"], "model": [name for name in MODELS if MODELS[name].penalised]},
        ValueError,
        r"is penalised.*alpha=0",
    ),
    Refusal(
        "a summary is of one target",
        {"call": ["summary"], "columns": ["several_targets"]},
        ValueError,
        r"of one target\. Fit each target alone",
    ),
    Refusal(
        "calibration is of one target",
        {"call": ["calibration"], "columns": ["several_targets"]},
        ValueError,
        r"one prediction for each row.*Fit each target",
    ),
    Refusal(
        "calibration is of two classes",
        {"call": ["calibration"], "model": ["softmax"]},
        ValueError,
        r"one prediction for each row.*each class against the rest",
    ),
    Refusal(
        "these models take one target, as in scikit-learn",
        {"model": [*_FOLDS, *_OTHER_LOSSES], "columns": ["several_targets"]},
        dgd.DataError,
        r"takes one target, not 2",
    ),
    Refusal(
        "only least squares with a given penalty can be updated from moments",
        {"call": ["partial_fit"], "model": ["ridge_cv", *_FOLDS, *_OTHER_LOSSES]},
        AttributeError,  # scikit-learn asks with hasattr
        r"has no attribute 'partial_fit'",
    ),
    Refusal(
        "a job's descent leaves no moments to update",
        {
            "run": ["job"],
            "model": ["linear_gd", "linear_sgd", "ridge_minibatch"],
            "call": ["partial_fit"],
        },
        ValueError,
        r"cannot be updated.*partial_fit from the start",
    ),
    Refusal(
        "each group is solved directly, from its own moments",
        {"call": ["per_group"], "model": [n for n in MODELS if n not in ("linear", "ridge")]},
        ValueError,
        r"LinearRegression or Ridge|no bounds, positive or descent",
    ),
    Refusal(
        "each group has one target",
        {"call": ["per_group"], "columns": ["several_targets"]},
        dgd.DataError,
        r"takes one target, not 2",
    ),
    Refusal(
        "effects are absorbed by Newton's method or directly, for one margin and a likelihood",
        {"call": ["absorb"], "model": [name for name in MODELS if name not in _ABSORBING]},
        ValueError,
        r"Write them as terms|needs solver='auto'",
    ),
    Refusal(
        "two stages are of plain least squares",
        {"call": ["instrument"], "model": [name for name in MODELS if name != "linear"]},
        ValueError,
        r"are for LinearRegression|needs solver='auto'",
    ),
    Refusal(
        "effects and instruments are of one target",
        {"call": _OF_FORMULAS, "columns": ["several_targets"]},
        dgd.DataError,
        r"takes one target\. Fit each alone",
    ),
    Refusal(
        "effects and instruments need a formula",
        {
            "call": _OF_FORMULAS,
            "columns": ["sparse"],
            "source": ["arrays", "zarr", "csv"],
        },
        dgd.DataError,
        r"needs dense columns",
    ),
]

IDLE = [
    Idle(
        "these rows are fitted in the caller's process, whatever the scheduler",
        {"run": ["workers"], "source": _IN_MEMORY},
        axis="run",
        meets=("source",),
    ),
    Idle(
        "nothing is read from the place, or written to it",
        {
            "source": [*_IN_MEMORY, "dask_merged", "dask_shuffled"],
            "call": ["fit", "predict", "evaluate", "calibration", "summary", "partial_fit"],
        },
        axis="place",
    ),
    Idle(
        "a table holds the zeros of sparse columns like any other value",
        {**_ZEROS_IN_TABLES, "call": [name for name in CALLS if name not in _OF_FORMULAS]},
        axis="columns",
        meets=("source", "formula"),
    ),
    Idle(
        "likewise, but a table is all that these calls take",
        {**_ZEROS_IN_TABLES, "call": _OF_FORMULAS},
        axis="columns",
        meets=("source", "formula", "call"),
    ),
]


def meeting(case):
    """Return the pairs that a case puts to the test. A refused case has none."""
    if any(refusal.holds(case) for refusal in NOT_OFFERED):
        return set()
    idle = [each for each in IDLE if each.holds(case)]
    return {pair for pair in pairs_in(case) if not any(each.hides(pair) for each in idle)}
