"""Standardise features in one pass."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dgd.data import matching
from dgd.data.arguments import as_dataset
from dgd.data.categories import Recode
from dgd.data.dataset import Dataset
from dgd.data.opening import is_path, open_dataset
from dgd.data.present import feature_moments, require_no_infinity
from dgd.data.steps import Standardise
from dgd.errors import DataError
from dgd.estimators.docstrings import documented
from dgd.formats.arrays import CODES
from dgd.formats.libraries import is_a, is_frame
from dgd.rows import Schema, Tile
from dgd.rows.reduction import require_rows
from dgd.stats.means import Means


class StandardScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Subtract each feature's mean and divide by its standard deviation.

    Only a fixed `learning_rate` needs this: dgd's own step sizes work in any units. Categorical
    columns are left as they are. Sparse columns are only divided, so that they stay sparse. NaN
    is left out of its column's mean and deviation, and stays NaN.

    Parameters
    ----------
    with_mean : bool, default=True
        Whether to subtract the mean.
    with_std : bool, default=True
        Whether to divide by the deviation.

    Attributes
    ----------
    mean_ : ndarray of shape (n_features,)
        Each feature's weighted mean.
    var_ : ndarray of shape (n_features,)
        Its variance.
    scale_ : ndarray of shape (n_features,)
        The standard deviation, or 1 for a constant feature.
    with_mean_ : bool
        Whether the mean is subtracted, which it is not from sparse columns.
    n_samples_seen_ : int or ndarray
        The number of rows of positive weight: for each feature, if any has NaN.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they had any.

    Examples
    --------
    >>> import dgd
    >>> dgd.StandardScaler().fit([[1], [5]]).transform([[7]]).tolist()
    [[2.0]]
    """

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean, self.with_std = with_mean, with_std

    @documented
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find each feature's mean and deviation, in one pass.

        Parameters
        ----------
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted scaler.
        """
        if is_frame(X) and isinstance(sample_weight, str):
            X, sample_weight = open_dataset(X, weight=sample_weight).as_given(), None
        data = as_dataset(X, None, sample_weight).in_level_order()
        with matching.passes_over(data) as passes:
            schema = passes.schema
            found, n_rows = passes.reduce(feature_moments(schema))
        require_rows(n_rows)
        present, categorical = found.count > 0, list(schema.levels)
        variance = np.maximum(found.squares, 0) / np.where(present, found.weight, 1)
        spread = Means(found.mean, np.zeros(len(variance)), weight=1.0).spread(variance)
        scale = np.where(spread > 0, spread, 1.0)
        self.mean_, self.var_, scale = np.where(present, [found.mean, variance, scale], np.nan)
        self.scale_ = scale if self.with_std else np.ones(len(scale))
        self.mean_[categorical], self.scale_[categorical] = 0.0, 1.0
        self.with_mean_ = bool(self.with_mean) and not schema.n_sparse
        self.n_samples_seen_ = n_rows if (found.count == n_rows).all() else found.count
        known = {name: getattr(schema, name) for name in ("names", "levels", "leading", "types")}
        self._columns = Schema(schema.n_features).changed(**known)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(matching.feature_attributes(schema))
        return self

    @documented
    def transform(self, X: Any) -> Any:
        """Standardise the features.

        Returns
        -------
        Dataset, array or frame
            A view of a `Dataset` or a path, and for other input an array. A frame with categories
            stays a frame, and they stay categories.
        """
        return self._apply(self._step(), X, self._columns)

    @documented
    def inverse_transform(self, X: Any) -> Any:
        """Undo `transform`.

        Returns
        -------
        Dataset, array or frame
            The rows in their own units, in the form that `transform` gives.
        """
        step, columns = self._step().inverse(), self._columns
        # In an array from `transform`, the labels are codes already.
        labelled = isinstance(X, Dataset) or is_frame(X)
        return self._apply(step, X, columns if labelled else columns.changed(levels={}))

    def _step(self) -> Standardise:
        check_is_fitted(self)
        return Standardise(np.where(self.with_mean_, self.mean_, 0.0), self.scale_)

    def _apply(self, step: Standardise, X: Any, wanted: Schema) -> Any:
        data = matching.with_features(as_dataset(X, like=wanted), wanted, "StandardScaler")
        if data.schema.n_sparse and self.with_mean_:
            raise DataError("Centring would fill this sparse X. Fit the scaler on sparse data too.")
        data = data.through(step)
        if isinstance(X, Dataset) or is_path(X):
            return data
        if data.schema.n_sparse:
            lazy = data.to_dask()[0]
            return lazy if hasattr(X, "dask") else lazy.compute()
        source = (data.through(Recode(wanted.levels)) if wanted.levels else data).source
        scaled = matching.per_row("scale", X, source, _features, (self.n_features_in_,))
        if not isinstance(scaled, np.ndarray):
            setattr(scaled, CODES, (scaled.name, source.schema))
        elif wanted.levels and is_frame(X):
            return _like_frame(X, scaled, source.schema)
        return scaled

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags


def _features(tile: Tile) -> Any:
    require_no_infinity(tile)
    return tile.active(tile.X)


def _like_frame(frame: Any, values: Any, schema: Schema) -> Any:
    """Return the columns in a frame of the same library, with categories in place of codes."""
    import pyarrow as pa

    columns = [pa.array(column, from_pandas=True) for column in values.T]
    for j, levels in schema.levels.items():
        codes, ordered = columns[j].cast(pa.int32()), j in schema.leading
        columns[j] = pa.DictionaryArray.from_arrays(codes, pa.array(levels), ordered=ordered)
    table = pa.table(columns, schema.feature_names)
    if hasattr(frame, "iloc"):
        return (
            table.to_pandas().set_axis(frame.index).set_axis(schema.names or frame.columns, axis=1)
        )
    return table if is_a(frame, "pyarrow", "Table") else type(frame)(table)
