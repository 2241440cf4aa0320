"""Linear models on data larger than memory, on threads or a dask cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that a worker or `dgd --help` pays only for what it needs.
_HOMES = {
    "ClusterError": "core.errors",
    "DataError": "core.errors",
    "Dataset": "data.dataset",
    "DivergenceError": "core.errors",
    "ElasticNet": "models.least_squares",
    "ElasticNetCV": "models.cross_validation",
    "Job": "jobs.job",
    "Lasso": "models.least_squares",
    "LassoCV": "models.cross_validation",
    "LinearRegression": "models.least_squares",
    "LogisticRegression": "models.logistic",
    "PoissonRegressor": "models.poisson",
    "Ridge": "models.least_squares",
    "RidgeCV": "models.cross_validation",
    "StandardScaler": "data.scaler",
    "load": "models.loading",
    "local_cluster": "jobs.cluster",
    "make_regression": "data.opening",
    "open_dataset": "data.opening",
    "submit": "jobs.job",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from dgd.core.errors import ClusterError as ClusterError
    from dgd.core.errors import DataError as DataError
    from dgd.core.errors import DivergenceError as DivergenceError
    from dgd.data.dataset import Dataset as Dataset
    from dgd.data.opening import make_regression as make_regression
    from dgd.data.opening import open_dataset as open_dataset
    from dgd.data.scaler import StandardScaler as StandardScaler
    from dgd.jobs.cluster import local_cluster as local_cluster
    from dgd.jobs.job import Job as Job
    from dgd.jobs.job import submit as submit
    from dgd.models.cross_validation import ElasticNetCV as ElasticNetCV
    from dgd.models.cross_validation import LassoCV as LassoCV
    from dgd.models.cross_validation import RidgeCV as RidgeCV
    from dgd.models.least_squares import ElasticNet as ElasticNet
    from dgd.models.least_squares import Lasso as Lasso
    from dgd.models.least_squares import LinearRegression as LinearRegression
    from dgd.models.least_squares import Ridge as Ridge
    from dgd.models.loading import load as load
    from dgd.models.logistic import LogisticRegression as LogisticRegression
    from dgd.models.poisson import PoissonRegressor as PoissonRegressor


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dgd' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"dgd.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
