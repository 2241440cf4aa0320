"""Standardise features in one pass."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dgd.data import matching as access
from dgd.data.dataset import Dataset
from dgd.data.steps import Standardise
from dgd.errors import DataError
from dgd.rows.reduction import Reduction, require_rows
from dgd.rows.schema import Schema
from dgd.rows.tile import Tile
from dgd.stats.columns import ColumnStatistics


class StandardScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Subtract each feature's mean and divide by its standard deviation.

    Only a fixed `learning_rate` needs this: dgd's own step sizes work in any units. Categorical
    columns are left as they are. Sparse columns are only divided, so that they stay sparse.

    Args:
        with_mean, with_std: Whether to subtract, and whether to divide.

    Attributes:
        mean_, var_: Each feature's weighted mean and variance.
        scale_: The standard deviation, or 1 for a constant feature.
    """

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean, self.with_std = with_mean, with_std

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        data = access.as_dataset(X, None, sample_weight)
        schema = data.source.schema
        bare = Schema(schema.n_features, n_sparse=schema.n_sparse)
        with access.passes_over(data) as passes:
            total = passes.reduce(
                Reduction(
                    "scale",
                    partial(ColumnStatistics.zero, bare, False),
                    _add,
                    24 * schema.n_features,
                )
            )
        outline = total.centred(bare).outline
        require_rows(outline.means.count)
        spread = outline.means.spread(outline.squares)
        self.mean_, self.var_ = (
            outline.means.values,
            np.maximum(outline.squares, 0) / outline.means.weight,
        )
        self.scale_ = np.where((spread > 0) & bool(self.with_std), spread, 1.0)
        self.with_mean_ = bool(self.with_mean) and not schema.n_sparse
        self._categorical = list(schema.levels)
        self.mean_[self._categorical], self.scale_[self._categorical] = 0.0, 1.0
        self.n_samples_seen_ = outline.means.count
        access.remember_features(self, schema)
        return self

    def transform(self, X: Any) -> Any:
        """A view of a `Dataset`; for other input, an array."""
        check_is_fitted(self)
        wanted = access.fitted_columns(self, levels=dict.fromkeys(self._categorical, ()))
        data = access.with_features(access.as_dataset(X, like=wanted), wanted, "StandardScaler")
        if data.schema.n_sparse and self.with_mean_:
            raise DataError("Centring would fill this sparse X. Fit the scaler on sparse data too.")
        data = data.through(Standardise(self.mean_ * self.with_mean_, self.scale_))
        if isinstance(X, Dataset):
            return data
        if data.schema.n_sparse:
            lazy = data.to_dask()[0]
            return lazy if hasattr(X, "dask") else lazy.compute()
        return access.per_row("scale", X, data, _features, (self.n_features_in_,))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _add(survey: ColumnStatistics, tile: Tile) -> None:
    survey.outline.add(replace(tile, y=np.empty((len(tile.X), 0))))


def _features(tile: Tile) -> Any:
    tile.require_finite_features()
    return tile.active(tile.X)
