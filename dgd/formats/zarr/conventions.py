"""Apply the attributes that xarray writes and zarr ignores: gaps, packing and units of time."""

import base64
import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dgd.formats.columns import Columns, Converted
from dgd.formats.zarr.times import (
    NAT,
    TimeUnits,
    UndecodableTime,
    counts_time,
    usual_resolution,
)
from dgd.rows import Array, Floats


@dataclass(frozen=True)
class _Packing:
    """How an array's numbers are stored."""

    gaps: tuple[Any, ...]  # the stored values that mean "missing"
    unpacked: np.dtype[Any]  # the type of a stored value, before scaling
    scale: float
    offset: float

    @classmethod
    def of(cls, array: Any) -> Self:
        attrs, dtype = array.attrs, array.dtype.newbyteorder("=")
        marks = [attrs.get("_FillValue"), *np.atleast_1d(attrs.get("missing_value", [])).tolist()]
        if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attrs:
            marks.append(array.fill_value)
        if dtype == np.int64 and counts_time(attrs):
            marks.append(NAT)
        gaps = [_as_number(mark) for mark in marks if mark is not None]
        gaps = [gap for gap in gaps if not math.isnan(gap)]
        if dtype.kind == "f":
            gaps = [dtype.type(gap) for gap in gaps]
        else:  # a comparison with a float would round 64-bit integers
            gaps = [int(gap) for gap in gaps if float(gap).is_integer()]
        if dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true":
            dtype = np.dtype(f"u{dtype.itemsize}")
            gaps = [gap % 256**dtype.itemsize for gap in gaps]
        elif dtype == np.int8 and attrs.get("dtype") == "bool" and not gaps:
            dtype = np.dtype(bool)
        return cls(tuple(gaps), dtype, attrs.get("scale_factor", 1), attrs.get("add_offset", 0))

    @property
    def scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.scaled else self.unpacked

    def changes(self, stored: np.dtype[Any]) -> bool:
        return bool(self.gaps) or self.scaled or self.unpacked != stored.newbyteorder("=")

    def exact(self, stored: Array) -> Array:
        values, missing = self._unpack(stored)
        return with_missing(values, missing) if self.gaps else values

    def floats(self, stored: Array) -> Floats:
        values, missing = self._unpack(stored)
        return with_missing(values.astype(np.float64, copy=False), missing)

    def times(self, units: TimeUnits, stored: Array) -> Array:
        counts, missing = self._unpack(stored)
        return units.decode(counts, missing | np.isnan(counts))

    def _unpack(self, stored: Array) -> tuple[Array, Array]:
        values, missing = stored.astype(self.unpacked, copy=False), np.zeros(stored.shape, bool)
        for gap in self.gaps:
            missing |= values == gap
        if self.scaled:
            values = values.astype(np.float64) * self.scale + self.offset
        return values, missing


def exact_values(stored: Columns, array: Any, name: str) -> Columns:
    """Return what an array's values stand for, in their own type. Gaps are as in `with_missing`.

    Times that are no dates of the usual calendar stay the numbers stored.
    """
    kind = stored.dtype.kind
    if kind in "Mm":
        dtype = usual_resolution(stored.dtype)
        return _converted(stored, partial(np.asarray, dtype=dtype), dtype)
    if kind in "SO":
        return _converted(stored, _decoded_text, object)
    if kind not in "biuf":
        return stored
    packing = _Packing.of(array)
    with suppress(UndecodableTime):
        if times := _times(stored, packing, array, name):
            return times
    if packing.changes(stored.dtype) or not stored.dtype.isnative:
        return _converted(stored, packing.exact, packing.dtype)
    return stored


def numbers(stored: Columns, array: Any, name: str, stored_times: bool) -> Columns:
    """Return an array's values as numbers, with NaN for gaps.

    A time counts days, or with `stored_times` whatever its units say.
    """
    if stored.dtype.kind in "Mm":
        return _in_days(exact_values(stored, array, name))
    packing = _Packing.of(array)
    if not stored_times and (times := _times(stored, packing, array, name)):
        return _in_days(times)
    if packing.changes(stored.dtype):
        return _converted(stored, packing.floats, np.float64)
    return stored


def type_of(array: Any, stored_times: bool) -> str | None:
    """Return the entry in `Schema.types` for what `numbers` reads, if it needs one."""
    dtype = array.dtype
    if dtype.kind in "biuf":
        dtype = _Packing.of(array).dtype
        if not stored_times and (units := TimeUnits.of(array.attrs, False, array.name)):
            dtype = units.dtype
    if dtype.kind in "iu":
        return "integer" if dtype.itemsize == 8 else None
    kinds = {"M": "timestamp", "m": "duration", "b": "boolean"}
    return "float32" if dtype == np.float32 else kinds.get(dtype.kind)


def _in_days(times: Columns) -> Columns:
    from dgd.values.times import days_of_numpy

    return _converted(times, days_of_numpy, np.float64)


def with_missing(values: Array, missing: Array) -> Array:
    """Mark gaps: by NaN, NaT or the empty text, and in integers and booleans by a mask."""
    if values.dtype.kind in "biu":
        return np.ma.masked_array(values, missing)
    gap = {"f": np.nan, "M": "NaT", "m": "NaT"}.get(values.dtype.kind, "")
    return np.where(missing, np.array(gap, values.dtype), values)


def _times(stored: Columns, packing: _Packing, array: Any, name: str) -> Columns | None:
    units = TimeUnits.of(array.attrs, packing.dtype.kind == "f", name)
    return _converted(stored, partial(packing.times, units), units.dtype) if units else None


def _converted(columns: Columns, convert: Any, dtype: Any) -> Columns:
    return Converted.of(columns, convert, columns.shape[1], dtype)


def _decoded_text(cells: Array) -> Array:
    text = (cell.decode() if isinstance(cell, bytes) else cell for cell in cells.ravel().tolist())
    return np.fromiter(text, object, cells.size).reshape(cells.shape)


def _as_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.endswith("="):  # in version 3, xarray writes a floating-point fill value as base64
        return struct.unpack("<d", base64.b64decode(value))[0]
    return int(value) if value.lstrip("-").isdecimal() else float(value)
