"""Standardise features in one pass."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dgd.data import matching
from dgd.data.dataset import Dataset
from dgd.data.steps import Standardise
from dgd.errors import DataError
from dgd.rows import Schema, Tile, Total
from dgd.rows.reduction import require_rows
from dgd.stats.sparse_moments import diagonal_reduction


class StandardScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Subtract each feature's mean and divide by its standard deviation.

    Only a fixed `learning_rate` needs this: dgd's own step sizes work in any units. Categorical
    columns are left as they are. Sparse columns are only divided, so that they stay sparse.

    Args:
        with_mean: Whether to subtract the mean.
        with_std: Whether to divide by the deviation.

    Attributes:
        mean_: Each feature's weighted mean.
        var_: Its variance.
        scale_: The standard deviation, or 1 for a constant feature.
        with_mean_: Whether the mean is subtracted, which it is not from sparse columns.
        n_samples_seen_: The number of rows of positive weight.
        n_features_in_: The number of features.
        feature_names_in_: Their names, if they had any.

    Examples:
        >>> import dgd
        >>> dgd.StandardScaler().fit([[1], [5]]).transform([[7]]).tolist()
        [[2.0]]
    """

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean, self.with_std = with_mean, with_std

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find each feature's mean and deviation, in one pass. y is ignored."""
        with matching.passes_over(matching.as_dataset(X, None, sample_weight)) as passes:
            schema = passes.schema
            features = diagonal_reduction(schema.changed(n_targets=0))
            total = passes.reduce(replace(features, add=partial(_add_features, features.add)))
        require_rows(total.means.count)
        spread, categorical = total.means.spread(total.squares), list(schema.levels)
        self.mean_ = total.means.values
        self.var_ = np.maximum(total.squares, 0) / total.means.weight
        self.scale_ = np.where(spread > 0, spread, 1.0) if self.with_std else np.ones(len(spread))
        self.mean_[categorical], self.scale_[categorical] = 0.0, 1.0
        self.with_mean_ = bool(self.with_mean) and not schema.n_sparse
        self.n_samples_seen_ = total.means.count
        levels = dict.fromkeys(categorical, ())
        self._columns = Schema(schema.n_features).changed(names=schema.names, levels=levels)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(matching.feature_attributes(schema))
        return self

    def transform(self, X: Any) -> Any:
        """Return a scaled view of a `Dataset`, or for other input a scaled array."""
        check_is_fitted(self)
        wanted = self._columns
        data = matching.with_features(matching.as_dataset(X, like=wanted), wanted, "StandardScaler")
        if data.schema.n_sparse and self.with_mean_:
            raise DataError("Centring would fill this sparse X. Fit the scaler on sparse data too.")
        centre = self.mean_ * float(self.with_mean_)
        data = data.through(Standardise(centre, self.scale_))
        if isinstance(X, Dataset):
            return data
        if data.schema.n_sparse:
            lazy = data.to_dask()[0]
            return lazy if hasattr(X, "dask") else lazy.compute()
        return matching.per_row("scale", X, data, _features, (self.n_features_in_,))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _add_features(add: Callable[[Total, Tile], None], total: Total, tile: Tile) -> None:
    add(total, replace(tile, y=np.empty((len(tile.X), 0))))


def _features(tile: Tile) -> Any:
    tile.require_finite_features()
    return tile.active(tile.X)
