"""A table from the objects that users hold: numpy, scipy, data frames, xarray, dask and zarr."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dgd.errors import DataError, listing
from dgd.formats.columns import Columns, Computed, InMemory, plain_array
from dgd.formats.libraries import (
    column_names,
    is_a,
    is_dask_frame,
    is_frame,
    is_lazy,
    is_query,
    text_names,
)
from dgd.formats.side_by_side import (
    Catalogue,
    SideBySide,
    Stamps,
    require_equal_rows,
    require_numbers,
)
from dgd.rows import Array, Levels, Schema
from dgd.rows.schema import plain_name, tile_dtype
from dgd.rows.tile import OFFSET
from dgd.values.fields import EXACT_FLOATS, Field, Kind, Need

CODES = "dgd_codes"  # an attribute of the dask arrays that dgd makes: their name and their schema


@dataclass(frozen=True)
class _Input:
    """One argument: X, y or the weights."""

    columns: tuple[Columns, ...] = ()
    ndim: int = 1
    names: tuple[str, ...] | None = None
    stamps: Stamps = ()
    levels: Mapping[int, Levels] = field(default_factory=dict)
    leading: Mapping[int, Levels] = field(default_factory=dict)
    types: Mapping[int, str] = field(default_factory=dict)
    zones: Mapping[str, str] = field(default_factory=dict)
    frame: Any = None  # that has its columns with their own types

    @property
    def width(self) -> int:
        return sum(each.shape[1] for each in self.columns)


@dataclass(frozen=True)
class _Declared:
    """What the caller says of the features."""

    names: Sequence[str] | None = None
    categorical: Collection[str | int] = ()
    like: Schema | None = None


def side_by_side(
    X: Any,
    y: Any,
    weight: Any,
    feature_names: Sequence[str] | None,
    fill_missing: bool,
    categorical: Collection[str | int] = (),
    like: Schema | None = None,
    classes: bool = False,
    offset: Any = None,
    beside: Any = None,
) -> SideBySide:
    """Return the source of X, y and the weights.

    Args:
        categorical: Such columns get their levels here, unless they are in an array of numbers.
        like: A model's columns, whose types say which text holds times.
        classes: Whether y is taken as labels even if it holds numbers.
        offset: It becomes the kept column `OFFSET`.
        beside: A frame of further columns of the same rows, which have no role.
    """
    if is_query(X):
        from dgd.formats.tables.queries import collected

        X = collected(X)
    given = {
        "X": _rows_first(X, y),
        "y": y,
        "sample_weight": None if np.isscalar(weight) else weight,
        OFFSET: None if np.isscalar(offset) else offset,
    }
    given = {label: value for label, value in given.items() if value is not None}
    _require_same_dimension(given)
    declared, adopted = _Declared(feature_names, categorical, like), dict[str, _Input]()
    if any(map(is_lazy, given.values())):
        adopted = _adopt_dask_frames(given, declared, classes)
    features = adopted.get("X") or _adopt_features(given.get("X"), declared, fill_missing)
    if features.ndim != 2:
        raise DataError(
            "X must have rows and columns, but is 1-D. Reshape your data with X.reshape(-1, 1) "
            "if it is one feature, or X.reshape(1, -1) if it is one row."
        )
    if not features.width:
        raise DataError(
            f"X has 0 feature(s) (shape=({np.shape(X)[0]}, 0)) while a minimum of 1 is required."
        )
    targets = _Input() if y is None else adopted.get("y") or _adopt_target(y, fill_missing, classes)
    first = features.columns[0]

    def one_per_row(label: str, value: Any, what: str) -> _Input:
        if value is None:
            return _Input()
        spread = np.full(first.shape[0], value) if np.isscalar(value) else value
        if (found := adopted.get(label) or _adopt(label, spread, fill_missing)).width != 1:
            raise DataError(f"{label} must be 1-D, with one {what} per row.")
        return found

    weights = one_per_row("sample_weight", weight, "weight")
    offsets = one_per_row(OFFSET, offset, "number")
    adopted = {"X": features, "y": targets, "sample_weight": weights, OFFSET: offsets}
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
        leading=features.leading,
        every_level_occurs=not is_lazy(X),
        types=features.types,
        zones=features.zones,
        target_levels=targets.levels.get(0),
        label_type=None if y is None else _label_type(targets, y, classes),
        n_sparse=features.width if first.row_entries else 0,
        row_entries=first.row_entries,
    )
    stamps = features.stamps + targets.stamps + weights.stamps + offsets.stamps
    arguments = X, y, weight, feature_names, fill_missing, categorical, like
    reopen = partial(side_by_side, *arguments, offset=offset, beside=beside)
    columns = features.columns, targets.columns, weights.columns
    frames = [each.frame for each in (features, targets, weights) if each.frame]
    if beside is not None:
        from dgd.formats.tables.held import frame_of

        frames.append(partial(frame_of, beside))
    catalogue = _Arguments(frames, reopen, offsets.columns[0] if offsets.columns else None)
    if offsets.columns:
        schema = schema.changed(kept={OFFSET: catalogue.fields()[OFFSET]})
    return SideBySide(
        schema, *columns, stamps, partial(reopen, classes) if stamps else None, catalogue
    )


@dataclass(frozen=True)
class _Arguments(Catalogue):
    """The columns of the arguments that are frames. The first that has a name has that column."""

    frames: Sequence[Callable[[], Any]]
    reopen: Callable[[bool], SideBySide]
    offsets: Columns | None

    @cached_property
    def _frames(self) -> list[Any]:
        return [frame() for frame in self.frames]

    def fields(self) -> Mapping[str, Field]:
        own: Any = {} if self.offsets is None else {OFFSET: self.open(Need(OFFSET)).field(OFFSET)}
        return ChainMap(own, *(frame.fields() for frame in self._frames))

    def open(self, need: Need) -> Any:
        if need.name == OFFSET and (offsets := self.offsets) is not None:
            from dgd.formats.typed_rows import TypedRows

            return TypedRows(offsets.shape, offsets.dtype, offsets)
        return next(frame for frame in self._frames if need.name in frame.names).open(need)

    def with_classes(self) -> SideBySide:
        return self.reopen(True)


def _label_type(targets: _Input, y: Any, classes: bool) -> str | None:
    """Return the numpy type of y's labels. None for text."""
    if not targets.levels:
        return targets.columns[0].dtype.name
    return "int64" if classes else None


