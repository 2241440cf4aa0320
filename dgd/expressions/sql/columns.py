"""A table's columns in SQL, read as a model reads them: as numbers, times or labels."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dgd.expressions.sql.query import Constant, Query, Sql
from dgd.expressions.sql.zones import Offsets, offsets_at
from dgd.rows import Floats, Schema
from dgd.rows.schema import whole_columns
from dgd.values import times
from dgd.values.fields import EXACT_FLOATS, NUMBERS, Kind, Spelling
from dgd.values.labels import label_of, read_values
from dgd.values.vocabulary import Known

_DAY = 86_400.0
_TRUTHS = {"True": 1.0, "False": 0.0}
_FILLED = "CASE WHEN ABS(a) < inf THEN a WHEN ABS(a) = inf THEN NULL ELSE b END"
_MICROSECONDS = "FLOOR(a * 1e6 + 0.5)"
_IS_GAP = "COALESCE(LOWER(a), '') IN ('', 'nan')"


class Labels(NamedTuple):
    """A column of labels, in a form that does not depend on its type."""

    key: Sql  # NULL in a gap
    keys_of: Callable[[str], Sequence[Constant]]  # of the cells with a label, the exact one first

    def code(self, query: Query, known: dict[str, int], new: int | None, gap: int | None) -> Sql:
        """Return a row's code: that of a `known` label, of a `new` one or of a `gap`."""
        query.require_room(len(known))
        found = [(self.keys_of(label), [code]) for label, code in known.items()]
        rows = {key: code for keys, code in found for key in keys[1:]}
        rows |= {key: code for keys, code in found for key in keys[:1]}
        key = query.let(self.key)
        (code,) = query.lookup(key, rows, [new])
        template = "CAST(CASE WHEN a IS NULL THEN b ELSE c END AS DOUBLE)"
        return query.let(code if gap == new and rows else query.apply(template, key, gap, code))


