"""Bring the columns of numpy, pandas, polars and Arrow to the few Arrow types that dgd works on."""

import sys
from contextlib import suppress
from datetime import date, datetime, time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dgd.values import times
from dgd.values.fields import Kind
from dgd.values.labels import label_of
from dgd.values.vectors import is_vector

_KINDS = (
    (Kind.FLOAT, (pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)),
    (Kind.TEXT, (pa.types.is_string, pa.types.is_large_string)),
    (Kind.INTEGER, (pa.types.is_integer,)),
    (Kind.TIMESTAMP, (pa.types.is_timestamp, pa.types.is_date)),
    (Kind.BOOLEAN, (pa.types.is_boolean,)),
    (Kind.DURATION, (pa.types.is_duration,)),
    (Kind.VECTOR, (is_vector,)),
)
_AS_THEY_ARE = pa.DoubleArray, pa.FloatArray, pa.IntegerArray, pa.TimestampArray, pa.StringArray
_NUMBERS = int, float, np.number
_REFUSALS = pa.ArrowException, OverflowError, TypeError, ValueError


def kind_of(type: pa.DataType) -> Kind:
    """Return the kind of a type that `arrow_array` gives."""
    if pa.types.is_dictionary(type):
        return kind_of(type.value_type)
    return next((kind for kind, tests in _KINDS if any(is_(type) for is_ in tests)), Kind.OTHER)


def arrow_array(values: Any) -> pa.Array:
    """Return a column as one Arrow array. Values that Arrow has no type for become their labels."""
    if isinstance(values, pa.Array):
        return _simplified(values)
    if hasattr(values, "to_arrow"):  # polars
        objects = str(values.dtype) == "Object"
        values = values.to_numpy() if objects else from_polars(values.to_frame())[0]
    if hasattr(values, "factorize"):
        values = _from_pandas(values)
    if isinstance(values, np.ndarray):
        values = _from_numpy(values)
    if isinstance(values, pa.ChunkedArray):
        if pa.types.is_string(values.type) and values.nbytes >= 2**31:
            values = values.cast(pa.large_string())
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return _simplified(values)


def from_polars(frame: Any) -> pa.Table:
    """Return a polars frame as a table. Arrow has integers of 128 bits only as decimals."""
    wide = [name for name, dtype in frame.schema.items() if str(dtype).endswith("Int128")]
    if wide:
        frame = frame.cast(dict.fromkeys(wide, sys.modules["polars"].Decimal(38, 0)))
    return frame.to_arrow()


def _from_pandas(series: Any) -> Any:
    values = series.array
    if hasattr(values, "categories"):
        codes = pa.array(values.codes, mask=values.codes < 0)
        categories = arrow_array(values.categories)
        return pa.DictionaryArray.from_arrays(codes, categories, ordered=values.ordered)
    if hasattr(values, "sp_values"):  # sparse, which Arrow refuses
        return np.asarray(values)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind != "O":
        return series.to_numpy()
    if series.dtype != object and not str(series.dtype).startswith(("period", "interval")):
        with suppress(*_REFUSALS):
            return pa.array(values, from_pandas=True)
    if series.dtype == object:
        return np.ma.masked_array(series.to_numpy(), np.asarray(series.isna()))
    codes, distinct = series.factorize()
    return pa.array(list(map(label_of, distinct)), pa.string()).take(
        pa.array(codes, mask=codes < 0)
    )


def _from_numpy(values: Any) -> Any:
    gaps = np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    values = np.asarray(values)
    values = values.astype(values.dtype.newbyteorder("=")) if not values.dtype.isnative else values
    if values.dtype.kind in "Mm":
        return times.from_numpy(values)
    if values.dtype.kind in "biuf":
        return pa.array(values if values.itemsize <= 8 else values.astype(np.float64), mask=gaps)
    cells = values.astype(object) if gaps is None else np.where(gaps, None, values.astype(object))
    with suppress(*_REFUSALS):
        return _checked(cells)
    with suppress(*_REFUSALS):  # dates among times
        return _checked([datetime.combine(c, time()) if type(c) is date else c for c in cells])
    return pa.array([None if c is None or c != c else label_of(c) for c in cells], pa.string())


def _checked(cells: Any) -> Any:
    """Convert Python objects, or raise if Arrow would change them to give them one type."""
    values = pa.array(cells, from_pandas=True)
    if pa.types.is_temporal(values.type):
        present = [cell for cell in cells if cell is not None and cell == cell]
        classes = set(map(type, present))
        # Arrow would take a number for a count of ticks, and cut a time after a date to its day.
        if any(issubclass(each, _NUMBERS) for each in classes - {np.timedelta64}) or (
            pa.types.is_date(values.type) and any(issubclass(each, datetime) for each in classes)
        ):
            raise TypeError("The values are not all of one type.")
        if any(getattr(c, "nanosecond", 0) or getattr(c, "nanoseconds", 0) for c in present):
            zone = getattr(values.type, "tz", None)
            fine = pa.timestamp("ns", zone) if hasattr(values.type, "tz") else pa.duration("ns")
            return pa.array(cells, fine, from_pandas=True)
    return values


def _simplified(values: pa.Array) -> pa.Array:
    if isinstance(values, _AS_THEY_ARE):
        return values
    type = values.type
    if pa.types.is_dictionary(type):
        dictionary = _simplified(values.dictionary)
        if dictionary.type == type.value_type:
            return values
        return pa.DictionaryArray.from_arrays(values.indices, dictionary, ordered=type.ordered)
    if isinstance(type, pa.BaseExtensionType):
        if type.extension_name.startswith("pandas."):
            return arrow_array(values.to_pandas())
        if type.extension_name == "arrow.uuid":
            return pa.array([each and str(each) for each in values.to_pylist()], pa.string())
        return _simplified(values.storage)
    if pa.types.is_run_end_encoded(type):
        return _simplified(pc.run_end_decode(values))
    if pa.types.is_float16(type) or pa.types.is_null(type):
        return values.cast(pa.float32())
    if pa.types.is_time(type):
        return pc.replace_substring_regex(values.cast(pa.string()), r"\.0+$|(\.\d*[1-9])0+$", r"\1")
    if pa.types.is_string_view(type) or "binary" in str(type).partition("<")[0]:
        with suppress(pa.ArrowException):  # older writers do not say that text is text
            return values.cast(pa.large_binary()).cast(pa.large_string())
        return values.cast(pa.large_binary())
    return values


# Arrow's own conversions import pandas to look for its types, which is a fifth of a short command.


def floats_to_numpy(values: pa.Array) -> NDArray[np.float64]:
    """Return numbers as numpy has them: read-only, unless there is a null, which becomes NaN."""
    if values.type != pa.float64() or values.null_count or not len(values):
        return values.to_numpy(zero_copy_only=False)
    memory = memoryview(values.buffers()[1]).toreadonly()
    return np.frombuffer(memory, np.float64, len(values), 8 * values.offset)


def with_gaps(values: NDArray[Any], gaps: NDArray[np.bool_]) -> pa.Array:
    """Return an array of any type as an Arrow array that is null at the `gaps`."""
    if values.dtype != np.float64 or gaps.any():
        return pa.array(values, mask=gaps)
    memory = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.float64(), len(values), [None, memory])