def _require_same_dimension(given: Mapping[str, Any]) -> None:
    """Raise if xarray variables lie along different dimensions, which their length would hide."""
    rows: dict[str, Any] = {}
    for label, value in given.items():
        if is_a(value, "xarray", "Dataset"):
            rows |= {str(name): array.dims for name, array in value.data_vars.items()}
        elif is_a(value, "xarray", "DataArray"):
            rows[label] = value.dims
    named = {name: dims[0] for name, dims in rows.items() if dims and dims[0] != "dim_0"}
    if len(set(named.values())) > 1:
        raise DataError(
            f"The rows of {listing(named)} lie along {listing(named.values())}, so they do not "
            "belong together. Rename the dimensions if they do."
        )


def _rows_first(X: Any, y: Any) -> Any:
    if is_a(X, "xarray", "DataArray") and is_a(y, "xarray", "DataArray") and y.dims[0] in X.dims:
        return X.transpose(y.dims[0], ...)
    return X


def _adopt_features(X: Any, declared: _Declared, fill_missing: bool) -> _Input:
    """Adopt X. A frame of mixed types, or with categories, is taken column by column."""
    categorical, own = declared.categorical, None
    if is_frame(X):
        own = column_names(X)
        dtypes = set(getattr(X, "dtypes", [None]))
        if not categorical and len(dtypes) == 1 and _is_plain(dtypes):
            plain = _with_types(_adopt("X", X.to_numpy(), fill_missing))
            return replace(plain, names=own, frame=partial(_frame, X, "X", declared.names or own))
    elif is_a(X, "xarray", "Dataset") and not is_lazy(X) and len(X.sizes) == 1:
        own, X = tuple(map(str, X.data_vars)), [array.values for array in X.values()]
    elif categorical and isinstance(X, list | np.ndarray) and _needs_own_types(X):
        X = list(np.asarray(X, object if isinstance(X, list) else None).T)
    else:
        return _with_codes(X, _with_types(_adopt("X", X, fill_missing)))
    frame = _frame(X, "X", declared.names or own)
    uses = _uses(frame, declared)
    return _described(frame, uses, frame.adopt(uses, range(len(uses))), own)


