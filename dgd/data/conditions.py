"""The step behind `where`: compare columns with numbers, text or dates."""

import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, reduce
from typing import Any

import polars as pl

from dgd.data import named
from dgd.data.census import in_sequence
from dgd.errors import DataError
from dgd.expressions import parser
from dgd.expressions.parser import Column, Comparison, Literal, Node
from dgd.formats.files import cells
from dgd.formats.files.csv_options import MISSING_LABELS, ReadOptions
from dgd.formats.files.stream import NamedColumns
from dgd.rows import Source, Step, Tile
from dgd.rows.views import parts_of

_NUMBERS = "numbers"


@dataclass(frozen=True)
class Where(Step):
    """Keep the rows for which a condition is true.

    A comparison with a missing value is not true, and neither is its negation.
    """

    condition: str
    holds: bool  # if not, the rows for which it is not true
    columns: Mapping[str, str]  # how the data spells each name
    readings: Mapping[str, str]  # of text that stands for something else: a date format, or numbers
    drops_rows = any_columns = True

    def __call__(self, tile: Tile) -> Tile:
        true = self._evaluate(self._tree, _Columns(self, tile)).fill_null(False).to_numpy()
        return tile.select(true == self.holds)

    def kept_needed(self) -> Iterable[str]:
        return self.columns.values()

    def identity(self) -> Any:
        return [self.condition, self.holds, sorted(self.readings.items())]

    @cached_property
    def _tree(self) -> Node:
        return parser.parse(self.condition)

    def _evaluate(self, node: Node, columns: "_Columns") -> pl.Series:
        if isinstance(node, Comparison):
            return getattr(operator, node.operator)(*columns.operands(node))
        parts = [self._evaluate(part, columns) for part in node.parts]
        if node.word == "not":
            return ~parts[0]
        return reduce(operator.and_ if node.word == "and" else operator.or_, parts)


def settle(source: Source, condition: str) -> tuple[Source, Where]:
    """Return a source that has the condition's columns, and the step that applies it.

    Which columns of text hold dates or numbers, and in which form, is decided here, once.
    """
    tree = parser.parse(condition)
    names = parser.columns_in(tree)
    source, spelt = named.offering(source, names)
    columns, readings = dict(zip(names, spelt, strict=True)), dict[str, str]()
    for each in parser.comparisons(tree):
        for side, other in (each.left, each.right), (each.right, each.left):
            dated = isinstance(other, Literal) and isinstance(other.value, datetime)
            if isinstance(side, Column) and (dated or isinstance(other, Column)):
                reading = readings.get(side.name) or _reading(source, columns[side.name], dated)
                readings |= {side.name: reading} if reading else {}
    return source, Where(condition, True, columns, readings)


def _reading(source: Source, name: str, dated: bool) -> str | None:
    """Return a text column's date format, or `_NUMBERS`, or None if it stays text.

    Rows are read until only one date format fits them.
    """
    given, example = source.schema.date_format, None
    candidates = [given] if given else list(cells.DATE_FORMATS)
    if isinstance(files := parts_of(source)[0], NamedColumns) and not files.parsed:
        source = files.without_text([name]) or source  # a model may know how to read that text
    for tile in in_sequence(source):
        text = named.column_of(tile, name)[tile.rows]
        if text.dtype not in (pl.String, pl.Categorical):
            return None
        if not len(text := _present(text).drop_nulls()):
            continue
        if not dated and not text.str.replace(",", ".").cast(pl.Float64, strict=False).null_count():
            return _NUMBERS
        fitting, example = cells.formats_that_fit(text, candidates), text[0]
        if not fitting:  # the cells that do not fit the likeliest are reported when they are used
            best = min(candidates, key=lambda each: cells.as_times(text[:200], each).null_count())
            fitting = [best] if dated and cells.as_times(text[:200], best).count() else []
        if len(candidates := fitting) <= 1:
            break
    if example is None or len(candidates) == 1 or not dated:
        return candidates[0] if len(candidates) == 1 else None
    if candidates:
        raise DataError(
            f"The dates in column {name!r}, such as {example!r}, may have the day or the month "
            f"first. Say which with the read option date_format={candidates[0]!r} or "
            f"{candidates[1]!r}."
        )
    raise DataError(
        f"Column {name!r} has {example!r}, which is not a date that dgd knows. Give its form "
        "with the read option date_format, such as '%d/%m/%y'."
    )


