"""Linear models on data larger than memory, on threads or a dask cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that a worker or `dgd --help` pays only for what it needs.
_HOMES = {
    "ClusterError": "errors",
    "DataError": "errors",
    "Dataset": "data.dataset",
    "DivergenceError": "errors",
    "ElasticNet": "estimators.least_squares",
    "ElasticNetCV": "estimators.cross_validation",
    "Job": "jobs.job",
    "Lasso": "estimators.least_squares",
    "LassoCV": "estimators.cross_validation",
    "LinearRegression": "estimators.least_squares",
    "LogisticRegression": "estimators.logistic",
    "PoissonRegressor": "estimators.poisson",
    "Ridge": "estimators.least_squares",
    "RidgeCV": "estimators.cross_validation",
    "StandardScaler": "estimators.scaler",
    "load": "estimators.loading",
    "local_cluster": "jobs.cluster",
    "make_regression": "data.opening",
    "open_dataset": "data.opening",
    "submit": "jobs.job",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from dgd.data.dataset import Dataset as Dataset
    from dgd.data.opening import make_regression as make_regression
    from dgd.data.opening import open_dataset as open_dataset
    from dgd.errors import ClusterError as ClusterError
    from dgd.errors import DataError as DataError
    from dgd.errors import DivergenceError as DivergenceError
    from dgd.estimators.cross_validation import ElasticNetCV as ElasticNetCV
    from dgd.estimators.cross_validation import LassoCV as LassoCV
    from dgd.estimators.cross_validation import RidgeCV as RidgeCV
    from dgd.estimators.least_squares import ElasticNet as ElasticNet
    from dgd.estimators.least_squares import Lasso as Lasso
    from dgd.estimators.least_squares import LinearRegression as LinearRegression
    from dgd.estimators.least_squares import Ridge as Ridge
    from dgd.estimators.loading import load as load
    from dgd.estimators.logistic import LogisticRegression as LogisticRegression
    from dgd.estimators.poisson import PoissonRegressor as PoissonRegressor
    from dgd.estimators.scaler import StandardScaler as StandardScaler
    from dgd.jobs.cluster import local_cluster as local_cluster
    from dgd.jobs.job import Job as Job
    from dgd.jobs.job import submit as submit


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dgd' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"dgd.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