def _needs_own_types(X: Any) -> bool:
    """Tell whether rows hold text, or integers that float64 would round."""
    values = np.asarray(X)
    wide = values.dtype.kind in "iu" or isinstance(X, list)
    return values.ndim == 2 and (
        values.dtype.kind in "OUST"
        or (wide and values.size > 0 and np.abs(values).max() >= EXACT_FLOATS)
    )


def _with_types(adopted: _Input) -> _Input:
    """Note the type of an array's columns, where the tiles' type does not say it."""
    first = adopted.columns[0] if len(adopted.columns) == 1 else None
    if first is None or first.row_entries or first.dtype.kind == "f":
        return adopted
    type = Kind.BOOLEAN if first.dtype.kind == "b" else Kind.INTEGER
    return replace(adopted, types=dict.fromkeys(range(adopted.width), type.value))


def _with_codes(X: Any, adopted: _Input) -> _Input:
    """Give an array from `to_dask` the levels that its codes stand for."""
    name, schema = getattr(X, CODES, (None, None)) if is_lazy(X) else (None, None)
    if schema is None or name != X.name:
        return adopted
    return replace(adopted, levels=schema.levels, leading=schema.leading)


def _frame(value: Any, label: str, names: Sequence[str] | None) -> Any:
    """Return an argument as a table. Columns without names are x0, x1, ..."""
    from dgd.formats.tables.held import frame_of

    width = len(value) if isinstance(value, list) else len(getattr(value, "columns", [0]))
    if names is None or len(names) != width:
        prefix = "x" if label == "X" else label
        names = [f"{prefix}{j}" for j in range(width)]
    return frame_of(value, label, names)


def _uses(frame: Any, declared: _Declared) -> list[Any]:
    from dgd.formats.tables.selection import types_of
    from dgd.formats.tables.uses import Use

    named = {c if isinstance(c, int) else plain_name(c) for c in declared.categorical}
    uses, expected = [], types_of(declared.like)
    for j, name in enumerate(frame.names[: frame.n_columns]):
        own, type = frame.field(j), expected.get(plain_name(name))
        labelled = own.categorical or bool(named & {j, plain_name(name)})
        uses.append(Use.of(name, own, labelled, type).settled(frame.column(name)))
    return uses


def _described(frame: Any, uses: Sequence[Any], adopted: Any, own: Sequence[str] | None) -> _Input:
    """Return the input of a frame's adopted columns. `own` are their names, if they had any."""
    from dgd.formats.tables.selection import zones_of
    from dgd.formats.tables.uses import by_position

    return _Input(
        adopted.columns,
        2,
        own and tuple(name for use in uses for name in use.names),  # type: ignore[arg-type]
        levels=adopted.levels,
        leading=by_position(uses, {use.name: use.field.order or None for use in uses}),
        types=by_position(uses, {use.name: use.type for use in uses}),
        zones=zones_of(uses),
        frame=lambda: frame,
    )


