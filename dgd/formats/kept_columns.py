"""Columns that travel with the rows without being fitted. A store holds them as text."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dgd.rows import Array

_FROM_TEXT: Mapping[str, Callable[[pl.Series], pl.Series]] = {
    "text": lambda text: text,
    "integer": lambda text: text.cast(pl.Int64),
    "number": lambda text: text.cast(pl.Float64),
    "boolean": lambda text: text == "true",
    "date": lambda text: text.str.to_date("%F"),
    "time": lambda text: text.str.to_datetime("%F %T%.f"),
    "zoned time": lambda text: text.str.to_datetime("%F %T%.f%#z"),
}


def kind_of(dtype: Any) -> str:
    """Return the name under which a store records a polars type."""
    if dtype == pl.Datetime:
        return "zoned time" if dtype.time_zone else "time"
    if dtype.is_integer() and dtype != pl.UInt64:
        return "integer"
    if dtype.is_float():
        return "number"
    return {pl.Boolean: "boolean", pl.Date: "date"}.get(dtype.base_type(), "text")


def to_text(column: pl.Series) -> NDArray[np.object_]:
    """Convert a column to text. A missing value becomes the empty text."""
    return column.cast(pl.String).fill_null("").to_numpy()


def from_stored(values: Array, kind: str) -> pl.Series:
    """Convert a stored array to a column. Text is parsed as `kind`."""
    if values.dtype.kind == "M":
        return pl.Series(values.astype("M8[us]"))
    if values.dtype.kind in "biuf":
        return pl.Series(values.astype(values.dtype.newbyteorder("=")), nan_to_null=True)
    text = (values.astype(str) if values.dtype.kind == "S" else values).tolist()
    return _FROM_TEXT[kind](pl.Series(text, dtype=pl.String).replace("", None))
