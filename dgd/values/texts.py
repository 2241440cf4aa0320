"""Kept values as text that reads back as the same value, and from one type to another."""

import pyarrow as pa
import pyarrow.compute as pc

from dgd.values.adoption import kind_of
from dgd.values.column import Column
from dgd.values.fields import TIMES, BadCell, Kind
from dgd.values.times import ISO


def as_text(column: Column) -> pa.Array:
    """Return text as it is, and other values with all of their digits. A gap is null."""
    values, type = column.plain, column.plain.type
    if column.kind is Kind.TEXT or pa.types.is_decimal(type) or pa.types.is_boolean(type):
        return values.cast(pa.string())
    if pa.types.is_floating(type):
        text = (numbers := column.numbers()).cast(pa.string())
        whole = pc.equal(pc.floor(numbers), numbers).true_count  # which Arrow writes as integers
        return pc.replace_substring_regex(text, r"^-?\d+$", r"\0.0") if whole else text
    if not pa.types.is_timestamp(type):
        return column.labels()
    text = values.view(pa.timestamp(type.unit)).cast(pa.string())
    return pc.binary_join_element_wise(text, "+00:00", "") if type.tz else text


def as_type(column: Column, type: pa.DataType) -> pa.Array:
    """Return the same values in another type.

    Raises:
        BadCell: If that type cannot hold one of them.
    """
    values, kind = column.plain, kind_of(type)
    if values.type == type or kind is Kind.TEXT:
        return values if values.type == type else as_text(column).cast(type)
    if values.null_count == len(values):
        return pa.nulls(len(values), type)
    fault = f"does not fit the type {type}"
    if kind in TIMES and column.kind in (kind, Kind.TEXT):
        date_format = getattr(column.spelling, "date_format", None) or ISO
        values = column.times(date_format if kind is Kind.TIMESTAMP else None)
    elif kind in TIMES or column.kind in TIMES:
        raise BadCell(0, values.drop_null()[0].as_py(), fault)
    elif pa.types.is_float32(values.type) and pa.types.is_float64(type):
        return column.numbers().cast(pa.string()).cast(type)  # 0.1 stays 0.1
    elif not pa.types.is_decimal(type):
        values = column.numbers()
    if (converted := _cast(values, type, column.kind is Kind.TEXT)) is not None:
        return converted
    rows = range(len(values))
    row = next(row for row in rows if _cast(values[row : row + 1], type, False) is None)
    raise BadCell(row, str(column.plain[row]), fault)


def _cast(values: pa.Array, type: pa.DataType, from_text: bool) -> pa.Array | None:
    """Return the values in `type`, or None if that would change one."""
    try:
        converted = values.cast(type)
        if pa.types.is_float32(type) and from_text:  # the shortest text of a float32 is no other
            back = converted.cast(pa.string()).cast(values.type)
        else:
            back = converted.cast(values.type)
    except pa.ArrowException:
        return None
    return converted if back.equals(values) or pa.types.is_string(values.type) else None