class Columns:
    """The features of a model, by position, with the gaps filled that `fillna` filled."""

    def __init__(
        self, query: Query, schema: Schema, zones: Mapping[str, str], fills: Floats | None
    ) -> None:
        self.query, self.schema, self._dialect = query, schema, query.dialect
        self._zones, self._offsets = zones, cache(Offsets.of)
        self.clock, self._instant = cache(self._find_clock), cache(self._find_instant)
        self._fills = np.full(schema.n_features, np.nan) if fills is None else fills

    def number(self, j: int) -> Sql:
        """Return a column as a double, which may be NaN or infinite. Times count days."""
        apply, cell, type = self.query.apply, self._cell(j), self.schema.type_of(j)
        if j in self.schema.levels:
            label = self.schema.fills.get(j)
            value = self._label_number(cell)
            fill = None if label is None else _number_key(label)
            return apply("COALESCE(a, b)", value, fill[0]) if fill else value
        if type == Kind.TIMESTAMP:
            value = apply("a / b", self._instant(j), _DAY)
        elif type == Kind.DURATION:
            value = apply("a / b", apply(self._dialect.duration, cell), _DAY)
        elif type == Kind.BOOLEAN:
            value = self._label_number(cell)
        else:
            value = apply(self._dialect.number, cell)
        return value if np.isnan(self._fills[j]) else apply(_FILLED, value, self._fills[j])

    def _find_clock(self, j: int) -> Sql:
        """Return the seconds since 1970 that a timestamp has in the model's zone."""
        query, zone, (seconds, has_zone) = self.query, self._zone(j), self._seconds(j)
        if zone:
            local = self._offsets(zone).local(query, seconds)
            seconds = query.apply("CASE WHEN a THEN b ELSE c END", has_zone, local, seconds)
        if np.isnan(fill := self._fills[j] * _DAY):
            return seconds
        fill = round(fill, 6)
        return query.apply("COALESCE(a, b)", seconds, fill + offsets_at(np.array([fill]), zone)[0])

    def text(self, j: int) -> Sql:
        """Return a column of labels as text, which is NULL in a gap."""
        text = self.query.apply(f"NULLIF({self._dialect.text}, '')", self._cell(j))
        fill = self.schema.fills.get(j)
        return text if fill is None else self.query.apply("COALESCE(a, b)", text, fill)

    def labels(self, j: int, levels: Sequence[str]) -> Labels:
        """Return a column's labels. If all `levels` are values of a kind, so are its cells."""
        apply, cell, fill = self.query.apply, self._cell(j), self.schema.fills.get(j)
        kind, values = read_values(levels, Spelling())
        if list(values) != list(levels):  # such as 1.50, which only text can be
            kind = Kind.TEXT
        keys_of: Callable[[str], Sequence[Constant]]
        if kind is Kind.TEXT:
            return Labels(self.text(j), _compositions)
        if kind is Kind.TIMESTAMP:
            key, keys_of = apply(_MICROSECONDS, self._seconds(j)[0]), partial(_time_key, kind)
        elif kind is Kind.DURATION:
            seconds = apply(self._dialect.duration, cell)
            key, keys_of = apply(_MICROSECONDS, seconds), partial(_time_key, kind)
        elif all(abs(float(_TRUTHS.get(each, each))) < EXACT_FLOATS for each in levels):
            key, keys_of = self._label_number(cell), _number_key
        else:
            key, keys_of = apply(self._dialect.text, cell), _spellings
        # A cell that is no such value is no gap, but a level that is new.
        new: Constant = "" if keys_of is _spellings else math.inf
        fillers = [*keys_of(Known(levels).spell([fill])[0]), new] if fill else [None]
        is_gap = apply(_IS_GAP, apply(self._dialect.text, cell))
        known = apply("COALESCE(a, b)", key, new)
        return Labels(apply("CASE WHEN a THEN b ELSE c END", is_gap, fillers[0], known), keys_of)

    def _cell(self, j: int) -> Sql:
        name = self.schema.name(j)
        (whole,) = whole_columns([name], ())
        if whole == name:
            return self.query.column(name)
        at = int(name[len(whole) + 1 : -1])
        return self.query.apply(self._dialect.entry.format(at, at + 1), self.query.column(whole))

    def _label_number(self, cell: Sql) -> Sql:
        dialect = self._dialect
        truths = "WHEN 'true' THEN b WHEN 'false' THEN c"
        template = f"CASE LOWER({dialect.text}) {truths} ELSE {dialect.label_number} END"
        return self.query.apply(template, cell, 1, 0)

    def _zone(self, j: int) -> str | None:
        zone = self._zones.get(self.schema.name(j))
        return None if zone == "UTC" else zone

    def _seconds(self, j: int) -> tuple[Sql, Sql]:
        """Return the seconds since 1970 as they are written, and whether that was with a zone."""
        query, cell = self.query, self._cell(j)
        has_zone = query.apply(self._dialect.has_zone, cell)
        return query.let(query.apply(self._dialect.seconds, cell, has_zone)), has_zone

    def _find_instant(self, j: int) -> Sql:
        seconds, has_zone = self._seconds(j)
        if not (zone := self._zone(j)):
            return seconds
        assumed = self._offsets(zone).instant(self.query, seconds)
        return self.query.apply("CASE WHEN a THEN b ELSE c END", has_zone, seconds, assumed)


def _compositions(label: str) -> list[str]:
    return list(dict.fromkeys([label, unicodedata.normalize("NFD", label)]))


def _number_key(label: str) -> list[float]:
    kind, (value,) = read_values([label], Spelling(), codes=True)
    if kind not in NUMBERS:
        return []
    number = float(_TRUTHS.get(value, value))
    narrow = np.float32(number if number % 1 else 0)  # which a column of doubles may hold
    return [number, float(narrow)] if narrow and label_of(narrow) == value else [number]


def _spellings(label: str) -> list[str]:
    """Return how databases write a number that a double cannot tell from others."""
    if label.endswith("inf"):
        return [label.replace("inf", word) for word in ("inf", "Inf", "Infinity")]
    if not re.fullmatch(r"-?\d+", label):
        return [label]
    as_double = [repr(float(label))] if float(label) == int(label) else []
    return list(dict.fromkeys([label, f"{label}.0", *as_double]))


def _time_key(kind: Kind, label: str) -> list[float]:
    """Return the microseconds of a label, if it is a time of this kind."""
    if kind is Kind.DURATION:
        ticks, tick = times.in_ticks(times.parse_durations(pa.array([label])))
        return [float(round(count * tick / 1000)) for count in ticks.drop_null().to_pylist()]
    try:
        return [float(np.datetime64(label, "us").astype(np.int64))]
    except ValueError:
        return []
