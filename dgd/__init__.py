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
    "Job": "jobs.job",
    "LinearRegression": "models.least_squares",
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
    from dgd.models.least_squares import LinearRegression as LinearRegression
    from dgd.models.loading import load as load


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dgd' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"dgd.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
