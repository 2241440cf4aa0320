"""A table from the objects that users hold: numpy, pandas, xarray, dask and zarr."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dgd.core.errors import DataError
from dgd.core.schema import Schema, tile_dtype
from dgd.formats.columns import Columns, Computed, InMemory, plain_array
from dgd.formats.table import Stamps, Table, require_equal_rows, require_numbers


@dataclass(frozen=True)
class _Input:
    """One argument: X, y or the weights."""

    columns: tuple[Columns, ...] = ()
    ndim: int = 1
    names: tuple[str, ...] | None = None
    stamps: Stamps = ()

    @property
    def width(self) -> int:
        return sum(each.shape[1] for each in self.columns)


def table_of(
    X: Any, y: Any, weight: Any, feature_names: Sequence[str] | None, fill_missing: bool
) -> Table:
    features = _adopt("X", _rows_first(X, y), fill_missing)
    if features.ndim != 2:
        raise DataError(
            "X must have rows and columns, but is 1-D. Reshape your data with X.reshape(-1, 1) "
            "if it is one feature, or X.reshape(1, -1) if it is one row."
        )
    if not features.width:
        raise DataError(
            f"X has 0 feature(s) (shape=({len(X)}, 0)) while a minimum of 1 is required."
        )
    n_rows = features.columns[0].shape[0]
    targets = _Input() if y is None else _adopt("y", y, fill_missing)
    weights = _Input()
    if weight is not None:
        spread = np.full(n_rows, weight) if np.isscalar(weight) else weight
        weights = _adopt("sample_weight", spread, fill_missing)
        if weights.width != 1:
            raise DataError("sample_weight must be 1-D, with one weight per row.")
    given = {"X": features, "y": targets, "sample_weight": weights}
    require_equal_rows([(name, c) for name, each in given.items() for c in each.columns])
    schema = Schema(
        n_features=features.width,
        names=features.names if feature_names is None else tuple(map(str, feature_names)),
        dtype=tile_dtype(*(each.dtype for each in features.columns)),
        n_targets=targets.width,
        target_names=targets.names,
        flat_target=targets.ndim == 1,
        weighted=weight is not None,
    )
    stamps = features.stamps + targets.stamps + weights.stamps
    reopen = partial(table_of, X, y, weight, feature_names, fill_missing) if stamps else None
    return Table(schema, features.columns, targets.columns, weights.columns, stamps, reopen)


def is_lazy(value: Any) -> bool:
    """Whether `value` stands for rows that are not in memory."""
    if _is(value, "xarray", "DataArray") or _is(value, "xarray", "Dataset"):
        return bool(value.chunks)
    return _is(value, "zarr", "Array") or hasattr(value, "__dask_graph__")


def _is(value: Any, module: str, kind: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _rows_first(X: Any, y: Any) -> Any:
    if _is(X, "xarray", "DataArray") and _is(y, "xarray", "DataArray") and y.dims[0] in X.dims:
        return X.transpose(y.dims[0], ...)
    return X


def _adopt(label: str, value: Any, fill_missing: bool) -> _Input:
    if _is(value, "pandas", "DataFrame"):
        return _adopt_frame(label, value)
    if _is(value, "pandas", "Series"):
        names = (value.name,) if isinstance(value.name, str) else None
        return _Input((InMemory(_series_values(label, value)[:, None]),), 1, names)
    if _is(value, "xarray", "Dataset"):
        parts = [_adopt(repr(name), value[name], fill_missing) for name in value.data_vars]
        return _Input(
            sum((part.columns for part in parts), ()), 2, tuple(map(str, value.data_vars))
        )
    if _is(value, "xarray", "DataArray"):
        return _adopt_labelled(label, value, fill_missing)
    if hasattr(value, "to_dask_array"):
        inner = _adopt(label, value.to_dask_array(lengths=True), fill_missing)
        return _Input(inner.columns, inner.ndim, _text_names(getattr(value, "columns", ())))
    if _is(value, "scipy.sparse", "sparray") or _is(value, "scipy.sparse", "spmatrix"):
        raise TypeError(f"Sparse {label} is not supported. Convert it with {label}.toarray().")
    if not is_lazy(value):
        value = _numbers(label, value)
    if len(value.shape) not in (1, 2):
        raise DataError(
            f"{label} has {len(value.shape)} dimensions; it must be a 1-D or 2-D array."
        )
    require_numbers(label, value.dtype)
    if isinstance(value, np.ndarray):
        return _Input((InMemory(value if value.ndim == 2 else value[:, None]),), value.ndim)
    stored = value if _is(value, "zarr", "Array") else _zarr_behind(value)
    if stored is None:
        return _Input((Computed.of(value),), value.ndim)
    from dgd.formats import zarr_array

    stored = zarr_array.current(stored)
    columns = zarr_array.zarr_columns(stored, fill_missing)
    return _Input((columns,), stored.ndim, None, zarr_array.stamps(stored))


def _zarr_behind(array: Any) -> Any:
    """The array under a bare `da.from_zarr`. Read directly, it is faster and checked for gaps."""
    layers = getattr(array.__dask_graph__(), "layers", {})
    original = f"original-{array.name}"
    stored: Any = (
        layers[original].get(original) if len(layers) == 2 and original in layers else None
    )
    packed = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_ARRAY_DIMENSIONS"}
    return stored if _is(stored, "zarr", "Array") and not packed & set(stored.attrs) else None


def _adopt_frame(label: str, frame: Any) -> _Input:
    types = set(frame.dtypes)
    if len(types) == 1 and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in types):
        arrays = [frame.to_numpy()]
    else:
        arrays = [
            _series_values(f"Column {name!r} of {label}", series)[:, None]
            for name, series in frame.items()
        ]
    return _Input(tuple(map(InMemory, arrays)), 2, _text_names(frame.columns))


def _series_values(label: str, series: Any) -> NDArray[Any]:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        values = series.to_numpy()
    elif series.dtype.kind in "biuf":  # nullable
        values = series.to_numpy(np.float64, na_value=np.nan)
    else:
        values = _numbers(label, series.to_numpy(object, na_value=np.nan))
    require_numbers(label, values.dtype)
    return values


def _adopt_labelled(label: str, array: Any, fill_missing: bool) -> _Input:
    if array.chunks is None and "source" in array.encoding and array.nbytes > 2**26:
        array = array.chunk({array.dims[0]: "auto"})  # `.data` would load all of the file
    inner = _adopt(label, array.data, fill_missing)
    if array.ndim == 2:
        names = _text_names(array.indexes.get(array.dims[1], ()))
    else:
        names = _text_names([array.name])
    return _Input(inner.columns, inner.ndim, names, inner.stamps)


def _numbers(label: str, value: Any) -> NDArray[Any]:
    values = plain_array(value)
    if values.dtype.kind != "O":
        return values
    try:
        return values.astype(np.float64)
    except ValueError as error:
        raise DataError(
            f"{label} must hold numbers: {error}. Convert it or leave it out."
        ) from None


def _text_names(labels: Sequence[Any]) -> tuple[str, ...] | None:
    named = len(labels) and all(isinstance(label, str) for label in labels)
    return tuple(map(str, labels)) if named else None