def _is_plain(dtypes: Iterable[Any]) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def _adopt_dask_frames(
    given: Mapping[str, Any], declared: _Declared, classes: bool
) -> dict[str, _Input]:
    """Adopt together the arguments that are dask frames."""
    from dgd.formats.dask_plans import require_common_order

    require_common_order(given)
    if not (lazy := {label: value for label, value in given.items() if is_dask_frame(value)}):
        return {}

    from dgd.formats.tables import dask_frames

    parts, names = [], []
    for label, value in lazy.items():
        names.append(own := text_names(value.columns if value.ndim == 2 else [value.name]))
        frame = _frame(value if value.ndim == 2 else value.to_frame(), label, own)
        if label == "X":
            frame = _frame(frame.frame, label, declared.names or own)
        uses = _uses(frame, declared if label == "X" else _Declared())
        if label != "X":  # only a single target may hold labels
            single = label == "y" and len(uses) == 1
            uses = [replace(u, labelled=single and (classes or u.kind is Kind.TEXT)) for u in uses]
        if text := [use.name for use in uses if use.is_undeclared_text]:
            require_numbers(f"Column {text[0]!r} of {label}", np.dtype(object))
        parts.append((frame, uses))
    found = zip(lazy.items(), parts, dask_frames.adopt(parts), names, strict=True)
    return {
        label: replace(_described(*part, adopted, own), ndim=value.ndim)
        for (label, value), part, adopted, own in found
    }


def _adopt_target(y: Any, fill_missing: bool, classes: bool) -> _Input:
    """Adopt y. Text becomes codes."""
    if is_lazy(y) or is_frame(y) or hasattr(y, "tocsr"):
        return _adopt("y", y, fill_missing)
    column: Any = y if hasattr(y, "iloc") else np.asarray(y)
    single = column.ndim and column.shape[1:] in ((), (1,))
    if single and (classes or _holds_text(column)):
        from dgd.formats.tables.frames import codes_of

        codes, levels = codes_of("y", column if column.ndim == 1 else column[:, 0])
        names = text_names([getattr(y, "name", None)])
        return _Input((InMemory.of(codes),), column.ndim, names, levels={0: levels})
    if hasattr(column, "cat") and not column.hasnans:
        y = column.astype(column.cat.categories.dtype)
    return _adopt("y", y, fill_missing)


def _holds_text(column: Any) -> bool:
    """Whether a series or an array has labels that are not numbers."""
    if hasattr(column, "cat"):
        return _holds_text(column.cat.categories)
    if getattr(column.dtype, "kind", "O") in "biufcmM":
        return False
    return any(isinstance(value, str | bytes) for value in np.asarray(column[:100], object).flat)


def _numbers(label: str, column: Any) -> Array:
    """Convert to numpy, with NaN for gaps and days for times. `label` names it in errors."""
    kind = getattr(getattr(column, "dtype", None), "kind", "")
    if (
        hasattr(column, "iloc")
        and kind not in ("m", "M")
        and (kind == "O" or not isinstance(column.dtype, np.dtype))
    ):
        column = column.to_numpy(np.float64 if kind in "biuf" else object, na_value=np.nan)
    elif hasattr(column, "iloc") and kind == "M":
        column = column.dt.tz_convert(None) if column.dt.tz else column
    values = plain_array(column)
    if values.dtype.kind in "mM":
        from dgd.values.times import days_of_numpy

        return days_of_numpy(values)
    if values.dtype.kind != "O":
        return values
    try:
        return values.astype(np.float64)
    except ValueError as error:
        raise DataError(
            f"{label} must hold numbers: {error}. Name a column of text in categorical, or leave "
            "it out."
        ) from None


def _adopt(label: str, value: Any, fill_missing: bool) -> _Input:
    """Adopt an argument that holds only numbers. `label` names it in errors."""
    if is_frame(value):
        names = value.column_names if is_a(value, "pyarrow", "Table") else value.columns
        arrays = (_numbers(label, value[name]) for name in names)
        return _Input(tuple(map(InMemory.of, arrays)), 2, text_names(names))
    if is_a(value, "pandas", "Series"):
        names = text_names([value.name])
        return replace(_adopt(label, _numbers(label, value), False), names=names)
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
        value = _numbers(label, value)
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
        names = text_names(array.indexes.get(array.dims[1], ()))
    else:
        names = text_names([array.name])
    return replace(inner, names=names)
