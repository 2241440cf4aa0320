"""Standardise features in one pass."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dgd.core.moments import Outline
from dgd.core.objective import require_rows
from dgd.core.passes import Reduction
from dgd.core.tile import Tile
from dgd.data import access
from dgd.data.dataset import Dataset
from dgd.data.steps import Standardise


class StandardScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Subtract each feature's mean and divide by its standard deviation.

    Only a fixed `learning_rate` needs this: dgd's own step sizes work in any units.

    Attributes:
        mean_, var_: Each feature's weighted mean and variance.
        scale_: The standard deviation, or 1 for a constant feature.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        data = access.as_dataset(X, None, sample_weight)
        schema = data.source.schema
        start = partial(Outline.zero, schema.n_features, 0)
        with access.passes_over(data) as passes:
            outline = passes.reduce(Reduction("scale", start, _add, 24 * schema.n_features))
        require_rows(outline.means.count)
        squares = np.maximum(outline.squares, 0.0)
        self.mean_, self.var_ = outline.means.values, squares / outline.means.weight
        self.scale_ = np.where(outline.means.varies(squares), np.sqrt(self.var_), 1.0)
        self.n_samples_seen_ = outline.means.count
        access.remember_features(self, schema)
        return self

    def transform(self, X: Any) -> Any:
        """A view of a `Dataset`; for other input, an array."""
        check_is_fitted(self)
        data = access.with_features(access.as_dataset(X), self)
        data = data.through(Standardise(self.mean_, self.scale_))
        if isinstance(X, Dataset):
            return data
        return access.per_row("scale", X, data, _features, (self.n_features_in_,))


def _add(outline: Outline, tile: Tile) -> None:
    outline.add(replace(tile, y=np.empty((len(tile.X), 0))))


def _features(tile: Tile) -> Any:
    tile.require_finite_features()
    return tile.X
