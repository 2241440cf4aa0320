"""A table from the objects that users hold: numpy, scipy, data frames, xarray, dask and zarr."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from dgd.errors import DataError
from dgd.formats import dask_frames, frames
from dgd.formats.columns import Columns, Computed, InMemory
from dgd.formats.frames import is_a
from dgd.formats.side_by_side import SideBySide, Stamps, require_equal_rows, require_numbers
from dgd.rows import Levels, Schema
from dgd.rows.schema import plain_name, tile_dtype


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
) -> SideBySide:
    """Return the table of X, y and the weights. `categorical` columns of text get their levels."""
    given = {
        "X": _rows_first(X, y),
        "y": y,
        "sample_weight": None if np.isscalar(weight) else weight,
    }
    given = {label: value for label, value in given.items() if value is not None}
    dask_frames.require_common_order(given)
    adopted = _adopt_dask_frames(given, feature_names, categorical)
    features = adopted.get("X") or _adopt_features(
        given.get("X"), feature_names, categorical, fill_missing
    )
    if features.ndim != 2:
        raise DataError(
            "X must have rows and columns, but is 1-D. Reshape your data with X.reshape(-1, 1) "
            "if it is one feature, or X.reshape(1, -1) if it is one row."
        )
    if not features.width:
        raise DataError(
            f"X has 0 feature(s) (shape=({np.shape(X)[0]}, 0)) while a minimum of 1 is required."
        )
    targets = _Input() if y is None else adopted.get("y") or _adopt_target(y, fill_missing)
    first, weights = features.columns[0], _Input()
    if weight is not None:
        spread = np.full(first.shape[0], weight) if np.isscalar(weight) else weight
        weights = adopted.get("sample_weight") or _adopt("sample_weight", spread, fill_missing)
        if weights.width != 1:
            raise DataError("sample_weight must be 1-D, with one weight per row.")
    adopted = {"X": features, "y": targets, "sample_weight": weights}
    require_equal_rows([(name, c) for name, each in adopted.items() for c in each.columns])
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
        n_sparse=features.width if first.row_entries else 0,
        row_entries=first.row_entries,
    )
    stamps = features.stamps + targets.stamps + weights.stamps
    reopen = partial(table_of, X, y, weight, feature_names, fill_missing, categorical)
    columns = features.columns, targets.columns, weights.columns
    return SideBySide(schema, *columns, stamps, reopen if stamps else None)


def is_lazy(value: Any) -> bool:
    """Whether `value` stands for rows that are not in memory."""
    if is_a(value, "xarray", "DataArray", "Dataset"):
        return bool(value.chunks)
    return is_a(value, "zarr", "Array") or hasattr(value, "__dask_graph__")


def _rows_first(X: Any, y: Any) -> Any:
    if is_a(X, "xarray", "DataArray") and is_a(y, "xarray", "DataArray") and y.dims[0] in X.dims:
        return X.transpose(y.dims[0], ...)
    return X


def is_frame(value: Any) -> bool:
    """Whether `value` is a pandas, polars or dask data frame."""
    return any(is_a(value, name, "DataFrame") for name in ("pandas", "polars", "dask.dataframe"))


def _adopt_features(
    X: Any, names: Sequence[str] | None, categorical: Collection[str | int], fill_missing: bool
) -> _Input:
    """Adopt X. A frame of mixed types is taken column by column."""
    if is_frame(X):
        own = _text_names(X.columns)
        if len(set(X.dtypes)) == 1 and _is_plain(X.dtypes):
            return replace(_adopt("X", X.to_numpy(), fill_missing), names=own)
        columns = [column for _, column in X.items()] if hasattr(X, "iloc") else X.get_columns()
    elif categorical and is_a(X, "xarray", "Dataset") and not is_lazy(X) and len(X.sizes) == 1:
        own, columns = tuple(map(str, X.data_vars)), [array.values for array in X.values()]
    elif categorical and isinstance(X, list | np.ndarray) and np.asarray(X).dtype.kind in "OUST":
        own, columns = None, list(np.asarray(X, object).T)
    else:
        return _adopt("X", X, fill_missing)
    arrays, levels = [], {}
    for j, (name, coded) in enumerate(_roles(columns, names or own, categorical)):
        if coded:
            values, levels[j] = frames.codes_of(columns[j])
        else:
            label = f"Column {name!r} of X"
            require_numbers(label, (values := frames.numbers_of(label, columns[j])).dtype)
        arrays.append(InMemory.of(values))
    return _Input(tuple(arrays), 2, own, levels=levels)


def _roles(
    columns: Sequence[Any], names: Sequence[str] | None, categorical: Collection[str | int]
) -> Iterator[tuple[str, bool]]:
    """Yield each feature's name, and whether it is categorical."""
    declared = {c if isinstance(c, int) else plain_name(c) for c in categorical}
    for j, column in enumerate(columns):
        name = names[j] if names and j < len(names) else f"x{j}"
        yield name, frames.is_category(column) or bool(declared & {j, plain_name(name)})


