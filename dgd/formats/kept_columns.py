"""Columns that travel with the rows without being fitted. A store holds them as text."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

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
    if dtype == pl.Datetime:
        return "zoned time" if dtype.time_zone else "time"
    if dtype.is_integer() and dtype != pl.UInt64:
        return "integer"
    return (
        "number"
        if dtype.is_float()
        else {pl.Boolean: "boolean", pl.Date: "date"}.get(dtype.base_type(), "text")
    )


def to_text(column: pl.Series) -> NDArray[np.object_]:
    """A missing value is the empty text."""
    return column.cast(pl.String).fill_null("").to_numpy()


def from_stored(values: NDArray[Any], kind: str) -> pl.Series:
    if values.dtype.kind == "M":
        return pl.Series(values.astype("M8[us]"))
    if values.dtype.kind in "biuf":
        return pl.Series(values.astype(values.dtype.newbyteorder("=")), nan_to_null=True)
    text = pl.Series(
        (values.astype(str) if values.dtype.kind == "S" else values).tolist(), dtype=pl.String
    )
    return _FROM_TEXT[kind](text.replace("", None))


def frame_of(columns: Mapping[str, NDArray[Any]], kinds: Mapping[str, str]) -> pl.DataFrame:
    return pl.DataFrame(
        {name: from_stored(values[:, 0], kinds[name]) for name, values in columns.items()}
    )


def kind_of_array(dtype: np.dtype[Any]) -> str:
    return kind_of(from_stored(np.empty(0, dtype), "text").dtype)
