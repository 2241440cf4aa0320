"""How estimators get at data: check what they were given, and run passes over it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dgd.core.errors import DataError
from dgd.core.passes import Collected, Reduction
from dgd.core.schema import Schema
from dgd.core.tile import Tile
from dgd.data import census, steps
from dgd.data.dataset import Dataset
from dgd.engine import settings
from dgd.engine.lazy import lazy_array
from dgd.engine.runner import Runner
from dgd.formats.archive import Arrays as Arrays
from dgd.formats.archive import read_archive as read_archive
from dgd.formats.archive import write_archive as write_archive
from dgd.formats.arrays import is_lazy
from dgd.formats.location import Location as Location
from dgd.formats.location import PathLike as PathLike
from dgd.formats.location import StorageOptions as StorageOptions

progress_enabled = settings.progress_enabled
portable_settings, settings_override = settings.portable, settings.override


def as_dataset(X: Any, y: Any = None, sample_weight: Any = None) -> Dataset:
    if not isinstance(X, Dataset):
        return Dataset(X, y, sample_weight)
    if y is not None or sample_weight is not None:
        raise ValueError(
            "A Dataset carries its own target and weights, so y and sample_weight must be None. "
            "Give them to dgd.Dataset or dgd.open_dataset."
        )
    return X


def passes_over(data: Dataset) -> Runner:
    """For a fit or a score, which see only the rows of positive weight."""
    return Runner(census.weighed(data.source))


def remember_features(estimator: Any, schema: Schema) -> None:
    """Set scikit-learn's `n_features_in_`, and `feature_names_in_` if there are names."""
    estimator.n_features_in_ = schema.n_features
    vars(estimator).pop("feature_names_in_", None)
    if schema.names is not None:
        estimator.feature_names_in_ = np.array(schema.names, object)


def with_features(data: Dataset, estimator: Any) -> Dataset:
    """`data` with the columns that `estimator` was fitted on: by name if both have names."""
    schema = data.source.schema
    if hasattr(estimator, "feature_names_in_") and schema.names is not None:
        wanted = tuple(estimator.feature_names_in_)
        same = wanted == schema.names
        return data if same else data.through(steps.Reorder(schema.positions(wanted), wanted))
    if schema.n_features != estimator.n_features_in_:
        raise DataError(
            f"X has {schema.n_features} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    return data


def per_row(
    name: str,
    given: Any,
    data: Dataset,
    function: Callable[[Tile], NDArray[Any]],
    row_shape: tuple[int, ...],
    dtype: DTypeLike = np.float64,
) -> Any:
    """`function` of every row: a dask array if `given` is lazy, else a numpy array."""
    source = data.source
    if isinstance(given, Dataset) or is_lazy(given):
        return lazy_array(name, source, census.count_rows(source), function, row_shape, dtype)
    result = np.empty((source.layout().n_rows, *row_shape), dtype)

    def fill(_: Collected, tile: Tile) -> None:
        result[tile.numbers[0] : tile.numbers[-1] + 1] = function(tile).reshape(-1, *row_shape)

    with Runner(source, in_process=True) as runner:
        runner.reduce(Reduction(name, Collected, fill))
    return result