def _is_plain(dtypes: Iterable[Any]) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def _adopt_dask_frames(
    given: Mapping[str, Any], names: Sequence[str] | None, categorical: Collection[str | int]
) -> dict[str, _Input]:
    """Adopt together the arguments that are dask frames. Unknown levels take a pass to find."""
    lazy = {label: value for label, value in given.items() if dask_frames.is_dask_frame(value)}
    inputs = {}
    for label, value in lazy.items():
        frame = value if value.ndim == 2 else value.to_frame()
        own, levels = _text_names(frame.columns), dict[int, Levels]()
        if not _is_plain(frame.dtypes) or (label == "X" and len(set(frame.dtypes)) > 1):
            columns = [frame[key] for key in frame.columns]
            roles = list(_roles(columns, names or own, categorical))
            if label != "X":  # only a single target may hold labels
                labels = label == "y" and len(columns) == 1 and columns[0].dtype.kind in "OU"
                roles = [(key, labels) for key in frame.columns]
            for (name, coded), column in zip(roles, columns, strict=True):
                if not coded and column.dtype.kind not in "biuf":
                    require_numbers(f"Column {name!r} of {label}", np.dtype(object))
            lazy[label], levels = dask_frames.as_numbers(frame, [c for _, c in roles], label == "y")
        inputs[label] = _Input((), value.ndim, own, levels=levels)
    adopted = zip(lazy, dask_frames.columns_of(list(lazy.values())) if lazy else (), strict=True)
    return {label: replace(inputs[label], columns=(columns,)) for label, columns in adopted}


def _adopt_target(y: Any, fill_missing: bool) -> _Input:
    """Adopt y. Text becomes codes."""
    if not (is_lazy(y) or is_frame(y) or hasattr(y, "tocsr")):
        column: Any = y if hasattr(y, "iloc") else np.asarray(y)
        if column.shape[1:] in ((), (1,)) and column.ndim and frames.holds_text(column):
            codes, levels = frames.codes_of(column)
            names = _text_names([getattr(y, "name", None)])
            return _Input((InMemory.of(codes),), column.ndim, names, levels={0: levels})
        if frames.is_category(column) and not column.hasnans:
            y = column.astype(column.cat.categories.dtype)
    return _adopt("y", y, fill_missing)


def _adopt(label: str, value: Any, fill_missing: bool) -> _Input:
    """Adopt an argument that holds only numbers. `label` names it in errors."""
    if is_frame(value):
        arrays = (frames.numbers_of(label, value[name]) for name in value.columns)
        return _Input(tuple(map(InMemory.of, arrays)), 2, _text_names(value.columns))
    if is_a(value, "pandas", "Series"):
        names = _text_names([value.name])
        return replace(_adopt(label, frames.numbers_of(label, value), False), names=names)
    if is_a(value, "xarray", "Dataset"):
        parts = [_adopt(repr(name), value[name], fill_missing) for name in value.data_vars]
        columns = tuple(each for part in parts for each in part.columns)
        return _Input(columns, 2, tuple(map(str, value.data_vars)))
    if is_a(value, "xarray", "DataArray"):
        return _adopt_labelled(label, value, fill_missing)
    if is_a(value, "scipy.sparse", "sparray", "spmatrix"):
        if label == "X" and value.ndim == 2:
            require_numbers(label, value.dtype)
            return _Input((InMemory.of(value.tocsr()),), 2)
        value = value.toarray()
    if not is_lazy(value):
        value = frames.numbers_of(label, value)
    if len(value.shape) not in (1, 2):
        raise DataError(
            f"{label} has {len(value.shape)} dimensions; it must be a 1-D or 2-D array."
        )
    require_numbers(label, value.dtype)
    if isinstance(value, np.ndarray):
        return _Input((InMemory.of(value),), value.ndim)
    stored = value if is_a(value, "zarr", "Array") else _zarr_behind(value)
    if stored is None:
        return _Input((Computed.of(value),), value.ndim)

    from dgd.formats.zarr.array import reopened, stamps_of, zarr_columns

    stored = reopened(stored)
    return _Input((zarr_columns(stored, fill_missing),), stored.ndim, None, stamps_of(stored))


def _zarr_behind(array: Any) -> Any:
    """Return the zarr array under a bare `da.from_zarr`, to read it faster and check for gaps."""
    layers = getattr(array.__dask_graph__(), "layers", {})
    original = f"original-{array.name}"
    stored: Any = (
        layers[original].get(original) if len(layers) == 2 and original in layers else None
    )
    packed = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_ARRAY_DIMENSIONS"}
    return stored if is_a(stored, "zarr", "Array") and not packed & set(stored.attrs) else None


def _adopt_labelled(label: str, array: Any, fill_missing: bool) -> _Input:
    if array.chunks is None and "source" in array.encoding and array.nbytes > 2**26:
        array = array.chunk({array.dims[0]: "auto"})  # `.data` would load all of the file
    inner = _adopt(label, array.data, fill_missing)
    if array.ndim == 2:
        names = _text_names(array.indexes.get(array.dims[1], ()))
    else:
        names = _text_names([array.name])
    return replace(inner, names=names)


def _text_names(labels: Sequence[Any]) -> tuple[str, ...] | None:
    named = len(labels) and all(isinstance(label, str) for label in labels)
    return tuple(map(str, labels)) if named else None