def _present(text: pl.Series) -> pl.Series:
    text = text.cast(pl.String).str.strip_chars()
    return text.set(text.str.to_lowercase().is_in(list(MISSING_LABELS)).fill_null(False), None)


class _Columns:
    """Converts a tile's columns to the types that they are compared with, each once."""

    def __init__(self, step: Where, tile: Tile) -> None:
        self._step, self._tile = step, tile
        self._known: dict[tuple[str, type], pl.Series] = {}

    def operands(self, comparison: Comparison) -> list[Any]:
        sides = comparison.left, comparison.right
        kinds = [self._kind(side) for side in sides]
        kind = datetime if datetime in kinds else float if float in kinds else str
        return [
            self._column(s.name, kind) if isinstance(s, Column) else self._value(s, kind)
            for s in sides
        ]

    def _kind(self, side: Column | Literal) -> type:
        if isinstance(side, Literal):
            return float if isinstance(side.value, int) else type(side.value)
        if reading := self._step.readings.get(side.name):
            return float if reading == _NUMBERS else datetime
        dtype = self._raw(side.name).dtype
        if dtype.is_temporal():
            return datetime
        return float if dtype.is_numeric() or dtype == pl.Boolean else str

    def _value(self, literal: Literal, kind: type) -> Any:
        value = literal.value
        with suppress(ValueError):
            if kind is not datetime or isinstance(value, datetime):
                return float(value) if kind is float and isinstance(value, str) else value
        wanted = "a number" if kind is float else "a date, written as 2024-01-31"
        raise DataError(f"In {self._step.condition!r}, {literal.text!r} must be {wanted}.")

    def _raw(self, name: str) -> pl.Series:
        if (name, object) not in self._known:
            column = named.column_of(self._tile, self._step.columns[name])
            self._known[name, object] = column[self._tile.rows]
        return self._known[name, object]

    def _column(self, name: str, kind: type) -> pl.Series:
        if (name, kind) not in self._known:
            try:
                self._known[name, kind] = self._converted(name, self._raw(name), kind)
            except cells.BadCell as bad:
                place = self._tile.schema.place(self._tile.row_numbers()[bad.row])
                wanted = "a number" if kind is float else "a date like the others"
                raise DataError(
                    f"Column {name!r} has {bad.value!r:.80} at {place}, which is not {wanted}, as "
                    f"{self._step.condition!r} needs. Correct the cell or the condition."
                ) from None
        return self._known[name, kind]

    def _converted(self, name: str, column: pl.Series, kind: type) -> pl.Series:
        if kind is str:
            return column.cast(pl.String).str.strip_chars().str.normalize("NFC")
        if kind is float:
            if column.dtype.is_numeric():
                return column.fill_nan(None) if column.dtype.is_float() else column
            kept = self._step.columns[name] in self._tile.schema.kept
            options = ReadOptions(decimal=self._tile.schema.decimal if kept else ".")
            return cells.as_numbers(column.to_frame(), options).to_series().fill_nan(None)
        if column.dtype in (pl.Date, pl.Datetime):
            if getattr(column.dtype, "time_zone", None):
                column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
            return column.cast(pl.Datetime("us"))
        text = _present(column)
        times = cells.as_times(text, self._step.readings.get(name, cells.ISO))
        if (bad := (times.is_null() & text.is_not_null()).arg_true()).len():
            raise cells.BadCell(name, bad[0], text[bad[0]])
        return times
