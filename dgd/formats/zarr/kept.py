"""How a store holds its kept columns: as exact text, and times and offsets as integers too."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgd.errors import DataError
from dgd.formats.columns import Columns, ReadRows, Storage
from dgd.formats.typed_rows import typed
from dgd.rows import Array, Reading, Tile
from dgd.values import times
from dgd.values.column import Column
from dgd.values.fields import TIMES, BadCell, Field, Form, Kind, Need, Spelling
from dgd.values.texts import as_text, as_type

_NO_TICKS = times.NO_TIME + 1  # for a cell that is no time, or is finer than a tick
BITS = "double"  # as the type of ticks: they are the bits of an offset, which each pass reads
_TYPES = {"integer": "int64", "number": "double", "boolean": "bool", "date": "date32[day]"}
_FRACTIONAL = r"^\s*[-+]?\d*[.,]\d+\s*$"


@dataclass(frozen=True)
class Kept:
    """One kept column. Its fields are part of the format, and version 1 has only `kind`."""

    kind: str
    type: str | None = None  # as Arrow names it, unless it holds the cells of a text file
    zone: str | None = None
    spelling: Spelling | None = None  # of such cells
    looks: str = Kind.OTHER  # what the first of them looked like, if that is known
    ticks: str | None = None  # the type of its times, if it has those, or `BITS`

    @classmethod
    def of(cls, field: Field, date_format: str | None) -> Self:
        """Choose how to hold a column. `date_format` is given if its text holds dates."""
        type, kind = field.type, field.kind
        if field.spelling:
            spelling = replace(
                field.spelling, date_format=date_format or field.spelling.date_format
            )
            return cls("text", None, None, spelling, kind, "timestamp[us]" if date_format else None)
        if isinstance(type, str):  # the times of version 1, whose unit is not known
            return cls(type)
        if pa.types.is_nested(type):
            raise DataError(
                f"A store cannot keep the lists in {field.name!r}. Leave it out of keep."
            )
        if pa.types.is_timestamp(type):
            own = f"timestamp[{type.unit}]"
            return cls("zoned time" if type.tz else "time", own, type.tz, ticks=own)
        if kind in TIMES:
            own = str(type if kind is Kind.DURATION else pa.date32())
            return cls("text" if kind is Kind.DURATION else "date", own, ticks=own)
        if pa.types.is_decimal(type):
            return cls("text", None, None, Spelling(decimal="."), Kind.FLOAT)
        if kind is Kind.FLOAT:
            return cls("number", str(type))
        if type == pa.uint64() or kind not in (Kind.INTEGER, Kind.BOOLEAN):
            return cls("text", "uint64" if kind is Kind.INTEGER else "string")
        return cls(kind.value, _TYPES[kind])

    @classmethod
    def from_json(cls, kind: str, stored: Mapping[str, Any] | None, spelling: Spelling) -> Self:
        if stored is None:
            return cls(kind, _TYPES.get(kind), spelling=spelling if kind == "text" else None)
        own = stored["spelling"] and Spelling(**stored["spelling"])
        if own and own.na_values is not None:
            own = replace(own, na_values=tuple(own.na_values))
        return cls(**{**stored, "kind": kind, "spelling": own})

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "kind"}

    def field(self, name: str) -> Field:
        if self.spelling:
            return Field(name, Kind(self.looks), pa.string(), self.spelling)
        if (type := self._type) is None:
            return Field(name, Kind.TIMESTAMP, self.kind)
        kind = Column(pa.nulls(0, type)).kind
        return Field(name, kind, type, holds_labels=kind is Kind.TEXT)

    @property
    def holds_times(self) -> bool:
        return self.ticks not in (None, BITS) or self.kind in ("date", "time", "zoned time")

    def ticks_serve(self, form: Form) -> bool:
        if self.ticks == BITS:
            return form is Form.NUMBER
        return bool(self.ticks) and (form is Form.TIME or not self.spelling)

    def stored(self, tile: Tile, name: str, date_format: str | None) -> tuple[Array, Array | None]:
        """Return the text and the ticks of a compact tile, or raise if a value does not fit."""
        column = tile.carried[Need(name)]
        dated = tile.carried.get(Need(name, Form.TIME, date_format), column)
        try:
            if self.spelling:
                self._require_same_mark(column)
                text = as_text(column)
            else:
                column = self._typed(
                    dated.in_form(Need(name, Form.TIME, date_format)) if date_format else column
                )
                text = as_text(column)
            ticks = None
            if self.ticks == BITS:
                ticks = Column(column.numbers()).floats().to_numpy(False).astype("f8").view("i8")
            elif self.ticks:
                ticks = (
                    _ticks_of_cells(dated, date_format) if self.spelling else _ticks(column.values)
                )
        except BadCell as bad:
            place = tile.schema.place(tile.row_numbers()[bad.row])
            raise DataError(bad.message(name, place, "Correct it, or write a new store")) from None
        return text.fill_null("").to_numpy(zero_copy_only=False), ticks

    def from_text(self, cells: Array) -> Column:
        if self.spelling:
            return Column(pa.array(cells[:, 0].astype(object), pa.string()), self.spelling)
        text = typed(cells[:, 0]).values
        if (type := self._type) is not None and not pa.types.is_duration(type):
            return Column(text.cast(type))
        values = Column(text).times(None if type else times.ISO)
        fine = pc.any(pc.match_substring_regex(text, r"\.\d{9}")).as_py()
        zone = "UTC" if self.kind == "zoned time" else None
        return Column(values.cast(type or pa.timestamp("ns" if fine else "us", zone)))

    def from_ticks(self, ticks: Array, text: ReadRows, rows: range) -> Column:
        """Return times. If a cell has no ticks, return text, which its user reads or refuses."""
        if self.ticks == BITS:
            return Column.of(ticks.view(np.float64))
        type = self._type or pa.timestamp("us")
        if ticks.min(initial=0) > _NO_TICKS:
            own = ticks.astype(f"i{type.byte_width}", copy=False)
            return Column(pa.Array.from_buffers(type, len(own), [None, pa.py_buffer(own)]))
        if pa.types.is_date32(type):
            return Column(times.from_ticks(ticks, pa.int64()).cast(pa.int32()).view(type))
        values = times.from_ticks(np.where(ticks == _NO_TICKS, times.NO_TIME, ticks), type)
        if not (unread := ticks == _NO_TICKS).any():
            return Column(values)
        cells = self.from_text(text(rows))
        return replace(cells, values=pc.if_else(unread, cells.values, times.time_labels(values)))

    @property
    def _type(self) -> Any:
        type = self.type and pa.type_for_alias(self.type)
        return pa.timestamp(type.unit, self.zone) if type and self.zone else type

    def _typed(self, column: Column) -> Column:
        if self._type is None:
            if column.kind is not Kind.TIMESTAMP:
                return Column(as_type(column, pa.timestamp("us")))
            unit = getattr(column.values.type, "unit", "us")
            return Column(
                column.plain.cast(pa.timestamp(unit, "UTC" if self.kind == "zoned time" else None))
            )
        if self.type == "string" and column.spelling:
            return Column(column.labels())
        return Column(as_type(column, self._type))

    def _require_same_mark(self, column: Column) -> None:
        marks = getattr(self.spelling, "decimal", None), getattr(column.spelling, "decimal", None)
        if all(marks) and marks[0] != marks[1]:
            row = pc.index(pc.match_substring_regex(column.values, _FRACTIONAL), True).as_py()
            if row >= 0:
                fault = f"has another decimal mark than the {marks[0]!r} of the earlier rows"
                raise BadCell(row, column.values[row].as_py(), fault, "Write all files with one")


def _ticks(values: pa.Array) -> Array:
    return times.in_ticks(values)[0].fill_null(times.NO_TIME).to_numpy()


def _ticks_of_cells(column: Column, date_format: str | None) -> Array:
    """Return microseconds, and mark the cells that those cannot stand for."""
    values, present = column.plain, ~column.missing()
    if column.kind is not Kind.TIMESTAMP:
        values = times.parse_dates(column.labels(), date_format or times.ISO)
    ticks, tick = _ticks(values), times.in_ticks(values)[1]
    fits = ticks != times.NO_TIME
    if tick < 1000:
        fits &= ticks % 1000 == 0
    micro = ticks // 1000 if tick < 1000 else np.where(fits, ticks, 0) * (tick // 1000)
    return np.where(fits, micro, np.where(present, _NO_TICKS, times.NO_TIME))


@dataclass(frozen=True)
class KeptRows(Columns):
    """Reads a kept column as a `Column`: from `ticks` if there are any, else from its text."""

    kept: Kept
    text: Columns
    ticks: Columns | None

    def storage(self) -> Storage:
        return (self.ticks or self.text).storage()

    @contextmanager
    def reader(self, reading: Reading) -> Iterator[ReadRows]:
        with ExitStack() as stack:
            text = stack.enter_context(self.text.reader(reading))
            if self.ticks is None:
                yield lambda rows: self.kept.from_text(text(rows))
            else:
                ticks = stack.enter_context(self.ticks.reader(reading))
                yield lambda rows: self.kept.from_ticks(ticks(rows)[:, 0], text, rows)
