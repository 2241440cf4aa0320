"""A table from the objects that users hold: numpy, scipy, data frames, xarray, dask and zarr."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.formats import frames
from dgd.formats.columns import Columns, Computed, InMemory, SparseInMemory
from dgd.formats.table import Stamps, Table, require_equal_rows, require_numbers
from dgd.rows.schema import Levels, Schema, label_of, plain_name, tile_dtype


@dataclass(frozen=True)
class _Input:
    """One argument: X, y or the weights."""

    columns: tuple[Columns, ...] = ()
    ndim: int = 1
    names: tuple[str, ...] | None = None
    stamps: Stamps = ()
    levels: Mapping[int, Levels] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return sum(each.shape[1] for each in self.columns)


def table_of(
    X: Any,
    y: Any,
    weight: Any,
    feature_names: Sequence[str] | None,
    fill_missing: bool,
    categorical: Collection[str | int] = (),
) -> Table:
    """Of the `categorical` columns, only those of text get levels here."""
    features = _adopt_features(_rows_first(X, y), feature_names, categorical, fill_missing)
    if features.ndim != 2:
        raise DataError(
            "X must have rows and columns, but is 1-D. Reshape your data with X.reshape(-1, 1) "
            "if it is one feature, or X.reshape(1, -1) if it is one row."
        )
    if not features.width:
        raise DataError(
            f"X has 0 feature(s) (shape=({np.shape(X)[0]}, 0)) while a minimum of 1 is required."
        )
    n_rows = features.columns[0].shape[0]
    targets = _Input() if y is None else _adopt_target(y, fill_missing)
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
        levels=features.levels,
        every_level_occurs=not is_lazy(X),
        target_levels=targets.levels.get(0),
        label_type=targets.columns[0].dtype.name if y is not None and not targets.levels else None,
        n_sparse=features.width * bool(features.columns[0].row_entries),
        row_entries=features.columns[0].row_entries,
    )
    stamps = features.stamps + targets.stamps + weights.stamps
    reopen = (
        partial(table_of, X, y, weight, feature_names, fill_missing, categorical)
        if stamps
        else None
    )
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


def is_frame(value: Any) -> bool:
    return any(_is(value, name, "DataFrame") for name in ("pandas", "polars", "dask.dataframe"))


def _adopt_features(
    X: Any, names: Sequence[str] | None, categorical: Collection[str | int], fill_missing: bool
) -> _Input:
    if is_frame(X):
        own, types = _text_names(X.columns), set(X.dtypes)
        if len(types) == 1 and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in types):
            return replace(_adopt("X", X if is_lazy(X) else X.to_numpy(), fill_missing), names=own)
        if is_lazy(X):
            return _adopt_lazy_frame(X, categorical)
        columns = [column for _, column in X.items()] if hasattr(X, "iloc") else X.get_columns()
    elif categorical and _is(X, "xarray", "Dataset") and not is_lazy(X) and len(X.sizes) == 1:
        own, columns = tuple(map(str, X.data_vars)), [array.values for array in X.values()]
    elif categorical and isinstance(X, list | np.ndarray) and np.asarray(X).dtype.kind in "OUST":
        own, columns = None, list(np.asarray(X, object).T)
    else:
        return _adopt("X", X, fill_missing)
    declared = {c if isinstance(c, int) else plain_name(c) for c in categorical}
    names, arrays, levels = names or own or (), [], {}
    for j, column in enumerate(columns):
        name = names[j] if j < len(names) else f"x{j}"
        if frames.is_category(column) or declared & {j, plain_name(name)}:
            values, levels[j] = frames.codes_of(column)
        else:
            label = f"Column {name!r} of X"
            require_numbers(label, (values := frames.numbers_of(label, column)).dtype)
        arrays.append(InMemory(values[:, None]))
    return _Input(tuple(arrays), 2, own, levels=levels)


def _adopt_lazy_frame(frame: Any, categorical: Collection[str | int]) -> _Input:
    """dask finds the levels that it does not know yet, which takes it a pass."""
    names = list(frame.columns)
    coded = [
        n for j, n in enumerate(names) if frames.is_category(frame[n]) or {j, n} & {*categorical}
    ]
    frame = frame.categorize(coded) if coded else frame
    levels = {names.index(n): tuple(map(label_of, frame[n].cat.categories)) for n in coded}
    for name in names:
        if name in coded:
            frame = frame.assign(**{name: frame[name].cat.codes.mask(frame[name].isna())})
        elif frame[name].dtype.kind not in "biuf":
            require_numbers(f"Column {name!r} of X", np.dtype(object))
    return replace(_adopt("X", frame.astype("float64"), False), levels=levels)


def _adopt_target(y: Any, fill_missing: bool) -> _Input:
    if not (is_lazy(y) or is_frame(y) or hasattr(y, "tocsr")):
        column: Any = y if hasattr(y, "iloc") else np.asarray(y)
        if column.shape[1:] in ((), (1,)) and column.ndim and frames.holds_text(column):
            codes, levels = frames.codes_of(column)
            names = _text_names([getattr(y, "name", None)])
            return _Input((InMemory(codes[:, None]),), column.ndim, names, levels={0: levels})
        if frames.is_category(column) and not column.hasnans:
            y = column.astype(column.cat.categories.dtype)
    return _adopt("y", y, fill_missing)


def _adopt(label: str, value: Any, fill_missing: bool) -> _Input:
    if is_frame(value) and not is_lazy(value):
        arrays = (frames.numbers_of(label, value[name])[:, None] for name in value.columns)
        return _Input(tuple(map(InMemory, arrays)), 2, _text_names(value.columns))
    if _is(value, "pandas", "Series"):
        return replace(
            _adopt(label, frames.numbers_of(label, value), False), names=_text_names([value.name])
        )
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
        if label == "X" and value.ndim == 2:
            require_numbers(label, value.dtype)
            return _Input((SparseInMemory(value.tocsr()),), 2)
        value = value.toarray()
    if not is_lazy(value):
        value = frames.numbers_of(label, value)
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

    from dgd.formats.zarr.array import reopened, stamps_of, zarr_columns

    stored = reopened(stored)
    columns = zarr_columns(stored, fill_missing)
    return _Input((columns,), stored.ndim, None, stamps_of(stored))


def _zarr_behind(array: Any) -> Any:
    """The array under a bare `da.from_zarr`. Read directly, it is faster and checked for gaps."""
    layers = getattr(array.__dask_graph__(), "layers", {})
    original = f"original-{array.name}"
    stored: Any = (
        layers[original].get(original) if len(layers) == 2 and original in layers else None
    )
    packed = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_ARRAY_DIMENSIONS"}
    return stored if _is(stored, "zarr", "Array") and not packed & set(stored.attrs) else None


def _adopt_labelled(label: str, array: Any, fill_missing: bool) -> _Input:
    if array.chunks is None and "source" in array.encoding and array.nbytes > 2**26:
        array = array.chunk({array.dims[0]: "auto"})  # `.data` would load all of the file
    inner = _adopt(label, array.data, fill_missing)
    if array.ndim == 2:
        names = _text_names(array.indexes.get(array.dims[1], ()))
    else:
        names = _text_names([array.name])
    return _Input(inner.columns, inner.ndim, names, inner.stamps)


def _text_names(labels: Sequence[Any]) -> tuple[str, ...] | None:
    named = len(labels) and all(isinstance(label, str) for label in labels)
    return tuple(map(str, labels)) if named else None
